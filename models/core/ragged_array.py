"""A ragged array: many growable rows in one flat array. It is the container underneath every model."""

from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple, Self

import numpy as np

from .dtypes import Record, Records, create_aligned_zeros, create_records, grow_array, stored_record, view_as_bytes
from .intrinsics import copy_values, fill_zeros, row_view, slice_view
from .jit import inline, kernel
from .stored_names import Stored

_HEADER_DTYPE = stored_record(start=("start", "u4"), size=("size", "i4"), capacity=("capacity", "i4"))
_USAGE_DTYPE = stored_record(
    allocated_count=("used", "i8"),  # values taken by rows, by their spare capacity, and by holes that moved rows left
    max_row_capacity=("longest", "i8"),
    max_appends_per_input=("appends", "i8"),
    live_count=("live", "i8"),  # the sum of the row sizes
)
_MAX_VALUE_COUNT = 2**32  # A header's `start` is a uint32.
_SMALL_ARRAY_BYTES = 2**17


class PackedRows(NamedTuple):
    """Rows of different lengths: their concatenated `values`, and the length of each in `counts`."""

    values: np.ndarray
    counts: np.ndarray

    def select_rows(self, mask: np.ndarray) -> PackedRows:
        """Return the rows for which the boolean array `mask` is true."""
        return PackedRows(self.values[np.repeat(mask, self.counts)], self.counts[mask])

    def sort_by_key(self) -> PackedRows:
        """Return a copy in which each row is sorted by its `key` field."""
        row_indices = np.repeat(np.arange(len(self.counts)), self.counts)
        return self._replace(values=self.values[np.lexsort((self.values["key"], row_indices))])


class RaggedArray(NamedTuple):
    """Growable rows, each a slice of `values` that its entry in `headers` describes.

    A row that exceeds its capacity moves to the end of `values`, and `reserve_capacity` reclaims the holes. Kernels
    cannot allocate, so they check `has_capacity` before each input and return to Python if it is false.

    Every value outside a row is zero, so that removed data does not remain in memory.
    """

    headers: Annotated[Records, Stored("heads")]
    values: Annotated[Records, Stored("cells")]
    usage: Annotated[Records, Stored("usage")]

    @classmethod
    def create(cls, dtype: Any, max_appends_per_input: int = 1) -> Self:
        """Create an empty array of `dtype`, in which at most `max_appends_per_input` rows grow for one input."""
        usage = create_records([(0, 0, max_appends_per_input, 0)], _USAGE_DTYPE)
        return cls(np.zeros(1, _HEADER_DTYPE), np.zeros(0, dtype), usage)

    def __repr__(self) -> str:
        return f"RaggedArray({len(self.headers)} rows, {self.get_used_bytes()} bytes)"

    def get_row(self, row_index: int) -> np.ndarray:
        """Return a view of row `row_index`."""
        start, size, _ = self.headers[row_index].tolist()
        return self.values[start : start + size]

    def get_used_bytes(self) -> int:
        """Return the total size of the rows in bytes, without spare capacity."""
        _, _, _, live_count = self.usage.item(0)
        return live_count * self.values.itemsize

    def reserve_rows(self, row_count: int) -> Self:
        """Return this array with at least `row_count` rows."""
        return self._replace(headers=grow_array(self.headers, row_count))

    def clear_rows(self, row_indices: np.ndarray) -> None:
        """Empty the rows at `row_indices`. They keep their capacity for reuse."""
        cleared_count = _clear_rows(self.headers, view_as_bytes(self.values), self.values.itemsize, row_indices)
        self.usage["live_count"] -= cleared_count

    def export_rows(self, row_indices: np.ndarray) -> dict[str, PackedRows]:
        """Return a copy of the rows at `row_indices`, as one column with an empty name."""
        headers = self.headers.take(row_indices)
        sizes = headers["size"].copy()
        packed_headers = np.empty_like(headers)
        packed_headers["capacity"] = sizes
        values = np.empty(sizes.sum(), self.values.dtype)
        if len(values):
            _copy_rows(headers, view_as_bytes(self.values), packed_headers, view_as_bytes(values), values.itemsize)
        return {"": PackedRows(values, sizes)}

    def import_rows(
        self, row_indices: np.ndarray, columns: Mapping[str, PackedRows], should_sort: bool = False
    ) -> Self:
        """Fill the empty rows at `row_indices` from `columns`, a result of `export_rows`, and return the array.

        Set `should_sort` if the rows must be sorted by key and their keys have changed since the export.
        """
        rows = columns[""]
        if not len(rows.values):
            return self
        values, sizes = rows.sort_by_key() if should_sort else rows
        usage = self.usage[0]
        usage["max_row_capacity"] = max(usage["max_row_capacity"], sizes.max() * 5 // 4)
        array = self.reserve_capacity(len(values) * 5 // 4)
        value_bytes = view_as_bytes(array.values)
        _fill_rows(array.headers, value_bytes, array.usage, row_indices, view_as_bytes(values), sizes.astype(np.int64))
        return array

    def reserve_capacity(self, extra_count: int = 0) -> Self:
        """Return this array, or a reallocated copy, with capacity for `extra_count` values and one more input."""
        allocated_count, max_row_capacity, max_appends_per_input, _ = self.usage[0].tolist()
        headroom = 2 * _compute_headroom(max_row_capacity, max_appends_per_input)
        if allocated_count + extra_count + headroom <= len(self.values):
            return self
        sizes = self.headers["size"]
        capacities = np.minimum(self.headers["capacity"], sizes + sizes // 4)
        total_capacity = int(capacities.sum())
        # Reallocation is slow, so small arrays double. Large ones grow by a third, because memory matters more.
        small_array_count = _SMALL_ARRAY_BYTES // self.values.itemsize
        growth_count = max(total_capacity // 3, min(total_capacity, small_array_count)) + small_array_count // 4
        return self._reallocate(capacities, free_count=growth_count + extra_count + 2 * headroom)

    def compact(self) -> Self:
        """Return a copy without holes or spare capacity."""
        return self._reallocate(self.headers["size"], free_count=0)

    def _reallocate(self, capacities: np.ndarray, free_count: int) -> Self:
        """Return a copy whose rows are adjacent and have `capacities`, followed by `free_count` unallocated values."""
        allocated_count = int(capacities.sum())
        value_count = allocated_count + free_count
        if value_count >= _MAX_VALUE_COUNT:
            raise MemoryError(f"a partition's array needs {value_count} values, but the limit is 2**32: lower --memory")
        headers = np.empty_like(self.headers)
        headers["capacity"] = capacities
        usage = self.usage.copy()
        usage["allocated_count"] = allocated_count
        values = create_aligned_zeros(value_count, self.values.dtype)
        _copy_rows(self.headers, view_as_bytes(self.values), headers, view_as_bytes(values), values.itemsize)
        return type(self)(headers, values, usage)


@inline
def _compute_headroom(max_row_capacity: int, max_appends_per_input: int) -> int:
    """Return an upper bound on the number of values that one input allocates."""
    return max_appends_per_input * (2 * max_row_capacity + 4)


@inline
def has_capacity(array: RaggedArray) -> bool:
    """Return whether `array` has capacity for the appends of one more input."""
    usage = array.usage[0]
    headroom = _compute_headroom(usage.max_row_capacity, usage.max_appends_per_input)
    return usage.allocated_count + headroom <= len(array.values)


@inline
def has_capacity_for(array: RaggedArray, row_size: int) -> bool:
    """Like `has_capacity`, for an input that may resize a row to `row_size`, which `reserve_capacity` then honours."""
    usage = array.usage[0]
    usage.max_row_capacity = max(usage.max_row_capacity, row_size)
    return has_capacity(array)


@inline
def resize_row(array: RaggedArray, row_index: int, size: int) -> None:
    """Truncate row `row_index` of `array` to `size`, or extend it with zeros."""
    header = array.headers[row_index]
    usage = array.usage[0]
    if size > header.capacity:
        old_values = slice_view(array.values, header.start, header.size)
        copy_values(slice_view(array.values, usage.allocated_count, header.size), old_values)
        fill_zeros(old_values)
        header.start = usage.allocated_count
        header.capacity = max(size, header.capacity + header.capacity // 4 + (1 if header.capacity > 1 else 0))
        usage.allocated_count += header.capacity
        usage.max_row_capacity = max(usage.max_row_capacity, header.capacity)
    elif size < header.size:
        fill_zeros(slice_view(array.values, header.start + size, header.size - size))
    usage.live_count += size - header.size
    header.size = size


@inline
def insert_value(array: RaggedArray, row_index: int, position: int) -> Record:
    """Insert a zeroed record at `position` in row `row_index` of `array`, and return it."""
    old_size = array.headers[row_index].size
    resize_row(array, row_index, old_size + 1)
    row = row_view(array, row_index)
    tail_size = old_size - position
    copy_values(slice_view(row, position + 1, tail_size), slice_view(row, position, tail_size))
    fill_zeros(slice_view(row, position, 1))
    return row[position]


@inline
def remove_value(array: RaggedArray, row_index: int, position: int) -> None:
    """Remove the value at `position` from row `row_index` of `array`."""
    row = row_view(array, row_index)
    tail_size = len(row) - position - 1
    copy_values(slice_view(row, position, tail_size), slice_view(row, position + 1, tail_size))
    resize_row(array, row_index, len(row) - 1)


@inline
def get_ring_entry(array: RaggedArray, row_index: int, serial: int, ring_size: int) -> Record:
    """Return the record for entry number `serial` in row `row_index` of `array`, extending the row if necessary.

    The row is a ring buffer of the last `ring_size` entries. `ring_size` must be a power of two.
    """
    position = serial & (ring_size - 1)
    if position >= array.headers[row_index].size:
        resize_row(array, row_index, position + 1)
    return row_view(array, row_index)[position]


@inline
def search_sorted(records: Records, key: int) -> int:
    """Return the index at which `key` is, or would be inserted, in `records`, which are sorted by their `key` field."""
    low = 0
    size = len(records)
    while size > 1:
        half = size >> 1
        low += half * (records[low + half - 1].key < key)  # Branchless, because the comparison is unpredictable.
        size -= half
    return low + (size > 0 and records[low].key < key)


# The kernels below take values as bytes, so that one compiled version serves every dtype.


@kernel
def _copy_rows(
    source_headers: Records, source: np.ndarray, target_headers: Records, target: np.ndarray, item_bytes: int
) -> None:
    """Copy rows to adjacent positions in `target`. `target_headers` must already have their capacities."""
    start = 0
    for row_index in range(len(source_headers)):
        source_header = source_headers[row_index]
        target_header = target_headers[row_index]
        target_header.start = start
        target_header.size = source_header.size
        byte_count = source_header.size * item_bytes
        copy_values(
            slice_view(target, start * item_bytes, byte_count),
            slice_view(source, source_header.start * item_bytes, byte_count),
        )
        start += target_header.capacity


@kernel
def _clear_rows(headers: Records, value_bytes: np.ndarray, item_bytes: int, row_indices: np.ndarray) -> int:
    """Zero and empty the rows at `row_indices`, and return the number of values removed."""
    cleared_count = 0
    for row_index in row_indices:
        header = headers[row_index]
        fill_zeros(slice_view(value_bytes, header.start * item_bytes, header.size * item_bytes))
        cleared_count += header.size
        header.size = 0
    return cleared_count


@kernel
def _fill_rows(
    headers: Records,
    target: np.ndarray,
    usage_array: Records,
    row_indices: np.ndarray,
    source: np.ndarray,
    sizes: np.ndarray,
) -> None:
    """Fill the empty rows at `row_indices` from `source`, which holds concatenated rows of `sizes` values."""
    usage = usage_array[0]
    total_count = 0
    for size in sizes:
        total_count += size
    item_bytes = len(source) // total_count
    copied_count = 0
    for index in range(len(row_indices)):
        header = headers[row_indices[index]]
        size = sizes[index]
        if size > header.capacity:
            header.start = usage.allocated_count
            header.capacity = size + size // 4
            usage.allocated_count += header.capacity
        header.size = size
        copy_values(
            slice_view(target, header.start * item_bytes, size * item_bytes),
            slice_view(source, copied_count * item_bytes, size * item_bytes),
        )
        copied_count += size
    usage.live_count += total_count
