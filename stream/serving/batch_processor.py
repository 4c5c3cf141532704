"""Runs batches through one partition's engine, encodes the predictions and updates the worker's counters."""

import logging
import time
from collections.abc import Sequence

from ..engine import NOT_A_TARGET, BatchResult, Engine, MessageBatch
from ..metrics.drift import DriftDetector
from ..monitoring.monitor import WorkerMonitor
from ..wire.messages import InvalidRecordError
from ..wire.predictions import EncodedPrediction
from .prediction_encoder import encode_predictions

logger = logging.getLogger(__name__)


class BatchProcessor:
    """Processes the messages of one partition.

    Parameters
    ----------
    engine
        The partition's engine. From now on, the failures of its plugins are counted instead of raised.
    partition_id
        The partition, which is registered with `monitor`.
    monitor
        Receives the counts.
    deletion_end_offset
        The offset after the latest message that deleted a user. The attribute of this name is kept up to date.
    is_compacted_output
        Whether the predictions go to a compacted topic. See `encode_predictions`.

    Attributes
    ----------
    status
        The partition's entry in the registry of `monitor`.
    overridden_items
        The items that the latest `process_batch` renamed, withdrew or restored, and their former names.
    rejections
        The messages that the engine rejected in the latest `process_batch`, by offset.
    """

    def __init__(
        self,
        engine: Engine,
        partition_id: int,
        monitor: WorkerMonitor,
        deletion_end_offset: int = 0,
        *,
        is_compacted_output: bool = False,
    ) -> None:
        self.engine = engine
        self.partition_id = partition_id
        self.deletion_end_offset = deletion_end_offset
        self.overridden_items: list[str] = []
        self.rejections: dict[int, InvalidRecordError] = {}
        self._monitor = monitor
        self._drift_detector = DriftDetector(engine.model_names)
        self._is_compacted_output = is_compacted_output
        self.status = monitor.register_partition(partition_id, engine)
        engine.set_plugin_error_handler(monitor.record_plugin_failure)

    def replay_batch(self, batch: MessageBatch, offsets: Sequence[int]) -> None:
        """Learn from `batch`, at `offsets`, without any output or counts, as it has already been published."""
        for result in self.engine.process_batch(batch):
            if result.has_deletion:
                self.deletion_end_offset = offsets[result.start_index] + 1
        self.engine.pop_outgoing_messages()
        self._monitor.update_reported_models(self.engine)

    def process_batch(self, batch: MessageBatch, offsets: Sequence[int]) -> list[EncodedPrediction]:
        """Process `batch`, whose messages are at `offsets`, and return the predictions to publish.

        The engine's lock is released between micro-batches, so that prediction requests can run.
        """
        engine = self.engine
        previous_version = engine.neural_status.version
        previous_counters = engine.get_counters()
        predictions: list[EncodedPrediction] = []
        duration_seconds = 0.0
        self.overridden_items = []
        self.rejections = {}
        results = engine.process_batch(batch)
        while True:
            with engine.lock:
                start_time = time.perf_counter()
                result = next(results, None)
                if result is None:
                    break
                predictions += encode_predictions(
                    engine, batch, result, self.partition_id, offsets, is_compacted_output=self._is_compacted_output
                )
                duration_seconds += time.perf_counter() - start_time
                self._record_result(batch, result, offsets)
            if result.start_index + len(result.outcomes) < len(batch):
                time.sleep(0)  # Without yielding, this thread would reacquire the lock before a waiting one could.
        self.overridden_items = engine.item_overrides.expand_former_names(self.overridden_items)
        if engine.neural_status.version != previous_version:
            self._monitor.record_model_version(engine)
        self._monitor.record_batch(previous_counters, engine.get_counters(), duration_seconds)
        return predictions

    def _record_result(self, batch: MessageBatch, result: BatchResult, offsets: Sequence[int]) -> None:
        self.overridden_items += result.changed_items
        if result.rejection:
            self.rejections[offsets[result.start_index]] = result.rejection
            self._monitor.reject_counts[result.rejection.reason] += 1
        if result.has_deletion:
            self.deletion_end_offset = offsets[result.start_index] + 1
        for drift in self._drift_detector.observe_ranks(result.ranks[result.groups != NOT_A_TARGET]):
            logger.warning("drift detected partition=%d: %s", self.partition_id, drift)
            self._monitor.record_drift(drift, is_primary_model=drift.model == self.engine.primary_model)
        if activity_tracker := self._monitor.activity_tracker:
            activity_tracker.record_batch(self.engine, batch, result)
