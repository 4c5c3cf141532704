"""Conversion of source records to JSON, and buffering of those that cannot be decoded or rejected yet."""

import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from ...errors import NextappError
from ...wire.messages import InvalidRecordError
from ..client.protocols import ConsumerRecord

if TYPE_CHECKING:
    from .schema_registry import SchemaRegistryDecoder

_UNDECODABLE_RECORD_LIMIT = 3
_FRAME_HEADER_BYTES = 5  # A zero byte and a 32-bit schema id.
_MISSING_REGISTRY_ERROR = InvalidRecordError(
    "not_json", "the record starts with a Schema Registry header, which needs --schema-registry"
)
logger = logging.getLogger(__name__)


class DeserializedRecord(NamedTuple):
    """A source `record`, with its `value` as JSON or the error that prevented decoding it."""

    record: ConsumerRecord
    value: bytes | InvalidRecordError


class RecordDeserializer:
    """Converts a topic's records to JSON, decoding those that are framed with a Schema Registry header.

    An undecodable framed record is either an isolated bad record, or a sign that the registry is misconfigured and
    the whole topic would be rejected. It is therefore buffered until a later record of its partition is not framed,
    or until the registry has decoded any record.

    Parameters
    ----------
    topic
        The source topic's name, for messages.
    registry
        The decoder of framed records, if one is configured.
    max_record_bytes
        A larger record is returned undecoded, so that the mapper rejects it for its size.
    """

    def __init__(self, topic: str, registry: SchemaRegistryDecoder | None, max_record_bytes: int) -> None:
        self._topic = topic
        self._registry = registry
        self._max_record_bytes = max_record_bytes
        self._undecodable_records: dict[int, list[DeserializedRecord]] = {}
        self._has_warned = False
        self.records_awaiting_registry: dict[int, Sequence[ConsumerRecord]] = {}
        """The records that are buffered while the registry is unavailable, by partition."""

    @property
    def buffered_partitions(self) -> set[int]:
        """The partitions that have buffered records."""
        return self.records_awaiting_registry.keys() | self._undecodable_records.keys()

    def get_first_buffered_offset(self, partition: int) -> int | None:
        """Return the lowest buffered offset of `partition`, if there is one. A commit must not exceed it."""
        if partition in self._undecodable_records:
            return self._undecodable_records[partition][0].record.offset
        if partition in self.records_awaiting_registry:
            return self.records_awaiting_registry[partition][0].offset
        return None

    def drop_partition(self, partition: int) -> None:
        """Discard the buffered records of `partition`."""
        self.records_awaiting_registry.pop(partition, None)
        self._undecodable_records.pop(partition, None)

    def deserialize_records(self, partition: int, records: Sequence[ConsumerRecord]) -> list[DeserializedRecord]:
        """Return those of `records`, and of the buffered records of `partition`, that can be mapped or rejected now."""
        deserialized = self._deserialize_until_registry_fails(partition, records)
        if self._registry and self._registry.has_decoded_record:
            return self._undecodable_records.pop(partition, []) + deserialized
        released = []
        for result in deserialized:
            if isinstance(result.value, InvalidRecordError):
                self._undecodable_records.setdefault(partition, []).append(result)
                continue
            # A tombstone is no evidence of the topic's format.
            if result.value and partition in self._undecodable_records:
                released += self._undecodable_records.pop(partition)
            released.append(result)
        # This is checked after the whole batch, because one JSON record releases any number of undecodable ones.
        if sum(map(len, self._undecodable_records.values())) >= _UNDECODABLE_RECORD_LIMIT:
            raise self._build_configuration_error()
        if partition in self._undecodable_records and not self._has_warned:
            logger.warning(
                "undecodable framed record buffered until more records arrive topic=%s partition=%d",
                self._topic,
                partition,
            )
            self._has_warned = True
        return released

    def _deserialize_until_registry_fails(
        self, partition: int, new_records: Sequence[ConsumerRecord]
    ) -> list[DeserializedRecord]:
        records = [*self.records_awaiting_registry.pop(partition, ()), *new_records]
        deserialized: list[DeserializedRecord] = []
        for record in records:
            value = self._convert_to_json(record.value or b"")
            if value is None:
                self.records_awaiting_registry[partition] = records[len(deserialized) :]
                break
            deserialized.append(DeserializedRecord(record, value))
        return deserialized

    def _convert_to_json(self, value: bytes) -> bytes | InvalidRecordError | None:
        """Return None while the registry is unavailable."""
        if not value.startswith(b"\0") or len(value) < _FRAME_HEADER_BYTES:
            return value
        if not self._registry:
            # Real schema ids are far below 2**24, so their first byte is zero too.
            return _MISSING_REGISTRY_ERROR if value.startswith(b"\0\0") else value
        if len(value) > self._max_record_bytes:
            return value
        return self._registry.decode_to_json(value)

    def _build_configuration_error(self) -> NextappError:
        if not self._registry:
            return NextappError(f"{self._topic} holds Schema Registry records: give --schema-registry URL")
        cause = next(iter(self._undecodable_records.values()))[-1].value
        return NextappError(
            f"no record of {self._topic} can be decoded with {self._registry.url} ({cause!s}): check --schema-registry"
        )
