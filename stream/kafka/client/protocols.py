"""The consumer and producer interfaces that each client adapter implements, and the limits that they share."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from ...errors import NextappError

CLIENT_MODULES = {"kafka-python": "kafka_python", "confluent": "confluent"}
"""The adapter module for each value of the `client` setting."""
MAX_POLL_RECORDS = 4096
MAX_POLL_BYTES = 2**23
"""The approximate limit on one poll's decompressed size. A larger key or value may be truncated, keeping its `len`."""
MAX_REQUEST_BYTES = 1_000_000
"""Azure Event Hubs closes the connection on a request of more than 1,046,528 bytes."""
MAX_CONNECTION_IDLE_MS = 180_000
"""Azure Event Hubs closes a connection that has been idle for 240 s."""

RecordHeaders = list[tuple[str, bytes]] | None
ConsumerGroupMetadata = object
"""A consumer's member id and generation, in the representation that the same library's producer accepts."""


class ConsumerRecord(Protocol):
    """A consumed record. Its `timestamp` is in epoch milliseconds."""

    @property
    def offset(self) -> int: ...
    @property
    def timestamp(self) -> int: ...
    @property
    def key(self) -> bytes | None: ...
    @property
    def value(self) -> bytes | None: ...
    @property
    def headers(self) -> RecordHeaders: ...


def get_timestamp_seconds(record: ConsumerRecord) -> float:
    """Return the timestamp of `record` in epoch seconds.

    A record without a timestamp gives infinity, so that its event's time is never judged to be in the future.
    """
    return record.timestamp / 1000 if record.timestamp > 0 else math.inf


class OffsetCommit(NamedTuple):
    """The next `offset` to consume from a partition, and the `metadata` that is committed with it."""

    offset: int
    metadata: str = ""


class PollResult(NamedTuple):
    """The records and assignment changes of one poll.

    Attributes
    ----------
    records
        The records, by partition.
    revoked
        The partitions that were revoked since the previous poll.
    assigned
        The partitions that were assigned since the previous poll. They return no records until `start_partition` is
        called. A partition can be in both `revoked` and `assigned`.
    revoked_group_metadata
        The last group metadata under which no other member owned the revoked partitions.
    """

    records: Mapping[int, Sequence[ConsumerRecord]]
    revoked: set[int]
    assigned: set[int]
    revoked_group_metadata: ConsumerGroupMetadata | None = None


class OffsetOutOfRangeError(NextappError):
    """The topic no longer has the requested offset."""


class TransactionAbortedError(NextappError):
    """A transaction failed for a reason that may be transient. Its producer must be replaced."""


def create_transactional_id_denied_error(transactional_id: str) -> NextappError:
    """Return the error for a missing ACL on `transactional_id`."""
    return NextappError(
        f"Kafka denied access to the transactional id {transactional_id}: grant Write on the transactional ids that "
        "start with the group's name, or pass --unfenced"
    )


class Consumer(Protocol):
    """A consumer of one topic: a group member, or without a group, a reader of the partitions that are started."""

    @property
    def is_group_member(self) -> bool:
        """Whether the consumer has joined its group."""
        ...

    def get_group_metadata(self) -> ConsumerGroupMetadata | None:
        """Return metadata that proves ownership of the partitions that `poll` has assigned and not revoked.

        Returns None if the consumer currently has no such metadata.
        """

    def poll(self, timeout: float) -> PollResult:
        """Wait up to `timeout` seconds for records, and return them with any assignment changes."""
        ...

    def start_partition(self, partition: int, offset: int) -> None:
        """Consume `partition` from `offset`, even if it is already started."""

    def set_paused(self, partition: int, paused: bool) -> None:
        """Pause fetching from `partition`, or resume it if `paused` is False."""

    def get_position(self, partition: int) -> int | None:
        """Return the offset that follows the polled records and transaction markers of `partition`, if known."""

    def get_high_watermark(self, partition: int) -> int | None:
        """Return the end offset of `partition` from the latest fetch response, if there was one."""

    def commit_offsets(self, commits: Mapping[int, OffsetCommit]) -> bool:
        """Commit `commits`, which are keyed by partition.

        Returns False if the group is rebalancing or the broker is unavailable. A later commit supersedes a failed one.
        """
        ...

    def close(self) -> None:
        """Leave the group without committing, and close the connections."""


class Producer(Protocol):
    """An idempotent producer that preserves the order of records in each partition."""

    @property
    def unacknowledged_count(self) -> int:
        """The number of records that were sent and are not known to be acknowledged."""
        ...

    def send(
        self, topic: str, partition: int, key: bytes | None, value: bytes | None, headers: RecordHeaders = None
    ) -> None:
        """Queue a record with `key`, `value` and `headers` for `partition` of `topic`."""

    def flush(self, timeout: float) -> bool:
        """Wait up to `timeout` seconds, and return whether all records are acknowledged. Raises if any failed."""
        ...

    def close(self) -> None:
        """Close the producer. Unacknowledged records may be discarded."""


class TransactionalProducer(Producer, Protocol):
    """A producer whose transaction begins with its first record or offsets.

    Every method except `close` may raise `TransactionAbortedError`. Each `timeout` is in seconds.
    """

    def init_transactions(self, timeout: float) -> None:
        """Fence any earlier producer with this transactional id, and abort its open transaction."""

    def send_offsets_to_transaction(
        self, topic: str, commits: Mapping[int, OffsetCommit], group_metadata: ConsumerGroupMetadata, timeout: float
    ) -> None:
        """Add `commits` for `topic` to the transaction, on behalf of the member that `group_metadata` identifies."""

    def commit_transaction(self, timeout: float) -> None:
        """Commit the open transaction, if there is one. Call `flush` first."""
