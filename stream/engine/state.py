"""The in-memory state of one partition: arrays with a row for each item and for each active user."""

import contextlib
import copy
import functools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ...models.base import Estimator
from ...models.core import state_schema
from ...models.core.batch import MAX_USER_ITEMS, ItemIdRemapping
from ...models.core.dtypes import Records
from ...models.core.stored_names import get_stored_path
from ..settings import EngineSettings
from ..wire.patterns import compile_glob_patterns
from .buffers import BatchBuffers
from .handlers.impressions import ImpressionLabel, ImpressionState
from .item_overrides import ItemOverrides
from .model_set import ModelSet
from .plugins import PluginModel
from .prequential import PrequentialState, recompute_item_count_range
from .sessions.state import SessionState
from .vocabulary import Vocabulary, hash_name

_USER_ID_BYTES = 200  # An estimate for the string and its dict entry.
_ATTRIBUTES_BY_SECTION = {"timelines": "sessions", "scoreboard": "metrics", "shown": "impressions"}
"""The attributes of `PartitionState` that hold state that belongs to no model, by stored section name."""


class UserField(NamedTuple):
    """A state field that has one row per user."""

    section: str  # The stored section name: timelines, scoreboard, shown or models/NAME.
    path: tuple[str, ...]  # The Python attribute names, from the section's state.
    stored_path: str | None  # The stored path within the section, or None for a scratch field.
    item_ids: state_schema.ItemIds | None  # Where the field holds item ids, if it does.
    model: Estimator | None

    @property
    def name(self) -> str:
        """The full stored path. Only stored fields have one."""
        return f"{self.section}/{self.stored_path}"

    @property
    def has_global_ids(self) -> bool:
        """Whether the field holds item ids of the partition, as opposed to user-local ids or none."""
        return self.item_ids is not None and (not self.model or self.model.id_space == "shared")


class PartitionState:
    """All arrays of the models in `model_set` and of the engine itself, and the names of the items.

    Attributes
    ----------
    items
        The global item ids by name.
    sessions, metrics, impressions
        The state of the sessionizer, of the prequential evaluation and of the impression metrics.
    impression_labels
        The surface and variant of each row of `impressions.totals`.
    plugins
        The models that are written in plain Python, by name.
    reset_counts
        By model, how often its state was reset. Data in a user record from before the latest reset is ignored.
    user_fields, stored_fields
        All fields with a row per user, and those of them that are stored in user records.
    """

    def __init__(self, settings: EngineSettings, model_set: ModelSet) -> None:
        self.settings = settings
        self.model_set = model_set
        self.buffers = BatchBuffers(model_set)
        self.items = Vocabulary()
        self.item_overrides = ItemOverrides()
        self.sessions = SessionState.create_empty()
        self.metrics = PrequentialState.create_empty(len(model_set.ranking_models), settings.window)
        self.impressions = ImpressionState.create_empty()
        self.impression_labels: list[ImpressionLabel] = []
        self.plugins = {name: model for name, model in model_set.all_models.items() if isinstance(model, PluginModel)}
        self.reset_counts: dict[str, int] = {}

        self.user_fields = [
            UserField(section, path, get_stored_path(section_state, path), item_ids, model)
            for section, model, section_state in self.get_sections()
            for path, item_ids in state_schema.iterate_user_fields(section_state, not model or model.scope == "user")
        ]
        self.stored_fields = [field for field in self.user_fields if field.stored_path]
        self._container_fields = [
            field for field in self.user_fields if not isinstance(self.get_field(field), np.ndarray)
        ]
        # Each initial value has one row. A container's first array has its per-row headers.
        self._initial_values = [copy.deepcopy(self.get_field(field)) for field in self.user_fields]
        self._fixed_bytes_per_user = _USER_ID_BYTES + sum(
            value.nbytes if isinstance(value, np.ndarray) else value[0].nbytes for value in self._initial_values
        )

        self._hide_pattern = compile_glob_patterns(settings.hide)
        self._session_patterns_by_flag = {
            "starts_session": compile_glob_patterns(settings.session_start),
            "ends_session": compile_glob_patterns(settings.session_end),
        }
        self._temporary_item_ids: dict[str, int] = {}
        self._user_capacity = 0
        self._item_capacity = 0

    @property
    def event_count(self) -> int:
        """The number of events that have been processed."""
        return self.sessions.totals.item(0)[0]  # This is much faster than indexing by field name.

    def get_sections(self) -> list[tuple[str, Estimator | None, Any]]:
        """Return the stored name, the model if there is one, and the state tuple of each section."""
        sections: list[tuple[str, Estimator | None, Any]] = [
            (section, None, getattr(self, attribute)) for section, attribute in _ATTRIBUTES_BY_SECTION.items()
        ]
        return sections + [(f"models/{name}", model, model.state) for name, model in self.model_set.all_models.items()]

    def _get_section_state(self, field: UserField) -> Any:
        return field.model.state if field.model else getattr(self, _ATTRIBUTES_BY_SECTION[field.section])

    def get_field(self, field: UserField) -> Any:
        """Return the array or container that `field` refers to."""
        return functools.reduce(getattr, field.path, self._get_section_state(field))

    def set_field(self, field: UserField, value: Any) -> None:
        """Replace the array or container that `field` refers to with `value`."""
        section_state = state_schema.replace_field(self._get_section_state(field), field.path, value)
        if field.model:
            field.model.state = section_state
        else:
            setattr(self, _ATTRIBUTES_BY_SECTION[field.section], section_state)

    def get_allocated_bytes(self) -> int:
        """Return the size of all state arrays."""
        return sum(state_schema.get_allocated_bytes(section_state) for _, _, section_state in self.get_sections())

    def get_allocated_user_bytes(self) -> int:
        """Return the size of the per-user fields, including unused capacity."""
        return sum(state_schema.get_allocated_bytes(self.get_field(field)) for field in self.user_fields)

    def get_used_user_bytes(self, user_count: int) -> int:
        """Return the size of the data of the `user_count` active users, excluding unused capacity."""
        container_bytes = sum(self.get_field(field).get_used_bytes() for field in self._container_fields)
        return user_count * self._fixed_bytes_per_user + container_bytes

    def reserve_capacity(self, user_row_count: int = 0) -> None:
        """Ensure that every array has a row for each known item and `user_row_count` rows for users."""
        item_row_count = len(self.items.names)
        if user_row_count <= self._user_capacity and item_row_count <= self._item_capacity:
            return
        self._user_capacity = _get_grown_capacity(self._user_capacity, user_row_count)
        self._item_capacity = _get_grown_capacity(self._item_capacity, item_row_count)
        row_counts = {state_schema.USER: self._user_capacity, state_schema.ITEM: self._item_capacity}
        self.sessions = state_schema.reserve_rows(self.sessions, row_counts)
        self.metrics = state_schema.reserve_rows(self.metrics, row_counts)
        self.impressions = state_schema.reserve_rows(self.impressions, row_counts)
        self.buffers.reserve_capacity(self._item_capacity)
        for model in self.model_set.all_models.values():
            model.reserve_capacity(self._user_capacity, self._item_capacity)

    def apply_settings(self) -> None:
        """Update restored arrays for the settings that may change between runs."""
        self._user_capacity = 0
        self._item_capacity = 0
        self.reserve_capacity()
        self.update_item_flags(1, len(self.items.names))

    def clear_users(self, user_indices: np.ndarray) -> None:
        """Reset the rows at `user_indices` in every per-user field."""
        for field in self.user_fields:
            state_schema.clear_rows(self.get_field(field), user_indices)

    def clear_all_users(self) -> None:
        """Remove the rows of all active users, and free their memory."""
        for field, initial_value in zip(self.user_fields, self._initial_values, strict=True):
            self.set_field(field, copy.deepcopy(initial_value))
        self._user_capacity = 0
        self.reserve_capacity(1)

    def trim_user_items(self, user_indices: np.ndarray) -> None:
        """Reduce the items of each user in `user_indices` who exceeds `settings.user_items` to 3/4 of that limit."""
        item_limit = self.settings.user_items
        over_limit_indices = user_indices[self.sessions.recency.headers["size"][user_indices] > item_limit]
        if len(over_limit_indices):
            retained_count = max(item_limit * 3 // 4, 1)
            remapping = self.sessions.trim_user_items(np.unique(over_limit_indices).astype(np.int64), retained_count)
            self.remap_model_item_ids("user", remapping)

    def merge_duplicate_items(self, user_index: int) -> None:
        """Merge the items of the user at `user_index` that a rename made equal. Their models retain the older item."""
        self.remap_model_item_ids("user", self.sessions.trim_user_items(np.array([user_index]), MAX_USER_ITEMS + 1))
        for ranking in self.metrics.current_predictions[user_index]:
            _, first_positions = np.unique(ranking, return_index=True)
            ranking[np.setdiff1d(np.arange(len(ranking)), first_positions)] = 0

    def remap_model_item_ids(self, id_space: str, remapping: ItemIdRemapping) -> None:
        """Apply `remapping` to the models whose item ids are in `id_space`."""
        for model in self.model_set.all_models.values():
            if model.id_space == id_space:
                model.remap_item_ids(remapping)

    def intern_items(self, names: list[str]) -> np.ndarray:
        """Return the ids of the items `names`, and add the unknown ones.

        A new item is first in line for eviction until it has an event within its user's rate limit.
        """
        first_new_id = len(self.items.names)
        if self.item_overrides.renames:
            names = list(map(self.item_overrides.get_current_name, names))
        item_ids = self.items.intern_names(names)
        end_id = len(self.items.names)
        if end_id > first_new_id:
            self.reserve_capacity()
            self.sessions.items["last_seen"][first_new_id:end_id] = 1
            self.update_item_flags(first_new_id, end_id)
            new_names = self.items.names[first_new_id:]
            for model in self.model_set.all_models.values():
                model.add_items(first_new_id, new_names)
        return item_ids

    @contextlib.contextmanager
    def assign_temporary_ids(self, names: list[str]) -> Iterator[np.ndarray]:
        """Yield the ids of the items `names`. Unknown items have ids only within the block, and reach no model."""
        first_new_id = len(self.items.names)
        temporary_ids = self._temporary_item_ids
        for name in names:
            if name not in self.items:
                temporary_ids.setdefault(name, first_new_id + len(temporary_ids))
        try:
            self.items.names += temporary_ids
            self.reserve_capacity()
            self.update_item_flags(first_new_id, len(self.items.names))
            yield np.array([self.items.get(name) or temporary_ids.get(name, 0) for name in names], np.uint32)
        finally:
            added_ids = np.arange(first_new_id, len(self.items.names))
            state_schema.clear_rows(self.sessions.items, added_ids)
            self.sessions.hidden_mask[added_ids] = False
            del self.items.names[first_new_id:]
            temporary_ids.clear()

    def get_item_id(self, name: str) -> int:
        """Return the id of the item with the current or former name `name`, or 0 if it is unknown."""
        name = self.item_overrides.get_current_name(name)
        return self.items.get(name) or self._temporary_item_ids.get(name, 0)

    def get_item_ids(self, names: Iterable[str]) -> np.ndarray:
        """Return `get_item_id` of each of `names`."""
        return np.fromiter(map(self.get_item_id, names), np.int64)

    def get_item_key(self, name: str) -> int:
        """Return the hash of the original name of the item `name`, which a rename does not change."""
        name = self.item_overrides.get_current_name(name)
        return hash_name(self.item_overrides.original_names.get(name, name))

    def map_signal_item_keys(self, rows: Records) -> Records:
        """Return the message `rows` with the item key of each signal replaced by that of the item's original name."""
        if not self.item_overrides.original_names or not rows["signal_item_key"].any():
            return rows
        original_keys = self.item_overrides.get_original_keys()
        rows = rows.copy()
        rows["signal_item_key"] = [original_keys.get(key, key) for key in rows["signal_item_key"].tolist()]
        return rows

    @property
    def has_hidden_items(self) -> bool:
        """Whether any item can be hidden."""
        return bool(self.settings.hide or self.item_overrides.withdrawn)

    def is_hidden(self, name: str) -> bool:
        """Return whether the item `name` is withdrawn or matches `settings.hide`."""
        return name in self.item_overrides.withdrawn or bool(self._hide_pattern and self._hide_pattern.match(name))

    def update_item_flags(self, start_id: int, end_id: int) -> None:
        """Recompute the key and the flags that depend on the name, for the ids in `range(start_id, end_id)`."""
        names = self.items.names[start_id:end_id]
        rows = self.sessions.items[start_id:end_id]
        rows["key"] = list(map(self.get_item_key if self.item_overrides.renames else hash_name, names))
        is_hidden = list(map(self.is_hidden, names)) if self.has_hidden_items else False
        self.sessions.hidden_mask[start_id:end_id] = is_hidden
        for flag, pattern in self._session_patterns_by_flag.items():
            rows[flag] = [bool(pattern.match(name)) for name in names] if pattern else False

    def recount_items(self) -> None:
        """Recompute the totals that depend on the number of items."""
        max_item_id = len(self.items.names) - 1
        self.sessions.totals["max_item_id"] = max_item_id
        recompute_item_count_range(self.metrics, max_item_id)


def _get_grown_capacity(capacity: int, required_count: int) -> int:
    """Return `capacity` if it holds `required_count` rows, and otherwise that count plus a margin for growth."""
    return capacity if required_count <= capacity else required_count + required_count // 8 + 16
