"""The splits, the tuning and the result table of the comparison with the WIME paper's baselines."""

import pytest
from support.commands import require_dependencies, write_messages
from support.engines import make_event

require_dependencies(modules=["torch", "sklearn"])

from nextapp.stream.studies.baseline_models import BASELINE_MODEL_CLASSES
from nextapp.stream.studies.comparators import tune_baseline
from support.baseline_splits import (
    choose_adjacent_item,
    choose_by_transition_and_user,
    generate_patterned_events,
    split_events,
)

KM_PER_DEGREE_OF_LATITUDE = 111.2


def choose_random_item_and_latitude(user_index, history, rng):
    return rng.randrange(9), rng.random()


def test_item_distances_are_in_kilometers():
    validation_split, _ = split_events(generate_patterned_events(choose_adjacent_item))
    assert validation_split.item_distances_km[1:].max() == pytest.approx(0.8 * KM_PER_DEGREE_OF_LATITUDE, rel=0.01)


@pytest.mark.parametrize("model_name", BASELINE_MODEL_CLASSES)
def test_held_out_events_do_not_affect_search_or_training(model_name):
    model_class = BASELINE_MODEL_CLASSES[model_name]
    events = generate_patterned_events(choose_random_item_and_latitude, event_count=400)
    other_test_events = [
        make_event(f"other {index % 3}", 10**6 + index, index, lat=0.5, lon=1.0) for index in range(80)
    ]

    expected_model, expected_options = tune_baseline(model_class, *split_events(events), trial_count=2)
    model, options = tune_baseline(model_class, *split_events(events[:320] + other_test_events), trial_count=2)

    assert options == expected_options
    for parameter, expected_parameter in zip(model.parameters(), expected_model.parameters(), strict=True):
        assert (parameter == expected_parameter).all()


def test_table_evaluates_every_model_on_same_targets(run_cli):
    log_path = write_messages("log.jsonl", generate_patterned_events(choose_by_transition_and_user, event_count=500))
    results = run_cli("study", "wime", log_path, "--only", "comparators", "--trials", 1, "--json").json_output
    result = results["comparators"]
    online_model_names = ["wime_paper", "wime", "frequent", "blend"]
    assert list(result["rows"]) == [*BASELINE_MODEL_CLASSES, "frequent, frozen", *online_model_names]
    assert result["targets"] == 100
    assert result["intervals"]["FPMC"]["hr@1"][0] > result["rows"]["frequent"]["hr@1"]
