"""The message decoder either rejects a record with a reason or returns a message that can be encoded again."""

import itertools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from nextapp.stream.settings import EngineSettings
from nextapp.stream.wire.decoder import MessageDecoder
from nextapp.stream.wire.messages import REJECTION_REASONS, InvalidRecordError, encode_message
from support.commands import generate_events
from support.invalid_records import generate_invalid_records

FIELD_NAMES = ["user", "ts", "item", "type", "timezone", "context", "id", "exclude", "session", "duration"]
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda children: st.lists(children) | st.dictionaries(st.text(), children),
    max_leaves=4,
)


def create_nested_arrays(depth):
    return "[" * depth + "]" * depth


def create_nested_objects(depth):
    return '{"a":' * depth + "1" + "}" * depth


def decode_with_extra_field(value_json):
    record = f'{{"user":"u","item":"a","ts":1600000000,"x":{value_json}}}'.encode()
    return MessageDecoder(EngineSettings()).decode(record)


def test_invalid_records_are_rejected_and_cover_every_decoder_reason():
    decoder = MessageDecoder(EngineSettings())
    (valid_event,) = generate_events(1)
    assert decoder.decode(encode_message(valid_event)) == valid_event

    reasons = set()
    for record in itertools.islice(generate_invalid_records(valid_event), 5000):
        with pytest.raises(InvalidRecordError) as raised:
            decoder.decode(record, record_timestamp=valid_event.ts)
        reasons.add(raised.value.reason)
    assert reasons == set(REJECTION_REASONS) - {"unkeyed", "misplaced", "limit_exceeded", "internal_error"}


@pytest.mark.parametrize("create_nested_json", [create_nested_arrays, create_nested_objects])
def test_nesting_limit_is_independent_of_the_stack_size(create_nested_json):
    assert decode_with_extra_field(create_nested_json(255)).item == "a"
    for depth in (256, 10_000):
        with pytest.raises(InvalidRecordError, match="nested over 256 deep"):
            decode_with_extra_field(create_nested_json(depth))


@pytest.mark.parametrize("value", ["[" * 999, [[]] * 999], ids=["string", "siblings"])
def test_brackets_that_do_not_nest_are_not_counted(value):
    assert decode_with_extra_field(json.dumps(value)).item == "a"


@given(st.dictionaries(st.sampled_from(FIELD_NAMES), JSON_VALUES, max_size=3))
def test_arbitrary_json_is_rejected_or_round_trips(fields):
    decoder = MessageDecoder(EngineSettings())
    try:
        message = decoder.decode(json.dumps({"user": "u", "ts": 1.6e9, "item": "a"} | fields).encode())
    except InvalidRecordError:
        return
    assert decoder.decode(encode_message(message)).ts == message.ts
