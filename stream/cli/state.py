"""`nextapp state list`, `show`, `reset` and `repartition`."""

import contextlib
import sys
from collections.abc import Callable
from typing import Any

import msgspec

from ..engine import export_user_data
from ..errors import NextappError
from ..kafka.client.cluster import KafkaCluster, connect_cluster
from ..kafka.client.protocols import OffsetCommit
from ..kafka.worker.offset_metadata import OffsetMetadata
from ..options import ConfirmationOptions, OutputOptions, ResetOptions
from ..settings import DeploymentSettings, KafkaSettings, PartitionSettings
from ..state.archive import Archive, CorruptFileError
from ..state.checkpoint import Checkpoint, Manifest
from ..state.checkpoint_store import CheckpointFile, CheckpointStore
from ..state.local_store import LocalStoreDirectory
from ..state.migrations import v1
from ..wire.times import format_iso_timestamp
from . import terminal
from .parser import ParsedArgs
from .terminal import print_status, stdout_console


def open_checkpoint_store(deployment: DeploymentSettings) -> CheckpointStore:
    """Return the checkpoint store of `deployment`."""
    return CheckpointStore(deployment.store_url, deployment.effective_name)


def require_stored_partitions(store: CheckpointStore) -> list[int]:
    """Return the ids of the partitions that have a checkpoint in `store`. With none, raise `NextappError`."""
    partition_ids = store.list_partitions()
    if not partition_ids:
        raise NextappError(
            f"there are no snapshots in {store.url}; name the store with --state and the deployment with --name"
        )
    return partition_ids


def _describe_checkpoint(store: CheckpointStore, manifest_file: CheckpointFile) -> dict[str, Any]:
    """Return a row of `state list`. It checks the sizes of the checkpoint's files, but not their contents."""
    row = {
        "partition": manifest_file.partition,
        "offset": manifest_file.offset,
        "written": format_iso_timestamp(int(manifest_file.written_at)),
        "bytes": manifest_file.size,
    }
    try:
        archive = Archive(store.read(manifest_file.path))
        header = archive.read_header(v1.Header) if archive.format == 1 else archive.read_header(Manifest)
    except (CorruptFileError, NextappError) as error:
        status = "damaged" if isinstance(error, CorruptFileError) else str(error)
        return row | {"users": None, "events": None, "topic": None, "status": status}
    row |= {"users": header.user_count, "events": header.event_count, "topic": header.position.topic, "status": "good"}
    if isinstance(header, Manifest):
        row["bytes"] = manifest_file.size + sum(file.size for file in header.files)
        row["status"] = "damaged" if store.find_missing_files(header) else "good"
    return row


def run_state_list(args: ParsedArgs) -> None:
    """Print the checkpoints of the deployment in `args`."""
    store = open_checkpoint_store(args[DeploymentSettings])
    rows = []
    for manifest_file in store.list_checkpoints():
        with contextlib.suppress(FileNotFoundError):  # A running worker has deleted it since the listing.
            rows.append(_describe_checkpoint(store, manifest_file))
    if args[OutputOptions].json:
        terminal.print_json(rows)
    elif rows:
        stdout_console.print(terminal.build_table(list(rows[0]), [list(row.values()) for row in rows]))
    else:
        print_status(f"There are no snapshots in {store.url}.")


def run_state_show(args: ParsedArgs) -> None:
    """Print, as JSON, all that the latest checkpoints hold about the user in `args`."""
    store = open_checkpoint_store(args[DeploymentSettings])
    user_id = " ".join(args.positionals)

    def read_user_data(checkpoint: Checkpoint) -> dict[str, Any] | None:
        user_record = checkpoint.find_user_record(user_id)
        if not user_record:
            return None
        schema, record = user_record
        item_overrides = checkpoint.read_shared_snapshot().header.item_overrides
        return {
            "partition": checkpoint.manifest.position.partition,
            "as_of": format_iso_timestamp(int(checkpoint.manifest.written_at)),
            **export_user_data(user_id, schema, record, item_overrides),
        }

    for partition_id in require_stored_partitions(store):
        if user_data := store.apply_to_latest(partition_id, read_user_data):
            terminal.print_json(user_data)
            return
    raise NextappError(f"the newest snapshots hold nothing about {user_id!r}")


def run_state_reset(args: ParsedArgs) -> None:
    """Delete the stored state of the deployment in `args`, or only that of `--model`."""
    if not args[KafkaSettings].kafka:
        _reset_store(args)
        return
    model_name = args[ResetOptions].model

    def update_metadata(metadata: OffsetMetadata) -> OffsetMetadata | None:
        if not model_name:
            return None
        model_digests = {name: digest for name, digest in metadata.model_digests.items() if name != model_name}
        return msgspec.structs.replace(metadata, model_digests=model_digests)

    group_id = args[DeploymentSettings].add_name_suffix(args[KafkaSettings].group)
    with connect_cluster(args[KafkaSettings]) as cluster:
        cluster.require_empty_group(group_id)
        _reset_store(args)
        rewrite_offset_metadata(cluster, group_id, update_metadata)


def run_state_repartition(args: ParsedArgs) -> None:
    """Raise the partition count of the deployment in `args`, and redistribute its users."""
    from ..kafka.repartition import repartition_deployment

    partition_settings = args[PartitionSettings]
    with connect_cluster(args[KafkaSettings]) as cluster:
        topic_name = args[KafkaSettings].events_topic
        _ask_confirmation(args, f"Give {topic_name} {partition_settings.partitions} partitions? Kafka can't undo that.")
        repartition_deployment(cluster, args[DeploymentSettings], partition_settings, print_status)


def _ask_confirmation(args: ParsedArgs, question: str) -> None:
    """Raise unless the user answers yes to `question`. It is skipped with --yes, or without a terminal."""
    if args[ConfirmationOptions].yes or not (sys.stdin and sys.stdin.isatty()):
        return
    if input(f"{question} [y/N] ").lower() != "y":
        raise NextappError("nothing was changed")


def _reset_store(args: ParsedArgs) -> None:
    deployment = args[DeploymentSettings]
    model_name = args[ResetOptions].model
    store = open_checkpoint_store(deployment)
    subject = f"the state of {model_name}" if model_name else "all that has been learned"
    _ask_confirmation(args, f"Drop {subject} in {store.url}?")

    def drop_model(checkpoint: Checkpoint) -> bool:
        has_model = model_name in checkpoint.manifest.config.shape_configs
        if has_model:
            store.import_checkpoint(checkpoint.derive(without=[model_name]))
        return has_model

    if model_name:
        results = [store.apply_to_latest(partition_id, drop_model) for partition_id in store.list_partitions()]
        has_dropped = any(results)
    else:
        staging_store = store.get_staging_store()
        has_dropped = store.clear()
        staging_store.clear()
        LocalStoreDirectory(store, deployment.disk).clear()
        LocalStoreDirectory(staging_store, deployment.disk).clear()
    print_status(f"Dropped {subject} in {store.url}." if has_dropped else f"There was nothing to drop in {store.url}.")


def rewrite_offset_metadata(
    cluster: KafkaCluster, group_id: str, update: Callable[[OffsetMetadata], OffsetMetadata | None]
) -> None:
    """Replace the metadata of each offset that `group_id` has committed on `cluster` with the result of `update`.

    A result of None removes the metadata. The offsets don't change, so no prediction is published twice.
    """
    topic = cluster.find_topic(cluster.settings.events_topic)
    if not topic:
        return
    new_commits = {}
    for partition_id, commit in cluster.get_committed_offsets(group_id, topic.name).items():
        if partition_id >= topic.partition_count:
            continue  # The commits of a deleted topic outlive it briefly, and can't be altered.
        metadata = OffsetMetadata.from_commit(commit)
        new_metadata = update(metadata) if metadata else None
        new_commits[partition_id] = (
            new_metadata.to_commit(commit.offset) if new_metadata else OffsetCommit(commit.offset)
        )
    cluster.alter_group_offsets(group_id, topic.name, new_commits)
