"""Deletes retired versions once no worker can replay the `model` messages that announced them."""

import collections
import re
from collections.abc import Sequence

from ..state.blob_store import BlobStore
from .version_store import VersionStore

_MANIFEST_PATH_PATTERN = re.compile(r"[^/]+/partition-(?P<partition_id>\d+)/(?P<offset>\d+)-[\w-]+\.snapshot")


def get_min_replay_offsets(blob_store: BlobStore, earliest_offsets: Sequence[int]) -> list[int]:
    """Return, by partition, the lowest offset that a worker of any deployment could replay from.

    That is the offset of the oldest checkpoint in `blob_store`, or the topic's entry in `earliest_offsets` if higher.
    """
    checkpoint_offsets: dict[int, list[int]] = collections.defaultdict(list)
    for path in blob_store.list_file_sizes():
        if match := _MANIFEST_PATH_PATTERN.fullmatch(path):
            checkpoint_offsets[int(match["partition_id"])].append(int(match["offset"]))
    return [
        max(min(checkpoint_offsets[partition_id], default=0), earliest_offset)
        for partition_id, earliest_offset in enumerate(earliest_offsets)
    ]


class VersionPruner:
    """Deletes the arrays of retired versions from `version_store`, according to the checkpoints at `store_url`.

    All announcements of a version are below the topic's end offsets as of its retirement. Those offsets are recorded
    only in memory, so a restart delays deletion and never causes it too early.
    """

    def __init__(self, version_store: VersionStore, store_url: str) -> None:
        self._version_store = version_store
        self._blob_store = BlobStore(store_url, "")
        self._retirement_offsets: dict[str, Sequence[int] | None] = {}

    def prune_versions(self, earliest_offsets: Sequence[int], end_offsets: Sequence[int]) -> None:
        """Delete what can no longer be replayed, given each partition's `earliest_offsets` and `end_offsets`."""
        retired_ids = self._version_store.list_retired_versions()
        min_replay_offsets = get_min_replay_offsets(self._blob_store, earliest_offsets)
        previous_offsets = self._retirement_offsets
        # A version that is listed for the first time may not be announced yet, so the next call records its offsets.
        self._retirement_offsets = dict.fromkeys(retired_ids)
        for version_id in retired_ids & previous_offsets.keys():
            self._retirement_offsets[version_id] = previous_offsets[version_id] or end_offsets
        for version_id, retirement_offsets in self._retirement_offsets.items():
            if retirement_offsets and all(
                replay_offset >= retirement_offset
                for replay_offset, retirement_offset in zip(min_replay_offsets, retirement_offsets, strict=False)
            ):
                self._version_store.delete_arrays(version_id)
