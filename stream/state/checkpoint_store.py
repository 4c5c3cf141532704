"""The repository of one deployment's checkpoints: their file names, listing, fallback order and retention."""

import logging
import re
from collections.abc import Callable
from typing import NamedTuple

import msgspec

from ..errors import NextappError
from .archive import Archive, CorruptFileError
from .blob_store import BlobStore, StoreError
from .checkpoint import Checkpoint, Manifest, create_checkpoint_name
from .deletion_store import DeletionLogStore
from .migrations import MIGRATIONS, migrate_archive
from .segments import FileReference

MAX_RETAINED_CHECKPOINTS = 3
STAGED_SOURCE_PREFIX = "old-"
"""Begins the name of each file in which a repartition stages the shared state of a source partition."""

_MANIFEST_SUFFIX = ".snapshot"
_PATH_PATTERN = re.compile(
    r"partition-(?P<partition>\d+)/(?P<offset>\d+)-(?P<milliseconds>\d+)-[\w-]+\.(snapshot|shared|users)(\.part)?$"
)
logger = logging.getLogger(__name__)


class NoValidCheckpointError(NextappError):
    """A partition has checkpoints, and all of them are corrupt or incomplete."""


class CheckpointFile(NamedTuple):
    """A listed file, with the offset and Unix time of the checkpoint that wrote it."""

    partition: int
    offset: int
    written_at: float
    path: str
    size: int
    is_manifest: bool  # False for a partially written manifest


class CheckpointStore(BlobStore):
    """The checkpoints of `deployment` in the state store at `url`. `deletions` is that state store's deletion log."""

    def __init__(self, url: str, deployment: str) -> None:
        super().__init__(url, deployment)
        self.deployment = deployment
        self.deletions = DeletionLogStore(url)
        self._unredacted_url = url

    def get_staging_store(self) -> CheckpointStore:
        """Return the store for a repartition's intermediate results. The dot keeps its name from any deployment's."""
        return CheckpointStore(self._unredacted_url, f"{self.deployment}.repartition")

    def list_files(self, partition_id: int | None = None) -> list[CheckpointFile]:
        """Return the files of `partition_id`, or of all partitions, by descending offset and then descending time."""
        directory = "" if partition_id is None else _get_directory(partition_id)
        entries = [
            CheckpointFile(
                partition=int(match["partition"]),
                offset=int(match["offset"]),
                written_at=int(match["milliseconds"]) / 1000,
                path=path,
                size=size,
                is_manifest=path.endswith(_MANIFEST_SUFFIX),
            )
            for path, size in self.list_file_sizes(directory).items()
            if (match := _PATH_PATTERN.match(path))
        ]
        return sorted(entries, key=lambda entry: (entry.partition, -entry.offset, -entry.written_at))

    def list_checkpoints(self, partition_id: int | None = None) -> list[CheckpointFile]:
        """Return the manifests among `list_files(partition_id)`."""
        return [entry for entry in self.list_files(partition_id) if entry.is_manifest]

    def list_partitions(self) -> list[int]:
        """Return the partitions that have a checkpoint, in order."""
        return sorted({entry.partition for entry in self.list_checkpoints()})

    def find_missing_files(self, manifest: Manifest) -> set[str]:
        """Return the names of the files of `manifest` that are absent or have the wrong size."""
        partition_id = manifest.position.partition
        sizes = self.list_file_sizes(_get_directory(partition_id))
        return {file.name for file in manifest.files if sizes.get(_get_path(partition_id, file.name)) != file.size}

    def is_intact(self, partition_id: int, file: FileReference) -> bool:
        """Download `file` of `partition_id`, and compare its size and CRC-32."""
        try:
            return FileReference.from_data(file.name, self.read(_get_path(partition_id, file.name))) == file
        except FileNotFoundError:
            return False

    def open_checkpoint(self, entry: CheckpointFile) -> Checkpoint:
        """Open the checkpoint whose manifest is `entry`. An older format is migrated in memory."""
        data = self.read(entry.path)
        try:
            archive = Archive(data)
        except NextappError as error:
            raise NextappError(f"{entry.path} in {self.url} can't be used: {error}") from None
        if archive.format in MIGRATIONS:
            logger.info("%s is in format %d, and is being migrated", entry.path, archive.format)
            archive = migrate_archive(archive)
        return Checkpoint.open(archive, lambda name, end: self.read(_get_path(entry.partition, name), end))

    def apply_to_latest[Result](self, partition_id: int, function: Callable[[Checkpoint], Result]) -> Result | None:
        """Return `function(checkpoint)` for the latest checkpoint of `partition_id`, or None if it has none.

        If a file is corrupt or missing, `function` is called again with the next older checkpoint. If that happens
        with all of them, NoValidCheckpointError is raised.
        """
        entries = self.list_checkpoints(partition_id)
        if not entries:
            return None
        failures = []
        for entry in entries:
            try:
                return function(self.open_checkpoint(entry))
            except (CorruptFileError, FileNotFoundError) as error:
                if entry not in self.list_checkpoints(partition_id):  # A newer checkpoint has replaced it.
                    return self.apply_to_latest(partition_id, function)
                logger.warning("%s is damaged and is skipped (%s)", entry.path, error)
                failures.append(f"{entry.path}: {error}")
        raise NoValidCheckpointError(
            f"every snapshot of partition {partition_id} in {self.url} is damaged ({'; '.join(failures)}). "
            "Restore those files from a backup, or run `nextapp state reset` to start from empty state"
        )

    def open_latest(self, partition_id: int) -> Checkpoint | None:
        """Open the latest checkpoint of `partition_id` whose manifest is readable, or return None if it has none."""
        return self.apply_to_latest(partition_id, lambda checkpoint: checkpoint)

    def read_newest_manifest(self, partition_id: int) -> Manifest | None:
        """Return the latest manifest of `partition_id`, or None if it is absent, corrupt or in an older format."""
        try:
            entries = self.list_checkpoints(partition_id)
            return Archive(self.read(entries[0].path)).read_header(Manifest) if entries else None
        except CorruptFileError, FileNotFoundError:
            return None

    def write_file(self, partition_id: int, name: str, data: bytes) -> None:
        """Store `data` as the file `name` of `partition_id`."""
        self.write(_get_path(partition_id, name), lambda file: file.write(data))

    def commit_manifest(self, manifest: Manifest) -> None:
        """Store `manifest`, which makes its checkpoint visible. Its files must be stored already."""
        self.write(_get_path(manifest.position.partition, manifest.name + _MANIFEST_SUFFIX), manifest.write)

    def duplicate_files(self, manifest: Manifest) -> Manifest:
        """Return an uncommitted copy of `manifest` that has its own `.shared` file. Segments remain common to both."""
        partition_id = manifest.position.partition
        original_file = manifest.shared_file
        name = create_checkpoint_name(manifest.position)
        try:
            data = original_file.verify(self.read(_get_path(partition_id, original_file.name)))
        except (CorruptFileError, FileNotFoundError) as error:
            raise StoreError(f"can't read back {original_file.name} from {self.url}: {error}") from None
        shared_file = FileReference.from_data(f"{name}.shared", data)
        self.write_file(partition_id, shared_file.name, data)
        return msgspec.structs.replace(manifest, name=name, shared_file=shared_file)

    def import_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Replace the checkpoints of its partition with `checkpoint`, which may be from another store."""
        manifest = checkpoint.manifest
        missing_files = self.find_missing_files(manifest)
        for file in manifest.files:
            if file.name in missing_files:
                self.write_file(manifest.position.partition, file.name, file.verify(checkpoint.read_file(file.name)))
        self.commit_manifest(manifest)
        self.delete_other_checkpoints(manifest)

    def delete_other_checkpoints(self, manifest: Manifest) -> None:
        """Delete the partition's other checkpoints, and add a duplicate of `manifest` as the fallback."""
        partition_id = manifest.position.partition
        for entry in self.list_checkpoints(partition_id):
            if entry.path != _get_path(partition_id, manifest.name + _MANIFEST_SUFFIX):
                self.remove(entry.path)
        self.delete_expired_files(partition_id, is_only_writer=True)
        self.commit_manifest(self.duplicate_files(manifest))

    def delete_expired_files(self, partition_id: int, erased_below: int = 0, *, is_only_writer: bool = False) -> None:
        """Delete the checkpoints of `partition_id` beyond MAX_RETAINED_CHECKPOINTS, and all unreferenced files.

        Parameters
        ----------
        erased_below
            Checkpoints with a lower offset contain a forgotten user, and are always deleted.
        is_only_writer
            Whether to also delete the files that are newer than every retained checkpoint. By default they remain,
            because another worker may be about to commit them.
        """
        entries = self.list_files(partition_id)
        manifests = [entry for entry in entries if entry.is_manifest and entry.offset >= erased_below]
        retained = manifests[:MAX_RETAINED_CHECKPOINTS]
        try:
            referenced_paths = {path for entry in retained for path in self._list_referenced_paths(entry)}
        except FileNotFoundError:
            return  # Another worker is deleting expired files.
        latest_position = (retained[0].offset, retained[0].written_at) if retained else (erased_below, 0.0)
        for entry in sorted(entries, key=lambda entry: not entry.is_manifest):
            is_older = (entry.offset, entry.written_at) < latest_position
            if entry.path not in referenced_paths and (is_only_writer or is_older or entry.is_manifest):
                self.remove(entry.path)

    def clear(self) -> bool:
        """Delete all checkpoints and staged files, and return whether there were any.

        Manifests are deleted first, so that an interruption leaves none without its files.
        """
        paths = [
            path
            for path in self.list_file_sizes()
            if _PATH_PATTERN.match(path) or path.startswith(STAGED_SOURCE_PREFIX)
        ]
        for path in sorted(paths, key=lambda path: not path.endswith(_MANIFEST_SUFFIX)):
            self.remove(path)
        return bool(paths)

    def _list_referenced_paths(self, entry: CheckpointFile) -> list[str]:
        """Return the path of the manifest `entry` and, unless it is corrupt, those of its files."""
        try:
            archive = Archive(self.read(entry.path))
            files = archive.read_header(Manifest).files if archive.format > 1 else []  # Format 1 is a single file.
        except CorruptFileError:
            files = []
        return [entry.path, *(_get_path(entry.partition, file.name) for file in files)]


def _get_directory(partition_id: int) -> str:
    return f"partition-{partition_id}"


def _get_path(partition_id: int, file_name: str) -> str:
    return f"{_get_directory(partition_id)}/{file_name}"
