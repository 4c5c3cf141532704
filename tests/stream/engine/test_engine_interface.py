"""The read-only methods of `Engine`: batched queries, statistics and user lookups."""

import dataclasses

import pytest
from nextapp.stream.engine import Engine, MessageBatch, Outcome, QueryOptions
from nextapp.stream.settings import EngineSettings
from nextapp.stream.wire.messages import Message

START_TIMESTAMP = 1e9
ITEMS = ("mail", "maps", "chat")


def create_events(user_id, start_timestamp=START_TIMESTAMP):
    events = [Message("event", user_id, start_timestamp + 60 * index, item) for index, item in enumerate(ITEMS)]
    return MessageBatch.from_messages(events)


def create_queries(*user_ids):
    return MessageBatch.from_messages([Message("query", user_id, START_TIMESTAMP + 600) for user_id in user_ids])


@pytest.fixture
def engine():
    engine = Engine(EngineSettings(models=("recent",)))
    engine.learn_batch(create_events("alice"))
    return engine


def test_predict_batch_applies_each_query_its_own_options(engine):
    options = [QueryOptions(k=1), QueryOptions(), QueryOptions(k=2, explain=True)]
    first, unknown, explained = engine.predict_batch(create_queries("alice", "bob", "alice"), options)
    assert (len(first.items), first.known, first.why) == (1, True, None)
    assert (unknown.items, unknown.known) == ([], False)
    assert explained.items[:1] == first.items
    assert explained.why == [["listed by recent"]] * 2


def test_predict_batch_rejects_a_wrong_number_of_options(engine):
    with pytest.raises(ValueError, match="expected options for 2 queries, got 1"):
        engine.predict_batch(create_queries("alice", "bob"), [QueryOptions()])


def test_predict_batch_changes_no_count_and_no_user_record(engine):
    records = engine.get_user_records(["alice", "bob"])
    engine.predict_batch(create_queries("alice", "bob"))
    assert engine.get_user_records(["alice", "bob"]) == records
    assert engine.get_counters().outcome_counts.sum() == len(ITEMS)


def test_stats_do_not_change_with_later_events(engine):
    stats = engine.get_stats()
    engine.learn_batch(create_events("bob", START_TIMESTAMP + 1000))
    assert (stats.user_count, stats.item_count, stats.outcome_counts[Outcome.LEARNED]) == (1, 3, 3)
    assert stats.rank_counts[0].sum() == stats.window_rank_counts[0].sum() == 2
    assert engine.get_stats().rank_counts[0].sum() == 4


def test_stats_are_read_only(engine):
    stats = engine.get_stats()
    with pytest.raises(dataclasses.FrozenInstanceError):
        stats.__setattr__("user_count", 0)
    with pytest.raises(ValueError, match="read-only"):
        stats.rank_counts[:] = 0


def test_user_lookups_are_the_same_in_memory_and_on_disk(engine):
    history = engine.get_user_history("alice")
    predictions = engine.get_current_predictions(["alice", "bob"])
    assert [event.item for event in history.events] == list(reversed(ITEMS))
    assert list(predictions) == ["alice"]

    engine.unload_users()
    assert engine.get_user_history("alice") == history
    assert engine.get_current_predictions(["alice", "bob"]) == predictions
    assert engine.find_user_ids("al", limit=5) == {"alice"}
    assert engine.get_user_history("bob") is None
    assert engine.get_active_user_ids(limit=10) == []
