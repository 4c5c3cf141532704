"""Restoring the state of an assigned partition, and the checks that refuse state that does not match the topic."""

import contextlib
import dataclasses
import logging
import shlex
from collections.abc import Callable

from msgspec.structs import replace

from ...engine import Engine, IncompatibleStateError
from ...errors import NextappError
from ...settings import DeploymentSettings, KafkaSettings
from ...state.checkpoint import SourcePosition
from ...state.checkpoint_store import CheckpointStore, NoValidCheckpointError
from ...state.manager import CheckpointManager, create_reset_error
from ..client.cluster import EARLIEST_OFFSET, LATEST_OFFSET, KafkaCluster, TopicInfo
from ..client.protocols import OffsetCommit
from ..partitioning import apply_partitioner
from .offset_metadata import OffsetMetadata

logger = logging.getLogger(__name__)


@dataclasses.dataclass
class RestoredPartition:
    """A partition's state, ready to process records.

    Attributes
    ----------
    checkpoint_manager
        Owns the restored engine.
    source_position
        The position in the events topic that the engine's state reflects.
    published_end_offset
        The output of the records below this offset is already committed.
    """

    checkpoint_manager: CheckpointManager
    source_position: SourcePosition
    published_end_offset: int


def _describe_partition(position: SourcePosition) -> str:
    return f"partition {position.partition} of {position.topic}"


@dataclasses.dataclass
class RecoveryManager:
    """Restores partitions from their checkpoints and the consumer group's commits.

    Attributes
    ----------
    cluster, checkpoint_store
        The sources of the commits and of the checkpoints.
    deployment
        The deployment's name and storage settings.
    create_engine
        Returns an empty engine with the worker's settings.
    default_partitioner
        The whole deployment's partitioner, or an empty string if each partition must decide on one.
    """

    cluster: KafkaCluster
    checkpoint_store: CheckpointStore
    deployment: DeploymentSettings
    create_engine: Callable[[], Engine]
    default_partitioner: str = ""

    @property
    def group_id(self) -> str:
        """The deployment's consumer group."""
        return self.deployment.add_name_suffix(self.cluster.settings.group)

    def create_reset_error(self, cause: str, *, model: str = "", alternative: str = "") -> NextappError:
        """Return an error that states `cause`, any `alternative` remedy, and the command that resets the state.

        If `model` is not empty, the command resets only that model.
        """
        return create_reset_error(cause, self.checkpoint_store, model, alternative, self._get_kafka_flags())

    def _get_kafka_flags(self) -> list[str]:
        """Return the flags with which a suggested command addresses the same cluster, group and topics."""
        settings = self.cluster.settings
        defaults = KafkaSettings()
        flags = ["--kafka", ",".join(settings.kafka)]
        for name in ("group", "events_topic", "predictions_topic", "rejected_topic"):
            value = getattr(settings, name)
            if value != getattr(defaults, name):
                flags += [f"--{name.replace('_', '-')}", value]
        return flags

    def _create_repartition_error(self, cause: str, partition_count: int) -> NextappError:
        command = ["nextapp", "state", "repartition", "--partitions", str(partition_count), *self._get_kafka_flags()]
        command += ["--state", self.checkpoint_store.url]
        if self.deployment.name:
            command += ["--name", self.deployment.name]
        return NextappError(
            f"{cause}. To move each user to their new partition, stop the workers and run: {shlex.join(command)}"
        )

    def _create_incompatibility_error(self, position: SourcePosition, error: IncompatibleStateError) -> NextappError:
        cause = f"the state of {_describe_partition(position)} is incompatible: {error}"
        return self.create_reset_error(cause, model=error.model, alternative="Use the same settings or another --name")

    def check_topic_unchanged(self, topic: TopicInfo, expected_id: str, expected_partition_count: int) -> None:
        """Raise unless `topic` has `expected_partition_count` partitions, and `expected_id` if that is not empty."""
        if expected_id and topic.id != expected_id:
            raise self.create_reset_error(f"{topic.name} was deleted and recreated after its state was learned")
        if expected_partition_count == topic.partition_count:
            return
        cause = (
            f"{topic.name} has {topic.partition_count} partitions, "
            f"and its state was learned on {expected_partition_count}"
        )
        if expected_partition_count < topic.partition_count:
            raise self._create_repartition_error(cause, topic.partition_count)
        raise self.create_reset_error(cause)

    def check_group_state(self, topic: TopicInfo) -> None:
        """Raise if a repartition is unfinished, or if any commit or partition 0's checkpoint does not match `topic`.

        An added partition has no state that would reveal the change, so the other partitions' must be checked.
        """
        commits = self.cluster.get_committed_offsets(self.group_id, topic.name)
        all_metadata = list(filter(None, map(OffsetMetadata.from_commit, commits.values())))
        if any(metadata.repartition for metadata in all_metadata):
            raise self._create_repartition_error("a repartition was started and not finished", topic.partition_count)
        manifest = self.checkpoint_store.read_newest_manifest(0)
        for metadata in all_metadata:
            self.check_topic_unchanged(topic, metadata.topic_id, metadata.partitions)
        if manifest and manifest.position.topic == topic.name:
            self.check_topic_unchanged(topic, manifest.position.topic_id, manifest.position.partitions)

    def restore_partition(self, partition: int) -> RestoredPartition:
        """Restore `partition` of the events topic, after any open transaction of its previous owner has ended."""
        topic = self.cluster.get_topic(self.cluster.settings.events_topic)
        self.check_group_state(topic)
        commits = self.cluster.get_stable_committed_offsets(self.group_id, topic.name, [partition])
        return self.restore_from_commit(topic, partition, commits.get(partition))

    def restore_from_commit(self, topic: TopicInfo, partition: int, commit: OffsetCommit | None) -> RestoredPartition:
        """Restore `partition` of `topic`, for which the group has committed `commit`.

        The state comes from the newest valid checkpoint. Without one it starts empty, if the topic can rebuild it.
        """
        engine = self.create_engine()
        metadata = OffsetMetadata.from_commit(commit)
        position = SourcePosition(
            topic=topic.name, topic_id=topic.id, partitions=topic.partition_count, partition=partition
        )
        checkpoint_manager = None
        are_all_checkpoints_corrupt = False
        with contextlib.ExitStack() as cleanup_on_failure:
            try:
                checkpoint_manager = CheckpointManager.restore(
                    self.checkpoint_store,
                    partition,
                    engine,
                    self.deployment,
                    lambda stored_position: self._validate_stored_position(stored_position, topic),
                    verify_file=False,
                )
            except NoValidCheckpointError:
                are_all_checkpoints_corrupt = True
            except IncompatibleStateError as error:
                raise self._create_incompatibility_error(position, error) from None
            if checkpoint_manager:
                cleanup_on_failure.callback(checkpoint_manager.close)
            if metadata:
                expected_metadata = OffsetMetadata.from_source_position(position, engine.get_state_config())
                if conflict := metadata.find_conflict(expected_metadata):
                    raise self._create_incompatibility_error(position, conflict)

            earliest_offset = self.cluster.list_offsets(topic, EARLIEST_OFFSET)[partition]
            end_offset = self.cluster.list_offsets(topic, LATEST_OFFSET)[partition]
            if checkpoint_manager and checkpoint_manager.last_manifest:
                stored_position = checkpoint_manager.last_manifest.position
                offset = earliest_offset if stored_position.offset is None else stored_position.offset
                if not earliest_offset <= offset <= end_offset:
                    raise self.create_reset_error(
                        f"the snapshot of {_describe_partition(position)} is at offset {offset}, "
                        f"and the topic holds {earliest_offset} to {end_offset}"
                    )
                position = replace(stored_position, topic_id=topic.id, offset=offset)
                logger.info(
                    "partition restored topic=%s partition=%d offset=%d user_count=%d",
                    topic.name,
                    partition,
                    offset,
                    engine.user_count,
                )
            else:
                offset = self._get_rebuild_offset(position, metadata, earliest_offset, are_all_checkpoints_corrupt)
                position = replace(position, offset=offset, start=offset)
                checkpoint_manager = CheckpointManager.create_empty(
                    self.checkpoint_store, partition, engine, self.deployment
                )
                logger.info("partition initialized topic=%s partition=%d offset=%d", topic.name, partition, offset)

            try:
                position = apply_partitioner(position, self.default_partitioner, engine.iterate_user_ids())
            except IncompatibleStateError as error:
                raise self._create_incompatibility_error(position, error) from None
            if not checkpoint_manager.last_manifest or position.is_unpublished:
                checkpoint_manager.initialize_state(position)
            cleanup_on_failure.pop_all()
        published_end_offset = commit.offset if commit and commit.offset <= end_offset else 0
        return RestoredPartition(checkpoint_manager, position, published_end_offset)

    def _validate_stored_position(self, position: SourcePosition, topic: TopicInfo) -> None:
        if position.topic != topic.name:
            source = f"the topic {position.topic}" if position.topic else "files"
            raise IncompatibleStateError(f"it was learned from {source}")
        self.check_topic_unchanged(topic, position.topic_id, position.partitions)

    def _get_rebuild_offset(
        self,
        position: SourcePosition,
        metadata: OffsetMetadata | None,
        earliest_offset: int,
        are_all_checkpoints_corrupt: bool,
    ) -> int:
        """Return the offset at which an empty engine starts. Raises if earlier state existed and cannot be rebuilt."""
        if metadata and metadata.start_offset is not None and metadata.start_offset >= earliest_offset:
            return metadata.start_offset
        if metadata or are_all_checkpoints_corrupt:
            cause = (
                f"{self.checkpoint_store.url} has no usable snapshot of {_describe_partition(position)}, "
                "and the state can't be rebuilt from the topic"
            )
            raise self.create_reset_error(cause, alternative="Give every worker the same --state")
        return earliest_offset
