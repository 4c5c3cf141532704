"""Paired comparison of two configurations with `compare` and `nextapp compare`."""

from pathlib import Path

import pytest
from nextapp.stream import NextappError, compare, evaluate
from support.commands import generate_events, write_messages


@pytest.fixture
def dataset_path():
    """Write a dataset and the configuration files `a.toml` and `b.toml`, and return the path of the dataset."""
    Path("a.toml").write_text('models = ["frequent"]')
    Path("b.toml").write_text('models = ["ct"]')
    return write_messages("log.jsonl", generate_events(2000))


def test_paired_difference_matches_evaluate_and_the_sum_of_contributions(dataset_path):
    comparison = compare(dataset_path, "a.toml", {"models": ["ct"]})
    mrr_by_model = dict(evaluate(dataset_path, models="ct")["model", "mrr@10"].rows())
    overall = comparison.filter(by="all", figure="mrr@10").row(0, named=True)
    assert 0 < overall["low"] < overall["difference"]
    assert overall["difference"] == pytest.approx(mrr_by_model["ct"] - mrr_by_model["frequent"])
    assert comparison.filter(by="time")["contribution"].sum() == pytest.approx(overall["difference"])


def test_json_output_matches_the_python_api(dataset_path, run_cli):
    expected_rows = compare(dataset_path, "a.toml", {"models": ["ct"]}).to_dicts()
    assert run_cli("compare", dataset_path, "a.toml", "b.toml", "--json").json_output["rows"] == expected_rows


def test_text_output_names_the_better_configuration_and_no_user_id(dataset_path, run_cli):
    output = run_cli("compare", dataset_path, "a.toml", "b.toml").stdout
    assert "b.toml is ahead of a.toml" in output
    assert "simulated-" not in output


def test_identical_configurations_are_reported_as_equal(dataset_path, run_cli):
    assert "level with" in run_cli("compare", dataset_path, "a.toml", "a.toml").stdout


def test_targets_of_only_one_configuration_are_counted_as_unpaired(dataset_path, run_cli):
    Path("c.toml").write_text('models = ["ct"]\ndrop = ["mail"]')
    assert run_cli("compare", dataset_path, "b.toml", "c.toml", "--json").json_output["unpaired"]["a"] > 0


def test_single_configuration_file_is_an_error(dataset_path, run_cli):
    assert "two files of settings" in run_cli("compare", dataset_path, "a.toml").error_line


def test_misspelled_setting_raises_with_a_suggestion(dataset_path):
    with pytest.raises(NextappError, match="did you mean models"):
        compare(dataset_path, {"modles": "ct"}, {})
