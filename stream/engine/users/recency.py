"""The LRU order and dirty flags of the user cache's rows, in an array so that a batch is one vectorized update."""

import numpy as np

from ....models.core.dtypes import grow_array

_CANDIDATE_DIVISOR = 8  # Each scan selects this part of the active rows as future eviction candidates.


class RecencyTracker:
    """Tracks when each row was last used, and whether it has changed since it was written. Row 0 is never selected.

    Attributes
    ----------
    clock
        A logical time. To record a use, increment it and assign it to the used rows of `access_times`.
    access_times
        By row index, the time of the last use: positive if the row is dirty, negated if clean, and 0 if it is free.
    """

    def __init__(self) -> None:
        self.clock = 0
        self.access_times = np.zeros(1, np.int64)
        self._candidates = np.zeros(0, np.int64)
        self._scan_time = 0

    @property
    def capacity(self) -> int:
        """The number of rows, including free ones."""
        return len(self.access_times)

    def reserve_capacity(self, row_count: int) -> None:
        """Grow to at least `row_count` rows."""
        self.access_times = grow_array(self.access_times, row_count)

    def release_rows(self, row_indices: np.ndarray) -> None:
        """Mark `row_indices` as free."""
        self.access_times[row_indices] = 0

    def mark_clean(self, row_indices: np.ndarray) -> None:
        """Mark `row_indices`, which must be dirty, as written."""
        self.access_times[row_indices] *= -1

    def select_dirty_rows(self, row_indices: np.ndarray) -> np.ndarray:
        """Return the dirty rows among `row_indices`."""
        return row_indices[self.access_times[row_indices] > 0]

    def count_dirty_rows(self) -> int:
        """Return the number of dirty rows."""
        return int(np.count_nonzero(self.access_times[1:] > 0))

    def find_oldest_dirty_rows(self, max_count: int) -> np.ndarray:
        """Return up to `max_count` dirty rows, the least recently used first."""
        return self._find_oldest_rows(self.access_times > 0, max_count)

    def pop_oldest_rows(self, max_count: int, active_count: int) -> np.ndarray:
        """Return between 1 and `max_count` least recently used rows. `active_count`, the rows in use, can't be 0.

        A scan reads all rows, so it selects candidates for many calls. Those used since the scan are skipped.
        """
        while True:
            row_indices = self._candidates[:max_count]
            self._candidates = self._candidates[max_count:]
            access_times = np.abs(self.access_times[row_indices])
            row_indices = row_indices[(access_times > 0) & (access_times <= self._scan_time)]
            if len(row_indices):
                return row_indices
            if not len(self._candidates):
                candidate_count = max_count + active_count // _CANDIDATE_DIVISOR
                self._candidates = self._find_oldest_rows(self.access_times != 0, candidate_count)
                self._scan_time = self.clock

    def _find_oldest_rows(self, mask: np.ndarray, max_count: int) -> np.ndarray:
        row_indices = np.flatnonzero(mask[1:]) + 1
        if len(row_indices) > max_count:
            row_indices = row_indices[np.argpartition(np.abs(self.access_times[row_indices]), max_count)[:max_count]]
        return row_indices[np.argsort(np.abs(self.access_times[row_indices]), kind="stable")]
