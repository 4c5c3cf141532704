"""The partitions that are assigned to this process, as the HTTP handlers and the metrics see them."""

import dataclasses

from ..engine import Engine


@dataclasses.dataclass
class PartitionStatus:
    """The engine of one partition, and the state that its owner reports.

    Attributes
    ----------
    engine
        The partition's engine.
    is_serving
        Whether the engine may answer requests. Unregistering the partition clears it under the engine's lock.
    lag_records
        The number of records that are not processed yet, if it is known.
    last_checkpoint_time
        The Unix time at which the state store last had all of the partition's state.
    oldest_pending_deletion_time
        The Unix time of the oldest `forget` message whose user may still be in a file.
    """

    engine: Engine
    is_serving: bool = False
    lag_records: int | None = None
    last_checkpoint_time: float | None = None
    oldest_pending_deletion_time: float | None = None


class PartitionRegistry:
    """The status of each assigned partition, by partition id.

    One thread writes. `statuses` is replaced on every change, so other threads can iterate over it without a lock.
    """

    def __init__(self) -> None:
        self.statuses: dict[int, PartitionStatus] = {}

    def add_partition(self, partition_id: int, engine: Engine) -> PartitionStatus:
        """Register `engine` under `partition_id`, and return its status, which is not serving yet."""
        status = PartitionStatus(engine)
        self.statuses = self.statuses | {partition_id: status}
        return status

    def remove_partition(self, partition_id: int) -> None:
        """Wait for any prediction in progress on `partition_id`, stop serving the partition and remove it."""
        status = self.statuses[partition_id]
        with status.engine.lock:
            status.is_serving = False
        remaining_statuses = self.statuses.copy()
        del remaining_statuses[partition_id]
        self.statuses = remaining_statuses

    def get_serving_engines(self) -> list[Engine]:
        """Return the engines that may answer requests."""
        return [status.engine for status in self.statuses.values() if status.is_serving]

    def describe_startup(self) -> str:
        """Return what a worker that is not ready yet is waiting for."""
        pending_ids = [partition_id for partition_id, status in self.statuses.items() if not status.is_serving]
        if not pending_ids:
            return "waiting for partitions to be assigned and restored"
        return ", ".join(f"restoring partition {partition_id}" for partition_id in sorted(pending_ids))
