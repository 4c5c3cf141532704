"""`nextapp serve`: a member of a consumer group, with one engine for each assigned partition.

Slow work (restoring, writing checkpoints, periodic checks of the cluster) runs on a background thread, so that the
active partitions keep being processed.
"""

import contextlib
import functools
import logging
import threading
import time
from collections.abc import Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from ...engine import CorruptDiskError, PluginError, UserStoreError, get_memory_budget
from ...monitoring.monitor import WorkerMonitor
from ...settings import PartitionSettings
from ...state.blob_store import StoreError
from ..client.admin import RETRIABLE_ERRORS
from ..client.health import start_broker_probe
from ..client.protocols import ConsumerGroupMetadata, OffsetOutOfRangeError, PollResult
from ..client.retry import call_with_retries
from ..partitioning import TOPIC_QUORUM, detect_partitioner
from ..publisher import Publisher
from ..transactions import AtLeastOnceCommitter, Committer, TransactionalCommitter
from .maintenance import MaintenanceTasks
from .output_topics import OutputTopics
from .recovery import RecoveryManager, RestoredPartition
from .routing import KafkaPartitionRouter
from .task import PartitionTask

_COMMIT_INTERVAL_SECONDS = 1.0
_MAX_CLEANUP_INTERVAL_SECONDS = 30.0

_TRANSACTION_LINGER_SECONDS = 0.012
"""How long a transaction collects records before it is committed. It is short, for low latency."""
_BACKLOG_TRANSACTION_LINGER_SECONDS = 0.25
"""The same under load, when longer transactions amortize the cost of a commit."""
_BACKLOG_RECORD_COUNT = 256
"""The number of records in one poll that indicates a backlog."""

_IDLE_POLL_TIMEOUT_SECONDS = 0.2
_RESTORING_POLL_TIMEOUT_SECONDS = 0.02
_MIN_POLL_TIMEOUT_SECONDS = 0.001

_RETRY_BACKOFF_SECONDS = 0.5
_STORE_RETRY_BACKOFF_SECONDS = 2.0
_FINAL_COMMIT_ATTEMPTS = 4
"""Each new generation of a rebalance can make one attempt fail."""

_COMPLETED_FUTURE: Future[Any] = Future()
_COMPLETED_FUTURE.set_result(True)
logger = logging.getLogger(__name__)


def _check_finished(future: Future[Any]) -> bool:
    """Return whether `future` is done. If it failed, raise its error."""
    if not future.done():
        return False
    future.result()
    return True


def _close_abandoned_partition(restore_future: Future[RestoredPartition | None]) -> None:
    if not restore_future.exception() and (restored := restore_future.result()):
        restored.checkpoint_manager.close()


def _flush_deletions(flush_functions: list[Callable[[], None]]) -> None:
    with contextlib.suppress(StoreError):  # The flush is retried, and the next checkpoint reports a failure.
        for flush in flush_functions:
            flush()


class Worker:
    """Consumes the events topic, publishes predictions, and writes checkpoints.

    Parameters
    ----------
    recovery
        Restores assigned partitions, and provides the cluster, the store and the deployment's settings.
    partitioning
        The partition count of a new events topic, and the requested partitioner.
    monitor
        Records metrics, liveness and readiness.
    stop_event
        Ends `run` when it is set. `run` sets it when it fails.
    advertised_url
        The URL to which other workers forward requests for this worker's users.
    """

    def __init__(
        self,
        recovery: RecoveryManager,
        partitioning: PartitionSettings,
        monitor: WorkerMonitor,
        stop_event: threading.Event,
        advertised_url: str = "",
    ) -> None:
        self._recovery = recovery
        self._monitor = monitor
        self._stop_event = stop_event
        cluster = recovery.cluster
        group = recovery.group_id
        recovery.checkpoint_store.check_writable()
        self._topic = cluster.ensure_topic(cluster.settings.events_topic, partitioning.partitions)
        monitor.topic_partition_count = self._topic.partition_count
        monitor.erase_within_seconds = recovery.deployment.erase_within
        start_broker_probe(lambda: cluster.find_topic(self._topic.name), monitor.record_broker_response, stop_event)
        self._retry_until_stopped(recovery.check_group_state, self._topic)
        recovery.default_partitioner = self._detect_partitioner(partitioning.partitioner, min_lead=TOPIC_QUORUM)

        self._consumer = cluster.create_consumer(self._topic.name, group)
        self._committer: Committer
        if cluster.settings.unfenced:
            self._committer = AtLeastOnceCommitter(cluster.create_producer(), self._consumer)
        else:
            self._committer = TransactionalCommitter(cluster, group, self._topic.name)
        self._publisher = Publisher(self._committer, stop_event, monitor.record_heartbeat)
        outputs = OutputTopics.ensure_topics(cluster, recovery.deployment, self._topic, self._publisher, monitor)
        self._maintenance = MaintenanceTasks(recovery, outputs)
        outputs.advertised_url = advertised_url
        outputs.check_events_topic = lambda: self._retry_until_stopped(self._maintenance.check_events_topic)
        outputs.ensure_items_topic = functools.partial(self._retry_until_stopped, outputs.ensure_items_topic)
        outputs.detect_events_partitioner = lambda: self._detect_partitioner("", min_lead=1)
        self._outputs = outputs
        self.router = KafkaPartitionRouter(
            cluster, self._topic._replace(partitioner=recovery.default_partitioner), group, advertised_url
        )

        # With one thread, a partition's checkpoint and close always finish before its next restore starts.
        self._background_executor = ThreadPoolExecutor(1, "store")
        self._tasks: dict[int, PartitionTask] = {}
        self._restore_futures: dict[int, Future[RestoredPartition | None]] = {}
        self._checkpoint_future = _COMPLETED_FUTURE
        self._cleanup_future = _COMPLETED_FUTURE
        self._deletion_flush_future = _COMPLETED_FUTURE
        self._flushing_task: PartitionTask | None = None  # Its dirty users are being flushed for a checkpoint.
        self._next_commit_time = 0.0
        self._next_cleanup_time = 0.0

    def _detect_partitioner(self, requested_partitioner: str, *, min_lead: int) -> str:
        recovery = self._recovery
        partitioner = self._retry_until_stopped(
            detect_partitioner, recovery.cluster, self._topic, requested_partitioner, recovery.group_id, min_lead
        )
        return partitioner or ""

    def run(self) -> None:
        """Process records until the stop event is set, and then commit and checkpoint every active partition."""
        try:
            while not self._stop_event.is_set():
                with contextlib.suppress(CorruptDiskError):  # The local store records it, for the check below.
                    self._run_iteration()
                self._recover_from_corruption()
            self._commit_and_close_tasks()
        except OffsetOutOfRangeError as error:
            raise self._recovery.create_reset_error(str(error)) from None
        finally:
            self._stop_event.set()
            self._background_executor.shutdown()
            self._committer.close()

    def _commit_and_close_tasks(self) -> None:
        self._update_positions()
        attempts = range(_FINAL_COMMIT_ATTEMPTS)
        if not any(self._commit_and_wait(self._consumer.get_group_metadata()) for _ in attempts):
            logger.warning("final commit failed, so the next owner will reprocess records topic=%s", self._topic.name)
            self._discard_all_tasks()
        checkpoint_futures = [self._checkpoint_and_close_task(partition) for partition in list(self._tasks)]
        if not all(future.result() for future in checkpoint_futures):
            raise StoreError(f"the last checkpoints could not be written to {self._recovery.checkpoint_store.url}")

    def _run_iteration(self) -> None:
        self._monitor.record_heartbeat()
        publishing_task = next((task for task in self._tasks.values() if task.has_unpublished_predictions), None)
        has_pending_work = bool(self._flushing_task or publishing_task)
        poll_result = self._consumer.poll(self._get_poll_timeout(has_pending_work))
        if poll_result.revoked or poll_result.assigned:
            self._apply_rebalance(poll_result)
        for partition, records in poll_result.records.items():
            if partition in self._tasks and records:
                self._tasks[partition].process_records(records)
                self._publisher.flush_if_full()
        # The rebalance may have removed the task.
        if publishing_task and self._tasks.get(publishing_task.partition_id) is publishing_task:
            publishing_task.publish_restored_predictions()
            self._publisher.flush_if_full()
        if self._flushing_task:
            polled_count = len(poll_result.records.get(self._flushing_task.partition_id, ()))
            self._advance_checkpoint(self._flushing_task, polled_count)
        for partition in [partition for partition, future in self._restore_futures.items() if future.done()]:
            self._start_task(partition)
        if time.monotonic() >= self._next_commit_time:
            self._update_positions()
            self._commit(self._consumer.get_group_metadata())
            self._schedule_periodic_work()
        elif self._is_transaction_due(poll_result):
            self._commit(self._consumer.get_group_metadata())
        if self._committer.has_lost_records:
            self._schedule_restores(self._discard_all_tasks())

    def _get_poll_timeout(self, has_pending_work: bool) -> float:
        """Return how long a poll may block without delaying other work or the open transaction's commit."""
        if has_pending_work:
            return _MIN_POLL_TIMEOUT_SECONDS
        timeout = _RESTORING_POLL_TIMEOUT_SECONDS if self._restore_futures else _IDLE_POLL_TIMEOUT_SECONDS
        seconds_until_commit = self._committer.pending_since + _TRANSACTION_LINGER_SECONDS - time.monotonic()
        return min(timeout, max(seconds_until_commit, _MIN_POLL_TIMEOUT_SECONDS))

    def _is_transaction_due(self, poll_result: PollResult) -> bool:
        age_seconds = time.monotonic() - self._committer.pending_since
        is_commit_in_flight = self._committer.is_commit_in_flight
        has_backlog = sum(map(len, poll_result.records.values())) >= _BACKLOG_RECORD_COUNT
        if is_commit_in_flight or has_backlog:
            return age_seconds >= _BACKLOG_TRANSACTION_LINGER_SECONDS
        return age_seconds >= _TRANSACTION_LINGER_SECONDS

    def _recover_from_corruption(self) -> None:
        """If any thread found a local file corrupt, abort the transaction and restore every active partition."""
        corrupt_tasks = [task for task in self._tasks.values() if task.checkpoint_manager.corruption]
        for task in corrupt_tasks:
            logger.error(
                "local store corrupt topic=%s partition=%d error=%s",
                self._topic.name,
                task.partition_id,
                task.checkpoint_manager.corruption,
            )
        if corrupt_tasks:
            self._schedule_restores(self._discard_all_tasks())

    # Assignment and revocation

    def _apply_rebalance(self, poll_result: PollResult) -> None:
        moved_partitions = poll_result.revoked | poll_result.assigned
        discarded_partitions: set[int] = set()
        if moved_partitions & self._tasks.keys() and not self._commit_and_wait(poll_result.revoked_group_metadata):
            discarded_partitions = self._discard_all_tasks(moved_partitions)
        for partition in moved_partitions:
            restore_future = self._restore_futures.pop(partition, None)
            if restore_future and not restore_future.cancel():
                restore_future.add_done_callback(_close_abandoned_partition)
            if partition in self._tasks:
                offset = self._tasks[partition].next_offset
                logger.info("partition revoked topic=%s partition=%d offset=%d", self._topic.name, partition, offset)
                self._checkpoint_and_close_task(partition)
        for partition in sorted(poll_result.assigned):
            logger.info("partition assigned topic=%s partition=%d", self._topic.name, partition)
        self._schedule_restores(poll_result.assigned | (discarded_partitions - moved_partitions))

    def _schedule_restores(self, partitions: set[int]) -> None:
        for partition in sorted(partitions):
            self._restore_futures[partition] = self._background_executor.submit(
                self._retry_until_stopped, self._restore_partition, partition
            )
        self._update_memory_budgets()

    def _restore_partition(self, partition: int) -> RestoredPartition:
        # The previous owner may have published to newer partitions, which this worker's tombstones must reach.
        self._outputs.refresh_predictions_topic(self._recovery.cluster)
        return self._recovery.restore_partition(partition)

    def _update_memory_budgets(self) -> None:
        partition_count = len(self._tasks) + len(self._restore_futures)
        for task in self._tasks.values():
            engine = task.processor.engine
            with engine.lock:
                engine.set_memory_budget(get_memory_budget(engine.settings, partition_count))

    def _start_task(self, partition: int) -> None:
        restored = self._restore_futures.pop(partition).result()
        if not restored:  # The worker is stopping.
            return
        task = PartitionTask(restored, self._outputs)
        self._tasks[partition] = task
        self._update_memory_budgets()
        self._consumer.start_partition(partition, task.next_offset)
        self._next_commit_time = 0.0  # Commit at once, to record the offset at which the state starts.

    def _remove_task(self, partition: int) -> PartitionTask:
        task = self._tasks.pop(partition)
        self._monitor.unregister_partition(partition)
        if self._flushing_task is task:
            self._flushing_task = None
        return task

    def _discard_all_tasks(self, moved_partitions: Collection[int] = ()) -> set[int]:
        """Drop the uncommitted records, and close every task without a checkpoint. Return the tasks' partitions.

        Any task may have produced those records. The partitions are paused until they are restored, except for
        `moved_partitions`, which the consumer has just had revoked or assigned.
        """
        partitions = set(self._tasks)
        self._publisher.flush()
        self._committer.discard_uncommitted()
        for partition in sorted(partitions):
            logger.info(
                "partition discarded topic=%s partition=%d reason=uncommitted_records", self._topic.name, partition
            )
            if partition not in moved_partitions:
                self._consumer.set_paused(partition, True)
            self._background_executor.submit(self._remove_task(partition).checkpoint_manager.close)
        return partitions

    def _checkpoint_and_close_task(self, partition: int) -> Future[bool]:
        """Checkpoint and close `partition` on the background thread, which then has sole use of its engine.

        Its offsets must already be committed. The future's result is whether the checkpoint was written.
        """
        task = self._remove_task(partition)

        def save_and_close() -> None:
            try:
                task.checkpoint_manager.save_checkpoint(task.source_position)
            finally:
                task.checkpoint_manager.close()

        return self._background_executor.submit(self._try_write_checkpoint, task, save_and_close)

    # Commits

    def _commit(self, group_metadata: ConsumerGroupMetadata | None) -> None:
        """Recovery depends on this order: acknowledgements, then the commit, and only then checkpoints."""
        self._publisher.flush()
        commits = {partition: task.build_offset_commit() for partition, task in self._tasks.items()}
        self._committer.commit(commits, group_metadata)

    def _commit_and_wait(self, group_metadata: ConsumerGroupMetadata | None) -> bool:
        """Return whether everything that the tasks have published is committed."""
        self._commit(group_metadata)
        self._publisher.flush()
        return self._committer.is_fully_committed

    def _update_positions(self) -> None:
        """Advance each task to the consumer's position. Every polled record must already be processed."""
        for partition, task in self._tasks.items():
            position = self._consumer.get_position(partition)
            end_offset = self._consumer.get_high_watermark(partition)
            task.update_position(position or 0)
            task.processor.status.lag_records = None if end_offset is None else max(end_offset - task.next_offset, 0)
        is_catching_up = self._restore_futures or any(task.is_catching_up for task in self._tasks.values())
        if self._consumer.is_group_member and not is_catching_up:
            self._monitor.is_ready = True  # Never reset, because the active partitions are served during a rebalance.
        self._next_commit_time = time.monotonic() + _COMMIT_INTERVAL_SECONDS

    # Checkpoints and maintenance

    def _schedule_periodic_work(self) -> None:
        now = time.monotonic()
        checkpoint_interval_seconds = self._recovery.deployment.checkpoint_interval_seconds
        self._start_checkpoint_if_due(now, checkpoint_interval_seconds)
        self._schedule_deletion_flush()
        self._maintenance.roll_segments_if_due(self._tasks.values())
        if _check_finished(self._cleanup_future) and now >= self._next_cleanup_time:
            assigned_partitions = {*self._tasks, *self._restore_futures}
            self._cleanup_future = self._background_executor.submit(self._run_periodic_checks, assigned_partitions)
            self._next_cleanup_time = now + min(_MAX_CLEANUP_INTERVAL_SECONDS, checkpoint_interval_seconds)

    def _run_periodic_checks(self, assigned_partitions: set[int]) -> None:
        self._maintenance.run_cleanup(assigned_partitions)
        self.router.refresh_routes()

    def _schedule_deletion_flush(self) -> None:
        if not _check_finished(self._deletion_flush_future):
            return
        flush_functions = [
            task.checkpoint_manager.prepare_deletion_flush()
            for task in self._tasks.values()
            if task.checkpoint_manager.has_pending_deletions
        ]
        if flush_functions:
            self._deletion_flush_future = self._background_executor.submit(_flush_deletions, flush_functions)

    def _start_checkpoint_if_due(self, now: float, interval_seconds: float) -> None:
        """Choose the most overdue task. One checkpoint is taken at a time, which bounds the memory for snapshots."""
        for task in sorted(self._tasks.values(), key=lambda task: task.last_checkpoint_attempt_time):
            if (
                not self._flushing_task
                and _check_finished(self._checkpoint_future)
                and now >= task.last_checkpoint_attempt_time + interval_seconds
            ):
                task.last_checkpoint_attempt_time = now
                if task.checkpoint_manager.is_up_to_date(task.source_position):
                    task.processor.status.last_checkpoint_time = time.time()
                else:
                    self._flushing_task = task

    def _advance_checkpoint(self, task: PartitionTask, polled_count: int) -> None:
        """Flush some dirty users of `task`. Once none is left, commit, take the snapshot, and schedule its upload.

        At least twice `polled_count` users are flushed, so that the flush outpaces the records that modify users.
        """
        engine = task.processor.engine
        try:
            with engine.lock:
                if not engine.flush_dirty_users(min_user_count=2 * polled_count):
                    return
            if not self._commit_and_wait(self._consumer.get_group_metadata()):
                return
            upload = task.checkpoint_manager.prepare_checkpoint(task.source_position)
            self._checkpoint_future = self._background_executor.submit(self._try_write_checkpoint, task, upload)
        except (UserStoreError, PluginError) as error:
            self._record_checkpoint_failure(task, error)
        self._flushing_task = None

    def _try_write_checkpoint(self, task: PartitionTask, write_checkpoint: Callable[[], None]) -> bool:
        try:
            write_checkpoint()
        except (StoreError, UserStoreError, PluginError) as error:
            self._record_checkpoint_failure(task, error)
            return False
        if manifest := task.checkpoint_manager.last_manifest:
            task.processor.status.last_checkpoint_time = manifest.written_at
        return True

    def _record_checkpoint_failure(self, task: PartitionTask, error: Exception) -> None:
        self._monitor.checkpoint_failure_count += 1
        logger.error("checkpoint failed topic=%s partition=%d error=%s", self._topic.name, task.partition_id, error)

    # Retries

    def _retry_until_stopped[Result](self, operation: Callable[..., Result], *args: Any) -> Result | None:
        """Return `operation(*args)` once Kafka and the state store are available, or None if the worker stops first."""

        def call_unless_stopped() -> Result | None:
            return None if self._stop_event.is_set() else operation(*args)

        # The backoff depends on the error and must end when the worker stops, so `_wait_if_retriable` does the waiting.
        return call_with_retries(call_unless_stopped, should_retry=self._wait_if_retriable, backoff_seconds=0)

    def _wait_if_retriable(self, error: Exception) -> bool:
        if isinstance(error, RETRIABLE_ERRORS):
            logger.info("waiting for Kafka error=%s", error)
            self._stop_event.wait(_RETRY_BACKOFF_SECONDS)
        elif isinstance(error, StoreError):
            logger.warning("waiting for the state store error=%s", error)
            self._stop_event.wait(_STORE_RETRY_BACKOFF_SECONDS)
        elif isinstance(error, CorruptDiskError):
            logger.error("local store corrupt, restoring again error=%s", error)
            self._stop_event.wait(_RETRY_BACKOFF_SECONDS)
        else:
            return False
        return True
