"""The workarounds for librdkafka defects in the confluent-kafka consumer and transactional producer."""

import contextlib
import threading
import time
from unittest import mock

import pytest
from confluent_kafka import TopicPartition
from nextapp.stream.kafka.client.protocols import OffsetCommit, TransactionAbortedError
from support.faults import suspend_processes

from deploy.processes import wait_until


@pytest.fixture
def client():
    return "confluent"


@pytest.fixture
def deployment(create_deployment):
    """A deployment whose events topic exists and is empty."""
    deployment = create_deployment()
    deployment.send_messages([])
    return deployment


@pytest.fixture
def send_records(deployment):
    """Return a function that appends records to partition 0 of the events topic."""
    producer = deployment.cluster.create_producer()

    def send_records(record_count, interval_seconds=0):
        for _ in range(record_count):
            producer.send(deployment.kafka_settings.events_topic, 0, None, b"record")
            time.sleep(interval_seconds)
        assert producer.flush(60)

    return send_records


def poll_offsets(consumer, last_offset):
    """Poll partition 0 until `last_offset` arrives, and return all received offsets."""
    offsets = []

    def poll_once():
        offsets.extend(record.offset for record in consumer.poll(0.1).records.get(0, ()))
        return last_offset in offsets

    wait_until(poll_once, f"offset {last_offset}", timeout_seconds=30)
    return offsets


def test_partition_started_while_the_broker_is_unresponsive_skips_no_record(deployment, send_records, broker):
    settings = deployment.kafka_settings
    send_records(50)
    consumer = deployment.cluster.create_consumer(settings.events_topic, settings.group)

    # The consumer joins on a background thread, and receives its assignment in `poll`.
    wait_until(lambda: deployment.cluster.count_group_members(settings.group), "the consumer to join")

    def start_partition_with_broker_suspended():
        with suspend_processes(broker.process):
            assigned_partitions = consumer.poll(0.2).assigned
            if assigned_partitions:
                consumer.start_partition(0, 10)
        return assigned_partitions

    wait_until(start_partition_with_broker_suspended, "an assignment")
    send_records(30, interval_seconds=0.05)  # librdkafka retries an outdated offset lookup after 0.5 s.
    assert poll_offsets(consumer, 79) == list(range(10, 80))


def test_refetched_records_are_delivered_once(deployment, send_records):
    topic_name = deployment.kafka_settings.events_topic
    send_records(50)
    consumer = deployment.cluster.create_consumer(topic_name)
    consumer.start_partition(0, 0)
    poll_offsets(consumer, 49)
    consumer._client.seek(TopicPartition(topic_name, 0, 20))
    send_records(10)
    assert poll_offsets(consumer, 59) == list(range(50, 60))


def test_commit_metadata_round_trips(deployment):
    settings = deployment.kafka_settings
    consumer = deployment.cluster.create_consumer(settings.events_topic, settings.group)
    wait_until(lambda: consumer.poll(0.2).assigned, "an assignment")
    assert consumer.commit_offsets({0: OffsetCommit(0, "{}")})
    assert deployment.cluster.get_committed_offsets(settings.group, settings.events_topic) == {0: OffsetCommit(0, "{}")}


def test_close_with_a_pending_assignment_leaves_the_group(create_deployment, monkeypatch):
    deployment = create_deployment(2)
    deployment.send_messages([])
    cluster = deployment.cluster
    group = deployment.kafka_settings.group
    consumers = [cluster.create_consumer(deployment.kafka_settings.events_topic, group) for _ in range(2)]
    first_consumer, second_consumer = consumers

    def is_balanced():
        for consumer in consumers:
            for partition_id in consumer.poll(0.05).assigned:
                consumer.start_partition(partition_id, 0)
        return all(len(consumer._next_offsets) == 1 for consumer in consumers)

    wait_until(is_balanced, "a rebalance")

    # The second consumer is assigned the other partition, but does not poll for the assignment.
    get_group_metadata = second_consumer.get_group_metadata
    initial_metadata = get_group_metadata()
    first_consumer.close()
    wait_until(lambda: get_group_metadata() != initial_metadata, "the next generation")
    wait_until(lambda: cluster._admin.describe_groups([group])[group]["group_state"] == "Stable", "a stable group")

    def get_group_metadata_slowly():
        time.sleep(0.3)  # Simulates a loaded host.
        return get_group_metadata()

    monkeypatch.setattr(second_consumer, "get_group_metadata", get_group_metadata_slowly)
    second_consumer.close()
    assert cluster.count_group_members(group) == 0


def test_send_offsets_aborts_when_the_client_ignores_its_timeout(deployment):
    settings = deployment.kafka_settings
    unblock_event = threading.Event()

    def send_offsets_to_transaction(*_):
        unblock_event.wait(60)

    with contextlib.closing(deployment.cluster.create_transactional_producer(settings.group, 10)) as producer:
        producer._client = mock.Mock(send_offsets_to_transaction=send_offsets_to_transaction)
        with pytest.raises(TransactionAbortedError, match=r"did not return within its timeout of 0\.1 s"):
            producer.send_offsets_to_transaction(settings.events_topic, {0: OffsetCommit(1)}, b"membership", 0.1)
    unblock_event.set()
