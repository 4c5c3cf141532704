"""Every supported file format yields the same events, and an unreadable file raises an error that names the cause."""

import csv
import gzip
import io
import json
import os
import subprocess
from pathlib import Path

import polars as pl
import pytest
from nextapp.stream.datasets import csv_reader, readers
from nextapp.stream.errors import NextappError
from support.dataset_files import SAMPLE_EVENTS, format_event_times, format_json_lines, read_dataset_path
from support.logs import (
    DEFAULT_HEADER,
    SAMPLE_TIMESTAMP,
    format_csv,
    get_event_tuples,
    get_messages,
    read_dataset_content,
)

from deploy.processes import NEXTAPP_COMMAND

SECONDS_FROM_1601_TO_1970 = 11_644_473_600
SAMPLE_CSV = format_csv(SAMPLE_EVENTS)
SAMPLE_OBJECTS = [dict(zip(DEFAULT_HEADER, event, strict=True)) for event in SAMPLE_EVENTS]
TIME_FORMATS = [
    "%Y-%m-%dT%H:%M:%S",
    "%Y-%m-%d %H:%M:%S.000 UTC",
    "%Y/%m/%d %H:%M:%SZ",
    "%d/%m/%Y %H:%M:%S",
    "%Y%m%dT%H%M%SZ",
    "%Y%m%d%H%M%S",
    "%a %b %d %H:%M:%S +0000 %Y",
    "%a %b %d %Y %H:%M:%S GMT+0000 (UTC)",
    "%m/%d/%y %I:%M:%S %p",
    "%d.%m.%y, %H:%M:%S",
    "%d-%b-%Y %H:%M:%S",
    "%A, %B %d, %Y at %I:%M:%S\u202f%p",
]


def serialize_parquet(frame):
    buffer = io.BytesIO()
    frame.write_parquet(buffer)
    return buffer.getvalue()


def format_epoch_csv(ticks_per_second, epoch_offset_seconds=0):
    return format_csv(
        [(user, (timestamp + epoch_offset_seconds) * ticks_per_second, item) for user, timestamp, item in SAMPLE_EVENTS]
    )


CONTENT_BY_FORMAT = {
    "plain": SAMPLE_CSV,
    "gzip": gzip.compress(SAMPLE_CSV.encode()),
    "bom and crlf": "\ufeff" + format_csv(SAMPLE_EVENTS, lineterminator="\r\n"),
    "cr": format_csv(SAMPLE_EVENTS, lineterminator="\r"),
    "no trailing newline": SAMPLE_CSV.rstrip(),
    "all quoted": format_csv(SAMPLE_EVENTS, quoting=csv.QUOTE_ALL),
    "unquoted": "\n".join("\t".join(map(str, row)) for row in [DEFAULT_HEADER, *SAMPLE_EVENTS]),
    **{f"delimiter {delimiter!r}": format_csv(SAMPLE_EVENTS, delimiter=delimiter) for delimiter in ";\t|"},
    "delimiter '::'": "\n".join("::".join(map(str, event)) for event in SAMPLE_EVENTS),
    "blank rows": format_csv([[], SAMPLE_EVENTS[0], ["", "", ""], *SAMPLE_EVENTS[1:], []]),
    "preamble and footer": "My export, May\n\n" + SAMPLE_CSV + "\nMade by an app\n",
    "no header": format_csv(SAMPLE_EVENTS, header=None),
    "no header and month names": format_csv(format_event_times("%d %b %Y %H:%M:%S"), header=None),
    "column aliases": format_csv(SAMPLE_EVENTS, ["User ID", "TIMESTAMP", "App_Name"]),
    "reordered and extra columns": format_csv(
        [(item, "x", timestamp, user, "") for user, timestamp, item in SAMPLE_EVENTS],
        ["item", "type", "ts", "user", ""],
    ),
    "descending order": format_csv(SAMPLE_EVENTS[::-1]),
    "shuffled": format_csv([SAMPLE_EVENTS[3], *SAMPLE_EVENTS[:3]]),
    "milliseconds": format_epoch_csv(1000),
    "microseconds": format_epoch_csv(10**6),
    "chrome epoch": format_epoch_csv(10**6, SECONDS_FROM_1601_TO_1970),
    "windows epoch": format_epoch_csv(10**7, SECONDS_FROM_1601_TO_1970),
    **{time_format: format_csv(format_event_times(time_format)) for time_format in TIME_FORMATS},
    "utc offsets": format_csv(format_event_times("%Y-%m-%dT%H:%M:%S%z", utc_offset_hours=-7)),
    "date and time columns": format_csv(
        [(user, *local_time.split(), item) for user, local_time, item in format_event_times("%m/%d/%Y %H:%M:%S")],
        ["user", "Date", "Time", "app"],
    ),
    "json lines": format_json_lines(SAMPLE_OBJECTS),
    "json array": json.dumps(SAMPLE_OBJECTS, indent=2),
    "nested json array": json.dumps({"meta": {"tags": [{"a": 1}]}, "data": {"rows": SAMPLE_OBJECTS}}),
    "parquet": serialize_parquet(pl.DataFrame(SAMPLE_OBJECTS)),
    "parquet with datetimes": serialize_parquet(
        pl.DataFrame(SAMPLE_OBJECTS).with_columns(
            pl.from_epoch("ts").dt.replace_time_zone("UTC").dt.convert_time_zone("Asia/Tokyo")
        )
    ),
}


@pytest.mark.parametrize("format_name", CONTENT_BY_FORMAT)
def test_every_format_yields_the_same_events(format_name):
    assert get_event_tuples(read_dataset_content(CONTENT_BY_FORMAT[format_name])) == SAMPLE_EVENTS


@pytest.mark.parametrize(
    ("content", "error_pattern"),
    [
        ("", "empty"),
        ("user,ts,item\n", "no rows"),
        ("user,ts,thing\nu,1558117710,a\n", "--item-column"),
        ("user,ts,item\nu,01/02/2020 10:00,a\n", "--day-first or --month-first"),
        ("user,ts,item\nu,13/02/2020 10:00,a\nu,02/13/2020 10:00,a\n", "--day-first or --month-first"),
        ("user,ts,item\nu,soon,a\nu,later,b\nu,1558117710,c\n", "2 of 3 rows are unusable.*Line 2.*soon"),
        ("user,ts,item\nu,1.55812E+09,a\n", "1.55812E"),
        ('user,ts,item\nu,1558117710,"a"\nu,1558117711,"b\nu,1558117712,c\n', "line 3 has a quote"),
        (SAMPLE_CSV.encode("cp1252"), "--encoding"),
        (SAMPLE_CSV.encode("utf-16"), "--encoding"),
        pytest.param(
            gzip.compress(format_csv(SAMPLE_EVENTS * 100).encode())[:-20], "can't be read", id="truncated gzip"
        ),
        (b"PK\x03\x04", "save it as CSV"),
        (b"SQLite format 3\0\x10\xff", "SQLite.*CSV"),
        ('<?xml version="1.0"?>\n<log a="1,2"/>', "XML"),
        ("<log><event>a</event></log>", "XML"),
        ("who,when,what\nu,soon,a\n", "--time-column.*--item-column"),
        ('{"type": "track", "anonymousId": "a", "timestamp": 1558117710, "event": "e"}', "--where 'type=track'"),
        ('{"type": "forget", "user": "u", "ts": 1558117710, "item": "a"}', "can't name an item"),
        ('{"a": [{"time": 1558117710, "app": "x"}], "b": [{"time": 1558117710, "app": "y"}]}', "--array: 'a', 'b'"),
        ("user,ts,item,tz_offset,timezone_offset\nu,1558117710,a,,480\n", "--offsets"),
        ('[{"user": "u"', "neither a JSON array"),
        ("just some words\nand more\n", "no columns"),
    ],
)
def test_unreadable_file_raises_error_that_names_the_cause(content, error_pattern):
    with pytest.raises(NextappError, match=error_pattern):
        read_dataset_content(content)


def test_encoding_setting_decodes_utf16():
    assert get_event_tuples(read_dataset_content(SAMPLE_CSV.encode("utf-16"), encoding="utf-16")) == SAMPLE_EVENTS


def test_json_field_that_first_appears_in_a_later_chunk_is_read(monkeypatch):
    monkeypatch.setattr(readers, "_CHUNK_OBJECTS", 2)
    records = [{"device_id": "d", "time": SAMPLE_TIMESTAMP + index, "screen": "a"} for index in range(5)]
    records[4] |= {"user_id": "u", "lat": 1.5, "lon": 2.5}
    messages = get_messages(read_dataset_content(format_json_lines(records)))
    assert [(message.user, message.lat) for message in messages] == [("d", None)] * 4 + [("u", 1.5)]


@pytest.mark.parametrize("prefix", ["user,ts,item\nu,1,", '{"user": "', '[{"user": "'])
def test_line_over_the_size_limit_raises(prefix, monkeypatch):
    monkeypatch.setattr(readers, "_MAX_JSON_LINE_BYTES", 2**21)
    monkeypatch.setattr(csv_reader, "MAX_ROW_BYTES", 2**21)
    with pytest.raises(NextappError, match="a line of over 2 MB"):
        read_dataset_content(gzip.compress(prefix.encode() + b"a" * 2**22))


def test_each_file_in_a_directory_has_its_own_date_format_and_user_id():
    Path("logs/deep").mkdir(parents=True)
    Path("logs/ann.csv").write_text("time,app\n13/01/2020 10:00,a\n02/01/2020 10:00,b\n")
    Path("logs/deep/bo.tsv").write_text("time\tapp\n01/03/2020 10:00\tc\n01/14/2020 10:00\td\n")
    Path("logs/notes.md").write_text("not a log")
    user_items = [(user, item) for user, _, item in get_event_tuples(read_dataset_path("logs"))]
    assert user_items == [("ann", "b"), ("deep/bo", "c"), ("ann", "a"), ("deep/bo", "d")]


@pytest.mark.parametrize(
    ("arguments", "expected_output"),
    [(["inspect", "-"], b"2019-05-17T18:28:30"), (["serve", "--input", "-"], b"1558117710")],
    ids=["inspect", "serve"],
)
def test_standard_input_is_independent_of_system_timezone_and_locale(arguments, expected_output):
    environment = os.environ | {"TZ": "Asia/Tokyo", "LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    content = gzip.compress(format_csv(format_event_times("%d %B %Y %H:%M:%S")).encode())
    result = subprocess.run(
        [*NEXTAPP_COMMAND, *arguments], input=content, env=environment, capture_output=True, check=True
    )
    assert expected_output in result.stdout
