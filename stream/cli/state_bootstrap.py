"""`nextapp state build`, `copy` and `promote`: they create the state from which a deployment starts warm."""

import contextlib
import functools
import math
import secrets
import threading
import time
from collections.abc import Callable, Sequence

import numpy as np
from msgspec.structs import replace

from ..datasets.dataset import ReadStatistics, read_dataset_chunks
from ..engine import Engine, PartitionedEngine, label_outcome_counts, warm_up
from ..errors import NextappError
from ..kafka.client.cluster import EARLIEST_OFFSET, KafkaCluster, connect_cluster, parse_offset_spec
from ..kafka.partitioning import detect_partitioner
from ..kafka.publisher import Publisher
from ..kafka.worker.offset_metadata import OffsetMetadata
from ..options import SharedSyncOptions, StartOffsetOptions, StateCopyOptions
from ..settings import DeploymentSettings, EngineSettings, InputSettings, KafkaSettings, PartitionSettings
from ..state.checkpoint import Checkpoint, PendingCheckpoint, SourcePosition
from ..state.checkpoint_store import CheckpointStore
from ..training.shared_sync import InProcessSharedSync, needs_shared_sync
from . import terminal
from .control_messages import create_permissive_decoder
from .parser import ParsedArgs
from .state import open_checkpoint_store, require_stored_partitions, rewrite_offset_metadata
from .terminal import print_status

_DEFAULT_PARTITIONER = "murmur2"


def _open_empty_store(deployment: DeploymentSettings) -> CheckpointStore:
    store = open_checkpoint_store(deployment)
    store.check_writable()
    if store.list_checkpoints():
        raise NextappError(
            f"{store.url} already holds state for {deployment.effective_name}: run `nextapp state reset` first"
        )
    return store


def _resolve_start_positions(args: ParsedArgs) -> list[SourcePosition]:
    """Return, for each partition, the position in the events topic from which workers will consume."""
    kafka_settings = args[KafkaSettings]
    partition_count = args[PartitionSettings].partitions
    requested_partitioner = args[PartitionSettings].partitioner
    start_at = args[StartOffsetOptions].start_at or "beginning"
    positions = [
        SourcePosition(
            topic=kafka_settings.events_topic,
            partitions=partition_count,
            partition=partition_id,
            partitioner=requested_partitioner or _DEFAULT_PARTITIONER,
            is_unpublished=True,
        )
        for partition_id in range(partition_count)
    ]
    if not kafka_settings.kafka and start_at == "beginning":
        return positions
    with connect_cluster(kafka_settings) as cluster:
        topic = cluster.ensure_topic(kafka_settings.events_topic, partition_count)
        if topic.partition_count != partition_count:
            raise NextappError(
                f"{topic.name} has {topic.partition_count} partitions: give --partitions {topic.partition_count}"
            )
        group_id = args[DeploymentSettings].add_name_suffix(kafka_settings.group)
        if any(map(OffsetMetadata.from_commit, cluster.get_committed_offsets(group_id, topic.name).values())):
            raise NextappError(
                f"the group {group_id} has state of its own: run `nextapp state reset --kafka ...` first"
            )
        offsets = cluster.list_offsets(topic, parse_offset_spec(start_at))
        partitioner = detect_partitioner(cluster, topic, requested_partitioner) or _DEFAULT_PARTITIONER
    return [
        replace(position, topic_id=topic.id, offset=offset, partitioner=partitioner)
        for position, offset in zip(positions, offsets, strict=True)
    ]


def run_state_build(args: ParsedArgs) -> None:
    """Learn the log in `args`, and store a first checkpoint for each partition."""
    store = _open_empty_store(args[DeploymentSettings])
    positions = _resolve_start_positions(args)
    engines = _learn_history(args, store, len(positions), positions[0].partitioner)
    for engine, position in zip(engines, positions, strict=True):
        if pending_deletions := engine.pop_pending_deletions():
            store.deletions.add(pending_deletions)
        write_file = functools.partial(store.write_file, position.partition)
        store.commit_manifest(PendingCheckpoint.from_engine(engine, position).write_files(write_file))
    offsets = [position.offset for position in positions]
    start_text = "its beginning" if offsets[0] is None else f"offsets {offsets}"
    print_status(
        f"Stored {sum(engine.user_count for engine in engines):,} users in {store.url}. "
        f"serve will read {positions[0].topic} from {start_text}."
    )


def _learn_history(args: ParsedArgs, store: CheckpointStore, partition_count: int, partitioner: str) -> list[Engine]:
    """Return one engine per partition that has learned the log, without the users that `store` lists as deleted."""
    settings = args[EngineSettings]
    warm_up(settings)
    should_sync = needs_shared_sync(settings, partition_count) and not args[SharedSyncOptions].unshared
    shared_sync = InProcessSharedSync(settings, partition_count, partitioner)
    engines = [Engine(settings, shared_sync.load_version, engine_count=partition_count) for _ in range(partition_count)]
    partitioned_engine = PartitionedEngine(engines, partitioner)
    deletion_log = store.deletions.read_or_create()
    for engine in (*engines, shared_sync.engine):
        engine.apply_deletions(deletion_log)
    statistics = ReadStatistics()
    with terminal.show_progress(None, "learning") as advance_progress:
        for chunk in read_dataset_chunks(args.positionals, args[InputSettings], settings, statistics):
            batches = chunk.iter_batches()
            for batch in shared_sync.interleave_announcements(batches) if should_sync else batches:
                partitioned_engine.submit_batch(batch)
                advance_progress(len(batch))
        partitioned_engine.wait_for_pending()
    _print_build_summary(engines, statistics)
    return engines


def _print_build_summary(engines: Sequence[Engine], statistics: ReadStatistics) -> None:
    terminal.print_read_summary(statistics)
    counters = [engine.get_counters() for engine in engines]
    outcome_counts = label_outcome_counts(np.sum([counter.outcome_counts for counter in counters], axis=0))
    # The `model` messages are those of the shared-model sync, and not rows of the log.
    outcome_counts |= {"model": 0, "filtered": statistics.filtered_count, "rejected": statistics.rejected_count}
    print_status(terminal.format_outcome_counts(statistics.row_count, outcome_counts))
    terminal.print_corrections(np.sum([counter.correction_counts for counter in counters], axis=0))


def run_state_copy(args: ParsedArgs) -> None:
    """Copy the state of `--from` to the deployment in `args`, without the models that its settings can't use."""
    deployment = args[DeploymentSettings]
    source_name = args[StateCopyOptions].copy_from
    target_config = Engine(args[EngineSettings]).get_state_config()
    if deployment.effective_name == source_name:
        raise NextappError("name the new deployment with --name")
    source_store = CheckpointStore(deployment.store_url, source_name)
    target_store = _open_empty_store(deployment)
    empty_models: set[str] = set()

    def drop_incompatible_models(checkpoint: Checkpoint) -> Checkpoint:
        config = checkpoint.manifest.config
        dropped_models = []
        while conflict := config.find_conflict(target_config):
            if not conflict.model:
                raise NextappError(f"the state can't be copied: {conflict}. `nextapp state build` learns it anew")
            config = config.drop_model(conflict.model)
            dropped_models.append(conflict.model)
        empty_models.update(target_config.shape_configs.keys() - config.shape_configs.keys())
        return checkpoint.derive(without=dropped_models, is_unpublished=True)

    _copy_checkpoints(source_store, target_store, drop_incompatible_models)
    empty_models_text = f" These start empty: {', '.join(sorted(empty_models))}." if empty_models else ""
    print_status(f"Copied the state of {source_name} to {deployment.effective_name}.{empty_models_text}")


def _copy_checkpoints(
    source_store: CheckpointStore, target_store: CheckpointStore, transform: Callable[[Checkpoint], Checkpoint]
) -> None:
    for partition_id in require_stored_partitions(source_store):
        source_store.apply_to_latest(
            partition_id, lambda checkpoint: target_store.import_checkpoint(transform(checkpoint))
        )


def run_state_promote(args: ParsedArgs) -> None:
    """Replace the state of the deployment in `args` with that of `--from`, and keep a backup."""
    deployment = args[DeploymentSettings]
    kafka_settings = args[KafkaSettings]
    source_name = args[StateCopyOptions].copy_from
    if deployment.effective_name == source_name:
        raise NextappError("name the deployment to promote with --from")
    source_store = CheckpointStore(deployment.store_url, source_name)
    target_store = open_checkpoint_store(deployment)
    partition_ids = require_stored_partitions(source_store)
    position = source_store.apply_to_latest(partition_ids[0], lambda checkpoint: checkpoint.manifest.position)
    position = position or SourcePosition()
    is_complete = partition_ids == list(range(position.partitions))
    if not is_complete or not set(target_store.list_partitions()) <= set(partition_ids):
        raise NextappError(f"{source_name} has state for the partitions {partition_ids} only, so it can't take over")
    if position.topic and not (kafka_settings.kafka and kafka_settings.events_topic == position.topic):
        raise NextappError(f"give --kafka and --events-topic {position.topic}, so that the workers' group can be told")

    group_id = deployment.add_name_suffix(kafka_settings.group)
    with connect_cluster(kafka_settings) if position.topic else contextlib.nullcontext() as cluster:
        if cluster:
            cluster.require_empty_group(group_id)
        if target_store.list_checkpoints():
            _back_up_state(deployment, target_store)
        _copy_checkpoints(source_store, target_store, lambda checkpoint: checkpoint.derive(is_unpublished=True))
        if cluster:
            checkpoint_offsets = {file.partition: file.offset for file in target_store.list_checkpoints()}
            _publish_skipped_tombstones(cluster, deployment, group_id, checkpoint_offsets)
            rewrite_offset_metadata(cluster, group_id, _clear_state_metadata)
    print_status(
        f"{deployment.effective_name} now has the state of {source_name}. "
        f"Start its workers with the settings of {source_name}."
    )


def _back_up_state(deployment: DeploymentSettings, store: CheckpointStore) -> None:
    timestamp = time.strftime("%Y%m%d-%H%M%S", time.gmtime())
    backup_name = f"{deployment.effective_name}-until-{timestamp}-{secrets.token_hex(2)}"
    _copy_checkpoints(store, CheckpointStore(deployment.store_url, backup_name), Checkpoint.derive)
    print_status(f"The old state is kept as {backup_name}. Promote it to go back, and reset it once you are sure.")


def _clear_state_metadata(metadata: OffsetMetadata) -> OffsetMetadata:
    """Return `metadata` without the fields that describe the replaced state."""
    return replace(metadata, start_offset=None, erased_below=0, model_digests={}, format_version=0)


def _publish_skipped_tombstones(
    cluster: KafkaCluster, deployment: DeploymentSettings, group_id: str, checkpoint_offsets: dict[int, int]
) -> None:
    """Publish a tombstone for each forget between the offsets of `group_id` and `checkpoint_offsets`.

    Workers resume from the promoted checkpoints, so they would never process those forgets.
    """
    predictions_topic = cluster.find_topic(deployment.add_name_suffix(cluster.settings.predictions_topic))
    if not predictions_topic:
        return
    topic = cluster.get_topic(cluster.settings.events_topic)
    commits = cluster.get_committed_offsets(group_id, topic.name)
    end_offsets = [checkpoint_offsets.get(partition_id, 0) for partition_id in range(topic.partition_count)]
    start_offsets = [
        max(earliest_offset, commits[partition_id].offset) if partition_id in commits else end_offsets[partition_id]
        for partition_id, earliest_offset in enumerate(cluster.list_offsets(topic, EARLIEST_OFFSET))
    ]
    decoder = create_permissive_decoder()
    publisher = Publisher(cluster.create_producer(), threading.Event())
    for partition_id, records in cluster.read_offset_range(topic, start_offsets, end_offsets, require_complete=True):
        messages, record_indices, _ = decoder.decode_batch((record.value, math.inf) for record in records)
        tombstones = [
            (message.user, records[index].offset, None)
            for message, index in zip(messages, record_indices, strict=True)
            if message.type == "forget"
        ]
        publisher.publish_predictions(predictions_topic, partition_id, tombstones)
    publisher.flush()
