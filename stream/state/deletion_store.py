"""The deletion log of a whole state store. It survives every reset, and applies to all deployments and the trainer."""

import secrets

from ..engine import DeletionLog, Engine
from ..errors import NextappError
from .archive import Archive, CorruptFileError, write_archive
from .blob_store import BlobStore

# A deployment name can't contain a dot, so this directory never collides with a deployment's.
_DIRECTORY = "erasure.ledger"
_FILE_SUFFIX = ".ledger"
_SMALL_FILE_BYTES = 2**20
_MAX_SMALL_FILE_COUNT = 32


class DeletionLogStore:
    """The deletion log in the state store at `url`.

    Files are only added, or merged into a new file, so any number of processes may write concurrently.
    """

    def __init__(self, url: str) -> None:
        self._blob_store = BlobStore(url, _DIRECTORY)

    def read(self) -> DeletionLog:
        """Return the union of all files."""
        while True:
            try:
                return self._read_files(list(self._list_file_sizes()))
            except FileNotFoundError:
                continue  # Another process merged the file after it was listed.

    def read_or_create(self) -> DeletionLog:
        """Return the log. The first caller stores a hash key, so that later writers share it and lookups stay cheap."""
        if not self._list_file_sizes():
            self._write_file(DeletionLog().create_empty_with_same_key())
        return self.read()

    def add(self, deletion_log: DeletionLog) -> None:
        """Store the entries of `deletion_log`, and merge the small files if there are many."""
        self._write_file(deletion_log)
        small_files = [name for name, size in self._list_file_sizes().items() if size < _SMALL_FILE_BYTES]
        if len(small_files) <= _MAX_SMALL_FILE_COUNT:
            return
        try:
            self._write_file(self._read_files(small_files))
        except FileNotFoundError:
            return  # Another process is merging them.
        for name in small_files:
            self._blob_store.remove(name)

    def apply_deletions(self, engine: Engine) -> int:
        """Apply the log to `engine`, whose state is new to its deployment. Return the number of users erased."""
        return engine.apply_deletions(self.read_or_create())

    def _list_file_sizes(self) -> dict[str, int]:
        return {name: size for name, size in self._blob_store.list_file_sizes().items() if name.endswith(_FILE_SUFFIX)}

    def _read_files(self, names: list[str]) -> DeletionLog:
        deletion_log = DeletionLog()
        for name in names:
            try:
                arrays = Archive(self._blob_store.read(name)).read_arrays()
            except CorruptFileError:
                raise NextappError(
                    f"{_DIRECTORY}/{name} in {self._blob_store.url} is damaged, so forgotten users could come back: "
                    "restore it, or remove it and send those forgets again"
                ) from None
            deletion_log.update(DeletionLog.from_stored_arrays(arrays))
        return deletion_log

    def _write_file(self, deletion_log: DeletionLog) -> None:
        name = secrets.token_hex(8) + _FILE_SUFFIX
        self._blob_store.write(name, lambda file: write_archive(file, None, deletion_log.to_stored_arrays()))
