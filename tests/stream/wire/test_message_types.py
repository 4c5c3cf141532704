"""The table of message types, and adding a control message to it."""

import copy
import dataclasses
import json

import pytest
from nextapp.stream.engine.engine import Engine
from nextapp.stream.engine.handlers.dispatcher import load_handler
from nextapp.stream.engine.handlers.result import HandlerResult
from nextapp.stream.engine.message_batch import MessageBatch
from nextapp.stream.engine.partitioned import PartitionedEngine
from nextapp.stream.settings import EngineSettings
from nextapp.stream.wire.decoder import MessageDecoder
from nextapp.stream.wire.messages import (
    MESSAGE_TYPES,
    InvalidRecordError,
    Message,
    MessageType,
    Outcome,
    Routing,
    encode_message,
)
from nextapp.stream.wire.partitioner import get_user_partition
from nextapp.stream.wire.schema import Field, Schema, TimestampPolicy

SETTINGS = EngineSettings(models=("popular",))
TIMESTAMP = 1_800_000_000.0
BOOKMARK_TYPE = MessageType(
    name="bookmark",
    row_code=100,
    stored_code=100,
    schema=Schema(fields=(Field("item"), Field("name")), timestamp=TimestampPolicy.OPTIONAL),
    handler=f"{__name__}:handle_bookmark",
    outcome=Outcome.EDIT,
)
handled_messages = []


def handle_bookmark(processor, message):
    if message.name == "reserved":
        raise InvalidRecordError("invalid", "the bookmark name is reserved")
    handled_messages.append((processor.partition_id, message))
    return HandlerResult(changed_user_ids=[message.user])


@pytest.fixture
def register_type(monkeypatch):
    """Return `MESSAGE_TYPES.register`. Its effect is undone after the test."""
    for name, index in list(vars(MESSAGE_TYPES).items()):
        monkeypatch.setattr(MESSAGE_TYPES, name, copy.copy(index))
    handled_messages.clear()
    return MESSAGE_TYPES.register


def decode_fields(**fields):
    return MessageDecoder(SETTINGS).decode(json.dumps(fields).encode())


def test_registered_type_reaches_its_handler_between_events(register_type):
    register_type(BOOKMARK_TYPE)
    event = decode_fields(user="u1", item="mail", ts=TIMESTAMP)
    bookmark = decode_fields(type="bookmark", user="u1", item="maps", name="home", ts=TIMESTAMP)
    later_event = decode_fields(user="u1", item="chat", ts=TIMESTAMP + 1)

    results = Engine(SETTINGS).process_batch(MessageBatch.from_messages([event, bookmark, later_event]))

    assert [(result.outcomes.tolist(), list(result.changed_user_ids)) for result in results] == [
        ([Outcome.LEARNED], []),
        ([Outcome.EDIT], ["u1"]),
        ([Outcome.LEARNED], []),
    ]
    assert handled_messages == [(0, Message("bookmark", "u1", TIMESTAMP, "maps", name="home"))]


def test_registered_type_is_validated_by_its_schema(register_type):
    register_type(BOOKMARK_TYPE)
    with pytest.raises(InvalidRecordError, match="no name"):
        decode_fields(type="bookmark", user="u1", item="maps")


def test_registered_type_round_trips_through_encoder(register_type):
    register_type(BOOKMARK_TYPE)
    message = decode_fields(type="bookmark", user="u1", item="maps", name="home", ts=TIMESTAMP)
    assert MessageDecoder(SETTINGS).decode(encode_message(message)) == message


def test_handler_error_rejects_message(register_type):
    register_type(BOOKMARK_TYPE)
    batch = MessageBatch.from_messages([decode_fields(type="bookmark", user="u1", item="maps", name="reserved")])
    (result,) = Engine(SETTINGS).process_batch(batch)
    assert result.outcomes.tolist() == [Outcome.REJECTED]
    assert result.rejection.detail == "the bookmark name is reserved"


@pytest.mark.parametrize(
    ("routing", "user", "expected_partitions"),
    [(Routing.USER, "u1", [get_user_partition("u1", 3)]), (Routing.BROADCAST, None, [0, 1, 2])],
)
def test_registered_type_is_routed_by_its_entry(register_type, routing, user, expected_partitions):
    register_type(dataclasses.replace(BOOKMARK_TYPE, routing=routing))
    engines = PartitionedEngine([Engine(SETTINGS) for _ in range(3)], "murmur2")
    engines.submit_batch(
        MessageBatch.from_messages([decode_fields(type="bookmark", user=user, item="maps", name="home")])
    )
    engines.wait_for_pending()
    assert sorted(partition_id for partition_id, _ in handled_messages) == expected_partitions


@pytest.mark.parametrize("changes", [{"name": "forget"}, {"row_code": 0}])
def test_duplicate_name_or_row_code_is_rejected(register_type, changes):
    with pytest.raises(ValueError, match="already registered"):
        register_type(dataclasses.replace(BOOKMARK_TYPE, **changes))


def test_every_control_type_has_a_handler_and_an_outcome():
    control_types = [entry for entry in MESSAGE_TYPES.entries if entry.schema.timestamp is not TimestampPolicy.ACTIVITY]
    assert control_types
    for entry in control_types:
        assert callable(load_handler(entry.handler))
        assert entry.outcome is not None
        assert not entry.is_batched


def test_stored_codes_do_not_change():
    expected = {
        ("event", 0),
        ("query", 4),
        ("forget", 5),
        ("model", 6),
        ("folded", 7),
        ("shown", 8),
        ("alias", 9),
        ("folded", 10),
        ("rename", 11),
        ("withdraw", 11),
        ("restore", 11),
        ("signal", 12),
    }
    assert {(entry.name, entry.stored_code) for entry in MESSAGE_TYPES.entries} >= expected


def test_forwarded_flag_is_encoded_as_reserved_id():
    message = Message("forget", "u1", TIMESTAMP, is_forwarded=True)
    record = encode_message(message)
    assert json.loads(record) == {"type": "forget", "user": "u1", "ts": TIMESTAMP, "id": "passed on"}
    assert MessageDecoder(SETTINGS).decode(record) == message


def test_event_with_reserved_id_is_not_forwarded():
    assert not decode_fields(user="u1", item="mail", ts=TIMESTAMP, id="passed on").is_forwarded
