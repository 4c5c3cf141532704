"""The error that `connect_cluster` reports after several failed connection attempts."""

import logging

import pytest
from kafka.errors import KafkaTimeoutError
from nextapp.stream import NextappError
from nextapp.stream.kafka.client import kafka_python
from nextapp.stream.kafka.client.cluster import connect_cluster
from nextapp.stream.settings import KafkaSettings

TIMEOUT = "RequestTimedOutError: Request timed out after 191 ms"
HANDSHAKE_TIMEOUT = "KafkaTimeoutError: Timeout during ApiVersions check"
DISCONNECT = "KafkaConnectionError: socket disconnected"
AUTHENTICATION_FAILURE = "SaslAuthenticationFailedError: invalid credentials"


@pytest.mark.parametrize(
    ("logged_causes", "expected_error"),
    [
        ([TIMEOUT], "timed out"),
        ([DISCONNECT, TIMEOUT], "Authentication may have failed"),
        ([DISCONNECT, HANDSHAKE_TIMEOUT], "Authentication may have failed"),
        ([HANDSHAKE_TIMEOUT, AUTHENTICATION_FAILURE], "invalid credentials"),
        ([TIMEOUT, DISCONNECT], "Authentication may have failed"),
        ([DISCONNECT, AUTHENTICATION_FAILURE, DISCONNECT, TIMEOUT], "invalid credentials"),
    ],
)
def test_connection_error_reports_the_most_specific_cause(logged_causes, expected_error, monkeypatch):
    def fail_to_connect(*_):
        for cause in logged_causes:
            logging.getLogger("kafka.net.connection").error("Connection lost: %s", cause)
        raise KafkaTimeoutError

    monkeypatch.setattr(kafka_python, "create_client", fail_to_connect)
    with pytest.raises(NextappError, match=expected_error), connect_cluster(KafkaSettings(kafka=("127.0.0.1:1",))):
        pass
