"""A worker's counters since the process started, and its liveness and readiness."""

import collections
import dataclasses
import logging
import math
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..datasets.dataset import ReadStatistics
from ..engine import PLUGIN_METHODS, Engine, EngineCounters, Outcome
from ..metrics.drift import DriftEvent
from ..wire.messages import OPTIONAL_FIELDS, REJECTION_REASONS
from .partition_registry import PartitionRegistry, PartitionStatus
from .prometheus import WeightedLatencyHistogram
from .user_activity import UserActivityTracker

_LIVENESS_TIMEOUT_SECONDS = 120.0
_PLUGIN_FAILURE_LOG_INTERVAL_SECONDS = 60.0
_MAX_CHART_ANNOTATIONS = 200
_ANNOTATION_DEDUPLICATION_WINDOW = 4
_COUNTER_FIELD_NAMES = tuple(field.name for field in dataclasses.fields(EngineCounters))

logger = logging.getLogger(__name__)


class ChartAnnotation(NamedTuple):
    """A marker on the dashboard's charts. The field names are keys of `/live.json`."""

    time: float
    kind: str  # "drift" or "version".
    text: str


class WorkerMonitor:
    """Collects what the metrics, the health probes and the dashboard report about one process.

    One thread writes, and others read without a lock. Arrays and the key sets of dictionaries are therefore never
    modified in place, only replaced.

    Parameters
    ----------
    engine
        Any engine with the worker's settings. Only its model names and the shapes of its counters are read.
    deployment
        The value of the `deployment` label.

    Attributes
    ----------
    counters
        The sum of the engines' counts over all batches that this process has published. Replay is not included.
    partitions
        The partitions that are assigned to this process.
    activity_tracker
        Records recent events of individual users for the dashboard, if that is enabled.
    is_finished
        Whether a finite input has been processed completely.
    """

    def __init__(self, engine: Engine, deployment: str = "main") -> None:
        self.deployment_name = deployment
        self.model_names = engine.model_names
        self.primary_model = engine.primary_model
        self.reported_models = engine.reported_models
        self.partitions = PartitionRegistry()

        self.counters = _create_zero_counters(engine.get_counters())
        self.reject_counts = dict.fromkeys(REJECTION_REASONS, 0)
        self.drift_counts = dict.fromkeys(self.model_names, 0)
        self.dropped_field_counts = dict.fromkeys(OPTIONAL_FIELDS, 0)
        self.plugin_failure_counts = {(model, method): 0 for model in engine.plugin_names for method in PLUGIN_METHODS}
        self.checkpoint_failure_count = 0
        self.engine_latency = WeightedLatencyHistogram()
        self.record_latency = WeightedLatencyHistogram()
        self._next_plugin_failure_log_times = dict.fromkeys(self.plugin_failure_counts, 0.0)

        self.last_broker_response_time: float | None = None
        self.topic_partition_count: int | None = None
        self.erase_within_seconds: float | None = None

        self.chart_annotations = collections.deque[ChartAnnotation](maxlen=_MAX_CHART_ANNOTATIONS)
        self.activity_tracker: UserActivityTracker | None = None

        self.is_finished = False
        self.is_ready = False
        self._last_heartbeat_time = time.monotonic()

    @property
    def outcome_counts(self) -> np.ndarray:
        """The number of messages, by `Outcome`."""
        return self.counters.outcome_counts

    @property
    def correction_counts(self) -> np.ndarray:
        """The number of events that needed each entry of `CORRECTIONS`."""
        return self.counters.correction_counts

    @property
    def is_alive(self) -> bool:
        """Whether the main loop has recorded a heartbeat within the liveness timeout."""
        return time.monotonic() - self._last_heartbeat_time < _LIVENESS_TIMEOUT_SECONDS

    def register_partition(self, partition_id: int, engine: Engine) -> PartitionStatus:
        """Start reporting `engine` as the partition `partition_id`, and return its status."""
        status = self.partitions.add_partition(partition_id, engine)
        self.update_reported_models(engine)
        return status

    def unregister_partition(self, partition_id: int) -> None:
        """Stop serving and reporting the partition `partition_id`."""
        self.partitions.remove_partition(partition_id)
        if self.activity_tracker is not None:
            # This process would not see later deletions of the partition's users, so their activity is discarded.
            self.activity_tracker = UserActivityTracker()

    def update_reported_models(self, engine: Engine) -> None:
        """Also report any model that has become active in `engine`."""
        self.reported_models = self.reported_models | engine.reported_models

    def record_batch(self, before: EngineCounters, after: EngineCounters, duration_seconds: float) -> None:
        """Count a batch that took `duration_seconds`, and changed an engine's counters from `before` to `after`."""
        increments = {name: getattr(after, name) - getattr(before, name) for name in _COUNTER_FIELD_NAMES}
        self.counters = EngineCounters(
            **{name: getattr(self.counters, name) + increment for name, increment in increments.items()}
        )
        self.engine_latency.observe(duration_seconds, sum(increments["outcome_counts"].tolist()))

    def record_skipped_messages(
        self, reasons: Sequence[str], filtered_count: int = 0, forwarded_count: int = 0
    ) -> None:
        """Count messages that did not reach an engine.

        `reasons` has one entry for each rejected message. `filtered_count` messages were filtered out, and
        `forwarded_count` were forwarded to another partition.
        """
        outcome_counts = self.outcome_counts.copy()
        outcome_counts[Outcome.REJECTED] += len(reasons)
        outcome_counts[Outcome.FILTERED] += filtered_count
        outcome_counts[Outcome.PASSED_ON] += forwarded_count
        self.counters = dataclasses.replace(self.counters, outcome_counts=outcome_counts)
        for reason in reasons:
            self.reject_counts[reason] += 1

    def record_skipped_rows(self, statistics: ReadStatistics) -> None:
        """Count the rejected rows, filtered rows and dropped fields in the `statistics` of a dataset."""
        self.record_skipped_messages(list(statistics.rejection_counts.elements()), statistics.filtered_count)
        self.record_dropped_fields(statistics.dropped_field_counts.copy())

    def record_dropped_fields(self, field_counts: collections.Counter[str]) -> None:
        """Add a decoder's `field_counts` to the totals, and clear them."""
        while field_counts:
            field, count = field_counts.popitem()
            self.dropped_field_counts[field] += count

    def record_drift(self, drift: DriftEvent, *, is_primary_model: bool) -> None:
        """Count `drift`, and mark it on the dashboard if `is_primary_model`."""
        self.drift_counts[drift.model] += 1
        if is_primary_model:
            self.chart_annotations.append(ChartAnnotation(time.time(), "drift", str(drift)))

    def record_plugin_failure(self, model: str, method: str, summary: str) -> None:
        """Count a failed call of `method` of the plugin `model`, and log `summary` at most once a minute."""
        key = (model, method)
        self.plugin_failure_counts[key] += 1
        now = time.monotonic()
        if now >= self._next_plugin_failure_log_times[key]:
            self._next_plugin_failure_log_times[key] = now + _PLUGIN_FAILURE_LOG_INTERVAL_SECONDS
            logger.error("%s (failure_count=%d); continuing without it", summary, self.plugin_failure_counts[key])

    def record_model_version(self, engine: Engine) -> None:
        """Record that `engine` has loaded a new neural model version."""
        self.update_reported_models(engine)
        text = f"neural version {engine.neural_status.version}"
        # Every partition loads the same version, and one annotation is enough.
        recent_annotations = list(self.chart_annotations)[-_ANNOTATION_DEDUPLICATION_WINDOW:]
        if all(annotation.text != text for annotation in recent_annotations):
            self.chart_annotations.append(ChartAnnotation(time.time(), "version", text))

    def record_broker_response(self, timestamp: float) -> None:
        """Record that a broker responded at the Unix time `timestamp`."""
        self.last_broker_response_time = timestamp

    def record_heartbeat(self) -> None:
        """Record that the main loop is running."""
        self._last_heartbeat_time = time.monotonic()

    def disable_liveness_timeout(self) -> None:
        """Report the process as alive without heartbeats, for a main loop that blocks until there is input."""
        self._last_heartbeat_time = math.inf


def _create_zero_counters(template: EngineCounters) -> EngineCounters:
    """Return zeros with the types and shapes of `template`."""
    return EngineCounters(**{name: getattr(template, name) - getattr(template, name) for name in _COUNTER_FIELD_NAMES})
