"""Stores neural versions and shared-model updates in the state store.

Every deployment that consumes a topic sees its `model` messages, so all deployments share these files:

    ID.weights    the arrays of a neural version or of a shared-model update
    ID.card       the metadata of a neural version, as JSON
    live          the id of each model's live version, as JSON
    paused        whether promotion is paused, as JSON

Each file has a backup, `NAME.backup`, which is a checksummed archive and is read if the file is corrupt.
"""

import contextlib
import functools
import logging
import time
from typing import Any, NamedTuple

import msgspec
import numpy as np

from ..engine import (
    SHARED_UPDATE_PREFIX,
    ModelVersion,
    SharedModelUpdate,
    VersionArtifact,
    VersionMetadata,
    is_shared_update_id,
)
from ..errors import NextappError
from ..state import archive
from ..state.blob_store import BlobStore, StoreError

_DIRECTORY = "neural.versions"  # A deployment's name cannot contain a dot, so this collides with none.
_ARRAYS_SUFFIX = ".weights"
_METADATA_SUFFIX = ".card"
_BACKUP_SUFFIX = ".backup"
_LIVE_VERSIONS_FILE = "live"
_PAUSED_FILE = "paused"
_ITEM_SEQUENCES_ARRAY = "runs"
_FORMAT_VERSION = 1  # The layout of these archives has not changed since state format 1.

_MAX_ROLLBACK_VERSIONS = 20
_MAX_METADATA_FILES = 200
_MAX_CACHED_ARTIFACTS = 4
_LOAD_RETRY_DELAYS_SECONDS = (0.2, 1.0)

logger = logging.getLogger(__name__)


class CorruptJsonError(NextappError):
    """A `.card`, `live` or `paused` file cannot be parsed, and has no intact backup."""


class _Header(NamedTuple):
    """The header of a `.weights` archive. It is stored by position."""

    metadata: VersionMetadata
    items: list[str]


class VersionStore:
    """The versions in the state store at `url`."""

    def __init__(self, url: str) -> None:
        self.blob_store = BlobStore(url, _DIRECTORY)
        self._read_cached_artifact = functools.lru_cache(maxsize=_MAX_CACHED_ARTIFACTS)(self._read_artifact)

    def load_version(self, version_id: str) -> VersionArtifact | None:
        """Return the artifact `version_id`, or log the cause and return None, so that no version stops a worker.

        This is the `VersionLoader` of a worker's engines, which share one cached copy of each artifact.
        """
        try:
            return self._read_artifact_with_retries(version_id)
        except (FileNotFoundError, archive.CorruptFileError, NextappError) as error:
            cause = "it is not in the store" if isinstance(error, FileNotFoundError) else error
            consequence = "the update is skipped" if is_shared_update_id(version_id) else "predictions are degraded"
            logger.error("can't load the version %s, so %s: %s", version_id, consequence, cause)
            return None

    def read_version(self, version_id: str) -> ModelVersion:
        """Read the neural version `version_id`. Raises FileNotFoundError or `CorruptFileError`."""
        header, arrays = self._read_arrays(version_id)
        return ModelVersion(header.metadata, header.items, arrays)

    def read_shared_update(self, version_id: str) -> SharedModelUpdate:
        """Read the shared-model update `version_id`. Raises FileNotFoundError or `CorruptFileError`."""
        header, arrays = self._read_arrays(version_id)
        if _ITEM_SEQUENCES_ARRAY not in arrays:
            file_description = self._describe_file(version_id + _ARRAYS_SUFFIX)
            raise archive.CorruptFileError(f"{file_description} has no array named {_ITEM_SEQUENCES_ARRAY!r}")
        return SharedModelUpdate(version_id, header.metadata.trained, header.items, arrays[_ITEM_SEQUENCES_ARRAY])

    def add_version(self, version: ModelVersion) -> None:
        """Store the metadata of the neural `version`, and its weights if it is promoted. Delete expired metadata."""
        metadata = version.metadata
        if metadata.promoted:
            self._write_arrays(_Header(metadata, version.items), version.arrays)
        self._write_json(metadata.version + _METADATA_SUFFIX, metadata)
        file_sizes = self.blob_store.list_file_sizes()
        for expired_metadata in self.list_version_metadata()[:-_MAX_METADATA_FILES]:
            if expired_metadata.version + _ARRAYS_SUFFIX not in file_sizes:
                self._delete_file(expired_metadata.version + _METADATA_SUFFIX)

    def add_shared_update(self, update: SharedModelUpdate) -> None:
        """Store `update`. It has no `.card` file, so it is not listed with the neural versions."""
        # The stored format gives both types of artifact one header. An update leaves the training fields empty.
        metadata = VersionMetadata(
            version=update.version_id,
            model=SHARED_UPDATE_PREFIX,
            options={},
            trained=update.created_at,
            trained_until=0.0,
            events=len(update.item_sequences),
            items=len(update.items),
            loss=None,
            promoted=True,
        )
        self._write_arrays(_Header(metadata, update.items), {_ITEM_SEQUENCES_ARRAY: update.item_sequences})

    def delete_arrays(self, version_id: str) -> None:
        """Delete the arrays of the artifact `version_id`. The metadata of a neural version remains."""
        self._delete_file(version_id + _ARRAYS_SUFFIX)

    def list_version_metadata(self) -> list[VersionMetadata]:
        """Return the metadata of the neural versions, whether promoted or not, oldest first."""
        file_names = [name for name in self.blob_store.list_file_sizes() if name.endswith(_METADATA_SUFFIX)]
        return sorted(filter(None, map(self._read_metadata, file_names)), key=lambda metadata: metadata.trained)

    def list_retired_versions(self) -> set[str]:
        """Return the ids of the artifacts that only a replay could need: neither live, nor retained for a rollback."""
        file_names = self.blob_store.list_file_sizes()
        stored_ids = {name.removesuffix(_ARRAYS_SUFFIX) for name in file_names if name.endswith(_ARRAYS_SUFFIX)}
        promoted_ids = [metadata.version for metadata in self.list_version_metadata() if metadata.promoted]
        return stored_ids.difference(promoted_ids[-_MAX_ROLLBACK_VERSIONS:], self.get_live_versions().values())

    def get_live_versions(self) -> dict[str, str]:
        """Return the id of the live version, by model name."""
        return self._read_json(_LIVE_VERSIONS_FILE, dict[str, str], default={})

    def set_live_version(self, metadata: VersionMetadata) -> None:
        """Make the version that `metadata` describes the live one of its model."""
        self._write_json(_LIVE_VERSIONS_FILE, self.get_live_versions() | {metadata.model: metadata.version})

    @property
    def is_promotion_paused(self) -> bool:
        """Whether the trainer must not promote new versions, as after a rollback."""
        return self._read_json(_PAUSED_FILE, bool, default=False)

    def set_promotion_paused(self, is_paused: bool) -> None:
        """Pause promotion if `is_paused`, and otherwise resume it."""
        self._write_json(_PAUSED_FILE, is_paused)

    def _read_artifact(self, version_id: str) -> VersionArtifact:
        if is_shared_update_id(version_id):
            return self.read_shared_update(version_id)
        return self.read_version(version_id)

    def _read_artifact_with_retries(self, version_id: str) -> VersionArtifact:
        for delay_seconds in _LOAD_RETRY_DELAYS_SECONDS:
            try:
                return self._read_cached_artifact(version_id)
            except StoreError:
                time.sleep(delay_seconds)
        return self._read_cached_artifact(version_id)

    def _read_arrays(self, version_id: str) -> tuple[_Header, dict[str, np.ndarray]]:
        file_name = version_id + _ARRAYS_SUFFIX
        try:
            return self._read_archive(file_name)
        except archive.CorruptFileError as error:
            with contextlib.suppress(FileNotFoundError, archive.CorruptFileError):
                contents = self._read_archive(file_name + _BACKUP_SUFFIX)
                self._log_backup_use(file_name)
                return contents
            raise archive.CorruptFileError(
                f"{self._describe_file(file_name)} is damaged ({error}) and has no intact backup: "
                "restore it, or wait for the trainer's next version"
            ) from None

    def _read_archive(self, file_name: str) -> tuple[_Header, dict[str, np.ndarray]]:
        reader = archive.Archive(self.blob_store.read(file_name))
        return reader.read_header(_Header), reader.read_arrays()

    def _write_arrays(self, header: _Header, arrays: dict[str, np.ndarray]) -> None:
        primary_name = header.metadata.version + _ARRAYS_SUFFIX
        for file_name in primary_name, primary_name + _BACKUP_SUFFIX:
            self.blob_store.write(file_name, lambda file: archive.write_archive(file, header, arrays, _FORMAT_VERSION))

    def _read_metadata(self, file_name: str) -> VersionMetadata | None:
        try:
            return self._read_json(file_name, VersionMetadata, default=None)
        except CorruptJsonError:
            logger.warning("%s is damaged and is not listed: restore it, or remove it", self._describe_file(file_name))
            return None

    def _read_json(self, file_name: str, value_type: Any, *, default: Any) -> Any:
        """Return `default` if the file is missing. Raises `CorruptJsonError` if it and its backup are unusable."""
        try:
            payload = self.blob_store.read(file_name)
        except FileNotFoundError:
            return default
        backup_payload = self._read_json_backup(file_name)
        # A difference in one byte is corruption. Release 0.2 updates the file but not its backup, so valid JSON with
        # any larger difference is an update.
        if backup_payload is None or not _differ_in_one_byte(payload, backup_payload):
            with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError):
                return msgspec.json.decode(payload, type=value_type)
        if backup_payload is None:
            raise CorruptJsonError(
                f"{self._describe_file(file_name)} is damaged and has no intact backup: restore it, or remove it. "
                "`nextapp versions rollback VERSION` then sets the live version and pauses promotion"
            )
        self._log_backup_use(file_name)
        return msgspec.json.decode(backup_payload, type=value_type)

    def _read_json_backup(self, file_name: str) -> bytes | None:
        try:
            return archive.Archive(self.blob_store.read(file_name + _BACKUP_SUFFIX)).read_header(str).encode()
        except FileNotFoundError, archive.CorruptFileError:
            return None

    def _write_json(self, file_name: str, value: Any) -> None:
        payload = msgspec.json.encode(value)
        self.blob_store.write(
            file_name + _BACKUP_SUFFIX, lambda file: archive.write_archive(file, payload.decode(), {}, _FORMAT_VERSION)
        )
        self.blob_store.write(file_name, lambda file: file.write(payload))

    def _delete_file(self, file_name: str) -> None:
        self.blob_store.remove(file_name + _BACKUP_SUFFIX)
        self.blob_store.remove(file_name)

    def _describe_file(self, file_name: str) -> str:
        return f"{_DIRECTORY}/{file_name} in {self.blob_store.url}"

    def _log_backup_use(self, file_name: str) -> None:
        logger.warning("%s is damaged, so its backup is used", self._describe_file(file_name))


def _differ_in_one_byte(left: bytes, right: bytes) -> bool:
    if len(left) != len(right):
        return False
    return sum(1 for left_byte, right_byte in zip(left, right, strict=True) if left_byte != right_byte) == 1
