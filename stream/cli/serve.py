"""`nextapp serve`: starts the HTTP server, and runs a Kafka worker or processes `--input`."""

import functools
import logging
import signal
import socket
import sys
from collections.abc import Callable
from urllib.parse import urlsplit

from ..engine import Engine, tune_garbage_collector, warm_up
from ..errors import NextappError
from ..monitoring.monitor import WorkerMonitor
from ..monitoring.user_activity import UserActivityTracker
from ..options import AuthSettings, PrivacySettings, ServeOptions
from ..serving.app import run_worker_http_server
from ..serving.predict import PredictEndpoint
from ..settings import DeploymentSettings, EngineSettings, HttpSettings, InputSettings, KafkaSettings, PartitionSettings
from ..state.checkpoint_store import CheckpointStore
from ..training.version_store import VersionStore
from .parser import ParsedArgs
from .serve_input import serve_input
from .shutdown import handle_shutdown_signals

_MAX_ADVERTISED_LENGTH = 300
log = logging.getLogger(__name__)


def run_serve(args: ParsedArgs) -> None:
    """Learn from the events topic or the input in `args`, and publish predictions."""
    has_input = bool(args[ServeOptions].input)
    if not has_input and not args[KafkaSettings].kafka:
        raise NextappError("serve needs --kafka HOST:PORT, or --input LOG")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # During start-up there is no state to save.
    version_store = VersionStore(args[DeploymentSettings].store_url)
    create_engine = functools.partial(Engine, args[EngineSettings], version_store.load_version)
    engine = create_engine()
    monitor = WorkerMonitor(engine, args[DeploymentSettings].effective_name)
    monitor.activity_tracker = UserActivityTracker() if args[PrivacySettings].show_users else None
    server = run_worker_http_server(
        monitor, engine.settings, args[HttpSettings].listen, args[AuthSettings].token, allow_port_fallback=has_input
    )
    with server as (url, predict_endpoint):
        if has_input:
            serve_input(args, engine, monitor, url)
        else:
            _run_worker(args, create_engine, monitor, url, predict_endpoint)


def _resolve_advertised_url(advertise: str, listen_url: str) -> str:
    """Return the URL at which other workers reach this one, from the setting `advertise` or from `listen_url`."""
    listen_parts = urlsplit(listen_url)
    is_wildcard = listen_parts.hostname in ("0.0.0.0", "::")
    address = advertise or (socket.gethostname() if is_wildcard else listen_parts.netloc)
    has_scheme = "://" in address
    try:
        parts = urlsplit(address if has_scheme else f"http://{address}")
        has_http_host = parts.scheme in ("http", "https") and parts.hostname
        if has_http_host and not parts.path.strip("/") and len(address) < _MAX_ADVERTISED_LENGTH:
            port_suffix = "" if parts.port or has_scheme else f":{listen_parts.port}"
            return f"{parts.scheme}://{parts.netloc}{port_suffix}"
    except ValueError:
        pass
    raise NextappError(f"--advertise takes HOST[:PORT] or a URL with no path, not {advertise!r}")


def _run_worker(
    args: ParsedArgs,
    create_engine: Callable[[], Engine],
    monitor: WorkerMonitor,
    url: str,
    predict_endpoint: PredictEndpoint,
) -> None:
    # Imported here so that `serve --input` does not load the Kafka client.
    from ..kafka.client.cluster import connect_cluster
    from ..kafka.worker.recovery import RecoveryManager
    from ..kafka.worker.worker import Worker

    deployment = args[DeploymentSettings]
    advertised_url = _resolve_advertised_url(args[ServeOptions].advertise, url)
    if args[InputSettings] != InputSettings():
        log.warning("a worker reads messages as they are: the settings for reading logs apply to `nextapp ingest`")
    create_engine().check_models_are_storable()
    store = CheckpointStore(deployment.store_url, deployment.effective_name)
    with connect_cluster(args[KafkaSettings]) as cluster:
        warm_up(args[EngineSettings], thorough=True)
        tune_garbage_collector()
        with handle_shutdown_signals() as stop_event:
            recovery = RecoveryManager(cluster, store, deployment, create_engine)
            worker = Worker(recovery, args[PartitionSettings], monitor, stop_event, advertised_url)
            predict_endpoint.router = worker.router
            log.info(
                "serving %s in the group %s, with state in %s; see %s",
                args[KafkaSettings].events_topic,
                recovery.group_id,
                store.url,
                url,
            )
            worker.run()
    log.info("stopped")
