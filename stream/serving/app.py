"""Assembles a worker's HTTP server: predictions, metrics, health probes and the dashboard."""

import contextlib
from collections.abc import Iterator

from aiohttp import web

from ..monitoring.metrics import WorkerMetricsCollector
from ..monitoring.monitor import WorkerMonitor
from ..settings import EngineSettings
from . import http
from .dashboard.routes import Dashboard
from .predict import PredictEndpoint

DEFAULT_WORKER_PORT = 9108


@contextlib.contextmanager
def run_worker_http_server(
    monitor: WorkerMonitor,
    settings: EngineSettings,
    listen: str,
    token: str,
    *,
    allow_port_fallback: bool,
    source_label: str = "",
) -> Iterator[tuple[str, PredictEndpoint]]:
    """Serve all routes of a worker until the context exits, and yield the server's URL and its `/predict` endpoint.

    Parameters
    ----------
    monitor
        The worker's counters, health and partitions.
    settings
        The settings that prediction requests are validated against.
    listen
        `[HOST:]PORT`, or an empty string for the default address.
    token
        The bearer token that requests for user data must send, or an empty string for none.
    allow_port_fallback
        Whether to listen on any free port if the default one is unavailable. An explicit `listen` never falls back.
    source_label
        The description of the input that the dashboard displays.
    """
    host, port = http.parse_listen_address(listen, DEFAULT_WORKER_PORT)
    access_policy = http.AccessPolicy(token, host)
    dashboard = Dashboard(monitor, source_label, access_policy)
    predict_endpoint = PredictEndpoint(monitor, settings, access_policy)
    routes = [
        *http.create_service_routes(
            [WorkerMetricsCollector(monitor), predict_endpoint],
            is_alive=lambda: monitor.is_alive,
            is_ready=lambda: monitor.is_ready,
            describe_startup=monitor.partitions.describe_startup,
        ),
        *dashboard.create_routes(),
        web.post("/predict", predict_endpoint.request_handler),
    ]
    with (
        http.run_http_server(
            (host, port), routes, allow_port_fallback=allow_port_fallback and not listen, on_stop=predict_endpoint.close
        ) as url,
        dashboard.run_sampler(),
    ):
        yield url, predict_endpoint
