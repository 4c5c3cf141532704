"""Prequential (test-then-train) evaluation: runs engines over a dataset and records the result of each row."""

import functools
import threading
import time
from collections.abc import Callable
from typing import Any, Literal

import numba.core.event
import numpy as np
import polars as pl

from ..datasets.dataset import Dataset
from ..engine import (
    MAX_PENDING_BATCHES,
    MODEL,
    NOT_A_TARGET,
    SPLITS,
    BatchResult,
    Engine,
    MessageBatch,
    Outcome,
    PartitionedEngine,
    VersionArtifact,
    Vocabulary,
    label_outcome_counts,
)
from ..metrics.ab_test import compare_variants
from ..metrics.accuracy import GAINS_BY_METRIC, MetricValues, compute_metrics, group_rank_counts_by_mode
from ..metrics.drift import DriftDetector, DriftEvent
from ..metrics.intervals import ClusteredSample
from ..settings import EngineSettings, TrainingSettings
from ..training.in_process import InProcessTrainer
from ..training.shared_sync import InProcessSharedSync, needs_shared_sync
from . import summary

EvaluationMode = Literal["published", "on-request"]

SPLIT_LABELS_BY_COLUMN = dict(zip(("new_user", "session_start", "repeat", "queried"), SPLITS.values(), strict=True))
"""For each boolean column of the target frame that defines a split, the labels of False and True."""

_CALIBRATION_BIN_COUNT = 20


def build_clustered_sample(targets: pl.DataFrame) -> ClusteredSample:
    """Return the sample of the rows of `targets`, which needs the columns `user` and `ts`."""
    return ClusteredSample(targets["user"].rank("dense").to_numpy(), targets["ts"].to_numpy())


class PrequentialEvaluation:
    """Scores the models on each event of a dataset before they learn from it.

    Parameters
    ----------
    dataset
        The messages to process.
    settings
        The settings of each engine.
    mode
        "published" scores the ranking that was made after the user's previous message. "on-request" scores one that
        is made by a synthetic query just before the event.
    partition_count
        The number of engines among which the users are partitioned.
    training
        If set, neural models are retrained during the evaluation with these settings.
    partitioner
        The name of the function that assigns users to partitions.
    sync_shared_models
        Whether the partitions exchange updates of their shared models.
    recorded_list_length
        The number of top items to record from each evaluated ranking.

    Attributes
    ----------
    outcomes
        The `Outcome` of each row.
    groups
        The target group of each row, or `NOT_A_TARGET`.
    ranks
        The rank of each row's item, with the shape [row, model]. Rank 0 is a miss.
    request_ranks
        The rank of each row's item in the blend's on-request ranking.
    evaluated_rankings, probabilities
        The top items of the ranking that each row was scored against, and their scores. The score of the first item
        is recorded even if `recorded_list_length` is 0.
    """

    def __init__(
        self,
        dataset: Dataset,
        settings: EngineSettings,
        mode: EvaluationMode = "published",
        partition_count: int = 1,
        training: TrainingSettings | None = None,
        partitioner: str = "",
        *,
        sync_shared_models: bool = True,
        recorded_list_length: int = 0,
    ) -> None:
        self.dataset = dataset
        self.settings = settings
        self.mode = mode

        self.retraining = InProcessTrainer(settings, training) if training else None
        self._version_sources: list[InProcessTrainer | InProcessSharedSync] = []
        if self.retraining:
            self._version_sources.append(self.retraining)
        if sync_shared_models and needs_shared_sync(settings, partition_count):
            self._version_sources.append(InProcessSharedSync(settings, partition_count, partitioner))

        self.engines = [
            Engine(settings, self._load_version, engine_count=partition_count) for _ in range(partition_count)
        ]
        self._partitioned_engine = PartitionedEngine(self.engines, partitioner)
        for engine in self.engines:
            # In on-request mode, the ranking made after an event would be replaced before it is scored.
            engine.set_phase(should_rank=mode == "published")
        self.model_names = list(self.engines[0].model_names)
        self.primary_model_name = self.engines[0].primary_model

        row_count = len(dataset)
        self.outcomes = np.zeros(row_count, np.uint8)
        self.groups = np.full(row_count, NOT_A_TARGET, np.uint8)
        self.ranks = np.zeros((row_count, len(self.model_names)), np.uint8)
        self.request_ranks = np.zeros(row_count, np.uint8)
        self.evaluated_rankings = np.zeros((row_count, recorded_list_length), np.uint32)
        self.probabilities = np.zeros((row_count, max(recorded_list_length, 1)), np.float32)
        self.processed_row_count = 0

        # Partitions run on separate threads, which share the vocabulary and append to the list of durations.
        self._item_vocabulary = Vocabulary()
        self._vocabulary_lock = threading.Lock()
        self._durations_seconds: list[float] = []

    def run(self, on_progress: Callable[[int], Any] = lambda row_count: None) -> PrequentialEvaluation:
        """Process the whole dataset and return `self`. `on_progress` is called with the row count of each batch."""
        batches = self.dataset.iter_batches()
        for source in self._version_sources:
            batches = source.interleave_announcements(batches)
        with numba.core.event.install_timer("numba:compiler_lock", self._subtract_compile_time):
            for batch in batches:
                if self._is_generated_announcement(batch):
                    self._partitioned_engine.submit_batch(batch)
                    # The trainer retains only its live versions, so every engine must load this one first.
                    self._partitioned_engine.wait_for_pending(0 if self.retraining else MAX_PENDING_BATCHES)
                else:
                    self.process_batch(batch)
                    on_progress(len(batch))
            self._partitioned_engine.wait_for_pending()
        return self

    def process_batch(self, batch: MessageBatch) -> None:
        """Submit `batch`, which must hold the next rows of the dataset."""
        handler = functools.partial(self._process_partition_batch, self.processed_row_count)
        self._partitioned_engine.submit_batch(batch, handler)
        self.processed_row_count += len(batch)

    def _load_version(self, version_id: str) -> VersionArtifact | None:
        for source in self._version_sources:
            artifact = source.load_version(version_id)
            if artifact is not None:
                return artifact
        return None

    def _subtract_compile_time(self, duration_seconds: float) -> None:
        self._durations_seconds.append(-duration_seconds)

    def _is_generated_announcement(self, batch: MessageBatch) -> bool:
        """Return whether `batch` comes from a version source. Rows of a dataset have no `received` timestamp."""
        return bool(self._version_sources and batch.rows["row_code"][0] == MODEL and batch.rows["received"][0])

    def _process_partition_batch(
        self, first_row_index: int, engine: Engine, batch: MessageBatch, row_offsets: np.ndarray
    ) -> None:
        """Run `engine` on `batch`, and record the results at the dataset rows `first_row_index + row_offsets`."""
        row_indices = first_row_index + row_offsets
        if self.mode == "on-request":
            batch, source_indices = batch.insert_synthetic_queries()
            row_indices = row_indices[source_indices]
        # A synthetic query has the row index of the event that follows it, and only the event's result is recorded.
        is_dataset_row = np.diff(row_indices, append=-1) != 0

        columns = self._get_recorded_columns()
        buffers = {
            name: np.empty_like(column, shape=(len(row_indices), *column.shape[1:])) for name, column in columns.items()
        }
        start_time = time.thread_time()
        for result in engine.process_batch(batch):
            result_rows = slice(result.start_index, result.start_index + len(result.outcomes))
            for name, values in self._extract_recorded_columns(result).items():
                buffers[name][result_rows] = values
        self._durations_seconds.append(time.thread_time() - start_time)

        for name, column in columns.items():
            column[row_indices[is_dataset_row]] = buffers[name][is_dataset_row]

    def _get_recorded_columns(self) -> dict[str, np.ndarray]:
        return {
            "outcomes": self.outcomes,
            "groups": self.groups,
            "ranks": self.ranks,
            "request_ranks": self.request_ranks,
            "evaluated_rankings": self.evaluated_rankings,
            "probabilities": self.probabilities,
        }

    def _extract_recorded_columns(self, result: BatchResult) -> dict[str, np.ndarray]:
        return {
            "outcomes": result.outcomes,
            "groups": result.groups,
            "ranks": result.ranks,
            "request_ranks": result.request_ranks,
            "evaluated_rankings": self._translate_rankings(result),
            "probabilities": result.evaluated_scores[:, : self.probabilities.shape[1]],
        }

    def _translate_rankings(self, result: BatchResult) -> np.ndarray:
        """Return the evaluated rankings of `result` with the ids of this evaluation's vocabulary.

        A partition's item ids are not stable, because it reuses those of evicted items.
        """
        rankings = result.evaluated_rankings[:, : self.evaluated_rankings.shape[1]]
        if not rankings.size:
            return rankings
        is_target = result.groups != NOT_A_TARGET
        item_ids, inverse_indices = np.unique(np.where(is_target[:, None], rankings, 0), return_inverse=True)
        item_names = [result.item_names[item_id] for item_id in item_ids.tolist()]
        with self._vocabulary_lock:
            return self._item_vocabulary.intern_names(item_names)[inverse_indices]

    @property
    def cpu_seconds(self) -> float:
        """The CPU time of the engines, excluding compilation."""
        return max(sum(self._durations_seconds), 0.0)

    @property
    def is_target(self) -> np.ndarray:
        """A mask of the rows that were scored."""
        return self.groups != NOT_A_TARGET

    @property
    def reported_model_indices(self) -> dict[str, int]:
        """For each reported model, its column in `ranks`."""
        return self.engines[0].reported_models

    def get_gains(self, model_name: str, metric: str) -> np.ndarray:
        """Return the gain in `metric` of `model_name` on each target."""
        return GAINS_BY_METRIC[metric][self._get_target_ranks(model_name)]

    def build_rank_frame(self, prefix: str = "") -> pl.DataFrame:
        """Return the rank of each target, or null for a miss, in a column per model named `prefix` + model name."""
        return pl.DataFrame({prefix + name: self._build_rank_series(name) for name in self.reported_model_indices})

    def build_target_frame(self) -> pl.DataFrame:
        """Return a row for each target.

        The columns are `user`, `ts`, `item`, the primary model's `rank`, and those of `SPLIT_LABELS_BY_COLUMN`. If
        rankings were recorded, `list` and `probabilities` follow.
        """
        is_target = self.is_target
        groups = self.groups[is_target]
        split_columns = {
            column: ((groups >> bit_index) & 1) == 1 for bit_index, column in enumerate(SPLIT_LABELS_BY_COLUMN)
        }
        targets = (
            self.dataset.frame.select("user", "ts", "item")
            .filter(is_target)
            .cast({"user": pl.String, "item": pl.String})
            .with_columns(rank=self._build_rank_series(self.primary_model_name), **split_columns)
        )
        if not self.evaluated_rankings.shape[1]:
            return targets

        rankings = self.evaluated_rankings[is_target]
        ranking_lengths = pl.lit(pl.Series((rankings > 0).sum(axis=1)))
        flat_columns = {
            "list": pl.Series(self._item_vocabulary.names).gather(rankings.ravel()),
            "probabilities": pl.Series(self.probabilities[is_target].ravel()),
        }
        list_columns = {
            name: values.reshape(rankings.shape).arr.to_list().list.head(ranking_lengths)
            for name, values in flat_columns.items()
        }
        return targets.with_columns(**list_columns)

    def _get_target_ranks(self, model_name: str) -> np.ndarray:
        return self.ranks[self.is_target, self.reported_model_indices[model_name]]

    def _build_rank_series(self, model_name: str) -> pl.Series:
        return pl.Series(self._get_target_ranks(model_name)).replace(0, None)

    def detect_drift(self) -> list[DriftEvent]:
        """Return the drifts that a `DriftDetector` finds in the recorded ranks."""
        return DriftDetector(self.model_names).observe_ranks(self.ranks[self.is_target])

    def compute_calibration_error(self) -> float | None:
        """Return the expected calibration error of the top item's probability, over 20 equal-width bins.

        The result is None if there is no target, or if the primary model is not the blend.
        """
        is_target = self.is_target
        if self.primary_model_name != "blend" or not is_target.any():
            return None
        confidences = self.probabilities[is_target, 0]
        is_correct = self.ranks[is_target, -1] == 1  # The blend is the last model.
        residuals = confidences - is_correct
        bin_indices = (confidences * _CALIBRATION_BIN_COUNT).astype(int)
        return float(np.abs(np.bincount(bin_indices, residuals)).sum() / len(residuals))

    def count_outcomes(self) -> dict[str, int]:
        """Return the number of processed rows by outcome, and of the rows that the reader filtered or rejected."""
        outcome_counts = np.bincount(self.outcomes[: self.processed_row_count], minlength=len(Outcome))
        return label_outcome_counts(outcome_counts) | {
            "filtered": self.dataset.read_statistics.filtered_count,
            "rejected": self.dataset.read_statistics.rejected_count,
        }

    def build_summary(self) -> dict[str, Any]:
        """Return the document that `nextapp evaluate --json` prints."""
        events = self.dataset.frame.select("user", "item", "ts").filter(self.outcomes < Outcome.QUERY)
        engine_stats = [engine.get_stats() for engine in self.engines]
        rank_counts = summary.sum_rank_counts(engine_stats)
        model_indices = self.reported_model_indices
        return {
            "mode": self.mode,
            "rows": self.dataset.read_statistics.row_count,
            "events": len(events),
            "targets": int(rank_counts[0].sum()),
            **self.count_outcomes(),
            "corrections": summary.summarize_corrections(engine_stats),
            **summary.summarize_events(events),
            "seconds": round(self.cpu_seconds, 4),
            "published": self.primary_model_name,
            "calibration_error": self.compute_calibration_error(),
            "versions": summary.summarize_versions(self.retraining.version_history if self.retraining else []),
            "models": summary.summarize_models(engine_stats, model_indices),
            "modes": self._compute_metrics_by_mode(rank_counts),
            "showings": compare_variants(self.engines),
            "recent": summary.summarize_window(engine_stats, model_indices),
            "splits": summary.summarize_splits(engine_stats, model_indices),
        }

    def _compute_metrics_by_mode(self, rank_counts: np.ndarray) -> dict[str, MetricValues]:
        """Return the primary model's metrics in each measured mode. `rank_counts` is [model, group, rank]."""
        primary_rank_counts = rank_counts[self.model_names.index(self.primary_model_name)].sum(axis=0)
        if self.mode != "published":
            return {self.mode: compute_metrics(primary_rank_counts)}
        request_rank_counts = np.sum(
            [engine.get_counters().request_rank_counts for engine in self.engines], axis=(0, 1)
        )
        counts_by_mode = group_rank_counts_by_mode(primary_rank_counts, request_rank_counts, self.primary_model_name)
        return {mode: compute_metrics(mode_counts) for mode, mode_counts in counts_by_mode.items()}
