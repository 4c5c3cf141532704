"""`nextapp state repartition`: increases the partition count of a deployment whose workers are stopped.

If partitions were already added to the topic, a partition may have records that were partitioned by either count.
The source engines process those that match the old count, then the users are redistributed, and then the target
engines process the rest. The group's commits record how far each of these two passes has published, so a run that
follows an interrupted one repeats the computation but none of the output.
"""

import contextlib
import dataclasses
import enum
import functools
import math
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence

from msgspec.structs import replace

from ..engine import Engine
from ..errors import NextappError
from ..monitoring.monitor import WorkerMonitor
from ..settings import DeploymentSettings, PartitionSettings
from ..state.checkpoint import Checkpoint, Manifest, SourcePosition
from ..state.checkpoint_store import CheckpointStore
from ..state.local_store import LocalStoreDirectory
from ..state.repartition import UserRedistribution
from ..state.segments import decode_segment
from ..training.version_store import VersionStore
from ..wire.decoder import MessageDecoder
from ..wire.partitioner import PARTITIONERS, find_matching_partitioners
from .client.cluster import EARLIEST_OFFSET, LATEST_OFFSET, KafkaCluster, TopicInfo
from .client.protocols import ConsumerRecord, OffsetCommit
from .partitioning import sample_user_partitions
from .publisher import Publisher
from .transactions import OfflineCommitter
from .worker.offset_metadata import OffsetMetadata, RepartitionProgress
from .worker.output_topics import OutputTopics
from .worker.recovery import RecoveryManager, RestoredPartition
from .worker.task import PartitionTask

_COMMIT_INTERVAL_SECONDS = 5.0


class _Pass(enum.IntEnum):
    """Which engines process a record. The value is an index into `RepartitionProgress.published_end_offsets`."""

    SOURCE = 0
    TARGET = 1


def repartition_deployment(
    cluster: KafkaCluster,
    deployment: DeploymentSettings,
    partitioning: PartitionSettings,
    print_status: Callable[[str], None],
) -> None:
    """Give the events topic and the state of `deployment` the partition count in `partitioning`.

    An interrupted repartition is completed first. Progress is reported through `print_status`.
    """
    group = deployment.add_name_suffix(cluster.settings.group)
    topic = cluster.get_topic(cluster.settings.events_topic)
    store = CheckpointStore(deployment.store_url, deployment.effective_name)
    if partitioning.partitions < topic.partition_count:
        raise NextappError(
            f"{topic.name} has {topic.partition_count} partitions, and Kafka can't lower that: "
            f"--partitions must be at least {topic.partition_count}"
        )
    cluster.require_empty_group(group)
    store.check_writable()
    with contextlib.closing(OfflineCommitter(cluster, group, topic.name)) as committer:
        unfinished_counts = _get_unfinished_partition_counts(cluster.get_committed_offsets(group, topic.name))
        # One step for each count by which records have been partitioned keeps every user's records in order.
        for target_count in sorted(unfinished_counts | {topic.partition_count, partitioning.partitions}):
            _RepartitionStep(
                cluster, deployment, store, committer, target_count, partitioning.partitioner, print_status
            ).run()
    print_status(f"{topic.name} and its state have {partitioning.partitions} partitions. Start the workers.")


def _get_unfinished_partition_counts(commits: Mapping[int, OffsetCommit]) -> set[int]:
    """Return the target partition count of each unfinished repartition that `commits` record."""
    all_metadata = filter(None, map(OffsetMetadata.from_commit, commits.values()))
    return {metadata.repartition.target_partition_count for metadata in all_metadata if metadata.repartition}


def _build_final_commit(manifest: Manifest) -> OffsetCommit:
    metadata = OffsetMetadata.from_source_position(manifest.position, manifest.config)
    return metadata.to_commit(manifest.position.offset or 0)


class _RepartitionStep:
    """Brings the topic and the state to `target_count` partitions, unless they already have that many."""

    _recovery: RecoveryManager
    _outputs: OutputTopics
    _source_topic: TopicInfo  # The topic, with the old partition count and the partitioner.

    def __init__(
        self,
        cluster: KafkaCluster,
        deployment: DeploymentSettings,
        store: CheckpointStore,
        committer: OfflineCommitter,
        target_count: int,
        requested_partitioner: str,
        print_status: Callable[[str], None],
    ) -> None:
        self._cluster = cluster
        self._deployment = deployment
        self._store = store
        self._committer = committer
        self._target_count = target_count
        self._requested_partitioner = requested_partitioner
        self._print_status = print_status
        self._topic = cluster.get_topic(cluster.settings.events_topic)
        self._staging_store = store.get_staging_store()
        # `_commit_plan` fills these lists, which are indexed by partition.
        self._start_offsets: list[int] = []
        self._offset_metadata: list[OffsetMetadata] = []
        self._progress: list[RepartitionProgress] = []

    def run(self) -> None:
        group = self._deployment.add_name_suffix(self._cluster.settings.group)
        commits = self._cluster.get_stable_committed_offsets(
            group, self._topic.name, range(self._topic.partition_count)
        )
        first_checkpoint = self._open_first_checkpoint()
        stored_position = first_checkpoint.manifest.position
        self._recovery = self._create_recovery_manager(first_checkpoint.manifest)
        self._validate_stored_position(stored_position)
        is_resuming = bool(_get_unfinished_partition_counts(commits))
        if not is_resuming:
            if stored_position.partitions >= self._target_count:
                return
            self._clear_staging_store()
        self._commit_plan(commits, stored_position.partitions)
        if len(self._staging_store.list_partitions()) < self._target_count:
            self._clear_staging_store()
            # Otherwise an earlier run has already imported all the staged checkpoints.
            if stored_position.partitions < self._target_count:
                self._stage_checkpoints(first_checkpoint)
        self._import_staged_checkpoints()
        manifests = [
            self._store.apply_to_latest(partition, lambda checkpoint: checkpoint.manifest)
            for partition in range(self._target_count)
        ]
        self._committer.commit(
            {manifest.position.partition: _build_final_commit(manifest) for manifest in manifests if manifest}
        )

    def _open_first_checkpoint(self) -> Checkpoint:
        """Return the lowest partition's checkpoint, whose settings and partition count represent all of them."""
        partitions = self._store.list_partitions()
        checkpoint = self._store.open_latest(partitions[0]) if partitions else None
        if not checkpoint:
            raise NextappError(f"there are no snapshots in {self._store.url}: check --state and --name")
        return checkpoint

    def _create_recovery_manager(self, manifest: Manifest) -> RecoveryManager:
        settings = manifest.config.to_settings()
        create_engine = functools.partial(Engine, settings, VersionStore(self._deployment.store_url).load_version)
        return RecoveryManager(self._cluster, self._store, self._deployment, create_engine)

    def _validate_stored_position(self, position: SourcePosition) -> None:
        if position.topic != self._topic.name:
            raise NextappError(
                f"the state in {self._store.url} was learned from {position.topic or 'files'}, not {self._topic.name}"
            )
        # The partition count is expected to differ, so only the topic id is compared.
        self._recovery.check_topic_unchanged(
            self._topic._replace(partition_count=position.partitions), position.topic_id, position.partitions
        )
        requested = self._requested_partitioner
        if requested not in ("", position.partitioner) and position.partitioner and position.partitions > 1:
            raise NextappError(
                f"the users of {position.topic} are partitioned by {position.partitioner}, not by {requested}"
            )

    def _clear_staging_store(self) -> None:
        self._staging_store.clear()
        LocalStoreDirectory(self._staging_store, self._deployment.disk).clear()

    def _import_staged_checkpoints(self) -> None:
        for partition in self._staging_store.list_partitions():
            self._staging_store.apply_to_latest(
                partition, lambda checkpoint: self._store.import_checkpoint(checkpoint.derive())
            )
        self._clear_staging_store()
        LocalStoreDirectory(self._store, self._deployment.disk).clear()

    def _commit_plan(self, commits: Mapping[int, OffsetCommit], source_count: int) -> None:
        """Add the topic's partitions, and commit the offset range to process. Workers refuse to start after this."""
        topic = self._cluster.ensure_partition_count(self._topic.name, self._target_count)
        self._topic = topic._replace(partition_count=self._target_count)
        earliest_offsets = self._cluster.list_offsets(self._topic, EARLIEST_OFFSET)
        end_offsets = self._cluster.list_offsets(self._topic, LATEST_OFFSET)
        for partition in range(self._target_count):
            commit = commits.get(partition)
            earliest_offset = earliest_offsets[partition]
            end_offset = end_offsets[partition]
            metadata = OffsetMetadata.from_commit(commit) or OffsetMetadata(
                topic_id=self._topic.id,
                partitions=source_count,
                start_offset=earliest_offset,
                erased_below=0,
                settings_digest="",
                model_digests={},
                format_version=0,
            )
            start_offset = earliest_offset
            if commit and earliest_offset <= commit.offset <= end_offset:
                start_offset = commit.offset
            self._start_offsets.append(start_offset)
            self._offset_metadata.append(metadata)
            self._progress.append(
                metadata.repartition
                or RepartitionProgress(self._target_count, end_offset, [start_offset, start_offset])
            )
        self._commit_progress(range(self._target_count))

    def _commit_progress(self, partitions: Iterable[int]) -> None:
        commits = {}
        for partition in partitions:
            metadata = replace(self._offset_metadata[partition], repartition=self._progress[partition])
            commits[partition] = metadata.to_commit(self._start_offsets[partition])
        self._committer.commit(commits)

    def _choose_partitioner(self, checkpoint: Checkpoint) -> str:
        """Return the recorded or requested partitioner.

        Without either, return the first that matches both the users in `checkpoint` and the records in the added
        partitions, or else nextapp's default.
        """
        position = checkpoint.manifest.position
        if position.partitions > 1 and position.partitioner:
            return position.partitioner
        if self._requested_partitioner:
            return self._requested_partitioner
        stored_users = [
            (row.user_id, position.partition)
            for segment in checkpoint.manifest.segments[:1]
            for row in decode_segment(segment, checkpoint.read_file(segment.file.name))
        ]
        added_partition_users = [
            (user, partition)
            for user, partition in sample_user_partitions(self._cluster, self._topic)
            if partition >= position.partitions
        ]
        stored_matches = find_matching_partitioners(stored_users, position.partitions)
        added_matches = find_matching_partitioners(added_partition_users, self._target_count)
        matches = (name for name in PARTITIONERS if name in stored_matches and name in added_matches)
        return next(matches, PARTITIONERS[0])

    def _stage_checkpoints(self, first_checkpoint: Checkpoint) -> None:
        """Run both passes, and write the checkpoint of each target partition to the staging store."""
        source_count = first_checkpoint.manifest.position.partitions
        partitioner = self._choose_partitioner(first_checkpoint)
        self._recovery.default_partitioner = partitioner
        self._source_topic = self._topic._replace(partition_count=source_count, partitioner=partitioner)
        self._print_status(
            f"Moving users from {source_count} to {self._target_count} partitions, by {partitioner} of their ids."
        )
        self._outputs = self._ensure_output_topics()
        redistribution = UserRedistribution(self._staging_store, self._deployment.disk, self._target_count, partitioner)
        with contextlib.closing(redistribution):
            start_offsets = list(self._start_offsets)
            is_unpublished = False
            for partition in range(source_count):
                position = self._drain_source_partition(partition, redistribution)
                start_offsets[partition] = max(start_offsets[partition], position.offset or 0)
                is_unpublished |= position.is_unpublished
            for partition, start_offset in enumerate(start_offsets):
                position = SourcePosition(
                    topic=self._topic.name,
                    topic_id=self._topic.id,
                    partitions=self._target_count,
                    partition=partition,
                    partitioner=partitioner,
                    offset=start_offset,
                    is_unpublished=is_unpublished,
                    was_repartitioned=True,
                )
                checkpoint_manager = redistribution.build_target_partition(partition, self._recovery.create_engine())
                restored = RestoredPartition(checkpoint_manager, position, published_end_offset=0)
                self._process_backlog(restored, _Pass.TARGET)
                end_offset = max(start_offset, self._progress[partition].end_offset)
                checkpoint_manager.save_checkpoint(replace(position, offset=end_offset))

    def _ensure_output_topics(self) -> OutputTopics:
        monitor = WorkerMonitor(self._recovery.create_engine(), self._deployment.effective_name)
        publisher = Publisher(self._committer, threading.Event())
        outputs = OutputTopics.ensure_topics(self._cluster, self._deployment, self._topic, publisher, monitor)
        outputs.predictions_topic = self._cluster.ensure_partition_count(
            outputs.predictions_topic.name, self._target_count
        )
        return outputs

    def _drain_source_partition(self, partition: int, redistribution: UserRedistribution) -> SourcePosition:
        """Restore `partition`, process its backlog, and add it to `redistribution`. Return its restored position."""
        metadata = replace(self._offset_metadata[partition], repartition=None)
        commit = metadata.to_commit(self._start_offsets[partition])
        restored = self._recovery.restore_from_commit(self._source_topic, partition, commit)
        with contextlib.closing(restored.checkpoint_manager) as checkpoint_manager:
            self._process_backlog(restored, _Pass.SOURCE)
            flush_deletions = checkpoint_manager.prepare_deletion_flush()
            flush_deletions()
            redistribution.add_source_partition(checkpoint_manager.engine)
        return restored.source_position

    def _process_backlog(self, restored: RestoredPartition, current_pass: _Pass) -> None:
        """Process the records of `current_pass` from the offset of `restored` to the planned end offset."""
        partition = restored.source_position.partition
        progress = self._progress[partition]
        published_end_offsets = progress.published_end_offsets
        task = PartitionTask(
            dataclasses.replace(restored, published_end_offset=published_end_offsets[current_pass]), self._outputs
        )
        decoder = MessageDecoder(restored.checkpoint_manager.engine.settings)
        next_commit_time = time.monotonic() + _COMMIT_INTERVAL_SECONDS
        start_offsets = [task.next_offset] * self._target_count
        end_offsets = [0] * self._target_count  # The ranges of the other partitions are empty.
        end_offsets[partition] = progress.end_offset
        batches = self._cluster.read_offset_range(self._topic, start_offsets, end_offsets, require_complete=True)
        for _, records in batches:
            if selected_records := self._select_records(partition, records, decoder, current_pass):
                task.process_records(selected_records)
                self._outputs.publisher.flush_if_full()
                published_end_offsets[current_pass] = max(published_end_offsets[current_pass], task.next_offset)
            if time.monotonic() > next_commit_time:
                self._commit_progress([partition])
                next_commit_time = time.monotonic() + _COMMIT_INTERVAL_SECONDS
        self._commit_progress([partition])
        self._outputs.monitor.unregister_partition(partition)

    def _select_records(
        self, partition: int, records: Sequence[ConsumerRecord], decoder: MessageDecoder, current_pass: _Pass
    ) -> list[ConsumerRecord]:
        """Return those of `records` that belong to `current_pass`.

        A user's uncommitted record belongs to the source pass if the old partition count maps the user to
        `partition`. Any other record belongs to it if `partition` existed under the old count.
        """
        default_pass = _Pass.SOURCE if partition < self._source_topic.partition_count else _Pass.TARGET
        passes = [default_pass] * len(records)
        messages, record_indexes, _ = decoder.decode_batch((record.value, math.inf) for record in records)
        for message, index in zip(messages, record_indexes, strict=True):
            if message.user and records[index].offset >= self._start_offsets[partition]:
                matches_old_count = self._source_topic.get_user_partition(message.user) == partition
                passes[index] = _Pass.SOURCE if matches_old_count else _Pass.TARGET
        return [record for record, record_pass in zip(records, passes, strict=True) if record_pass is current_pass]
