"""Decayed item popularity over all users, which also gives the ranking for an unknown user."""

import dataclasses
from typing import Annotated, Literal, NamedTuple

import numpy as np
from msgspec import Meta

from .base import Model
from .core.batch import TOP_K, InputBatch, ItemIdRemapping
from .core.dtypes import Record, Records, stored_record
from .core.intrinsics import slice_view
from .core.jit import inline, kernel
from .core.state_schema import ITEM, remap_item_rows
from .core.stored_names import Stored
from .core.top_k import ModelOutput, append_ranked_item, finish_ranking
from .explanation_groups import ExplanationGroup
from .search_space import SearchRange, SearchSpace

_TOP_ITEM_COUNT = 64
_SECONDS_PER_DAY = 86400
_DAY_PERIOD_COUNT = 8
_MAX_COUNT_UNIT = 1e100  # Above this, all counts are rescaled so that they cannot overflow.
_MAX_STATS_EVENT_COUNT = 2**16  # At this count, an item's statistics are halved.
_PERIOD_PRIOR_EVENT_COUNT = 20

_ITEM_STATS_DTYPE = stored_record(
    event_count=("uses", "f4"),
    return_count=("returns", "f4"),  # events by a user who had used the item before
    count_by_period=("by_part_of_day", "f4", _DAY_PERIOD_COUNT),
)
_TOTALS_DTYPE = stored_record(
    total_count=("sum", "f8"),
    count_unit=("unit", "f8"),  # The stored value of one new event. It grows, which decays the earlier events.
)


class _PopularState(NamedTuple):
    counts: Annotated[np.ndarray, Stored("counts"), ITEM]  # decayed counts, multiplied by `count_unit`
    item_stats: Annotated[Records, Stored("traits"), ITEM]  # Row 0 sums all items.
    top_items: Annotated[np.ndarray, Stored("leaders")]  # by descending count, padded with zeros
    totals: Annotated[Records, Stored("totals")]


@inline
def _is_ranked_above(counts: np.ndarray, item_id: int, other_id: int) -> bool:
    return counts[item_id] > counts[other_id] or (counts[item_id] == counts[other_id] and item_id < other_id)


@inline
def _count_event(state: _PopularState, options: Record, item_id: int) -> None:
    """Decay all counts by one event, add one to the count of `item_id`, and keep `top_items` sorted."""
    counts = state.counts
    totals = state.totals[0]
    if totals.count_unit > _MAX_COUNT_UNIT:
        for index in range(len(counts)):
            counts[index] /= totals.count_unit
        totals.total_count /= totals.count_unit
        totals.count_unit = 1.0
    totals.count_unit *= 1 + np.log(2.0) / options.half_life
    counts[item_id] += totals.count_unit
    totals.total_count += totals.count_unit

    top_items = state.top_items
    if item_id == top_items[-1] or _is_ranked_above(counts, item_id, top_items[-1]):
        rank = 0
        while rank < _TOP_ITEM_COUNT - 1 and top_items[rank] != item_id:
            rank += 1
        while rank and _is_ranked_above(counts, item_id, top_items[rank - 1]):
            top_items[rank] = top_items[rank - 1]
            rank -= 1
        top_items[rank] = item_id


@inline
def _update_stats(stats: Record, is_returning_item: bool, day_period: int) -> None:
    if stats.event_count >= _MAX_STATS_EVENT_COUNT:
        stats.event_count /= 2
        stats.return_count /= 2
        for period in range(_DAY_PERIOD_COUNT):
            stats.count_by_period[period] = max(stats.count_by_period[period] / 2, 1e-9)
    stats.event_count += 1
    if is_returning_item:
        stats.return_count += 1
    stats.count_by_period[day_period] += 1


@inline
def _write_features(
    state: _PopularState, candidates: np.ndarray, day_period: int, features: np.ndarray, input_index: int
) -> None:
    """Write each candidate's decayed count, its odds of reuse, and its lift in `day_period`."""
    decay_scale = 1 / state.totals[0].count_unit
    overall_stats = state.item_stats[0]
    period_share = (overall_stats.count_by_period[day_period] + 1) / (overall_stats.event_count + _DAY_PERIOD_COUNT)
    for slot, item_id in enumerate(candidates):
        stats = state.item_stats[item_id]
        return_odds = (stats.return_count + 0.5) / (stats.event_count - stats.return_count + 2)
        adjusted_count = stats.count_by_period[day_period] / period_share
        period_lift = (adjusted_count + _PERIOD_PRIOR_EVENT_COUNT) / (stats.event_count + _PERIOD_PRIOR_EVENT_COUNT)
        features[0, input_index, slot] = state.counts[item_id] * decay_scale
        # The ensemble reads features as shares of a total, so the two ratios are scaled into that range.
        features[1, input_index, slot] = return_odds * 0.01
        features[2, input_index, slot] = period_lift * 0.02


@kernel
def _process_batch(state: _PopularState, options: Record, batch: InputBatch, output: ModelOutput, start: int) -> int:
    for input_index in range(start, len(batch.inputs)):
        model_input = batch.inputs[input_index]
        day_period = int(model_input.local_timestamp / _SECONDS_PER_DAY * _DAY_PERIOD_COUNT) % _DAY_PERIOD_COUNT
        if model_input.should_learn:
            _count_event(state, options, model_input.item_id)
            _update_stats(state.item_stats[model_input.item_id], model_input.is_returning_item, day_period)
            _update_stats(state.item_stats[0], model_input.is_returning_item, day_period)
        if model_input.should_rank:
            totals = state.totals[0]
            decay_scale = 1 / totals.count_unit
            ranked_count = 0
            for item_id in state.top_items:
                if not item_id or ranked_count == TOP_K:
                    break
                score = state.counts[item_id] * decay_scale
                ranked_count = append_ranked_item(batch, input_index, output, ranked_count, item_id, score)
            finish_ranking(input_index, output, ranked_count)
            output.scores[input_index, TOP_K] = totals.total_count * decay_scale
            if len(output.candidate_features):
                candidates = slice_view(batch.candidates[input_index], 0, model_input.candidate_count)
                _write_features(state, candidates, day_period, output.candidate_features, input_index)
    return len(batch.inputs)


@dataclasses.dataclass
class Popular(Model):
    """Ranks the partition's items by an exponentially decayed event count.

    With the age of an event measured in later events of the partition,

        score(i) = sum over the events of i of (1 + ln(2) / half_life) ** -age

    The ensemble gets two more features: the odds that an event of the item is by a returning user (`loyalty`), and how
    much more common the item is in the current three-hour period than over the whole day (`crowd_hour`).

    Parameters
    ----------
    half_life
        The number of events after which a count has halved.
    """

    scope: Literal["shared"] = "shared"  # pyright: ignore[reportIncompatibleVariableOverride]
    half_life: Annotated[float, Meta(ge=1)] = 20_000.0

    kind = "Popular"
    description = "Everyone's most frequent items lately."
    kernel = _process_batch

    @property
    def feature_names(self) -> tuple[str, ...]:
        return "score", "loyalty", "crowd_hour"

    @property
    def accepts_shared_updates(self) -> bool:
        return True

    @property
    def explanation_group(self) -> ExplanationGroup:
        return ExplanationGroup("popular", cold_start_label="popular")

    def get_search_space(self, *, is_frozen: bool) -> SearchSpace:
        return {"half_life": SearchRange(100.0, 1e6)}

    def get_item_counts(self) -> np.ndarray:
        """Return the decayed event count of each global item id, up to a common factor."""
        return self.state.counts

    def create_state(self) -> _PopularState:
        return _PopularState(
            counts=np.zeros(1),
            item_stats=np.zeros(1, _ITEM_STATS_DTYPE),
            top_items=np.zeros(_TOP_ITEM_COUNT, np.uint32),
            totals=np.array([(0, 1)], _TOTALS_DTYPE),
        )

    def remap_item_ids(self, remapping: ItemIdRemapping) -> None:
        remap_item_rows(self.state, remapping.new_ids)
        top_items = np.argsort(-self.state.counts, kind="stable")[:_TOP_ITEM_COUNT]
        self.state.top_items[:] = 0
        self.state.top_items[: len(top_items)] = np.where(self.state.counts[top_items] > 0, top_items, 0)
