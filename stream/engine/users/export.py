"""Conversion of a user record to readable JSON, for `nextapp state show`.

Every path and record field name in this module is a stored name, so renaming a Python field does not affect it.
"""

import collections
import datetime
import math
from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np

from ....models.core.dtypes import get_field_names
from ....models.ensemble import behavior_features
from ...wire.times import format_iso_timestamp
from ..item_overrides import ItemOverrides
from .record import FieldColumns, RecordSchema, decode_record, unpack_with_item_names

_TIMESTAMP_FIELDS = {"time", "latest", "asked_for", "highest", "stated", "received", "time_before_session"}
_ITEM_ID_FIELDS = {"item", "items", "key", "previous"}
_JSON_KEYS_BY_SECTION = {"timelines": "timeline", "scoreboard": "scores"}

# The bit layout of a context count's key: the context value, the feature index, and the user-local item id.
_CONTEXT_VALUE_SHIFT = 13
_FEATURE_INDEX_SHIFT = 8
_FEATURE_INDEX_MASK = 0x1F
_ITEM_ID_MASK = 0xFF


def export_user_data(
    user_id: str, schema: RecordSchema, record: bytes, item_overrides: ItemOverrides
) -> dict[str, Any]:
    """Return a summary of the `record` of `user_id`, and under the key `stored` every value in it.

    `schema` is the record's schema. Items appear by their current names under `item_overrides`, and times as dates.
    """
    decoded = decode_record(schema, record, item_overrides)
    fields, item_names = unpack_with_item_names([decoded])
    user_state = _get_values(fields["timelines/users"])[0]
    history = np.sort(_get_values(fields["timelines/history"]), order="time", kind="stable")
    first_location = {"lat": float(user_state["origin_lat"]), "lon": float(user_state["origin_lon"])}

    local_item_names = [item_names[item_id] for item_id in _get_values(fields["timelines/catalogue"])]
    stored = {path: _export_field(path, columns, item_names, local_item_names) for path, columns in fields.items()}
    for label, data in decoded.header.plugins.items():
        stored[_remove_reset_count(label)] = msgspec.json.decode(data)

    return {
        "user": user_id,
        "aliases": decoded.header.aliases,
        "events": int(user_state["events"]),
        "sessions": int(user_state["session"]),
        "last_event": format_iso_timestamp(user_state["latest"]),
        "first_place": first_location if user_state["located"] else None,
        "items": [item_names[item_id] for item_id in _get_values(fields["timelines/recency"])["item"]],
        "latest_events": [
            {"ts": format_iso_timestamp(event["time"]), "item": item_names[event["item"]] or None} for event in history
        ],
        "lists": _export_rankings(fields["scoreboard/standing"], item_names),
        "bytes": _count_bytes_by_section(fields),
        "stored": {path: value for path, value in stored.items() if value},
    }


def _get_values(columns: FieldColumns, component: str = "") -> np.ndarray:
    _, rows = columns[component]
    return rows.values


def _remove_reset_count(generation_label: str) -> str:
    return generation_label.rpartition(" ")[0]


def _export_rankings(columns: FieldColumns, item_names: list[str]) -> dict[str, list[str]]:
    """Return each model's current prediction."""
    column, rows = columns[""]
    return {
        _remove_reset_count(label): [item_names[item_id] for item_id in ranking if item_id]
        for label, ranking in zip(column.labels, rows.values[0], strict=True)
    }


def _count_bytes_by_section(fields: dict[str, FieldColumns]) -> dict[str, int]:
    byte_counts = collections.Counter[str]()
    for path, columns in fields.items():
        section = path.removeprefix("models/").partition("/")[0]
        key = _JSON_KEYS_BY_SECTION.get(section, section)
        byte_counts[key] += sum(rows.values.nbytes for _, rows in columns.values())
    return dict(byte_counts)


def _export_field(path: str, columns: FieldColumns, global_item_names: list[str], local_item_names: list[str]) -> Any:
    """Convert the field at `path`. Its item ids index `local_item_names` unless its column declares global ones."""
    column, (values, _) = columns.get("") or columns["/counts"]
    item_names = local_item_names if column.item_field is None else global_item_names
    if "/nodes" in columns:
        return list(_export_count_tree(columns, item_names))
    if path.endswith("/blocks"):
        return [node for block in values for node in _export_wime_block(block, item_names)]
    if path.endswith("/situations"):
        return [_export_context_count(int(entry["key"]), float(entry["count"]), item_names) for entry in values]
    is_item_id = column.item_field == ""
    if column.labels:
        labelled_values = zip(column.labels, np.moveaxis(values, column.axis, 0), strict=True)
        return {label: _to_json_value(rows[0], item_names, is_item_id) for label, rows in labelled_values if label}
    return _to_json_value(values, item_names, is_item_id)


def _to_json_value(value: Any, item_names: list[str], is_item_id: bool, is_timestamp: bool = False) -> Any:
    """Convert a numpy record, array or scalar. An array of numbers becomes one space-separated string."""
    if isinstance(value, np.void):
        return {
            name: _to_json_value(value[name], item_names, name in _ITEM_ID_FIELDS, name in _TIMESTAMP_FIELDS)
            for name in get_field_names(value.dtype)
        }
    if isinstance(value, np.ndarray):
        elements = [
            _to_json_value(element, item_names, is_item_id) for element in value if not is_item_id or element.any()
        ]
        if not elements or isinstance(elements[0], dict | list | str):
            return elements
        return " ".join(map(str, elements))
    if np.isnan(value):
        return None
    if is_item_id:
        return item_names[value] if 0 < value < len(item_names) else None
    if is_timestamp and value:
        return format_iso_timestamp(value)
    if value.dtype.kind == "f":
        return float(f"{value:.6g}")
    return value.item()


def _export_count_tree(columns: FieldColumns, item_names: list[str]) -> Iterator[dict[str, Any]]:
    """Yield each context of a count tree, with the decayed count of each item that followed it."""
    counts = iter(_get_values(columns, "/counts"))
    edges = iter(_get_values(columns, "/edges"))
    contexts: list[list[str]] = [[]]  # The nodes are in breadth-first order, so this grows during the loop.
    for context, node in zip(contexts, _get_values(columns, "/nodes"), strict=False):
        contexts += [[item_names[next(edges)["key"]], *context] for _ in range(node["children"])]
        decay_scale = float(node["unit"] * _get_values(columns, "/owner")["unit"][0])
        entries = [next(counts) for _ in range(node["counts"])]
        if entries:
            successors = {item_names[entry["key"]]: round(float(entry["count"]) / decay_scale, 3) for entry in entries}
            yield {"after": context, "came": successors}


def _export_wime_block(block: np.void, item_names: list[str]) -> Iterator[dict[str, Any]]:
    """Yield the nodes in `block`. A location is east and north of the user's first, in km times `place_scale`."""
    for lane in np.flatnonzero(block["item"]).tolist():
        day_sin, day_cos, week_sin, week_cos, *location = block["position"][:, lane].tolist()
        day_fraction = math.atan2(day_sin, day_cos) / math.tau % 1
        week_fraction = math.atan2(week_sin, week_cos) / math.tau % 1
        yield {
            "item": item_names[int(block["item"][lane])],
            "weight": round(float(block["decayed"][lane]), 3),
            "time_of_day": (datetime.datetime.min + datetime.timedelta(days=day_fraction)).strftime("%H:%M"),
            "days_into_week": round(week_fraction * 7, 1),
            "place": [round(coordinate, 5) for coordinate in location],
        }


def _export_context_count(key: int, count: float, item_names: list[str]) -> dict[str, Any]:
    """Decode one context count. For locations and contexts, the value is a hash."""
    return {
        "by": behavior_features.FEATURE_NAMES[(key >> _FEATURE_INDEX_SHIFT) & _FEATURE_INDEX_MASK],
        "value": key >> _CONTEXT_VALUE_SHIFT,
        "item": item_names[key & _ITEM_ID_MASK],
        "count": round(count, 3),
    }
