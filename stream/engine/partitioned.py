"""Runs the engines of several partitions in one process. Kernels release the GIL, so threads use several cores."""

import collections
import functools
import itertools
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from ..wire.messages import Routing
from ..wire.partitioner import get_user_partition, get_user_partitions
from .engine import Engine
from .message_batch import MessageBatch
from .resources import get_cpu_count

MAX_PENDING_BATCHES = 32
"""The maximum number of submitted batches that an engine has not finished."""
_THREADS_PER_CPU = 2

type BatchHandler = Callable[[Engine, MessageBatch, np.ndarray], Any]
"""Takes an engine, the messages of its partition, and their indices in the submitted batch."""


def _learn_batch(engine: Engine, batch: MessageBatch, indices: np.ndarray) -> None:
    engine.learn_batch(batch)


class PartitionedEngine:
    """Routes messages to `engines`, one per partition, as a Kafka producer with `partitioner` would."""

    def __init__(self, engines: Sequence[Engine], partitioner: str) -> None:
        self.engines = engines
        self._partitioner = partitioner
        for partition_id, engine in enumerate(engines):
            engine.partition_id = partition_id
            engine.is_local_user = functools.partial(self._is_in_partition, partition_id)

        # Each executor has one thread, which keeps a partition's batches in order.
        self._executors: list[ThreadPoolExecutor] = []
        is_thread_safe = not engines[0].plugin_names  # Plugin instances may share state.
        if len(engines) > 1 and get_cpu_count() > 1 and is_thread_safe:
            thread_count = min(len(engines), _THREADS_PER_CPU * get_cpu_count())
            self._executors = [ThreadPoolExecutor(max_workers=1) for _ in range(thread_count)]
        self._pending_batches: collections.deque[list[Future[Any]]] = collections.deque()

    def submit_batch(self, batch: MessageBatch, handler: BatchHandler = _learn_batch) -> None:
        """Call `handler` for each partition that has messages in `batch`, possibly later and on another thread.

        A message that one partition generates for another is delivered before the next message of `batch`.
        """
        if len(self.engines) == 1:
            handler(self.engines[0], batch, np.arange(len(batch)))
            return
        partition_ids = np.array(get_user_partitions(batch.users, len(self.engines), self._partitioner))
        is_broadcast = batch.get_type_mask(lambda message_type: message_type.routing is Routing.BROADCAST)
        generates_messages = batch.get_type_mask(lambda message_type: message_type.generates_messages)
        delivery_indices = (np.flatnonzero(generates_messages) + 1).tolist()
        is_concurrent = bool(self._executors) and not delivery_indices

        for start_index, end_index in itertools.pairwise([0, *delivery_indices, len(batch)]):
            segment = slice(start_index, end_index)
            futures: list[Future[Any]] = []
            self._pending_batches.append(futures)
            for partition_id, engine in enumerate(self.engines):
                indices = start_index + np.flatnonzero((partition_ids[segment] == partition_id) | is_broadcast[segment])
                if not len(indices):
                    continue
                if is_concurrent:
                    executor = self._executors[partition_id % len(self._executors)]
                    futures.append(executor.submit(handler, engine, batch.select_rows(indices), indices))
                else:
                    self.wait_for_pending()
                    handler(engine, batch.select_rows(indices), indices)
            self.wait_for_pending(MAX_PENDING_BATCHES - 1)
            if delivery_indices:
                self._deliver_outgoing_messages()

    def wait_for_pending(self, max_pending_count: int = 0) -> None:
        """Block until at most `max_pending_count` batches are unfinished, and raise any exception of a handler."""
        while len(self._pending_batches) > max_pending_count:
            for future in self._pending_batches.popleft():
                future.result()

    def _get_partition(self, user_id: str) -> int:
        return get_user_partition(user_id, len(self.engines), self._partitioner)

    def _is_in_partition(self, partition_id: int, user_id: str) -> bool:
        return self._get_partition(user_id) == partition_id

    def _deliver_outgoing_messages(self) -> None:
        """Deliver messages until no engine has any, always those of the lowest partition first."""
        while messages := next(filter(None, map(Engine.pop_outgoing_messages, self.engines)), None):
            for partition_id, group in itertools.groupby(messages, lambda message: self._get_partition(message.user)):
                self.engines[partition_id].process_internal_messages(list(group))
