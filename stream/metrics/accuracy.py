"""Hit rate (HR), mean reciprocal rank (MRR), coverage and popularity, computed from the engine's counters."""

from collections.abc import Sequence

import numpy as np

from ...models.core.batch import TOP_K
from ..engine import GROUP_COUNT, SPLITS, EngineStats

HIT_RATE_CUTOFFS = (1, 5, 10, 20)
MRR_CUTOFFS = (5, 10, 20)
PRIMARY_METRICS = ("hr@1", "hr@5", "hr@10", "mrr@10")

MetricValues = dict[str, float | None]
"""Values by metric name. A value is None if there is no data to compute it from."""


def _build_gains_by_metric() -> dict[str, np.ndarray]:
    ranks = np.arange(TOP_K + 1)
    reciprocal_ranks = 1 / np.maximum(ranks, 1)
    gains_by_metric = {}
    for cutoff in HIT_RATE_CUTOFFS:
        gains_by_metric[f"hr@{cutoff}"] = np.where((ranks > 0) & (ranks <= cutoff), 1.0, 0.0)
    for cutoff in MRR_CUTOFFS:
        gains_by_metric[f"mrr@{cutoff}"] = np.where((ranks > 0) & (ranks <= cutoff), reciprocal_ranks, 0.0)
    return gains_by_metric


def _build_split_group_masks() -> dict[str, np.ndarray]:
    """Bit `i` of a group index selects one of the two labels of split `i`."""
    group_indices = np.arange(GROUP_COUNT)
    masks = {}
    for bit_index, labels in enumerate(SPLITS.values()):
        for bit_value, label in enumerate(labels):
            masks[label] = ((group_indices >> bit_index) & 1) == bit_value
    return masks


GAINS_BY_METRIC = _build_gains_by_metric()
"""For each metric, the gain of a target, indexed by its rank. Rank 0 is a miss. A metric is the mean of the gains."""

SPLIT_GROUP_MASKS = _build_split_group_masks()
"""For each split label, such as `session_start`, a mask of the target groups that have it."""


def compute_metrics(rank_counts: np.ndarray) -> MetricValues:
    """Return HR and MRR at every cutoff. `rank_counts` has the number of targets at each rank."""
    target_count = int(rank_counts.sum())
    if not target_count:
        return dict.fromkeys(GAINS_BY_METRIC)
    return {metric: float(rank_counts @ gains) / target_count for metric, gains in GAINS_BY_METRIC.items()}


def group_rank_counts_by_mode(
    published_rank_counts: np.ndarray, request_rank_counts: np.ndarray, primary_model_name: str
) -> dict[str, np.ndarray]:
    """Return the primary model's rank counts by evaluation mode.

    `published_rank_counts` is always included. `request_rank_counts` is included only if `primary_model_name` is the
    blend, because no other model ranks in both modes.
    """
    rank_counts_by_mode = {"published": published_rank_counts}
    if primary_model_name == "blend":
        rank_counts_by_mode["on-request"] = request_rank_counts
    return rank_counts_by_mode


def compute_diversity_metrics(engine_stats: Sequence[EngineStats], model_index: int) -> MetricValues:
    """Return the coverage and popularity of the model at `model_index`, over all partitions in `engine_stats`.

    Coverage@20 is the fraction of the visible items that have appeared in a ranking. Popularity@20 is the mean
    min-max scaled count of the ranked items.
    """
    visible_items: set[str] = set()
    covered_items: set[str] = set()
    ranked_item_count = 0
    popularity_sum = 0.0
    for stats in engine_stats:
        visible_items |= _select_item_names(stats, ~stats.is_item_hidden)
        covered_items |= _select_item_names(stats, stats.is_item_covered[:, model_index])
        ranked_item_count += int(stats.ranked_item_counts[model_index])
        popularity_sum += float(stats.popularity_sums[model_index])
    return {
        "coverage@20": len(covered_items) / len(visible_items) if visible_items else None,
        "popularity@20": popularity_sum / ranked_item_count if ranked_item_count else None,
    }


def _select_item_names(stats: EngineStats, item_mask: np.ndarray) -> set[str]:
    """Return the names of the items in `item_mask`, except id 0, which stands for no item."""
    return {stats.item_names[item_id] for item_id in np.flatnonzero(item_mask).tolist() if item_id}
