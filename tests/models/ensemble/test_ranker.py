"""Accuracy, calibration and adaptation of the ensemble ranker, which is the model named `blend`."""

import itertools
import random
from typing import NamedTuple

import numpy as np
import pytest
from nextapp.stream.datasets.simulator import simulate_messages
from nextapp.stream.errors import NextappError
from nextapp.stream.metrics.accuracy import compute_metrics
from support.engines import (
    BASE_TIMESTAMP,
    create_engine,
    generate_mixed_messages,
    get_rankings,
    get_target_ranks,
    make_event,
    make_query,
    process_messages,
)

SECONDS_PER_DAY = 86400


class SimulationResult(NamedTuple):
    events: list
    predictions: list  # For each event, the (item, score) pairs that were published after it.
    rank_counts: np.ndarray  # [model, rank]


@pytest.fixture(scope="module")
def simulation():
    engine = create_engine(repeats="keep")
    events = list(simulate_messages(8, 30))
    predictions = [prediction for _, prediction in process_messages(engine, events)]
    return SimulationResult(events, predictions, engine.get_counters().rank_counts.sum(axis=1))


def test_scores_are_descending_probabilities(simulation):
    for prediction in simulation.predictions:
        scores = [score for _, score in prediction]
        assert scores == sorted(scores, reverse=True)
        assert sum(scores) <= 1 + 1e-5


def test_top_probability_is_calibrated(simulation):
    top_prediction_by_user = {}
    confidences = []
    is_correct = []
    for event, prediction in zip(simulation.events, simulation.predictions, strict=True):
        if event.user in top_prediction_by_user:
            predicted_item, confidence = top_prediction_by_user[event.user]
            confidences.append(confidence)
            is_correct.append(predicted_item == event.item)
        top_prediction_by_user[event.user] = prediction[0]

    bin_indices = (np.array(confidences) * 10).astype(int)
    residual_sums = np.bincount(bin_indices, np.subtract(confidences, is_correct))
    assert np.abs(residual_sums).sum() / len(is_correct) < 0.03


def test_ensemble_outperforms_every_base_model(simulation):
    *base_model_mrrs, ensemble_mrr = (compute_metrics(counts)["mrr@10"] for counts in simulation.rank_counts)
    assert ensemble_mrr > max(base_model_mrrs)


def get_new_user_ranking(engine):
    """Return the ranking for an unknown user, after other users have mostly chosen the item `common`."""
    events = [
        make_event(f"u{index % 50}", index * 400, "common" if index % 3 else f"rare {index}") for index in range(300)
    ]
    return get_rankings(engine, [*events, make_query("new", 10**6)])[-1]


def test_new_user_gets_most_popular_item_first():
    assert get_new_user_ranking(create_engine())[0] == "common"


def test_new_user_gets_empty_ranking_in_private_mode():
    assert get_new_user_ranking(create_engine(private=True)) == []


@pytest.mark.parametrize("model_name", ["ct_shared", "popular", "sr_thesis"])
def test_private_mode_rejects_shared_model(model_name):
    with pytest.raises(NextappError, match=f"--private can't run {model_name}"):
        create_engine(add_models=(model_name,), private=True)


def generate_feature_dependent_messages(feature):
    """Return pairs of a query and an event, in which only `feature` determines which of two items is chosen."""
    rng = random.Random(1)
    messages = []
    elapsed_seconds = -BASE_TIMESTAMP % SECONDS_PER_DAY  # the first midnight
    for _ in range(400):
        item_index = rng.randrange(2)
        noise = rng.randrange(3)
        gap_seconds = 1000
        fields = {}
        match feature:
            case "context":
                fields = {"context": {"noise": str(noise), "wifi": str(item_index)}}
            case "location":
                fields = {"lat": 48.0 + item_index, "lon": 11.0}
            case "hour":
                gap_seconds = SECONDS_PER_DAY - elapsed_seconds % SECONDS_PER_DAY + 3600 * (8 + 12 * item_index)
            case "idle_time":
                gap_seconds = 400 + 40_000 * item_index
        elapsed_seconds += gap_seconds
        messages.append(make_query("u", elapsed_seconds, **fields))
        messages.append(make_event("u", elapsed_seconds, f"app {item_index}", **fields))
    return messages


@pytest.mark.parametrize("feature", ["context", "location", "hour", "idle_time"])
def test_ensemble_learns_query_feature_that_base_model_cannot(feature):
    ranks = get_target_ranks(create_engine(), generate_feature_dependent_messages(feature))[-100:]
    assert (ranks[:, -1] == 1).mean() > 0.95
    assert (ranks[:, 1] == 1).mean() < 0.7


def generate_cyclic_events(items, count, gap_seconds, start_seconds=0):
    cycle = itertools.islice(itertools.cycle(items), count)
    return [make_event("u", start_seconds + index * gap_seconds, item) for index, item in enumerate(cycle)]


def test_ensemble_adapts_to_abrupt_drift_faster_than_undecayed_counts():
    events = generate_cyclic_events("abcdefgh", count=3000, gap_seconds=60)
    events += generate_cyclic_events("hgfedcba", count=200, gap_seconds=60, start_seconds=10**6)
    undecayed_engine = create_engine("ct", {"depth": 1, "visit_decay": 1, "half_life": "inf"})
    assert (get_target_ranks(create_engine(), events)[-100:, -1] == 1).all()
    assert (get_target_ranks(undecayed_engine, events)[-100:, -1] == 1).mean() < 0.1


def test_hidden_items_are_context_but_not_targets():
    events = generate_cyclic_events(["on", "mail", "off", "maps"], count=400, gap_seconds=10)
    engine = create_engine(hide=("o*",))
    rankings_after_hidden_items = get_rankings(engine, events)[-4::2]
    assert [ranking[0] for ranking in rankings_after_hidden_items] == ["mail", "maps"]
    assert engine.get_counters().rank_counts[0].sum() == 200


def test_weight_names_are_unique():
    names = create_engine()._state.model_set.ranking_models["blend"].axis_labels["weights"]
    assert len(set(names)) == len(names)


def test_scores_are_finite():
    results = process_messages(create_engine(), generate_mixed_messages(3000))
    assert np.isfinite([score for _, prediction in results for _, score in prediction]).all()
