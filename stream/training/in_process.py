"""Retraining in the same process as the engines, for `evaluate --neural` and `demo --neural`."""

from collections.abc import Iterable, Iterator

import msgspec
import numpy as np

from ...models.protocols import NeuralModel
from ..engine import MessageBatch, ModelVersion, VersionMetadata, build_model_set
from ..settings import EngineSettings, TrainingSettings
from ..wire.messages import Message
from .trainer import Trainer

_ROUND_CHECK_INTERVAL_MESSAGES = 500


def resolve_training_settings(
    settings: EngineSettings, training_settings: TrainingSettings, *, is_requested: bool
) -> tuple[EngineSettings, TrainingSettings | None]:
    """Return the engine settings to use, and `training_settings` if training is enabled or None if it is not.

    Training is enabled if it `is_requested`, or if `settings` names a neural model explicitly. If it is requested and
    there is no neural model, `gru4rec` is added.
    """
    ranking_models = build_model_set(settings).ranking_models
    neural_names = {name for name, model in ranking_models.items() if isinstance(model, NeuralModel)}
    if is_requested and not neural_names:
        settings = msgspec.structs.replace(settings, add_models=(*settings.add_models, "gru4rec"))
    if is_requested or not neural_names.isdisjoint((*settings.models, *settings.add_models)):
        return settings, training_settings
    return settings, None


def create_version_announcement(version_id: str, created_at: float) -> MessageBatch:
    """Create a `model` message for `version_id`. Unlike a dataset's rows, it has a receive time: `created_at`."""
    return MessageBatch.from_messages([Message("model", version=version_id, received=created_at)])


class InProcessTrainer:
    """A `Trainer` that observes each message just after the engines do, so that it never trains on the future.

    Attributes
    ----------
    version_history
        The metadata of each candidate, after the number of messages that preceded it.
    """

    def __init__(self, settings: EngineSettings, training_settings: TrainingSettings) -> None:
        self.version_history: list[tuple[int, VersionMetadata]] = []
        self._trainer = Trainer(settings, training_settings)
        self._message_count = 0

    def load_version(self, version_id: str) -> ModelVersion | None:
        """Return the version `version_id` if it is live. This is the `VersionLoader` of the engines."""
        live_versions = self._trainer.live_versions.values()
        return next((version for version in live_versions if version.metadata.version == version_id), None)

    def interleave_announcements(self, batches: Iterable[MessageBatch]) -> Iterator[MessageBatch]:
        """Yield the messages of `batches`, with a `model` message wherever a new version is promoted.

        Rounds start only at fixed message counts, so the result does not depend on the batch sizes.
        """
        interval = _ROUND_CHECK_INTERVAL_MESSAGES
        for batch in batches:
            start_index = 0
            while start_index < len(batch):
                end_index = min(len(batch), start_index + interval - self._message_count % interval)
                chunk = batch.select_rows(np.arange(start_index, end_index))
                yield chunk
                sequence_keys = np.arange(self._message_count, self._message_count + len(chunk), dtype=float)
                self._trainer.observe_batch(chunk, sequence_keys)
                self._message_count += len(chunk)
                start_index = end_index
                if self._message_count % interval == 0 and self._trainer.is_round_due():
                    yield from self._run_training_round()

    def _run_training_round(self) -> Iterator[MessageBatch]:
        for candidate in self._trainer.train_candidates():
            metadata = candidate.metadata
            self.version_history.append((self._message_count, metadata))
            if metadata.promoted:
                self._trainer.promote_version(candidate)
                yield create_version_announcement(metadata.version, metadata.trained)
