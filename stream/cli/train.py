"""`nextapp train`: neural retraining and the shared-model sync."""

import functools
import logging
import threading
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait

import numpy as np

from ..engine import warm_up
from ..errors import NextappError
from ..kafka.client.cluster import connect_cluster
from ..kafka.trainer.event_source import consume_training_events, create_version_announcer, run_pruning_loop
from ..kafka.trainer.shared_sync import SharedSyncService
from ..serving import http
from ..serving.training_service import TrainingService
from ..settings import (
    DeploymentSettings,
    EngineSettings,
    HttpSettings,
    KafkaSettings,
    PartitionSettings,
    TrainingSettings,
)
from ..state.deletion_store import DeletionLogStore
from ..training.retention import VersionPruner
from ..training.shared_sync import SharedUpdateBuilder, needs_shared_sync
from ..training.trainer import Trainer
from . import terminal
from .parser import ParsedArgs
from .shutdown import handle_shutdown_signals
from .versions import open_version_announcer, open_version_store

DEFAULT_TRAINER_PORT = 9109
_MAX_PRUNING_INTERVAL_SECONDS = 60
log = logging.getLogger(__name__)


def run_train(args: ParsedArgs) -> None:
    """Train once on the log in `args`, or without one, run the trainer on the events topic."""
    if args.positionals:
        _train_on_dataset(args)
    elif args[KafkaSettings].kafka:
        _train_on_topic(args)
    else:
        raise NextappError("train needs --kafka HOST:PORT, or a log")


def _train_on_dataset(args: ParsedArgs) -> None:
    trainer = Trainer(args[EngineSettings], args[TrainingSettings])
    dataset = terminal.load_dataset_from_args(args)
    trainer.apply_deletions(DeletionLogStore(args[DeploymentSettings].store_url).read())
    with open_version_announcer(args[KafkaSettings]) as announce_version:
        for batch in dataset.iter_batches():
            trainer.observe_batch(batch, batch.rows["time"].astype(np.float64))
        service = TrainingService(trainer, open_version_store(args), announce_version, threading.Event())
        if not service.run_training_round():
            raise NextappError("there are too few events, or too few newer than the live version, to judge another by")


def _train_on_topic(args: ParsedArgs) -> None:
    """Run the sync, neural training and pruning, each on its own thread, because a training round takes minutes."""
    settings = args[EngineSettings]
    deployment = args[DeploymentSettings]
    version_store = open_version_store(args)
    listen_address = http.parse_listen_address(args[HttpSettings].listen, DEFAULT_TRAINER_PORT)
    deletion_log = DeletionLogStore(deployment.store_url).read()
    with connect_cluster(args[KafkaSettings]) as cluster, handle_shutdown_signals() as stop_event:
        topic = cluster.ensure_topic(args[KafkaSettings].events_topic, args[PartitionSettings].partitions)
        pruner = VersionPruner(version_store, deployment.store_url)
        pruning_interval = min(deployment.checkpoint_interval_seconds, _MAX_PRUNING_INTERVAL_SECONDS)
        jobs = [functools.partial(run_pruning_loop, cluster, topic.name, pruner, pruning_interval, stop_event)]
        collectors = []
        version_store.blob_store.check_writable()

        sync_service = None
        if needs_shared_sync(settings, topic.partition_count):
            update_builder = SharedUpdateBuilder(settings)
            update_builder.engine.apply_deletions(deletion_log)
            warm_up(update_builder.engine.settings)
            announce_update = create_version_announcer(cluster, topic, stop_event)
            sync_service = SharedSyncService(update_builder, version_store, announce_update)
            collectors.append(sync_service)
            jobs.append(functools.partial(sync_service.consume_topic, cluster, topic.name, stop_event))

        try:
            trainer = Trainer(settings, args[TrainingSettings])
            trainer.apply_deletions(deletion_log)
        except NextappError as error:
            # Without torch or a neural model, the sync still runs, unless training was configured explicitly.
            if not sync_service or args[TrainingSettings] != TrainingSettings():
                raise
            log.info("only sharing counts: %s", error)
        else:
            announce_version = create_version_announcer(cluster, topic, stop_event)
            training_service = TrainingService(trainer, version_store, announce_version, stop_event)
            collectors.append(training_service)
            jobs.append(functools.partial(consume_training_events, cluster, topic, training_service, stop_event))

        routes = http.create_service_routes(collectors, lambda: True, lambda: not sync_service or sync_service.is_ready)
        with http.run_http_server(listen_address, routes) as url:
            log.info("consuming %s; metrics are at %s/metrics", topic.name, url)
            _run_until_first_exit(jobs, stop_event)


def _run_until_first_exit(jobs: list[functools.partial[None]], stop_event: threading.Event) -> None:
    """Run `jobs` concurrently. When one returns or raises, set `stop_event`, wait for all, and raise any error."""
    with ThreadPoolExecutor(len(jobs)) as executor:
        futures = [executor.submit(job) for job in jobs]
        wait(futures, return_when=FIRST_COMPLETED)
        stop_event.set()
        for future in futures:
            future.result()
