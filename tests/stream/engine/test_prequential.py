"""Prequential metrics: each event is evaluated against the prediction that preceded it."""

import numpy as np
import pytest
from nextapp.stream.engine.message_batch import Outcome
from nextapp.stream.metrics.accuracy import SPLIT_GROUP_MASKS, compute_diversity_metrics, compute_metrics
from support.engines import (
    create_engine,
    generate_mixed_messages,
    make_event,
    make_query,
    process_messages,
    train_engine,
)

pytestmark = pytest.mark.bounds_checked


def compute_published_ranks(messages, results):
    """Return the rank of each target in its user's latest published prediction, or 0 if it is absent."""
    items_by_user = {}
    ranks = []
    for message, (outcome, prediction) in zip(messages, results, strict=True):
        items = items_by_user.get(message.user)
        if outcome == Outcome.LEARNED and items is not None:
            ranks.append(items.index(message.item) + 1 if message.item in items else 0)
        replaces_prediction = items is not None and outcome != Outcome.FORGOTTEN and not message.exclude
        if outcome == Outcome.FORGET:
            items_by_user.pop(message.user, None)
        elif outcome == Outcome.LEARNED or replaces_prediction:
            items_by_user[message.user] = [item for item, _ in prediction]
    return ranks


def assert_metrics_match_ranks(rank_counts, ranks):
    metrics = compute_metrics(rank_counts)
    assert metrics["hr@5"] == pytest.approx(np.mean([0 < rank <= 5 for rank in ranks]))
    assert metrics["mrr@10"] == pytest.approx(np.mean([1 / rank if 0 < rank <= 10 else 0 for rank in ranks]))


def test_metrics_match_the_published_predictions():
    messages = generate_mixed_messages(2000)
    engine = create_engine(window=100)
    expected_ranks = compute_published_ranks(messages, process_messages(engine, messages))
    rank_counts = engine.get_counters().rank_counts
    assert_metrics_match_ranks(rank_counts[-1].sum(axis=0), expected_ranks)
    assert_metrics_match_ranks(engine.get_stats().window_rank_counts[-1], expected_ranks[-100:])
    assert set(rank_counts.sum(axis=(1, 2))) == {len(expected_ranks)}


def test_targets_are_counted_in_their_splits():
    events = [make_event("u", index, f"item {index}") for index in range(25)]
    engine = train_engine([*events, make_query("u", 5000), make_event("u", 5000, "item 24")], "recent")
    rank_counts = engine.get_counters().rank_counts
    assert {split: rank_counts[0, mask].sum() for split, mask in SPLIT_GROUP_MASKS.items()} == {
        "new": 19,
        "known": 6,
        "session_start": 1,
        "mid_session": 24,
        "repeat": 1,
        "switch": 24,
        "queried": 1,
        "published": 24,
    }


def test_coverage_and_popularity_match_a_worked_example():
    events = [make_event("u", seconds, item) for seconds, item in enumerate("aabac")]
    engine = train_engine(events, "recent", repeats="keep")
    # The evaluated rankings are [a], [a], [b, a] and [a, b].
    # The item counts at those times are {a: 1}, {a: 2}, {a: 2, b: 1} and {a: 3, b: 1}.
    expected_metrics = {"coverage@20": 2 / 3, "popularity@20": 2 / 6}
    assert compute_diversity_metrics([engine.get_stats()], 0) == pytest.approx(expected_metrics)
