"""Tracks which users have used each item. `is_item_visible` reads this to decide who may be shown the item."""

import numpy as np

from ....models.core.batch import MULTIPLE_USERS
from ....models.core.dtypes import Record, Records
from ....models.core.jit import inline, kernel


@inline
def record_item_holder(visibility: Record, user_key: int) -> None:
    """Record in an item's `visibility` that the state of the user with `user_key` refers to the item."""
    is_sole_user = visibility.sole_user_key == 0 or visibility.sole_user_key == user_key
    visibility.sole_user_key = user_key if is_sole_user else MULTIPLE_USERS


@inline
def record_item_use(visibility: Record, user_key: int, event_count: int, is_public: bool) -> None:
    """Record in an item's `visibility` that `user_key` used it when the partition had `event_count` events.

    The item becomes public when a second user uses it, or immediately with `is_public`.
    """
    if not visibility.first_user_key:
        visibility.first_user_key = user_key
        visibility.first_user_from = event_count
    if not visibility.public_from and (is_public or visibility.first_user_key != user_key):
        visibility.public_from = event_count
        visibility.sole_user_key = MULTIPLE_USERS


@kernel
def record_item_holders(item_visibility: Records, item_ids: np.ndarray, user_keys: np.ndarray) -> None:
    """Call `record_item_holder` on `item_visibility` for each pair of `item_ids` and `user_keys`."""
    for index in range(len(item_ids)):
        record_item_holder(item_visibility[item_ids[index]], user_keys[index])
