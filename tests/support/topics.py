"""Accesses a deployment's topics and HTTP endpoints as an external client would."""

import contextlib
import json
import urllib.error
import urllib.request

import confluent_kafka
from nextapp.stream.kafka.lookup.prediction_table import PredictionTable
from nextapp.stream.wire.messages import encode_message

from deploy.processes import fetch_url


def run_worker_to_completion(deployment, messages, *flags):
    """Send `messages`, run a worker with `flags` until it has consumed them, and return the stopped worker."""
    deployment.send_messages(messages)
    worker = deployment.start_worker(*flags).wait_until_ready()
    deployment.wait_until_consumed(worker)
    assert worker.stop() == 0, worker.output
    return worker


def send_with_crc32_partitioner(deployment, messages):
    """Send `messages` with the default partitioner of confluent-kafka."""
    producer = confluent_kafka.Producer({"bootstrap.servers": deployment.kafka_settings.kafka[0]})
    for message in messages:
        producer.produce(deployment.kafka_settings.events_topic, encode_message(message), message.user)
    assert producer.flush(60) == 0


def read_predictions(deployment, topic=""):
    """Return the parsed records of `topic`, without tombstones. The default is the predictions topic."""
    records = deployment.read_records(topic or deployment.kafka_settings.predictions_topic)
    return [json.loads(record.value) for _, record in records if record.value]


def look_up_predictions(deployment, user_ids):
    """Load the predictions topic as `nextapp lookup` does, and return the prediction for each of `user_ids`."""
    with contextlib.closing(PredictionTable()) as table:
        for partition, record in deployment.read_records(deployment.kafka_settings.predictions_topic):
            table.apply_records(partition, [record])
        return {user_id: table.get_prediction(user_id) for user_id in user_ids}


def find_user_partitions(deployment, user_ids):
    """Return, for each of `user_ids`, the partitions whose latest checkpoint contains that user."""
    store = deployment.checkpoint_store
    checkpoints = {partition: store.open_latest(partition) for partition in store.list_partitions()}
    return {
        user_id: [partition for partition, checkpoint in checkpoints.items() if checkpoint.find_user_record(user_id)]
        for user_id in user_ids
    }


def post_predict(url, headers=None, **fields):
    """Post `fields` to /predict at the base `url`, and return the status and the parsed response."""
    request = urllib.request.Request(f"{url}/predict", json.dumps(fields).encode(), headers or {})
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=20) as response:
            return response.status, json.load(response)
    except urllib.error.HTTPError as error:
        return error.code, json.load(error)


def get_json_or_error_status(url, **headers):
    """Return the parsed response of `url`, or the status code if it is an HTTP error."""
    try:
        return json.loads(fetch_url(url, headers))
    except urllib.error.HTTPError as error:
        return error.code
