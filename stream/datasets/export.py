"""Writes result tables and datasets to CSV, Parquet and JSON Lines files."""

import contextlib
import gzip
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import polars as pl

from ..errors import NextappError
from ..wire.messages import encode_message
from ..wire.times import format_utc_offset
from .csv_reader import FORMULA_PREFIX_PATTERN
from .dataset import Dataset

TABLE_FILE_SUFFIXES = (".csv", ".csv.gz", ".parquet")
DATASET_FILE_SUFFIXES = (*TABLE_FILE_SUFFIXES, ".jsonl", ".jsonl.gz")
_GZIP_LEVEL = 5
_CSV_CHUNK_ROWS = 500_000


def validate_output_path(path: str, suffixes: Sequence[str], input_paths: Sequence[str]) -> None:
    """Check an output path before a long computation starts. An empty `path` means no output, and is valid.

    Raises
    ------
    NextappError
        If `path` ends in none of `suffixes`, is a directory, has no parent directory, or is one of `input_paths`.
    """
    if not path:
        return
    if not path.lower().endswith(tuple(suffixes)):
        raise NextappError(f"{path}: the name must end in {' or '.join(suffixes)}")
    output_path = Path(path)
    if not output_path.parent.is_dir() or output_path.is_dir():
        raise NextappError(f"{path}: can't write a file there")
    if output_path.exists() and any(Path(name).exists() and output_path.samefile(name) for name in input_paths):
        raise NextappError(f"{path} is one of the input files: it would be overwritten")


@contextlib.contextmanager
def open_output_file(path: str) -> Iterator[Any]:
    """Open `path` for binary writing, with gzip if it ends in ".gz". An `OSError` becomes a `NextappError`."""
    try:
        with gzip.open(path, "wb", _GZIP_LEVEL) if path.lower().endswith(".gz") else Path(path).open("wb") as file:
            yield file
    except OSError as error:
        raise NextappError(f"can't write {path}: {error.strerror or error}") from None


def write_table(frame: pl.DataFrame, path: str) -> None:
    """Write `frame` to `path` as Parquet or CSV, by its suffix. In CSV, spreadsheet formulas are escaped."""
    with open_output_file(path) as file:
        if path.lower().endswith(".parquet"):
            frame.write_parquet(file)
            return
        escaped_frame = frame.with_columns(pl.col(pl.String).str.replace(f"^({FORMULA_PREFIX_PATTERN})", "'$1"))
        # An empty frame has no slices, but still needs its header row.
        chunks = escaped_frame.iter_slices(_CSV_CHUNK_ROWS) if len(escaped_frame) else [escaped_frame]
        for chunk_index, chunk in enumerate(chunks):
            file.write(chunk.write_csv(include_header=chunk_index == 0, float_scientific=False).encode())


def write_dataset(dataset: Dataset, path: str) -> None:
    """Write `dataset` to `path` with nextapp's native field names. Reading the file gives the same messages."""
    if ".jsonl" in Path(path).name.lower():
        with open_output_file(path) as file:
            for messages in dataset.iter_messages():
                file.write(b"".join(encode_message(message) + b"\n" for message in messages))
        return

    frame = dataset.frame.with_columns(pl.col("user", "item").cast(pl.String))
    if (frame["ts"] % 1 == 0).all():
        frame = frame.cast({"ts": pl.Int64})
    timezones = {offset: f"UTC{format_utc_offset(offset)}" for offset in frame["utc_offset"].drop_nulls().unique()}
    if timezones:
        frame = frame.with_columns(timezone=pl.col("utc_offset").replace_strict(timezones, default=None))
    write_table(frame.select("user", "ts", "item", pl.exclude("user", "ts", "item", "utc_offset")), path)
