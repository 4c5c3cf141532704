"""An isolated deployment on a running broker, with its own topics, consumer group and state directory."""

import contextlib
import secrets
import signal
import threading
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from nextapp.stream.kafka.client.cluster import EARLIEST_OFFSET, LATEST_OFFSET, KafkaCluster, connect_cluster
from nextapp.stream.kafka.client.protocols import ConsumerRecord
from nextapp.stream.kafka.replay import replay_messages
from nextapp.stream.settings import KafkaSettings
from nextapp.stream.state.checkpoint_store import CheckpointStore
from nextapp.stream.wire.messages import Message

from deploy.processes import ServiceProcess, fetch_url, wait_until

_MAX_UNACKNOWLEDGED_RECORDS = 2000


class LocalDeployment:
    """Starts services on `cluster`, and writes and reads their topics, which have `partition_count` partitions.

    The state store, the workers' local files and the log files are in `directory`.
    """

    def __init__(self, cluster: KafkaCluster, directory: Path, partition_count: int) -> None:
        settings = cluster.settings
        self.cluster = cluster
        self.kafka_settings = settings
        self.directory = directory
        self.partition_count = partition_count
        self.state_url = str(directory / "state")
        self.services: list[ServiceProcess] = []
        self.kafka_flags = [
            *("--kafka", ",".join(settings.kafka)),
            *("--group", settings.group),
            *("--events-topic", settings.events_topic),
            *("--predictions-topic", settings.predictions_topic),
            *("--rejected-topic", settings.rejected_topic),
            *("--session-timeout", "3s"),
            *("--client", settings.client),
        ]

    @property
    def checkpoint_store(self) -> CheckpointStore:
        """A new handle of the checkpoint store at `state_url`."""
        return CheckpointStore(self.state_url, "main")

    def start_service(self, command: str, *arguments: Any, port: int = 0) -> ServiceProcess:
        """Start the nextapp `command` with this deployment's Kafka flags, which `arguments` can override."""
        service = ServiceProcess([command, *self.kafka_flags, *arguments], self.directory, port)
        self.services.append(service)
        return service

    def start_worker(self, *arguments: Any, port: int = 0) -> ServiceProcess:
        """Start `nextapp serve` on this deployment's state store, with the additional `arguments`."""
        state_flags = ["--state", self.state_url, "--disk", self.directory / "disk"]
        return self.start_service("serve", *state_flags, "--partitions", self.partition_count, *arguments, port=port)

    def send_messages(self, messages: Sequence[Message]) -> None:
        """Send `messages` to the events topic as `nextapp replay` does."""
        self.send_batches([messages])

    def send_batches(self, batches: Iterable[Sequence[Message]]) -> None:
        """Send each of `batches` to the events topic as soon as it is generated."""
        replay_messages(
            self.cluster,
            batches,
            partition_count=self.partition_count,
            should_append=True,
            stop_event=threading.Event(),
        )

    def send_raw_records(
        self, records: Iterable[tuple[int, bytes | None, bytes | None]], topic: str = "", partition_count: int = 0
    ) -> None:
        """Send the (partition, key, value) `records` unmodified to `topic`. The default is the events topic."""
        topic_name = topic or self.kafka_settings.events_topic
        self.cluster.ensure_topic(topic_name, partition_count or self.partition_count)
        producer = self.cluster.create_producer()
        for record in records:
            producer.send(topic_name, *record)
            if producer.unacknowledged_count > _MAX_UNACKNOWLEDGED_RECORDS:
                producer.flush(60)
        wait_until(lambda: producer.flush(5), "the records to be acknowledged")

    def read_records(self, topic_name: str) -> list[tuple[int, ConsumerRecord]]:
        """Return (partition, record) for each committed record of `topic_name`."""
        topic = self.cluster.get_topic(topic_name)
        start_offsets = self.cluster.list_offsets(topic, EARLIEST_OFFSET)
        end_offsets = self.cluster.list_offsets(topic, LATEST_OFFSET)
        batches = self.cluster.read_offset_range(topic, start_offsets, end_offsets, require_complete=True)
        return [(partition, record) for partition, records in batches for record in records]

    def get_consumer_lag(self, group: str = "", topic_name: str = "") -> int:
        """Return the total lag of `group` on `topic_name`. The defaults are the workers' group and events topic."""
        topic = self.cluster.ensure_topic(topic_name or self.kafka_settings.events_topic, self.partition_count)
        commits = self.cluster.get_committed_offsets(group or self.kafka_settings.group, topic.name)
        return sum(self.cluster.list_offsets(topic, LATEST_OFFSET)) - sum(commit.offset for commit in commits.values())

    def wait_for_rebalance(self, *workers: ServiceProcess) -> None:
        """Wait until all `workers` are ready and own equal shares of the partitions."""

        def has_equal_share(worker: ServiceProcess) -> bool:
            metrics = fetch_url(f"{worker.wait_until_ready().url}/metrics")
            # The gauge has one sample per owned partition.
            return metrics.count("\nnextapp_users{") == self.partition_count // len(workers)

        wait_until(lambda: all(map(has_equal_share, workers)), "a rebalance")

    def wait_until_consumed(
        self, worker: ServiceProcess, group: str = "", topic: str = "", timeout: float = 120
    ) -> None:
        """Wait up to `timeout` seconds until `group` has no lag on `topic`. Fail at once if `worker` exits."""
        worker.wait_until(lambda: self.get_consumer_lag(group, topic) == 0, "a consumer lag of 0", timeout)


@contextlib.contextmanager
def open_deployment(
    address: str, parent_directory: Path, partition_count: int = 1, client: Any = "kafka-python", **kafka_settings: Any
) -> Iterator[LocalDeployment]:
    """Yield a deployment with a random name on the brokers at `address`, and kill its services on exit.

    `client` is the Kafka client library, and `kafka_settings` are further fields of KafkaSettings.
    """
    name = secrets.token_hex(4)
    directory = parent_directory / name
    directory.mkdir(parents=True)
    settings = KafkaSettings(
        kafka=tuple(address.split(",")),
        group=name,
        client=client,
        events_topic=f"events-{name}",
        predictions_topic=f"predictions-{name}",
        rejected_topic=f"rejected-{name}",
        **kafka_settings,
    )
    with connect_cluster(settings) as cluster:
        deployment = LocalDeployment(cluster, directory, partition_count)
        try:
            yield deployment
        finally:
            for service in deployment.services:
                service.stop(signal.SIGKILL)
