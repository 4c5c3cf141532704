"""Converts JSON objects from files and Kafka records to rows of text. A nested field is named by its dotted path."""

import base64
import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import msgspec
import polars as pl

from ..wire.decoder import build_non_object_error
from ..wire.frame_decoder import ERROR_COLUMN, JSON_CELL_PREFIX
from ..wire.values import is_id_value, json_value_to_text, try_parse_json
from .presets import get_batch_request_keys

LINE_NUMBER_COLUMN = "\0line"
"""The column with each row's position in its source. The null character avoids collisions with input columns."""

_MAX_PATH_DEPTH = 4
_MAX_MERGE_DEPTH = 2
_ARRAY_SAMPLE_SIZE = 10
_BASE64_OBJECT_PREFIX = "eyJ"  # The base64 encoding of `{"` followed by a letter.


def extract_events(value: Any) -> list[Any]:
    """Return the events in the JSON `value`.

    A batch request gives its events, each merged with the request's other fields. A non-empty array gives its
    elements. Any other value is returned as the only event.
    """
    if not isinstance(value, dict):
        return value if isinstance(value, list) and value else [value]
    for events_key, identifying_key_sets in get_batch_request_keys().items():
        events = value.get(events_key)
        if (
            events
            and isinstance(events, list)
            and "ts" not in value
            and any(keys <= value.keys() for keys in identifying_key_sets)
        ):
            request_fields = {name: field_value for name, field_value in value.items() if name != events_key}
            return [_merge_objects(request_fields, event) for event in events]
    return [value]


def _merge_objects(defaults: Any, overrides: Any, depth: int = _MAX_MERGE_DEPTH) -> Any:
    """Merge `overrides` into a copy of `defaults`, through `depth` levels of nested objects."""
    if not (depth and isinstance(defaults, dict) and isinstance(overrides, dict)):
        return overrides
    return defaults | {name: _merge_objects(defaults.get(name), value, depth - 1) for name, value in overrides.items()}


def find_object_arrays(value: Any, path: str = "") -> Iterator[tuple[str, list[Any]]]:
    """Yield (dotted path, array) for each array of objects in the JSON `value`, whose own path is `path`."""
    if isinstance(value, list) and any(isinstance(element, dict) for element in value[:_ARRAY_SAMPLE_SIZE]):
        yield path, value
    elif isinstance(value, dict) and path.count(".") < _MAX_PATH_DEPTH:
        for name, child in value.items():
            yield from find_object_arrays(child, f"{path}.{name}".removeprefix("."))


def list_field_paths(row: dict[str, Any], prefix: str = "") -> list[str]:
    """Return the dotted paths of the fields of `row` and of its nested objects, each starting with `prefix`."""
    paths = [prefix + name for name in row] if prefix else list(row)
    for name, value in row.items():
        if type(value) is dict and prefix.count(".") < _MAX_PATH_DEPTH:
            paths += list_field_paths(value, f"{prefix}{name}.")
    return paths


def collect_field_paths(rows: Iterable[Any]) -> list[str]:
    """Return the distinct field paths of the objects in `rows`, in order of first appearance."""
    paths = itertools.chain.from_iterable(list_field_paths(row) for row in rows if type(row) is dict)
    return list(dict.fromkeys(paths))


def get_value_at_path(value: Any, path: str) -> Any:
    """Return the value at the dotted `path` within `value`, or None if there is none.

    Besides objects, a path can traverse JSON embedded in a string (plain or base64), an array by index, and an array
    of {"key": ..., "value": ...} objects by key.
    """
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            if value.startswith(_BASE64_OBJECT_PREFIX):
                value = try_parse_json(base64.urlsafe_b64decode(f"{value}=="))
            else:
                value = try_parse_json(value.lstrip(JSON_CELL_PREFIX))
    if type(value) is dict and (path in value or "." not in path):
        return value.get(path)
    name, _, remaining_path = path.partition(".")
    if type(value) is dict:
        return get_value_at_path(value.get(name), remaining_path)
    if type(value) is list:
        return _get_value_in_array(value, name, remaining_path)
    return None


def _get_value_in_array(array: list[Any], name: str, remaining_path: str) -> Any:
    """Select the element of `array` whose index or key is `name`, and follow `remaining_path` within it."""
    if name.isdecimal():
        child = next((element for index, element in enumerate(array) if str(index) == name), None)
        return get_value_at_path(child, remaining_path) if remaining_path else child

    child = next((entry.get("value") for entry in array if type(entry) is dict and entry.get("key") == name), None)
    if type(child) is not dict:
        return child
    # The value is a union, as in GA4: an object with one field per type, of which only one is not null.
    if remaining_path:
        return get_value_at_path(child, remaining_path.removeprefix("value."))
    return next((typed_value for typed_value in child.values() if typed_value is not None), None)


def values_to_text_series(values: list[Any]) -> pl.Series:
    """Convert JSON `values` to text cells. A value that is not a valid id is JSON after `JSON_CELL_PREFIX`."""
    # Columns of a single type take fast paths that give the same result as `_encode_cell`.
    value_types = set(map(type, values))
    if value_types == {int}:
        return pl.Series(list(map(str, values)), dtype=pl.String)
    if value_types == {float} and not any(map(float.is_integer, values)):
        return pl.Series([JSON_CELL_PREFIX + text for text in map(repr, values)], dtype=pl.String)
    if value_types <= {str, type(None)}:
        cells = pl.Series(values, dtype=pl.String)
        if not cells.str.starts_with(JSON_CELL_PREFIX).any():
            return cells
    return pl.Series(list(map(_encode_cell, values)), dtype=pl.String)


def _encode_cell(value: Any) -> str | None:
    if value is None:
        return None
    if type(value) is str and value.startswith(JSON_CELL_PREFIX):
        # Escape the string, or it would be decoded as JSON.
        return JSON_CELL_PREFIX + msgspec.json.encode(value).decode()
    return json_value_to_text(value) if is_id_value(value) else JSON_CELL_PREFIX + json_value_to_text(value)


def objects_to_frame(line_numbers: Sequence[int], rows: Sequence[Any], columns: Sequence[str]) -> pl.DataFrame:
    """Convert parsed JSON values to a frame of text.

    Parameters
    ----------
    line_numbers
        The position of each row in its source.
    rows
        Results of `try_parse_json`. A row that is not an object gets an error.
    columns
        The field paths to extract.

    Returns
    -------
    pl.DataFrame
        `LINE_NUMBER_COLUMN`, `columns` and `ERROR_COLUMN`.
    """
    errors = [None] * len(rows)
    objects = rows
    if set(map(type, rows)) != {dict}:
        errors = [None if type(row) is dict else f"not_json: {build_non_object_error(row).detail}" for row in rows]
        objects = [row if type(row) is dict else {} for row in rows]

    series_by_name = {LINE_NUMBER_COLUMN: pl.Series(line_numbers, dtype=pl.UInt32)}
    for column in columns:
        if "." in column:
            values = [get_value_at_path(row, column) for row in objects]
        else:
            values = [row.get(column) for row in objects]
        series_by_name[column] = values_to_text_series(values)
    series_by_name[ERROR_COLUMN] = pl.Series(errors, dtype=pl.String)
    return pl.DataFrame(series_by_name)
