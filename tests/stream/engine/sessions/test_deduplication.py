"""Detection of redelivered events, by timestamp and by event id."""

import random

import pytest
from nextapp.stream import Predictor
from nextapp.stream.engine.message_batch import Outcome
from nextapp.stream.engine.sessions.deduplication import DEDUPLICATION_WINDOW
from support.commands import write_messages
from support.engine_scenarios import get_outcome_names
from support.engines import BASE_TIMESTAMP, create_engine, get_user_data, make_event, process_messages, train_engine

pytestmark = pytest.mark.bounds_checked

# The offset from BASE_TIMESTAMP to the next whole minute.
WHOLE_MINUTE_SECONDS = -BASE_TIMESTAMP % 60


@pytest.fixture
def same_minute_events():
    return [make_event("u", WHOLE_MINUTE_SECONDS + 60, item) for item in "aba"]


@pytest.fixture
def events_with_two_repeated_ids():
    return [make_event("u", index * 999, "ab"[index % 2], id=str(index % 40)) for index in range(42)]


def test_item_revisit_is_not_a_duplicate_on_a_clock_with_minute_resolution(same_minute_events):
    events = [make_event("u", WHOLE_MINUTE_SECONDS, "x"), *same_minute_events]
    assert get_outcome_names(create_engine("ct"), events * 2) == ["learned"] * 4 + ["duplicate"] * 4


def test_same_item_and_timestamp_is_a_duplicate_on_a_clock_with_second_resolution(same_minute_events):
    events = [make_event("u", WHOLE_MINUTE_SECONDS + 1, "x"), *same_minute_events]
    assert get_outcome_names(create_engine("ct"), events)[-1] == "duplicate"


@pytest.mark.parametrize("has_ids", [False, True])
def test_redelivery_within_the_window_changes_no_later_prediction(has_ids):
    rng = random.Random(0)
    events = [
        make_event("u", index * 31, rng.randrange(30), id=f"e{index}" if has_ids else None) for index in range(25_000)
    ]
    history = events[:24_000]
    later_events = events[24_000:]
    # An event id identifies a duplicate even if its timestamp differs.
    shift_seconds = 10**6 if has_ids else 0
    redelivered_events = [
        make_event("u", event.ts - BASE_TIMESTAMP + shift_seconds, event.item, id=event.id)
        for event in history[-DEDUPLICATION_WINDOW:]
    ]
    engine = train_engine(history)

    assert DEDUPLICATION_WINDOW >= 10_000
    assert set(get_outcome_names(engine, redelivered_events)) == {"duplicate"}
    assert process_messages(engine, later_events) == process_messages(train_engine(history), later_events)
    assert get_user_data(engine, "u")["bytes"]["timeline"] < 50_000


def test_event_ids_distinguish_events_with_equal_timestamps():
    events = [make_event("u", WHOLE_MINUTE_SECONDS, item, id=str(index)) for index, item in enumerate("abab")]
    assert get_outcome_names(create_engine("ct"), events + events[:2]) == ["learned"] * 4 + ["duplicate"] * 2


def test_event_ids_are_scoped_to_their_device():
    events = [make_event("u", seconds, "a", id="1", device=device) for seconds, device in enumerate("pt")]
    assert get_outcome_names(create_engine("ct"), events) == ["learned"] * 2


def test_evaluate_command_deduplicates_by_event_id(events_with_two_repeated_ids, run_cli):
    log_path = write_messages("log.jsonl", events_with_two_repeated_ids)
    assert run_cli("evaluate", log_path, "--json").json_output["duplicate"] == 2


def test_predictor_deduplicates_by_event_id(events_with_two_repeated_ids):
    predictor = Predictor(models="ct")
    for event in events_with_two_repeated_ids:
        predictor.learn_one("u", event.item, event.ts, id=event.id, device="phone")
    assert predictor._flush_pending().get_counters().outcome_counts[Outcome.DUPLICATE] == 2


def test_id_column_that_holds_item_ids_is_rejected_unless_disabled(run_cli):
    events = [make_event("u", index * 999, item, id=item) for index, item in enumerate("ab" * 21)]
    log_path = write_messages("log.jsonl", events)
    assert "--id-column none" in run_cli("evaluate", log_path).error_line
    assert run_cli("evaluate", log_path, "--id-column", "none", "--json").json_output["duplicate"] == 0
