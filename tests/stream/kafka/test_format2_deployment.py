"""Upgrade of a deployment whose state is in format 2. Never regenerate tests/fixtures/format-2-*."""

import json
import shutil
import zipfile
from pathlib import Path

import pytest
from support.format2 import assert_matches, read_json, summarize_users
from support.format2_deployment import (
    create_topic,
    read_predictions,
    restore_commits,
    restore_deployment,
    scrape_state_metrics,
    send_records,
    start_worker,
)
from support.topics import post_predict

from deploy.processes import fetch_url

RECORDED = read_json("format-2-deployment/expected")


def read_commit_metadata(deployment):
    commits = deployment.cluster.get_committed_offsets(
        deployment.kafka_settings.group, deployment.kafka_settings.events_topic
    )
    return [json.loads(commits[partition].metadata) for partition in range(deployment.partition_count)]


def read_newest_origins(deployment):
    origins = []
    for partition in range(deployment.partition_count):
        manifest_path = max(Path(deployment.state_url, f"main/partition-{partition}").glob("*.snapshot"))
        with zipfile.ZipFile(manifest_path) as manifest:
            origins.append(json.loads(manifest.read("header.json"))["header"]["origin"])
    return origins


@pytest.mark.parametrize("has_local_files", [True, False], ids=["local_files", "store_only"])
def test_worker_reproduces_recorded_results(create_deployment, run_cli, has_local_files):
    deployment = create_deployment(2)
    restore_deployment(deployment, RECORDED)
    local_directory = Path(deployment.state_url, "local.users")
    local_files = set(local_directory.rglob("*.db"))
    assert len(local_files) == 2
    if not has_local_files:
        shutil.rmtree(local_directory)

    worker = start_worker(deployment)
    deployment.wait_for_rebalance(worker)
    if has_local_files:  # A worker deletes a local file that it cannot match to the checkpoint.
        assert set(local_directory.rglob("*.db")) == local_files
    assert_matches(scrape_state_metrics(worker), RECORDED["metrics"])
    for index, exchange in enumerate(RECORDED["requests"]):
        response = post_predict(worker.url, **exchange["request"])
        assert_matches(response, [200, exchange["expected"]], f"requests[{index}]")

    for records in RECORDED["batches"]:
        send_records(deployment, deployment.kafka_settings.events_topic, records)
        deployment.wait_until_consumed(worker)
    predictions = read_predictions(deployment)
    assert predictions.keys() == RECORDED["predictions"].keys()
    assert_matches(predictions, RECORDED["predictions"])
    assert_matches(scrape_state_metrics(worker), RECORDED["final_metrics"])
    assert worker.stop() == 0, worker.output
    assert_matches(summarize_users(run_cli, deployment.state_url, RECORDED["final_users"]), RECORDED["final_users"])


def test_worker_preserves_commit_metadata_and_checkpoint_origin(create_deployment):
    """Names are compared too, because a released worker in the same group reads both during a rolling upgrade."""
    deployment = create_deployment(2)
    restore_deployment(deployment, RECORDED)
    expected_metadata = read_commit_metadata(deployment)
    expected_origins = read_newest_origins(deployment)

    deployment.send_raw_records((partition, b"key", b"not JSON") for partition in range(deployment.partition_count))
    worker = start_worker(deployment).wait_until_ready()
    deployment.wait_until_consumed(worker)
    assert worker.stop() == 0, worker.output

    # The recorded commits precede the last checkpoint, whose erased_below the restarted worker commits.
    for metadata, origin in zip(expected_metadata, expected_origins, strict=True):
        metadata.update(address=worker.url, erased_below=origin["erased_below"])
    assert_matches(read_commit_metadata(deployment), expected_metadata)
    assert_matches(
        read_newest_origins(deployment), [origin | {"offset": origin["offset"] + 1} for origin in expected_origins]
    )


def test_commit_metadata_blocks_worker_during_unfinished_repartition(create_deployment):
    deployment = create_deployment(2)
    topic = restore_deployment(deployment, RECORDED)
    restore_commits(
        deployment, deployment.kafka_settings.group, topic, RECORDED | {"commits": RECORDED["repartition_commits"]}
    )
    worker = start_worker(deployment)
    assert worker.popen.wait(300) != 0
    assert "nextapp state repartition" in worker.output


def test_ingest_resumes_from_its_commit_metadata(create_deployment):
    """The metadata says that the source had one partition, so --start-at end does not apply to the second."""
    deployment = create_deployment()
    group = f"{deployment.kafka_settings.group}-ingest"
    source = create_topic(deployment, f"analytics-{deployment.kafka_settings.group}", 2)
    committed_offset = RECORDED["ingest"]["commits"][0]["offset"]
    events = [(0, "already-ingested")] * committed_offset + [(0, "after-commit"), (1, "new-partition")]
    deployment.send_raw_records(
        [
            (partition, None, json.dumps({"user": user, "ts": 1.6e9, "item": "mail"}).encode())
            for partition, user in events
        ],
        source.name,
    )
    restore_commits(deployment, group, source, RECORDED["ingest"])

    ingest = deployment.start_service("ingest", "--from", source.name, "--start-at", "end", "--delay", "0.1s")
    deployment.wait_until_consumed(ingest, group, source.name)
    assert ingest.stop() == 0, ingest.output
    keys = sorted(record.key for _, record in deployment.read_records(deployment.kafka_settings.events_topic))
    assert keys == [b"after-commit", b"new-partition"]


def test_lookup_applies_items_topic_to_recorded_predictions(create_deployment):
    deployment = create_deployment(2)
    recorded = RECORDED["lookup"]
    predictions_topic = deployment.cluster.ensure_topic(
        deployment.kafka_settings.predictions_topic, 2, is_compacted=True
    )
    items_topic = deployment.cluster.ensure_topic(f"{predictions_topic.name}-items", 1, is_compacted=True)
    send_records(deployment, predictions_topic.name, recorded["prediction_records"])
    send_records(deployment, items_topic.name, recorded["item_records"])

    lookup = deployment.start_service("lookup").wait_until_ready()
    responses = {user: json.loads(fetch_url(f"{lookup.url}/users/{user}/next")) for user in recorded["responses"]}
    assert_matches(responses, recorded["responses"])
