"""Assignment of users to partitions, compatible with Kafka producers that key records by user id."""

import functools
import zlib
from collections.abc import Iterable, Sequence

PARTITIONERS = ("murmur2", "crc32")
"""The default of the Java client and kafka-python, and the default of librdkafka. They disagree on most keys."""

_MAX_MISMATCH_FRACTION = 0.1


@functools.lru_cache(maxsize=2**16)
def _hash_murmur2(user_id: str) -> int:
    from kafka.partitioner import murmur2  # Imported lazily, so that reading files does not load the Kafka client.

    return murmur2(user_id.encode()) & 0x7FFFFFFF


def get_user_partition(user_id: str, partition_count: int, partitioner: str = "") -> int:
    """Return which of `partition_count` partitions `partitioner` assigns to `user_id`. The default is murmur2."""
    if partition_count == 1:
        return 0
    key_hash = zlib.crc32(user_id.encode()) if partitioner == "crc32" else _hash_murmur2(user_id)
    return key_hash % partition_count


def get_user_partitions(user_ids: Sequence[str], partition_count: int, partitioner: str = "") -> list[int]:
    """Return `get_user_partition` for each of `user_ids`, hashing each distinct id once."""
    partition_ids = {user_id: get_user_partition(user_id, partition_count, partitioner) for user_id in set(user_ids)}
    return list(map(partition_ids.__getitem__, user_ids))


def find_matching_partitioners(samples: Iterable[tuple[str, int]], partition_count: int) -> list[str]:
    """Return the partitioners that agree with at least 90% of `samples`, which are (user id, partition id) pairs."""
    samples = list(samples)
    matches = []
    for partitioner in PARTITIONERS:
        mismatch_count = sum(
            get_user_partition(user_id, partition_count, partitioner) != partition_id
            for user_id, partition_id in samples
        )
        if mismatch_count <= _MAX_MISMATCH_FRACTION * len(samples):
            matches.append(partitioner)
    return matches
