"""The workarounds for kafka-python defects, on a running broker."""

import contextlib
from unittest import mock

import pytest
from nextapp.stream.kafka.client.admin import RETRIABLE_ERRORS
from nextapp.stream.kafka.client.cluster import LATEST_OFFSET
from nextapp.stream.kafka.client.protocols import TransactionAbortedError
from support.faults import suspend_processes

from deploy.processes import wait_until


@pytest.fixture
def consumer(create_deployment):
    """The only member of a consumer group, which is fetching from partition 0."""
    deployment = create_deployment()
    settings = deployment.kafka_settings
    deployment.send_messages([])
    consumer = deployment.cluster.create_consumer(settings.events_topic, settings.group)
    wait_until(lambda: consumer.poll(0.2).assigned, "an assignment")
    consumer.start_partition(0, 0)
    consumer.poll(0.5)
    return consumer


def get_owned_partitions(coordinator):
    """Return the partitions, for each topic, that the member would report as owned in a JoinGroup request."""
    subscriptions = [subscription for _, subscription in coordinator.group_protocols()]
    return [topic.partitions for subscription in subscriptions for topic in subscription.owned_partitions]


def test_poll_does_not_busy_wait_on_an_unresponsive_broker(consumer, broker):
    fetcher = consumer._client._fetcher
    with (
        suspend_processes(broker.process),
        mock.patch.object(fetcher, "fetch_records", wraps=fetcher.fetch_records) as fetch_records,
    ):
        consumer.poll(2.5)
    assert 0 < fetch_records.call_count < 100


def test_rejoin_for_new_metadata_that_completes_between_polls_is_applied(consumer, broker):
    coordinator = consumer._client._coordinator
    coordinator._assignment_snapshot = {}  # Simulates an assignment that was computed before the topic existed.
    with suspend_processes(broker.process):
        consumer._client.poll(300)
    wait_until(lambda: coordinator._join_task.is_done, "the join")
    assert not consumer.is_group_member
    wait_until(lambda: consumer.poll(0.2) and consumer.is_group_member, "the consumer to rejoin", timeout_seconds=20)


def test_partition_reassigned_after_removal_from_the_group_is_reported_as_revoked_and_assigned(consumer):
    coordinator = consumer._client._coordinator
    initial_metadata = consumer.get_group_metadata()
    consumer._client._manager.run(coordinator.maybe_leave_group_async)
    coordinator.rejoining = True  # Simulates removal from the group during a join.
    assert consumer.get_group_metadata() is None

    def poll_for_revocation():
        result = consumer.poll(0.2)
        return result if result.revoked else None

    result = wait_until(poll_for_revocation, "the revocation", timeout_seconds=20)
    assert result.revoked == {0}
    assert result.assigned == {0}
    assert result.revoked_group_metadata is None
    assert consumer.get_group_metadata().member_id != initial_metadata.member_id


def test_member_removed_from_the_group_reports_no_owned_partitions(consumer):
    coordinator = consumer._client._coordinator
    coordinator.reset_generation(consumer.get_group_metadata().member_id)
    assert get_owned_partitions(coordinator) == [[0]]
    coordinator.reset_generation()
    assert get_owned_partitions(coordinator) == []


def test_partition_without_a_leader_raises_a_retriable_error(create_deployment, monkeypatch):
    deployment = create_deployment()
    topic = deployment.cluster.ensure_topic(deployment.kafka_settings.events_topic, 1)

    async def report_no_leader(partitions):
        return {-1: set(partitions)}  # The metadata has this leader id while a broker restarts.

    monkeypatch.setattr(deployment.cluster._admin, "_async_get_leader_for_partitions", report_no_leader)
    monkeypatch.setattr("nextapp.stream.kafka.client.admin.RETRY_TIMEOUT_SECONDS", 0.3)
    with pytest.raises(RETRIABLE_ERRORS):
        deployment.cluster.list_offsets(topic, LATEST_OFFSET)


def test_flush_aborts_after_the_transaction_timeout_when_the_client_drops_a_request(create_deployment, monkeypatch):
    deployment = create_deployment()
    settings = deployment.kafka_settings
    topic = deployment.cluster.ensure_topic(settings.predictions_topic, 1)
    with contextlib.closing(deployment.cluster.create_transactional_producer(settings.group, 1)) as producer:
        producer.init_transactions(60)
        monkeypatch.setattr(producer._client._transaction_manager, "_enqueue_request", lambda _: None)
        producer.send(topic.name, 0, b"key", b"value")
        with pytest.raises(TransactionAbortedError, match="within the transaction timeout of 1 s"):
            wait_until(lambda: producer.flush(0.2), "the flush to abort", 30)
