"""Recreates tests/fixtures/format-2-deployment on a broker and collects the outputs that were recorded with it."""

import io
import json
import zipfile
import zlib
from pathlib import Path

import kafka
from nextapp.stream.kafka.client.protocols import OffsetCommit
from prometheus_client.parser import text_string_to_metric_families

from deploy.processes import fetch_url

from .format2 import extract_state
from .paths import FIXTURES_DIRECTORY

CONFIG_PATH = FIXTURES_DIRECTORY / "format-2-deployment/settings.toml"
STATE_METRIC_PREFIXES = tuple(
    f"nextapp_{name}"
    for name in ("partition_", "window_", "shown_", "coverage", "popularity", "users", "items", "neural_")
)


def create_topic(deployment, topic_name, partition_count):
    """Create a topic without time-based retention, which would delete records that have the recorded timestamps."""
    topic = deployment.cluster.ensure_topic(topic_name, partition_count)
    deployment.cluster.alter_topic_configs(topic_name, {"retention.ms": -1})
    return topic


def send_records(deployment, topic_name, records):
    """Produce `records` with their recorded partitions and timestamps, so that no result depends on the wall clock."""
    producer = kafka.KafkaProducer(bootstrap_servers=deployment.kafka_settings.kafka[0])
    try:
        futures = [
            producer.send(
                topic_name,
                key=record["key"] and record["key"].encode(),
                value=record["value"] and record["value"].encode(),
                partition=record["partition"],
                timestamp_ms=record["timestamp"],
            )
            for record in records
        ]
        for future in futures:
            future.get(timeout=120)
    finally:
        producer.close()


def replace_topic(text, recorded, topic):
    """Replace the recorded topic's name and id in the JSON `text` with those of `topic`."""
    return text.replace(recorded["topic_id"], topic.id).replace(f'"{recorded["topic"]}"', f'"{topic.name}"')


def restore_commits(deployment, group, topic, recorded):
    commits = {
        commit["partition"]: OffsetCommit(commit["offset"], replace_topic(commit["metadata"], recorded, topic))
        for commit in recorded["commits"]
    }
    deployment.cluster.get_committed_offsets(group, topic.name)  # Waits for the group coordinator.
    deployment.cluster.alter_group_offsets(group, topic.name, commits)


def restore_deployment(deployment, recorded):
    """Restore the state store and the commits. The events topic ends at the committed offsets and has no records."""
    topic = create_topic(deployment, deployment.kafka_settings.events_topic, deployment.partition_count)
    end_offsets = {commit["partition"]: commit["offset"] for commit in recorded["commits"]}
    deployment.send_raw_records(
        (partition, b"key", b"expired") for partition, end in end_offsets.items() for _ in range(end)
    )
    admin = kafka.KafkaAdminClient(bootstrap_servers=deployment.kafka_settings.kafka[0])
    admin.delete_records({kafka.TopicPartition(topic.name, partition): end for partition, end in end_offsets.items()})
    admin.close()

    extract_state("format-2-deployment", deployment.state_url)
    for path in Path(deployment.state_url).rglob("*.snapshot"):
        with zipfile.ZipFile(io.BytesIO(path.read_bytes())) as source, zipfile.ZipFile(path, "w") as target:
            target.writestr("header.json", replace_topic(source.read("header.json").decode(), recorded, topic))
    restore_commits(deployment, deployment.kafka_settings.group, topic, recorded)
    return topic


def start_worker(deployment):
    """Start a worker without --disk, so that it looks for its SQLite files in the state store's local.users."""
    return deployment.start_service("serve", "--config", CONFIG_PATH, "--state", deployment.state_url)


def scrape_state_metrics(worker):
    """Return the samples that are computed from stored state, by metric name and labels."""
    return {
        " ".join([sample.name, *(f"{name}={value}" for name, value in sorted(sample.labels.items()))]): sample.value
        for family in text_string_to_metric_families(fetch_url(f"{worker.url}/metrics"))
        for sample in family.samples
        if sample.name.startswith(STATE_METRIC_PREFIXES)
    }


def read_predictions(deployment):
    """Return each user's predictions in order, with None for a tombstone. Transaction markers make `source` vary."""
    predictions = {}
    for partition, record in deployment.read_records(deployment.kafka_settings.predictions_topic):
        # A tombstone is sent to every partition. Count only the one in the partition of its key.
        if record.key and (record.value or partition == zlib.crc32(record.key) % deployment.partition_count):
            prediction = record.value and {"degraded": False, "standing": True} | json.loads(record.value)
            if prediction:
                del prediction["source"]
            predictions.setdefault(record.key.decode(), []).append(prediction)
    return predictions
