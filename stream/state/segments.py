"""Segments: the immutable files that hold a checkpoint's users. Each mirrors a range of the user store's row ids.

A checkpoint adds segments for the rows above the previous checkpoint's. It rewrites an older segment only to remove
an erased user, to replace a lost file, to merge a small segment, or when half of the rows are superseded.
"""

import bisect
import collections
import itertools
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence

import msgspec
import numpy as np

from ..engine import RowChanges, StoredRow, UserStore, hash_name, is_record_intact
from .archive import CorruptFileError

SEGMENT_BYTES = 8 * 10**6
_MIN_COMPACTION_BYTES = 65_536
_USER_KEY_DTYPE = np.dtype("<u4")


class FileReference(msgspec.Struct, frozen=True, array_like=True):
    """The name, size in bytes and CRC-32 of a stored file. The order of the fields is stored."""

    name: str
    size: int
    crc: int

    @classmethod
    def from_data(cls, name: str, data: bytes) -> FileReference:
        """Return the reference to a file called `name` whose content is `data`."""
        return cls(name, len(data), zlib.crc32(data))

    def verify(self, data: bytes) -> bytes:
        """Return `data` if it has this size and checksum, and otherwise raise CorruptFileError."""
        if FileReference.from_data(self.name, data) != self:
            raise CorruptFileError(f"{self.name} has the wrong size or checksum")
        return data


class Segment(msgspec.Struct, frozen=True, array_like=True):
    """A manifest's entry for one segment. The order of the fields is stored.

    The file begins with an index, which has a hash of each row's user id. The rows follow, in MessagePack.
    """

    file: FileReference
    last_row_id: int  # the end of its range, which starts after the previous segment's
    row_count: int
    dead_row_count: int = 0  # rows that later rows supersede
    is_verified: bool = False  # False if its writer copied the rows without checking them

    @property
    def index_bytes(self) -> int:
        """The size of the index."""
        return _USER_KEY_DTYPE.itemsize * self.row_count

    @property
    def dead_fraction(self) -> float:
        """The fraction of the rows that are superseded."""
        return self.dead_row_count / self.row_count

    @property
    def live_bytes(self) -> float:
        """An estimate of the file's size without the superseded rows."""
        return self.file.size * (1 - self.dead_fraction)


def decode_segment(segment: Segment, data: bytes) -> list[StoredRow]:
    """Verify `data`, the content of the file of `segment`, and return its rows."""
    encoded_rows = memoryview(segment.file.verify(data))[segment.index_bytes :]
    return msgspec.msgpack.decode(encoded_rows, type=list[StoredRow])


def may_contain_user(index: bytes, user_id: str) -> bool:
    """Return False if the segment with this `index` has no row of `user_id`. True may be a hash collision."""
    return hash_name(user_id) in np.frombuffer(index, _USER_KEY_DTYPE, len(index) // _USER_KEY_DTYPE.itemsize)


def write_segments(
    user_store: UserStore,
    last_row_id: int,
    write_file: Callable[[bytes], FileReference],
    changes: RowChanges,
    previous_segments: Sequence[Segment] = (),
    missing_files: Collection[str] = (),
) -> list[Segment]:
    """Write the files that a new checkpoint needs, and return all of its segments.

    Parameters
    ----------
    user_store, last_row_id
        The source of the rows, and the highest row id to include.
    write_file
        Stores the content of a new file.
    changes
        The effect of the rows that were added since the previous checkpoint.
    previous_segments
        The segments of the previous checkpoint, which are reused where possible.
    missing_files
        The names of the previous checkpoint's files that must be written again.
    """
    added_bytes = 0.0
    if previous_segments:
        added_bytes = user_store.sum_record_bytes(previous_segments[-1].last_row_id, last_row_id)
    updated_segments = _add_dead_row_counts(previous_segments, changes)
    indices_to_write = _select_ranges_to_write(updated_segments, changes, missing_files, added_bytes)

    # Range i has the row ids above boundaries[i] and up to boundaries[i + 1]. The last range has the added rows.
    boundaries = [0, *(segment.last_row_id for segment in previous_segments), last_row_id]
    segments: list[Segment] = []
    for must_write, group in itertools.groupby(range(len(boundaries) - 1), key=indices_to_write.__contains__):
        indices = list(group)
        if must_write:
            rows = user_store.iterate_rows(boundaries[indices[0]], boundaries[indices[-1] + 1])
            live_rows = (row for row in rows if row.row_id not in changes.superseded_row_ids)
            segments += _write_rows(live_rows, write_file)
        else:
            segments += [updated_segments[index] for index in indices]
    return segments


def load_segments(
    user_store: UserStore, segments: Sequence[Segment], read_file: Callable[[str], bytes], last_row_id: int
) -> None:
    """Fill the empty `user_store` from the `segments` of a checkpoint that ends with `last_row_id`.

    `read_file` returns the content of a file, given its name.
    """
    for segment in segments:
        rows = decode_segment(segment, read_file(segment.file.name))
        if not (segment.is_verified or all(is_record_intact(row.record) for row in rows)):
            raise CorruptFileError(f"{segment.file.name} contains a record that fails its checksum")
        user_store.insert_stored_rows(rows)
    user_store.last_row_id = last_row_id
    if any(segment.dead_row_count for segment in segments):
        user_store.compact_rows(0, last_row_id)


def delete_stale_entries(
    user_store: UserStore, previous_segments: Sequence[Segment], current_segments: Sequence[Segment]
) -> None:
    """Stop tracking the superseded rows in `user_store` that none of the `current_segments` contains.

    Those are the rows of the `previous_segments` that have been rewritten, and all later rows.
    """
    current_files = {segment.file.name for segment in current_segments}
    after_row_id = 0
    for segment in previous_segments:
        if segment.file.name not in current_files:
            user_store.delete_stale_entries(after_row_id, segment.last_row_id)
        after_row_id = segment.last_row_id
    user_store.delete_stale_entries(after_row_id)


def _count_rows_by_segment(segments: Sequence[Segment], row_ids: Collection[int]) -> collections.Counter[int]:
    """Count `row_ids` by the index of their segment. Those after the last segment count under `len(segments)`."""
    last_row_ids = [segment.last_row_id for segment in segments]
    return collections.Counter(bisect.bisect_left(last_row_ids, row_id) for row_id in row_ids)


def _add_dead_row_counts(segments: Sequence[Segment], changes: RowChanges) -> list[Segment]:
    superseded_counts = _count_rows_by_segment(segments, changes.superseded_row_ids)
    return [
        msgspec.structs.replace(segment, dead_row_count=segment.dead_row_count + superseded_counts[index])
        for index, segment in enumerate(segments)
    ]


def _select_ranges_to_write(
    segments: Sequence[Segment], changes: RowChanges, missing_files: Collection[str], added_bytes: float
) -> set[int]:
    """Return the indices of the `segments` to rewrite, and `len(segments)`, which stands for the added rows."""
    indices = {len(segments), *_count_rows_by_segment(segments, changes.erased_row_ids)}
    indices.update(index for index, segment in enumerate(segments) if segment.file.name in missing_files)

    # Compaction may write about as much as was added, so that no checkpoint is much larger than its changes.
    budget_bytes = added_bytes + _MIN_COMPACTION_BYTES
    for index, segment in sorted(enumerate(segments), key=lambda entry: -entry[1].dead_fraction):
        if segment.dead_row_count * 2 >= segment.row_count and segment.live_bytes <= budget_bytes:
            indices.add(index)
            budget_bytes -= segment.live_bytes

    # A small segment is merged into its successor if that is being written.
    for index in reversed(range(len(segments))):
        live_bytes = segments[index].live_bytes
        if index not in indices and index + 1 in indices and live_bytes <= min(budget_bytes, SEGMENT_BYTES / 4):
            indices.add(index)
            budget_bytes -= live_bytes
    return indices


def _write_rows(rows: Iterator[StoredRow], write_file: Callable[[bytes], FileReference]) -> Iterator[Segment]:
    """Write `rows` to files of about SEGMENT_BYTES each."""
    while batch := _read_batch(rows):
        index = np.array([hash_name(row.user_id) for row in batch], _USER_KEY_DTYPE).tobytes()
        file = write_file(index + msgspec.msgpack.encode(batch))
        yield Segment(file, last_row_id=batch[-1].row_id, row_count=len(batch), is_verified=True)


def _read_batch(rows: Iterator[StoredRow]) -> list[StoredRow]:
    batch = []
    total_bytes = 0
    for row in rows:
        batch.append(row)
        total_bytes += len(row.record)
        if total_bytes >= SEGMENT_BYTES:
            break
    return batch
