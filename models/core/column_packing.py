"""Converts between columns that hold many users' values and one byte string per user.

A user's bytes are the number of values in each column, followed by the values. Item ids are replaced by indices,
starting at 1, into the user's own list of items. The bytes of each column are transposed into planes (the first byte
of every value, then the second, and so on), because they compress better that way.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .dtypes import Records, define_record, view_as_bytes
from .intrinsics import copy_values, slice_view
from .jit import inline, kernel
from .ragged_array import PackedRows

_LAYOUT_DTYPE = define_record(
    offset="i8",  # the byte offset of the column's next value in the buffer that holds all columns
    value_bytes="i8",
    plane_count="i8",
    first_id_word="i8",  # the offset of the item ids within a value, in uint32 words
    id_count="i8",  # item ids per value
)
_WORD_BYTES = 4  # the size of an item id and of a value count
_COLUMN_ALIGNMENT_BYTES = 8
_MAX_PLANE_COUNT = 64  # A wider value is transposed word by word.


class ColumnShape(NamedTuple):
    """The type of one column's values."""

    dtype: np.dtype
    dimensions: tuple[int, ...]
    item_field: str | None  # the field with global item ids: "" for the whole value, and None if there are no ids


class ColumnPacker:
    """Packs and unpacks columns of the given `shapes`."""

    def __init__(self, shapes: Sequence[ColumnShape]) -> None:
        self._shapes = shapes
        self._layouts = np.zeros(len(shapes), _LAYOUT_DTYPE)
        for layout, (dtype, dimensions, item_field) in zip(self._layouts, shapes, strict=True):
            value_bytes = dtype.itemsize * math.prod(dimensions)
            layout["value_bytes"] = value_bytes
            is_narrow = value_bytes <= _MAX_PLANE_COUNT
            layout["plane_count"] = value_bytes if is_narrow else math.gcd(value_bytes, _WORD_BYTES)
            if item_field:
                fields: Any = dtype.fields
                field_dtype, field_offset = fields[item_field][:2]
                layout["first_id_word"] = field_offset // _WORD_BYTES
                layout["id_count"] = field_dtype.itemsize // _WORD_BYTES
            elif item_field is not None:
                layout["id_count"] = value_bytes // _WORD_BYTES

    def _allocate_buffer(self, counts: np.ndarray) -> tuple[Records, np.ndarray, list[np.ndarray]]:
        """Allocate one buffer for `counts[user, column]` values. Return the layouts, it, and each column's slice."""
        layouts = self._layouts.copy()
        sizes = counts.sum(axis=0, dtype=np.int64) * layouts["value_bytes"]
        end_offsets = np.cumsum(sizes + -sizes % _COLUMN_ALIGNMENT_BYTES)
        layouts["offset"][1:] = end_offsets[:-1]
        buffer = np.empty(end_offsets[-1], np.uint8)
        ranges = zip(layouts["offset"].tolist(), sizes.tolist(), strict=True)
        return layouts, buffer, [buffer[offset : offset + size] for offset, size in ranges]

    def pack(self, columns: Sequence[PackedRows], item_id_limit: int) -> list[tuple[memoryview, list[int]]]:
        """Return, for each user in `columns`, their bytes and the global ids of the items that those refer to.

        Every item id must be below `item_id_limit`.
        """
        counts = np.stack([column.counts for column in columns], axis=1).astype(np.uint32)
        layouts, buffer, column_buffers = self._allocate_buffer(counts)
        for column_buffer, column in zip(column_buffers, columns, strict=True):
            column_buffer[:] = view_as_bytes(column.values)
        packed = np.empty(len(buffer) + counts.nbytes, np.uint8)
        item_ids = np.empty(counts.sum(axis=0, dtype=np.int64) @ layouts["id_count"], np.uint32)
        offsets = np.zeros((len(counts) + 1, 2), np.int64)
        local_ids = np.zeros(item_id_limit, np.uint32)
        buffer_words = buffer.view(np.uint32)
        _pack_users(layouts, counts, counts.view(np.uint8), buffer, buffer_words, local_ids, packed, item_ids, offsets)

        packed_view = packed.data
        byte_offsets, id_offsets = offsets.T.tolist()
        item_id_list = item_ids[: id_offsets[-1]].tolist()
        return [
            (
                packed_view[byte_offsets[user] : byte_offsets[user + 1]],
                item_id_list[id_offsets[user] : id_offsets[user + 1]],
            )
            for user in range(len(counts))
        ]

    def unpack(
        self, bodies: Sequence[bytes | memoryview], item_ids: np.ndarray, item_counts: Sequence[int]
    ) -> list[PackedRows]:
        """Return the columns that `bodies`, one byte string per user, were packed from.

        `item_ids` concatenates the global ids of each user's items, and `item_counts` has their number per user.
        Raises ValueError if the length of a body does not match the shapes.
        """
        packed = np.frombuffer(bytearray().join(bodies), np.uint8)
        lengths = np.array(list(map(len, bodies)))
        # The counts at the start of each body are transposed too.
        count_byte_offsets = np.arange(_WORD_BYTES * len(self._layouts)).reshape(_WORD_BYTES, -1).T.ravel()
        counts = packed[(np.cumsum(lengths) - lengths)[:, None] + count_byte_offsets].view(np.uint32)
        if (counts @ self._layouts["value_bytes"] + len(count_byte_offsets) != lengths).any():
            raise ValueError("the length of a user record does not match its schema")
        layouts, buffer, column_buffers = self._allocate_buffer(counts)
        _unpack_users(
            layouts, counts, packed, item_ids, np.array(item_counts, np.int64), buffer, buffer.view(np.uint32)
        )
        return [
            PackedRows(column_buffer.view(shape.dtype).reshape(-1, *shape.dimensions), column_counts)
            for column_buffer, shape, column_counts in zip(column_buffers, self._shapes, counts.T, strict=True)
        ]


@inline
def _transpose_bytes(target: np.ndarray, source: np.ndarray, column_count: int) -> None:
    """Write the transpose of `source`, a row-major matrix with `column_count` columns, to `target`."""
    row_count = len(source) // max(column_count, 1)
    # The longer axis is the inner loop. Unsigned indices avoid numba's check for negative ones.
    if row_count <= 1 or column_count == 1:
        copy_values(target, source)
    elif row_count >= column_count:
        for column in range(column_count):
            for row in range(row_count):
                target[np.uint64(column * row_count + row)] = source[np.uint64(row * column_count + column)]
    else:
        for row in range(row_count):
            for column in range(column_count):
                target[np.uint64(column * row_count + row)] = source[np.uint64(row * column_count + column)]


@kernel
def _pack_users(
    layouts: Records,
    counts: np.ndarray,
    count_bytes: np.ndarray,
    buffer: np.ndarray,
    buffer_words: np.ndarray,
    local_ids: np.ndarray,
    packed: np.ndarray,
    item_ids: np.ndarray,
    offsets: np.ndarray,
) -> None:
    """Fill `packed` and `item_ids`, and write each user's start in both to `offsets`. `local_ids` is zeroed scratch."""
    header_bytes = _WORD_BYTES * len(layouts)
    for user in range(len(counts)):
        _transpose_bytes(slice_view(packed, offsets[user, 0], header_bytes), count_bytes[user], _WORD_BYTES)
        write_offset = offsets[user, 0] + header_bytes
        id_offset = offsets[user, 1]
        item_count = 0
        for column, layout in enumerate(layouts):
            size = counts[user, column] * layout.value_bytes
            if layout.id_count:
                for value_offset in range(layout.offset, layout.offset + size, layout.value_bytes):
                    ids = slice_view(buffer_words, value_offset // _WORD_BYTES + layout.first_id_word, layout.id_count)
                    for index, item_id in enumerate(ids):
                        if item_id and not local_ids[item_id]:
                            item_ids[id_offset + item_count] = item_id
                            item_count += 1
                            local_ids[item_id] = item_count
                        ids[index] = local_ids[item_id]
            source = slice_view(buffer, layout.offset, size)
            _transpose_bytes(slice_view(packed, write_offset, size), source, layout.plane_count)
            write_offset += size
            layout.offset += size
        for item_id in slice_view(item_ids, id_offset, item_count):
            local_ids[item_id] = 0
        offsets[user + 1, 0] = write_offset
        offsets[user + 1, 1] = id_offset + item_count


@kernel
def _unpack_users(
    layouts: Records,
    counts: np.ndarray,
    packed: np.ndarray,
    item_ids: np.ndarray,
    item_counts: np.ndarray,
    buffer: np.ndarray,
    buffer_words: np.ndarray,
) -> None:
    """Fill `buffer` from `packed`, and convert item indices to the global ids in `item_ids`."""
    read_offset = 0
    id_offset = 0
    for user in range(len(counts)):
        read_offset += _WORD_BYTES * len(layouts)
        for column, layout in enumerate(layouts):
            size = counts[user, column] * layout.value_bytes
            target = slice_view(buffer, layout.offset, size)
            _transpose_bytes(target, slice_view(packed, read_offset, size), size // layout.plane_count)
            if layout.id_count:
                for value_offset in range(layout.offset, layout.offset + size, layout.value_bytes):
                    ids = slice_view(buffer_words, value_offset // _WORD_BYTES + layout.first_id_word, layout.id_count)
                    for index, local_id in enumerate(ids):
                        ids[index] = item_ids[id_offset + local_id - 1] if 0 < local_id <= item_counts[user] else 0
            read_offset += size
            layout.offset += size
        id_offset += item_counts[user]
