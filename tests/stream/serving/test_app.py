"""A worker's HTTP API, tested through real connections."""

import contextlib
import http.client
import json
import socket

import openapi_spec_validator
import pytest
from nextapp.stream.engine import MessageBatch
from nextapp.stream.monitoring.monitor import WorkerMonitor
from nextapp.stream.serving import http as http_server
from nextapp.stream.serving.app import run_worker_http_server
from nextapp.stream.serving.batch_processor import BatchProcessor
from support.commands import generate_events
from support.engines import create_engine
from support.topics import post_predict

from deploy.processes import fetch_url

EVENTS = generate_events(500)
VALID_BODY = b'{"user": "u"}'


@pytest.fixture
def token():
    return ""


@pytest.fixture
def engine():
    return create_engine()


@pytest.fixture
def monitor(engine):
    return WorkerMonitor(engine)


@pytest.fixture
def processor(engine, monitor):
    processor = BatchProcessor(engine, 0, monitor)
    processor.process_batch(MessageBatch.from_messages(EVENTS), range(len(EVENTS)))
    processor.status.is_serving = True
    return processor


@pytest.fixture
def url(processor, monitor, token):
    with run_worker_http_server(monitor, processor.engine.settings, "0", token, allow_port_fallback=False) as (url, _):
        yield url


def send_request(url, method, path, body=None, **headers):
    with contextlib.closing(http.client.HTTPConnection(url.removeprefix("http://"))) as connection:
        connection.request(method, path, body, headers)
        return connection.getresponse()


def test_predict_returns_rankings_and_counts_requests_without_learning(url, engine):
    status, response = post_predict(
        url, user=EVENTS[0].user, ts="2020-01-09T08:00:00+01:00", k=3, explain=True, context={"wifi": 1}
    )
    assert (status, response["known"], len(response["items"]), len(response["why"])) == (200, True, 3, 3)

    _, response = post_predict(url, user=7, only=["b", "mail"], k=1)
    del response["scores"]
    assert response == {"user": "7", "items": ["mail"], "known": False}

    assert 'nextapp_predict_requests_total{deployment="main",status="200"} 2.0' in fetch_url(f"{url}/metrics")
    assert engine.get_counters().outcome_counts.sum() == len(EVENTS)


@pytest.mark.parametrize(
    ("fields", "invalid_field"),
    [
        ({"user": None}, "user"),
        ({"user": "u" * 300}, "user"),
        ({"ts": "soon"}, "ts"),
        ({"k": 0}, "k"),
        ({"lat": 91, "lon": 0}, "lat"),
        ({"lat": 1}, "lon"),
        ({"timezone": "Mars/Olympus"}, "timezone"),
        ({"only": ["a"] * 1001}, "only"),
        ({"exclude": "mail"}, "exclude"),
        ({"context": {"a": {}}}, "context"),
        ({"colour": "red"}, "colour"),
    ],
)
def test_invalid_field_is_named_in_the_error(url, fields, invalid_field):
    status, response = post_predict(url, **{"user": "u"} | fields)
    assert status == 400
    assert invalid_field in response["error"]


def test_oversized_body_returns_413(url):
    assert send_request(url, "POST", "/predict", b" " * (http_server.MAX_BODY_BYTES + 1)).status == 413


def test_malformed_body_returns_400(url):
    bodies = [b"", b"\xff", b"[" * 99_999, b'{"user": "\\ud800"}']
    assert [send_request(url, "POST", "/predict", body).status for body in bodies] == [400] * 4


def test_invalid_method_path_or_query_string_is_rejected(url):
    assert send_request(url, "GET", "/predict").status == 405
    assert send_request(url, "GET", "/nowhere").status == 404
    assert send_request(url, "POST", "/predict?k=1").status == 400


def test_foreign_host_header_returns_403(url):
    assert send_request(url, "POST", "/predict", VALID_BODY, Host="example.org").status == 403


def test_partition_that_is_not_serving_returns_503_with_retry_after(url, processor):
    processor.status.is_serving = False
    response = send_request(url, "POST", "/predict", VALID_BODY)
    assert (response.status, response.getheader("Retry-After")) == (503, "1")


@pytest.mark.parametrize("token", ["secret"])
def test_predict_requires_the_configured_token(url):
    assert post_predict(url, user="u")[0] == 401
    assert post_predict(url, {"Authorization": "Bearer sécret"}, user="u")[0] == 401
    assert post_predict(url, {"Authorization": "Bearer secret"}, user="u")[0] == 200


def test_predictions_are_disabled_on_a_public_address_without_a_token():
    assert not http_server.AccessPolicy("", "0.0.0.0").is_enabled


def test_idle_connections_are_closed_and_do_not_block_other_clients(url, monkeypatch):
    monkeypatch.setattr(http_server, "MAX_CONNECTIONS", 8)
    address = ("127.0.0.1", int(url.rpartition(":")[2]))
    with contextlib.ExitStack() as stack:
        connections = [stack.enter_context(socket.create_connection(address, timeout=30)) for _ in range(20)]
        connections[-1].send(b"POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99\r\n\r\n{")
        assert post_predict(url, user="u")[0] == 200
        assert connections[0].recv(1) == b""

        monkeypatch.setattr(http_server, "IDLE_TIMEOUT_SECONDS", 0.1)
        assert [connection.recv(1) for connection in connections] == [b""] * 20


def test_openapi_document_is_valid(url):
    document = json.loads(fetch_url(f"{url}/openapi.json"))
    openapi_spec_validator.validate(document)
    assert "only" in document["components"]["schemas"]["PredictRequest"]["properties"]
