"""Partitioner detection on a topic that holds a few records from a producer with the other partitioner."""

import pytest
from msgspec.structs import replace
from nextapp.stream.kafka.worker.offset_metadata import OffsetMetadata
from nextapp.stream.wire.messages import encode_message
from nextapp.stream.wire.partitioner import get_user_partition
from support.engines import make_event, make_forget
from support.topics import (
    find_user_partitions,
    look_up_predictions,
    post_predict,
    read_predictions,
    run_worker_to_completion,
    send_with_crc32_partitioner,
)

PARTITION_COUNT = 4
USERS = [f"user-{index}" for index in range(400)]
EVENTS = [make_event(user, 600, "mail") for user in USERS]


def find_misplaced_users(crc32_partition, count):
    """Return `count` user ids that crc32 maps to `crc32_partition` and murmur2 maps to another partition."""
    candidates = (f"tester-{index}" for index in range(1000))
    users = [
        user
        for user in candidates
        if get_user_partition(user, PARTITION_COUNT, "crc32") == crc32_partition
        and get_user_partition(user, PARTITION_COUNT) != crc32_partition
    ]
    return users[:count]


(MISPLACED_USER,) = find_misplaced_users(1, 1)


@pytest.fixture
def deployment(create_deployment):
    deployment = create_deployment(PARTITION_COUNT)
    deployment.send_messages([])
    return deployment


def send_with_murmur2_partitioner(deployment, messages):
    deployment.send_raw_records(
        (get_user_partition(message.user, PARTITION_COUNT), message.user.encode(), encode_message(message))
        for message in messages
    )


def get_recorded_partitioners(deployment):
    commits = deployment.cluster.get_committed_offsets(
        deployment.kafka_settings.group, deployment.kafka_settings.events_topic
    )
    return [OffsetMetadata.from_commit(commits[partition]).partitioner for partition in range(PARTITION_COUNT)]


def stop_when_drained(deployment, worker):
    deployment.wait_until_consumed(worker.wait_until_ready())
    assert worker.stop() == 0, worker.output


@pytest.mark.parametrize("is_worker_started_first", [True, False])
def test_one_misplaced_user_causes_no_rejects_and_no_failed_restart(deployment, is_worker_started_first):
    worker = deployment.start_worker().wait_until_ready() if is_worker_started_first else None
    send_with_crc32_partitioner(deployment, [make_event(MISPLACED_USER, seconds, "test") for seconds in range(20)])
    if worker is None:
        worker = deployment.start_worker()
    deployment.wait_until_consumed(worker)
    send_with_murmur2_partitioner(deployment, EVENTS)
    stop_when_drained(deployment, worker)
    assert deployment.read_records(deployment.kafka_settings.rejected_topic) == []
    assert all(look_up_predictions(deployment, USERS).values())
    assert get_recorded_partitioners(deployment) == ["murmur2"] * PARTITION_COUNT
    stop_when_drained(deployment, deployment.start_worker())
    stop_when_drained(deployment, deployment.start_worker("--partitioner", "murmur2"))


def test_replay_ignores_partitioner_of_one_misplaced_user(deployment):
    send_with_crc32_partitioner(deployment, [make_event(MISPLACED_USER, 0, "test")])
    deployment.send_messages(EVENTS)
    placements = {
        (record.key.decode(), partition)
        for partition, record in deployment.read_records(deployment.kafka_settings.events_topic)
    }
    assert placements == {(MISPLACED_USER, 1), *((user, get_user_partition(user, PARTITION_COUNT)) for user in USERS)}


def test_forget_erases_misplaced_user_from_both_partitions(deployment, run_cli):
    send_with_crc32_partitioner(deployment, [make_event(MISPLACED_USER, 0, "test")])
    worker = deployment.start_worker()
    deployment.wait_until_consumed(worker)
    send_with_murmur2_partitioner(deployment, [*EVENTS, make_event(MISPLACED_USER, 600, "mail")])
    stop_when_drained(deployment, worker)
    assert len(find_user_partitions(deployment, [MISPLACED_USER])[MISPLACED_USER]) == 2
    worker = deployment.start_worker().wait_until_ready()
    assert run_cli("forget", MISPLACED_USER, *deployment.kafka_flags).exit_code == 0
    stop_when_drained(deployment, worker)
    assert find_user_partitions(deployment, [MISPLACED_USER]) == {MISPLACED_USER: []}
    assert look_up_predictions(deployment, [MISPLACED_USER]) == {MISPLACED_USER: None}


def test_repartition_discards_misplaced_record_of_duplicated_or_deleted_user(deployment, run_cli):
    duplicated_user, deleted_user, misplaced_user = find_misplaced_users(3, 3)
    send_with_crc32_partitioner(
        deployment, [make_event(user, 0, "test") for user in (duplicated_user, deleted_user, misplaced_user)]
    )
    worker = deployment.start_worker()
    deployment.wait_until_consumed(worker)
    send_with_murmur2_partitioner(deployment, [*EVENTS, make_event(duplicated_user, 600, "mail")])
    stop_when_drained(deployment, worker)
    send_with_murmur2_partitioner(deployment, [make_forget(deleted_user)])
    result = run_cli(
        "state", "repartition", "--partitions", 8, "--yes", *deployment.kafka_flags, "--state", deployment.state_url
    )
    assert result.exit_code == 0, result.stderr
    assert run_cli("state", "show", duplicated_user, "--state", deployment.state_url).json_output["items"] == ["mail"]
    assert find_user_partitions(deployment, [deleted_user, misplaced_user]) == {
        deleted_user: [],
        misplaced_user: [get_user_partition(misplaced_user, 8)],
    }


@pytest.mark.parametrize("flags", [(), ("--partitioner", "murmur2")])
def test_restart_replaces_partitioner_detected_from_misplaced_users(deployment, flags):
    misplaced_users = find_misplaced_users(1, 8)
    worker = deployment.start_worker().wait_until_ready()
    send_with_crc32_partitioner(deployment, [make_event(user, 0, "test") for user in misplaced_users])
    stop_when_drained(deployment, worker)
    commits = deployment.cluster.get_committed_offsets(
        deployment.kafka_settings.group, deployment.kafka_settings.events_topic
    )
    assert get_recorded_partitioners(deployment) == ["", "crc32", "", ""]
    if not flags:  # The conflict that stopped the previous run, as partition 0 would have recorded it.
        metadata = replace(OffsetMetadata.from_commit(commits[0]), partitioner="murmur2")
        deployment.cluster.alter_group_offsets(
            deployment.kafka_settings.group,
            deployment.kafka_settings.events_topic,
            {0: metadata.to_commit(commits[0].offset)},
        )
    send_with_murmur2_partitioner(deployment, [*EVENTS, make_forget(misplaced_users[0])])
    stop_when_drained(deployment, deployment.start_worker(*flags))
    assert deployment.read_records(deployment.kafka_settings.rejected_topic) == []
    assert get_recorded_partitioners(deployment) == ["murmur2"] * PARTITION_COUNT
    assert find_user_partitions(deployment, misplaced_users[:1]) == {misplaced_users[0]: []}


def test_explicit_partitioner_serves_topic_of_mixed_producers(deployment):
    send_with_murmur2_partitioner(deployment, EVENTS)
    send_with_crc32_partitioner(deployment, [make_event(user, 0, "test") for user in find_misplaced_users(1, 100)])
    worker = deployment.start_worker()
    assert worker.popen.wait(120) == 1
    assert "Give --partitioner" in worker.output
    stop_when_drained(deployment, deployment.start_worker("--partitioner", "murmur2"))
    assert len(read_predictions(deployment)) == len(EVENTS)
    assert len(deployment.read_records(deployment.kafka_settings.rejected_topic)) == 100


@pytest.mark.parametrize("is_topic_expired", [False, True])
def test_explicit_partitioner_that_contradicts_stored_users_is_rejected(deployment, is_topic_expired):
    run_worker_to_completion(deployment, EVENTS)
    if is_topic_expired:  # The sample then holds no event, and only the stored users contradict the flag.
        deployment.send_raw_records(
            (partition, b"key", b"{}") for partition in range(PARTITION_COUNT) for _ in range(500)
        )
    worker = deployment.start_worker("--partitioner", "crc32")
    assert worker.popen.wait(120) == 1
    assert "partitioned by murmur2" in worker.output
    assert get_recorded_partitioners(deployment) == ["murmur2"] * PARTITION_COUNT


def test_predict_finds_users_before_partitioner_is_detected(deployment):
    worker = deployment.start_worker().wait_until_ready()
    for user in find_misplaced_users(1, 3):
        send_with_crc32_partitioner(deployment, [make_event(user, 0, "mail")])
        worker.wait_until(lambda user=user: post_predict(worker.url, user=user)[1].get("known"), f"{user} was known")
    assert get_recorded_partitioners(deployment) == [""] * PARTITION_COUNT
