"""Evaluation of shown lists by surface and variant."""

import numpy as np
import pytest
from nextapp.stream.engine.message_batch import Outcome
from nextapp.stream.metrics.ab_test import compare_variants
from support.engine_scenarios import copy_via_checkpoint, make_impression
from support.engines import create_engine, make_event, process_messages, train_engine


@pytest.fixture
def messages():
    return [
        make_event("u", 0, "a"),
        make_impression("u", 1, "xy", "old"),
        make_impression("u", 2, "cb", "new"),
        make_impression("u", 2, "b", surface="bar"),
        make_event("u", 3, "b"),
        make_event("u", 4, "c"),
        make_impression("u", 5, "xy", "old"),
        make_event("u", 6, "a"),
        make_impression("nobody", 7, "a"),
    ]


def simulate_ab_test(rng):
    """Return messages of 60 users with different hit rates, whose mean is 0.5 in variant "a" and 0.4 in "b"."""
    messages = []
    hit_rates = rng.beta(1, 1, 60) * np.tile([1, 0.8], 30)
    for user_index, hit_rate in enumerate(hit_rates):
        user_id = str(user_index)
        variant = "ab"[user_index % 2]
        impression_count = rng.integers(2, 14)
        for seconds, is_hit in enumerate(rng.random(impression_count) < hit_rate):
            messages.append(make_impression(user_id, seconds, "a", variant))
            messages.append(make_event(user_id, seconds, "a" if is_hit else "b"))
    return messages


def test_impressions_do_not_affect_predictions(messages):
    results = process_messages(create_engine(), messages)
    event_results = [(outcome, prediction) for outcome, prediction in results if outcome != Outcome.SHOWN]
    events = [message for message in messages if message.type == "event"]
    assert event_results == process_messages(create_engine(), events)


def test_impressions_are_scored_by_surface_and_variant(messages):
    comparison = compare_variants([copy_via_checkpoint(train_engine(messages))])
    assert [(row["surface"], row["variant"], row["targets"], row["mrr@20"]) for row in comparison["variants"]] == [
        ("bar", "", 1, 1),
        ("row", "new", 1, 0.5),
        ("row", "old", 1, 0),
    ]
    assert [difference["interval"] for difference in comparison["differences"]] == [None, None]


def test_variant_count_is_bounded(messages):
    for index in range(500):
        messages.append(make_impression("u", 9 + index, "a", variant=str(index)))
        messages.append(make_event("u", 9 + index, "ab"[index % 2]))
    assert len(compare_variants([train_engine(messages)])["variants"]) <= 33


def test_variant_difference_interval_has_nominal_coverage_with_heterogeneous_users():
    rng = np.random.default_rng(0)
    true_difference = -0.1
    is_covered = []
    for _ in range(150):
        comparison = compare_variants([train_engine(simulate_ab_test(rng), "recent")])
        lower_bound, upper_bound = comparison["differences"][0]["interval"]
        is_covered.append(lower_bound < true_difference < upper_bound)
    assert 0.91 < np.mean(is_covered) < 0.995
