"""The outcome of each message, session boundaries and merged repeats."""

import pytest
from nextapp.stream.engine.message_batch import Outcome
from support.commands import generate_events
from support.engine_scenarios import get_outcome_names
from support.engines import (
    create_engine,
    get_rankings,
    get_user_data,
    make_event,
    make_forget,
    make_query,
    process_messages,
    train_engine,
)

pytestmark = pytest.mark.bounds_checked


def count_sessions(events, **settings):
    return get_user_data(train_engine(events, "recent", **settings), "u")["sessions"]


def test_each_message_has_one_outcome():
    cases = [
        (make_event("u", 0, "a"), "learned"),
        (make_event("u", 9, "a"), "merged"),
        (make_event("u", 20, "b"), "learned"),
        (make_event("u", 9, "a"), "duplicate"),
        (make_event("u", 5, "c"), "late"),
        (make_event("u", 20, "c"), "learned"),
        (make_event("u", 999, "c"), "learned"),
        (make_query("u", 1000), "query"),
        (make_forget("u"), "forget"),
        (make_event("u", 0, "a"), "forgotten"),
    ]
    messages, expected_outcomes = zip(*cases, strict=True)
    assert get_outcome_names(create_engine("ct"), messages) == list(expected_outcomes)


def test_repeat_is_learned_when_repeats_are_kept():
    events = [make_event("u", 0, "a"), make_event("u", 9, "a")]
    assert get_outcome_names(create_engine("ct", repeats="keep"), events) == ["learned", "learned"]


def test_duplicate_and_late_events_publish_the_current_prediction():
    events = [make_event("u", 0, "a"), make_event("u", 9, "b"), make_event("other", 9, "z")]
    duplicate_event = make_event("u", 9, "b")
    late_event = make_event("u", 1, "c")
    results = process_messages(create_engine(), [*events, duplicate_event, late_event])
    predictions = [prediction for _, prediction in results]
    assert predictions[3:] == [predictions[1]] * 2


def test_gap_over_the_session_timeout_starts_a_session():
    assert count_sessions([make_event("u", 0, "a"), make_event("u", 300, "b"), make_event("u", 601, "c")]) == 2


def test_merged_repeat_extends_the_session():
    assert count_sessions([make_event("u", 0, "a"), make_event("u", 250, "a"), make_event("u", 500, "b")]) == 1


def test_event_duration_extends_the_session():
    assert count_sessions([make_event("u", 0, "a", duration=3600), make_event("u", 3700, "b")]) == 1


def test_session_ids_override_the_session_timeout():
    events = [
        make_event("u", 0, "a", session="1"),
        make_event("u", 9999, "b", session="1"),
        make_event("u", 10_000, "c", session="2"),
    ]
    assert count_sessions(events[:2]) == 1
    assert count_sessions(events) == 2


def test_start_and_end_patterns_delimit_sessions():
    events = [make_event("u", seconds, item) for seconds, item in enumerate(["on", "a", "on", "b", "off", "c"])]
    assert count_sessions(events, session_start=("on",), session_end=("of?",)) == 3


def test_merged_repeat_publishes_a_new_prediction():
    engine = train_engine(generate_events(500))
    events = [make_event("u", 0, "mail"), make_event("u", 1, "maps"), make_event("u", 200, "maps")]
    _, (_, previous_prediction), (outcome, prediction) = process_messages(engine, events)
    assert outcome == Outcome.MERGED
    assert prediction != previous_prediction


@pytest.fixture
def single_event_sessions():
    return [make_event("u", 400 * index, item) for index, item in enumerate("abaa")]


def test_query_demotes_the_latest_item_while_its_repeat_would_be_merged(single_event_sessions):
    queries = [make_query("u", 1210), make_query("u", 9000)]
    assert get_rankings(train_engine(single_event_sessions), queries) == [["b", "a"], ["a", "b"]]


def test_query_does_not_demote_the_latest_item_when_repeats_are_kept(single_event_sessions):
    engine = train_engine(single_event_sessions, repeats="keep")
    assert get_rankings(engine, [make_query("u", 1210)]) == [["a", "b"]]
