"""The checkpoint manager, which restores one partition's engine and then writes its incremental checkpoints."""

import collections
import contextlib
import functools
import logging
import random
import shlex
import threading
import time
from collections.abc import Callable, Sequence

import msgspec

from ..engine import DeletionLog, Engine, RowChanges, UserStoreError
from ..errors import NextappError
from ..settings import DeploymentSettings
from . import segments
from .blob_store import StoreError
from .checkpoint import Checkpoint, Manifest, PendingCheckpoint, SourcePosition
from .checkpoint_store import CheckpointStore
from .local_store import LocalStore, LocalStoreDirectory

# The interval between two wipes of the local file, as a multiple of the duration of the first.
_WIPE_INTERVAL_FACTOR = 20
logger = logging.getLogger(__name__)


def create_reset_error(
    cause: str, store: CheckpointStore, model: str = "", alternative: str = "", kafka_flags: Sequence[str] = ()
) -> NextappError:
    """Return an error whose message ends with the `nextapp state reset` command that resolves it.

    Parameters
    ----------
    cause
        The first sentence of the message.
    store
        The deployment to reset.
    model
        The model to reset. By default, the whole state is reset.
    alternative
        A remedy to suggest before the reset.
    kafka_flags
        The flags that identify the topic and the consumer group. Empty if the input is files.
    """
    arguments = ["nextapp", "state", "reset", *kafka_flags, "--state", store.url]
    if store.deployment != "main":
        arguments += ["--name", store.deployment]
    if model:
        arguments += ["--model", model]
        effect = "reset that model"
    elif kafka_flags:
        effect = "relearn from the records that the topic retains"
    else:
        effect = "start from empty state"
    introduction = f"{alternative}, or to" if alternative else "To"
    action = "stop the workers and run" if kafka_flags else "run"
    return NextappError(f"{cause}. {introduction} {effect}, {action}: {shlex.join(arguments)}")


class CheckpointManager:
    """Writes the checkpoints of one engine. Create it with `restore` or `create_empty`.

    The `prepare_*` methods run on the engine's thread. The functions that they return may run on another.

    Parameters
    ----------
    store
        The destination of the checkpoints.
    engine, local_store
        The engine, and the user store that it writes to.
    last_manifest
        The checkpoint that `local_store` matched most recently, if any.
    erase_within_seconds
        The value of `--erase-within`, which bounds the interval between wipes of the local file.

    Attributes
    ----------
    is_stored
        Whether `store` has all files of `last_manifest`, and that has the engine's current configuration.
    """

    def __init__(
        self,
        store: CheckpointStore,
        engine: Engine,
        local_store: LocalStore,
        last_manifest: Manifest | None,
        erase_within_seconds: float = 0.0,
    ) -> None:
        self.store = store
        self.engine = engine
        self.local_store = local_store
        self.last_manifest = last_manifest
        self.is_stored = (
            last_manifest is not None
            and last_manifest.config == engine.get_state_config()
            and not store.find_missing_files(last_manifest)
        )
        self._queued_deletions: collections.deque[DeletionLog] = collections.deque()
        self._deletion_write_lock = threading.Lock()
        self._next_wipe_time = 0.0
        self._max_wipe_interval_seconds = erase_within_seconds / 4

    @classmethod
    def create_empty(
        cls, store: CheckpointStore, partition_id: int, engine: Engine, deployment: DeploymentSettings
    ) -> CheckpointManager:
        """Give the new `engine` an empty local file for `partition_id`, which has no checkpoint in `store`."""
        directory = LocalStoreDirectory(store, deployment.disk)
        directory.delete_stores(partition_id)
        local_store = directory.create_store(partition_id)
        local_store.roll_back_to(None)
        engine.set_user_store(local_store)
        return cls(store, engine, local_store, None, deployment.erase_within)

    @classmethod
    def restore(
        cls,
        store: CheckpointStore,
        partition_id: int,
        engine: Engine,
        deployment: DeploymentSettings,
        validate_position: Callable[[SourcePosition], object],
        *,
        verify_file: bool = True,
    ) -> CheckpointManager | None:
        """Restore the new `engine` from the intact checkpoint of `partition_id` that has the highest offset.

        Parameters
        ----------
        validate_position
            Raises an exception if a checkpoint is from the wrong source.
        verify_file
            Whether to check a reused local file in full. A caller that restores again on CorruptDiskError can skip it.

        Returns
        -------
        The manager, or None if `store` has no checkpoint of the partition.

        Raises
        ------
        IncompatibleStateError
            If the checkpoint conflicts with the settings of `engine`.
        NextappError
            If those settings would truncate the state, and `deployment.allow_cuts` is not set.
        """
        directory = LocalStoreDirectory(store, deployment.disk)
        config = engine.get_state_config()

        def restore_checkpoint(checkpoint: Checkpoint) -> CheckpointManager:
            manifest = checkpoint.manifest
            validate_position(manifest.position)
            if conflict := manifest.config.find_conflict(config):
                raise conflict
            truncations = manifest.config.find_truncations(config, manifest.user_count, manifest.item_count)
            if truncations and not deployment.allow_cuts:
                raise NextappError(
                    f"these settings would permanently truncate the state in {store.url}: {'; '.join(truncations)}. "
                    "To accept that, give --allow-cuts"
                )
            local_store = directory.restore_store(checkpoint, verify_file=verify_file)
            try:
                manager = cls(store, engine, local_store, manifest, deployment.erase_within)
                snapshot = checkpoint.read_snapshot(local_store)
                engine.restore_snapshot(snapshot)
                if not snapshot.shared.deletion_log.get_tables():  # Format 1 has no deletion log.
                    store.deletions.apply_deletions(engine)
            except BaseException:
                local_store.close()
                raise
            if added_models := manifest.config.find_added_models(config):
                logger.warning("partition %d: new models start empty: %s", partition_id, ", ".join(added_models))
            return manager

        return store.apply_to_latest(partition_id, restore_checkpoint)

    @property
    def corruption(self) -> str | None:
        """The error message if any thread has found the local file corrupt. The state must then be restored."""
        return self.local_store.corruption

    @property
    def has_pending_deletions(self) -> bool:
        """Whether the engine has processed a forget that is not yet in the store's deletion log."""
        return bool(self._queued_deletions) or self.engine.has_pending_deletions

    @property
    def erased_below(self) -> int:
        """The users who were forgotten below this offset are gone from the checkpoints and from the local file."""
        return self.local_store.metadata.wiped_below_offset

    def initialize_state(self, position: SourcePosition) -> None:
        """Apply the store's deletion log to state that is new to its deployment, and checkpoint it at `position`.

        Later deletions come only from the input. Without this checkpoint, a replay would apply a newer deletion log,
        and so could produce different predictions.
        """
        erased_count = self.store.deletions.apply_deletions(self.engine)
        write_checkpoint = self.prepare_checkpoint(position)
        write_checkpoint()
        if erased_count and self.last_manifest:
            self.store.delete_other_checkpoints(self.last_manifest)
            self.local_store.update_metadata(wiped_below_offset=-1)  # These deletions have no offset, so force a wipe.
            self._wipe_local_store()

    def prepare_deletion_flush(self) -> Callable[[], None]:
        """Queue the engine's new deletions, and return a function that adds the queue to the store's deletion log.

        If that function fails, the deletions stay queued for the next call.
        """
        if deletions := self.engine.pop_pending_deletions():
            self._queued_deletions.append(deletions)
        return self._write_queued_deletions

    def is_up_to_date(self, position: SourcePosition) -> bool:
        """Return whether a checkpoint at `position` would have nothing to write or wipe."""
        needs_wipe = self.erased_below < position.erased_below and time.monotonic() >= self._next_wipe_time
        is_at_position = self.last_manifest is not None and self.last_manifest.position == position
        return self.is_stored and is_at_position and not needs_wipe

    def prepare_checkpoint(self, position: SourcePosition) -> Callable[[], None]:
        """Take a snapshot at `position`, and return a function that stores it while the engine continues.

        The engine pauses to write its dirty users, so flush most of them beforehand to keep the pause short.
        """
        with self.engine.lock:
            pending = PendingCheckpoint.from_engine(self.engine, position)
        self.prepare_deletion_flush()
        self.local_store.checkpoint_row_id = pending.snapshot.last_row_id
        return functools.partial(self._write_checkpoint, pending)

    def save_checkpoint(self, position: SourcePosition) -> None:
        """Take and store a checkpoint at `position` on this thread, unless the last one is up to date."""
        if not self.is_up_to_date(position):
            write_checkpoint = self.prepare_checkpoint(position)
            write_checkpoint()

    def close(self) -> None:
        """Wipe the local file if necessary, and close it durably."""
        with contextlib.suppress(UserStoreError):  # The next process that opens the file retries the wipe.
            self._wipe_local_store()
        self.local_store.close_durably()

    def _write_checkpoint(self, pending: PendingCheckpoint) -> None:
        """Store `pending`. The order of these steps keeps a restorable checkpoint after a crash at any point."""
        previous_manifest = self.last_manifest
        self._write_queued_deletions()  # A replay from this checkpoint will not include their forget messages.
        manifest = self._write_files(pending, previous_manifest)
        manifest = self._commit_manifest(manifest)

        # Only now may the data of the previous checkpoint be deleted.
        self.local_store.update_metadata(min_checkpoint_row_id=manifest.checkpoint_row_id)
        self.last_manifest = manifest
        self.is_stored = True
        self.local_store.compact_to(manifest.checkpoint_row_id)
        previous_segments = previous_manifest.segments if previous_manifest else ()
        segments.delete_stale_entries(self.local_store, previous_segments, manifest.segments)
        self.store.delete_expired_files(manifest.position.partition, manifest.position.erased_below)
        if time.monotonic() >= self._next_wipe_time:
            self._wipe_local_store()

    def _write_files(self, pending: PendingCheckpoint, previous_manifest: Manifest | None) -> Manifest:
        """Store the segments and the shared state of `pending`, and return its uncommitted manifest."""
        previous_row_id = previous_manifest.checkpoint_row_id if previous_manifest else 0
        last_row_id = pending.snapshot.last_row_id
        changes = self.local_store.find_row_changes(previous_row_id, last_row_id)
        self._delete_rows_of_failed_checkpoints(changes, previous_row_id, last_row_id)
        lost_files = self._find_lost_files(previous_manifest) if previous_manifest else ()
        write_file = functools.partial(self.store.write_file, pending.position.partition)
        manifest = pending.write_files(write_file, changes, previous_manifest, lost_files)
        live_row_count = sum(segment.row_count - segment.dead_row_count for segment in manifest.segments)
        if live_row_count != manifest.user_count:
            self.local_store.verify_file()  # A corrupt page can hide rows from a scan without an error.
        return msgspec.structs.replace(manifest, writer_id=self.local_store.metadata.writer_id)

    def _commit_manifest(self, manifest: Manifest) -> Manifest:
        """Commit `manifest`, and return the manifest that is now the latest."""
        position = manifest.position
        highest_offset = max((entry.offset for entry in self.store.list_checkpoints(position.partition)), default=0)
        if position.erased_below > highest_offset:
            # Every earlier checkpoint contains a forgotten user and will be deleted, so store a second as the fallback.
            self.store.commit_manifest(manifest)
            manifest = self.store.duplicate_files(manifest)
        self.store.commit_manifest(manifest)
        if self.store.find_missing_files(manifest):
            raise StoreError(f"another worker removed files of this checkpoint from {self.store.url}")
        return manifest

    def _delete_rows_of_failed_checkpoints(self, changes: RowChanges, previous_row_id: int, last_row_id: int) -> None:
        """Delete the superseded rows that failed checkpoints made immutable, which would otherwise accumulate."""
        superseded_row_ids = changes.superseded_row_ids - changes.erased_row_ids
        if row_ids := [row_id for row_id in superseded_row_ids if row_id > previous_row_id]:
            # A checkpoint that reported a failure may still be in the store. The file can no longer roll back to it.
            self.local_store.update_metadata(min_checkpoint_row_id=last_row_id)
            self.local_store.delete_rows(row_ids)

    def _find_lost_files(self, manifest: Manifest) -> set[str]:
        """Return the names of the files of `manifest` to write again from the local file.

        Checkpoints share segments, so each one also verifies the content of one segment, chosen at random.
        """
        file_names = self.store.find_missing_files(manifest)
        if manifest.segments:
            file = random.choice(manifest.segments).file
            if file.name not in file_names and not self.store.is_intact(manifest.position.partition, file):
                logger.warning("%s in %s is damaged, and is rewritten from the local file", file.name, self.store.url)
                file_names.add(file.name)
        return file_names

    def _write_queued_deletions(self) -> None:
        with self._deletion_write_lock:
            while self._queued_deletions:
                self.store.deletions.add(self._queued_deletions[0])
                self._queued_deletions.popleft()

    def _wipe_local_store(self) -> None:
        start_time = time.monotonic()
        self.local_store.wipe_free_space(self.last_manifest.position.erased_below if self.last_manifest else 0)
        end_time = time.monotonic()
        interval_seconds = min((end_time - start_time) * _WIPE_INTERVAL_FACTOR, self._max_wipe_interval_seconds)
        self._next_wipe_time = end_time + interval_seconds
