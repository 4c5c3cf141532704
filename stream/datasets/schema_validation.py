"""Validates an inferred column mapping against the values. An ambiguity is an error that names the flag to set."""

import dataclasses
import re
from collections.abc import Iterator, Sequence

import msgspec
import polars as pl

from ..errors import NextappError
from ..wire.frame_decoder import JSON_CELL_PREFIX
from ..wire.times import AMBIGUOUS_DATE_PATTERN, AmbiguousDateError, infer_day_first
from .presets import normalize_column_name
from .schema_inference import GENERIC_ITEM_COLUMN_NAMES, ColumnMapping, find_candidate_columns, format_column_names

_MIN_ROWS_FOR_HEURISTICS = 10
_MAX_INSPECTED_COLUMNS = 200
_VALUE_SAMPLE_SIZE = 1000
_MAX_REPORTED_CANDIDATES = 5
_MAX_CATEGORICAL_DISTINCT_RATIO = 0.9
_MIN_DISTINCT_EVENT_ID_RATIO = 0.9
_DEPENDENCY_TOLERANCE = 1.05

_NON_IDENTIFIER_VALUE_PATTERN = (
    rf"^({JSON_CELL_PREFIX}|[-+]?\d*[.,]\d+$|\d+:\d\d|\d+[-/.]\w+[-/.]\d+|(?i:true|false|yes|no)$)"
)
"""Matches a JSON value, a decimal fraction, a time, a date or a boolean."""
_NON_USER_COLUMN_PATTERN = re.compile(r"^(is|has)|duration|seconds|count$|title|rating|price|hour|day|week|month|year")
_IDENTIFIER_COLUMN_PATTERN = re.compile(r"(id|name|url|uri|path|code|key|ref|slug|title)$")
_OFFSET_COLUMN_PATTERN = re.compile("(zone|tz)offset(min.*)?$")
_NULL_PLACEHOLDER_PATTERN = (
    r"(?i)^(n/?a|nan|null|none|nil|\\N|unknown|undefined|anonymous|guest|\(not set\)|<na>|-|-1|0|0[0-]{7,})$"
)


def select_columns_to_read(header: Sequence[str], mapping: ColumnMapping) -> list[str]:
    """Return the columns that `mapping` uses, and the other columns of `header` that are needed to validate it."""
    item_columns = mapping.field_columns.get("item")
    is_item_inferred = _is_inferred(mapping, "item")
    is_item_uncertain = not item_columns or (is_item_inferred and _is_generic_item_column(item_columns[0]))
    is_user_uncertain = "user" not in mapping.field_columns and _is_inferred(mapping, "user")

    columns = mapping.referenced_columns
    if is_item_uncertain or is_user_uncertain:
        columns += header[:_MAX_INSPECTED_COLUMNS]
    elif is_item_inferred:
        columns += find_candidate_columns(header, "item")
    return list(dict.fromkeys(columns))


def _is_inferred(mapping: ColumnMapping, field: str) -> bool:
    """Return whether neither a preset nor a setting specifies the column of `field`."""
    return not mapping.preset_title and not getattr(mapping.input_settings, f"{field}_column")


def _is_generic_item_column(name: str) -> bool:
    return normalize_column_name(name) in GENERIC_ITEM_COLUMN_NAMES.split()


def validate_column_mapping(mapping: ColumnMapping, header: Sequence[str], rows: pl.DataFrame) -> ColumnMapping:
    """Check `mapping` against the `rows` of a table with the columns `header`.

    Returns
    -------
    ColumnMapping
        `mapping`, with the item column and the direction of UTC offsets adjusted to the values.

    Raises
    ------
    NextappError
        If any column is missing or ambiguous. The message lists all such columns.
    """
    errors = [
        f"can't tell which column is the {field}: name it with --{field}-column"
        for field in ("time", "item")
        if field not in mapping.field_columns
    ]
    try:
        mapping = _resolve_item_column(mapping, header, rows)
    except NextappError as error:
        errors.append(str(error))
    try:
        _validate_user_column(mapping, header, rows)
    except NextappError as error:
        errors.append(str(error))
    try:
        mapping = _resolve_offset_direction(mapping, rows)
    except NextappError as error:
        errors.append(str(error))
    if errors:
        raise NextappError(f"{'; and '.join(errors)}. The columns are {format_column_names(header)}")
    return mapping


def _find_unmapped_categorical_columns(
    mapping: ColumnMapping, header: Sequence[str], rows: pl.DataFrame
) -> Iterator[pl.Series]:
    """Yield the columns that `mapping` does not use and whose values repeat and look like identifiers."""
    mapped_columns = mapping.referenced_columns
    for name in header:
        if name not in rows or name in mapped_columns:
            continue
        values = rows[name].drop_nulls()
        is_categorical = 1 < values.n_unique() <= _MAX_CATEGORICAL_DISTINCT_RATIO * len(values)
        if is_categorical and not values.head(_VALUE_SAMPLE_SIZE).str.contains(_NON_IDENTIFIER_VALUE_PATTERN).any():
            yield rows[name]


def _is_determined_by(column: pl.Series, determinant: pl.Series) -> bool:
    """Return whether `column` is approximately a function of `determinant`."""
    distinct_pair_count = pl.DataFrame({"column": column, "determinant": determinant}).n_unique()
    return distinct_pair_count <= determinant.n_unique() * _DEPENDENCY_TOLERANCE


def _resolve_item_column(mapping: ColumnMapping, header: Sequence[str], rows: pl.DataFrame) -> ColumnMapping:
    """Replace an inferred item column with the first candidate column that is not constant."""
    item_columns = mapping.field_columns.get("item")
    if (
        not item_columns
        or not _is_inferred(mapping, "item")
        or normalize_column_name(item_columns[0]) == "item"
        or len(rows) < _MIN_ROWS_FOR_HEURISTICS
    ):
        return mapping

    non_constant_columns = (
        name
        for name in find_candidate_columns(header, "item")
        if rows[name].replace("", None).drop_nulls().n_unique() > 1
    )
    item_column = next(non_constant_columns, None)
    if item_column is None and set(header) - set(mapping.referenced_columns):
        raise NextappError(f"every row has the same {item_columns[0]}: name the item with --item-column")
    mapping = mapping.replace_field_columns(item=[item_column or item_columns[0]])
    if item_column and _is_generic_item_column(item_column):
        _validate_generic_item_column(item_column, mapping, header, rows)
    return mapping


def _validate_generic_item_column(
    item_column: str, mapping: ColumnMapping, header: Sequence[str], rows: pl.DataFrame
) -> None:
    """Raise `NextappError` if an unmapped identifier column is more specific than the generic `item_column`."""
    user_columns = [rows[name] for name in mapping.field_columns.get("user", [])[:1]]
    for candidate in _find_unmapped_categorical_columns(mapping, header, rows):
        if (
            candidate.n_unique() > rows[item_column].n_unique()
            and not any(_is_determined_by(candidate, user_column) for user_column in user_columns)
            and not any(find_candidate_columns([candidate.name], field) for field in ("user", "session"))
            and _IDENTIFIER_COLUMN_PATTERN.search(normalize_column_name(candidate.name))
        ):
            raise NextappError(f"the item could be {item_column} or {candidate.name}: choose with --item-column")


def _validate_user_column(mapping: ColumnMapping, header: Sequence[str], rows: pl.DataFrame) -> None:
    """Raise `NextappError` if no user column was found but some column could identify the user."""
    if "user" in mapping.field_columns or not _is_inferred(mapping, "user"):
        return
    candidates = [name for name in mapping.field_columns.get("session", []) if rows[name].n_unique() > 1]
    item_columns = [rows[name] for name in mapping.field_columns.get("item", [])]
    for column in _find_unmapped_categorical_columns(mapping, header, rows):
        is_item_attribute = len(rows) >= _MIN_ROWS_FOR_HEURISTICS and any(
            _is_determined_by(column, item_column) for item_column in item_columns
        )
        if not is_item_attribute and not _NON_USER_COLUMN_PATTERN.search(normalize_column_name(column.name)):
            candidates.append(column.name)
    if candidates:
        raise NextappError(
            f"can't tell whether {' or '.join(candidates[:_MAX_REPORTED_CANDIDATES])} identifies the user: "
            "name it with --user-column, or give --user-column none if all rows belong to one user"
        )


def _resolve_offset_direction(mapping: ColumnMapping, rows: pl.DataFrame) -> ColumnMapping:
    """Determine whether a column named like "timezone offset" is positive to the east or to the west of UTC.

    JavaScript's `timezoneOffset` is positive to the west, but other sources use similar names with the opposite sign.
    The correlation of the offset's sign with the longitude decides.
    """
    offset_column = mapping.field_columns.get("timezone", [""])[0]
    if mapping.input_settings.offsets or not _OFFSET_COLUMN_PATTERN.search(normalize_column_name(offset_column)):
        return mapping
    offset_signs = rows[offset_column].cast(pl.Float64, strict=False).sign()
    if not offset_signs.abs().sum():
        return mapping

    longitude_column = mapping.field_columns.get("lon", [""])[0]
    if longitude_column:
        longitude_text = rows[longitude_column].str.strip_prefix(JSON_CELL_PREFIX)
        longitudes = longitude_text.cast(pl.Float64, strict=False).fill_nan(None)
    else:
        longitudes = offset_signs * 0
    correlation = (offset_signs * longitudes).sum()
    if not correlation and not is_javascript_offset_column(offset_column):
        raise NextappError(
            f"{offset_column} may be positive west of UTC, like JavaScript's timezoneOffset: "
            "give --offsets west or east"
        )
    input_settings = msgspec.structs.replace(mapping.input_settings, offsets="east" if correlation > 0 else "west")
    return dataclasses.replace(mapping, input_settings=input_settings)


def is_javascript_offset_column(column: str) -> bool:
    """Return whether the last component of the path `column` is exactly JavaScript's "timezoneOffset"."""
    return column.rpartition(".")[2] == "timezoneOffset"


def detect_day_first(timestamps: pl.Series) -> bool | None:
    """Return whether dates such as 01/02/2027 in the text column `timestamps` start with the day.

    The result is None if no date depends on the order.

    Raises
    ------
    NextappError
        If the dates use both orders, or if none of them determines the order.
    """
    dates = (
        timestamps.filter(timestamps.str.contains(AMBIGUOUS_DATE_PATTERN))
        .str.extract(AMBIGUOUS_DATE_PATTERN, 0)
        .unique(maintain_order=True)
    )
    # The key is True for day first, False for month first, and None if both are possible.
    examples = {infer_day_first(date): date for date in dates if _has_distinct_day_and_month(date)}
    if not examples:
        return None
    if True in examples and False in examples:
        raise NextappError(str(AmbiguousDateError(f"{examples[True]} beside {examples[False]}")))
    if list(examples) == [None]:
        raise NextappError(str(AmbiguousDateError(examples[None])))
    return True in examples


def _has_distinct_day_and_month(date: str) -> bool:
    return len(set(re.findall(r"[1-9]\d*", date)[:2])) > 1


def validate_event_ids(frame: pl.DataFrame, mapping: ColumnMapping) -> None:
    """Raise `NextappError` if the id column that `mapping` inferred does not identify the events in `frame`.

    An id that identifies something else, such as the item, would cause most events to be dropped as duplicates.
    """
    if "id" not in frame or not _is_inferred(mapping, "id"):
        return
    events = frame.drop_nulls(["id", "item"])
    event_count = events.select("user", "item", "id", "ts").n_unique()
    if event_count < _MIN_ROWS_FOR_HEURISTICS:
        return
    if events.select("user", "item", "id").n_unique() < _MIN_DISTINCT_EVENT_ID_RATIO * event_count:
        id_column = mapping.field_columns["id"][0]
        raise NextappError(
            f"events at different times share their {id_column}, and would be dropped as duplicates: "
            f"give --id-column none, or --id-column {id_column} if they are duplicates"
        )


def find_data_warnings(frame: pl.DataFrame, mapping: ColumnMapping) -> Iterator[str]:
    """Yield warnings about user and item ids in `frame` that are valid but probably unintended.

    `mapping` provides the source column names for the suggested flags.
    """
    for field in ("user", "item"):
        distinct_ids = frame[field].unique().drop_nulls().cast(pl.String)
        source_column = (mapping.field_columns.get(field) or [field])[0]

        for placeholder in distinct_ids.filter(distinct_ids.str.contains(_NULL_PLACEHOLDER_PATTERN)).sort():
            row_count = (frame[field] == placeholder).sum()
            # 0 and -1 are often real ids, so they are reported only at over ten times the mean frequency.
            is_suspicious = placeholder not in ("0", "-1") or row_count > len(frame) * 10 / len(distinct_ids)
            if is_suspicious and row_count >= len(frame) / 100:
                yield (
                    f"the {field} {placeholder} has {row_count:,} rows: "
                    f"if it is a missing value, give --none '{source_column}={placeholder}'"
                )

        float_ids = distinct_ids.filter(distinct_ids.str.contains(r"^-?\d+\.0+$"))
        has_integer_form = float_ids.str.replace(r"\.0+$", "").is_in(distinct_ids.implode())
        for float_id in float_ids.filter(has_integer_form).sort().head(1):
            integer_id = float_id.partition(".")[0]
            yield f"{float_id} and {integer_id} are two {field}s: ids are compared as text, so use one format"

        if field == "item" and len(distinct_ids) == 1 and len(frame) >= _MIN_ROWS_FOR_HEURISTICS:
            yield f"every event has the item {distinct_ids[0]}: if its name is in another column, give --item-column"
