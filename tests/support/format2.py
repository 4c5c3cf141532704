"""Loads tests/fixtures/format-2-* and collects the outputs that were recorded with them."""

import gzip
import json
import shutil
from pathlib import Path

import pytest

from .paths import FIXTURES_DIRECTORY

PLUGIN = "support.format2_plugin:Successors"
SCORE_TOLERANCE = 1e-4


def read_json(name):
    return json.loads(gzip.decompress((FIXTURES_DIRECTORY / f"{name}.json.gz").read_bytes()))


def extract_state(name, output_directory):
    """Decompress the state store of the fixture `name` into `output_directory`."""
    source_directory = FIXTURES_DIRECTORY / name / "state"
    for source in source_directory.rglob("*.gz"):
        target = Path(output_directory, source.relative_to(source_directory)).with_suffix("")
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(gzip.decompress(source.read_bytes()))


def assert_matches(actual, expected, path="$"):
    """Compare JSON values. Floats may differ by SCORE_TOLERANCE, and objects in `actual` may have additional keys."""
    if isinstance(expected, dict):
        assert expected.keys() <= actual.keys(), f"{path} lacks the keys {expected.keys() - actual.keys()}"
        for key, value in expected.items():
            assert_matches(actual[key], value, f"{path}.{key}")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), f"{path} has {len(actual)} elements, expected {len(expected)}"
        for index, value in enumerate(expected):
            assert_matches(actual[index], value, f"{path}[{index}]")
    elif isinstance(expected, float):
        approximation = pytest.approx(expected, abs=SCORE_TOLERANCE)
        assert actual == approximation, f"{path} is {actual!r}, expected {expected!r}"
    else:
        assert actual == expected, f"{path} is {actual!r}, expected {expected!r}"


def show_user(run_cli, state_directory, user):
    return run_cli("state", "show", user, "--state", state_directory).json_output


def summarize_users(run_cli, state_directory, users):
    """Return `state show` for each user, including each model's list, without the write time and the record layout."""
    outputs = {user: show_user(run_cli, state_directory, user) for user in users}
    return {
        user: {key: value for key, value in output.items() if key not in {"as_of", "bytes", "stored"}}
        for user, output in outputs.items()
    }


def save_as_store(predictor, state_directory):
    """Save `predictor` as the only checkpoint of a state store, which `state show` can read. Return the file's path."""
    shutil.rmtree(state_directory, ignore_errors=True)
    path = Path(state_directory, "main/partition-0/0-0-saved.snapshot")
    path.parent.mkdir(parents=True)
    predictor.save(path)
    return path


def apply_message(predictor, message):
    """Call the Predictor method for the JSON `message`. Return the list for a query, else the user's current list."""
    arguments = dict(message)
    message_type = arguments.pop("type", "event")
    if message_type == "query":
        prediction = predictor.predict(**arguments, explain=True)
    else:
        getattr(predictor, "learn_one" if message_type == "event" else message_type)(**arguments)
        if message_type not in {"event", "signal"}:
            return None
        # Without ts, predict() uses the wall clock for an unknown user.
        is_known = predictor.predict(message["user"], message["ts"]).known
        prediction = predictor.predict(message["user"], None if is_known else message["ts"])
    return {
        "items": list(prediction),
        "scores": list(prediction.values()),
        "known": prediction.known,
        "why": prediction.why,
    }


def collect_metrics(predictor):
    return {
        "published": predictor.figures(),
        "on-request": predictor.figures("on-request"),
        "variants": predictor.variants(),
    }
