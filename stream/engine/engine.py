"""The `Engine` class, which is the interface to one partition's models and state."""

import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ..settings import EngineSettings
from ..wire.messages import Message, Outcome
from . import user_lookup
from .compatibility import StateConfig
from .item_overrides import ItemOverrides
from .message_batch import MessageBatch
from .plugin_invoker import PluginErrorHandler
from .processor import MessageProcessor
from .query import QueryOptions
from .resources import get_memory_budget
from .results import BatchResult, CurrentPrediction, QueryResult
from .snapshot import EngineSnapshot, export_snapshot, import_snapshot
from .stats import EngineCounters, EngineStats, collect_counters, collect_stats
from .user_lookup import UserHistory
from .users.deletion_log import DeletionLog
from .users.record import RecordSchema
from .users.store import UserStore
from .versions import ModelVersion, NeuralStatus, VersionLoader


class Engine:
    """Learns from one partition's messages in order, and predicts each user's next item.

    Every command and the Python API drive this class. Its output depends only on `settings` and the messages, so two
    engines that process the same messages have the same state. It starts no thread and acquires no lock of its own.

    Parameters
    ----------
    settings
        The learning settings.
    load_version
        Loads the version that a `model` message names. By default every version is missing.
    engine_count
        The number of engines that share `settings.memory`.

    Attributes
    ----------
    model_names
        The names of the ranking models, in the order of the model axis of all results and counters.
    primary_model
        The name of the model whose rankings are published.
    plugin_names
        The names of the models that are written in plain Python.
    lock
        For callers that share the engine between threads. They must hold it for every method but `get_counters` and
        `get_stats`.
    """

    def __init__(
        self, settings: EngineSettings, load_version: VersionLoader = lambda version: None, engine_count: int = 1
    ) -> None:
        self._processor = MessageProcessor(settings, load_version, get_memory_budget(settings, engine_count))
        self._state = self._processor.state
        self._user_cache = self._processor.users
        self.settings = settings
        self.model_names = tuple(self._state.model_set.ranking_models)
        self.primary_model = self._state.model_set.primary_model
        self.plugin_names = tuple(self._state.plugins)
        self.lock = threading.RLock()

    # Messages and queries

    def process_batch(self, batch: MessageBatch) -> Iterator[BatchResult]:
        """Return an iterator that processes `batch` in order, and yields a result for each run of messages.

        The caller may answer queries between two results. A result's arrays are valid until it does so, or advances
        the iterator.
        """
        return self._processor.process_batch(batch)

    def learn_batch(self, batch: MessageBatch) -> None:
        """Process all of `batch`, and discard the results."""
        for _ in self.process_batch(batch):
            pass

    def predict_batch(self, queries: MessageBatch, options: Sequence[QueryOptions] | None = None) -> list[QueryResult]:
        """Answer `queries` without changing any state. `options` has one entry for each query."""
        if options is None:
            options = [QueryOptions()] * len(queries.users)
        elif len(options) != len(queries.users):
            raise ValueError(f"expected options for {len(queries)} queries, got {len(options)}")
        return [self._processor.answer_query(queries, index, option) for index, option in enumerate(options)]

    def get_current_predictions(self, user_ids: Sequence[str]) -> dict[str, CurrentPrediction]:
        """Return the ranking that was last published for each of `user_ids` that exists."""
        return user_lookup.get_current_predictions(self._state, self._user_cache, user_ids)

    def has_degraded_prediction(self, user_id: str) -> bool:
        """Return whether a plugin failed while the current prediction of `user_id`, who must exist, was computed."""
        return user_lookup.has_degraded_prediction(self._state, self._user_cache, user_id)

    # Snapshots

    def get_state_config(self) -> StateConfig:
        """Return the resolved configuration, which determines the snapshots that this engine can restore."""
        return StateConfig.from_model_set(self.settings, self._state.model_set)

    def check_models_are_storable(self) -> None:
        """Raise `NextappError` if `create_snapshot` would fail because a plugin has no methods to store its state."""
        for plugin in self._state.plugins.values():
            _ = plugin.metadata

    def create_snapshot(self) -> EngineSnapshot:
        """Write all modified users to the user store, and return the complete state. This changes no result."""
        return export_snapshot(self._state, self._user_cache, self._processor.outcome_counts, self.neural_status)

    def restore_snapshot(self, snapshot: EngineSnapshot) -> None:
        """Load `snapshot` into this engine, which must be new. Models that the snapshot lacks start empty.

        Raises
        ------
        IncompatibleStateError
            If the snapshot's configuration conflicts with this engine's, or a plugin fails to load its state.
        NextappError
            If a stored array or record field would be dropped.
        """
        import_snapshot(snapshot, self._state, self._user_cache)
        outcome_counts = snapshot.shared.outcome_counts
        self._processor.outcome_counts[: len(outcome_counts)] = outcome_counts
        self._processor.neural_status = snapshot.shared.header.neural_status

    def set_user_store(self, user_store: UserStore) -> None:
        """Use the empty `user_store` instead of a temporary file. The engine must be new."""
        self._user_cache.store = user_store

    # Statistics

    @property
    def event_count(self) -> int:
        """The number of events that have been processed."""
        return self._state.event_count

    @property
    def user_count(self) -> int:
        """The number of users, in memory and in the user store."""
        return self._user_cache.user_count

    def get_counters(self) -> EngineCounters:
        """Return a copy of the cumulative counts. This is the part of `get_stats` that is cheap to collect."""
        return collect_counters(self._state, self._processor.outcome_counts, self._processor.named_counts)

    def get_stats(self) -> EngineStats:
        """Return a copy of all counters and gauges."""
        counters = self.get_counters()
        return collect_stats(self._state, self._user_cache, counters, self.reported_models, self.neural_status)

    def record_skipped_messages(self, outcome: Outcome, message_count: int) -> None:
        """Count `message_count` records of the partition that had `outcome` without reaching the engine."""
        self._processor.outcome_counts[outcome] += message_count

    # Models

    @property
    def reported_models(self) -> dict[str, int]:
        """The index in `model_names` of the primary model and of every active ranking model, by name."""
        return {
            name: index
            for index, (name, model) in enumerate(self._state.model_set.ranking_models.items())
            if not model.is_inactive or name == self.primary_model
        }

    @property
    def neural_status(self) -> NeuralStatus:
        """The neural model version in use, and whether a later one failed to load."""
        return self._processor.neural_status

    def get_model_options(self) -> dict[str, dict[str, Any]]:
        """Return the resolved options of each active model and feature extractor, by name."""
        models = self._state.model_set.all_models
        return {name: model.all_options for name, model in models.items() if not model.is_inactive}

    def load_weights(self, version: ModelVersion) -> None:
        """Use the weights in `version` from the next message on, if they are for one of this engine's models."""
        self._processor.load_weights(version)

    def set_phase(
        self, *, should_learn: bool = True, should_update_shared: bool = True, should_rank: bool = True
    ) -> None:
        """Select what is done for the following messages. Users' histories are always updated.

        Parameters
        ----------
        should_learn
            Whether any model learns.
        should_update_shared
            Whether shared models learn, in addition to per-user models.
        should_rank
            Whether events get rankings, in addition to queries. The ensemble and plugins learn as they rank, so an
            engine with either of them ranks after every event regardless.
        """
        self._processor.pipeline.set_phase(
            should_learn=should_learn, should_update_shared=should_update_shared, should_rank=should_rank
        )

    def set_plugin_error_handler(self, error_handler: PluginErrorHandler) -> None:
        """Pass each later failure of a plugin to `error_handler` and continue, instead of raising `PluginError`."""
        for plugin in self._state.plugins.values():
            plugin.invoker.error_handler = error_handler

    # Users

    def has_user(self, user_id: str) -> bool:
        """Return whether `user_id` is in memory or in the user store."""
        return user_id in self._user_cache

    def iterate_user_ids(self) -> Iterator[str]:
        """Yield every user id. Users who are added or deleted during the iteration may or may not be included."""
        return self._user_cache.iterate_user_ids()

    def get_active_user_ids(self, limit: int) -> list[str]:
        """Return the ids of the users in the first `limit` rows of the user cache."""
        return list(filter(None, self._user_cache.row_indices.names[:limit]))

    def find_user_ids(self, prefix: str, limit: int) -> set[str]:
        """Return `prefix` if it is a user id, and up to `limit` ids in the user store that start with it."""
        return user_lookup.find_user_ids(self._user_cache, prefix, limit)

    def get_user_history(self, user_id: str) -> UserHistory | None:
        """Return the retained events of `user_id`, or None for an unknown user."""
        return user_lookup.get_user_history(self._user_cache, user_id)

    def get_user_records(self, user_ids: Sequence[str]) -> dict[str, tuple[RecordSchema, bytes]]:
        """Return the schema and the serialized record of each of `user_ids` that exists."""
        return self._user_cache.get_records(user_ids)

    def set_memory_budget(self, budget_bytes: int) -> None:
        """Limit the memory of active users to `budget_bytes`. This changes no result."""
        self._user_cache.set_memory_budget(budget_bytes)

    def flush_dirty_users(self, min_user_count: int | None = None) -> bool:
        """Write modified users to the user store, and return whether none is left.

        With `min_user_count`, it writes only one slice of at least that many users, which bounds the pause.
        """
        return self._user_cache.flush_dirty_users(min_user_count)

    def unload_users(self) -> None:
        """Move all users from memory to the user store. This changes no result."""
        self._user_cache.unload_all()

    # Deletions

    @property
    def has_deletions(self) -> bool:
        """Whether the deletion log has any entry."""
        return bool(self._user_cache.deletion_log)

    @property
    def has_pending_deletions(self) -> bool:
        """Whether `pop_pending_deletions` would return any entry."""
        return bool(self._user_cache.pending_deletions)

    def get_deletion_cutoffs(self, user_ids: Sequence[str]) -> np.ndarray:
        """Return, for each of `user_ids`, the timestamp up to which their events are deleted, or 0."""
        return self._user_cache.deletion_log.get_cutoffs(user_ids)

    def apply_deletions(self, deletion_log: DeletionLog) -> int:
        """Merge `deletion_log`, erase its users whose deletion is new to this engine, and return their number."""
        return self._user_cache.apply_deletions(deletion_log)

    def pop_pending_deletions(self) -> DeletionLog | None:
        """Return and clear the entries that `forget` messages added to the deletion log since the previous call."""
        pending_deletions = self._user_cache.pending_deletions
        self._user_cache.pending_deletions = None
        return pending_deletions

    # Items

    @property
    def item_overrides(self) -> ItemOverrides:
        """The renamed and withdrawn items. Callers must not modify them."""
        return self._state.item_overrides

    @property
    def item_eviction_count(self) -> int:
        """The number of times that this instance has evicted items. Each eviction changes the item ids."""
        return self._processor.named_counts["item_evictions"]

    def get_item_names(self) -> list[str]:
        """Return the item names by item id."""
        return list(self._state.items.names)

    def get_public_item_mask(self) -> np.ndarray:
        """Return, by item id, whether enough users have had the item for it to be shown to others."""
        return self._state.sessions.item_visibility["public_from"] > 0

    # Other partitions

    @property
    def partition_id(self) -> int:
        """The id of this engine's partition. The engine skips this partition's events in a shared-model update."""
        return self._processor.partition_id

    @partition_id.setter
    def partition_id(self, partition_id: int) -> None:
        self._processor.partition_id = partition_id

    @property
    def is_local_user(self) -> Callable[[str], bool]:
        """The predicate for whether a user id belongs to this partition. By default all do."""
        return self._processor.is_local_user

    @is_local_user.setter
    def is_local_user(self, predicate: Callable[[str], bool]) -> None:
        self._processor.is_local_user = predicate

    def pop_outgoing_messages(self) -> list[Message]:
        """Return and clear the generated messages for users of other partitions. The caller delivers them."""
        messages = self._processor.outgoing_messages
        self._processor.outgoing_messages = []
        return messages

    def process_internal_messages(self, messages: Sequence[Message]) -> None:
        """Apply `messages` that another partition's engine generated. Their outcomes are not counted."""
        self._processor.process_internal_messages(messages)
