"""A worker rebuilds its state where that is possible, and otherwise reports the cause and a command that fixes it."""

import contextlib
import shlex
import shutil
import time
from pathlib import Path

import kafka
import pytest
from nextapp.stream.errors import NextappError
from nextapp.stream.kafka.worker.recovery import RecoveryManager
from nextapp.stream.settings import DeploymentSettings
from support.commands import generate_events, parametrize_kafka_clients
from support.corruption import find_record_offset, flip_bit
from support.engines import create_engine, make_forget
from support.faults import suspend_processes, verify_against_reference
from support.topics import run_worker_to_completion

from deploy.processes import wait_until

EVENTS = generate_events(900)


@pytest.fixture
def admin_client(broker):
    with contextlib.closing(kafka.KafkaAdminClient(bootstrap_servers=broker.address)) as client:
        yield client


def get_startup_error(deployment, *flags):
    """Start a worker with `flags`, assert that it fails without a traceback, and return its last output line."""
    worker = deployment.start_worker(*flags)
    assert worker.popen.wait(120) == 1
    assert "Traceback" not in worker.output
    return worker.output.splitlines()[-1]


def delete_events_before(deployment, admin_client, offset):
    admin_client.delete_records({kafka.TopicPartition(deployment.kafka_settings.events_topic, 0): offset})


def create_recovery_manager(deployment):
    return RecoveryManager(deployment.cluster, deployment.checkpoint_store, DeploymentSettings(), create_engine)


def assert_exactly_once(deployment):
    verdict = verify_against_reference(deployment)
    assert verdict.is_consistent
    assert verdict.duplicate_count == 0


@parametrize_kafka_clients
def test_worker_recovers_from_corrupt_checkpoint_and_deleted_store_without_duplicates(create_deployment):
    deployment = create_deployment()
    run_worker_to_completion(deployment, EVENTS[:300])
    run_worker_to_completion(deployment, EVENTS[300:500])

    # The latest checkpoint is truncated, so the worker restores the previous one.
    shared_file_name = deployment.checkpoint_store.open_latest(0).manifest.shared_file.name
    shared_file_path = Path(deployment.state_url, "main", "partition-0", shared_file_name)
    shared_file_path.write_bytes(shared_file_path.read_bytes()[:-900])
    worker = run_worker_to_completion(deployment, EVENTS[500:700])
    assert "damaged" in worker.output
    assert "offset=300" in worker.output

    # The store is deleted, so the worker replays the topic.
    shutil.rmtree(deployment.state_url)
    run_worker_to_completion(deployment, EVENTS[700:])
    assert_exactly_once(deployment)


@pytest.mark.parametrize("detected_by", ["event", "checkpoint"])
def test_worker_restores_corrupt_local_file_without_exiting(create_deployment, tmp_path, detected_by):
    events = EVENTS[:600]
    deployment = create_deployment()
    run_worker_to_completion(deployment, events[:300])
    (path,) = tmp_path.rglob("partition-0-*.db")
    corrupt_user = events[-1].user
    flip_bit(path, find_record_offset(path, corrupt_user))

    worker = deployment.start_worker("--snapshot-every", "1").wait_until_ready()
    if detected_by == "checkpoint":
        other_user = next(event.user for event in events if event.user != corrupt_user)
        deployment.send_messages([make_forget(other_user)])
        wait_until(lambda: not path.exists(), "the corrupt file to be discarded")
    deployment.send_messages(events[300:])
    deployment.wait_until_consumed(worker)

    assert worker.stop() == 0, worker.output
    assert worker.output.index("the local file is current") < worker.output.index(f"{path.name} is damaged")
    assert_exactly_once(deployment)


def test_first_checkpoint_written_during_restore_is_not_reported_as_corrupt(create_deployment, monkeypatch):
    deployment = create_deployment()
    deployment.send_messages(EVENTS[:10])
    recovery_manager = create_recovery_manager(deployment)
    previous_owner = recovery_manager.restore_partition(0)

    def write_checkpoint_and_return_none(*_args, **_kwargs):
        previous_owner.checkpoint_manager.save_checkpoint(previous_owner.source_position)

    monkeypatch.setattr(recovery_manager.checkpoint_store, "apply_to_latest", write_checkpoint_and_return_none)

    assert recovery_manager.restore_partition(0).source_position == previous_owner.source_position


def test_restore_fails_when_checkpoints_are_corrupt_and_no_offset_is_committed(create_deployment):
    deployment = create_deployment()
    deployment.send_messages(EVENTS[:10])
    recovery_manager = create_recovery_manager(deployment)
    partition = recovery_manager.restore_partition(0)
    partition.checkpoint_manager.save_checkpoint(partition.source_position)
    manifest_path = Path(deployment.state_url, "main", deployment.checkpoint_store.list_checkpoints()[0].path)
    manifest_path.write_bytes(b"damaged")

    with pytest.raises(NextappError, match="no usable snapshot"):
        recovery_manager.restore_partition(0)


# Each of the following functions makes the stored state unusable, and returns the flags for the next worker.


def delete_store_and_oldest_events(deployment, admin_client):
    delete_events_before(deployment, admin_client, 100)
    shutil.rmtree(deployment.state_url)
    return []


def delete_unprocessed_events(deployment, admin_client):
    deployment.send_messages(EVENTS[300:400])
    delete_events_before(deployment, admin_client, 350)
    return []


def recreate_events_topic(deployment, admin_client):
    topic = deployment.kafka_settings.events_topic
    admin_client.delete_topics([topic])
    wait_until(lambda: not deployment.cluster.find_topic(topic), "the deletion of the events topic")
    deployment.send_messages(EVENTS[:400])
    return []


def add_partition(deployment, admin_client):
    admin_client.create_partitions({deployment.kafka_settings.events_topic: 2})
    return []


def change_events_topic(deployment, admin_client):
    return ["--events-topic", f"{deployment.kafka_settings.events_topic}-other"]


def enable_private_mode(deployment, admin_client):
    return ["--private"]


def change_model_option(deployment, admin_client):
    return ["--set", "ct.depth=2"]


def change_model_option_and_store(deployment, admin_client):
    return ["--set", "ct.depth=2", "--state", f"{deployment.state_url}-other"]


EXPECTED_CAUSES = {
    delete_store_and_oldest_events: "no usable snapshot",
    delete_unprocessed_events: "is at offset 300, and the topic holds 350",
    recreate_events_topic: "deleted and recreated",
    add_partition: "has 2 partitions, and its state was learned on 1",
    change_events_topic: "it was learned from the topic",
    enable_private_mode: "it was learned without --private",
    change_model_option: "learned with ct.depth=3, not 2",
    change_model_option_and_store: "other workers run the model ct",
}


@pytest.mark.parametrize("invalidate_state", EXPECTED_CAUSES)
def test_startup_error_names_cause_and_working_command(invalidate_state, create_deployment, admin_client, run_cli):
    deployment = create_deployment()
    run_worker_to_completion(deployment, EVENTS[:300])
    flags = invalidate_state(deployment, admin_client)

    error_line = get_startup_error(deployment, *flags)
    assert EXPECTED_CAUSES[invalidate_state] in error_line

    program, *arguments = shlex.split(error_line.rpartition("run: ")[2])
    assert program == "nextapp"
    assert run_cli(*arguments).exit_code == 0
    worker = deployment.start_worker(*flags)
    worker.wait_until(
        lambda: "restored" in worker.output or "partition initialized" in worker.output, "a partition was loaded"
    )
    assert worker.stop() == 0


@parametrize_kafka_clients
def test_running_worker_exits_when_unprocessed_events_expire(create_deployment, admin_client):
    deployment = create_deployment()
    worker = deployment.start_worker("--session-timeout", "60s").wait_until_ready()
    deployment.send_messages(EVENTS[:100])
    deployment.wait_until_consumed(worker)

    with suspend_processes(worker.popen):
        time.sleep(1)  # The pending fetch request must return empty before the next events are sent.
        deployment.send_messages(EVENTS[100:300])
        delete_events_before(deployment, admin_client, 200)

    assert worker.popen.wait(120) == 1
    assert "no longer has the offset" in worker.output
    assert "nextapp state reset" in worker.output


def test_worker_fails_at_startup_when_store_is_unwritable(create_deployment):
    regular_file = Path("file").absolute()
    regular_file.touch()

    error_line = get_startup_error(create_deployment(), "--state", regular_file / "state")

    assert "can't write to the state store" in error_line
