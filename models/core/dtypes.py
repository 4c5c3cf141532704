"""Helpers for numpy structured dtypes and cache-aligned arrays."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from .stored_names import register_stored_dtype

CACHE_LINE_BYTES = 64
_PADDING_PREFIX = "gap_"  # Part of the stored format.

Record = Any
"""One element of a structured array. Compiled code reads and writes its fields as attributes."""
Records = Any
"""A structured array."""


def define_record(**fields: Any) -> np.dtype:
    """Create an aligned structured dtype from `fields`, which maps names to types in memory order.

    Padding is declared as explicit fields. numpy does not copy implicit padding, so it would carry uninitialised
    heap memory into stored state.
    """
    aligned_dtype = np.dtype(list(fields.items()), align=True)
    aligned_fields: Any = aligned_dtype.fields
    padded_fields: list[tuple[Any, ...]] = []
    end_offset = 0
    for name, (field_dtype, offset) in aligned_fields.items():
        padded_fields += _define_padding(end_offset, offset)
        padded_fields.append((name, field_dtype))
        end_offset = offset + field_dtype.itemsize
    padded_fields += _define_padding(end_offset, aligned_dtype.itemsize)
    return np.dtype(padded_fields, align=True)


def _define_padding(start_offset: int, end_offset: int) -> list[tuple[Any, ...]]:
    """Return the field that fills the bytes between two offsets, or no field if they are equal."""
    if end_offset == start_offset:
        return []
    return [(f"{_PADDING_PREFIX}{start_offset}", "u1", end_offset - start_offset)]


def stored_record(**fields: tuple[Any, ...]) -> np.dtype:
    """Create a dtype like `define_record`, and register its stored field names so that its arrays can be stored.

    Each keyword is a field's Python name. Its value is `(stored_name, type)` or `(stored_name, type, shape)`.
    """
    field_types = [field[1] if len(field) == 2 else field[1:] for field in fields.values()]
    stored_names = [field[0] for field in fields.values()]
    if len(set(stored_names)) < len(stored_names):
        raise TypeError(f"a record has duplicate stored names: {', '.join(stored_names)}")
    dtype = define_record(**dict(zip(fields, field_types, strict=True)))
    register_stored_dtype(dtype, define_record(**dict(zip(stored_names, field_types, strict=True))))
    return dtype


def get_field_names(dtype: np.dtype) -> list[str]:
    """Return the field names of `dtype`, without its padding fields."""
    return [name for name in dtype.names or () if not name.startswith(_PADDING_PREFIX)]


def create_records(rows: Sequence[Sequence[Any]], dtype: np.dtype) -> Records:
    """Create an array of `dtype` from `rows`, each of which has one value per field, not counting padding."""
    records = np.zeros(len(rows), dtype)
    records[get_field_names(dtype)] = list(map(tuple, rows))
    return records


def create_aligned_zeros(shape: int | tuple[int, ...], dtype: Any) -> np.ndarray:
    """Return `np.zeros(shape, dtype)` aligned to a cache line, so that a SIMD load does not span two lines."""
    element_count = int(math.prod(shape) if isinstance(shape, tuple) else shape)
    buffer = np.zeros(element_count * np.dtype(dtype).itemsize + CACHE_LINE_BYTES, np.uint8)
    return np.ndarray(shape, dtype, buffer.data, -buffer.ctypes.data % CACHE_LINE_BYTES)


def grow_array(array: np.ndarray, min_length: int) -> np.ndarray:
    """Return `array` if it has at least `min_length` rows, or else a larger copy whose new rows are zero."""
    if len(array) >= min_length:
        return array
    new_length = max(min_length, len(array) * 3 // 2)
    grown_array = create_aligned_zeros((new_length, *array.shape[1:]), array.dtype)
    view_as_bytes(grown_array)[: array.nbytes] = view_as_bytes(array)
    return grown_array


def copy_array(array: np.ndarray) -> np.ndarray:
    """Copy `array` as raw bytes. `array.copy()` is much slower for records, which it copies field by field."""
    return view_as_bytes(array).copy().view(array.dtype).reshape(array.shape)


def view_as_bytes(array: np.ndarray) -> np.ndarray:
    """Return a flat uint8 view of the contiguous `array`."""
    return array.reshape(-1).view(np.uint8)


def view_as_rows(array: np.ndarray) -> np.ndarray:
    """Return a view of `array` with one opaque element per row, which numpy copies as raw bytes."""
    return view_as_bytes(array).view(f"V{array.itemsize * math.prod(array.shape[1:])}")
