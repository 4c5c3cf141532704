"""`nextapp study thesis`."""

import json
from pathlib import Path

import polars as pl
import pytest
from nextapp.stream.studies.thesis import NON_NEURAL_MODELS
from support.commands import generate_events, require_dependencies, write_messages

EVENTS = generate_events(4000)
LOG_EVENT_COUNT = 1500
CATEGORIES_PATH = "categories.csv"
SPLIT_FLAGS = ("--test-sessions", 5, "--long-session", 4, "--windows", 2, "--min-item-events", 1)


@pytest.fixture
def log_path():
    return write_messages("log.jsonl", EVENTS[:LOG_EVENT_COUNT])


@pytest.fixture
def categories(log_path, run_cli):
    """Write the category template and fill it in: an item's category is its initial, and the top item has none."""
    assert run_cli("study", "thesis", log_path, "--write-categories", CATEGORIES_PATH).exit_code == 0
    is_categorized = pl.int_range(pl.len()) > 0
    table = pl.read_csv(CATEGORIES_PATH).with_columns(category=pl.when(is_categorized).then(pl.col("item").str.head(1)))
    table.write_csv(CATEGORIES_PATH)
    return table


@pytest.fixture
def run_study(log_path, categories, run_cli):
    """Return a function that runs the study with categories and further flags, and returns its JSON output."""

    def run(*flags):
        command = ("study", "thesis", log_path, "--categories", CATEGORIES_PATH, *SPLIT_FLAGS)
        return run_cli(*command, *flags, "--json").json_output

    return run


def test_category_template_does_not_overwrite_existing_file(log_path, categories, run_cli):
    assert "not overwritten" in run_cli("study", "thesis", log_path, "--write-categories", CATEGORIES_PATH).error_line


def test_json_file_matches_standard_output(run_study):
    results = run_study("--session-start", "alarm")
    assert results == json.loads(Path("study-thesis.json").read_text())


def test_derived_experiments_are_consistent_with_main_experiment(run_study, categories):
    results = run_study()
    main_result = results["main"]
    assert list(main_result["rows"]) == [*NON_NEURAL_MODELS, "frequent"]
    assert sum(results["positions"]["rows"]["targets"].values()) == main_result["targets"]
    assert 0 < results["long_test"]["targets"] < main_result["targets"]
    for model_name, row in main_result["rows"].items():
        assert results["category"]["rows"][model_name]["hr@5"] >= row["hr@5"]
    uncategorized_fraction = categories["events"][0] / LOG_EVENT_COUNT
    assert f"{uncategorized_fraction:.1%} of events have no category" in Path("study-thesis.html").read_text()


def test_next_session_experiment_has_targets(categories, run_cli):
    log_path = write_messages("days.jsonl", EVENTS)
    flags = ("--categories", CATEGORIES_PATH, "--windows", 1, "--only", "sequence", "--out", "days", "--json")
    assert run_cli("study", "thesis", log_path, *flags).json_output["sequence"]["targets"] > 0


def test_embedding_experiment_exports_and_analyzes_vectors(run_study):
    require_dependencies(modules=["torch", "sklearn"])
    results = run_study("--only", "embeddings", "--vectors", "vectors.parquet")
    item_count = sum(row["items"] for row in results["clusters"]["rows"].values())
    assert pl.read_parquet("vectors.parquet").shape == (item_count, 129)
    assert 0 < results["embeddings"]["rows"]["nearest neighbour"]["by chance"] < 0.5


def test_unknown_experiment_is_rejected(log_path, run_cli):
    assert "no experiment 'nope'" in run_cli("study", "thesis", log_path, "--only", "nope").error_line
