"""Reads standard input incrementally, for `serve --input -`."""

import codecs
import os
import queue
import threading
from collections.abc import Iterator

from ..wire.values import try_parse_json

_CHUNK_BYTES = 1 << 16
_MAX_QUEUED_CHUNKS = 8
_POLL_TIMEOUT_SECONDS = 0.1
_MAX_SAMPLE_BYTES = 1 << 20
_MAX_SAMPLE_LINES = 100


class StdinReader:
    """Reads a file descriptor on a daemon thread, so that an idle pipe cannot block shutdown.

    Parameters
    ----------
    file_descriptor
        The descriptor to read.
    stop_event
        When it is set, all methods stop waiting for input.

    Attributes
    ----------
    is_at_eof
        Whether the end of the input has been reached.
    """

    def __init__(self, file_descriptor: int, stop_event: threading.Event) -> None:
        self._chunks: queue.Queue[bytes] = queue.Queue(_MAX_QUEUED_CHUNKS)
        self._stop_event = stop_event
        self._buffer = b""
        self.is_at_eof = False
        threading.Thread(target=self._enqueue_chunks, args=(file_descriptor,), daemon=True).start()

    def _enqueue_chunks(self, file_descriptor: int) -> None:
        """Run on the reader thread. An empty chunk signals the end of the input."""
        while chunk := os.read(file_descriptor, _CHUNK_BYTES):
            self._chunks.put(chunk)
        self._chunks.put(b"")

    def _poll_chunk(self) -> bytes:
        """Return the next chunk, or no bytes on timeout or at the end of the input."""
        try:
            chunk = self._chunks.get(timeout=_POLL_TIMEOUT_SECONDS)
        except queue.Empty:
            return b""
        self.is_at_eof = not chunk
        return chunk

    @property
    def _is_open(self) -> bool:
        return not (self.is_at_eof or self._stop_event.is_set())

    def is_message_stream(self) -> bool:
        """Wait for the first line, and return whether the input is JSON Lines in nextapp's native format.

        Such input can be processed as it arrives. Any other format must be read completely, as a dataset.
        """
        while self._is_open and b"\n" not in self._buffer.lstrip() and len(self._buffer) < _MAX_SAMPLE_BYTES:
            self._buffer += self._poll_chunk()
        self._buffer = self._buffer.removeprefix(codecs.BOM_UTF8)

        values = [try_parse_json(line) for line in self._buffer.split(b"\n")[:_MAX_SAMPLE_LINES] if line.strip()]
        objects = [value for value in values if isinstance(value, dict)]
        if not objects:
            return not values or self._buffer.lstrip().startswith(b'{"')
        if self._buffer.lstrip().startswith(b"["):
            return False
        return any({"user", "ts"} <= fields.keys() or fields.get("type") in ("forget", "model") for fields in objects)

    def read_remaining(self) -> bytes:
        """Return all unconsumed input, up to its end or until the stop event is set."""
        chunks = [self._buffer]
        while self._is_open:
            chunks.append(self._poll_chunk())
        return b"".join(chunks)

    def iter_line_batches(self, max_line_bytes: int) -> Iterator[list[bytes]]:
        """Yield lists of complete lines as they arrive, and empty lists while the input is idle.

        An incomplete line is truncated to `max_line_bytes` + 1 bytes. This bounds memory, and leaves the line long
        enough for the caller to reject it.
        """
        while True:
            *complete_lines, partial_line = self._buffer.split(b"\n")
            yield [*complete_lines, partial_line] if self.is_at_eof else complete_lines
            if not self._is_open:
                return
            self._buffer = partial_line[: max_line_bytes + 1] + self._poll_chunk()
