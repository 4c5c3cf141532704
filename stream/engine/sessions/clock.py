"""Correction of a message's timestamp for a clock that is ahead or has jumped."""

from ....models.core.batch import ModelInput
from ....models.core.dtypes import Record
from ....models.core.intrinsics import row_view
from ....models.core.jit import inline
from .history import compute_clock_offset, get_history_entry
from .state import SessionState


@inline
def set_timestamps(
    state: SessionState, config: Record, message: Record, model_input: ModelInput
) -> tuple[float, float]:
    """Set the timestamps and the UTC offset of `model_input` from `message`.

    Return the accepted timestamp, which is the record timestamp if the message's is too far ahead of that, and the
    clock offset that was added to it for the models.
    """
    user = state.users[model_input.user_index]
    is_ahead = 0 < message.received < message.time - config.max_clock_skew_seconds
    timestamp = message.received if is_ahead else message.time
    clock_offset = 0.0
    if user.event_count:
        head = get_history_entry(row_view(state.history, model_input.user_index), user, 0)
        clock_offset = compute_clock_offset(head, user, timestamp)
    model_input.utc_offset = (
        user.utc_offset if config.is_read_only and not message.has_utc_offset else message.utc_offset
    )
    model_input.timestamp = timestamp + clock_offset
    model_input.local_timestamp = timestamp + model_input.utc_offset
    return timestamp, clock_offset
