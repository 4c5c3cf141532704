"""Routing of a user's requests to the worker that owns the user, from the URLs in the group's offset metadata."""

import collections
import contextlib
import math
import time

from kafka import errors

from ...errors import NextappError
from ...wire.partitioner import PARTITIONERS, get_user_partition
from ..client.cluster import KafkaCluster, TopicInfo
from ..partitioning import MIN_LEAD, find_leader, get_recorded_partitioners
from .offset_metadata import OffsetMetadata

_MAX_VOTE_COUNT_AGE_SECONDS = 0.25


class KafkaPartitionRouter:
    """Maps users to partitions of `topic`, and partitions to the workers of `group`. This worker is at `local_url`."""

    def __init__(self, cluster: KafkaCluster, topic: TopicInfo, group: str, local_url: str) -> None:
        self._cluster = cluster
        self._topic = topic
        self._group = group
        self._local_url = local_url
        self._worker_urls: dict[int, str] = {}
        self._partitioner = topic.partitioner
        self._vote_counts = collections.Counter[str]()
        self._last_refresh_time = -math.inf

    def refresh_routes(self) -> None:
        """Reload the URLs and the votes from the group's commits. After a failure, the previous ones stay in use."""
        with contextlib.suppress(errors.KafkaError, NextappError):
            commits = self._cluster.get_committed_offsets(self._group, self._topic.name)
            worker_urls = {}
            vote_counts = collections.Counter[str]()
            for partition, commit in commits.items():
                if metadata := OffsetMetadata.from_commit(commit):
                    vote_counts.update(metadata.vote_counts)
                    if metadata.advertised_url != self._local_url:
                        worker_urls[partition] = metadata.advertised_url
            self._worker_urls = worker_urls
            recorded = get_recorded_partitioners(self._topic, commits.values())
            if not self._partitioner and len(recorded) == 1:
                self._partitioner = recorded.pop()
            self._vote_counts = vote_counts
            self._last_refresh_time = time.monotonic()

    def get_user_partition(self, user: str) -> int | None:
        """Return the partition of `user`, or None if the routes must be refreshed first."""
        partition_count = self._topic.partition_count
        if partitioner := self._partitioner or find_leader(self._vote_counts, MIN_LEAD):
            return get_user_partition(user, partition_count, partitioner)
        # The next vote may change the leader, so a user on whom the partitioners differ needs recent counts.
        candidates = {get_user_partition(user, partition_count, name) for name in PARTITIONERS}
        if len(candidates) > 1 and time.monotonic() - self._last_refresh_time >= _MAX_VOTE_COUNT_AGE_SECONDS:
            return None
        return get_user_partition(user, partition_count, find_leader(self._vote_counts, min_lead=1))

    def get_worker_url(self, partition: int) -> str:
        """Return the URL of the other worker that last committed `partition`, or an empty string."""
        return self._worker_urls.get(partition, "")
