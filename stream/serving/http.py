"""The HTTP server that every service runs: JSON errors, access control, connection limits and the common routes."""

import asyncio
import contextlib
import hmac
import ipaddress
import logging
import socket
import sys
import threading
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from http import HTTPStatus
from typing import Any

import msgspec
import prometheus_client
from aiohttp import web
from aiohttp.http_exceptions import HttpProcessingError
from aiohttp.typedefs import Handler
from prometheus_client.registry import Collector

from ..errors import NextappError
from ..monitoring.prometheus import RequestCounter
from .openapi import build_openapi_document

if sys.platform == "win32":
    from asyncio import run as run_event_loop
else:
    from uvloop import run as run_event_loop

MAX_BODY_BYTES = 2**20
MAX_CONNECTIONS = 512
"""At this limit, accepting a connection closes the one that has been idle for longest."""
IDLE_TIMEOUT_SECONDS = 75.0
"""A connection is closed if it does not complete its next request within this time."""
LOOKUP_ROUTE_PATH = r"/users/{suffix:[\s\S]*}"
"""Matches `/users/ID/next` for any user id, including one that contains a slash, a brace or a newline."""

_MAX_PORT = 65535
_LISTEN_BACKLOG = 1024
_CONNECTION_CHECK_INTERVAL_SECONDS = 0.1
_TRANSPORT_SETUP_TIMEOUT_SECONDS = 0.1
_SHUTDOWN_TIMEOUT_SECONDS = 2.0
_GIL_SWITCH_INTERVAL_SECONDS = 0.0003
_COMMON_HEADERS = {
    "Cache-Control": "no-store",
    "X-Content-Type-Options": "nosniff",
    "Server": "nextapp",
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; connect-src 'self'; img-src data:"
    ),
}
_HEADERS_BY_STATUS: dict[int, dict[str, str]] = {
    HTTPStatus.UNAUTHORIZED: {"WWW-Authenticate": "Bearer"},
    HTTPStatus.SERVICE_UNAVAILABLE: {"Retry-After": "1"},
}

Request = web.Request
Response = web.Response
RequestHandler = Callable[[Request], Awaitable[Response]]


def _is_server_side_record(record: logging.LogRecord) -> bool:
    """Return False for a log `record` about a malformed request or a dropped connection, which any client can cause."""
    exception = record.exc_info[1] if record.exc_info else None
    return not isinstance(exception, HttpProcessingError | ConnectionError)


logger = logging.getLogger(__name__)
logger.addFilter(_is_server_side_record)


class HttpError(Exception):
    """Raised by a request handler to respond with `status` and the JSON body `{"error": message}`."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def create_response(body: bytes, content_type: str = "text/plain; charset=utf-8", status: int = 200) -> Response:
    """Create a response with `body`, `content_type`, the security headers, and any header that `status` requires."""
    headers = {**_COMMON_HEADERS, **_HEADERS_BY_STATUS.get(status, {}), "Content-Type": content_type}
    return Response(body=body, status=status, headers=headers)


def create_json_response(value: Any, status: int = 200) -> Response:
    """Create a response with `status` whose body is `value` encoded as JSON."""
    return create_response(msgspec.json.encode(value), "application/json", status)


def create_threaded_handler(handler: Callable[[Request], Response]) -> RequestHandler:
    """Wrap a blocking `handler` to run in a worker thread, so that it does not delay prediction requests."""

    async def handle_request(request: Request) -> Response:
        return await asyncio.to_thread(handler, request)

    return handle_request


def create_counting_handler(handler: RequestHandler, request_counter: RequestCounter) -> RequestHandler:
    """Wrap a `handler` that serves predictions, so that `request_counter` counts its responses by status."""

    async def handle_request(request: Request) -> Response:
        # With Python's default interval, a request could wait 5 ms for another thread to release the GIL.
        sys.setswitchinterval(_GIL_SWITCH_INTERVAL_SECONDS)
        response = await _convert_errors_to_json(request, handler)
        request_counter.record_response(response.status)
        return response

    return handle_request


def _create_error_response(status: int, message: str) -> Response:
    return create_json_response({"error": message}, status)


@web.middleware
async def _convert_errors_to_json[ResponseType: web.StreamResponse](
    request: Request, handler: Callable[[Request], Awaitable[ResponseType]]
) -> ResponseType | Response:
    try:
        return await handler(request)
    except HttpError as error:
        return _create_error_response(error.status, str(error))
    except web.HTTPNotFound:
        return _create_error_response(HTTPStatus.NOT_FOUND, "not found; see /openapi.json")
    except web.HTTPMethodNotAllowed as error:
        allowed_methods = ", ".join(sorted(error.allowed_methods - {"HEAD"}))
        response = _create_error_response(HTTPStatus.METHOD_NOT_ALLOWED, f"{request.path} takes {allowed_methods}")
        response.headers["Allow"] = allowed_methods
        return response
    except web.HTTPRequestEntityTooLarge:
        return _create_error_response(HTTPStatus.CONTENT_TOO_LARGE, f"the body is over {MAX_BODY_BYTES:,} bytes")
    except web.RequestPayloadError, HttpProcessingError:
        return _create_error_response(HTTPStatus.BAD_REQUEST, "the body does not match the request headers")


@web.middleware
async def _ignore_outer_slashes(request: Request, handler: Handler) -> web.StreamResponse:
    """Route `//predict` and `/predict/` as `/predict`. aiohttp would redirect, which not every client follows."""
    if isinstance(request.match_info.http_exception, web.HTTPNotFound):
        normalized_url = request.rel_url.with_path("/" + request.rel_url.raw_path.strip("/"), encoded=True)
        match_info = await request.app.router.resolve(request.clone(rel_url=normalized_url))
        handler = match_info.handler
    return await handler(request)


def is_loopback(host: str) -> bool:
    """Return whether `host` is `localhost` or a loopback IP address."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def has_loopback_host_header(request: Request) -> bool:
    """Return whether the Host header of `request` names this machine.

    It does not in a DNS rebinding attack, where a web page resolves its own host name to a loopback address.
    """
    host_header = request.headers.get("Host", "localhost")
    if host_header.startswith("127.0.0.1:"):  # The common case needs no parsing.
        return True
    ipv6_address = host_header.rpartition("]")[0].lstrip("[")
    return is_loopback(ipv6_address or host_header.partition(":")[0])


class AccessPolicy:
    """Decides which requests may read users' predictions.

    Parameters
    ----------
    token
        The bearer token that clients must send. If it is empty, only clients on this machine are authorized.
    host
        The address that the server listens on. Without a token, access is disabled unless it is a loopback address.
    """

    def __init__(self, token: str, host: str) -> None:
        self.auth_headers = {"Authorization": f"Bearer {token}"} if token else {}
        self.is_enabled = bool(token) or is_loopback(host)
        self.disabled_reason = f"predictions reveal user behavior: to serve them on {host}, set NEXTAPP_TOKEN"

    def authorize_request(self, request: Request) -> None:
        """Raise `HttpError` with status 401 or 403 unless `request` is authorized."""
        if expected_header := self.auth_headers.get("Authorization"):
            actual_header = request.headers.get("Authorization", "")
            if not hmac.compare_digest(actual_header.encode(errors="replace"), expected_header.encode()):
                raise HttpError(HTTPStatus.UNAUTHORIZED, "send the token as Authorization: Bearer TOKEN")
        elif not self.is_enabled:
            raise HttpError(HTTPStatus.FORBIDDEN, self.disabled_reason)
        elif not has_loopback_host_header(request):
            raise HttpError(HTTPStatus.FORBIDDEN, "without a token, the Host header must be localhost")


def parse_listen_address(listen: str, default_port: int) -> tuple[str, int]:
    """Parse `listen`, which is `[HOST:]PORT` or empty. The defaults are 127.0.0.1 and `default_port`."""
    host, _, port = listen.rpartition(":")
    if listen and not (port.isdecimal() and int(port) <= _MAX_PORT):
        raise NextappError(f"--listen takes [HOST:]PORT, not {listen!r}")
    return host.strip("[]") or "127.0.0.1", int(port or default_port)


def create_service_routes(
    collectors: Sequence[Collector],
    is_alive: Callable[[], bool],
    is_ready: Callable[[], bool],
    describe_startup: Callable[[], str] = lambda: "starting or reloading",
) -> list[web.RouteDef]:
    """Create the routes `/metrics`, `/healthz` and `/readyz`.

    Parameters
    ----------
    collectors
        The sources of `/metrics`, in addition to the standard process metrics.
    is_alive, is_ready
        The liveness check and the readiness check. A failed check responds with status 503.
    describe_startup
        Returns the reason that `/readyz` reports while the service is not ready.
    """
    prometheus_client.disable_created_metrics()  # Otherwise each counter and histogram adds a `_created` series.
    registry = prometheus_client.CollectorRegistry()
    for collector in collectors:
        registry.register(collector)
    prometheus_client.ProcessCollector(registry=registry)

    def handle_metrics_request(_: Request) -> Response:
        return create_response(prometheus_client.generate_latest(registry), "text/plain; version=0.0.4; charset=utf-8")

    return [
        web.get("/metrics", create_threaded_handler(handle_metrics_request)),
        web.get("/healthz", _create_probe_handler(is_alive, lambda: "not alive: the main loop is stalled")),
        web.get("/readyz", _create_probe_handler(is_ready, lambda: f"not ready: {describe_startup()}")),
    ]


def _create_probe_handler(is_healthy: Callable[[], bool], describe_failure: Callable[[], str]) -> RequestHandler:
    async def handle_request(_: Request) -> Response:
        if is_healthy():
            return create_response(b"ok\n")
        return create_response(f"{describe_failure()}\n".encode(), status=HTTPStatus.SERVICE_UNAVAILABLE)

    return handle_request


class _ConnectionLimiter:
    """Enforces `MAX_CONNECTIONS` and `IDLE_TIMEOUT_SECONDS`.

    aiohttp limits neither the number of connections nor the time that a client takes to send a request.
    """

    def __init__(self) -> None:
        # The monotonic time of each connection's acceptance or latest response, ordered from oldest to newest.
        self._last_activity_times: dict[web.RequestHandler, float] = {}

    def accept_connection(self, server: web.Server) -> web.RequestHandler:
        if len(self._last_activity_times) >= MAX_CONNECTIONS:
            self.close_expired_connections()
        while len(self._last_activity_times) >= MAX_CONNECTIONS:
            oldest_connection = next(iter(self._last_activity_times))
            del self._last_activity_times[oldest_connection]
            # Closing is deferred because the connection may not have its transport yet.
            asyncio.get_running_loop().call_soon(oldest_connection.force_close)
        connection = server()
        self._last_activity_times[connection] = time.monotonic()
        return connection

    @web.middleware
    async def record_activity(self, request: Request, handler: Handler) -> web.StreamResponse:
        response = await handler(request)
        if self._last_activity_times.pop(request.protocol, None) is not None:
            self._last_activity_times[request.protocol] = time.monotonic()
        return response

    def close_expired_connections(self) -> None:
        now = time.monotonic()
        for connection, last_activity_time in list(self._last_activity_times.items()):
            idle_seconds = now - last_activity_time
            is_disconnected = not connection.transport and idle_seconds > _TRANSPORT_SETUP_TIMEOUT_SECONDS
            if is_disconnected or idle_seconds > IDLE_TIMEOUT_SECONDS:
                del self._last_activity_times[connection]
                connection.force_close()

    def close_all_connections(self) -> None:
        for connection in self._last_activity_times:
            connection.force_close()


def _create_application(routes: Sequence[web.RouteDef], limiter: _ConnectionLimiter) -> web.Application:
    def handle_openapi_request(_: Request) -> Response:
        route_paths = {route.path for route in routes}
        document = build_openapi_document(
            has_predict_route="/predict" in route_paths, has_lookup_route=LOOKUP_ROUTE_PATH in route_paths
        )
        return create_json_response(document)

    application = web.Application(
        middlewares=[limiter.record_activity, _convert_errors_to_json, _ignore_outer_slashes],
        client_max_size=MAX_BODY_BYTES,
    )
    application.add_routes([*routes, web.get("/openapi.json", create_threaded_handler(handle_openapi_request))])
    return application


async def _serve_requests(
    listening_socket: socket.socket,
    routes: Sequence[web.RouteDef],
    stop_event: threading.Event,
    on_stop: Callable[[], Awaitable[None]] | None,
) -> None:
    limiter = _ConnectionLimiter()
    runner = web.AppRunner(
        _create_application(routes, limiter),
        logger=logger,
        access_log=None,  # A path may contain a user id.
        auto_decompress=False,
    )
    await runner.setup()
    server = runner.server
    assert server is not None
    # `web.SockSite` has no hook for accepting a connection, so the listener is created directly.
    listener = await asyncio.get_running_loop().create_server(
        lambda: limiter.accept_connection(server), sock=listening_socket, backlog=_LISTEN_BACKLOG
    )
    async with listener:
        while not stop_event.is_set():
            await asyncio.sleep(_CONNECTION_CHECK_INTERVAL_SECONDS)
            limiter.close_expired_connections()
        limiter.close_all_connections()
    if on_stop:
        await on_stop()


def _create_listening_socket(host: str, port: int, *, allow_port_fallback: bool) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        if allow_port_fallback:
            return _create_listening_socket(host, 0, allow_port_fallback=False)
        raise NextappError(f"can't listen on {host}:{port}: {error.strerror}; choose with --listen") from None


@contextlib.contextmanager
def run_http_server(
    address: tuple[str, int],
    routes: Sequence[web.RouteDef],
    *,
    allow_port_fallback: bool = False,
    on_stop: Callable[[], Awaitable[None]] | None = None,
) -> Iterator[str]:
    """Serve HTTP on a background thread until the context exits, and yield the server's URL.

    Parameters
    ----------
    address
        The host and the port to listen on.
    routes
        The routes to serve. `/openapi.json` is added.
    allow_port_fallback
        Whether to listen on any free port if the requested one is unavailable.
    on_stop
        Awaited on the server's event loop after all connections are closed.
    """
    host, port = address
    listening_socket = _create_listening_socket(host, port, allow_port_fallback=allow_port_fallback)
    url_host = f"[{host}]" if ":" in host else host
    url = f"http://{url_host}:{listening_socket.getsockname()[1]}"
    stop_event = threading.Event()
    thread = threading.Thread(
        target=lambda: run_event_loop(_serve_requests(listening_socket, routes, stop_event, on_stop)),
        daemon=True,
        name="http",
    )
    thread.start()
    try:
        yield url
    finally:
        stop_event.set()
        thread.join(_SHUTDOWN_TIMEOUT_SECONDS)
