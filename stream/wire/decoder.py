"""Decoding and validation of records against `MESSAGE_TYPES`, for Kafka, files, dataframes and the Python API."""

import collections
import contextlib
import math
from collections.abc import Callable, Iterable, Mapping
from datetime import tzinfo
from typing import Any, NamedTuple

import msgspec

from ..settings import EngineSettings
from .boundary import convert_to_rejection
from .messages import (
    FORWARDED_MESSAGE_ID,
    MAX_CONTEXT_FIELDS,
    MAX_LABEL_LENGTH,
    MESSAGE_TYPES,
    InvalidRecordError,
    Message,
    MessageType,
    Routing,
    RowCode,
)
from .schema import Field, FieldFormat, Schema, TimestampPolicy
from .times import MAX_TIMESTAMP, MIN_TIMESTAMP, OUT_OF_RANGE_ERROR_SUFFIX, parse_timestamp, parse_timezone
from .values import is_absent, is_id_value, json_value_to_text, may_exceed_max_depth, parse_number, try_parse_json

NUMERIC_FIELD_RANGES = {"duration": (0, 1e12), "lat": (-90, 90), "lon": (-180, 180)}

_MAX_QUOTED_LENGTH = 60
_EVENT_TYPE = MESSAGE_TYPES.get_by_row_code(RowCode.EVENT)
_DERIVED_FIELDS = ("utc_offset", "received", "is_forwarded")
_JSON_KEYS = ["timezone", *(name for name in Message.__struct_fields__ if name not in _DERIVED_FIELDS)]
_RawFields: Any = msgspec.defstruct("_RawFields", [(name, Any, None) for name in _JSON_KEYS], gc=False)
"""The unvalidated fields of a record. They are untyped, so that a bad value reaches a check that names its field."""


class DecodedBatch(NamedTuple):
    """The valid messages of a batch of records, and the rejections of the other records."""

    messages: list[Message]
    record_indices: list[int]  # the index of each message's record
    rejections: list[tuple[int, InvalidRecordError]]  # (record index, error)


class MessageDecoder:
    """Validates records against their schemas and the limits in `settings`.

    `day_first` and `utc` are passed to `times.parse_timestamp`.
    """

    def __init__(self, settings: EngineSettings, day_first: bool | None = None, utc: bool = False) -> None:
        self.settings = settings
        self.dropped_field_counts: collections.Counter[str] = collections.Counter()
        """The number of invalid values dropped so far, for each of `OPTIONAL_FIELDS`."""
        self._day_first = day_first
        self._utc = utc
        self._default_timezone = parse_timezone(settings.timezone) if settings.timezone else None
        self._decode_raw_fields = msgspec.json.Decoder(_RawFields).decode

    def decode_batch(
        self,
        records: Iterable[tuple[bytes | None, float]],
        on_message: Callable[[int, Message], None] | None = None,
    ) -> DecodedBatch:
        """Decode `records`, which are (value, record timestamp) pairs.

        `on_message` is called with the record index and each valid message. It rejects the record by raising.
        """
        batch = DecodedBatch([], [], [])
        for index, (record, record_timestamp) in enumerate(records):
            try:
                message = self.decode(record, record_timestamp)
                if on_message:
                    on_message(index, message)
            except Exception as error:
                batch.rejections.append((index, convert_to_rejection(error)))
            else:
                batch.messages.append(message)
                batch.record_indices.append(index)
        return batch

    def decode(self, record: bytes | None, record_timestamp: float = math.inf) -> Message:
        """Return the message in the JSON `record`, or raise `InvalidRecordError`.

        `record_timestamp` is the record's timestamp in epoch seconds, if it has one.
        """
        if not record:
            raise InvalidRecordError("not_json", "the record is empty")
        if len(record) > self.settings.max_record_bytes:
            raise InvalidRecordError("too_large", f"{len(record)} bytes, over --max-record-bytes")
        try:
            raw = None if may_exceed_max_depth(record) else self._decode_raw_fields(record)
        except ValueError:
            raw = None
        received = record_timestamp if MIN_TIMESTAMP <= record_timestamp < MAX_TIMESTAMP else 0.0
        message = self._parse_message(raw, received) if raw else self.decode_object(try_parse_json(record), received)
        if (
            message.type != "event"
            and MESSAGE_TYPES.get_type(message).schema.timestamp is TimestampPolicy.BOUNDED
            and not 0 < message.ts <= record_timestamp + self.settings.max_clock_skew
        ):
            message.ts = received
        message.received = received
        return message

    def decode_object(self, fields: Mapping[str, Any] | Any, received: float = 0.0) -> Message:
        """Return the message in `fields`, a result of `try_parse_json`. Any failure raises `InvalidRecordError`.

        `received` is the record timestamp, or 0 for none.
        """
        if not isinstance(fields, dict):
            raise build_non_object_error(fields)
        try:
            return self._parse_message(msgspec.convert(fields, _RawFields), received)
        except Exception as error:
            raise convert_to_rejection(error) from None

    def parse_timestamp(self, value: Any, timezone: tzinfo | None, fold: int = 0) -> tuple[float, int | None]:
        """Return the epoch seconds and UTC offset of `value` in `timezone`. `fold` is as for `datetime`."""
        if value is None or value == "" or value != value:  # `is_absent`, inlined because this runs for each event
            raise InvalidRecordError("missing", "no ts")
        try:
            value = value if type(value) in (float, int) else json_value_to_text(value)
            return parse_timestamp(value, timezone, self._default_timezone, self._day_first, self._utc, fold)
        except ValueError as error:
            raise InvalidRecordError("bad_time", str(error)) from None

    def parse_required_id(self, name: str, value: Any) -> str:
        """Return `value` as an id. Raise `InvalidRecordError` for the field `name` if it is absent or invalid."""
        text = value if type(value) is str else _parse_optional_id(name, value)
        if not text:
            raise InvalidRecordError("missing", f"no {name}")
        if len(text) > self.settings.max_id_length:
            raise InvalidRecordError("id_too_long", f"the {name} is longer than --max-id-length")
        return text

    def _parse_message(self, raw: Any, received: float) -> Message:
        message_type = _EVENT_TYPE if raw.type is None or raw.type == "event" else _resolve_type(raw)
        schema = message_type.schema
        if message_type is not _EVENT_TYPE and schema.timestamp is not TimestampPolicy.ACTIVITY:
            return self._parse_control_message(message_type, raw)

        user = self.parse_required_id("user", raw.user)
        timezone = None if raw.timezone is None else parse_optional_timezone(raw.timezone)
        try:
            timestamp, utc_offset = self.parse_timestamp(raw.ts, timezone)
        except InvalidRecordError as error:
            if not (received and error.detail.endswith(OUT_OF_RANGE_ERROR_SUFFIX)):
                raise
            if message_type is _EVENT_TYPE and is_absent(raw.id):
                # A duplicate delivery would get another record's timestamp, so deduplicate by the original value.
                raw.id = json_value_to_text(raw.ts)
            timestamp, utc_offset = self.parse_timestamp(received, timezone)
            self.dropped_field_counts["ts"] += 1
        item = self.parse_required_id("item", raw.item) if schema.is_item_event else ""
        message = Message(message_type.name, user, timestamp, item, utc_offset)
        if message_type is not _EVENT_TYPE:
            self._parse_specific_fields(schema, raw, message)
        if raw.session is not None:
            message.session = _parse_optional_id("session", raw.session)
        if raw.context is not None:
            message.context = parse_context(raw.context)
        if raw.device is not None:
            message.device = self._parse_id_or_drop("device", raw.device)
        if raw.id is not None and schema.has_event_id:
            message.id = self._parse_id_or_drop("id", raw.id)
        if not timezone and raw.timezone is not None and parse_number(raw.timezone) is not None:
            self.dropped_field_counts["timezone"] += 1
        if raw.duration is not None or raw.lat is not None or raw.lon is not None:
            self._parse_numeric_fields(raw, message)
        return message

    def _parse_control_message(self, message_type: MessageType, raw: Any) -> Message:
        message = Message(message_type.name)
        if message_type.routing is not Routing.BROADCAST:
            message.user = self.parse_required_id("user", raw.user)
        elif not is_absent(raw.user):
            raise InvalidRecordError(
                "invalid", f"a {message_type.name} message applies to all users, so it must not have a `user` field"
            )
        self._parse_specific_fields(message_type.schema, raw, message)
        if message_type.routing is Routing.FORWARDABLE:
            message.is_forwarded = raw.id == FORWARDED_MESSAGE_ID
        if message_type.schema.timestamp is not TimestampPolicy.IGNORED:
            with contextlib.suppress(InvalidRecordError):  # A bad timestamp must not lose a deletion or a merge.
                message.ts, _ = self.parse_timestamp(raw.ts, parse_optional_timezone(raw.timezone))
        return message

    def _parse_specific_fields(self, schema: Schema, raw: Any, message: Message) -> None:
        for name, detail in schema.forbidden_fields.items():
            if not is_absent(getattr(raw, name)):
                raise InvalidRecordError("invalid", detail)
        for field in schema.fields:
            raw_value = getattr(raw, field.name)
            value = None if is_absent(raw_value) else self._parse_field(field, raw_value)
            if value is not None:
                setattr(message, field.name, value)
            elif field.is_required:
                raise InvalidRecordError("missing", f"no {field.name}")
        if schema.validate:
            schema.validate(message)

    def _parse_field(self, field: Field, value: Any) -> Any:
        match field.format:
            case FieldFormat.ID:
                return self.parse_required_id(field.name, value)
            case FieldFormat.LABEL:
                return _parse_label(field.name, value)
            case FieldFormat.REQUEST_ID:
                return value if type(value) is int else _parse_optional_id(field.name, value)
            case FieldFormat.ITEM_LIST:
                items = _parse_item_list(field, value)
                return items if items or field.keeps_empty_list else None

    def _parse_id_or_drop(self, name: str, value: Any) -> str | None:
        try:
            return _parse_optional_id(name, value)
        except InvalidRecordError:
            self.dropped_field_counts[name] += 1
            return None

    def _parse_numeric_fields(self, raw: Any, message: Message) -> None:
        duration = None if raw.duration is None else _parse_bounded_number("duration", raw.duration)
        if duration != duration:  # NaN
            self.dropped_field_counts["duration"] += 1
        else:
            message.duration = duration
        latitude = _parse_bounded_number("lat", raw.lat)
        longitude = _parse_bounded_number("lon", raw.lon)
        if latitude is not None and longitude is not None and not math.isnan(latitude + longitude):
            message.lat = latitude
            message.lon = longitude
        elif latitude is not None or longitude is not None:
            self.dropped_field_counts["place"] += 1


def parse_optional_timezone(value: Any) -> tzinfo | None:
    """Return the time zone that `value` names, or None if `value` is None or unknown."""
    try:
        return None if value is None else parse_timezone(json_value_to_text(value))
    except ValueError:
        return None


def parse_context(value: Any) -> dict[str, str] | None:
    """Return the context fields in `value`, or None if there are none.

    `value` is an object, an object as JSON text (in a table cell), or a scalar, which gets the key `context`.
    """
    if isinstance(value, str) and value.startswith("{"):
        value = try_parse_json(value)
    if not isinstance(value, dict | list | Exception):
        value = {"context": value}
    if not isinstance(value, dict) or len(value) > MAX_CONTEXT_FIELDS:
        raise InvalidRecordError("invalid", f"the context must be an object of at most {MAX_CONTEXT_FIELDS} fields")
    context = {}
    for name, field_value in value.items():
        if isinstance(field_value, dict | list):
            raise InvalidRecordError("invalid", f"the context's {name[:_MAX_QUOTED_LENGTH]} holds an object or a list")
        if not is_absent(field_value):
            context[name] = json_value_to_text(field_value)
    return context or None


def build_non_object_error(value: Any) -> InvalidRecordError:
    """Return the rejection for `value`, a result of `try_parse_json` that is not a JSON object."""
    return InvalidRecordError("not_json", str(value) if isinstance(value, Exception) else "not a JSON object")


def _resolve_type(raw: Any) -> MessageType:
    if is_absent(raw.type):
        return _EVENT_TYPE
    if raw.type not in MESSAGE_TYPES:
        type_name = json_value_to_text(raw.type)[:_MAX_QUOTED_LENGTH]
        raise InvalidRecordError("invalid", f"the type is {type_name}, not one of {', '.join(MESSAGE_TYPES.names)}")
    return MESSAGE_TYPES.get_type(raw)


def _parse_optional_id(name: str, value: Any) -> str | None:
    if is_absent(value):
        return None
    if not is_id_value(value):
        text = json_value_to_text(value)[:_MAX_QUOTED_LENGTH]
        raise InvalidRecordError("invalid", f"the {name} must be text or a whole number, not {text}")
    return json_value_to_text(value)


def _parse_label(name: str, value: Any) -> str | None:
    label = _parse_optional_id(name, value)
    if label and len(label) > MAX_LABEL_LENGTH:
        raise InvalidRecordError("id_too_long", f"the {name} is longer than {MAX_LABEL_LENGTH} characters")
    return label


def _parse_item_list(field: Field, value: Any) -> list[str]:
    items = try_parse_json(value) if isinstance(value, str) else value
    if not isinstance(items, list) or len(items) > field.max_items or not all(map(is_id_value, items)):
        raise InvalidRecordError("invalid", f"{field.name} must be a list of at most {field.max_items:,} items")
    return list(map(json_value_to_text, items))


def _parse_bounded_number(name: str, value: Any) -> float | None:
    """Return None for a null `value`, and NaN for one that is invalid or outside the range of the field `name`."""
    parsed = value if type(value) is float else parse_number(value, is_duration=name == "duration")
    minimum, maximum = NUMERIC_FIELD_RANGES[name]
    return parsed if parsed is None or minimum <= parsed <= maximum else math.nan
