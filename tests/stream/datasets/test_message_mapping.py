"""Mapping of input records to event ids, devices, timestamps, aliases and signals."""

import json

import pytest
from nextapp.stream.datasets.dataset import read_dataset
from nextapp.stream.datasets.record_mapper import RecordMapper
from nextapp.stream.settings import EngineSettings, InputSettings
from nextapp.stream.wire.decoder import MessageDecoder
from nextapp.stream.wire.messages import InvalidRecordError
from support.engine_scenarios import make_alias, make_signal
from support.engines import BASE_TIMESTAMP, make_event

pytestmark = pytest.mark.bounds_checked

UNSET_CLOCK_RECORD = b'{"user": "u", "ts": 77, "item": "a"}'


def map_records(records, **input_settings):
    mapper = RecordMapper(InputSettings(**input_settings), EngineSettings())
    mapped_records = mapper.map_records([json.dumps(record).encode() for record in records])
    return [mapped_record.result for mapped_record in mapped_records]


def test_decoder_and_mapper_replace_an_unset_clock_with_the_record_timestamp():
    decoder = MessageDecoder(EngineSettings())
    mapper = RecordMapper(InputSettings(), EngineSettings())
    decoded_message = decoder.decode(UNSET_CLOCK_RECORD, BASE_TIMESTAMP)
    mapped_message = mapper.map_records([UNSET_CLOCK_RECORD], [BASE_TIMESTAMP])[0].result
    for message in decoded_message, mapped_message:
        assert (message.ts, message.id) == (BASE_TIMESTAMP, "77")
    assert decoder.dropped_field_counts == mapper.dropped_field_counts == {"ts": 1}


def test_unset_clock_without_a_record_timestamp_is_invalid():
    mapper = RecordMapper(InputSettings(), EngineSettings())
    assert isinstance(mapper.map_records([UNSET_CLOCK_RECORD])[0].result, InvalidRecordError)


@pytest.mark.parametrize(
    "record",
    [
        {
            "type": "screen",
            "userId": "u",
            "messageId": "m",
            "timestamp": BASE_TIMESTAMP,
            "name": "a",
            "context": {"device": {"id": "d"}},
        },
        {
            "user_id": "u",
            "device_id": "d",
            "insert_id": "m",
            "time": BASE_TIMESTAMP,
            "event_type": "a",
            "event_properties": {},
        },
        {
            "event": "a",
            "properties": {"distinct_id": "u", "$device_id": "d", "$insert_id": "m", "time": BASE_TIMESTAMP},
        },
        {"e": "se", "se_ac": "a", "uid": "u", "duid": "d", "eid": "m", "dtm": BASE_TIMESTAMP},
        {"user": "u", "device": "d", "id": "m", "ts": BASE_TIMESTAMP, "item": "a"},
    ],
)
def test_vendor_event_ids_and_devices_are_mapped(record):
    (message,) = map_records([record])
    assert (message.user, message.item, message.id, message.device) == ("u", "a", "m", "d")


@pytest.mark.parametrize(
    "record",
    [
        {"type": "identify", "userId": "u", "anonymousId": "anon", "timestamp": BASE_TIMESTAMP},
        {"type": "alias", "userId": "u", "previousId": "anon", "timestamp": BASE_TIMESTAMP, "messageId": "m"},
        {"event_type": "$identify", "user_id": "u", "device_id": "anon", "time": BASE_TIMESTAMP, "api_key": "k"},
        {
            "event": "$identify",
            "properties": {"distinct_id": "u", "$anon_id": "anon", "$identified_id": "u", "time": BASE_TIMESTAMP},
        },
        {"event": "$create_alias", "properties": {"distinct_id": "anon", "alias": "u", "time": BASE_TIMESTAMP}},
        {"type": "alias", "user": "anon", "to": "u", "ts": BASE_TIMESTAMP},
    ],
)
def test_vendor_identify_calls_are_mapped_to_aliases(record):
    assert map_records([record]) == [make_alias("anon", "u", 0)]


def test_preset_patterns_map_rows_to_signals(tmp_path):
    app_names = ["Notification posted (Mail (work))", "Screen on (unlocked)", "Maps"]
    rows = [f"{app_name},2027-01-02,08:00:0{second},0:00:00\n" for second, app_name in enumerate(app_names)]
    log_path = tmp_path / "usage.csv"
    log_path.write_text("App name,Date,Time,Duration\n" + "".join(rows))
    (messages,) = read_dataset([log_path], InputSettings(), EngineSettings()).iter_messages()
    assert [(message.type, message.name, message.item) for message in messages] == [
        ("signal", "Notification posted", "Mail (work)"),
        ("signal", "Screen on (unlocked)", ""),
        ("event", None, "Maps"),
    ]


def test_signal_where_maps_matching_records_to_signals():
    records = [
        {"uid": "u", "time": BASE_TIMESTAMP, "app": "chat", "kind": action} for action in ("push", "open", "other")
    ]
    messages = map_records(records, signal_where=("kind=push",), where=("kind=open",))
    assert messages == [make_signal("u", 0, "push", "chat"), make_event("u", 0, "chat"), None]
