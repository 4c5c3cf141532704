"""Detection of duplicate deliveries, from a 4-byte fingerprint of each of a user's latest messages.

The fingerprints are a ring buffer of blocks. A full block is sorted, so that it supports binary search and
compresses well.
"""

import numpy as np

from ....models.core.dtypes import Record
from ....models.core.intrinsics import row_view, slice_view
from ....models.core.jit import inline
from ....models.core.ragged_array import RaggedArray, resize_row

_BLOCK_SIZE = 1024
_BLOCK_COUNT = 11
_RING_SIZE = _BLOCK_SIZE * _BLOCK_COUNT
DEDUPLICATION_WINDOW = _BLOCK_SIZE * (_BLOCK_COUNT - 1)
"""The minimum number of a user's latest messages among which a duplicate is detected."""
_MINUTE_CLOCK_STREAK = 256
"""This many consecutive whole-minute timestamps show that a clock has a resolution of one minute."""


@inline
def compute_fingerprint(timestamp: float, item_key: int, device_hash: int, id_hash: int) -> int:
    """Return a 32-bit hash of a message's `item_key`, `device_hash`, and `id_hash` or else `timestamp`.

    An id replaces the timestamp because some producers compute a new timestamp for each retry.
    """
    hash_value = np.uint64(id_hash) if id_hash else np.float64(timestamp).view(np.uint64)
    for component in np.uint64(item_key), np.uint64(device_hash):
        hash_value = (hash_value ^ hash_value >> np.uint64(31)) * np.uint64(0x9E3779B97F4A7C15) + component
    hash_value = (hash_value ^ hash_value >> np.uint64(29)) * np.uint64(0xBF58476D1CE4E5B9)
    return np.uint32(hash_value >> np.uint64(32))  # pyright: ignore[reportReturnType]


@inline
def _contains_fingerprint(ring: np.ndarray, arrival_count: int, fingerprint: int) -> bool:
    """Search the unsorted newest block of `ring` linearly, and each other block by branchless binary search."""
    newest_size = arrival_count % _BLOCK_SIZE
    newest_start = arrival_count % _RING_SIZE - newest_size
    newest_block = slice_view(ring, newest_start, newest_size)
    is_found = False
    for index in range(newest_size):
        is_found |= newest_block[index] == np.uint32(fingerprint)
    for block_start in range(0, len(ring) - _BLOCK_SIZE + 1, _BLOCK_SIZE):
        low = block_start
        stride = _BLOCK_SIZE // 2
        while stride:
            low += stride * (ring[low + stride] <= fingerprint)
            stride >>= 1
        is_found |= (ring[low] == fingerprint) & (block_start != newest_start)
    return is_found


@inline
def _shell_sort(values: np.ndarray) -> None:
    """Sort `values` in place. Numba's own sort allocates memory, which a kernel must not do."""
    for gap in 301, 132, 57, 23, 10, 4, 1:
        for index in range(gap, len(values)):
            value = values[index]
            target_index = index
            while target_index >= gap and values[target_index - gap] > value:
                values[target_index] = values[target_index - gap]
                target_index -= gap
            values[target_index] = value


@inline
def is_duplicate(fingerprints: RaggedArray, user_index: int, user: Record, message: Record, fingerprint: int) -> bool:
    """Return whether `message`, which has `fingerprint`, was already delivered, and store that in `user`.

    On a clock with a resolution of one minute, the items A, B, A in one minute are three events, unless the previous
    message was a duplicate too.
    """
    is_known = (message.id != 0 or message.time <= user.max_raw_timestamp) and _contains_fingerprint(
        row_view(fingerprints, user_index), user.arrival_count, fingerprint
    )
    has_minute_clock = not message.id and user.whole_minute_streak >= min(user.arrival_count, _MINUTE_CLOCK_STREAK)
    is_return_to_item = (
        has_minute_clock
        and message.time == user.last_raw_timestamp
        and fingerprint != user.last_fingerprint
        and not user.was_duplicate
    )
    user.was_duplicate = is_known and not is_return_to_item
    return user.was_duplicate


@inline
def record_arrival(
    fingerprints: RaggedArray, user_index: int, user: Record, timestamp: float, fingerprint: int
) -> None:
    """Add `fingerprint` to the row `user_index` of `fingerprints`, and record the raw `timestamp` in `user`."""
    ring_index = user.arrival_count % _RING_SIZE
    if ring_index >= fingerprints.headers[user_index].size:
        resize_row(fingerprints, user_index, ring_index + 1)
    row_view(fingerprints, user_index)[ring_index] = fingerprint
    user.last_fingerprint = fingerprint
    user.arrival_count += 1
    user.whole_minute_streak = min(user.whole_minute_streak + 1, _MINUTE_CLOCK_STREAK) if timestamp % 60 == 0 else 0
    user.last_raw_timestamp = timestamp
    user.max_raw_timestamp = max(user.max_raw_timestamp, timestamp)
    if user.arrival_count % _BLOCK_SIZE == 0:
        _shell_sort(slice_view(row_view(fingerprints, user_index), ring_index + 1 - _BLOCK_SIZE, _BLOCK_SIZE))
