"""`nextapp lookup` serves the predictions topic over HTTP."""

import json
import urllib.parse

from support.broker_data import generate_basic_events
from support.commands import parametrize_kafka_clients
from support.engines import make_event, make_forget
from support.topics import get_json_or_error_status

from deploy.processes import fetch_url, wait_until

pytestmark = parametrize_kafka_clients

EVENTS = generate_basic_events(3000, user_count=20)


def test_lookup_serves_the_latest_prediction_of_each_user(create_deployment, monkeypatch):
    deployment = create_deployment(2)

    # The service is alive but not ready until the predictions topic exists.
    lookup = deployment.start_service("lookup")
    lookup.wait_until(lambda: fetch_url(f"{lookup.url}/healthz"), "it was listening")
    assert get_json_or_error_status(f"{lookup.url}/users/u/next") == 503
    assert get_json_or_error_status(f"{lookup.url}/readyz") == 503

    deployment.send_messages(
        [
            *EVENTS[:500],
            make_event("a/b c?", 0, "x"),
            make_event("deleted", 0, "x"),
            make_forget("deleted"),
            make_event("recreated", 0, "x"),
            make_forget("recreated", 0),
            make_event("recreated", 1, "y"),
        ]
    )
    deployment.wait_until_consumed(deployment.start_worker())
    topic = deployment.cluster.get_topic(deployment.kafka_settings.predictions_topic)
    latest_values = {
        record.key.decode(): record.value
        for partition_id, record in deployment.read_records(topic.name)
        if partition_id == topic.get_user_partition(record.key.decode())  # Others have only copies of tombstones.
    }
    assert latest_values["deleted"] is None
    assert latest_values["recreated"]

    # A second service requires a bearer token, and truncates each prediction to `k` items.
    monkeypatch.setenv("NEXTAPP_TOKEN", "secret")
    secured_url = deployment.start_service("lookup").wait_until_ready().url
    for user_id, value in latest_values.items():
        url = f"{secured_url}/users/{urllib.parse.quote(user_id, safe='')}/next?k=3"
        expected = 404
        if value:
            prediction = json.loads(value)
            expected = prediction | {"items": prediction["items"][:3], "scores": prediction["scores"][:3]}
        assert get_json_or_error_status(url, Authorization="Bearer secret") == expected
    assert get_json_or_error_status(f"{secured_url}/users/recreated/next") == 401
    assert get_json_or_error_status(f"{secured_url}/users/recreated/next", Authorization="Bearer no") == 401

    # The first service loads the topic once it exists, and rejects invalid requests.
    users_url = f"{lookup.url}/users"
    wait_until(lambda: isinstance(get_json_or_error_status(f"{users_url}/recreated/next"), dict), "the prediction")
    assert get_json_or_error_status(f"{users_url}/unknown/next") == 404
    assert get_json_or_error_status(f"{users_url}/recreated/next?k=0") == 400
    assert get_json_or_error_status(f"{users_url}/recreated") == 404
    assert get_json_or_error_status(f"{users_url}/recreated/next", Host="elsewhere.example") == 403


def test_non_loopback_address_requires_a_token(create_deployment, run_cli):
    result = run_cli("lookup", *create_deployment(2).kafka_flags, "--listen", "0.0.0.0:0")
    assert "NEXTAPP_TOKEN" in result.error_line


def encode_prediction(offset, extra_field):
    """Return a prediction record that ends with the raw JSON member `extra_field`."""
    fields = {"user": "u", "ts": 1.0, "items": ["a"], "scores": [1.0], "source": {"partition": 0, "offset": offset}}
    return json.dumps(fields).encode()[:-1] + b"," + extra_field + b"}"


def test_predictions_that_cannot_be_serialized_are_skipped(create_deployment):
    valid_field = b'"id":7'
    invalid_fields = [
        b'"id":1e999',
        b'"model":"\xff"',
        b'"\xff":1',
        b'"x":[{"y":-1e999}]',
        b'"x":"\\ud800"',
        b'"x":' + b"9" * 5000,
        b'"x":' + b"[" * 970 + b"]" * 970,
    ]
    fields = [valid_field, *invalid_fields]
    records = []
    for index, field in enumerate(fields):
        key = b"u%d" % index
        records.append((0, key, encode_prediction(0, valid_field)))
        records.append((0, key, encode_prediction(1, field)))
    deployment = create_deployment()
    deployment.send_raw_records(records, deployment.kafka_settings.predictions_topic)

    url = deployment.start_service("lookup").wait_until_ready().url
    predictions = [json.loads(fetch_url(f"{url}/users/u{index}/next")) for index in range(len(fields))]
    assert [prediction["source"]["offset"] for prediction in predictions] == [1] + [0] * len(invalid_fields)
