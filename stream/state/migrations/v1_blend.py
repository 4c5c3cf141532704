"""Conversion of format 1's `models/blend` section to format 2.

Format 2 has more features and context features (stored as `facts`), and separate weights for its two ranking modes.
"""

import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from .v1_arrays import Arrays, PackedRows, convert_records, create_dtype, list_fields, read_ragged, write_ragged

type Layout = dict[str, Any]

_VECTOR_WIDTH = 16
_MODE_COUNT = 2
_NEW_BEHAVIOR_FEATURES = ["still_open", "merging"]
_NEW_SIGNAL_FEATURES = [
    "signalled",
    "answered",
    "answered_in_time",
    "after_signal",
    "after_signal_and_item",
    "after_signal_and_pause",
    "returns_after_signal",
]
_NEW_LINEAR_WEIGHTS = {
    "session by one": 0.4,
    "merging by one": -3.0,
    "answered by one": 0.5,
    "answered_in_time by one": 0.5,
}


def migrate_blend(arrays: Arrays, old_layout: Layout, session_index: int | None) -> Layout:
    """Convert the `models/blend/` entries of `arrays` in place, and return the blend's format 2 layout.

    Parameters
    ----------
    arrays
        The snapshot's arrays by stored path.
    old_layout
        The blend's `features`, `facts` and `numbering` in format 1.
    session_index
        The index at which the new member `session` joins the features, or None if it does not join.
    """
    layout = _extend_layout(old_layout, session_index)
    old_labels = list_labels(old_layout)
    for field, labels in list_labels(layout).items():
        defaults = list(map(_get_initial_weight, labels)) if field == "weights" else 0
        path = f"models/blend/{field}"
        arrays[path] = _relabel_last_axis(arrays[path], old_labels[field], labels, defaults)
    for field in *old_labels, "started":
        path = f"models/blend/{field}"
        arrays[path] = np.stack([arrays[path]] * _MODE_COUNT, axis=1)

    old_context_values = arrays["models/blend/pending_facts"]
    arrays["models/blend/pending_facts"] = _relabel_last_axis(
        old_context_values, old_layout["facts"], layout["facts"], 0
    )
    old_pending = arrays["models/blend/pending"]
    dtype = create_dtype([*list_fields(old_pending.dtype), ("width", "u2"), ("is_request", "?")])
    pending = convert_records(old_pending, dtype)
    pending["width"] = len(layout["features"]) - len(_NEW_SIGNAL_FEATURES)
    pending["is_request"] = old_context_values[:, old_layout["facts"].index("query")]
    arrays["models/blend/pending"] = pending
    _extend_pending_features(arrays, session_index)
    return layout


def list_labels(layout: Layout) -> dict[str, list[str]]:
    """Return the labels along the last axis of each labelled array of a blend with this `layout`, by field name."""
    features = layout["features"]
    padding_count = _pad_to_vector(len(features)) - len(features)
    context_features = [f"the fact {name}" for name in layout["facts"]]
    gated_features = [*features, *(f"padding {index}" for index in range(padding_count))]
    weights = [
        f"unit {unit} of {name}" for name in (*features, *context_features, "output") for unit in range(_VECTOR_WIDTH)
    ]
    weights += [f"{feature} by {context_feature}" for context_feature in context_features for feature in gated_features]
    return {
        "personal": features + [""] * padding_count,
        "calibration": [*layout["facts"], "odds"],
        "weights": weights,
        "squares": weights,
    }


def _pad_to_vector[Size: (int, np.ndarray)](size: Size) -> Size:
    return -(-size // _VECTOR_WIDTH) * _VECTOR_WIDTH


def _extend_layout(old_layout: Layout, session_index: int | None) -> Layout:
    *features, last_feature = old_layout["features"]
    evidence = [name for name in old_layout["facts"] if name.endswith(" evidence")]
    context_features = [name for name in old_layout["facts"] if name not in evidence]
    if session_index is not None:
        features.insert(session_index, "session")
        evidence.insert(session_index, "session evidence")
    # A record's stamp is a checksum of this dictionary's repr, so the order of its keys is part of the format.
    return {
        "features": [*features, *_NEW_BEHAVIOR_FEATURES, last_feature, *_NEW_SIGNAL_FEATURES],
        "facts": [*context_features, "signal", *evidence],
        "numbering": old_layout["numbering"],
    }


def _get_initial_weight(label: str) -> float:
    """Return the initial value of a weight that format 1 lacks. A hidden unit's is seeded by its `label`."""
    label = label.replace("the fact ", "")
    if label.startswith("unit"):
        return (zlib.crc32(zlib.compress(label.encode())) / 2**31 - 1) * 0.2
    return _NEW_LINEAR_WEIGHTS.get(label, 0.0)


def _relabel_last_axis(
    array: np.ndarray, old_labels: Sequence[str], new_labels: Sequence[str], defaults: Sequence[float] | float
) -> np.ndarray:
    """Rearrange the last axis of `array` from `old_labels` to `new_labels`. Added labels take `defaults`."""
    old_indices = {label: index for index, label in enumerate(old_labels)}
    targets = [index for index, label in enumerate(new_labels) if label in old_indices]
    sources = [old_indices[new_labels[index]] for index in targets]
    result = np.full((*array.shape[:-1], len(new_labels)), defaults, array.dtype)
    result[..., targets] = array[..., sources]
    return result


def _extend_pending_features(arrays: Arrays, session_index: int | None) -> None:
    """Insert zeros for the new features into each user's pending feature bytes.

    The bytes are one padded block per feature. The shared members come first and cover all `count` candidates. The
    other features cover the user's own `used` candidates. Signal features have no blocks until a user has a signal.
    """
    path = "models/blend/pending_features"
    pending = arrays["models/blend/pending"]
    old_bytes, sizes = read_ragged(arrays, path, np.arange(len(pending)))
    shared_block_sizes = np.where(sizes > 0, _pad_to_vector(pending["count"]), 0)
    user_block_sizes = np.where(sizes > 0, _pad_to_vector(pending["used"]), 0)
    ends = np.cumsum(sizes)
    inserted_sizes = len(_NEW_BEHAVIOR_FEATURES) * user_block_sizes
    offsets = np.repeat(ends - user_block_sizes, inserted_sizes)
    if session_index is not None:
        session_offsets = np.repeat(ends - sizes + session_index * shared_block_sizes, shared_block_sizes)
        offsets = np.concatenate([session_offsets, offsets])
        inserted_sizes += shared_block_sizes
    write_ragged(arrays, path, PackedRows(np.insert(old_bytes, offsets, 0), sizes + inserted_sizes))
