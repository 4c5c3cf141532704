"""Upgrade of a deployment whose state is in format 1. Never regenerate tests/fixtures/format-1-deployment."""

import contextlib
import gzip
import io
import json
import zipfile
from pathlib import Path

import kafka
import pytest
from nextapp.stream.kafka.client.protocols import OffsetCommit
from nextapp.stream.state.archive import Archive
from nextapp.stream.training.version_store import VersionStore
from support.faults import find_uncommitted_checkpoint_files, kill_workers_when
from support.paths import FIXTURES_DIRECTORY

FIXTURE_DIRECTORY = FIXTURES_DIRECTORY / "format-1-deployment"
RECORDED = json.loads(gzip.decompress((FIXTURE_DIRECTORY / "deployment.json.gz").read_bytes()))


def create_expired_events_topic(deployment):
    """Create an events topic that has no records and whose end offsets are the recorded commits."""
    end_offsets = {commit["partition"]: commit["offset"] for commit in RECORDED["partitions"]}
    deployment.send_raw_records(
        (partition, b"key", b"expired") for partition, end_offset in end_offsets.items() for _ in range(end_offset)
    )
    topic = deployment.cluster.get_topic(deployment.kafka_settings.events_topic)
    with contextlib.closing(kafka.KafkaAdminClient(bootstrap_servers=deployment.kafka_settings.kafka[0])) as client:
        client.delete_records(
            {kafka.TopicPartition(topic.name, partition): offset for partition, offset in end_offsets.items()}
        )
    return topic


def replace_recorded_topic(text, topic):
    """Replace the recorded topic's id and name in the JSON `text` with those of `topic`."""
    return text.replace(RECORDED["topic_id"], topic.id).replace(f'"{RECORDED["topic"]}"', f'"{topic.name}"')


def restore_state_files(deployment, topic):
    state_directory = FIXTURE_DIRECTORY / "state"
    for source_path in state_directory.rglob("*.gz"):
        data = gzip.decompress(source_path.read_bytes())
        target_path = Path(deployment.state_url, source_path.relative_to(state_directory)).with_suffix("")
        target_path.parent.mkdir(parents=True, exist_ok=True)
        if target_path.suffix != ".snapshot":
            target_path.write_bytes(data)
            continue
        with zipfile.ZipFile(io.BytesIO(data)) as source, zipfile.ZipFile(target_path, "w") as target:
            for name in source.namelist():
                content = source.read(name)
                if name == "header.json":
                    content = replace_recorded_topic(content.decode(), topic)
                target.writestr(name, content)


def restore_commits(deployment, topic):
    group = deployment.kafka_settings.group
    commits = {
        commit["partition"]: OffsetCommit(commit["offset"], replace_recorded_topic(commit["metadata"], topic))
        for commit in RECORDED["partitions"]
    }
    deployment.cluster.get_committed_offsets(group, topic.name)  # Blocks until the group coordinator is available.
    deployment.cluster.alter_group_offsets(group, topic.name, commits)


def assert_users_match_recording(deployment, run_cli):
    for user, expected in RECORDED["users"].items():
        actual = run_cli("state", "show", user, "--state", deployment.state_url).json_output
        assert (actual["partition"], actual["events"]) == (expected["partition"], expected["events"])
        assert actual["lists"]["blend"][: len(expected["items"])] == expected["items"]
    result = run_cli("state", "show", RECORDED["forgotten"], "--state", deployment.state_url)
    assert "nothing about" in result.error_line


def assert_new_predictions_match_recording(deployment):
    cases = sorted(RECORDED["further"], key=lambda case: case["partition"])
    deployment.send_raw_records(
        (case["partition"], case["event"]["user"].encode(), json.dumps(case["event"]).encode()) for case in cases
    )
    deployment.wait_until_consumed(deployment.start_worker())
    records = deployment.read_records(deployment.kafka_settings.predictions_topic)
    predictions = [json.loads(record.value) for _, record in records]
    predictions.sort(key=lambda prediction: tuple(prediction["source"].values()))
    last_items = {}
    for prediction, case in zip(predictions, cases, strict=True):
        event = case["event"]
        if event["item"] == last_items.get(event["user"]):
            continue  # Unlike the recorded release, this one ranks again after a merged repeat.
        last_items[event["user"]] = event["item"]
        assert (prediction["items"], prediction.get("degraded")) == (case["items"][:10], None)
        assert prediction["scores"] == pytest.approx(case["scores"][:10], abs=1e-4)


def test_upgrade_preserves_all_users_when_worker_is_killed_during_migration(create_deployment, run_cli):
    deployment = create_deployment(2)
    topic = create_expired_events_topic(deployment)
    restore_state_files(deployment, topic)
    restore_commits(deployment, topic)

    migrating_worker = deployment.start_worker()

    def is_migrating():
        return migrating_worker.output.count("being migrated") > migrating_worker.output.count("partition restored")

    kill_workers_when([migrating_worker], is_migrating, "a migration")
    checkpointing_worker = deployment.start_worker("--snapshot-every", "1s")
    kill_workers_when(
        [checkpointing_worker], lambda: find_uncommitted_checkpoint_files(deployment), "the first checkpoint"
    )

    worker = deployment.start_worker()
    deployment.wait_for_rebalance(worker)
    assert worker.stop() == 0

    store = deployment.checkpoint_store
    manifest_paths = [store.list_checkpoints(partition)[0].path for partition in (0, 1)]
    assert [Archive(store.read(path)).format for path in manifest_paths] == [2, 2]
    assert_users_match_recording(deployment, run_cli)
    assert_new_predictions_match_recording(deployment)
    assert VersionStore(deployment.state_url).read_version(RECORDED["neural_version"]).metadata.promoted
