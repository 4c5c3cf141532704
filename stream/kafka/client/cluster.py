"""The connection to a Kafka cluster: topic and group administration, and creation of consumers and producers."""

# The stubs that pyright ships are for kafka-python 2.
# pyright: reportAttributeAccessIssue=false, reportArgumentType=false

import contextlib
import importlib.util
import logging
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import kafka
from kafka import errors
from kafka.admin import ConfigResource
from kafka.protocol.admin import DescribeGroupsRequest
from kafka.protocol.api_key import ApiKey

from ...errors import NextappError
from ...settings import KafkaSettings
from ...wire.partitioner import get_user_partition
from ...wire.times import parse_timestamp
from . import kafka_python
from .admin import (
    call_with_failover,
    fetch_stable_offsets,
    send_to_coordinator,
    wait_for_coordinator,
    wait_for_partitions,
)
from .auth import get_token_provider
from .kafka_python_overrides import get_max_api_version
from .protocols import CLIENT_MODULES, Consumer, ConsumerRecord, OffsetCommit, Producer, TransactionalProducer

EARLIEST_OFFSET = kafka.OffsetSpec.EARLIEST
LATEST_OFFSET = kafka.OffsetSpec.LATEST

_MIN_TXN_OFFSET_COMMIT_VERSION = 3
"""Earlier versions of TxnOffsetCommit carry no member id, so the broker cannot fence a replaced worker."""
_RANGE_POLL_TIMEOUT_SECONDS = 0.25
_MAX_EMPTY_POLLS = 20
_MAX_EMPTY_POLLS_FOR_COMPLETE_RANGE = 360
"""Long enough for the broker to abort the open transaction of a crashed worker."""


def parse_offset_spec(text: str) -> int:
    """Convert `text` (`beginning`, `end` or a time) to the `offset_spec` of `KafkaCluster.list_offsets`."""
    if text == "beginning":
        return EARLIEST_OFFSET
    if text == "end":
        return LATEST_OFFSET
    try:
        return int(parse_timestamp(text, None, None)[0] * 1000)
    except ValueError:
        raise NextappError(f"--start-at {text}: expected beginning, end or a time such as 2027-01-02T08:00Z") from None


class TopicInfo(NamedTuple):
    """A topic's metadata. `partitioner` is empty until the caller has determined how users are partitioned."""

    name: str
    id: str
    partition_count: int
    partitioner: str = ""

    def get_user_partition(self, user: str) -> int:
        """Return the partition that the records of `user` belong in."""
        return get_user_partition(user, self.partition_count, self.partitioner)


def _extract_topic_commits(topic: str, group_offsets: Mapping[Any, Any]) -> dict[int, OffsetCommit]:
    commits = {}
    for topic_partition, committed in group_offsets.items():
        if topic_partition.topic == topic and committed.offset >= 0:
            metadata = (committed.metadata or "").rstrip("\0")  # confluent-kafka commits a NUL-terminated string.
            commits[topic_partition.partition] = OffsetCommit(committed.offset, metadata)
    return commits


class _ConnectionErrorCapture(logging.Handler):
    """Captures the cause of a connection failure, which kafka-python reports only in its log.

    A refused connection, a disconnect and a timeout are the least specific causes, so a later message replaces them.
    A timeout replaces only a timeout, because the last attempt has only the remainder of the connect timeout.
    """

    cause = ""

    def emit(self, record: logging.LogRecord) -> None:
        if not record.name.startswith("kafka.net.connection"):
            return
        first_line = record.getMessage().splitlines()[0]
        cause = first_line.rpartition("Connection lost: ")[2][-200:]
        is_unknown = not self.cause or self._is_timeout(self.cause)
        is_unspecific = re.search("REFUSED|disconnected", self.cause)
        if is_unknown or (is_unspecific and not self._is_timeout(cause)):
            self.cause = cause

    @staticmethod
    def _is_timeout(cause: str) -> bool:
        return "timed out" in cause or "Timeout" in cause


def _validate_connection_settings(settings: KafkaSettings) -> None:
    if not settings.kafka:
        raise NextappError("name a broker with --kafka HOST:PORT")
    for path in (settings.ssl_cafile, settings.ssl_certfile, settings.ssl_keyfile):
        if path and not Path(path).is_file():
            raise NextappError(f"{path}: no such file")
    if token_provider := get_token_provider(settings):
        token_provider.get_token_and_expiry()  # A failure on a client's I/O thread would give a less specific error.
    if settings.sasl_mechanism == "GSSAPI" and not importlib.util.find_spec("gssapi"):
        raise NextappError("Kerberos needs the package gssapi: pip install gssapi")


def _connect_admin_client(settings: KafkaSettings) -> Any:
    error_capture = _ConnectionErrorCapture(logging.WARNING)
    kafka_logger = logging.getLogger("kafka")
    kafka_logger.addHandler(error_capture)
    try:
        return kafka_python.create_client(kafka.KafkaAdminClient, settings)
    except (errors.KafkaError, OSError) as error:
        cause = error_capture.cause or str(error)
        if "disconnected" in cause:  # The client can see the disconnect before the broker's error response.
            cause += ". Authentication may have failed, or --security-protocol does not match the broker's"
        raise NextappError(f"can't connect to Kafka at {','.join(settings.kafka)}: {cause}") from None
    finally:
        kafka_logger.removeHandler(error_capture)


@contextlib.contextmanager
def connect_cluster(settings: KafkaSettings) -> Iterator[KafkaCluster]:
    """Connect to the cluster in `settings`.

    On exit, the cluster's clients are closed, and a `KafkaError` is converted to a one-line `NextappError`.
    """
    _validate_connection_settings(settings)
    admin = _connect_admin_client(settings)
    try:
        with contextlib.ExitStack() as exit_stack:
            exit_stack.callback(admin.close)
            yield KafkaCluster(settings, admin, exit_stack)
    except errors.KafkaError as error:
        raise NextappError(f"Kafka: {str(error).splitlines()[0][:300]}") from None


class KafkaCluster:
    """A connected cluster. Create it with `connect_cluster`.

    Parameters
    ----------
    settings
        The connection settings. `settings.client` selects the library for consumers and producers.
    admin
        A kafka-python admin client, which is used with either library.
    exit_stack
        Closes the consumers and producers that the cluster creates.
    """

    def __init__(self, settings: KafkaSettings, admin: Any, exit_stack: contextlib.ExitStack) -> None:
        self.settings = settings
        self._admin = admin
        self._exit_stack = exit_stack
        try:
            self._client_module: Any = importlib.import_module(f".{CLIENT_MODULES[settings.client]}", __package__)
        except ImportError:
            raise NextappError("--client confluent needs the extra `fast`: pip install '.[fast]'") from None

    def create_consumer(self, topic: str, group: str | None = None) -> Consumer:
        """Return a consumer of `topic`, which joins `group` if there is one. It is closed with the cluster."""
        consumer = self._client_module.Consumer(self.settings, topic, group)
        return self._exit_stack.enter_context(contextlib.closing(consumer))

    def create_producer(self) -> Producer:
        """Return a non-transactional producer. It is closed with the cluster."""
        producer = self._client_module.Producer(self.settings)
        return self._exit_stack.enter_context(contextlib.closing(producer))

    def require_transaction_support(self) -> None:
        """Raise unless the broker can fence transactional offset commits by group membership."""
        if get_max_api_version(self._admin, ApiKey.TxnOffsetCommit) < _MIN_TXN_OFFSET_COMMIT_VERSION:
            raise NextappError("fencing needs the transactions of Kafka 2.5 or newer: to disable it, pass --unfenced")

    def create_transactional_producer(
        self, transactional_id: str, transaction_timeout_seconds: float
    ) -> TransactionalProducer:
        """Return a producer with `transactional_id`, which the caller must close.

        The broker aborts a transaction that has been open for `transaction_timeout_seconds`.
        """
        return self._client_module.TransactionalProducer(self.settings, transactional_id, transaction_timeout_seconds)

    def _call_with_failover[Result](self, operation: Callable[[], Result]) -> Result:
        """Every admin request must go through this method, or it keeps failing after a broker failover."""
        return call_with_failover(self._admin, operation)

    def find_topic(self, name: str) -> TopicInfo | None:
        """Return the topic `name`, or None if it does not exist."""
        return self._call_with_failover(lambda: self._describe_topic(name))

    def get_topic(self, name: str) -> TopicInfo:
        """Return the topic `name`. Raises if it does not exist."""
        if topic := self.find_topic(name):
            return topic
        raise NextappError(f"there is no topic {name}")

    def _describe_topic(self, name: str) -> TopicInfo | None:
        (description,) = self._admin.describe_topics([name])
        error_type = errors.for_code(description["error_code"])
        if error_type is errors.UnknownTopicOrPartitionError:
            return None
        if error_type is not errors.NoError:
            raise error_type(name)
        return TopicInfo(name, str(description.get("topic_id") or ""), len(description["partitions"]))

    def ensure_topic(self, name: str, partition_count: int, *, is_compacted: bool = False) -> TopicInfo:
        """Return the topic `name`, creating it with `partition_count` partitions if it does not exist.

        A new topic is compacted if `is_compacted`, and gets the cluster's `default.replication.factor` and
        `min.insync.replicas`.
        """
        if not self.find_topic(name):
            configs = {"cleanup.policy": "compact"} if is_compacted else {}
            options = {"num_partitions": partition_count, "configs": configs}
            with contextlib.suppress(errors.TopicAlreadyExistsError):
                self._call_with_failover(lambda: self._admin.create_topics({name: options}))
        wait_for_partitions(self._admin, name, 1)
        return self.get_topic(name)

    def ensure_partition_count(self, name: str, partition_count: int) -> TopicInfo:
        """Return the topic `name`, after adding partitions if it has fewer than `partition_count`."""

        def create_partitions() -> None:
            if self.get_topic(name).partition_count < partition_count:
                self._admin.create_partitions({name: partition_count})

        self._call_with_failover(create_partitions)
        wait_for_partitions(self._admin, name, partition_count)
        return self.get_topic(name)

    def get_topic_configs(self, name: str, keys: Sequence[str]) -> dict[str, str]:
        """Return the effective values of the configs `keys` of the topic `name`."""
        resource = ConfigResource("TOPIC", name, list(keys))
        results = self._call_with_failover(lambda: self._admin.describe_configs([resource], config_filter="all"))
        return {key: entry["value"] for key, entry in results["topic"][name].items()}

    def alter_topic_configs(self, name: str, configs: Mapping[str, int]) -> None:
        """Set `configs` on the topic `name`. Raises `KafkaError` if the broker rejects any of them."""
        resource = ConfigResource("TOPIC", name, {key: str(value) for key, value in configs.items()})
        # The library's validation raises ValueError for a config that is read-only or may not be described.
        results = self._call_with_failover(lambda: self._admin.alter_configs([resource], raise_on_unknown=False))
        status = results["topic"][name]
        if status != "OK":
            raise errors.KafkaError(status)

    def list_offsets(self, topic: TopicInfo, offset_spec: int) -> list[int]:
        """Return the offset of each partition of `topic` at `offset_spec`.

        `offset_spec` is `EARLIEST_OFFSET`, `LATEST_OFFSET` or a time in epoch milliseconds. A partition that has no
        record at or after that time gives its end offset.
        """
        topic_partitions = [kafka.TopicPartition(topic.name, partition) for partition in range(topic.partition_count)]
        results = self._call_with_failover(
            lambda: self._admin.list_partition_offsets(dict.fromkeys(topic_partitions, offset_spec))
        )
        offsets = [results[topic_partition].offset for topic_partition in topic_partitions]
        if min(offsets) >= 0:
            return offsets
        end_offsets = self.list_offsets(topic, LATEST_OFFSET)
        return [end_offset if offset < 0 else offset for offset, end_offset in zip(offsets, end_offsets, strict=True)]

    def get_committed_offsets(self, group: str, topic: str) -> dict[int, OffsetCommit]:
        """Return the current commits of `group` on `topic`, by partition. An open transaction may still change them."""

        def fetch_offsets() -> Any:
            wait_for_coordinator(self._admin, group)
            return self._admin.list_group_offsets(group)[group]

        return _extract_topic_commits(topic, self._call_with_failover(fetch_offsets))

    def get_stable_committed_offsets(
        self, group: str, topic: str, partitions: Iterable[int]
    ) -> dict[int, OffsetCommit]:
        """Return the commits of `group` on `partitions` of `topic`, once no open transaction holds any of them.

        Raises a retriable error if a transaction is still open after the retry timeout.
        """
        requested = {topic: list(partitions)}
        group_offsets = self._call_with_failover(lambda: fetch_stable_offsets(self._admin, group, requested))
        return _extract_topic_commits(topic, group_offsets)

    def count_group_members(self, group: str) -> int:
        """Return the member count that the coordinator of `group` reports. Raises if the count is unknown."""

        def count_members() -> int:
            wait_for_coordinator(self._admin, group)
            # `describe_groups` reports an error as a string next to an empty member list.
            (description,) = send_to_coordinator(self._admin, group, DescribeGroupsRequest(groups=[group])).groups
            error_type = errors.for_code(description.error_code)
            if error_type not in (errors.NoError, errors.GroupIdNotFoundError):
                raise error_type(f"cannot determine whether the group {group} has running workers")
            return len(description.members)

        return self._call_with_failover(count_members)

    def require_empty_group(self, group: str) -> None:
        """Raise unless `group` has no members."""
        if self.count_group_members(group):
            raise NextappError(f"the group {group} has running workers: stop them first")

    def alter_group_offsets(self, group: str, topic: str, commits: Mapping[int, OffsetCommit]) -> None:
        """Write `commits` on `topic` for `group`, which must have no members."""
        offsets = kafka_python.convert_commits(topic, commits)

        def commit_offsets() -> None:
            for error_type in self._admin.alter_group_offsets(group, offsets).values():
                if error_type is not errors.NoError:
                    raise error_type(group)

        self._call_with_failover(commit_offsets)

    def read_offset_range(
        self,
        topic: TopicInfo,
        start_offsets: Sequence[int],
        end_offsets: Sequence[int],
        *,
        require_complete: bool = False,
    ) -> Iterator[tuple[int, Sequence[ConsumerRecord]]]:
        """Yield a partition and a batch of its committed records, until each partition's range has been read.

        Parameters
        ----------
        topic
            The topic to read.
        start_offsets, end_offsets
            The first offset and the exclusive end offset of each partition.
        require_complete
            By default, reading ends early at a transaction that stays open. If True, wait until a crashed worker's
            transaction has timed out, and raise if a range is still incomplete.
        """
        unfinished = {
            partition for partition in range(topic.partition_count) if start_offsets[partition] < end_offsets[partition]
        }
        if not unfinished:
            return
        max_empty_polls = _MAX_EMPTY_POLLS_FOR_COMPLETE_RANGE if require_complete else _MAX_EMPTY_POLLS
        with contextlib.closing(self._client_module.Consumer(self.settings, topic.name, None)) as consumer:
            for partition in unfinished:
                consumer.start_partition(partition, start_offsets[partition])
            empty_poll_count = 0
            while unfinished and empty_poll_count < max_empty_polls:
                batches = consumer.poll(_RANGE_POLL_TIMEOUT_SECONDS).records
                empty_poll_count = 0 if batches else empty_poll_count + 1
                for partition, records in batches.items():
                    yield partition, [record for record in records if record.offset < end_offsets[partition]]
                for partition in list(unfinished):
                    if (consumer.get_position(partition) or 0) >= end_offsets[partition]:
                        consumer.set_paused(partition, True)
                        unfinished.remove(partition)
        if unfinished and require_complete:
            raise NextappError(
                f"can't read partition {min(unfinished)} of {topic.name} to its end: a transaction is open"
            )
