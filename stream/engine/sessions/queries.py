"""Sessionization of queries and signals, which read a user's history but add no entry to it."""

import numpy as np

from ....models.core.batch import ModelInput
from ....models.core.dtypes import Record
from ....models.core.intrinsics import row_view
from ....models.core.jit import inline
from .clock import set_timestamps
from .deduplication import compute_fingerprint, is_duplicate, record_arrival
from .history import NOT_FOUND, find_session, get_history_entry
from .location import set_location
from .row_codes import is_query_row
from .state import SessionState


@inline
def process_query(state: SessionState, config: Record, message: Record, model_input: ModelInput) -> tuple[int, bool]:
    """Fill in the time, location and cache flags of `model_input` for a prediction at the time of `message`.

    Return the depth of the history entry that the message follows, and whether an event would start a new session.
    """
    user = state.users[model_input.user_index]
    history = row_view(state.history, model_input.user_index)
    timestamp, _ = set_timestamps(state, config, message, model_input)
    is_query = is_query_row(message)
    is_stale = is_query and timestamp < max(user.latest_timestamp, user.query_timestamp)
    model_input.is_read_only |= config.is_read_only or not user.event_count or is_stale
    if not model_input.is_read_only:
        user.query_timestamp = timestamp if is_query else 0
    set_location(user, message, model_input)
    if not user.event_count:
        return 0, True
    head = get_history_entry(history, user, 0)
    depth = find_session(history, user, message, max(model_input.timestamp, head.time), config.session_gap_seconds)
    previous = get_history_entry(history, user, max(depth, 0))
    model_input.idle_seconds = max(model_input.timestamp - previous.time - previous.duration_seconds, 0.0)
    model_input.uses_cached_scores = (
        depth == 0
        and 0 <= model_input.timestamp - head.time <= config.score_cache_seconds
        and np.isnan(message.lat)
        and not user.query_timestamp
    )
    return max(depth, 0), depth == NOT_FOUND


@inline
def accept_signal(state: SessionState, config: Record, message: Record, model_input: ModelInput) -> bool:
    """Record the arrival of the signal `message`. Return whether it is neither a duplicate nor older than the head."""
    user_index = model_input.user_index
    user = state.users[user_index]
    if not user.event_count:
        return True
    signal_key = message.signal_name_hash ^ message.signal_item_key
    fingerprint = compute_fingerprint(message.time, signal_key, message.device, message.id)
    if is_duplicate(state.fingerprints, user_index, user, message, fingerprint):
        return False
    record_arrival(state.fingerprints, user_index, user, message.time, fingerprint)
    set_timestamps(state, config, message, model_input)
    is_in_order = model_input.timestamp >= get_history_entry(row_view(state.history, user_index), user, 0).time
    user.has_signals |= is_in_order
    return is_in_order
