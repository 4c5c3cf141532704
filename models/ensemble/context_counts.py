"""Decaying counts of each item in each context, such as an hour, a location or the value of a context field.

Each row of counts is sorted by a 32-bit key: a 24-bit context key, followed by an 8-bit local item id.
"""

from ..core.batch import ItemIdRemapping
from ..core.dtypes import Records, stored_record
from ..core.intrinsics import row_view, slice_view
from ..core.jit import inline, kernel
from ..core.ragged_array import RaggedArray, insert_value, resize_row, search_sorted

_ITEM_BITS = 8
ITEM_MASK = 2**_ITEM_BITS - 1
"""Selects the item id from the key of an entry."""
_CONTEXT_MASK = 0xFFFFFF
_CONTEXT_TYPE_LIMIT = 32

_ENTRY_DTYPE = stored_record(key=("key", "u4"), count=("count", "f4"))
_VISIT_DECAY = 0.99
_DECAY_INTERVAL_EVENTS = 1024
_PERIODIC_DECAY = 0.93
_PRUNE_THRESHOLD = 0.05


def create_context_counts(max_inserts_per_input: int) -> RaggedArray:
    """Return empty counts, to which one model input adds at most `max_inserts_per_input` entries."""
    return RaggedArray.create(_ENTRY_DTYPE, max_inserts_per_input)


@inline
def compute_context_key(context_type: int, value: int) -> int:
    """Return the key of the context `value` of `context_type`. It is never 0 if `context_type` is from 1 to 31."""
    return (value * _CONTEXT_TYPE_LIMIT + context_type) & _CONTEXT_MASK


@inline
def find_context_range(entries: Records, context_key: int) -> tuple[int, int]:
    """Return the start index and the number of the `entries` that belong to `context_key`."""
    start = search_sorted(entries, context_key << _ITEM_BITS)
    end = start
    while end < len(entries) and entries[end].key >> _ITEM_BITS == context_key:
        end += 1
    return start, end - start


@inline
def increment_context_count(counts: RaggedArray, row_index: int, context_key: int, item_id: int) -> None:
    """In row `row_index` of `counts`, decay the counts of `context_key` and then add 1 to that of `item_id`."""
    entries = row_view(counts, row_index)
    key = context_key << _ITEM_BITS | item_id
    index, entry_count = find_context_range(entries, context_key)
    for entry in slice_view(entries, index, entry_count):
        entry.count *= _VISIT_DECAY
        index += entry.key < key
    if index == len(entries) or entries[index].key != key:
        insert_value(counts, row_index, index).key = key
    row_view(counts, row_index)[index].count += 1


@inline
def decay_context_counts(counts: RaggedArray, row_index: int, event_count: int, max_entries: int) -> None:
    """Decay and prune row `row_index` of `counts` if `event_count` is a multiple of the decay interval.

    If the row exceeds `max_entries`, also prune its lowest counts until it has at most three quarters of that number.
    """
    is_over_limit = len(row_view(counts, row_index)) > max_entries
    decay = _PERIODIC_DECAY if event_count % _DECAY_INTERVAL_EVENTS == 0 else 1.0
    threshold = _PRUNE_THRESHOLD
    while decay < 1 or (is_over_limit and len(row_view(counts, row_index)) > max_entries * 3 // 4):
        entries = row_view(counts, row_index)
        retained_count = 0
        for entry in entries:
            decayed_count = entry.count * decay
            if decayed_count >= threshold:
                entries[retained_count].key = entry.key
                entries[retained_count].count = decayed_count
                retained_count += 1
        resize_row(counts, row_index, retained_count)
        decay = 1.0
        threshold *= 1.1


@kernel
def remap_context_counts(counts: RaggedArray, remapping: ItemIdRemapping) -> None:
    """Apply `remapping` to the item ids in `counts`, and drop the entries of removed items."""
    for index in range(len(remapping.model_rows)):
        entries = row_view(counts, remapping.model_rows[index])
        retained_count = 0
        for entry in entries:
            item_id = remapping.new_ids[remapping.starts[index] + (entry.key & ITEM_MASK)]
            if item_id:
                context_key = entry.key >> _ITEM_BITS
                entries[retained_count].key = context_key << _ITEM_BITS | item_id
                entries[retained_count].count = entry.count
                retained_count += 1
        resize_row(counts, remapping.model_rows[index], retained_count)
