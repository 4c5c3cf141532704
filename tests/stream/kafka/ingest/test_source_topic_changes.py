"""`nextapp ingest` loses no record when its source topic is recreated or gains partitions."""

import json
import time

import pytest
from nextapp.stream.kafka.client.protocols import OffsetCommit
from support.commands import parametrize_kafka_clients
from support.faults import suspend_processes

from deploy.processes import wait_until


class SourceTopic:
    """An external topic in which every record has a distinct user, `u<index>`."""

    def __init__(self, deployment):
        self.deployment = deployment
        self.cluster = deployment.cluster
        self.name = f"source-{deployment.kafka_settings.group}"
        self.ingest_group = f"{deployment.kafka_settings.group}-ingest"
        self.cluster.ensure_topic(self.name, 1)
        deployment.send_messages([])  # Creates the events topic.

    def send_events(self, user_indices, partition_id=0):
        values = [json.dumps({"user": f"u{index}", "ts": 1.7e9 + index, "item": "x"}) for index in user_indices]
        self.deployment.send_raw_records([(partition_id, None, value.encode()) for value in values], self.name)

    def recreate(self):
        self.cluster._admin.delete_topics([self.name])
        wait_until(lambda: not self.cluster.find_topic(self.name), "the topic deletion")
        self.cluster.ensure_topic(self.name, 1)

    def set_partition_count(self, partition_count):
        self.cluster._admin.create_partitions({self.name: partition_count})
        wait_until(lambda: self.cluster.find_topic(self.name).partition_count == partition_count, "the new partition")

    def start_ingester(self, *flags, delay="0s"):
        return self.deployment.start_service("ingest", "--from", self.name, "--delay", delay, *flags).wait_until_ready()

    def read_ingested_user_indices(self):
        records = self.deployment.read_records(self.deployment.kafka_settings.events_topic)
        return sorted(int(record.key[1:]) for _, record in records)

    def assert_ingested(self, ingester, expected_indices):
        ingester.wait_until(
            lambda: len(self.read_ingested_user_indices()) >= len(expected_indices), "the records were ingested", 30
        )
        self.deployment.wait_until_consumed(ingester, self.ingest_group, self.name, 30)
        assert self.read_ingested_user_indices() == list(expected_indices)


@pytest.fixture
def source(create_deployment):
    return SourceTopic(create_deployment())


@parametrize_kafka_clients
def test_topic_recreated_while_ingest_is_suspended_is_read_from_the_start(source):
    ingester = source.start_ingester("--start-at", "end")
    source.send_events(range(100))
    source.assert_ingested(ingester, range(100))
    for user_indices in range(100, 250), range(250, 260):  # Longer than the deleted topic, then shorter.
        with suspend_processes(ingester.popen):
            source.recreate()
            source.send_events(user_indices)
            time.sleep(1)  # The service checks the topic's metadata once per second.
        source.assert_ingested(ingester, range(user_indices.stop))
    assert "source topic recreated" in ingester.output


def test_buffered_records_of_a_deleted_topic_are_published(source):
    source.send_events(range(10))
    ingester = source.start_ingester(delay="1h")
    ingester.wait_until(lambda: ingester.get_metric("nextapp_ingest_held_records") == 10, "it buffered the records")
    source.recreate()
    source.assert_ingested(ingester, range(10))


@parametrize_kafka_clients
def test_ingest_resumes_from_a_commit_without_metadata_but_not_from_a_commit_of_a_deleted_topic(source):
    cluster = source.cluster
    source.send_events(range(100))
    cluster.get_committed_offsets(source.ingest_group, source.name)  # Waits for the group coordinator.
    cluster.alter_group_offsets(source.ingest_group, source.name, {0: OffsetCommit(40)})
    ingester = source.start_ingester()
    source.assert_ingested(ingester, range(40, 100))
    assert ingester.stop() == 0

    # Simulate a final commit for the deleted topic that arrives just after the topic is recreated.
    stale_commits = cluster.get_committed_offsets(source.ingest_group, source.name)
    source.recreate()
    source.send_events(range(100, 250))
    cluster.alter_group_offsets(source.ingest_group, source.name, stale_commits)
    source.assert_ingested(source.start_ingester("--start-at", "end"), range(40, 250))


@parametrize_kafka_clients
def test_added_partitions_are_read_from_the_start(source):
    # A partition is added while the service is running.
    ingester = source.start_ingester("--start-at", "end")
    with suspend_processes(ingester.popen):
        source.set_partition_count(2)
        source.send_events(range(10), partition_id=1)
    source.assert_ingested(ingester, range(10))
    assert ingester.stop() == 0

    # A partition is added while the service is stopped.
    source.set_partition_count(3)
    source.send_events(range(10, 20), partition_id=2)
    source.assert_ingested(source.start_ingester("--start-at", "end"), range(20))
