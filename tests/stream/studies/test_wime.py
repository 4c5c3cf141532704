"""`nextapp study wime`."""

import pytest
from support.commands import generate_events, write_messages

EVENTS = generate_events(2000)


@pytest.fixture
def log_path():
    return write_messages("log.jsonl", EVENTS)


def test_default_study_answers_non_neural_experiments_and_agrees_with_evaluate(log_path, run_cli):
    results = run_cli("study", "wime", log_path, "--json").json_output
    assert "--neural" in results.pop("comparators")["answer"]
    assert all(result["targets"] and result["rows"] for result in results.values())

    evaluation = run_cli("evaluate", log_path, "--mode", "on-request", "--json").json_output
    expected_hit_rate = evaluation["models"]["wime"]["hr@1"]
    ablations = results["ablations"]["rows"]
    assert ablations["as specified"]["wime hr@1"] == pytest.approx(expected_hit_rate)
    assert ablations["sequences off"]["wime hr@1"] < expected_hit_rate


def test_selected_experiment_is_printed(log_path, run_cli):
    assert "Hit ratio per day" in run_cli("study", "wime", log_path, "--only", "daily").stdout
