"""Applies a column mapping and filters to a table of text, and decodes the result. Files and `ingest` both use it."""

import collections
from collections.abc import Sequence

import polars as pl

from ..errors import NextappError
from ..settings import EngineSettings, InputSettings
from ..wire.decoder import MessageDecoder
from ..wire.frame_decoder import CONTEXT_COLUMN_PREFIX, ERROR_COLUMN, ID_FIELDS, JSON_CELL_PREFIX, decode_frame
from ..wire.messages import MESSAGE_TYPES
from ..wire.patterns import compile_glob_patterns, match_signal_pattern
from ..wire.times import MAX_TIMESTAMP, MIN_TIMESTAMP, parse_timestamp, parse_timezone
from .json_reader import LINE_NUMBER_COLUMN
from .schema_inference import ColumnMapping
from .schema_validation import is_javascript_offset_column

FILTERED_PREFIX = "filtered: "
"""Marks a row in `ERROR_COLUMN` as excluded by a filter, not invalid. A description of the filter follows."""
_NUMERIC_FIELDS = ("duration", "lat", "lon", "timezone")
"""Fields in which NaN is counted as an invalid value. In other fields it is a missing value."""
_MAX_DISPLAYED_VALUE_LENGTH = 60


class _FieldExpressionBuilder:
    """Builds the polars expressions that compute message fields from the columns of `rows`, according to `mapping`."""

    def __init__(self, rows: pl.DataFrame, mapping: ColumnMapping, default_user_id: str | None) -> None:
        self._rows = rows
        self._mapping = mapping
        self._fields = self._build_base_fields(default_user_id)
        self._error = self._build_filter_error()

    def select_fields(self) -> pl.DataFrame:
        """Evaluate the expressions. If several message types match a row, the last one below takes precedence."""
        self._convert_signal_rows()
        self._convert_alias_rows()
        self._convert_deletion_rows()
        return self._rows.select(LINE_NUMBER_COLUMN, self._error.alias(ERROR_COLUMN), **self._fields)

    def _get_column(self, name: str, *, keep_json_prefix: bool = False) -> pl.Expr:
        # Select by index, because `pl.col` would treat a name of the form "^...$" as a regular expression.
        column = pl.nth(self._rows.columns.index(name))
        if not keep_json_prefix and self._rows[name].str.starts_with(JSON_CELL_PREFIX).any():
            return column.str.strip_prefix(JSON_CELL_PREFIX)
        return column

    def _coalesce_columns(self, names: Sequence[str], field: str) -> pl.Expr:
        """Return each row's first value in the columns `names` that is not a missing value for `field`."""
        # Ids keep the prefix, so that the decoder can reject JSON values that are not valid ids.
        is_id_field = field in ID_FIELDS
        if is_id_field:
            default_null_values = ["", f"{JSON_CELL_PREFIX}nan"]
        elif field in _NUMERIC_FIELDS:
            default_null_values = [""]
        else:
            default_null_values = ["", "nan"]

        values = []
        for name in names:
            column = self._get_column(name, keep_json_prefix=is_id_field)
            null_values = [*default_null_values, *self._mapping.null_values.get(name, [])]
            values.append(pl.when(pl.all_horizontal(column != null_value for null_value in null_values)).then(column))
        return pl.coalesce(*values, pl.lit(None, pl.String))

    def _build_base_fields(self, default_user_id: str | None) -> dict[str, pl.Expr]:
        mapping = self._mapping
        field_columns = {"time": [], "item": []} | mapping.field_columns
        fields = {field: self._coalesce_columns(names, field) for field, names in field_columns.items()}
        if "user" not in fields:
            is_broadcast = fields["type"].is_in(MESSAGE_TYPES.broadcast_names) if "type" in fields else False
            fields["user"] = pl.when(is_broadcast).then(None).otherwise(pl.lit(default_user_id, pl.String))

        fields["ts"] = fields.pop("time")
        if "date" in fields:
            fields["ts"] = _combine_date_and_time(fields.pop("date"), fields["ts"])
        if _has_westward_offsets(mapping):
            fields["timezone"] = _negate_numeric_offsets(fields["timezone"])

        original_item = fields["item"]
        for generic_item, names in mapping.item_name_columns.items():
            specific_item = self._coalesce_columns(names, "item")
            fields["item"] = pl.when(original_item == generic_item).then(specific_item).otherwise(fields["item"])
        for name in mapping.context_columns:
            fields[CONTEXT_COLUMN_PREFIX + name] = self._coalesce_columns([name], "context")
        return fields

    def _build_filter_error(self) -> pl.Expr:
        """Return each row's existing error, or else a description of the first `--where` filter that excludes it."""
        errors = [pl.col(ERROR_COLUMN)]
        for name, allowed_values in self._mapping.row_filters.items():
            column = self._get_column(name).fill_null("")
            condition = " or ".join(f"{name}={value}" for value in allowed_values)
            description = (
                f"{FILTERED_PREFIX}only {condition} is read; for the most common other value, give --where '{name}="
                + column.str.head(_MAX_DISPLAYED_VALUE_LENGTH)
                + "'"
            )
            errors.append(pl.when(~column.is_in(allowed_values)).then(description))
        return pl.coalesce(errors)

    def _override_fields(self, condition: pl.Expr, overrides: dict[str, pl.Expr]) -> None:
        """Apply `overrides` to the rows that satisfy `condition`, and exempt those rows from `--where` filters."""
        for field, value in overrides.items():
            self._fields[field] = pl.when(condition).then(value).otherwise(self._fields.get(field))
        self._error = pl.when(condition).then(ERROR_COLUMN).otherwise(self._error)

    def _matches_any_row(self, condition: pl.Expr) -> bool:
        return self._rows.select(condition.any()).item()

    def _convert_signal_rows(self) -> None:
        for name, signal_names in self._mapping.signal_values.items():
            column = self._get_column(name)
            item = self._fields["item"]
            overrides = {"type": pl.lit("signal"), "name": column, "item": pl.when(item != column).then(item)}
            self._override_fields(column.is_in(signal_names), overrides)

    def _convert_alias_rows(self) -> None:
        for rule in self._mapping.alias_rules:
            source_user = self._coalesce_columns([rule.source_user_column], "user")
            target_user = self._coalesce_columns([rule.target_user_column], "user")
            is_alias = (self._get_column(rule.match_column) == rule.match_value) & (source_user != target_user)
            if self._matches_any_row(is_alias):
                self._override_fields(
                    is_alias,
                    {"type": pl.lit("alias"), "user": source_user, "to": target_user, "item": pl.lit(None, pl.String)},
                )

    def _convert_deletion_rows(self) -> None:
        deletion_columns = self._mapping.deletion_columns
        if not deletion_columns:
            return
        is_deletion = self._get_column("type").is_in(self._mapping.deletion_types)
        if not self._matches_any_row(is_deletion):
            return
        native_fields = {field: self._coalesce_columns(names, field) for field, names in deletion_columns.items()}
        overrides = {
            "type": pl.lit("forget"),
            "item": native_fields["item"],
            "user": pl.coalesce(native_fields["user"], self._fields["user"]),
            "ts": pl.coalesce(native_fields["time"], self._fields["ts"]),
        }
        self._override_fields(is_deletion, overrides)


def _combine_date_and_time(date: pl.Expr, time: pl.Expr) -> pl.Expr:
    """Prepend `date`, without any midnight suffix, to each `time` that is only a time of day."""
    combined = date.str.replace(r"[T ]0?0:00(:00(\.0+)?)?$", "") + " " + time
    return pl.when(time.str.contains(r"^\d\d?:\d\d")).then(combined).otherwise(time)


def _has_westward_offsets(mapping: ColumnMapping) -> bool:
    """Return whether the table has a time zone column whose numeric offsets are positive west of UTC."""
    timezone_columns = mapping.field_columns.get("timezone")
    if not timezone_columns:
        return False
    if mapping.input_settings.offsets:
        return mapping.input_settings.offsets == "west"
    return is_javascript_offset_column(timezone_columns[0])


def _negate_numeric_offsets(timezone: pl.Expr) -> pl.Expr:
    negated = ("-" + timezone.str.strip_prefix("+")).str.strip_prefix("--")
    return pl.when(timezone.str.contains(r"^[-+]?[\d.]+$")).then(negated).otherwise(timezone)


def map_columns_to_fields(rows: pl.DataFrame, mapping: ColumnMapping, default_user_id: str | None) -> pl.DataFrame:
    """Convert source columns to message fields, and apply the filters that work on text.

    Parameters
    ----------
    rows
        The text columns that `mapping` references, with `LINE_NUMBER_COLUMN` and `ERROR_COLUMN`.
    mapping
        The column mapping.
    default_user_id
        The user of all rows if `mapping` has no user column.

    Returns
    -------
    pl.DataFrame
        All rows, with `LINE_NUMBER_COLUMN`, `ERROR_COLUMN` and one text column per field. The error of a filtered row
        starts with `FILTERED_PREFIX`.
    """
    fields = _FieldExpressionBuilder(rows, mapping, default_user_id).select_fields()
    if drop_pattern := compile_glob_patterns(mapping.input_settings.drop):
        dropped_items = [item for item in fields["item"].drop_nulls().unique() if drop_pattern.match(item)]
        filter_source = f"the {mapping.preset_title} layout or --drop" if mapping.preset_title else "--drop"
        fields = _mark_filtered(fields, pl.col("item").is_in(dropped_items), f"{filter_source} excludes their items")
    if mapping.input_settings.signal:
        fields = _convert_items_to_signals(fields, mapping.input_settings.signal)
    return fields


def _convert_items_to_signals(fields: pl.DataFrame, patterns: Sequence[str]) -> pl.DataFrame:
    """Turn each event whose item matches one of the `--signal` `patterns` into a signal."""
    combined_pattern = compile_glob_patterns([pattern.replace("{item}", "*") for pattern in patterns])
    signals_by_item = {}
    for item in fields["item"].drop_nulls().unique():
        if combined_pattern and combined_pattern.match(item) and (signal := match_signal_pattern(item, patterns)):
            signals_by_item[item] = signal
    if not signals_by_item:
        return fields

    signal_name, signal_item = (
        pl.col("item").replace_strict(list(signals_by_item), replacements, default=None, return_dtype=pl.String)
        for replacements in zip(*signals_by_item.values(), strict=True)
    )
    is_signal = signal_name.is_not_null()
    if "type" in fields:
        is_signal &= pl.col("type").fill_null("event") == "event"
    overrides = {"type": pl.lit("signal"), "name": signal_name, "item": signal_item}
    return fields.with_columns(
        pl.when(is_signal).then(value).otherwise(pl.col(field) if field in fields else None).alias(field)
        for field, value in overrides.items()
    )


def _mark_filtered(rows: pl.DataFrame, is_excluded: pl.Expr, description: str) -> pl.DataFrame:
    """Mark the `rows` that satisfy `is_excluded` as filtered, unless they already have an error."""
    filter_error = pl.when(is_excluded).then(pl.lit(FILTERED_PREFIX + description))
    return rows.with_columns(pl.coalesce(ERROR_COLUMN, filter_error))


def get_configured_day_first(input_settings: InputSettings) -> bool | None:
    """Return True if `input_settings` has `--day-first`, False if it has `--month-first`, and None if neither."""
    return input_settings.day_first if input_settings.day_first or input_settings.month_first else None


def decode_fields(
    fields: pl.DataFrame,
    mapping: ColumnMapping,
    settings: EngineSettings,
    day_first: bool | None,
    dropped_field_counts: collections.Counter[str],
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Parse and validate text fields, and apply the `--since` and `--until` filters.

    Parameters
    ----------
    fields
        The result of `map_columns_to_fields`.
    mapping
        The column mapping that produced `fields`.
    settings
        The engine settings that control decoding.
    day_first
        Whether ambiguous dates start with the day, or None if that is unknown.
    dropped_field_counts
        Incremented for each invalid value of an optional field.

    Returns
    -------
    valid_rows
        The columns of `decode_frame` without `ERROR_COLUMN`, and `LINE_NUMBER_COLUMN`.
    skipped_rows
        `LINE_NUMBER_COLUMN` and `ERROR_COLUMN` of the filtered and rejected rows, sorted by line number.
    """
    input_settings = mapping.input_settings
    is_utc = input_settings.utc or any("utc" in name.lower() for name in mapping.field_columns.get("time", [])[:1])
    decoder = MessageDecoder(settings, day_first, is_utc)
    has_no_error = pl.col(ERROR_COLUMN).is_null()

    candidate_rows = fields.filter(has_no_error)
    decoded_rows = decode_frame(candidate_rows.drop(LINE_NUMBER_COLUMN, ERROR_COLUMN), decoder)
    decoded_rows = decoded_rows.with_columns(candidate_rows[LINE_NUMBER_COLUMN])
    dropped_field_counts.update(decoder.dropped_field_counts)

    if input_settings.since or input_settings.until:
        start_time, end_time = parse_time_range(input_settings, settings)
        is_excluded = ~pl.col("ts").is_between(start_time, end_time, closed="left")
        if "type" in decoded_rows:
            # Filters never exclude a deletion request.
            is_excluded &= pl.col("type").ne_missing("forget")
        decoded_rows = _mark_filtered(decoded_rows, is_excluded, "they are not between --since and --until")

    skipped_rows = pl.concat(
        [rows.filter(~has_no_error).select(LINE_NUMBER_COLUMN, ERROR_COLUMN) for rows in (fields, decoded_rows)]
    )
    valid_rows = decoded_rows.filter(has_no_error).drop(ERROR_COLUMN)
    return valid_rows, skipped_rows.sort(LINE_NUMBER_COLUMN, maintain_order=True)


def parse_time_range(input_settings: InputSettings, settings: EngineSettings) -> tuple[float, float]:
    """Return `--since` and `--until` of `input_settings` as Unix times, in the default time zone of `settings`.

    An unset bound is the earliest or latest valid timestamp.

    Raises
    ------
    NextappError
        If a bound is not a valid time.
    """
    timezone = parse_timezone(settings.timezone) if settings.timezone else None
    day_first = get_configured_day_first(input_settings)

    def parse_bound(flag: str, text: str, default: float) -> float:
        try:
            return parse_timestamp(text, None, timezone, day_first)[0] if text else default
        except ValueError:
            raise NextappError(f"{flag} {text}: expected a time such as 2027-01-02 or 2027-01-02T08:00") from None

    start_time = parse_bound("--since", input_settings.since, MIN_TIMESTAMP)
    end_time = parse_bound("--until", input_settings.until, MAX_TIMESTAMP)
    return start_time, end_time
