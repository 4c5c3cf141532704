"""Declarative message schemas. `messages.MESSAGE_TYPES` assigns one to each type, and `MessageDecoder` enforces it."""

import dataclasses
import enum
from collections.abc import Callable, Mapping
from typing import Any


class FieldFormat(enum.Enum):
    """The values that a field accepts."""

    ID = enum.auto()
    """A string or an integer of at most `--max-id-length` characters, converted to a string."""
    LABEL = enum.auto()
    """A string or an integer of at most `MAX_LABEL_LENGTH` characters, converted to a string."""
    REQUEST_ID = enum.auto()
    """A string or an integer. It is echoed in the response, so an integer is not converted."""
    ITEM_LIST = enum.auto()
    """A list of at most `Field.max_items` ids, or a string that contains such a list as JSON."""


class TimestampPolicy(enum.Enum):
    """How the `ts` field of a message is read."""

    IGNORED = enum.auto()
    """The message has no timestamp."""
    OPTIONAL = enum.auto()
    """A missing or invalid timestamp becomes 0. It never causes a rejection."""
    BOUNDED = enum.auto()
    """Like `OPTIONAL`, but the record timestamp replaces one that is 0 or more than `--max-clock-skew` ahead of it."""
    ACTIVITY = enum.auto()
    """The timestamp is required, and is local to the user.

    The message may also have `timezone`, `session`, `context`, `device`, `duration`, `lat` and `lon`.
    """


@dataclasses.dataclass(frozen=True, slots=True)
class Field:
    """A type-specific field. `name` is both its JSON key and its attribute of `Message`."""

    name: str
    format: FieldFormat = FieldFormat.ID
    is_required: bool = True
    max_items: int = 0
    keeps_empty_list: bool = False
    """Whether an empty list has a meaning. Otherwise it is treated as absent."""


@dataclasses.dataclass(frozen=True, slots=True)
class Schema:
    """The fields of a message type, other than `type` and `user`. The type's routing decides whether it has a user."""

    fields: tuple[Field, ...] = ()
    timestamp: TimestampPolicy = TimestampPolicy.IGNORED
    is_item_event: bool = False
    """Whether an activity message requires `item`. This is a flag, so that events skip the loop over `fields`."""
    has_event_id: bool = False
    """Whether an activity message reads `id` as a deduplication key. An invalid one is dropped."""
    forbidden_fields: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """The rejection detail for each field that must be absent."""
    validate: Callable[[Any], None] | None = None
    """A further check of the parsed `Message`. It raises `InvalidRecordError`."""
