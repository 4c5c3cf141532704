"""Signals inform predictions without being targets."""

import random

import pytest
from nextapp.stream import Predictor
from nextapp.stream.datasets.simulator import simulate_messages
from support.commands import generate_events, write_messages
from support.engine_scenarios import make_rename, make_signal, predict_for_user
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

pytestmark = pytest.mark.bounds_checked


def generate_signalled_events(user_count, event_count):
    """Return events that each follow two signals: "ping" has the event's item, and "junk" has a random item."""
    rng = random.Random(0)
    messages = []
    for index in range(event_count):
        user_id = f"u{index % user_count}"
        target_item = f"app {rng.randrange(8)}"
        random_item = f"app {rng.randrange(8)}"
        shuffled_signals = rng.sample([("ping", target_item), ("junk", random_item)], 2)
        for offset_seconds, (name, item) in enumerate(shuffled_signals):
            messages.append(make_signal(user_id, index * 999 + offset_seconds, name, item))
        messages.append(make_event(user_id, index * 999 + 9, target_item))
    return messages


def get_blend_hits(engine, messages):
    """Process `messages`, and return for each target whether the blend ranked it first."""
    return get_target_ranks(engine, messages)[:, -1] == 1


@pytest.mark.parametrize(("user_count", "settings"), [(1, {}), (1, {"private": True}), (40, {})])
def test_signal_name_that_predicts_its_item_is_learned(user_count, settings):
    is_hit = get_blend_hits(create_engine(**settings), generate_signalled_events(user_count, 1500))
    assert is_hit[-200:].mean() > 0.9


def test_signal_without_an_item_is_learned_and_explained():
    rng = random.Random(0)
    messages = []
    for index in range(400):
        name = rng.choice(["car", "headphones", "alarm"])
        messages += [make_signal("u", index * 999, name), make_event("u", index * 999 + 5, f"{name} app")]
    engine = create_engine()
    assert get_blend_hits(engine, messages)[-100:].all()
    assert get_rankings(engine, [make_signal("u", 10**6, "car")])[0][0] == "car app"
    assert predict_for_user(engine, "u", 10**6 + 1, explain=True).why[0][0] == "usual after the latest signal"


def test_signal_does_not_affect_earlier_predictions_in_its_batch():
    messages = generate_signalled_events(3, 300)
    expected_results = process_messages(create_engine(), messages[:451], batch_size=1)
    assert process_messages(create_engine(), messages)[:451] == expected_results


def test_signal_extends_no_session_and_creates_no_target_user_or_item():
    messages = [
        make_event("u", 0, "a"),
        make_signal("u", 290, "x"),
        make_event("u", 400, "b"),
        make_signal("stranger", 9, "x", "secret"),
    ]
    engine = train_engine(messages)
    assert get_user_data(engine, "u")["sessions"] == 2
    assert engine.get_counters().rank_counts[0].sum() == 1
    assert engine.user_count == 1
    assert "secret" not in engine._state.items


def test_late_and_redelivered_signals_change_no_prediction():
    *history, last_event = generate_signalled_events(1, 500)
    late_signal = make_signal("u0", 5, "ping", "app 1")
    engine = train_engine([*history, *history[-299:], late_signal])
    assert process_messages(engine, [last_event]) == process_messages(train_engine(history), [last_event])


def test_signal_predicts_a_renamed_item():
    engine = train_engine([*generate_signalled_events(1, 500), make_rename("app 3", "new")])
    assert get_rankings(engine, [make_signal("u0", 10**6, "ping", "new")])[0][0] == "new"


def test_random_signals_lose_little_accuracy_and_use_bounded_memory():
    rng = random.Random(0)
    events = generate_events(8000)
    noisy_messages = []
    for event in events:
        name = f"name {rng.randrange(5000)}"
        random_item = rng.choice(events).item
        item = random_item if rng.randrange(2) else ""
        seconds = event.ts - BASE_TIMESTAMP + 1
        signal = make_signal(event.user, seconds, name, item, utc_offset=event.utc_offset, context=event.context)
        noisy_messages += [event, signal]
    baseline_hit_rate = get_blend_hits(create_engine(), events).mean()
    engine = create_engine()
    assert get_blend_hits(engine, noisy_messages).mean() > baseline_hit_rate - 0.01
    assert get_user_data(engine, events[0].user)["bytes"]["cues"] < 35_000


def test_simulated_signals_improve_accuracy():
    hits_with_signals = get_blend_hits(create_engine(), simulate_messages(6, 30, include_signals=True))
    hits_without_signals = get_blend_hits(create_engine(), simulate_messages(6, 30, include_signals=False))
    assert len(hits_with_signals) == len(hits_without_signals)
    assert hits_with_signals.mean() > hits_without_signals.mean() + 0.05


def test_predictor_jsonl_and_csv_inputs_process_signals_identically(run_cli):
    messages = generate_signalled_events(1, 300)
    run_cli("inspect", write_messages("log.jsonl", messages), "--write", "log.csv")
    predictor = Predictor()
    for message in messages:
        if message.type == "signal":
            predictor.signal(message.user, message.name, message.ts, item=message.item)
        else:
            predictor.learn_one(message.user, message.item, message.ts)

    for log_path in "log.jsonl", "log.csv":
        summary = run_cli("evaluate", log_path, "--json", "--report", "report.html").json_output
        assert summary["signal"] == 600
        assert summary["models"]["blend"]["mrr@10"] == predictor.figures()["blend"]["mrr@10"]
    assert len(run_cli("serve", "--input", "log.csv").stdout.splitlines()) == len(messages)
