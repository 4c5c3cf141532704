"""Combines the rows of one or more tables into a `Dataset` sorted by time, and counts the rows that are skipped."""

import collections
import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
import polars as pl

from ..engine import MessageBatch
from ..errors import NextappError
from ..settings import EngineSettings, InputSettings
from ..wire.frame_decoder import DST_FOLD_SECONDS_COLUMN, ERROR_COLUMN, factorize_rows, frame_to_messages
from ..wire.messages import MESSAGE_TYPES, Message
from . import schema_validation
from .json_reader import LINE_NUMBER_COLUMN
from .readers import STDIN_PATH, TableReader, derive_user_ids, find_dataset_files, open_table
from .row_order import SORT_KEY_COLUMN, normalize_row_order
from .schema_inference import ColumnMapping, infer_column_mapping
from .table_mapper import FILTERED_PREFIX, decode_fields, get_configured_day_first, map_columns_to_fields

_MAX_EXAMPLES = 5
_CHUNK_ROWS = 500_000
_REQUIRED_COLUMNS = ("user", "item", "ts", "utc_offset", DST_FOLD_SECONDS_COLUMN)
"""Columns that are retained even if all their values are null."""


class RejectedRow(NamedTuple):
    """An invalid row: its `file`, its 1-based `line`, and the `problem` in the format "reason: detail"."""

    file: str
    line: int
    problem: str

    def __str__(self) -> str:
        return f"{self.file}, line {self.line}: {_get_error_detail(self.problem)}"


def _get_error_detail(error: str) -> str:
    """Return the detail of a row error in the format "reason: detail"."""
    return error.partition(": ")[2]


def _count_values(values: pl.Series) -> dict[str, int]:
    return dict(values.value_counts().iter_rows())


@dataclasses.dataclass
class ReadStatistics:
    """Counts and diagnostics collected while a dataset is read.

    Attributes
    ----------
    column_mappings
        The column mapping of each file, by file name.
    row_count
        The number of rows read, including filtered and rejected ones.
    filter_counts
        The number of rows excluded by each filter.
    rejection_counts
        The number of invalid rows, by reason.
    dropped_field_counts
        The number of invalid values in each optional field. Their rows are read without the field.
    rejected_examples
        The first few invalid rows.
    data_warnings
        Descriptions of values that are valid but probably unintended.
    """

    column_mappings: dict[str, ColumnMapping] = dataclasses.field(default_factory=dict)
    row_count: int = 0
    filter_counts: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    rejection_counts: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    dropped_field_counts: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    rejected_examples: list[RejectedRow] = dataclasses.field(default_factory=list)
    data_warnings: list[str] = dataclasses.field(default_factory=list)

    @property
    def filtered_count(self) -> int:
        """The number of rows excluded by filters."""
        return self.filter_counts.total()

    @property
    def rejected_count(self) -> int:
        """The number of invalid rows."""
        return self.rejection_counts.total()

    @property
    def warnings(self) -> list[str]:
        """The warnings to show to the user. Rejected rows are reported separately."""
        dropped_field_warnings = [
            f"{count:,} rows have a bad {field}, and are read without it"
            for field, count in self.dropped_field_counts.items()
        ]
        return dropped_field_warnings + self.data_warnings[:_MAX_EXAMPLES]

    def record_skipped_rows(self, file: str, skipped_rows: pl.DataFrame) -> list[RejectedRow]:
        """Count the filtered and rejected `skipped_rows` of `file`, and return the first few rejected ones."""
        errors = skipped_rows[ERROR_COLUMN]
        is_filtered = errors.str.starts_with(FILTERED_PREFIX)
        self.filter_counts.update(_count_values(errors.filter(is_filtered)))

        rejected_rows = skipped_rows.filter(~is_filtered).select(LINE_NUMBER_COLUMN, ERROR_COLUMN)
        self.rejection_counts.update(_count_values(rejected_rows[ERROR_COLUMN].str.extract(r"^\w+", 0)))
        examples = [RejectedRow(file, *row) for row in rejected_rows.head(_MAX_EXAMPLES).iter_rows()]
        self.rejected_examples = (self.rejected_examples + examples)[:_MAX_EXAMPLES]
        return examples


def _frame_to_batch(frame: pl.DataFrame) -> MessageBatch:
    """Return the equivalent of `MessageBatch.from_messages(frame_to_messages(frame))`.

    This is faster, because it creates one `Message` per distinct combination of extended fields, not one per row.
    """
    # Extended fields are those that do not fit in the fixed-size rows of a batch.
    field_names = dict.fromkeys(["type", "context", "id", *MESSAGE_TYPES.specific_fields])
    extended_fields = frame.select(name for name in field_names if name != "item" and name in frame)
    # An event's id is stored in its batch row, so only a query needs its id in the extended message.
    if "id" in extended_fields and "type" in extended_fields:
        extended_fields = extended_fields.with_columns(pl.when(pl.col("type") == "query").then("id"))
    elif "id" in extended_fields:
        extended_fields = extended_fields.drop("id")

    batch = MessageBatch.from_frame(frame)
    if not extended_fields.width:
        return batch
    first_row_indices, group_indices = factorize_rows(extended_fields, len(frame))
    return batch.attach_extended_messages(frame_to_messages(extended_fields[first_row_indices]), group_indices)


@dataclasses.dataclass
class Dataset:
    """Valid messages in time order.

    Attributes
    ----------
    frame
        One row per message and one column per message field.
    settings
        The engine settings with which the rows were decoded.
    read_statistics
        Counts and diagnostics from reading the input.
    """

    frame: pl.DataFrame
    settings: EngineSettings
    read_statistics: ReadStatistics

    def __len__(self) -> int:
        return len(self.frame)

    @property
    def events(self) -> pl.DataFrame:
        """The rows of type `event`, which `frame` stores with a null type."""
        return self.frame.filter(pl.col("type").is_null()) if "type" in self.frame else self.frame

    def iter_messages(self, batch_size: int = 8192) -> Iterator[Sequence[Message]]:
        """Yield the rows as sequences of at most `batch_size` messages."""
        return map(frame_to_messages, self.frame.iter_slices(batch_size))

    def iter_batches(self, batch_size: int = 16_384) -> Iterator[MessageBatch]:
        """Yield the rows as columnar batches of at most `batch_size` messages."""
        return map(_frame_to_batch, self.frame.iter_slices(batch_size))

    def slice_rows(self, start: int, end: int) -> Dataset:
        """Return a dataset with the rows from index `start` up to, but not including, `end`."""
        return dataclasses.replace(self, frame=self.frame[start:end])

    def filter_rows(self, predicate: pl.Expr | pl.Series) -> Dataset:
        """Return a dataset with the rows for which `predicate` is true."""
        return dataclasses.replace(self, frame=self.frame.filter(predicate))


def read_dataset(paths: Sequence[str | Path], input_settings: InputSettings, settings: EngineSettings) -> Dataset:
    """Read files into one dataset.

    Parameters
    ----------
    paths
        Files, directories to search recursively, or "-" for standard input.
    input_settings
        Column names, filters and parsing options.
    settings
        The engine settings that control decoding, such as the default time zone.

    Raises
    ------
    NextappError
        If a file is unreadable, its columns are ambiguous, most of its rows are invalid, or no rows remain.
    """
    statistics = ReadStatistics()
    frames = [
        read_file_rows(file, default_user_id, input_settings, settings, statistics)
        for file, default_user_id in derive_user_ids(find_dataset_files(paths)).items()
    ]
    return build_dataset(frames, settings, statistics)


def read_dataset_chunks(
    paths: Sequence[str | Path], input_settings: InputSettings, settings: EngineSettings, statistics: ReadStatistics
) -> Iterator[Dataset]:
    """Yield the rows of `read_dataset(paths, input_settings, settings)` in the same order, in chunks.

    Only files that overlap in time are in memory together. This takes an extra pass over the files to find their
    start times. `statistics` is updated as the files are read.
    """
    default_user_ids = derive_user_ids(find_dataset_files(paths))
    start_times = dict.fromkeys(default_user_ids, 0.0)
    if len(default_user_ids) > 1 and STDIN_PATH not in default_user_ids:
        for file, default_user_id in default_user_ids.items():
            frame = read_file_rows(file, default_user_id, input_settings, settings, ReadStatistics())
            start_times[file] = frame[SORT_KEY_COLUMN].to_numpy().min() if len(frame) else 0.0

    sorted_files = sorted(default_user_ids, key=start_times.__getitem__)
    next_start_times = [*(start_times[file] for file in sorted_files[1:]), np.inf]
    buffered_frames: dict[str, pl.DataFrame] = {}
    has_yielded = False
    for file, next_start_time in zip(sorted_files, next_start_times, strict=True):
        buffered_frames[file] = read_file_rows(file, default_user_ids[file], input_settings, settings, statistics)
        # Rows with equal times follow the order of the files in `paths`, so restore that order.
        buffered_frames = {
            name: buffered_frames[name] for name in default_user_ids if len(buffered_frames.get(name, ()))
        }
        is_ready = pl.col(SORT_KEY_COLUMN) < next_start_time
        ready_frames = [frame.filter(is_ready) for frame in buffered_frames.values()]
        buffered_frames = {name: frame.filter(~is_ready) for name, frame in buffered_frames.items()}
        # If all files are empty, build_dataset raises the error that explains why.
        if any(map(len, ready_frames)) or (not has_yielded and next_start_time == np.inf):
            has_yielded = True
            yield build_dataset(ready_frames, settings, statistics)


def read_file_rows(
    file: str,
    default_user_id: str,
    input_settings: InputSettings,
    settings: EngineSettings,
    statistics: ReadStatistics,
) -> pl.DataFrame:
    """Open `file` and pass it to `read_table_rows` with the other arguments. Errors are prefixed with its name."""
    source_name = "standard input" if file == STDIN_PATH else file
    try:
        with open_table(file, input_settings) as table:
            return read_table_rows(table, source_name, default_user_id, input_settings, settings, statistics)
    except NextappError as error:
        raise NextappError(f"{source_name}: {error}") from None


def _read_text_fields(
    table: TableReader, default_user_id: str, input_settings: InputSettings
) -> tuple[ColumnMapping, pl.DataFrame] | None:
    """Return the validated column mapping and a text column per message field, or None if `table` has no rows."""
    if not (input_settings.item_column or input_settings.user_column or input_settings.time_column):
        input_settings = msgspec.structs.replace(input_settings, **table.inferred_settings)
    rows = table.read_rows(
        lambda header: schema_validation.select_columns_to_read(header, infer_column_mapping(header, input_settings))
    )
    if rows.is_empty():
        return None
    if not table.header:
        first_error = rows[ERROR_COLUMN][0]
        detail = _get_error_detail(first_error) if first_error else "it has no fields"
        raise NextappError(f"line {rows[LINE_NUMBER_COLUMN][0]}: {detail}")

    mapping = infer_column_mapping(table.header, input_settings)
    mapping = schema_validation.validate_column_mapping(mapping, table.header, rows)
    fields = map_columns_to_fields(rows, mapping, default_user_id)
    if "type" in fields and not fields["type"].is_in(MESSAGE_TYPES.names).any():
        # No value is a message type, so the file uses the column name "type" for something else.
        fields = fields.drop("type")
    return mapping, fields


def read_table_rows(
    table: TableReader,
    source_name: str,
    default_user_id: str,
    input_settings: InputSettings,
    settings: EngineSettings,
    statistics: ReadStatistics,
) -> pl.DataFrame:
    """Decode the valid rows of one table. Its columns, date format and row order are inferred from it alone.

    Parameters
    ----------
    table
        The table to read.
    source_name
        The name of the table in `statistics`.
    default_user_id
        The user of all rows if the table has no user column.
    input_settings
        Column names, filters and parsing options.
    settings
        The engine settings that control decoding.
    statistics
        Updated in place.

    Returns
    -------
    pl.DataFrame
        The valid rows with `SORT_KEY_COLUMN`. A table that is sorted newest first is reversed.

    Raises
    ------
    NextappError
        If the columns or dates are ambiguous, or if more rows are invalid than valid.
    """
    text_fields = _read_text_fields(table, default_user_id, input_settings)
    if text_fields is None:
        return pl.DataFrame()
    mapping, fields = text_fields
    statistics.column_mappings[source_name] = mapping
    statistics.row_count += len(fields)
    day_first = get_configured_day_first(mapping.input_settings)
    if day_first is None:
        day_first = schema_validation.detect_day_first(fields["ts"])

    valid_chunks = []
    rejected_examples = []
    previous_rejected_count = statistics.rejected_count
    for chunk in fields.iter_slices(_CHUNK_ROWS):
        valid_rows, skipped_rows = decode_fields(chunk, mapping, settings, day_first, statistics.dropped_field_counts)
        valid_chunks.append(valid_rows.drop(LINE_NUMBER_COLUMN).cast({"user": pl.Categorical, "item": pl.Categorical}))
        rejected_examples += statistics.record_skipped_rows(source_name, skipped_rows)
    frame = pl.concat(valid_chunks, how="diagonal")

    rejected_count = statistics.rejected_count - previous_rejected_count
    if rejected_count > len(frame):
        example = rejected_examples[0]
        raise NextappError(
            f"{rejected_count:,} of {rejected_count + len(frame):,} rows are unusable, read as {mapping}. "
            f"Line {example.line}: {_get_error_detail(example.problem)}"
        )
    schema_validation.validate_event_ids(frame, mapping)
    statistics.data_warnings += [
        warning
        for warning in schema_validation.find_data_warnings(frame, mapping)
        if warning not in statistics.data_warnings
    ]
    null_columns = [name for name in frame.columns if name not in _REQUIRED_COLUMNS and frame[name].is_null().all()]
    return normalize_row_order(frame.drop(null_columns))


def build_dataset(frames: list[pl.DataFrame], settings: EngineSettings, statistics: ReadStatistics) -> Dataset:
    """Merge `frames` from `read_table_rows` by time into a dataset with `settings` and `statistics`.

    The list `frames` is cleared, so that its memory can be released before sorting.

    Raises
    ------
    NextappError
        If the frames have no rows.
    """
    frames[:] = [frame for frame in frames if len(frame)]
    if not frames and statistics.filter_counts:
        most_common_filter, _ = statistics.filter_counts.most_common(1)[0]
        cause = most_common_filter.removeprefix(FILTERED_PREFIX)
        raise NextappError(f"nothing to read: all {statistics.row_count:,} rows were filtered out, as {cause}")
    if not frames:
        raise NextappError("nothing to read: there are no rows")

    frame = pl.concat(frames, how="diagonal")
    frames.clear()
    if not frame[SORT_KEY_COLUMN].is_sorted():
        frame = frame.sort(SORT_KEY_COLUMN, maintain_order=True)
    return Dataset(frame.drop(SORT_KEY_COLUMN), settings, statistics)
