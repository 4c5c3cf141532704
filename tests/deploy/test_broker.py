"""The command line of deploy/broker.py."""

import re
import subprocess
import sys

import pytest
from nextapp.stream.kafka.client.cluster import LATEST_OFFSET
from support.commands import REPOSITORY_ROOT, generate_events, require_dependencies
from support.deployment import open_deployment

from deploy.broker import is_listening
from deploy.processes import ManagedProcess

COMMAND = sys.executable, REPOSITORY_ROOT / "deploy" / "broker.py"


def find_port_range(port_count):
    """Return the first of `port_count` unused ports below the ephemeral range, where no other test allocates."""
    return next(
        port
        for port in range(19092, 20000, port_count)
        if not any(is_listening(port + index) for index in range(port_count))
    )


def wait_for_addresses(process):
    match = process.wait_until(lambda: re.search(r"Kafka is at (\S+)\. ", process.output), "the cluster was ready", 240)
    return match[1].split(",")


def test_replicated_cluster_keeps_its_topics_across_a_restart(tmp_path):
    require_dependencies("java", "mvn")
    port = find_port_range(3)
    command = [*COMMAND, "--brokers", 3, "--port", port, "--data", tmp_path / "kafka"]
    with ManagedProcess(command, tmp_path / "first.log") as process:
        assert wait_for_addresses(process) == [f"127.0.0.1:{port + index}" for index in range(3)]
        with open_deployment(f"127.0.0.1:{port}", tmp_path) as deployment:
            deployment.send_messages(generate_events(50))
            expected_topic = deployment.cluster.get_topic(deployment.kafka_settings.events_topic)
    assert process.popen.returncode == 0
    assert not any(is_listening(port + index) for index in range(3))

    with ManagedProcess(command, tmp_path / "second.log") as process:
        wait_for_addresses(process)
        with open_deployment(f"127.0.0.1:{port}", tmp_path) as deployment:
            assert deployment.cluster.get_topic(expected_topic.name) == expected_topic
            assert deployment.cluster.list_offsets(expected_topic, LATEST_OFFSET) == [50]


@pytest.mark.parametrize(
    ("subdirectories", "broker_count", "expected_error"),
    [
        (["data"], 3, "was created with --brokers 1"),
        (["broker-1", "broker-2", "broker-3"], 1, "was created with --brokers 3"),
        ([], 0, "--brokers must be at least 1, got 0"),
    ],
)
def test_invalid_broker_count_is_rejected(subdirectories, broker_count, expected_error, tmp_path):
    for name in subdirectories:
        (tmp_path / name).mkdir()
    command = [*COMMAND, "--brokers", str(broker_count), "--port", "0", "--data", tmp_path]
    result = subprocess.run(command, capture_output=True, text=True, check=False, timeout=60)
    assert result.returncode != 0
    assert expected_error in result.stderr
