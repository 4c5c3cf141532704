"""Remind: an extension that raises the scores of the items that the user used in earlier sessions.

    score(i) = remind_base * base(i) / max(base) + remind_recency * IRec(i)

A model calls `record_use` when it learns, and `rescale_scores` and then `add_recency_scores` when it ranks.
"""

from typing import Annotated

import numpy as np

from .core.batch import ModelInput
from .core.dtypes import Record, stored_record
from .core.intrinsics import row_view, slice_view
from .core.jit import inline
from .core.ragged_array import RaggedArray, insert_value, remove_value, search_sorted
from .core.state_schema import USER, ItemIds
from .core.top_k import MIN_RANKED_SCORE, MIN_SCORE, ModelOutput, add_score

LastUses = Annotated[RaggedArray, USER, ItemIds("key", is_sorted=True)]
"""For each user, when they last used each item."""

_LAST_USE_DTYPE = stored_record(
    key=("key", "u4"),
    session_index=("session", "i4"),
    timestamp=("time", "f8"),
    earlier_timestamp=("time_before_session", "f8"),  # of the last use before session `session_index`; 0 if none
)
_MAX_ITEMS_PER_USER = 512


def create_last_uses() -> RaggedArray:
    """Create an empty `LastUses` field."""
    return RaggedArray.create(_LAST_USE_DTYPE)


@inline
def record_use(last_uses: RaggedArray, model_input: ModelInput) -> None:
    """Record the event `model_input` in `last_uses`. In a full row, a new item replaces the least recently used."""
    user_index = model_input.user_index
    entries = row_view(last_uses, user_index)
    position = search_sorted(entries, model_input.item_id)
    if position == len(entries) or entries[position].key != model_input.item_id:
        if len(entries) == _MAX_ITEMS_PER_USER:
            oldest_position = 0
            for index in range(len(entries)):
                if entries[index].timestamp < entries[oldest_position].timestamp:
                    oldest_position = index
            remove_value(last_uses, user_index, oldest_position)
            if oldest_position < position:
                position -= 1
        insert_value(last_uses, user_index, position).key = model_input.item_id
    entry = row_view(last_uses, user_index)[position]
    if entry.session_index != model_input.session_index:
        entry.session_index = model_input.session_index
        entry.earlier_timestamp = entry.timestamp
    entry.timestamp = model_input.timestamp


@inline
def rescale_scores(output: ModelOutput, scored_count: int, target_max_score: float) -> None:
    """Scale the scores of the `scored_count` items in `output` so that the highest equals `target_max_score`."""
    scores = output.score_buffer
    item_ids = slice_view(output.scored_items, 0, scored_count)
    max_score = 0.0
    for item_id in item_ids:
        max_score = max(max_score, scores[item_id])
    if max_score > MIN_RANKED_SCORE:
        for item_id in item_ids:
            scores[item_id] = max(scores[item_id] / max_score * target_max_score, MIN_SCORE)


@inline
def _get_age_seconds(entry: Record, model_input: ModelInput) -> float:
    """Return the time since the item's last use before the current session: at least 1, and infinite if none."""
    timestamp = entry.earlier_timestamp if entry.session_index == model_input.session_index else entry.timestamp
    return max(model_input.timestamp - timestamp, 1.0) if timestamp else np.inf


@inline
def add_recency_scores(
    last_uses: RaggedArray, model_input: ModelInput, weight: float, output: ModelOutput, scored_count: int
) -> int:
    """Add `weight` * IRec(i) for each of the user's items in `last_uses`, and return the new `scored_count`.

    IRec(i) = min over j of age(j) / age(i), where the age is the time since the last use before the current session.
    """
    entries = row_view(last_uses, model_input.user_index)
    min_age_seconds = np.inf
    for entry in entries:
        min_age_seconds = min(min_age_seconds, _get_age_seconds(entry, model_input))
    if min_age_seconds < np.inf:
        for entry in entries:
            score = weight * min_age_seconds / _get_age_seconds(entry, model_input)
            scored_count = add_score(output, scored_count, entry.key, score)
    return scored_count
