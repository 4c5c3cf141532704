"""Event time under clock skew, outlier timestamps, late delivery and several devices."""

import json
import random

import pytest
from nextapp.stream.engine.message_batch import Outcome
from support.commands import write_messages
from support.engine_scenarios import get_correction_counts, get_outcome_names, make_cyclic_events
from support.engines import (
    BASE_TIMESTAMP,
    create_engine,
    get_rankings,
    get_target_ranks,
    get_user_data,
    make_event,
    make_query,
    process_messages,
    train_engine,
)
from support.traffic import HOUR_SECONDS, YEAR_SECONDS

pytestmark = pytest.mark.bounds_checked


def get_tree_contexts(engine):
    return get_user_data(engine, "u")["stored"]["models/ct/tree"]


def get_successors(engine, item):
    """Return the items that the context tree of user "u" has counted after `item`."""
    return {name for context in get_tree_contexts(engine) if context["after"] == [item] for name in context["came"]}


def make_received_event(event_seconds, item, received_seconds):
    """Return an event of user "u" that has a Kafka record timestamp."""
    return make_event("u", event_seconds, item, received=float(BASE_TIMESTAMP + received_seconds))


def test_query_does_not_advance_the_user_clock():
    messages = [make_event("u", 0, "a"), make_query("u", 10**6), make_event("u", 5, "a")]
    assert get_outcome_names(create_engine("ct"), messages) == ["learned", "query", "merged"]


@pytest.mark.parametrize("model", ["ct_shared", "sr_shared", "stan_shared"])
def test_outlier_timestamp_does_not_affect_other_users(model):
    events = [make_event("u", index * 50, "abc"[index % 3]) for index in range(60)]
    events.insert(30, make_event("wild", 10**9, "a"))
    assert get_rankings(create_engine(model), events)[-1][0] == "a"


@pytest.mark.parametrize(
    ("outlier_seconds", "expected_corrections"),
    [(20 * HOUR_SECONDS, {"back": 1}), (10 * YEAR_SECONDS, {"leap": 1}), (-10 * YEAR_SECONDS, {"leap": 1})],
)
def test_outlier_timestamp_is_counted_and_learning_continues(outlier_seconds, expected_corrections):
    engine = train_engine([*make_cyclic_events("abc", 0, 30), make_event("u", outlier_seconds, "outlier")])
    ranks = get_target_ranks(engine, make_cyclic_events("abc", 300, 30))
    assert ranks[2:, -1].tolist() == [1] * 28
    assert get_correction_counts(engine) == expected_corrections
    wime_nodes = get_user_data(engine, "u")["stored"]["models/wime/blocks"]
    assert max(node["weight"] for node in wime_nodes) > 15


@pytest.mark.parametrize("skew_seconds", [HOUR_SECONDS, -9 * HOUR_SECONDS, 30 * 24 * HOUR_SECONDS, 10 * YEAR_SECONDS])
@pytest.mark.parametrize("device", [None, "tablet"])
def test_second_device_with_a_skewed_clock_is_learned_and_predicted(skew_seconds, device):
    events = []
    for start_seconds in range(0, 18_000, 2000):
        events += make_cyclic_events("abc", start_seconds, 9)
        events += make_cyclic_events("xyz", start_seconds + 1000 + skew_seconds, 9, device=device)
    rankings = get_rankings(create_engine("ct"), events)[-18:]
    assert [ranking[0] for ranking in rankings[1:8]] == list("cabcabc")
    assert [ranking[0] for ranking in rankings[10:17]] == list("zxyzxyz")


@pytest.mark.parametrize("model", ["ct", "sr", "stan", "wime", "ct_shared", "stan_shared"])
def test_concurrent_named_devices_have_separate_sequences(model):
    phone_events = make_cyclic_events("abc", 0, 200, device="phone")
    tablet_events = make_cyclic_events("wxyz", 5, 200, device="tablet")
    events = sorted(phone_events + tablet_events, key=lambda event: event.ts + random.Random(event.ts).uniform(0, 4))
    engine = train_engine(events, model)
    queries = [make_query("u", 2001, device=device) for device in ("phone", "tablet")]
    assert get_rankings(engine, queries)[0][0] == "c"
    assert get_rankings(engine, [make_event("u", 2002, "w", device="tablet")])[0][0] == "x"
    if model == "ct":
        assert get_successors(engine, "b") == {"c"}


def test_slightly_late_event_is_inserted_in_timestamp_order():
    engine = create_engine("ct", {"grow_slowly": False})
    events = [make_event("u", 0, "a"), make_event("u", 20, "c"), make_event("u", 10, "b"), make_event("u", 30, "d")]
    assert get_outcome_names(engine, events) == ["learned", "learned", "late", "learned"]
    assert ["b", "c"] in [context["after"] for context in get_tree_contexts(engine)]
    assert get_successors(engine, "a") == {"b", "c"}
    assert get_successors(engine, "b") == set()


def test_batched_upload_is_learned_without_changing_the_current_prediction_or_metrics():
    live_events = [make_received_event(index * 10, "ab"[index % 2], index * 10 + 1) for index in range(100)]
    uploaded_events = make_cyclic_events("xyz", -5 * HOUR_SECONDS, 90, received=BASE_TIMESTAMP + 995.0)
    engine = train_engine(live_events, "ct")
    # A duplicate publishes the current prediction.
    expected_rankings = get_rankings(engine, live_events[-1:])
    expected_target_count = engine.get_counters().rank_counts.sum()

    last_outcome, _ = process_messages(engine, uploaded_events)[-1]

    assert last_outcome == Outcome.LATE
    assert get_rankings(engine, live_events[-1:]) == expected_rankings
    assert engine.get_counters().rank_counts.sum() == expected_target_count
    assert [get_successors(engine, item) for item in "xyz"] == [{"y"}, {"z"}, {"x"}]


def test_record_timestamps_correct_a_slow_clock_and_then_a_fast_clock():
    engine = train_engine([make_received_event(index * 10, "ab"[index % 2], index * 10) for index in range(9)], "ct")

    # Unlike the events of a batched upload, those of a slow clock have a constant delay.
    slow_events = [
        make_received_event(index * 10 - HOUR_SECONDS, "xy"[index % 2], 1000 + index * 10) for index in range(3)
    ]
    assert get_outcome_names(engine, slow_events) == ["late", "learned", "learned"]

    # A timestamp in the future is replaced by the record timestamp.
    fast_events = [make_received_event(3 * YEAR_SECONDS, "z", 2000 + index) for index in range(2)]
    assert get_outcome_names(engine, fast_events) == ["learned", "duplicate"]
    assert get_user_data(engine, "u")["last_event"] == "2020-09-13T13:00:00+00:00"
    assert get_correction_counts(engine) == {"back": 1, "ahead": 1}


def test_far_future_row_in_a_history_file_is_reported_and_learning_continues(run_cli):
    history = [make_event("u", 10 * YEAR_SECONDS, "outlier"), *make_cyclic_events("abc", 0, 30)]
    history_result = run_cli("serve", "--input", write_messages("history.jsonl", history), "--state", "state")
    assert "1 of the events were over a year" in history_result.stderr

    later_path = write_messages("later.jsonl", make_cyclic_events("abc", 300, 9))
    output_lines = run_cli("serve", "--input", later_path, "--state", "state").stdout.splitlines()
    top_items = [json.loads(line)["items"][0] for line in output_lines]
    assert top_items[1:] == list("cabcabca")
