"""Atomic reads and writes of whole files, in a local directory or under any fsspec URL."""

import contextlib
import io
import os
import secrets
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from ..errors import NextappError
from .urls import has_slash_in_password, redact_credentials

_MAX_S3_PUT_BYTES = 5 * 2**30
_WRITE_LOCKS = [threading.RLock() for _ in range(64)]  # striped by path, because writers of a file share its `.part`


class StoreError(NextappError):
    """The state store can't be read or written."""


class BlobStore:
    """The files under `directory` in the state store at `url`. Nothing is cached, and it is thread-safe.

    Attributes
    ----------
    url
        The URL without credentials, for messages and suggested commands.
    local_root
        The root directory of the state store if that is on the local file system, and otherwise None.
    """

    def __init__(self, url: str, directory: str) -> None:
        self.url = redact_credentials(url)
        if has_slash_in_password(url):
            raise StoreError(f"the password in the state store URL {self.url} contains `/`: percent-encode it as %2F")
        with self._convert_errors("open"):
            filesystem, root = fsspec.url_to_fs(url, skip_instance_cache=True)
        self.local_root = Path(root) if isinstance(filesystem, LocalFileSystem) else None
        self._root = f"{root.rstrip('/')}/{directory}".rstrip("/")
        self._filesystem: Any = filesystem
        self._filesystem.dircache.use_listings_cache = False  # Other processes write to the same store.
        self._is_object_store = bool(self._filesystem.async_impl)  # Those are fsspec's asynchronous file systems.
        self._put_options: dict[str, int] = {}
        if "s3" in self._filesystem.protocol:
            # Use one request per file. The parts of an interrupted multipart upload would remain where no erasure
            # finds them, and a download in parts could mix two versions.
            self._put_options = {"chunksize": _MAX_S3_PUT_BYTES}
            self._filesystem.max_concurrency = 1
            self._filesystem.retries = 1  # botocore also retries, and both together would wait for many minutes.

    def check_writable(self) -> None:
        """Write and delete a file, to raise StoreError early if that is not possible."""
        name = f"probe-{secrets.token_hex(4)}"
        self.write(name, lambda file: file.write(b"nextapp"))
        self.remove(name)

    def write(self, name: str, write_content: Callable[[IO[bytes]], Any]) -> None:
        """Atomically create or replace the file `name` with what `write_content(file)` writes.

        Except in an object store, a killed writer may leave the file `NAME.part`.
        """
        path = f"{self._root}/{name}"
        with self._convert_errors("write to"):
            if self.local_root:
                write_atomically(Path(path), write_content)
                return
            buffer = io.BytesIO()
            write_content(buffer)
            if self._is_object_store:
                self._filesystem.pipe_file(path, buffer.getvalue(), **self._put_options)
                return
            with _get_write_lock(path):
                self._filesystem.makedirs(path.rpartition("/")[0], exist_ok=True)
                self._filesystem.pipe_file(f"{path}.part", buffer.getvalue())
                self._filesystem.mv(f"{path}.part", path)

    def read(self, name: str, end: int | None = None) -> bytes:
        """Return the file `name`, or its first `end` bytes. Raises FileNotFoundError if the store lacks the file."""
        # HTTP has no empty range: a client can't request one, and an empty object satisfies no range.
        requested_end = None if end is None else max(end, 1)
        with self._convert_errors("read", propagate_not_found=True):
            try:
                return self._filesystem.cat_file(f"{self._root}/{name}", end=requested_end)[:end]
            except OSError as error:
                if _get_s3_error_code(error) == "InvalidRange":
                    return b""
                raise

    def remove(self, name: str) -> None:
        """Delete the file `name` if it exists."""
        with contextlib.suppress(FileNotFoundError), self._convert_errors("remove from", propagate_not_found=True):
            self._filesystem.rm_file(f"{self._root}/{name}")

    def list_file_sizes(self, directory: str = "") -> dict[str, int]:
        """Return the size in bytes of each file under `directory`, by the name that `read` takes."""
        with self._convert_errors("list"):
            return {
                path[len(self._root) + 1 :]: details["size"]
                for path, details in self._find_files(f"{self._root}/{directory}").items()
                # The web consoles of object stores create keys that end with a slash, to represent directories.
                if details["type"] != "directory" and not path.endswith("/")
            }

    def _find_files(self, path: str) -> dict[str, Any]:
        if self._is_object_store:
            return self._filesystem.find(path, detail=True)
        while True:
            try:
                # By default, fsspec treats a directory that can't be listed as empty.
                return self._filesystem.find(path, detail=True, on_error="raise")
            except FileNotFoundError:
                if not self._filesystem.exists(path):  # Otherwise another worker deleted a file during the listing.
                    return {}

    @contextlib.contextmanager
    def _convert_errors(self, operation: str, *, propagate_not_found: bool = False) -> Iterator[None]:
        """Raise the block's errors as StoreError. With `propagate_not_found`, a missing file is not converted."""
        try:
            yield
        except NextappError:
            raise
        except Exception as error:  # Each file system has its own exception types.
            is_missing_file = isinstance(error, FileNotFoundError) and _get_s3_error_code(error) != "NoSuchBucket"
            if is_missing_file and propagate_not_found:
                raise
            cause = redact_credentials(str(error))
            raise StoreError(f"can't {operation} the state store {self.url}: {cause}") from None


def write_atomically(path: Path, write_content: Callable[[IO[bytes]], Any]) -> None:
    """Create or replace the local file `path` with what `write_content(file)` writes.

    Only its owner can read the file. After a power failure, it is either complete or unchanged.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    partial_path = path.with_name(f"{path.name}.part")
    with _get_write_lock(str(path)):
        try:
            with open(partial_path, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                write_content(file)
                file.flush()
                os.fsync(file.fileno())
            partial_path.replace(path)
        finally:
            partial_path.unlink(missing_ok=True)
    if os.name == "posix":
        directory_descriptor = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(directory_descriptor)
        finally:
            os.close(directory_descriptor)


def _get_write_lock(path: str) -> contextlib.AbstractContextManager[Any]:
    return _WRITE_LOCKS[hash(path) % len(_WRITE_LOCKS)]


def _get_s3_error_code(error: BaseException) -> str | None:
    return getattr(error.__cause__, "response", {}).get("Error", {}).get("Code")
