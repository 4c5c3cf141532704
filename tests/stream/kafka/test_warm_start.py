"""Deployments that start from existing state: `state build`, `state copy` and `state promote`."""

import json
from pathlib import Path

import polars as pl
from support.broker_data import generate_basic_events
from support.engines import make_forget
from support.faults import verify_against_reference
from support.invalid_records import read_predictions_by_user

USER_COUNT = 20
EVENTS = generate_basic_events(3000, user_count=USER_COUNT)


def write_partitioned_parquet(directory, events):
    """Write `events` under `directory`, with a subdirectory per date and up to two files in each."""
    rows = [(event.user, event.ts, event.item) for event in events]
    frame = pl.DataFrame(rows, ["user", "ts", "item"], orient="row")
    for (date, part), group in frame.group_by(pl.from_epoch("ts").dt.date(), pl.col("user") > "simulated-10"):
        date_directory = Path(directory, f"date={date}")
        date_directory.mkdir(parents=True, exist_ok=True)
        group.write_parquet(date_directory / f"part-{part}.parquet")


def count_checkpointed_records(deployment):
    """Return the sum over all partitions of the offset of the latest checkpoint."""
    oldest_first = reversed(deployment.checkpoint_store.list_checkpoints())
    latest_offsets = {checkpoint.partition: checkpoint.offset for checkpoint in oldest_first}
    return sum(latest_offsets.values())


def read_latest_scores(deployment, topic_name):
    """Return the scores of the latest prediction for each record key, or None for a tombstone."""
    records = deployment.read_records(topic_name)
    return {record.key: record.value and json.loads(record.value)["scores"] for _, record in records}


def test_state_built_from_the_first_half_predicts_like_serving_all_events(create_deployment, run_cli):
    cold_deployment = create_deployment(4)
    warm_deployment = create_deployment(4)
    write_partitioned_parquet("history", EVENTS[:1500])
    assert run_cli("inspect", "history", "--write", "first.jsonl").exit_code == 0
    for deployment in cold_deployment, warm_deployment:
        assert run_cli("replay", "first.jsonl", *deployment.kafka_flags, "--partitions", 4).exit_code == 0

    state_flags = ("--state", warm_deployment.state_url, "--partitions", 4, "--start-at", "end")
    build_command = ("state", "build", "history", *warm_deployment.kafka_flags, *state_flags)
    assert run_cli(*build_command, "--unshared").exit_code == 0
    assert "already holds state" in run_cli(*build_command).error_line

    def has_prediction_for_every_user():
        if not warm_deployment.cluster.find_topic(warm_deployment.kafka_settings.predictions_topic):
            return False
        return len(read_predictions_by_user(warm_deployment)) == USER_COUNT

    worker = warm_deployment.start_worker()
    worker.wait_until(has_prediction_for_every_user, "it published the initial predictions")
    warm_deployment.send_messages(EVENTS[1500:])
    warm_deployment.wait_until_consumed(worker)
    cold_deployment.send_messages(EVENTS[1500:])
    cold_deployment.wait_until_consumed(cold_deployment.start_worker())

    warm_predictions = read_predictions_by_user(warm_deployment)
    cold_predictions = read_predictions_by_user(cold_deployment)
    assert sum(map(len, warm_predictions.values())) == 1500 + USER_COUNT
    for user_id, predictions in warm_predictions.items():
        assert predictions == cold_predictions[user_id][-len(predictions) :]


def test_trial_starts_from_copied_state_and_does_not_affect_production(create_deployment, run_cli):
    deployment = create_deployment(2)
    settings = deployment.kafka_settings
    trial_flags = ("--name", "trial", "--set", "ct.depth=2")
    production_worker = deployment.start_worker("--snapshot-every", "1s")
    deployment.send_messages(EVENTS[:1000])
    production_worker.wait_until(lambda: count_checkpointed_records(deployment) == 1000, "it wrote checkpoints")
    assert "start empty: ct" in run_cli("state", "copy", "--state", deployment.state_url, *trial_flags).stderr

    # A model whose options are unchanged has the same hit count in both deployments.
    trial_worker = deployment.start_worker(*trial_flags)
    deployment.send_messages(EVENTS[1000:2000])
    deployment.wait_until_consumed(trial_worker, f"{settings.group}-trial")
    deployment.wait_until_consumed(production_worker)
    production_hits = production_worker.get_metric("nextapp_partition_hits", deployment="main", model="wime", k=5)
    trial_hits = trial_worker.get_metric("nextapp_partition_hits", deployment="trial", model="wime", k=5)
    assert production_hits == trial_hits > 0
    assert trial_worker.stop() == 0

    deployment.send_messages(EVENTS[2000:])
    deployment.wait_until_consumed(production_worker)
    assert production_worker.stop() == 0
    report = verify_against_reference(deployment)
    assert report.is_consistent
    assert report.duplicate_count == 0
    assert len(deployment.read_records(f"{settings.predictions_topic}-trial")) == 1000 + USER_COUNT


def test_promoted_trial_republishes_its_predictions_and_deletions(create_deployment, run_cli):
    deployment = create_deployment(2)
    settings = deployment.kafka_settings
    model_flags = ("--set", "ct.depth=2")
    promote_command = ("state", "promote", "--from", "trial", "--state", deployment.state_url, *deployment.kafka_flags)
    deleted_user_id = EVENTS[0].user
    deployment.send_messages(EVENTS[:500])
    production_worker = deployment.start_worker()
    trial_worker = deployment.start_worker("--name", "trial", *model_flags)
    deployment.wait_until_consumed(production_worker)
    assert production_worker.stop() == 0

    # Only the trial processes these messages.
    deployment.send_messages([*EVENTS[500:900], make_forget(deleted_user_id)])
    deployment.wait_until_consumed(trial_worker, f"{settings.group}-trial")
    assert trial_worker.stop() == 0
    assert "old state is kept" in run_cli(*promote_command).stderr

    promoted_worker = deployment.start_worker(*model_flags).wait_until_ready()
    expected = read_latest_scores(deployment, f"{settings.predictions_topic}-trial")
    promoted_worker.wait_until(
        lambda: read_latest_scores(deployment, settings.predictions_topic) == expected,
        "it published the trial's predictions",
    )
    assert expected[deleted_user_id.encode()] is None
    assert "stop them first" in run_cli(*promote_command).error_line
