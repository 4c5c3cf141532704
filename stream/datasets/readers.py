"""Finds input files, detects their format, and presents each as a `TableReader` of text columns."""

import contextlib
import dataclasses
import gzip
import io
import itertools
import os
import re
import sys
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import polars as pl

from ..errors import NextappError
from ..settings import InputSettings
from ..wire.frame_decoder import ERROR_COLUMN, JSON_CELL_PREFIX
from ..wire.values import try_parse_json
from . import csv_reader, json_reader
from .json_reader import LINE_NUMBER_COLUMN
from .presets import find_preset, get_batch_request_keys
from .schema_inference import format_column_names, has_time_and_item_columns

STDIN_PATH = "-"
DEFAULT_USER_ID = "user"
"""The user of an input that has neither a user column nor a file name."""

_FILE_SUFFIX_PATTERN = re.compile(r"\.((csv|tsv|txt|json|jsonl|ndjson|parquet|inter)(\.gz)?|gz)$", re.IGNORECASE)
_CHUNK_ROWS = 500_000
_CHUNK_OBJECTS = 50_000
_BUFFER_BYTES = 1 << 20
_SIGNATURE_BYTES = 512
_PREFIX_CHARACTERS = 1 << 20
_ARRAY_SAMPLE_ROWS = 100
_MAX_JSON_LINE_BYTES = 200 * 2**20  # Larger than the CSV limit, because a whole JSON array may be on one line.
_GZIP_SIGNATURE = b"\x1f\x8b"
_PARQUET_SIGNATURE = b"PAR1"
_UNSUPPORTED_FORMATS = {
    rb"PK\x03\x04": "a zip archive or a spreadsheet: unpack it, or save it as CSV",
    rb"\xd0\xcf\x11\xe0": "an Excel workbook: save it as CSV",
    rb"SQLite format 3\0": "an SQLite database: export a table as CSV, with `sqlite3 -csv -header FILE 'select ...'`",
    rb"(\xef\xbb\xbf)?\s*<(\?xml|!DOCTYPE|!doctype|\w+[^,;\t\n]*>\s*<)": "XML or HTML: convert it to CSV or JSON",
    rb"\x28\xb5\x2f\xfd|BZh\d1AY|\xfd7zXZ|7z\xbc\xaf|Rar!\x1a": "compressed in a format other than gzip: unpack it",
    rb"(?s).{257}ustar": "a tar archive: unpack it",
    rb"Obj\x01|ARROW1|ORC[\0-\x1f]|\x80[\x02-\x05]": "Avro, Arrow, ORC or a pickle: convert it to Parquet or CSV",
}
"""Maps a regular expression for the first bytes of a file to its format and the remedy."""

JsonChunk = tuple[list[int], list[Any]]
"""Line numbers, and the parsed JSON value on each of those lines."""
ColumnSelector = Callable[[list[str]], list[str]]
"""A function from a header to the names of the columns to read."""


@dataclasses.dataclass
class TableReader:
    """A table of text columns, independent of its file format.

    Attributes
    ----------
    header
        The column names. For JSON input, the list grows as rows are read.
    read_chunks
        Takes a `ColumnSelector`. Yields frames with the selected columns, `LINE_NUMBER_COLUMN` and `ERROR_COLUMN`.
    inferred_settings
        `InputSettings` fields inferred from the values of a table that has no column names.
    """

    header: list[str]
    read_chunks: Callable[[ColumnSelector], Iterator[pl.DataFrame]]
    inferred_settings: dict[str, Any] = dataclasses.field(default_factory=dict)

    def read_rows(self, select_columns: ColumnSelector) -> pl.DataFrame:
        """Read all rows of the columns that `select_columns` returns.

        A selected name that is not in `header` is a dotted path into the JSON text of a column.
        """

        def select_source_columns(header: list[str]) -> list[str]:
            return list(dict.fromkeys(map(self._get_source_column, select_columns(header))))

        chunks = list(self.read_chunks(select_source_columns))
        frame = pl.concat(chunks, how="diagonal", rechunk=False) if chunks else pl.DataFrame()
        if frame.is_empty():
            return frame
        for name in select_columns(self.header):
            if name not in frame:
                frame = frame.with_columns(self._extract_nested_column(frame, name))
        return frame

    def _get_source_column(self, name: str) -> str:
        """Return `name` if it is in the header, and otherwise the longest column name that is a parent path of it."""
        if name in self.header:
            return name
        return max((column for column in self.header if name.startswith(f"{column}.")), key=len)

    def _extract_nested_column(self, frame: pl.DataFrame, name: str) -> pl.Series:
        """Extract the path `name` from its source column in `frame`, parsing each distinct cell only once."""
        source_column = self._get_source_column(name)
        path = name[len(source_column) + 1 :]
        cells = frame.get_column(source_column, default=pl.Series([None] * len(frame), dtype=pl.String))
        distinct_cells = cells.drop_nulls().unique()
        values = [json_reader.get_value_at_path(cell, path) for cell in distinct_cells]
        replacements = json_reader.values_to_text_series(values)
        return cells.replace_strict(distinct_cells, replacements, default=None).cast(str).alias(name)


class _LineLengthLimiter(io.RawIOBase):
    """Wraps a binary `file`, and raises `NextappError` when a line exceeds `max_line_bytes`."""

    def __init__(self, file: Any, max_line_bytes: int) -> None:
        self._file = file
        self._max_line_bytes = max_line_bytes
        self._current_line_bytes = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._file.read(min(len(buffer), _BUFFER_BYTES))
        last_break_index = max(data.rfind(b"\n"), data.rfind(b"\r"))
        if last_break_index < 0:
            self._current_line_bytes += len(data)
        else:
            self._current_line_bytes = len(data) - last_break_index - 1
        if self._current_line_bytes > self._max_line_bytes:
            raise NextappError(f"it has a line of over {self._max_line_bytes >> 20} MB: put each event on its own line")
        buffer[: len(data)] = data
        return len(data)


def find_dataset_files(paths: Sequence[str | Path]) -> list[str]:
    """Return the distinct files in `paths`, with each directory replaced by the supported files below it.

    Raises
    ------
    NextappError
        If a path does not exist, or a directory contains no supported file.
    """
    files = []
    for path in map(Path, paths):
        if path.is_dir():
            files += _list_supported_files(path)
        elif path.exists() or str(path) == STDIN_PATH:
            files.append(path)
        else:
            raise NextappError(f"{path}: no such file or directory")
    return list(dict.fromkeys(map(str, files)))


def _list_supported_files(directory: Path) -> list[Path]:
    """Search `directory` recursively, ignoring files and directories whose names start with "." or "_"."""
    files = sorted(
        file
        for file in directory.rglob("*")
        if _FILE_SUFFIX_PATTERN.search(file.name)
        and file.is_file()
        and not any(name.startswith((".", "_")) for name in file.relative_to(directory).parts)
    )
    if not files:
        raise NextappError(f"{directory} contains no CSV, TSV, JSON or Parquet file")
    return files


def derive_user_ids(files: Sequence[str]) -> dict[str, str]:
    """Map each of `files` to the user id that its rows get if it has no user column.

    The id is the file's path relative to the common parent directory of `files`, without its suffix.
    """
    paths = [Path(file).absolute() for file in files]
    common_directory = os.path.commonpath([path.parent for path in paths])
    user_ids = [_FILE_SUFFIX_PATTERN.sub("", path.relative_to(common_directory).as_posix()) for path in paths]
    return {
        file: DEFAULT_USER_ID if file == STDIN_PATH else user_id for file, user_id in zip(files, user_ids, strict=True)
    }


@contextlib.contextmanager
def open_table(path: str, input_settings: InputSettings) -> Iterator[TableReader]:
    """Open the file at `path`, or standard input for "-". The format is detected from the content.

    `input_settings` provides the text encoding, and the column names that identify a header row or an event array.

    Raises
    ------
    NextappError
        If the format is unsupported, or if reading fails, including within the `with` block.
    """
    try:
        with contextlib.ExitStack() as stack:
            file: Any = sys.stdin.buffer if path == STDIN_PATH else stack.enter_context(Path(path).open("rb"))
            if file.peek(len(_GZIP_SIGNATURE)).startswith(_GZIP_SIGNATURE):
                file = gzip.GzipFile(fileobj=file)
            first_bytes = file.peek(_SIGNATURE_BYTES)
            if first_bytes.startswith(_PARQUET_SIGNATURE):
                yield create_frame_reader(_scan_parquet(path, file))
            else:
                yield _create_text_reader(_open_text(file, first_bytes, input_settings.encoding), input_settings)
    except UnicodeError:
        raise NextappError(
            f"it is not {input_settings.encoding} text: give its --encoding, such as cp1252 or utf-16"
        ) from None
    except (OSError, EOFError, zlib.error, pl.exceptions.PolarsError) as error:
        raise NextappError(f"it can't be read: {str(error).splitlines()[0]}") from None


def _scan_parquet(path: str, file: Any) -> pl.LazyFrame:
    """Scan an uncompressed regular file lazily. Other input is read into memory, as Parquet needs random access."""
    if Path(path).is_file() and not isinstance(file, gzip.GzipFile):
        return pl.scan_parquet(path, glob=False, hive_partitioning=True)
    return pl.scan_parquet(file.read())


def _open_text(file: Any, first_bytes: bytes, encoding: str) -> IO[str]:
    """Decode the binary `file` with a line length limit, unless `first_bytes` indicate an unsupported format."""
    for signature, description in _UNSUPPORTED_FORMATS.items():
        if re.match(signature, first_bytes):
            raise NextappError(f"it is {description}")
    is_json = re.match(rb"[^\w\"]*[\[{]", first_bytes)
    limited_file = _LineLengthLimiter(file, _MAX_JSON_LINE_BYTES if is_json else csv_reader.MAX_ROW_BYTES)
    # "utf-8-sig" also skips a byte order mark.
    codec = "utf-8-sig" if encoding == "utf-8" else encoding
    return io.TextIOWrapper(io.BufferedReader(limited_file, _BUFFER_BYTES), codec)


def _create_text_reader(file: IO[str], input_settings: InputSettings) -> TableReader:
    """Detect whether `file` is a JSON document, JSON Lines or delimited text, and return the matching reader."""
    prefix = file.read(_PREFIX_CHARACTERS) + file.readline()
    if not prefix.strip():
        raise NextappError("it is empty")
    # The extra line distinguishes a single long JSON object from the first line of JSON Lines.
    prefix += file.readline()

    is_single_line_object = re.match(r"\s*\{.*\s*\Z", prefix)
    is_array_or_multiline_object = re.match(r"\s*\[\s*[{\]]|\s*\{\s*\n", prefix)
    if is_array_or_multiline_object or is_single_line_object:
        prefix += file.read()
        document = try_parse_json(prefix)
        if not isinstance(document, Exception):
            return _create_json_reader(_iter_array_chunks(_find_document_events(document, input_settings)))
        if not is_single_line_object and isinstance(try_parse_json(prefix.lstrip().partition("\n")[0]), Exception):
            raise NextappError(f"it is neither a JSON array nor one JSON object per line: {document}")

    # Either of the first two lines may identify JSON Lines, because the first one can be truncated.
    if re.match(r"\s*\[?\s*\{|.*\n\{\"", prefix):
        return _create_json_reader(_iter_json_line_chunks(itertools.chain(io.StringIO(prefix), file)))

    dialect = csv_reader.detect_dialect(prefix, input_settings)
    return TableReader(
        dialect.header,
        lambda select_columns: csv_reader.read_csv_chunks(prefix, file, dialect, select_columns(dialect.header)),
        dialect.inferred_settings,
    )


def _find_document_events(document: Any, input_settings: InputSettings) -> list[Any]:
    """Return the events of a JSON `document` that is an array of events, contains such an array, or is one event."""
    if isinstance(document, list):
        return document
    arrays = dict(json_reader.find_object_arrays(document))
    if input_settings.array in arrays:
        return arrays[input_settings.array]

    if not input_settings.array:
        events = json_reader.extract_events(document)
        is_batch_request = events[0] is not document
        if is_batch_request or _is_event_header(json_reader.list_field_paths(document), input_settings) or not arrays:
            return events

    event_arrays = [
        rows
        for rows in arrays.values()
        if _is_event_header(json_reader.collect_field_paths(rows[:_ARRAY_SAMPLE_ROWS]), input_settings)
    ]
    candidates = event_arrays or list(arrays.values())
    if input_settings.array or len(candidates) > 1:
        array_paths = format_column_names(list(arrays)) or "it has none"
        raise NextappError(f"choose which array contains the events with --array: {array_paths}")
    return candidates[0]


def _is_event_header(header: list[str], input_settings: InputSettings) -> bool:
    return has_time_and_item_columns(header, input_settings) or bool(find_preset(header))


def _iter_array_chunks(rows: list[Any]) -> Iterator[JsonChunk]:
    """Yield `rows` in chunks. The 1-based position in the array serves as the line number."""
    for start in range(0, len(rows), _CHUNK_OBJECTS):
        chunk = rows[start : start + _CHUNK_OBJECTS]
        yield list(range(start + 1, start + 1 + len(chunk))), chunk


def _iter_json_line_chunks(lines: Iterator[str]) -> Iterator[JsonChunk]:
    """Parse `lines` in chunks, skipping blank ones."""
    first_line_number = 1
    while chunk := list(itertools.islice(lines, _CHUNK_OBJECTS)):
        line_numbers = [line_number for line_number, line in enumerate(chunk, first_line_number) if not line.isspace()]
        yield line_numbers, [try_parse_json(line) for line in chunk if not line.isspace()]
        first_line_number += len(chunk)


def _create_json_reader(chunks: Iterator[JsonChunk]) -> TableReader:
    header: list[str] = []

    def read_chunks(select_columns: ColumnSelector) -> Iterator[pl.DataFrame]:
        for line_numbers, rows in chunks:
            keys = _collect_top_level_keys(rows)
            if not keys.isdisjoint(get_batch_request_keys()) or list in set(map(type, rows)):
                line_numbers, rows = _expand_batch_requests(line_numbers, rows)
                keys = _collect_top_level_keys(rows)
            if not keys.issubset(header):
                # Update in place, because the TableReader refers to this list.
                header[:] = dict.fromkeys(header + json_reader.collect_field_paths(rows))
            yield json_reader.objects_to_frame(line_numbers, rows, select_columns(header))

    return TableReader(header, read_chunks)


def _expand_batch_requests(line_numbers: list[int], rows: list[Any]) -> JsonChunk:
    """Replace each row with its events, which all get the row's line number."""
    events_by_row = list(map(json_reader.extract_events, rows))
    event_line_numbers = [
        line_number for line_number, events in zip(line_numbers, events_by_row, strict=True) for _ in events
    ]
    return event_line_numbers, list(itertools.chain.from_iterable(events_by_row))


def _collect_top_level_keys(rows: list[Any]) -> set[str]:
    return set().union(*[row for row in rows if type(row) is dict])


def create_frame_reader(frame: pl.LazyFrame) -> TableReader:
    """Return a reader for a typed `frame`, such as a Parquet file. Struct fields become columns with dotted names."""
    top_level_columns = {name: (pl.col(name), dtype) for name, dtype in frame.collect_schema().items()}
    columns = dict(_flatten_struct_columns(top_level_columns))

    def read_chunks(select_columns: ColumnSelector) -> Iterator[pl.DataFrame]:
        text_columns = [_cast_to_text(*columns[name]).alias(name) for name in select_columns(list(columns))]
        text_frame = frame.select(text_columns).with_row_index(LINE_NUMBER_COLUMN, offset=1)
        for chunk in text_frame.collect_batches(chunk_size=_CHUNK_ROWS):
            yield chunk.with_columns(pl.lit(None, pl.String).alias(ERROR_COLUMN))

    return TableReader(list(columns), read_chunks)


def _flatten_struct_columns(columns: dict[str, tuple[pl.Expr, Any]]) -> Iterator[tuple[str, tuple[pl.Expr, Any]]]:
    """Yield (name, (expression, dtype)) for each of `columns` and, recursively, for each field of a struct."""
    for name, (column, dtype) in columns.items():
        yield name, (column, dtype)
        if isinstance(dtype, pl.Struct):
            yield from _flatten_struct_columns(
                {f"{name}.{field.name}": (column.struct.field(field.name), field.dtype) for field in dtype.fields}
            )


def _cast_to_text(column: pl.Expr, dtype: Any) -> pl.Expr:
    """Convert a `column` of type `dtype` to the text that `json_reader.values_to_text_series` gives for its values."""
    if isinstance(dtype, pl.Struct | pl.List | pl.Boolean):
        # polars encodes only structs as JSON, so wrap the value in a struct and strip the wrapper from the result.
        json_text = pl.struct(v=column).struct.json_encode().str.strip_prefix('{"v":').str.strip_suffix("}")
        return pl.when(column.is_not_null()).then(JSON_CELL_PREFIX + json_text)
    if isinstance(dtype, pl.Duration):
        return (column.dt.total_milliseconds() / 1000).cast(pl.String)
    if isinstance(dtype, pl.Datetime) and dtype.time_zone == "UTC":
        return column.dt.epoch("us").cast(pl.String)
    if dtype.is_float():
        values = column.fill_nan(None)
        integer_text = pl.when(values % 1 == 0).then(values.cast(pl.Int64, strict=False).cast(pl.String))
        return pl.coalesce(integer_text, JSON_CELL_PREFIX + values.cast(pl.String))
    if isinstance(dtype, pl.Object | pl.Array):
        return pl.lit(None, pl.String)
    return column.cast(pl.String)
