"""Prepares the input of the thesis' experiments: sessionized events, and the categories of their items.

Sessionized events are a frame with the columns `user`, `item`, `ts`, `utc_offset` and `session`, in time order.
"""

import dataclasses
from collections.abc import Mapping
from pathlib import Path

import msgspec
import numpy as np
import polars as pl

from ..datasets.dataset import Dataset
from ..datasets.export import write_table
from ..datasets.readers import open_table
from ..engine import EVENT, MessageBatch
from ..errors import NextappError
from ..settings import EngineSettings, InputSettings
from ..training.window import compute_event_masks
from ..wire.patterns import compile_glob_patterns

_SECONDS_PER_DAY = 86400
_CATEGORY_COLUMNS = ("item", "category")


def _assign_session_ids(events: pl.DataFrame, is_session_start: pl.Expr) -> pl.DataFrame:
    """Set the column `session` to the 1-based row number of the first event of each event's session."""
    start_row_number = pl.when(is_session_start).then(pl.int_range(1, pl.len() + 1))
    return events.with_columns(session=start_row_number).with_columns(pl.col("session").forward_fill().over("user"))


def _convert_marker_signals(dataset: Dataset) -> Dataset:
    """Convert the signals that start or end a session to events, because the thesis treats them as ordinary items."""
    pattern = compile_glob_patterns(dataset.settings.session_start + dataset.settings.session_end)
    if not pattern or "name" not in dataset.frame:
        return dataset
    marker_names = [name for name in dataset.frame["name"].drop_nulls().unique() if pattern.match(name)]
    is_marker = (pl.col("type") == "signal") & pl.col("name").is_in(marker_names)
    frame = dataset.frame.with_columns(
        pl.when(is_marker).then(None).otherwise(pl.col("type", "name")).name.keep(),
        item=pl.when(is_marker).then("name").otherwise(pl.col("item").cast(pl.String)),
    )
    return dataclasses.replace(dataset, frame=frame)


def sessionize_dataset(dataset: Dataset) -> pl.DataFrame:
    """Return the events of `dataset` with the engine's session boundaries. Repeats are kept, as in the thesis."""
    dataset = _convert_marker_signals(dataset)
    settings = msgspec.structs.replace(dataset.settings, repeats="keep")
    if settings.session_start or settings.session_end:
        # Inactivity does not end a session that markers, such as screen-on and screen-off, delimit.
        settings = msgspec.structs.replace(settings, session_gap=float("inf"))
    batch = MessageBatch.concatenate(list(dataset.iter_batches()))
    is_learned, is_session_start = compute_event_masks(batch, settings)
    messages = dataset.frame.select(
        pl.col("user", "item").cast(pl.String),
        "ts",
        pl.col("utc_offset").fill_null(0),
        is_session_start=is_session_start,
    )
    events = messages.filter(is_learned & (batch.rows["row_code"] == EVENT))
    return _assign_session_ids(events, pl.col("is_session_start")).drop("is_session_start")


def drop_session_markers(events: pl.DataFrame, settings: EngineSettings) -> pl.DataFrame:
    """Return `events` without the items that match `settings.session_start` or `settings.session_end`."""
    pattern = compile_glob_patterns(settings.session_start + settings.session_end)
    if not pattern:
        return events
    marker_items = [item for item in events["item"].unique() if pattern.match(item)]
    return events.filter(~pl.col("item").is_in(marker_items))


def tokenize_sessions(events: pl.DataFrame, categories: Mapping[str, str]) -> pl.DataFrame:
    """Convert `events` to the sequence level: each session becomes one item, and each user's local day one session.

    The new item joins the session's `categories`, without consecutive repeats. An item with no category keeps its name.
    """
    category = pl.col("item").replace(categories) if categories else pl.col("item")
    token = category.filter(category.ne_missing(category.shift())).str.join(" > ")
    tokens = events.group_by("session", maintain_order=True).agg(pl.first("user", "ts", "utc_offset"), item=token)
    local_day = (pl.col("ts") + pl.col("utc_offset")) // _SECONDS_PER_DAY
    return _assign_session_ids(tokens, local_day.ne_missing(local_day.shift().over("user")))


def sessions_to_batch(events: pl.DataFrame) -> MessageBatch:
    """Convert the sessionized `events` to a batch with explicit session ids."""
    batch = MessageBatch.from_frame(events.drop("session"))
    batch.rows["session"] = events["session"].to_numpy().astype(np.uint32)
    return batch


def _read_category_table(path: str, encoding: str) -> pl.DataFrame:
    with open_table(path, InputSettings(encoding=encoding, time_column=("category",))) as table:
        frame = table.read_rows(lambda header: [name for name in header if name.lower() in _CATEGORY_COLUMNS])
    column_names = {name.lower(): name for name in frame.columns}
    if not all(name in column_names for name in _CATEGORY_COLUMNS):
        raise NextappError("the columns item and category are required")
    return frame.select(column_names["item"], column_names["category"])


def read_categories(path: str, encoding: str) -> dict[str, str]:
    """Return each item's category from the table at `path`, whose text encoding is `encoding`.

    The table needs the columns `item` and `category`, in any letter case. A row with an empty value is skipped.
    """
    if not Path(path).is_file():
        raise NextappError(f"{path}: no such file")
    try:
        table = _read_category_table(path, encoding)
    except (NextappError, ValueError) as error:
        raise NextappError(f"{path}: {error}") from None
    return {item: category for item, category in table.iter_rows() if item and category}


def write_category_template(events: pl.DataFrame, path: str) -> None:
    """Write the items of `events`, most frequent first and with an empty `category` column, to the new file `path`."""
    if Path(path).exists():
        raise NextappError(f"{path} already exists and may contain categories, so it is not overwritten")
    counts = events.group_by("item").len("events").sort("events", "item", descending=[True, False])
    write_table(counts.select("item", category=pl.lit(None, pl.String), events="events"), path)
