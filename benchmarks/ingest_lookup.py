"""The throughput of `nextapp ingest` on Segment calls, and the latency of `nextapp lookup`."""

import concurrent.futures
import http.client
import random
import time

import numpy as np
from nextapp.stream.evaluation.prequential import PrequentialEvaluation
from nextapp.stream.settings import EngineSettings
from nextapp.stream.wire.messages import Message

from deploy.processes import ServiceProcess
from tests.support.deployment import LocalDeployment, open_deployment
from tests.support.process_stats import get_process_cpu_seconds
from tests.support.segment_calls import encode_segment_calls, inject_duplicate_batches

from .common import (
    BenchmarkContext,
    print_table,
)

_PARTITION_COUNT = 4
_LOOKUP_USER_COUNT = 100_000
_CONNECTION_COUNT = 4
_REQUESTS_PER_SECOND = 250  # per connection
_LOAD_SECONDS = 20


def _measure_lookup_latencies(service: ServiceProcess, seed: int) -> list[float]:
    """Return each request's latency from its scheduled time, which avoids coordinated omission."""
    connection = http.client.HTTPConnection("127.0.0.1", service.port)
    rng = random.Random(seed)
    start_time = time.perf_counter()
    latencies = []
    for index in range(_REQUESTS_PER_SECOND * _LOAD_SECONDS):
        scheduled_time = start_time + index / _REQUESTS_PER_SECOND
        time.sleep(max(scheduled_time - time.perf_counter(), 0))
        user_id = f"u{rng.randrange(_LOOKUP_USER_COUNT)}"
        connection.request("GET", f"/users/{user_id}/next?k=5")
        if b'"items"' not in connection.getresponse().read():
            raise RuntimeError(f"lookup returned no prediction for user {user_id}")
        latencies.append(time.perf_counter() - scheduled_time)
    return latencies


def _benchmark_ingest(context: BenchmarkContext, deployment: LocalDeployment) -> None:
    group = deployment.kafka_settings.group
    source_topic = f"analytics-{group}"
    values = inject_duplicate_batches(encode_segment_calls(context.primary_events))
    deployment.send_raw_records(((0, None, value) for value in values), source_topic, 1)
    ingest_flags = ["--from", source_topic, "--preset", "segment", "--partitions", _PARTITION_COUNT]
    service = deployment.start_service("ingest", *ingest_flags).wait_until_ready()
    initial_cpu_seconds = get_process_cpu_seconds(service.popen.pid)
    deployment.wait_until_consumed(service, f"{group}-ingest", source_topic)
    record_count = service.get_metric("nextapp_ingest_records_total")
    cpu_seconds = get_process_cpu_seconds(service.popen.pid) - initial_cpu_seconds

    worker = deployment.start_worker()
    deployment.wait_until_consumed(worker)
    target_count = worker.get_metric("nextapp_targets_total", model="blend")
    mrr = worker.get_metric("nextapp_reciprocal_ranks_total", model="blend", k=10) / target_count
    duplicate_count = worker.get_metric("nextapp_messages_total", outcome="duplicate")
    reference = PrequentialEvaluation(
        context.primary_dataset, EngineSettings(), partition_count=_PARTITION_COUNT, sync_shared_models=False
    ).run()
    reference_mrr = reference.build_summary()["models"]["blend"]["mrr@10"]
    header = ["records per CPU second", "retries dropped", "MRR@10", "on the clean log"]
    row = [round(record_count / cpu_seconds), round(duplicate_count), mrr, reference_mrr]
    print_table("As Segment events, through `ingest`", header, [row])


def _benchmark_lookup(context: BenchmarkContext, deployment: LocalDeployment) -> None:
    items = [event.item for event in context.primary_events]
    deployment.send_messages(
        [Message("event", f"u{index}", 1.6e9 + index, items[index % len(items)]) for index in range(_LOOKUP_USER_COUNT)]
    )
    worker = deployment.start_worker()
    deployment.wait_until_consumed(worker)
    worker.stop()
    service = deployment.start_service("lookup").wait_until_ready()
    with concurrent.futures.ThreadPoolExecutor(_CONNECTION_COUNT) as executor:
        results = executor.map(lambda seed: _measure_lookup_latencies(service, seed), range(_CONNECTION_COUNT))
        latencies = np.concatenate(list(results))
    row = [f"{seconds * 1000:.2f}" for seconds in np.quantile(latencies, [0.5, 0.99])]
    title = f"`lookup`: {_LOOKUP_USER_COUNT:,} users, {_CONNECTION_COUNT * _REQUESTS_PER_SECOND:,} requests/s"
    print_table(title, ["p50 ms", "p99"], [row])


def benchmark_ingest_and_lookup(context: BenchmarkContext) -> None:
    """Print the throughput and the resulting accuracy of `ingest`, and the latency of `lookup`."""
    with context.create_broker() as broker:
        for run_benchmark in (_benchmark_ingest, _benchmark_lookup):
            with open_deployment(broker.address, context.temporary_directory, _PARTITION_COUNT) as deployment:
                run_benchmark(context, deployment)
