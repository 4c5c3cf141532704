"""The write-back cache of a partition's users, and the deletion of users.

Active users have a row in the partition's arrays, within a memory budget. All others are records in the user store.
Whether a user is active changes no result. Loading a user does give new ids to those of their items that the partition
has evicted, but every item eviction unloads all users, so that happens at the same message under any budget.
"""

import contextlib
import functools
import heapq
import itertools
import sys
from collections.abc import Iterator, Sequence

import numpy as np

from ..item_lifecycle import erase_from_shared_state
from ..message_batch import MESSAGE_DTYPE, MessageBatch
from ..sessions.history import MAX_CLOCK_JUMP_SECONDS
from ..sessions.visibility import record_item_holders
from ..state import PartitionState
from ..vocabulary import Vocabulary, hash_name
from .codec import UserCodec
from .deletion_log import DeletionLog
from .recency import RecencyTracker
from .record import DecodedRecord, RecordSchema, decode_record
from .store import UserRow, UserStore

_MAX_FILL_FRACTION = 0.45
"""The fraction of the budget that users' data may fill. The rest is gaps, spare capacity, and users being loaded."""
_MIN_FILL_FRACTION = 1 / 8  # applies when the budget is not much larger than _RESERVED_BYTES
_UNLOAD_TARGET_FRACTION = 15 / 16  # of the fill limit
_RESERVED_BYTES = 5 * 10**6  # the capacity that containers reserve for one batch, however few users there are
_LOAD_BUDGET_DIVISOR = 16  # The users loaded for one batch may take this part of the budget.
_BUDGET_CHECK_INTERVAL_MESSAGES = 256
_WRITE_SLICE_BYTES = 2 * 10**6  # Writing this much takes about ten milliseconds.
_ESTIMATED_NEW_USER_BYTES = 4000
_ESTIMATED_COMPRESSION_RATIO = 4
_MAX_CACHED_CUTOFFS = 50_000
_DELETION_BATCH_SIZE = 4096
_USER_ID_PAGE_SIZE = 512


class _RowIndices(Vocabulary):
    """Maps user ids to row indices, and lists in `new_user_ids` those that a lookup has added."""

    def __init__(self) -> None:
        super().__init__()
        self.new_user_ids: list[str] = []

    def __missing__(self, user_id: str) -> int:
        self.new_user_ids.append(user_id)
        return super().__missing__(user_id)

    def pop_new_user_ids(self) -> list[str]:
        user_ids = self.new_user_ids
        self.new_user_ids = []
        return user_ids


class UserCache:
    """Moves users between the arrays of `state` and the user store, to keep the arrays within `budget_bytes`.

    Attributes
    ----------
    store
        The records of inactive users. An active user's record may be outdated.
    schemas
        The schemas of those records, by id.
    user_count
        The number of users, active or not.
    row_indices
        The row of each active user. Row 0 stands for an unknown user.
    aliases
        The ids that have been merged into each active user who has any.
    deletion_log
        All deletions that the partition knows.
    pending_deletions
        The entries that `forget_user` has added since this was last set to None.
    """

    def __init__(self, state: PartitionState, budget_bytes: int) -> None:
        self.store = UserStore()
        self.schemas: dict[int, RecordSchema] = {}
        self.user_count = 0
        self.row_indices = _RowIndices()
        self.aliases: dict[str, list[str]] = {}
        self.deletion_log = DeletionLog()
        self.pending_deletions: DeletionLog | None = None
        self._state = state
        self._budget_bytes = budget_bytes
        self._recency = RecencyTracker()
        self._messages_since_budget_check = 0
        # Memoizes `deletion_log.get_cutoffs`. Misses are looked up in one vectorized call, which `lru_cache` can't do.
        self._cached_cutoffs: dict[str, float] = {}

    @functools.cached_property
    def codec(self) -> UserCodec:
        """The record codec. It is created on first use, because its schema depends on restored state."""
        codec = UserCodec(self._state)
        self.schemas[codec.schema.schema_id] = codec.schema
        return codec

    # Reading

    def __contains__(self, user_id: str) -> bool:
        return bool(self.row_indices.get(user_id) or self.store.find_record(user_id))

    def read_user(self, user_id: str) -> contextlib.AbstractContextManager[tuple[int, PartitionState]]:
        """Return a context that gives the row index of `user_id`, or 0 if they are unknown, and the state to read.

        An inactive user is loaded for the duration of the block, and leaves no trace.
        """
        if row_index := self.row_indices.get(user_id):
            return contextlib.nullcontext((row_index, self._state))
        if stored_record := self.store.find_record(user_id):
            return self._load_temporarily(user_id, self._decode_record(*stored_record))
        return contextlib.nullcontext((0, self._state))

    def get_records(self, user_ids: Sequence[str]) -> dict[str, tuple[RecordSchema, bytes]]:
        """Return the schema and current record of each of the `user_ids` that exists. It changes nothing."""
        active_rows = {user_id: row_index for user_id in user_ids if (row_index := self.row_indices.get(user_id))}
        inactive_ids = [user_id for user_id in user_ids if user_id not in active_rows]
        records = {}
        for user_id, stored_record in zip(
            inactive_ids, self.store.find_records(inactive_ids, sys.maxsize), strict=True
        ):
            if stored_record:
                schema_id, record = stored_record
                records[user_id] = (self.schemas[schema_id], record)
        if active_rows:
            exported = self.codec.export_users(np.array(list(active_rows.values())), list(active_rows), self.aliases)
            for user_id, record in zip(active_rows, exported, strict=True):
                records[user_id] = (self.codec.schema, record)
        return records

    def iterate_user_ids(self) -> Iterator[str]:
        """Yield every user id, and possibly some erased ones. Users added during the iteration may be omitted."""
        active_ids = set(filter(None, self.row_indices))
        yield from sorted(active_ids)
        previous_id = ""
        while self.store.last_row_id and (user_ids := self.store.list_user_ids_after(previous_id, _USER_ID_PAGE_SIZE)):
            yield from (user_id for user_id in user_ids if user_id not in active_ids)
            previous_id = user_ids[-1]

    def get_least_recent(self, count: int) -> list[str]:
        """Return the `count` users, active or not, whose last events are the oldest."""
        last_seen = self._state.sessions.users["last_seen"][: self._recency.capacity]
        row_indices = np.flatnonzero(last_seen)
        if len(row_indices) > count:
            threshold = np.partition(last_seen[row_indices], count)[count]
            row_indices = row_indices[last_seen[row_indices] <= threshold]
        active_users = sorted(zip(last_seen[row_indices].tolist(), self._get_user_ids(row_indices), strict=True))
        inactive_users = (entry for entry in self.store.iterate_least_recent() if entry[1] not in self.row_indices)
        return [user_id for _, user_id in itertools.islice(heapq.merge(active_users, inactive_users), count)]

    # Loading

    def load_batch(self, batch: MessageBatch, start: int, end: int) -> tuple[np.ndarray, np.ndarray]:
        """Activate the users of `batch[start:end]`, and return each message's row index and item id.

        The arrays cover only a prefix of the range if the budget does not allow all users to be loaded at once.
        """
        if self._messages_since_budget_check >= _BUDGET_CHECK_INTERVAL_MESSAGES:
            self._enforce_budget()
        user_ids = batch.users[start:end]
        row_indices = self.row_indices.intern_names(user_ids)
        if self.row_indices.new_user_ids:
            row_indices, item_ids = self._activate_users(user_ids, row_indices, batch.items[start:end])
        else:
            item_ids = self._state.intern_items(batch.items[start:end])
        recency = self._recency  # Updated inline, because a call would slow down batches of one message.
        recency.clock += 1
        recency.access_times[row_indices] = recency.clock
        self._messages_since_budget_check += len(row_indices)
        return row_indices, item_ids

    def load_user(self, user_id: str) -> bool:
        """Activate `user_id` and mark them dirty. Return False if there is no such user."""
        row_indices, _ = self.load_batch(MessageBatch([user_id], [""], np.zeros(1, MESSAGE_DTYPE)), 0, 1)
        return bool(row_indices[0])

    def load_unsaved_plugin_users(self) -> None:
        """Mark as dirty each user whose record lacks a plugin's data, so that the next flush stores it."""
        for plugin in self._state.plugins.values():
            for user_id in sorted(plugin.unsaved_users):
                self.load_user(user_id)
                plugin.unsaved_users.discard(user_id)

    def _activate_users(
        self, user_ids: list[str], row_indices: np.ndarray, item_names: list[str]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Load or create the users whose rows were just assigned. The arguments have one entry for each message."""
        load_budget_bytes = self._budget_bytes // _LOAD_BUDGET_DIVISOR
        new_ids = self.row_indices.pop_new_user_ids()
        accepted_rows: dict[str, int] = {}
        try:
            max_user_count = load_budget_bytes // _ESTIMATED_NEW_USER_BYTES + 1
            max_record_bytes = load_budget_bytes // _ESTIMATED_COMPRESSION_RATIO
            stored_records = self.store.find_records(new_ids[:max_user_count], max_record_bytes)
            fetched_count = len(stored_records)
            message_count = user_ids.index(new_ids[fetched_count]) if fetched_count < len(new_ids) else len(user_ids)
            records = {
                user_id: self._decode_record(*stored_record)
                for user_id, stored_record in zip(new_ids, stored_records, strict=False)
                if stored_record
            }
            ids_with_events = set(itertools.compress(user_ids[:message_count], item_names))  # A query creates no user.
            accepted_rows = {
                user_id: self.row_indices[user_id]
                for user_id in new_ids[:fetched_count]
                if user_id in records or user_id in ids_with_events
            }
        finally:
            if unused_rows := [self.row_indices[user_id] for user_id in new_ids if user_id not in accepted_rows]:
                self.row_indices.release(np.array(unused_rows))
                row_indices[np.isin(row_indices, unused_rows)] = 0
        self._allocate_rows(accepted_rows)
        self.user_count += len(accepted_rows) - len(records)

        if records:
            self._load_records(records, user_ids, item_names)
            # Loading the whole load budget counts as a full interval, so the next batch checks the budget.
            loaded_bytes = sum(len(record.body) for record in records.values())
            self._messages_since_budget_check += loaded_bytes * _BUDGET_CHECK_INTERVAL_MESSAGES // load_budget_bytes
        return row_indices[:message_count], self._state.intern_items(item_names[:message_count])

    def _load_records(self, records: dict[str, DecodedRecord], user_ids: list[str], item_names: list[str]) -> None:
        """Load `records` into their users' rows, for the batch whose messages have `user_ids` and `item_names`."""
        state = self._state
        record_item_names = list(itertools.chain.from_iterable(record.header.items for record in records.values()))
        item_ids = state.items.get_known_ids(record_item_names)
        if item_ids is None:
            self._intern_evicted_items(records, user_ids, item_names)
            item_ids = state.intern_items(record_item_names)
        row_indices = np.array([self.row_indices[user_id] for user_id in records])
        item_counts = [len(record.header.items) for record in records.values()]
        user_keys = np.repeat(state.sessions.scratch_keys[row_indices], item_counts)
        record_item_holders(state.sessions.item_visibility, item_ids, user_keys)
        self._import_records(row_indices, records, item_ids)

    def _intern_evicted_items(
        self, records: dict[str, DecodedRecord], user_ids: list[str], item_names: list[str]
    ) -> None:
        """Intern each record's items just before its user's first message, so that ids don't depend on batch size."""
        start = 0
        for user_id, record in records.items():
            first_message_index = user_ids.index(user_id, start)
            self._state.intern_items(item_names[start:first_message_index] + record.header.items)
            start = first_message_index

    @contextlib.contextmanager
    def _load_temporarily(self, user_id: str, record: DecodedRecord) -> Iterator[tuple[int, PartitionState]]:
        row_index = self.row_indices[user_id]
        self.row_indices.new_user_ids.clear()
        row_indices = np.array([row_index])
        try:
            self._allocate_rows({user_id: row_index})
            with self._state.assign_temporary_ids(record.header.items) as item_ids:
                self._import_records(row_indices, {user_id: record}, item_ids)
                yield row_index, self._state
        finally:
            self._unload_from_plugins([user_id])
            self._release_rows(row_indices)

    def _decode_record(self, schema_id: int, record: bytes) -> DecodedRecord:
        return decode_record(self.schemas[schema_id], record, self._state.item_overrides)

    def _import_records(self, row_indices: np.ndarray, records: dict[str, DecodedRecord], item_ids: np.ndarray) -> None:
        self.aliases |= {user_id: record.header.aliases for user_id, record in records.items() if record.header.aliases}
        self.codec.import_users(row_indices, list(records), list(records.values()), item_ids)

    def _allocate_rows(self, rows_by_user_id: dict[str, int]) -> None:
        row_count = len(self.row_indices.names)
        self._state.reserve_capacity(row_count)
        self._recency.reserve_capacity(row_count)
        self._state.sessions.scratch_keys[list(rows_by_user_id.values())] = list(map(hash_name, rows_by_user_id))

    def _get_user_ids(self, row_indices: np.ndarray) -> list[str]:
        return [self.row_indices.names[row_index] for row_index in row_indices.tolist()]

    # Flushing and unloading

    def set_memory_budget(self, budget_bytes: int) -> None:
        """Set the budget to `budget_bytes`. If that lowers it below the arrays' capacity, all users are unloaded."""
        must_shrink = budget_bytes < self._budget_bytes and self._state.get_allocated_user_bytes() > budget_bytes
        self._budget_bytes = budget_bytes
        if must_shrink:
            self.unload_all()

    def flush_dirty_users(self, min_user_count: int | None = None) -> bool:
        """Write dirty users to the store, the least recently used first, and return whether none is left.

        With `min_user_count`, write only one slice, or that many users if a slice has fewer.
        """
        active_count = self.row_indices.name_count
        slice_size = max(_WRITE_SLICE_BYTES * active_count // max(self._get_used_bytes(), 1), 1)
        dirty_count = self._recency.count_dirty_rows()
        max_user_count = dirty_count if min_user_count is None else max(min_user_count, slice_size)
        row_indices = self._recency.find_oldest_dirty_rows(max_user_count)
        for start in range(0, len(row_indices), slice_size):
            self._write_rows(row_indices[start : start + slice_size])
        return len(row_indices) == dirty_count

    def unload_users(self, user_ids: Sequence[str]) -> None:
        """Move those of the `user_ids` that are active to the store."""
        row_indices = [row_index for user_id in dict.fromkeys(user_ids) if (row_index := self.row_indices.get(user_id))]
        self._unload_rows(np.array(row_indices, np.int64))

    def unload_all(self) -> None:
        """Move all active users to the store, and free the memory of their arrays."""
        self.flush_dirty_users()
        self._unload_from_plugins(list(filter(None, self.row_indices)))
        self._state.clear_all_users()
        self.aliases = {}
        self.row_indices = _RowIndices()
        self._recency = RecencyTracker()

    def _get_used_bytes(self) -> int:
        return self._state.get_used_user_bytes(self.row_indices.name_count)

    def _enforce_budget(self) -> None:
        """Unload the least recently used users until the rest are within the fill limit."""
        limit_bytes = max(
            (self._budget_bytes - _RESERVED_BYTES) * _MAX_FILL_FRACTION, self._budget_bytes * _MIN_FILL_FRACTION
        )
        while active_count := self.row_indices.name_count:
            used_bytes = self._state.get_used_user_bytes(active_count)
            if used_bytes <= limit_bytes:
                break
            excess_bytes = min(used_bytes - limit_bytes * _UNLOAD_TARGET_FRACTION, _WRITE_SLICE_BYTES)
            unload_count = int(excess_bytes * active_count / used_bytes) + 1
            self._unload_rows(self._recency.pop_oldest_rows(unload_count, active_count))
        self._messages_since_budget_check = 0

    def _write_rows(self, row_indices: np.ndarray) -> None:
        """Write the dirty users among `row_indices` to the store."""
        row_indices = self._recency.select_dirty_rows(row_indices)
        if not len(row_indices):
            return
        user_ids = self._get_user_ids(row_indices)
        last_seen = self._state.sessions.users["last_seen"][row_indices].tolist()
        schema_ids = [self.codec.schema.schema_id] * len(user_ids)
        records = self.codec.export_users(row_indices, user_ids, self.aliases)
        self.store.put_rows(list(map(UserRow, user_ids, last_seen, schema_ids, records, strict=True)))
        self._recency.mark_clean(row_indices)

    def _unload_rows(self, row_indices: np.ndarray) -> None:
        self._write_rows(row_indices)
        self._unload_from_plugins(self._get_user_ids(row_indices))
        self._release_rows(row_indices)

    def _unload_from_plugins(self, user_ids: Sequence[str]) -> None:
        for plugin in self._state.plugins.values():
            plugin.drop_users(user_ids, should_erase=False)

    def _release_rows(self, row_indices: np.ndarray) -> None:
        if self.aliases:
            for user_id in self._get_user_ids(row_indices):
                self.aliases.pop(user_id, None)
        self._state.clear_users(row_indices)
        self._recency.release_rows(row_indices)
        self.row_indices.release(row_indices)

    # Deletion

    def erase_users(self, user_ids: Sequence[str]) -> None:
        """Remove `user_ids` from memory, the store, the shared models and the plugins. Unknown ids are ignored."""
        user_ids = [user_id for user_id in user_ids if user_id in self]
        self.store.erase_users(user_ids)
        if row_indices := [row_index for user_id in user_ids if (row_index := self.row_indices.get(user_id))]:
            self._release_rows(np.array(row_indices))
        if user_ids:
            erase_from_shared_state(self._state, np.array(list(map(hash_name, user_ids))))
        for plugin in self._state.plugins.values():
            plugin.drop_users(user_ids, should_erase=True)
        self.user_count -= len(user_ids)

    def forget_user(self, user_id: str, cutoff: float) -> tuple[list[str], float]:
        """Erase `user_id`, and from now on reject their events with a timestamp up to `cutoff`.

        A `cutoff` of 0 means the timestamp of their latest event. Returns their aliases and the effective cutoff.
        """
        with self.read_user(user_id) as (row_index, state):
            aliases = self.aliases.get(user_id, [])
            cutoff = cutoff or _get_latest_plausible_timestamp(state.sessions.users[row_index])
        self.erase_users([user_id])
        self._cached_cutoffs.pop(user_id, None)
        if cutoff:
            self.pending_deletions = self.pending_deletions or self.deletion_log.create_empty_with_same_key()
            self.deletion_log.add(user_id, cutoff)
            self.pending_deletions.add(user_id, cutoff)
        return aliases, cutoff

    def apply_deletions(self, deletion_log: DeletionLog) -> int:
        """Merge `deletion_log`, erase the users for whom it has a later cutoff, and return their number."""
        initial_count = self.user_count
        if deletion_log:
            for user_ids in itertools.batched(self.iterate_user_ids(), _DELETION_BATCH_SIZE, strict=False):
                is_new_deletion = deletion_log.get_cutoffs(user_ids) > self.deletion_log.get_cutoffs(user_ids)
                self.erase_users(list(itertools.compress(user_ids, is_new_deletion)))
        self.deletion_log.update(deletion_log)
        self._cached_cutoffs.clear()
        return initial_count - self.user_count

    def find_deleted_run(self, batch: MessageBatch, start: int, end: int) -> tuple[bool, int]:
        """Return whether `batch[start]` is rejected by a deletion, and where the run with that status ends.

        A deletion rejects the user's events up to its cutoff, and their queries until a later event recreates them.
        The run ends at `end` at the latest.
        """
        user_ids = batch.users[start:end]
        cached_cutoffs = self._cached_cutoffs
        if len(cached_cutoffs) > _MAX_CACHED_CUTOFFS:
            cached_cutoffs.clear()
        if uncached_ids := list(set(user_ids).difference(cached_cutoffs)):
            cached_cutoffs.update(zip(uncached_ids, self.deletion_log.get_cutoffs(uncached_ids).tolist(), strict=True))
        cutoffs = [cached_cutoffs[user_id] for user_id in user_ids]
        if not any(cutoffs):
            return False, end

        is_rejected = batch.rows["time"][start:end] <= cutoffs
        recreated_ids = set()
        for index in np.flatnonzero(cutoffs).tolist():
            user_id = user_ids[index]
            if not batch.items[start + index]:
                is_rejected[index] = user_id not in recreated_ids and user_id not in self
            elif not is_rejected[index]:
                recreated_ids.add(user_id)
        differing_indices = np.flatnonzero(is_rejected != is_rejected[0])
        run_end = start + int(differing_indices[0]) if len(differing_indices) else end
        return bool(is_rejected[0]), run_end


def _get_latest_plausible_timestamp(user_state: np.void) -> float:
    """Return the highest timestamp of a user's events, unless it was a clock jump."""
    is_plausible = user_state["max_raw_timestamp"] - user_state["latest_timestamp"] < MAX_CLOCK_JUMP_SECONDS
    return float(user_state["max_raw_timestamp"] if is_plausible else user_state["latest_timestamp"])
