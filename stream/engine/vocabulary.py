"""Maps names to dense integer ids, and to hashes that are the same in every partition."""

import heapq
import struct
import zlib
from collections.abc import Iterable

import numpy as np


def hash_name(name: str) -> int:
    """Return a 31-bit hash of `name` that is never 0."""
    return zlib.crc32(name.encode()) >> 1 or 1


class Vocabulary(dict[str, int]):
    """A mapping from names to ids. Id 0 is the empty string, and means "none".

    Indexing with an unknown name assigns it the lowest released id, or a new one. `get` assigns nothing.

    Parameters
    ----------
    names
        The initial names by id. The attribute `names` has the current ones, with an empty string for a released id.
    """

    def __init__(self, names: Iterable[str] = ("",)) -> None:
        self.names = list(names)
        super().__init__(zip(self.names, range(len(self.names)), strict=True))
        self[""] = 0
        self._free_ids: list[int] = []  # A min-heap.

    def __missing__(self, name: str) -> int:
        if self._free_ids:
            name_id = heapq.heappop(self._free_ids)
            self.names[name_id] = name
        else:
            name_id = len(self.names)
            self.names.append(name)
        self[name] = name_id
        return name_id

    @property
    def name_count(self) -> int:
        """The number of names, excluding the empty string."""
        return len(self) - 1

    def intern_names(self, names: list[str]) -> np.ndarray:
        """Return the ids of `names`, and assign ids to the unknown ones."""
        ids = np.empty(len(names), np.uint32)
        # This is twice as fast as `np.fromiter`.
        struct.pack_into(f"{len(names)}I", ids.data, 0, *map(self.__getitem__, names))
        return ids

    def get_known_ids(self, names: list[str]) -> np.ndarray | None:
        """Return the ids of `names`, or None if any of them is unknown."""
        try:
            return np.frombuffer(bytearray(struct.pack(f"{len(names)}I", *map(self.get, names))), np.uint32)
        except struct.error:
            return None

    def release(self, ids: np.ndarray, *, reuse: bool = True) -> None:
        """Remove the names of `ids`. With `reuse`, the ids can be assigned to other names."""
        for name_id in ids.tolist():
            del self[self.names[name_id]]
            self.names[name_id] = ""
            if reuse:
                heapq.heappush(self._free_ids, name_id)
