"""Detects the dialect of delimited text (CSV, TSV and similar) and parses it into frames with line numbers."""

import collections
import csv
import dataclasses
import re
from collections.abc import Callable, Iterator
from typing import IO, Any

import polars as pl

from ..errors import NextappError
from ..settings import InputSettings
from ..wire.frame_decoder import ERROR_COLUMN
from ..wire.times import is_timestamp
from .json_reader import LINE_NUMBER_COLUMN
from .schema_inference import has_time_and_item_columns

FORMULA_PREFIX_PATTERN = r"'*[=+\-@\t\r]"
"""Matches the start of a cell that a spreadsheet would evaluate as a formula unless escaped with an apostrophe."""
MAX_ROW_BYTES = 16 * 2**20

# The parsers accept only single-character separators, so "::" is replaced with this control character.
_DOUBLE_COLON_SUBSTITUTE = "\x1f"
_SEPARATORS = f",\t;|{_DOUBLE_COLON_SUBSTITUTE}"
_SAMPLE_LINE_COUNT = 200
_MAX_SAMPLE_LINE_CHARACTERS = 10_000
_MAX_SAMPLE_COLUMNS = 200
_COLUMN_INFERENCE_ROW_COUNT = 20
_CHUNK_CHARACTERS = 1 << 24
_TIME_OF_DAY_PATTERN = re.compile(r"\d\d?:\d\d(:\d\d\S*)?(\s*[APap]\.?[Mm]\.?)?")
_OVERFLOW_COLUMN = f"{ERROR_COLUMN} overflow"
_IS_BLANK_COLUMN = f"{ERROR_COLUMN} blank"


@dataclasses.dataclass
class CsvDialect:
    """The format of a delimited text file.

    Attributes
    ----------
    separator
        The character between cells.
    header
        Unique column names. A file without a header row gets "1", "2" and so on.
    skipped_line_count
        The number of lines before the first data row, including the header row.
    inferred_settings
        `InputSettings` fields inferred from the values. Empty unless the file has no header row.
    """

    separator: str
    header: list[str]
    skipped_line_count: int
    inferred_settings: dict[str, Any]


def detect_dialect(prefix: str, input_settings: InputSettings) -> CsvDialect:
    """Detect the separator and header row from `prefix`, the start of a file.

    The first row that names both a time column and an item column, by a common name or by one from `input_settings`,
    is the header. Without such a row, the separator that gives the most rows of equal width is used.

    Raises
    ------
    NextappError
        If no separator gives at least two columns.
    """
    lines = [
        line[:_MAX_SAMPLE_LINE_CHARACTERS].replace("\0", "")
        for line in prefix.split("\n", _SAMPLE_LINE_COUNT)[:_SAMPLE_LINE_COUNT]
    ]
    rows_by_separator = {separator: [_split_line(line, separator) for line in lines] for separator in _SEPARATORS}
    for line_index in range(len(lines)):
        for separator, rows in rows_by_separator.items():
            row = rows[line_index]
            if len(row) > 1 and has_time_and_item_columns(row, input_settings) and not _has_timestamp(row):
                return CsvDialect(separator, _make_names_unique(row), line_index + 1, {})

    separator = max(_SEPARATORS, key=lambda candidate: _find_most_common_width(rows_by_separator[candidate]))
    return _infer_header(rows_by_separator[separator], separator)


def _infer_header(rows: list[list[str]], separator: str) -> CsvDialect:
    """Use the first full-width row as the header, or number the columns if that row contains data."""
    _, width = _find_most_common_width(rows)
    if width < 2:
        raise NextappError("it has no columns separated by commas, tabs, semicolons, pipes or ::, and is not JSON")
    full_row_indices = [index for index, row in enumerate(rows) if len(row) == width and _has_multiple_values(row)]
    first_full_index = full_row_indices[0]
    first_full_row = rows[first_full_index]
    if not _has_timestamp(first_full_row) and not any(cell.isdecimal() for cell in first_full_row):
        return CsvDialect(separator, _make_names_unique(first_full_row), first_full_index + 1, {})

    first_data_index = next(
        index for index, row in enumerate(rows) if index == first_full_index or (len(row) > 1 and _has_timestamp(row))
    )
    header = [str(column_number) for column_number in range(1, width + 1)]
    inferred_settings = _infer_column_settings([rows[index] for index in full_row_indices])
    return CsvDialect(separator, header, first_data_index, inferred_settings)


def _has_timestamp(row: list[str]) -> bool:
    return any(map(is_timestamp, row[:_MAX_SAMPLE_COLUMNS]))


def _has_multiple_values(row: list[str]) -> bool:
    return len(row) - row.count("") > 1


def _substitute_double_colons(text: str, separator: str) -> str:
    return text.replace("::", separator) if separator == _DOUBLE_COLON_SUBSTITUTE else text


def _split_line(line: str, separator: str) -> list[str]:
    reader = csv.reader([_substitute_double_colons(line, separator)], delimiter=separator, skipinitialspace=True)
    return [cell.strip() for cell in next(reader, [])]


def _find_most_common_width(rows: list[list[str]]) -> tuple[int, int]:
    """Return (row count, width) for the most common width among rows with at least two values."""
    row_counts = collections.Counter(len(row) for row in rows if _has_multiple_values(row))
    return max(((row_count, width) for width, row_count in row_counts.items()), default=(0, 0))


def _make_names_unique(names: list[str]) -> list[str]:
    """Append the column number to each empty or repeated name."""
    return [name if name and name not in names[:index] else f"{name}#{index + 1}" for index, name in enumerate(names)]


def _find_matching_columns(rows: list[list[str]], predicate: Callable[[str], Any]) -> list[str]:
    """Return the 1-based numbers of the columns in which at least half of the sampled cells satisfy `predicate`."""
    columns = zip(*rows[:_COLUMN_INFERENCE_ROW_COUNT], strict=True)
    return [
        str(column_number)
        for column_number, cells in enumerate(columns, 1)
        if len(list(filter(predicate, cells))) >= len(cells) / 2
    ]


def _infer_column_settings(rows: list[list[str]]) -> dict[str, Any]:
    """Infer the column settings of a file without a header row.

    The time column is recognized by its values. If two other columns remain, they are the user and then the item.
    If one remains, it is the item.
    """
    timestamp_columns = _find_matching_columns(rows, lambda cell: is_timestamp(cell) and not cell.isdecimal())
    if not timestamp_columns:
        timestamp_columns = _find_matching_columns(rows, is_timestamp)
    if len(timestamp_columns) != 1:
        return {}

    timestamp_column = timestamp_columns[0]
    includes_time_of_day = re.search(r":|\d{9}", rows[0][int(timestamp_column) - 1])
    time_of_day_columns = _find_matching_columns(rows, _TIME_OF_DAY_PATTERN.fullmatch)
    if len(time_of_day_columns) == 1 and not includes_time_of_day:
        settings = {"time_column": (time_of_day_columns[0],), "date_column": (timestamp_column,)}
    else:
        settings = {"time_column": (timestamp_column,)}

    all_columns = [(str(column_number),) for column_number in range(1, len(rows[0]) + 1)]
    remaining_columns = [column for column in all_columns if column not in settings.values()]
    if len(remaining_columns) <= 2:
        settings.update(zip(("item_column", "user_column"), reversed(remaining_columns), strict=False))
    return settings


def read_csv_chunks(prefix: str, file: IO[str], dialect: CsvDialect, columns: list[str]) -> Iterator[pl.DataFrame]:
    """Parse a delimited file in chunks of whole rows.

    Parameters
    ----------
    prefix
        The text already read from `file`.
    file
        The file, positioned after `prefix`.
    dialect
        The result of `detect_dialect`.
    columns
        The names of the columns to return.

    Yields
    ------
    pl.DataFrame
        `LINE_NUMBER_COLUMN`, `columns` as text and `ERROR_COLUMN`, without blank rows.
    """
    unparsed_text = "".join(prefix.split("\n", dialect.skipped_line_count)[dialect.skipped_line_count :])
    line_number = dialect.skipped_line_count + 1
    while text := unparsed_text + file.read(_CHUNK_CHARACTERS) + file.readline():
        unparsed_text = ""
        text = _substitute_double_colons(text, dialect.separator)
        # Writers that never quote cells do not escape quotes either, so quoting applies only if a cell starts with one.
        has_quoted_cells = '"' in text and bool(re.search(f'(^|[\n{dialect.separator}]) *"', text))
        if has_quoted_cells and _has_odd_quote_count(text):
            text += _read_until_closing_quote(file)
        yield _parse_chunk(text, line_number, dialect, columns, has_quoted_cells)
        line_number += text.count("\n")


def _has_odd_quote_count(text: str) -> bool:
    return text.count('"') % 2 == 1


def _read_until_closing_quote(file: IO[str]) -> str:
    """Read lines until one closes the current quoted cell, or their total length reaches `MAX_ROW_BYTES`."""
    lines = []
    total_length = 0
    while total_length < MAX_ROW_BYTES and (line := file.readline()):
        lines.append(line)
        total_length += len(line)
        if _has_odd_quote_count(line):
            break
    return "".join(lines)


def _clean_cells(cells: pl.Expr, may_have_formula_escapes: bool) -> pl.Expr:
    """Strip whitespace, and the apostrophe that escapes a spreadsheet formula."""
    cells = cells.str.strip_chars()
    return cells.str.replace(f"^'({FORMULA_PREFIX_PATTERN})", "$1") if may_have_formula_escapes else cells


def _count_valid_leading_lines(text: str, separator: str) -> int:
    """Return the number of lines before the first row with invalid quoting."""
    cell_pattern = f'("([^"]|"")*"|[^"{separator}\n]*)'
    valid_rows = re.match(f"({cell_pattern}({separator}{cell_pattern})*+\n)*+", text)
    return valid_rows[0].count("\n") if valid_rows else 0


def _parse_chunk(
    text: str, first_line_number: int, dialect: CsvDialect, columns: list[str], has_quoted_cells: bool
) -> pl.DataFrame:
    try:
        frame = pl.read_csv(
            text.encode(),
            has_header=False,
            separator=dialect.separator,
            quote_char='"' if has_quoted_cells else None,
            schema=dict.fromkeys([*dialect.header, _OVERFLOW_COLUMN], pl.String),
            truncate_ragged_lines=True,
            missing_columns="insert",
            extra_columns="ignore",
        )
    except pl.exceptions.ComputeError:
        line_number = first_line_number + _count_valid_leading_lines(text, dialect.separator)
        raise NextappError(
            f"line {line_number} has a quote that is not closed, or not doubled inside a quoted value"
        ) from None

    line_numbers = pl.int_range(pl.len(), dtype=pl.UInt32) + first_line_number
    if has_quoted_cells:
        # A line break inside a quoted cell shifts the line numbers of all later rows.
        line_break_counts = pl.sum_horizontal(pl.all().str.count_matches("\n", literal=True))
        line_numbers += line_break_counts.cum_sum() - line_break_counts

    # Testing all columns is slower, and is needed only if some row has an empty first cell.
    is_blank = pl.first().str.strip_chars().fill_null("") == ""
    if frame.select(is_blank.any()).item():
        is_blank = pl.all_horizontal(pl.all().str.strip_chars().fill_null("") == "")

    has_extra_cells = pl.col(_OVERFLOW_COLUMN).str.strip_chars() != ""
    may_have_formula_escapes = "'" in text
    frame = frame.select(
        line_numbers.cast(pl.UInt32).alias(LINE_NUMBER_COLUMN),
        *(_clean_cells(pl.nth(dialect.header.index(column)), may_have_formula_escapes) for column in columns),
        pl.when(has_extra_cells).then(pl.lit("invalid: more values than the header has names")).alias(ERROR_COLUMN),
        is_blank.alias(_IS_BLANK_COLUMN),
    )
    return frame.filter(~pl.col(_IS_BLANK_COLUMN)).drop(_IS_BLANK_COLUMN)
