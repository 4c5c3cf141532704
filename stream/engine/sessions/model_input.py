"""The first kernel of a micro-batch: sessionizes each message, and builds its `ModelInput` in both id spaces."""

import numpy as np

from ....models.core.batch import (
    MAX_CONTEXT_FIELDS,
    MULTIPLE_USERS,
    ROLE_EVENT,
    ROLE_IGNORED,
    ROLE_LATE_EVENT,
    ROLE_MERGED_REPEAT,
    ROLE_QUERY,
    ROLE_SIGNAL,
    ROLE_SYNTHETIC_QUERY,
    InputBatch,
    ModelInput,
)
from ....models.core.dtypes import Record, Records
from ....models.core.intrinsics import prefetch, row_view
from ....models.core.jit import inline, kernel
from ....models.core.ragged_array import has_capacity
from ..message_batch import (
    EVENT,
    FOLDED,
    OUTCOME_FOLDED,
    OUTCOME_LATE,
    OUTCOME_LEARNED,
    OUTCOME_MERGED,
    OUTCOME_QUERY,
    OUTCOME_SHOWN,
    OUTCOME_SIGNAL,
    QUERY,
    SHOWN,
    SIGNAL,
)
from .history import get_history_entry
from .queries import accept_signal, process_query
from .row_codes import is_event_row, is_query_row
from .sessionizer import process_event
from .state import SessionState

_UNKNOWN_USER_KEY = MULTIPLE_USERS - 1
_LOCAL_USER_KEY = 1  # User-scope state belongs to one user, so a constant key identifies that user.


@inline
def _prefetch_user(state: SessionState, user_index: int) -> None:
    prefetch(row_view(state.history, user_index))
    prefetch(row_view(state.recency, user_index))
    prefetch(row_view(state.local_to_global_ids, user_index))


@inline
def _write_history(state: SessionState, row: int, depth: int, shared: InputBatch, local: InputBatch) -> None:
    """Write the user's history from `depth` down, and the user's candidates, to `row` of both batches."""
    model_input = shared.inputs[row]
    user = state.users[model_input.user_index]
    history = row_view(state.history, model_input.user_index)
    history_length = 0
    session_length = 0
    session_start_bits = 0
    for offset in range(min(len(history) - depth, shared.history.shape[1])):
        entry = get_history_entry(history, user, depth + offset)
        shared.history[row, offset] = entry.item
        local.history[row, offset] = entry.local_item_id
        shared.times[row, offset] = entry.time
        history_length = offset + 1
        session_length += session_start_bits == 0
        session_start_bits |= np.int64(entry.is_session_start) << offset
        if entry.is_truncated:
            break
    model_input.history_length = history_length
    model_input.session_length = session_length
    model_input.session_start_bits = session_start_bits

    recent_items = row_view(state.recency, model_input.user_index)
    model_input.candidate_count = min(len(recent_items), shared.candidates.shape[1])
    for index in range(model_input.candidate_count):
        recent_item = recent_items[index]
        shared.candidates[row, index] = recent_item.item
        local.candidates[row, index] = recent_item.local_item_id


@inline
def _copy_context(message: Record, model_input: ModelInput) -> None:
    """Copy the context hashes of `message`. The device hash fills the first unused slot, if there is one."""
    device_hash = message.device
    for index in range(MAX_CONTEXT_FIELDS):
        model_input.context_hashes[index] = message.context[index] or device_hash
        device_hash *= message.context[index] != 0


@inline
def _get_role(message: Record, outcome: int, is_accepted_signal: bool, is_late: bool) -> int:
    """Return the role of the model input for `message`, whose sessionization gave `outcome`."""
    if outcome == OUTCOME_LEARNED:
        return ROLE_EVENT
    if outcome == OUTCOME_LATE:
        return ROLE_LATE_EVENT
    if outcome == OUTCOME_MERGED and not is_late:
        return ROLE_MERGED_REPEAT
    if is_accepted_signal:
        return ROLE_SIGNAL
    return ROLE_QUERY if is_query_row(message) else ROLE_IGNORED


@inline
def _sessionize_message(
    state: SessionState, config: Record, message: Record, model_input: ModelInput
) -> tuple[int, int, bool, bool]:
    """Sessionize `message`, and set the role of `model_input`.

    Return the outcome, the history depth to read from, whether the models predict for the message's own timestamp,
    and whether an event at that timestamp would start a new session.
    """
    user = state.users[model_input.user_index]
    model_input.idle_seconds = 0.0
    model_input.should_learn = False
    model_input.is_discontinuous = False
    model_input.uses_cached_scores = False
    is_signal = message.row_code == SIGNAL and accept_signal(state, config, message, model_input)
    model_input.signal_name_hash = message.signal_name_hash if is_signal else 0
    model_input.signal_item_key = message.signal_item_key
    model_input.global_item_id = model_input.item_id

    outcome = OUTCOME_SHOWN
    depth = 0
    if is_event_row(message):
        outcome, depth = process_event(state, config, message, model_input)
    elif message.row_code != SHOWN:
        outcome = OUTCOME_SIGNAL if message.row_code == SIGNAL else OUTCOME_QUERY
    model_input.role = _get_role(message, outcome, is_signal, user.was_late)

    # The ensemble makes a new prediction for the timestamp of a merged repeat, as it does for that of a signal.
    is_merged_repeat = model_input.role == ROLE_MERGED_REPEAT
    model_input.uses_cached_features = (
        config.rows_per_message > 1
        and (is_signal or is_merged_repeat or model_input.is_read_only or config.uses_cached_features)
        and user.event_count > 0
    )
    model_input.uses_cached_features &= message.row_code != SHOWN
    is_handled_as_query = model_input.uses_cached_features or is_signal or is_query_row(message)
    is_new_session = False
    if is_handled_as_query:
        depth, is_new_session = process_query(state, config, message, model_input)
    return outcome, depth, is_handled_as_query, is_new_session


@inline
def _build_model_input(
    state: SessionState, config: Record, message: Record, row: int, shared: InputBatch, local: InputBatch
) -> int:
    """Fill in `row` of both batches, and return the outcome of `message`.

    The caller has set `user_index`, `item_id` and `is_read_only` in the `shared` batch.
    """
    model_input = shared.inputs[row]
    user = state.users[model_input.user_index]
    outcome, depth, is_handled_as_query, is_new_session = _sessionize_message(state, config, message, model_input)
    is_in_order = outcome == OUTCOME_LEARNED
    is_learned = is_in_order | (outcome == OUTCOME_LATE)
    is_within_rate_limit = model_input.should_learn

    model_input.is_target = (
        is_in_order
        and user.event_count > 1
        and message.row_code == EVENT
        and not state.hidden_mask[model_input.item_id]
    )
    model_input.uses_cached_scores &= model_input.uses_cached_features and not config.has_query_filter
    needs_new_scores = is_handled_as_query and not model_input.uses_cached_scores
    model_input.should_rank = needs_new_scores or (is_in_order and config.should_rank)
    model_input.should_learn_user_state = is_learned and config.should_learn
    model_input.should_learn = (
        model_input.should_learn_user_state and is_within_rate_limit and config.should_update_shared
    )
    model_input.user_event_count = user.event_count
    model_input.session_index = user.session_count + 1 if is_new_session else user.session_count
    model_input.partition_event_count = max(state.totals[0].event_count, 1)
    model_input.max_item_id = state.totals[0].max_item_id
    if user.event_count == 0:  # The user has an index, because their first event is later in this batch.
        model_input.user_index = 0
    model_input.has_excluded_items = config.has_excluded_items
    model_input.has_signals = user.has_signals
    model_input.is_within_rate_limit = is_within_rate_limit
    model_input.would_merge_repeat = config.should_merge_repeats and is_query_row(message) and not is_new_session
    _copy_context(message, model_input)
    if is_handled_as_query or is_learned:
        _write_history(state, row, depth, shared, local)
        if is_new_session:
            model_input.session_length = 0
    model_input.local_id_offset = -1
    model_input.model_row = 0
    model_input.user_key = state.scratch_keys[model_input.user_index] if model_input.user_index else _UNKNOWN_USER_KEY

    _copy_to_local_batch(state, model_input, row, local, is_learned)
    if is_learned:  # Shared models skip a throttled event, so for them the next event is discontinuous.
        model_input.is_discontinuous = model_input.is_discontinuous or user.was_throttled
        user.was_throttled = not is_within_rate_limit
    return OUTCOME_FOLDED if message.row_code == FOLDED else outcome


@inline
def _copy_to_local_batch(
    state: SessionState, shared_input: ModelInput, row: int, local: InputBatch, is_learned: bool
) -> None:
    """Copy `shared_input` to `row` of the `local` batch, and convert it to user scope."""
    local.inputs[row] = shared_input
    local_input = local.inputs[row]
    local_input.should_rank &= not local_input.uses_cached_features
    local_input.user_key = _LOCAL_USER_KEY
    local_input.should_learn = local_input.should_learn_user_state
    local_input.model_row = local_input.user_index
    local_input.item_id = local.history[row, 0] if is_learned else 0
    local_input.max_item_id = state.recency.headers[local_input.user_index].size


@inline
def _create_synthetic_query(state: SessionState, message: Record, is_enabled: bool) -> Record:
    """Return a query with the time, device and context of `message`. Without `is_enabled`, the models ignore it."""
    state.scratch_query[0] = message
    query = state.scratch_query[0]
    query.row_code = QUERY if is_enabled else SHOWN
    query.lat = np.nan
    query.session = 0
    return query


@inline
def _finalize_synthetic_query(event_row: int, shared: InputBatch, local: InputBatch) -> None:
    """Enable the synthetic query before `event_row` only if that event is a target."""
    shared_query = shared.inputs[event_row - 1]
    is_enabled = shared_query.role == ROLE_QUERY and shared.inputs[event_row].is_target
    for model_input in shared_query, local.inputs[event_row - 1]:
        model_input.should_rank &= is_enabled
        model_input.uses_cached_features = is_enabled
        model_input.role = ROLE_SYNTHETIC_QUERY if is_enabled else ROLE_IGNORED


@kernel
def build_model_inputs(
    state: SessionState,
    config: Record,
    messages: Records,
    user_indices: np.ndarray,
    item_ids: np.ndarray,
    shared: InputBatch,
    local: InputBatch,
    outcomes: np.ndarray,
    start: int,
) -> tuple[int, bool, bool]:
    """Build the model inputs for `messages`, from index `start`, in the `shared` and `local` id spaces.

    `user_indices`, `item_ids` and the output array `outcomes` are parallel to `messages`. The kernel stops early:

    - when `state` needs more capacity;
    - before a user who has too many items, because the models must process earlier inputs before a trim;
    - after a read-only query of a known user, so that the current prediction can be published again unchanged.

    Returns
    -------
    end : int
        The index of the first message that was not processed.
    needs_capacity : bool
        Whether the caller must grow `state` and call again.
    needs_trim : bool
        Whether any processed user has more than `config.max_user_items` items.
    """
    end = len(messages)
    needs_capacity = False
    for index in range(start, len(messages)):
        needs_capacity = not (
            has_capacity(state.history)
            and has_capacity(state.fingerprints)
            and has_capacity(state.recency)
            and has_capacity(state.local_to_global_ids)
        )
        if needs_capacity or state.recency.headers[user_indices[index]].size > config.max_user_items:
            end = index
            break
        if index + 1 < len(user_indices) and user_indices[index + 1] != user_indices[index]:
            _prefetch_user(state, user_indices[index + 1])
        message_row = (index + 1) * config.rows_per_message - 1
        for row in range(index * config.rows_per_message, message_row + 1):
            message = messages[index]
            if row < message_row:
                message = _create_synthetic_query(
                    state, message, config.should_add_synthetic_queries and message.row_code == EVENT
                )
            model_input = shared.inputs[row]
            model_input.user_index = user_indices[index]
            model_input.item_id = item_ids[index]
            model_input.is_read_only = row < message_row
            outcomes[index] = _build_model_input(state, config, message, row, shared, local)
        if config.rows_per_message > 1:
            _finalize_synthetic_query(message_row, shared, local)
        if shared.inputs[message_row].is_read_only and shared.inputs[message_row].user_index:
            end = index + 1
            break

    needs_trim = False
    for model_input in local.inputs[: end * config.rows_per_message]:
        # The offsets are set last, because a row of `local_to_global_ids` moves when it grows.
        model_input.local_id_offset = state.local_to_global_ids.headers[model_input.user_index].start
        needs_trim |= model_input.max_item_id > config.max_user_items
    return end, needs_capacity, needs_trim
