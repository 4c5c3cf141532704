"""`state repartition` increases the partition count without losing an event or duplicating a prediction."""

import itertools
import random
import subprocess
import time
from collections import Counter
from types import SimpleNamespace

import pytest
from nextapp.stream.engine import Engine
from nextapp.stream.kafka.worker.offset_metadata import OffsetMetadata
from nextapp.stream.settings import EngineSettings
from nextapp.stream.wire.messages import encode_message
from nextapp.stream.wire.partitioner import get_user_partition
from support.commands import parametrize_kafka_clients
from support.engines import make_event, make_forget
from support.faults import kill_workers_when, suspend_processes
from support.topics import (
    find_user_partitions,
    look_up_predictions,
    read_predictions,
    run_worker_to_completion,
    send_with_crc32_partitioner,
)

from deploy.processes import NEXTAPP_COMMAND, wait_until

USERS = [f"user {index}" for index in range(60)]


def make_events(start_round, end_round, users=USERS):
    """Return one event for each of `users` in each round of `range(start_round, end_round)`."""
    return [
        make_event(user, 600 * round_index, f"app {round_index * (user_index + 1) % 7}")
        for round_index in range(start_round, end_round)
        for user_index, user in enumerate(users)
    ]


def build_repartition_arguments(deployment, partition_count):
    flags = ["--partitions", str(partition_count), "--yes", *deployment.kafka_flags, "--state", deployment.state_url]
    return ["state", "repartition", *flags]


def send_with_partition_count(deployment, messages, partition_count):
    """Send `messages` as a producer does whose metadata lists `partition_count` partitions."""
    deployment.send_raw_records(
        (get_user_partition(message.user, partition_count), message.user.encode(), encode_message(message))
        for message in messages
    )


def assert_consistent(deployment, events, partition_count, deleted_users=(), partitioner="murmur2"):
    """Assert that each of `events` has one prediction, and that each user is stored once with their latest one."""
    prediction_counts = Counter((prediction["user"], prediction["ts"]) for prediction in read_predictions(deployment))
    assert prediction_counts == {(event.user, event.ts): 1 for event in events}

    users = list(dict.fromkeys(event.user for event in events))
    expected_partitions = {
        user: [] if user in deleted_users else [get_user_partition(user, partition_count, partitioner)]
        for user in users
    }
    assert find_user_partitions(deployment, users) == expected_partitions

    stored_predictions = {}
    stored_user_count = 0
    for partition in range(partition_count):
        engine = deployment.checkpoint_store.open_latest(partition).restore(Engine(EngineSettings()))
        stored_user_count += engine.user_count
        for user, prediction in engine.get_current_predictions(users).items():
            stored_predictions[user] = (prediction.ts, prediction.items[:10])
    published_predictions = {
        user: (prediction["ts"], prediction["items"])
        for user, prediction in look_up_predictions(deployment, users).items()
        if prediction
    }
    assert published_predictions == stored_predictions
    expected_timestamps = {event.user: event.ts for event in events if event.user not in deleted_users}
    assert {user: timestamp for user, (timestamp, _) in stored_predictions.items()} == expected_timestamps
    assert stored_user_count == len(stored_predictions)


@pytest.mark.parametrize(("old_count", "intermediate_count", "new_count"), [(1, 1, 3), (2, 4, 8), (2, 3, 3)])
def test_records_produced_under_different_partition_counts_are_processed_in_order(
    create_deployment, run_cli, old_count, intermediate_count, new_count
):
    deployment = create_deployment(old_count)
    deleted_users = USERS[:2]

    def run_repartition(partition_count):
        return run_cli(*build_repartition_arguments(deployment, partition_count))

    # The backlog has records from before and after the topic was expanded to intermediate_count partitions.
    run_worker_to_completion(deployment, make_events(0, 5))
    deployment.send_messages([*make_events(5, 8), make_forget(USERS[0])])
    deployment.cluster.ensure_partition_count(deployment.kafka_settings.events_topic, intermediate_count)
    deployment.partition_count = intermediate_count
    intermediate_events = make_events(8, 10, USERS[1:])
    send_with_partition_count(deployment, [*intermediate_events, make_forget(USERS[1])], intermediate_count)
    events = make_events(0, 8) + intermediate_events

    assert run_repartition(new_count).exit_code == 0
    assert deployment.get_consumer_lag() == 0
    assert_consistent(deployment, events, new_count, deleted_users)
    assert run_cli("state", "show", USERS[9], "--state", deployment.state_url).json_output["events"] == 10

    # The command is idempotent, and cannot decrease the count.
    assert run_repartition(new_count).exit_code == 0
    assert "can't lower" in run_repartition(new_count - 1).error_line

    # A producer with stale metadata still uses old_count.
    stale_events = make_events(10, 11, USERS[2:])
    send_with_partition_count(deployment, stale_events, old_count)
    events += stale_events
    worker = deployment.start_worker().wait_until_ready()
    worker.wait_until(lambda: len(read_predictions(deployment)) == len(events), "every event had a prediction")
    deployment.wait_until_consumed(worker)
    assert "stop them first" in run_repartition(new_count + 1).error_line
    assert worker.stop() == 0
    assert_consistent(deployment, events, new_count, deleted_users)


def test_partitioner_is_detected_from_added_partitions(create_deployment, run_cli):
    deployment = create_deployment()
    run_worker_to_completion(deployment, make_events(0, 3))
    deployment.cluster.ensure_partition_count(deployment.kafka_settings.events_topic, 4)
    send_with_crc32_partitioner(deployment, make_events(3, 6))

    result = run_cli(*build_repartition_arguments(deployment, 4))

    assert "crc32" in result.stderr
    assert_consistent(deployment, make_events(0, 6), 4, partitioner="crc32")


def test_killed_repartition_blocks_workers_and_resumes_from_every_stage(create_deployment, run_cli):
    deployment = create_deployment(2)
    settings = deployment.kafka_settings
    store = deployment.checkpoint_store
    run_worker_to_completion(deployment, make_events(0, 5))
    deployment.send_messages(make_events(5, 40))
    arguments = build_repartition_arguments(deployment, 16)

    def is_backlog_partly_published():
        for commit in deployment.cluster.get_committed_offsets(settings.group, settings.events_topic).values():
            progress = OffsetMetadata.from_commit(commit).repartition
            if progress:
                first_offset, second_offset = progress.published_end_offsets
                if first_offset > second_offset:
                    return True
        return False

    stages = {
        "the publication of the backlog": is_backlog_partly_published,
        "a staged checkpoint": lambda: store.get_staging_store().list_partitions(),
        "a checkpoint of an added partition": lambda: len(store.list_partitions()) > 2,
    }
    for description, has_reached_stage in stages.items():
        with subprocess.Popen([*NEXTAPP_COMMAND, *arguments], stderr=subprocess.DEVNULL) as process:
            kill_workers_when([SimpleNamespace(popen=process)], has_reached_stage, description)

    worker = deployment.start_worker()
    assert worker.popen.wait(120) == 1
    assert "not finished" in worker.output

    assert run_cli(*arguments).exit_code == 0
    assert_consistent(deployment, make_events(0, 40), 16)
    assert not store.get_staging_store().list_file_sizes()
    assert not list(deployment.directory.rglob("*repartition/*.db"))


@parametrize_kafka_clients
def test_state_is_consistent_after_random_sequence_of_faults_deletions_and_repartition(create_deployment, run_cli):
    deployment = create_deployment(2)
    rng = random.Random(0)
    start_rounds = itertools.count(0, 10)
    workers = []
    sent_events = []
    active_users = list(USERS)
    deleted_users = []

    def send_traffic():
        """Send ten rounds of events, delete one user, and resend that user's events."""
        start_round = next(start_rounds)
        events = make_events(start_round, start_round + 10, active_users)
        sent_events.extend(events)
        deleted_user = active_users.pop(rng.randrange(len(active_users)))
        deleted_users.append(deleted_user)
        resent_events = [event for event in events if event.user == deleted_user]
        deployment.send_messages([*events, make_forget(deleted_user), *resent_events])

    def kill_worker():
        workers.pop(0).popen.kill()

    def suspend_worker():
        with suspend_processes(workers[0].popen):
            send_traffic()
            deployment.wait_until_consumed(workers[1])

    def stop_worker():
        assert workers.pop(0).stop() == 0

    def run_repartition():
        while workers:
            kill_worker()
        send_traffic()
        wait_until(
            lambda: not deployment.cluster.count_group_members(deployment.kafka_settings.group),
            "the sessions of the killed workers to expire",
        )
        result = run_cli(*build_repartition_arguments(deployment, 6))
        assert result.exit_code == 0, result.stderr

    for inject_fault in rng.sample([kill_worker, suspend_worker, stop_worker, run_repartition], 4):
        while len(workers) < 2:
            workers.append(deployment.start_worker("--snapshot-every", "1s"))
        for worker in workers:
            worker.wait_until_ready()
        send_traffic()
        time.sleep(rng.uniform(0, 0.05))
        inject_fault()

    while workers:
        kill_worker()
    send_traffic()
    run_worker_to_completion(deployment, [])
    assert_consistent(deployment, sent_events, 6, deleted_users)
