"""Records in the schema and payload envelope of Kafka Connect's JSON converter."""

import json
from datetime import UTC, datetime

import pytest
from nextapp.stream.datasets.record_mapper import RecordMapper
from nextapp.stream.settings import EngineSettings, InputSettings

EVENT_TIMESTAMP = datetime(2027, 1, 2, 8, 0, 0, 250_000, UTC).timestamp()
PAYLOAD = {"who": {"id": "AQA="}, "sent_at": int(EVENT_TIMESTAMP * 1000), "app_name": "mail", "day": 1}


def map_envelope(schema, payload, where=()):
    """Return the message or the error to which ingest maps an envelope of `schema` and `payload`."""
    input_settings = InputSettings(
        user_column=("who.id",), time_column=("sent_at",), item_column=("app_name",), where=where
    )
    record = json.dumps({"schema": schema, "payload": payload}).encode()
    ((_, result, _),) = RecordMapper(input_settings, EngineSettings()).map_records([record])
    return result


def make_logical_field(field_name, physical_type, logical_type, **parameters):
    return {
        "field": field_name,
        "type": physical_type,
        "name": f"org.apache.kafka.connect.data.{logical_type}",
        "parameters": parameters,
    }


def test_logical_types_are_decoded():
    fields = [
        {"field": "who", "type": "struct", "fields": [make_logical_field("id", "bytes", "Decimal", scale="0")]},
        make_logical_field("sent_at", "int64", "Timestamp"),
        make_logical_field("day", "int32", "Date"),
        make_logical_field("lat", "bytes", "Decimal", scale="2"),
        make_logical_field("lon", "bytes", "Decimal", scale="2"),
    ]
    payload = PAYLOAD | {"lat": "FIQ=", "lon": "/w=="}
    message = map_envelope({"type": "struct", "fields": fields}, payload, where=("day=1970-01-02",))
    assert (message.user, message.ts, message.item) == ("256", EVENT_TIMESTAMP, "mail")
    assert (message.lat, message.lon) == (52.52, -0.01)


@pytest.mark.parametrize(
    ("schema", "payload"), [(None, PAYLOAD), ({"type": "string"}, json.dumps(PAYLOAD))], ids=["null", "string"]
)
def test_payload_without_a_struct_schema_is_unwrapped(schema, payload):
    assert map_envelope(schema, payload).item == "mail"


def test_record_with_a_non_connect_schema_field_is_not_unwrapped():
    assert map_envelope("v1", PAYLOAD).reason == "missing"
