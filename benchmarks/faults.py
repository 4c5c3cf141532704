"""Exactly-once output under worker, broker and storage faults."""

import itertools
import os
import time
from collections.abc import Iterator
from typing import Any
from unittest import mock

from nextapp.stream.kafka.client.protocols import CLIENT_MODULES

from deploy.broker import BrokerCluster
from deploy.s3 import run_local_s3
from tests.support.deployment import open_deployment
from tests.support.failover import FAST_FAILOVER_PROPERTIES, run_failover_trials
from tests.support.faults import (
    ConsistencyReport,
    FaultInjectionRun,
    inject_broker_restart,
    inject_full_disk,
    inject_unwritable_store,
    inject_worker_freeze,
    make_broker_freeze_fault,
    make_kill_fault,
)

from .common import (
    BenchmarkContext,
    print_table,
)

_PARTITION_COUNT = 4
_REPORT_HEADER = ("events", "missing", "differing", "repeated", "totals agree", "peak MB", "notes")


def _format_report(report: ConsistencyReport) -> list[Any]:
    return [
        report.expected_count,
        report.missing_count,
        report.mismatch_count,
        report.duplicate_count,
        report.has_matching_state,
        round(report.peak_memory_mb),
        ", ".join(f"{count} {name}" for name, count in report.fault_counts.items()),
    ]


def benchmark_faults(context: BenchmarkContext) -> None:
    """Print the differences from a fault-free run for each fault and client library, on one broker."""
    faults_by_label = {
        "50 `kill -9`s": make_kill_fault(50),
        "broker restart": inject_broker_restart,
        "broker frozen for 60 s": make_broker_freeze_fault(60),
        "worker frozen past its session": inject_worker_freeze,
        "unwritable store": inject_unwritable_store,
        "full disk": inject_full_disk,
        "20 `kill -9`s, on S3": make_kill_fault(20),
    }

    def measure_row(label: str, client: str) -> list[Any]:
        with open_deployment(broker.address, context.temporary_directory, _PARTITION_COUNT, client) as deployment:
            if "S3" in label:
                deployment.state_url = f"{s3_server.bucket_url}/{deployment.kafka_settings.group}"
            report = FaultInjectionRun(deployment, broker).run(faults_by_label[label])
        return [label, client, *_format_report(report)]

    with (
        context.create_broker() as broker,
        run_local_s3(context.temporary_directory) as s3_server,
        mock.patch.dict(os.environ, s3_server.environment),
    ):
        rows = itertools.starmap(measure_row, itertools.product(faults_by_label, CLIENT_MODULES))
        print_table("Faults", ["", "client", *_REPORT_HEADER], rows)


def benchmark_failover(context: BenchmarkContext, seed_count: int = 3) -> None:
    """Print the differences from a fault-free run while each of three brokers is restarted and killed."""

    def generate_rows(cluster: BrokerCluster) -> Iterator[list[Any]]:
        for seed, client in itertools.product(range(seed_count), CLIENT_MODULES):
            with open_deployment(cluster.address, context.temporary_directory, _PARTITION_COUNT, client) as deployment:
                (report,) = run_failover_trials(cluster, [FaultInjectionRun(deployment, cluster.brokers[0])], seed)
            yield [seed, client, *_format_report(report)]

    cluster_directory = context.temporary_directory / f"kafka-cluster-{time.time_ns()}"
    with BrokerCluster(cluster_directory, 3, properties=FAST_FAILOVER_PROPERTIES) as cluster:
        print_table("Failover on three brokers", ["seed", "client", *_REPORT_HEADER], generate_rows(cluster))
