"""Alias messages, which merge one user into another."""

import pytest
from nextapp.stream.engine import MessageBatch
from nextapp.stream.engine.partitioned import PartitionedEngine
from support.engine_scenarios import get_compacted_records, make_alias
from support.engines import (
    BASE_TIMESTAMP,
    create_engine,
    get_rankings,
    get_user_data,
    make_event,
    make_forget,
    train_engine,
)


def process_and_get_predictions(partitioned_engine, messages):
    """Process `messages`, and return the current predictions of "anon", "guest" and "u" from all partitions."""
    partitioned_engine.submit_batch(MessageBatch.from_messages(messages))
    partitioned_engine.wait_for_pending()
    predictions = {}
    for engine in partitioned_engine.engines:
        predictions.update(engine.get_current_predictions(["anon", "guest", "u"]))
    return predictions


@pytest.mark.parametrize("partition_count", [1, 5])
def test_alias_transfers_history_and_forget_covers_the_old_user_id(partition_count):
    partitioned_engine = PartitionedEngine([create_engine() for _ in range(partition_count)], "")
    history = [make_event("anon", index * 9, "abc"[index % 3], lat=48.0, lon=11.0) for index in range(30)]
    aliases = [make_alias("anon", "guest", 300), make_alias("guest", "u", 301), make_alias("anon", "u", 302)]

    predictions = process_and_get_predictions(partitioned_engine, history + aliases)
    assert {user_id: prediction.items[0] for user_id, prediction in predictions.items()} == {"u": "a"}
    assert sum(engine.get_counters().rank_counts[0].sum() for engine in partitioned_engine.engines) == 29

    assert process_and_get_predictions(partitioned_engine, [make_forget("u", 400), *history]) == {}


def test_alias_to_active_user_is_learned_without_replacing_the_current_prediction():
    history = [make_event("anon", index, "abc"[index % 3]) for index in range(30)]
    engine = train_engine([*history, make_event("u", 900, "x"), make_event("u", 901, "y")])

    tombstone, (user_id, prediction) = get_compacted_records(engine, [make_alias("anon", "u", 902)])

    assert tombstone == ("anon", None)
    assert (user_id, prediction["ts"]) == ("u", BASE_TIMESTAMP + 901)
    assert get_rankings(engine, [make_event("u", 903, "a")])[0][0] == "b"
    assert get_user_data(engine, "u")["aliases"] == ["anon"]


def test_alias_to_deleted_user_restores_no_data():
    event = make_event("anon", 0, "a")
    engine = train_engine([event, make_forget("u", 9), make_alias("anon", "u", 5), event])
    assert engine.user_count == 0
