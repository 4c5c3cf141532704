"""Generates the malformed records that occur in production topics."""

import random
from collections.abc import Iterator, Sequence

import msgspec
from nextapp.stream.wire.messages import Message, encode_message
from nextapp.stream.wire.partitioner import get_user_partition

from .deployment import LocalDeployment

_INVALID_FIELD_VALUES = {
    "user": [None, "", [], {"a": 1}, 1.5, True, "u" * 300],
    "item": [None, "", ["a"], {}, 2.5, False, "i" * 5000],
    "ts": [None, "yesterday", "2027-13-45", [], True, "1e999"],
    "type": ["click", 7, "forget"],
    "context": [["text"], {"a": {"b": 1}}, {str(index): "x" for index in range(9)}],
    "session": [[], 1.5],
}


def generate_invalid_records(valid_message: Message, seed: int = 0) -> Iterator[bytes | None]:
    """Yield an infinite sequence of invalid record values, most of them derived from `valid_message`."""
    rng = random.Random(seed)
    encoded = encode_message(valid_message)
    unclosed = encoded[:-1]
    fields = msgspec.json.decode(encoded) | {"lat": 1.0, "lon": 2.0}
    while True:
        field = rng.choice(list(_INVALID_FIELD_VALUES))
        yield msgspec.json.encode(fields | {field: rng.choice(_INVALID_FIELD_VALUES[field])})

        truncated = encoded[: rng.randrange(len(encoded))]
        binary = b"\xff" + rng.randbytes(rng.randrange(200))
        invalid_json = unclosed + rng.choice([b',"item":NaN}', b',"item":"\xc3("}', b',"user":"\\ud800"}'])
        invalid_message = rng.choice(
            [b"null", b"[]", b"7", b'"text"', b"{}", encoded + encoded, b'{"type":"model","version":"../x"}']
        )
        yield rng.choice([truncated, None, binary, invalid_json, invalid_message])

        if rng.random() < 0.01:
            deeply_nested = unclosed + b',"x":' + b"[" * 30_000 + b"]" * 30_000 + b"}"
            oversized = unclosed + b" " * 200_000 + b"}"
            yield rng.choice([deeply_nested, oversized])


def send_with_invalid_records(deployment: LocalDeployment, messages: Sequence[Message], invalid_count: int) -> None:
    """Send the valid `messages`, with `invalid_count` invalid records distributed evenly among them."""
    rng = random.Random(0)
    invalid_values = generate_invalid_records(messages[0])

    def generate_records() -> Iterator[tuple[int, bytes | None, bytes | None]]:
        for index, message in enumerate(messages):
            partition = get_user_partition(message.user, deployment.partition_count)
            yield partition, message.user.encode(), encode_message(message)
            for _ in range(index * invalid_count // len(messages), (index + 1) * invalid_count // len(messages)):
                value = next(invalid_values)
                partition = rng.randrange(deployment.partition_count)
                key = rng.choice([None, b"\xfe"]) if value else b"key"
                yield partition, key, value

    deployment.send_raw_records(generate_records())


def read_predictions_by_user(deployment: LocalDeployment) -> dict[str, list[dict]]:
    """Return each user's predictions in order, with `source` set to None."""
    predictions: dict[str, list[dict]] = {}
    for _, record in deployment.read_records(deployment.kafka_settings.predictions_topic):
        prediction = msgspec.json.decode(record.value or b"")
        predictions.setdefault(prediction["user"], []).append(prediction | {"source": None})
    return predictions
