"""Changes to the items of a partition's `state`: withdrawal, renaming, eviction, publication and erasure."""

import numpy as np

from ...models.core import state_schema
from ...models.core.batch import MULTIPLE_USERS, ItemIdRemapping
from .state import PartitionState
from .vocabulary import Vocabulary


def set_item_withdrawn(state: PartitionState, name: str, is_withdrawn: bool) -> None:
    """Withdraw the item `name` from all predictions if `is_withdrawn` is set, and otherwise restore it."""
    if is_withdrawn:
        state.item_overrides.withdrawn.add(name)
    else:
        state.item_overrides.withdrawn.discard(name)
    if item_id := state.items.get(name):
        state.update_item_flags(item_id, item_id + 1)


def rename_item(state: PartitionState, old_name: str, new_name: str) -> None:
    """Rename the item `old_name` to `new_name`.

    If both names are known, no user may be active. Shared models then retain the counts of a public item rather
    than those of a private one, and otherwise the counts of the item with more events.
    """
    state.item_overrides.rename(old_name, new_name, is_new_in_use=new_name in state.items)
    item_ids = [item_id for name in (old_name, new_name) if (item_id := state.items.get(name))]
    if not item_ids:
        return
    visibility = state.sessions.item_visibility
    event_counts = state.metrics.item_counts
    item_ids.sort(key=lambda item_id: (visibility["public_from"][item_id] == 0, -int(event_counts[item_id])))
    retained_id, *dropped_ids = item_ids
    if len(set(visibility["sole_user_key"][item_ids])) > 1:
        visibility["sole_user_key"][retained_id] = MULTIPLE_USERS
    state.items.release(np.array(item_ids), reuse=False)
    state.items[new_name] = retained_id
    state.items.names[retained_id] = new_name
    state.update_item_flags(retained_id, retained_id + 1)
    for dropped_id in dropped_ids:  # Its counts remain under the id, which is visible to no user, until eviction.
        visibility[dropped_id] = 0
        state.sessions.items["last_seen"][dropped_id] = 0


def evict_items(state: PartitionState, retained_count: int) -> None:
    """Evict all but the `retained_count` most recently seen items, and make the remaining ids contiguous.

    No user may be active. Stored users are unaffected, because their records refer to items by name.
    """
    names = state.items.names
    ids_by_recency = 1 + np.argsort(state.sessions.items["last_seen"][1 : len(names)], kind="stable")
    is_retained = np.zeros(len(names), bool)
    is_retained[ids_by_recency[-retained_count:]] = True
    is_retained &= np.array(list(map(bool, names)))
    new_ids = np.where(is_retained, np.cumsum(is_retained), 0).astype(np.uint32)
    state.items = Vocabulary(["", *(names[item_id] for item_id in np.flatnonzero(is_retained).tolist())])
    state.remap_model_item_ids("shared", ItemIdRemapping(np.zeros(1, np.int64), np.zeros(1, np.int64), new_ids))
    state_schema.remap_item_rows(state.sessions, new_ids)
    state_schema.remap_item_rows(state.metrics, new_ids)
    state.recount_items()


def intern_public_items(state: PartitionState, names: list[str]) -> np.ndarray:
    """Return the ids of the items `names`, which had several users in other partitions, and make them public."""
    item_ids = state.intern_items(names)
    _mark_items_public(state, item_ids)
    state.sessions.items["last_seen"][item_ids] = max(state.event_count, 1)
    if state.sessions.totals["max_item_id"][0] != len(state.items.names) - 1:
        state.recount_items()
    return item_ids


def _mark_items_public(state: PartitionState, item_ids: np.ndarray) -> None:
    """Make `item_ids` visible to all users. They must have had several users in other partitions."""
    visibility = state.sessions.item_visibility
    private_ids = item_ids[visibility["public_from"][item_ids] == 0]
    visibility["public_from"][private_ids] = max(state.event_count, 1)
    visibility["sole_user_key"][item_ids] = MULTIPLE_USERS


def erase_from_shared_state(state: PartitionState, user_keys: np.ndarray) -> None:
    """Erase the sessions of `user_keys` from shared models, and the names of the items that only they used."""
    for model in state.model_set.all_models.values():
        model.erase_users(user_keys)
    visibility = state.sessions.item_visibility[: len(state.items.names)]
    visibility["first_user_key"][np.isin(visibility["first_user_key"], user_keys)] = MULTIPLE_USERS
    item_ids = np.flatnonzero(np.isin(visibility["sole_user_key"], user_keys))
    # The counts remain under the ids, which are visible to no user, until eviction.
    state.items.release(item_ids, reuse=False)
    visibility["sole_user_key"][item_ids] = MULTIPLE_USERS
    state.sessions.items["last_seen"][item_ids] = 0
