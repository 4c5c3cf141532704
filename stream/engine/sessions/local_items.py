"""Each user's local item ids, and the list of the user's items in order of recency."""

from ....models.core.batch import ItemIdRemapping
from ....models.core.dtypes import stored_record
from ....models.core.intrinsics import row_view
from ....models.core.jit import inline, kernel
from ....models.core.ragged_array import RaggedArray, resize_row

RECENT_ITEM_DTYPE = stored_record(item=("item", "u4"), local_item_id=("own_id", "u4"))


@inline
def intern_local_item(
    recency: RaggedArray, local_to_global_ids: RaggedArray, user_index: int, item_id: int, move_to_front: bool
) -> int:
    """Return the local id of the global `item_id` for `user_index`, assigning the next id to a new item.

    With `move_to_front`, the item becomes the first of the user's row in `recency`.
    """
    recent_items = row_view(recency, user_index)
    index = 0
    while index < len(recent_items) and recent_items[index].item != item_id:
        index += 1
    if index == len(recent_items):
        resize_row(recency, user_index, index + 1)
        resize_row(local_to_global_ids, user_index, index + 2)  # Local id 0 is reserved.
        row_view(local_to_global_ids, user_index)[index + 1] = item_id
        recent_items = row_view(recency, user_index)
        recent_items[index].item = item_id
        recent_items[index].local_item_id = index + 1
    local_item_id = recent_items[index].local_item_id
    if move_to_front:
        for target_index in range(index, 0, -1):
            recent_items[target_index] = recent_items[target_index - 1]
        recent_items[0].item = item_id
        recent_items[0].local_item_id = local_item_id
    return local_item_id


@kernel
def trim_local_items(
    recency: RaggedArray,
    local_to_global_ids: RaggedArray,
    history: RaggedArray,
    remapping: ItemIdRemapping,
    max_items: int,
) -> None:
    """Keep the `max_items` most recent items of each user in `remapping`, and fill in its zeroed `new_ids`."""
    for index in range(len(remapping.model_rows)):
        user_index = remapping.model_rows[index]
        new_ids = remapping.new_ids[remapping.starts[index] :]
        recent_items = row_view(recency, user_index)
        global_ids = row_view(local_to_global_ids, user_index)

        # Mark the lowest local id of each retained item with 1.
        retained_count = 0
        for recent_item in recent_items:
            lowest_id = 1
            while global_ids[lowest_id] != recent_item.item:
                lowest_id += 1
            if retained_count < max_items and not new_ids[lowest_id]:
                recent_item.local_item_id = lowest_id
                recent_items[retained_count] = recent_item
                new_ids[lowest_id] = 1
                retained_count += 1

        # Renumber the marked ids consecutively, in their old order.
        next_id = 1
        for old_id in range(1, len(global_ids)):
            if new_ids[old_id]:
                new_ids[old_id] = next_id
                global_ids[next_id] = global_ids[old_id]
                next_id += 1
        resize_row(recency, user_index, retained_count)
        resize_row(local_to_global_ids, user_index, retained_count + 1)
        for recent_item in row_view(recency, user_index):
            recent_item.local_item_id = new_ids[recent_item.local_item_id]
        for entry in row_view(history, user_index):
            entry.local_item_id = new_ids[entry.local_item_id]
