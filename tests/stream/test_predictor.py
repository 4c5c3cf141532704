"""The Python API: `Predictor` and `evaluate`."""

import copy
import datetime
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from nextapp.stream import NextappError, Predictor, evaluate
from support.commands import generate_events
from support.engines import decompress_checkpoint, load_checkpoint

EVENTS = generate_events(1200)
COLUMNS = {name: [getattr(event, name) for event in EVENTS] for name in ("user", "ts", "item")}


def train_predictor(**settings):
    predictor = Predictor(**settings)
    for event in EVENTS:
        predictor.learn_one(event.user, event.item, event.ts)
    return predictor


def copy_with_pickle(predictor):
    return pickle.loads(pickle.dumps(predictor))


@pytest.fixture(scope="module")
def trained_predictor():
    """Shared by the tests that do not modify it."""
    return train_predictor()


def test_learn_one_learn_many_evaluate_and_the_cli_agree(trained_predictor, run_cli):
    pl.DataFrame(COLUMNS).write_csv("log.csv")
    expected_mrr = run_cli("evaluate", "log.csv", "--json").json_output["models"]["blend"]["mrr@10"]
    assert trained_predictor.figures()["blend"]["mrr@10"] == expected_mrr

    datetime_frame = pd.DataFrame(COLUMNS).assign(ts=lambda frame: pd.to_datetime(frame["ts"], unit="s"))
    for data in (pl.DataFrame(COLUMNS), pd.DataFrame(COLUMNS), datetime_frame.set_index("ts"), "log.csv"):
        batch_predictor = Predictor()
        batch_predictor.learn_many(data)
        assert batch_predictor.predict("simulated-1") == trained_predictor.predict("simulated-1")
        result = evaluate(data)
        assert isinstance(result, pd.DataFrame if isinstance(data, pd.DataFrame) else pl.DataFrame)
        assert dict(zip(result["model"], result["mrr@10"], strict=True))["blend"] == expected_mrr


def test_predict_applies_k_and_exclude(trained_predictor):
    ranking = list(trained_predictor.predict("simulated-1"))
    assert len(ranking) == 10
    assert list(trained_predictor.predict("simulated-1", k=3, exclude=ranking[:1])) == ranking[1:4]


def test_predict_with_context_leaves_the_current_prediction_unchanged(trained_predictor):
    current_prediction = trained_predictor.predict("simulated-1")
    timestamp = datetime.datetime(2026, 3, 1, 9, tzinfo=datetime.UTC)
    contextual_prediction = trained_predictor.predict(
        "simulated-1", timestamp, lat=np.float32(48), lon=11, context={"wifi": np.int64(1)}
    )
    assert contextual_prediction != current_prediction
    assert trained_predictor.predict("simulated-1") == current_prediction


def test_unknown_user_gets_a_prediction(trained_predictor):
    assert trained_predictor.predict("unknown")


def test_unknown_user_gets_no_prediction_in_private_mode():
    assert train_predictor(private=True).predict("unknown") == {}


def test_loaded_predictor_continues_identically_and_saves_no_deleted_user():
    original = train_predictor(session_gap="30m", options={"ct": {"depth": 2, "half_life": float("inf")}})
    original.save("model")
    loaded = Predictor.load("model")
    for predictor in (original, loaded):
        predictor.learn_one("simulated-2", "mail", "2026-03-01T09:00+01:00")
    assert loaded.predict("simulated-2") == original.predict("simulated-2")

    loaded.forget("simulated-2")
    loaded.save("model")
    assert b"simulated-2" not in decompress_checkpoint(load_checkpoint(Path("model").read_bytes()))


def test_load_rejects_a_file_that_is_not_a_checkpoint():
    Path("model").write_bytes(b"something else")
    with pytest.raises(NextappError, match="damaged"):
        Predictor.load("model")


@pytest.mark.parametrize(
    ("invalid_call", "expected_error"),
    [
        (lambda: Predictor(sesion_gap=1), "did you mean session_gap"),
        (lambda: Predictor().learn_one("u", "a", "yesterday"), "yesterday"),
        (lambda: Predictor().learn_one("u", "", 1.6e9), "no item"),
        (lambda: Predictor().learn_one(7.5, "a", 1.6e9), "user must be text or a whole number"),
        (lambda: Predictor().predict("u", k=0), "at least 1"),
        (lambda: evaluate({"user": []}), "pandas or polars"),
    ],
)
def test_invalid_argument_raises_with_the_cause(invalid_call, expected_error):
    with pytest.raises(NextappError, match=expected_error):
        invalid_call()


def test_evaluate_warns_about_rejected_rows():
    with pytest.warns(UserWarning, match="1 rows were rejected"):
        evaluate(pl.DataFrame(COLUMNS).with_columns(pl.col("item").shift()))


@pytest.mark.parametrize("copy_predictor", [copy.copy, copy.deepcopy, copy_with_pickle])
def test_copy_predicts_identically_and_learns_independently(copy_predictor):
    original = train_predictor(session_gap="30m")
    duplicate = copy_predictor(original)
    initial_prediction = original.predict("simulated-1")
    assert duplicate.predict("simulated-1") == initial_prediction != {}

    duplicate.learn_one("simulated-1", "mail", 2e9)
    assert duplicate.predict("simulated-1") != initial_prediction
    assert original.predict("simulated-1") == initial_prediction

    original.learn_one("simulated-1", "mail", 2e9)
    assert duplicate.predict("simulated-1") == original.predict("simulated-1")


def test_integral_float_id_equals_the_integer_id_in_every_method():
    predictor = Predictor(models="recent")
    predictor.learn_many(pl.DataFrame({"user": [7.0, 7.0], "ts": [1.6e9, 1.6e9 + 1], "item": [1.0, 2.0]}))
    predictor.learn_one(np.float64(7), 3.0, 1.6e9 + 2)
    for timestamp in (None, 1.6e9 + 3):
        assert list(predictor.predict(7.0, timestamp, exclude=np.array([2.0]))) == ["3", "1"]
    predictor.forget(7.0)
    assert predictor.predict("7") == {}


def test_event_with_missing_or_invalid_coordinates_is_learned_without_a_location():
    reference = Predictor()
    predictor = Predictor()
    missing_values = [np.nan, pd.NA]
    for index, event in enumerate(EVENTS[:50]):
        reference.learn_one("u", event.item, event.ts)
        predictor.learn_one("u", event.item, event.ts, lat=float("nan"), lon=missing_values[index % 2])
    reference.learn_one("u", "a", 2e9)
    with pytest.warns(UserWarning, match="bad place"):
        predictor.learn_one("u", "a", 2e9, lat=91, lon=0)
    assert predictor.predict("u", lat=float("nan")) == reference.predict("u")


def test_full_disk_raises_and_loses_no_user():
    reference = Predictor()
    for index in range(5000):
        reference.learn_one(f"u{index}", EVENTS[index % 1000].item, 1.6e9)

    predictor = Predictor(memory="16MB")
    predictor._engine._user_cache.store.query("pragma max_page_count = 20")
    with pytest.raises(NextappError, match="disk is full"):
        for index in range(5000):
            predictor.learn_one(f"u{index}", EVENTS[index % 1000].item, 1.6e9)
    failed_index = index

    predictor._engine._user_cache.store.query("pragma max_page_count = 100000")
    user_ids = [f"u{index}" for index in range(0, failed_index + 1, 50)]
    assert list(map(predictor.predict, user_ids)) == list(map(reference.predict, user_ids))
