"""An inverted index from items to the latest sessions of each model row, for the nearest-neighbour models.

The events are entries in a ring buffer, linked by item and by session. An entry is identified by its serial number,
which starts at 1, and is stored at `serial & (capacity - 1)`. A link is a difference of serial numbers, and 0 means no
link. A session's first entry also describes the session, which leaves the index when that entry is overwritten.
"""

from typing import Annotated, NamedTuple

import numpy as np

from .core.batch import InputBatch, ItemIdRemapping, ModelInput
from .core.dtypes import Records, define_record, stored_record
from .core.intrinsics import fill_zeros, prefetch, row_view, slice_view
from .core.jit import inline, kernel
from .core.prefetching import PREFETCH_GROUP_SIZE, get_prefetch_count
from .core.ragged_array import RaggedArray, get_ring_entry, has_capacity, has_capacity_for, resize_row
from .core.state_schema import OWNER, USER, ItemIds
from .core.stored_names import SCRATCH, Stored

MAX_ENTRIES_PER_INPUT = 3
_PREFETCH_ITEM_COUNT = 3
_MAX_PREFETCH_CHAIN_LENGTH = 64

_ENTRY_DTYPE = stored_record(
    item_id=("item", "u4"),
    # Backward to the previous entry with the same item.
    same_item_offset=("to_same_item", "i4"),
    # Backward to the previous entry of the session. From a first entry, to the first of the user's previous session.
    previous_offset=("to_previous", "i4"),
    # From a first entry, forward to the session's last entry. From any other, a negative offset to the first entry.
    boundary_offset=("to_end", "i4"),
    user_key=("user", "i4"),
    position=("position", "u1"),  # in the session, starting at 1
    # Searches skip the entry, because its item recurs later in the session or it was appended as unsearchable.
    is_superseded=("superseded", "?"),
    distinct_item_count=("distinct", "u1"),  # only in a first entry
    last_timestamp=("time", "f8"),  # only in a first entry: the time of the session's last event
)
_ITEM_DTYPE = stored_record(newest_serial=("newest", "i8"), event_count=("events", "i8"))
_TOTALS_DTYPE = stored_record(newest_serial=("newest", "i8"), session_count=("sessions", "i8"))
_CURSOR_DTYPE = stored_record(first_serial=("first", "i8"), session_index=("session", "i8"))
_PREFETCH_CURSOR_DTYPE = define_record(row_start="i8", oldest_serial="i8", serial="i8")


class SessionIndex(NamedTuple):
    """The session indexes of all model rows."""

    entries: Annotated[RaggedArray, Stored("entries"), OWNER, ItemIds("item")]
    items: Annotated[RaggedArray, Stored("items"), OWNER]  # each row by item id
    totals: Annotated[Records, Stored("totals"), OWNER]
    cursors: Annotated[Records, Stored("cursors"), USER]  # the user's latest session
    scratch_prefetch_cursors: Annotated[Records, SCRATCH]

    @classmethod
    def create_empty(cls) -> SessionIndex:
        """Create an index without entries."""
        return cls(
            entries=RaggedArray.create(_ENTRY_DTYPE, MAX_ENTRIES_PER_INPUT),
            items=RaggedArray.create(_ITEM_DTYPE),
            totals=np.zeros(1, _TOTALS_DTYPE),
            cursors=np.zeros(1, _CURSOR_DTYPE),
            scratch_prefetch_cursors=np.zeros(PREFETCH_GROUP_SIZE, _PREFETCH_CURSOR_DTYPE),
        )

    def erase_users(self, user_keys: np.ndarray, capacity: int) -> None:
        """Zero the entries of `user_keys` in the shared row, a ring buffer of `capacity` entries."""
        entries = self.entries.get_row(0)
        erased_mask = np.isin(entries["user_key"], user_keys)
        if erased_mask.any():
            entries[erased_mask] = 0
            _rebuild_item_chains(self, 0, capacity)


@inline
def index_has_capacity(index: SessionIndex, model_input: ModelInput) -> bool:
    """Return whether `index` has capacity for the entries and the item of `model_input`."""
    return has_capacity(index.entries) and has_capacity_for(index.items, model_input.max_item_id + 1)


@inline
def get_oldest_serial(index: SessionIndex, model_row: int, capacity: int) -> int:
    """Return the lowest serial number that the ring buffer of `model_row` has not overwritten."""
    return max(index.totals[model_row].newest_serial - capacity + 1, 1)


@inline
def append_entry(
    index: SessionIndex,
    model_input: ModelInput,
    item_id: int,
    is_session_start: bool,
    is_searchable: bool,
    capacity: int,
) -> None:
    """Append `item_id` to the user's latest session, or to a new one if `is_session_start` or the latest has expired.

    Unless `is_searchable`, a search for `item_id` does not find the session through this entry.
    """
    model_row = model_input.model_row
    totals = index.totals[model_row]
    totals.newest_serial += 1
    serial = totals.newest_serial
    oldest_serial = get_oldest_serial(index, model_row, capacity)
    entry = get_ring_entry(index.entries, model_row, serial, capacity)
    if len(row_view(index.items, model_row)) <= item_id:
        resize_row(index.items, model_row, item_id + 1)
    entries = row_view(index.entries, model_row)
    items = row_view(index.items, model_row)

    # Remove the overwritten entry from the counts.
    if entry.item_id:
        items[entry.item_id].event_count -= 1
    if entry.position == 1:
        totals.session_count -= 1

    item = items[item_id]
    entry.item_id = item_id
    entry.user_key = model_input.user_key
    entry.is_superseded = not is_searchable
    entry.same_item_offset = serial - item.newest_serial if item.newest_serial >= oldest_serial else 0
    if is_searchable:
        item.newest_serial = serial
    item.event_count += 1

    cursor = index.cursors[model_input.user_index]
    has_latest_session = cursor.first_serial >= oldest_serial
    if is_session_start or not has_latest_session:
        entry.previous_offset = serial - cursor.first_serial if has_latest_session else 0
        entry.position = 1
        entry.distinct_item_count = 1
        cursor.first_serial = serial
        totals.session_count += 1
    else:
        _extend_session(entries, cursor.first_serial, serial, is_searchable, capacity - 1)
    first_entry = entries[cursor.first_serial & (capacity - 1)]
    entry.boundary_offset = cursor.first_serial - serial
    first_entry.boundary_offset = serial - cursor.first_serial
    first_entry.last_timestamp = model_input.timestamp


@inline
def _extend_session(entries: Records, first_serial: int, serial: int, is_searchable: bool, mask: int) -> None:
    """Link entry `serial` to the end of the session that starts at `first_serial`."""
    entry = entries[serial & mask]
    first_entry = entries[first_serial & mask]
    earlier_serial = first_serial + first_entry.boundary_offset
    entry.previous_offset = serial - earlier_serial
    entry.position = entries[earlier_serial & mask].position + 1
    if is_searchable:
        while entries[earlier_serial & mask].item_id != entry.item_id and earlier_serial != first_serial:
            earlier_serial -= entries[earlier_serial & mask].previous_offset
        earlier_entry = entries[earlier_serial & mask]
        if earlier_entry.item_id == entry.item_id:
            earlier_entry.is_superseded = True
        else:
            first_entry.distinct_item_count += 1


@inline
def get_last_serial(entries: Records, first_serial: int, mask: int) -> int:
    """Return the serial number of the last entry of the session at `first_serial`. `mask` is `capacity - 1`."""
    return first_serial + entries[first_serial & mask].boundary_offset


@inline
def get_latest_session_length(index: SessionIndex, model_input: ModelInput, capacity: int) -> int:
    """Return the length of the latest session of the user of `model_input`, or 0 if it has left `index`."""
    first_serial = index.cursors[model_input.user_index].first_serial
    if first_serial < get_oldest_serial(index, model_input.model_row, capacity):
        return 0
    entries = row_view(index.entries, model_input.model_row)
    mask = capacity - 1
    return entries[get_last_serial(entries, first_serial, mask) & mask].position


@inline
def prefetch_chains(index: SessionIndex, batch: InputBatch, input_index: int, chain_length: int, capacity: int) -> None:
    """Prefetch `chain_length` entries for the latest items of each input of the group that starts at `input_index`."""
    all_entries = index.entries.values
    cursors = slice_view(index.scratch_prefetch_cursors, 0, get_prefetch_count(batch, input_index, all_entries))
    if not len(cursors):
        return
    for history_offset in range(min(batch.history.shape[1], _PREFETCH_ITEM_COUNT)):
        for offset, cursor in enumerate(cursors):
            model_row = batch.inputs[input_index + offset].model_row
            item_id = batch.history[input_index + offset, history_offset]
            items = row_view(index.items, model_row)
            cursor.row_start = index.entries.headers[model_row].start
            cursor.oldest_serial = get_oldest_serial(index, model_row, capacity)
            cursor.serial = items[item_id].newest_serial if item_id < len(items) else 0
        for _ in range(min(chain_length, _MAX_PREFETCH_CHAIN_LENGTH)):
            for cursor in cursors:
                position = cursor.row_start + (cursor.serial & (capacity - 1))
                # Branchless, so that the loads of all cursors overlap.
                cursor.serial -= all_entries[position].same_item_offset * (cursor.serial >= cursor.oldest_serial)
                prefetch(slice_view(all_entries, position + 2, 1))  # the rest of the entry's session


@kernel
def _rebuild_item_chains(index: SessionIndex, model_row: int, capacity: int) -> None:
    """Rebuild the links by item and the counts of `model_row`, so that nothing remains of erased entries."""
    entries = row_view(index.entries, model_row)
    items = row_view(index.items, model_row)
    totals = index.totals[model_row]
    fill_zeros(items)
    totals.session_count = 0
    for serial in range(get_oldest_serial(index, model_row, capacity), totals.newest_serial + 1):
        entry = entries[serial & (capacity - 1)]
        if entry.position == 1:
            totals.session_count += 1
        entry.same_item_offset = 0
        if entry.item_id:
            item = items[entry.item_id]
            entry.same_item_offset = serial - item.newest_serial if item.newest_serial else 0
            item.newest_serial = serial
            item.event_count += 1


@kernel
def remap_index_item_ids(index: SessionIndex, remapping: ItemIdRemapping, capacity: int) -> None:
    """Apply `remapping` to the entries of `index`. The entry of a removed item remains, with item id 0."""
    for position in range(len(remapping.model_rows)):
        model_row = remapping.model_rows[position]
        for entry in row_view(index.entries, model_row):
            entry.item_id = remapping.new_ids[remapping.starts[position] + entry.item_id]
        _rebuild_item_chains(index, model_row, capacity)
