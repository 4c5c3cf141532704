"""Every override and use of kafka-python's private API.

No other module touches the library's internals. They can change in any release, so the dependency is pinned, and each
public name here has a contract test that needs no broker. Run those tests first when you upgrade kafka-python.
"""

# The stubs that pyright ships are for kafka-python 2.
# pyright: reportAttributeAccessIssue=false

import io
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from kafka.consumer.fetcher import Fetcher
from kafka.record.default_records import DefaultRecord, DefaultRecordBatch
from kafka.record.util import decode_varint

from .decompression import CHUNK_BYTES, CODECS, read_encoded_varint, read_key_or_value, read_varint, skip_bytes
from .protocols import MAX_POLL_BYTES, MAX_POLL_RECORDS

_MIN_POLL_WAIT_SECONDS = 0.05
_BYTES_PER_RECORD_SLOT = MAX_POLL_BYTES // MAX_POLL_RECORDS
_SENDER_JOIN_TIMEOUT_SECONDS = 1


# Admin client


def send_request(admin: Any, request: Any, node_id: int | str, timeout_ms: int | None = None) -> Any:
    """Send `request` through `admin` to the broker `node_id`, and wait up to `timeout_ms` for the response."""
    return admin._manager.run(admin._manager.send, request, node_id, timeout_ms)


def find_coordinator_id(admin: Any, group: str) -> int:
    """Return the node id of the coordinator of `group`, from the cache of `admin` if it is there."""
    return admin._manager.run(admin._find_coordinator_id, group)


def invalidate_coordinators_and_controller(admin: Any) -> None:
    """Clear the group coordinators and the controller that `admin` has cached. It never does so after an error."""
    admin._manager.cluster._coordinators.clear()
    admin._controller_id = None


def get_broker_ids(admin: Any) -> list[int | str]:
    """Return the node ids of the brokers in the cached metadata of `admin`."""
    return [broker.node_id for broker in admin._manager.cluster.brokers()]


def get_bootstrap_ids(admin: Any) -> list[int | str]:
    """Return the node ids under which `admin` addresses its bootstrap servers."""
    return [broker.node_id for broker in admin._manager.cluster.bootstrap_brokers()]


def find_least_loaded_node_id(admin: Any) -> int | str | None:
    """Return the node to which `admin` would send a request that any broker can answer."""
    return admin._manager.run(admin._manager.least_loaded_node)


def update_cluster_metadata(admin: Any, response: Any) -> None:
    """Replace the cached metadata of `admin` with the metadata `response`."""
    admin._manager.run(admin._manager.cluster.update_metadata, response)


def parse_offset_fetch_response(admin: Any, response: Any, group: str) -> dict[Any, Any]:
    """Return the offsets of `group` in `response`, by `TopicPartition`. Raises the response's error, if it has one."""
    return admin._list_group_offsets_process_response(response, group)[group]


def get_max_api_version(admin: Any, api_key: int) -> int:
    """Return the highest version of `api_key` that the broker of `admin` supports, or 0 if it supports none.

    The public `api_versions` method raises if the broker has an API key that is newer than the library.
    """
    return admin._manager.broker_version_data.api_versions.get(api_key, (0, 0))[1]


# Group membership


def patch_coordinator(consumer: Any) -> None:
    """Work around three defects in the group coordinator of `consumer`."""
    coordinator = consumer._coordinator
    original_time_to_next_poll = coordinator.time_to_next_poll
    original_need_rejoin = coordinator.need_rejoin
    original_reset_generation = coordinator.reset_generation

    def time_to_next_poll() -> float:
        # While a heartbeat is unanswered, the next one is overdue. The library's poll then busy-loops, and leaks
        # memory in each iteration.
        return max(original_time_to_next_poll(), _MIN_POLL_WAIT_SECONDS)

    def need_rejoin() -> bool:
        # A rejoin for changed metadata clears the condition that triggered it. If it completed between two polls,
        # the library would never process its result, and heartbeats would stay disabled.
        return coordinator.rejoining or original_need_rejoin()

    def reset_generation(member_id: str = "") -> None:
        # An expelled member would still claim its previous partitions when it rejoins, and could be assigned them
        # while their new owner is still committing.
        if member_id != coordinator._generation.member_id:
            for assignor in coordinator._assignors.values():
                assignor.member_assignment = None
        original_reset_generation(member_id)

    coordinator.time_to_next_poll = time_to_next_poll
    coordinator.need_rejoin = need_rejoin
    coordinator.reset_generation = reset_generation


def is_rejoining(consumer: Any) -> bool:
    """Return whether `consumer` has started a join whose result it has not yet processed."""
    return consumer._coordinator.rejoining


# Fetching


class _StreamingRecordBatch(DefaultRecordBatch):
    """A compressed batch that is decompressed one record at a time."""

    __slots__ = ()

    def __iter__(self) -> Iterator[Any]:  # pyright: ignore[reportIncompatibleMethodOverride]
        compressed = io.BytesIO(self._buffer[self._pos :])
        stream = io.BufferedReader(CODECS[self.compression_type].open_stream(compressed), CHUNK_BYTES)
        for _ in range(self.records_count):
            length_prefix = read_encoded_varint(stream)
            record_size = decode_varint(length_prefix)[0]
            if record_size > CHUNK_BYTES:
                yield self._read_large_record(stream, record_size)
            else:
                self._buffer = length_prefix + stream.read(record_size)
                self._pos = 0
                yield self._read_msg()

    def _read_large_record(self, stream: io.BufferedReader, record_size: int) -> Any:
        """Read a record without its headers, truncating an oversized key or value."""
        end_position = stream.tell() + record_size
        stream.read(1)  # The record's attributes are unused.
        timestamp = self.first_timestamp + read_varint(stream)
        offset = self.base_offset + read_varint(stream)
        if self.timestamp_type == self.LOG_APPEND_TIME:
            timestamp = self.max_timestamp
        key = read_key_or_value(stream)
        value = read_key_or_value(stream)
        skip_bytes(stream, end_position - stream.tell())
        return DefaultRecord(record_size, offset, timestamp, self.timestamp_type, key, value, [])


class _BoundedBatchReader:
    """Wraps a fetch response's `batches`, and streams each one that could decompress to over `MAX_POLL_BYTES`."""

    def __init__(self, batches: Any) -> None:
        self._read_next_batch = batches.next_batch

    def next_batch(self) -> Any:
        batch = self._read_next_batch()
        if isinstance(batch, DefaultRecordBatch):
            codec = CODECS.get(batch.compression_type)
            if codec and batch.size_in_bytes * codec.max_compression_ratio > MAX_POLL_BYTES:
                batch.__class__ = _StreamingRecordBatch
        return batch


class _BoundedPartitionRecords(Fetcher.PartitionRecords):
    """One partition's fetched records, which are returned in portions of bounded size."""

    def __init__(self, fetch_offset: int, topic_partition: Any, batches: Any, **options: Any) -> None:
        super().__init__(fetch_offset, topic_partition, _BoundedBatchReader(batches), **options)

    def _contains_abort_marker(self, batch: Any) -> bool:
        """Compaction can leave a control batch with no record (KAFKA-7467), on which the base method raises."""
        return batch.is_control_batch and batch.records_count > 0 and super()._contains_abort_marker(batch)

    def take(self, n: Any = None) -> list[Any]:
        """Return up to `n` records, stopping early once they have used the byte budget of `n` record slots."""
        self._maybe_raise_next_inline_exception()
        records = []
        max_bytes_read = self.bytes_read + n * _BYTES_PER_RECORD_SLOT
        try:
            for record in itertools.islice(self.record_iterator or (), n):
                records.append(record)
                if self.bytes_read >= max_bytes_read:
                    break
        except Exception as error:
            if not records:
                raise
            self._next_inline_exception = error  # The next call raises it, after the preceding records are returned.
        return records


def patch_fetcher(consumer: Any) -> None:
    """Limit each poll of `consumer` to about `MAX_POLL_BYTES`, and let it read past empty control batches.

    The library decompresses whole batches and limits a poll only by its record count. Here a large record uses
    several of the poll's `MAX_POLL_RECORDS` slots.
    """
    fetcher = consumer._fetcher
    original_append = fetcher._append

    def append_and_count_slots(
        drained: Any, partition_records: _BoundedPartitionRecords, max_records: int, update_offsets: bool
    ) -> int:
        previous_bytes_read = partition_records.bytes_read
        record_count = original_append(drained, partition_records, max_records, update_offsets)
        return max(record_count, (partition_records.bytes_read - previous_bytes_read) // _BYTES_PER_RECORD_SLOT)

    fetcher.PartitionRecords = _BoundedPartitionRecords
    fetcher._append = append_and_count_slots


# Producing


def request_metadata_update(producer: Any) -> None:
    """Make `producer` refresh its metadata now, in the background."""
    producer._metadata.request_update()
    producer._sender.wakeup()


def stop_sender(producer: Any) -> None:
    """Stop the sender thread of `producer` without waiting for its pending requests."""
    producer._sender.force_close()
    producer._sender.join(_SENDER_JOIN_TIMEOUT_SECONDS)


class TransactionManager:
    """The transaction requests of `producer`, with timeouts. The library's public methods wait indefinitely.

    A method with a `timeout` returns whether its request completed within that many seconds, and raises `KafkaError`
    if the request failed.
    """

    def __init__(self, producer: Any) -> None:
        self._producer = producer
        self._manager = producer._transaction_manager

    @property
    def last_error(self) -> Exception | None:
        """The error that put the producer in a failed state. Later errors are only its consequences."""
        return self._manager.last_error

    def init_transactions(self, timeout: float) -> bool:
        """Obtain a producer id and epoch."""
        return self._wait_for_result(self._manager.initialize_transactions(), timeout)

    def begin_transaction(self) -> None:
        """Begin a transaction. This sends no request."""
        self._manager.begin_transaction()

    def send_offsets(self, offsets: Mapping[Any, Any], group_metadata: object, timeout: float) -> bool:
        """Add `offsets` to the transaction, for the member or the group name in `group_metadata`."""
        return self._wait_for_result(self._manager.send_offsets_to_transaction(offsets, group_metadata), timeout)

    def commit_transaction(self, timeout: float) -> bool:
        """Commit the open transaction."""
        return self._wait_for_result(self._manager.begin_commit(), timeout)

    def abort_transaction(self, timeout: float) -> bool:
        """Abort the open transaction."""
        return self._wait_for_result(self._manager.begin_abort(), timeout)

    def _wait_for_result(self, result: Any, timeout: float) -> bool:
        self._producer._sender.wakeup()
        return bool(result.wait(timeout * 1000))
