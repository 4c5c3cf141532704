"""The accuracy, time and memory that `nextapp state repartition` costs."""

from typing import Any

import numpy as np
from nextapp.stream.wire.messages import Message

from tests.support.deployment import LocalDeployment, open_deployment

from .common import (
    BenchmarkContext,
    CommandCost,
    measure_command,
    print_table,
)
from .many_users import write_many_user_checkpoint


def _run_repartition(deployment: LocalDeployment, partition_count: int) -> CommandCost:
    flags = ["--partitions", partition_count, "--yes", *deployment.kafka_flags, "--state", deployment.state_url]
    return measure_command("state", "repartition", *flags)


def _serve_events(deployment: LocalDeployment, events: list[Message], session_gap: float) -> np.ndarray:
    """Process `events` in a new worker, and return its target count and its sum of reciprocal ranks."""
    deployment.send_messages(events)
    worker = deployment.start_worker("--repeats", "keep", "--session-gap", f"{session_gap}s").wait_until_ready()
    deployment.wait_until_consumed(worker, timeout=600)
    target_count = worker.get_metric("nextapp_targets_total", model="blend")
    reciprocal_rank_sum = worker.get_metric("nextapp_reciprocal_ranks_total", model="blend", k=10)
    worker.stop()
    return np.array([target_count, reciprocal_rank_sum])


def _measure_accuracy(context: BenchmarkContext, address: str, dataset_name: str) -> list[Any]:
    events = context.get_messages(dataset_name)
    session_gap = context.build_settings(dataset_name).session_gap
    split_index = len(events) // 2
    with open_deployment(address, context.temporary_directory, 8, "confluent") as deployment:
        baseline_totals = _serve_events(deployment, events, session_gap)
    with open_deployment(address, context.temporary_directory, 2, "confluent") as deployment:
        repartitioned_totals = _serve_events(deployment, events[:split_index], session_gap)
        _run_repartition(deployment, 8)
        repartitioned_totals += _serve_events(deployment, events[split_index:], session_gap)
        records = deployment.read_records(deployment.kafka_settings.predictions_topic)
    prediction_count = sum(1 for _, record in records if record.value)
    mrrs = [f"{rank_sum / target_count:.4f}" for target_count, rank_sum in (baseline_totals, repartitioned_totals)]
    return [dataset_name, len(events), prediction_count, *mrrs]


def benchmark_repartition(context: BenchmarkContext, user_count: int = 1_000_000) -> None:
    """Print MRR@10 with a repartition in the middle of each dataset, and the cost of moving `user_count` users."""
    with context.create_broker() as broker:
        header = ["log", "events", "predictions", "MRR@10, 8 throughout", "2, then 8"]
        rows = (_measure_accuracy(context, broker.address, name) for name in context.datasets)
        print_table("A repartition in the middle of a log", header, rows)
        with open_deployment(broker.address, context.temporary_directory, 1, "confluent") as deployment:
            write_many_user_checkpoint(deployment, user_count)
            cost = _run_repartition(deployment, 8)
        print_table(
            f"{user_count:,} simulated users, from 1 partition to 8",
            ["seconds", "peak MB"],
            [[round(cost.seconds), round(cost.peak_memory_mb)]],
        )
