"""Each baseline of the WIME paper's Table 3 learns the pattern that it was designed for."""

import pytest
from support.commands import require_dependencies

require_dependencies(modules=["torch", "sklearn"])

from nextapp.stream.studies.baseline_models import BASELINE_MODEL_CLASSES, compute_target_ranks
from support.baseline_splits import (
    choose_adjacent_item,
    choose_by_transition_and_user,
    generate_patterned_events,
    split_events,
)

OPTIONS = {"size": 16, "rate": 0.03, "decay": 0, "alpha": 0.2, "window": 6, "power": 0.25, "filters": 8, "dropout": 0}


def measure_hit_rate(model_name, events, k=1, **option_overrides):
    """Train `model_name` on the start of `events`, and return its HR@`k` on the test targets."""
    _, test_split = split_events(events)
    model_class = BASELINE_MODEL_CLASSES[model_name]
    model, _ = test_split.fit_model(model_class, OPTIONS | option_overrides, max_epochs=12, use_validation=False)
    ranks = compute_target_ranks(model, test_split.held_out_examples)
    return float(((ranks > 0) & (ranks <= k)).float().mean())


def choose_by_user_preference(user_index, history, rng):
    """The user's preferred item with probability 0.8, and otherwise a random item."""
    item = user_index % 4 if rng.random() < 0.8 else rng.randrange(16)
    return item, None


def choose_by_last_two_items(user_index, history, rng):
    """Two random items below 8 are followed by the first of them plus 8."""
    if len(history) >= 4 and history[-1] < 8 and history[-2] < 8:
        return 8 + history[-2], None
    return rng.randrange(8), None


def test_mf_learns_user_preferences():
    assert measure_hit_rate("MF", generate_patterned_events(choose_by_user_preference)) > 0.75


@pytest.mark.parametrize("model_name", ["FPMC", "LBPR-N"])
def test_factorized_markov_chain_combines_transitions_and_preferences(model_name):
    events = generate_patterned_events(choose_by_transition_and_user)
    assert measure_hit_rate(model_name, events) > 0.95
    assert measure_hit_rate("MF", events) < 0.3


def test_prme_learns_adjacency_that_mf_cannot():
    events = generate_patterned_events(choose_adjacent_item)
    assert measure_hit_rate("PRME", events, k=3, power=0) > 0.9
    assert measure_hit_rate("MF", events, k=3) < 0.9


def test_prme_learns_adjacency_with_geographic_weight():
    assert measure_hit_rate("PRME", generate_patterned_events(choose_adjacent_item), k=3) > 0.9


def test_caser_learns_second_order_transitions():
    events = generate_patterned_events(choose_by_last_two_items, event_count=4000)
    assert measure_hit_rate("Caser", events, rate=0.01) > measure_hit_rate("FPMC", events) + 0.2
