"""The accuracy and latency of on-request predictions, and the accuracy after renames and aliases."""

import collections
import itertools
import json
import multiprocessing
import random
import select
import socket
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import confluent_kafka
import numpy as np
from msgspec.structs import replace
from nextapp.stream.engine import Engine, MessageBatch, QueryOptions
from nextapp.stream.engine.prequential import NOT_A_TARGET
from nextapp.stream.kafka.client.protocols import CLIENT_MODULES
from nextapp.stream.metrics.accuracy import GAINS_BY_METRIC, compute_metrics
from nextapp.stream.settings import EngineSettings
from nextapp.stream.wire.messages import Message, encode_message
from nextapp.stream.wire.partitioner import get_user_partition

from deploy.processes import ServiceProcess, fetch_url
from tests.support.deployment import LocalDeployment, open_deployment
from tests.support.process_stats import get_process_cpu_seconds

from .common import (
    BenchmarkContext,
    print_table,
)

_USER_COUNT = 100_000
_LOAD_SECONDS = 15
_CONNECTION_COUNT = 64
_RECEIVE_BUFFER_BYTES = 65_536


def _measure_request_mrr(events: Sequence[Message], settings: EngineSettings) -> list[float | None]:
    """Return MRR@10 of a query before each of `events`, and the engine's own estimate of that metric."""
    engine = Engine(settings)
    reciprocal_ranks = []
    for event in events:
        query = replace(event, type="query", item="", lat=None, lon=None, session=None, duration=None)
        (result,) = engine.predict_batch(MessageBatch.from_messages([query]), [QueryOptions(k=10)])
        if result.known:
            reciprocal_ranks.append(1 / (result.items.index(event.item) + 1) if event.item in result.items else 0)
        engine.learn_batch(MessageBatch.from_messages([event]))
    estimated_mrr = compute_metrics(engine.get_counters().request_rank_counts.sum(axis=0))["mrr@10"]
    return [float(np.mean(reciprocal_ranks)), estimated_mrr]


def _compute_event_gains(messages: Sequence[Message], settings: EngineSettings, metric: str) -> np.ndarray:
    """Return the gain under `metric` of each event in `messages`. It is 0 for an event that is not a target."""
    results = Engine(settings).process_batch(MessageBatch.from_messages(messages))
    ranks = np.concatenate([np.where(result.groups != NOT_A_TARGET, result.ranks[:, -1], 0) for result in results])
    is_event = [message.type == "event" for message in messages]
    return GAINS_BY_METRIC[metric][ranks[is_event]]


def _measure_rename(events: list[Message], settings: EngineSettings) -> list[float]:
    """Return HR@5 on 200 events of the most frequent item: unchanged, after a rename message, and without one."""
    ((item, _),) = collections.Counter(event.item for event in events).most_common(1)
    split_index = len(events) // 2
    first_half = events[:split_index]
    second_half = [replace(event, item="new name") if event.item == item else event for event in events[split_index:]]
    target_indexes = [index for index in range(split_index, len(events)) if events[index].item == item][:200]
    variants = [
        events,
        [*first_half, Message("rename", item=item, to="new name"), *second_half],
        first_half + second_half,
    ]
    return [float(_compute_event_gains(variant, settings, "hr@5")[target_indexes].mean()) for variant in variants]


def _measure_alias(events: list[Message], settings: EngineSettings) -> list[str]:
    """Return the change of MRR@10 if each user's first half has another user id, with and without an alias message."""
    total_counts = collections.Counter(event.user for event in events)
    seen_counts = collections.Counter[str]()
    messages = []
    for event in events:
        anonymous_count = total_counts[event.user] // 2
        anonymous_id = f"anonymous {event.user}"
        if anonymous_count > 0 and seen_counts[event.user] == anonymous_count:
            messages.append(Message("alias", anonymous_id, event.ts, to=event.user))
        messages.append(replace(event, user=anonymous_id) if seen_counts[event.user] < anonymous_count else event)
        seen_counts[event.user] += 1
    baseline = _compute_event_gains(events, settings, "mrr@10").sum()
    variants = [messages, [message for message in messages if message.item]]
    return [f"{_compute_event_gains(variant, settings, 'mrr@10').sum() / baseline - 1:+.2%}" for variant in variants]


def benchmark_request_accuracy(context: BenchmarkContext) -> None:
    """Print the measured and the estimated MRR@10 of on-request predictions."""
    rows = (
        [name, *_measure_request_mrr(context.get_messages(name), context.build_settings(name))]
        for name in context.datasets
    )
    print_table("MRR@10 on request, with no query logged", ["", "asking before each event", "the live figure"], rows)


def benchmark_rename_and_alias(context: BenchmarkContext) -> None:
    """Print how much accuracy rename and alias messages preserve when an item name or a user id changes."""

    def measure_row(name: str) -> list[Any]:
        events = context.get_messages(name)
        settings = context.build_settings(name)
        return [name, *_measure_rename(events, settings), *_measure_alias(events, settings)]

    header = ["", "HR@5: untouched", "renamed", "changed unannounced", "MRR@10: with an alias", "without"]
    print_table(
        "A rename and an alias", header, (measure_row(name) for name in context.datasets if "music" not in name)
    )


def _produce_events(address: str, topic: str, partition_count: int, items: list[str], events_per_second: int) -> None:
    """Send events of random users for slightly longer than the request load lasts."""
    producer = confluent_kafka.Producer({"bootstrap.servers": address})
    rng = random.Random(1)
    start_time = time.time()
    for index in range(events_per_second * (_LOAD_SECONDS + 2)):
        if index % 25 == 0:
            time.sleep(max(start_time + index / events_per_second - time.time(), 0))
        event = Message("event", f"u{rng.randrange(_USER_COUNT)}", time.time(), items[index % len(items)])
        producer.produce(topic, encode_message(event), event.user, get_user_partition(event.user, partition_count))
    producer.flush()


def _encode_request(user_index: int) -> bytes:
    body = json.dumps({"user": f"u{user_index}", "k": 5})
    return f"POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()


def _receive_response(connection: socket.socket) -> bytes:
    """Read until the end of a JSON body, or until the server closes `connection`."""
    response = b""
    while not response.endswith(b"}"):
        chunk = connection.recv(_RECEIVE_BUFFER_BYTES)
        if not chunk:
            break
        response += chunk
    return response


def _run_request_load(port: int, user_indexes: Sequence[int], requests_per_second: int) -> tuple[np.ndarray, int]:
    """Run an open-loop load. Return the latencies from the scheduled times, and the number of failed requests."""
    rng = random.Random(0)
    idle_connections = [socket.create_connection(("127.0.0.1", port)) for _ in range(_CONNECTION_COUNT)]
    scheduled_times: dict[socket.socket, float] = {}  # of the requests in flight
    latencies = []
    error_count = 0
    sent_count = 0
    request_count = requests_per_second * _LOAD_SECONDS
    start_time = time.perf_counter()
    while len(latencies) < request_count and time.perf_counter() < start_time + 2 * _LOAD_SECONDS:
        timeout = 0.1
        while idle_connections and sent_count < request_count:
            scheduled_time = start_time + sent_count / requests_per_second
            remaining_seconds = scheduled_time - time.perf_counter()
            if remaining_seconds > 0:
                timeout = remaining_seconds
                break
            connection = idle_connections.pop()
            connection.send(_encode_request(rng.choice(user_indexes)))
            scheduled_times[connection] = scheduled_time
            sent_count += 1
        readable_connections, _, _ = select.select(list(scheduled_times), [], [], timeout)
        for connection in readable_connections:
            response = _receive_response(connection)
            latencies.append(time.perf_counter() - scheduled_times.pop(connection))
            if not response.startswith(b"HTTP/1.1 200"):
                error_count += 1
            idle_connections.append(connection)
    for connection in itertools.chain(idle_connections, scheduled_times):
        connection.close()
    return np.array(latencies), error_count + request_count - len(latencies)


def _measure_latency(
    deployment: LocalDeployment,
    worker: ServiceProcess,
    items: list[str],
    user_indexes: Sequence[int],
    requests_per_second: int,
    events_per_second: int = 0,
) -> list[Any]:
    settings = deployment.kafka_settings
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        initial_count = worker.get_metric("nextapp_messages_total")
        producer_future = executor.submit(
            _produce_events,
            settings.kafka[0],
            settings.events_topic,
            deployment.partition_count,
            items,
            events_per_second,
        )
        if events_per_second:
            worker.wait_until(lambda: worker.get_metric("nextapp_messages_total") > initial_count, "the first event")
        initial_cpu_seconds = get_process_cpu_seconds(worker.popen.pid)
        latencies, failure_count = _run_request_load(worker.port, user_indexes, requests_per_second)
        used_cores = (get_process_cpu_seconds(worker.popen.pid) - initial_cpu_seconds) / _LOAD_SECONDS
        lag = worker.get_metric("nextapp_lag_records")
        producer_future.result()
    deployment.wait_until_consumed(worker)
    quantiles = [f"{seconds * 1000:.1f}" for seconds in np.quantile(latencies, [0.5, 0.9, 0.99])]
    return [requests_per_second, events_per_second, *quantiles, failure_count, round(lag), f"{used_cores:.2f}"]


def _generate_latency_rows(context: BenchmarkContext, deployment: LocalDeployment) -> Iterator[list[Any]]:
    items = [event.item for event in context.primary_events]
    all_users = range(_USER_COUNT)
    client = deployment.kafka_settings.client
    deployment.send_messages(
        [
            Message("event", f"u{index % _USER_COUNT}", 1.6e9 + index, items[index % len(items)])
            for index in range(3 * _USER_COUNT)
        ]
    )
    worker = deployment.start_worker()
    deployment.wait_until_consumed(worker, timeout=600)
    for requests_per_second, events_per_second in [(2000, 0), (1000, 5000), (2000, 5000)]:
        cells = _measure_latency(deployment, worker, items, all_users, requests_per_second, events_per_second)
        yield [client, "in memory", *cells]
    if client != "confluent":
        return

    worker.stop()
    worker = deployment.start_worker("--memory", "16MB").wait_until_ready()
    yield [client, "on disk", *_measure_latency(deployment, worker, items, all_users, requests_per_second=200)]

    deployment.wait_for_rebalance(worker, deployment.start_worker())
    metrics = fetch_url(f"{worker.url}/metrics")
    local_partition = 1 if 'nextapp_users{deployment="main",partition="1"}' in metrics else 0
    remote_users = [index for index in all_users if get_user_partition(f"u{index}", 2) != local_partition]
    cells = _measure_latency(deployment, worker, items, remote_users, requests_per_second=200)
    yield [client, "forwarded, on disk", *cells]


def benchmark_predict_latency(context: BenchmarkContext) -> None:
    """Print the latency of POST /predict for users in memory, on disk and on another worker."""

    def generate_rows(address: str) -> Iterator[list[Any]]:
        for client in reversed(CLIENT_MODULES):
            with open_deployment(address, context.temporary_directory, 2, client) as deployment:
                yield from _generate_latency_rows(context, deployment)

    header = ["client", "users", "requests/s", "events/s", "p50 ms", "p90", "p99", "refused", "lag", "worker's cores"]
    with context.create_broker() as broker:
        print_table(f"`POST /predict` among {_USER_COUNT:,} users", header, generate_rows(broker.address))
