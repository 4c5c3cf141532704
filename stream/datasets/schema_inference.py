"""Infers which columns of a table provide which message fields, from settings, presets and column names."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..errors import NextappError
from ..settings import InputSettings
from ..wire.messages import MAX_CONTEXT_FIELDS, MESSAGE_TYPES
from .presets import apply_preset, find_preset, get_condition_column, normalize_column_name

# Each constant is a space-separated list of normalized column names, in order of preference.
_USER_ID_COLUMN_NAMES = (
    "user userid distinctid uid username customerid memberid accountid participant participantid subject "
    "subjectid person personid"
)
_ANONYMOUS_ID_COLUMN_NAMES = "userpseudoid visitorid deviceid anonymousid clientid cookieid"
GENERIC_ITEM_COLUMN_NAMES = "event eventname action name eventtype category value"
COLUMN_NAMES_BY_FIELD = {
    "user": f"{_USER_ID_COLUMN_NAMES} {_ANONYMOUS_ID_COLUMN_NAMES} device",
    "time": "ts timestamp eventtime eventtimestamp utctime utctimestamp datetime time starttime start "
    "measurementtime occurredat createdat timestampms localtime date eventdate",
    "date": "date eventdate day",
    "item": "item itemid app appname applicationname application packagename package appid poicatname "
    "venuecategory screen screenname productid product sku pageid page pagepath articleid contentid movieid videoid "
    f"track trackid trackname song songid process {GENERIC_ITEM_COLUMN_NAMES}",
    "session": "session sessionid",
    "duration": "durationseconds durations",
    "lat": "lat latitude",
    "lon": "lon lng long longitude",
    "timezone": "timezone tz utcoffset timezoneoffset",
    "id": "",
    "device": "",
}

_NATIVE_COLUMN_BY_FIELD = {"user": "user", "time": "ts", "item": "item"}
"""The column names that identify a table in nextapp's native format."""
_NATIVE_ONLY_FIELDS = ("type", "id", "exclude", "context", "version", "duration", "device")
"""Fields that are matched by name only in the native format, because other formats give these names other meanings."""
_MAX_DISPLAYED_COLUMNS = 30
_MAX_DISPLAYED_NAME_LENGTH = 60


class AliasRule(NamedTuple):
    """A row with `match_value` in `match_column` merges the id in `source_user_column` into `target_user_column`'s."""

    match_column: str
    match_value: str
    source_user_column: str
    target_user_column: str


@dataclasses.dataclass(frozen=True)
class ColumnMapping:
    """Describes how the rows of a table become messages.

    Attributes
    ----------
    field_columns
        The source columns of each message field. In each row, the first one that has a value is used.
    item_name_columns
        For a generic item such as "screen_view", the columns that contain the specific item name.
    context_columns
        The columns that are copied to the message's context.
    row_filters
        The allowed values of each filtered column.
    null_values
        For each column, the values that are treated as missing.
    input_settings
        The user's settings, merged with those of the preset.
    preset_title
        The display name of the preset, or an empty string if there is none.
    deletion_columns
        The native columns from which a deletion request is recognized and read, regardless of the other mappings.
    deletion_types
        The values of the `type` column that request a deletion.
    alias_rules
        The rules for rows that merge two user ids.
    signal_values
        For each column, the values that turn a row into a signal named after the value.
    """

    field_columns: dict[str, list[str]]
    item_name_columns: dict[str, list[str]]
    context_columns: list[str]
    row_filters: dict[str, list[str]]
    null_values: dict[str, list[str]]
    input_settings: InputSettings
    preset_title: str
    deletion_columns: dict[str, list[str]]
    deletion_types: list[str]
    alias_rules: list[AliasRule]
    signal_values: dict[str, list[str]]

    @property
    def referenced_columns(self) -> list[str]:
        """The distinct names of all columns that this mapping reads."""
        names = []
        for columns_by_key in (self.field_columns, self.item_name_columns, self.deletion_columns):
            for columns in columns_by_key.values():
                names += columns
        for rule in self.alias_rules:
            names += [rule.match_column, rule.source_user_column, rule.target_user_column]
        names += [*self.context_columns, *self.row_filters, *self.null_values, *self.signal_values]
        return list(dict.fromkeys(names))

    def replace_field_columns(self, **field_columns: list[str]) -> ColumnMapping:
        """Return a copy in which each field named in `field_columns` has the specified source columns."""
        return dataclasses.replace(self, field_columns=self.field_columns | field_columns)

    def __str__(self) -> str:
        descriptions = [f"{field}={','.join(columns)}" for field, columns in self.field_columns.items() if columns]
        if self.context_columns:
            descriptions.append(f"context={','.join(self.context_columns)}")
        if "user" not in self.field_columns:
            descriptions.append("one user")
        preset_suffix = f" ({self.preset_title} layout)" if self.preset_title else ""
        return " ".join(descriptions) + preset_suffix


def _index_by_normalized_name(header: Sequence[str]) -> dict[str, str]:
    """Map each normalized name to the first column in `header` that has it."""
    return {normalize_column_name(name): name for name in reversed(header)}


def find_candidate_columns(header: Sequence[str], field: str) -> list[str]:
    """Return the columns in `header` that have a common name for `field`, in order of preference."""
    columns_by_name = _index_by_normalized_name(header)
    return [columns_by_name[name] for name in COLUMN_NAMES_BY_FIELD[field].split() if name in columns_by_name]


def has_time_and_item_columns(header: Sequence[str], input_settings: InputSettings) -> bool:
    """Return whether `header` has both a time and an item column, by a common name or one from `input_settings`."""
    header_names = set(map(normalize_column_name, header))
    for field, configured_names in (("time", input_settings.time_column), ("item", input_settings.item_column)):
        accepted_names = COLUMN_NAMES_BY_FIELD[field].split()
        accepted_names += [normalize_column_name(name) for name in configured_names if not name.isdecimal()]
        if header_names.isdisjoint(accepted_names):
            return False
    return True


class _ColumnResolver:
    """Resolves column references from settings and presets against `header`.

    `allow_missing_columns` is for the header of a single record, where an absent column only means a missing value.
    """

    def __init__(self, header: Sequence[str], allow_missing_columns: bool) -> None:
        self._header = header
        self._allow_missing_columns = allow_missing_columns
        self._columns_by_name = _index_by_normalized_name(header)

    def find_column(self, reference: str, *, allow_unseen_path: bool = False) -> str | None:
        """Return the column that `reference` denotes, or None.

        A reference is an exact name, a 1-based column number, a name that matches after normalization, or a dotted
        path into a column's JSON text or key-value list. If the header lists that column's nested fields, a path that
        is not among them is accepted only with `allow_unseen_path`.
        """
        header = self._header
        if reference.isdecimal() and reference not in header and 0 < int(reference) <= len(header):
            return header[int(reference) - 1]
        column = reference if reference in header else self._columns_by_name.get(normalize_column_name(reference))
        if column:
            return column
        parent = max((name for name in header if reference.startswith(f"{name}.")), key=len, default=None)
        if parent and (allow_unseen_path or not any(name.startswith(f"{parent}.") for name in header)):
            return reference
        return None

    def require_column(self, reference: str) -> str:
        """Return the column that `reference` denotes. Raise `NextappError` if it is absent and that is not allowed."""
        if column := self.find_column(reference):
            return column
        if self._allow_missing_columns and reference:
            return reference
        raise NextappError(f"there is no column {reference!r}; the columns are {format_column_names(self._header)}")

    def resolve_preset_columns(self, references: Sequence[str]) -> list[str]:
        """Return the distinct columns that a preset's `references` denote, ignoring absent ones."""
        columns = [self.find_column(reference, allow_unseen_path=True) for reference in references]
        return list(dict.fromkeys(filter(None, columns)))

    def resolve_configured_columns(self, references: Sequence[str]) -> list[str]:
        """Return the columns that the user's `references` denote. At least one is required."""
        columns = [column for column in map(self.find_column, references) if column]
        return columns or [self.require_column(references[0])]

    def resolve_conditions(self, conditions: Sequence[str], required_conditions: Sequence[str]) -> dict[str, list[str]]:
        """Group the values of "COLUMN=VALUE" `conditions` by column.

        A condition on an absent column is ignored, unless it is one of `required_conditions`.
        """
        values_by_column: dict[str, list[str]] = {}
        for condition in conditions:
            reference, _, value = condition.partition("=")
            column = self.require_column(reference) if condition in required_conditions else self.find_column(reference)
            if column:
                values_by_column.setdefault(column, []).append(value)
        return values_by_column


def _find_default_columns(header: Sequence[str], field: str) -> list[str]:
    """Return the preferred column for `field`. For the user, add anonymous id columns as fallbacks before login."""
    candidates = find_candidate_columns(header, field)
    columns = candidates[:1]
    if field == "user":
        anonymous_id_names = _ANONYMOUS_ID_COLUMN_NAMES.split()
        columns += [name for name in candidates[1:] if normalize_column_name(name) in anonymous_id_names]
    return columns


def _get_type_specific_fields() -> list[str]:
    """Return the other native fields, which are matched only in a table that also has a `type` column."""
    return [field for field in MESSAGE_TYPES.specific_fields if field != "item" and field not in _NATIVE_ONLY_FIELDS]


def _add_native_fields(
    field_columns: dict[str, list[str]], header: Sequence[str], input_settings: InputSettings
) -> dict[str, list[str]]:
    """Return `field_columns` with the remaining message fields added, if the table is in nextapp's native format."""
    columns_by_name = _index_by_normalized_name(header)
    has_type_column = "type" in columns_by_name
    native_fields = [*_NATIVE_ONLY_FIELDS, *_get_type_specific_fields()] if has_type_column else _NATIVE_ONLY_FIELDS
    is_native = all(
        normalize_column_name(field_columns.get(field, [native_name])[0]) == native_name
        for field, native_name in _NATIVE_COLUMN_BY_FIELD.items()
    )
    if has_type_column and columns_by_name.keys() <= {"user", "ts", "item", "timezone", *native_fields}:
        # The table may contain only messages without a time or an item, such as deletion requests.
        field_columns = {"time": [], "item": []} | field_columns
    if not is_native:
        return field_columns

    filtered_columns = set(map(get_condition_column, input_settings.where))
    native_columns = {
        field: [columns_by_name[field]]
        for field in native_fields
        if field in columns_by_name
        and field not in filtered_columns
        and getattr(input_settings, f"{field}_column", ()) != ("none",)
    }
    if "user" in field_columns and not input_settings.user_column:
        # The native format has no anonymous id to fall back on.
        field_columns = field_columns | {"user": field_columns["user"][:1]}
    return native_columns | field_columns


def _infer_field_columns(
    header: Sequence[str], resolver: _ColumnResolver, input_settings: InputSettings, merged_settings: InputSettings
) -> dict[str, list[str]]:
    """Return the source columns of each field. `merged_settings` is `input_settings` with the preset applied."""
    field_columns = {}
    for field in COLUMN_NAMES_BY_FIELD:
        configured_references = getattr(input_settings, f"{field}_column")
        if configured_references == ("none",):
            continue
        if configured_references:
            columns = resolver.resolve_configured_columns(configured_references)
        else:
            preset_references = getattr(merged_settings, f"{field}_column")
            columns = resolver.resolve_preset_columns(preset_references) or _find_default_columns(header, field)
        if columns:
            field_columns[field] = columns

    field_columns = _add_native_fields(field_columns, header, merged_settings)
    if "date" in field_columns and field_columns["date"] == field_columns.get("time"):
        del field_columns["date"]
    field_order = [*COLUMN_NAMES_BY_FIELD, *_NATIVE_ONLY_FIELDS, *_get_type_specific_fields()]
    return {field: field_columns[field] for field in field_order if field in field_columns}


def _resolve_alias_rules(preset: dict[str, Any], resolver: _ColumnResolver) -> list[AliasRule]:
    """Return the alias rules of `preset` whose three columns all exist."""
    rules = []
    for match_reference, match_value, *user_references in preset.get("aliases", ()):
        columns = resolver.resolve_preset_columns([match_reference, *user_references])
        if len(columns) == 3:
            match_column, source_user_column, target_user_column = columns
            rules.append(AliasRule(match_column, match_value, source_user_column, target_user_column))
    return rules


def _find_deletion_columns(header: Sequence[str]) -> dict[str, list[str]]:
    if "type" not in header:
        return {}
    native_columns = {field: [name] if name in header else [] for field, name in _NATIVE_COLUMN_BY_FIELD.items()}
    return {"type": ["type"]} | native_columns


def infer_column_mapping(
    header: Sequence[str], input_settings: InputSettings, *, allow_missing_columns: bool = False
) -> ColumnMapping:
    """Map each message field to columns: by the user's settings, else by the preset, else by common column names.

    Parameters
    ----------
    header
        The column names of the table.
    input_settings
        The user's settings.
    allow_missing_columns
        Whether `input_settings` may name columns that are not in `header`.

    Returns
    -------
    ColumnMapping
        A mapping that is not yet validated. It may lack any field, including the time and the item.

    Raises
    ------
    NextappError
        If `input_settings` names an unknown preset, a missing column or too many context columns.
    """
    preset = find_preset(header, input_settings.preset)
    merged_settings = apply_preset(input_settings, preset)
    if len(merged_settings.context) > MAX_CONTEXT_FIELDS:
        raise NextappError(f"--context takes at most {MAX_CONTEXT_FIELDS} columns")

    resolver = _ColumnResolver(header, allow_missing_columns)
    item_name_references = {} if input_settings.item_column else preset.get("named_by", {})
    required_conditions = input_settings.where + input_settings.none + input_settings.signal_where
    return ColumnMapping(
        field_columns=_infer_field_columns(header, resolver, input_settings, merged_settings),
        item_name_columns={
            item: resolver.resolve_preset_columns(references.split(","))
            for item, references in item_name_references.items()
        },
        context_columns=[resolver.require_column(reference) for reference in merged_settings.context],
        row_filters=resolver.resolve_conditions(merged_settings.where, required_conditions),
        null_values=resolver.resolve_conditions(merged_settings.none, required_conditions),
        input_settings=merged_settings,
        preset_title=preset.get("title", ""),
        deletion_columns=_find_deletion_columns(header),
        deletion_types=["forget", *preset.get("deletions", ())],
        alias_rules=[] if input_settings.user_column else _resolve_alias_rules(preset, resolver),
        signal_values=resolver.resolve_conditions(merged_settings.signal_where, required_conditions),
    )


def format_column_names(header: Sequence[str]) -> str:
    """Format the names in `header` for an error message, truncating long names and long lists."""
    names = ", ".join(repr(name[-_MAX_DISPLAYED_NAME_LENGTH:]) for name in header[:_MAX_DISPLAYED_COLUMNS])
    return f"{names}, ..." if len(header) > _MAX_DISPLAYED_COLUMNS else names
