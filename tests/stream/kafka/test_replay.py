"""`nextapp replay` sends a log to the events topic."""

import pytest
from support.commands import parametrize_kafka_clients, write_messages
from support.engines import make_event

pytestmark = parametrize_kafka_clients


@pytest.fixture
def log_path():
    return write_messages("log.jsonl", [make_event("u", 0, "a"), make_event("u", 30, "b"), make_event("u", 10**7, "c")])


def test_replay_is_paced_by_speed_and_max_wait(create_deployment, run_cli, log_path):
    deployment = create_deployment()
    assert run_cli("replay", log_path, *deployment.kafka_flags, "--speed", 30, "--max-wait", "1s").exit_code == 0
    records = deployment.read_records(deployment.kafka_settings.events_topic)
    first_ms, second_ms, third_ms = (record.timestamp for _, record in records)
    assert first_ms < second_ms < third_ms
    assert third_ms - first_ms >= 1000  # Two seconds, minus the time that the first record waited for a connection.


def test_replay_to_a_non_empty_topic_requires_append(create_deployment, run_cli, log_path):
    deployment = create_deployment()
    command = ("replay", log_path, *deployment.kafka_flags)
    assert run_cli(*command).exit_code == 0
    assert "--append" in run_cli(*command).error_line
    assert run_cli(*command, "--append").exit_code == 0
    assert len(deployment.read_records(deployment.kafka_settings.events_topic)) == 6
