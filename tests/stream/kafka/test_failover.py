"""Broker failover and coordinator moves on a cluster of three brokers."""

import contextlib
import json

import pytest
from nextapp.stream.kafka.client.cluster import LATEST_OFFSET
from nextapp.stream.kafka.client.protocols import CLIENT_MODULES, OffsetCommit
from support import failover
from support.commands import generate_events, require_dependencies
from support.deployment import open_deployment
from support.faults import FaultInjectionRun
from support.topics import post_predict

from deploy.broker import BrokerCluster
from deploy.processes import wait_until


@pytest.fixture(scope="module")
def shared_cluster(tmp_path_factory):
    require_dependencies("java", "mvn")
    with BrokerCluster(tmp_path_factory.mktemp("kafka"), 3, properties=failover.FAST_FAILOVER_PROPERTIES) as cluster:
        yield cluster


@pytest.fixture
def cluster(shared_cluster):
    """The shared cluster, with any broker that an earlier test stopped running again."""
    stopped_brokers = [broker for broker in shared_cluster.brokers if not broker.is_running]
    for broker in stopped_brokers:
        broker.launch_process()
    for broker in stopped_brokers:
        broker.wait_until_ready()
    failover.wait_until_replicated(shared_cluster)
    return shared_cluster


@pytest.fixture
def create_deployment(cluster, tmp_path):
    """Return a function that creates a deployment with four partitions on the replicated cluster."""
    with contextlib.ExitStack() as stack:
        yield lambda client="kafka-python": stack.enter_context(open_deployment(cluster.address, tmp_path, 4, client))


def move_group_coordinator(cluster):
    coordinator_id = failover.get_coordinator_id(cluster, failover.GROUP_COORDINATOR_TOPIC)
    failover.move_coordinator(cluster, failover.GROUP_COORDINATOR_TOPIC, coordinator_id % 3 + 1)


def test_created_topics_use_the_default_replication_of_the_cluster(create_deployment):
    deployment = create_deployment()
    assert deployment.start_worker().wait_until_ready().stop() == 0
    deployment.cluster.ensure_partition_count(deployment.kafka_settings.events_topic, 6)
    for topic_name in (
        deployment.kafka_settings.events_topic,
        deployment.kafka_settings.predictions_topic,
        deployment.kafka_settings.rejected_topic,
    ):
        (description,) = deployment.cluster._admin.describe_topics([topic_name])
        assert {len(partition["replica_nodes"]) for partition in description["partitions"]} == {3}
        assert deployment.cluster.get_topic_configs(topic_name, ["min.insync.replicas"]) == {"min.insync.replicas": "2"}


def test_offset_requests_follow_a_moved_coordinator(cluster, create_deployment):
    deployment = create_deployment()
    group = deployment.kafka_settings.group
    topic = deployment.cluster.ensure_topic(deployment.kafka_settings.events_topic, 4).name
    assert deployment.cluster.get_committed_offsets(group, topic) == {}
    expected = {0: OffsetCommit(7, "metadata")}
    move_group_coordinator(cluster)
    deployment.cluster.alter_group_offsets(group, topic, expected)
    move_group_coordinator(cluster)
    assert deployment.cluster.get_committed_offsets(group, topic) == expected
    move_group_coordinator(cluster)
    assert deployment.cluster.get_stable_committed_offsets(group, topic, [0]) == expected


def test_services_take_over_after_the_coordinator_moves(cluster, create_deployment):
    deployment = create_deployment()
    events = generate_events(200)
    source_topic = deployment.cluster.ensure_topic(f"source-{deployment.kafka_settings.group}", 2).name
    deployment.send_messages(events)
    workers = [deployment.start_worker("--snapshot-every", "1s") for _ in range(2)]
    ingesters = [deployment.start_service("ingest", "--from", source_topic, "--delay", "0s") for _ in range(2)]
    deployment.wait_for_rebalance(*workers)
    deployment.wait_until_consumed(workers[0])
    assert deployment.cluster.count_group_members(deployment.kafka_settings.group) == 2
    wait_until(
        lambda: deployment.cluster.count_group_members(f"{deployment.kafka_settings.group}-ingest") == 2,
        "both ingesters to join",
    )

    move_group_coordinator(cluster)
    wait_until(
        lambda: deployment.cluster.count_group_members(deployment.kafka_settings.group) == 2,
        "the member count from the new coordinator",
        30,
    )
    assert ingesters[0].wait_until_ready().stop() == 0
    assert workers[0].stop() == 0
    remaining_worker = workers[1]
    deployment.wait_for_rebalance(remaining_worker)
    source_values = [json.dumps({"user": f"u{index}", "ts": 1.7e9, "item": "x"}).encode() for index in range(2)]
    deployment.send_raw_records(
        [(partition, None, value) for partition, value in enumerate(source_values)], source_topic
    )
    deployment.wait_until_consumed(ingesters[1], f"{deployment.kafka_settings.group}-ingest", source_topic)

    deployment.wait_for_rebalance(remaining_worker, deployment.start_worker())
    users = {event.user for event in events} | {"u0", "u1"}
    wait_until(
        lambda: all(post_predict(remaining_worker.url, user=user)[0] == 200 for user in users),
        "requests to be forwarded",
    )
    assert all(post_predict(remaining_worker.url, user=user)[1]["known"] for user in users)
    assert remaining_worker.get_metric("nextapp_predict_forwarded_total") > 0
    assert "NotCoordinatorError" not in remaining_worker.output  # The periodic erasure clean-up logs its Kafka errors.


def test_admin_requests_survive_a_broker_crash(cluster, create_deployment):
    deployment = create_deployment()
    group = deployment.kafka_settings.group
    topic = deployment.cluster.ensure_topic(deployment.kafka_settings.events_topic, 4)
    deployment.cluster.alter_group_offsets(group, topic.name, {0: OffsetCommit(0)})
    coordinator_id = failover.get_coordinator_id(cluster, failover.GROUP_COORDINATOR_TOPIC)
    deployment.cluster._admin._controller_id = coordinator_id  # Brokers report a random broker as the controller.
    cluster.brokers[coordinator_id - 1].kill()
    assert deployment.cluster.list_offsets(topic, LATEST_OFFSET) == [0] * 4
    assert deployment.cluster.get_committed_offsets(group, topic.name) == {0: OffsetCommit(0)}
    assert deployment.cluster.ensure_topic(deployment.kafka_settings.rejected_topic, 2).partition_count == 2


@pytest.mark.exclusive
def test_each_prediction_is_committed_exactly_once_across_broker_failures(cluster, create_deployment):
    worker_flags = ("--snapshot-every", "5s")
    runs = [
        FaultInjectionRun(create_deployment(client), cluster.brokers[0], events_per_second=40, flags=worker_flags)
        for client in CLIENT_MODULES
    ]
    reports = failover.run_failover_trials(cluster, runs, seed=0)
    for client, report in zip(CLIENT_MODULES, reports, strict=True):
        assert report.is_consistent, f"{client}: {report}"
        assert report.fault_counts["broker kills"] == report.fault_counts["broker restarts"] == 3
