"""Poison records in the topics that workers, the trainer and `lookup` read."""

import json

from nextapp.stream.engine.item_overrides import MAX_EDITS
from nextapp.stream.wire.messages import Message
from support.broker_data import read_json_values
from support.commands import require_dependencies
from support.engines import BASE_TIMESTAMP, make_event

from deploy.processes import fetch_url


def test_worker_publishes_the_rejection_of_a_withdrawal_over_the_limit(create_deployment):
    deployment = create_deployment(1)
    deployment.send_messages([Message("withdraw", item=str(index)) for index in range(MAX_EDITS + 1)])
    worker = deployment.start_worker()
    deployment.wait_until_consumed(worker)
    (rejection,) = read_json_values(deployment, deployment.kafka_settings.rejected_topic)
    assert rejection["reason"] == "limit_exceeded"
    assert json.loads(rejection["record"])["item"] == str(MAX_EDITS)
    assert worker.get_metric("nextapp_rejects_total", reason="limit_exceeded") == 1


def test_trainer_and_lookup_count_poison_records_and_continue(create_deployment):
    require_dependencies(modules=["torch"])
    deployment = create_deployment(2)
    settings = deployment.kafka_settings
    deployment.send_messages([make_event("u", 0, "mail")])
    trainer = deployment.start_service("train", "--state", deployment.state_url).wait_until_ready()
    worker = deployment.start_worker()

    # Poison records in the events topic.
    poison_messages = [
        {"user": "u", "ts": BASE_TIMESTAMP + 1, "item": "maps", "timezone": "a/" * 300 + "a"},
        {"user": "u", "type": "withdraw", "item": "mail"},
    ]
    partition_id = deployment.cluster.get_topic(settings.events_topic).get_user_partition("u")
    deployment.send_raw_records([(partition_id, b"u", json.dumps(fields).encode()) for fields in poison_messages])
    deployment.wait_until_consumed(worker)
    assert [rejection["reason"] for rejection in read_json_values(deployment, settings.rejected_topic)] == ["invalid"]
    metric_names = ("nextapp_trainer_rejects_total", "nextapp_relay_rejects_total")
    trainer.wait_until(
        lambda: all(trainer.get_metric(name, reason="invalid") == 1 for name in metric_names), "one rejection"
    )

    # Poison records in the output topics.
    deeply_nested_json = b'{"x":' + b"[" * 200_000  # Unterminated, so that it is invalid under any stack size.
    for topic_name in settings.predictions_topic, f"{settings.predictions_topic}-items":
        deployment.cluster.ensure_topic(topic_name, 1)
        deployment.send_raw_records([(0, b"u", deeply_nested_json)], topic_name)
    lookup = deployment.start_service("lookup").wait_until_ready()
    assert lookup.get_metric("nextapp_lookup_rejects_total", reason="invalid") == 2
    assert "mail" in json.loads(fetch_url(f"{lookup.url}/users/u/next"))["items"]
