"""`nextapp ingest` on topics whose records use the Schema Registry wire format."""

import json
import time
from datetime import UTC, datetime

import pytest
from support.broker_data import read_json_values
from support.commands import parametrize_kafka_clients
from support.registry import MockSchemaRegistry

EVENT_TIME = datetime(2027, 1, 2, 8, tzinfo=UTC)
INGEST_FLAGS = ("--user-column", "who.id", "--time-column", "sent_at", "--item-column", "app_name", "--delay", 0)


@pytest.fixture
def registry():
    with MockSchemaRegistry().serve_in_background() as registry:
        yield registry


@pytest.fixture
def deployment(create_deployment):
    return create_deployment()


@pytest.fixture
def source_topic(deployment):
    return f"source-{deployment.kafka_settings.group}"


@pytest.fixture
def ingest_group(deployment):
    return f"{deployment.kafka_settings.group}-ingest"


def make_record(item, user_id="7", sent_at=EVENT_TIME):
    return {"who": {"id": user_id}, "sent_at": sent_at, "app_name": item}


def make_json_record(item):
    return make_record(item, sent_at=int(EVENT_TIME.timestamp() * 1000))


def send_values(deployment, topic_name, values):
    deployment.send_raw_records([(0, None, value) for value in values], topic_name, 1)


@parametrize_kafka_clients
def test_every_format_is_decoded_after_a_registry_outage(deployment, source_topic, ingest_group, registry):
    settings = deployment.kafka_settings
    avro_value = registry.serialize_avro(make_record("avro"))
    connect_envelope = {"schema": {"type": "struct", "fields": []}, "payload": make_json_record("connect")}
    values = [
        json.dumps(connect_envelope).encode(),
        avro_value,
        b"\0\0\0\0\x63unknown",  # An unregistered schema id.
        avro_value[:-2],
        registry.serialize_avro(make_record("large") | {"phone": bytes(70_000)}),
        registry.serialize_protobuf(make_record("protobuf", 7)),
        registry.serialize_json(make_json_record("json")),
    ]
    send_values(deployment, source_topic, values)

    # During the outage, the service retries and commits nothing after the first record.
    registry.required_credentials = "key:hunter2"
    registry.forced_response = (503, b"")
    registry.request_count = 0
    registry_url = registry.url.replace("//", "//key:hunter2@")
    ingester = deployment.start_service(
        "ingest", "--from", source_topic, *INGEST_FLAGS, "--schema-registry", registry_url
    )
    ingester.wait_until(
        lambda: registry.request_count > 1 and ingester.get_metric("nextapp_ingest_lag", partition=0) == 6,
        "it retried the registry request",
    )
    send_values(deployment, source_topic, [avro_value])
    assert deployment.get_consumer_lag(ingest_group, source_topic) == 7

    # After the outage, every record is either ingested or rejected.
    registry.forced_response = None
    deployment.wait_until_consumed(ingester, ingest_group, source_topic)
    events = read_json_values(deployment, settings.events_topic)
    expected = [("7", EVENT_TIME.timestamp(), item) for item in ("connect", "avro", "protobuf", "json", "avro")]
    assert [(event["user"], event["ts"], event["item"]) for event in events] == expected
    rejections = read_json_values(deployment, settings.rejected_topic)
    assert [rejection["reason"] for rejection in rejections] == ["invalid", "invalid", "too_large"]
    ingester.wait_until(lambda: ingester.get_metric("nextapp_ingest_lag") == 0, "it had no lag")
    assert time.time() - ingester.get_metric("nextapp_kafka_contact_timestamp_seconds") < 60

    # A shutdown during a second outage leaves the undecoded record uncommitted.
    registry.forced_response = (503, b"")
    send_values(deployment, source_topic, [b"\0\0\0\0\x64" + avro_value[5:]])
    ingester.wait_until(lambda: ingester.output.count("Registry unavailable") == 2, "it logged the second outage")
    assert ingester.stop() == 0
    assert deployment.get_consumer_lag(ingest_group, source_topic) == 1
    assert "hunter2" not in ingester.output


def test_ingest_fails_without_a_registry_url_or_credentials(deployment, source_topic, ingest_group, registry, run_cli):
    send_values(deployment, source_topic, [registry.serialize_avro(make_record("mail"))] * 5)
    registry.required_credentials = "key:secret"
    command = ("ingest", *deployment.kafka_flags, "--from", source_topic)
    assert f"{source_topic} holds Schema Registry records: give --schema-registry" in run_cli(*command).error_line
    assert "HTTP 401" in run_cli(*command, "--schema-registry", registry.url).error_line
    assert deployment.get_consumer_lag(ingest_group, source_topic) == 5
    assert deployment.read_records(deployment.kafka_settings.rejected_topic) == []


def test_isolated_framed_record_in_a_json_topic_is_rejected(deployment, source_topic, ingest_group):
    json_value = json.dumps(make_json_record("mail")).encode()
    send_values(deployment, source_topic, [b"\0\0\0\0\1stray", json_value, b"\0"])
    ingester = deployment.start_service("ingest", "--from", source_topic, *INGEST_FLAGS)
    deployment.wait_until_consumed(ingester, ingest_group, source_topic)
    assert len(deployment.read_records(deployment.kafka_settings.events_topic)) == 1
    assert len(deployment.read_records(deployment.kafka_settings.rejected_topic)) == 2
