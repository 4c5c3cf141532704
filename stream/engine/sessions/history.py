"""The ring buffer of a user's latest events, and the search for a new message's position in it.

The history is a stack of sessions, each from one device. The *depth* of an entry is its distance from the top. The
*head* is the entry at depth 0, for which the current prediction was made. An event is learned from the entries below
it, so a session that continues is first moved to the top.
"""

import numpy as np

from ....models.core.batch import MAX_HISTORY
from ....models.core.dtypes import Record, Records, stored_record
from ....models.core.jit import inline
from ..message_batch import FOLDED, SIGNAL
from .row_codes import is_query_row

HISTORY_ENTRY_DTYPE = stored_record(
    time=("time", "f8"),
    item=("item", "u4"),
    duration_seconds=("lasted", "f4"),  # From `time` until the user was last active.
    device_hash=("device", "u4"),
    session_hash=("session", "u4"),  # The hash of the message's `session` field; 0 for none.
    east_km=("x", "f4"),  # Relative to the user's first location; NaN for no location.
    north_km=("y", "f4"),
    utc_offset_minutes=("zone", "i2"),  # The UTC offset in minutes.
    local_item_id=("own_id", "u1"),
    is_session_start=("opens", "?"),
    is_session_end=("ends", "?"),
    is_truncated=("is_cut", "?"),  # The entries below this one did not precede it.
)
MAX_CLOCK_JUMP_SECONDS = 365 * 86400.0
"""A larger difference between consecutive timestamps is treated as a clock error."""
NOT_FOUND = -1

_MAX_REORDERING_SECONDS = 120.0  # An event that is out of order by at most this much was delayed in transit.
_MIN_REAL_TIME_GAP_SECONDS = 0.2


@inline
def get_history_entry(history: Records, user: Record, depth: int) -> Record:
    """Return the entry at `depth` in the `history` of `user`."""
    return history[(user.event_count - 1 - depth) & (MAX_HISTORY - 1)]


def get_entries_newest_first(history: Records, user: Record) -> Records:
    """Return a copy of the `history` of `user`, in order of depth."""
    return history[(user["event_count"] - 1 - np.arange(len(history))) & (MAX_HISTORY - 1)]


@inline
def compute_clock_offset(head: Record, user: Record, timestamp: float) -> float:
    """Return the seconds to add to `timestamp` to correct a jump of the clock of `user` since `head`.

    Without this correction, one jump would decay all of the models' counts to zero.
    """
    corrected_gap = abs(timestamp + user.clock_offset_seconds - head.time)
    raw_gap = abs(timestamp - head.time)
    if corrected_gap < min(raw_gap, MAX_CLOCK_JUMP_SECONDS):
        return user.clock_offset_seconds
    return 0.0 if raw_gap <= MAX_CLOCK_JUMP_SECONDS else head.time - timestamp


@inline
def continues_session(entry: Record, message: Record, timestamp: float, gap_seconds: float) -> bool:
    """Return whether `message` at `timestamp` can follow `entry` in its session, given the session `gap_seconds`."""
    is_query = (message.row_code == SIGNAL) | is_query_row(message)
    if entry.is_session_end or (entry.device_hash != message.device and (message.device != 0 or not is_query)):
        return False
    if message.session:
        return message.session == entry.session_hash
    return (is_query and entry.session_hash != 0) or timestamp - entry.time - entry.duration_seconds <= gap_seconds


@inline
def find_session(history: Records, user: Record, message: Record, timestamp: float, gap_seconds: float) -> int:
    """Return the depth of the entry that `message` at `timestamp` follows in its session, or `NOT_FOUND`.

    Only a late message can follow an entry that is not the last of its session.
    """
    is_late = timestamp < get_history_entry(history, user, 0).time
    is_last_of_session = True
    for depth in range(min(len(history), MAX_HISTORY - 1)):
        entry = get_history_entry(history, user, depth)
        if (
            entry.time <= timestamp
            and (is_last_of_session or is_late)
            and continues_session(entry, message, timestamp, gap_seconds)
        ):
            return depth
        is_last_of_session = entry.is_session_start
    return NOT_FOUND


@inline
def find_earlier_session(history: Records, user: Record, timestamp: float) -> int:
    """Return the depth of the last entry of the topmost session that started by `timestamp`, or `NOT_FOUND`."""
    last_entry_depth = 0
    for depth in range(min(len(history), MAX_HISTORY - 1)):
        entry = get_history_entry(history, user, depth)
        if entry.is_session_start:
            if entry.time <= timestamp:
                return last_entry_depth
            last_entry_depth = depth + 1
    return NOT_FOUND


@inline
def is_clock_reset(history: Records, user: Record, message: Record, timestamp: float) -> bool:
    """Return whether `message`, whose `timestamp` precedes the head's, is current, so that one clock is wrong."""
    head = get_history_entry(history, user, 0)
    if head.time - timestamp <= _MAX_REORDERING_SECONDS or message.row_code == FOLDED:
        return False
    if user.is_head_on_time:
        # The head's record timestamp confirms its time. Events from a slow clock then arrive in real time, whereas
        # an upload of old events arrives all at once.
        min_arrival_gap = max((message.time - user.last_raw_timestamp) / 2, _MIN_REAL_TIME_GAP_SECONDS)
        return user.was_late and message.received - user.last_record_timestamp >= min_arrival_gap
    is_head_outlier = head.is_session_start and (
        len(history) == 1 or get_history_entry(history, user, 1).time <= timestamp
    )
    return user.was_late or is_head_outlier


@inline
def move_event_down(history: Records, user: Record, depth: int, scratch: Records) -> None:
    """Move the head of `history` to `depth`. `scratch` is a buffer for one entry."""
    scratch[0] = get_history_entry(history, user, 0)
    for target_depth in range(depth):
        target_index = (user.event_count - 1 - target_depth) & (MAX_HISTORY - 1)
        history[target_index] = get_history_entry(history, user, target_depth + 1)
    history[(user.event_count - 1 - depth) & (MAX_HISTORY - 1)] = scratch[0]


@inline
def move_session_to_front(history: Records, user: Record, depth: int, scratch: Records) -> None:
    """Move a session, from its start to the entry at `depth`, to the top. `scratch` is a buffer for one entry."""
    start_depth = depth
    while start_depth + 1 < len(history) and not get_history_entry(history, user, start_depth).is_session_start:
        start_depth += 1
    get_history_entry(history, user, depth - 1).is_session_start = True
    get_history_entry(history, user, start_depth).is_session_start = True
    for _ in range(depth):
        move_event_down(history, user, start_depth, scratch)
