"""What format 2 stores about each kind of model that format 1 can hold, and the conversion of the settings."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

type Json = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class ModelSchema:
    """The stored fields and options of one `kind` of model.

    Parameters
    ----------
    user_fields
        The fields with one row per user, each with the name of its record field that holds item ids, if any.
    scoped_fields
        The fields that have one row per user in `user` scope, and are shared state otherwise.
    shape_options
        The options, besides `scope`, that determine the shape of its arrays.
    limit_options
        The options that truncate its state when they are lowered.
    """

    user_fields: Mapping[str, str | None] = dataclasses.field(default_factory=dict)
    scoped_fields: tuple[str, ...] = ()
    shape_options: tuple[str, ...] = ()
    limit_options: tuple[str, ...] = ()


KNN_KINDS = ("STAN", "VSTAN", "SKNN")
NEURAL_KINDS = ("GRU4Rec", "HGRU4Rec")
_RULES = ModelSchema({"own_rules": "key", "last_uses": "key"}, ("rules",), ("steps",), ("max_kb",))
_KNN = ModelSchema(
    {"index/cursors": None, "last_uses": "key"},
    ("index/entries", "index/items", "index/totals"),
    ("capacity", "max_length"),
)
_WIME = ModelSchema({"blocks": None, "sequences": None, "heads": None}, limit_options=("max_nodes", "sequences"))
MODEL_SCHEMAS = {
    "Recent": ModelSchema(),
    "Frequent": ModelSchema({"in_order": "key"}),
    "Popular": ModelSchema(),
    "CT": ModelSchema({}, ("tree",), ("depth",), ("max_kb",)),
    "SR": _RULES,
    "AR": _RULES,
    **dict.fromkeys(KNN_KINDS, _KNN),
    "WIME": _WIME,
    "PaperWIME": dataclasses.replace(_WIME, shape_options=("sequence_length", "sequences")),
    **dict.fromkeys(NEURAL_KINDS, ModelSchema({"hidden": None, "last_uses": "key"})),
    "Habits": ModelSchema({"habits": None, "uses": "key", "situations": None}, limit_options=("max_pairs",)),
    "Blend": ModelSchema(
        {"personal": None, "pending": "items", "pending_features": None, "pending_facts": None},
        ("weights", "squares", "calibration", "started"),
    ),
    "Plugin": ModelSchema(shape_options=("target", "arguments")),
}

_BASELINES = ("recent", "frequent")
_FEATURE_EXTRACTORS = ("habits", "cues")
_DEFAULT_USER_MEMBERS = ("ct", "sr", "stan", "wime")
_DEFAULT_SHARED_MEMBERS = ("ct_shared", "sr_shared", "session", "popular", "gru4rec")
_NEW_SETTINGS = {"min_users": 2, "memory": 0}


def list_models(settings: Json) -> list[str]:
    """Return the names of the models that format 2 runs under format 1's `settings`, in running order."""
    selected = list(settings["models"] or ["blend"])
    if "blend" in selected and set(selected) <= {"blend", *_BASELINES}:
        selected += _DEFAULT_USER_MEMBERS if settings["private"] else _DEFAULT_USER_MEMBERS + _DEFAULT_SHARED_MEMBERS
    selected += settings["add_models"]
    names = [name for name in (*_BASELINES, *selected) if name != "blend"]
    if "blend" in selected:
        if not settings["private"]:
            names.append("popular")
        names += [*_FEATURE_EXTRACTORS, "blend"]
    return list(dict.fromkeys(names))


def create_state_config(settings: Json, stored_models: dict[str, Json]) -> Json:
    """Return the manifest's `recipe`, from format 1's `settings` and each stored model's `kind` and options."""
    options = dict(settings["options"])
    structures = {}
    limits = {"--user-items ": float(settings["user_items"])}
    for name, stored in stored_models.items():
        kind = stored["kind"]
        schema = MODEL_SCHEMAS[kind]
        if kind != "Plugin":
            # Format 1 wrote infinity as null, and format 2 writes it as a string.
            values = {key: "Infinity" if value is None else value for key, value in stored.items() if key != "kind"}
            options[name] = options.get(name, {}) | values
        structures[name] = {"kind": kind, "scope": stored.get("scope", "shared")}  # Neural models stored no scope.
        structures[name] |= {option: stored[option] for option in schema.shape_options}
        limits |= {f"--set {name}.{option}=": stored[option] for option in schema.limit_options}

    models = [name for name in list_models(settings) if name not in _FEATURE_EXTRACTORS]
    if "blend" not in models:
        published_model = settings["models"][0]
        models = list(dict.fromkeys([published_model, *models]))
    explicit_settings = _NEW_SETTINGS | settings | {"models": models, "add_models": [], "options": options}
    return {"settings": explicit_settings, "structures": structures, "limits": limits}


def find_session_index(settings: Json, old_features: list[str]) -> int | None:
    """Return the index at which the model `session` joins the blend's `old_features`, or None if it does not join.

    `settings` are those of `create_state_config`. The features begin with the shared members, in running order.
    """
    models = settings["models"]
    if "session" not in models or "session" in old_features:
        return None
    index = 0
    for name in models[: models.index("session")]:
        default_scope = "shared" if name in _DEFAULT_SHARED_MEMBERS else "user"
        if name in old_features and settings["options"].get(name, {}).get("scope", default_scope) == "shared":
            index += 1
    return index


def format_meaning(name: str, structure: Json) -> str:
    """Return the `meaning` of the record columns of the model `name`, which has this `structure` and generation 0."""
    return f"{name} 0 {json.dumps(structure, sort_keys=True, separators=(',', ':'))}"
