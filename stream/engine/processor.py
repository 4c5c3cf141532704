"""Splits a batch of messages into micro-batches and control messages, processes them in order, and runs eviction."""

import collections
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ...models.core import state_schema
from ...models.protocols import NeuralModel
from ..settings import EngineSettings
from ..wire.messages import MESSAGE_TYPES, Message, MessageType, Outcome, RowCode
from .handlers.dispatcher import MessageDispatcher
from .handlers.impressions import encode_impressions, evaluate_impressions
from .item_lifecycle import evict_items, intern_public_items
from .message_batch import MessageBatch
from .model_set import build_model_set
from .pipeline import ModelPipeline
from .prequential import NOT_A_TARGET
from .query import QueryOptions, build_exclusion_mask, build_query_result
from .results import BatchResult, QueryResult
from .state import PartitionState
from .users.cache import UserCache
from .versions import ModelVersion, NeuralStatus, VersionLoader

_NO_ITEM = np.zeros(1, np.uint32)
_EVENT_TYPE = MESSAGE_TYPES.get_by_row_code(RowCode.EVENT)
_MAX_EVICTION_INTERVAL_EVENTS = 4096
_LIMIT_MARGIN_DIVISOR = 8
"""Users and items may exceed their limits by this fraction between evictions. Item eviction frees as much again."""


class MessageProcessor:
    """The mutable internals of an `Engine`, and its processing loop. Message handlers receive this object.

    Parameters
    ----------
    settings
        The learning settings.
    load_version
        Loads the version that a `model` message names.
    memory_budget_bytes
        The memory limit for active users.

    Attributes
    ----------
    state, users, pipeline
        The arrays of the partition, the cache of active users, and the kernels that run on them.
    outcome_counts
        The number of messages, by `Outcome`.
    named_counts
        Any other count, by name. It is not stored. A row of the metric table can export it.
    outgoing_messages
        The generated messages for users of other partitions, until the engine's caller takes them.
    """

    def __init__(self, settings: EngineSettings, load_version: VersionLoader, memory_budget_bytes: int) -> None:
        self.settings = settings
        self.load_version = load_version
        self.state = PartitionState(settings, build_model_set(settings))
        self.ranking_models = self.state.model_set.ranking_models
        self.users = UserCache(self.state, memory_budget_bytes)
        self.pipeline = ModelPipeline(self.state)
        self.outcome_counts = np.zeros(len(Outcome), np.int64)
        self.neural_status = NeuralStatus()
        self.named_counts = collections.Counter[str]()
        self.partition_id = 0
        self.is_local_user: Callable[[str], bool] = lambda user_id: True
        self.outgoing_messages: list[Message] = []

        self._buffers = self.state.buffers
        self._dispatcher = MessageDispatcher()
        margin = min(settings.max_users, settings.max_items) // _LIMIT_MARGIN_DIVISOR
        self._eviction_interval_events = max(min(margin, _MAX_EVICTION_INTERVAL_EVENTS), 1)
        self.state.reserve_capacity()

    def process_batch(self, batch: MessageBatch) -> Iterator[BatchResult]:
        """Process `batch` in order, and yield the result of each micro-batch or control message.

        Eviction runs at fixed event counts, at which a micro-batch ends, so batch sizes never affect the results.
        """
        state = self.state
        start_index = 0
        while start_index < len(batch):
            message_type = batch.get_message_type(start_index) if batch.extended_messages else _EVENT_TYPE
            event_count = state.event_count
            events_until_eviction = self._eviction_interval_events - event_count % self._eviction_interval_events
            end_index = start_index + 1
            if message_type.is_batched:
                end_index = batch.find_micro_batch_end(start_index, self._buffers.max_messages, events_until_eviction)

            if self.users.deletion_log and message_type.checks_deletion_log:
                is_deleted, end_index = self.users.find_deleted_run(batch, start_index, end_index)
                if is_deleted:
                    yield self._build_unranked_result(start_index, Outcome.FORGOTTEN, end_index - start_index)
                    start_index = end_index
                    continue
            if not message_type.is_batched:
                yield self._process_single_message(batch, start_index, message_type)
                start_index += 1
                continue

            user_indices, item_ids = self.users.load_batch(batch, start_index, end_index)
            while len(user_indices):
                result = self._process_micro_batch(batch, start_index, user_indices, item_ids)
                processed_count = len(result.outcomes)
                start_index += processed_count
                user_indices = user_indices[processed_count:]
                item_ids = item_ids[processed_count:]
                if state.event_count == event_count + events_until_eviction:
                    result.changed_user_ids = [*result.changed_user_ids, *self._evict_over_limits()]
                yield result

    def process_internal_messages(self, messages: Sequence[Message]) -> None:
        """Apply `messages` that another partition's engine generated. Their outcomes are not counted."""
        self._dispatcher.dispatch(self, messages)

    def answer_query(self, queries: MessageBatch, index: int, options: QueryOptions) -> QueryResult:
        """Answer the query at `index` of `queries` according to `options`, without changing any state."""
        request = queries.get_extended_message(index)
        pipeline = self.pipeline
        with self.users.read_user(queries.users[index]) as (user_index, state):
            excluded_mask = build_exclusion_mask(request, state) if request else state.sessions.hidden_mask
            has_cached_features = pipeline.ensemble is not None and pipeline.ensemble.has_current_prediction(user_index)
            pipeline.run_micro_batch(
                queries,
                index,
                np.array([user_index], np.uint32),
                _NO_ITEM,
                excluded_mask,
                is_read_only=True,
                uses_cached_features=has_cached_features,
            )
            result = build_query_result(state, request, user_index, excluded_mask, options)
            if self.neural_status.is_degraded or (state.plugins and pipeline.get_failed_indices()):
                return result._replace(degraded=True)
            return result

    def load_weights(self, version: ModelVersion) -> None:
        """Use the weights in `version` from the next message on, if they are for one of the models."""
        model = self.ranking_models.get(version.metadata.model)
        if not isinstance(model, NeuralModel):
            return
        items = list(map(self.state.item_overrides.get_current_name, version.items))
        intern_public_items(self.state, items)
        model.load_weights(version.arrays, items, self.state.items.names)
        self.neural_status = NeuralStatus(version.metadata.version, version.metadata.trained)

    def _process_micro_batch(
        self, batch: MessageBatch, start_index: int, user_indices: np.ndarray, item_ids: np.ndarray
    ) -> BatchResult:
        state = self.state
        processed_count, exceeds_item_limit = self.pipeline.run_micro_batch(
            batch, start_index, user_indices, item_ids, state.sessions.hidden_mask
        )
        result = self._build_result(start_index, processed_count)
        if state.plugins:
            result.degraded_indices = self.pipeline.get_failed_indices()
        if state.impression_labels or batch.extended_messages:
            self._evaluate_impressions(batch, result)
        if exceeds_item_limit:
            state.trim_user_items(user_indices[:processed_count])
        return result

    def _evaluate_impressions(self, batch: MessageBatch, result: BatchResult) -> None:
        """Record the `shown` messages that `result` covers, and score its events against the earlier ones."""
        state = self.state
        indices = (result.start_index + np.flatnonzero(result.outcomes == Outcome.SHOWN)).tolist()
        if not indices and not state.impression_labels:
            return
        messages = [message for index in indices if (message := batch.get_extended_message(index))]
        shown_item_keys = [list(map(state.get_item_key, message.items or ())) for message in messages]
        impressions = encode_impressions(state.impressions, state.impression_labels, messages, shown_item_keys)
        item_ids = result.inputs["item_id"]
        # A key of 0 marks an event that is not scored.
        target_keys = np.where(state.sessions.hidden_mask[item_ids], 0, state.sessions.items["key"][item_ids])
        state.impressions = state_schema.run_kernel(
            evaluate_impressions,
            state.impressions,
            len(item_ids),
            result.outcomes,
            result.inputs["user_index"].copy(),
            target_keys,
            impressions,
        )

    def _process_single_message(self, batch: MessageBatch, index: int, message_type: MessageType) -> BatchResult:
        """Process the message at `index`, whose type can't be part of a micro-batch."""
        if message_type.outcome is None:  # It has no handler, so it is a query with its own filter.
            return self._convert_query_result(index, self.answer_query(batch, index, QueryOptions()))
        handler_result = self._dispatcher.dispatch(self, [batch.get_control_message(index)])
        outcome = Outcome.REJECTED if handler_result.rejection else message_type.outcome
        return dataclasses.replace(
            self._build_unranked_result(index, outcome),
            changed_user_ids=handler_result.changed_user_ids,
            changed_items=handler_result.changed_items,
            has_deletion=handler_result.has_deletion,
            rejection=handler_result.rejection,
        )

    def _build_result(self, start_index: int, message_count: int) -> BatchResult:
        """Count the outcomes of the first `message_count` messages in the buffers, and return their result."""
        views: Any = self._buffers.get_result_views(message_count)
        result = BatchResult(start_index, *views, item_names=self.state.items.names)
        self.outcome_counts += np.bincount(result.outcomes, minlength=len(self.outcome_counts))
        return result

    def _build_unranked_result(self, start_index: int, outcome: Outcome, message_count: int = 1) -> BatchResult:
        """Return the result of `message_count` messages with `outcome` that were neither learned nor evaluated."""
        self._buffers.outcomes[:message_count] = outcome
        result = self._build_result(start_index, message_count)
        result.groups[:] = NOT_A_TARGET
        result.inputs["should_learn"] = False
        return result

    def _convert_query_result(self, index: int, query_result: QueryResult) -> BatchResult:
        """Return `query_result` as the result of the message at `index`.

        It gets item ids of its own, because a filter can add items that the partition does not know.
        """
        item_count = len(query_result.items)
        result = self._build_unranked_result(index, Outcome.QUERY)
        result.degraded_indices = self.pipeline.get_failed_indices()
        result.inputs["is_read_only"] = True
        result.inputs["user_index"] = query_result.known
        result.item_names = ["", *query_result.items]
        result.rankings[0] = 0
        result.rankings[0, :item_count] = np.arange(1, item_count + 1)
        result.scores[0, :item_count] = query_result.scores
        return result

    def _evict_over_limits(self) -> list[str]:
        """Evict the least recently seen users and items beyond the limits, and return the evicted user ids."""
        excess_user_count = self.users.user_count - self.settings.max_users
        evicted_user_ids = self.users.get_least_recent(excess_user_count) if excess_user_count > 0 else []
        self.users.erase_users(evicted_user_ids)
        max_items = self.settings.max_items
        if len(self.state.items.names) - 1 > max_items:
            self.users.unload_all()  # This is slow, so a margin of items is evicted too, which makes it rare.
            evict_items(self.state, retained_count=max_items - max_items // _LIMIT_MARGIN_DIVISOR)
            self.named_counts["item_evictions"] += 1
        return evicted_user_ids
