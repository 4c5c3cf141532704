"""Detection of the partitioner that a topic's producers use, and the checks that keep each user in one partition.

A vote for a partitioner is a distinct user whose records are in a partition to which only that partitioner maps them.
A misrouted user is one whose records are not in the partition to which the topic's partitioner maps them.
"""

import collections
import contextlib
import hashlib
import itertools
import logging
from collections.abc import Iterable, Mapping

from kafka import errors
from msgspec.structs import replace

from ..engine import IncompatibleStateError
from ..errors import NextappError
from ..settings import EngineSettings
from ..state.checkpoint import SourcePosition
from ..wire.decoder import MessageDecoder
from ..wire.messages import MESSAGE_TYPES, InvalidRecordError, Message, Routing
from ..wire.partitioner import PARTITIONERS, get_user_partition
from .client.cluster import EARLIEST_OFFSET, LATEST_OFFSET, KafkaCluster, TopicInfo
from .client.protocols import OffsetCommit, get_timestamp_seconds
from .worker.offset_metadata import OffsetMetadata

PARTITION_QUORUM = 8
"""The votes in one partition that decide its partitioner."""
TOPIC_QUORUM = 16
"""The votes in a sample of the whole topic that decide its partitioner."""
MIN_LEAD = 2
"""The lead in votes that no single misrouted user can produce."""
_MAX_MISROUTED_FRACTION = 0.1
_SAMPLE_RECORDS_PER_PARTITION = 500
logger = logging.getLogger(__name__)


def sample_user_partitions(cluster: KafkaCluster, topic: TopicInfo) -> Iterable[tuple[str, int]]:
    """Yield the user and the partition of each event and query among the latest records of `topic`."""
    decoder = MessageDecoder(EngineSettings())
    end_offsets = cluster.list_offsets(topic, LATEST_OFFSET)
    earliest_offsets = cluster.list_offsets(topic, EARLIEST_OFFSET)
    start_offsets = [
        max(earliest_offset, end_offset - _SAMPLE_RECORDS_PER_PARTITION)
        for earliest_offset, end_offset in zip(earliest_offsets, end_offsets, strict=True)
    ]
    for partition, records in cluster.read_offset_range(topic, start_offsets, end_offsets):
        messages, _, _ = decoder.decode_batch((record.value, get_timestamp_seconds(record)) for record in records)
        yield from ((message.user, partition) for message in messages if message.type in ("event", "query"))


def _format_ingest_advice(topic: TopicInfo) -> str:
    return f"Run `nextapp ingest --from {topic.name} --events-topic NEW`, and serve NEW"


def _build_conflict_error(topic: TopicInfo) -> NextappError:
    return NextappError(
        f"some producers of {topic.name} partition users by murmur2, and some by crc32. Give --partitioner to accept "
        f"the records of one and reject the others. To accept both: {_format_ingest_advice(topic)}"
    )


def get_recorded_partitioners(topic: TopicInfo, commits: Iterable[OffsetCommit]) -> set[str]:
    """Return the partitioners that `commits` record for `topic`. More than one is a conflict."""
    all_metadata = filter(None, map(OffsetMetadata.from_commit, commits))
    return {metadata.partitioner for metadata in all_metadata if metadata.topic_id == topic.id} - {""}


def require_one_partitioner(topic: TopicInfo, commits: Iterable[OffsetCommit]) -> None:
    """Raise if `commits` record different partitioners for `topic`."""
    if len(get_recorded_partitioners(topic, commits)) > 1:
        raise _build_conflict_error(topic)


def find_leader(vote_counts: Mapping[str, int], min_lead: int) -> str:
    """Return the partitioner that leads `vote_counts` by at least `min_lead`, or an empty string."""
    runner_up, leader = sorted(PARTITIONERS, key=lambda name: vote_counts.get(name, 0))
    return leader if vote_counts.get(leader, 0) - vote_counts.get(runner_up, 0) >= min_lead else ""


def _find_partitioners(user: str, partition: int, partition_count: int) -> list[str]:
    """Return the partitioners that map `user` to `partition`."""
    return [name for name in PARTITIONERS if get_user_partition(user, partition_count, name) == partition]


def _sample_votes(cluster: KafkaCluster, topic: TopicInfo) -> collections.Counter[str]:
    """Count the votes in the latest records of `topic`. Raises if too many records match neither partitioner."""
    user_partitions = set(sample_user_partitions(cluster, topic))
    matches = [_find_partitioners(user, partition, topic.partition_count) for user, partition in user_partitions]
    unmatched_count = matches.count([])
    if unmatched_count >= MIN_LEAD and unmatched_count > _MAX_MISROUTED_FRACTION * len(matches):
        raise NextappError(
            f"{topic.name} has {topic.partition_count} partitions, and its latest records are partitioned by neither "
            f"murmur2 nor crc32 of the user id, which would split users' histories. {_format_ingest_advice(topic)}"
        )
    return collections.Counter(names[0] for names in matches if len(names) == 1)


def detect_partitioner(
    cluster: KafkaCluster, topic: TopicInfo, requested_partitioner: str, group: str = "", min_lead: int = MIN_LEAD
) -> str:
    """Return the partitioner of `topic`, or an empty string if it is undecided.

    Parameters
    ----------
    cluster, topic
        The topic to inspect.
    requested_partitioner
        If not empty, the result. Raises if the topic's latest records clearly contradict it.
    group
        The consumer group whose recorded partitioner is the second choice. The default is the configured group.
    min_lead
        The lead in votes with which a sample of the latest records decides, as the last choice.
    """
    recorded: set[str] = set()
    with contextlib.suppress(errors.GroupAuthorizationFailedError):
        commits = cluster.get_committed_offsets(group or cluster.settings.group, topic.name)
        recorded = get_recorded_partitioners(topic, commits.values())
    if len(recorded) == 1 and requested_partitioner in ("", *recorded):
        return recorded.pop()
    if topic.partition_count == 1:
        return requested_partitioner
    vote_counts = _sample_votes(cluster, topic)
    if requested_partitioner:
        leader = find_leader(vote_counts, TOPIC_QUORUM)
        if leader not in ("", requested_partitioner):
            raise NextappError(
                f"the users of {topic.name} are partitioned by {leader}, not by --partitioner {requested_partitioner}"
            )
        return requested_partitioner
    minority_count = min(vote_counts[name] for name in PARTITIONERS)
    is_mixed = minority_count >= TOPIC_QUORUM and minority_count > _MAX_MISROUTED_FRACTION * vote_counts.total()
    leader = find_leader(vote_counts, min_lead)
    if is_mixed or (recorded and not leader):
        raise _build_conflict_error(topic)
    return leader


def ensure_events_topic(cluster: KafkaCluster, partition_count: int, requested_partitioner: str) -> TopicInfo:
    """Return the events topic with the partitioner that its producers must use, as `detect_partitioner` finds it.

    If the topic does not exist, it is created with `partition_count` partitions.
    """
    topic = cluster.ensure_topic(cluster.settings.events_topic, partition_count)
    return topic._replace(partitioner=detect_partitioner(cluster, topic, requested_partitioner))


def _hash_voter(user: str) -> int:
    """Return a 16-bit hash: enough to tell a partition's few voters apart, and too short to identify `user`."""
    return int.from_bytes(hashlib.blake2b(user.encode(), digest_size=2).digest())


def apply_partitioner(position: SourcePosition, partitioner: str, user_ids: Iterable[str]) -> SourcePosition:
    """Return `position` with the deployment's `partitioner`, which may replace one that misrouted users decided.

    Raises `IncompatibleStateError` if it maps too many of `user_ids` elsewhere for them to be merely misrouted.
    """
    if not partitioner or position.partitioner in ("", partitioner):
        return replace(position, partitioner=position.partitioner or partitioner)
    all_misrouted_users = (
        user for user in user_ids if get_user_partition(user, position.partitions, partitioner) != position.partition
    )
    misrouted_users = list(itertools.islice(all_misrouted_users, TOPIC_QUORUM))
    if len(misrouted_users) == TOPIC_QUORUM:
        raise IncompatibleStateError(f"its users are partitioned by {position.partitioner}, not by {partitioner}")
    logger.warning(
        "partitioner changed partition=%d from=%s to=%s misrouted_users=%d",
        position.partition,
        position.partitioner,
        partitioner,
        len(misrouted_users),
    )
    # Recording these users as voters makes this partition accept copies of their forget messages.
    votes = {*position.partitioner_votes, *((position.partitioner, _hash_voter(user)) for user in misrouted_users)}
    return replace(position, partitioner=partitioner, partitioner_votes=tuple(sorted(votes)))


class PartitionValidator:
    """Admits to the partition at `position` only the messages of its users.

    Until one partitioner has `PARTITION_QUORUM` votes, it admits each user whom either maps here. Users who were
    admitted under the losing partitioner are misrouted. Their state stays in this partition, so their forget messages
    must reach it too.
    """

    def __init__(self, position: SourcePosition) -> None:
        self._partition = position.partition
        self._partition_count = position.partitions
        # After a repartition, producers keep using the old partition count for some minutes.
        self._should_forward_all = position.was_repartitioned
        self.partitioner = position.partitioner
        self.votes = position.partitioner_votes

    def count_votes(self) -> dict[str, int]:
        """Return the number of votes for each partitioner that has any."""
        return dict(collections.Counter(partitioner for partitioner, _ in self.votes))

    def get_user_partitioner(self, user: str) -> str:
        """Return the partitioner under which `user` is in this partition."""
        return self.partitioner or next(iter(_find_partitioners(user, self._partition, self._partition_count)), "")

    def has_vote_from(self, user: str) -> bool:
        """Return whether `user`, or a user with the same hash, has voted in this partition."""
        user_hash = _hash_voter(user)
        return any(user_hash == voter_hash for _, voter_hash in self.votes)

    def find_misrouted_partitions(self, user: str) -> set[int]:
        """Return the other partitions that may have admitted `user`, if this one is known to be the user's."""
        if not self.partitioner or self._should_forward_all:
            return set()
        if get_user_partition(user, self._partition_count, self.partitioner) != self._partition:
            return set()
        return {get_user_partition(user, self._partition_count, name) for name in PARTITIONERS} - {self._partition}

    def route_message(self, message: Message, has_key: bool) -> set[int] | None:
        """Return None if `message` is admitted, or else the partitions to which it may belong.

        Raises `InvalidRecordError` if it can be neither admitted nor forwarded. `has_key` describes its record.
        """
        # Events are the common case, so they skip the table lookup.
        routing = Routing.USER if message.type == "event" else MESSAGE_TYPES.get_type(message).routing
        if routing is Routing.BROADCAST or message.is_forwarded:
            return None
        user = message.user
        is_forwardable = routing is Routing.FORWARDABLE
        if not (has_key or is_forwardable):
            raise InvalidRecordError("unkeyed", "the record has no key, so it may be in the wrong partition")
        if self.partitioner and get_user_partition(user, self._partition_count, self.partitioner) == self._partition:
            return None
        if is_forwardable or self._should_forward_all:
            partitioners = [self.partitioner] if self.partitioner else PARTITIONERS
            return {get_user_partition(user, self._partition_count, name) for name in partitioners}
        matches = [] if self.partitioner else _find_partitioners(user, self._partition, self._partition_count)
        if not matches:
            hash_names = self.partitioner or "murmur2 and crc32"
            raise InvalidRecordError(
                "misplaced", f"by {hash_names} of their id, this user belongs to another partition"
            )
        if len(matches) == 1:
            self._add_vote(matches[0], user)
        return None

    def _add_vote(self, partitioner: str, user: str) -> None:
        vote = (partitioner, _hash_voter(user))
        if vote not in self.votes:
            self.votes += (vote,)
            if self.count_votes()[partitioner] >= PARTITION_QUORUM:
                self.partitioner = partitioner
