"""A deletion takes effect from any partition, survives later input and maintenance, and covers all files and topics."""

import contextlib
import io
import json
import sqlite3
import sys
import time
import zipfile

import kafka
import pytest
import zstandard
from nextapp.stream.kafka.client.protocols import OffsetOutOfRangeError
from nextapp.stream.wire.messages import encode_message
from support.commands import parametrize_kafka_clients, require_dependencies, write_messages
from support.engines import BASE_TIMESTAMP, decompress_checkpoint, make_event, make_forget, make_query
from support.topics import (
    find_user_partitions,
    get_json_or_error_status,
    look_up_predictions,
    read_predictions,
    run_worker_to_completion,
    send_with_crc32_partitioner,
)

from deploy.broker import LocalBroker
from deploy.processes import wait_until

# The id prefixes occur nowhere else in the product's output, so that a byte search for them is conclusive.
DELETED_USERS = [f"leaver-{index}" for index in range(40)]
RETAINED_USERS = [f"stayer-{index}" for index in range(40)]
ALL_USERS = DELETED_USERS + RETAINED_USERS
HISTORY = [make_event(user, 600 * index, f"app {index % 3}") for index in range(5) for user in ALL_USERS]
DELETIONS = [make_forget(user) for user in DELETED_USERS]


@pytest.fixture(scope="module")
def broker(tmp_path_factory):
    """A broker that runs compaction and retention every 100 ms."""
    require_dependencies("java", "mvn")
    properties = {
        "log.cleaner.backoff.ms": "100",
        "log.retention.check.interval.ms": "100",
        "log.initial.task.delay.ms": "100",
    }
    with LocalBroker(tmp_path_factory.mktemp("kafka"), properties=properties) as local_broker:
        yield local_broker


def get_state_flags(deployment):
    return [*deployment.kafka_flags, "--state", deployment.state_url]


def make_later_events(users):
    return [make_event(user, 9000, "late") for user in users]


def assert_remaining_users(deployment, expected_users, candidates=ALL_USERS):
    """Assert that exactly `expected_users` among `candidates` have a checkpoint record and a prediction."""
    partitions = find_user_partitions(deployment, candidates)
    assert [user for user in candidates if partitions[user]] == expected_users
    predictions = look_up_predictions(deployment, candidates)
    assert [user for user in candidates if predictions[user]] == expected_users


def read_keys_by_partition(deployment, topic):
    """Return the (partition, key) pairs of the records in `topic` that have a key and a value.

    The extra copies of a deletion that go to other partitions are thereby excluded.
    """
    records = deployment.read_records(topic)
    return {(partition, record.key) for partition, record in records if record.key and record.value}


def read_output_topic_bytes(deployment):
    """Return the concatenated keys and values of the predictions topic and the rejected topic."""
    topics = (deployment.kafka_settings.predictions_topic, deployment.kafka_settings.rejected_topic)
    while True:
        with contextlib.suppress(OffsetOutOfRangeError):  # Retention can delete a segment during the read.
            records = [record for topic in topics for _, record in deployment.read_records(topic)]
            return b"".join((record.key or b"") + (record.value or b"") for record in records)


def read_file_bytes(deployment):
    """Return the concatenated raw and decompressed contents of all files of `deployment`, except its logs."""
    contents = []
    for path in deployment.directory.rglob("*"):
        if not path.is_file() or path.suffix == ".log":
            continue
        data = path.read_bytes()
        contents.append(data)
        if path.suffix == ".db":
            with contextlib.closing(sqlite3.connect(f"file:{path}?immutable=1", uri=True)) as connection:
                rows = connection.execute("select record from users")
                contents.extend(zstandard.decompress(record) for (record,) in rows if record)
        elif zipfile.is_zipfile(path):
            with zipfile.ZipFile(io.BytesIO(data)) as archive:
                contents.extend(archive.read(name) for name in archive.namelist())
    store = deployment.checkpoint_store
    contents.extend(decompress_checkpoint(store.open_checkpoint(entry)) for entry in store.list_checkpoints())
    return b"".join(contents)


@parametrize_kafka_clients
def test_misplaced_deletion_is_forwarded_and_misplaced_event_is_rejected(create_deployment):
    deployment = create_deployment(4)
    deployment.send_messages(HISTORY)
    worker = deployment.start_worker()
    deployment.wait_until_consumed(worker)

    send_with_crc32_partitioner(deployment, [*DELETIONS, *make_later_events(RETAINED_USERS)])
    wait_until(lambda: not any(look_up_predictions(deployment, DELETED_USERS).values()), "the tombstones")
    deployment.wait_until_consumed(worker)

    misplaced_count = worker.get_metric("nextapp_rejects_total", reason="misplaced")
    assert misplaced_count > 20
    assert len(deployment.read_records(deployment.kafka_settings.rejected_topic)) == misplaced_count
    assert len(read_predictions(deployment)) == len(HISTORY) + len(RETAINED_USERS) - misplaced_count
    assert worker.stop() == 0
    assert_remaining_users(deployment, RETAINED_USERS)


def test_replay_forget_and_worker_adopt_crc32_partitioner_of_topic(create_deployment, run_cli):
    deployment = create_deployment(4)
    deployment.send_messages([])
    send_with_crc32_partitioner(deployment, HISTORY)
    deployment.send_messages(make_later_events(RETAINED_USERS))
    worker = deployment.start_worker().wait_until_ready()

    assert run_cli("forget", *DELETED_USERS, *deployment.kafka_flags).exit_code == 0

    assert worker.get_metric("nextapp_rejects_total") == 0
    assert worker.get_metric("nextapp_messages_total", outcome="passed_on") == 0
    assert worker.stop() == 0
    assert_remaining_users(deployment, RETAINED_USERS)
    event_keys = read_keys_by_partition(deployment, deployment.kafka_settings.events_topic)
    assert read_keys_by_partition(deployment, deployment.kafka_settings.predictions_topic) == event_keys


def test_deletion_takes_effect_after_repartition(create_deployment, run_cli):
    deployment = create_deployment(2)
    run_worker_to_completion(deployment, HISTORY)
    deployment.cluster.ensure_partition_count(deployment.kafka_settings.events_topic, 4)
    assert run_cli("state", "repartition", "--partitions", 4, "--yes", *get_state_flags(deployment)).exit_code == 0
    assert {len(partitions) for partitions in find_user_partitions(deployment, ALL_USERS).values()} == {1}

    run_worker_to_completion(deployment, [*make_later_events(DELETED_USERS[::2]), *DELETIONS])

    assert_remaining_users(deployment, RETAINED_USERS)


def test_ingest_forwards_native_deletions_and_segment_delete_calls(create_deployment):
    deployment = create_deployment(2)
    deployment.send_messages(HISTORY)
    values = [encode_message(make_forget(user)) for user in DELETED_USERS[::2]]
    values += [json.dumps({"type": "delete", "userId": user}).encode() for user in DELETED_USERS[1::2]]
    source_topic = f"{deployment.kafka_settings.events_topic}-raw"
    deployment.send_raw_records([(0, None, value) for value in values], source_topic, 1)

    worker = deployment.start_worker()
    deployment.start_service("ingest", "--from", source_topic, "--preset", "segment")

    worker.wait_until(
        lambda: worker.get_metric("nextapp_messages_total", outcome="forget") == len(DELETED_USERS),
        "all deletions were processed",
    )
    assert worker.stop() == 0
    assert_remaining_users(deployment, RETAINED_USERS)


def test_only_event_newer_than_deletion_recreates_user(create_deployment, run_cli, monkeypatch):
    deployment = create_deployment(2)
    deployment.send_messages(HISTORY)
    worker = deployment.start_worker().wait_until_ready()
    stdin_bytes = "\r\n".join(DELETED_USERS).encode("utf-8-sig")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin_bytes)))
    assert "40 users" in run_cli("forget", *get_state_flags(deployment)).stderr
    assert not any(look_up_predictions(deployment, DELETED_USERS).values())
    assert worker.stop() == 0

    # Resend the history, query every deleted user, and send a new event for one of them.
    current_seconds = time.time() - BASE_TIMESTAMP
    returning_user = DELETED_USERS[0]
    deployment.send_messages([*HISTORY, *(make_query(user, current_seconds) for user in DELETED_USERS)])
    deployment.send_messages([make_event(returning_user, current_seconds, "new")])
    worker = deployment.start_worker()
    deployment.wait_until_consumed(worker)

    assert worker.get_metric("nextapp_messages_total", outcome="forgotten") == 6 * len(DELETED_USERS)
    assert worker.stop() == 0
    assert_remaining_users(deployment, [returning_user], candidates=DELETED_USERS)
    assert run_cli("state", "show", returning_user, "--state", deployment.state_url).json_output["items"] == ["new"]


def test_forget_command_fails_when_no_worker_processes_deletion(create_deployment, run_cli):
    deployment = create_deployment()
    deployment.send_messages(HISTORY)

    result = run_cli("forget", DELETED_USERS[0], "--wait", "1s", *deployment.kafka_flags)

    assert "has not reached it" in result.error_line


def test_trial_deployment_and_rebuilt_state_exclude_deleted_users(create_deployment, run_cli):
    deployment = create_deployment(2)
    history_path = write_messages("history.jsonl", HISTORY)
    run_worker_to_completion(deployment, [*HISTORY, *DELETIONS])

    # A second deployment reads the events topic from its start.
    trial_worker = deployment.start_worker("--name", "trial")
    deployment.wait_until_consumed(trial_worker, f"{deployment.kafka_settings.group}-trial")
    trial_predictions = read_predictions(deployment, f"{deployment.kafka_settings.predictions_topic}-trial")
    assert {prediction["user"] for prediction in trial_predictions} == set(RETAINED_USERS)

    # The state is reset, and rebuilt from a file that still contains the deleted users.
    state_flags = get_state_flags(deployment)
    assert run_cli("state", "reset", "--yes", *state_flags).exit_code == 0
    result = run_cli("state", "build", history_path, "--partitions", 2, "--start-at", "end", *state_flags)
    assert "Stored 40 users" in result.stderr
    expected_count = len(read_predictions(deployment)) + len(RETAINED_USERS)
    worker = deployment.start_worker()
    worker.wait_until(lambda: len(read_predictions(deployment)) == expected_count, "the rebuilt state was published")
    assert worker.stop() == 0
    assert_remaining_users(deployment, RETAINED_USERS)


def test_lookup_applies_deletions_after_topics_are_recreated_or_expanded(create_deployment, run_cli):
    deployment = create_deployment(2)
    settings = deployment.kafka_settings
    run_worker_to_completion(deployment, HISTORY)
    lookup = deployment.start_service("lookup").wait_until_ready()
    expected_timestamps = dict.fromkeys(ALL_USERS, HISTORY[-1].ts)

    def fetch_timestamps():
        responses = {user: get_json_or_error_status(f"{lookup.url}/users/{user}/next") for user in ALL_USERS}
        return {user: response["ts"] for user, response in responses.items() if response != 404}

    with contextlib.closing(kafka.KafkaAdminClient(bootstrap_servers=settings.kafka[0])) as admin_client:
        admin_client.delete_topics([settings.events_topic])
    wait_until(lambda: not deployment.cluster.find_topic(settings.events_topic), "the deletion of the events topic")
    assert run_cli("state", "reset", "--yes", *get_state_flags(deployment)).exit_code == 0

    # The first iteration follows the recreation of the events topic, the second the expansion of the predictions topic.
    for seconds, users_to_delete in (1, DELETED_USERS[:20]), (2, DELETED_USERS[20:]):
        events = [make_event(user, seconds, "x") for user in RETAINED_USERS]
        run_worker_to_completion(deployment, [*map(make_forget, users_to_delete), *events])
        for user in users_to_delete:
            del expected_timestamps[user]
        expected_timestamps.update(dict.fromkeys(RETAINED_USERS, events[0].ts))
        lookup.wait_until(lambda: fetch_timestamps() == expected_timestamps, "lookup served the new predictions")
        deployment.cluster.ensure_partition_count(settings.predictions_topic, 5)


@parametrize_kafka_clients
def test_deleted_user_is_absent_from_all_topics_and_files_after_erasure_deadline(create_deployment, run_cli):
    deployment = create_deployment(2)
    personal_events = [make_event(user, 5000 + index, f"diary of {user}") for index, user in enumerate(ALL_USERS)]
    deployment.send_messages([*HISTORY, *personal_events, *(make_event(user, 6000, "app 1") for user in ALL_USERS)])
    # Invalid records put the user ids into the rejected topic.
    deployment.send_raw_records(
        (0, user.encode(), json.dumps({"user": user, "ts": "never"}).encode()) for user in DELETED_USERS
    )
    worker = deployment.start_worker("--erase-within", "8s")
    deployment.wait_until_consumed(worker)
    worker.wait_until(lambda: all(find_user_partitions(deployment, DELETED_USERS).values()), "a checkpoint was written")
    assert b"diary of leaver" in read_output_topic_bytes(deployment)

    def are_files_erased():
        try:
            contents = read_file_bytes(deployment)
        except Exception:  # The worker modifies and deletes files during the read.
            return False
        return bool(contents) and b"leaver" not in contents

    assert run_cli("forget", *DELETED_USERS, *get_state_flags(deployment)).exit_code == 0
    worker.wait_until(lambda: b"leaver" not in read_output_topic_bytes(deployment), "the topics were erased", 60)
    worker.wait_until(are_files_erased, "the files were erased", 60)

    worker.popen.kill()  # A graceful shutdown would remove files and so hide a leak.
    worker.popen.wait()
    file_bytes = read_file_bytes(deployment)
    assert b"leaver" not in file_bytes + worker.output.encode()
    assert b"diary of stayer-7" in file_bytes
    assert b"diary of stayer-7" in read_output_topic_bytes(deployment)
