"""`POST /predict`: answers from a local partition, or forwards the request to the worker that owns the user's."""

import asyncio
import time
from collections.abc import Iterator
from http import HTTPStatus
from typing import Protocol
from urllib.parse import urlsplit

import aiohttp
from prometheus_client import Counter, Histogram
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector

from ..engine import MessageBatch, QueryOptions, UserStoreError
from ..monitoring.metric_table import PREDICT_FORWARDED, PREDICT_LATENCY, PREDICT_REQUESTS
from ..monitoring.monitor import WorkerMonitor
from ..monitoring.prometheus import LATENCY_BUCKETS_SECONDS, METRIC_PREFIX, RequestCounter
from ..settings import EngineSettings
from ..wire.decoder import MessageDecoder
from ..wire.messages import InvalidRecordError, Message
from ..wire.requests import PredictRequest, PredictResponse, parse_predict_request
from . import http
from .http import HttpError, Request, Response

TIMEOUT_SECONDS = 0.5
"""The limit on each wait of a request: for the engine's lock, for another worker, and for a refresh of the routes."""
ROUTE_REFRESH_INTERVAL_SECONDS = 0.2
"""The minimum time between two refreshes of the routes."""

_LOCK_TIMEOUT_SECONDS = 0.004  # Waiting for the lock blocks the event loop, so each attempt is short.
_LOCK_RETRY_DELAY_SECONDS = 0.001
_SCORE_DECIMALS = 5
_MAX_QUOTED_NAME_LENGTH = 60
_FORWARDED_HEADER = "Nextapp-Forwarded"
_RESPONSE_STATUSES = (200, 400, 401, 403, 413, 503)


class PartitionRouter(Protocol):
    """A cached mapping from users to partitions, and from partitions to workers."""

    def get_user_partition(self, user_id: str, /) -> int | None:
        """Return the partition of `user_id`, or None if it is unknown until the routes are refreshed."""
        ...

    def get_worker_url(self, partition_id: int, /) -> str:
        """Return the URL of the owner of `partition_id`, or an empty string if that is this worker or no worker."""
        ...

    def refresh_routes(self) -> None:
        """Reload the mapping. This blocks."""
        ...


class PredictEndpoint(Collector):
    """Handles prediction requests for the partitions of `monitor`, and exports their metrics.

    Requests are authorized by `access_policy` and validated against `settings`.

    Attributes
    ----------
    router
        Finds the owner of a user. It is None if there is only one partition and no other worker.
    request_handler
        The aiohttp handler of the route.
    """

    def __init__(self, monitor: WorkerMonitor, settings: EngineSettings, access_policy: http.AccessPolicy) -> None:
        self.router: PartitionRouter | None = None
        self._partitions = monitor.partitions
        self._access_policy = access_policy
        self._decoder = MessageDecoder(settings)
        self._client_session: aiohttp.ClientSession | None = None
        self._route_refresh: asyncio.Future[None] | None = None
        self._next_route_refresh_time = 0.0

        deployment = monitor.deployment_name
        self._request_counter = RequestCounter(
            deployment, PREDICT_REQUESTS.name, PREDICT_REQUESTS.help_text, _RESPONSE_STATUSES
        )
        forwarded_family = Counter(
            METRIC_PREFIX + PREDICT_FORWARDED.name, PREDICT_FORWARDED.help_text, ["deployment"], registry=None
        )
        latency_family = Histogram(
            METRIC_PREFIX + PREDICT_LATENCY.name,
            PREDICT_LATENCY.help_text,
            ["deployment"],
            buckets=LATENCY_BUCKETS_SECONDS,
            registry=None,
        )
        self._forwarded_counter = forwarded_family.labels(deployment)
        self._latency_histogram = latency_family.labels(deployment)
        self._collectors = (self._request_counter, forwarded_family, latency_family)
        self.request_handler = http.create_counting_handler(self._handle_request, self._request_counter)

    async def close(self) -> None:
        """Close the connections to other workers."""
        if self._client_session is not None:
            await self._client_session.close()

    def collect(self) -> Iterator[Metric]:
        """Yield the request metrics."""
        for collector in self._collectors:
            yield from collector.collect()

    async def _handle_request(self, request: Request) -> Response:
        self._access_policy.authorize_request(request)
        if request.query_string:
            parameter_name = next(iter(request.query), "")[:_MAX_QUOTED_NAME_LENGTH]
            raise HttpError(HTTPStatus.BAD_REQUEST, f"{parameter_name} belongs in the JSON body")
        body = await request.read()
        start_time = time.perf_counter()
        try:
            predict_request, query = parse_predict_request(body, self._decoder)
        except InvalidRecordError as error:
            raise HttpError(HTTPStatus.BAD_REQUEST, error.detail) from None

        response = await self._route_request(request, body, predict_request, query)
        if response is None and time.perf_counter() - start_time <= TIMEOUT_SECONDS and await self._refresh_routes():
            response = await self._route_request(request, body, predict_request, query)
        if response is None:
            raise HttpError(HTTPStatus.SERVICE_UNAVAILABLE, "this user's partition is temporarily unavailable")
        self._latency_histogram.observe(time.perf_counter() - start_time)
        return response

    async def _route_request(
        self, request: Request, body: bytes, predict_request: PredictRequest, query: Message
    ) -> Response | None:
        """Answer locally or through the owner of the user's partition. Return None if neither is possible."""
        partition_id = self.router.get_user_partition(query.user) if self.router else 0
        if partition_id is None:
            return None
        if partition_id in self._partitions.statuses:
            return await self._predict_locally(partition_id, predict_request, query)
        if _FORWARDED_HEADER in request.headers:  # Forwarding it again could loop between workers with stale routes.
            return None
        return await self._forward_request(partition_id, body)

    async def _predict_locally(
        self, partition_id: int, predict_request: PredictRequest, query: Message
    ) -> Response | None:
        """Return None if the partition is not serving, or if its engine stays locked until the timeout."""
        queries = MessageBatch.from_messages([query])
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while time.monotonic() < deadline:
            status = self._partitions.statuses.get(partition_id)
            if status is None or not status.is_serving:
                return None
            engine = status.engine
            if not engine.lock.acquire(timeout=_LOCK_TIMEOUT_SECONDS):
                await asyncio.sleep(_LOCK_RETRY_DELAY_SECONDS)
                continue
            try:
                if not status.is_serving:  # The partition was revoked during the wait for the lock.
                    return None
                options = QueryOptions(predict_request.k or engine.settings.top, predict_request.explain)
                [result] = engine.predict_batch(queries, [options])
            except UserStoreError as error:
                raise HttpError(HTTPStatus.SERVICE_UNAVAILABLE, str(error)) from None
            finally:
                engine.lock.release()
            scores = [round(score, _SCORE_DECIMALS) for score in result.scores]
            return http.create_json_response(
                PredictResponse(query.user, result.items, scores, result.known, result.why, result.degraded)
            )
        return None

    async def _forward_request(self, partition_id: int, body: bytes) -> Response | None:
        """Return None if the partition has no other owner, or if that worker does not return a prediction."""
        worker_url = self.router.get_worker_url(partition_id) if self.router else ""
        if not worker_url:
            return None
        auth_headers = self._access_policy.auth_headers
        if not auth_headers and not http.is_loopback(urlsplit(worker_url).hostname or ""):
            raise HttpError(
                HTTPStatus.FORBIDDEN, "this user's worker is on another machine: give all workers one NEXTAPP_TOKEN"
            )
        if self._client_session is None:
            self._client_session = aiohttp.ClientSession(
                headers=auth_headers | {_FORWARDED_HEADER: "1"}, timeout=aiohttp.ClientTimeout(TIMEOUT_SECONDS)
            )
        try:
            async with self._client_session.post(f"{worker_url}/predict", data=body, allow_redirects=False) as response:
                response_body = await response.read()
        except aiohttp.ClientError, TimeoutError:
            return None
        if response.status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            raise HttpError(
                HTTPStatus.SERVICE_UNAVAILABLE,
                "this user's worker rejected this worker's token: give all workers one NEXTAPP_TOKEN",
            )
        if response.status != HTTPStatus.OK:
            return None
        self._forwarded_counter.inc()
        return http.create_response(response_body, "application/json")

    async def _refresh_routes(self) -> bool:
        """Start a refresh unless one is running or was just started, and return whether one finishes in time."""
        refresh = self._route_refresh
        if refresh is None or refresh.done():
            if self.router is None or time.monotonic() < self._next_route_refresh_time:
                return False
            refresh = asyncio.get_running_loop().run_in_executor(None, self.router.refresh_routes)
            self._route_refresh = refresh
            self._next_route_refresh_time = time.monotonic() + ROUTE_REFRESH_INTERVAL_SECONDS
        await asyncio.wait([refresh], timeout=TIMEOUT_SECONDS)
        return refresh.done()
