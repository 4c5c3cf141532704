"""Kafka transactions fence a replaced worker, and make predictions and offset commits atomic."""

import contextlib
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import kafka
import pytest
from kafka.admin import ACL, ACLOperation, ACLPermissionType, ACLResourcePatternType, ResourcePattern, ResourceType
from msgspec.structs import replace
from nextapp.stream.errors import NextappError
from nextapp.stream.kafka.client.cluster import LATEST_OFFSET, connect_cluster
from nextapp.stream.kafka.client.protocols import CLIENT_MODULES, OffsetCommit, TransactionAbortedError
from nextapp.stream.kafka.transactions import OfflineCommitter, TransactionalCommitter
from nextapp.stream.kafka.worker.recovery import RecoveryManager
from nextapp.stream.kafka.worker.worker import Worker
from nextapp.stream.monitoring.monitor import WorkerMonitor
from nextapp.stream.settings import DeploymentSettings, PartitionSettings
from support.commands import generate_events, parametrize_kafka_clients, require_dependencies
from support.deployment import open_deployment
from support.engines import create_engine, make_event, make_forget
from support.faults import suspend_processes, verify_against_reference

from deploy.broker import LocalBroker, find_free_port
from deploy.processes import wait_until

DELETED_USERS = [f"leaver {index}" for index in range(100)]
RETAINED_USERS = [f"stayer {index}" for index in range(100)]


class GroupMember:
    """The consumer and the transactional committer of a worker, which a test drives directly."""

    def __init__(self, deployment):
        settings = deployment.kafka_settings
        self.topic = deployment.cluster.ensure_topic(settings.predictions_topic, 1).name
        self.consumer = deployment.cluster.create_consumer(settings.events_topic, settings.group)
        self.committer = TransactionalCommitter(deployment.cluster, settings.group, settings.events_topic)
        wait_until(lambda: self.consumer.poll(0.2).assigned, "a partition assignment")

    def send_value(self, value):
        self.committer.send(self.topic, 0, b"user", value)
        assert self.committer.flush(60)

    def commit_offset(self, offset, group_metadata=None):
        """Commit `offset` with `group_metadata` (default: the consumer's), and return whether that succeeded."""
        self.committer.commit({0: OffsetCommit(offset, "note")}, group_metadata or self.consumer.get_group_metadata())
        assert self.committer.flush(60)
        return self.committer.is_fully_committed


@pytest.fixture(scope="module")
def sasl_address():
    return f"127.0.0.1:{find_free_port()}"


@pytest.fixture(scope="module")
def broker(tmp_path_factory, sasl_address):
    """A broker that compacts every 100 ms, and enforces ACLs for clients that connect to `sasl_address`."""
    require_dependencies("java", "mvn")
    jaas_config = 'org.apache.kafka.common.security.plain.PlainLoginModule required user_app="secret";'
    properties = {
        "log.cleaner.backoff.ms": "100",
        "listeners": f"SASL_PLAINTEXT://{sasl_address}",
        "listener.security.protocol.map": "PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,SASL_PLAINTEXT:SASL_PLAINTEXT",
        "sasl.enabled.mechanisms": "PLAIN",
        "listener.name.sasl_plaintext.plain.sasl.jaas.config": jaas_config,
        "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
        "super.users": "User:ANONYMOUS",
    }
    with LocalBroker(tmp_path_factory.mktemp("kafka"), properties=properties) as local_broker:
        yield local_broker


@pytest.fixture
def deployment(create_deployment):
    """A deployment with an empty events topic and a session timeout of 2 seconds."""
    deployment = create_deployment()
    deployment.send_messages([])
    deployment.cluster.settings = replace(deployment.kafka_settings, session_timeout=2)
    return deployment


@pytest.fixture
def member(deployment):
    member = GroupMember(deployment)
    with contextlib.closing(member.committer):
        yield member


def read_prediction_values(deployment):
    return [record.value for _, record in deployment.read_records(deployment.kafka_settings.predictions_topic)]


def read_latest_source_offsets(deployment):
    """Return the source offset of the latest prediction of each user, or None if it is a tombstone."""
    records = deployment.read_records(deployment.kafka_settings.predictions_topic)
    latest_values = {record.key.decode(): record.value for _, record in records}
    return {user: value and json.loads(value)["source"]["offset"] for user, value in latest_values.items()}


def get_stable_commits(deployment):
    settings = deployment.kafka_settings
    return deployment.cluster.get_stable_committed_offsets(settings.group, settings.events_topic, [0])


def get_end_offsets(deployment, topic_name):
    return deployment.cluster.list_offsets(deployment.cluster.get_topic(topic_name), LATEST_OFFSET)


def compact_predictions_topic(deployment):
    """Wait until the predictions topic has one record per user. Adds tombstones with the key `filler`."""
    topic = deployment.kafka_settings.predictions_topic
    deployment.cluster.alter_topic_configs(topic, {"segment.ms": 100, "min.cleanable.dirty.ratio": 0})
    producer = deployment.cluster.create_producer()

    def is_compacted():
        producer.send(topic, 0, b"filler", None)  # The broker rolls a segment only when a record arrives.
        producer.flush(60)
        keys = [record.key for _, record in deployment.read_records(topic) if record.key != b"filler"]
        return len(keys) == len(set(keys))

    wait_until(is_compacted, "compaction", poll_interval_seconds=0.3)


def grant_permission(deployment, resource_type, name, operation, pattern_type=ACLResourcePatternType.LITERAL):
    resource = ResourcePattern(resource_type, name, pattern_type)
    acl = ACL("User:app", "*", operation, ACLPermissionType.ALLOW, resource)
    with contextlib.closing(kafka.KafkaAdminClient(bootstrap_servers=deployment.kafka_settings.kafka[0])) as client:
        assert not client.create_acls([acl])["failed"]


@parametrize_kafka_clients
def test_worker_suspended_during_batch_cannot_overwrite_predictions_of_successor(create_deployment):
    deployment = create_deployment()
    users = DELETED_USERS + RETAINED_USERS
    backlog = [make_event(user, 600 * index, index % 7) for index in range(100) for user in users]
    zombie = deployment.start_worker().wait_until_ready()
    predictions_topic = deployment.cluster.get_topic(deployment.kafka_settings.predictions_topic)
    with suspend_processes(zombie.popen):
        deployment.send_messages(backlog)
    wait_until(
        lambda: deployment.cluster.list_offsets(predictions_topic, LATEST_OFFSET)[0],
        "the first predictions",
        poll_interval_seconds=0.001,
    )

    # A successor takes over while the first worker is suspended in the middle of the backlog.
    with suspend_processes(zombie.popen):
        assert deployment.get_consumer_lag() > 0
        new_events = [make_event(user, 10**6, "new") for user in RETAINED_USERS]
        deployment.send_messages([*map(make_forget, DELETED_USERS), *new_events])
        successor = deployment.start_worker("--disk", deployment.directory / "other-disk")
        deployment.wait_until_consumed(successor)

    # The first worker resumes, and later gets the partition back.
    zombie.wait_until(
        lambda: "partition discarded" in zombie.output or "partition revoked" in zombie.output,
        "the worker released the partition",
    )
    assert successor.stop() == 0
    deployment.wait_for_rebalance(zombie)
    deployment.send_messages([make_event("latecomer", 10**6, "new")])
    deployment.wait_until_consumed(zombie)
    assert zombie.stop() == 0
    assert verify_against_reference(deployment).is_consistent

    expected_offsets = dict.fromkeys(DELETED_USERS)
    for offset, user in enumerate([*RETAINED_USERS, "latecomer"], start=len(backlog) + len(DELETED_USERS)):
        expected_offsets[user] = offset
    assert read_latest_source_offsets(deployment) == expected_offsets
    compact_predictions_topic(deployment)
    assert read_latest_source_offsets(deployment) == expected_offsets | {"filler": None}


@parametrize_kafka_clients
def test_commit_with_unknown_outcome_is_neither_lost_nor_duplicated(create_deployment, monkeypatch):
    deployment = create_deployment(2)
    events = generate_events(300)
    stop_event = threading.Event()
    pending_outcomes = []
    producer_class = deployment.cluster._client_module.TransactionalProducer
    original_commit = producer_class.commit_transaction

    def commit_with_lost_response(producer, timeout):
        if not pending_outcomes:
            return original_commit(producer, timeout)
        if pending_outcomes.pop() == "committed":
            original_commit(producer, timeout)
        raise TransactionAbortedError("commit timed out")

    monkeypatch.setattr(producer_class, "commit_transaction", commit_with_lost_response)
    with connect_cluster(deployment.kafka_settings) as cluster, ThreadPoolExecutor() as executor:
        recovery_manager = RecoveryManager(cluster, deployment.checkpoint_store, DeploymentSettings(), create_engine)
        monitor = WorkerMonitor(create_engine(), "main")
        worker = Worker(recovery_manager, PartitionSettings(partitions=2), monitor, stop_event)
        future = executor.submit(worker.run)
        try:
            for index, outcomes in enumerate([[], ["committed"], ["aborted"]]):
                pending_outcomes.extend(outcomes)
                deployment.send_messages(events[100 * index : 100 * (index + 1)])
                wait_until(
                    lambda: future.done() or not (pending_outcomes or deployment.get_consumer_lag()),
                    "the events to be committed",
                )
        finally:
            stop_event.set()
        future.result()
    assert verify_against_reference(deployment).is_consistent


@parametrize_kafka_clients
def test_records_aborted_by_rebalance_or_transaction_timeout_are_resent(deployment, member):
    settings = deployment.kafka_settings
    stale_metadata = member.consumer.get_group_metadata()
    joining_consumer = deployment.cluster.create_consumer(settings.events_topic, settings.group)

    def has_rebalanced():
        if not joining_consumer.is_group_member:
            # confluent-kafka takes the timeout in seconds, kafka-python in milliseconds.
            joining_consumer._client.poll(0.05 if settings.client == "confluent" else 50)
        member.consumer.poll(0.05)
        return member.consumer.get_group_metadata() not in (None, stale_metadata)

    # A commit with the previous generation's metadata aborts the transaction.
    wait_until(has_rebalanced, "a rebalance")
    member.send_value(b"first")
    assert not member.commit_offset(1, stale_metadata)
    member.send_value(b"second")
    assert member.commit_offset(2)

    # The read blocks until the transaction that contains the third record times out.
    member.send_value(b"third")
    assert read_prediction_values(deployment) == [b"first", b"second"]
    member.send_value(b"fourth")
    wait_until(lambda: member.consumer.poll(0.05) and member.commit_offset(4), "a commit")
    assert read_prediction_values(deployment) == [b"first", b"second", b"third", b"fourth"]
    assert get_stable_commits(deployment) == {0: OffsetCommit(4, "note")}


@parametrize_kafka_clients
def test_stable_offset_fetch_waits_for_open_transaction(deployment, member):
    settings = deployment.kafka_settings
    member.send_value(b"first")
    assert member.commit_offset(1)
    with contextlib.closing(deployment.cluster.create_transactional_producer(settings.group, 60)) as producer:
        producer.init_transactions(60)
        group_metadata = member.consumer.get_group_metadata()
        producer.send_offsets_to_transaction(settings.events_topic, {0: OffsetCommit(2)}, group_metadata, 60)
        commit_timer = threading.Timer(0.5, producer.commit_transaction, [60])
        commit_timer.start()

        assert get_stable_commits(deployment) == {0: OffsetCommit(2)}
        commit_timer.join()


def test_idle_worker_and_unfenced_worker_open_no_transactions(create_deployment):
    fenced = create_deployment()
    unfenced = create_deployment()
    workers = {fenced: fenced.start_worker(), unfenced: unfenced.start_worker("--unfenced")}
    for deployment, worker in workers.items():
        deployment.send_messages(generate_events(50))
        deployment.wait_until_consumed(worker)
    observed_offsets = [None]

    def have_commits_stopped():
        observed_offsets.append(get_end_offsets(fenced, "__consumer_offsets"))
        return observed_offsets[-1] == observed_offsets[-2]

    wait_until(have_commits_stopped, "a commit interval without a commit", timeout_seconds=6, poll_interval_seconds=1.5)

    # Each transaction marker takes one offset.
    assert get_end_offsets(unfenced, unfenced.kafka_settings.predictions_topic) == [50]
    assert get_end_offsets(fenced, fenced.kafka_settings.predictions_topic) > [50]
    assert read_prediction_values(fenced) == read_prediction_values(unfenced)


def test_offline_committer_is_atomic_and_fences_previous_run(deployment):
    settings = deployment.kafka_settings
    topic = deployment.cluster.ensure_topic(settings.predictions_topic, 1)

    def open_committer():
        return contextlib.closing(OfflineCommitter(deployment.cluster, settings.group, settings.events_topic))

    with open_committer() as first_run:
        first_run.send(topic.name, 0, b"user", b"first run")
        assert first_run.flush(60)
        with open_committer() as second_run:
            second_run.send(topic.name, 0, b"user", b"second run")
            second_run.commit({0: OffsetCommit(7, "note")})
            second_run.send(topic.name, 0, b"user", b"never committed")
            assert second_run.flush(60)
        with pytest.raises(NextappError):
            first_run.commit({0: OffsetCommit(3)})

    assert read_prediction_values(deployment) == [b"second run"]
    assert get_stable_commits(deployment) == {0: OffsetCommit(7, "note")}


@parametrize_kafka_clients
def test_missing_permissions_are_reported_and_prefixed_transactional_id_acl_suffices(deployment, sasl_address):
    settings = replace(
        deployment.kafka_settings,
        kafka=(sasl_address,),
        security_protocol="SASL_PLAINTEXT",
        sasl_username="app",
        sasl_password="secret",
    )
    with connect_cluster(settings) as cluster:

        def create_committer():
            return TransactionalCommitter(cluster, settings.group, settings.events_topic)

        def is_authorized():
            try:
                create_committer().close()
            except NextappError:
                return False
            return True

        with pytest.raises(NextappError, match=r"grant Write on the transactional ids.*--unfenced"):
            create_committer()
        grant_permission(
            deployment,
            ResourceType.TRANSACTIONAL_ID,
            settings.group,
            ACLOperation.WRITE,
            ACLResourcePatternType.PREFIXED,
        )
        wait_until(is_authorized, "the ACL to take effect", timeout_seconds=20)

        # The client may describe the topic, but not write to it.
        topic = deployment.cluster.ensure_topic(settings.predictions_topic, 1).name
        grant_permission(deployment, ResourceType.TOPIC, topic, ACLOperation.DESCRIBE)
        committer = create_committer()
        with contextlib.closing(committer), pytest.raises(NextappError, match=r"(?i)authorization"):
            committer.send(topic, 0, b"user", b"value")
            committer.flush(20)


def test_broker_without_transactions_causes_one_line_error_that_suggests_unfenced(tmp_path):
    """A single broker cannot create the transaction log with Kafka's default replication factor of 3."""
    with contextlib.ExitStack() as stack:
        broker = stack.enter_context(
            LocalBroker(tmp_path / "kafka", 0, {"transaction.state.log.replication.factor": "3"})
        )
        deployments = [
            stack.enter_context(open_deployment(broker.address, tmp_path, 1, client)) for client in CLIENT_MODULES
        ]
        workers = [deployment.start_worker("--connect-timeout", "2s") for deployment in deployments]

        for worker in workers:
            assert worker.popen.wait(120) == 1
            assert "--unfenced" in worker.output
            assert len(worker.output.splitlines()) == 1, worker.output
