"""The handlers of `rename`, `withdraw` and `restore` messages."""

from typing import TYPE_CHECKING

from ...wire.messages import Message
from ..item_lifecycle import rename_item, set_item_withdrawn
from .result import HandlerResult

if TYPE_CHECKING:
    from ..processor import MessageProcessor


def handle_rename(processor: MessageProcessor, message: Message) -> HandlerResult:
    """Rename `message.item` to `message.to` in `processor`. If both items exist, they are merged."""
    state = processor.state
    new_name = message.to or ""
    state.item_overrides.check_limit(message.type, message.item, new_name)
    old_name = state.item_overrides.get_current_name(message.item)
    if old_name == new_name:
        return HandlerResult()
    if old_name in state.items and new_name in state.items and processor.users.row_indices.name_count:
        processor.users.unload_all()  # A user's entries for the two items are merged when the user is loaded again.
    rename_item(state, old_name, new_name)
    return HandlerResult(changed_items=[new_name])


def handle_withdraw(processor: MessageProcessor, message: Message) -> HandlerResult:
    """Exclude `message.item` from all predictions of `processor`."""
    processor.state.item_overrides.check_limit(message.type, message.item, "")
    return _set_item_withdrawn(processor, message.item, is_withdrawn=True)


def handle_restore(processor: MessageProcessor, message: Message) -> HandlerResult:
    """Undo the withdrawal of `message.item` in `processor`."""
    return _set_item_withdrawn(processor, message.item, is_withdrawn=False)


def _set_item_withdrawn(processor: MessageProcessor, item: str, *, is_withdrawn: bool) -> HandlerResult:
    current_name = processor.state.item_overrides.get_current_name(item)
    set_item_withdrawn(processor.state, current_name, is_withdrawn)
    return HandlerResult(changed_items=[current_name])
