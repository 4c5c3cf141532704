"""The topics that a deployment writes to: their creation, validation and cached metadata."""

import dataclasses
import functools
from collections.abc import Callable

from ...monitoring.monitor import WorkerMonitor
from ...settings import DeploymentSettings
from .. import retention
from ..client.cluster import KafkaCluster, TopicInfo
from ..lookup.item_table import get_items_topic_name
from ..publisher import Publisher


def _ensure_items_topic(cluster: KafkaCluster, predictions_topic_name: str) -> TopicInfo:
    topic = cluster.ensure_topic(get_items_topic_name(predictions_topic_name), 1, is_compacted=True)
    retention.require_cleanup_policy(cluster, topic.name, "compact", "lose item renames and withdrawals")
    return topic


@dataclasses.dataclass
class OutputTopics:
    """Everything that a `PartitionTask` needs in order to publish.

    Attributes
    ----------
    publisher
        Sends the records.
    events_topic, predictions_topic, dead_letter_topic
        The topics' cached metadata. Messages are forwarded to other partitions through the events topic.
    monitor
        Records the metrics.
    advertised_url
        The URL at which this worker serves requests.
    ensure_items_topic
        Returns the items topic, creating it on first use, or None if the worker is stopping.
    detect_events_partitioner
        Returns the events topic's most likely partitioner, for a partition that has not decided on one.
    check_events_topic
        Raises if the events topic has changed.
    """

    publisher: Publisher
    events_topic: TopicInfo
    predictions_topic: TopicInfo
    dead_letter_topic: TopicInfo
    monitor: WorkerMonitor
    advertised_url: str = ""
    ensure_items_topic: Callable[[], TopicInfo | None] = lambda: None
    detect_events_partitioner: Callable[[], str] = lambda: ""
    check_events_topic: Callable[[], None] = lambda: None

    @classmethod
    def ensure_topics(
        cls,
        cluster: KafkaCluster,
        deployment: DeploymentSettings,
        events_topic: TopicInfo,
        publisher: Publisher,
        monitor: WorkerMonitor,
    ) -> OutputTopics:
        """Create the missing output topics of `deployment`, check their cleanup policies, and limit their retention.

        A new predictions topic gets the partition count of `events_topic`.
        """
        predictions_name = deployment.add_name_suffix(cluster.settings.predictions_topic)
        dead_letter_name = deployment.add_name_suffix(cluster.settings.rejected_topic)
        predictions_topic = cluster.ensure_topic(predictions_name, events_topic.partition_count, is_compacted=True)
        dead_letter_topic = cluster.ensure_topic(dead_letter_name, 1)
        retention.require_cleanup_policy(cluster, events_topic.name, "delete", "lose all but each user's last event")
        retention.require_cleanup_policy(cluster, predictions_name, "compact", "lose the predictions of idle users")
        retention.require_cleanup_policy(cluster, dead_letter_name, "delete", "reject dead letters that have no key")
        erase_within = deployment.erase_within
        retention.enforce_max_configs(cluster, predictions_name, retention.get_predictions_topic_limits(erase_within))
        retention.enforce_max_configs(cluster, dead_letter_name, retention.get_dead_letter_topic_limits(erase_within))
        return cls(
            publisher,
            events_topic,
            predictions_topic,
            dead_letter_topic,
            monitor,
            ensure_items_topic=functools.partial(_ensure_items_topic, cluster, predictions_name),
        )

    def refresh_predictions_topic(self, cluster: KafkaCluster) -> None:
        """Reload the partition count of the predictions topic from `cluster`. Another thread may call this."""
        self.predictions_topic = cluster.find_topic(self.predictions_topic.name) or self.predictions_topic
