"""The columnar batch of messages that the engine processes."""

import dataclasses
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import msgspec
import numpy as np

from ...models.core.batch import MAX_CONTEXT_FIELDS
from ...models.core.dtypes import Records, define_record
from ..wire.messages import MAX_DURATION_SECONDS, MESSAGE_TYPES, Message, MessageType, Outcome, RowCode
from .vocabulary import hash_name

HAS_PREDICTION = np.isin(
    range(len(Outcome)),
    (Outcome.LEARNED, Outcome.MERGED, Outcome.DUPLICATE, Outcome.LATE, Outcome.QUERY, Outcome.SIGNAL),
)
"""Indexed by outcome: whether a message with that outcome publishes a prediction."""

# Row codes as plain integers, which kernels can compare with a record field.
EVENT = int(RowCode.EVENT)
FOLDED = int(RowCode.FOLDED)
SHOWN = int(RowCode.SHOWN)
SIGNAL = int(RowCode.SIGNAL)
QUERY = int(RowCode.QUERY)
FILTERED_QUERY = int(RowCode.FILTERED_QUERY)
FORGET = int(RowCode.FORGET)
MODEL = int(RowCode.MODEL)

# The outcomes that kernels use, as plain integers.
OUTCOME_LEARNED = int(Outcome.LEARNED)
OUTCOME_MERGED = int(Outcome.MERGED)
OUTCOME_DUPLICATE = int(Outcome.DUPLICATE)
OUTCOME_LATE = int(Outcome.LATE)
OUTCOME_SIGNAL = int(Outcome.SIGNAL)
OUTCOME_QUERY = int(Outcome.QUERY)
OUTCOME_SHOWN = int(Outcome.SHOWN)
OUTCOME_FOLDED = int(Outcome.FOLDED)

MESSAGE_DTYPE = define_record(
    time="f8",
    received="f8",  # the record timestamp; 0 for none
    lat="f8",  # NaN for none
    lon="f8",
    utc_offset="i4",
    duration="f4",
    session="u4",  # a hash, like `device` and `id`; 0 for none
    device="u4",
    id="u4",
    signal_name_hash="u4",  # the hash of a signal's name
    signal_item_key="u4",  # the key of a signal's item, which is not in `MessageBatch.items` because it may be unknown
    row_code="u2",  # a `RowCode`
    has_utc_offset="u2",
    context=("u4", MAX_CONTEXT_FIELDS),
)

_EMPTY_CONTEXT = (0,) * MAX_CONTEXT_FIELDS
_SYNTHETIC_QUERY_VALUES = {"row_code": QUERY, "lat": np.nan, "lon": 0, "session": 0, "duration": 0}


def label_outcome_counts(counts: Any) -> dict[str, int]:
    """Return `counts`, which is indexed by `Outcome`, keyed by the lowercase outcome names."""
    return {outcome.name.lower(): int(counts[outcome]) for outcome in Outcome}


@dataclasses.dataclass(slots=True)
class MessageBatch:
    """A sequence of messages, as parallel columns."""

    users: list[str]
    items: list[str]  # "" for a signal, and for a message without an item
    rows: Records  # of `MESSAGE_DTYPE`
    extended_messages: list[Message | None] | None = None
    """The messages that a row can't represent fully: those with a context, and those that are not events.

    It is None if the batch has no such message. Read the user, item and timestamp from the other columns.
    """

    @classmethod
    def from_messages(cls, messages: Sequence[Message]) -> Self:
        """Return the batch that contains `messages`."""
        extended_messages = [message if _is_extended(message) else None for message in messages]
        return cls(
            [message.user for message in messages],
            ["" if message.name and message.type == "signal" else message.item for message in messages],
            np.array([_encode_row(message) for message in messages], MESSAGE_DTYPE),
            extended_messages if any(extended_messages) else None,
        )

    @classmethod
    def from_frame(cls, frame: Any) -> Self:
        """Return the events in the polars `frame`, which has at least user, item, ts and utc_offset columns."""
        rows = np.zeros(len(frame), MESSAGE_DTYPE)
        rows["time"] = frame["ts"].fill_null(0).to_numpy()
        rows["utc_offset"] = frame["utc_offset"].fill_null(0).to_numpy()
        rows["has_utc_offset"] = frame["utc_offset"].is_not_null().to_numpy()
        rows["lat"] = np.nan
        if "lat" in frame:
            rows["lat"] = frame["lat"].to_numpy()
            rows["lon"] = frame["lon"].fill_null(0).to_numpy()
        for name in {"session", "device", "id"}.intersection(frame.columns):
            rows[name] = list(map(_hash_text, frame[name].to_list()))
        if "duration" in frame:
            rows["duration"] = frame["duration"].fill_null(0).clip(upper_bound=MAX_DURATION_SECONDS).to_numpy()
        return cls(_convert_to_strings(frame["user"]), _convert_to_strings(frame["item"]), rows)

    @classmethod
    def concatenate(cls, batches: Sequence[Self]) -> Self:
        """Return one batch with the messages of all `batches`, in order."""
        extended_messages = [message for batch in batches for message in batch.extended_messages or [None] * len(batch)]
        return cls(
            [user for batch in batches for user in batch.users],
            [item for batch in batches for item in batch.items],
            np.concatenate([batch.rows for batch in batches], dtype=MESSAGE_DTYPE),
            extended_messages if any(extended_messages) else None,
        )

    def attach_extended_messages(self, templates: Sequence[Message], template_indices: np.ndarray) -> Self:
        """Give row `n` the type, context and type-specific fields of `templates[template_indices[n]]`, in place."""
        extended_templates = [template if _is_extended(template) else None for template in templates]
        if not any(extended_templates):
            return self
        row_codes = [MESSAGE_TYPES.get_type(template).row_code for template in templates]
        contexts = [_hash_context(template.context) for template in templates]
        name_hashes = [_hash_text(template.name) if template.type == "signal" else 0 for template in templates]
        self.rows["row_code"] = np.array(row_codes)[template_indices]
        self.rows["context"] = np.array(contexts, np.uint32)[template_indices]
        self.rows["signal_name_hash"] = np.array(name_hashes, np.uint32)[template_indices]
        self.extended_messages = [extended_templates[index] for index in template_indices.tolist()]
        for index in np.flatnonzero(self.rows["signal_name_hash"]).tolist():
            if item := self.items[index]:
                self.extended_messages[index] = msgspec.structs.replace(templates[template_indices[index]], item=item)
                self.rows["signal_item_key"][index] = hash_name(item)
                self.items[index] = ""
        return self

    def __len__(self) -> int:
        return len(self.users)

    def get_message_type(self, index: int) -> MessageType:
        """Return the type of the message at `index`."""
        return MESSAGE_TYPES.get_by_row_code(int(self.rows["row_code"][index]) if self.extended_messages else EVENT)

    def get_type_mask(self, predicate: Callable[[MessageType], bool]) -> np.ndarray:
        """Return, for each message, whether its type satisfies `predicate`."""
        return MESSAGE_TYPES.get_mask(self.rows["row_code"], predicate)

    def get_extended_message(self, index: int) -> Message | None:
        """Return the entry of `extended_messages` at `index`, or None if the row represents the whole message."""
        return self.extended_messages[index] if self.extended_messages else None

    def get_control_message(self, index: int) -> Message:
        """Return the control message at `index`, with its user, item and timestamp."""
        return msgspec.structs.replace(
            self.get_extended_message(index) or Message(),
            user=self.users[index],
            item=self.items[index],
            ts=float(self.rows["time"][index]),
        )

    def find_micro_batch_end(self, start: int, max_messages: int, max_events: int) -> int:
        """Return the end index of the longest run of batched messages that begins at `start`.

        The run has at most `max_messages` messages, and ends as soon as it has `max_events` events.
        """
        end = min(start + max_messages, len(self.users))
        if not self.extended_messages:
            return min(end, start + max_events)
        remaining_events = max_events
        get_by_row_code = MESSAGE_TYPES.get_by_row_code
        for index, row_code in enumerate(self.rows["row_code"][start:end].tolist(), start):
            if not remaining_events:
                return index
            if row_code == EVENT:  # Events skip the table lookup.
                remaining_events -= 1
                continue
            message_type = get_by_row_code(row_code)
            if not message_type.is_batched:
                return index
            if message_type.counts_as_event:
                remaining_events -= 1
        return end

    def select_rows(self, indices: np.ndarray) -> Self:
        """Return a batch of the messages at `indices`."""
        index_list = indices.tolist()
        return type(self)(
            [self.users[index] for index in index_list],
            [self.items[index] for index in index_list],
            self.rows[indices],
            self.extended_messages and [self.extended_messages[index] for index in index_list],
        )

    def drop_model_messages(self) -> Self:
        """Return this batch without its `model` messages."""
        is_model = self.rows["row_code"] == MODEL
        return self.select_rows(np.flatnonzero(~is_model)) if is_model.any() else self

    def insert_synthetic_queries(self) -> tuple[Self, np.ndarray]:
        """Return a batch with a query before each event, and the index in this batch that each new row came from.

        A query has only the time, device and context of its event.
        """
        copy_counts = np.where(self.rows["row_code"] == EVENT, 2, 1)
        source_indices = np.repeat(np.arange(len(self)), copy_counts)
        batch = self.select_rows(source_indices)
        query_indices = np.flatnonzero(source_indices[1:] == source_indices[:-1])
        for field, value in _SYNTHETIC_QUERY_VALUES.items():
            batch.rows[field][query_indices] = value
        batch.extended_messages = [batch.get_extended_message(index) for index in range(len(batch))]
        for index in query_indices.tolist():
            batch.items[index] = ""
        return batch, source_indices


def _hash_text(text: str | None) -> int:
    """Return a nonzero hash of `text`, or 0 if it is None or empty."""
    return (zlib.crc32(text.encode()) or 1) if text else 0


def _hash_context(context: Mapping[str, str] | None) -> tuple[int, ...]:
    if not context:
        return _EMPTY_CONTEXT
    hashes = sorted(_hash_text(f"{name}\0{value}") for name, value in context.items())
    return *hashes, *_EMPTY_CONTEXT[len(context) :]


def _is_extended(message: Message) -> bool:
    return bool(message.context) or message.type != "event"


def _encode_row(message: Message) -> tuple:
    """Return the values of `message` in the field order of `MESSAGE_DTYPE`."""
    return (
        message.ts,
        message.received,
        np.nan if message.lat is None else message.lat,
        0.0 if message.lon is None else message.lon,
        message.utc_offset or 0,
        0.0 if message.duration is None else min(message.duration, MAX_DURATION_SECONDS),
        _hash_text(message.session),
        _hash_text(message.device),
        0 if message.id is None else _hash_text(str(message.id)),
        _hash_text(message.name),
        hash_name(message.item) if message.name and message.item else 0,
        EVENT if message.type == "event" else MESSAGE_TYPES.get_type(message).row_code,
        message.utc_offset is not None,
        _hash_context(message.context),
    )


def _convert_to_strings(column: Any) -> list[str]:
    """Return the polars `column` as a list. Equal categorical values share one string, so each is hashed only once."""
    if not column.to_physical().dtype.is_integer() or column.has_nulls():
        return column.fill_null("").to_list()
    category_codes = column.to_physical().to_numpy()
    first_indices = column.arg_unique()
    unique_index_by_code = np.empty(category_codes.max(initial=0) + 1, np.int32)
    unique_index_by_code[category_codes[first_indices]] = np.arange(len(first_indices))
    unique_values = np.array(column.gather(first_indices).to_list(), object)
    return unique_values[unique_index_by_code[category_codes]].tolist()
