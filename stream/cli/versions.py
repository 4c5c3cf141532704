"""`nextapp versions`: lists neural versions, rolls back, and resumes promotion."""

import contextlib
import threading
from collections.abc import Callable, Iterator

import msgspec

from ..errors import NextappError
from ..kafka.client.cluster import connect_cluster
from ..kafka.trainer.event_source import create_version_announcer
from ..options import OutputOptions
from ..settings import DeploymentSettings, KafkaSettings
from ..state.archive import CorruptFileError
from ..training.version_store import VersionStore
from ..wire.times import format_iso_timestamp
from . import terminal
from .parser import ParsedArgs
from .terminal import print_status, stdout_console

_TABLE_COLUMNS = ("version", "model", "trained", "events", "items", "score", "rival_score", "status")


def open_version_store(args: ParsedArgs) -> VersionStore:
    """Return the version store under the `--state` of `args`."""
    return VersionStore(args[DeploymentSettings].store_url)


@contextlib.contextmanager
def open_version_announcer(kafka_settings: KafkaSettings) -> Iterator[Callable[[str], None]]:
    """Yield a function that announces a version to the workers. It does nothing if `kafka_settings` has no broker."""
    if not kafka_settings.kafka:
        yield lambda version_id: None
        return
    with connect_cluster(kafka_settings) as cluster:
        yield create_version_announcer(cluster, cluster.get_topic(kafka_settings.events_topic), threading.Event())


def run_versions_list(args: ParsedArgs) -> None:
    """Print each version of the store in `args`, with its scores and status."""
    store = open_version_store(args)
    live_version_ids = store.get_live_versions().values()
    rows = []
    for metadata in store.list_version_metadata():
        if metadata.version in live_version_ids:
            status = "live"
        elif metadata.promoted:
            status = "replaced"
        else:
            status = "refused"
        trained_time = format_iso_timestamp(int(metadata.trained))
        rows.append(msgspec.to_builtins(metadata) | {"trained": trained_time, "status": status})
    if args[OutputOptions].json:
        terminal.print_json({"paused": store.is_promotion_paused, "versions": rows})
        return
    if rows:
        cells = [[row[column] for column in _TABLE_COLUMNS] for row in rows]
        stdout_console.print(terminal.build_table(_TABLE_COLUMNS, cells))
    else:
        stdout_console.print("There are no versions.")
    if store.is_promotion_paused:
        print_status("Promotion is paused. `nextapp versions resume` resumes it.")


def _find_previous_version_id(store: VersionStore) -> str:
    """Return the last version of the same model that was promoted before the newest live version."""
    promoted_versions = [metadata for metadata in store.list_version_metadata() if metadata.promoted]
    live_version_ids = store.get_live_versions().values()
    live_versions = [metadata for metadata in promoted_versions if metadata.version in live_version_ids]
    if live_versions:
        current = live_versions[-1]
        for metadata in reversed(promoted_versions):
            if metadata.model == current.model and metadata.trained < current.trained:
                return metadata.version
    raise NextappError(f"there is no earlier version in {store.blob_store.url} to go back to")


def run_versions_rollback(args: ParsedArgs) -> None:
    """Make the version in `args`, by default the previous one, live again, and pause promotion."""
    store = open_version_store(args)
    version_id = args.positionals[0] if args.positionals else _find_previous_version_id(store)
    try:
        metadata = store.read_version(version_id).metadata if version_id.isalnum() else None
    except FileNotFoundError, CorruptFileError:
        metadata = None
    if not metadata:
        raise NextappError(
            f"the store has no usable weights for {version_id}; `nextapp versions list` shows what there is"
        )
    with open_version_announcer(args[KafkaSettings]) as announce_version:
        store.set_promotion_paused(True)
        store.set_live_version(metadata)
        announce_version(metadata.version)
    status = f"{metadata.model} is back at {metadata.version}, and promotion is paused until `nextapp versions resume`."
    if not args[KafkaSettings].kafka:
        status += " With no --kafka, workers load it at the trainer's next round."
    print_status(status)


def run_versions_resume(args: ParsedArgs) -> None:
    """Resume the promotion of new versions in the store in `args`."""
    open_version_store(args).set_promotion_paused(False)
    print_status("Better versions go live again.")
