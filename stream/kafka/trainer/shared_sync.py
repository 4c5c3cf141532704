"""The shared-model sync on Kafka: builds updates from the newest events of all partitions, and announces them."""

import collections
import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector

from ...engine import MessageBatch
from ...monitoring.prometheus import MetricFactory
from ...state.blob_store import StoreError
from ...training.shared_sync import MAX_SYNC_EVENTS, SYNC_INTERVAL_MESSAGES, SharedUpdateBuilder
from ...training.version_store import VersionStore
from ...wire.decoder import MessageDecoder
from ...wire.messages import REJECTION_REASONS
from ..client.cluster import LATEST_OFFSET, KafkaCluster, TopicInfo
from ..client.protocols import Consumer, ConsumerRecord, get_timestamp_seconds
from ..consume_loop import RecordBatches, run_consume_loop

_MIN_UPDATE_INTERVAL_SECONDS = 1.0
_MAX_UPDATE_INTERVAL_SECONDS = 60.0
logger = logging.getLogger(__name__)


class SharedSyncService(Collector):
    """A `TopicHandler` that publishes shared-model updates.

    Parameters
    ----------
    update_builder
        Accumulates events into the next update.
    version_store
        Stores each update.
    announce_version
        Sends a stored update's version id to the workers.
    """

    def __init__(
        self, update_builder: SharedUpdateBuilder, version_store: VersionStore, announce_version: Callable[[str], None]
    ) -> None:
        self._update_builder = update_builder
        self._version_store = version_store
        self._announce_version = announce_version
        self._decoder = MessageDecoder(update_builder.engine.settings)
        self._last_update_time = time.monotonic()
        self._update_count = 0
        self._event_count = 0
        self._skipped_record_count = 0
        self._rejection_counts = collections.Counter[str]()
        self.is_ready = False

    def consume_topic(self, cluster: KafkaCluster, name: str, stop_event: threading.Event) -> None:
        """Consume the topic `name` from its end until `stop_event` is set. It restarts there if the topic changes."""
        run_consume_loop(cluster, name, self, stop_event)

    def resolve_topic(self, cluster: KafkaCluster, name: str) -> TopicInfo:
        """Return the topic `name`, which must exist."""
        return cluster.get_topic(name)

    def get_start_offsets(self, cluster: KafkaCluster, topic: TopicInfo) -> Sequence[int]:
        """Return the end offsets of `topic`. Every later record will be consumed, so the service is now ready."""
        end_offsets = cluster.list_offsets(topic, LATEST_OFFSET)
        self.is_ready = True
        return end_offsets

    def process_poll(self, cluster: KafkaCluster, topic: TopicInfo, consumer: Consumer, batches: RecordBatches) -> bool:
        """Add `batches` to the next update, and publish it if it is due. Return False if `topic` has changed."""
        for partition, records in batches.items():
            self._observe_records(partition, records)
            if records:
                self._skip_backlog(consumer, partition, records[-1].offset + 1)
        if self._is_update_due():
            if cluster.get_topic(topic.name) != topic:
                return False
            self._publish_update()
        return True

    def handle_error(self, error: Exception) -> None:
        """Ignore `error`. The sync restarts at the topic's end."""

    def _observe_records(self, partition: int, records: Sequence[ConsumerRecord]) -> None:
        messages, _, rejections = self._decoder.decode_batch(
            (record.value, get_timestamp_seconds(record)) for record in records
        )
        self._rejection_counts.update(rejection.reason for _, rejection in rejections)
        batch = MessageBatch.from_messages(messages).drop_model_messages()
        self._update_builder.observe_batch(batch, np.full(len(batch), partition))

    def _skip_backlog(self, consumer: Consumer, partition: int, next_offset: int) -> None:
        """Seek to the end of `partition` if its backlog has more events than an update can hold."""
        lag = (consumer.get_high_watermark(partition) or 0) - next_offset
        if lag > MAX_SYNC_EVENTS:
            consumer.start_partition(partition, next_offset + lag)
            self._skipped_record_count += lag

    def _is_update_due(self) -> bool:
        pending_count = self._update_builder.pending_message_count
        if not pending_count:
            return False
        elapsed_seconds = time.monotonic() - self._last_update_time
        if pending_count >= SYNC_INTERVAL_MESSAGES:
            return elapsed_seconds >= _MIN_UPDATE_INTERVAL_SECONDS
        return elapsed_seconds >= _MAX_UPDATE_INTERVAL_SECONDS

    def _publish_update(self) -> None:
        self._last_update_time = time.monotonic()
        try:
            if update := self._update_builder.build_update():
                self._version_store.add_shared_update(update)
                self._announce_version(update.version_id)
                self._update_count += 1
                self._event_count += len(update.item_sequences)
        except StoreError as error:
            logger.error("shared-model update dropped error=%s", error)

    def collect(self) -> Iterator[Metric]:
        """Yield the service's Prometheus metrics."""
        factory = MetricFactory("main")
        rejection_samples = (((reason,), self._rejection_counts[reason]) for reason in REJECTION_REASONS)
        yield factory.create_counter("relay_rejects", "Rejected records.", ["reason"], rejection_samples)
        for name, help_text, count in (
            ("relay_versions", "Shared-model updates published.", self._update_count),
            ("relay_events", "Events in the published updates.", self._event_count),
            ("relay_skipped", "Records skipped to catch up.", self._skipped_record_count),
        ):
            yield factory.create_counter(name, help_text, [], [((), count)])
