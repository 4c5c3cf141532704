"""End-to-end tests of `nextapp serve` on a Kafka broker."""

import base64
import collections
import json
import time

import confluent_kafka
import pytest
from nextapp.stream.wire.messages import encode_message
from support.broker_data import read_json_values
from support.commands import generate_events, parametrize_kafka_clients, require_dependencies, write_messages
from support.engines import make_event, make_forget, make_query
from support.faults import verify_against_reference
from support.invalid_records import read_predictions_by_user, send_with_invalid_records

from deploy.broker import find_free_port
from deploy.processes import PrometheusProcess, wait_until

pytestmark = parametrize_kafka_clients

REPEAT_WINDOW_SECONDS = 300


def compute_hit_ratio(events, predictions):
    """Return the fraction of events whose item is in the user's previous prediction, ignoring merged repeats."""
    previous_by_user = {}
    hits = []
    for event, prediction in zip(events, predictions, strict=True):
        if event["user"] in previous_by_user:
            previous_event, predicted_items = previous_by_user[event["user"]]
            elapsed_seconds = event["ts"] - previous_event["ts"]
            is_repeat = event["item"] == previous_event["item"] and elapsed_seconds <= REPEAT_WINDOW_SECONDS
            if not is_repeat:
                hits.append(event["item"] in predicted_items)
        previous_by_user[event["user"]] = (event, prediction["items"])
    return sum(hits) / len(hits)


def test_kafka_worker_file_input_and_prometheus_agree(create_deployment, run_cli, tmp_path):
    require_dependencies("prometheus")
    deployment = create_deployment()
    log_path = write_messages("log.jsonl", generate_events(3000))
    assert run_cli("replay", log_path, *deployment.kafka_flags).exit_code == 0
    worker = deployment.start_worker()
    with PrometheusProcess({"nextapp": [worker.port]}, tmp_path) as prometheus:
        # The predictions topic equals the output of `serve --input`.
        deployment.wait_until_consumed(worker)
        prediction_records = [
            record for _, record in deployment.read_records(deployment.kafka_settings.predictions_topic)
        ]
        expected_lines = run_cli("serve", "--input", log_path).stdout.splitlines()
        assert [record.value.decode() for record in prediction_records] == expected_lines

        # The scraped metrics equal the output of `evaluate`.
        evaluation = run_cli("evaluate", log_path, "--json").json_output
        wait_until(lambda: prometheus.run_query(f"nextapp_targets_total == {evaluation['targets']}"), "a scrape")
        counters = {"hr@5": 'nextapp_hits_total{k="5"}', "mrr@10": 'nextapp_reciprocal_ranks_total{k="10"}'}
        for metric_name, counter in counters.items():
            samples = prometheus.run_query(f"sum by (model) ({counter}) / sum by (model) (nextapp_targets_total)")
            expected = {model_name: metrics[metric_name] for model_name, metrics in evaluation["models"].items()}
            assert {labels["model"]: value for labels, value in samples} == pytest.approx(expected)

    # The hit ratio computed from the two topics alone also equals the output of `evaluate`.
    event_records = [record for _, record in deployment.read_records(deployment.kafka_settings.events_topic)]
    events = [json.loads(record.value) for record in event_records]
    for event, event_record, prediction_record in zip(events, event_records, prediction_records, strict=True):
        assert event_record.key == prediction_record.key == event["user"].encode()
        assert abs(event_record.timestamp / 1000 - time.time()) < 3600
    predictions = [json.loads(record.value) for record in prediction_records]
    assert compute_hit_ratio(events, predictions) == pytest.approx(evaluation["models"]["blend"]["hr@10"])
    assert worker.get_metric("nextapp_messages_total", outcome="merged") == evaluation["merged"]
    assert worker.stop() == 0


def test_two_workers_on_four_partitions_match_offline_evaluation(create_deployment, run_cli):
    deployment = create_deployment(4)
    log_path = write_messages("log.jsonl", generate_events(3000, user_count=20))
    workers = [deployment.start_worker(), deployment.start_worker()]
    deployment.wait_for_rebalance(*workers)
    assert run_cli("replay", log_path, *deployment.kafka_flags).exit_code == 0
    deployment.wait_until_consumed(workers[0])
    expected = run_cli("evaluate", log_path, "--json", "--partitions", 4, "--unshared").json_output
    hit_count = sum(worker.get_metric("nextapp_partition_hits", model="blend", k=5) for worker in workers)
    assert hit_count / expected["targets"] == pytest.approx(expected["models"]["blend"]["hr@5"])
    assert [worker.stop() for worker in workers] == [0, 0]
    assert verify_against_reference(deployment).is_consistent


def test_invalid_records_are_all_reported_and_do_not_affect_predictions(create_deployment):
    reference = create_deployment(2)
    deployment = create_deployment(2)
    events = generate_events(1000)
    reference.send_messages(events)
    send_with_invalid_records(deployment, events, invalid_count=3000)
    reference_worker = reference.start_worker()
    worker = deployment.start_worker()
    reference.wait_until_consumed(reference_worker)
    deployment.wait_until_consumed(worker)
    assert read_predictions_by_user(deployment) == read_predictions_by_user(reference)

    input_values = {
        (partition_id, record.offset): record.value or b""
        for partition_id, record in deployment.read_records(deployment.kafka_settings.events_topic)
    }
    rejections = read_json_values(deployment, deployment.kafka_settings.rejected_topic)
    assert len(rejections) == worker.get_metric("nextapp_messages_total", outcome="rejected") == 3000
    for rejection in rejections:
        value = rejection["record"].encode() if "record" in rejection else base64.b64decode(rejection["record_base64"])
        source = rejection["source"]
        assert value == input_values.pop((source["partition"], source["offset"]))[:65536]
    for reason, count in collections.Counter(rejection["reason"] for rejection in rejections).items():
        assert worker.get_metric("nextapp_rejects_total", reason=reason) == count


def test_query_is_answered_and_forget_erases_the_user_on_an_idle_partition(create_deployment, run_cli):
    deployment = create_deployment()

    def get_checkpoint_offsets():
        return {checkpoint.offset for checkpoint in deployment.checkpoint_store.list_checkpoints()}

    worker = deployment.start_worker("--snapshot-every", "1s")
    deployment.send_messages(
        [
            make_event("leaver", 0, "a"),
            make_event("leaver", 1, "b"),
            make_event("stayer", 2, "a"),
            make_query("leaver", 3, id="r1", exclude=["a"]),
        ]
    )
    worker.wait_until(lambda: 4 in get_checkpoint_offsets(), "it wrote a checkpoint at offset 4")
    assert run_cli("state", "show", "leaver", "--state", deployment.state_url).json_output["items"] == ["b", "a"]

    deployment.send_messages([make_forget("leaver")])
    store = deployment.checkpoint_store
    worker.wait_until(lambda: get_checkpoint_offsets() == {5}, "the older checkpoints were deleted")
    worker.wait_until(lambda: min(entry.offset for entry in store.list_files()) == 5, "their files were deleted")
    file_contents = [store.read(entry.path) for entry in store.list_files()]
    assert not any(b"leaver" in content for content in file_contents)
    assert not any(b"leaver" in path.read_bytes() for path in deployment.directory.rglob("*.db*"))
    assert any(b"stayer" in content for content in file_contents)

    records = [record for _, record in deployment.read_records(deployment.kafka_settings.predictions_topic)]
    response_record, prediction_record, tombstone = records[-3:]
    response = json.loads(response_record.value)
    assert (response["id"], response["items"]) == ("r1", ["b"])
    assert json.loads(prediction_record.value)["items"] != ["b"]
    assert (tombstone.key, tombstone.value) == (b"leaver", None)


@pytest.mark.parametrize("has_keys", [False, True], ids=["no-keys", "unrelated-keys"])
def test_worker_exits_if_the_topic_is_not_partitioned_by_user(create_deployment, has_keys):
    deployment = create_deployment(2)
    records = []
    for index, event in enumerate(generate_events(200)):
        key = b"%d" % index if has_keys else None
        records.append((index % 2, key, encode_message(event)))
    deployment.send_raw_records(records)
    worker = deployment.start_worker()
    assert worker.popen.wait(120) == 1
    assert "nextapp ingest" in worker.output


def test_isolated_record_without_a_key_is_rejected(create_deployment):
    deployment = create_deployment(2)
    events = generate_events(200)
    deployment.send_messages(events)
    deployment.send_raw_records([(0, None, encode_message(events[0]))])
    worker = deployment.start_worker()
    deployment.wait_until_consumed(worker)
    assert worker.get_metric("nextapp_rejects_total", reason="unkeyed") == 1


def test_records_of_aborted_transactions_are_skipped(create_deployment):
    deployment = create_deployment()
    settings = deployment.kafka_settings
    events = generate_events(30)
    deployment.send_messages([])
    producer = confluent_kafka.Producer({"bootstrap.servers": settings.kafka[0], "transactional.id": settings.group})
    producer.init_transactions(60)
    transactions = [
        (events[:10], producer.commit_transaction),
        (events[10:20], producer.abort_transaction),
        (events[20:30], producer.commit_transaction),
    ]
    for transaction_events, end_transaction in transactions:
        producer.begin_transaction()
        for event in transaction_events:
            producer.produce(settings.events_topic, encode_message(event))
        producer.flush(60)
        end_transaction(60)

    # The lag reaches zero only if the committed offset is beyond the last transaction marker.
    deployment.wait_until_consumed(deployment.start_worker())
    predictions = read_json_values(deployment, settings.predictions_topic)
    assert [prediction["source"]["offset"] for prediction in predictions] == [*range(10), *range(22, 32)]


def test_unreachable_broker_gives_a_one_line_error(run_cli, client):
    address = f"127.0.0.1:{find_free_port()}"
    result = run_cli("serve", "--kafka", address, "--connect-timeout", "1s", "--listen", 0, "--client", client)
    assert "can't connect to Kafka" in result.error_line
    assert len(result.stderr.splitlines()) == 1
