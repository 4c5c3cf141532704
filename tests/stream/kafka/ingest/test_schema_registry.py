"""`SchemaRegistryDecoder` and `RecordDeserializer`, against a mock registry on loopback and without a broker."""

import socket
import ssl
import subprocess
import sys
import uuid
from datetime import UTC, datetime
from decimal import Decimal
from types import SimpleNamespace

import pytest
from nextapp.stream.datasets.record_mapper import RecordMapper
from nextapp.stream.errors import NextappError
from nextapp.stream.kafka.ingest import schema_registry
from nextapp.stream.kafka.ingest.deserializer import RecordDeserializer
from nextapp.stream.kafka.ingest.schema_registry import SchemaRegistryDecoder
from nextapp.stream.settings import EngineSettings, InputSettings
from support.commands import require_dependencies
from support.registry import MockSchemaRegistry

EVENT_TIME = datetime(2027, 1, 2, 8, 0, 0, 250_000, UTC)
EVENT_FIELDS = {"who": {"id": "u"}, "sent_at": EVENT_TIME, "app_name": "mail"}
COLUMN_SETTINGS = {"user_column": ("who.id",), "time_column": ("sent_at",), "item_column": ("app_name",)}
# The magic byte, followed by the schema id 99, which no test registers.
UNKNOWN_SCHEMA_RECORD = b"\0\0\0\0\x63payload"
MAX_RECORD_BYTES = 2**20


@pytest.fixture
def registry():
    with MockSchemaRegistry().serve_in_background() as server:
        yield server


@pytest.fixture
def decoder(registry):
    return create_decoder(registry.url)


def create_decoder(url, credentials="", cafile=""):
    return SchemaRegistryDecoder(url, credentials, cafile)


def map_record(value, **input_settings):
    """Return the message or the error to which ingest maps the JSON record `value`."""
    mapper = RecordMapper(InputSettings(**COLUMN_SETTINGS, **input_settings), EngineSettings())
    ((_, result, _),) = mapper.map_records([value])
    return result


def deserialize_values(deserializer, values, first_offset=0):
    """Pass `values` to `deserializer` as records of partition 0, and return the offsets that it releases."""
    records = [SimpleNamespace(offset=offset, value=value) for offset, value in enumerate(values, first_offset)]
    return [result.record.offset for result in deserializer.deserialize_records(0, records)]


def test_avro_logical_types_unions_and_bytes_are_decoded(registry, decoder):
    event_id = uuid.UUID(int=7)
    typed_fields = {"event_id": event_id, "lat": Decimal("52.5200"), "lon": Decimal("-13.4"), "phone": b"\xff\0"}
    value = decoder.decode_to_json(registry.serialize_avro(EVENT_FIELDS | typed_fields))
    message = map_record(value, id_column=("event_id",), device_column=("phone",))
    assert (message.user, message.ts, message.item) == ("u", EVENT_TIME.timestamp(), "mail")
    assert (message.lat, message.lon) == (52.52, -13.4)
    assert message.id == str(event_id)
    assert message.device == "/wA="


def test_avro_union_of_schema_references_is_decoded(registry, decoder):
    assert decoder.decode_to_json(registry.serialize_avro({"id": "u"}, ["null", "shop.Who"])) == b'{"id":"u"}'


def test_protobuf_is_decoded_with_references_message_indexes_and_field_names(registry, decoder):
    user_id = 2**62 + 1
    value = decoder.decode_to_json(registry.serialize_protobuf(EVENT_FIELDS | {"who": {"id": user_id}}))
    message = map_record(value, where=("kind=OPEN",))
    assert (message.user, message.ts, message.item) == (str(user_id), EVENT_TIME.timestamp(), "mail")


def test_corrupt_records_and_unknown_schemas_are_rejected(registry, decoder):
    avro_value = registry.serialize_avro(EVENT_FIELDS)
    invalid_values = [
        avro_value[:-1],
        registry.serialize_protobuf(EVENT_FIELDS | {"who": {}})[:-1],
        registry.serialize_json({})[:-1],
        avro_value + b"x",
        UNKNOWN_SCHEMA_RECORD,
        b"\0\xff\xff\xff\xff",
    ]
    assert {decoder.decode_to_json(value).reason for value in invalid_values} == {"invalid"}


def test_unknown_schema_id_is_requested_once(registry, decoder):
    decoder.decode_to_json(registry.serialize_avro(EVENT_FIELDS))
    decoder.decode_to_json(UNKNOWN_SCHEMA_RECORD)
    request_count = registry.request_count
    assert "schema 99" in decoder.decode_to_json(UNKNOWN_SCHEMA_RECORD).detail
    assert registry.request_count == request_count


def test_oversized_record_is_rejected(registry, decoder):
    value = decoder.decode_to_json(registry.serialize_avro(EVENT_FIELDS | {"phone": bytes(70_000)}))
    assert map_record(value).reason == "too_large"


@pytest.mark.parametrize("status_code", [429, 500, 503])
def test_records_are_buffered_while_the_registry_returns_errors(registry, status_code, monkeypatch):
    monkeypatch.setattr(schema_registry, "_RETRY_BACKOFF_SECONDS", 0)
    deserializer = RecordDeserializer("t", create_decoder(registry.url), MAX_RECORD_BYTES)
    avro_value = registry.serialize_avro(EVENT_FIELDS)

    registry.forced_response = (status_code, b"<html>")
    assert deserialize_values(deserializer, [b"{}", avro_value, b"{}"]) == [0]
    assert deserializer.get_first_buffered_offset(0) == 1

    registry.forced_response = None
    assert deserialize_values(deserializer, [avro_value], first_offset=3) == [1, 2, 3]
    assert deserializer.get_first_buffered_offset(0) is None


@pytest.mark.parametrize("is_listening", [False, True], ids=["connection refused", "timeout"])
def test_unreachable_registry_defers_decoding(is_listening, monkeypatch):
    monkeypatch.setattr(schema_registry, "_REQUEST_TIMEOUT_SECONDS", 0.05)
    with socket.socket() as server_socket:
        server_socket.bind(("127.0.0.1", 0))
        if is_listening:
            server_socket.listen()
        _, port = server_socket.getsockname()
        assert create_decoder(f"http://127.0.0.1:{port}").decode_to_json(UNKNOWN_SCHEMA_RECORD) is None


def test_credentials_are_sent_from_the_setting_or_the_url(registry):
    value = registry.serialize_json({})
    registry.required_credentials = "key:hunter/2@"
    assert create_decoder(registry.url, credentials=registry.required_credentials).decode_to_json(value) == b"{}"
    assert create_decoder(registry.url.replace("//", "//key:hunter%2F2%40@")).decode_to_json(value) == b"{}"


@pytest.mark.parametrize("forced_response", [None, (403, {"error_code": 40301, "message": "Denied"})])
def test_access_denied_error_omits_the_password(registry, forced_response):
    value = registry.serialize_json({})
    registry.required_credentials = "key:hunter/2@"
    registry.forced_response = forced_response
    with pytest.raises(NextappError, match="denies access") as error_info:
        create_decoder(registry.url.replace("//", "//key:hunter3@")).decode_to_json(value)
    assert "hunter" not in str(error_info.value)


def test_private_ca_is_trusted_only_with_cafile():
    require_dependencies("openssl")
    command = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*command.split(), "-keyout", "key", "-out", "ca"], check=True, capture_output=True)
    ssl_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    ssl_context.load_cert_chain("ca", "key")
    registry = MockSchemaRegistry()
    https_url = registry.url.replace("http", "https")
    registry.socket = ssl_context.wrap_socket(registry.socket, server_side=True)
    registry.schemas.append({"schema": "{}", "schemaType": "JSON"})
    with registry.serve_in_background():
        assert create_decoder(https_url, cafile="ca").decode_to_json(b"\0\0\0\0\1{}") == b"{}"
        with pytest.raises(NextappError, match="--schema-registry-cafile"):
            create_decoder(https_url).decode_to_json(UNKNOWN_SCHEMA_RECORD)


@pytest.mark.parametrize(
    "forced_response", [None, (404, b"<html>"), (200, b"<html>"), (200, {}), (200, []), (200, b"")]
)
def test_url_that_is_not_a_registry_raises(registry, forced_response):
    registry.forced_response = forced_response
    with pytest.raises(NextappError, match="does not answer as a Schema Registry"):
        create_decoder(f"{registry.url}/wrong").decode_to_json(UNKNOWN_SCHEMA_RECORD)


def test_registry_without_the_topic_schemas_raises_before_any_rejection(decoder):
    deserializer = RecordDeserializer("clicks", decoder, MAX_RECORD_BYTES)
    assert deserialize_values(deserializer, [UNKNOWN_SCHEMA_RECORD] * 2) == []
    assert deserializer.get_first_buffered_offset(0) == 0
    with pytest.raises(NextappError, match=r"no record of clicks .* check --schema-registry"):
        deserialize_values(deserializer, [UNKNOWN_SCHEMA_RECORD], first_offset=2)


def test_framed_record_without_a_registry_is_buffered_until_json_follows():
    deserializer = RecordDeserializer("clicks", None, MAX_RECORD_BYTES)
    assert deserialize_values(deserializer, [b"\0stray", UNKNOWN_SCHEMA_RECORD, None]) == [0, 2]
    assert deserializer.get_first_buffered_offset(0) == 1
    assert deserialize_values(deserializer, [b"{}"], first_offset=3) == [1, 3]
    assert deserializer.get_first_buffered_offset(0) is None


def test_many_framed_records_are_released_if_json_follows_in_the_same_batch():
    deserializer = RecordDeserializer("clicks", None, MAX_RECORD_BYTES)
    assert deserialize_values(deserializer, [UNKNOWN_SCHEMA_RECORD] * 9 + [b"{}"]) == list(range(10))


def test_error_names_the_missing_registry_extra(registry, run_cli, monkeypatch):
    monkeypatch.setitem(sys.modules, schema_registry.__name__, None)
    assert "extra `registry`" in run_cli("ingest", "--from", "t", "--schema-registry", registry.url).error_line
