"""The predictions topic after compaction, with added partitions, and with configs that the broker rejects."""

import contextlib
import re
from unittest import mock

import kafka
import pytest
from kafka.consumer.fetcher import Fetcher
from kafka.record.memory_records import MemoryRecords
from nextapp.stream.kafka import retention
from support.commands import REPOSITORY_ROOT, parametrize_kafka_clients, require_dependencies
from support.engines import make_event
from support.topics import get_json_or_error_status, look_up_predictions, run_worker_to_completion

from deploy.broker import LocalBroker
from deploy.processes import wait_until

USERS = [f"user-{index}" for index in range(40)]
EAGER_COMPACTION = {"segment.ms": 100, "max.compaction.lag.ms": 100, "delete.retention.ms": 100}


@pytest.fixture(scope="module")
def broker(tmp_path_factory):
    """A broker whose log cleaner runs every 100 ms."""
    require_dependencies("java", "mvn")
    with LocalBroker(tmp_path_factory.mktemp("kafka"), properties={"log.cleaner.backoff.ms": "100"}) as local_broker:
        yield local_broker


def create_events(seconds):
    return [make_event(user, seconds, "mail") for user in USERS]


def compact_until(deployment, condition, description):
    """Keep rolling the segments of predictions partition 0, as the active segment is never compacted."""
    deployment.cluster.alter_topic_configs(deployment.kafka_settings.predictions_topic, EAGER_COMPACTION)
    producer = deployment.cluster.create_producer()

    def roll_and_check():
        producer.send(deployment.kafka_settings.predictions_topic, 0, b"", None)
        producer.flush(60)
        return condition()

    wait_until(roll_and_check, description, timeout_seconds=60, poll_interval_seconds=0.2)


def has_empty_control_batch(broker, topic):
    for path in broker.directory.rglob(f"{topic}-0/*.log"):
        with contextlib.suppress(FileNotFoundError):
            batches = MemoryRecords(path.read_bytes())
            while batch := batches.next_batch():
                if batch.is_control_batch and batch.records_count == 0:
                    return True
    return False


@pytest.fixture
def compacted_deployment(create_deployment, broker):
    """A deployment whose predictions topic holds the empty control batch of an aborted transaction."""
    deployment = create_deployment()
    run_worker_to_completion(deployment, create_events(0))
    topic = deployment.kafka_settings.predictions_topic
    transactional_id = f"{deployment.kafka_settings.group}-aborting"
    with (
        contextlib.closing(deployment.cluster.create_transactional_producer(transactional_id, 60)) as producer,
        contextlib.closing(deployment.cluster.create_transactional_producer(transactional_id, 60)) as successor,
    ):
        producer.init_transactions(60)
        producer.send(topic, 0, b"aborted", b'{"items": ["mail"], "scores": [1.0]}')
        assert producer.flush(60)
        # This aborts the transaction under a new epoch, whose marker batch compaction retains.
        successor.init_transactions(60)
    compact_until(deployment, lambda: has_empty_control_batch(broker, topic), "an empty control batch")
    return deployment


@parametrize_kafka_clients
def test_lookup_reads_past_empty_control_batch(compacted_deployment):
    run_worker_to_completion(compacted_deployment, [make_event("later", 0, "mail")])
    lookup = compacted_deployment.start_service("lookup").wait_until_ready()
    assert get_json_or_error_status(f"{lookup.url}/users/later/next")["user"] == "later"
    assert get_json_or_error_status(f"{lookup.url}/users/aborted/next") == 404


def test_documented_patch_lets_plain_consumer_read_past_empty_control_batch(compacted_deployment, broker):
    documentation = (REPOSITORY_ROOT / "docs/kafka.md").read_text()
    (patch_source,) = re.findall(r"```python\n(.*?_contains_abort_marker.*?)```", documentation, re.S)
    patched_class = Fetcher.PartitionRecords
    # mock.patch.object restores the method that the documented code replaces.
    with mock.patch.object(patched_class, "_contains_abort_marker", patched_class._contains_abort_marker):
        exec(patch_source, {})
        settings = {"isolation_level": "read_committed", "auto_offset_reset": "earliest"}
        topic = compacted_deployment.kafka_settings.predictions_topic
        compacted_deployment.send_raw_records([(0, b"last", b"{}")], topic)
        keys = set()
        with contextlib.closing(kafka.KafkaConsumer(topic, bootstrap_servers=broker.address, **settings)) as consumer:

            def poll_keys():
                keys.update(record.key.decode() for batch in consumer.poll(500).values() for record in batch)
                return "last" in keys

            wait_until(poll_keys, "the last record")
    assert keys - {""} == {*USERS, "last"}


def test_forget_reaches_former_partition_after_compaction(create_deployment, run_cli):
    deployment = create_deployment(2)
    topic = deployment.cluster.ensure_topic(deployment.kafka_settings.predictions_topic, 1, is_compacted=True)
    deployment.send_raw_records([(0, b"", None)] * 600, topic.name)  # Compaction removes these.
    run_worker_to_completion(deployment, create_events(0))
    compact_until(deployment, lambda: len(deployment.read_records(topic.name)) < 100, "compaction")
    deployment.cluster.ensure_partition_count(topic.name, 2)
    worker = deployment.start_worker().wait_until_ready()
    assert run_cli("forget", *USERS, *deployment.kafka_flags).exit_code == 0
    assert worker.stop() == 0
    assert not any(look_up_predictions(deployment, USERS).values())


@parametrize_kafka_clients
def test_worker_that_takes_over_sends_tombstones_to_partitions_added_since_its_start(create_deployment, run_cli):
    deployment = create_deployment(2)
    deployment.send_messages(create_events(0))
    survivor = deployment.start_worker()
    deployment.wait_until_consumed(survivor)
    deployment.cluster.ensure_partition_count(deployment.kafka_settings.predictions_topic, 5)
    new_worker = deployment.start_worker()
    deployment.wait_for_rebalance(survivor, new_worker)
    deployment.send_messages(create_events(600))
    deployment.wait_until_consumed(new_worker)
    assert max(partition for partition, _ in deployment.read_records(deployment.kafka_settings.predictions_topic)) >= 2
    assert new_worker.stop() == 0
    assert run_cli("forget", *USERS, *deployment.kafka_flags).exit_code == 0
    assert not any(look_up_predictions(deployment, USERS).values())
    assert survivor.stop() == 0


@parametrize_kafka_clients
def test_producer_sends_to_partition_added_after_its_first_record(create_deployment):
    deployment = create_deployment()
    topic = deployment.cluster.ensure_topic(deployment.kafka_settings.predictions_topic, 1)
    producer = deployment.cluster.create_producer()
    for partition in range(2):
        deployment.cluster.ensure_partition_count(topic.name, partition + 1)
        producer.send(topic.name, partition, b"key", b"value")
        assert producer.flush(60)
    assert sorted(partition for partition, _ in deployment.read_records(topic.name)) == [0, 1]


def test_one_rejected_config_does_not_block_others(create_deployment, caplog):
    deployment = create_deployment()
    topic = deployment.cluster.ensure_topic(deployment.kafka_settings.predictions_topic, 1, is_compacted=True)
    # The broker rejects a max.compaction.lag.ms below this minimum.
    deployment.cluster.alter_topic_configs(topic.name, {"min.compaction.lag.ms": 10**9})
    limits = retention.get_predictions_topic_limits(8000)
    retention.enforce_max_configs(deployment.cluster, topic.name, limits)
    configs = deployment.cluster.get_topic_configs(topic.name, list(limits))
    assert [key for key, limit in limits.items() if int(configs[key]) != limit] == ["max.compaction.lag.ms"]
    assert "--add-config max.compaction.lag.ms=1000000" in caplog.text
