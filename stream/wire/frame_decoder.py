"""Vectorized decoding of a dataframe of text columns.

This module validates nothing itself. It groups the rows that differ only in trivially valid values, and passes one
row of each group to `MessageDecoder`. Timestamps that differ only in minutes and seconds are grouped in the same way.
"""

import collections
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np
import polars as pl

from .boundary import convert_to_rejection
from .decoder import NUMERIC_FIELD_RANGES, MessageDecoder, parse_context, parse_optional_timezone
from .messages import FORWARDED_MESSAGE_ID, MESSAGE_TYPES, Message, Routing
from .schema import FieldFormat, TimestampPolicy
from .times import EPOCH_FORMATS, MAX_TIMESTAMP, MIN_TIMESTAMP
from .values import try_parse_json

ERROR_COLUMN = "\0problem"
"""The column that says why a row was rejected or filtered, as `reason: detail`."""
DST_FOLD_SECONDS_COLUMN = "\0later"
"""For a local time that occurs twice when daylight saving time ends, the seconds until its second occurrence."""
JSON_CELL_PREFIX = "\0"
"""Precedes the JSON of a cell value that is neither text nor a whole number, and so is not a valid id.

Text that starts with this prefix is escaped in the same way.
"""
CONTEXT_COLUMN_PREFIX = "context."
"""Precedes the name of a context field in the name of its column."""
MESSAGE_FIELDS = Message.__struct_fields__

_COMMON_ID_FIELDS = ("user", "item", "session", "id", "device")
_LIST_FIELDS = [name for name, field in MESSAGE_TYPES.specific_fields.items() if field.format is FieldFormat.ITEM_LIST]
ID_FIELDS = (
    *_COMMON_ID_FIELDS,
    *(name for name in MESSAGE_TYPES.specific_fields if name not in (*_COMMON_ID_FIELDS, *_LIST_FIELDS)),
)
_JSON_FIELDS = ("context", *_LIST_FIELDS)
_BOUNDED_TIMESTAMP_TYPES = [
    message_type.name
    for message_type in MESSAGE_TYPES.entries
    if message_type.schema.timestamp is TimestampPolicy.BOUNDED
]
_COLUMN_DTYPES = (
    dict.fromkeys(MESSAGE_FIELDS, pl.String)
    | dict.fromkeys(["ts", *NUMERIC_FIELD_RANGES], pl.Float64)
    | {"utc_offset": pl.Int32}
)
_REQUIRED_COLUMNS = ("user", "item", "ts", ERROR_COLUMN)

# The groups are: the text before the minutes, the minutes, the seconds, their fraction, and the remaining text.
_TIME_OF_DAY_PATTERN = r"^(.*?[T\s][0-9][0-9]?:)([0-5][0-9])(?::([0-5][0-9]|60)(?:[.,]([0-9]+))?)?([^0-9:.,].*)?$"
_QUARTER_HOUR_SECONDS = 900
_DAY_SECONDS = 86400
# Epoch values outside this range can be dates such as 20270102, so `MessageDecoder` parses them.
_MIN_VECTORIZED_SECONDS = 10**8
_MAX_VECTORIZED_SECONDS = 10**10


def decode_frame(fields: pl.DataFrame, decoder: MessageDecoder) -> pl.DataFrame:
    """Decode `fields`, which has a text column for each input field, with `decoder`.

    The result has a column for each `Message` field that has a value in any row. It always has `user`, `item`, `ts`,
    `utc_offset`, `ERROR_COLUMN` and `DST_FOLD_SECONDS_COLUMN`. The `type` of an event is null.
    """
    trivial_values = _parse_trivial_values(fields, decoder)
    group_keys = {}
    for name in fields.columns:
        if name not in trivial_values:
            group_keys[name] = fields[name]
        elif trivial_values[name].has_nulls():
            group_keys[name] = fields[name].set(trivial_values[name].is_not_null(), "")
    first_indices, group_indices = factorize_rows(pl.DataFrame(group_keys), len(fields))
    decoded_rows = _decode_groups(fields[first_indices], np.bincount(group_indices).tolist(), decoder)

    columns = {name: trivial_values[name] for name in (DST_FOLD_SECONDS_COLUMN, "utc_offset")}
    for name in (*MESSAGE_FIELDS, ERROR_COLUMN):
        group_values = pl.Series([row.get(name) for row in decoded_rows], dtype=_COLUMN_DTYPES.get(name, pl.String))
        row_values = trivial_values.get(name)
        has_values = group_values.null_count() < len(group_values)
        if row_values is not None and not group_values.has_nulls() and not row_values.has_nulls():
            columns[name] = row_values
        elif name != "utc_offset" and (has_values or name in _REQUIRED_COLUMNS):
            values = group_values.gather(group_indices)
            if row_values is not None:
                values = row_values.zip_with(values.is_not_null() & row_values.is_not_null(), values)
            columns[name] = values
    has_local_time = pl.col("ts").is_not_null()
    if "type" in columns:
        has_local_time &= ~pl.col("type").is_in(_BOUNDED_TIMESTAMP_TYPES).fill_null(False)
    return pl.DataFrame(columns).with_columns(pl.when(has_local_time).then("utc_offset"))


def frame_to_messages(frame: pl.DataFrame) -> Sequence[Message]:
    """Return the messages in `frame`, whose rows are results of `decode_frame` that have no error."""
    default_message = Message()
    columns = []
    for name in MESSAGE_FIELDS:
        default = getattr(default_message, name)
        if name not in frame:
            columns.append([default] * len(frame))
        elif name in _JSON_FIELDS:
            columns.append([text and try_parse_json(text) for text in frame[name].to_list()])
        else:
            columns.append([default if value is None else value for value in frame[name].to_list()])
    messages = list(map(Message, *columns, strict=True))
    if "type" in frame and "id" in frame:
        for index in (frame["id"].cast(pl.String) == FORWARDED_MESSAGE_ID).arg_true():
            if MESSAGE_TYPES.get_type(messages[index]).routing is Routing.FORWARDABLE:
                messages[index] = msgspec.structs.replace(messages[index], id=None, is_forwarded=True)
    return messages


def factorize_rows(keys: pl.DataFrame, row_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Group the equal rows of `keys`. Return the index of each group's first row, and the group index of each row.

    `row_count` is needed because `keys` may have no columns.
    """
    if not keys.width or not row_count:
        return np.arange(min(row_count, 1)), np.zeros(row_count, int)
    key_columns = [pl.nth(index) for index in range(keys.width)]
    indexed_keys = keys.with_columns(pl.row_index("\0index"))
    first_index_by_row = indexed_keys.select(pl.last().first().over(key_columns)).to_series().to_numpy()
    is_first = first_index_by_row == np.arange(row_count)
    return np.flatnonzero(is_first), (np.cumsum(is_first) - 1)[first_index_by_row]


def _parse_trivial_values(fields: pl.DataFrame, decoder: MessageDecoder) -> dict[str, pl.Series]:
    """Return the values that decode in the same way in any row, by column. All other values are null."""
    values = _parse_timestamps(fields["ts"], fields.get_column("timezone", default=None), decoder)
    for name in fields.columns:
        column = pl.col(name)
        if name in _COMMON_ID_FIELDS:
            is_short = column.str.len_bytes() <= decoder.settings.max_id_length
            is_valid = is_short & ~column.str.starts_with(JSON_CELL_PREFIX)
            values[name] = fields.select(pl.when(is_valid).then(column)).to_series()
        elif name in NUMERIC_FIELD_RANGES:
            numeric_column = column.cast(pl.Float64, strict=False)
            is_valid = numeric_column.is_between(*NUMERIC_FIELD_RANGES[name])
            values[name] = fields.select(pl.when(is_valid).then(numeric_column)).to_series()
    return values


def _parse_timestamps(text: pl.Series, timezones: pl.Series | None, decoder: MessageDecoder) -> dict[str, pl.Series]:
    """Return the columns `ts`, which is null where `text` is invalid, `utc_offset` and `DST_FOLD_SECONDS_COLUMN`."""
    has_timezones = timezones is not None or bool(decoder.settings.timezone)
    epoch_seconds = _parse_epoch_values(text)
    if not has_timezones and len(text) and epoch_seconds.min() >= MIN_TIMESTAMP and epoch_seconds.max() < MAX_TIMESTAMP:
        nulls = pl.Series([None], dtype=pl.Int32).new_from_index(0, len(text))
        return {"ts": pl.Series(epoch_seconds), "utc_offset": nulls, DST_FOLD_SECONDS_COLUMN: nulls}

    # A time zone changes its offset only on a quarter hour, so all times in a bucket have the same offset.
    bucket_seconds = _QUARTER_HOUR_SECONDS if has_timezones else _DAY_SECONDS
    is_epoch_value = pl.Series(~np.isnan(epoch_seconds))
    keys = pl.DataFrame({"epoch": pl.Series(epoch_seconds // bucket_seconds * bucket_seconds, nan_to_null=True)})
    microseconds = 0
    if not is_epoch_value.all():
        text_keys, microseconds = _truncate_text_timestamps(text.set(is_epoch_value, None), bucket_seconds)
        keys = keys.hstack(text_keys) if is_epoch_value.any() else text_keys
    if timezones is not None:
        keys = keys.with_columns(timezone=timezones)
    first_indices, group_indices = factorize_rows(keys, len(text))
    buckets = _parse_buckets(keys[first_indices], decoder, has_timezones=has_timezones)
    bucket_starts, utc_offsets, fold_seconds = buckets[:, group_indices]
    text_seconds = np.where(microseconds, (bucket_starts * 1e6 + microseconds) / 1e6, bucket_starts)
    columns = {
        "ts": np.where(np.isnan(epoch_seconds + bucket_starts), text_seconds, epoch_seconds),
        "utc_offset": utc_offsets,
        DST_FOLD_SECONDS_COLUMN: np.where(fold_seconds > 0, fold_seconds, np.nan),
    }
    return {
        name: pl.Series(values, nan_to_null=True).cast(_COLUMN_DTYPES.get(name, pl.Int32))
        for name, values in columns.items()
    }


def _parse_buckets(keys: pl.DataFrame, decoder: MessageDecoder, *, has_timezones: bool) -> np.ndarray:
    """Return three rows with each bucket's start timestamp, UTC offset and fold seconds. NaN means none."""
    buckets = np.full((3, len(keys)), np.nan)
    for index, key in enumerate(keys.iter_rows(named=True)):
        value = key.get("epoch") or key["prefix"]
        if key.get("minute") is not None:
            value += f"{key['minute']:02}:00{key['suffix'] or ''}"
        try:
            timezone = parse_optional_timezone(key.get("timezone"))
            timestamp, utc_offset = decoder.parse_timestamp(value, timezone)
            buckets[:2, index] = (timestamp, utc_offset)
            if has_timezones and isinstance(value, str):
                buckets[2, index] = decoder.parse_timestamp(value, timezone, fold=1)[0] - timestamp
        except Exception as error:
            convert_to_rejection(error)  # `ts` stays null, so `_decode_row` rejects these rows with their reason.
    return buckets


def _parse_epoch_values(text: pl.Series) -> np.ndarray:
    """Return the numbers in `text`, in any of `EPOCH_FORMATS`, as seconds since 1970. Other values become NaN."""
    numbers = text.cast(pl.Int64, strict=False).cast(pl.Float64)
    if numbers.null_count() > text.null_count() or text.str.starts_with("+").any():
        numbers = text.cast(pl.Float64, strict=False).set(text.str.contains(r"[^0-9.]").fill_null(False), None)
    values = numbers.to_numpy()
    min_values, units_per_second, origins = np.array(EPOCH_FORMATS).T
    value_range = np.array([numbers.min(), numbers.max()], float)
    first_format, last_format = np.searchsorted(min_values, value_range, "right") - 1
    formats = first_format if first_format == last_format else np.searchsorted(min_values, values, "right") - 1
    seconds = values / np.where(units_per_second, units_per_second, np.nan)[formats] - origins[formats]
    seconds[~((seconds >= _MIN_VECTORIZED_SECONDS) & (seconds < _MAX_VECTORIZED_SECONDS))] = np.nan
    return seconds


def _truncate_text_timestamps(text: pl.Series, bucket_seconds: int) -> tuple[pl.DataFrame, np.ndarray]:
    """Round the timestamps in `text` down to a multiple of `bucket_seconds`, or to the hour if that is longer.

    Return them as the columns `prefix`, `minute` and `suffix`, and the microseconds that rounding removed.
    """
    groups = text.str.extract_groups(_TIME_OF_DAY_PATTERN).struct.unnest()
    prefix, minute, second, fraction, suffix = groups.get_columns()
    minutes = minute.cast(pl.Int64)
    bucket_minutes = min(bucket_seconds // 60, 60)
    microseconds = (minutes % bucket_minutes * 60 + second.cast(pl.Int64).fill_null(0)) * 10**6
    if fraction.null_count() < len(fraction):
        microseconds += fraction.str.head(6).str.pad_end(6, "0").cast(pl.Int64).fill_null(0)
    keys = {"prefix": prefix.fill_null(text), "minute": minutes // bucket_minutes * bucket_minutes, "suffix": suffix}
    return pl.DataFrame(keys), microseconds.fill_null(0).to_numpy()


def _decode_groups(first_rows: pl.DataFrame, group_sizes: list[int], decoder: MessageDecoder) -> list[dict[str, Any]]:
    """Decode the first row of each group, and count its dropped fields once for each row of the group."""
    decoded_rows = []
    dropped_field_counts = collections.Counter(decoder.dropped_field_counts)
    for row, group_size in zip(first_rows.iter_rows(named=True), group_sizes, strict=True):
        decoder.dropped_field_counts.clear()
        decoded_rows.append(_decode_row(row, decoder))
        for name in decoder.dropped_field_counts:
            dropped_field_counts[name] += group_size
    decoder.dropped_field_counts = dropped_field_counts
    return decoded_rows


def _decode_row(row: dict[str, Any], decoder: MessageDecoder) -> dict[str, Any]:
    """Return the fields of the message in `row`, or only `ERROR_COLUMN` if it is invalid."""
    fields = {name: value for name, value in row.items() if value is not None}
    for name in ID_FIELDS:
        if fields.get(name, "").startswith(JSON_CELL_PREFIX):
            fields[name] = _parse_json_cell(fields[name])
    context_columns = {
        name.removeprefix(CONTEXT_COLUMN_PREFIX): value
        for name, value in fields.items()
        if name.startswith(CONTEXT_COLUMN_PREFIX)
    }
    try:
        if context_columns:
            fields["context"] = (parse_context(fields.get("context")) or {}) | context_columns
        message = msgspec.to_builtins(decoder.decode_object(fields))
    except Exception as error:
        rejection = convert_to_rejection(error)
        return {ERROR_COLUMN: f"{rejection.reason}: {rejection.detail}"}
    if message.pop("is_forwarded", False):  # A frame can be exported, so it uses the wire encoding.
        message["id"] = FORWARDED_MESSAGE_ID
    return message | {name: msgspec.json.encode(message[name]).decode() for name in _JSON_FIELDS if name in message}


def _parse_json_cell(cell: str) -> Any:
    """Return the value of a `cell` that starts with `JSON_CELL_PREFIX`.

    A cell of a text file can have that prefix by chance, and is then returned unchanged.
    """
    text = cell.removeprefix(JSON_CELL_PREFIX)
    value = float(text) if text in ("inf", "-inf", "nan") else try_parse_json(text)
    return cell if isinstance(value, Exception) or type(value) is int else value
