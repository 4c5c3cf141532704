"""The kafka-python implementation of the interfaces in `protocols`, which documents their methods."""

# The stubs that pyright ships are for kafka-python 2.
# pyright: reportAttributeAccessIssue=false, reportArgumentType=false

import contextlib
import math
import time
from collections.abc import Callable, Mapping
from typing import Any

import kafka
import msgspec
from kafka import errors
from kafka.coordinator.assignors.cooperative_sticky import CooperativeStickyAssignor
from kafka.structs import MemberState

from ...errors import NextappError
from ...settings import KafkaSettings
from . import kafka_python_overrides as overrides
from .auth import get_token_provider
from .config import get_client_overrides
from .protocols import (
    MAX_CONNECTION_IDLE_MS,
    MAX_POLL_RECORDS,
    MAX_REQUEST_BYTES,
    ConsumerGroupMetadata,
    OffsetCommit,
    OffsetOutOfRangeError,
    PollResult,
    RecordHeaders,
    TransactionAbortedError,
    create_transactional_id_denied_error,
)
from .retry import call_with_retries

RETRIABLE_CONSUMER_ERRORS = (
    errors.RetriableError,
    errors.CommitFailedError,
    errors.RebalanceInProgressError,
    errors.IllegalGenerationError,
    errors.UnknownMemberIdError,
)
_FATAL_PRODUCER_ERRORS = (
    errors.AuthorizationError,
    errors.InvalidRecordError,
    errors.InvalidTopicError,
    errors.CorruptRecordError,
    errors.MessageSizeTooLargeError,
    errors.RecordListTooLargeError,
    errors.InvalidTimestampError,
)

METADATA_TIMEOUT_SECONDS = 30.0
"""How long a producer waits for a newly added partition to appear in its metadata."""
METADATA_BACKOFF_SECONDS = 0.05
_JOIN_TIMEOUT_SECONDS = 3
_JOIN_POLL_TIMEOUT_MS = 1000
_COMMIT_TIMEOUT_MS = 5000
_CLOSE_TIMEOUT_SECONDS = 3

_CLIENT_CLASSES = (kafka.KafkaAdminClient, kafka.KafkaConsumer, kafka.KafkaProducer)


def _get_config_type(name: str, default: object) -> type:
    if isinstance(default, int | float):
        return type(default)
    return int if name.endswith("_bytes") else str


def _parse_client_overrides(client_class: Any, settings: KafkaSettings) -> dict[str, Any]:
    """Return the `--client-set` properties that `client_class` accepts, as typed keyword arguments."""
    config = {}
    for dotted_name, value in get_client_overrides(settings).items():
        name = dotted_name.replace(".", "_")
        if name in client_class.DEFAULT_CONFIG:
            expected_type = _get_config_type(name, client_class.DEFAULT_CONFIG[name])
            try:
                config[name] = msgspec.convert(value, expected_type, strict=False)
            except ValueError as error:
                raise NextappError(f"--client-set {dotted_name}: {error}") from None
        elif settings.client == "kafka-python" and not any(name in cls.DEFAULT_CONFIG for cls in _CLIENT_CLASSES):
            raise NextappError(f"--client-set: kafka-python has no setting {dotted_name}")
    return config


def create_client(client_class: Any, settings: KafkaSettings, **client_config: Any) -> Any:
    """Create a `client_class` from `settings` and `client_config`. `--client-set` takes precedence over both."""
    common_config = {
        "bootstrap_servers": list(settings.kafka),
        "bootstrap_timeout_ms": int(settings.connect_timeout * 1000),
        "client_id": "nextapp",
        "connections_max_idle_ms": MAX_CONNECTION_IDLE_MS,
        "metadata_max_age_ms": MAX_CONNECTION_IDLE_MS,
        "reconnect_backoff_max_ms": 2000,
        "sasl_mechanism": settings.sasl_mechanism or None,
        "sasl_plain_username": settings.sasl_username or None,
        "sasl_plain_password": settings.sasl_password or None,
        "security_protocol": settings.security_protocol or None,
        "ssl_cafile": settings.ssl_cafile or None,
        "ssl_certfile": settings.ssl_certfile or None,
        "ssl_keyfile": settings.ssl_keyfile or None,
        "ssl_password": settings.ssl_password or None,
    }
    if token_provider := get_token_provider(settings):
        common_config |= {"sasl_mechanism": "OAUTHBEARER", "sasl_oauth_token_provider": token_provider}
    return client_class(**common_config | client_config | _parse_client_overrides(client_class, settings))


def convert_commits(topic: str, commits: Mapping[int, OffsetCommit]) -> dict[Any, Any]:
    """Convert `commits` for the partitions of `topic` to kafka-python's types."""
    return {
        kafka.TopicPartition(topic, partition): kafka.OffsetAndMetadata(*commit)
        for partition, commit in commits.items()
    }


class Consumer(kafka.ConsumerRebalanceListener):
    """A consumer of `topic`: a member of `group`, or if that is None, a reader of the partitions that are started."""

    def __init__(self, settings: KafkaSettings, topic: str, group: str | None) -> None:
        self._topic = topic
        self._group = group
        self._member_id = ""  # The id under which `poll` last reported the assignment.
        # The assignment changes that the next `poll` reports.
        self._revoked: set[int] = set()
        self._assigned: set[int] = set()
        self._revoked_group_metadata: ConsumerGroupMetadata | None = None
        session_timeout_ms = int(settings.session_timeout * 1000)
        self._client: Any = create_client(
            kafka.KafkaConsumer,
            settings,
            group_id=group,
            enable_auto_commit=False,
            auto_offset_reset="none",
            allow_auto_create_topics=False,
            isolation_level="read_committed",
            partition_assignment_strategy=[CooperativeStickyAssignor],
            session_timeout_ms=session_timeout_ms,
            heartbeat_interval_ms=min(session_timeout_ms // 4, 1000),
            max_poll_records=MAX_POLL_RECORDS,
            fetch_max_wait_ms=200,
            metrics_enabled=False,
        )
        overrides.patch_fetcher(self._client)
        if group:
            self._client.subscribe([topic], listener=self)
            overrides.patch_coordinator(self._client)

    def _get_topic_partition(self, partition: int) -> Any:
        return kafka.TopicPartition(self._topic, partition)

    # Both rebalance callbacks run on the library's I/O thread during `poll`. Slow work there would block heartbeats.
    def on_partitions_revoked(self, revoked: Any) -> None:
        """Record the `revoked` partitions for the next poll result."""
        self._revoked_group_metadata = self._revoked_group_metadata or self.get_group_metadata()
        partitions = {topic_partition.partition for topic_partition in revoked}
        self._revoked |= partitions
        self._assigned -= partitions

    def on_partitions_assigned(self, assigned: Any) -> None:
        """Pause the `assigned` partitions, and record them for the next poll result."""
        for topic_partition in assigned:
            self._client.pause(topic_partition)
            self._client.seek(topic_partition, 0)  # Without a position, the library would fetch the committed offset.
            self._assigned.add(topic_partition.partition)

    @property
    def _is_stable(self) -> bool:
        return self._client.group_metadata().state == MemberState.STABLE

    @property
    def is_group_member(self) -> bool:
        # The library's state is stable before `poll` has reported the first assignment.
        return self._is_stable and bool(self._member_id)

    def get_group_metadata(self) -> ConsumerGroupMetadata | None:
        metadata = self._client.group_metadata()
        # The broker does not fence a commit that has no member id and no generation, so never return such metadata.
        is_valid = metadata.member_id == self._member_id and metadata.generation_id > 0 and not self._revoked
        return metadata._replace(state=None) if is_valid else None

    def _reassign_if_member_id_changed(self) -> None:
        """Report the retained partitions as revoked and assigned if the consumer has rejoined under a new id.

        A consumer that is expelled during a join retains partitions that other members may have owned meanwhile.
        """
        member_id = self._client.group_metadata().member_id
        if member_id != self._member_id and self._is_stable and not overrides.is_rejoining(self._client):
            retained = [
                topic_partition
                for topic_partition in self._client.assignment()
                if topic_partition.partition not in self._assigned
            ]
            self.on_partitions_revoked(retained)
            self.on_partitions_assigned(retained)
            self._member_id = member_id

    def poll(self, timeout: float) -> PollResult:
        try:
            records = self._client.poll(timeout * 1000)
            # The library discards a join that completes between two polls, so keep polling while one is in progress.
            deadline = time.monotonic() + _JOIN_TIMEOUT_SECONDS
            while self._group and not (records or self._revoked or self._is_stable) and time.monotonic() < deadline:
                records = self._client.poll(_JOIN_POLL_TIMEOUT_MS)
        except (errors.OffsetOutOfRangeError, errors.LogTruncationError) as error:
            raise OffsetOutOfRangeError(f"{self._topic} no longer has the offset to read next ({error})") from None
        except RETRIABLE_CONSUMER_ERRORS:
            records = {}
        if self._group:
            self._reassign_if_member_id_changed()
        batches = {topic_partition.partition: batch for topic_partition, batch in records.items()}
        result = PollResult(batches, self._revoked, self._assigned, self._revoked_group_metadata)
        self._revoked = set()
        self._assigned = set()
        self._revoked_group_metadata = None
        return result

    def start_partition(self, partition: int, offset: int) -> None:
        topic_partition = self._get_topic_partition(partition)
        if not self._group:
            self._client.assign([*self._client.assignment(), topic_partition])
        self._client.seek(topic_partition, offset)
        self.set_paused(partition, False)

    def set_paused(self, partition: int, paused: bool) -> None:
        if paused:
            self._client.pause(self._get_topic_partition(partition))
        else:
            self._client.resume(self._get_topic_partition(partition))

    def get_position(self, partition: int) -> int | None:
        try:
            return self._client.position(self._get_topic_partition(partition), timeout_ms=0)
        except RETRIABLE_CONSUMER_ERRORS:
            return None

    def get_high_watermark(self, partition: int) -> int | None:
        return self._client.highwater(self._get_topic_partition(partition))

    def commit_offsets(self, commits: Mapping[int, OffsetCommit]) -> bool:
        if not self.is_group_member:
            return False
        try:
            self._client.commit(convert_commits(self._topic, commits), timeout_ms=_COMMIT_TIMEOUT_MS)
        except RETRIABLE_CONSUMER_ERRORS:
            return False
        return True

    def close(self) -> None:
        self._client.close(autocommit=False, timeout_ms=_CLOSE_TIMEOUT_SECONDS * 1000)


class _PartitionNotInMetadataError(Exception):
    """The producer's cached metadata does not list the partition yet."""


class Producer:
    """An idempotent producer for `settings`. `extra_config` is passed to `KafkaProducer`."""

    def __init__(self, settings: KafkaSettings, **extra_config: Any) -> None:
        self._client: Any = create_client(
            kafka.KafkaProducer,
            settings,
            **extra_config,
            allow_auto_create_topics=False,
            batch_size=512 * 1024,
            max_request_size=MAX_REQUEST_BYTES,
            delivery_timeout_ms=2**31 - 1,  # Retry throughout an outage, as an expired batch would break the order.
            metrics_enabled=False,
        )
        self._futures: list[Any] = []

    @property
    def unacknowledged_count(self) -> int:
        return len(self._futures)

    def send(
        self, topic: str, partition: int, key: bytes | None, value: bytes | None, headers: RecordHeaders = None
    ) -> None:
        try:
            future = self._client.send(topic, value, key, headers, partition)
        except ValueError:  # The library does not refresh its metadata for a partition that was added to the topic.
            self._wait_for_partition(topic, partition)
            future = self._client.send(topic, value, key, headers, partition)
        self._futures.append(future)

    def _wait_for_partition(self, topic: str, partition: int) -> None:
        def check_metadata() -> None:
            if partition not in self._client.partitions_for(topic):
                overrides.request_metadata_update(self._client)
                raise _PartitionNotInMetadataError

        try:
            call_with_retries(
                check_metadata,
                should_retry=lambda error: isinstance(error, _PartitionNotInMetadataError),
                backoff_seconds=METADATA_BACKOFF_SECONDS,
                timeout_seconds=METADATA_TIMEOUT_SECONDS,
            )
        except _PartitionNotInMetadataError:
            cause = errors.UnknownTopicOrPartitionError(f"partition {partition} of {topic}")
            raise self._convert_error(cause) from None

    def flush(self, timeout: float) -> bool:
        try:
            self._client.flush(timeout)
        except errors.KafkaTimeoutError:
            return False
        self._futures = [future for future in self._futures if not future.succeeded()]
        for future in self._futures:  # The library's `flush` does not report failed records.
            if future.failed():
                raise self._convert_error(future.exception)
        return not self._futures

    def _convert_error(self, error: Exception) -> NextappError:
        return NextappError(f"Kafka rejected a record: {error}")

    def close(self) -> None:
        self._client.close(timeout=0 if self._futures else _CLOSE_TIMEOUT_SECONDS)


class TransactionalProducer(Producer):
    """A producer with `transactional_id`. The broker aborts its transactions after `transaction_timeout_seconds`."""

    def __init__(self, settings: KafkaSettings, transactional_id: str, transaction_timeout_seconds: float) -> None:
        self._transactional_id = transactional_id
        self._transaction_timeout_seconds = transaction_timeout_seconds
        self._is_in_transaction = False
        self._transaction_deadline = math.inf  # In monotonic time.
        try:
            super().__init__(
                settings,
                transactional_id=transactional_id,
                transaction_timeout_ms=int(transaction_timeout_seconds * 1000),
                retry_backoff_ms=20,
            )
        except errors.KafkaError as error:
            raise self._convert_error(error) from None
        self._transaction_manager = overrides.TransactionManager(self._client)

    def _convert_error(self, error: Exception) -> NextappError:
        if isinstance(error, errors.TransactionalIdAuthorizationFailedError):
            return create_transactional_id_denied_error(self._transactional_id)
        if isinstance(error, _FATAL_PRODUCER_ERRORS):
            return super()._convert_error(error)
        return TransactionAbortedError(str(error))

    def _run_request(self, request: Callable[[float], bool], timeout: float) -> None:
        try:
            is_complete = request(timeout)
        except errors.KafkaError as error:
            raise self._convert_error(self._transaction_manager.last_error or error) from None
        if not is_complete:
            raise TransactionAbortedError(f"the request timed out after {timeout:g} s")

    def _ensure_transaction(self) -> None:
        if not self._is_in_transaction:
            self._transaction_manager.begin_transaction()
            self._is_in_transaction = True
            self._transaction_deadline = time.monotonic() + self._transaction_timeout_seconds

    def init_transactions(self, timeout: float) -> None:
        self._run_request(self._transaction_manager.init_transactions, timeout)

    def send(
        self, topic: str, partition: int, key: bytes | None, value: bytes | None, headers: RecordHeaders = None
    ) -> None:
        try:
            self._ensure_transaction()
            super().send(topic, partition, key, value, headers)
        except errors.KafkaError as error:
            raise self._convert_error(self._transaction_manager.last_error or error) from None

    def flush(self, timeout: float) -> bool:
        if super().flush(timeout):
            return True
        # After one batch has failed, the batches queued behind it may never complete.
        delivery_errors = (future.exception for future in self._futures if future.failed())
        if error := self._transaction_manager.last_error or next(delivery_errors, None):
            raise self._convert_error(error)
        # The library can drop an AddPartitionsToTxn request if the coordinator crashes, and never send its batches.
        if time.monotonic() > self._transaction_deadline:
            raise TransactionAbortedError(
                "records were not acknowledged within the transaction timeout of "
                f"{self._transaction_timeout_seconds:g} s"
            )
        return False

    def send_offsets_to_transaction(
        self, topic: str, commits: Mapping[int, OffsetCommit], group_metadata: ConsumerGroupMetadata, timeout: float
    ) -> None:
        """Add `commits` for `topic` to the transaction. `group_metadata` may also be the name of an empty group."""
        offsets = convert_commits(topic, commits)

        def send_offsets(timeout: float) -> bool:
            self._ensure_transaction()
            return self._transaction_manager.send_offsets(offsets, group_metadata, timeout)

        self._run_request(send_offsets, timeout)

    def commit_transaction(self, timeout: float) -> None:
        self._end_transaction(self._transaction_manager.commit_transaction, timeout)

    def abort_transaction(self, timeout: float) -> None:
        """Abort the open transaction, if there is one, waiting up to `timeout` seconds."""
        self._end_transaction(self._transaction_manager.abort_transaction, timeout)

    def _end_transaction(self, request: Callable[[float], bool], timeout: float) -> None:
        if self._is_in_transaction:
            self._is_in_transaction = False
            self._run_request(request, timeout)

    def close(self) -> None:
        overrides.stop_sender(self._client)
        with contextlib.suppress(errors.KafkaTimeoutError):
            self._client.close(timeout=0)
