"""The trainer's use of the events topic: consuming events, announcing versions and pruning unreferenced ones."""

import logging
import threading
import time
from collections.abc import Callable, Sequence

import numpy as np

from ...engine import MessageBatch
from ...serving.training_service import TrainingService
from ...state.blob_store import StoreError
from ...training.retention import VersionPruner
from ...wire.decoder import MessageDecoder
from ...wire.messages import Message
from ..client.admin import RETRIABLE_ERRORS
from ..client.cluster import EARLIEST_OFFSET, LATEST_OFFSET, KafkaCluster, TopicInfo
from ..client.protocols import MAX_POLL_RECORDS, Consumer, get_timestamp_seconds
from ..consume_loop import RecordBatches, run_consume_loop
from ..publisher import Publisher

logger = logging.getLogger(__name__)


def create_version_announcer(
    cluster: KafkaCluster, topic: TopicInfo, stop_event: threading.Event
) -> Callable[[str], None]:
    """Return a function that sends a version's `model` message to every partition of `topic`.

    The function is not thread-safe. It waits for the acknowledgements, with a timeout only once `stop_event` is set.
    """
    publisher = Publisher(cluster.create_producer(), stop_event)

    def announce_version(version: str) -> None:
        try:
            current_topic = cluster.get_topic(topic.name)  # Partitions may have been added.
        except RETRIABLE_ERRORS:
            current_topic = topic
        publisher.send_message(current_topic, Message("model", version=version))
        publisher.flush()

    return announce_version


def run_pruning_loop(
    cluster: KafkaCluster, topic_name: str, pruner: VersionPruner, interval_seconds: float, stop_event: threading.Event
) -> None:
    """Run `pruner` with the offset range of `topic_name` every `interval_seconds`, until `stop_event` is set."""
    while not stop_event.wait(interval_seconds):
        try:
            topic = cluster.get_topic(topic_name)
            earliest_offsets = cluster.list_offsets(topic, EARLIEST_OFFSET)
            end_offsets = cluster.list_offsets(topic, LATEST_OFFSET)
            pruner.prune_versions(earliest_offsets, end_offsets)
        except (*RETRIABLE_ERRORS, StoreError) as error:
            logger.warning("version pruning failed, will retry error=%s", error)


class _TrainingEventHandler:
    """A `TopicHandler` that passes events to the trainer, starting one training window before the topic's end."""

    def __init__(self, topic: TopicInfo, service: TrainingService) -> None:
        self._topic = topic
        self._service = service
        self._decoder = MessageDecoder(service.trainer.settings)
        self._window_event_count = service.trainer.training_settings.train_window

    def resolve_topic(self, cluster: KafkaCluster, name: str) -> TopicInfo:
        return self._topic

    def get_start_offsets(self, cluster: KafkaCluster, topic: TopicInfo) -> Sequence[int]:
        """Divide the window among the partitions in proportion to their sizes."""
        earliest_offsets = cluster.list_offsets(topic, EARLIEST_OFFSET)
        end_offsets = cluster.list_offsets(topic, LATEST_OFFSET)
        record_count = sum(end_offsets) - sum(earliest_offsets)
        fraction = min(self._window_event_count / max(record_count, 1), 1)
        return [
            end_offset - round((end_offset - earliest_offset) * fraction)
            for earliest_offset, end_offset in zip(earliest_offsets, end_offsets, strict=True)
        ]

    def process_poll(self, cluster: KafkaCluster, topic: TopicInfo, consumer: Consumer, batches: RecordBatches) -> bool:
        trainer = self._service.trainer
        for records in batches.values():
            messages, record_indexes, rejections = self._decoder.decode_batch(
                (record.value, get_timestamp_seconds(record)) for record in records
            )
            # Rejections are only counted here. The workers publish the dead letters.
            self._service.rejects.update(rejection.reason for _, rejection in rejections)
            timestamps = [records[index].timestamp / 1000 for index in record_indexes]
            trainer.observe_batch(MessageBatch.from_messages(messages), np.minimum(timestamps, time.time()))
        lag = sum(
            (consumer.get_high_watermark(partition) or 0) - records[-1].offset for partition, records in batches.items()
        )
        if lag < MAX_POLL_RECORDS or trainer.new_event_count >= self._window_event_count:
            self._service.run_training_round_if_due()
        return True

    def handle_error(self, error: Exception) -> None:
        raise error  # A restart would add the window's events to the trainer a second time.


def consume_training_events(
    cluster: KafkaCluster, topic: TopicInfo, service: TrainingService, stop_event: threading.Event
) -> None:
    """Pass the events of `topic` to `service`, and run its training rounds, until `stop_event` is set."""
    run_consume_loop(cluster, topic.name, _TrainingEventHandler(topic, service), stop_event)
