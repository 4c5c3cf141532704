"""The migration from format 1 to format 2.

A format 1 snapshot is one archive whose arrays have a row for every user. A format 2 checkpoint is a manifest, a file
of shared state, and segment files with one record per user. The result holds all of these in one archive.
"""

import hashlib
import io
import secrets
import time
import zlib
from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np
import zstandard

from .. import archive
from . import v1_blend, v1_models
from .v1_arrays import Arrays, create_dtype, hash_name, normalize_padding
from .v1_models import KNN_KINDS, MODEL_SCHEMAS, NEURAL_KINDS, Json
from .v1_records import RecordEncoder, UserField
from .v1_timelines import migrate_timelines

_TARGET_FORMAT = 2
_SHOWN_TOTALS = create_dtype([("label", "u4"), ("ranks", "i8", (21,)), ("moments", "f8", (6,))])
_SHOWN_LABEL_CAPACITY = 33


class _SourcePosition(msgspec.Struct):
    topic: str = msgspec.field(name="topic")
    topic_id: str = msgspec.field(name="topic_id")
    partitions: int = msgspec.field(name="partitions")
    partition: int = msgspec.field(name="partition")
    offset: int | None = msgspec.field(name="offset")
    start: int | None = msgspec.field(name="start")
    erased_below: int = msgspec.field(name="erased_below")
    inputs: list[tuple[int, str]] = msgspec.field(name="inputs")


class _StateConfig(msgspec.Struct):
    models: dict[str, Json] = msgspec.field(name="models")  # each stored model's `kind` and options


class Header(msgspec.Struct):
    """The JSON header of a format 1 snapshot."""

    written: float = msgspec.field(name="written")
    position: _SourcePosition = msgspec.field(name="origin")
    settings: Json = msgspec.field(name="settings")
    config: _StateConfig = msgspec.field(name="recipe")
    scored: list[str] = msgspec.field(name="scored")
    layouts: dict[str, dict[str, msgspec.Raw]] = msgspec.field(name="layouts")
    user_count: int = msgspec.field(name="users")
    event_count: int = msgspec.field(name="events")
    neural: Json = msgspec.field(name="neural")


def migrate_snapshot(snapshot: archive.Archive) -> archive.Archive:
    """Return the format 1 `snapshot` as a self-contained format 2 archive in memory."""
    header = snapshot.read_header(Header)
    arrays = snapshot.read_arrays()
    for path, array in arrays.items():
        arrays[path] = normalize_padding(array)
    user_names = msgspec.json.decode(arrays.pop("users").data)
    item_names = msgspec.json.decode(arrays["items"].data)
    config = v1_models.create_state_config(header.settings, header.config.models)

    migrate_timelines(arrays, item_names)
    arrays["scoreboard/request_ranks"] = np.zeros(arrays["scoreboard/ranks"].shape[1:], np.int64)
    arrays["shown/totals"] = np.zeros(_SHOWN_LABEL_CAPACITY, _SHOWN_TOTALS)
    layouts = {name: _migrate_model(name, header, config, arrays, user_names) for name in header.config.models}
    user_fields = [
        UserField("timelines/users"),
        UserField("timelines/history", "item"),
        UserField("timelines/fingerprints"),
        UserField("timelines/recency", "item"),
        UserField("timelines/catalogue", ""),
        UserField("scoreboard/standing", "", labels=[f"{name} 0" for name in header.scored], label_axis=1),
        UserField("scoreboard/users"),
    ]
    for name, structure in config["structures"].items():
        user_fields += _list_user_fields(name, structure, layouts[name])

    buffer = io.BytesIO()
    writer = archive.ArchiveWriter(buffer)
    checkpoint_name = f"{header.position.offset or 0:020}-{time.time_ns() // 10**6}-{secrets.token_hex(3)}"

    def add_file(suffix: str, data: bytes) -> list[Any]:
        """Add `data` to the archive, and return its manifest entry: name, size and checksum."""
        writer.add_array(checkpoint_name + suffix, np.frombuffer(data, np.uint8))
        return [checkpoint_name + suffix, len(data), zlib.crc32(data)]

    encoder = RecordEncoder(arrays, user_fields, item_names)
    segments = [
        [add_file(f"-{index}.users", segment.data), segment.last_row_id, segment.row_count]
        for index, segment in enumerate(encoder.encode_segments(user_names))
    ]
    user_count = sum(map(bool, user_names))
    manifest = {
        "name": checkpoint_name,
        "written": header.written,
        "origin": header.position,
        "recipe": config,
        "users": user_count,
        "items": sum(map(bool, item_names)),
        "events": header.event_count,
        "forms": [encoder.schema],
        "mark": user_count,
        "shared": add_file(".shared", _encode_shared_state(header, layouts, arrays, user_fields)),
        "segments": segments,
    }
    writer.finish(manifest, _TARGET_FORMAT)
    return archive.Archive(buffer)


def _migrate_model(name: str, header: Header, config: Json, arrays: Arrays, user_names: list[str]) -> Json:
    """Convert the entries of the model `name` in `arrays` in place, and return its format 2 layout."""
    structure = config["structures"][name]
    kind = structure["kind"]
    if kind == "Plugin":
        # Its `data` covers all users. If it now has `dump_user`, the loader must still move them to their records.
        return header.layouts[name] | {"unsaved_users": list(filter(None, user_names))}

    layout = {key: msgspec.json.decode(value) for key, value in header.layouts[name].items()}
    if kind == "Blend":
        session_index = v1_models.find_session_index(config["settings"], layout["features"])
        return v1_blend.migrate_blend(arrays, layout, session_index)

    # Format 2 stamps per-user rows with an id of the shared state that they refer to. It differs between partitions.
    state_id = hashlib.sha256(msgspec.json.encode([header.position, header.written, name])).hexdigest()[:16]
    if kind in NEURAL_KINDS:
        return {"adoption": state_id, "rows": {}} | layout
    if kind in KNN_KINDS:
        # Format 1 identifies a session's user by array row. Format 2 uses the user's key, or 1 in a user's own index.
        entries = arrays[f"models/{name}/index/entries/cells"]
        if structure["scope"] == "shared":
            user_keys = np.array([hash_name(user) if user else 0 for user in user_names], np.int32)
            entries["user"] = user_keys[entries["user"]]
        else:
            entries["user"] = entries["user"] > 0
        return {"index": state_id} | layout
    return layout


def _list_user_fields(name: str, structure: Json, layout: Json) -> Iterator[UserField]:
    """Yield the per-user fields of the model `name`, given its format 2 `structure` and `layout`."""
    kind = structure["kind"]
    scope = structure["scope"]
    labels = {}
    stamps: dict[str, str] = {}
    has_partition_item_ids = scope == "shared"
    if kind == "Blend":
        labels = v1_blend.list_labels(layout)
        stamps = dict.fromkeys(("pending", "pending_features", "pending_facts"), repr(layout))
        has_partition_item_ids = layout["numbering"] == "shared"
    elif kind in NEURAL_KINDS:
        stamps = {"hidden": layout["adoption"]}
    elif kind in KNN_KINDS and scope == "shared":
        stamps = {"index/cursors": layout["index"]}

    schema = MODEL_SCHEMAS[kind]
    scoped_fields = schema.scoped_fields if scope == "user" else ()
    for field in *scoped_fields, *schema.user_fields:
        yield UserField(
            path=f"models/{name}/{field}",
            item_field=schema.user_fields.get(field) if has_partition_item_ids else None,
            meaning=v1_models.format_meaning(name, structure),
            labels=labels.get(field, ()),
            stamp=stamps.get(field),
        )


def _encode_shared_state(
    header: Header, layouts: dict[str, Json], arrays: Arrays, user_fields: list[UserField]
) -> bytes:
    """Return the file of shared state, which has the models' `layouts` and all `arrays` outside `user_fields`."""
    # A model without stored state is new in format 2, or was removed by `state reset --model`. Both count as reset.
    reset_models = [name for name in v1_models.list_models(header.settings) if name not in layouts]
    shared_header = {
        "scored": ["" if name in reset_models else name for name in header.scored],
        "layouts": layouts,
        "neural": header.neural,
        "resets": dict.fromkeys(reset_models, 1),
    }
    excluded_prefixes = (*(f"{field.path}/" for field in user_fields), *(f"models/{name}/" for name in reset_models))
    shared_arrays = {path: array for path, array in arrays.items() if not f"{path}/".startswith(excluded_prefixes)}
    buffer = io.BytesIO()
    archive.write_archive(buffer, shared_header, shared_arrays, _TARGET_FORMAT)
    return zstandard.compress(buffer.getbuffer(), 1)
