"""Parsing of single field values, in the forms that JSON, Python and spreadsheets produce."""

import json
import math
import re
import unicodedata
from typing import Any

import msgspec

MAX_JSON_DEPTH = 256
"""The nesting limit. The parsers' own limit is the remaining stack space, which differs between threads and hosts."""

_decode_json = msgspec.json.Decoder().decode
_NULL_WORDS = ("", "na", "n/a", "null", "none", "-")
_GROUPED_NUMBER_PATTERN = re.compile(
    r"\d{1,3}(?P<separator>[,.' ])\d{3}((?P=separator)\d{3})*((?!(?P=separator))[.,]\d+)?"
)
_CLOCK_DURATION_PATTERN = re.compile(r"(?:(\d+) days?,? )?(\d+):(\d\d):(\d\d\.?\d*)")
_CLOCK_UNIT_SECONDS = (86400, 3600, 60, 1)


def is_absent(value: Any) -> bool:
    """Return whether `value` is None, an empty string or NaN."""
    return value is None or value == "" or value != value


def may_exceed_max_depth(text: Any) -> bool:
    """Return False if the JSON string or bytes `text` has too few brackets to exceed `MAX_JSON_DEPTH`."""
    if len(text) <= 2 * MAX_JSON_DEPTH:
        return False
    opening_brackets: Any = "[{" if isinstance(text, str) else b"[{"
    return sum(map(text.count, opening_brackets)) > MAX_JSON_DEPTH


def _exceeds_max_depth(value: Any) -> bool:
    containers = [[value]]
    for _ in range(MAX_JSON_DEPTH + 1):
        child_groups = (container.values() if type(container) is dict else container for container in containers)
        containers = [child for children in child_groups for child in children if type(child) in (dict, list)]
        if not containers:
            return False
    return True


def try_parse_json(text: str | bytes) -> Any:
    """Return the JSON value in `text`, or the exception that parsing raised. `NaN` and `Infinity` are accepted."""
    value = _parse_json_with_fallback(text)
    if isinstance(value, RecursionError) or (may_exceed_max_depth(text) and _exceeds_max_depth(value)):
        return ValueError(f"JSON is nested over {MAX_JSON_DEPTH} deep")
    return value


def _parse_json_with_fallback(text: str | bytes) -> Any:
    try:
        return _decode_json(text)
    except (ValueError, RecursionError) as error:
        try:
            value = json.loads(text if isinstance(text, str) else text.decode())
            msgspec.json.encode(value)  # This raises for an unpaired surrogate, which `json` accepts.
        except ValueError, RecursionError:
            return error.with_traceback(None)
        return value


def json_value_to_text(value: Any) -> str:
    """Return `value` as the text of a CSV cell.

    7.0 becomes "7", because dataframe libraries convert an integer column with missing values to floats.
    """
    if isinstance(value, str):
        return value
    if isinstance(value, float):
        return str(int(value)) if value.is_integer() else repr(value)
    return msgspec.json.encode(value).decode()


def is_id_value(value: Any) -> bool:
    """Return whether `value` is a string or a whole number."""
    return type(value) in (str, int) or (type(value) is float and value.is_integer())


def parse_number(value: Any, *, is_duration: bool = False) -> float | None:
    """Return `value` as a float, None if it is null or a word such as "n/a", and NaN if it can't be parsed.

    With `is_duration`, `1:02:03` and digit group separators are accepted too.
    """
    text = unicodedata.normalize("NFKC", json_value_to_text(value)).replace("\N{MINUS SIGN}", "-").strip()
    if value is None or text.lower() in _NULL_WORDS:
        return None
    if is_duration and (match := _CLOCK_DURATION_PATTERN.fullmatch(text)):
        components = zip(match.groups("0"), _CLOCK_UNIT_SECONDS, strict=True)
        return sum(float(count) * unit_seconds for count, unit_seconds in components)
    if is_duration and (match := _GROUPED_NUMBER_PATTERN.fullmatch(text)) and text[0] != "0":
        if text.count(",") == 1 and len(text) - text.index(",") == 4 and text.replace(",", "").isdecimal():
            return math.nan  # "1,011" is 1011 or 1.011, depending on the locale.
        if not re.fullmatch(r"\d+\.\d+", text):
            text = text.replace(match["separator"], "")
    try:
        return float(text.replace(",", "."))
    except ValueError:
        return math.nan
