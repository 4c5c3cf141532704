"""`serve --input`, within one run and across runs that share a state store."""

import json
import subprocess

import pytest
from support.commands import generate_events, write_messages
from support.engines import make_event

from deploy.processes import NEXTAPP_COMMAND


@pytest.mark.parametrize(
    ("flags", "expected_error"),
    [
        ("--max-users 3", "would evict 5 of its 8 users"),
        ("--user-items 9", "below the 240"),
        ("--set ct.max_kb=2", "below the 80"),
    ],
)
def test_lowered_limit_that_discards_state_requires_allow_cuts(flags, expected_error, run_cli):
    command = ("serve", "--state", "s", "--input")
    run_cli(*command, write_messages("log.jsonl", generate_events(300)))
    next_log_path = write_messages("later.jsonl", [make_event("simulated-1", 10**8, "a")])
    assert run_cli(*command, "log.jsonl", "--max-users", 8).exit_code == 0
    assert expected_error in run_cli(*command, next_log_path, *flags.split()).error_line
    assert run_cli(*command, next_log_path, *flags.split(), "--allow-cuts").exit_code == 0


def test_evicted_user_gets_a_tombstone(run_cli):
    events = [make_event(user_id, seconds, "a") for seconds, user_id in enumerate("abac")]
    result = run_cli("serve", "--input", write_messages("log.jsonl", events), "--max-users", 2)
    assert json.loads(result.stdout.splitlines()[-1]) == {"type": "forget", "user": "b"}


def test_serve_skips_only_the_input_that_it_has_already_processed(run_cli):
    def serve_events(path, events):
        return run_cli("serve", "--input", write_messages(path, events), "--state", "s").stdout

    events = generate_events(600)
    expected = run_cli("serve", "--input", write_messages("all.jsonl", events)).stdout
    outputs = [serve_events("log.jsonl", events[:event_count]) for event_count in (200, 200, 450)]
    outputs.append(serve_events("next.jsonl", events[450:]))
    assert "".join(outputs) == expected
    assert run_cli("serve", "--input", "log.jsonl", "--state", "s").stdout == ""

    # A file whose processed prefix has changed is a new input.
    events[3].item = "changed"
    assert len(serve_events("log.jsonl", events[:450]).splitlines()) == 450


def test_standard_input_is_processed_line_by_line_and_never_skipped():
    command = [*NEXTAPP_COMMAND, "serve", "--input", "-", "--state", "s", "--listen", "0"]
    for expected_outcome in ("1 used", "1 duplicate"):
        with subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE
        ) as process:
            process.stdin.write(b'{"user": "u", "ts": 1600000000, "item": "a"}\nnonsense\n')
            process.stdin.flush()
            assert json.loads(process.stdout.readline())["items"] == ["a"]
            process.terminate()
            assert process.wait(60) == 0
            stderr = process.stderr.read().decode()
        assert expected_outcome in stderr
        assert "line 2" in stderr
