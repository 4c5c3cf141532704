"""Conversion of the snapshots of some partitions into the snapshots of a larger number of partitions."""

import collections
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from .compatibility import StateConfig
from .snapshot import EngineSnapshot, PartitionSplit, SharedSnapshot
from .users.deletion_log import DeletionLog
from .users.record import RecordSchema
from .users.store import UserRow, UserStore
from .vocabulary import hash_name


class _SourceSummary(NamedTuple):
    config: StateConfig
    item_count: int
    user_keys: np.ndarray
    target_partition_ids: np.ndarray  # one for each of the `user_keys`


class SnapshotRedistributor:
    """Copies each user's record, unchanged, to their target partition, which inherits one source's shared state.

    Parameters
    ----------
    target_stores
        An empty store for each target partition.
    get_target_partition
        Returns the target partition of a user id.
    """

    def __init__(self, target_stores: Sequence[UserStore], get_target_partition: Callable[[str], int]) -> None:
        self._target_stores = target_stores
        self._get_target_partition = get_target_partition
        self._sources: list[_SourceSummary] = []
        self._schemas: dict[int, RecordSchema] = {}
        self._deletion_log = DeletionLog()
        self._max_event_count = 0
        self._misrouted_rows: list[UserRow] = []  # of users whom a source accepted before it detected the partitioner

    @property
    def source_count(self) -> int:
        """The number of sources added so far."""
        return len(self._sources)

    def add_source(self, snapshot: EngineSnapshot, is_local_user: Callable[[str], bool]) -> None:
        """Distribute the users of `snapshot`. Call it for each source partition in order, with its engine paused.

        `is_local_user` returns whether a user id belongs to that source. The shared state is not retained, so that
        the caller can keep it outside memory until `create_target_snapshot`.
        """
        key_batches = [np.zeros(0, np.int32)]
        partition_id_batches = [np.zeros(0, np.int16)]
        for rows in snapshot.user_store.iterate_latest_rows():
            partition_ids = [self._get_target_partition(row.user_id) for row in rows]
            key_batches.append(np.array([hash_name(row.user_id) for row in rows], np.int32))
            partition_id_batches.append(np.array(partition_ids, np.int16))
            rows_by_partition = collections.defaultdict[int, list[UserRow]](list)
            for row, partition_id in zip(rows, partition_ids, strict=True):
                if is_local_user(row.user_id):
                    rows_by_partition[partition_id].append(row)
                else:
                    self._misrouted_rows.append(row)
            for partition_id, partition_rows in rows_by_partition.items():
                self._target_stores[partition_id].put_rows(partition_rows)

        user_keys = np.concatenate(key_batches)
        target_partition_ids = np.concatenate(partition_id_batches)
        self._sources.append(_SourceSummary(snapshot.config, snapshot.item_count, user_keys, target_partition_ids))
        self._schemas |= {schema.schema_id: schema for schema in snapshot.record_schemas}
        self._max_event_count = max(self._max_event_count, snapshot.event_count)
        self._deletion_log.update(snapshot.shared.deletion_log)

    def get_source_partition(self, target_partition_id: int) -> int:
        """Return the source partition whose shared state `target_partition_id` inherits."""
        return target_partition_id % self.source_count

    def create_target_snapshot(self, partition_id: int, source_shared: SharedSnapshot) -> EngineSnapshot:
        """Return the snapshot of the target `partition_id`, once all sources are added.

        `source_shared` is the shared state of the partition that `get_source_partition` returns for it.
        """
        source_partition_id = self.get_source_partition(partition_id)
        source = self._sources[source_partition_id]
        user_store = self._target_stores[partition_id]
        for row in self._misrouted_rows:
            if self._get_target_partition(row.user_id) != partition_id:
                continue
            # A record or a deletion from the user's correct source partition takes precedence.
            is_deleted = self._deletion_log.get_cutoffs([row.user_id]).item() != 0
            if not (is_deleted or user_store.find_record(row.user_id)):
                user_store.put_rows([row])
        return EngineSnapshot(
            config=source.config,
            shared=source_shared,
            user_store=user_store,
            last_row_id=user_store.last_row_id,
            record_schemas=list(self._schemas.values()),
            user_count=user_store.count_rows(),
            item_count=source.item_count,
            event_count=self._max_event_count,
            split=PartitionSplit(
                departed_user_keys=source.user_keys[source.target_partition_ids != partition_id],
                deletion_log=self._deletion_log,
                keeps_impression_totals=partition_id == source_partition_id,
            ),
        )
