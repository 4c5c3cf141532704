"""The file format of a `SharedSnapshot`: a zstd-compressed archive."""

import io

import zstandard

from ..engine import SharedSnapshot, SharedSnapshotHeader
from .archive import Archive, write_archive

_COMPRESSION_LEVEL = 1


def encode_shared_snapshot(snapshot: SharedSnapshot) -> bytes:
    """Return the content of the file that stores `snapshot`."""
    buffer = io.BytesIO()
    write_archive(buffer, snapshot.header, snapshot.arrays)
    return zstandard.compress(buffer.getbuffer(), _COMPRESSION_LEVEL)


def decode_shared_snapshot(data: bytes) -> SharedSnapshot:
    """Return the snapshot that `encode_shared_snapshot` stored in `data`."""
    archive = Archive(zstandard.decompress(data))
    return SharedSnapshot(archive.read_header(SharedSnapshotHeader), archive.read_arrays())
