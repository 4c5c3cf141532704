"""Builds the updates through which each partition's shared models learn from the other partitions' events.

An update contains short item sequences and no user ids.
"""

import collections
import hashlib
import time
from collections.abc import Iterable, Iterator, Sequence

import msgspec
import numpy as np

from ...models.core.batch import SYNC_HISTORY_LENGTH
from ...models.core.stored_names import to_stored_records
from ..engine import (
    ITEM_SEQUENCE_DTYPE,
    MAX_PENDING_BATCHES,
    SHARED_UPDATE_PREFIX,
    BatchResult,
    Engine,
    MessageBatch,
    SharedModelUpdate,
)
from ..settings import EngineSettings
from ..wire.partitioner import get_user_partitions
from .in_process import create_version_announcement
from .window import restrict_to_models

SYNC_INTERVAL_MESSAGES = 1000
"""An update is due after this many messages."""
MAX_SYNC_EVENTS = 10_000
"""An update contains a random sample of at most this many events."""

_MAX_TRACKED_USERS = 200_000
_MAX_MEMORY_BYTES = 256 * 10**6
_MAX_DEFERRED_SEQUENCES = 50_000
_DIGEST_LENGTH = 16
_SECONDS_PER_HOUR = 3600
_HOURS_PER_DAY = 24


def needs_shared_sync(settings: EngineSettings, partition_count: int) -> bool:
    """Return whether a deployment with `settings` and `partition_count` partitions has anything to synchronize."""
    return partition_count > 1 and not settings.private


class SharedUpdateBuilder:
    """Collects item sequences from the messages of all partitions, and builds updates from them.

    It sessionizes every user's events in an engine of its own, derived from `settings`. So it shares only what a
    single partition would have learned, within the same contribution cap and item visibility.

    Attributes
    ----------
    pending_message_count
        The number of messages that were observed since the previous `build_update`.
    """

    def __init__(self, settings: EngineSettings) -> None:
        engine_settings = msgspec.structs.replace(
            restrict_to_models(settings, "recent"),
            max_users=min(settings.max_users, _MAX_TRACKED_USERS),
            memory=min(settings.memory or _MAX_MEMORY_BYTES, _MAX_MEMORY_BYTES),
        )
        self.engine = Engine(engine_settings)
        self.engine.set_phase(should_rank=False)
        self.pending_message_count = 0
        self._pending_sequences: list[np.ndarray] = []
        self._item_eviction_count = 0

    def observe_batch(self, batch: MessageBatch, partition_ids: np.ndarray) -> None:
        """Collect the item sequences of `batch`. `partition_ids` has the partition of each message."""
        for result in self.engine.process_batch(batch):
            end_index = result.start_index + len(result.outcomes)
            self._collect_sequences(result, partition_ids[result.start_index : end_index])
            if self._item_eviction_count != self.engine.item_eviction_count:
                # An eviction remaps the item ids, so those in the pending sequences are no longer valid.
                self._pending_sequences = []
                self._item_eviction_count = self.engine.item_eviction_count
        self.pending_message_count += len(batch)

    def build_update(self) -> SharedModelUpdate | None:
        """Return the sequences since the previous update, or None if none of them may be shared yet.

        They are shuffled, so that their order does not reveal which belong to one user.
        """
        self.pending_message_count = 0
        sequences = self._pop_public_sequences()
        if len(sequences) == 0:
            return None
        sample_indices = np.random.default_rng(len(sequences)).permutation(len(sequences))[:MAX_SYNC_EVENTS]
        sequences = sequences[sample_indices]
        sequences["items"], items = _remap_item_ids(sequences["items"], self.engine.get_item_names())
        digest = hashlib.sha256(sequences.tobytes() + msgspec.json.encode([items, self.engine.event_count]))
        return SharedModelUpdate(
            version_id=f"{SHARED_UPDATE_PREFIX}-{digest.hexdigest()[:_DIGEST_LENGTH]}",
            created_at=time.time(),
            items=items,
            item_sequences=to_stored_records(sequences),
        )

    def _collect_sequences(self, result: BatchResult, partition_ids: np.ndarray) -> None:
        learned_indices = np.flatnonzero(result.inputs["should_learn"])
        if len(learned_indices) == 0:
            return
        inputs = result.inputs[learned_indices]
        is_within_history = np.arange(SYNC_HISTORY_LENGTH) < inputs["history_length"][:, None]
        sequences = np.zeros(len(learned_indices), ITEM_SEQUENCE_DTYPE)
        sequences["items"] = np.where(is_within_history, result.histories[learned_indices, :SYNC_HISTORY_LENGTH], 0)
        sequences["partition"] = partition_ids[learned_indices]
        sequences["hour"] = inputs["local_timestamp"] // _SECONDS_PER_HOUR % _HOURS_PER_DAY
        sequences["session_length"] = inputs["session_length"]
        sequences["returning"] = inputs["is_returning_item"]
        self._pending_sequences.append(sequences)

    def _pop_public_sequences(self) -> np.ndarray:
        """Remove and return the pending sequences that may be shared.

        An item is public once enough users have had it. A sequence stays pending until its two newest items are
        public, and is then truncated at the first older item that is not.
        """
        sequences = np.concatenate([np.zeros(0, ITEM_SEQUENCE_DTYPE), *self._pending_sequences])
        is_public = self.engine.get_public_item_mask()[sequences["items"]] | (sequences["items"] == 0)
        is_shareable = is_public[:, 0] & is_public[:, 1]
        self._pending_sequences = [sequences[~is_shareable][-_MAX_DEFERRED_SEQUENCES:]]
        public_sequences = sequences[is_shareable]
        is_in_public_prefix = np.logical_and.accumulate(is_public[is_shareable], axis=1)
        public_sequences["items"] = np.where(is_in_public_prefix, public_sequences["items"], 0)
        return public_sequences


def _remap_item_ids(item_ids: np.ndarray, item_names: Sequence[str]) -> tuple[np.ndarray, list[str]]:
    """Renumber `item_ids` from 1 in order of first occurrence, and return them with the name of each new id.

    The padding id 0 stays 0.
    """
    unique_ids, first_indices, inverse = np.unique(np.append(0, item_ids), return_index=True, return_inverse=True)
    occurrence_order = np.argsort(first_indices)
    new_ids = np.argsort(occurrence_order)[inverse[1:]].reshape(item_ids.shape)
    old_ids: list[int] = unique_ids[occurrence_order][1:].tolist()
    return new_ids, [item_names[item_id] for item_id in old_ids]


class InProcessSharedSync:
    """A `SharedUpdateBuilder` that observes each message just after the engines do, so that it never shares the future.

    `partition_count` and `partitioner` determine the partition of each user.
    """

    def __init__(self, settings: EngineSettings, partition_count: int, partitioner: str) -> None:
        self._builder = SharedUpdateBuilder(settings)
        self._partition_count = partition_count
        self._partitioner = partitioner
        # The engines run on other threads, and may be `MAX_PENDING_BATCHES` behind.
        self._recent_updates = collections.deque[SharedModelUpdate](maxlen=MAX_PENDING_BATCHES + 1)
        self.engine = self._builder.engine

    def load_version(self, version_id: str) -> SharedModelUpdate | None:
        """Return the update `version_id` if it is a recent one. This is the `VersionLoader` of the engines."""
        return next((update for update in list(self._recent_updates) if update.version_id == version_id), None)

    def interleave_announcements(self, batches: Iterable[MessageBatch]) -> Iterator[MessageBatch]:
        """Yield the messages of `batches`, and announce an update after every `SYNC_INTERVAL_MESSAGES` of them."""
        builder = self._builder
        for batch in batches:
            start_index = 0
            while start_index < len(batch):
                end_index = min(len(batch), start_index + SYNC_INTERVAL_MESSAGES - builder.pending_message_count)
                chunk = batch.select_rows(np.arange(start_index, end_index))
                yield chunk
                self._observe_batch(chunk.drop_model_messages())
                start_index = end_index
                if builder.pending_message_count == SYNC_INTERVAL_MESSAGES and (update := builder.build_update()):
                    self._recent_updates.append(update)
                    yield create_version_announcement(update.version_id, update.created_at)

    def _observe_batch(self, batch: MessageBatch) -> None:
        if len(batch):
            partition_ids = get_user_partitions(batch.users, self._partition_count, self._partitioner)
            self._builder.observe_batch(batch, np.array(partition_ids))
