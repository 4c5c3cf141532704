"""The definitions of a worker's operational metrics. Both `/metrics` and docs/metrics.md are generated from them.

To export a value, add a row to the table of the object that has it, and run `metric_docs`. No label may contain a
user id or an item name.

A new counter needs no field: increment `processor.named_counts[NAME]` in the engine, and add a row to
`ENGINE_COUNTERS` whose getter returns `counters.named_counts[NAME]`.
"""

import dataclasses
import shutil
import time
from collections.abc import Callable
from typing import Any, Literal

from ..engine import CORRECTIONS, EngineCounters, EngineStats, label_outcome_counts
from .monitor import WorkerMonitor
from .partition_registry import PartitionStatus


@dataclasses.dataclass(frozen=True)
class MetricDescription:
    """The name and the documentation of a metric.

    Attributes
    ----------
    metric_type
        The Prometheus type.
    name
        The name without the prefix `nextapp_`, and for a counter without the suffix `_total`.
    help_text
        The HELP line, which is also the description in the manual.
    label_names
        The labels other than `deployment`, and other than `partition` in a per-partition table.
    docs_note
        Markdown that the manual adds after `help_text`.
    """

    metric_type: Literal["counter", "gauge", "histogram"]
    name: str
    help_text: str
    label_names: tuple[str, ...] = dataclasses.field(default=(), kw_only=True)
    docs_note: str = dataclasses.field(default="", kw_only=True)


@dataclasses.dataclass(frozen=True)
class MetricDefinition[Source](MetricDescription):
    """A metric that `get_value` reads from a `Source` at scrape time.

    `get_value` returns a number, None to omit the sample, or a `WeightedLatencyHistogram`. With labels it returns a
    mapping to numbers, whose keys are label values, or tuples of them if there are several labels.
    """

    get_value: Callable[[Source], Any]


def _get_disk_free_ratio(stats: EngineStats) -> float | None:
    try:
        usage = shutil.disk_usage(stats.user_store_path)
        return usage.free / (usage.used + usage.free)  # `usage.total` would include the blocks reserved for root.
    except OSError, ZeroDivisionError:  # A temporary database has no path.
        return None


def _get_pending_deletion_age_seconds(status: PartitionStatus) -> float:
    deletion_time = status.oldest_pending_deletion_time
    return time.time() - deletion_time if deletion_time else 0.0


ENGINE_COUNTERS: list[MetricDefinition[EngineCounters]] = [
    MetricDefinition(
        "counter",
        "messages",
        "Messages, by outcome.",
        lambda counters: label_outcome_counts(counters.outcome_counts),
        label_names=("outcome",),
    ),
    MetricDefinition(
        "counter",
        "corrections",
        "Events whose timestamp was corrected, or that exceeded the user's contribution cap.",
        lambda counters: dict(zip(CORRECTIONS, counters.correction_counts, strict=True)),
        label_names=("kind",),
        docs_note="See [traffic](traffic.md).",
    ),
]
"""Summed over the batches that this process has published, so they start at zero and exclude replay."""

WORKER_METRICS: list[MetricDefinition[WorkerMonitor]] = [
    MetricDefinition(
        "counter", "rejects", "Rejected records.", lambda monitor: monitor.reject_counts, label_names=("reason",)
    ),
    MetricDefinition(
        "counter",
        "dropped_fields",
        "Invalid optional fields that were dropped.",
        lambda monitor: monitor.dropped_field_counts,
        label_names=("field",),
        docs_note="`ingest` exports it too.",
    ),
    MetricDefinition(
        "counter",
        "snapshot_failures",
        "Checkpoints that could not be written.",
        lambda monitor: monitor.checkpoint_failure_count,
    ),
    MetricDefinition(
        "counter",
        "model_failures",
        "Failed calls of plugin models, including those during replay.",
        lambda monitor: monitor.plugin_failure_counts,
        label_names=("model", "method"),
        docs_note="See [your own models](python.md#when-it-fails).",
    ),
    MetricDefinition(
        "gauge",
        "kafka_contact_timestamp_seconds",
        "When a broker last responded. It advances on an idle topic, and stops in an outage.",
        lambda monitor: monitor.last_broker_response_time,
        docs_note="`ingest` exports it too.",
    ),
    MetricDefinition(
        "gauge",
        "topic_partitions",
        "The partitions of the events topic, including those assigned to other workers.",
        lambda monitor: monitor.topic_partition_count,
    ),
    MetricDefinition(
        "gauge",
        "erase_within_seconds",
        "The deadline for an erasure.",
        lambda monitor: monitor.erase_within_seconds,
        docs_note="It is the `--erase-within` setting.",
    ),
    MetricDefinition(
        "histogram",
        "engine_latency_seconds",
        "The time to learn, rank and encode a message's batch.",
        lambda monitor: monitor.engine_latency,
    ),
    MetricDefinition(
        "histogram",
        "record_latency_seconds",
        "The time from a record's timestamp to sending its prediction.",
        lambda monitor: monitor.record_latency,
    ),
]

ENGINE_GAUGES: list[MetricDefinition[EngineStats]] = [
    MetricDefinition("gauge", "users", "Users, in memory and on disk.", lambda stats: stats.user_count),
    MetricDefinition("gauge", "active_users", "Users in memory.", lambda stats: stats.active_user_count),
    MetricDefinition("gauge", "items", "Known items.", lambda stats: stats.item_count),
    MetricDefinition("gauge", "state_bytes", "The size of the state arrays.", lambda stats: stats.allocated_bytes),
    MetricDefinition("gauge", "disk_bytes", "The size of the local user file.", lambda stats: stats.user_store_bytes),
    MetricDefinition(
        "gauge", "disk_free_ratio", "The free fraction of the disk that has the local user file.", _get_disk_free_ratio
    ),
    MetricDefinition(
        "gauge",
        "neural_trained_timestamp_seconds",
        "When the neural version in use was trained.",
        lambda stats: stats.neural_status.trained_at,
    ),
    MetricDefinition(
        "gauge",
        "neural_degraded",
        "1 if the latest neural version could not be loaded.",
        lambda stats: stats.neural_status.is_degraded,
    ),
]
"""Exported for each assigned partition."""

PARTITION_GAUGES: list[MetricDefinition[PartitionStatus]] = [
    MetricDefinition("gauge", "lag_records", "Records not yet learned.", lambda status: status.lag_records),
    MetricDefinition(
        "gauge",
        "snapshot_timestamp_seconds",
        "When the state store last had all of the partition's state, or when the partition was assigned.",
        lambda status: status.last_checkpoint_time,
    ),
    MetricDefinition(
        "gauge",
        "erasure_pending_seconds",
        "The age of the oldest forget whose user is not yet erased from the checkpoints and the local file, or 0.",
        _get_pending_deletion_age_seconds,
    ),
]
"""Exported for each assigned partition."""

# `PredictEndpoint` updates these on each request, so they have no getter.
PREDICT_REQUESTS = MetricDescription("counter", "predict_requests", "Requests to /predict.", label_names=("status",))
PREDICT_FORWARDED = MetricDescription(
    "counter", "predict_forwarded", "Requests to /predict that another worker answered."
)
PREDICT_LATENCY = MetricDescription(
    "histogram", "predict_latency_seconds", "The time from reading a request's body to having its prediction."
)
PREDICT_METRICS = [PREDICT_REQUESTS, PREDICT_FORWARDED, PREDICT_LATENCY]
