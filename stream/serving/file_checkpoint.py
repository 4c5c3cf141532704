"""Checkpoints for `serve --input`, which let a later run skip the rows that have already been processed."""

import logging
import time

from msgspec.structs import replace

from ..datasets.dataset import Dataset
from ..engine import Engine, IncompatibleStateError, MessageBatch
from ..errors import NextappError
from ..settings import DeploymentSettings
from ..state.checkpoint import SourcePosition
from ..state.checkpoint_store import CheckpointStore
from ..state.manager import CheckpointManager, create_reset_error
from .batch_processor import BatchProcessor
from .input_fingerprint import InputFingerprint

_PARTITION_ID = 0
_MAX_STORED_FINGERPRINTS = 1000

logger = logging.getLogger(__name__)


class FileInputCheckpointer:
    """Restores `engine` from the state store of `deployment`, and checkpoints it while it processes files.

    Attributes
    ----------
    source_position
        The offset that has been reached, and the row counts and fingerprints of the inputs of earlier runs.
    """

    def __init__(self, deployment: DeploymentSettings, engine: Engine) -> None:
        store = CheckpointStore(deployment.state, deployment.effective_name)
        store.check_writable()
        restored_manager = _restore_engine(store, engine, deployment)
        self._checkpoint_manager = restored_manager or CheckpointManager.create_empty(
            store, _PARTITION_ID, engine, deployment
        )
        manifest = self._checkpoint_manager.last_manifest
        stored_position = manifest.position if manifest else SourcePosition()
        self.source_position = SourcePosition(
            offset=stored_position.offset or 0, erased_below=stored_position.erased_below, inputs=stored_position.inputs
        )
        # Only a deployment that has published nothing yet copies the store's deletion log into its state.
        self._has_unsaved_deletions = False
        if not restored_manager or stored_position.is_unpublished:
            self._has_unsaved_deletions = store.deletions.apply_deletions(engine) > 0
        if restored_manager:
            logger.info("restored %d users from %s", engine.user_count, store.url)
        self._fingerprint: InputFingerprint | None = None
        self._saved_offset = self.source_position.offset
        self._checkpoint_interval_seconds = deployment.checkpoint_interval_seconds
        self._next_checkpoint_time = time.monotonic() + self._checkpoint_interval_seconds

    def skip_processed_rows(self, dataset: Dataset) -> Dataset:
        """Return `dataset` without its longest prefix that an earlier run has processed.

        Only input that is passed to this method is fingerprinted, and so can be skipped by a later run.
        """
        processed_row_count = self._find_processed_row_count(dataset)
        self._fingerprint = InputFingerprint()
        self._fingerprint.add_batches(dataset.slice_rows(0, processed_row_count).iter_batches())
        if processed_row_count:
            logger.info("skipping %d rows that were read before", processed_row_count)
        elif self.source_position.inputs:
            logger.info("no earlier input is a prefix of this one: reading all rows")
        return dataset.slice_rows(processed_row_count, len(dataset))

    def record_batch(self, batch: MessageBatch, processor: BatchProcessor, end_offset: int) -> None:
        """Record that `processor` has processed `batch`, up to `end_offset`, and save a checkpoint if one is due.

        Call this after the batch's predictions have been written.
        """
        if self._fingerprint:
            self._fingerprint.add_batches([batch])
        self.source_position = replace(
            self.source_position, offset=end_offset, erased_below=processor.deletion_end_offset
        )
        flush_deletions = self._checkpoint_manager.prepare_deletion_flush()
        flush_deletions()
        if time.monotonic() >= self._next_checkpoint_time:
            self.save_checkpoint()

    def save_checkpoint(self) -> None:
        """Save a checkpoint, unless the state has not changed since the previous one."""
        manager = self._checkpoint_manager
        if self.source_position.offset != self._saved_offset or self._has_unsaved_deletions:
            inputs = self.source_position.inputs
            if self._fingerprint:
                inputs = (*inputs, (self._fingerprint.row_count, self._fingerprint.hexdigest()))
            manager.save_checkpoint(replace(self.source_position, inputs=inputs[-_MAX_STORED_FINGERPRINTS:]))
        if self._has_unsaved_deletions and manager.last_manifest:
            # The earlier checkpoints still contain the users who were erased by the deletion log.
            manager.store.delete_other_checkpoints(manager.last_manifest)
        self._saved_offset = self.source_position.offset
        self._has_unsaved_deletions = False
        self._next_checkpoint_time = time.monotonic() + self._checkpoint_interval_seconds

    def close(self) -> None:
        """Close the local user store. This saves no checkpoint."""
        self._checkpoint_manager.close()

    def _find_processed_row_count(self, dataset: Dataset) -> int:
        """Return the length of the longest prefix of `dataset` that has a stored fingerprint."""
        prefix_fingerprint = InputFingerprint()
        processed_row_count = 0
        for row_count, stored_digest in sorted(self.source_position.inputs):
            if row_count > len(dataset):
                break
            prefix_fingerprint.add_batches(dataset.slice_rows(prefix_fingerprint.row_count, row_count).iter_batches())
            if prefix_fingerprint.hexdigest() == stored_digest:
                processed_row_count = row_count
        return processed_row_count


def _restore_engine(store: CheckpointStore, engine: Engine, deployment: DeploymentSettings) -> CheckpointManager | None:
    """Restore `engine` from `store`. Returns None if there is no checkpoint."""

    def validate_position(position: SourcePosition) -> None:
        if position.topic_id or position.partitions > 1:
            raise NextappError(f"the state in {store.url} belongs to the topic {position.topic}: give another --state")

    try:
        return CheckpointManager.restore(store, _PARTITION_ID, engine, deployment, validate_position)
    except IncompatibleStateError as error:
        raise create_reset_error(
            f"the state in {store.url} doesn't fit: {error}", store, error.model, "Use the same settings"
        ) from None
