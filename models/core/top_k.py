"""The output of a model: a sparse score accumulator, and the top-k selection that turns it into a ranking.

A model calls `add_score` for each item and then `write_ranking`. A model that keeps its items in order calls
`append_ranked_item` and `finish_ranking` instead.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .batch import TOP_K, InputBatch, ModelInput, get_global_item_id, is_item_visible
from .intrinsics import fill_zeros, slice_view
from .jit import inline
from .simd import Vector, load, shift_lanes, store

TOP_K_BUFFER_SIZE = 32
"""The number of sort keys in one float64 vector."""
MIN_SCORE = 1e-35
"""The lowest score of an item in the score buffer, in which 0 means that the item is absent."""
MIN_RANKED_SCORE = 1e-30
"""An item must score higher than this to appear in a ranking."""

_ITEM_ID_MASK = 2**29 - 1  # The mantissa bits that a float64 has beyond those of a float32.
_THRESHOLD_UPDATE_INTERVAL = 64  # In items. It must be a power of two.


class ModelOutput(NamedTuple):
    """The arrays that a model writes for one batch, and its scratch space for scoring."""

    rankings: np.ndarray  # [input, TOP_K]: global item ids, best first, padded with zeros
    scores: np.ndarray  # [input, TOP_K + 1]: the scores of those items, then the sum of all items' scores
    candidate_features: np.ndarray  # [feature, input, candidate]: most models have one feature, the score
    score_buffer: np.ndarray  # [item id]: all zero between inputs
    scored_items: np.ndarray  # the ids of the nonzero entries of `score_buffer`
    top_k_buffer: np.ndarray  # the highest sort keys, in descending order


@inline
def add_score(output: ModelOutput, scored_count: int, item_id: int, score: Any) -> int:
    """Add `score` to the score of `item_id`, and return the new value of `scored_count`, the number of scored items."""
    previous_score = output.score_buffer[item_id]
    output.scored_items[scored_count] = item_id
    output.score_buffer[item_id] = previous_score + max(np.float32(score), np.float32(MIN_SCORE))
    return scored_count + (previous_score == 0)  # Branchless, because the comparison is unpredictable.


@inline
def encode_sort_key(score: Any, item_id: int) -> float:
    """Pack `score` and `item_id` into one float64 that is higher for a higher score, and then for a lower id."""
    score_bits = np.float64(np.float32(score)).view(np.int64)
    return np.int64(score_bits | (_ITEM_ID_MASK - item_id)).view(np.float64)


@inline
def decode_sort_key(key: float) -> tuple[float, int]:
    """Return the score and the item id that `encode_sort_key` packed into `key`."""
    bits: Any = np.float64(key).view(np.int64)
    return np.int64(bits & ~_ITEM_ID_MASK).view(np.float64), _ITEM_ID_MASK - (bits & _ITEM_ID_MASK)


@inline
def insert_top_k(top_keys: Vector, key: float) -> Vector:
    """Insert `key` into the descending vector `top_keys` and drop the lowest key, without branching."""
    return max(top_keys, min(shift_lanes(top_keys), key))


@inline
def insert_top_k_pair(top_keys: Vector, first_key: float, second_key: float) -> Vector:
    """Insert two keys into `top_keys`. The two insertions are independent, so they take little longer than one."""
    with_higher_key = insert_top_k(top_keys, max(first_key, second_key))
    return max(with_higher_key, min(shift_lanes(shift_lanes(top_keys)), min(first_key, second_key)))


@inline
def _select_top_keys(
    output: ModelOutput, scored_count: int, k: int, read_key: Callable[..., float], context: Any
) -> Any:
    """Write the `k` highest sort keys of the scored items to `output.top_k_buffer`, and return the sum of all scores.

    An item's key is `read_key(score_buffer, item_id, context)`, which is inlined at compile time.
    """
    score_buffer = output.score_buffer
    fill_zeros(output.top_k_buffer)
    top_keys = load(output.top_k_buffer, 0)
    total_score = np.float32(0)
    # Among many items, few exceed the kth key, so most insertions can be skipped. If all the vector's keys are needed,
    # the mispredicted branches cost more than they save. `k` is a constant, so this is decided at compile time.
    should_use_threshold = k < TOP_K_BUFFER_SIZE
    threshold = -1.0
    # Item 0 completes the last pair if `scored_count` is odd.
    output.scored_items[scored_count] = 0
    score_buffer[0] = 0
    for index in range(0, scored_count, 2):
        first_item = output.scored_items[index]
        second_item = output.scored_items[index + 1]
        total_score = total_score + score_buffer[first_item] + score_buffer[second_item]
        first_key = read_key(score_buffer, first_item, context)
        second_key = read_key(score_buffer, second_item, context)
        if not should_use_threshold or max(first_key, second_key) > threshold:
            top_keys = insert_top_k_pair(top_keys, first_key, second_key)
        if should_use_threshold and index & (_THRESHOLD_UPDATE_INTERVAL - 1) == _THRESHOLD_UPDATE_INTERVAL - 2:
            store(output.top_k_buffer, 0, top_keys)
            threshold = output.top_k_buffer[k - 1]
    store(output.top_k_buffer, 0, top_keys)
    return total_score


@inline
def _get_sort_key(score_buffer: np.ndarray, item_id: int, context: None) -> float:
    return encode_sort_key(score_buffer[item_id], item_id)


@inline
def _pop_filtered_sort_key(
    score_buffer: np.ndarray, item_id: int, context: tuple[InputBatch, ModelInput, bool, bool]
) -> float:
    """Clear the score of `item_id` and return its sort key, with a score of 0 if the user must not see the item."""
    batch, model_input, has_excluded_items, should_check_visibility = context
    score = score_buffer[item_id]
    score_buffer[item_id] = 0
    score *= not should_check_visibility or is_item_visible(batch, model_input, item_id)
    if has_excluded_items and batch.excluded_mask[get_global_item_id(batch, model_input, item_id)]:
        return 0.0
    return encode_sort_key(score, item_id)


@inline
def select_top_k(output: ModelOutput, scored_count: int) -> None:
    """Fill `output.top_k_buffer` with the keys of the best of the `scored_count` items. The scores do not change."""
    _select_top_keys(output, scored_count, TOP_K_BUFFER_SIZE, _get_sort_key, None)


@inline
def truncate_scores(output: ModelOutput, scored_count: int, limit: int) -> int:
    """Keep the scores of only the best `limit` items, at most TOP_K_BUFFER_SIZE, and return the new `scored_count`."""
    select_top_k(output, scored_count)
    for item_id in slice_view(output.scored_items, 0, scored_count):
        output.score_buffer[item_id] = 0
    retained_count = min(scored_count, limit)
    for rank in range(retained_count):
        score, item_id = decode_sort_key(output.top_k_buffer[rank])
        add_score(output, rank, item_id, score)
    return retained_count


@inline
def write_ranking(
    batch: InputBatch, input_index: int, output: ModelOutput, scored_count: int, are_items_visible: bool = False
) -> None:
    """Write the ranking and the candidate scores for `input_index`, and clear the score buffer.

    Set `are_items_visible` to skip the visibility check, if each of the `scored_count` items is one that the user has
    used or comes from a ranking that was made for them.
    """
    model_input = batch.inputs[input_index]
    if len(output.candidate_features):
        for slot in range(model_input.candidate_count):
            output.candidate_features[0, input_index, slot] = output.score_buffer[batch.candidates[input_index, slot]]

    should_check_visibility = model_input.local_id_offset < 0 and not are_items_visible
    context = (batch, model_input, model_input.has_excluded_items, should_check_visibility)
    total_score = _select_top_keys(output, scored_count, TOP_K, _pop_filtered_sort_key, context)

    # This loop has no branch and no id conversion, so that it can be vectorised.
    for rank in range(TOP_K):
        score, item_id = decode_sort_key(output.top_k_buffer[rank])
        is_ranked = score > MIN_RANKED_SCORE
        output.rankings[input_index, rank] = item_id * is_ranked
        output.scores[input_index, rank] = score * is_ranked
    if model_input.local_id_offset >= 0:
        for rank in range(TOP_K):
            local_item_id = output.rankings[input_index, rank]
            output.rankings[input_index, rank] = get_global_item_id(batch, model_input, local_item_id)
    output.scores[input_index, TOP_K] = total_score


@inline
def append_ranked_item(
    batch: InputBatch, input_index: int, output: ModelOutput, ranked_count: int, item_id: int, score: Any
) -> int:
    """Append `item_id` to the ranking for `input_index` if the user may see it, and return the new `ranked_count`."""
    model_input = batch.inputs[input_index]
    global_item_id = get_global_item_id(batch, model_input, item_id)
    if model_input.has_excluded_items and batch.excluded_mask[global_item_id]:
        return ranked_count
    if model_input.local_id_offset < 0 and not is_item_visible(batch, model_input, global_item_id):
        return ranked_count
    output.rankings[input_index, ranked_count] = global_item_id
    output.scores[input_index, ranked_count] = score
    return ranked_count + 1


@inline
def finish_ranking(input_index: int, output: ModelOutput, ranked_count: int) -> None:
    """Pad the ranking for `input_index` with zeros after its first `ranked_count` items."""
    for rank in range(ranked_count, TOP_K):
        output.rankings[input_index, rank] = 0
        output.scores[input_index, rank] = 0
