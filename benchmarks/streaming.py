"""Worker throughput and end-to-end latency through a broker on the same machine."""

import contextlib
import json
import threading
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import confluent_kafka
import msgspec
import numpy as np
from nextapp.stream.engine import MessageBatch, tune_garbage_collector
from nextapp.stream.kafka.client.protocols import CLIENT_MODULES
from nextapp.stream.settings import EngineSettings
from nextapp.stream.wire.messages import Message, encode_message

from deploy.broker import LocalBroker
from deploy.processes import ServiceProcess, fetch_url, wait_until
from tests.support.deployment import LocalDeployment, open_deployment
from tests.support.faults import suspend_processes
from tests.support.process_stats import get_process_cpu_seconds
from tests.support.synthetic_events import train_engine_on_batches

from .common import (
    BenchmarkContext,
    measure_command,
    measure_cpu_seconds,
    print_table,
)

# The session timeout must outlast the time for which the workers are suspended.
_BACKLOG_FLAGS = ("--repeats", "keep", "--session-timeout", "120s")
_PREDICTION_BYTES = 300
_LATENCY_EVENT_COUNT = 15_000
_LATENCY_EVENTS_PER_SECOND = 1000


class _BacklogCost(NamedTuple):
    wall_seconds: float
    worker_cpu_seconds: float
    broker_cpu_seconds: float


def _replicate_users(context: BenchmarkContext, copy_count: int) -> list[Message]:
    """Return the primary dataset with `copy_count` copies of each user."""
    return [
        msgspec.structs.replace(event, user=f"{event.user} {copy_index}")
        for event in context.primary_events
        for copy_index in range(copy_count)
    ]


def _measure_client_loop(deployment: LocalDeployment, record_count: int) -> float:
    """Return the CPU seconds that a worker's clients need to read `record_count` records and send one for each."""
    output_topic = deployment.cluster.ensure_topic(f"client-loop-{deployment.kafka_settings.group}", 1).name
    consumer = deployment.cluster.create_consumer(deployment.kafka_settings.events_topic)
    producer = deployment.cluster.create_producer()
    value = b"x" * _PREDICTION_BYTES
    consumer.start_partition(0, 0)
    tune_garbage_collector()  # A worker does the same.
    start_time = time.process_time()
    consumed_count = 0
    while consumed_count < record_count:
        for record in consumer.poll(0.2).records.get(0, ()):
            producer.send(output_topic, 0, record.key, value)
            consumed_count += 1
        if producer.unacknowledged_count > 20_000 or consumed_count == record_count:
            producer.flush(60)
    return time.process_time() - start_time


def _get_learned_count(worker: ServiceProcess) -> int:
    return json.loads(fetch_url(f"{worker.url}/live.json?after=inf"))["outcomes"]["learned"]


def _measure_backlog(
    deployment: LocalDeployment, broker: LocalBroker, events: Sequence[Message], worker_count: int, *flags: str
) -> _BacklogCost:
    """Send `events` while `worker_count` workers are suspended, and measure how they process that backlog."""
    workers = [deployment.start_worker(*_BACKLOG_FLAGS, *flags) for _ in range(worker_count)]
    deployment.wait_for_rebalance(*workers)
    pids = [*(worker.popen.pid for worker in workers), broker.process.pid if broker.process else 0]
    with suspend_processes(*(worker.popen for worker in workers)):
        deployment.send_messages(events)
        start_time = time.perf_counter()
        initial_cpu_seconds = list(map(get_process_cpu_seconds, pids))
    wait_until(
        lambda: sum(map(_get_learned_count, workers)) >= len(events),
        "the backlog to be processed",
        timeout_seconds=600,
        poll_interval_seconds=0.1,
    )
    wall_seconds = time.perf_counter() - start_time
    *worker_seconds, broker_seconds = np.array(list(map(get_process_cpu_seconds, pids))) - initial_cpu_seconds
    return _BacklogCost(wall_seconds, sum(worker_seconds), broker_seconds)


def _benchmark_throughput(context: BenchmarkContext, broker: LocalBroker) -> None:
    events = _replicate_users(context, 8)
    batches = [MessageBatch.from_messages(events)]
    settings = EngineSettings(repeats="keep")
    engine_seconds = measure_cpu_seconds(lambda: train_engine_on_batches(settings, batches), run_count=2)

    def measure_run(client: str, *flags: str) -> list[float]:
        with open_deployment(broker.address, context.temporary_directory, 1, client) as deployment:
            cost = _measure_backlog(deployment, broker, events, 1, *flags)
            return [cost.wall_seconds, cost.worker_cpu_seconds, _measure_client_loop(deployment, len(events))]

    def measure_row(client: str, *flags: str) -> list[Any]:
        runs = [measure_run(client, *flags) for _ in range(3)]
        wall_seconds, worker_seconds, client_seconds = np.median(runs, axis=0).tolist()
        with open_deployment(broker.address, context.temporary_directory, 1, client) as deployment:
            dataset_path = context.dataset_paths[context.primary_dataset_name]
            replay_seconds = measure_command("replay", dataset_path, *deployment.kafka_flags).seconds
        return [
            " ".join([client, *flags]),
            round(len(events) / wall_seconds),
            *(f"{seconds / len(events) * 1e6:.1f}" for seconds in (worker_seconds, engine_seconds, client_seconds)),
            f"{(worker_seconds - engine_seconds) / client_seconds:.2f}",
            round(len(context.primary_dataset) / replay_seconds),
        ]

    header = [
        "client",
        "events/s",
        "CPU µs per event",
        "the engine's",
        "a bare loop's",
        "the rest, in bare loops",
        "`replay`, events/s",
    ]
    rows = (measure_row(client, *flags) for client in CLIENT_MODULES for flags in ((), ("--unfenced",)))
    print_table("Kafka to Kafka, one worker", header, rows)


def _benchmark_worker_scaling(context: BenchmarkContext, broker: LocalBroker) -> None:
    # With many copies, the four partitions get about the same number of very active users.
    events = _replicate_users(context, 24)

    def measure_row(worker_count: int) -> list[Any]:
        with open_deployment(broker.address, context.temporary_directory, 4) as deployment:
            cost = _measure_backlog(deployment, broker, events, worker_count)
        return [
            worker_count,
            round(len(events) / cost.wall_seconds),
            f"{cost.worker_cpu_seconds / cost.wall_seconds:.2f}",
            f"{cost.broker_cpu_seconds / cost.wall_seconds:.2f}",
        ]

    print_table("Four partitions", ["workers", "events/s", "their cores", "the broker's"], map(measure_row, (1, 2)))


def _create_prediction_consumer(deployment: LocalDeployment, isolation_level: str) -> Any:
    consumer = confluent_kafka.Consumer(
        {
            "bootstrap.servers": deployment.kafka_settings.kafka[0],
            "group.id": "reader",
            "enable.auto.commit": False,
            "isolation.level": isolation_level,
            "socket.nagle.disable": True,
        }
    )
    consumer.assign([confluent_kafka.TopicPartition(deployment.kafka_settings.predictions_topic, 0, 0)])
    return consumer


def _measure_latency(
    deployment: LocalDeployment, events: Sequence[Message], isolation_level: str, *flags: str
) -> list[float]:
    """Return the fraction of engine latencies of at most 0.75 ms, and the end-to-end p50, p90 and p99 in ms."""
    worker = deployment.start_worker(*flags).wait_until_ready()
    consumer = _create_prediction_consumer(deployment, isolation_level)
    producer = deployment.cluster.create_producer()
    send_times = np.zeros(len(events))
    receive_times = np.zeros(len(events))

    def send_events(indexes: range) -> None:
        start_time = time.perf_counter()
        for index in indexes:
            scheduled_time = start_time + (index - indexes.start) / _LATENCY_EVENTS_PER_SECOND
            time.sleep(max(scheduled_time - time.perf_counter(), 0))
            send_times[index] = time.perf_counter()
            event = events[index]
            producer.send(deployment.kafka_settings.events_topic, 0, event.user.encode(), encode_message(event))

    def run_phase(indexes: range) -> np.ndarray:
        """Send the events at `indexes`, wait for their predictions, and return two cumulative histogram buckets."""
        threading.Thread(target=send_events, args=(indexes,), daemon=True).start()
        deadline = time.monotonic() + 3 * len(indexes) / _LATENCY_EVENTS_PER_SECOND
        while not receive_times[indexes[-1]]:
            if time.monotonic() > deadline:
                raise TimeoutError(f"timed out waiting for the prediction of offset {indexes[-1]}")
            record = consumer.poll(0.2)
            if record is not None:
                receive_times[msgspec.json.decode(record.value())["source"]["offset"]] = time.perf_counter()
        return np.array(
            [worker.get_metric("nextapp_engine_latency_seconds_bucket", le=bound) for bound in ("0.00075", "+Inf")]
        )

    warmup_count = len(events) // 3  # The warm-up opens connections and lets the broker's JIT compiler run.
    with contextlib.closing(consumer):
        warmup_buckets = run_phase(range(warmup_count))
        fast_count, total_count = run_phase(range(warmup_count, len(events))) - warmup_buckets
    latencies_ms = (receive_times - send_times)[warmup_count:] * 1000
    return [fast_count / total_count, *np.quantile(latencies_ms, [0.5, 0.9, 0.99])]


def _benchmark_latency(context: BenchmarkContext, broker: LocalBroker) -> None:
    events = context.primary_events[:_LATENCY_EVENT_COUNT]

    def measure_run(isolation_level: str, *flags: str) -> list[float]:
        # The producer and the consumer share two cores with the worker, so they use the client that needs less CPU.
        with open_deployment(broker.address, context.temporary_directory, 1, "confluent") as deployment:
            return _measure_latency(deployment, events, isolation_level, *flags)

    def measure_row(client: str, isolation_level: str, *flags: str) -> list[Any]:
        runs = np.array([measure_run(isolation_level, "--client", client, *flags) for _ in range(5)])
        fast_fraction, *quantiles = np.median(runs, axis=0)
        p90_values = runs[:, 2]
        return [
            " ".join([client, *flags]),
            isolation_level,
            f"{fast_fraction:.1%}",
            *(f"{milliseconds:.1f}" for milliseconds in quantiles),
            f"{p90_values.min():.1f} to {p90_values.max():.1f}",
        ]

    header = ["client", "reader", "engine within 0.75 ms", "produce to receive, p50 ms", "p90", "p99", "p90's range"]
    cases = [("read_uncommitted",), ("read_committed",), ("read_committed", "--unfenced")]
    rows = (measure_row(client, *case) for client in CLIENT_MODULES for case in cases)
    print_table(f"Latency at {_LATENCY_EVENTS_PER_SECOND:,} events/s", header, rows)


def benchmark_kafka(context: BenchmarkContext) -> None:
    """Print the throughput of one and of two workers, and the latency from an event to its prediction."""
    with context.create_broker() as broker:
        _benchmark_throughput(context, broker)
        _benchmark_worker_scaling(context, broker)
        _benchmark_latency(context, broker)
