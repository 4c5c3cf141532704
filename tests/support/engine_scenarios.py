"""Factories for control messages, and helpers that query and inspect an engine."""

import json

from nextapp.stream.engine import MessageBatch, QueryOptions
from nextapp.stream.engine.sessions.state import CORRECTIONS
from nextapp.stream.serving.prediction_encoder import encode_predictions
from nextapp.stream.wire.messages import Message

from .engines import (
    BASE_TIMESTAMP,
    create_engine,
    load_checkpoint,
    make_event,
    make_query,
    process_messages,
    serialize_engine,
)


def make_alias(old_user_id, new_user_id, seconds):
    return Message("alias", old_user_id, float(BASE_TIMESTAMP + seconds), to=new_user_id)


def make_impression(user_id, seconds, items, variant=None, surface="row"):
    timestamp = float(BASE_TIMESTAMP + seconds)
    return Message("shown", user_id, timestamp, items=list(items), surface=surface, variant=variant)


def make_signal(user_id, seconds, name, item="", **fields):
    return Message("signal", user_id, float(BASE_TIMESTAMP + seconds), item, name=name, **fields)


def make_rename(item, new_name):
    return Message("rename", item=item, to=new_name)


def make_withdraw(item):
    return Message("withdraw", item=item)


def make_restore(item):
    return Message("restore", item=item)


def make_cyclic_events(items, start_seconds, event_count, **fields):
    """Return `event_count` events of user "u", 10 seconds apart, that cycle through `items`."""
    return [
        make_event("u", start_seconds + index * 10, items[index % len(items)], **fields) for index in range(event_count)
    ]


def get_outcome_names(engine, messages, batch_size=4096):
    """Process `messages`, and return the lowercase name of each one's outcome."""
    return [outcome.name.lower() for outcome, _ in process_messages(engine, messages, batch_size)]


def get_correction_counts(engine):
    """Return the engine's nonzero correction counts by name."""
    counts = engine.get_counters().correction_counts.tolist()
    return {name: count for name, count in zip(CORRECTIONS, counts, strict=True) if count}


def predict_for_user(engine, user_id, seconds, k=10, explain=False, **fields):
    """Return the `QueryResult` of one read-only query, which has the message fields `fields`."""
    queries = MessageBatch.from_messages([make_query(user_id, seconds, **fields)])
    return engine.predict_batch(queries, [QueryOptions(k, explain)])[0]


def get_compacted_records(engine, messages):
    """Process `messages`, and return the (user id, prediction) records for a compacted topic. A tombstone is None."""
    batch = MessageBatch.from_messages(messages)
    records = []
    for result in engine.process_batch(batch):
        encoded_records = encode_predictions(engine, batch, result, 0, range(len(messages)), is_compacted_output=True)
        records += [(user_id, value and json.loads(value)) for user_id, _, value in encoded_records]
    return records


def copy_via_checkpoint(engine, **settings):
    """Return a new engine with `settings`, restored from a checkpoint of `engine`."""
    return load_checkpoint(serialize_engine(engine)).restore(create_engine(**settings))
