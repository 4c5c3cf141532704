"""The handler of `forget` messages."""

from typing import TYPE_CHECKING

from ...wire.messages import Message
from .result import HandlerResult

if TYPE_CHECKING:
    from ..processor import MessageProcessor


def handle_forget(processor: MessageProcessor, message: Message) -> HandlerResult:
    """Delete `message.user` from `processor`, and generate a forget for each id that was merged into that user."""
    # Until the partitioner is known, a forget goes to every partition that may be the user's. A tombstone from one that
    # is not could arrive after, and delete, a prediction that the right one has published since.
    is_misdirected = (
        message.is_forwarded and not processor.is_local_user(message.user) and message.user not in processor.users
    )
    alias_ids, cutoff = processor.users.forget_user(message.user, message.ts)
    return HandlerResult(
        changed_user_ids=[] if is_misdirected else [message.user],
        generated_messages=create_forget_messages(alias_ids, cutoff),
    )


def create_forget_messages(user_ids: list[str], cutoff: float) -> list[Message]:
    """Return a forget with the deletion `cutoff` for each of `user_ids`, marked as already forwarded."""
    return [Message("forget", user_id, cutoff, is_forwarded=True) for user_id in user_ids]
