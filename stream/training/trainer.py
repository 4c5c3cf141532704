"""Decides when to retrain the neural models, and whether a candidate is better than the live version.

`train`, `evaluate --neural` and `demo --neural` all use this.
"""

import logging
import time
from collections.abc import Callable

import msgspec
import numpy as np

from ...models.neural.inference import GRU4Rec
from ..engine import EVENT, NOT_A_TARGET, DeletionLog, Engine, MessageBatch, ModelVersion, build_model_set
from ..errors import NextappError
from ..metrics.drift import DriftDetector
from ..settings import EngineSettings, TrainingSettings
from . import job
from .window import TrainingWindow, restrict_to_models

FIRST_ROUND_EVENTS = 2000
"""The number of new events between rounds while the stream is short."""
MIN_NEW_EVENTS = 200
"""The number of new events without which neither drift nor elapsed time starts a round."""

_ROUND_GROWTH_DIVISOR = 12
_VALIDATION_DIVISOR = 5
_MIN_VALIDATION_EVENTS = 20
_MAX_VALIDATION_EVENTS = 2000

logger = logging.getLogger(__name__)


def get_neural_models(settings: EngineSettings) -> dict[str, GRU4Rec]:
    """Return the neural models of `settings` by name. Raises `NextappError` if there is none."""
    ranking_models = build_model_set(settings).ranking_models
    neural_models = {name: model for name, model in ranking_models.items() if isinstance(model, GRU4Rec)}
    if not neural_models:
        hint = "--private allows none" if settings.private else "add gru4rec or hgru4rec to --models"
        raise NextappError(f"there is no neural model to train: {hint}")
    return neural_models


class Trainer:
    """Collects events and trains candidates for the neural models of `settings`, according to `training_settings`.

    Attributes
    ----------
    live_versions
        The live version, by model name.
    event_count, new_event_count
        The number of events observed in total, and since the previous round.
    has_drifted
        Whether the accuracy of a live version has dropped since the previous round.
    """

    def __init__(self, settings: EngineSettings, training_settings: TrainingSettings) -> None:
        self.settings = settings
        self.training_settings = training_settings
        self.neural_models = get_neural_models(settings)
        job.require_torch(training_settings.device)
        self.window = TrainingWindow(training_settings.train_window)
        self.live_versions: dict[str, ModelVersion] = {}
        self.event_count = 0
        self.new_event_count = 0
        self.has_drifted = False
        self._last_round_time = time.monotonic()
        # This engine runs the live versions on every event, so that drift in their accuracy is detected.
        self._live_engine = Engine(restrict_to_models(settings, *self.neural_models))
        self._drift_detector = DriftDetector(list(self.neural_models))

    @property
    def events_until_due(self) -> int:
        """The number of further events after which a round is due.

        The interval is a twelfth of the events before it, at least `FIRST_ROUND_EVENTS` and at most `train_after`.
        """
        previous_event_count = self.event_count - self.new_event_count
        interval = max(previous_event_count // _ROUND_GROWTH_DIVISOR, FIRST_ROUND_EVENTS)
        return max(min(interval, self.training_settings.train_after) - self.new_event_count, 0)

    def is_round_due(self, *, use_wall_clock: bool = False) -> bool:
        """Return whether new events, drift or, with `use_wall_clock`, the elapsed time call for a training round."""
        if self.events_until_due == 0:
            return True
        elapsed_seconds = time.monotonic() - self._last_round_time
        is_interval_over = use_wall_clock and elapsed_seconds >= self.training_settings.train_every
        return (self.has_drifted or is_interval_over) and self.new_event_count >= MIN_NEW_EVENTS

    def apply_deletions(self, deletion_log: DeletionLog) -> None:
        """Exclude the events that `deletion_log` covers from all later training."""
        self._live_engine.apply_deletions(deletion_log)

    def promote_version(self, version: ModelVersion) -> None:
        """Make `version` the live version of its model."""
        self.live_versions[version.metadata.model] = version
        self._live_engine.load_weights(version)

    def observe_batch(self, batch: MessageBatch, sequence_keys: np.ndarray) -> None:
        """Add `batch` to the window under `sequence_keys`, and check the live versions for drift on it."""
        self.window.add_batch(batch, sequence_keys)
        batch_event_count = int(np.count_nonzero(batch.rows["row_code"] == EVENT))
        self.event_count += batch_event_count
        self.new_event_count += batch_event_count
        for result in self._live_engine.process_batch(batch.drop_model_messages()):
            ranks = result.ranks[result.groups != NOT_A_TARGET, -len(self.neural_models) :]
            for drift in self._drift_detector.observe_ranks(ranks):
                self.has_drifted = True
                logger.info("drift detected: %s", drift)

    def train_candidates(self, should_stop: Callable[[], bool] = lambda: False) -> list[ModelVersion]:
        """Run a round, and return a scored candidate for each model that has enough validation events.

        `metadata.promoted` tells whether a candidate beat the live version. Calling `promote_version` is up to the
        caller. The round ends early once `should_stop` returns True.
        """
        events, sequence_keys = self._get_undeleted_events()
        new_event_count = self.new_event_count
        self.new_event_count = 0
        self.has_drifted = False
        candidates = []
        for model_name, model in self.neural_models.items():
            live_version = self.live_versions.get(model_name)
            validation_count = _choose_validation_count(sequence_keys, new_event_count, live_version)
            if validation_count < _MIN_VALIDATION_EVENTS:
                continue
            training_count = len(events) - validation_count
            candidate = job.train_version(
                model_name,
                model,
                events.select_rows(np.arange(training_count)),
                self.settings,
                live_version,
                trained_until=float(sequence_keys[training_count - 1]),
                device=self.training_settings.device,
                should_stop=should_stop,
            )
            if should_stop():
                break
            score = job.score_version(candidate, events, validation_count, self.settings)
            live_score = None
            if live_version:
                live_score = job.score_version(live_version, events, validation_count, self.settings)
            candidate.metadata = msgspec.structs.replace(
                candidate.metadata, score=score, rival_score=live_score, promoted=score > (live_score or 0.0)
            )
            candidates.append(candidate)
        self._last_round_time = time.monotonic()
        return candidates

    def _get_undeleted_events(self) -> tuple[MessageBatch, np.ndarray]:
        events, sequence_keys = self.window.get_events()
        is_retained = events.rows["time"] > self._live_engine.get_deletion_cutoffs(events.users)
        return events.select_rows(np.flatnonzero(is_retained)), sequence_keys[is_retained]


def _choose_validation_count(sequence_keys: np.ndarray, new_event_count: int, live_version: ModelVersion | None) -> int:
    """Return how many of the newest events to hold out. `live_version` must not have been trained on any of them."""
    unseen_count = len(sequence_keys)
    if live_version:
        unseen_count = int(np.count_nonzero(sequence_keys > live_version.metadata.trained_until))
    preferred_count = max(new_event_count // _VALIDATION_DIVISOR, MIN_NEW_EVENTS // 2)
    return min(preferred_count, _MAX_VALIDATION_EVENTS, unseen_count, len(sequence_keys) // _VALIDATION_DIVISOR)
