"""The input of a model: a micro-batch of `ModelInput` records, with the history and the candidates of each.

Item ids start at 1 and are assigned in order of first use. In `shared` scope they are the partition's global ids,
and in `user` scope they are local to the user. The lower id wins a tie, and 0 always means "no item".
"""

from typing import Any, NamedTuple

import numpy as np

from .dtypes import Record, Records, define_record, stored_record
from .intrinsics import row_view
from .jit import inline, kernel
from .ragged_array import RaggedArray, resize_row

TOP_K = 20
MAX_CANDIDATES = 48
MAX_HISTORY = 64
MAX_CONTEXT_FIELDS = 8
SYNC_HISTORY_LENGTH = 6
"""The number of items that are sent to other partitions with an event, including the event's item."""
MAX_USER_ITEMS = 250
"""The maximum number of distinct items per user, chosen so that a local item id fits in one byte."""

# The values of the `role` field. `is_query` depends on their order.
ROLE_IGNORED = 0
"""A duplicate, a stale signal, an impression, or an unused row for a synthetic query."""
ROLE_REMOTE_EVENT = 1
"""An event of another partition. It has items and an hour, but no user."""
ROLE_LATE_EVENT = 2
"""An event that is older than the user's latest event."""
ROLE_EVENT = 3
"""An event that arrived in order, and is neither a duplicate nor a merged repeat."""
ROLE_MERGED_REPEAT = 4
"""An in-order repeat of the user's latest item, which extends that event."""
ROLE_SIGNAL = 5
"""A signal that is neither a duplicate nor older than the user's latest event."""
ROLE_QUERY = 6
"""A request for a prediction."""
ROLE_SYNTHETIC_QUERY = 7
"""A read-only query that the engine inserts before an event, to train and evaluate predictions on request."""

type ModelInput = Record
"""One record of `INPUT_DTYPE`."""

INPUT_DTYPE = define_record(
    timestamp="f8",  # Epoch seconds, corrected for any jump of the user's clock.
    local_timestamp="f8",  # Seconds in the user's time zone.
    local_id_offset="i8",  # The start of the user's row in `InputBatch.local_to_global_ids`; -1 in shared scope.
    user_event_count="i8",  # The user's learned events, including this one.
    partition_event_count="i8",
    session_start_bits="i8",  # Bit n is set if entry n of the history started a session.
    user_index="i4",  # 0 for a query by an unknown user.
    user_key="i4",  # Identifies the user in shared state, because `user_index` is reused after eviction.
    model_row="i4",  # The row of the model's state: `user_index` in user scope, and 0 in shared scope.
    item_id="u4",
    max_item_id="i4",
    history_length="i4",  # The number of valid entries in this input's row of `InputBatch.history`.
    session_index="i4",  # The number of sessions that the user has started.
    session_length="i4",  # The number of history entries that belong to the current session.
    candidate_count="i4",
    utc_offset="i4",
    signal_name_hash="u4",  # 0 unless the role is ROLE_SIGNAL.
    signal_item_key="u4",  # The key of the signal's item, or 0.
    global_item_id="u4",  # The event's item as a global id, in both scopes.
    idle_seconds="f4",  # The time since the user was last active.
    east_km="f4",  # The position relative to the user's first location.
    north_km="f4",
    context_hashes=("u4", MAX_CONTEXT_FIELDS),  # One hash per context field and value, padded with zeros.
    role="u1",  # One of the ROLE_ constants.
    should_learn="?",  # An in-order or late event while learning is on; in shared scope, also within the rate limit.
    should_learn_user_state="?",  # The value of `should_learn` in user scope, which ignores the rate limit.
    should_rank="?",  # The model must write a new ranking.
    is_read_only="?",  # A query that must change no state, and does not replace the user's current prediction.
    # A query for which the ensemble reuses the features of user-scope models that are not time-dependent.
    # `should_rank` is then false in user scope.
    uses_cached_features="?",
    # Such a query, so soon after the user's latest event that only the feature extractors' outputs have changed.
    # `should_rank` is then false in both scopes.
    uses_cached_scores="?",
    is_discontinuous="?",  # The event follows history[1], which is not the user's most recently learned event.
    is_within_rate_limit="?",  # The event may update shared state.
    is_target="?",  # The event counts in the prequential metrics.
    is_returning_item="?",  # The user has used this item before.
    would_merge_repeat="?",  # A query at whose time an event for the latest item would be a merged repeat.
    has_signals="?",  # The user has sent at least one signal.
    has_excluded_items="?",  # `InputBatch.excluded_mask` may have true entries.
    has_location="?",
)

# `public_from` and `first_user_from` are values of `partition_event_count` rather than flags, because an input must
# not see the effects of later inputs in its batch.
ITEM_VISIBILITY_DTYPE = stored_record(
    public_from=("public_from", "i8"),  # When a second user used the item; 0 if none has.
    first_user_from=("first_from", "i8"),  # When the first user used the item.
    first_user_key=("first_user", "i4"),
    sole_user_key=("holder", "i4"),  # The only user whose record refers to the item; 0 for none, or MULTIPLE_USERS.
)
MULTIPLE_USERS = -1


class InputBatch(NamedTuple):
    """The model inputs of one micro-batch, and the per-item arrays that they refer to."""

    inputs: Records  # INPUT_DTYPE
    history: np.ndarray  # [input, n]: the user's items, newest first, starting with the input's event
    times: np.ndarray  # [input, n]: the timestamps of `history`
    candidates: np.ndarray  # [input, n]: the user's distinct items, most recently used first
    local_to_global_ids: np.ndarray  # [local_id_offset + local item id]
    hidden_mask: np.ndarray  # [global item id]
    item_visibility: Records  # [global item id]
    items: Records  # [global item id]: the `key` field identifies the item in every partition
    excluded_mask: np.ndarray  # [global item id]: the hidden items, and those that a query's filters exclude


class ItemIdRemapping(NamedTuple):
    """An order-preserving change of item ids.

    In row `model_rows[n]`, item id `i` becomes `new_ids[starts[n] + i]`. A new id of 0 removes the item.
    """

    model_rows: np.ndarray
    starts: np.ndarray
    new_ids: np.ndarray


@inline
def is_query(model_input: ModelInput) -> bool:
    """Return whether a ranking for `model_input` is for its own timestamp, rather than for the time after an event."""
    return model_input.role >= ROLE_MERGED_REPEAT


@inline
def get_global_item_id(batch: InputBatch, model_input: ModelInput, item_id: int) -> Any:
    """Convert `item_id` from the id space of `batch` to a global id."""
    if item_id and model_input.local_id_offset >= 0:
        return batch.local_to_global_ids[model_input.local_id_offset + item_id]
    return item_id


@inline
def is_item_visible(batch: InputBatch, model_input: ModelInput, item_id: int) -> bool:
    """Return whether a shared model may recommend the global `item_id` to the user of `model_input`.

    Recommending an item that only one other user has used would disclose that user's activity.
    """
    visibility = batch.item_visibility[item_id]
    event_count = model_input.partition_event_count
    is_first_user = (visibility.first_user_key == model_input.user_key) & (visibility.first_user_from <= event_count)
    # The unsigned comparison tests `0 < public_from <= event_count` without a branch.
    is_public = np.uint64(visibility.public_from - 1) < np.uint64(event_count)
    return is_public | is_first_user


@kernel
def remap_item_keys(rows: RaggedArray, remapping: ItemIdRemapping) -> None:
    """Apply `remapping` to `rows`, whose entries have an item id in their `key` field, and drop removed items."""
    for index in range(len(remapping.model_rows)):
        entries = row_view(rows, remapping.model_rows[index])
        retained_count = 0
        for entry in entries:
            entry.key = remapping.new_ids[remapping.starts[index] + entry.key]
            if entry.key:
                entries[retained_count] = entry
                retained_count += 1
        resize_row(rows, remapping.model_rows[index], retained_count)
