"""Loads, detects and applies the presets in presets.toml, which describe third-party event formats."""

import functools
import re
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from ..config import parse_settings
from ..errors import NextappError
from ..settings import InputSettings


@functools.lru_cache(maxsize=4096)
def normalize_column_name(name: str) -> str:
    """Return `name` in lowercase, without spaces, punctuation or a RecBole type suffix such as ":token"."""
    return re.sub(r":(token|float)$|[\W_]", "", name.casefold())


def get_condition_column(condition: str) -> str:
    """Return the normalized column name of a `condition` in the format "COLUMN=VALUE"."""
    return normalize_column_name(condition.partition("=")[0])


@functools.cache
def load_presets() -> dict[str, dict[str, Any]]:
    """Return all presets by name, in the order of presets.toml."""
    return tomllib.loads(Path(__file__).with_name("presets.toml").read_text("utf-8"))


def find_preset(header: Sequence[str], name: str = "") -> dict[str, Any]:
    """Return the preset called `name`, or if `name` is empty, the first preset that matches `header`.

    The result is empty if `name` is "none" or no preset matches.

    Raises
    ------
    NextappError
        If `name` is not a known preset.
    """
    presets = load_presets()
    if name:
        if name != "none" and name not in presets:
            raise NextappError(f"there is no preset {name!r}; choose from {', '.join(presets)} or none")
        return presets.get(name, {})

    column_names = set(map(normalize_column_name, header))
    for preset in presets.values():
        if any(set(map(normalize_column_name, required)) <= column_names for required in preset["header"]):
            return preset
    return {}


def apply_preset(input_settings: InputSettings, preset: dict[str, Any]) -> InputSettings:
    """Return `input_settings` with its unset fields taken from `preset`.

    The `drop`, `none` and `signal` lists are concatenated. So is `where`, except that a condition in `input_settings`
    replaces the preset's conditions on the same column.
    """
    if not preset:
        return input_settings
    defaults = parse_settings(InputSettings, preset)
    values = {
        field: value or getattr(defaults, field) for field, value in msgspec.structs.asdict(input_settings).items()
    }
    filtered_columns = set(map(get_condition_column, input_settings.where))
    values["where"] = (
        *input_settings.where,
        *(condition for condition in defaults.where if get_condition_column(condition) not in filtered_columns),
    )
    values["drop"] = input_settings.drop + defaults.drop
    values["none"] = input_settings.none + defaults.none
    values["signal"] = input_settings.signal + defaults.signal
    return InputSettings(**values)


@functools.cache
def get_batch_request_keys() -> dict[str, list[set[str]]]:
    """Map each key that can contain the events of a batch request to the key sets that identify such a request."""
    key_sets: dict[str, list[set[str]]] = {}
    for preset in load_presets().values():
        for request_keys in preset.get("bodies", ()):
            key_sets.setdefault(request_keys[-1], []).append(set(request_keys))
    return key_sets
