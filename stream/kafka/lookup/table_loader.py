"""Keeping a lookup table up to date with a compacted topic."""

import collections
import contextlib
import time
from collections.abc import Callable, Sequence

from ..client.admin import RETRIABLE_ERRORS
from ..client.cluster import EARLIEST_OFFSET, LATEST_OFFSET, KafkaCluster, TopicInfo
from ..client.protocols import Consumer, OffsetOutOfRangeError
from ..consume_loop import RecordBatches
from .item_table import ItemOverrideTable
from .prediction_table import PredictionTable

_TOPIC_CHECK_INTERVAL_SECONDS = 1.0


class TableLoader[Table: (PredictionTable, ItemOverrideTable)]:
    """A `TopicHandler` that fills a table, and replaces it if the topic is recreated or an offset is out of range.

    Parameters
    ----------
    create_table
        Returns an empty table.
    is_optional
        Whether the loader is ready while the topic does not exist.
    """

    def __init__(self, create_table: Callable[[], Table], *, is_optional: bool = False) -> None:
        self._create_table = create_table
        self._is_optional = is_optional
        self.table = create_table()
        self.is_ready = False
        self.rejection_counts = collections.Counter[str]()  # By reason.
        self._topic: TopicInfo | None = None
        self._next_offsets: dict[int, int] = {}
        self._initial_end_offsets: Sequence[int] = ()
        self._next_topic_check_time = 0.0

    def resolve_topic(self, cluster: KafkaCluster, name: str) -> TopicInfo | None:
        """Return the topic `name`. The table is retained, and stays ready, unless the topic was deleted or replaced."""
        topic = cluster.find_topic(name)  # Only workers create the topic.
        if self._topic and topic != self._topic:
            has_same_id = topic and topic.id and topic.id == self._topic.id
            if not has_same_id:
                self._reset_table()
        self._topic = topic
        if self._is_optional and not topic:
            self.is_ready = True
        return topic

    def get_start_offsets(self, cluster: KafkaCluster, topic: TopicInfo) -> Sequence[int]:
        """Return the first offset of each partition of `topic` that is not in the table yet."""
        self._initial_end_offsets = cluster.list_offsets(topic, LATEST_OFFSET)
        self._next_topic_check_time = time.monotonic() + _TOPIC_CHECK_INTERVAL_SECONDS
        earliest_offsets = cluster.list_offsets(topic, EARLIEST_OFFSET)
        return [self._next_offsets.get(partition, offset) for partition, offset in enumerate(earliest_offsets)]

    def process_poll(self, cluster: KafkaCluster, topic: TopicInfo, consumer: Consumer, batches: RecordBatches) -> bool:
        """Apply `batches` to the table, and return False if `topic` has changed."""
        for partition, records in batches.items():
            if records:
                rejections = self.table.apply_records(partition, records)
                self.rejection_counts.update(rejection.reason for _, rejection in rejections)
                self._next_offsets[partition] = records[-1].offset + 1
        if not self.is_ready:
            self.is_ready = all(
                (consumer.get_position(partition) or 0) >= end_offset
                for partition, end_offset in enumerate(self._initial_end_offsets)
            )
        if time.monotonic() >= self._next_topic_check_time:
            with contextlib.suppress(*RETRIABLE_ERRORS):
                if cluster.find_topic(topic.name) != topic:
                    return False
            self._next_topic_check_time = time.monotonic() + _TOPIC_CHECK_INTERVAL_SECONDS
        return True

    def handle_error(self, error: Exception) -> None:
        """Start an empty table if `error` means that records were missed. Otherwise the table stays valid."""
        if isinstance(error, OffsetOutOfRangeError):
            self._reset_table()

    def _reset_table(self) -> None:
        self.is_ready = False
        self._next_offsets.clear()
        old_table = self.table
        self.table = self._create_table()
        old_table.close()
