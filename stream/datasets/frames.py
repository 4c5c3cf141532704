"""Loads the `data` argument of the Python API, which is a pandas frame, a polars frame or file paths."""

import os
import sys
import warnings
from typing import Any

import polars as pl

from ..errors import NextappError
from ..settings import EngineSettings, InputSettings
from .dataset import Dataset, ReadStatistics, build_dataset, read_dataset, read_table_rows
from .readers import DEFAULT_USER_ID, create_frame_reader


def is_pandas_frame(frame: Any) -> bool:
    """Return whether `frame` is a pandas frame, without importing pandas."""
    return "pandas" in sys.modules and isinstance(frame, sys.modules["pandas"].DataFrame)


def _convert_pandas_column(column: Any) -> pl.Series:
    dtype = column.dtype
    if str(getattr(dtype, "tz", "")) == "UTC":
        naive_times = column.dt.tz_localize(None).to_numpy("datetime64[us]")
        return pl.Series(naive_times).dt.replace_time_zone("UTC")
    # The kinds are signed and unsigned integer, float, boolean and timedelta.
    if type(dtype).__module__.startswith("numpy") and dtype.kind in "iufbm":
        return pl.Series(column.to_numpy("timedelta64[us]" if dtype.kind == "m" else None))
    return pl.Series(column.astype("string").to_numpy(object, na_value=None).tolist(), dtype=pl.String)


def _convert_pandas_frame(frame: Any) -> pl.DataFrame:
    """Convert each column and named index level separately, because `pl.from_pandas` requires pyarrow."""
    if any(frame.index.names):
        frame = frame.reset_index()
    return pl.DataFrame({str(name): _convert_pandas_column(column) for name, column in frame.items()})


def read_dataset_from_frame(frame: Any, input_settings: InputSettings, settings: EngineSettings) -> Dataset:
    """Read a pandas or polars `frame`. `input_settings` and `settings` are as in `read_dataset`."""
    if is_pandas_frame(frame):
        frame = _convert_pandas_frame(frame)
    if not isinstance(frame, pl.DataFrame | pl.LazyFrame):
        raise NextappError(f"expected a pandas or polars frame, or a path, not {type(frame).__name__}")
    statistics = ReadStatistics()
    table = create_frame_reader(frame.lazy())
    frames = [read_table_rows(table, "the frame", DEFAULT_USER_ID, input_settings, settings, statistics)]
    return build_dataset(frames, settings, statistics)


def get_input_paths(data: Any) -> list[str]:
    """Return the paths in `data` if it is a path, list or tuple, and an empty list otherwise."""
    if isinstance(data, str | os.PathLike):
        return [str(data)]
    if isinstance(data, list | tuple):
        return [str(path) for path in data]
    return []


def load_dataset(data: Any, input_settings: InputSettings, settings: EngineSettings) -> Dataset:
    """Read `data`, a frame or paths, and issue a Python warning for each diagnostic that the CLI would print.

    `input_settings` and `settings` are as in `read_dataset`.
    """
    if paths := get_input_paths(data):
        dataset = read_dataset(paths, input_settings, settings)
    else:
        dataset = read_dataset_from_frame(data, input_settings, settings)

    statistics = dataset.read_statistics
    if statistics.rejected_count:
        example = statistics.rejected_examples[0]
        warnings.warn(f"{statistics.rejected_count:,} rows were rejected, such as {example}", stacklevel=3)
    for warning in statistics.warnings:
        warnings.warn(warning, stacklevel=3)
    return dataset


def match_input_frame_type(data: Any, frame: pl.DataFrame) -> Any:
    """Return `frame` as a pandas frame if `data` is one, and unchanged otherwise."""
    if not is_pandas_frame(data):
        return frame
    # `frame.to_pandas` requires pyarrow.
    return sys.modules["pandas"].DataFrame(frame.to_dict(as_series=False))
