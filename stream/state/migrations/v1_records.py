"""Encoding of per-user arrays as format 2's user records and segment files."""

import dataclasses
import hashlib
import itertools
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np
import zstandard

from ....models.core.column_packing import ColumnPacker, ColumnShape
from .v1_arrays import Arrays, PackedRows, hash_name, read_columns

_BATCH_USER_COUNT = 256
_SEGMENT_BYTES = 8 * 10**6


@dataclasses.dataclass(frozen=True)
class UserField:
    """A field with one row per user.

    Parameters
    ----------
    path
        Its stored path.
    item_field
        The record field that holds the partition's item ids, "" if the values are such ids, or None.
    meaning
        The generation and structure of its model. The loader discards a column whose meaning is not the current one.
    labels, label_axis
        The names of the indices along one axis, by which the loader matches them.
    stamp
        The identity of the shared state that it depends on, if any. The loader discards rows with another stamp.
    """

    path: str
    item_field: str | None = None
    meaning: str = ""
    labels: Sequence[str] = ()
    label_axis: int = -1
    stamp: str | None = None


class _Column(msgspec.Struct, omit_defaults=True):
    """A column's description. A schema's id is a hash of its JSON, so field order and defaults are part of format 2."""

    field: str = msgspec.field(name="field")
    part: str = msgspec.field(name="part")
    dtype: Any = msgspec.field(name="dtype")
    dimensions: tuple[int, ...] = msgspec.field(name="dimensions")
    meaning: str = msgspec.field(name="meaning")
    items: str | None = msgspec.field(name="items", default=None)
    labels: tuple[str, ...] = msgspec.field(name="labels", default=())
    axis: int = msgspec.field(name="axis", default=-1)


class _Row(NamedTuple):
    row_id: int
    user_name: str
    last_seen: int
    schema_id: int
    record: bytes


class SegmentFile(NamedTuple):
    """The contents of a segment file, the id of its last row, and its number of rows."""

    data: bytes
    last_row_id: int
    row_count: int


class RecordEncoder:
    """Encodes the users of a snapshot.

    Parameters
    ----------
    arrays
        The snapshot's arrays by stored path, already converted to format 2's dtypes.
    fields
        The fields that make up a user's record.
    item_names
        The partition's items, indexed by item id.
    """

    def __init__(self, arrays: Arrays, fields: Sequence[UserField], item_names: list[str]) -> None:
        self._arrays = arrays
        self._fields = fields
        self._item_names = item_names
        columns = []
        shapes = []
        for field, part, (values, _) in self._read_columns(np.zeros(0, np.int64)):
            item_field = field.item_field if field.item_field in ("", *(values.dtype.names or ())) else None
            dtype = np.lib.format.dtype_to_descr(values.dtype)
            dimensions = values.shape[1:]
            labels = tuple(field.labels)
            columns.append(
                _Column(field.path, part, dtype, dimensions, field.meaning, item_field, labels, field.label_axis)
            )
            shapes.append(ColumnShape(values.dtype, dimensions, item_field))
        self._packer = ColumnPacker(shapes)
        self._stamps = {field.path: zlib.crc32(field.stamp.encode()) for field in fields if field.stamp is not None}
        self.schema = {"columns": columns, "stamped": list(self._stamps)}
        """The records' entry in the manifest's `forms`."""

    def encode_segments(self, user_names: list[str]) -> Iterator[SegmentFile]:
        """Yield the segment files for `user_names`, which is indexed by array row and has "" for an unused row."""
        rows: list[_Row] = []
        byte_count = 0
        for row in self._encode_rows(user_names):
            rows.append(row)
            byte_count += len(row.record)
            if byte_count >= _SEGMENT_BYTES:
                yield _encode_segment(rows)
                rows = []
                byte_count = 0
        if rows:
            yield _encode_segment(rows)

    def _read_columns(self, user_indices: np.ndarray) -> Iterator[tuple[UserField, str, PackedRows]]:
        for field in self._fields:
            for part, cells in read_columns(self._arrays, field.path, user_indices).items():
                yield field, part, cells

    def _encode_rows(self, user_names: list[str]) -> Iterator[_Row]:
        schema_id = int.from_bytes(hashlib.sha256(msgspec.json.encode(self.schema)).digest()[:5])
        compressor = zstandard.ZstdCompressor(level=1, write_checksum=True)
        last_seen = self._arrays["timelines/users"]["last_seen"]
        row_ids = itertools.count(1)
        user_indices = [index for index, name in enumerate(user_names) if name]
        for batch in itertools.batched(user_indices, _BATCH_USER_COUNT, strict=False):
            columns = [cells for _, _, cells in self._read_columns(np.array(batch))]
            for index, (body, item_ids) in zip(batch, self._packer.pack(columns, len(self._item_names)), strict=True):
                record = compressor.compress(self._encode_header(item_ids) + body)
                yield _Row(next(row_ids), user_names[index], int(last_seen[index]), schema_id, record)

    def _encode_header(self, item_ids: list[int]) -> bytes:
        """Return the length-prefixed header of a record that refers to `item_ids`."""
        item_names = [self._item_names[item_id] for item_id in item_ids]
        plugin_data = {}
        rename_count = 0
        aliases = []
        header = msgspec.msgpack.encode([item_names, list(self._stamps.values()), plugin_data, rename_count, aliases])
        return len(header).to_bytes(4) + header


def _encode_segment(rows: list[_Row]) -> SegmentFile:
    user_keys = np.array([hash_name(row.user_name) for row in rows], "<u4")
    return SegmentFile(user_keys.tobytes() + msgspec.msgpack.encode(rows), rows[-1].row_id, len(rows))
