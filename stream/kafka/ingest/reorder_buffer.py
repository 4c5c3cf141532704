"""A short delay buffer that emits each user's messages in time order, across source partitions."""

import collections
import dataclasses
import heapq
import itertools
import math
from collections.abc import Iterator, Mapping

from ...wire.messages import Message

MAX_BUFFERED_MESSAGES = 200_000


@dataclasses.dataclass(slots=True)
class _BufferEntry:
    message: Message | None  # None once it has been emitted or dropped.
    offset: int
    record_timestamp: float
    arrival_time: float


_HeapItem = tuple[float, int, _BufferEntry]
"""The event time, a sequence number that breaks ties in arrival order, and the entry."""


class ReorderBuffer:
    """Buffers each message for `delay_seconds`, and until no partition is still reading records of that age.

    When a message is due, the same user's earlier messages are emitted first, whichever partition they came from.
    """

    def __init__(self, delay_seconds: float) -> None:
        self._delay_seconds = delay_seconds
        self._sequence_numbers = itertools.count()
        self._partition_queues: dict[int, collections.deque[_BufferEntry]] = collections.defaultdict(collections.deque)
        self._user_heaps: dict[str, list[_HeapItem]] = {}

    def __len__(self) -> int:
        return sum(map(len, list(self._partition_queues.values())))  # The copy is for the metrics thread.

    def add_message(self, message: Message, partition: int, offset: int, record_timestamp: float, now: float) -> None:
        """Buffer `message`, from the record at `offset` of `partition` with `record_timestamp`, at the time `now`."""
        entry = _BufferEntry(message, offset, record_timestamp, now)
        user_heap = self._user_heaps.setdefault(message.user, [])
        self._partition_queues[partition].append(entry)
        # A message without a time, such as a forget, is ordered after all of the user's buffered messages.
        event_time = message.ts or max(user_heap, default=(0,))[0]
        heapq.heappush(user_heap, (event_time, next(self._sequence_numbers), entry))

    def get_first_buffered_offset(self, partition: int) -> int | None:
        """Return the lowest buffered offset of `partition`, if there is one. A commit must not exceed it."""
        queue = self._partition_queues[partition]
        return queue[0].offset if queue else None

    def drop_partition(self, partition: int) -> None:
        """Discard the messages of `partition`. Its next owner reads them again."""
        for entry in self._partition_queues.pop(partition, ()):
            entry.message = None
        user_heaps = {}
        for user, user_heap in self._user_heaps.items():
            if remaining := [heap_item for heap_item in user_heap if heap_item[2].message]:
                user_heaps[user] = sorted(remaining)  # A sorted list is a valid heap.
        self._user_heaps = user_heaps

    def pop_due_messages(self, now: float, lagging_timestamps: Mapping[int, float]) -> Iterator[Message]:
        """Remove and yield the messages that are due at `now`.

        `lagging_timestamps` has the latest record timestamp of each partition that has unread records. The delay is
        waived while more than `MAX_BUFFERED_MESSAGES` are buffered.
        """
        excess_count = len(self) - MAX_BUFFERED_MESSAGES
        watermark = min(lagging_timestamps.values(), default=math.inf)
        queues = self._partition_queues
        while heads := [(queue[0].record_timestamp, partition) for partition, queue in queues.items() if queue]:
            _, oldest_partition = min(heads)
            entry = queues[oldest_partition][0]
            delay_seconds = self._delay_seconds if excess_count <= 0 else 0
            if entry.message:
                if now < entry.arrival_time + delay_seconds or watermark < entry.record_timestamp + delay_seconds:
                    return
                yield from self._pop_user_messages_through(entry, entry.message.user)
            queues[oldest_partition].popleft()
            excess_count -= 1

    def _pop_user_messages_through(self, last_entry: _BufferEntry, user: str) -> Iterator[Message]:
        user_heap = self._user_heaps[user]
        while last_entry.message:
            _, _, entry = heapq.heappop(user_heap)
            message = entry.message
            entry.message = None
            if message:
                yield message
        if not user_heap:
            del self._user_heaps[user]
