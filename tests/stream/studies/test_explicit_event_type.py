"""A study gives the same results whether a file states the type of its events or leaves it empty."""

from pathlib import Path

from support.commands import generate_events
from support.logs import DEFAULT_HEADER, format_csv


def run_change_experiment(run_cli, event_type):
    rows = [(event.user, event.ts, event.item, event_type) for event in generate_events(900, user_count=2)]
    Path("log.csv").write_text(format_csv(rows, [*DEFAULT_HEADER, "type"]))
    return run_cli("study", "wime", "log.csv", "--only", "change", "--json").json_output["change"]


def test_change_experiment_uses_events_with_an_explicit_type(run_cli):
    result = run_change_experiment(run_cli, event_type="event")
    assert "wime" in result["rows"]
    assert result == run_change_experiment(run_cli, event_type="")
