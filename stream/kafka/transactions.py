"""Committing output records with their input offsets: atomically, or with `--unfenced`, one after the other.

A transaction carries the worker's consumer group metadata. The broker rejects a transaction from a worker that has
been replaced, and the successor waits for any that the broker has accepted
(`KafkaCluster.get_stable_committed_offsets`). So no commit of the previous owner can follow the successor's start.
"""

import contextlib
import logging
import math
import secrets
import time
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import NamedTuple, Protocol

from ..errors import NextappError
from .client import kafka_python
from .client.cluster import KafkaCluster
from .client.protocols import (
    Consumer,
    ConsumerGroupMetadata,
    OffsetCommit,
    Producer,
    RecordHeaders,
    TransactionAbortedError,
    TransactionalProducer,
)

_REQUEST_TIMEOUT_SECONDS = 5.0
_RESEND_BACKOFF_SECONDS = 1.0
_MAX_TRANSACTION_TIMEOUT_SECONDS = 60.0
_OFFLINE_REQUEST_TIMEOUT_SECONDS = 60.0
_OFFLINE_TRANSACTION_TIMEOUT_SECONDS = 600.0
_MAX_RESEND_BYTES = 2**26
_RECORD_OVERHEAD_BYTES = 200
_PRODUCER_COUNT = 2
_SendArguments = tuple[str, int, bytes | None, bytes | None, RecordHeaders]
logger = logging.getLogger(__name__)


class Committer(Producer, Protocol):
    """A worker's producer, which also commits offsets. Its `flush` also waits for a commit that is in flight."""

    @property
    def pending_since(self) -> float:
        """The monotonic time since which records have been waiting for a call of `commit`, or infinity."""
        ...

    @property
    def is_commit_in_flight(self) -> bool:
        """Whether a commit has started and not finished."""
        ...

    @property
    def is_fully_committed(self) -> bool:
        """Whether every record that was sent is committed."""
        ...

    @property
    def has_lost_records(self) -> bool:
        """Whether the uncommitted records cannot be sent again. The caller must then call `discard_uncommitted`."""
        ...

    def commit(self, commits: Mapping[int, OffsetCommit], group_metadata: ConsumerGroupMetadata | None) -> None:
        """Commit the sent records and `commits`, as the member that `group_metadata` identifies.

        Call `flush` first, and include every active partition in `commits`. A later commit supersedes a failed one.
        """

    def discard_uncommitted(self) -> None:
        """Drop the uncommitted records. Call `flush` first, and also drop the state that produced them."""


class _DelegatingProducer:
    """Forwards the sending methods of `Producer` to `_producer`."""

    _producer: Producer

    @property
    def unacknowledged_count(self) -> int:
        return self._producer.unacknowledged_count

    def send(
        self, topic: str, partition: int, key: bytes | None, value: bytes | None, headers: RecordHeaders = None
    ) -> None:
        self._producer.send(topic, partition, key, value, headers)

    def flush(self, timeout: float) -> bool:
        return self._producer.flush(timeout)


class AtLeastOnceCommitter(_DelegatingProducer):
    """A `Committer` without transactions. Records go through `producer`, and offsets through `consumer`."""

    pending_since = math.inf
    is_commit_in_flight = False
    is_fully_committed = True
    has_lost_records = False

    def __init__(self, producer: Producer, consumer: Consumer) -> None:
        self._producer = producer
        self._consumer = consumer
        self._last_commits: Mapping[int, OffsetCommit] = {}

    def commit(self, commits: Mapping[int, OffsetCommit], group_metadata: ConsumerGroupMetadata | None) -> None:
        """Commit those of `commits` that have changed. `group_metadata` is unused."""
        changed = {
            partition: commit for partition, commit in commits.items() if commit != self._last_commits.get(partition)
        }
        if not changed or self._consumer.commit_offsets(changed):
            self._last_commits = commits

    def discard_uncommitted(self) -> None:
        """Do nothing, as a record is visible once it is acknowledged."""

    def close(self) -> None:
        """Do nothing, as the cluster closes the producer and the consumer."""


class _UnknownCommitOutcomeError(TransactionAbortedError):
    """The commit request failed, but the broker may have committed the transaction."""


class _InFlightCommit(NamedTuple):
    future: Future[None]
    records: list[_SendArguments]


def _build_transactions_unavailable_error(cause: TransactionAbortedError) -> NextappError:
    return NextappError(f"can't start a Kafka transaction ({cause}). If the cluster has none, pass --unfenced")


class TransactionalCommitter:
    """A `Committer` that uses transactions on `cluster`, for the offsets of `group` on `topic`.

    Two producers alternate, so that records flow through one while a background thread commits the other's.
    A transaction's records are acknowledged before the next transaction's are sent, and are committed before those
    are. They stay in memory until they are committed. After a failure, new producers with the same transactional ids
    abort the open transactions, and send the records again.
    """

    def __init__(self, cluster: KafkaCluster, group: str, topic: str) -> None:
        self._cluster = cluster
        self._topic = topic
        self._transactional_id_prefix = f"{group}-{secrets.token_hex(8)}"
        self._executor = ThreadPoolExecutor(_PRODUCER_COUNT, "commit")
        self._producers: list[TransactionalProducer] = []  # The first is active. The list is empty after a failure.
        self._pending_records: list[_SendArguments] = []
        self._pending_bytes = 0
        self.pending_since = math.inf
        self._in_flight_commit: _InFlightCommit | None = None
        self._last_commits: Mapping[int, OffsetCommit] = {}
        self._last_attempted_group_metadata: ConsumerGroupMetadata | None = None
        self._next_resend_time = 0.0
        self._is_outcome_unknown = False
        cluster.require_transaction_support()
        try:
            self._recreate_producers(2 * cluster.settings.connect_timeout)
        except TransactionAbortedError as error:
            raise _build_transactions_unavailable_error(error) from None

    @property
    def is_commit_in_flight(self) -> bool:
        return not self._finish_in_flight_commit(0)

    @property
    def is_fully_committed(self) -> bool:
        return not (self.is_commit_in_flight or self._pending_records)

    @property
    def has_lost_records(self) -> bool:
        return self._is_outcome_unknown or (not self._producers and self._pending_bytes > _MAX_RESEND_BYTES)

    @property
    def unacknowledged_count(self) -> int:
        return self._producers[0].unacknowledged_count if self._producers else 0

    def send(
        self, topic: str, partition: int, key: bytes | None, value: bytes | None, headers: RecordHeaders = None
    ) -> None:
        """Add a record to the current transaction. After a failure, it is only buffered for the resend."""
        if not self._pending_records:
            self.pending_since = time.monotonic()
        self._pending_records.append((topic, partition, key, value, headers))
        self._pending_bytes += len(value or b"") + _RECORD_OVERHEAD_BYTES
        if self._producers:
            try:
                self._producers[0].send(topic, partition, key, value, headers)
            except TransactionAbortedError as error:
                self._handle_failure(error)

    def flush(self, timeout: float) -> bool:
        """Wait up to `timeout` seconds each for the commit in flight and for acknowledgements.

        Returns True once there is nothing to wait for, which includes a failed transaction.
        """
        if not self._finish_in_flight_commit(timeout):
            return False
        if not (self._producers and self._pending_records):
            return True
        try:
            return self._producers[0].flush(timeout)
        except TransactionAbortedError as error:
            self._handle_failure(error)
            return True

    def commit(self, commits: Mapping[int, OffsetCommit], group_metadata: ConsumerGroupMetadata | None) -> None:
        """Start committing the pending records and `commits` in the background, unless `group_metadata` is None."""
        if not self._pending_records and (commits == self._last_commits or not commits):
            self._last_commits = commits
            return
        if group_metadata is None or not (self._producers or self._resend_pending_records(group_metadata)):
            self._postpone_commit()
            return
        future = self._executor.submit(self._commit_transaction, self._producers[0], commits, group_metadata)
        self._in_flight_commit = _InFlightCommit(future, self._pending_records)
        self._last_commits = commits
        self._last_attempted_group_metadata = group_metadata
        self._clear_pending_records()
        self._producers.reverse()

    def discard_uncommitted(self) -> None:
        """Drop the pending records, and abort the open transactions by replacing the producers."""
        self._clear_pending_records()
        self._last_commits = {}
        self._is_outcome_unknown = False
        with contextlib.suppress(TransactionAbortedError):  # An open transaction then ends by its timeout.
            self._recreate_producers(_REQUEST_TIMEOUT_SECONDS)

    def close(self) -> None:
        """Wait for the commit in flight, abort any later records, and close the producers."""
        with contextlib.suppress(NextappError):
            is_finished = self._finish_in_flight_commit(2 * _REQUEST_TIMEOUT_SECONDS)
            if is_finished and self._producers and self._pending_records:
                self.discard_uncommitted()  # An open transaction would block `read_committed` consumers.
        self._executor.shutdown()
        self._close_producers()

    def _clear_pending_records(self) -> None:
        self._pending_records = []
        self._pending_bytes = 0
        self.pending_since = math.inf

    def _postpone_commit(self) -> None:
        self.pending_since = time.monotonic() if self._pending_records else math.inf

    def _commit_transaction(
        self,
        producer: TransactionalProducer,
        commits: Mapping[int, OffsetCommit],
        group_metadata: ConsumerGroupMetadata,
    ) -> None:
        """Runs on a background thread."""
        if commits:
            producer.send_offsets_to_transaction(self._topic, commits, group_metadata, _REQUEST_TIMEOUT_SECONDS)
        try:
            producer.commit_transaction(_REQUEST_TIMEOUT_SECONDS)
        except TransactionAbortedError as error:
            raise _UnknownCommitOutcomeError(str(error)) from None

    def _finish_in_flight_commit(self, timeout: float) -> bool:
        """Wait up to `timeout` seconds for the commit in flight, and handle its result. Return whether none remains."""
        if not self._in_flight_commit:
            return True
        future, records = self._in_flight_commit
        if not future.done() and not (timeout and wait([future], timeout).done):
            return False
        self._in_flight_commit = None
        try:
            future.result()
        except TransactionAbortedError as error:
            self._is_outcome_unknown = isinstance(error, _UnknownCommitOutcomeError) and bool(records)
            self._pending_records = records + self._pending_records
            self._handle_failure(error)
        return True

    def _handle_failure(self, error: TransactionAbortedError) -> None:
        logger.info("transaction failed error=%s", error)
        self._last_commits = {}
        self._next_resend_time = time.monotonic() + _RESEND_BACKOFF_SECONDS
        self._postpone_commit()
        if self._in_flight_commit:  # It is using one of the producers.
            wait([self._in_flight_commit.future])
        self._close_producers()

    def _resend_pending_records(self, group_metadata: ConsumerGroupMetadata) -> bool:
        """Send the pending records through new producers, and return whether they were acknowledged.

        The backoff after a failure applies only while `group_metadata` is unchanged.
        """
        if self.has_lost_records:
            return False
        if group_metadata == self._last_attempted_group_metadata and time.monotonic() < self._next_resend_time:
            return False
        self._last_attempted_group_metadata = group_metadata
        try:
            self._recreate_producers(_REQUEST_TIMEOUT_SECONDS)
            for record in self._pending_records:
                self._producers[0].send(*record)
            if not self._producers[0].flush(_REQUEST_TIMEOUT_SECONDS):
                raise TransactionAbortedError(f"records were not acknowledged within {_REQUEST_TIMEOUT_SECONDS:g} s")
        except TransactionAbortedError as error:
            self._handle_failure(error)
        return bool(self._producers)

    def _recreate_producers(self, timeout: float) -> None:
        self._close_producers()
        # An open transaction blocks `read_committed` consumers, so that of an unresponsive worker should time out at
        # about the same time as its group session.
        transaction_timeout_seconds = min(self._cluster.settings.session_timeout, _MAX_TRANSACTION_TIMEOUT_SECONDS)
        try:
            for index in range(_PRODUCER_COUNT):
                transactional_id = f"{self._transactional_id_prefix}-{index}"
                self._producers.append(
                    self._cluster.create_transactional_producer(transactional_id, transaction_timeout_seconds)
                )
            futures = [self._executor.submit(producer.init_transactions, timeout) for producer in self._producers]
            wait(futures)  # Both must finish before a failure closes the producers.
            for future in futures:
                future.result()
        except NextappError:
            self._close_producers()
            raise

    def _close_producers(self) -> None:
        while self._producers:
            self._producers.pop().close()


class OfflineCommitter(_DelegatingProducer):
    """The producer of a command that commits on `topic` for `group` while the group's workers are stopped.

    Creating one fences the previous one, so create it before reading the group's commits. Every failure is raised,
    and discards everything since the last `commit`.
    """

    def __init__(self, cluster: KafkaCluster, group: str, topic: str) -> None:
        self._cluster = cluster
        self._group = group
        self._topic = topic
        self._transactional_producer: kafka_python.TransactionalProducer | None = None
        if not cluster.settings.unfenced:
            cluster.require_transaction_support()
            self._transactional_producer = kafka_python.TransactionalProducer(
                cluster.settings, f"{group}-offline", _OFFLINE_TRANSACTION_TIMEOUT_SECONDS
            )
            try:
                self._transactional_producer.init_transactions(2 * cluster.settings.connect_timeout)
            except TransactionAbortedError as error:
                self._transactional_producer.close()
                raise _build_transactions_unavailable_error(error) from None
        self._producer = self._transactional_producer or cluster.create_producer()

    def commit(self, commits: Mapping[int, OffsetCommit]) -> None:
        """Commit the sent records and `commits`. Raises if the group has members."""
        timeout = _OFFLINE_REQUEST_TIMEOUT_SECONDS
        if not self.flush(timeout):
            raise TransactionAbortedError(f"Kafka did not acknowledge the records within {timeout:g} s")
        self._cluster.require_empty_group(self._group)  # The broker does not check this for a transaction.
        if not self._transactional_producer:
            self._cluster.alter_group_offsets(self._group, self._topic, commits)
            return
        if commits:
            self._transactional_producer.send_offsets_to_transaction(self._topic, commits, self._group, timeout)
        self._transactional_producer.commit_transaction(timeout)

    def close(self) -> None:
        """Abort the open transaction, and close the transactional producer."""
        if self._transactional_producer:
            with contextlib.suppress(NextappError):
                self._transactional_producer.abort_transaction(_REQUEST_TIMEOUT_SECONDS)
            self._transactional_producer.close()
