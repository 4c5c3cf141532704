"""The message struct, the table of message types, and the JSON encoding of a message.

To add a control message, add an entry to `MESSAGE_TYPES` and write its handler in `engine/handlers/`. Any new field of
`Message`, `RowCode` or `Outcome` is declared in this module too.
"""

import dataclasses
import enum
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import msgspec
import numpy as np

from .schema import Field, FieldFormat, Schema, TimestampPolicy
from .times import format_utc_offset
from .values import is_absent

MAX_CONTEXT_FIELDS = 8
MAX_FILTER_ITEMS = 1000
MAX_IMPRESSION_ITEMS = 20
MAX_LABEL_LENGTH = 64
MAX_DURATION_SECONDS = 86400
FORWARDED_MESSAGE_ID = "passed on"
"""The `id` that encodes `Message.is_forwarded` in JSON. It is stored in topics, so it must not change."""

REJECTION_REASONS: tuple[str, ...] = (
    "not_json",
    "invalid",
    "missing",
    "too_large",
    "id_too_long",
    "bad_time",
    "unkeyed",
    "misplaced",
    "limit_exceeded",
    "internal_error",
)
"""The values of `InvalidRecordError.reason`. They are metric labels, so the set stays small."""
OPTIONAL_FIELDS: tuple[str, ...] = ("duration", "place", "timezone", "id", "device", "ts")
"""The fields whose invalid values are dropped without rejecting the message. The record timestamp replaces `ts`."""

_MAX_DETAIL_LENGTH = 300
_VERSION_PATTERN = re.compile(r"[0-9A-Za-z_-]{1,64}")
_HANDLERS = "nextapp.stream.engine.handlers"


class InvalidRecordError(Exception):
    """A record was rejected. `reason` is one of `REJECTION_REASONS`, and `detail` describes the fault."""

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(detail)
        self.reason = reason
        self.detail = detail[:_MAX_DETAIL_LENGTH]


class Message(msgspec.Struct, gc=False, omit_defaults=True):
    """A validated message of any type. The type's schema in `MESSAGE_TYPES` says which fields it uses."""

    type: str = "event"
    user: str = ""
    ts: float = 0.0  # epoch seconds; for a forget, the deletion cutoff, or 0 for none
    item: str = ""
    utc_offset: int | None = None
    session: str | None = None
    duration: float | None = None
    lat: float | None = None
    lon: float | None = None
    context: dict[str, str] | None = None
    id: str | int | None = None
    exclude: list[str] | None = None
    version: str | None = None
    device: str | None = None
    name: str | None = None
    only: list[str] | None = None
    items: list[str] | None = None
    surface: str | None = None
    variant: str | None = None
    to: str | None = None
    alias: str | None = None  # in a `folded` message without an item: a former id of `user`
    received: float = 0.0  # the timestamp of the record that contained the message; not encoded
    is_forwarded: bool = False  # a worker has sent it to its user's partition, so no worker forwards it again


class Outcome(enum.IntEnum):
    """The result of processing a message. Each message has exactly one. The values are stored."""

    LEARNED = 0
    MERGED = 1
    DUPLICATE = 2
    LATE = 3
    QUERY = 4
    FORGET = 5
    MODEL = 6
    FILTERED = 7
    REJECTED = 8
    FORGOTTEN = 9
    PASSED_ON = 10
    SHOWN = 11
    ALIAS = 12
    FOLDED = 13
    EDIT = 14
    SIGNAL = 15


class RowCode(enum.IntEnum):
    """Identifies an entry of `MESSAGE_TYPES` in a row of a `MessageBatch`. The values are not stored."""

    EVENT = 0  # A zero-filled row is an event.
    FOLDED = 1
    SHOWN = 2
    SIGNAL = 3
    QUERY = 4
    FILTERED_QUERY = 5
    FORGET = 6
    MODEL = 7
    ALIAS = 8
    ALIAS_NOTICE = 9
    RENAME = 10
    WITHDRAW = 11
    RESTORE = 12


class Routing(enum.Enum):
    """Which partitions process a message."""

    USER = enum.auto()
    """The partition of its user. The record must be keyed by the user id."""
    FORWARDABLE = enum.auto()
    """The partition of its user. Any other partition accepts the record, even without a key, and forwards it."""
    BROADCAST = enum.auto()
    """Every partition. The message has no user."""


@dataclasses.dataclass(frozen=True, slots=True, kw_only=True)
class MessageType:
    """How the messages of one type are decoded, routed and processed."""

    name: str
    """The value of the `type` field."""
    row_code: int
    stored_code: int
    """Represents the type in the fingerprints of input files. Checkpoints contain those, so it must not change."""
    schema: Schema
    routing: Routing = Routing.USER
    is_batched: bool = False
    """Whether the kernels process it in a micro-batch with its neighbors. Otherwise it is processed alone."""
    handler: str | None = None
    """The `module:function` that applies a control message. None for the types that the engine runs the models on."""
    outcome: Outcome | None = None
    """The outcome of a message that `handler` accepts."""
    selector: Callable[[Any], bool] | None = None
    """Set for a variant: it replaces the base entry of the same `name` for the messages that `selector` accepts."""
    counts_as_event: bool = False
    """Whether it can advance the engine's event count, which schedules eviction."""
    checks_deletion_log: bool = False
    """Whether it is skipped if the deletion log has a cutoff for its user that covers its timestamp."""
    deletes_user: bool = False
    generates_messages: bool = False
    """Whether its handler can return messages for other users, who may belong to other partitions."""


class MessageTypeTable:
    """The registry of `message_types`, indexed by name and by row code. As a collection, it has the names."""

    def __init__(self, message_types: Iterable[MessageType]) -> None:
        self._by_row_code: dict[int, MessageType] = {}
        self._by_name: dict[str, MessageType] = {}
        self._variants_by_name: dict[str, MessageType] = {}
        for message_type in message_types:
            self.register(message_type)

    def register(self, message_type: MessageType) -> None:
        """Add `message_type`. Raise `ValueError` if its name or row code is already registered."""
        by_name = self._variants_by_name if message_type.selector else self._by_name
        if message_type.name in by_name:
            raise ValueError(f"message type {message_type.name!r} is already registered")
        if message_type.row_code in self._by_row_code:
            raise ValueError(f"row_code {message_type.row_code} of {message_type.name!r} is already registered")
        by_name[message_type.name] = message_type
        self._by_row_code[message_type.row_code] = message_type

    def __iter__(self) -> Iterator[str]:
        return iter(self._by_name)

    def __len__(self) -> int:
        return len(self._by_name)

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and name in self._by_name

    @property
    def entries(self) -> list[MessageType]:
        """All entries, including variants."""
        return list(self._by_row_code.values())

    @property
    def names(self) -> list[str]:
        """The valid values of the `type` field."""
        return list(self._by_name)

    @property
    def broadcast_names(self) -> list[str]:
        """The names of the types that have no user, and are sent to every partition."""
        return [message_type.name for message_type in self.entries if message_type.routing is Routing.BROADCAST]

    @property
    def specific_fields(self) -> dict[str, Field]:
        """The type-specific fields of all schemas, by name."""
        return {field.name: field for message_type in self.entries for field in message_type.schema.fields}

    def get_type(self, message: Any) -> MessageType:
        """Return the entry for `message`, which is a `Message` or the unvalidated fields of one."""
        variant = self._variants_by_name.get(message.type)
        if variant and variant.selector and variant.selector(message):
            return variant
        return self._by_name[message.type]

    def get_by_row_code(self, row_code: int) -> MessageType:
        """Return the entry that has `row_code`."""
        return self._by_row_code[row_code]

    def get_mask(self, row_codes: np.ndarray, predicate: Callable[[MessageType], bool]) -> np.ndarray:
        """Return, for each of `row_codes`, whether its entry satisfies `predicate`."""
        return self._map_row_codes(row_codes, predicate, np.bool_)

    def get_stored_codes(self, row_codes: np.ndarray) -> np.ndarray:
        """Return the `stored_code` for each of `row_codes`."""
        return self._map_row_codes(row_codes, lambda message_type: message_type.stored_code, np.uint32)

    def _map_row_codes(self, row_codes: np.ndarray, get_value: Callable[[MessageType], Any], dtype: type) -> np.ndarray:
        values = np.zeros(max(self._by_row_code) + 1, dtype)
        for message_type in self.entries:
            values[message_type.row_code] = get_value(message_type)
        return values[row_codes]


def _validate_version(message: Message) -> None:
    if not _VERSION_PATTERN.fullmatch(message.version or ""):
        raise InvalidRecordError("invalid", "a version is up to 64 letters, digits, _ and -")


def _validate_alias(message: Message) -> None:
    if message.to == message.user:
        raise InvalidRecordError("invalid", "an alias needs two ids, but `to` equals `user`")


_EVENT_SCHEMA = Schema(timestamp=TimestampPolicy.ACTIVITY, is_item_event=True, has_event_id=True)
_QUERY_SCHEMA = Schema(
    fields=(
        Field("id", FieldFormat.REQUEST_ID, is_required=False),
        Field("exclude", FieldFormat.ITEM_LIST, is_required=False, max_items=MAX_FILTER_ITEMS),
        Field("only", FieldFormat.ITEM_LIST, is_required=False, max_items=MAX_FILTER_ITEMS, keeps_empty_list=True),
    ),
    timestamp=TimestampPolicy.ACTIVITY,
)

MESSAGE_TYPES = MessageTypeTable(
    [
        MessageType(
            name="event",
            row_code=RowCode.EVENT,
            stored_code=0,
            schema=_EVENT_SCHEMA,
            is_batched=True,
            counts_as_event=True,
            checks_deletion_log=True,
        ),
        MessageType(
            name="query",
            row_code=RowCode.QUERY,
            stored_code=4,
            schema=_QUERY_SCHEMA,
            is_batched=True,
            checks_deletion_log=True,
        ),
        # A micro-batch has one exclusion mask, so a query with its own filter runs alone.
        MessageType(
            name="query",
            selector=lambda message: bool(message.exclude) or message.only is not None,
            row_code=RowCode.FILTERED_QUERY,
            stored_code=4,
            schema=_QUERY_SCHEMA,
            checks_deletion_log=True,
        ),
        MessageType(
            name="forget",
            row_code=RowCode.FORGET,
            stored_code=5,
            schema=Schema(
                timestamp=TimestampPolicy.BOUNDED,
                forbidden_fields={"item": "a forget erases the whole user, so it can't name an item"},
            ),
            routing=Routing.FORWARDABLE,
            handler=f"{_HANDLERS}.user_deletion:handle_forget",
            outcome=Outcome.FORGET,
            deletes_user=True,
            generates_messages=True,
        ),
        MessageType(
            name="model",
            row_code=RowCode.MODEL,
            stored_code=6,
            schema=Schema(fields=(Field("version"),), validate=_validate_version),
            routing=Routing.BROADCAST,
            handler=f"{_HANDLERS}.model_versions:handle_model",
            outcome=Outcome.MODEL,
        ),
        MessageType(
            name="signal",
            row_code=RowCode.SIGNAL,
            stored_code=12,
            schema=Schema(
                fields=(Field("item", is_required=False), Field("name")),
                timestamp=TimestampPolicy.ACTIVITY,
                has_event_id=True,
            ),
            is_batched=True,
            checks_deletion_log=True,
        ),
        MessageType(
            name="shown",
            row_code=RowCode.SHOWN,
            stored_code=8,
            schema=Schema(
                fields=(
                    Field("items", FieldFormat.ITEM_LIST, max_items=MAX_IMPRESSION_ITEMS),
                    Field("surface", FieldFormat.LABEL, is_required=False),
                    Field("variant", FieldFormat.LABEL, is_required=False),
                ),
                timestamp=TimestampPolicy.ACTIVITY,
            ),
            is_batched=True,
            checks_deletion_log=True,
        ),
        MessageType(
            name="alias",
            row_code=RowCode.ALIAS,
            stored_code=9,
            schema=Schema(fields=(Field("to"),), timestamp=TimestampPolicy.BOUNDED, validate=_validate_alias),
            handler=f"{_HANDLERS}.user_merge:handle_alias",
            outcome=Outcome.ALIAS,
            generates_messages=True,
        ),
        # An event that an alias has moved to the new user id.
        MessageType(
            name="folded",
            row_code=RowCode.FOLDED,
            stored_code=7,
            schema=_EVENT_SCHEMA,
            is_batched=True,
            counts_as_event=True,
            checks_deletion_log=True,
        ),
        # An alias notice follows those events, and tells the new user's partition which id was merged.
        MessageType(
            name="folded",
            selector=lambda message: not is_absent(message.alias),
            row_code=RowCode.ALIAS_NOTICE,
            stored_code=10,
            schema=Schema(fields=(Field("alias"),), timestamp=TimestampPolicy.OPTIONAL),
            handler=f"{_HANDLERS}.user_merge:handle_alias_notice",
            outcome=Outcome.FOLDED,
            generates_messages=True,
        ),
        MessageType(
            name="rename",
            row_code=RowCode.RENAME,
            stored_code=11,
            schema=Schema(fields=(Field("to"), Field("item"))),
            routing=Routing.BROADCAST,
            handler=f"{_HANDLERS}.item_edits:handle_rename",
            outcome=Outcome.EDIT,
        ),
        MessageType(
            name="withdraw",
            row_code=RowCode.WITHDRAW,
            stored_code=11,
            schema=Schema(fields=(Field("item"),)),
            routing=Routing.BROADCAST,
            handler=f"{_HANDLERS}.item_edits:handle_withdraw",
            outcome=Outcome.EDIT,
        ),
        MessageType(
            name="restore",
            row_code=RowCode.RESTORE,
            stored_code=11,
            schema=Schema(fields=(Field("item"),)),
            routing=Routing.BROADCAST,
            handler=f"{_HANDLERS}.item_edits:handle_restore",
            outcome=Outcome.EDIT,
        ),
    ]
)


def encode_message(message: Message) -> bytes:
    """Return JSON that decodes to `message`, except for its `received` timestamp."""
    fields = msgspec.to_builtins(message)
    fields.pop("received", None)
    if message.is_forwarded:
        del fields["is_forwarded"]
        fields["id"] = FORWARDED_MESSAGE_ID
    if message.utc_offset is not None:
        fields["timezone"] = format_utc_offset(fields.pop("utc_offset"))
    return msgspec.json.encode(fields)
