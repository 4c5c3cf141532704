"""The recency and frequency baselines, which every other model must beat."""

import dataclasses
from typing import Annotated, Literal, NamedTuple

import numpy as np

from .base import Model
from .core.batch import TOP_K, InputBatch, ItemIdRemapping, remap_item_keys
from .core.dtypes import Record, stored_record
from .core.intrinsics import row_view
from .core.jit import inline, kernel
from .core.prefetching import prefetch_next_user
from .core.ragged_array import RaggedArray, has_capacity, resize_row
from .core.state_schema import USER, ItemIds
from .core.stored_names import Stored
from .core.top_k import ModelOutput, append_ranked_item, finish_ranking

_ITEM_COUNT_DTYPE = stored_record(key=("key", "u4"), count=("count", "u4"))


class _EmptyState(NamedTuple):
    pass


class _FrequentState(NamedTuple):
    # Each row is sorted by descending count, and then by item id.
    item_counts: Annotated[RaggedArray, Stored("in_order"), USER, ItemIds("key")]


@kernel
def _rank_by_recency(state: _EmptyState, options: Record, batch: InputBatch, output: ModelOutput, start: int) -> int:
    for input_index in range(start, len(batch.inputs)):
        model_input = batch.inputs[input_index]
        if model_input.should_rank:
            ranked_count = 0
            for slot in range(model_input.candidate_count):
                item_id = batch.candidates[input_index, slot]
                score = np.float32(1) / (slot + 1)
                ranked_count = append_ranked_item(batch, input_index, output, ranked_count, item_id, score)
                if ranked_count == TOP_K:
                    break
            finish_ranking(input_index, output, ranked_count)
    return len(batch.inputs)


@inline
def _increment_count(item_counts: RaggedArray, user_index: int, item_id: int) -> None:
    """Add one to the user's count of `item_id`, and keep the row sorted."""
    entries = row_view(item_counts, user_index)
    position = 0
    while position < len(entries) and entries[position].key != item_id:
        position += 1
    if position == len(entries):
        resize_row(item_counts, user_index, position + 1)
        entries = row_view(item_counts, user_index)
    count = np.int64(entries[position].count) + 1
    while position:
        previous = entries[position - 1]
        if previous.count > count or (previous.count == count and previous.key < item_id):
            break
        entries[position] = previous
        position -= 1
    entries[position].key = item_id
    entries[position].count = count


@kernel
def _rank_by_frequency(
    state: _FrequentState, options: Record, batch: InputBatch, output: ModelOutput, start: int
) -> int:
    for input_index in range(start, len(batch.inputs)):
        model_input = batch.inputs[input_index]
        if not has_capacity(state.item_counts):
            return input_index
        prefetch_next_user(state.item_counts, batch, input_index)
        if model_input.should_learn:
            _increment_count(state.item_counts, model_input.user_index, model_input.item_id)
        if model_input.should_rank:
            ranked_count = 0
            for entry in row_view(state.item_counts, model_input.user_index):
                ranked_count = append_ranked_item(batch, input_index, output, ranked_count, entry.key, entry.count)
                if ranked_count == TOP_K:
                    break
            finish_ranking(input_index, output, ranked_count)
    return len(batch.inputs)


@dataclasses.dataclass
class _Baseline(Model):
    """A per-user model that gives the ensemble no features."""

    scope: Literal["user"] = "user"  # pyright: ignore[reportIncompatibleVariableOverride]

    @property
    def feature_names(self) -> tuple[str, ...]:
        return ()


@dataclasses.dataclass
class Recent(_Baseline):
    """Ranks the user's items by most recent use.

    The nth most recently used item scores 1 / n.
    """

    kind = "Recent"
    description = "The user's latest items."
    kernel = _rank_by_recency

    def create_state(self) -> _EmptyState:
        return _EmptyState()

    def remap_item_ids(self, remapping: ItemIdRemapping) -> None:
        pass


@dataclasses.dataclass
class Frequent(_Baseline):
    """Ranks the user's items by frequency.

    An item's score is the number of times that the user has used it, without decay.
    """

    kind = "Frequent"
    description = "The user's most frequent items."
    kernel = _rank_by_frequency

    def create_state(self) -> _FrequentState:
        return _FrequentState(RaggedArray.create(_ITEM_COUNT_DTYPE))

    def remap_item_ids(self, remapping: ItemIdRemapping) -> None:
        remap_item_keys(self.state.item_counts, remapping)
