"""Immutable copies of an engine's counters and gauges, for metrics, reports and the live page."""

import collections
import dataclasses
import types
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ...models.core.batch import TOP_K
from ...models.core.stored_names import to_stored_records
from .handlers.impressions import ImpressionLabel
from .prequential import PrequentialState
from .state import PartitionState
from .users.cache import UserCache
from .versions import NeuralStatus


class ImpressionTotals(NamedTuple):
    """Accuracy of the lists that were reported by `shown` messages with one surface and variant."""

    rank_counts: np.ndarray  # [rank]: number of targets. Rank 0 is a miss.
    moments: np.ndarray  # One sum over users for each name in `MOMENTS`.


@dataclasses.dataclass(frozen=True, slots=True)
class EngineCounters:
    """Cumulative counts since the state was created. They are cheap enough to copy for every batch.

    A model axis follows `Engine.model_names`. On a rank axis, index 0 counts misses.

    Attributes
    ----------
    rank_counts
        [model, group, rank]: the number of targets. A group has one bit for each entry of `SPLITS`.
    request_rank_counts
        [group, rank]: the same for the ensemble, if it had been queried just before each event.
    outcome_counts
        The number of messages, by `Outcome`.
    correction_counts
        The number of events that needed each entry of `CORRECTIONS`.
    named_counts
        Any other count, by name. These are not stored, so they start at zero in each engine.
    """

    rank_counts: np.ndarray
    request_rank_counts: np.ndarray
    outcome_counts: np.ndarray
    correction_counts: np.ndarray
    named_counts: collections.Counter[str]


@dataclasses.dataclass(frozen=True, slots=True)
class EngineStats(EngineCounters):
    """The counters and all gauges of one engine. Copying them takes time proportional to the number of items.

    Attributes
    ----------
    reported_models
        The model index of the primary model and of every active ranking model, by name.
    neural_status
        The neural model version in use, and whether a later one failed to load.
    event_count
        The number of events that have been processed.
    user_count, active_user_count
        The number of users in total, and in memory.
    item_count
        The number of items that have a name.
    allocated_bytes
        The memory allocated for all state arrays.
    user_store_bytes, user_store_path
        The size and the path of the local SQLite file. They are None and empty for a temporary database.
    window_rank_counts
        [model, rank]: the number of targets among the latest `settings.window`.
    item_names
        The item names by item id. Id 0 and the ids of erased items have an empty name.
    item_event_counts
        By item id, the number of events that were learned.
    is_item_hidden
        By item id, whether the item is withdrawn or matches `settings.hide`.
    is_item_covered
        [item id, model]: whether the item was ever in a ranking that was evaluated.
    ranked_item_counts, popularity_sums
        By model, the number of items in all evaluated rankings, and the sum of their min-max scaled event counts.
    impression_totals
        The accuracy of displayed lists, by surface and variant.
    """

    reported_models: Mapping[str, int]
    neural_status: NeuralStatus
    event_count: int
    user_count: int
    active_user_count: int
    item_count: int
    allocated_bytes: int
    user_store_bytes: int | None
    user_store_path: str
    window_rank_counts: np.ndarray
    item_names: tuple[str, ...]
    item_event_counts: np.ndarray
    is_item_hidden: np.ndarray
    is_item_covered: np.ndarray
    ranked_item_counts: np.ndarray
    popularity_sums: np.ndarray
    impression_totals: Mapping[ImpressionLabel, ImpressionTotals]


def collect_counters(
    state: PartitionState, outcome_counts: np.ndarray, named_counts: collections.Counter[str]
) -> EngineCounters:
    """Copy `outcome_counts`, `named_counts` and the cumulative counts in `state`."""
    return EngineCounters(
        rank_counts=_copy_read_only(state.metrics.rank_counts),
        request_rank_counts=_copy_read_only(state.metrics.request_rank_counts),
        outcome_counts=_copy_read_only(outcome_counts),
        correction_counts=_copy_read_only(state.sessions.totals["corrections"][0]),
        named_counts=named_counts.copy(),
    )


def collect_stats(
    state: PartitionState,
    user_cache: UserCache,
    counters: EngineCounters,
    reported_models: dict[str, int],
    neural_status: NeuralStatus,
) -> EngineStats:
    """Combine `counters`, `reported_models` and `neural_status` with the gauges of `state` and `user_cache`."""
    metrics = state.metrics
    hidden_mask = state.sessions.hidden_mask
    # Another thread may be adding items, so the item arrays can be shorter than the list of names.
    item_names = tuple(state.items.names[: min(len(metrics.is_item_covered), len(hidden_mask))])
    item_id_count = len(item_names)
    return EngineStats(
        rank_counts=counters.rank_counts,
        request_rank_counts=counters.request_rank_counts,
        outcome_counts=counters.outcome_counts,
        correction_counts=counters.correction_counts,
        named_counts=counters.named_counts,
        reported_models=types.MappingProxyType(reported_models),
        neural_status=neural_status,
        event_count=state.event_count,
        user_count=user_cache.user_count,
        active_user_count=user_cache.row_indices.name_count,
        item_count=state.items.name_count,
        allocated_bytes=state.get_allocated_bytes(),
        user_store_bytes=user_cache.store.get_file_size(),
        user_store_path=user_cache.store.path,
        window_rank_counts=_copy_read_only(_count_window_ranks(metrics)),
        item_names=item_names,
        item_event_counts=_copy_read_only(metrics.item_counts[:item_id_count]),
        is_item_hidden=_copy_read_only(hidden_mask[:item_id_count]),
        is_item_covered=_copy_read_only(metrics.is_item_covered[:item_id_count]),
        ranked_item_counts=_copy_read_only(metrics.popularity_totals["ranked_item_count"]),
        popularity_sums=_copy_read_only(metrics.popularity_totals["popularity_sum"]),
        impression_totals=types.MappingProxyType(_collect_impression_totals(state)),
    )


def _copy_read_only(array: np.ndarray) -> np.ndarray:
    copy = array.copy()
    copy.flags.writeable = False
    return copy


def _count_window_ranks(metrics: PrequentialState) -> np.ndarray:
    """Count the ranks in the ring buffer by model. A model that was added later may have had fewer targets."""
    ranks_oldest_first = np.roll(metrics.recent_ranks, -int(metrics.totals["target_count"][0]), axis=0)
    window_size = len(ranks_oldest_first)
    target_counts = np.minimum(metrics.rank_counts.sum(axis=(1, 2)), window_size)
    return np.array(
        [
            np.bincount(ranks_oldest_first[window_size - target_count :, model_index], minlength=TOP_K + 1)
            for model_index, target_count in enumerate(target_counts)
        ]
    )


def _collect_impression_totals(state: PartitionState) -> dict[ImpressionLabel, ImpressionTotals]:
    rows = to_stored_records(state.impressions.totals)
    return {
        label: ImpressionTotals(_copy_read_only(row["ranks"]), _copy_read_only(row["moments"]))
        for label, row in zip(list(state.impression_labels), rows, strict=False)
    }
