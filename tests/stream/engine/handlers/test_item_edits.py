"""Rename, withdraw and restore messages: separately, in combination and at the edit limit."""

import msgspec
import pytest
from nextapp.stream import Predictor
from nextapp.stream.engine import MessageBatch, item_overrides
from nextapp.stream.engine.item_overrides import MAX_EDITS
from nextapp.stream.engine.message_batch import Outcome
from nextapp.stream.errors import NextappError
from nextapp.stream.monitoring.monitor import WorkerMonitor
from nextapp.stream.serving.batch_processor import BatchProcessor
from support.commands import generate_events, write_messages
from support.engine_scenarios import copy_via_checkpoint, make_rename, make_restore, make_withdraw, predict_for_user
from support.engines import (
    BASE_TIMESTAMP,
    create_engine,
    get_rankings,
    get_target_ranks,
    get_user_data,
    make_event,
    process_messages,
    train_engine,
)

SIMULATED_EVENTS = generate_events(4000)
SIMULATED_USER_ID = SIMULATED_EVENTS[-1].user
PUBLIC_EVENTS = [
    make_event(user_id, seconds, ["old", "new", "mail"][seconds % 3]) for seconds in range(60) for user_id in "ab"
]


@pytest.fixture
def edit_limit_of_one(monkeypatch):
    monkeypatch.setattr(item_overrides, "MAX_EDITS", 1)


def predict_sorted_items(engine, user_id, seconds=500):
    return sorted(predict_for_user(engine, user_id, seconds).items)


def get_current_items(engine):
    return engine.get_current_predictions([SIMULATED_USER_ID])[SIMULATED_USER_ID].items


@pytest.mark.parametrize("is_unloaded", [False, True])
def test_rename_changes_only_the_names_in_predictions(is_unloaded):
    reference_engine = train_engine(SIMULATED_EVENTS[:3000])
    engine = train_engine(SIMULATED_EVENTS[:3000])
    if is_unloaded:
        engine.unload_users()
    # The last rename reuses the name "mail" for another item.
    renames = [make_rename("mail", "letters"), make_rename("mail", "post"), make_rename("messages", "mail")]
    process_messages(engine, renames)
    engine = copy_via_checkpoint(engine)

    def get_new_name(item):
        return {"mail": "post", "messages": "mail"}.get(item, item)

    assert get_current_items(engine) == list(map(get_new_name, get_current_items(reference_engine)))
    later_events = SIMULATED_EVENTS[3000:]
    renamed_events = [msgspec.structs.replace(event, item=get_new_name(event.item)) for event in later_events]
    expected_rankings = [list(map(get_new_name, ranking)) for ranking in get_rankings(reference_engine, later_events)]
    assert get_rankings(engine, renamed_events) == expected_rankings


def test_rename_to_an_existing_name_merges_the_items():
    items = ["twitter", "mail", "maps"] * 30 + ["x", "mail", "maps"] * 2
    events = [make_event("u", seconds, item) for seconds, item in enumerate(items)]
    engine = train_engine([*events, make_rename("twitter", "x")])
    assert predict_sorted_items(engine, "u", seconds=97) == ["mail", "maps", "x"]

    later_events = [make_event("u", 100 + index, item) for index, item in enumerate(items[:30])]
    assert get_target_ranks(engine, later_events)[1:, -1].tolist() == [1] * 29
    assert sorted(get_user_data(engine, "u")["items"]) == ["mail", "maps", "x"]


def test_withdrawn_item_is_in_no_prediction_until_it_is_restored():
    seconds = SIMULATED_EVENTS[-1].ts - BASE_TIMESTAMP + 60
    engine = train_engine(SIMULATED_EVENTS)
    original_result = predict_for_user(engine, SIMULATED_USER_ID, seconds)
    top_item = original_result.items[0]

    engine.unload_users()
    process_messages(engine, [make_withdraw(top_item), make_withdraw("not yet seen")])
    engine = copy_via_checkpoint(engine)
    rankings = [
        predict_for_user(engine, SIMULATED_USER_ID, seconds).items,
        predict_for_user(engine, "stranger", seconds).items,
        get_current_items(engine),
        *get_rankings(engine, SIMULATED_EVENTS[-1:]),
    ]
    assert [len(ranking) >= 10 and top_item not in ranking for ranking in rankings] == [True] * 4
    assert predict_for_user(engine, SIMULATED_USER_ID, seconds, only=[top_item, "not yet seen"]).items == []

    process_messages(engine, [make_restore(top_item)])
    assert predict_for_user(engine, SIMULATED_USER_ID, seconds) == original_result


@pytest.mark.parametrize("user_id", ["a", "unknown"])
def test_renaming_a_withdrawn_item_to_an_existing_name_does_not_withdraw_that_name(user_id):
    engine = train_engine([*PUBLIC_EVENTS, make_withdraw("old"), make_rename("old", "new")])
    assert predict_sorted_items(engine, user_id) == ["mail", "new"]


def test_withdrawn_item_stays_withdrawn_after_a_rename_to_an_unused_name():
    engine = train_engine([*PUBLIC_EVENTS, make_withdraw("old"), make_rename("old", "unused")])
    assert predict_sorted_items(engine, "a") == ["mail", "new"]
    process_messages(engine, [make_restore("unused")])
    assert predict_sorted_items(engine, "a") == ["mail", "new", "unused"]


@pytest.mark.parametrize(("old_name", "new_name"), [("typo", "mail"), ("mail", "typo")])
def test_public_item_stays_public_when_merged_with_a_more_frequent_private_item(old_name, new_name):
    private_events = [make_event("c", seconds, ["typo", "old"][seconds % 2]) for seconds in range(200)]
    engine = train_engine([*PUBLIC_EVENTS, *private_events, make_rename(old_name, new_name)])
    assert predict_sorted_items(engine, "unknown") == sorted(["old", "new", new_name])


def test_explanation_does_not_name_a_withdrawn_item():
    events = [make_event(user_id, seconds, f"item{seconds % 7}") for seconds in range(350) for user_id in "ab"]
    engine = train_engine(events)

    def get_explanation_text():
        result = predict_for_user(engine, "a", 350, explain=True)
        return " ".join(explanation for explanations in result.why for explanation in explanations)

    assert "item6" in get_explanation_text()
    process_messages(engine, [make_withdraw("item6")])
    assert "item6" not in get_explanation_text()
    assert "the previous item" in get_explanation_text()


def test_each_rename_in_a_chain_up_to_the_limit_changes_one_item():
    engine = create_engine("recent")
    batch = MessageBatch.from_messages([make_rename(str(index), str(index + 1)) for index in range(MAX_EDITS + 1)])
    results = [(len(result.changed_items), result.outcomes[0]) for result in engine.process_batch(batch)]
    assert results == [(1, Outcome.EDIT)] * MAX_EDITS + [(0, Outcome.REJECTED)]
    assert engine.item_overrides.get_current_name("0") == str(MAX_EDITS)


def test_edit_over_the_limit_is_rejected_counted_and_logged(edit_limit_of_one, caplog):
    engine = create_engine("recent")
    monitor = WorkerMonitor(engine)
    processor = BatchProcessor(engine, 0, monitor)
    renames = [make_rename("a", "b"), make_rename("a", "b"), make_rename("c", "d")]
    withdrawals = [make_withdraw("e"), make_withdraw("e"), make_withdraw("f")]
    processor.process_batch(MessageBatch.from_messages(renames + withdrawals), range(10, 16))
    assert list(processor.rejections) == [12, 15]
    assert monitor.reject_counts["limit_exceeded"] == monitor.outcome_counts[Outcome.REJECTED] == 2
    assert ["the limit of 1" in message for message in caplog.messages] == [True, True]


def test_predictor_raises_over_the_edit_limit_and_stays_usable(edit_limit_of_one):
    predictor = Predictor(models=["recent"])
    predictor.rename("a", "b")
    with pytest.raises(NextappError, match="limit of 1 renames"):
        predictor.rename("c", "d")
    predictor.learn_one("u", "a", BASE_TIMESTAMP)
    assert list(predictor.predict("u")) == ["b"]


def test_items_command_fails_over_the_edit_limit(edit_limit_of_one, run_cli):
    run_cli("serve", "--input", write_messages("log.jsonl", PUBLIC_EVENTS), "--state", "state")
    assert "limit of 1 withdrawn" in run_cli("items", "withdraw", "old", "new", "--state", "state").error_line
