"""The memory, checkpoint cost and restart time of one Kafka worker with millions of simulated users."""

import functools
import itertools
import signal
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from nextapp.stream.engine import Engine, MessageBatch
from nextapp.stream.kafka.client.cluster import LATEST_OFFSET
from nextapp.stream.settings import EngineSettings
from nextapp.stream.state.checkpoint import PendingCheckpoint, SourcePosition
from nextapp.stream.wire.decoder import MessageDecoder
from nextapp.stream.wire.messages import Message

from deploy.processes import ServiceProcess, wait_until
from tests.support.deployment import LocalDeployment, open_deployment
from tests.support.process_stats import get_process_cpu_seconds, get_process_memory_bytes

from .common import (
    BenchmarkContext,
    print_table,
)

_COHORT_SIZE = 10_000  # The number of users who are active at the same time.
_EVENTS_PER_USER = 10
_SESSION_TIMEOUT_SECONDS = 20
_WORKER_FLAGS = ("--unfenced", "--memory", "1GB", "--session-timeout", f"{_SESSION_TIMEOUT_SECONDS}s")
_MAX_PROBE_COUNT = 100_000
_WARMUP_PROBE_COUNT = 100
_PROBE_INTERVAL_SECONDS = 0.005
_CHECKPOINT_CLEANUP_SECONDS = 3


def _generate_records(
    user_indexes: np.ndarray, round_index: int, rng: np.random.Generator
) -> Iterator[tuple[int, bytes, bytes]]:
    """Yield one (partition, key, value) event record for each of `user_indexes`."""
    item_indexes = (rng.zipf(1.5, len(user_indexes)) * 7919 + user_indexes % 97 * 31) % 2000
    timestamps = 1_600_000_000 + round_index * 600 + rng.integers(0, 600, len(user_indexes))
    for user, item, timestamp in zip(user_indexes.tolist(), item_indexes.tolist(), timestamps.tolist(), strict=True):
        yield 0, b"user %d" % user, b'{"user":"user %d","ts":%d,"item":"item %d"}' % (user, timestamp, item)


def _measure_growth(deployment: LocalDeployment, worker: ServiceProcess, user_count: int) -> Iterator[list[Any]]:
    """Send the events of `user_count` users, one cohort at a time, and yield a row after each fifth of them."""
    rng = np.random.default_rng(0)
    pid = worker.popen.pid
    initial_cpu_seconds = get_process_cpu_seconds(pid)
    max_lag = 3 * _COHORT_SIZE * _EVENTS_PER_USER
    for start_index in range(0, user_count, _COHORT_SIZE):
        sent_user_count = start_index + _COHORT_SIZE
        cohort = np.arange(start_index, sent_user_count)
        deployment.send_raw_records(
            record for round_index in range(_EVENTS_PER_USER) for record in _generate_records(cohort, round_index, rng)
        )
        worker.wait_until(lambda: deployment.get_consumer_lag() <= max_lag, f"a lag of at most {max_lag}", 600)
        if sent_user_count % (user_count // 5) == 0:
            deployment.wait_until_consumed(worker, timeout=600)
            cpu_seconds = get_process_cpu_seconds(pid) - initial_cpu_seconds
            yield [
                sent_user_count,
                *(f"{get_process_memory_bytes(pid, field) / 1e9:.2f}" for field in ("VmRSS", "VmHWM")),
                round(worker.get_metric("nextapp_disk_bytes") / sent_user_count),
                round(sent_user_count * _EVENTS_PER_USER / cpu_seconds),
            ]


def _measure_startup(deployment: LocalDeployment, *flags: str) -> tuple[ServiceProcess, float]:
    """Start a worker with `flags`, and return it and the seconds until its first prediction."""
    cluster = deployment.cluster
    topic = cluster.get_topic(deployment.kafka_settings.predictions_topic)
    initial_offsets = cluster.list_offsets(topic, LATEST_OFFSET)
    deployment.send_messages([Message("event", "user 0", 1.7e9 + time.monotonic(), "item 0")])
    start_time = time.perf_counter()
    worker = deployment.start_worker(*_WORKER_FLAGS, *flags)
    worker.wait_until(lambda: cluster.list_offsets(topic, LATEST_OFFSET) != initial_offsets, "a prediction", 3600)
    return worker, time.perf_counter() - start_time


def _measure_probe_latencies(deployment: LocalDeployment, has_new_checkpoint: Callable[[], bool]) -> list[float]:
    """Measure event-to-prediction latencies until `has_new_checkpoint()` is true and its cleanup has finished."""
    cluster = deployment.cluster
    topic = cluster.get_topic(deployment.kafka_settings.predictions_topic)
    consumer = cluster.create_consumer(topic.name)
    producer = cluster.create_producer()
    consumer.start_partition(0, cluster.list_offsets(topic, LATEST_OFFSET)[0])
    latencies = []
    deadline = None
    for index in range(_MAX_PROBE_COUNT):
        send_time = time.perf_counter()
        value = b'{"user":"probe","ts":%d,"item":"%d"}' % (1.7e9 + index, index % 5)
        producer.send(deployment.kafka_settings.events_topic, 0, b"probe", value)
        wait_until(lambda: consumer.poll(0.2).records, "the probe's prediction", poll_interval_seconds=0)
        latencies.append(time.perf_counter() - send_time)
        time.sleep(_PROBE_INTERVAL_SECONDS)
        if deadline is None and index % 200 == 0 and has_new_checkpoint():
            deadline = time.monotonic() + _CHECKPOINT_CLEANUP_SECONDS
        if deadline is not None and time.monotonic() > deadline:
            break
    return latencies[_WARMUP_PROBE_COUNT:]


def _measure_checkpoint(deployment: LocalDeployment, worker: ServiceProcess, user_count: int) -> list[Any]:
    """Modify 1% of `user_count` users, and measure the next checkpoint's size and its effect on latency."""
    rng = np.random.default_rng(1)
    initial_files = deployment.checkpoint_store.list_file_sizes()
    initial_checkpoint = deployment.checkpoint_store.list_checkpoints()[0]
    modified_users = rng.choice(user_count, user_count // 100, replace=False)
    deployment.send_raw_records(_generate_records(modified_users, _EVENTS_PER_USER, rng))
    deployment.wait_until_consumed(worker)
    latencies = _measure_probe_latencies(
        deployment, lambda: deployment.checkpoint_store.list_checkpoints()[0] != initial_checkpoint
    )
    store = deployment.checkpoint_store
    written_bytes = sum(size for name, size in store.list_file_sizes().items() if name not in initial_files)
    manifest = store.read_newest_manifest(0)
    if manifest is None:
        raise RuntimeError(f"partition 0 has no manifest in {deployment.state_url}")
    total_bytes = sum(file.size for file in manifest.files)
    median_ms, max_ms = np.quantile(latencies, [0.5, 1]) * 1000
    return [round(total_bytes / 1e6), f"{written_bytes / total_bytes:.2%}", f"{median_ms:.1f}", f"{max_ms:.0f}"]


def benchmark_many_users(context: BenchmarkContext, user_count: int = 5_000_000) -> None:
    """Print a worker's memory, disk use and throughput while it grows to `user_count` users."""
    with (
        context.create_broker() as broker,
        open_deployment(broker.address, context.temporary_directory, 1, "confluent") as deployment,
    ):
        deployment.send_messages([])  # Creates the events topic.
        worker = deployment.start_worker(*_WORKER_FLAGS).wait_until_ready()
        header = ["users", "resident GB", "peak GB", "file bytes per user", "events per CPU second"]
        rows = _measure_growth(deployment, worker, user_count)
        print_table("Simulated users of ten events, under `--memory 1GB`", header, rows)


def write_many_user_checkpoint(deployment: LocalDeployment, user_count: int) -> None:
    """Write a checkpoint of partition 0 with `user_count` users to the store of `deployment`, without a worker."""
    deployment.send_messages([])  # Creates the events topic.
    engine = Engine(EngineSettings(memory=10**9))
    rng = np.random.default_rng(0)
    decoder = MessageDecoder(EngineSettings())
    for start_index, round_index in itertools.product(range(0, user_count, _COHORT_SIZE), range(_EVENTS_PER_USER)):
        records = _generate_records(np.arange(start_index, start_index + _COHORT_SIZE), round_index, rng)
        engine.learn_batch(MessageBatch.from_messages([decoder.decode(value) for _, _, value in records]))
    checkpoint = PendingCheckpoint.from_engine(engine, SourcePosition(topic=deployment.kafka_settings.events_topic))
    store = deployment.checkpoint_store
    store.commit_manifest(checkpoint.write_files(functools.partial(store.write_file, 0)))


def benchmark_checkpoints(context: BenchmarkContext, user_count: int = 1_000_000) -> None:
    """Print the cost of an incremental checkpoint, and the restart times, of a worker with `user_count` users."""
    with (
        context.create_broker() as broker,
        open_deployment(broker.address, context.temporary_directory, 1, "confluent") as deployment,
    ):
        write_many_user_checkpoint(deployment, user_count)
        deployment.cluster.ensure_topic(deployment.kafka_settings.predictions_topic, 1, is_compacted=True)

        worker, empty_disk_seconds = _measure_startup(deployment)
        worker.stop()
        worker, same_disk_seconds = _measure_startup(deployment, "--snapshot-every", "20s")
        print_table(
            f"A checkpoint with 1% of {user_count:,} users changed",
            ["state MB", "written", "produce to receive, median ms", "longest"],
            [_measure_checkpoint(deployment, worker, user_count)],
        )
        worker.stop(signal.SIGKILL)
        time.sleep(_SESSION_TIMEOUT_SECONDS + 1)  # The group removes the killed member after its session timeout.
        _, after_kill_seconds = _measure_startup(deployment)
        print_table(
            "Seconds from a start to the first prediction",
            ["same disk", "after `kill -9`", "empty disk"],
            [[f"{seconds:.1f}" for seconds in (same_disk_seconds, after_kill_seconds, empty_disk_seconds)]],
        )
