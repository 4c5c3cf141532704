"""Generic operations on model state, which is a named tuple of arrays, containers and nested named tuples.

A field's annotation gives its stored name, or `SCRATCH`, and its row axis. For example,
`Annotated[RaggedArray, Stored("uses"), USER]` has one row per user. If the field contains item ids, the annotation
also locates them, as in `ItemIds("key")`.
"""

import functools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, get_type_hints

import numpy as np

from .dtypes import copy_array, get_field_names, grow_array, view_as_rows
from .ragged_array import PackedRows, RaggedArray
from .stored_names import (
    StoredNameError,
    check_known_names,
    get_stored_dtype,
    get_stored_fields,
    get_stored_names,
    replace_stored_fields,
    to_stored_records,
)

USER = "user"
"""Annotates a field with one row per user."""
ITEM = "item"
"""Annotates a field with one row per item id."""
OWNER = "owner"
"""Annotates a field with one row per model row: each user in `user` scope, and only row 0 in `shared` scope."""


class ItemIds(NamedTuple):
    """Locates item ids: in the record field whose stored name is `field`, or by default in the values themselves."""

    field: str = ""
    is_sorted: bool = False  # whether each row is sorted by item id


@functools.cache
def _get_annotations(state_type: type) -> dict[str, tuple]:
    """Return the `Annotated` metadata of each field of `state_type`."""
    hints = get_type_hints(state_type, include_extras=True)
    return {name: hint.__metadata__ for name, hint in hints.items() if hasattr(hint, "__metadata__")}


@functools.cache
def _get_row_axes(state_type: type) -> dict[str, str]:
    """Return the row axis of each field of `state_type` that has one."""
    return {
        name: annotation
        for name, annotations in _get_annotations(state_type).items()
        for annotation in annotations
        if annotation in (USER, ITEM, OWNER)
    }


def reserve_rows(state: Any, row_counts: Mapping[str, int]) -> Any:
    """Return `state` with at least `row_counts[axis]` rows in each field that has a row axis."""
    grown_fields = {}
    for name, value in zip(state._fields, state, strict=True):
        if axis := _get_row_axes(type(state)).get(name):
            grow = grow_array if isinstance(value, np.ndarray) else type(value).reserve_rows
            grown_fields[name] = grow(value, row_counts[axis])
        elif not isinstance(value, np.ndarray):
            grown_fields[name] = reserve_rows(value, row_counts)
    return state._replace(**grown_fields)


def reserve_capacity(state: Any) -> Any:
    """Return `state` with capacity for at least one more input in each container."""
    if isinstance(state, np.ndarray):
        return state
    if hasattr(state, "reserve_capacity"):
        return state.reserve_capacity()
    return type(state)(*map(reserve_capacity, state))


def iterate_user_fields(state: Any, is_user_scope: bool) -> Iterator[tuple[tuple[str, ...], ItemIds | None]]:
    """Yield the attribute path and the `ItemIds` annotation of each field of `state` that has one row per user.

    `OWNER` fields are included if `is_user_scope` is true.
    """
    stored_names = get_stored_names(type(state))
    for name, value in zip(state._fields, state, strict=True):
        axis = _get_row_axes(type(state)).get(name)
        if axis == USER or (axis == OWNER and is_user_scope):
            annotations = _get_annotations(type(state))[name]
            yield (name,), next((annotation for annotation in annotations if isinstance(annotation, ItemIds)), None)
        elif axis is None and name in stored_names and not isinstance(value, np.ndarray):
            for path, item_ids in iterate_user_fields(value, is_user_scope):
                yield (name, *path), item_ids


def replace_field(state: Any, path: Sequence[str], value: Any) -> Any:
    """Return `state` with the nested field at the attribute `path` replaced by `value`."""
    if not path:
        return value
    name = path[0]
    return state._replace(**{name: replace_field(getattr(state, name), path[1:], value)})


def export_rows(field: Any, row_indices: np.ndarray) -> dict[str, PackedRows]:
    """Return a copy of the rows of `field` at `row_indices`, as one or more named columns."""
    if isinstance(field, np.ndarray):
        return {"": PackedRows(field.take(row_indices, axis=0), np.ones(len(row_indices), np.int64))}
    return field.export_rows(row_indices)


def import_rows(field: Any, row_indices: np.ndarray, columns: Mapping[str, PackedRows], should_sort: bool) -> Any:
    """Return `field` with its empty rows at `row_indices` filled from `columns`, a result of `export_rows`.

    Set `should_sort` if the rows must be sorted by key and their keys have changed since the export.
    """
    if isinstance(field, np.ndarray):
        view_as_rows(field)[row_indices] = view_as_rows(columns[""].values)
        return field
    return field.import_rows(row_indices, columns, should_sort)


def clear_rows(field: Any, row_indices: np.ndarray) -> None:
    """Zero or empty the rows of `field` at `row_indices`."""
    if isinstance(field, np.ndarray):
        rows = view_as_rows(field)
        rows[row_indices] = np.zeros(1, rows.dtype)
    else:
        field.clear_rows(row_indices)


def remap_item_rows(state: Any, new_ids: np.ndarray) -> None:
    """Move row `i` of each `ITEM` array of `state` to `new_ids[i]`, or drop it if that is 0. Order is preserved."""
    retained_ids = np.flatnonzero(new_ids)
    for name, axis in _get_row_axes(type(state)).items():
        if axis == ITEM:
            array = getattr(state, name)
            array[1 : len(retained_ids) + 1] = array[retained_ids]
            array[len(retained_ids) + 1 :] = 0


def get_allocated_bytes(state: Any) -> int:
    """Return the total size of the arrays in `state`, including spare capacity."""
    return state.nbytes if isinstance(state, np.ndarray) else sum(map(get_allocated_bytes, state))


def run_kernel(kernel: Any, state: Any, input_count: int, *arguments: Any) -> Any:
    """Call `kernel(state, *arguments, start)` until it has processed `input_count` inputs, and return the state.

    The kernel returns the index of the first input that it had no capacity for. The state then grows, and the kernel
    resumes at that index.
    """
    start = kernel(state, *arguments, 0)
    while start < input_count:
        state = reserve_capacity(state)
        start = kernel(state, *arguments, start)
    return state


def export_arrays(state: Any, prefix: str, excluded_paths: Collection[str] = ()) -> dict[str, np.ndarray]:
    """Return a compact copy of each stored array of `state`, by stored path under `prefix`, but `excluded_paths`."""
    if prefix in excluded_paths:
        return {}
    if isinstance(state, np.ndarray):
        return {prefix: to_stored_records(copy_array(state))}
    if isinstance(state, RaggedArray):
        compact_fields = get_stored_fields(state.compact())
        return {f"{prefix}/{name}": to_stored_records(array) for name, array in compact_fields.items()}
    arrays = {}
    for name, value in get_stored_fields(state).items():
        arrays |= export_arrays(value, f"{prefix}/{name}", excluded_paths)
    return arrays


def import_arrays(
    empty_state: Any, arrays: Mapping[str, np.ndarray], prefix: str, excluded_paths: Collection[str] = ()
) -> Any:
    """Rebuild the state that `export_arrays` wrote to `arrays` under `prefix`.

    Scratch fields and `excluded_paths` are taken from `empty_state`. Raises StoredNameError if an array is missing.
    """
    if prefix in excluded_paths:
        return empty_state
    if isinstance(empty_state, np.ndarray):
        if prefix not in arrays:
            raise StoredNameError(f"the stored array {prefix} is missing")
        return from_stored_records(arrays[prefix], empty_state.dtype, prefix)
    fields = {
        name: import_arrays(value, arrays, f"{prefix}/{name}", excluded_paths)
        for name, value in get_stored_fields(empty_state).items()
    }
    state = replace_stored_fields(empty_state, fields)
    if isinstance(state, RaggedArray):
        state.usage["live_count"] = state.headers["size"].sum()
    return state


def from_stored_records(array: np.ndarray, dtype: np.dtype, path: str) -> np.ndarray:
    """Convert `array`, which was stored at `path` with stored field names, to `dtype`.

    Fields that `array` lacks are zero. Raises StoredNameError if it has a field that `dtype` does not declare.
    """
    if not array.dtype.names and not dtype.names:
        return array.astype(dtype, copy=False)
    stored_dtype = get_stored_dtype(dtype)
    if array.dtype != stored_dtype:
        check_record_fields(array.dtype, stored_dtype, path)
        array = convert_dtype(array, stored_dtype)
    return array.view(dtype)


def check_record_fields(actual: np.dtype, expected: np.dtype, path: str) -> None:
    """Raise StoredNameError unless the stored dtype `expected` has every field of `actual`, the dtype at `path`."""
    if expected.names and not actual.names:
        raise StoredNameError(f"{path} is stored as {actual}, but records are expected")
    check_known_names(get_field_names(actual), get_field_names(expected), f"fields of {path}")


def convert_dtype(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Convert records to `dtype`, matching fields by name. Missing fields are zero, and extra ones are dropped."""
    if array.dtype.fields == dtype.fields and array.itemsize == dtype.itemsize:
        return array.view(dtype) if dtype.names else array.astype(dtype, copy=False)
    records = np.zeros(array.shape, dtype)
    for name in set(get_field_names(array.dtype)) & set(get_field_names(dtype)):
        records[name] = array[name]
    return records


def reindex_axis(
    array: np.ndarray, old_labels: Sequence[str], new_labels: Sequence[str], axis: int = 1, fill_value: Any = 0
) -> np.ndarray:
    """Reorder `axis` of `array` from `old_labels` to `new_labels`. Positions with a new label get `fill_value`."""
    if list(old_labels) == list(new_labels):
        return array
    old_index_by_label = {label: index for index, label in enumerate(old_labels)}
    target_indices = [index for index, label in enumerate(new_labels) if label in old_index_by_label]
    source_indices = [old_index_by_label[new_labels[index]] for index in target_indices]
    array = np.moveaxis(array, axis, -1)
    result = np.zeros((*array.shape[:-1], len(new_labels)), array.dtype)
    if np.any(fill_value):
        result[...] = fill_value
    result[..., target_indices] = array[..., source_indices]
    return np.ascontiguousarray(np.moveaxis(result, -1, axis))
