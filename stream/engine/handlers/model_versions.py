"""The handler of `model` messages, which announce neural weights or an update of the shared models."""

import logging
from typing import TYPE_CHECKING

import msgspec

from ....models.core.stored_names import StoredNameError
from ....models.protocols import NeuralModel
from ...wire.messages import Message
from ..versions import ModelVersion, SharedModelUpdate, is_shared_update_id
from .result import HandlerResult
from .shared_sync import apply_shared_update

if TYPE_CHECKING:
    from ..processor import MessageProcessor

logger = logging.getLogger(__name__)


def handle_model(processor: MessageProcessor, message: Message) -> HandlerResult:
    """Load `message.version` into `processor`. A missing or incompatible version must not stop the worker."""
    version_name = message.version or ""
    is_shared_update = is_shared_update_id(version_name)
    try:
        if is_shared_update:
            _load_shared_update(processor, version_name)
        else:
            _load_neural_weights(processor, version_name)
    except StoredNameError as error:
        logger.error("partition %d: can't load the version %s: %s", processor.partition_id, version_name, error)
        if not is_shared_update:
            _mark_degraded(processor)
    return HandlerResult()


def _load_shared_update(processor: MessageProcessor, version_name: str) -> None:
    if processor.settings.private:
        return
    update = processor.load_version(version_name)
    if isinstance(update, SharedModelUpdate):
        apply_shared_update(processor.state, update, processor.partition_id)


def _load_neural_weights(processor: MessageProcessor, version_name: str) -> None:
    if not any(isinstance(model, NeuralModel) for model in processor.ranking_models.values()):
        return
    version = processor.load_version(version_name)
    if isinstance(version, ModelVersion):
        processor.load_weights(version)
    else:
        _mark_degraded(processor)


def _mark_degraded(processor: MessageProcessor) -> None:
    processor.neural_status = msgspec.structs.replace(processor.neural_status, is_degraded=True)
