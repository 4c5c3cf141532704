"""`nextapp ingest`: maps and filters an external topic, and writes it to the events topic, keyed by user."""

import collections
import contextlib
import logging
import math
import threading
import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import msgspec
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector

from ...datasets.record_mapper import RecordMapper
from ...errors import NextappError
from ...monitoring.prometheus import MetricFactory
from ...settings import PartitionSettings
from ...wire.messages import InvalidRecordError
from ..client.admin import RETRIABLE_ERRORS
from ..client.cluster import EARLIEST_OFFSET, LATEST_OFFSET, KafkaCluster, TopicInfo
from ..client.health import start_broker_probe
from ..client.protocols import ConsumerRecord, OffsetCommit, OffsetOutOfRangeError, PollResult, get_timestamp_seconds
from ..partitioning import ensure_events_topic
from ..publisher import Publisher
from .deserializer import RecordDeserializer
from .reorder_buffer import MAX_BUFFERED_MESSAGES, ReorderBuffer

if TYPE_CHECKING:
    from .schema_registry import SchemaRegistryDecoder

_POLL_TIMEOUT_SECONDS = 0.1
_COMMIT_INTERVAL_SECONDS = 1.0
_TOPIC_CHECK_INTERVAL_SECONDS = 1.0
logger = logging.getLogger(__name__)


class IngestOffsetMetadata(msgspec.Struct):
    """The metadata of each offset that ingest commits.

    Attributes
    ----------
    topic_id
        The id of the source topic, which changes if the topic is recreated.
    first_added_partition
        This partition and all higher ones were added after the group began, so `--start-at` does not apply to them.
    """

    topic_id: str = msgspec.field(name="topic_id")
    first_added_partition: int = msgspec.field(name="new_from")

    @classmethod
    def from_commit(cls, commit: OffsetCommit) -> IngestOffsetMetadata | None:
        """Return the metadata of `commit`, or None if ingest did not write it."""
        try:
            return msgspec.json.decode(commit.metadata, type=cls)
        except msgspec.DecodeError:
            return None


class IngestService(Collector):
    """Copies a source topic to the events topic, at least once, as a member of the group `<group>-ingest`.

    Parameters
    ----------
    cluster
        The cluster of both topics.
    source
        The source topic's name.
    mapper
        Converts source records to messages.
    registry
        The decoder of Schema Registry records, if one is configured.
    partitioning
        The partition count of a new events topic, and the partitioner.
    delay_seconds
        How long messages are buffered for reordering.
    start_offset_spec
        Where to start a partition that has no usable committed offset, as `KafkaCluster.list_offsets` takes it.
    stop_event
        Ends `run` when it is set. `run` sets it when it fails.
    """

    def __init__(
        self,
        cluster: KafkaCluster,
        source: str,
        mapper: RecordMapper,
        registry: SchemaRegistryDecoder | None,
        *,
        partitioning: PartitionSettings,
        delay_seconds: float,
        start_offset_spec: int | None,
        stop_event: threading.Event,
    ) -> None:
        settings = cluster.settings
        if source == settings.events_topic:
            raise NextappError(f"{source} can't be both the source and the events topic: pass another --events-topic")
        self._cluster = cluster
        self._mapper = mapper
        self._start_offset_spec = start_offset_spec
        self._stop_event = stop_event
        self._group = f"{settings.group}-ingest"
        self._source_topic = cluster.get_topic(source)
        self._events_topic = ensure_events_topic(cluster, partitioning.partitions, partitioning.partitioner)
        self._dead_letter_topic = cluster.ensure_topic(settings.rejected_topic, 1)
        self._publisher = Publisher(cluster.create_producer(), stop_event)
        self._reorder_buffer = ReorderBuffer(delay_seconds)
        self._deserializer = RecordDeserializer(source, registry, mapper.max_record_bytes)
        self._consumer = cluster.create_consumer(source, self._group)
        self._first_added_partition = self._source_topic.partition_count
        self._next_topic_check_time = 0.0
        self._unstarted_partitions: set[int] = set()
        self._latest_timestamps: dict[int, float] = {}  # Of the last record read from each started partition.
        self._last_commits: dict[int, OffsetCommit] = {}
        # The metrics thread reads the following attributes.
        self._committed_offsets: dict[int, int] = {}  # Before a partition's first commit, its start offset.
        self._fetched_end_offsets: dict[int, int] = {}
        self._probed_end_offsets: dict[TopicInfo, dict[int, int]] = {}
        self._unread_counts: dict[int, int] = {}
        self._broker_contact_time = 0.0
        self.outcome_counts = collections.Counter({"sent": 0, "filtered": 0, "rejected": 0})
        self.is_ready = False
        start_broker_probe(self._probe_end_offsets, self._record_broker_contact, stop_event)

    def run(self) -> None:
        """Process records until the stop event is set, and then commit."""
        next_commit_time = 0.0
        try:
            while not self._stop_event.is_set():
                self._run_iteration()
                if time.monotonic() >= next_commit_time:
                    self._commit_offsets()
                    next_commit_time = time.monotonic() + _COMMIT_INTERVAL_SECONDS
        except OffsetOutOfRangeError as error:
            raise NextappError(f"{error}. To continue without those records, pass --start-at beginning") from None
        finally:
            self._stop_event.set()
        self._commit_offsets()

    def _run_iteration(self) -> None:
        poll_result = self._poll_source()
        self._apply_rebalance(poll_result)
        for partition in poll_result.records.keys() | self._deserializer.buffered_partitions:
            self._process_records(partition, poll_result.records.get(partition, ()))
        lagging_timestamps = self._measure_lag()
        self._send_due_messages(time.monotonic(), lagging_timestamps)
        self._apply_backpressure(lagging_timestamps)
        if self._consumer.is_group_member and not self._unstarted_partitions:
            self.is_ready = True

    def _apply_rebalance(self, poll_result: PollResult) -> None:
        for partition in poll_result.revoked | poll_result.assigned:
            self._reorder_buffer.drop_partition(partition)
            self._deserializer.drop_partition(partition)
            self._latest_timestamps.pop(partition, None)
            self._last_commits.pop(partition, None)
            self._committed_offsets.pop(partition, None)
        self._unstarted_partitions = (self._unstarted_partitions - poll_result.revoked) | poll_result.assigned
        if self._unstarted_partitions:
            with contextlib.suppress(*RETRIABLE_ERRORS):  # The next iteration retries.
                self._start_partitions()

    def _measure_lag(self) -> dict[int, float]:
        """Update the lag metrics, and return the latest timestamp of each partition that has unprocessed records."""
        lagging_timestamps = {}
        end_offsets = {}
        unread_counts = {}
        for partition, timestamp in self._latest_timestamps.items():
            end_offset = self._consumer.get_high_watermark(partition)
            position = self._consumer.get_position(partition) or 0
            if end_offset is None or position < end_offset:
                lagging_timestamps[partition] = timestamp
            end_offsets[partition] = max(end_offset or 0, position)
            if end_offset is not None:
                unread_counts[partition] = max(end_offset - position, 0)
        for partition in self._deserializer.records_awaiting_registry:
            lagging_timestamps[partition] = self._latest_timestamps[partition]
        self._fetched_end_offsets = end_offsets
        self._unread_counts = unread_counts
        return lagging_timestamps

    def _apply_backpressure(self, lagging_timestamps: dict[int, float]) -> None:
        """Pause the partitions that wait for the registry, and if the buffer is full, those ahead of the slowest."""
        is_buffer_full = len(self._reorder_buffer) > MAX_BUFFERED_MESSAGES
        watermark = min(lagging_timestamps.values(), default=math.inf)
        for partition, timestamp in self._latest_timestamps.items():
            is_awaiting_registry = partition in self._deserializer.records_awaiting_registry
            self._consumer.set_paused(partition, is_awaiting_registry or (is_buffer_full and timestamp > watermark))

    def _send_due_messages(self, now: float, lagging_timestamps: dict[int, float]) -> None:
        for message in self._reorder_buffer.pop_due_messages(now, lagging_timestamps):
            self._publisher.send_message(self._events_topic, message)
            self._publisher.flush_if_full()
            self.outcome_counts["sent"] += 1

    def _poll_source(self) -> PollResult:
        """Poll, and discard the result if the source topic has changed.

        The check follows the poll, because a client carries its offsets over to a recreated topic of the same name.
        """
        try:
            poll_result = self._consumer.poll(_POLL_TIMEOUT_SECONDS)
        except OffsetOutOfRangeError:
            if revocation := self._rejoin_if_source_changed():
                return revocation
            raise
        if poll_result.revoked or poll_result.assigned or time.monotonic() >= self._next_topic_check_time:
            return self._rejoin_if_source_changed() or poll_result
        return poll_result

    def _rejoin_if_source_changed(self) -> PollResult | None:
        """Replace the consumer if the source topic was recreated or has more partitions.

        Returns a result that revokes all partitions, or None if the consumer was not replaced.
        """
        topic = self._source_topic
        with contextlib.suppress(*RETRIABLE_ERRORS):
            topic = self._cluster.find_topic(self._source_topic.name)
            events_partition_count = self._cluster.get_topic(self._events_topic.name).partition_count
            self._events_topic = self._events_topic._replace(partition_count=events_partition_count)
        self._next_topic_check_time = time.monotonic() + _TOPIC_CHECK_INTERVAL_SECONDS
        if not topic or topic.id != self._source_topic.id:
            self._send_due_messages(math.inf, {})  # The topic was deleted, so these cannot be read again.
        if not topic or topic == self._source_topic:
            return None
        if topic.id == self._source_topic.id:
            logger.info("source partitions added topic=%s partition_count=%d", topic.name, topic.partition_count)
        else:
            logger.warning("source topic recreated, reading from its beginning topic=%s", topic.name)
            self._first_added_partition = 0
        self._consumer.close()
        self._consumer = self._cluster.create_consumer(topic.name, self._group)
        self._source_topic = topic
        return PollResult({}, revoked=self._unstarted_partitions | set(self._latest_timestamps), assigned=set())

    def _load_usable_commits(self) -> dict[int, OffsetCommit]:
        """Return the group's commits, except those on an earlier topic of the same name.

        A commit without ingest's metadata is trusted. This also updates `_first_added_partition`.
        """
        commits = self._cluster.get_committed_offsets(self._group, self._source_topic.name)
        for partition, commit in list(commits.items()):
            metadata = IngestOffsetMetadata.from_commit(commit)
            if not metadata:
                continue
            if metadata.topic_id == self._source_topic.id:
                self._first_added_partition = min(self._first_added_partition, metadata.first_added_partition)
            else:
                del commits[partition]
                self._first_added_partition = 0
        return commits

    def _start_partitions(self) -> None:
        topic = self._source_topic
        commits = self._load_usable_commits()
        earliest_offsets = self._cluster.list_offsets(topic, EARLIEST_OFFSET)
        end_offsets = self._cluster.list_offsets(topic, LATEST_OFFSET)
        requested_offsets = earliest_offsets
        if self._start_offset_spec is not None:
            requested_offsets = self._cluster.list_offsets(topic, self._start_offset_spec)
        for partition in self._unstarted_partitions & set(range(topic.partition_count)):
            commit = commits.get(partition)
            earliest_offset = earliest_offsets[partition]
            # Without --start-at, an out-of-range commit is used too, so that the poll reports the lost records.
            if commit and (
                self._start_offset_spec is None or earliest_offset <= commit.offset <= end_offsets[partition]
            ):
                offset = commit.offset
            elif not commit and partition >= self._first_added_partition:
                offset = earliest_offset
            else:
                offset = requested_offsets[partition]
                if offset > earliest_offset:
                    logger.warning(
                        "records skipped by --start-at topic=%s partition=%d record_count=%d",
                        topic.name,
                        partition,
                        offset - earliest_offset,
                    )
            self._consumer.start_partition(partition, offset)
            self._latest_timestamps[partition] = 0.0
            self._committed_offsets[partition] = offset
            self._unstarted_partitions.remove(partition)

    def _process_records(self, partition: int, records: Sequence[ConsumerRecord]) -> None:
        arrival_time = time.monotonic()
        wall_time = time.time()
        deserialized = self._deserializer.deserialize_records(partition, records)
        timestamps = [get_timestamp_seconds(record) for record, _ in deserialized]
        values = [value for _, value in deserialized]
        for index, result, event_json in self._mapper.map_records(values, timestamps):
            record, value = deserialized[index]
            record_timestamp = min(record.timestamp / 1000, wall_time)
            self._latest_timestamps[partition] = record_timestamp
            if isinstance(result, InvalidRecordError):
                # The dead letter quotes the decoded value, because secrets can be redacted only in JSON.
                quoted_value = None if isinstance(value, InvalidRecordError) else event_json or value
                self._publisher.send_dead_letter(
                    self._dead_letter_topic, self._source_topic.name, partition, record, result, quoted_value
                )
                self._publisher.flush_if_full()
                self.outcome_counts["rejected"] += 1
            elif result:
                if result.type == "forget" and not result.ts and record.timestamp > 0:
                    result.ts = record.timestamp / 1000
                self._reorder_buffer.add_message(result, partition, record.offset, record_timestamp, arrival_time)
            else:
                self.outcome_counts["filtered"] += 1

    def _commit_offsets(self) -> None:
        """Wait until all output is acknowledged, and commit each partition up to its first buffered record."""
        self._publisher.flush()
        metadata = IngestOffsetMetadata(self._source_topic.id, self._first_added_partition)
        encoded_metadata = msgspec.json.encode(metadata).decode()
        commits = {}
        for partition in self._latest_timestamps:
            buffered_offsets = (
                self._reorder_buffer.get_first_buffered_offset(partition),
                self._deserializer.get_first_buffered_offset(partition),
            )
            position = self._consumer.get_position(partition)
            offset = min((offset for offset in buffered_offsets if offset is not None), default=position)
            if offset is None:
                continue
            commit = OffsetCommit(offset, encoded_metadata)
            if commit != self._last_commits.get(partition):
                commits[partition] = commit
        if commits and self._consumer.commit_offsets(commits):
            self._last_commits |= commits
            self._committed_offsets |= {partition: commit.offset for partition, commit in commits.items()}

    def _probe_end_offsets(self) -> None:
        """A paused partition is not fetched from, so only an admin request shows how far it has grown."""
        topic = self._source_topic
        self._probed_end_offsets = {topic: dict(enumerate(self._cluster.list_offsets(topic, LATEST_OFFSET)))}

    def _record_broker_contact(self, timestamp: float) -> None:
        self._broker_contact_time = timestamp

    def _iterate_uncommitted_counts(self) -> Iterator[tuple[tuple[int], int]]:
        probed_end_offsets = self._probed_end_offsets.get(self._source_topic, {})
        for partition, offset in self._committed_offsets.copy().items():
            end_offset = max(probed_end_offsets.get(partition, 0), self._fetched_end_offsets.get(partition, 0), offset)
            yield (partition,), end_offset - offset

    def collect(self) -> Iterator[Metric]:
        """Yield the service's Prometheus metrics."""
        factory = MetricFactory("main")
        outcome_samples = (((outcome,), count) for outcome, count in self.outcome_counts.items())
        yield factory.create_counter("ingest_records", "Source records, by outcome.", ["outcome"], outcome_samples)
        yield factory.create_dropped_fields_counter(self._mapper.dropped_field_counts)
        buffer_samples = [((), len(self._reorder_buffer))]
        yield factory.create_gauge("ingest_held_records", "Records in the reorder buffer.", [], buffer_samples)
        unread_samples = (((partition,), count) for partition, count in self._unread_counts.items())
        yield factory.create_gauge("ingest_lag_records", "Source records not yet read.", ["partition"], unread_samples)
        lag_samples = self._iterate_uncommitted_counts()
        yield factory.create_gauge("ingest_lag", "Source records not yet committed.", ["partition"], lag_samples)
        contact_samples = [((), self._broker_contact_time)]
        yield factory.create_gauge(
            "kafka_contact_timestamp_seconds", "When a broker last answered.", [], contact_samples
        )
