"""`RecordMapper` maps each record independently of the others, and never raises on a record."""

import json

from hypothesis import given, settings
from hypothesis import strategies as st
from nextapp.stream.datasets.record_mapper import RecordMapper
from nextapp.stream.settings import EngineSettings, InputSettings

PING = b'{"ping": 1}'
ANONYMOUS_EVENT = b'{"anonymous_id": "d", "timestamp": 1558117710, "screen": "a"}'
IDENTIFIED_EVENT = (
    b'{"anonymous_id": "d", "user_id": "u", "timestamp": 1558117711, "screen": "b", "lat": 1, "lon": 2, "tz": 2}'
)
AMBIGUOUS_DATE_EVENT = b'{"user_id": "u", "timestamp": "01/02/2026 10:00", "screen": "c"}'
DAY_FIRST_EVENT = b'{"user_id": "u", "timestamp": "13/02/2026 10:00", "screen": "c"}'
TRACK_CALL = b'{"type": "track", "anonymousId": "d", "event": "e"}'
JSON_OBJECT_RECORDS = [PING, ANONYMOUS_EVENT, IDENTIFIED_EVENT, AMBIGUOUS_DATE_EVENT, DAY_FIRST_EVENT, TRACK_CALL]
MALFORMED_RECORDS = [
    b"[]",
    b"[1, {}]",
    b"",
    None,
    b"\xff",
    b'{"batch": [null]}',
    b'{"": {"": 1}, "^.*$": 2, "\\u0000line": 1}',
]

FIELD_NAMES = st.sampled_from(
    [
        "user",
        "ts",
        "item",
        "type",
        "user_id",
        "time",
        "event",
        "properties",
        "batch",
        "events",
        "data",
        "context",
        "e",
        "lat",
        "tz",
        "1",
    ]
)
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4) | st.just(1558117710),
    lambda children: st.lists(children, max_size=2) | st.dictionaries(FIELD_NAMES, children, max_size=6),
)


def map_to_outcomes(records):
    """Return a list for each of `records`, of its messages, its rejection reasons, and None for a filtered event."""
    outcomes = [[] for _ in records]
    for record_index, result, _ in RecordMapper(InputSettings(), EngineSettings()).map_records(records):
        outcomes[record_index].append(getattr(result, "reason", result))
    return outcomes


@given(st.lists(st.sampled_from(JSON_OBJECT_RECORDS + MALFORMED_RECORDS), max_size=8))
def test_outcome_of_a_record_is_independent_of_its_batch(records):
    assert map_to_outcomes(records) == [map_to_outcomes([record])[0] for record in records]


def test_records_with_different_schemas_are_mapped_in_one_batch():
    first_outcomes = [outcomes[0] for outcomes in map_to_outcomes(JSON_OBJECT_RECORDS)]
    outcome_by_record = dict(zip(JSON_OBJECT_RECORDS, first_outcomes, strict=True))
    assert outcome_by_record[PING] == "missing"
    assert outcome_by_record[ANONYMOUS_EVENT].user == "d"
    assert outcome_by_record[AMBIGUOUS_DATE_EVENT] == "bad_time"
    assert outcome_by_record[DAY_FIRST_EVENT].item == "c"
    assert outcome_by_record[TRACK_CALL] is None
    message = outcome_by_record[IDENTIFIED_EVENT]
    assert (message.user, message.lat, message.utc_offset) == ("u", 1, 7200)


@settings(max_examples=300)
@given(JSON_VALUES, st.sampled_from(["", "segment", "ga4", "mixpanel", "snowplow-tracker"]))
def test_any_json_value_has_an_outcome(value, preset):
    mapper = RecordMapper(InputSettings(preset=preset, context=("data.1",)), EngineSettings())
    assert {record_index for record_index, _, _ in mapper.map_records([json.dumps(value).encode()])} == {0}
