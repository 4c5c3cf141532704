"""`state reset` deletes the store only when the group has no members, and resets the group's committed offsets."""

from types import SimpleNamespace

import pytest
from kafka import errors
from nextapp.stream.kafka.client.cluster import KafkaCluster
from nextapp.stream.kafka.client.protocols import OffsetCommit
from support.commands import generate_events
from support.topics import run_worker_to_completion


def test_reset_fails_while_worker_is_running(create_deployment, run_cli):
    deployment = create_deployment()
    deployment.start_worker().wait_until_ready()

    result = run_cli("state", "reset", *deployment.kafka_flags, "--state", deployment.state_url)

    assert "stop them first" in result.error_line


@pytest.mark.parametrize(
    "error_type",
    [errors.NotCoordinatorError, errors.CoordinatorLoadInProgressError, errors.GroupAuthorizationFailedError],
)
def test_reset_keeps_store_when_member_count_is_unknown(error_type, create_deployment, run_cli, monkeypatch):
    deployment = create_deployment()
    run_worker_to_completion(deployment, generate_events(20))
    expected_files = deployment.checkpoint_store.list_files()
    assert expected_files
    response = SimpleNamespace(groups=[SimpleNamespace(error_code=error_type.errno, members=[])])
    monkeypatch.setattr("nextapp.stream.kafka.client.cluster.send_to_coordinator", lambda *_: response)
    monkeypatch.setattr("nextapp.stream.kafka.client.admin.RETRY_TIMEOUT_SECONDS", 0.3)

    result = run_cli("state", "reset", "--yes", *deployment.kafka_flags, "--state", deployment.state_url)

    group = deployment.kafka_settings.group
    assert f"cannot determine whether the group {group} has running workers" in result.error_line
    assert deployment.checkpoint_store.list_files() == expected_files


@pytest.mark.parametrize(("has_events_topic", "expected_commits"), [(False, {}), (True, {0: OffsetCommit(5)})])
def test_reset_skips_commits_of_deleted_partitions(
    create_deployment, run_cli, monkeypatch, has_events_topic, expected_commits
):
    """The broker still returns the commits of a deleted topic for some time."""
    deployment = create_deployment()
    settings = deployment.kafka_settings
    if has_events_topic:
        deployment.send_messages([])
    stale_commits = {0: OffsetCommit(5, "{}"), 1: OffsetCommit(7, "{}")}

    with monkeypatch.context() as patch:
        patch.setattr(KafkaCluster, "get_committed_offsets", lambda *_: dict(stale_commits))
        result = run_cli("state", "reset", "--yes", *deployment.kafka_flags, "--state", deployment.state_url)

    assert result.exit_code == 0
    assert deployment.cluster.get_committed_offsets(settings.group, settings.events_topic) == expected_commits
