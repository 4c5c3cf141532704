"""The confluent-kafka implementation of the interfaces in `protocols`, which documents their methods.

It needs the extra `fast`.
"""

import contextlib
import logging
import math
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import confluent_kafka
from confluent_kafka import KafkaError, KafkaException, TopicPartition

from ...errors import NextappError
from ...settings import KafkaSettings
from . import kafka_python
from .auth import get_token_provider
from .config import get_client_overrides
from .protocols import (
    MAX_CONNECTION_IDLE_MS,
    MAX_POLL_BYTES,
    MAX_POLL_RECORDS,
    MAX_REQUEST_BYTES,
    ConsumerGroupMetadata,
    ConsumerRecord,
    OffsetCommit,
    OffsetOutOfRangeError,
    PollResult,
    RecordHeaders,
    TransactionAbortedError,
    create_transactional_id_denied_error,
)
from .retry import call_with_retries

_MAX_FETCH_BYTES = 32_768
_FALLBACK_DURATION_SECONDS = 10.0
_LEAVE_GROUP_TIMEOUT_SECONDS = 3.0
_TIMEOUT_MARGIN_SECONDS = 1.0
_ACCESS_DENIED_CODES = (
    KafkaError.TOPIC_AUTHORIZATION_FAILED,
    KafkaError.GROUP_AUTHORIZATION_FAILED,
    KafkaError.INCONSISTENT_GROUP_PROTOCOL,
)
_FATAL_PRODUCER_CODES = (
    *_ACCESS_DENIED_CODES,
    KafkaError.CLUSTER_AUTHORIZATION_FAILED,
    KafkaError.INVALID_RECORD,
    KafkaError.INVALID_MSG,
    KafkaError.INVALID_TIMESTAMP,
    KafkaError.TOPIC_EXCEPTION,
    KafkaError.MSG_SIZE_TOO_LARGE,
    KafkaError.RECORD_LIST_TOO_LARGE,
    KafkaError._UNKNOWN_TOPIC,
    KafkaError._UNKNOWN_PARTITION,
)


class _Record(NamedTuple):
    offset: int
    timestamp: int
    key: bytes | None
    value: bytes | None
    headers: RecordHeaders


def _create_client(client_class: Any, settings: KafkaSettings, client_config: Mapping[str, Any]) -> Any:
    """Create a `client_class` from `settings` and `client_config`. `--client-set` takes precedence over both."""
    common_config = {
        "bootstrap.servers": ",".join(settings.kafka),
        "client.id": "nextapp",
        "connections.max.idle.ms": MAX_CONNECTION_IDLE_MS,
        "logger": logging.getLogger("kafka"),
        "reconnect.backoff.max.ms": 2000,
        "security.protocol": settings.security_protocol,
        "socket.keepalive.enable": True,
        "socket.nagle.disable": True,
        "ssl.ca.location": settings.ssl_cafile,
        "ssl.certificate.location": settings.ssl_certfile,
        "ssl.key.location": settings.ssl_keyfile or settings.ssl_certfile,
        "ssl.key.password": settings.ssl_password,
        "topic.metadata.refresh.interval.ms": MAX_CONNECTION_IDLE_MS // 3,
    }
    if token_provider := get_token_provider(settings):
        common_config |= {
            "sasl.mechanism": "OAUTHBEARER",
            "oauth_cb": lambda _: (*token_provider.get_token_and_expiry(), "nextapp", token_provider.extensions()),
        }
    elif settings.security_protocol.startswith("SASL"):
        common_config |= {
            "sasl.mechanism": settings.sasl_mechanism,
            "sasl.username": settings.sasl_username,
            "sasl.password": settings.sasl_password,
        }
    config = {name: value for name, value in common_config.items() if value}
    try:
        return client_class(config | dict(client_config) | get_client_overrides(settings))
    except KafkaException as error:
        raise NextappError(f"confluent-kafka: {error.args[0].str()}") from None


class Consumer:
    """A consumer of `topic`: a member of `group`, or if that is None, a reader of the partitions that are started.

    librdkafka decompresses a whole fetch response at once. To bound memory, fetches are small, and a zstd batch may
    not decompress to more than `MAX_POLL_BYTES`. librdkafka would retry such a batch indefinitely, so a kafka-python
    fallback consumer then reads all started partitions for `_FALLBACK_DURATION_SECONDS`.
    """

    def __init__(self, settings: KafkaSettings, topic: str, group: str | None) -> None:
        self._settings = settings
        self._topic = topic
        self._group = group
        self.is_group_member = False
        self._member_id = b""
        # The assignment changes that the next `poll` reports.
        self._revoked: set[int] = set()
        self._assigned: set[int] = set()
        self._revoked_group_metadata: ConsumerGroupMetadata | None = None
        self._next_offsets: dict[int, int] = {}  # The next expected offset of each started partition.
        self._paused: set[int] = set()
        self._needs_fallback = False
        self._fallback_consumer: kafka_python.Consumer | None = None
        self._fallback_deadline = 0.0
        session_timeout_ms = int(settings.session_timeout * 1000)
        config = {
            "group.id": group or settings.group,  # Required even for a consumer that never joins or commits.
            "enable.auto.commit": False,
            "auto.offset.reset": "error",
            "isolation.level": "read_committed",
            "partition.assignment.strategy": "cooperative-sticky",
            "session.timeout.ms": session_timeout_ms,
            "max.poll.interval.ms": max(session_timeout_ms, 300_000),
            "heartbeat.interval.ms": min(session_timeout_ms // 4, 1000),
            "fetch.wait.max.ms": 200,
            "fetch.queue.backoff.ms": 10,
            "fetch.max.bytes": _MAX_FETCH_BYTES,  # The broker still returns a larger batch, alone in its response.
            "message.max.bytes": _MAX_FETCH_BYTES,  # It must not exceed `fetch.max.bytes`.
            "queued.max.messages.kbytes": MAX_POLL_BYTES // 1024,
            "receive.message.max.bytes": MAX_POLL_BYTES,
            "error_cb": self._on_client_error,
        }
        self._client: Any = _create_client(confluent_kafka.Consumer, settings, config)
        if group:
            self._client.subscribe([topic], on_assign=self._on_assign, on_revoke=self._on_revoke)

    def _on_assign(self, client: Any, topic_partitions: list[Any]) -> None:
        # `start_partition` assigns the partitions. Assigning them here would start a lookup of the committed offsets,
        # and a late response to it would override the offset that is passed to `start_partition`.
        client.incremental_assign([])
        self._assigned |= {topic_partition.partition for topic_partition in topic_partitions}
        self._member_id = (client.memberid() or "").encode()
        self.is_group_member = True

    def _on_revoke(self, client: Any, topic_partitions: list[Any]) -> None:
        self._revoked_group_metadata = self._revoked_group_metadata or self.get_group_metadata()
        client.incremental_unassign(
            [topic_partition for topic_partition in topic_partitions if topic_partition.partition in self._next_offsets]
        )
        revoked = {topic_partition.partition for topic_partition in topic_partitions}
        self._revoked |= revoked
        self._assigned -= revoked
        self._paused -= revoked
        self._next_offsets = {
            partition: offset for partition, offset in self._next_offsets.items() if partition not in revoked
        }

    def _on_client_error(self, error: Any) -> None:
        if "receive.message.max.bytes" in error.str():  # A batch exceeds the limit even before decompression.
            self._needs_fallback = True

    def get_group_metadata(self) -> ConsumerGroupMetadata | None:
        metadata = self._client.consumer_group_metadata()
        # An expelled consumer has no member id, and the broker does not fence a commit that has none.
        is_valid = self._member_id and self._member_id in metadata and not self._revoked
        return metadata if is_valid else None

    def poll(self, timeout: float) -> PollResult:
        if self._needs_fallback and not self._fallback_consumer:
            with contextlib.suppress(*kafka_python.RETRIABLE_CONSUMER_ERRORS):
                self._start_fallback()
        records = self._poll_client(0 if self._fallback_consumer else timeout)
        if self._revoked or time.monotonic() > self._fallback_deadline:
            self._stop_fallback()
        if self._fallback_consumer:
            records = self._fallback_consumer.poll(timeout).records
            self._next_offsets = {
                partition: self._fallback_consumer.get_position(partition) or offset
                for partition, offset in self._next_offsets.items()
            }
        result = PollResult(records, self._revoked, self._assigned, self._revoked_group_metadata)
        self._revoked = set()
        self._assigned = set()
        self._revoked_group_metadata = None
        return result

    def _start_fallback(self) -> None:
        self._fallback_consumer = kafka_python.Consumer(self._settings, self._topic, None)
        self._fallback_deadline = time.monotonic() + _FALLBACK_DURATION_SECONDS
        self._client.pause([TopicPartition(self._topic, partition) for partition in self._next_offsets])
        for partition, offset in self._next_offsets.items():
            self._fallback_consumer.start_partition(partition, offset)
            self._fallback_consumer.set_paused(partition, partition in self._paused)

    def _stop_fallback(self) -> None:
        if not self._fallback_consumer:
            return
        self._fallback_consumer.close()
        self._fallback_consumer = None
        self._needs_fallback = False
        for partition, offset in self._next_offsets.items():
            topic_partition = TopicPartition(self._topic, partition, offset)
            self._client.resume([topic_partition])
            # If the seek fails, `_poll_client` skips the records that are fetched again.
            with contextlib.suppress(KafkaException):
                self._client.seek(topic_partition)
            if partition in self._paused:
                self._client.pause([topic_partition])

    def _poll_client(self, timeout: float) -> Mapping[int, Sequence[ConsumerRecord]]:
        first_message = self._client.poll(timeout)  # `consume` with a timeout would wait for a full batch.
        if first_message is None:
            return {}
        records: dict[int, list[_Record]] = {}
        for message in [first_message, *self._client.consume(MAX_POLL_RECORDS - 1, 0)]:
            if error := message.error():
                self._handle_message_error(error)
                continue
            offset = message.offset()
            partition = message.partition()
            # A rebalance that begins while a batch is being delivered makes librdkafka fetch that batch again.
            if offset < self._next_offsets.get(partition, math.inf):
                continue
            self._next_offsets[partition] = offset + 1
            value = message.value()
            headers = message.headers() if value is None else None  # Only the headers of tombstones are used.
            records.setdefault(partition, []).append(
                _Record(offset, message.timestamp()[1], message.key(), value, headers)
            )
        return records

    def _handle_message_error(self, error: Any) -> None:
        code = error.code()
        if code == KafkaError._AUTO_OFFSET_RESET:
            raise OffsetOutOfRangeError(f"{self._topic} no longer has the offset to read next")
        is_unused_group_denied = code == KafkaError.GROUP_AUTHORIZATION_FAILED and not self._group
        if error.fatal() or (code in _ACCESS_DENIED_CODES and not is_unused_group_denied):
            raise NextappError(f"Kafka: {error.str()}")
        if code == KafkaError._BAD_COMPRESSION:
            self._needs_fallback = True

    def start_partition(self, partition: int, offset: int) -> None:
        self._stop_fallback()
        topic_partitions = [TopicPartition(self._topic, partition, offset)]
        if partition in self._next_offsets:
            self._client.incremental_unassign(topic_partitions)
        self._client.incremental_assign(topic_partitions)
        self._client.resume(topic_partitions)  # librdkafka keeps a partition paused across a revocation.
        self._paused.discard(partition)
        self._next_offsets[partition] = offset

    def set_paused(self, partition: int, paused: bool) -> None:
        if paused == (partition in self._paused):
            return
        if self._fallback_consumer:
            self._fallback_consumer.set_paused(partition, paused)
        elif paused:
            self._client.pause([TopicPartition(self._topic, partition)])
        else:
            self._client.resume([TopicPartition(self._topic, partition)])
        self._paused ^= {partition}

    def get_position(self, partition: int) -> int | None:
        (position,) = self._client.position([TopicPartition(self._topic, partition)])
        if partition not in self._next_offsets:
            return None
        return max(position.offset, self._next_offsets[partition])

    def get_high_watermark(self, partition: int) -> int | None:
        if self._fallback_consumer and partition in self._next_offsets:
            return self._fallback_consumer.get_high_watermark(partition)
        watermarks = self._client.get_watermark_offsets(TopicPartition(self._topic, partition), cached=True)
        return watermarks[1] if watermarks and watermarks[1] >= 0 else None

    def commit_offsets(self, commits: Mapping[int, OffsetCommit]) -> bool:
        offsets = [TopicPartition(self._topic, partition, *commit) for partition, commit in commits.items()]
        try:
            results = self._client.commit(offsets=offsets, asynchronous=False)
        except KafkaException:
            return False
        return not any(result.error for result in results)

    def close(self) -> None:
        if self._fallback_consumer:
            self._fallback_consumer.close()
        # A rebalance callback can fail, for example after a fatal error. The binding may raise that as `SystemError`.
        with contextlib.suppress(KafkaException, SystemError):
            self._leave_group()
        with contextlib.suppress(KafkaException, SystemError):
            self._client.close()

    def _leave_group(self) -> None:
        """Unsubscribe, and wait until the consumer has left the group.

        A client that is closed during a rebalance runs callbacks while its group terminates, and then fails or hangs.
        """
        if not self._group:
            return
        self._group = None  # `close` may be called twice, and a closed client raises on `unsubscribe`.
        deadline = time.monotonic() + _LEAVE_GROUP_TIMEOUT_SECONDS
        self._client.unsubscribe()
        while self._client.memberid() and time.monotonic() < deadline:
            self._client.poll(0.01)


def _is_unknown_partition_error(error: Exception) -> bool:
    return isinstance(error, KafkaException) and error.args[0].code() == KafkaError._UNKNOWN_PARTITION


class Producer:
    """An idempotent producer for `settings`. `extra_config` adds or replaces librdkafka properties."""

    def __init__(self, settings: KafkaSettings, extra_config: Mapping[str, Any] | None = None) -> None:
        self.unacknowledged_count = 0
        self._first_delivery_error: Any = None
        config = {
            "allow.auto.create.topics": False,
            "enable.idempotence": True,
            "linger.ms": 0.2,
            "message.max.bytes": MAX_REQUEST_BYTES,
            "message.timeout.ms": 0,  # Retry throughout an outage, as an expired record would break the order.
            "queue.buffering.max.messages": 0,  # The caller bounds the queue.
            "delivery.report.only.error": True,
            "on_delivery": self._on_delivery_error,
        }
        self._client: Any = _create_client(confluent_kafka.Producer, settings, config | dict(extra_config or {}))

    def _convert_error(self, error: Any) -> NextappError:
        return NextappError(f"Kafka rejected a record: {error.str()}")

    def _on_delivery_error(self, error: Any, _message: Any) -> None:
        self._first_delivery_error = self._first_delivery_error or error

    def send(
        self, topic: str, partition: int, key: bytes | None, value: bytes | None, headers: RecordHeaders = None
    ) -> None:
        try:
            self._client.produce(topic, value, key, partition, headers=headers)
        except KafkaException as error:
            if not _is_unknown_partition_error(error):
                raise self._convert_error(error.args[0]) from None
            self._send_to_added_partition(topic, partition, key, value, headers)
        self.unacknowledged_count += 1

    def _send_to_added_partition(
        self, topic: str, partition: int, key: bytes | None, value: bytes | None, headers: RecordHeaders
    ) -> None:
        """librdkafka rejects a partition that was added after its last periodic metadata refresh."""

        def refresh_metadata_and_produce() -> None:
            self._client.list_topics(topic, timeout=kafka_python.METADATA_TIMEOUT_SECONDS)
            self._client.produce(topic, value, key, partition, headers=headers)

        try:
            call_with_retries(
                refresh_metadata_and_produce,
                should_retry=_is_unknown_partition_error,
                backoff_seconds=kafka_python.METADATA_BACKOFF_SECONDS,
                timeout_seconds=kafka_python.METADATA_TIMEOUT_SECONDS,
            )
        except KafkaException as error:
            raise self._convert_error(error.args[0]) from None

    def flush(self, timeout: float) -> bool:
        self.unacknowledged_count = self._client.flush(timeout)
        if self._first_delivery_error:
            raise self._convert_error(self._first_delivery_error)
        return not self.unacknowledged_count

    def close(self) -> None:
        self._client.purge()


def _call_with_timeout(method: Callable[..., Any], args: Sequence[Any], timeout: float) -> Any:
    """Call `method(*args, timeout)` on a daemon thread. Raises `TransactionAbortedError` if it overruns `timeout`."""
    result: Future[Any] = Future()

    def call_method() -> None:
        try:
            result.set_result(method(*args, timeout))
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=call_method, name=method.__name__, daemon=True).start()
    try:
        return result.result(timeout + _TIMEOUT_MARGIN_SECONDS)
    except TimeoutError:
        raise TransactionAbortedError(f"{method.__name__} did not return within its timeout of {timeout:g} s") from None


class TransactionalProducer(Producer):
    """A producer with `transactional_id`. The broker aborts its transactions after `transaction_timeout_seconds`."""

    def __init__(self, settings: KafkaSettings, transactional_id: str, transaction_timeout_seconds: float) -> None:
        self._transactional_id = transactional_id
        self._is_in_transaction = False
        transaction_timeout_ms = int(transaction_timeout_seconds * 1000)
        config = {
            "transactional.id": transactional_id,
            "transaction.timeout.ms": transaction_timeout_ms,
            "message.timeout.ms": transaction_timeout_ms,
            "retry.backoff.ms": 20,
        }
        super().__init__(settings, config)

    def _convert_error(self, error: Any) -> NextappError:
        if error.code() == KafkaError.TRANSACTIONAL_ID_AUTHORIZATION_FAILED:
            return create_transactional_id_denied_error(self._transactional_id)
        if error.code() in _FATAL_PRODUCER_CODES:
            return super()._convert_error(error)
        return TransactionAbortedError(error.str())

    def _call_client(self, method: Callable[..., Any], *args: Any) -> Any:
        try:
            return method(*args)
        except KafkaException as error:
            raise self._convert_error(error.args[0]) from None
        except SystemError:  # The binding loses a fatal error's exception if it then reports a failed delivery.
            raise TransactionAbortedError("the producer has been fenced") from None

    def _begin_transaction(self) -> None:
        self._call_client(self._client.begin_transaction)
        self._is_in_transaction = True

    def init_transactions(self, timeout: float) -> None:
        self._call_client(self._client.init_transactions, timeout)

    def send(
        self, topic: str, partition: int, key: bytes | None, value: bytes | None, headers: RecordHeaders = None
    ) -> None:
        if not self._is_in_transaction:
            self._begin_transaction()
        super().send(topic, partition, key, value, headers)

    def flush(self, timeout: float) -> bool:
        try:
            return self._call_client(super().flush, timeout)
        except TransactionAbortedError:
            # A delivery report may say only that its record was purged. Beginning a transaction raises the cause.
            self._begin_transaction()
            raise

    def send_offsets_to_transaction(
        self, topic: str, commits: Mapping[int, OffsetCommit], group_metadata: ConsumerGroupMetadata, timeout: float
    ) -> None:
        if not self._is_in_transaction:
            self._begin_transaction()
        offsets = [TopicPartition(topic, partition, *commit) for partition, commit in commits.items()]
        # librdkafka ignores this call's timeout once the cached group coordinator has left the cluster.
        self._call_client(
            _call_with_timeout, self._client.send_offsets_to_transaction, (offsets, group_metadata), timeout
        )

    def commit_transaction(self, timeout: float) -> None:
        if self._is_in_transaction:
            self._is_in_transaction = False
            self._call_client(self._client.commit_transaction, timeout)

    def close(self) -> None:
        with contextlib.suppress(KafkaException):
            super().close()
        # The delivery callback refers to this object. Break the cycle, so that the client is destroyed now.
        self._client = None
