"""The consume loop of the services that read all partitions of a topic without a consumer group."""

import contextlib
import threading
from collections.abc import Mapping, Sequence
from typing import Protocol

from .client.admin import RETRIABLE_ERRORS
from .client.cluster import KafkaCluster, TopicInfo
from .client.protocols import Consumer, ConsumerRecord, OffsetOutOfRangeError

RecordBatches = Mapping[int, Sequence[ConsumerRecord]]
"""The records of one poll, by partition."""

_POLL_TIMEOUT_SECONDS = 0.2
_RESTART_BACKOFF_SECONDS = 0.2


class TopicHandler(Protocol):
    """The service-specific steps of `run_consume_loop`."""

    def resolve_topic(self, cluster: KafkaCluster, name: str) -> TopicInfo | None:
        """Return the current metadata of the topic `name`, or None to wait until it exists."""
        ...

    def get_start_offsets(self, cluster: KafkaCluster, topic: TopicInfo) -> Sequence[int]:
        """Return the offset at which a new consumer starts in each partition of `topic`."""
        ...

    def process_poll(self, cluster: KafkaCluster, topic: TopicInfo, consumer: Consumer, batches: RecordBatches) -> bool:
        """Process `batches`, which may be empty. Return False to restart, for example because `topic` has changed."""
        ...

    def handle_error(self, error: Exception) -> None:
        """Prepare to restart after `error`, which is retriable or an `OffsetOutOfRangeError`. Raise to end the loop."""


def run_consume_loop(cluster: KafkaCluster, name: str, handler: TopicHandler, stop_event: threading.Event) -> None:
    """Pass the records of the topic `name` to `handler` until `stop_event` is set.

    Each restart resolves the topic again and creates a new consumer.
    """
    while not stop_event.is_set():
        try:
            if topic := handler.resolve_topic(cluster, name):
                _consume_until_restart(cluster, topic, handler, stop_event)
        except (OffsetOutOfRangeError, *RETRIABLE_ERRORS) as error:
            handler.handle_error(error)
        stop_event.wait(_RESTART_BACKOFF_SECONDS)


def _consume_until_restart(
    cluster: KafkaCluster, topic: TopicInfo, handler: TopicHandler, stop_event: threading.Event
) -> None:
    with contextlib.closing(cluster.create_consumer(topic.name)) as consumer:
        for partition, offset in enumerate(handler.get_start_offsets(cluster, topic)):
            consumer.start_partition(partition, offset)
        while not stop_event.is_set():
            batches = consumer.poll(_POLL_TIMEOUT_SECONDS).records
            if not handler.process_poll(cluster, topic, consumer, batches):
                return
