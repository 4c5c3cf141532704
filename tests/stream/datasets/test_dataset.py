"""`Dataset`: its events, its columnar batches and its statistics of rejected rows."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from nextapp.stream.datasets import csv_reader
from nextapp.stream.engine import MessageBatch
from support.dataset_files import format_json_lines
from support.logs import DEFAULT_HEADER, SAMPLE_TIMESTAMP, format_csv, get_messages, read_dataset_content


@pytest.mark.parametrize("event_types", [("event", "event"), ("event", ""), ("", "")])
def test_events_include_rows_with_explicit_and_default_type(event_types):
    rows = [
        ("u", SAMPLE_TIMESTAMP, "", "signal", "unlock"),
        ("u", SAMPLE_TIMESTAMP + 1, "mail", event_types[0], ""),
        ("u", SAMPLE_TIMESTAMP + 2, "maps", event_types[1], ""),
    ]
    dataset = read_dataset_content(format_csv(rows, [*DEFAULT_HEADER, "type", "name"]))
    assert dataset.events["item"].to_list() == ["mail", "maps"]


@pytest.mark.parametrize(
    ("chunk_characters", "item", "valid_row_count"),
    [(10, "a" * 200, 5300), (1 << 24, "a", 100_000)],
    ids=["small", "large"],
)
def test_rejected_rows_have_physical_line_numbers_for_any_chunk_size(
    chunk_characters, item, valid_row_count, monkeypatch
):
    monkeypatch.setattr(csv_reader, "_CHUNK_CHARACTERS", chunk_characters)
    valid_rows = f"u,{SAMPLE_TIMESTAMP},{item}\n" * valid_row_count
    multiline_row = f'u,{SAMPLE_TIMESTAMP},"two\nlines"\n'
    invalid_rows = f"u,0,a\n,{SAMPLE_TIMESTAMP},a\nu,{SAMPLE_TIMESTAMP},a,b\n"
    dataset = read_dataset_content(f"title\nuser,ts,item\n{valid_rows}{multiline_row}\n{invalid_rows}")

    statistics = dataset.read_statistics
    first_invalid_line = valid_row_count + 6
    assert [(row.line, row.problem.split(":")[0]) for row in statistics.rejected_examples] == [
        (first_invalid_line, "bad_time"),
        (first_invalid_line + 1, "missing"),
        (first_invalid_line + 2, "invalid"),
    ]
    assert statistics.row_count == len(dataset) + 3


def test_invalid_context_rejects_exactly_the_rows_that_contain_it():
    contexts = [{"a": "b"}, {"a": {"b": 1}}, None, {"a": {"b": 1}}, {"a": "b"}]
    records = [
        {"user": "u", "ts": SAMPLE_TIMESTAMP + index, "item": "a", "context": context}
        for index, context in enumerate(contexts)
    ]
    dataset = read_dataset_content(format_json_lines(records), "log.jsonl")
    assert [row.line for row in dataset.read_statistics.rejected_examples] == [2, 4]
    assert len(dataset) == 3


def test_invalid_optional_field_is_dropped_and_its_row_is_retained():
    optional_values = [
        ("1,011.5", 1, 2, "UTC"),
        ("1,011", 91, 2, "Etc/Unknown"),
        ("NaN", 1, "", ""),
        ("0:01:02", "NA", "NA", "NA"),
    ]
    rows = [("u", SAMPLE_TIMESTAMP + index, "a", *values) for index, values in enumerate(optional_values)]
    dataset = read_dataset_content(format_csv(rows, [*DEFAULT_HEADER, "duration", "lat", "lon", "tz"]))
    assert [(message.duration, message.lat, message.utc_offset) for message in get_messages(dataset)] == [
        (1011.5, 1, 0),
        (None, None, None),
        (None, None, None),
        (62, None, None),
    ]
    assert dataset.read_statistics.dropped_field_counts == {"duration": 2, "place": 2, "timezone": 1}
    assert dataset.read_statistics.rejected_count == 0


def sample_nullable(*values):
    return st.sampled_from([None, *values])


OPTIONAL_FIELDS = st.fixed_dictionaries(
    {
        "type": sample_nullable("event", "event", "query"),
        "session": sample_nullable("s", "t", 0),
        "duration": sample_nullable(0, 2.5, 10**6),
        "context": sample_nullable({}, {"a": 1}, {"a": "1", "b": None}, {"wifi": "own"}, "text"),
        "wifi": sample_nullable("home", "work"),
        "place": sample_nullable({"lat": 1.5, "lon": -0.0}),
    }
)


@given(st.lists(OPTIONAL_FIELDS, min_size=1, max_size=12), st.integers(1, 12))
def test_batches_match_messages_for_any_batch_size(fields_by_row, batch_size):
    records = [
        {"user": "u", "ts": SAMPLE_TIMESTAMP + index, "item": "a", **fields, **(fields["place"] or {})}
        for index, fields in enumerate(fields_by_row)
    ]
    dataset = read_dataset_content(format_json_lines(records), "log.jsonl", context="wifi")
    messages = get_messages(dataset)
    actual = MessageBatch.concatenate(list(dataset.iter_batches(batch_size)))
    expected = MessageBatch.from_messages(messages)
    assert actual.users == expected.users
    assert actual.items == expected.items
    assert actual.rows.tobytes() == expected.rows.tobytes()
    for index, message in enumerate(messages):
        assert getattr(actual.get_extended_message(index), "context", None) == message.context
