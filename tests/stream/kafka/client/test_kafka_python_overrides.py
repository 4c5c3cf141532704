"""Contract tests for the private API of kafka-python. They use real client objects and no broker."""

import ast
import collections
import contextlib
import socket
from unittest import mock

import kafka
import pytest
from kafka import errors
from kafka.consumer.fetcher import Fetcher
from kafka.coordinator.assignors.cooperative_sticky import CooperativeStickyAssignor
from kafka.net.manager import KafkaConnectionManager
from kafka.protocol.api_key import ApiKey
from kafka.protocol.consumer import OffsetFetchResponse
from kafka.protocol.metadata import FindCoordinatorResponse, MetadataResponse
from kafka.record.default_records import DefaultRecordBatchBuilder
from kafka.record.memory_records import MemoryRecords
from nextapp.stream.kafka.client import kafka_python_overrides as overrides
from nextapp.stream.kafka.client.decompression import CHUNK_BYTES, CODECS
from nextapp.stream.kafka.client.protocols import MAX_POLL_BYTES, MAX_POLL_RECORDS
from support.commands import REPOSITORY_ROOT

TOPIC_PARTITION = kafka.TopicPartition("events", 0)
GZIP = 1


@pytest.fixture
def port():
    """A loopback port that is reserved for the test and refuses connections."""
    with socket.socket() as reserved_socket:
        reserved_socket.bind(("127.0.0.1", 0))
        yield reserved_socket.getsockname()[1]


@pytest.fixture
def config(port):
    with mock.patch.object(KafkaConnectionManager, "bootstrap"):
        yield {"bootstrap_servers": f"127.0.0.1:{port}", "api_version": (3, 0)}


@pytest.fixture
def admin(config):
    with contextlib.closing(kafka.KafkaAdminClient(**config)) as admin:
        yield admin


@pytest.fixture
def consumer(config):
    consumer = kafka.KafkaConsumer(
        **config, group_id="group", enable_auto_commit=False, partition_assignment_strategy=[CooperativeStickyAssignor]
    )
    yield consumer
    consumer.close(autocommit=False, timeout_ms=100)


@pytest.fixture
def producer(config):
    producer = kafka.KafkaProducer(**config, transactional_id="transaction")
    yield producer
    overrides.stop_sender(producer)
    with contextlib.suppress(errors.KafkaTimeoutError):
        producer.close(timeout=0)


def round_trip(response, version):
    """Return `response` as the client would decode it from the wire."""
    return type(response).decode(response.encode(version=version), version=version)


def add_broker(admin, node_id, port):
    broker = MetadataResponse.MetadataResponseBroker(node_id=node_id, host="127.0.0.1", port=port, rack=None)
    response = MetadataResponse(brokers=[broker], controller_id=node_id, topics=[])
    overrides.update_cluster_metadata(admin, round_trip(response, 8))


def stub_coordinator_lookup(admin, node_id, port):
    coordinator = FindCoordinatorResponse.Coordinator(key="group", node_id=node_id, host="127.0.0.1", port=port)
    response = round_trip(FindCoordinatorResponse(coordinators=[coordinator]), 4)
    return mock.patch.object(admin._manager, "send", mock.AsyncMock(return_value=response))


def test_send_request_passes_node_and_timeout(admin):
    with mock.patch.object(admin._manager, "send", autospec=True, return_value="response") as send:
        assert overrides.send_request(admin, "request", 7, 500) == "response"
    send.assert_called_once_with("request", node_id=7, request_timeout_ms=500)


def test_coordinator_is_cached_until_invalidated(admin, port):
    with stub_coordinator_lookup(admin, 1, port):
        first_id = overrides.find_coordinator_id(admin, "group")
    with stub_coordinator_lookup(admin, 2, port):
        assert overrides.find_coordinator_id(admin, "group") == first_id
        overrides.invalidate_coordinators_and_controller(admin)
        assert overrides.find_coordinator_id(admin, "group") != first_id


def test_invalidation_clears_controller(admin):
    assert hasattr(admin, "_controller_id")
    admin._controller_id = 1
    overrides.invalidate_coordinators_and_controller(admin)
    assert admin._controller_id is None


def test_metadata_update_replaces_brokers(admin, port):
    add_broker(admin, 1, port)
    add_broker(admin, 2, port)
    assert overrides.get_broker_ids(admin) == [2]


def test_bootstrap_ids_survive_metadata_update(admin, port):
    add_broker(admin, 1, port)
    (node_id,) = overrides.get_bootstrap_ids(admin)
    assert admin._manager.cluster.broker_metadata(node_id).port == port


def test_least_loaded_node_is_a_known_broker(admin, port):
    add_broker(admin, 5, port)
    assert overrides.find_least_loaded_node_id(admin) == 5


def build_offset_fetch_response(error_code):
    group_type = OffsetFetchResponse.OffsetFetchResponseGroup
    topic_type = group_type.OffsetFetchResponseTopics
    partition = topic_type.OffsetFetchResponsePartitions(
        partition_index=0, committed_offset=42, metadata="{}", error_code=error_code
    )
    group = group_type(group_id="group", topics=[topic_type(name="events", partitions=[partition])])
    return round_trip(OffsetFetchResponse(groups=[group]), 8)


def test_offset_fetch_response_is_parsed(admin):
    offsets = overrides.parse_offset_fetch_response(admin, build_offset_fetch_response(0), "group")
    assert offsets[TOPIC_PARTITION][:2] == (42, "{}")


def test_unstable_offset_raises_retriable_error(admin):
    response = build_offset_fetch_response(errors.UnstableOffsetCommitError.errno)
    with pytest.raises(errors.RetriableError):
        overrides.parse_offset_fetch_response(admin, response, "group")


def test_max_api_version_is_zero_for_unknown_key(admin):
    assert overrides.get_max_api_version(admin, ApiKey.TxnOffsetCommit) == 3
    assert overrides.get_max_api_version(admin, 9999) == 0


def test_overdue_heartbeat_does_not_give_zero_poll_wait(consumer):
    coordinator = consumer._coordinator
    with mock.patch.object(coordinator, "time_to_next_heartbeat", return_value=0):
        assert coordinator.time_to_next_poll() == 0
        overrides.patch_coordinator(consumer)
        assert coordinator.time_to_next_poll() > 0


def test_unprocessed_join_needs_rejoin(consumer):
    coordinator = consumer._coordinator
    assert not overrides.is_rejoining(consumer)
    coordinator.rejoining = True
    assert overrides.is_rejoining(consumer)
    assert not coordinator.need_rejoin()
    overrides.patch_coordinator(consumer)
    assert coordinator.need_rejoin()


@pytest.mark.parametrize(("member_id", "is_claim_retained"), [("member", True), ("", False)])
def test_partition_claim_is_dropped_with_member_id(consumer, member_id, is_claim_retained):
    coordinator = consumer._coordinator
    overrides.patch_coordinator(consumer)
    coordinator.reset_generation("member")
    (assignor,) = coordinator._assignors.values()
    assignor.on_assignment(mock.Mock(partitions=lambda: [TOPIC_PARTITION]), 1)
    coordinator.reset_generation(member_id)
    assert bool(assignor.metadata({"events"}).owned_partitions) == is_claim_retained


def build_partition_records(consumer, values, compression_type):
    builder = DefaultRecordBatchBuilder(2, compression_type, False, -1, -1, -1, batch_size=2**30)
    for offset, value in enumerate(values):
        builder.append(offset, 1000 + offset, b"key", value, [])
    overrides.patch_fetcher(consumer)
    return consumer._fetcher.PartitionRecords(0, TOPIC_PARTITION, MemoryRecords(bytes(builder.build())))


@pytest.mark.parametrize("compression_type", CODECS)
def test_oversized_value_is_truncated_and_adjacent_records_are_intact(consumer, compression_type):
    values = [b"first", bytes(MAX_POLL_BYTES + 1), b"x" * (CHUNK_BYTES + 1), None]
    partition_records = build_partition_records(consumer, values, compression_type)
    records = partition_records.take(MAX_POLL_RECORDS) + partition_records.take(MAX_POLL_RECORDS)
    assert [(record.offset, record.timestamp) for record in records] == [(index, 1000 + index) for index in range(4)]
    assert [record.value for record in records] == [values[0], bytes(CHUNK_BYTES), values[2], None]
    assert len(records[1].value) == MAX_POLL_BYTES + 1


def test_large_records_use_up_the_poll_record_limit(consumer):
    partition_records = build_partition_records(consumer, [bytes(MAX_POLL_BYTES // 4)] * 6, GZIP)
    consumer.assign([TOPIC_PARTITION])
    consumer.seek(TOPIC_PARTITION, 0)
    drained = collections.defaultdict(list)
    assert consumer._fetcher._append(drained, partition_records, MAX_POLL_RECORDS, True) >= MAX_POLL_RECORDS
    assert len(drained[TOPIC_PARTITION]) == 4


def test_decode_error_is_raised_after_preceding_records(consumer):
    def generate_records():
        yield "record"
        raise errors.CorruptRecordError

    partition_records = build_partition_records(consumer, [b"value"], GZIP)
    partition_records.record_iterator = generate_records()
    assert partition_records.take(10) == ["record"]
    with pytest.raises(errors.CorruptRecordError):
        partition_records.take(10)


def test_empty_control_batch_is_not_an_abort_marker(consumer):
    class EmptyControlBatch:
        is_control_batch = True
        records_count = 0

        def __iter__(self):
            return self

        def __next__(self):
            raise StopIteration

    partition_records = build_partition_records(consumer, [b"value"], GZIP)
    assert not partition_records._contains_abort_marker(EmptyControlBatch())
    with pytest.raises(StopIteration):  # The override is obsolete once the library stops raising.
        Fetcher.PartitionRecords._contains_abort_marker(partition_records, EmptyControlBatch())


def test_metadata_update_is_requested_and_sender_is_woken(producer):
    overrides.stop_sender(producer)
    with (
        mock.patch.object(producer._metadata, "request_update", autospec=True) as request_update,
        mock.patch.object(producer._sender, "wakeup", autospec=True) as wakeup,
    ):
        overrides.request_metadata_update(producer)
    request_update.assert_called_once_with()
    wakeup.assert_called_once_with()


def test_sender_stops_with_pending_request(producer):
    overrides.TransactionManager(producer).init_transactions(0.01)
    overrides.stop_sender(producer)
    producer._sender.join(60)
    assert not producer._sender.is_alive()


def test_init_transactions_returns_false_on_timeout(producer):
    assert not overrides.TransactionManager(producer).init_transactions(0.01)


@pytest.fixture
def open_transaction(producer):
    """A transaction manager that has a producer id and an open transaction, and whose requests are never sent."""
    overrides.stop_sender(producer)
    manager = overrides.TransactionManager(producer)
    manager.init_transactions(0.001)
    internal_manager = producer._transaction_manager
    internal_manager._transition_to(type(internal_manager._current_state).READY)
    manager.begin_transaction()
    return manager


def test_send_offsets_returns_false_on_timeout(open_transaction):
    assert not open_transaction.send_offsets({TOPIC_PARTITION: kafka.OffsetAndMetadata(1, "")}, "group", 0.01)


def test_commit_returns_false_on_timeout(open_transaction):
    assert not open_transaction.commit_transaction(0.01)


def test_abort_returns_false_on_timeout(open_transaction):
    assert not open_transaction.abort_transaction(0.01)


def test_last_error_is_the_cause_of_later_failures(producer, open_transaction):
    cause = errors.ProducerFencedError()
    producer._transaction_manager.transition_to_fatal_error(cause)
    with pytest.raises(errors.KafkaError):
        open_transaction.commit_transaction(0.01)
    assert open_transaction.last_error is cause


def test_no_other_module_reads_private_attributes_of_a_client():
    violations = []
    for path in (REPOSITORY_ROOT / "stream/kafka").rglob("*.py"):
        if path.stem == "kafka_python_overrides":
            continue
        for node in ast.walk(ast.parse(path.read_text())):
            if not isinstance(node, ast.Attribute) or not node.attr.startswith("_"):
                continue
            if ast.unparse(node.value).endswith(("admin", "_client", "consumer", "producer")):
                violations.append(f"{path.name}:{node.lineno}")
    assert violations == []
