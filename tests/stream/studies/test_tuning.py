"""`nextapp tune`: isolation of the test targets, resumption, and the settings file."""

import tomllib
from pathlib import Path

import polars as pl
import pytest
from nextapp.stream.settings import SplitSettings
from nextapp.stream.studies.protocol import split_sessions
from support.commands import generate_events, write_messages
from support.engines import BASE_TIMESTAMP, make_event
from support.sessionized_events import sessionize_messages

EVENTS = generate_events(4000)


def get_test_event_keys(protocol):
    """Return the user and timestamp of each event that `protocol` reserves for the test."""
    if protocol == "prequential":
        return {(event.user, event.ts) for event in EVENTS[2000:]}
    (split,) = split_sessions(sessionize_messages(EVENTS), SplitSettings(windows=1, test_sessions=10))
    return set(split.test.select("user", "ts").rows())


def replace_items(event_keys):
    """Return `EVENTS` with two alternating items in the events whose user and timestamp are in `event_keys`."""
    events = list(EVENTS)
    for index, event in enumerate(EVENTS):
        if (event.user, event.ts) in event_keys:
            events[index] = make_event(event.user, event.ts - BASE_TIMESTAMP, "mail" if index % 2 else "maps")
    return events


@pytest.mark.parametrize(("protocol", "protocol_flags"), [("prequential", ()), ("thesis", ("--test-sessions", 10))])
def test_held_out_events_do_not_affect_search(protocol, protocol_flags, run_cli):
    def run_tuning(events, output_stem):
        log_path = write_messages("log.jsonl", events)
        flags = ("--model", "sr", "--trials", 10, "--protocol", protocol, *protocol_flags)
        result = run_cli("tune", log_path, *flags, "--out", f"{output_stem}.toml", "--json").json_output
        return result, Path(f"{output_stem}.trials").read_text().splitlines()[1:]

    original_result, original_trials = run_tuning(EVENTS, "original")
    modified_result, modified_trials = run_tuning(replace_items(get_test_event_keys(protocol)), "modified")

    assert modified_result["options"] == original_result["options"]
    assert modified_trials == original_trials
    assert modified_result["tuned"] != original_result["tuned"]


@pytest.mark.parametrize("sampler", ["tpe", "random"])
def test_interrupted_search_resumes_and_writes_usable_settings(sampler, run_cli):
    log_path = write_messages("log.jsonl", EVENTS)
    flags = ("--model", "vstan", "--sampler", sampler, "--session-gap", "10m", "--set", "vstan.k=20", "--json")
    command = ("tune", log_path, *flags)
    expected = run_cli(*command, "--trials", 20, "--out", "uninterrupted.toml").json_output

    # A search that stopped while writing a journal line resumes to the same result.
    journal_path = Path("tuned.trials")
    run_cli(*command, "--trials", 11)
    journal_path.write_text(journal_path.read_text() + '["truncat')
    assert run_cli(*command, "--trials", 20).json_output == expected
    assert journal_path.read_text() == Path("uninterrupted.trials").read_text()

    # The journal is rejected under different settings.
    assert "another log or other settings" in run_cli(*command, "--repeats", "keep").error_line

    # The settings file has the flags and the tuned options, and `serve` accepts it.
    settings = tomllib.loads(Path("tuned.toml").read_text())
    assert settings["session_gap"] == 600
    assert settings["options"]["vstan"] == {"k": "20"} | expected["options"]
    assert len(run_cli("serve", "--input", log_path, "--config", "tuned.toml").stdout.splitlines()) == len(EVENTS)

    # `evaluate` reproduces the reported hit rate from the settings file.
    assert run_cli("evaluate", log_path, "--config", "tuned.toml", "--ranks", "ranks.parquet").exit_code == 0
    target_count = expected["targets"]
    test_ranks = pl.read_parquet("ranks.parquet")["vstan"][-target_count:]
    assert (test_ranks == 1).sum() / target_count == expected["tuned"]["hr@1"]
