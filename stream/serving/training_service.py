"""The service behind `nextapp train`: it runs training rounds, stores the versions and announces them to workers."""

import collections
import logging
import threading
import time
from collections.abc import Callable, Iterator

import msgspec
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector

from ..engine import ModelVersion, VersionMetadata
from ..monitoring.prometheus import MetricFactory
from ..state.blob_store import StoreError
from ..training.trainer import Trainer
from ..training.version_store import VersionStore
from ..wire.messages import REJECTION_REASONS

logger = logging.getLogger(__name__)


class TrainingService(Collector):
    """Publishes the versions of a trainer, and exports its metrics.

    Parameters
    ----------
    trainer
        Trains the candidates. The caller passes the events to it.
    version_store
        Stores the versions, and records which are live.
    announce_version
        Sends a version id to the workers.
    stop_event
        Ends a running round early when it is set.

    Attributes
    ----------
    rejects
        The number of records that could not be decoded, by reason. The caller updates it.
    """

    def __init__(
        self,
        trainer: Trainer,
        version_store: VersionStore,
        announce_version: Callable[[str], None],
        stop_event: threading.Event,
    ) -> None:
        self.trainer = trainer
        self.rejects = collections.Counter[str]()
        self._version_store = version_store
        self._announce_version = announce_version
        self._stop_event = stop_event
        self._round_counts = {
            (model_name, result): 0 for model_name in trainer.neural_models for result in ("promoted", "refused")
        }
        self._latest_candidates: dict[str, VersionMetadata] = {}  # Replaced on change, as a scrape may be reading it.
        self._last_round_seconds = 0.0
        self._is_promotion_paused = version_store.is_promotion_paused
        version_store.blob_store.check_writable()
        self._load_live_versions()

    def run_training_round(self) -> list[VersionMetadata]:
        """Train and store a candidate for each model, promote those that are better, and return their metadata."""
        self._load_live_versions()
        start_time = time.monotonic()
        candidates = self.trainer.train_candidates(self._stop_event.is_set)
        for candidate in candidates:
            self._publish_candidate(candidate)
        self._last_round_seconds = time.monotonic() - start_time
        return [candidate.metadata for candidate in candidates]

    def run_training_round_if_due(self) -> None:
        """Run a round if one is due. A failure of the state store is logged, not raised."""
        try:
            if self.trainer.is_round_due(use_wall_clock=True):
                self.run_training_round()
        except StoreError as error:
            logger.error("%s; the next round will retry", error)

    def collect(self) -> Iterator[Metric]:
        """Yield the trainer's metrics."""
        factory = MetricFactory("main")
        trainer = self.trainer
        reject_counts = [((reason,), self.rejects[reason]) for reason in REJECTION_REASONS]
        latest_candidates = self._latest_candidates.items()
        scores = [((model_name, "candidate"), metadata.score) for model_name, metadata in latest_candidates]
        scores += [((model_name, "live"), metadata.rival_score) for model_name, metadata in latest_candidates]
        training_times = [
            ((model_name,), version.metadata.trained) for model_name, version in list(trainer.live_versions.items())
        ]
        yield factory.create_counter("trainer_events", "Events read.", [], [((), trainer.event_count)])
        yield factory.create_counter("trainer_rejects", "Rejected records.", ["reason"], reject_counts)
        yield factory.create_counter(
            "trainer_rounds", "Versions trained.", ["model", "result"], self._round_counts.items()
        )
        yield factory.create_gauge(
            "trainer_window_events", "Events in the training window.", [], [((), len(trainer.window))]
        )
        yield factory.create_gauge(
            "trainer_round_seconds", "The duration of the last round.", [], [((), self._last_round_seconds)]
        )
        yield factory.create_gauge(
            "trainer_paused", "1 while promotion is paused.", [], [((), self._is_promotion_paused)]
        )
        yield factory.create_gauge(
            "trainer_mrr", "MRR@20 on the last round's validation events.", ["model", "version"], scores
        )
        yield factory.create_gauge(
            "trainer_live_timestamp_seconds", "When the live version was trained.", ["model"], training_times
        )

    def _load_live_versions(self) -> None:
        """Give the trainer each live version of the store that it does not have, as after a restart or a rollback."""
        for model_name, version_id in self._version_store.get_live_versions().items():
            if model_name not in self.trainer.neural_models:
                continue
            current_version = self.trainer.live_versions.get(model_name)
            if current_version and current_version.metadata.version == version_id:
                continue
            version = self._version_store.load_version(version_id)
            if isinstance(version, ModelVersion):
                self.trainer.promote_version(version)
                self._announce_version(version_id)  # The previous announcement may have been lost, or have expired.

    def _publish_candidate(self, candidate: ModelVersion) -> None:
        self._is_promotion_paused = self._version_store.is_promotion_paused
        if self._is_promotion_paused:
            candidate.metadata = msgspec.structs.replace(candidate.metadata, promoted=False)
        metadata = candidate.metadata
        self._version_store.add_version(candidate)
        if metadata.promoted:
            self._version_store.set_live_version(metadata)
            self.trainer.promote_version(candidate)
            self._announce_version(metadata.version)
        result = "promoted" if metadata.promoted else "refused"
        self._round_counts[metadata.model, result] += 1
        self._latest_candidates = self._latest_candidates | {metadata.model: metadata}
        logger.info(
            "version %s model=%s version=%s mrr@20=%.4f live_mrr@20=%s",
            "not promoted (promotion is paused)" if self._is_promotion_paused else result,
            metadata.model,
            metadata.version,
            metadata.score,
            "none" if metadata.rival_score is None else f"{metadata.rival_score:.4f}",
        )
