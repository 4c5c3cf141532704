"""Sessionization of events: assigns each event to a session, and inserts it in its user's history."""

import numpy as np

from ....models.core.batch import MAX_HISTORY, ModelInput
from ....models.core.dtypes import Record
from ....models.core.intrinsics import row_view
from ....models.core.jit import inline
from ....models.core.ragged_array import get_ring_entry
from ..message_batch import FOLDED, OUTCOME_DUPLICATE, OUTCOME_LATE, OUTCOME_LEARNED, OUTCOME_MERGED
from .clock import set_timestamps
from .deduplication import compute_fingerprint, is_duplicate, record_arrival
from .history import (
    NOT_FOUND,
    find_earlier_session,
    find_session,
    get_history_entry,
    is_clock_reset,
    move_event_down,
    move_session_to_front,
)
from .local_items import intern_local_item
from .location import set_location
from .rate_limit import consume_token
from .state import (
    CORRECTION_CLOCK_AHEAD,
    CORRECTION_CLOCK_JUMP,
    CORRECTION_CLOCK_RESET,
    CORRECTION_THROTTLED,
    SessionState,
)
from .visibility import record_item_holder, record_item_use

_MAX_TRUNCATED_DEPTH = MAX_HISTORY // 2
"""The depth limit of an event that precedes the whole history. It leaves space for the late events that follow it."""


@inline
def _count_event(state: SessionState, model_input: ModelInput) -> None:
    """Update the counters that include duplicates."""
    totals = state.totals[0]
    totals.event_count += 1
    totals.max_item_id = max(totals.max_item_id, model_input.item_id)
    state.users[model_input.user_index].last_seen = totals.event_count
    record_item_holder(state.item_visibility[model_input.item_id], int(state.scratch_keys[model_input.user_index]))


@inline
def _update_shared_state(state: SessionState, config: Record, model_input: ModelInput) -> bool:
    """Record the use of the item if the user is within the rate limit. Return whether the user is."""
    user = state.users[model_input.user_index]
    totals = state.totals[0]
    totals.arrival_count += 1
    if not user.last_partition_arrival:
        totals.user_count += 1
    if not consume_token(user, totals):
        totals.corrections[CORRECTION_THROTTLED] += 1
        return False
    state.items[model_input.item_id].last_seen = totals.event_count
    user_key = int(state.scratch_keys[model_input.user_index])
    record_item_use(state.item_visibility[model_input.item_id], user_key, totals.event_count, config.are_items_public)
    return True


@inline
def _correct_clock(state: SessionState, config: Record, message: Record, model_input: ModelInput) -> tuple[bool, bool]:
    """Set the timestamps of `model_input` and of its user, and count the corrections.

    Return whether the clock has jumped, and whether the event is late.
    """
    user = state.users[model_input.user_index]
    history = row_view(state.history, model_input.user_index)
    corrections = state.totals[0].corrections
    timestamp, clock_offset = set_timestamps(state, config, message, model_input)
    if timestamp != message.time:
        corrections[CORRECTION_CLOCK_AHEAD] += 1
    is_clock_jump = clock_offset != 0 and clock_offset != user.clock_offset_seconds
    if is_clock_jump:
        corrections[CORRECTION_CLOCK_JUMP] += 1
        user.clock_offset_seconds = clock_offset
        model_input.timestamp = get_history_entry(history, user, 0).time  # Avoids the rounding error of the offset.
    precedes_head = user.event_count > 0 and model_input.timestamp < get_history_entry(history, user, 0).time
    is_late = precedes_head and not is_clock_reset(history, user, message, model_input.timestamp)
    if precedes_head and not is_late:
        corrections[CORRECTION_CLOCK_RESET] += 1
    user.was_late = is_late
    user.last_record_timestamp = message.received
    if not is_late:
        user.utc_offset = message.utc_offset
        user.query_timestamp = 0
        user.latest_timestamp = timestamp
        user.is_head_on_time = abs(message.received - message.time) <= config.max_clock_skew_seconds
    return is_clock_jump, is_late


@inline
def _assign_session(
    state: SessionState, config: Record, message: Record, model_input: ModelInput, is_clock_jump: bool, is_late: bool
) -> tuple[int, bool]:
    """Return the depth of the entry that the event follows, or `NOT_FOUND`, and whether it starts a session.

    If an in-order event continues an earlier session, that session is moved to the top of the history.
    """
    user = state.users[model_input.user_index]
    history = row_view(state.history, model_input.user_index)
    depth = NOT_FOUND
    if user.event_count and not is_clock_jump:
        depth = find_session(history, user, message, model_input.timestamp, config.session_gap_seconds)
    if depth != NOT_FOUND and state.items[model_input.item_id].starts_session:
        get_history_entry(history, user, depth).is_session_end = True
        depth = NOT_FOUND
    is_session_start = depth == NOT_FOUND
    if is_session_start:
        depth = find_earlier_session(history, user, model_input.timestamp) if is_late else 0
    elif depth and not is_late:
        move_session_to_front(history, user, depth, state.scratch_history_entry)
        depth = 0
        user.is_discontinuous = True
    return depth, is_session_start


@inline
def _push_entry(state: SessionState, message: Record, model_input: ModelInput, is_late: bool) -> Record:
    """Push the event onto its user's history, and return the entry. The caller sets its duration and flags."""
    user_index = model_input.user_index
    user = state.users[user_index]
    previous_item_count = state.recency.headers[user_index].size
    entry = get_ring_entry(state.history, user_index, user.event_count, MAX_HISTORY)
    entry.time = model_input.timestamp
    entry.item = model_input.item_id
    entry.local_item_id = intern_local_item(
        state.recency, state.local_to_global_ids, user_index, model_input.item_id, not is_late
    )
    entry.device_hash = message.device
    entry.session_hash = message.session
    entry.utc_offset_minutes = message.utc_offset // 60
    model_input.is_returning_item = entry.local_item_id <= previous_item_count
    model_input.is_discontinuous = is_late or user.is_discontinuous
    user.is_discontinuous = is_late
    user.event_count += 1
    if not user.has_location and not np.isnan(message.lat):
        user.has_location = True
        user.origin_lat = message.lat
        user.origin_lon = message.lon
    set_location(user, message, model_input)
    entry.east_km = np.nan if np.isnan(message.lat) else model_input.east_km
    entry.north_km = model_input.north_km
    return entry


@inline
def process_event(state: SessionState, config: Record, message: Record, model_input: ModelInput) -> tuple[int, int]:
    """Add the event `message` to its user's history, and fill in the matching fields of `model_input`.

    Return the outcome, and the depth of the event in the history.
    """
    user_index = model_input.user_index
    user = state.users[user_index]
    item = state.items[model_input.item_id]
    _count_event(state, model_input)
    fingerprint = compute_fingerprint(message.time, item.key, message.device, message.id)
    if is_duplicate(state.fingerprints, user_index, user, message, fingerprint):
        return OUTCOME_DUPLICATE, 0
    # Shared models have already learned a folded event under its old user id.
    model_input.should_learn = _update_shared_state(state, config, model_input) and message.row_code != FOLDED
    is_clock_jump, is_late = _correct_clock(state, config, message, model_input)
    depth, is_session_start = _assign_session(state, config, message, model_input, is_clock_jump, is_late)
    record_arrival(state.fingerprints, user_index, user, message.time, fingerprint)

    history = row_view(state.history, user_index)
    duration = message.duration
    precedes_history = depth == NOT_FOUND
    if user.event_count and not precedes_history:
        previous = get_history_entry(history, user, depth)
        elapsed = model_input.timestamp - previous.time
        model_input.idle_seconds = max(elapsed - previous.duration_seconds, 0.0)
        if not is_session_start and config.should_merge_repeats and previous.item == model_input.item_id:
            previous.duration_seconds = max(previous.duration_seconds, elapsed + duration)
            previous.is_session_end = item.ends_session
            previous.session_hash = message.session
            return OUTCOME_MERGED, 0
        duration = duration if is_session_start else max(duration, previous.duration_seconds - elapsed)

    entry = _push_entry(state, message, model_input, is_late)
    entry.duration_seconds = duration
    entry.is_session_start = is_session_start
    entry.is_session_end = item.ends_session
    entry.is_truncated = precedes_history and len(history) > _MAX_TRUNCATED_DEPTH
    if is_session_start:
        user.session_count += 1
    if is_late:
        depth = min(len(history), _MAX_TRUNCATED_DEPTH) if precedes_history else depth
        move_event_down(row_view(state.history, user_index), user, depth, state.scratch_history_entry)
        return OUTCOME_LATE, depth
    user.east_km = model_input.east_km
    user.north_km = model_input.north_km
    return OUTCOME_LEARNED, 0
