"""Conversion between the per-user rows of a partition's arrays and user records.

The columns of a record are derived from the annotations of the models' states. `record.py` defines the format.
"""

import itertools
import zlib
from collections.abc import Iterator, Mapping, Sequence

import msgspec
import numpy as np
import zstandard

from ....models.core import state_schema
from ....models.core.ragged_array import PackedRows
from ....models.core.stored_names import StoredNameError, check_known_names, get_stored_dtype
from ...errors import NextappError
from ..state import PartitionState, UserField
from .record import HEADER_LENGTH_BYTES, ColumnSchema, DecodedRecord, RecordHeader, RecordSchema, unpack_records

_COMPRESSION_LEVEL = 1
_encode_header = msgspec.msgpack.Encoder().encode


class UserCodec:
    """Exports users from `state` as records with the current `schema`, and imports records with any schema."""

    def __init__(self, state: PartitionState) -> None:
        self._state = state
        self._fields = state.stored_fields
        self._compress = zstandard.ZstdCompressor(_COMPRESSION_LEVEL, write_checksum=True).compress
        self._dtypes: dict[tuple[str, str], np.dtype] = {}  # by field and component
        columns = tuple(column for field in self._fields for column in self._describe_columns(field))
        schema = RecordSchema(columns, tuple(self._get_dependency_versions()))
        # The JSON round trip makes it equal to the same schema as read from a manifest.
        self.schema = msgspec.json.decode(msgspec.json.encode(schema), type=RecordSchema)
        self._columns = {(column.field, column.component): column for column in self.schema.columns}
        self._compatibility_keys = {column.field: column.compatibility_key for column in self.schema.columns}
        self._checked_schema_ids = {self.schema.schema_id}

    def get_generation_label(self, model_name: str) -> str:
        """Return `model_name` with its reset count, which distinguishes data from before and after a reset."""
        return f"{model_name} {self._state.reset_counts.get(model_name, 0)}"

    def check_schema(self, schema: RecordSchema) -> None:
        """Raise NextappError if loading a record with `schema` would drop a column or a record field.

        The columns of a model that has since been reset or removed are obsolete, and are not checked.
        """
        if schema.schema_id in self._checked_schema_ids:
            return
        current_keys = {"", *map(self._get_compatibility_key, self._state.model_set.all_models)}
        columns = {
            column.field + column.component: column
            for column in schema.columns
            if column.compatibility_key in current_keys
        }
        dtypes = {field + component: get_stored_dtype(dtype) for (field, component), dtype in self._dtypes.items()}
        try:
            check_known_names(columns, dtypes, "user record columns")
            for path, column in columns.items():
                state_schema.check_record_fields(np.lib.format.descr_to_dtype(column.dtype), dtypes[path], path)
        except StoredNameError as error:
            raise NextappError(str(error)) from None
        self._checked_schema_ids.add(schema.schema_id)

    def export_users(
        self, row_indices: np.ndarray, user_ids: Sequence[str], aliases: Mapping[str, list[str]]
    ) -> list[bytes]:
        """Return a record for each of the `user_ids`, whose rows are `row_indices`. `aliases` is keyed by user id."""
        state = self._state
        dependency_versions = list(self._get_dependency_versions().values())
        rename_count = len(state.item_overrides.renames)
        get_item_name = state.items.names.__getitem__
        columns = [
            rows
            for field in self._fields
            for rows in state_schema.export_rows(state.get_field(field), row_indices).values()
        ]
        packed_users = self.schema.packer.pack(columns, len(state.items.names))
        records = []
        for user_id, (body, item_ids) in zip(user_ids, packed_users, strict=True):
            plugin_data: dict[str, bytes] = {}
            for model_name, plugin in state.plugins.items():
                plugin_data |= plugin.export_user(user_id, self.get_generation_label(model_name))
            item_names = list(map(get_item_name, item_ids))
            header = RecordHeader(item_names, dependency_versions, plugin_data, rename_count, aliases.get(user_id, []))
            header_bytes = _encode_header(header)
            length_prefix = len(header_bytes).to_bytes(HEADER_LENGTH_BYTES)
            records.append(self._compress(b"".join((length_prefix, header_bytes, body))))
        return records

    def import_users(
        self, row_indices: np.ndarray, user_ids: Sequence[str], records: Sequence[DecodedRecord], item_ids: np.ndarray
    ) -> None:
        """Load the `records` of `user_ids` into the empty rows `row_indices`.

        `item_ids` has the partition's id for each item in the records' headers, in order.
        """
        state = self._state
        item_counts = [len(record.header.items) for record in records]
        for schema_id in {record.schema.schema_id for record in records}:
            has_schema = [record.schema.schema_id == schema_id for record in records]
            self._import_columns(
                row_indices[has_schema],
                list(itertools.compress(records, has_schema)),
                item_ids[np.repeat(has_schema, item_counts)],
            )
        for model_name, plugin in state.plugins.items():
            for user_id, record in zip(user_ids, records, strict=True):
                plugin.import_user(user_id, self.get_generation_label(model_name), record.header.plugins)
        if state.item_overrides.renames:
            for row_index, record in zip(row_indices.tolist(), records, strict=True):
                if len(set(record.header.items)) < len(record.header.items):
                    state.merge_duplicate_items(row_index)
        state.trim_user_items(row_indices)

    def _get_compatibility_key(self, model_name: str) -> str:
        shape_config = self._state.model_set.all_models[model_name].shape_config
        return f"{self.get_generation_label(model_name)} {msgspec.json.encode(shape_config, order='sorted').decode()}"

    def _get_dependency_versions(self) -> dict[str, int]:
        """Return, for each field that refers to shared state, a hash that identifies the current shared state."""
        return {
            f"models/{model_name}/{path}": zlib.crc32(version.encode())
            for model_name, model in self._state.model_set.all_models.items()
            for path, version in model.dependency_versions.items()
        }

    def _describe_columns(self, field: UserField) -> Iterator[ColumnSchema]:
        """Yield a column for each component of `field`, and add its in-memory dtype to `_dtypes`."""
        compatibility_key = ""
        labels: Sequence[str] = ()
        label_axis = -1
        if field.model:
            compatibility_key = self._get_compatibility_key(field.section.removeprefix("models/"))
            labels = field.model.axis_labels.get(field.stored_path or "", ())
        elif field.name == "scoreboard/standing":
            labels = list(map(self.get_generation_label, self._state.model_set.ranking_models))
            label_axis = 1

        components = state_schema.export_rows(self._state.get_field(field), np.zeros(0, np.int64))
        stored_dtypes = {component: get_stored_dtype(rows.values.dtype) for component, rows in components.items()}
        declared_field = field.item_ids.field if field.item_ids else ""
        if declared_field and not any(declared_field in (dtype.names or ()) for dtype in stored_dtypes.values()):
            raise TypeError(
                f"{field.name} declares ItemIds({declared_field!r}), but no record field has that stored name"
            )

        for component, (values, _) in components.items():
            stored_dtype = stored_dtypes[component]
            has_item_field = not declared_field or declared_field in (stored_dtype.names or ())
            self._dtypes[field.name, component] = values.dtype
            yield ColumnSchema(
                field=field.name,
                component=component,
                dtype=np.lib.format.dtype_to_descr(stored_dtype),
                dimensions=values.shape[1:],
                compatibility_key=compatibility_key,
                item_field=declared_field if field.has_global_ids and has_item_field else None,
                labels=tuple(labels),
                axis=label_axis,
            )

    def _import_columns(self, row_indices: np.ndarray, records: Sequence[DecodedRecord], item_ids: np.ndarray) -> None:
        """Load the columns of `records`, which have the same schema. Obsolete data is skipped."""
        state = self._state
        schema = records[0].schema
        self.check_schema(schema)
        stored_fields = unpack_records(records, item_ids)
        stored_versions = np.array([record.header.dependency_versions for record in records])
        current_versions = self._get_dependency_versions()
        for field in self._fields:
            columns = stored_fields.get(field.name)
            compatibility_key = self._compatibility_keys[field.name]
            if not columns or any(column.compatibility_key != compatibility_key for column, _ in columns.values()):
                continue
            target_row_indices = row_indices
            if field.name in schema.versioned_fields:
                version_index = schema.versioned_fields.index(field.name)
                is_current = stored_versions[:, version_index] == current_versions.get(field.name)
                if not is_current.any():
                    continue
                if not is_current.all():
                    target_row_indices = row_indices[is_current]
                    columns = {
                        component: (column, rows.select_rows(is_current))
                        for component, (column, rows) in columns.items()
                    }
            components = {component: self._convert_rows(column, rows) for component, (column, rows) in columns.items()}
            needs_sorting = field.has_global_ids and bool(field.item_ids and field.item_ids.is_sorted)
            value = state_schema.import_rows(state.get_field(field), target_row_indices, components, needs_sorting)
            state.set_field(field, value)

    def _convert_rows(self, stored_column: ColumnSchema, rows: PackedRows) -> PackedRows:
        """Convert `rows` from the labels and dtype of `stored_column` to the current ones."""
        key = (stored_column.field, stored_column.component)
        path = stored_column.field + stored_column.component
        current_labels = self._columns[key].labels
        values = state_schema.reindex_axis(rows.values, stored_column.labels, current_labels, stored_column.axis)
        return PackedRows(state_schema.from_stored_records(values, self._dtypes[key], path), rows.counts)
