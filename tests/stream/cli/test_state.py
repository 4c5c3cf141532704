"""The `state` commands."""

import re
from pathlib import Path

import pytest
from support.commands import write_messages
from support.engines import make_event, make_forget


@pytest.fixture
def run_with_state(run_cli):
    return lambda *arguments: run_cli(*arguments, "--state", "s")


@pytest.fixture
def populated_state(run_with_state):
    events = [
        make_event("secret-ann", 0, "a", lat=1.0, lon=2.0),
        make_event("bo", 1, "b"),
        make_event("secret-ann", 2, "c"),
    ]
    run_with_state("serve", "--input", write_messages("log.jsonl", events))


def test_list_prints_each_checkpoint(populated_state, run_with_state):
    (row,) = run_with_state("state", "list", "--json").json_output
    assert (row["offset"], row["users"], row["status"]) == (3, 2, "good")


def test_show_prints_the_data_of_a_user(populated_state, run_with_state):
    user_data = run_with_state("state", "show", "secret-ann").json_output
    assert user_data["items"] == ["c", "a"]
    assert user_data["first_place"] == {"lat": 1, "lon": 2}
    assert user_data["events"] == 2


def test_deleted_user_is_absent_from_show_and_from_every_file(populated_state, run_with_state):
    result = run_with_state("serve", "--input", write_messages("erase.jsonl", [make_forget("secret-ann")]))
    assert result.json_output == {"type": "forget", "user": "secret-ann"}
    assert "nothing about 'secret-ann'" in run_with_state("state", "show", "secret-ann").error_line
    assert not any(b"secret-ann" in path.read_bytes() for path in Path("s").rglob("*") if path.is_file())


def test_reset_removes_incompatible_state(populated_state, run_with_state):
    run_with_state("serve", "--input", write_messages("erase.jsonl", [make_forget("secret-ann")]))
    assert "state reset --state s" in run_with_state("serve", "--input", "log.jsonl", "--private").error_line
    assert run_with_state("state", "reset").exit_code == 0
    assert run_with_state("state", "list", "--json").json_output == []


def test_promote_replaces_the_state_and_can_be_reverted(run_with_state):
    def get_event_count(*flags):
        return run_with_state("state", "show", "u", *flags).json_output["events"]

    main_events = [make_event("u", index, index) for index in range(9)]
    run_with_state("serve", "--input", write_messages("log.jsonl", main_events))
    run_with_state("serve", "--name", "trial", "--input", write_messages("log.jsonl", [make_event("u", 0, "a")]))
    result = run_with_state("state", "promote", "--from", "trial")
    assert get_event_count() == get_event_count("--name", "trial") == 1

    backup_name = re.search(r"main-until-[\w-]+", result.stderr)[0]
    assert run_with_state("state", "promote", "--from", backup_name).exit_code == 0
    assert get_event_count() == 9
