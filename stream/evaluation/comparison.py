"""The paired comparison of two evaluations of one dataset, overall and by segment."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from ..errors import NextappError
from ..metrics.accuracy import GAINS_BY_METRIC, PRIMARY_METRICS
from ..metrics.intervals import ClusteredSample
from .prequential import SPLIT_LABELS_BY_COLUMN, PrequentialEvaluation, build_clustered_sample

_SEGMENT_METRIC = "mrr@10"
_MOST_CHANGED_COUNT = 5
_SORT_DECIMALS = 9  # Rounding keeps the order of tied sums independent of the order of summation.
_JOIN_KEYS = ["user", "ts", "item", "occurrence_index"]
_RESULT_SCHEMA = {
    "by": pl.String,
    "part": pl.String,
    "figure": pl.String,
    "targets": pl.Int64,
    "a": pl.Float64,
    "b": pl.Float64,
    "difference": pl.Float64,
    "low": pl.Float64,
    "high": pl.Float64,
    "contribution": pl.Float64,
}


def _build_keyed_targets(evaluation: PrequentialEvaluation) -> pl.DataFrame:
    """Return the targets with rank 0 for a miss, and an `occurrence_index` that makes `_JOIN_KEYS` unique."""
    return evaluation.build_target_frame().with_columns(
        pl.col("rank").fill_null(0),
        occurrence_index=pl.int_range(pl.len()).over("user", "ts", "item"),
    )


class PairedComparison:
    """Compares the primary models of `evaluation_a` and `evaluation_b` on the targets that they have in common.

    Attributes
    ----------
    unpaired_counts
        For each evaluation, the number of targets that the other one does not have.
    sample
        The paired targets.

    Raises
    ------
    NextappError
        If the evaluations have no target in common.
    """

    def __init__(self, evaluation_a: PrequentialEvaluation, evaluation_b: PrequentialEvaluation) -> None:
        targets_a = _build_keyed_targets(evaluation_a)
        targets_b = _build_keyed_targets(evaluation_b)
        self._pairs = targets_a.join(targets_b.select(*_JOIN_KEYS, rank_b="rank"), on=_JOIN_KEYS, maintain_order="left")
        if self._pairs.is_empty():
            raise NextappError("the two configurations have no target in common")
        self.unpaired_counts = (len(targets_a) - len(self._pairs), len(targets_b) - len(self._pairs))
        self.sample: ClusteredSample = build_clustered_sample(self._pairs)

    def to_frame(self, *, show_users: bool = False) -> pl.DataFrame:
        """Return a row for each primary metric over all targets, then a row of MRR@10 for each segment.

        `difference` is `b` minus `a`, and `contribution` is the segment's additive share of the overall difference.
        Users are numbered instead of named unless `show_users` is set.
        """
        all_targets = np.ones(len(self._pairs), bool)
        rows = [self._build_row("all", "all", all_targets, metric) for metric in PRIMARY_METRICS]
        for dimension, label, mask in self._iter_segments(show_users):
            if mask.any():
                rows.append(self._build_row(dimension, label, mask, _SEGMENT_METRIC))
        return pl.DataFrame(rows, _RESULT_SCHEMA, orient="row")

    def _get_gains(self, metric: str) -> tuple[np.ndarray, np.ndarray]:
        """Return the gain in `metric` of each paired target, for each evaluation."""
        gains = GAINS_BY_METRIC[metric]
        return gains[self._pairs["rank"].to_numpy()], gains[self._pairs["rank_b"].to_numpy()]

    def _build_row(self, dimension: str, label: str, mask: np.ndarray, metric: str) -> tuple:
        """Return the values of `_RESULT_SCHEMA` for the targets in `mask`."""
        gains_a, gains_b = (gains[mask] for gains in self._get_gains(metric))
        difference = self.sample.select_targets(mask).estimate_paired_difference(gains_b, gains_a)
        contribution = (gains_b - gains_a).sum() / len(self._pairs)
        return dimension, label, metric, len(gains_a), gains_a.mean(), gains_b.mean(), *difference, contribution

    def _iter_segments(self, show_users: bool) -> Iterator[tuple[str, str, np.ndarray]]:
        """Yield the dimension, the label and the target mask of each segment."""
        pairs = self._pairs
        for column, labels in SPLIT_LABELS_BY_COLUMN.items():
            if pairs[column].n_unique() > 1:
                for value, label in enumerate(labels):
                    yield "kind", label, pairs[column].to_numpy() == value

        is_second_half = np.arange(len(pairs)) >= len(pairs) / 2
        yield "time", "first half", ~is_second_half
        yield "time", "second half", is_second_half

        for item in self._find_most_changed("item"):
            yield "item", item, (pairs["item"] == item).to_numpy()
        for position, user_id in enumerate(self._find_most_changed("user"), start=1):
            label = user_id if show_users else f"user {position}"
            yield "user", label, (pairs["user"] == user_id).to_numpy()

    def _find_most_changed(self, column: str) -> list[str]:
        """Return the values of `column` with the largest absolute change in total gain."""
        gains_a, gains_b = self._get_gains(_SEGMENT_METRIC)
        changes = (
            self._pairs.select(column, change=gains_b - gains_a)
            .group_by(column)
            .agg(pl.sum("change").round(_SORT_DECIMALS).abs())
            .sort("change", column, descending=[True, False])
        )
        return changes.head(_MOST_CHANGED_COUNT)[column].to_list()
