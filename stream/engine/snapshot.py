"""Snapshots: the form in which state leaves and enters an engine.

`Engine.create_snapshot` and `Engine.restore_snapshot` delegate to this module. How a snapshot is stored is up to the
package `stream.state`.
"""

import dataclasses
from typing import Any

import msgspec
import numpy as np

from ...models.core.state_schema import export_arrays, import_arrays, reindex_axis, reserve_capacity
from ...models.core.stored_names import StoredNameError, check_known_names
from ..errors import NextappError
from .compatibility import IncompatibleStateError, StateConfig
from .handlers.impressions import ImpressionLabel
from .item_lifecycle import erase_from_shared_state
from .item_overrides import ItemOverrides
from .plugin_invoker import PluginError
from .prequential import PrequentialState
from .state import PartitionState
from .users.cache import UserCache
from .users.deletion_log import DeletionLog
from .users.record import RecordSchema
from .users.store import UserStore
from .versions import NeuralStatus
from .vocabulary import Vocabulary

_ITEMS_PATH = "items"
_OUTCOMES_PATH = "outcomes"
_DELETION_LOG_PREFIX = "ledger/"


class SharedSnapshotHeader(msgspec.Struct, frozen=True):
    """The part of the shared state that is not in arrays."""

    ranking_models: list[str] = msgspec.field(name="scored")  # the labels of the metric arrays' model axis
    model_metadata: dict[str, msgspec.Raw] = msgspec.field(name="layouts")  # JSON, by model name
    neural_status: NeuralStatus = msgspec.field(name="neural")
    reset_counts: dict[str, int] = msgspec.field(name="resets", default_factory=dict)
    impression_labels: list[ImpressionLabel] = msgspec.field(name="labels", default_factory=list)
    item_overrides: ItemOverrides = msgspec.field(name="edits", default_factory=ItemOverrides)


@dataclasses.dataclass
class SharedSnapshot:
    """All of an engine's state outside the user records: a JSON `header`, and `arrays` by stored path."""

    header: SharedSnapshotHeader
    arrays: dict[str, np.ndarray]

    @property
    def outcome_counts(self) -> np.ndarray:
        """The number of messages with each `Outcome`. An older release may have fewer entries."""
        return self.arrays[_OUTCOMES_PATH]

    @property
    def deletion_log(self) -> DeletionLog:
        """The partition's deletion log."""
        tables = {
            path.removeprefix(_DELETION_LOG_PREFIX): array
            for path, array in self.arrays.items()
            if path.startswith(_DELETION_LOG_PREFIX)
        }
        return DeletionLog.from_stored_arrays(tables)

    def drop_model(self, model_name: str) -> SharedSnapshot:
        """Return a snapshot without the state of `model_name`.

        The model's metrics are dropped when the snapshot is restored, and its per-user state when each user is loaded.
        """
        header = self.header
        new_header = msgspec.structs.replace(
            header,
            ranking_models=["" if name == model_name else name for name in header.ranking_models],
            model_metadata={name: metadata for name, metadata in header.model_metadata.items() if name != model_name},
            reset_counts=header.reset_counts | {model_name: header.reset_counts.get(model_name, 0) + 1},
        )
        arrays = {path: array for path, array in self.arrays.items() if not path.startswith(f"models/{model_name}/")}
        return SharedSnapshot(new_header, arrays)


@dataclasses.dataclass(frozen=True, kw_only=True)
class PartitionSplit:
    """The corrections to shared state that a partition inherits from its source partition in a repartition.

    Attributes
    ----------
    departed_user_keys
        The hashes of the source's users who now belong to other partitions. This partition will not receive their
        forget messages, so they are erased from its shared state now.
    deletion_log
        The union of all sources' deletion logs.
    keeps_impression_totals
        True for only one of the partitions that have the same source, so that the totals are counted once.
    """

    departed_user_keys: np.ndarray
    deletion_log: DeletionLog
    keeps_impression_totals: bool


@dataclasses.dataclass(frozen=True, kw_only=True)
class EngineSnapshot:
    """The complete state of an engine between two messages.

    The shared state is a copy, but the users are not copied: they are the rows of `user_store` up to `last_row_id`.
    To read them while the engine continues, first set `user_store.checkpoint_row_id` to `last_row_id`, which makes
    those rows immutable. An engine that restores a snapshot takes ownership of its arrays and of `user_store`.

    Attributes
    ----------
    config
        The configuration under which the state was learned.
    shared
        The state that belongs to no single user.
    user_store, last_row_id
        The database of user records, and the highest of its row ids that the snapshot includes.
    record_schemas
        The schemas that those records may have.
    user_count, item_count, event_count
        The numbers of users, of known items, and of events processed.
    split
        Set only by `SnapshotRedistributor`, when `shared` comes from another partition.
    """

    config: StateConfig
    shared: SharedSnapshot
    user_store: UserStore
    last_row_id: int
    record_schemas: list[RecordSchema]
    user_count: int
    item_count: int
    event_count: int
    split: PartitionSplit | None = None


def export_snapshot(
    state: PartitionState, user_cache: UserCache, outcome_counts: np.ndarray, neural_status: NeuralStatus
) -> EngineSnapshot:
    """Flush `user_cache`, and return a snapshot of it, `state`, `outcome_counts` and `neural_status`."""
    user_cache.load_unsaved_plugin_users()
    user_cache.flush_dirty_users()

    arrays = {
        _OUTCOMES_PATH: outcome_counts.copy(),
        _ITEMS_PATH: np.frombuffer(msgspec.json.encode(state.items.names), np.uint8),
    }
    for key, table in user_cache.deletion_log.to_stored_arrays().items():
        arrays[_DELETION_LOG_PREFIX + key] = table
    user_field_paths = {field.name for field in state.stored_fields}
    for section, _, section_state in state.get_sections():
        arrays |= export_arrays(section_state, section, user_field_paths)

    models = state.model_set.all_models
    header = SharedSnapshotHeader(
        ranking_models=list(state.model_set.ranking_models),
        model_metadata={name: msgspec.Raw(msgspec.json.encode(model.metadata)) for name, model in models.items()},
        neural_status=neural_status,
        reset_counts=dict(state.reset_counts),
        impression_labels=list(state.impression_labels),
        item_overrides=state.item_overrides.copy(),
    )
    return EngineSnapshot(
        config=StateConfig.from_model_set(state.settings, state.model_set),
        shared=SharedSnapshot(header, arrays),
        user_store=user_cache.store,
        last_row_id=user_cache.store.last_row_id,
        record_schemas=list(user_cache.schemas.values()),
        user_count=user_cache.user_count,
        item_count=state.items.name_count,
        event_count=int(state.sessions.totals["event_count"][0]),
    )


def import_snapshot(snapshot: EngineSnapshot, state: PartitionState, user_cache: UserCache) -> None:
    """Load `snapshot` into the empty `state` and `user_cache`. See `Engine.restore_snapshot` for the errors."""
    if conflict := snapshot.config.find_conflict(StateConfig.from_model_set(state.settings, state.model_set)):
        raise conflict
    try:
        _check_array_paths(snapshot.shared, state)
        _import_shared_state(snapshot.shared, state)
    except StoredNameError as error:
        raise NextappError(str(error)) from None

    user_cache.deletion_log = snapshot.shared.deletion_log
    user_cache.store = snapshot.user_store
    user_cache.user_count = snapshot.user_count
    user_cache.schemas |= {schema.schema_id: schema for schema in snapshot.record_schemas}
    for schema in snapshot.record_schemas:  # Fail now, and not when a stored user is first loaded.
        user_cache.codec.check_schema(schema)

    if split := snapshot.split:
        erase_from_shared_state(state, split.departed_user_keys)
        # Each record's `last_seen` is relative to this count.
        state.sessions.totals["event_count"] = snapshot.event_count
        user_cache.deletion_log.update(split.deletion_log)
        if not split.keeps_impression_totals:
            state.impressions.totals["ranks"] = 0
            state.impressions.totals["moments"] = 0


def _check_array_paths(shared: SharedSnapshot, state: PartitionState) -> None:
    """Raise StoredNameError if `shared` has an array that no field of `state` would load."""
    user_field_paths = {field.name for field in state.stored_fields}
    known_paths = {_ITEMS_PATH, _OUTCOMES_PATH}
    known_paths.update(path for path in shared.arrays if path.startswith(_DELETION_LOG_PREFIX))
    for section, model, section_state in state.get_sections():
        if not model or section.removeprefix("models/") in shared.header.model_metadata:
            known_paths.update(export_arrays(section_state, section, user_field_paths))
    check_known_names(shared.arrays, known_paths, "arrays")


def _import_shared_state(shared: SharedSnapshot, state: PartitionState) -> None:
    header = shared.header
    user_field_paths = {field.name for field in state.stored_fields}

    def import_section(empty_state: Any, section: str) -> Any:
        return reserve_capacity(import_arrays(empty_state, shared.arrays, section, user_field_paths))

    state.items = Vocabulary(msgspec.json.decode(shared.arrays[_ITEMS_PATH].data))
    state.reset_counts = header.reset_counts
    state.impression_labels = header.impression_labels
    state.item_overrides = header.item_overrides
    state.sessions = import_section(state.sessions, "timelines")
    state.impressions = import_section(state.impressions, "shown")
    state.metrics = _convert_metrics(
        import_section(state.metrics, "scoreboard"),
        old_models=header.ranking_models,
        new_models=list(state.model_set.ranking_models),
        window_size=state.settings.window,
    )
    for name, metadata in header.model_metadata.items():
        model = state.model_set.all_models[name]
        try:
            model.restore_state(import_section(model.state, f"models/{name}"), msgspec.json.decode(metadata))
        except PluginError as error:  # If the engine continued, the next checkpoint would store an empty model.
            message = f"the model {name} raised {type(error.__cause__).__name__} in load"
            raise IncompatibleStateError(message, name) from error
    state.apply_settings()


def _convert_metrics(
    metrics: PrequentialState, old_models: list[str], new_models: list[str], window_size: int
) -> PrequentialState:
    """Reindex the model axes of `metrics` from `old_models` to `new_models`, and resize its sliding window."""
    recent_ranks = reindex_axis(metrics.recent_ranks, old_models, new_models)
    if len(recent_ranks) != window_size:
        target_count = int(metrics.totals["target_count"][0])
        target_indices = np.arange(max(target_count - window_size, 0), target_count)
        resized_ranks = np.zeros((window_size, len(new_models)), np.uint8)
        # A longer window is initially filled by repeating the old one.
        resized_ranks[target_indices % window_size] = recent_ranks[target_indices % len(recent_ranks)]
        recent_ranks = resized_ranks
    return metrics._replace(
        is_item_covered=reindex_axis(metrics.is_item_covered, old_models, new_models),
        rank_counts=reindex_axis(metrics.rank_counts, old_models, new_models, axis=0),
        popularity_totals=reindex_axis(metrics.popularity_totals, old_models, new_models, axis=0),
        recent_ranks=recent_ranks,
    )
