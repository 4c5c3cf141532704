"""Conversion of format 1's `timelines` section to format 2."""

import numpy as np

from .v1_arrays import (
    Arrays,
    PackedRows,
    convert_records,
    create_dtype,
    enumerate_cells,
    hash_name,
    read_ragged,
    write_ragged,
)

_HISTORY_CAPACITY = 64
_ARRIVAL_CAPACITY = 256
_MANY_USERS = -1

_USER = create_dtype(
    [
        *((name, "f8") for name in ("latest", "asked_for", "highest", "stated", "received", "shift")),
        *((name, "f8") for name in ("origin_lat", "origin_lon")),
        *((name, "i8") for name in ("events", "arrivals", "last_seen", "arrived_at")),
        *((name, "f4") for name in ("spent", "x", "y")),
        ("last_print", "u4"),
        *((name, "i4") for name in ("whole_minutes", "utc_offset", "session")),
        *((name, "?") for name in ("located", "resending", "was_late", "is_head_on_time")),
        *((name, "?") for name in ("has_strayed", "was_capped", "has_cues")),
    ]
)
_HISTORY_EVENT = create_dtype(
    [
        ("time", "f8"),
        ("item", "u4"),
        ("lasted", "f4"),
        ("device", "u4"),
        ("session", "u4"),
        ("x", "f4"),
        ("y", "f4"),
        ("zone", "i2"),
        ("own_id", "u1"),
        ("opens", "?"),
        ("ends", "?"),
        ("is_cut", "?"),
    ]
)
_ITEM_VISIBILITY = create_dtype([("public_from", "i8"), ("first_from", "i8"), ("first_user", "i4"), ("holder", "i4")])


def migrate_timelines(arrays: Arrays, item_names: list[str]) -> None:
    """Convert the `timelines/` entries of `arrays` in place. `item_names` is indexed by item id."""
    old_users = arrays["timelines/users"]
    arrays["timelines/users"] = convert_records(old_users, _USER)
    _move_sessions_into_history(arrays, old_users)
    _replace_arrivals_with_fingerprints(arrays, old_users, item_names)

    # Format 1 did not track who used an item, and any item may already be in any user's list. All become public.
    visibility = np.zeros(len(arrays["timelines/hidden"]), _ITEM_VISIBILITY)
    visibility["public_from"][1 : len(item_names)] = max(arrays["timelines/totals"]["events"][0], 1)
    visibility["holder"][1 : len(item_names)] = _MANY_USERS
    arrays["timelines/audiences"] = visibility


def _move_sessions_into_history(arrays: Arrays, old_users: np.ndarray) -> None:
    """Copy the session state, which format 1 keeps in `old_users`, to the events of each user's history ring."""
    old_events, sizes = read_ragged(arrays, "timelines/history", np.arange(len(old_users)))
    rows, ring_indices = enumerate_cells(sizes)
    depths = (old_users["events"][rows] - 1 - ring_indices) % _HISTORY_CAPACITY
    events = convert_records(old_events, _HISTORY_EVENT)
    events["opens"] = old_users["session_starts"][rows] >> depths & 1
    events["x"] = np.nan  # No location.
    events["ends"] = True  # Format 1 could continue only the latest session.

    is_latest = depths == 0
    owners = old_users[rows[is_latest]]
    events["lasted"][is_latest] = owners["active_until"] - events["time"][is_latest]
    events["session"][is_latest] = owners["session_name"]
    events["ends"][is_latest] = owners["session_ended"]
    write_ragged(arrays, "timelines/history", PackedRows(events, sizes))


def _replace_arrivals_with_fingerprints(arrays: Arrays, old_users: np.ndarray, item_names: list[str]) -> None:
    """Replace the ring of whole events by which format 1 detects duplicates with their fingerprints, oldest first."""
    heads = arrays["timelines/arrivals/heads"][: len(old_users)]
    sizes = heads["size"]
    rows, indices = enumerate_cells(sizes)
    sequence_numbers = (old_users["arrivals"] - sizes)[rows] + indices
    arrivals = arrays["timelines/arrivals/cells"][heads["start"][rows] + sequence_numbers % _ARRIVAL_CAPACITY]
    for part in "heads", "cells", "usage":
        del arrays[f"timelines/arrivals/{part}"]

    times = arrivals["time"]
    item_keys = np.array([0, *map(hash_name, item_names[1:])], np.uint64)
    fingerprints = _compute_fingerprints(times, item_keys[arrivals["item"]])
    write_ragged(arrays, "timelines/fingerprints", PackedRows(fingerprints, sizes))

    users = arrays["timelines/users"]
    users["arrivals"] = sizes
    np.maximum.at(users["highest"], rows, times)
    later_arrival_counts = sizes[rows] - 1 - indices
    is_last = later_arrival_counts == 0
    users["stated"][rows[is_last]] = times[is_last]
    users["last_print"][rows[is_last]] = fingerprints[is_last]
    # `whole_minutes` is the length of the trailing run of times that have no seconds.
    has_seconds = times % 60 != 0
    users["whole_minutes"] = sizes
    np.minimum.at(users["whole_minutes"], rows[has_seconds], later_arrival_counts[has_seconds])


def _compute_fingerprints(times: np.ndarray, item_keys: np.ndarray) -> np.ndarray:
    """Return format 2's fingerprints of events with these `times` and `item_keys`, and no device or event id."""
    device_key = 0
    hashes = times.view(np.uint64)
    for key in item_keys, device_key:
        hashes = (hashes ^ hashes >> 31) * np.uint64(0x9E3779B97F4A7C15) + key
    hashes = (hashes ^ hashes >> 29) * np.uint64(0xBF58476D1CE4E5B9)
    return (hashes >> 32).astype(np.uint32)
