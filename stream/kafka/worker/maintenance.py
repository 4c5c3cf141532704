"""A worker's periodic tasks: detecting changed topics, and erasing what remains of deleted users."""

import contextlib
import logging
import time
from collections.abc import Collection, Iterable, Mapping

from ...engine import UserStoreError
from ...state.blob_store import StoreError
from ...state.local_store import LocalStoreDirectory
from .. import retention
from ..client.admin import RETRIABLE_ERRORS
from ..client.protocols import OffsetCommit
from ..partitioning import require_one_partitioner
from .offset_metadata import OffsetMetadata
from .output_topics import OutputTopics
from .recovery import RecoveryManager
from .task import PartitionTask

logger = logging.getLogger(__name__)


class MaintenanceTasks:
    """The periodic tasks for the cluster and the stores of `recovery`, and for the topics in `outputs`."""

    def __init__(self, recovery: RecoveryManager, outputs: OutputTopics) -> None:
        self._recovery = recovery
        self._outputs = outputs
        self._segment_roll_interval_seconds = retention.get_segment_roll_interval(recovery.deployment.erase_within)
        self._next_segment_roll_time = time.monotonic() + self._segment_roll_interval_seconds

    def check_events_topic(self) -> None:
        """Raise if the events topic was recreated, or its partition count changed, after the worker started."""
        expected = self._outputs.events_topic
        current = self._recovery.cluster.get_topic(expected.name)
        self._recovery.check_topic_unchanged(current, expected.id, expected.partition_count)

    def run_cleanup(self, assigned_partitions: Collection[int]) -> None:
        """Check the topics, and erase deleted users from old checkpoints and local files. This can be slow.

        The local files of `assigned_partitions` are in use, and are skipped.
        """
        cluster = self._recovery.cluster
        topic = self._outputs.events_topic
        try:
            self.check_events_topic()
            self._outputs.refresh_predictions_topic(cluster)
            commits = cluster.get_committed_offsets(self._recovery.group_id, topic.name)
            if not self._recovery.default_partitioner:  # Otherwise this worker is replacing any conflicting record.
                require_one_partitioner(topic, commits.values())
            self._delete_expired_checkpoints(commits)
            directory = LocalStoreDirectory(self._recovery.checkpoint_store, self._recovery.deployment.disk)
            for partition in directory.list_partitions().difference(assigned_partitions):
                self._clean_local_stores(directory, partition)
        except (*RETRIABLE_ERRORS, StoreError, UserStoreError) as error:
            logger.warning("cleanup failed, will retry error=%s", error)

    def _delete_expired_checkpoints(self, commits: Mapping[int, OffsetCommit]) -> None:
        for partition, commit in commits.items():
            metadata = OffsetMetadata.from_commit(commit)
            if metadata and metadata.erased_below:
                self._recovery.checkpoint_store.delete_expired_files(partition, metadata.erased_below)

    def _clean_local_stores(self, directory: LocalStoreDirectory, partition: int) -> None:
        """Keep only a local file of `partition` that can restore its newest checkpoint, and wipe its free space."""
        manifest = self._recovery.checkpoint_store.read_newest_manifest(partition)
        local_store = directory.select_store(
            partition, lambda metadata: bool(manifest and metadata.can_restore(manifest))
        )
        if local_store:
            with contextlib.closing(local_store):
                local_store.wipe_free_space(manifest.position.erased_below if manifest else 0)

    def roll_segments_if_due(self, tasks: Iterable[PartitionTask]) -> None:
        """Keep the predictions topic's segments rolling while they may contain a user whom any of `tasks` deleted."""
        now = time.monotonic()
        if now < self._next_segment_roll_time:
            return
        self._next_segment_roll_time = now + self._segment_roll_interval_seconds
        if any(now < task.last_deletion_time + self._recovery.deployment.erase_within for task in tasks):
            self._outputs.publisher.force_segment_roll(self._outputs.predictions_topic)
