"""The deletion log: for each forgotten user, a keyed hash of their id and the cutoff timestamp of the deletion."""

import hashlib
import secrets
from collections.abc import Mapping, Sequence
from typing import Self

import numpy as np

from ....models.core.dtypes import stored_record
from ....models.core.state_schema import from_stored_records
from ....models.core.stored_names import StoredNameError, to_stored_records
from ...errors import NextappError

_ENTRY_DTYPE = stored_record(hash=("hash", "u8"), cutoff=("cutoff", "f8"))
_MAX_BUFFERED_ENTRIES = 4096
_KEY_BYTES = 16


class DeletionLog:
    """A set of deletions, as `tables` of entries sorted by hash, one for each hash key.

    Logs that were created independently have different keys, and a merged log has them all. New entries are hashed
    with the primary key, which is the one that sorts first.
    """

    def __init__(self, tables: Mapping[str, np.ndarray] | None = None) -> None:
        self._tables = dict(tables or {})
        self._hash_columns: dict[str, np.ndarray] = {}  # contiguous copies, for binary search
        self._buffered_cutoffs: dict[int, float] = {}  # entries not yet merged into the primary table, by hash

    @classmethod
    def from_stored_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        """Create a log from `arrays`, the output of `to_stored_arrays`."""
        try:
            tables = {
                key: from_stored_records(array, _ENTRY_DTYPE, "the deletion log") for key, array in arrays.items()
            }
        except StoredNameError as error:
            raise NextappError(str(error)) from None
        return cls(tables)

    def to_stored_arrays(self) -> dict[str, np.ndarray]:
        """Return the tables by key, with stored field names."""
        return {key: to_stored_records(table) for key, table in self.get_tables().items()}

    def __bool__(self) -> bool:
        return bool(self._buffered_cutoffs) or any(map(len, self._tables.values()))

    def get_tables(self) -> dict[str, np.ndarray]:
        """Return the tables by key. They are never modified in place."""
        self._flush_buffer()
        return dict(self._tables)

    def create_empty_with_same_key(self) -> Self:
        """Return an empty log with the same primary key."""
        return type(self)({self._get_primary_key(): np.zeros(0, _ENTRY_DTYPE)})

    def add(self, user_id: str, cutoff: float) -> None:
        """Record the deletion of `user_id` up to the timestamp `cutoff`. Of several cutoffs, the latest applies."""
        (user_hash,) = _hash_user_ids([user_id], self._get_primary_key())
        self._buffered_cutoffs[user_hash] = max(self._buffered_cutoffs.get(user_hash, 0.0), cutoff)
        if len(self._buffered_cutoffs) >= _MAX_BUFFERED_ENTRIES:
            self._flush_buffer()

    def update(self, other: DeletionLog) -> None:
        """Add all keys and entries of `other`."""
        self._flush_buffer()  # The buffer is hashed with the current primary key, which `other` may displace.
        for key, table in other.get_tables().items():
            self._merge_entries(key, table)

    def get_cutoffs(self, user_ids: Sequence[str]) -> np.ndarray:
        """Return the cutoff of each of the `user_ids`, or 0 for a user who has never been forgotten."""
        cutoffs = np.zeros(len(user_ids))
        for key, table in self._tables.items():
            buffered_cutoffs = self._buffered_cutoffs if key == self._get_primary_key() else {}
            if not (buffered_cutoffs or len(table)):
                continue
            user_hashes = _hash_user_ids(user_ids, key)
            if buffered_cutoffs:
                cutoffs = np.maximum(cutoffs, [buffered_cutoffs.get(user_hash, 0.0) for user_hash in user_hashes])
            if len(table):
                cutoffs = np.maximum(cutoffs, self._search_table(key, np.array(user_hashes, np.uint64)))
        return cutoffs

    def _get_primary_key(self) -> str:
        """Return the key for new entries. A log without any gets a random one."""
        if not self._tables:
            self._tables[secrets.token_hex(_KEY_BYTES)] = np.zeros(0, _ENTRY_DTYPE)
        return min(self._tables)

    def _search_table(self, key: str, user_hashes: np.ndarray) -> np.ndarray:
        """Return the cutoff of each of the `user_hashes` in the non-empty table of `key`, or 0 if it is absent."""
        table = self._tables[key]
        if key not in self._hash_columns:
            self._hash_columns[key] = table["hash"].copy()
        entries = table[self._hash_columns[key].searchsorted(user_hashes).clip(max=len(table) - 1)]
        return np.where(entries["hash"] == user_hashes, entries["cutoff"], 0.0)

    def _flush_buffer(self) -> None:
        if self._buffered_cutoffs:
            self._merge_entries(self._get_primary_key(), np.array(list(self._buffered_cutoffs.items()), _ENTRY_DTYPE))
            self._buffered_cutoffs = {}

    def _merge_entries(self, key: str, new_entries: np.ndarray) -> None:
        """Merge `new_entries` into the table of `key`, keeping the latest cutoff of each hash."""
        old_entries = self._tables.get(key, new_entries[:0])
        entries = np.concatenate((old_entries, new_entries), dtype=_ENTRY_DTYPE)
        entries = entries[np.lexsort((entries["cutoff"], entries["hash"]))]
        is_latest = np.ones(len(entries), bool)
        is_latest[:-1] = entries["hash"][:-1] != entries["hash"][1:]
        self._tables[key] = entries[is_latest]
        self._hash_columns.pop(key, None)


def _hash_user_ids(user_ids: Sequence[str], key: str) -> list[int]:
    prefix = key.encode()
    return [int.from_bytes(hashlib.blake2b(prefix + user_id.encode(), digest_size=8).digest()) for user_id in user_ids]
