"""Dispatch of control messages to the handlers that `MESSAGE_TYPES` names."""

import collections
import functools
import logging
import pkgutil
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from ...wire.messages import MESSAGE_TYPES, InvalidRecordError, Message
from ..message_batch import MessageBatch
from .result import HandlerResult

if TYPE_CHECKING:
    from ..processor import MessageProcessor

logger = logging.getLogger(__name__)


@functools.cache
def load_handler(reference: str) -> Callable[[MessageProcessor, Message], HandlerResult]:
    """Import and return the handler that `reference` names as `module:function`."""
    return pkgutil.resolve_name(reference)


class MessageDispatcher:
    """Applies control messages, and the messages that they generate, to the engine that owns it."""

    def __init__(self) -> None:
        self._logged_rejections: set[str] = set()

    def dispatch(self, processor: MessageProcessor, messages: Iterable[Message]) -> HandlerResult:
        """Apply `messages` to `processor` in order, without counting their outcomes, and return the combined result.

        A generated message for a local user is applied before the next of `messages`, and any other is appended to
        `processor.outgoing_messages`. The traversal is iterative, because an alias chain can have any length.
        """
        changed_user_ids: list[str] = []
        changed_items: list[str] = []
        has_deletion = False
        rejection = None
        outcome_counts = processor.outcome_counts.copy()
        pending = collections.deque(messages)
        while pending:
            message_type = MESSAGE_TYPES.get_type(pending[0])
            if message_type.handler is None:
                for batch_result in processor.process_batch(_pop_model_messages(pending)):
                    changed_user_ids += batch_result.changed_user_ids
                continue
            try:
                result = load_handler(message_type.handler)(processor, pending.popleft())
            except InvalidRecordError as error:
                rejection = error.with_traceback(None)
                self._log_rejection(processor.partition_id, rejection)
                continue
            changed_user_ids += result.changed_user_ids
            changed_items += result.changed_items
            has_deletion |= message_type.deletes_user
            generated = result.generated_messages
            processor.outgoing_messages += [
                message for message in generated if not processor.is_local_user(message.user)
            ]
            pending.extendleft(message for message in reversed(generated) if processor.is_local_user(message.user))
        processor.outcome_counts = outcome_counts
        return HandlerResult(
            changed_user_ids=list(dict.fromkeys(changed_user_ids)),
            changed_items=changed_items,
            has_deletion=has_deletion,
            rejection=rejection,
        )

    def _log_rejection(self, partition_id: int, rejection: InvalidRecordError) -> None:
        """Log each distinct detail once. Handlers must not quote message values in it, or the set is unbounded."""
        if rejection.detail not in self._logged_rejections:
            self._logged_rejections.add(rejection.detail)
            logger.warning("partition %d: %s", partition_id, rejection.detail)


def _pop_model_messages(pending: collections.deque[Message]) -> MessageBatch:
    """Remove the leading messages that have no handler, such as folded events, and return them as a batch."""
    messages = []
    while pending and MESSAGE_TYPES.get_type(pending[0]).handler is None:
        messages.append(pending.popleft())
    return MessageBatch.from_messages(messages)
