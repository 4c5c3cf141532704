"""Routing and error responses of the HTTP server."""

import contextlib
import http.client
import json

import pytest
from aiohttp import web
from nextapp.stream.serving import http as server


@pytest.fixture
def echo_server_url():
    async def echo_path(request):
        return server.create_json_response(request.rel_url.raw_path)

    routes = [
        *server.create_service_routes([], is_alive=lambda: True, is_ready=lambda: False),
        web.get(server.LOOKUP_ROUTE_PATH, echo_path),
    ]
    with server.run_http_server(("127.0.0.1", 0), routes) as url:
        yield url


def send_request(url, method, path):
    with contextlib.closing(http.client.HTTPConnection(url.removeprefix("http://"))) as connection:
        connection.request(method, path)
        response = connection.getresponse()
        return response.status, response.headers, response.read()


@pytest.mark.parametrize("encoded_user_id", ["u1", "a%2Fb", "a/b", "%7Bx%7D", "a%0Ab", "%FF"])
def test_lookup_route_matches_any_user_id(echo_server_url, encoded_user_id):
    path = f"/users/{encoded_user_id}/next"
    status, _, body = send_request(echo_server_url, "GET", path)
    assert (status, json.loads(body)) == (200, path)


@pytest.mark.parametrize("path", ["/healthz", "//healthz", "/healthz/", "//users/u1/next"])
@pytest.mark.parametrize("method", ["GET", "HEAD"])
def test_routing_ignores_leading_and_trailing_slashes(echo_server_url, method, path):
    assert send_request(echo_server_url, method, path)[0] == 200


def test_unknown_path_returns_json_error(echo_server_url):
    status, headers, body = send_request(echo_server_url, "GET", "/unknown")
    assert (status, headers["Server"], json.loads(body)) == (404, "nextapp", {"error": "not found; see /openapi.json"})


def test_unsupported_method_returns_json_error_and_allow_header(echo_server_url):
    status, headers, body = send_request(echo_server_url, "POST", "/metrics")
    assert (status, headers["Allow"], json.loads(body)) == (405, "GET", {"error": "/metrics takes GET"})


def test_failed_readiness_probe_reports_reason(echo_server_url):
    status, _, body = send_request(echo_server_url, "GET", "/readyz")
    assert (status, body) == (503, b"not ready: starting or reloading\n")
