"""`nextapp lookup`: serves each user's current prediction from the predictions topic over HTTP."""

import logging
import re
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import unquote

from kafka import errors
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector

from ...errors import NextappError
from ...monitoring.prometheus import MetricFactory, RequestCounter
from ...serving import http
from ...serving.http import HttpError, Request, Response
from ..client.cluster import KafkaCluster
from ..consume_loop import run_consume_loop
from .item_table import ItemOverrideTable, get_items_topic_name
from .prediction_table import PredictionTable
from .table_loader import TableLoader

_DEFAULT_K = 20
_REJECTION_REASONS = ("invalid", "internal_error")
_RESPONSE_STATUSES = (200, 400, 401, 403, 404, 503)
logger = logging.getLogger(__name__)


class LookupService(Collector):
    """Answers `GET /users/ID/next` for requests that `access_policy` allows. `deployment` labels its metrics."""

    def __init__(self, access_policy: http.AccessPolicy, deployment: str) -> None:
        self.prediction_loader = TableLoader(PredictionTable)
        self.item_override_loader = TableLoader(ItemOverrideTable, is_optional=True)
        self._access_policy = access_policy
        self._metric_factory = MetricFactory(deployment)
        self._request_counter = RequestCounter(
            deployment, "lookup_requests", "Requests for a prediction.", _RESPONSE_STATUSES
        )
        self.request_handler = http.create_counting_handler(self._handle_request, self._request_counter)

    @property
    def is_ready(self) -> bool:
        """Whether both tables have caught up with their topics."""
        return self.prediction_loader.is_ready and self.item_override_loader.is_ready

    def consume_topics(self, cluster: KafkaCluster, predictions_topic_name: str, stop_event: threading.Event) -> None:
        """Load `predictions_topic_name` and its items topic until `stop_event` is set. A failure of either sets it."""
        items_topic_name = get_items_topic_name(predictions_topic_name)
        with ThreadPoolExecutor(1, "items") as executor:
            items_future = executor.submit(self._consume_items_topic, cluster, items_topic_name, stop_event)
            try:
                run_consume_loop(cluster, predictions_topic_name, self.prediction_loader, stop_event)
            finally:
                stop_event.set()
                self.prediction_loader.table.close()
            items_future.result()

    def _consume_items_topic(self, cluster: KafkaCluster, name: str, stop_event: threading.Event) -> None:
        try:
            run_consume_loop(cluster, name, self.item_override_loader, stop_event)
        except errors.TopicAuthorizationFailedError:
            logger.warning("read access denied, so withdrawn items stay in predictions topic=%s", name)
            self.item_override_loader.is_ready = True
        except BaseException:
            stop_event.set()
            raise

    async def _handle_request(self, request: Request) -> Response:
        self._access_policy.authorize_request(request)
        path_match = re.fullmatch(r"/+users/(.+)/next", request.rel_url.raw_path)
        if not path_match:
            raise HttpError(404, "unknown path: expected /users/ID/next")
        if unsupported_parameters := request.query.keys() - {"k"}:
            name = min(unsupported_parameters)[:60]
            raise HttpError(400, f"lookup takes only the parameter k. For {name}, use a worker's /predict")
        k = ",".join(request.query.getall("k", [str(_DEFAULT_K)]))  # A repeated parameter fails the next check.
        if not re.fullmatch(r"[1-9]\d{0,3}", k):
            raise HttpError(400, "k must be an integer from 1 to 9999")
        if not self.is_ready:
            raise HttpError(503, "not ready: still reading the predictions topic")
        try:
            prediction = self.prediction_loader.table.get_prediction(unquote(path_match[1]))
        except NextappError as error:
            raise HttpError(503, str(error)) from None
        if not prediction:
            raise HttpError(404, "no such user")
        return http.create_json_response(self.item_override_loader.table.apply_overrides(prediction, int(k)))

    def collect(self) -> Iterator[Metric]:
        """Yield the service's Prometheus metrics."""
        yield from self._request_counter.collect()
        loaders = (self.prediction_loader, self.item_override_loader)
        rejection_samples = (
            ((reason,), sum(loader.rejection_counts[reason] for loader in loaders)) for reason in _REJECTION_REASONS
        )
        yield self._metric_factory.create_counter("lookup_rejects", "Rejected records.", ["reason"], rejection_samples)
        user_samples = [((), len(self.prediction_loader.table))]
        yield self._metric_factory.create_gauge("lookup_users", "Users with a prediction.", [], user_samples)
