"""Stored names are explicit, match the committed list, and are checked on loading."""

import contextlib
import dataclasses
import inspect
from typing import Annotated, NamedTuple

import msgspec
import numpy as np
import pytest
from nextapp.models.baselines import Recent
from nextapp.models.core.dtypes import define_record, get_field_names, stored_record
from nextapp.models.core.state_schema import export_arrays, import_arrays
from nextapp.models.core.stored_names import SCRATCH, Stored, StoredNameError, get_stored_dtype
from nextapp.models.ensemble import behavior_features
from nextapp.models.registry import PRESETS
from nextapp.stream.engine import SharedSnapshotHeader
from nextapp.stream.engine.compatibility import StateConfig
from nextapp.stream.engine.handlers.impressions import MOMENTS
from nextapp.stream.engine.handlers.shared_sync import ITEM_SEQUENCE_DTYPE
from nextapp.stream.engine.item_overrides import ItemOverrides
from nextapp.stream.engine.message_batch import Outcome
from nextapp.stream.engine.plugins import PluginModel
from nextapp.stream.engine.sessions.state import CORRECTIONS
from nextapp.stream.engine.users.deletion_log import DeletionLog
from nextapp.stream.engine.users.record import ColumnSchema, RecordSchema
from nextapp.stream.engine.versions import ModelVersion, NeuralStatus, VersionMetadata
from nextapp.stream.errors import NextappError
from nextapp.stream.kafka.ingest import service
from nextapp.stream.kafka.lookup import item_table
from nextapp.stream.kafka.worker.offset_metadata import OffsetMetadata, RepartitionProgress
from nextapp.stream.state import archive
from nextapp.stream.state.checkpoint import Manifest, SourcePosition
from nextapp.stream.state.local_store import LocalStore, LocalStoreMetadata
from nextapp.stream.wire.messages import FORWARDED_MESSAGE_ID, Message
from support.engines import create_engine, load_checkpoint, make_event, process_messages, serialize_engine
from support.paths import FIXTURES_DIRECTORY

STRUCTS = {
    "archive envelope": archive._Envelope,
    "manifest": Manifest,
    "manifest origin": SourcePosition,
    "manifest recipe": StateConfig,
    "record schema": RecordSchema,
    "record column": ColumnSchema,
    "shared header": SharedSnapshotHeader,
    "item edits": ItemOverrides,
    "neural status": NeuralStatus,
    "version card": VersionMetadata,
    "local metadata": LocalStoreMetadata,
    "worker offset metadata": OffsetMetadata,
    "repartition offset metadata": RepartitionProgress,
    "ingest offset metadata": service.IngestOffsetMetadata,
    "items topic value": item_table.ItemOverrideRecord,
}
EXTRA_MODELS = "ar", "sknn", "vstan", "stan_shared", "wime_paper", "hgru4rec"


def format_dtype(dtype):
    if dtype.names:
        return " ".join(f"{name}:{format_dtype(dtype[name])}" for name in get_field_names(dtype))
    return dtype.base.str[1:] + (str(list(dtype.shape)).replace(" ", "") if dtype.shape else "")


def list_array_names():
    engine = create_engine(add_models=EXTRA_MODELS)
    for path, array in engine.create_snapshot().shared.arrays.items():
        yield f"array {path}: {format_dtype(array.dtype)}"
    for prefix, schema in (
        ("", engine._user_cache.codec.schema),
        ("private ", create_engine(private=True)._user_cache.codec.schema),
    ):
        for column in schema.columns:
            dtype = format_dtype(np.lib.format.descr_to_dtype(column.dtype))
            item_ids = "" if column.item_field is None else f" (item ids in {column.item_field or 'the values'})"
            yield f"{prefix}column {column.field}{column.component}: {dtype}{item_ids}"
        yield f"{prefix}stamped columns: {', '.join(schema.versioned_fields)}"
    (deletion_table,) = DeletionLog().create_empty_with_same_key().to_stored_arrays().values()
    yield f"erasure ledger: {format_dtype(deletion_table.dtype)}"
    yield f"counts version runs: {format_dtype(get_stored_dtype(ITEM_SEQUENCE_DTYPE))}"


def list_model_names():
    for name, (model_class, _) in PRESETS.items():
        yield f"model {name}: kind {model_class.kind}"
    yield f"plugin: kind {PluginModel.kind}"
    for name, model in create_engine(add_models=EXTRA_MODELS)._state.model_set.all_models.items():
        yield f"structure {name}: {', '.join(model.shape_config)}"
        yield f"options {name}: {', '.join(model.all_options)}"
        if model.metadata:
            yield f"layout {name}: {', '.join(model.metadata)}"
    layout = create_engine()._state.model_set.all_models["blend"].metadata
    yield from (f"feature: {name}" for name in layout["features"])
    yield from (f"context feature: {name}" for name in layout["facts"])


def list_sqlite_columns(directory):
    with contextlib.closing(LocalStore(directory / "users.db")) as database:
        database.find_row_changes(0, 0)
        for (table,) in database.query("select name from sqlite_master where type = 'table' order by name"):
            columns = database.query("select name, type from pragma_table_info(?)", table)
            yield f"sqlite {table}: {', '.join(' '.join(column).lower() for column in columns)}"


def list_stored_names(directory):
    return [
        *list_array_names(),
        *list_model_names(),
        *(f"struct {name}: {', '.join(struct.__struct_encode_fields__)}" for name, struct in STRUCTS.items()),
        *list_sqlite_columns(directory),
        *(f"outcome {outcome.value}: {outcome.name}" for outcome in Outcome),
        f"corrections: {', '.join(CORRECTIONS)}",
        f"moments: {', '.join(MOMENTS)}",
        f"situation codes: {', '.join(behavior_features.FEATURE_NAMES)}",
        f"id of a forwarded message: {FORWARDED_MESSAGE_ID}",
    ]


def test_stored_names_match_the_list_for_this_format(tmp_path):
    """Add new names to the list. To change or remove one, increment FORMAT_VERSION and add a migration and a list."""
    expected = FIXTURES_DIRECTORY / f"stored-names-{archive.FORMAT_VERSION}.txt"
    assert list_stored_names(tmp_path) == expected.read_text().splitlines()


@pytest.mark.parametrize("description", STRUCTS)
def test_every_struct_field_declares_its_stored_name(description):
    struct = STRUCTS[description]
    source = inspect.getsource(struct)
    assert [key for key in struct.__struct_encode_fields__ if f'name="{key}"' not in source] == []


class OriginalState(NamedTuple):
    visits: Annotated[np.ndarray, Stored("visits")]


class RenamedState(NamedTuple):
    scratch_visits: Annotated[np.ndarray, Stored("visits")]
    buffer: Annotated[np.ndarray, SCRATCH]


ORIGINAL_DTYPE = stored_record(lasted=("lasted", "f4"), flag=("flag", "?"))
RENAMED_DTYPE = stored_record(duration=("lasted", "f4"), is_flagged=("flag", "?"))


def load_visits(dtype):
    arrays = export_arrays(OriginalState(np.array([(2.5, True, 0)], ORIGINAL_DTYPE)), "state")
    return import_arrays(RenamedState(np.zeros(0, dtype), np.zeros(1)), arrays, "state").scratch_visits


def test_renamed_fields_are_written_under_their_stored_names():
    arrays = export_arrays(RenamedState(np.zeros(1, RENAMED_DTYPE), np.zeros(1)), "state")
    assert {path: array.dtype for path, array in arrays.items()} == {"state/visits": ORIGINAL_DTYPE}


def test_renamed_fields_load_their_stored_values():
    assert load_visits(RENAMED_DTYPE)[["duration", "is_flagged"]].tolist() == [(2.5, True)]


def test_added_record_field_loads_as_zero():
    visits = load_visits(stored_record(added=("added", "i8"), duration=("lasted", "f4"), flag=("flag", "?")))
    assert visits[["added", "duration"]].tolist() == [(0, 2.5)]


def test_unknown_record_field_raises():
    with pytest.raises(StoredNameError, match="unknown fields of state/visits: flag"):
        load_visits(stored_record(duration=("lasted", "f4")))


def test_state_field_without_a_stored_name_raises():
    class UndeclaredState(NamedTuple):
        scratch_values: np.ndarray

    with pytest.raises(TypeError, match=r"UndeclaredState\.scratch_values must be annotated"):
        export_arrays(UndeclaredState(np.zeros(1)), "state")


def test_record_without_stored_names_raises():
    with pytest.raises(TypeError, match="define it with stored_record"):
        export_arrays(OriginalState(np.zeros(1, define_record(undeclared="u4"))), "state")


def test_model_class_cannot_inherit_its_kind():
    @dataclasses.dataclass
    class DerivedModel(Recent):
        pass

    with pytest.raises(TypeError, match="DerivedModel must declare its stored `kind`"):
        DerivedModel()


@pytest.fixture
def checkpoint():
    engine = create_engine("frequent")
    process_messages(engine, [make_event("user", 0, "item")])
    return load_checkpoint(serialize_engine(engine))


@pytest.mark.parametrize("path", ["unknown", "timelines/unknown", "models/frequent/unknown", "models/unknown/counts"])
def test_unknown_shared_array_raises(checkpoint, path):
    snapshot = checkpoint.read_snapshot()
    snapshot.shared.arrays[path] = np.ones(1)
    with pytest.raises(NextappError, match=f"unknown arrays: {path}"):
        create_engine("frequent").restore_snapshot(snapshot)


@pytest.mark.parametrize(
    ("old_name", "new_name", "expected_error"),
    [
        (b"frequent/in_order", b"frequent/other", "unknown user record columns: models/frequent/other"),
        (b'"lasted"', b'"other"', "unknown fields of timelines/history: other"),
    ],
)
def test_unknown_name_in_user_records_raises_on_restore(checkpoint, old_name, new_name, expected_error):
    encoded = msgspec.json.encode(checkpoint.manifest).replace(old_name, new_name)
    checkpoint.manifest = msgspec.json.decode(encoded, type=Manifest)
    with pytest.raises(NextappError, match=expected_error):
        checkpoint.restore(create_engine("frequent"))


def test_version_with_an_unknown_array_is_logged_and_not_adopted(caplog):
    engine = create_engine("gru4rec")
    metadata = VersionMetadata("v1", "gru4rec", {}, 0.0, 0.0, 0, 0, None)
    engine._processor.load_version = lambda name: ModelVersion(metadata, [], {"weights/unknown": np.ones(1)})
    process_messages(engine, [Message("model", version="v1")])
    assert engine.neural_status == NeuralStatus(is_degraded=True)
    assert "unknown arrays: weights/unknown" in caplog.text
