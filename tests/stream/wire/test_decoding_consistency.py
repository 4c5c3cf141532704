"""A record decodes to the same message in a worker, a file, ingest, a data frame and the Python API."""

import datetime
import json
import warnings

import msgspec
import polars as pl
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from nextapp.stream import NextappError, Predictor
from nextapp.stream.datasets.frames import read_dataset_from_frame
from nextapp.stream.datasets.record_mapper import RecordMapper
from nextapp.stream.engine import Engine
from nextapp.stream.settings import EngineSettings, InputSettings
from nextapp.stream.wire.decoder import MessageDecoder
from nextapp.stream.wire.messages import InvalidRecordError, Message, encode_message
from support.engines import process_messages
from support.logs import get_messages, read_dataset_content

TIME_FORMATS = [
    "%Y-%m-%dT%H:%M:%S.%f",
    "%Y-%m-%d %H:%M",
    "%Y%m%dT%H%M%SZ",
    "%Y-%m-%dT%H:%M:60Z",
    "%Y-%m-%d %H:%M:%S+05:30",
    "%d %b %Y %I:%M:%S %p",
    "%Y-%m-%d",
    "%Y%m%d%H%M",
    "%Y-%m-%d %H:%M:75",
    "%Y-%m-%dT%H:%M:%S,%f123-0800",
]
DATETIMES = st.one_of(
    st.datetimes(datetime.datetime(1969, 1, 1), datetime.datetime(2101, 1, 1)),
    # Daylight saving time starts in Europe/Berlin in this interval.
    st.datetimes(datetime.datetime(2026, 3, 29), datetime.datetime(2026, 3, 29, 4)),
)
TIME_VALUES = st.one_of(
    st.builds(datetime.datetime.strftime, DATETIMES, st.sampled_from(TIME_FORMATS)),
    st.builds(
        lambda value, ticks_per_second: value.replace(tzinfo=datetime.UTC).timestamp() * ticks_per_second,
        DATETIMES,
        st.sampled_from([1, 1e3, 1e6]),
    ),
    st.sampled_from([None, "soon", "", 0, -5, 1e30, 20270102, "1.55812E+09", float("nan")]),
)
ID_VALUES = st.sampled_from(
    ["a", "b", "a", "b", 7, 7.0, "7.0", 7.5, True, "", None, "x" * 257, "é" * 256, float("nan")]
)
RECORD_FIELDS = st.fixed_dictionaries(
    {"user": ID_VALUES, "ts": TIME_VALUES, "item": ID_VALUES},
    optional={
        "type": st.sampled_from(["event", "query", "forget", "click", None]),
        "timezone": st.sampled_from(["Europe/Berlin", "Australia/Lord_Howe", -300, "+1000", 5.5, "Etc/Unknown", ""]),
        "duration": st.sampled_from([2.5, 0, -1, "1,011.5", "long", float("nan"), 10**6]),
        "lat": st.sampled_from([1.5, 91, "2,5", float("nan"), None]),
        "lon": st.sampled_from([-2.25, "east"]),
        "session": st.sampled_from(["s", 1, 1.0, 1.5, ""]),
        "context": st.sampled_from([{"a": 1.0}, {"a": "1", "b": None}, "text", {"a": {"b": 1}}]),
    },
)
# Reading a file raises if most of its rows are invalid, so these outnumber the generated rows.
VALID_ROWS = [{"type": "event", "user": "a", "ts": 4e9 + index, "item": str(index % 3)} for index in range(7)]


def sort_messages(messages):
    return sorted(messages, key=lambda message: (message.ts, encode_message(message)))


def clear_forget_times(messages):
    return [msgspec.structs.replace(message, ts=0.0) if message.type == "forget" else message for message in messages]


def assert_file_matches(records, timezone, expected_messages, expected_reasons):
    dataset = read_dataset_content(b"\n".join(records), "log.jsonl", timezone=timezone)
    assert sorted(dataset.read_statistics.rejection_counts.elements()) == sorted(expected_reasons)
    messages = get_messages(dataset)
    if any(message.type == "forget" and not message.ts for message in expected_messages):
        # In a file, a forget without a time gets the latest time of the preceding rows.
        assert sort_messages(clear_forget_times(messages)) == sort_messages(clear_forget_times(expected_messages))
    else:
        assert sort_messages(messages) == sort_messages(expected_messages)


def assert_ingest_matches(records, engine_settings, expected_messages, expected_reasons):
    results = [result for _, result, _ in RecordMapper(InputSettings(), engine_settings).map_records(records)]
    produced_records = [encode_message(result) for result in results if isinstance(result, Message)]
    assert [MessageDecoder(engine_settings).decode(record) for record in produced_records] == expected_messages
    assert [result.reason for result in results if isinstance(result, InvalidRecordError)] == expected_reasons


def assert_frames_match(rows, engine_settings, expected_by_index):
    for index, row in enumerate(rows):
        try:
            messages = get_messages(read_dataset_from_frame(pl.DataFrame([row]), InputSettings(), engine_settings))
        except NextappError:
            messages = []
        expected_messages = [expected_by_index[index]] if index in expected_by_index else []
        # A table's `type` column is ignored if none of its values is a message type.
        assert messages == expected_messages or row.get("type") == "click"


def assert_predictor_matches(rows, engine_settings, expected_by_index):
    predictor = Predictor(timezone=engine_settings.timezone, models="ct")
    engine = Engine(engine_settings)
    for index, row in enumerate(rows):
        if row.get("type") not in (None, "event"):
            continue
        arguments = {name: value for name, value in row.items() if name != "type"}
        with warnings.catch_warnings(action="ignore"):
            if index not in expected_by_index:
                with pytest.raises(NextappError):
                    predictor.learn_one(**arguments)
                continue
            predictor.learn_one(**arguments)
        ((_, ranking),) = process_messages(engine, [expected_by_index[index]])
        assert predictor.predict(row["user"], k=20) == dict(ranking)


@settings(max_examples=200)
@example([{"user": "a", "ts": 1e9, "item": "a"}, {"user": "a", "ts": None, "item": None, "type": "forget"}], "")
@given(st.lists(RECORD_FIELDS, min_size=1, max_size=6), st.sampled_from(["", "America/New_York"]))
def test_every_input_path_matches_the_worker_decoder(generated_rows, timezone):
    engine_settings = EngineSettings(timezone=timezone, models=("ct",))
    rows = generated_rows + VALID_ROWS
    records = [json.dumps(row).encode() for row in rows]
    decoded = MessageDecoder(engine_settings).decode_batch((record, float("inf")) for record in records)
    expected_messages, record_indices, rejections = decoded
    expected_reasons = [error.reason for _, error in rejections]
    expected_by_index = dict(zip(record_indices, expected_messages, strict=True))

    assert_file_matches(records, timezone, expected_messages, expected_reasons)
    assert_ingest_matches(records, engine_settings, expected_messages, expected_reasons)
    assert_frames_match(generated_rows, engine_settings, expected_by_index)
    assert_predictor_matches(rows, engine_settings, expected_by_index)
