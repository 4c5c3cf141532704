"""The sliding window of recent events that neural models are trained and validated on."""

from typing import NamedTuple

import msgspec
import numpy as np

from ..engine import EVENT, FORGET, NOT_A_TARGET, SESSION_START, Engine, MessageBatch, Outcome
from ..settings import EngineSettings

_MAX_CHUNKS = 10_000


class EventChunk(NamedTuple):
    """Events, and the sequence key of each."""

    events: MessageBatch
    sequence_keys: np.ndarray


class TrainingWindow:
    """Retains the newest `max_event_count` events, except those of deleted users.

    Events are ordered by a sequence key, which the caller supplies: a record's timestamp, or its index in the input.
    """

    def __init__(self, max_event_count: int) -> None:
        self._max_event_count = max_event_count
        self._chunks: list[EventChunk] = []
        self._buffered_event_count = 0

    def __len__(self) -> int:
        return min(self._buffered_event_count, self._max_event_count)

    def add_batch(self, batch: MessageBatch, sequence_keys: np.ndarray) -> None:
        """Add the events of `batch`, and apply its `forget` messages. `sequence_keys` has one key for each message."""
        row_codes = batch.rows["row_code"]
        is_retained = row_codes == EVENT
        last_forget_indices = {batch.users[index]: index for index in np.flatnonzero(row_codes == FORGET).tolist()}
        if last_forget_indices:
            is_retained &= [index > last_forget_indices.get(user_id, -1) for index, user_id in enumerate(batch.users)]
            self._delete_users(set(last_forget_indices))
        chunk = _select_events(batch, sequence_keys, is_retained)
        self._chunks.append(chunk)
        self._buffered_event_count += len(chunk.events)
        # Compaction copies every event, so the buffer may exceed the window by a quarter before it is compacted.
        if self._buffered_event_count > self._max_event_count * 5 // 4 or len(self._chunks) > _MAX_CHUNKS:
            self._compact_chunks()

    def get_events(self) -> EventChunk:
        """Return the events in the window and their sequence keys, oldest first."""
        self._compact_chunks()
        return self._chunks[0]

    def _delete_users(self, user_ids: set[str]) -> None:
        for index, (events, sequence_keys) in enumerate(self._chunks):
            if not user_ids.isdisjoint(events.users):
                is_retained = [user_id not in user_ids for user_id in events.users]
                self._chunks[index] = _select_events(events, sequence_keys, is_retained)
        self._buffered_event_count = sum(len(chunk.events) for chunk in self._chunks)

    def _compact_chunks(self) -> None:
        events = MessageBatch.concatenate([chunk.events for chunk in self._chunks])
        sequence_keys = np.concatenate([chunk.sequence_keys for chunk in self._chunks])
        newest_indices = np.argsort(sequence_keys, kind="stable")[-self._max_event_count :]
        self._chunks = [EventChunk(events.select_rows(newest_indices), sequence_keys[newest_indices])]
        self._buffered_event_count = len(newest_indices)


def _select_events(batch: MessageBatch, sequence_keys: np.ndarray, mask: np.ndarray | list[bool]) -> EventChunk:
    indices = np.flatnonzero(mask)
    events = batch.select_rows(indices)
    events.extended_messages = None
    return EventChunk(events, sequence_keys[indices])


def restrict_to_models(settings: EngineSettings, *model_names: str) -> EngineSettings:
    """Return `settings` for an auxiliary engine that sessionizes in the same way, but runs only `model_names`."""
    options = {name: model_options for name, model_options in settings.options.items() if name in model_names}
    return msgspec.structs.replace(settings, models=model_names, add_models=(), options=options, hide=(), private=False)


def compute_event_masks(
    batch: MessageBatch, settings: EngineSettings, *, exclude_throttled: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Return which messages of `batch` an engine with `settings` learns in order, and which start a session.

    With `exclude_throttled`, the first mask omits the events that exceed a user's contribution cap.
    """
    is_learned = np.zeros(len(batch), bool)
    is_session_start = np.zeros(len(batch), bool)
    for result in Engine(restrict_to_models(settings, "recent")).process_batch(batch):
        rows = slice(result.start_index, result.start_index + len(result.outcomes))
        is_learned[rows] = result.outcomes == Outcome.LEARNED
        if exclude_throttled:
            is_learned[rows] &= result.inputs["should_learn"]
        is_session_start[rows] = (result.groups == NOT_A_TARGET) | ((result.groups & SESSION_START) > 0)
    return is_learned, is_session_start
