"""Exporting a dataset with `nextapp inspect --write`."""

import pytest
from support.commands import generate_events, write_messages
from support.dataset_files import read_dataset_path
from support.engines import make_event, make_forget, make_query
from support.logs import get_messages

parametrize_output_path = pytest.mark.parametrize(
    "output_path", ["clean.csv", "clean.csv.gz", "clean.parquet", "clean.jsonl"]
)


@pytest.fixture
def exported_messages(output_path, run_cli):
    """Write messages to `log.jsonl`, export that file to `output_path` and return the messages."""
    messages = [
        *generate_events(50),
        make_query("=cmd()", 2 * 10**8, id="r1", exclude=["a"]),
        make_event("=cmd()", 2 * 10**8 + 0.5, "'-1", session="s", duration=3.0),
        make_forget("=cmd()"),
    ]
    assert run_cli("inspect", write_messages("log.jsonl", messages), "--write", output_path).exit_code == 0
    return messages


@parametrize_output_path
def test_exported_dataset_round_trips(output_path, exported_messages):
    actual = get_messages(read_dataset_path(output_path))
    assert actual == get_messages(read_dataset_path("log.jsonl"))
    assert [message.item for message in actual] == [message.item for message in exported_messages]


@parametrize_output_path
@pytest.mark.usefixtures("exported_messages")
def test_export_does_not_overwrite_its_input(output_path, run_cli):
    assert "would be overwritten" in run_cli("inspect", output_path, "--write", output_path).error_line
