"""The output of `evaluate` and `inspect` for logs that are small enough to verify by hand."""

from pathlib import Path

import pytest
from support.commands import write_messages
from support.engines import make_event


@pytest.fixture
def log_path():
    """Five events, including a repeat and an item name that is console markup, and then a malformed line."""
    events = [
        make_event("u", 0, "a"),
        make_event("u", 1, "a"),
        make_event("u", 2, "[bold]b"),
        make_event("u", 3, "a"),
        make_event("v", 4, "c"),
    ]
    path = Path(write_messages("log.jsonl", events))
    path.write_text(path.read_text() + "{broken\n")
    return path


def test_evaluate_reports_counts_and_metrics(log_path, run_cli):
    summary = run_cli("evaluate", log_path, "--json", "--models", "ct").json_output
    expected = {"mode": "published", "events": 5, "targets": 2, "merged": 1, "rejected": 1, "users": 2, "items": 3}
    assert {key: summary[key] for key in expected} == expected
    assert summary["first"] == "2020-09-13T12:26:40+00:00"
    assert list(summary["models"]) == ["recent", "frequent", "ct"]
    assert summary["models"]["recent"]["mrr@10"] == 0.25


def test_evaluate_logs_rejected_lines_and_row_counts(log_path, run_cli):
    stderr = run_cli("evaluate", log_path, "--json", "--models", "ct").stderr
    assert "line 6" in stderr
    assert "6 rows read: 4 used, 1 merged, 0 filtered, 1 rejected" in stderr


def test_evaluate_prints_the_mode(log_path, run_cli):
    result = run_cli("evaluate", log_path, "--mode", "on-request", "--splits", "--partitions", 8)
    assert "on-request mode" in result.stdout


def test_evaluate_reports_null_metrics_for_a_log_without_targets(run_cli):
    log_path = write_messages("log.jsonl", [make_event("u", 0, "a")])
    assert run_cli("evaluate", log_path, "--json").json_output["models"]["blend"]["hr@1"] is None
    assert run_cli("evaluate", log_path, "--splits", "--report", "r.html", "--ranks", "r.csv").exit_code == 0


def test_inspect_does_not_interpret_markup_in_item_names(log_path, run_cli):
    assert "[bold]b" in run_cli("inspect", log_path).stdout


def test_inspect_reports_outcomes_per_user(log_path, run_cli):
    summary = run_cli("inspect", log_path, "--json").json_output
    assert summary["per_user"][0] == {"user": "u", "learned": 3, "merged": 1, "duplicate": 0, "late": 0}
