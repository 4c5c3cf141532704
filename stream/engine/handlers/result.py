"""The result type of a control message handler."""

import dataclasses
from collections.abc import Sequence

from ...wire.messages import InvalidRecordError, Message


@dataclasses.dataclass(frozen=True, slots=True)
class HandlerResult:
    """The effects of a control message that the engine's caller must publish or deliver.

    A handler rejects a message by raising `InvalidRecordError` before it changes any state.
    """

    changed_user_ids: Sequence[str] = ()
    """The users whose current prediction must be published again, or replaced by a tombstone."""
    changed_items: Sequence[str] = ()
    """The current names of the items that were renamed, withdrawn or restored."""
    generated_messages: Sequence[Message] = ()
    """Messages for other users. The dispatcher applies them, or queues them for other partitions."""
    has_deletion: bool = False
    """Set by the dispatcher: whether the message, or one that it generated in this partition, deleted a user."""
    rejection: InvalidRecordError | None = None
    """Set by the dispatcher: the error that the handler raised."""
