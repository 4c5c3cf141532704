"""The dashboard's HTTP routes: its static files, and `/live.json`, which the page polls every second."""

import contextlib
import re
import secrets
import threading
from collections.abc import Iterator
from http import HTTPStatus
from typing import Any

from aiohttp import web

from ....models.registry import BASELINES
from ...engine import label_outcome_counts
from ...metrics.ab_test import compare_variants
from ...monitoring.monitor import WorkerMonitor
from ...reports.assets import read_asset
from ...reports.formatting import TERM_DEFINITIONS, describe_models
from .. import http
from ..http import HttpError, Request, RequestHandler, Response
from .time_series import TimeSeriesSampler

_SAMPLE_INTERVAL_SECONDS = 1.0
_ASSETS_BY_PATH = {
    "/": ("live.html", "text/html"),
    "/style.css": ("style.css", "text/css"),
    **{f"/{name}.js": (f"{name}.js", "text/javascript") for name in ("dom", "charts", "live", "person")},
}


class Dashboard:
    """Serves the state of `monitor`, whose input is described by `source_label`.

    User data is included only for requests that `access_policy` authorizes.
    """

    def __init__(self, monitor: WorkerMonitor, source_label: str, access_policy: http.AccessPolicy) -> None:
        self._monitor = monitor
        self._source_label = source_label
        self._access_policy = access_policy
        self._sampler = TimeSeriesSampler(monitor)
        self._run_id = secrets.token_hex(4)  # Lets an open page detect that the process has restarted.

    def create_routes(self) -> list[web.RouteDef]:
        """Create the routes of the static files and of `/live.json`."""
        routes = [
            web.get(path, _create_asset_handler(asset_name, media_type))
            for path, (asset_name, media_type) in _ASSETS_BY_PATH.items()
        ]
        return [*routes, web.get("/live.json", http.create_threaded_handler(self._handle_data_request))]

    @contextlib.contextmanager
    def run_sampler(self) -> Iterator[None]:
        """Record the time series on a background thread until the context exits."""
        stop_event = threading.Event()

        def record_samples() -> None:
            while not stop_event.wait(_SAMPLE_INTERVAL_SECONDS):
                self._sampler.record_sample()

        threading.Thread(target=record_samples, daemon=True, name="sampler").start()
        try:
            yield
        finally:
            stop_event.set()

    def _handle_data_request(self, request: Request) -> Response:
        monitor = self._monitor
        last_sample_time = self._parse_last_sample_time(request)
        statuses = monitor.partitions.statuses
        # The dashboard displays no metric with a cutoff of 20.
        definitions = {term: definition for term, definition in TERM_DEFINITIONS.items() if "@20" not in term}
        return http.create_json_response(
            {
                "run": self._run_id,
                "state": self._sampler.worker_status,
                "source": self._source_label,
                "deployment": monitor.deployment_name,
                "partitions": sorted(statuses),
                "models": monitor.reported_models,
                "published": monitor.primary_model,
                "baselines": BASELINES,
                "words": definitions | describe_models(monitor.reported_models),
                "samples": [sample for sample in list(self._sampler.samples) if sample["time"] > last_sample_time],
                "totals": self._sampler.cumulative_metrics,
                "marks": [annotation._asdict() for annotation in list(monitor.chart_annotations)],
                "outcomes": label_outcome_counts(monitor.outcome_counts),
                "showings": compare_variants([status.engine for status in statuses.values()]),
                "rejects": monitor.reject_counts,
                "people": self._build_user_section(request),
            }
        )

    def _parse_last_sample_time(self, request: Request) -> float:
        """Return the time of the newest sample that the page already has from this process, or 0."""
        if request.query.get("run") != self._run_id:
            return 0.0
        try:
            return float(request.query.get("after", 0))
        except ValueError:
            raise HttpError(HTTPStatus.BAD_REQUEST, "after must be a number") from None

    def _build_user_section(self, request: Request) -> dict[str, Any] | None:
        """Return the search results and the selected user's activity, or None if user activity is not tracked."""
        tracker = self._monitor.activity_tracker
        if tracker is None:
            return None
        try:
            self._access_policy.authorize_request(request)
        except HttpError as error:
            return {"refused": str(error), "needs_token": error.status == HTTPStatus.UNAUTHORIZED}
        engines = self._monitor.partitions.get_serving_engines()
        matching_user_ids = tracker.search_users(request.query.get("find", ""), engines)
        user_id = request.query.get("user") or next(iter(matching_user_ids), "")
        time_of_day = request.query.get("at", "")
        if time_of_day and not re.fullmatch(r"([01]\d|2[0-3]):[0-5]\d", time_of_day):
            raise HttpError(HTTPStatus.BAD_REQUEST, "at must be a time of day, such as 08:00")
        activity = tracker.get_user_activity(user_id, time_of_day, engines)
        return {"found": matching_user_ids, "user": user_id, "person": activity}


def _create_asset_handler(asset_name: str, media_type: str) -> RequestHandler:
    def handle_request(_: Request) -> Response:
        return http.create_response(read_asset(asset_name).encode(), f"{media_type}; charset=utf-8")

    return http.create_threaded_handler(handle_request)
