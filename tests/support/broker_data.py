"""Input events and topic readers shared by the tests that run on a Kafka broker."""

import json

from nextapp.stream.wire.messages import Message

from .commands import generate_events


def generate_basic_events(event_count, user_count):
    """Return simulated events that have only a user, a timestamp and an item."""
    events = generate_events(event_count, user_count=user_count)
    return [Message("event", event.user, event.ts, event.item) for event in events]


def read_json_values(deployment, topic_name):
    """Return the decoded value of every record in the topic `topic_name`."""
    return [json.loads(record.value) for _, record in deployment.read_records(topic_name)]
