"""State written in format 2 by the released code loads completely. Never regenerate tests/fixtures/format-2-*."""

import io
import json
import zipfile
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import zstandard
from nextapp.stream import Predictor
from support.commands import require_dependencies
from support.format2 import (
    PLUGIN,
    apply_message,
    assert_matches,
    collect_metrics,
    extract_state,
    read_json,
    save_as_store,
    show_user,
    summarize_users,
)
from support.format2_deployment import CONFIG_PATH

PREDICTOR = read_json("format-2-predictor/expected")
DEPLOYMENT = read_json("format-2-deployment/expected")
# Loading derives each item's key from its name, and saving assigns new offsets to the lists that it packs.
RECOMPUTED_PATH_SUFFIXES = "/timelines/items/key", "/heads/start"


def extract_checkpoint(fixture_name, partition=0):
    """Extract a fixture as the state store ./state. Return the path of the partition's newest manifest."""
    extract_state(fixture_name, "state")
    return max(Path(f"state/main/partition-{partition}").glob("*.snapshot"))


def write_log(path, messages):
    Path(path).write_text("".join(json.dumps(message) + "\n" for message in messages))
    return path


def read_archive(data):
    """Return an archive's JSON header and its arrays by name, without the product's decoders."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        envelope = json.loads(archive.read("header.json"))
        arrays = {name: np.load(archive.open(f"{index}.npy")) for index, name in enumerate(envelope["arrays"])}
    return envelope["header"], arrays


def read_shared_state(manifest_path):
    """Return the header and the arrays of the .shared file, which is inside the manifest's archive or next to it."""
    manifest, embedded_files = read_archive(manifest_path.read_bytes())
    name = manifest["shared"][0]
    data = embedded_files[name].tobytes() if embedded_files else manifest_path.with_name(name).read_bytes()
    return read_archive(zstandard.decompress(data))


def flatten_columns(value, path=""):
    """Yield (path, value) for each JSON scalar and each array field. The elements of a list share one path."""
    if isinstance(value, dict):
        for key, child in value.items():
            yield from flatten_columns(child, f"{path}/{key}")
    elif isinstance(value, list | tuple):
        for child in value:
            yield from flatten_columns(child, path)
    elif isinstance(value, np.ndarray) and value.dtype.names:
        yield from flatten_columns({name: value[name] for name in value.dtype.names}, path)
    elif isinstance(value, np.ndarray):
        yield path, np.trim_zeros(value.ravel(), "b").tobytes()  # Trailing zeros are spare capacity.
    else:
        yield path, value


def group_columns(value):
    columns = {}
    for path, cell in flatten_columns(value):
        columns.setdefault(path, []).append(repr(cell))
    return {path: tuple(sorted(cells)) for path, cells in columns.items()}


def find_lost_columns(original, rewritten):
    """Return the paths in `original` whose values are not in `rewritten` under any name.

    A field that is renamed with a migration passes. One that is renamed without a migration loads as zeros and fails.
    """
    original_columns = group_columns(original)
    lost_values = Counter(original_columns.values()) - Counter(group_columns(rewritten).values())
    return [path for path, values in original_columns.items() if values in lost_values]


def test_saved_predictor_reproduces_the_recorded_results(run_cli):
    predictor = Predictor.load(extract_checkpoint("format-2-predictor"), own_models=[PLUGIN])
    assert_matches(summarize_users(run_cli, "state", PREDICTOR["users"]), PREDICTOR["users"])
    assert_matches(collect_metrics(predictor), PREDICTOR["metrics"])

    for index, step in enumerate(PREDICTOR["steps"]):
        assert_matches(apply_message(predictor, step["message"]), step["expected"], f"steps[{index}]")

    assert_matches(collect_metrics(predictor), PREDICTOR["final_metrics"])
    save_as_store(predictor, "final")
    assert_matches(summarize_users(run_cli, "final", PREDICTOR["final_users"]), PREDICTOR["final_users"])


@pytest.mark.parametrize(
    ("fixture_name", "partition"),
    [("format-2-predictor", 0), ("format-2-private", 0), ("format-2-deployment", 0), ("format-2-deployment", 1)],
)
def test_load_and_save_preserves_every_shared_field(fixture_name, partition):
    original_path = extract_checkpoint(fixture_name, partition)
    rewritten_path = save_as_store(Predictor.load(original_path, own_models=[PLUGIN]), "rewritten")
    lost_paths = find_lost_columns(read_shared_state(original_path), read_shared_state(rewritten_path))
    assert [path for path in lost_paths if not path.endswith(RECOMPUTED_PATH_SUFFIXES)] == []


@pytest.mark.parametrize(
    ("fixture_name", "partition"), [("format-2-predictor", 0), ("format-2-deployment", 0), ("format-2-deployment", 1)]
)
def test_load_and_save_preserves_every_user_field(run_cli, fixture_name, partition):
    predictor = Predictor.load(extract_checkpoint(fixture_name, partition), own_models=[PLUGIN])
    recorded = read_json(f"{fixture_name}/expected")
    users = [user for user, summary in recorded["users"].items() if summary["partition"] == partition]
    assert users
    # Repeating a user's last `shown` message changes no value, but decodes their record and encodes it again.
    for message in recorded["last_shown"]:
        apply_message(predictor, message)
    save_as_store(predictor, "rewritten")

    for user in users:
        original = show_user(run_cli, "state", user)
        rewritten = show_user(run_cli, "rewritten", user)
        assert find_lost_columns(original["stored"], rewritten["stored"]) == [], user
        assert rewritten["aliases"] == original["aliases"]


def test_state_show_prints_the_recorded_users(run_cli):
    extract_state("format-2-deployment", "state")
    assert_matches(summarize_users(run_cli, "state", DEPLOYMENT["users"]), DEPLOYMENT["users"])
    for user, expected in DEPLOYMENT["stored"].items():
        assert find_lost_columns(expected, show_user(run_cli, "state", user)["stored"]) == []
    assert run_cli("state", "show", "forgotten", "--state", "state").exit_code != 0


def test_private_state_resumes_after_the_rows_that_were_read(run_cli):
    recorded = read_json("format-2-private/expected")
    extract_state("format-2-private", "state")
    result = run_cli("serve", "--input", write_log("log.jsonl", recorded["messages"]), "--private", "--state", "state")
    assert result.exit_code == 0, result.stderr
    assert_matches([json.loads(line) for line in result.stdout.splitlines()], recorded["predictions"])
    assert_matches(summarize_users(run_cli, "state", recorded["final_users"]), recorded["final_users"])


def test_deletion_log_applies_to_a_new_deployment(run_cli):
    extract_state("format-2-deployment", "state")
    events = DEPLOYMENT["forgotten_events"]  # Only the last is later than its user's deletion cutoff.
    result = run_cli("serve", "--input", write_log("log.jsonl", events), "--state", "state", "--name", "second")
    assert (result.json_output["user"], result.json_output["ts"]) == (events[-1]["user"], events[-1]["ts"])


def test_versions_list_prints_the_recorded_versions(run_cli):
    extract_state("format-2-deployment", "state")
    assert_matches(run_cli("versions", "list", "--json", "--state", "state").json_output, DEPLOYMENT["versions"])


def test_training_continues_from_the_stored_parameters(run_cli):
    require_dependencies(modules=["torch"])
    extract_state("format-2-deployment", "state")
    assert run_cli("versions", "resume", "--state", "state").exit_code == 0
    log_path = write_log("log.jsonl", DEPLOYMENT["training_events"])
    result = run_cli("train", log_path, "--config", CONFIG_PATH, "--state", "state")
    assert result.exit_code == 0, result.stderr

    old_versions = DEPLOYMENT["versions"]["versions"]
    all_versions = run_cli("versions", "list", "--json", "--state", "state").json_output["versions"]
    new_versions = all_versions[len(old_versions) :]
    live_item_counts = {version["model"]: version["items"] for version in old_versions if version["status"] == "live"}
    assert {version["model"] for version in new_versions} == live_item_counts.keys()
    for version in new_versions:
        assert version["rival_score"] > 0
        assert version["items"] >= live_item_counts[version["model"]]
