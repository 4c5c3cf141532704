"""Encoding and partitioning of all the records that nextapp produces, with a bound on those unacknowledged."""

import base64
import logging
import re
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any

import msgspec
from msgspec.structs import replace

from ..errors import NextappError
from ..wire.messages import InvalidRecordError, Message, encode_message
from ..wire.predictions import EncodedPrediction, PredictionSource
from .client.cluster import TopicInfo
from .client.protocols import ConsumerRecord, Producer

_MAX_UNACKNOWLEDGED_RECORDS = 20_000
_MAX_UNACKNOWLEDGED_DEAD_LETTER_BYTES = 2**24
_MAX_QUOTED_VALUE_BYTES = 65_536
_MAX_DEAD_LETTER_KEY_BYTES = 4096
_FLUSH_POLL_SECONDS = 1.0
_SLOW_FLUSH_WARNING_SECONDS = 10.0
_SHUTDOWN_FLUSH_TIMEOUT_SECONDS = 10.0
_SECRET_PATTERN = re.compile(
    rb"""(?i)(\b(?:api_?key|api_?secret|write_?key|token)(?:\\*["']\s*:\s*\\*["']?|=|%22%3A%22))[^"'\\&,}\s]+"""
)
"""Matches the API keys in analytics vendors' request bodies, also in text that is not valid JSON."""
logger = logging.getLogger(__name__)


def _redact_secrets(data: bytes) -> bytes:
    return _SECRET_PATTERN.sub(rb"\1REMOVED", data)


class Publisher:
    """Sends predictions, messages and dead letters.

    Parameters
    ----------
    producer
        The producer that queues the records.
    stop_event
        Once it is set, `flush` has a timeout.
    record_heartbeat
        Called every second while `flush` waits, so that the process stays live during a broker outage.
    """

    def __init__(
        self, producer: Producer, stop_event: threading.Event, record_heartbeat: Callable[[], None] = lambda: None
    ) -> None:
        self._producer = producer
        self._stop_event = stop_event
        self._record_heartbeat = record_heartbeat
        self._unacknowledged_dead_letter_bytes = 0

    def publish_predictions(
        self, topic: TopicInfo, source_partition: int, predictions: Iterable[EncodedPrediction]
    ) -> None:
        """Send the `predictions` and tombstones that the events partition `source_partition` produced to `topic`.

        A tombstone goes to every partition, because an earlier partition count or partitioner may have left a
        prediction for that user in any of them.
        """
        send = self._producer.send
        topic_name = topic.name
        for user, offset, value in predictions:
            if value:
                send(topic_name, topic.get_user_partition(user), user.encode(), value)
                continue
            # A tombstone has no value, so its source is in a header.
            headers = [("source", msgspec.json.encode(PredictionSource(source_partition, offset)))]
            for partition in range(topic.partition_count):
                send(topic_name, partition, user.encode(), None, headers)

    def force_segment_roll(self, topic: TopicInfo) -> None:
        """Send a tombstone with an empty key to each partition of `topic`, so that an expired segment rolls."""
        for partition in range(topic.partition_count):
            self._producer.send(topic.name, partition, b"", None)

    def send_item_override(self, topic: TopicInfo, item: str, value: bytes | None) -> None:
        """Send the encoded override `value` of `item` to the items `topic`."""
        self._producer.send(topic.name, 0, item.encode(), value)

    def send_to_partition(self, topic: TopicInfo, partition: int, message: Message) -> None:
        """Send `message` to `partition` of `topic`, keyed by its user if it has one."""
        self._producer.send(topic.name, partition, message.user.encode() or None, encode_message(message))

    def send_forget_copy(self, topic: TopicInfo, partition: int, forget: Message) -> None:
        """Send `forget` to a `partition` of `topic` that is not its user's, but may have admitted them as misrouted.

        The record has no key, which tells that partition to ignore it unless it did admit the user.
        """
        self._producer.send(topic.name, partition, None, encode_message(replace(forget, is_forwarded=True)))

    def send_message(self, topic: TopicInfo, message: Message) -> None:
        """Send `message` to its user's partition of `topic`, or to every partition if it has no user."""
        partitions = [topic.get_user_partition(message.user)] if message.user else range(topic.partition_count)
        for partition in partitions:
            self.send_to_partition(topic, partition, message)

    def send_dead_letter(
        self,
        topic: TopicInfo,
        source_topic_name: str,
        source_partition: int,
        record: ConsumerRecord,
        error: InvalidRecordError,
        quoted_value: bytes | None = None,
    ) -> None:
        """Report a rejected record, with its secrets redacted.

        Parameters
        ----------
        topic
            The dead-letter topic.
        source_topic_name, source_partition
            Where the record was read.
        record, error
            The record, and why it was rejected.
        quoted_value
            What to quote instead of the record's value, such as the rejected one of its several events.
        """
        value = record.value or b""
        report: dict[str, Any] = {
            "reason": error.reason,
            "detail": _redact_secrets(error.detail.encode()).decode(),
            "bytes": len(value),
            "source": {"topic": source_topic_name, "partition": source_partition, "offset": record.offset},
        }
        excerpt = _redact_secrets((quoted_value or value)[:_MAX_QUOTED_VALUE_BYTES])
        try:
            report["record"] = excerpt.decode()
        except UnicodeDecodeError:
            report["record_base64"] = base64.b64encode(excerpt).decode()
        encoded_report = msgspec.json.encode(report)
        key = record.key and record.key[:_MAX_DEAD_LETTER_KEY_BYTES]
        self._producer.send(topic.name, source_partition % topic.partition_count, key, encoded_report)
        self._unacknowledged_dead_letter_bytes += len(encoded_report)

    def flush_if_full(self) -> None:
        """Flush if too much is unacknowledged. The producer's queue is unbounded."""
        if (
            self._producer.unacknowledged_count > _MAX_UNACKNOWLEDGED_RECORDS
            or self._unacknowledged_dead_letter_bytes > _MAX_UNACKNOWLEDGED_DEAD_LETTER_BYTES
        ):
            self.flush()

    def flush(self) -> None:
        """Wait until all records are acknowledged. There is no timeout until the stop event is set."""
        start_time = time.monotonic()
        shutdown_deadline = None
        has_warned = False
        while not self._producer.flush(_FLUSH_POLL_SECONDS):
            self._record_heartbeat()
            now = time.monotonic()
            if self._stop_event.is_set():
                shutdown_deadline = shutdown_deadline or now + _SHUTDOWN_FLUSH_TIMEOUT_SECONDS
                if now > shutdown_deadline:
                    raise NextappError("stopped while Kafka was unavailable; unacknowledged records are not committed")
            if not has_warned and now - start_time > _SLOW_FLUSH_WARNING_SECONDS:
                logger.warning("waiting for acknowledgements record_count=%d", self._producer.unacknowledged_count)
                has_warned = True
        self._unacknowledged_dead_letter_bytes = 0
