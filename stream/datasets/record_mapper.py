"""Converts third-party JSON records to messages for `ingest`, with the same column mapping as for files."""

import collections
import functools
import logging
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import msgspec
import polars as pl

from ..settings import EngineSettings, InputSettings
from ..wire.boundary import convert_to_rejection
from ..wire.connect_envelope import unwrap_connect_envelope
from ..wire.frame_decoder import ERROR_COLUMN, frame_to_messages
from ..wire.messages import InvalidRecordError, Message
from ..wire.times import MAX_TIMESTAMP, OUT_OF_RANGE_ERROR_SUFFIX
from ..wire.values import try_parse_json
from . import json_reader
from .json_reader import LINE_NUMBER_COLUMN
from .schema_inference import ColumnMapping, infer_column_mapping
from .table_mapper import (
    FILTERED_PREFIX,
    decode_fields,
    get_configured_day_first,
    map_columns_to_fields,
    parse_time_range,
)

MAX_BODY_BYTES = 2**20
"""The size up to which a batch request is parsed, even if it exceeds the limit for a single event."""
_MAX_LOGGED_MAPPINGS = 20
_MAX_CACHED_MAPPINGS = 512
_MAX_FIELD_PATHS = 500

logger = logging.getLogger(__name__)


class MappedEvent(NamedTuple):
    """The result of mapping one event.

    Attributes
    ----------
    record_index
        The index of the record that contained the event.
    result
        The message, the reason why the event was rejected, or None if a filter excluded it.
    rejected_event_json
        The event's JSON, if it was rejected and its record contained several events.
    """

    record_index: int
    result: Message | InvalidRecordError | None
    rejected_event_json: bytes | None = None


class RecordMapper:
    """Maps JSON records to messages.

    The column mapping of each event is inferred from that event's fields alone, so no record affects another.

    Parameters
    ----------
    input_settings
        Column names, filters and parsing options.
    settings
        The engine settings that control decoding.

    Attributes
    ----------
    dropped_field_counts
        The number of invalid values that were ignored or replaced, by field.
    max_record_bytes
        Larger records are rejected without being parsed.
    """

    def __init__(self, input_settings: InputSettings, settings: EngineSettings) -> None:
        self._input_settings = input_settings
        self._settings = settings
        self._get_mapping = functools.lru_cache(maxsize=_MAX_CACHED_MAPPINGS)(self._infer_mapping)
        self._logged_mappings: set[str] = set()
        self.dropped_field_counts: collections.Counter[str] = collections.Counter()
        self.max_record_bytes = max(settings.max_record_bytes, MAX_BODY_BYTES)

        # These calls raise for an invalid setting at startup, instead of at the first record.
        infer_column_mapping([], input_settings, allow_missing_columns=True)
        parse_time_range(input_settings, settings)

    def map_records(
        self, records: Sequence[bytes | InvalidRecordError | None], timestamps: Sequence[float] = ()
    ) -> list[MappedEvent]:
        """Map the events in `records`.

        Parameters
        ----------
        records
            JSON values of Kafka records. An `InvalidRecordError` from an earlier stage is passed through.
        timestamps
            The Kafka timestamp of each record in seconds, if known. It replaces an event time that is out of range,
            as sent by a device whose clock is not set.

        Returns
        -------
        list[MappedEvent]
            One entry per event, in input order. A record that cannot be parsed gets one entry.
        """
        results: list[MappedEvent] = []
        # Events with the same mapping are decoded together. Each row is (index in `results`, event).
        groups: dict[str, tuple[ColumnMapping, list[tuple[int, Any]]]] = {}
        batch_request_events: dict[int, Any] = {}
        for record_index, record in enumerate(records):
            events = record if isinstance(record, InvalidRecordError) else self._parse_events(record or b"")
            if isinstance(events, InvalidRecordError):
                results.append(MappedEvent(record_index, events))
                continue
            for event, mapping_key, mapping in events:
                event_index = len(results)
                _, rows = groups.setdefault(mapping_key, (mapping, []))
                rows.append((event_index, event))
                if len(events) > 1:
                    batch_request_events[event_index] = event
                results.append(MappedEvent(record_index, None))

        fallback_timestamps = {
            event_index: str(timestamps[mapped_event.record_index])
            for event_index, mapped_event in enumerate(results)
            if timestamps and timestamps[mapped_event.record_index] < MAX_TIMESTAMP
        }
        for mapping, rows in groups.values():
            for event_index, result in self._map_rows(mapping, rows, fallback_timestamps):
                event_json = None
                if isinstance(result, InvalidRecordError) and event_index in batch_request_events:
                    event_json = msgspec.json.encode(batch_request_events[event_index])
                results[event_index] = MappedEvent(results[event_index].record_index, result, event_json)
        return results

    def _infer_mapping(self, header: tuple[str, ...]) -> tuple[str, ColumnMapping]:
        """Return (grouping key, column mapping) for events with the field paths `header`, and log new mappings."""
        mapping = infer_column_mapping(header, self._input_settings, allow_missing_columns=True)
        if {"user", "item"} <= mapping.field_columns.keys() and len(self._logged_mappings) < _MAX_LOGGED_MAPPINGS:
            description = str(mapping)
            if description not in self._logged_mappings:
                logger.info("column mapping inferred mapping=%a", description)
                self._logged_mappings.add(description)
        return repr(mapping), mapping

    def _parse_events(self, record: bytes) -> list[tuple[Any, str, ColumnMapping]] | InvalidRecordError:
        """Return (event, grouping key, column mapping) for each event in `record`, or the reason to reject it."""
        try:
            events = []
            if len(record) <= self.max_record_bytes:
                events = json_reader.extract_events(unwrap_connect_envelope(try_parse_json(record)))
            # The limit applies per event. A record that was too large to parse has no events, so it fails here too.
            if len(record) > self._settings.max_record_bytes * len(events):
                return InvalidRecordError("too_large", f"{len(record)} bytes, over --max-record-bytes")
            parsed_events = []
            for event in events:
                header = tuple(json_reader.list_field_paths(event)[:_MAX_FIELD_PATHS]) if type(event) is dict else ()
                parsed_events.append((event, *self._get_mapping(header)))
        except Exception as error:
            return convert_to_rejection(error)
        return parsed_events

    def _map_rows(
        self, mapping: ColumnMapping, rows: Sequence[tuple[int, Any]], fallback_timestamps: dict[int, str]
    ) -> list[tuple[int, Message | InvalidRecordError]]:
        """Map `rows` as one frame. If that raises, bisect them, so that only the rows that cause it are rejected."""
        previous_dropped_field_counts = self.dropped_field_counts.copy()
        try:
            event_indices, events = zip(*rows, strict=True)
            frame = json_reader.objects_to_frame(event_indices, events, mapping.referenced_columns)
            fields = map_columns_to_fields(frame, mapping, default_user_id=None)
            return list(self._decode_rows(mapping, fields, fallback_timestamps))
        except (Exception, pl.exceptions.PanicException) as error:
            self.dropped_field_counts = previous_dropped_field_counts
            if len(rows) == 1:
                event_index, _ = rows[0]
                return [(event_index, convert_to_rejection(error))]
        middle = len(rows) // 2
        return [
            *self._map_rows(mapping, rows[:middle], fallback_timestamps),
            *self._map_rows(mapping, rows[middle:], fallback_timestamps),
        ]

    def _decode_rows(
        self, mapping: ColumnMapping, fields: pl.DataFrame, fallback_timestamps: dict[int, str]
    ) -> Iterator[tuple[int, Message | InvalidRecordError]]:
        """Yield (event index, result) for each row that is not filtered. `LINE_NUMBER_COLUMN` is the event index."""
        day_first = get_configured_day_first(mapping.input_settings)
        valid_rows, skipped_rows = decode_fields(fields, mapping, self._settings, day_first, self.dropped_field_counts)
        yield from zip(valid_rows[LINE_NUMBER_COLUMN].to_list(), frame_to_messages(valid_rows), strict=True)
        if skipped_rows.is_empty():
            return

        is_out_of_range = pl.col(ERROR_COLUMN).str.ends_with(OUT_OF_RANGE_ERROR_SUFFIX)
        should_retry = is_out_of_range & pl.col(LINE_NUMBER_COLUMN).is_in(list(fallback_timestamps))
        retry_indices = skipped_rows.filter(should_retry)[LINE_NUMBER_COLUMN]
        if len(retry_indices):
            retry_fields = fields.filter(pl.col(LINE_NUMBER_COLUMN).is_in(retry_indices.implode()))
            self.dropped_field_counts["ts"] += len(retry_fields)
            yield from self._decode_rows(mapping, _replace_timestamps(retry_fields, fallback_timestamps), {})
            skipped_rows = skipped_rows.filter(~should_retry)

        missing_flags = [f"--{name}-column" for name in ("user", "time", "item") if name not in mapping.field_columns]
        for event_index, error in skipped_rows.select(LINE_NUMBER_COLUMN, ERROR_COLUMN).iter_rows():
            if error.startswith(FILTERED_PREFIX):
                continue
            reason, detail = error.split(": ", 1)
            if reason == "missing" and missing_flags:
                detail += f"; name the field with {', '.join(missing_flags)}"
            yield event_index, InvalidRecordError(reason, detail)


def _replace_timestamps(fields: pl.DataFrame, timestamps: dict[int, str]) -> pl.DataFrame:
    """Set each row's time from `timestamps`, which is keyed by event index.

    A duplicate delivery is a separate Kafka record with a different timestamp. To keep duplicates detectable, an
    event without an id gets its original time as the id.
    """
    event_ids = pl.coalesce("id", "ts") if "id" in fields else pl.col("ts")
    return fields.with_columns(id=event_ids, ts=pl.col(LINE_NUMBER_COLUMN).replace_strict(timestamps))
