"""`nextapp replay`: sends a dataset to the events topic."""

import threading
from collections.abc import Callable, Iterable, Sequence

from ..errors import NextappError
from ..wire.messages import Message
from .client.cluster import EARLIEST_OFFSET, LATEST_OFFSET, KafkaCluster, TopicInfo
from .partitioning import ensure_events_topic
from .publisher import Publisher


def _require_empty_topic(cluster: KafkaCluster, topic: TopicInfo) -> None:
    record_count = sum(cluster.list_offsets(topic, LATEST_OFFSET)) - sum(cluster.list_offsets(topic, EARLIEST_OFFSET))
    if record_count:
        raise NextappError(
            f"{topic.name} already has {record_count:,} records: pass --append to add to them, "
            "or another --events-topic"
        )


def replay_messages(
    cluster: KafkaCluster,
    batches: Iterable[Sequence[Message]],
    *,
    partition_count: int,
    partitioner: str = "",
    should_append: bool,
    stop_event: threading.Event,
    on_sent: Callable[[int], None] = lambda count: None,
) -> int:
    """Send messages to the events topic, keyed by user, and return how many were acknowledged.

    Record timestamps are the time of sending. With the dataset's times, retention would delete the records at once.

    Parameters
    ----------
    cluster
        The cluster, whose settings name the events topic.
    batches
        The messages.
    partition_count
        The topic's partition count, if it has to be created.
    partitioner
        The partitioner to use, or an empty string to detect it.
    should_append
        Whether the topic may already have records.
    stop_event
        Once it is set, waiting for acknowledgements has a timeout.
    on_sent
        Called with the size of each batch after it is queued.
    """
    topic = cluster.ensure_topic(cluster.settings.events_topic, partition_count)
    if not should_append:
        _require_empty_topic(cluster, topic)
    topic = ensure_events_topic(cluster, partition_count, partitioner)
    publisher = Publisher(cluster.create_producer(), stop_event)
    sent_count = 0
    for batch in batches:
        for message in batch:
            publisher.send_message(topic, message)
        publisher.flush_if_full()
        sent_count += len(batch)
        on_sent(len(batch))
    publisher.flush()
    return sent_count
