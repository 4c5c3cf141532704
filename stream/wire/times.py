"""Parsing and formatting of timestamps and time zones. No result depends on the host's time zone."""

import bisect
import functools
import re
from datetime import UTC, date, datetime, timedelta, timezone, tzinfo
from zoneinfo import ZoneInfo

MIN_TIMESTAMP = 365 * 86400.0  # A device reports a time in 1970 until its clock is set.
MAX_TIMESTAMP = datetime(2100, 1, 1, tzinfo=UTC).timestamp()
OUT_OF_RANGE_ERROR_SUFFIX = "is not between 1971 and 2099"

_SECONDS_FROM_1601_TO_1970 = 11_644_473_600.0
_SECONDS_FROM_YEAR_1_TO_1970 = 62_135_596_800.0
EPOCH_FORMATS = (
    (0.0, 1.0, 0.0),
    (1e11, 1e3, 0.0),
    (1.97e11, 0.0, 0.0),  # 202701020814
    (2.1e11, 1e3, 0.0),
    (1.97e13, 0.0, 0.0),  # 20270102081400
    (1e14, 1e6, 0.0),
    (1e16, 1e6, _SECONDS_FROM_1601_TO_1970),  # Chrome
    (1e17, 1e7, _SECONDS_FROM_1601_TO_1970),  # Windows
    (1.5e17, 1e9, 0.0),
    (6.3e17, 1e7, _SECONDS_FROM_YEAR_1_TO_1970),  # .NET
    (6.5e17, 1e9, 0.0),
)
"""The formats of numeric timestamps, as (minimum value, units per second, seconds from the epoch to 1970).

0 units per second means that the digits are a calendar date and time.
"""
AMBIGUOUS_DATE_PATTERN = r"^(?:[A-Za-z]+,? )?(\d\d?)[-/.] ?(\d\d?)[-/.] ?(?:\d\d|\d{4})\b"
"""Matches a date whose day and month could be in either order."""

_EPOCH_FORMAT_MINIMUMS = [minimum for minimum, _, _ in EPOCH_FORMATS]
_MIN_NUMERIC_DATE = 19_700_101
_MAX_NUMERIC_DATE = 21_000_000
_MAX_UTC_OFFSET_MINUTES = 14 * 60
_MAX_DATETIME_LENGTH = 100
_TWO_DIGIT_YEAR_PIVOT = 70
_MONTH_NAMES = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]
_DATETIME_PATTERN = re.compile(
    r"(?P<date>.+?)(?:(?:T|,?\s+(?:at\s+)?)(?P<hour>\d\d?):(?P<minute>[0-5]\d)"
    r"(?::(?P<second>[0-5]\d|60)(?:[.,](?P<fraction>\d+))?)?\s*(?P<meridiem>(?i:[ap]\.?m\.?))?\s*(?P<utc>Z|UTC|GMT)?"
    r"(?:(?P<sign>[+-])(?P<offset_hours>\d\d?):?(?P<offset_minutes>[0-5]\d)?)?"
    r"(?P<year> \d{4})?(?: ?[(\[][^)\]]*[)\]])?)?"
)
# ZoneInfo imports each directory of a key as a package, so other keys can raise RecursionError or TypeError.
_IANA_KEY_PATTERN = re.compile(r"(?:[A-Za-z][A-Za-z_-]{0,31}/){0,3}[A-Za-z][A-Za-z0-9_+-]{0,31}")
# At least 8 decimals are required, because a spreadsheet's 1.55812E+09 has lost the time of day.
_PRECISE_SCIENTIFIC_PATTERN = re.compile(r"\d\.\d{8,}[eE]\+?\d+")


class AmbiguousDateError(ValueError):
    """The day and month of the date `example` could be in either order."""

    def __init__(self, example: str) -> None:
        super().__init__(f"dates such as {example} can be read in two ways: give --day-first or --month-first")


@functools.lru_cache(maxsize=1024)
def parse_timezone(name: str) -> tzinfo:
    """Return the time zone for `name`, or raise `ValueError`.

    `name` is an IANA key such as `Europe/Berlin`, an offset such as `+01:00` or `+0100`, or a number east of UTC.
    """
    try:
        if match := re.fullmatch(r"(?:UTC|GMT)?([+-]?)(\d\d?):([0-5]\d)|(?:UTC|GMT)?([+-])(0\d)([0-5]\d)", name):
            sign, hours, minutes = (group for group in match.groups() if group is not None)
            return _create_fixed_timezone(sign, timedelta(hours=int(hours), minutes=int(minutes)))
        if match := re.fullmatch(r"(?:UTC|GMT)?([+-]?)(\d+(\.\d+)?)", name):
            return _create_fixed_timezone(match[1], timedelta(minutes=_infer_offset_minutes(float(match[2]))))
        if name == "Z":
            return UTC
        if name == "localtime" or not _IANA_KEY_PATTERN.fullmatch(name):  # "localtime" is the host's time zone.
            raise ValueError
        return ZoneInfo(name)
    except KeyError, ValueError, OSError, OverflowError:
        raise ValueError(f"unknown time zone {name[:64]!r}") from None


def parse_timestamp(
    value: str | float,
    explicit_timezone: tzinfo | None = None,
    default_timezone: tzinfo | None = None,
    day_first: bool | None = None,
    utc: bool = False,
    fold: int = 0,
) -> tuple[float, int | None]:
    """Return `value` as epoch seconds, and its UTC offset in seconds. Raise `ValueError` if it is invalid.

    The offset is that of `explicit_timezone`, else that in `value`, else that of `default_timezone`, else None.
    `Z` and `+00:00` fix the instant, but are not taken as the user's offset.

    Parameters
    ----------
    day_first
        The order of day and month in an ambiguous date. If it is None, such a date raises `AmbiguousDateError`.
    utc
        Whether a `value` without an offset is in UTC. Otherwise it is local time.
    fold
        1 selects the second occurrence of a local time that repeats when daylight saving time ends.
    """
    local_timezone = explicit_timezone or default_timezone
    try:
        parsed = _parse_time_value(value, day_first)
        if isinstance(parsed, datetime):
            if not parsed.tzinfo:
                parsed = parsed.replace(tzinfo=UTC if utc else local_timezone or UTC, fold=fold)
            elif not explicit_timezone and parsed.utcoffset():
                local_timezone = parsed.tzinfo
            seconds = parsed.timestamp()
        else:
            seconds = parsed
    except AmbiguousDateError:
        raise
    except ValueError, OverflowError:
        raise ValueError(f"can't read the time {str(value)[:60]!r}") from None
    if not MIN_TIMESTAMP <= seconds < MAX_TIMESTAMP:
        raise ValueError(f"the time {str(value)[:60]!r} {OUT_OF_RANGE_ERROR_SUFFIX}")
    offset = local_timezone and datetime.fromtimestamp(seconds // 1, local_timezone).utcoffset()
    return float(seconds), None if offset is None else int(offset.total_seconds())


def is_timestamp(text: str) -> bool:
    """Return whether `text` is a valid timestamp or date, in at least one order of day and month."""
    try:
        parse_timestamp(text)
    except ValueError as error:
        return isinstance(error, AmbiguousDateError)
    return True


def infer_day_first(text: str) -> bool | None:
    """Return whether the date in `text` starts with the day, as 13/02/2027 must, or None if that is undecidable."""
    match = re.match(AMBIGUOUS_DATE_PATTERN, text)
    if not match:
        return None
    first_is_day, second_is_day = (int(group) > 12 for group in match.groups())
    return first_is_day if first_is_day != second_is_day else None


def format_iso_timestamp(seconds: float, offset: int = 0) -> str:
    """Return the epoch `seconds` in ISO 8601, at a UTC offset of `offset` seconds."""
    return datetime.fromtimestamp(seconds, timezone(timedelta(seconds=offset))).isoformat()


def format_utc_offset(offset: int) -> str:
    """Return a UTC offset of `offset` seconds as `+HH:MM`."""
    sign = "-" if offset < 0 else "+"
    hours, minutes = divmod(abs(offset) // 60, 60)
    return f"{sign}{hours:02}:{minutes:02}"


def _create_fixed_timezone(sign: str, offset: timedelta) -> timezone:
    return timezone(-offset if sign == "-" else offset)


def _infer_offset_minutes(value: float) -> float:
    """Read `value` as hours, minutes, hhmm, seconds or milliseconds, and return the first plausible UTC offset."""
    hhmm_minutes = value // 100 * 60 + value % 100 if value % 100 < 60 else -1
    for minutes in value * 60, value, hhmm_minutes, value / 60, value / 60_000:
        if minutes % 15 == 0 and 0 <= minutes <= _MAX_UTC_OFFSET_MINUTES:
            return minutes
    raise ValueError


def _parse_time_value(value: str | float, day_first: bool | None) -> datetime | float:
    """Return a `datetime` for a calendar date and time, and seconds since 1970 for a count from an epoch."""
    if isinstance(value, str):
        is_numeric = value.replace(".", "", 1).isdecimal() or (
            "." in value[:2] and _PRECISE_SCIENTIFIC_PATTERN.fullmatch(value)
        )
        if not is_numeric:
            return _parse_datetime(value, day_first)
        value = float(value)
    if MIN_TIMESTAMP <= value < MAX_TIMESTAMP:
        return value
    _, units_per_second, epoch_offset = EPOCH_FORMATS[bisect.bisect(_EPOCH_FORMAT_MINIMUMS, max(value, 0)) - 1]
    if units_per_second and not _MIN_NUMERIC_DATE <= value < _MAX_NUMERIC_DATE:
        return value / units_per_second - epoch_offset
    digits = f"{value:.0f}"
    return datetime.fromisoformat(f"{digits[:8]}T{digits[8:] or '00'}")


def _parse_datetime(text: str, day_first: bool | None) -> datetime:
    try:
        return datetime.fromisoformat(text)
    except ValueError:
        match = _DATETIME_PATTERN.fullmatch(text) if len(text) <= _MAX_DATETIME_LENGTH else None
        if not match:
            raise
    groups = match.groupdict("")
    hour, minute, second, offset_hours, offset_minutes = (
        int(groups[name] or 0) for name in ("hour", "minute", "second", "offset_hours", "offset_minutes")
    )
    if hour >= (13 if groups["meridiem"] else 24):
        raise ValueError
    if groups["meridiem"]:
        hour %= 12
        if groups["meridiem"][0] in "pP":
            hour += 12
    microseconds = int(f"{groups['fraction']:0<6}"[:6])
    time_of_day = timedelta(hours=hour, minutes=minute, seconds=second, microseconds=microseconds)
    parsed = _parse_date(groups["date"] + groups["year"], day_first) + time_of_day
    if not (groups["utc"] or groups["sign"]):
        return parsed
    offset = timedelta(hours=offset_hours, minutes=offset_minutes)
    return parsed.replace(tzinfo=_create_fixed_timezone(groups["sign"], offset))


@functools.lru_cache(maxsize=4096)
def _parse_date(text: str, day_first: bool | None) -> datetime:
    """Return midnight of the date in `text`."""
    numbers = re.findall(r"\d+", text)
    word_prefixes = (word[:3] for word in re.findall(r"[a-z]+", text.lower()))
    named_months = [_MONTH_NAMES.index(prefix) + 1 for prefix in word_prefixes if prefix in _MONTH_NAMES]
    if len(named_months) == 1 and len(numbers) == 2:
        day, year = sorted(numbers, key=len)
        month = named_months[0]
    elif len(numbers) != 3 or named_months or not re.fullmatch(r"([A-Za-z]+,? )?[-/. \d]+", text):
        raise ValueError
    elif len(numbers[0]) == 4:
        year, month, day = numbers
    else:
        first, second, year = numbers
        if day_first is None:
            day_first = infer_day_first(text)
        if day_first is None and int(first) != int(second) and int(first) <= 12:
            raise AmbiguousDateError(text)
        day, month = (first, second) if day_first else (second, first)
    full_year = int(year)
    if len(year) <= 2:
        full_year += 2000 if full_year < _TWO_DIGIT_YEAR_PIVOT else 1900
    return datetime.fromordinal(date(full_year, int(month), int(day)).toordinal())
