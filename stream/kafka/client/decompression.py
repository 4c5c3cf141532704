"""Reading the fields of a compressed record batch as a stream, in bounded memory."""

# The stubs that pyright ships are for kafka-python 2.
# pyright: reportAttributeAccessIssue=false

import gzip
import io
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import lz4.frame
import zstandard
from kafka.codec import snappy_decode
from kafka.record.util import decode_varint

from .protocols import MAX_POLL_BYTES

CHUNK_BYTES = 65_536
"""The read buffer's size, and the length of the prefix that is retained of an oversized key or value."""


class Codec(NamedTuple):
    """A compression codec's highest possible ratio, and a function that opens its compressed data as a file."""

    max_compression_ratio: int
    open_stream: Callable[[io.BytesIO], Any]


def _open_snappy(compressed: io.BytesIO) -> io.BytesIO:
    # Snappy cannot be streamed, but its compression ratio is low.
    return io.BytesIO(snappy_decode(compressed.read()))


def _open_zstd(compressed: io.BytesIO) -> Any:
    return zstandard.ZstdDecompressor().stream_reader(compressed, read_across_frames=True)


CODECS = {
    1: Codec(1032, gzip.open),
    2: Codec(22, _open_snappy),
    3: Codec(255, lz4.frame.open),
    4: Codec(32_768, _open_zstd),
}
"""The codecs, by the compression type in a batch's attributes."""


class TruncatedBytes(bytes):
    """The `prefix` of a key or value that exceeds `MAX_POLL_BYTES`.

    `len` returns `original_size`, so the record is rejected and reported with its real size.
    """

    original_size: int

    def __new__(cls, prefix: bytes, original_size: int) -> Self:
        instance = super().__new__(cls, prefix)
        instance.original_size = original_size
        return instance

    def __len__(self) -> int:
        return self.original_size


def read_encoded_varint(stream: io.BufferedReader) -> bytes:
    """Return the bytes of the next varint in `stream`."""
    encoded = stream.read(1)
    while encoded[-1] & 0x80:
        encoded += bytes([stream.read(1)[0]])  # The index raises at the end of the stream, which ends the loop.
    return encoded


def read_varint(stream: io.BufferedReader) -> int:
    """Return the value of the next varint in `stream`."""
    return decode_varint(read_encoded_varint(stream))[0]


def skip_bytes(stream: io.BufferedReader, byte_count: int) -> None:
    """Discard up to `byte_count` bytes of `stream`, one chunk at a time."""
    while byte_count > 0 and (chunk := stream.read(min(byte_count, CHUNK_BYTES))):
        byte_count -= len(chunk)


def read_key_or_value(stream: io.BufferedReader) -> bytes | None:
    """Return the next length-prefixed field of `stream`: None if it is null, and truncated if it is oversized."""
    size = read_varint(stream)
    if size < 0:
        return None
    if size <= MAX_POLL_BYTES:
        return stream.read(size)
    prefix = stream.read(CHUNK_BYTES)
    skip_bytes(stream, size - CHUNK_BYTES)
    return TruncatedBytes(prefix, size)
