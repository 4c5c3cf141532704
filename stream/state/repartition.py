"""The files of a repartition: the target partitions' local stores, and the staged shared state of the sources."""

import functools

from ..engine import Engine, SnapshotRedistributor
from ..wire.partitioner import get_user_partition
from .checkpoint_store import STAGED_SOURCE_PREFIX, CheckpointStore
from .local_store import LocalStoreDirectory
from .manager import CheckpointManager
from .shared_snapshot import decode_shared_snapshot, encode_shared_snapshot

_TOTAL_CACHE_KIBIBYTES = 128_000


class UserRedistribution:
    """Moves the state of some partitions to more, with one engine in memory at a time.

    Parameters
    ----------
    staging_store
        Receives the sources' shared state and the targets' checkpoints.
    disk_directory
        The value of `--disk`.
    partition_count, partitioner
        The number of target partitions, and the name of the function that assigns users to them.
    """

    def __init__(
        self, staging_store: CheckpointStore, disk_directory: str, partition_count: int, partitioner: str
    ) -> None:
        self._staging_store = staging_store
        directory = LocalStoreDirectory(staging_store, disk_directory)
        self._local_stores = [directory.create_store(partition_id) for partition_id in range(partition_count)]
        for local_store in self._local_stores:
            local_store.roll_back_to(None)
            local_store.set_cache_size(_TOTAL_CACHE_KIBIBYTES // partition_count)
        get_target_partition = functools.partial(
            get_user_partition, partition_count=partition_count, partitioner=partitioner
        )
        self._redistributor = SnapshotRedistributor(self._local_stores, get_target_partition)

    def add_source_partition(self, engine: Engine) -> None:
        """Copy the state of `engine`. Call it for each source partition, in order."""
        name = f"{STAGED_SOURCE_PREFIX}{self._redistributor.source_count}"
        snapshot = engine.create_snapshot()
        self._redistributor.add_source(snapshot, engine.is_local_user)
        data = encode_shared_snapshot(snapshot.shared)
        self._staging_store.write(name, lambda file: file.write(data))

    def build_target_partition(self, partition_id: int, engine: Engine) -> CheckpointManager:
        """Restore the target `partition_id` into the new `engine`, and return a manager that checkpoints it."""
        name = f"{STAGED_SOURCE_PREFIX}{self._redistributor.get_source_partition(partition_id)}"
        source_shared = decode_shared_snapshot(self._staging_store.read(name))
        engine.restore_snapshot(self._redistributor.create_target_snapshot(partition_id, source_shared))
        return CheckpointManager(self._staging_store, engine, self._local_stores[partition_id], None)

    def close(self) -> None:
        """Delete the local stores."""
        for local_store in self._local_stores:
            local_store.remove()
