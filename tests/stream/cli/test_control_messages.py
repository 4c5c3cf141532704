"""Aliases, impressions, item edits and deletions in commands that run without Kafka."""

import pytest
from support.commands import write_messages
from support.engine_scenarios import make_alias, make_impression, make_withdraw
from support.engines import make_event


@pytest.fixture
def control_message_logs(run_cli):
    """Write the same events and control messages to log.jsonl and log.csv."""
    messages = [make_event("anon", index, "abc"[index % 3]) for index in range(30)]
    messages += [
        make_alias("anon", "u", 30),
        make_impression("u", 31, "ab", "new"),
        make_event("u", 32, "a"),
        make_withdraw("c"),
    ]
    run_cli("inspect", write_messages("log.jsonl", messages), "--write", "log.csv")


def test_evaluate_applies_control_messages_from_jsonl_and_csv(control_message_logs, run_cli):
    for log_path in "log.jsonl", "log.csv":
        summary = run_cli("evaluate", log_path, "--json").json_output
        assert [summary[key] for key in ("alias", "edit", "targets")] == [1, 1, 30]
        assert summary["showings"]["variants"][0]["hr@1"] == 1
        assert summary["modes"]["on-request"]["hr@5"] > 0.8
    assert "on-request" in run_cli("evaluate", "log.csv").stdout


def test_items_rename_updates_stored_state_and_requires_a_new_name(control_message_logs, run_cli):
    run_cli("serve", "--input", "log.csv", "--state", "state")
    assert run_cli("items", "rename", "b", "beta", "--state", "state").exit_code == 0
    assert "beta" in run_cli("state", "show", "u", "--state", "state").json_output["items"]
    assert "new one" in run_cli("items", "rename", "b", "--state", "state").error_line


def test_forget_erases_stored_state_and_persists_across_a_reset(run_cli):
    events = [make_event(user_id, index, index % 2) for index in range(4) for user_id in ("deleted-user", "other-user")]
    log_path = write_messages("log.jsonl", events)
    assert run_cli("serve", "--input", log_path, "--state", "state").exit_code == 0

    assert "Gone from" in run_cli("forget", "deleted-user", "--state", "state").stderr
    assert "hold nothing" in run_cli("state", "show", "deleted-user", "--state", "state").error_line

    assert run_cli("state", "reset", "--yes", "--state", "state").exit_code == 0
    replay_output = run_cli("serve", "--input", log_path, "--state", "state").stdout
    assert replay_output.count("deleted-user") == 0
    assert replay_output.count("other-user") == 4


def test_forget_fails_without_stored_state(run_cli):
    assert "no state" in run_cli("forget", "deleted-user", "--state", "missing").error_line
