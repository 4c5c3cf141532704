"""Processing of one assigned partition: decoding and routing its records, and publishing the output."""

import bisect
import collections
import functools
import itertools
import math
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from ...engine import MessageBatch, Outcome
from ...serving.batch_processor import BatchProcessor
from ...serving.prediction_encoder import encode_current_predictions
from ...state.checkpoint import SourcePosition
from ...wire.decoder import MessageDecoder
from ...wire.messages import MESSAGE_TYPES, InvalidRecordError, Message, Routing
from ...wire.partitioner import get_user_partition
from ...wire.predictions import EncodedPrediction, PredictionSource
from ..client.protocols import ConsumerRecord, OffsetCommit, get_timestamp_seconds
from ..lookup.item_table import encode_item_override
from ..partitioning import PartitionValidator
from .offset_metadata import OffsetMetadata
from .output_topics import OutputTopics
from .recovery import RestoredPartition

_RESTORED_PREDICTIONS_PER_CALL = 256
_MAX_LATENCY_SAMPLES_PER_BATCH = 16


class _RoutedBatch(NamedTuple):
    """Decoded records, divided by destination."""

    messages: list[Message]  # For this partition's engine.
    offsets: list[int]  # Of `messages`.
    rejections: list[tuple[ConsumerRecord, InvalidRecordError]]
    forwarded_messages: list[tuple[int, Message]]  # Each with its destination partition.
    forwarded_count: int  # The number of records that are only forwarded, and not processed here.
    forget_copies: list[tuple[int, Message]]  # Each with a partition that may have admitted its user as misrouted.


def _find_record_index(records: Sequence[ConsumerRecord], offset: int) -> int:
    """Return the index of the first of `records` whose offset is at least `offset`."""
    return bisect.bisect_left(records, offset, key=lambda record: record.offset)


class PartitionTask:
    """Processes the records of the `restored` partition, and publishes to `outputs`.

    Records whose output is already committed are replayed: they update the state, and publish nothing.
    """

    def __init__(self, restored: RestoredPartition, outputs: OutputTopics) -> None:
        position = restored.source_position
        engine = restored.checkpoint_manager.engine
        self.partition_id = position.partition
        self.next_offset = position.offset or 0
        self.checkpoint_manager = restored.checkpoint_manager
        self.processor = BatchProcessor(
            engine, self.partition_id, outputs.monitor, position.erased_below, is_compacted_output=True
        )
        self.processor.status.last_checkpoint_time = time.time()
        self.last_checkpoint_attempt_time = time.monotonic()
        # A checkpoint does not record when its last deletion happened, so assume that it was just now.
        self.last_deletion_time = time.monotonic() if engine.has_deletions else -math.inf
        self._restored_position = position
        self._published_end_offset = restored.published_end_offset
        self._outputs = outputs
        self._unpublished_user_ids: Iterator[str] | None = None
        # The end offset and the time of each deletion that is not yet erased from the checkpoints.
        self._pending_deletions = collections.deque([(self.processor.deletion_end_offset, time.time())])
        self._decoder = MessageDecoder(engine.settings)
        self._validator = PartitionValidator(position)
        # Detection reads the topic, so its result is cached for the duration of a batch.
        self._get_likely_partitioner = functools.cache(outputs.detect_events_partitioner)
        self._base_offset_metadata = replace(
            OffsetMetadata.from_source_position(position, engine.get_state_config()),
            advertised_url=outputs.advertised_url,
        )
        engine.partition_id = self.partition_id
        engine.is_local_user = lambda user: self._get_user_partition(user) == self.partition_id
        self.update_position(self.next_offset)

    def _get_user_partition(self, user: str) -> int:
        partition_count = self._restored_position.partitions
        if partition_count <= 1:
            return 0
        return get_user_partition(user, partition_count, self._validator.partitioner or self._get_likely_partitioner())

    def update_position(self, offset: int) -> None:
        """Advance `next_offset` to `offset` if that is higher, and update the partition's status."""
        self.next_offset = max(self.next_offset, offset)
        status = self.processor.status
        status.is_serving = not self.is_catching_up
        while self._pending_deletions and self._pending_deletions[0][0] <= self.checkpoint_manager.erased_below:
            self._pending_deletions.popleft()
        status.oldest_pending_deletion_time = self._pending_deletions[0][1] if self._pending_deletions else None

    @property
    def is_catching_up(self) -> bool:
        """Whether there are records left to replay."""
        return self.next_offset < self._published_end_offset

    @property
    def source_position(self) -> SourcePosition:
        """The position that the engine's state currently reflects."""
        return replace(
            self._restored_position,
            offset=self.next_offset,
            erased_below=self.processor.deletion_end_offset,
            partitioner=self._validator.partitioner,
            partitioner_votes=self._validator.votes,
        )

    @property
    def has_unpublished_predictions(self) -> bool:
        """Whether the restored state has predictions that were never published, and that can be published now."""
        return self._restored_position.is_unpublished and not self.is_catching_up

    def publish_restored_predictions(self) -> None:
        """Publish the next chunk of the restored state's predictions, with the latest record as their source."""
        engine = self.processor.engine
        source = PredictionSource(self.partition_id, self.next_offset - 1)
        with engine.lock:
            self._unpublished_user_ids = self._unpublished_user_ids or engine.iterate_user_ids()
            user_ids = list(itertools.islice(self._unpublished_user_ids, _RESTORED_PREDICTIONS_PER_CALL))
            predictions = list(encode_current_predictions(engine, user_ids, source))
        self._publish_predictions(predictions)
        if not user_ids:
            overrides = engine.item_overrides
            self._publish_item_overrides([*overrides.current_names, *sorted(overrides.withdrawn)])
            self._restored_position = replace(self._restored_position, is_unpublished=False)

    def build_offset_commit(self) -> OffsetCommit:
        """Return the commit for everything that has been published. It never moves back during a replay."""
        manifest = self.checkpoint_manager.last_manifest
        metadata = replace(
            self._base_offset_metadata,
            erased_below=manifest.position.erased_below if manifest else 0,
            partitioner=self._validator.partitioner,
            vote_counts=self._validator.count_votes(),
        )
        return metadata.to_commit(max(self.next_offset, self._published_end_offset))

    def process_records(self, records: Sequence[ConsumerRecord]) -> None:
        """Process `records`, which must not be empty and must be in offset order."""
        self._get_likely_partitioner.cache_clear()
        previous_deletion_end_offset = self.processor.deletion_end_offset
        replay_count = 0
        if self.is_catching_up:
            replay_count = _find_record_index(records, self._published_end_offset)
            batch = self._decode_and_route(records[:replay_count])
            self.processor.replay_batch(MessageBatch.from_messages(batch.messages), batch.offsets)
        if replay_count < len(records):
            self._process_and_publish(records[replay_count:] if replay_count else records)
        if self.processor.deletion_end_offset > previous_deletion_end_offset:
            self._record_deletion(records)
        self.update_position(records[-1].offset + 1)

    def _record_deletion(self, records: Sequence[ConsumerRecord]) -> None:
        self.last_deletion_time = time.monotonic()
        end_offset = self.processor.deletion_end_offset
        forget_record = records[_find_record_index(records, end_offset - 1)]
        # The record's timestamp is used, so that a restart does not reset the age of a pending deletion.
        self._pending_deletions.append((end_offset, min(get_timestamp_seconds(forget_record), time.time())))

    def _decode_and_route(self, records: Sequence[ConsumerRecord]) -> _RoutedBatch:
        forwarded_messages: list[tuple[int, Message]] = []
        forget_copies: list[tuple[int, Message]] = []
        forwarded_indexes: set[int] = set()
        ignored_indexes: set[int] = set()

        def route_message(index: int, message: Message) -> None:
            has_key = bool(records[index].key)
            if message.type != "event" and MESSAGE_TYPES.get_type(message).deletes_user:
                if message.is_forwarded and not has_key:  # See `Publisher.send_forget_copy`.
                    if not self._validator.has_vote_from(message.user):
                        ignored_indexes.add(index)
                    return
                misrouted_partitions = self._validator.find_misrouted_partitions(message.user)
                forget_copies.extend((partition, message) for partition in misrouted_partitions)
            if destinations := self._validator.route_message(message, has_key):
                copy = replace(message, is_forwarded=MESSAGE_TYPES.get_type(message).routing is Routing.FORWARDABLE)
                forwarded_messages.extend((partition, copy) for partition in sorted(destinations - {self.partition_id}))
                if self.partition_id not in destinations:
                    forwarded_indexes.add(index)

        self._decoder.dropped_field_counts.clear()
        values = ((record.value, get_timestamp_seconds(record)) for record in records)
        messages, indexes, rejections = self._decoder.decode_batch(
            values, route_message if self._restored_position.partitions > 1 else None
        )
        if skipped_indexes := forwarded_indexes | ignored_indexes:
            messages = [
                message for message, index in zip(messages, indexes, strict=True) if index not in skipped_indexes
            ]
            indexes = [index for index in indexes if index not in skipped_indexes]
        self.processor.engine.record_skipped_messages(Outcome.REJECTED, len(rejections))
        self.processor.engine.record_skipped_messages(Outcome.PASSED_ON, len(forwarded_indexes))
        return _RoutedBatch(
            messages=messages,
            offsets=[records[index].offset for index in indexes],
            rejections=[(records[index], error) for index, error in rejections],
            forwarded_messages=forwarded_messages,
            forwarded_count=len(forwarded_indexes),
            forget_copies=forget_copies,
        )

    def _process_and_publish(self, records: Sequence[ConsumerRecord]) -> None:
        batch = self._decode_and_route(records)
        if any(error.reason == "misplaced" for _, error in batch.rejections):
            self._outputs.check_events_topic()  # If partitions were added, these records may be in the right one.
        predictions = self.processor.process_batch(MessageBatch.from_messages(batch.messages), batch.offsets)
        self._publish_predictions(predictions)
        self._publish_item_overrides(self.processor.overridden_items)
        self._forward_messages(batch)
        self._publish_dead_letters(records, batch)
        self._record_metrics(records, batch)

    def _publish_predictions(self, predictions: Iterable[EncodedPrediction]) -> None:
        """Partition each prediction with the partitioner under which its user is in this events partition."""
        publisher = self._outputs.publisher
        topic = self._outputs.predictions_topic
        validator = self._validator
        if validator.partitioner or self._restored_position.partitions == 1:
            topic = topic._replace(partitioner=validator.partitioner)
            publisher.publish_predictions(topic, self.partition_id, predictions)
            return
        groups = itertools.groupby(predictions, lambda prediction: validator.get_user_partitioner(prediction[0]))
        for partitioner, group in groups:
            publisher.publish_predictions(topic._replace(partitioner=partitioner), self.partition_id, group)

    def _publish_item_overrides(self, items: Sequence[str]) -> None:
        """Every partition receives the same overrides, so only partition 0 publishes them."""
        if not items or self.partition_id != 0:
            return
        if topic := self._outputs.ensure_items_topic():
            for item in items:
                value = encode_item_override(item, self.processor.engine.item_overrides)
                self._outputs.publisher.send_item_override(topic, item, value)

    def _forward_messages(self, batch: _RoutedBatch) -> None:
        publisher = self._outputs.publisher
        topic = self._outputs.events_topic
        generated_messages = [
            (self._get_user_partition(message.user), message)
            for message in self.processor.engine.pop_outgoing_messages()
        ]
        for partition, message in batch.forwarded_messages + generated_messages:
            publisher.send_to_partition(topic, partition, message)
        for partition, message in batch.forget_copies:
            publisher.send_forget_copy(topic, partition, message)

    def _publish_dead_letters(self, records: Sequence[ConsumerRecord], batch: _RoutedBatch) -> None:
        engine_errors = self.processor.rejections
        engine_rejections = [
            (record, engine_errors[record.offset]) for record in records if record.offset in engine_errors
        ]
        for record, error in batch.rejections + engine_rejections:
            self._outputs.publisher.send_dead_letter(
                self._outputs.dead_letter_topic, self._restored_position.topic, self.partition_id, record, error
            )

    def _record_metrics(self, records: Sequence[ConsumerRecord], batch: _RoutedBatch) -> None:
        monitor = self._outputs.monitor
        if batch.rejections or batch.forwarded_count:  # `BatchProcessor` has already counted the engine's rejections.
            reasons = [error.reason for _, error in batch.rejections]
            monitor.record_skipped_messages(reasons, forwarded_count=batch.forwarded_count)
        monitor.record_dropped_fields(self._decoder.dropped_field_counts)
        now = time.time()
        stride = math.ceil(len(records) / _MAX_LATENCY_SAMPLES_PER_BATCH)
        for index in range(0, len(records), stride):
            latency_seconds = max(now - records[index].timestamp / 1000, 0)
            monitor.record_latency.observe(latency_seconds, min(stride, len(records) - index))
