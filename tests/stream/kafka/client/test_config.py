"""The default configuration of the Kafka clients, and its overrides from `--client-set`."""

import contextlib

import pytest
from nextapp.stream import NextappError
from nextapp.stream.kafka.client import kafka_python
from nextapp.stream.kafka.client.config import get_client_overrides
from nextapp.stream.settings import KafkaSettings
from support.commands import parametrize_kafka_clients

EVENT_HUBS_IDLE_TIMEOUT_MS = 240_000


@pytest.mark.parametrize(
    "override",
    [
        "acks=1",
        "topic.request.required.acks=0",
        "isolation_level=read_uncommitted",
        "enable.auto.commit=true",
        "ssl.check.hostname=false",
        "sasl.password=x",
    ],
)
def test_override_that_breaks_a_guarantee_is_rejected(override):
    with pytest.raises(NextappError, match="can't change"):
        get_client_overrides(KafkaSettings(client_set=(override,)))


@parametrize_kafka_clients
@pytest.mark.parametrize(("name", "value"), [("no.such", "1"), ("retry.backoff.ms", "soon")])
def test_error_names_the_invalid_override(name, value, create_deployment, run_cli):
    result = run_cli("replay", "--simulate", *create_deployment().kafka_flags, "--client-set", f"{name}={value}")
    assert name in result.error_line


def test_connections_are_refreshed_before_the_event_hubs_idle_timeout(broker):
    with contextlib.closing(kafka_python.Producer(KafkaSettings(kafka=(broker.address,)))) as producer:
        assert producer._client.config["connections_max_idle_ms"] < EVENT_HUBS_IDLE_TIMEOUT_MS
        assert producer._client.config["metadata_max_age_ms"] < EVENT_HUBS_IDLE_TIMEOUT_MS
