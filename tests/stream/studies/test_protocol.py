"""The thesis' holdout protocol: splitting by session, and evaluating frozen models."""

import polars as pl
import pytest
from nextapp.stream.settings import EngineSettings, SplitSettings
from nextapp.stream.studies.protocol import build_holdout_settings, run_holdout_evaluation, split_sessions
from nextapp.stream.studies.thesis import NEURAL_MODELS, NON_NEURAL_MODELS
from support.commands import generate_events, require_dependencies
from support.engines import make_event
from support.sessionized_events import format_sessions, sessionize_messages

SECONDS_PER_DAY = 86400
SIMULATED_EVENTS = generate_events(4000)
SPLIT_SETTINGS = SplitSettings(windows=1, test_sessions=5, min_item_events=20)


def build_daily_sessions(*sessions):
    """Return one user's sessionized events, with one of `sessions` per day and one item per character."""
    messages = [
        make_event("u", day * SECONDS_PER_DAY + position, item)
        for day, items in enumerate(sessions)
        for position, item in enumerate(items)
    ]
    return sessionize_messages(messages)


@pytest.fixture
def predictions():
    """The predictions of sr_thesis for the test session "ac", after training on "ab", "ab" and "ac"."""
    events = build_daily_sessions("ab", "ab", "ac", "abc", "ac")
    (split,) = split_sessions(events, SplitSettings(windows=1, min_item_events=1))
    return run_holdout_evaluation(split.train, split.test, build_holdout_settings(EngineSettings(), ["sr_thesis"]))


def test_last_two_sessions_are_validation_and_test_sets():
    events = build_daily_sessions("aab", "x", "abr", "bba", "abz", "bazb")
    (split,) = split_sessions(events, SplitSettings(windows=1, min_item_events=2))
    assert format_sessions(split.train) == ["aab", "ab", "bba"]
    assert format_sessions(split.validation) == ["ab"]
    assert format_sessions(split.test) == ["bab"]


def test_item_metrics_match_expected_values(predictions):
    metrics = predictions.compute_metrics("sr_thesis")
    assert (metrics["mrr@10"], metrics["coverage@20"], metrics["popularity@20"]) == pytest.approx((0.5, 2 / 3, 0.25))


def test_item_of_target_category_counts_as_hit(predictions):
    assert predictions.compute_metrics("sr_thesis", categories={"b": "x", "c": "x"})["hr@1"] == 1


def test_held_out_events_do_not_affect_training_set():
    events = sessionize_messages(SIMULATED_EVENTS)
    (split,) = split_sessions(events, SPLIT_SETTINGS)
    last_train_sessions = split.train.group_by("user").agg(last_train_session=pl.max("session"))
    joined_events = events.join(last_train_sessions, on="user", maintain_order="left")
    is_held_out = joined_events["session"] > joined_events["last_train_session"]
    modified_events = events.with_columns(item=pl.when(is_held_out).then(pl.lit("taxi")).otherwise("item"))

    (modified_split,) = split_sessions(modified_events, SPLIT_SETTINGS)

    assert modified_split.train.equals(split.train)
    assert set(split.train["session"]).isdisjoint([*split.validation["session"], *split.test["session"]])


def test_frozen_rankings_do_not_depend_on_earlier_test_users():
    require_dependencies(modules=["torch"])
    (split,) = split_sessions(sessionize_messages(SIMULATED_EVENTS), SPLIT_SETTINGS)
    options = {name: {"units": 8, "epochs": 1, "samples": 8} for name in NEURAL_MODELS}
    settings = build_holdout_settings(EngineSettings(options=options), NON_NEURAL_MODELS + NEURAL_MODELS)

    all_user_predictions = run_holdout_evaluation(split.train, split.test, settings)
    last_user_predictions = run_holdout_evaluation(split.train, split.test.filter(user="simulated-8"), settings)

    for model_name, rankings in last_user_predictions.rankings.items():
        assert len(rankings) > 0
        assert (all_user_predictions.rankings[model_name][-len(rankings) :] == rankings).all()
