"""The lifecycle of a worker's local user databases, and the rules for reusing one instead of downloading segments.

Writes are not flushed to the disk. So a file that was not closed cleanly is valid only until the machine reboots.
"""

import contextlib
import hashlib
import logging
import os
import secrets
from collections.abc import Callable
from pathlib import Path

import msgspec
import platformdirs

from ..engine import CorruptDiskError, UserStore, UserStoreError
from . import segments
from .checkpoint import Checkpoint, Manifest
from .checkpoint_store import CheckpointStore

# How long to wait for a worker on the same machine to release the file of a revoked partition.
_HANDOVER_TIMEOUT_SECONDS = 2.0
logger = logging.getLogger(__name__)


class LocalStoreMetadata(msgspec.Struct, frozen=True):
    """The metadata document of a local file.

    Attributes
    ----------
    writer_id
        A random id that is chosen when the file is opened for writing, and copied into each manifest written from it.
    base_checkpoint
        The name of the checkpoint that the file contained at that time.
    min_checkpoint_row_id
        The lowest `Manifest.checkpoint_row_id` to which the file can still be rolled back.
    compacted_row_id
        The rows that were superseded up to this row id have been deleted.
    wiped_below_offset
        No trace remains of the users who were forgotten below this offset.
    boot_id
        The machine's boot id. It is empty once the file has been flushed and closed.
    """

    writer_id: str = msgspec.field(name="writer", default="")
    base_checkpoint: str = msgspec.field(name="base", default="")
    min_checkpoint_row_id: int = msgspec.field(name="lowest_mark", default=0)
    compacted_row_id: int = msgspec.field(name="collected", default=0)
    wiped_below_offset: int = msgspec.field(name="scrubbed_below", default=0)
    boot_id: str = msgspec.field(name="boot", default="")

    def can_restore(self, manifest: Manifest) -> bool:
        """Return whether the file can be rolled back to the checkpoint of `manifest`."""
        is_writer = bool(self.writer_id) and manifest.writer_id == self.writer_id
        return (
            (is_writer or manifest.name == self.base_checkpoint)
            and self.min_checkpoint_row_id <= manifest.checkpoint_row_id
            and self.boot_id in ("", _get_boot_id())
        )


class LocalStore(UserStore):
    """A user store in the file `path`, with the `metadata` that relates it to checkpoints.

    The file is locked until it is closed. The constructor waits up to `lock_timeout_seconds` for that lock.
    """

    def __init__(self, path: Path, lock_timeout_seconds: float = 0.0) -> None:
        super().__init__(str(path), lock_timeout_seconds)
        try:
            self.metadata = self._read_metadata()
        except UserStoreError:
            self.close()
            raise

    def _read_metadata(self) -> LocalStoreMetadata:
        document = self.read_metadata_json()
        if document is None:
            return LocalStoreMetadata()
        try:
            return msgspec.json.decode(document, type=LocalStoreMetadata)
        except msgspec.DecodeError, UnicodeDecodeError, TypeError:
            raise self.mark_corrupt("its metadata is not valid JSON") from None

    def update_metadata(self, *, synchronous: bool = False, **changes: object) -> None:
        """Apply `changes` to the fields of `metadata`. With `synchronous`, flush the file to the disk."""
        metadata = msgspec.structs.replace(self.metadata, **changes)
        self.write_metadata_json(msgspec.json.encode(metadata), synchronous=synchronous)
        self.metadata = metadata

    def roll_back_to(self, manifest: Manifest | None) -> None:
        """Start writing from the checkpoint of `manifest`, which the file must contain, or with None from no rows."""
        self.update_metadata(
            synchronous=True,
            writer_id=secrets.token_hex(8),
            base_checkpoint=manifest.name if manifest else "",
            boot_id=_get_boot_id(),
        )
        self.truncate_rows(manifest.checkpoint_row_id if manifest else 0)

    def compact_to(self, checkpoint_row_id: int) -> None:
        """Delete the rows that the stored checkpoint ending with `checkpoint_row_id` no longer needs."""
        self.compact_rows(self.metadata.compacted_row_id, checkpoint_row_id)
        self.update_metadata(compacted_row_id=checkpoint_row_id)

    def wipe_free_space(self, erased_below: int) -> None:
        """Remove the remnants of the users forgotten below the offset `erased_below`, unless that has been done."""
        if erased_below > self.metadata.wiped_below_offset:
            self.zero_free_space()
            self.update_metadata(wiped_below_offset=erased_below)

    def close(self) -> None:
        """Close the file without flushing it. A corrupt file is deleted, so that the next restore downloads."""
        if self.corruption:
            # On a read-only file system, the error is reported when the replacement file is created.
            with contextlib.suppress(OSError):
                self._delete_files()
        super().close()

    def close_durably(self) -> None:
        """Flush and close the file, so that it remains valid after a reboot."""
        with contextlib.suppress(UserStoreError):
            self.update_metadata(synchronous=True)  # The rows must reach the disk before the metadata that says so.
            self.update_metadata(synchronous=True, boot_id="")
        self.close()

    def remove(self) -> None:
        """Delete and close the file."""
        self._delete_files()
        self.close()

    def _delete_files(self) -> None:
        Path(self.path).unlink(missing_ok=True)
        Path(f"{self.path}-journal").unlink(missing_ok=True)


class LocalStoreDirectory:
    """The directory of the local files of the deployment in `store`. Workers on one machine may share it.

    It is under `disk_directory`, the value of `--disk`. By default, it is inside `store` if that is local, and
    otherwise in the user's cache directory.
    """

    def __init__(self, store: CheckpointStore, disk_directory: str = "") -> None:
        if disk_directory or not store.local_root:
            root = disk_directory or platformdirs.user_cache_path("nextapp") / "users"
            store_digest = hashlib.sha256(str(store.local_root or store.url).encode()).hexdigest()[:12]
            self.path = Path(root, store_digest, store.deployment)
        else:
            # A deployment name can't contain a dot, so this directory never collides with a deployment's.
            self.path = store.local_root / "local.users" / store.deployment

    def list_partitions(self) -> set[int]:
        """Return the partitions that have a local file."""
        return {int(path.name.split("-")[1]) for path in self.path.glob("partition-*-*.db")}

    def select_store(
        self, partition_id: int, is_usable: Callable[[LocalStoreMetadata], bool], lock_timeout_seconds: float = 0.0
    ) -> LocalStore | None:
        """Open the first file of `partition_id` whose metadata satisfies `is_usable`, and delete its other files.

        A file that is still locked after `lock_timeout_seconds` is skipped.
        """
        selected_store = None
        for path in sorted(self.path.glob(f"partition-{partition_id}-*.db")):
            try:
                if not path.stat().st_size:
                    continue  # Another process is creating it.
                local_store = LocalStore(path, lock_timeout_seconds)
            except CorruptDiskError as error:
                logger.warning("%s", error)
                continue
            except FileNotFoundError, UserStoreError:
                continue
            if selected_store is None and is_usable(local_store.metadata):
                selected_store = local_store
            else:
                local_store.remove()
        return selected_store

    def open_matching_store(self, manifest: Manifest) -> LocalStore | None:
        """Open a file that contains the checkpoint of `manifest`, and delete the partition's other unlocked files."""
        return self.select_store(
            manifest.position.partition, lambda metadata: metadata.can_restore(manifest), _HANDOVER_TIMEOUT_SECONDS
        )

    def create_store(self, partition_id: int) -> LocalStore:
        """Create an empty file for `partition_id` that only its owner can read."""
        path = self.path / f"partition-{partition_id}-{secrets.token_hex(4)}.db"
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o600))
        except OSError as error:
            raise UserStoreError(f"can't keep users in {self.path} (see --disk): {error.strerror}") from None
        return LocalStore(path)

    def restore_store(self, checkpoint: Checkpoint, *, verify_file: bool) -> LocalStore:
        """Return a store with exactly the users of `checkpoint`: a reused file if possible, or else a download.

        With `verify_file`, a reused file is checked in full.
        """
        return self._reuse_store(checkpoint.manifest, verify_file) or self._download_store(checkpoint)

    def delete_stores(self, partition_id: int) -> None:
        """Delete the files of `partition_id` that are not locked."""
        self.select_store(partition_id, lambda metadata: False)

    def clear(self) -> None:
        """Delete all files that are not locked."""
        for partition_id in self.list_partitions():
            self.delete_stores(partition_id)

    def _reuse_store(self, manifest: Manifest, verify_file: bool) -> LocalStore | None:
        local_store = self.open_matching_store(manifest)
        if local_store is None:
            return None
        try:
            local_store.roll_back_to(manifest)
            local_store.add_checksums({schema.schema_id for schema in manifest.schemas})
            if verify_file:
                local_store.verify_file()
            local_store.update_metadata(min_checkpoint_row_id=manifest.checkpoint_row_id)
            local_store.compact_to(manifest.checkpoint_row_id)
        except CorruptDiskError as error:
            logger.warning("partition %d: %s", manifest.position.partition, error)
            local_store.close()
            return None
        logger.info("partition %d: the local file is current", manifest.position.partition)
        return local_store

    def _download_store(self, checkpoint: Checkpoint) -> LocalStore:
        manifest = checkpoint.manifest
        local_store = self.create_store(manifest.position.partition)
        try:
            segments.load_segments(local_store, manifest.segments, checkpoint.read_file, manifest.checkpoint_row_id)
            local_store.update_metadata(
                min_checkpoint_row_id=manifest.checkpoint_row_id,
                compacted_row_id=manifest.checkpoint_row_id,
                wiped_below_offset=manifest.position.erased_below,
            )
            local_store.roll_back_to(manifest)
        except BaseException:
            local_store.remove()
            raise
        return local_store


def _get_boot_id() -> str:
    """Return the machine's boot id. If it has none, return a random value, which matches no stored id."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text()
    except OSError:
        return secrets.token_hex(8)
