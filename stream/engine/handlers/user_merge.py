"""The handlers that merge one user id into another. Only messages cross partitions, never a user record."""

from typing import TYPE_CHECKING

import numpy as np

from ...wire.messages import Message
from ..sessions.history import get_entries_newest_first
from ..sessions.location import get_coordinates
from ..state import PartitionState
from .result import HandlerResult
from .user_deletion import create_forget_messages

if TYPE_CHECKING:
    from ..processor import MessageProcessor

MAX_ALIASES = 64


def handle_alias(processor: MessageProcessor, message: Message) -> HandlerResult:
    """Remove `message.user` from `processor`, and generate the messages that merge that user into `message.to`.

    Those are the user's retained events, followed by an alias notice for each id that the user had.
    """
    users = processor.users
    old_user_id = message.user
    new_user_id = message.to or ""
    changed_user_ids = [old_user_id] if old_user_id in users else []
    events = []
    merged_ids = [old_user_id]
    with users.read_user(old_user_id) as (user_index, state):
        if user_index:
            merged_ids = [*users.aliases.get(old_user_id, ()), old_user_id]
            events = _create_folded_events(state, user_index, new_user_id)
    users.erase_users([old_user_id])
    notices = [Message("folded", new_user_id, message.ts, alias=alias) for alias in merged_ids if alias != new_user_id]
    return HandlerResult(changed_user_ids=changed_user_ids, generated_messages=[*events, *notices])


def handle_alias_notice(processor: MessageProcessor, message: Message) -> HandlerResult:
    """Record in `processor` that `message.alias` was an id of `message.user`.

    An alias that a later forget of the user could not reach is forgotten now: the new one if the user is already
    deleted, and the oldest one if the user has more than `MAX_ALIASES`.
    """
    users = processor.users
    user_id = message.user
    new_alias = message.alias or ""
    forgets = []
    if users.load_user(user_id):
        aliases = [alias for alias in users.aliases.get(user_id, ()) if alias != new_alias]
        aliases.append(new_alias)
        if len(aliases) > MAX_ALIASES:
            forgets = create_forget_messages([aliases.pop(0)], message.ts)
        users.aliases[user_id] = aliases
    else:
        cutoff = users.deletion_log.get_cutoffs([user_id]).item()
        if cutoff >= message.ts:
            forgets = create_forget_messages([new_alias], cutoff)
    return HandlerResult(changed_user_ids=[user_id] if user_id in users else [], generated_messages=forgets)


def _create_folded_events(state: PartitionState, user_index: int, new_user_id: str) -> list[Message]:
    """Return the history of the user at `user_index` as events of `new_user_id`, oldest first."""
    user_state = state.sessions.users[user_index]
    history = get_entries_newest_first(state.sessions.history.get_row(user_index), user_state)[::-1]
    events = []
    for entry in history[np.argsort(history["time"], kind="stable")]:
        latitude, longitude = get_coordinates(entry, user_state)
        event = Message(
            type="folded",
            user=new_user_id,
            ts=float(entry["time"]),
            item=state.items.names[entry["item"]],
            utc_offset=int(entry["utc_offset_minutes"]) * 60,
            duration=float(entry["duration_seconds"]),
            lat=latitude,
            lon=longitude,
        )
        events.append(event)
    return events
