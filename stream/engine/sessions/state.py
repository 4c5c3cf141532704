"""The arrays that hold each user's history and each item's session attributes."""

from typing import Annotated, NamedTuple

import numpy as np

from ....models.core.batch import ITEM_VISIBILITY_DTYPE, ItemIdRemapping
from ....models.core.dtypes import Records, stored_record
from ....models.core.ragged_array import RaggedArray
from ....models.core.state_schema import ITEM, USER, ItemIds
from ....models.core.stored_names import SCRATCH, Stored
from ..message_batch import MESSAGE_DTYPE
from .history import HISTORY_ENTRY_DTYPE
from .local_items import RECENT_ITEM_DTYPE, trim_local_items

CORRECTIONS = {
    "ahead": "were ahead of their records, and took their times",
    "leap": "were over a year from their user's last, and were taken to follow it",
    "back": "took their user's timeline back",
    "capped": "were past their user's allowance, and taught no shared model",
}
"""The metric label and the description of each correction that an event can need. The order is stored."""
CORRECTION_CLOCK_AHEAD, CORRECTION_CLOCK_JUMP, CORRECTION_CLOCK_RESET, CORRECTION_THROTTLED = range(len(CORRECTIONS))

_USER_DTYPE = stored_record(
    latest_timestamp=("latest", "f8"),  # The timestamp of the last event that was not late.
    query_timestamp=("asked_for", "f8"),  # The timestamp of the query that made the current prediction; 0 if none did.
    max_raw_timestamp=("highest", "f8"),  # The maximum of the uncorrected timestamps.
    last_raw_timestamp=("stated", "f8"),  # The uncorrected timestamp of the last message to arrive.
    last_record_timestamp=("received", "f8"),  # The record timestamp of the last event to arrive.
    clock_offset_seconds=("shift", "f8"),  # Corrects a clock that has jumped.
    origin_lat=("origin_lat", "f8"),  # The user's first location.
    origin_lon=("origin_lon", "f8"),
    event_count=("events", "i8"),  # Learned events.
    arrival_count=("arrivals", "i8"),  # Events and signals, excluding duplicates.
    last_seen=("last_seen", "i8"),  # The partition's event count at the user's last event.
    last_partition_arrival=("arrived_at", "i8"),  # The partition's arrival count at the user's last event.
    tokens_used=("spent", "f4"),  # See `rate_limit`.
    east_km=("x", "f4"),  # The last position, relative to the origin.
    north_km=("y", "f4"),
    last_fingerprint=("last_print", "u4"),
    whole_minute_streak=("whole_minutes", "i4"),  # Consecutive timestamps that were multiples of 60.
    utc_offset=("utc_offset", "i4"),
    session_count=("session", "i4"),
    has_location=("located", "?"),
    was_duplicate=("resending", "?"),  # This flag and the other `was_` flags describe the user's last event.
    was_late=("was_late", "?"),
    is_head_on_time=("is_head_on_time", "?"),  # The head's timestamp agrees with its record timestamp.
    is_discontinuous=("has_strayed", "?"),  # The last learned event is not the head.
    was_throttled=("was_capped", "?"),
    has_signals=("has_cues", "?"),
)
_ITEM_DTYPE = stored_record(
    last_seen=("last_seen", "i8"),  # The partition's event count at the item's last use.
    key=("key", "u4"),  # Identifies the item in every partition.
    starts_session=("starts_session", "?"),
    ends_session=("ends_session", "?"),
)
_TOTALS_DTYPE = stored_record(
    event_count=("events", "i8"),  # Including duplicates.
    max_item_id=("highest_item", "i8"),
    arrival_count=("arrivals", "i8"),  # Events, excluding duplicates.
    user_count=("users", "i8"),
    corrections=("corrections", "i8", len(CORRECTIONS)),
)


class SessionState(NamedTuple):
    """The sessionization state of a partition."""

    users: Annotated[Records, Stored("users"), USER]
    history: Annotated[RaggedArray, Stored("history"), USER, ItemIds("item")]
    """A ring buffer of each user's learned events."""
    fingerprints: Annotated[RaggedArray, Stored("fingerprints"), USER]
    recency: Annotated[RaggedArray, Stored("recency"), USER, ItemIds("item")]
    """Each user's distinct items, most recently used first."""
    local_to_global_ids: Annotated[RaggedArray, Stored("catalogue"), USER, ItemIds()]
    items: Annotated[Records, Stored("items"), ITEM]
    hidden_mask: Annotated[np.ndarray, Stored("hidden"), ITEM]
    item_visibility: Annotated[Records, Stored("audiences"), ITEM]
    totals: Annotated[Records, Stored("totals")]
    scratch_keys: Annotated[np.ndarray, SCRATCH, USER]
    """The hash of each user's id."""
    scratch_history_entry: Annotated[Records, SCRATCH]
    scratch_query: Annotated[Records, SCRATCH]

    @classmethod
    def create_empty(cls) -> SessionState:
        """Return a state with no users and no items. Index 0 of each array is reserved."""
        return cls(
            users=np.zeros(1, _USER_DTYPE),
            history=RaggedArray.create(HISTORY_ENTRY_DTYPE),
            fingerprints=RaggedArray.create(np.uint32),
            recency=RaggedArray.create(RECENT_ITEM_DTYPE),
            local_to_global_ids=RaggedArray.create(np.uint32),
            items=np.zeros(1, _ITEM_DTYPE),
            hidden_mask=np.zeros(1, bool),
            item_visibility=np.zeros(1, ITEM_VISIBILITY_DTYPE),
            totals=np.zeros(1, _TOTALS_DTYPE),
            scratch_keys=np.zeros(1, np.int32),
            scratch_history_entry=np.zeros(1, HISTORY_ENTRY_DTYPE),
            scratch_query=np.zeros(1, MESSAGE_DTYPE),
        )

    def trim_user_items(self, user_indices: np.ndarray, max_items: int) -> ItemIdRemapping:
        """Keep the `max_items` most recent items of each of `user_indices`, and return the change of local ids.

        If two local ids refer to one item, as they can after a rename, the lower one is kept.
        """
        sizes = self.local_to_global_ids.headers["size"][user_indices].astype(np.int64)
        remapping = ItemIdRemapping(user_indices, np.cumsum(sizes) - sizes, np.zeros(sizes.sum(), np.uint32))
        trim_local_items(self.recency, self.local_to_global_ids, self.history, remapping, max_items)
        return remapping
