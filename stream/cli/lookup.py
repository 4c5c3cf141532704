"""`nextapp lookup`: serves the predictions topic over HTTP."""

import logging

from aiohttp import web

from ..errors import NextappError
from ..kafka.client.cluster import connect_cluster
from ..kafka.lookup.service import LookupService
from ..options import AuthSettings
from ..serving import http
from ..settings import DeploymentSettings, HttpSettings, KafkaSettings
from .parser import ParsedArgs
from .shutdown import handle_shutdown_signals

DEFAULT_LOOKUP_PORT = 9111
log = logging.getLogger(__name__)


def run_lookup(args: ParsedArgs) -> None:
    """Run the lookup service that `args` configures, until a shutdown signal."""
    host, port = http.parse_listen_address(args[HttpSettings].listen, DEFAULT_LOOKUP_PORT)
    access_policy = http.AccessPolicy(args[AuthSettings].token, host)
    if not access_policy.is_enabled:
        raise NextappError(access_policy.disabled_reason)
    service = LookupService(access_policy, args[DeploymentSettings].effective_name)
    topic_name = args[DeploymentSettings].add_name_suffix(args[KafkaSettings].predictions_topic)
    routes = [
        *http.create_service_routes([service], lambda: True, lambda: service.is_ready),
        web.get(http.LOOKUP_ROUTE_PATH, service.request_handler),
    ]
    with (
        connect_cluster(args[KafkaSettings]) as cluster,
        handle_shutdown_signals() as stop_event,
        http.run_http_server((host, port), routes) as url,
    ):
        log.info("consuming %s; predictions are at %s/users/ID/next?k=5", topic_name, url)
        service.consume_topics(cluster, topic_name, stop_event)
