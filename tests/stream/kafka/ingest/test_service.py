"""`nextapp ingest` converts an external topic into the events topic."""

import json
import random

import pytest
from support.broker_data import generate_basic_events, read_json_values
from support.commands import parametrize_kafka_clients, write_messages
from support.segment_calls import encode_segment_calls, inject_duplicate_batches

EVENTS = generate_basic_events(3000, user_count=20)


def test_segment_calls_with_duplicates_give_the_metrics_of_the_clean_log(create_deployment, run_cli):
    deployment = create_deployment(4)
    settings = deployment.kafka_settings
    source_topic = f"analytics-{settings.group}"
    values = [b"not json", *inject_duplicate_batches(encode_segment_calls(EVENTS))]
    deployment.send_raw_records([(0, None, value) for value in values], source_topic, 1)

    ingester = deployment.start_service(
        "ingest", "--from", source_topic, "--preset", "segment", "--partitions", 4, "--delay", "0.2s"
    )
    deployment.wait_until_consumed(ingester, f"{settings.group}-ingest", source_topic)
    worker = deployment.start_worker()
    deployment.wait_until_consumed(worker)

    log_path = write_messages("log.jsonl", EVENTS)
    expected = run_cli("evaluate", log_path, "--partitions", 4, "--unshared", "--json").json_output
    for model_name, metrics in expected["models"].items():
        reciprocal_rank_sum = worker.get_metric("nextapp_reciprocal_ranks_total", model=model_name, k=10)
        assert reciprocal_rank_sum / expected["targets"] == pytest.approx(metrics["mrr@10"])
    assert worker.get_metric("nextapp_messages_total", outcome="duplicate") > 100
    assert ingester.get_metric("nextapp_ingest_records_total", outcome="filtered") > 300
    (rejection,) = read_json_values(deployment, settings.rejected_topic)
    assert rejection["source"] == {"topic": source_topic, "partition": 0, "offset": 0}
    assert ingester.stop() == 0


@parametrize_kafka_clients
def test_events_are_ordered_per_user_across_partitions_and_survive_a_kill(create_deployment):
    deployment = create_deployment(2)
    settings = deployment.kafka_settings
    source_topic = f"analytics-{settings.group}"
    ingest_group = f"{settings.group}-ingest"
    generator = random.Random(0)
    records = []
    for event in EVENTS:
        value = json.dumps({"who": {"id": event.user}, "at": event.ts, "what": event.item}).encode()
        records.append((generator.randrange(3), None, value))
    column_flags = ("--user-column", "nobody,who.id", "--time-column", "at", "--item-column", "what")
    flags = ("--from", source_topic, *column_flags, "--partitions", 2)

    # The first process is killed while all of its records are in the reorder buffer.
    deployment.send_raw_records(records[:2000], source_topic, 3)
    first_ingester = deployment.start_service("ingest", *flags, "--delay", "1h")
    first_ingester.wait_until(
        lambda: first_ingester.get_metric("nextapp_ingest_held_records") == 2000, "it buffered the records"
    )
    first_ingester.popen.kill()

    second_ingester = deployment.start_service("ingest", *flags, "--delay", "3s")
    deployment.wait_until_consumed(second_ingester, ingest_group, source_topic)
    deployment.send_raw_records(records[2000:], source_topic, 3)
    deployment.wait_until_consumed(second_ingester, ingest_group, source_topic)

    ingested_events = read_json_values(deployment, settings.events_topic)
    for user_id in {event.user for event in EVENTS}:
        expected = [(event.ts, event.item) for event in EVENTS if event.user == user_id]
        assert [(event["ts"], event["item"]) for event in ingested_events if event["user"] == user_id] == expected
