"""The format of a user record: bytes that name their own items, and so are valid in any partition and later release.

A record is one zstd frame. It contains the length of the header, the MessagePack header, and the packed columns.
The columns are described by a `RecordSchema`, which is stored once for all the records that have it.
"""

import functools
import hashlib
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np
import zstandard

from ....models.core.column_packing import ColumnPacker, ColumnShape
from ....models.core.ragged_array import PackedRows
from ..item_overrides import ItemOverrides

HEADER_LENGTH_BYTES = 4
_SCHEMA_ID_BYTES = 5


class ColumnSchema(msgspec.Struct, frozen=True, omit_defaults=True):
    """The description of one column of a record.

    Attributes
    ----------
    field
        The stored path of the state field.
    component
        The path suffix of the array, if the field is a container of several arrays.
    dtype, dimensions
        The type of one value, described as in a `.npy` header, and its shape.
    compatibility_key
        Identifies the model's generation and shape options. A column written under another key is obsolete.
    item_field
        The record field that has the partition's item ids: "" for the whole value, and None if there are none.
    labels, axis
        The names of the indices along one axis, and that axis.
    """

    field: str = msgspec.field(name="field")
    component: str = msgspec.field(name="part")
    dtype: Any = msgspec.field(name="dtype")
    dimensions: tuple[int, ...] = msgspec.field(name="dimensions")
    compatibility_key: str = msgspec.field(name="meaning")
    item_field: str | None = msgspec.field(name="items", default=None)
    labels: tuple[str, ...] = msgspec.field(name="labels", default=())
    axis: int = msgspec.field(name="axis", default=-1)


class RecordSchema(msgspec.Struct, frozen=True, dict=True):
    """The `columns` of a record, and the `versioned_fields` for which its header has a dependency version."""

    columns: tuple[ColumnSchema, ...] = msgspec.field(name="columns")
    versioned_fields: tuple[str, ...] = msgspec.field(name="stamped")

    @functools.cached_property
    def schema_id(self) -> int:
        """A hash of the schema, by which rows refer to it."""
        return int.from_bytes(hashlib.sha256(msgspec.json.encode(self)).digest()[:_SCHEMA_ID_BYTES])

    @functools.cached_property
    def packer(self) -> ColumnPacker:
        """The converter between these columns and record bodies."""
        shapes = [
            ColumnShape(np.lib.format.descr_to_dtype(column.dtype), column.dimensions, column.item_field)
            for column in self.columns
        ]
        return ColumnPacker(shapes)


class RecordHeader(msgspec.Struct, array_like=True, gc=False):
    """The part of a record that is not in columns. The order of the fields is stored."""

    items: list[str]  # the names of the record's item ids, from 1
    dependency_versions: list[int]  # in the order of `RecordSchema.versioned_fields`
    plugins: dict[str, bytes]  # each plugin model's data, as JSON
    rename_count: int  # how many of the partition's renames have been applied to `items`
    aliases: list[str]  # the ids that have been merged into the user


class DecodedRecord(NamedTuple):
    """A decompressed record, whose `body` is still packed."""

    schema: RecordSchema
    header: RecordHeader
    body: memoryview


type FieldColumns = dict[str, tuple[ColumnSchema, PackedRows]]
"""The columns of one state field, by component."""


class _ThreadDecompressor(threading.local):
    """A ZstdDecompressor is not thread-safe."""

    def __init__(self) -> None:
        self.decompress = zstandard.ZstdDecompressor().decompress


_decompressor = _ThreadDecompressor()
_decode_header = msgspec.msgpack.Decoder(RecordHeader).decode


def decode_record(schema: RecordSchema, record: bytes, item_overrides: ItemOverrides | None = None) -> DecodedRecord:
    """Decompress `record`, which has `schema`. With `item_overrides`, its items get their current names."""
    data = memoryview(_decompressor.decompress(record))
    header_end = HEADER_LENGTH_BYTES + int.from_bytes(data[:HEADER_LENGTH_BYTES])
    header = _decode_header(data[HEADER_LENGTH_BYTES:header_end])
    if item_overrides and header.rename_count < len(item_overrides.renames):
        header.items = [item_overrides.resolve_name_since(item, header.rename_count) for item in header.items]
    return DecodedRecord(schema, header, data[header_end:])


def unpack_records(records: Sequence[DecodedRecord], item_ids: np.ndarray) -> dict[str, FieldColumns]:
    """Return the columns of `records`, by field. The records must have the same schema.

    `item_ids` has the id to use for each item in the first record's header, then in the second's, and so on.
    """
    schema = records[0].schema
    bodies = [record.body for record in records]
    item_counts = [len(record.header.items) for record in records]
    fields: dict[str, FieldColumns] = {}
    for column, rows in zip(schema.columns, schema.packer.unpack(bodies, item_ids, item_counts), strict=True):
        fields.setdefault(column.field, {})[column.component] = (column, rows)
    return fields


def unpack_with_item_names(records: Sequence[DecodedRecord]) -> tuple[dict[str, FieldColumns], list[str]]:
    """Unpack `records` without a partition's vocabulary. Also return the name of each item id in the columns."""
    item_names = ["", *(item for record in records for item in record.header.items)]
    return unpack_records(records, np.arange(1, len(item_names), dtype=np.uint32)), item_names


def is_record_intact(record: bytes) -> bool:
    """Check `record` against its zstd frame checksum. Slower than a row checksum, but every release writes it."""
    stream = zstandard.ZstdDecompressor().decompressobj()  # Streaming does not allocate by the frame's stated size.
    try:
        stream.decompress(record)
    except zstandard.ZstdError:
        return False
    return stream.eof and not stream.unused_data
