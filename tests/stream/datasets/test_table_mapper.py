"""Row filters, context columns and time zone columns."""

import pytest
from nextapp.stream.errors import NextappError
from support.dataset_files import SAMPLE_EVENTS
from support.logs import DEFAULT_HEADER, SAMPLE_TIMESTAMP, format_csv, get_messages, read_dataset_content


def test_filters_exclude_rows_and_context_column_is_read():
    rows = [
        ("u", SAMPLE_TIMESTAMP + day * 86400, item, category, "home")
        for day, (item, category) in enumerate(zip("ab[cde", "xyxxzx", strict=True))
    ]
    dataset = read_dataset_content(
        format_csv(rows, [*DEFAULT_HEADER, "kind", "wifi"]),
        where=["kind=x", "KIND=y"],
        drop=["["],
        since="2019-05-18",
        until="2019-05-22",
        context="wifi",
    )
    assert [(message.item, message.context) for message in get_messages(dataset)] == [
        ("b", {"wifi": "home"}),
        ("c", {"wifi": "home"}),
    ]
    assert dataset.read_statistics.filtered_count == 4
    assert dataset.read_statistics.rejected_count == 0


def test_filter_on_a_missing_column_raises():
    with pytest.raises(NextappError, match="no column 'nope'"):
        read_dataset_content(format_csv(SAMPLE_EVENTS), where="nope=1")


@pytest.mark.parametrize(
    ("timezone", "expected_hours"),
    [("+1000", 10), ("-1030", -10.5), ("530", 5.5), ("-300", -5), ("5.75", 5.75), ("-3600", -1), ("7200000", 2)],
)
def test_unit_of_a_numeric_timezone_is_inferred(timezone, expected_hours):
    (message,) = get_messages(read_dataset_content(f"user,ts,item,timezone\nu,{SAMPLE_TIMESTAMP},a,{timezone}\n"))
    assert message.utc_offset == expected_hours * 3600


@pytest.mark.parametrize("offset_minutes", [-240, 240])
def test_longitude_determines_the_sign_of_a_utc_offset(offset_minutes):
    content = f"user,time,app,timezoneOffset,lat,lon\nu,{SAMPLE_TIMESTAMP},a,{offset_minutes},40.7,-74.0\n"
    assert get_messages(read_dataset_content(content))[0].utc_offset == -4 * 3600


@pytest.mark.parametrize("utc_suffix", ["Z", "+00:00", " UTC"])
def test_default_timezone_sets_the_offset_of_a_utc_time(utc_suffix):
    dataset = read_dataset_content(f"user,ts,item\nu,2019-05-17T18:28:30{utc_suffix},a\n", timezone="Asia/Tokyo")
    (message,) = get_messages(dataset)
    assert message.ts == SAMPLE_TIMESTAMP
    assert message.utc_offset == 9 * 3600
