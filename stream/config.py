"""Parses and validates settings from text, Python values and TOML files."""

import datetime
import difflib
import os
import re
import tomllib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple, get_type_hints

import msgspec

from .errors import NextappError
from .options import ALL_SETTINGS_GROUPS
from .settings import EngineSettings, SettingsGroup

SettingsByGroup = Mapping[type[SettingsGroup], Any]
_SECONDS_BY_UNIT = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}


class SettingDescriptor(NamedTuple):
    """What a setting's annotation declares. See `describe_setting`."""

    name: str
    value_type: Any
    meta: msgspec.Meta
    flag: str
    metavar: str
    value_format: str


def get_setting_descriptors(group: type[SettingsGroup]) -> list[SettingDescriptor]:
    """Return a descriptor for each setting of `group`, in the order of declaration."""
    hints = get_type_hints(group, include_extras=True)
    descriptors = []
    for name in group.__struct_fields__:
        meta = hints[name].__metadata__[0]
        flag = "--" + (meta.extra["flag"] or name.replace("_", "-"))
        descriptors.append(
            SettingDescriptor(
                name, hints[name].__origin__, meta, flag, meta.extra["metavar"], meta.extra["value_format"]
            )
        )
    return descriptors


def parse_settings[Group: SettingsGroup](group: type[Group], values: Mapping[str, Any]) -> Group:
    """Build `group` from `values`, which may be text such as `30m`, `a,b` or `ct.depth=3`.

    Keys that belong to other groups are ignored. An invalid value raises `NextappError`.
    """
    converted_values = {}
    for setting in get_setting_descriptors(group):
        if setting.name not in values:
            continue
        value = values[setting.name]
        try:
            converted_values[setting.name] = msgspec.convert(
                _normalize_value(value, setting), Annotated[setting.value_type, setting.meta], strict=False
            )
        except ValueError as error:
            subject = setting.flag if setting.value_format == "secret" else f"{setting.flag} {value}"
            raise NextappError(f"{subject}: {error}") from None
    try:
        return group(**converted_values)
    except ValueError as error:
        raise NextappError(str(error)) from None


def parse_settings_groups(
    groups: Iterable[type[SettingsGroup]], layers: Sequence[Mapping[str, Any]]
) -> SettingsByGroup:
    """Build each of `groups` from `layers` of values. Later layers take precedence, per model option too."""
    values: dict[str, Any] = {}
    options_by_model: dict[str, dict[str, Any]] = {}
    for layer in layers:
        values.update(layer)
        if "options" in layer:
            for model_name, options in parse_settings(EngineSettings, {"options": layer["options"]}).options.items():
                options_by_model.setdefault(model_name, {}).update(options)
    values["options"] = options_by_model
    return {group: parse_settings(group, values) for group in groups}


def require_known_settings(names: Iterable[str], groups: Iterable[type[SettingsGroup]]) -> None:
    """Raise `NextappError`, with the closest match, if one of `names` is not a setting of any of `groups`."""
    known_names = {name for group in groups for name in group.__struct_fields__}
    if unknown_names := set(names) - known_names:
        name = min(unknown_names)
        matches = difflib.get_close_matches(name, known_names, 1)
        suggestion = f"; did you mean {matches[0]}?" if matches else ""
        raise NextappError(f"there is no setting {name}{suggestion}")


def read_config_file(path: str | Path) -> dict[str, Any]:
    """Return the values in the TOML file at `path`, which may hold the settings of any command."""
    try:
        document = tomllib.loads(Path(path).read_text("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise NextappError(f"can't read {path}: {getattr(error, 'strerror', error)}") from None
    values = {name.replace("-", "_"): value for name, value in document.items()}
    require_known_settings(values, ALL_SETTINGS_GROUPS)
    return values


def _normalize_value(value: Any, setting: SettingDescriptor) -> Any:
    """Convert `value` to a form that msgspec can validate against the type of `setting`."""
    if isinstance(value, str):
        if setting.value_format == "duration":
            return _parse_duration_seconds(value)
        if setting.value_format == "size":
            return _parse_size_bytes(value)
        if setting.value_type == tuple[str, ...]:
            if setting.value_format != "commas":
                return [value]
            return [element.strip() for element in value.split(",") if element.strip()]
    if setting.value_type == dict[str, dict[str, Any]] and not isinstance(value, Mapping):
        return _parse_model_options(value.split() if isinstance(value, str) else value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, datetime.timedelta):
        return value.total_seconds()
    if isinstance(value, datetime.date):  # tomllib parses unquoted dates.
        return value.isoformat()
    if setting.value_type is str and isinstance(value, int):
        return str(value)
    return value


def _parse_duration_seconds(text: str) -> float:
    match = re.fullmatch(r"(\d+\.?\d*) *([smhd]?)", text)
    if not match:
        raise ValueError("expected a duration such as 90s, 30m, 2h or 1d")
    return float(match[1]) * _SECONDS_BY_UNIT[match[2]]


def _parse_size_bytes(text: str) -> int:
    match = re.fullmatch(r"(\d+\.?\d*) *(?:([KMGT])(I?))?B?", text.upper())
    if not match:
        raise ValueError("expected a size such as 512MB or 2GiB")
    base = 1024 if match[3] else 1000
    exponent = " KMGT".index(match[2] or " ")
    return int(float(match[1]) * base**exponent)


def _parse_model_options(assignments: Iterable[str]) -> dict[str, dict[str, Any]]:
    options_by_model: dict[str, dict[str, Any]] = {}
    for assignment in assignments:
        match = re.fullmatch(r"([^=]+)\.(\w+)=(.*)", assignment)
        if not match:
            raise ValueError("expected MODEL.OPTION=VALUE")
        model_name, option_name, value = match.groups()
        options_by_model.setdefault(model_name, {})[option_name] = value
    return options_by_model
