"""Credentials in a rejected record are redacted before it is sent to the dead-letter topic."""

from types import SimpleNamespace

import pytest
from nextapp.stream.datasets.record_mapper import RecordMapper
from nextapp.stream.kafka.publisher import Publisher
from nextapp.stream.settings import EngineSettings, InputSettings


@pytest.mark.parametrize(
    "body",
    [
        b'{"api_key": "hunter2", "events": [{"event_type": "a"}]}',
        b'{"api_key":"hunter2", "events": [{"event_ty',
        b'{"body": "{\\"api_key\\": \\"hunter2\\"}", "user": {"writeKey": "hunter2"}}',
        b"api_key=hunter2&event=%5B%5D",
        b'[{"event": "a", "properties": {"token": "hunter2"}}, {"event": "b", "properties": {"token": "hunter2"}}]',
    ],
)
def test_api_key_is_redacted_in_dead_letters(body):
    dead_letters = []
    producer = SimpleNamespace(send=lambda *arguments: dead_letters.append(arguments[-1]))
    publisher = Publisher(producer, None)
    record = SimpleNamespace(value=body, size=len(body), key=None, offset=0)
    topic = SimpleNamespace(name="", partition_count=1)
    for _, error, fragment in RecordMapper(InputSettings(), EngineSettings()).map_records([body]):
        publisher.send_dead_letter(topic, "source", 0, record, error, fragment)
    assert dead_letters
    assert all(b"REMOVED" in dead_letter and b"hunter2" not in dead_letter for dead_letter in dead_letters)
