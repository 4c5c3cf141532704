"""Runs one micro-batch through the kernels: sessionization, each model, and the prequential evaluation."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ...models.core import state_schema
from ...models.core.batch import InputBatch
from ...models.core.jit import bind_kernel
from .message_batch import MESSAGE_DTYPE, MessageBatch
from .plugins import PluginModel
from .precompile import KernelCalls, precompile_kernels
from .prequential import evaluate_batch
from .sessions.config import build_session_config
from .sessions.model_input import build_model_inputs
from .state import PartitionState


class ModelPipeline:
    """Calls the kernels in order on the arrays of `state`. Their output is written to `state.buffers`."""

    def __init__(self, state: PartitionState) -> None:
        self._state = state
        self._buffers = state.buffers
        self.ensemble = state.model_set.ensemble
        self._evaluate_batch = bind_kernel(evaluate_batch)
        self._is_compiled = False
        self.set_phase(should_learn=True, should_update_shared=True, should_rank=True)

    def set_phase(self, *, should_learn: bool, should_update_shared: bool, should_rank: bool) -> None:
        """Apply `should_learn`, `should_update_shared` and `should_rank`, as described in `Engine.set_phase`."""
        has_plugins = bool(self._state.plugins)
        phase = {
            "should_learn": should_learn,
            "should_rank": should_rank or self.ensemble is not None or has_plugins,
            "should_update_shared": should_update_shared,
            "should_add_synthetic_queries": should_rank,
        }
        build_config = functools.partial(
            build_session_config, self._state.settings, self._buffers.rows_per_message, has_plugins, phase
        )
        self._get_input_kernel = functools.cache(lambda **mode: bind_kernel(build_model_inputs, build_config(**mode)))

    def run_micro_batch(
        self,
        batch: MessageBatch,
        start_index: int,
        user_indices: np.ndarray,
        item_ids: np.ndarray,
        excluded_mask: np.ndarray,
        is_read_only: bool = False,
        uses_cached_features: bool = False,
    ) -> tuple[int, bool]:
        """Run the models on consecutive messages. It stops early when a user exceeds `settings.user_items`.

        Parameters
        ----------
        batch, start_index
            The messages, and the index of the first one to process.
        user_indices, item_ids
            The user's row and the item id of each message to process.
        excluded_mask
            By item id, whether the item must not be ranked.
        is_read_only
            Whether the only message is a query that must change no state.
        uses_cached_features
            Whether that query may reuse the features of the user's current prediction.

        Returns
        -------
        tuple
            The number of messages that were processed, and whether a user has too many items.
        """
        if not self._is_compiled:
            precompile_kernels(self.get_kernel_calls(), self._state.settings)
            self._is_compiled = True
        state = self._state
        buffers = self._buffers
        message_count = len(user_indices)
        rows = state.map_signal_item_keys(batch.rows[start_index : start_index + message_count])
        is_filtered = excluded_mask is not state.sessions.hidden_mask
        build_inputs = self._get_input_kernel(
            is_read_only=is_read_only,
            uses_cached_features=uses_cached_features,
            has_query_filter=is_filtered,
            has_excluded_items=is_filtered or state.has_hidden_items,
        )

        processed_count = 0
        while True:  # A kernel cannot allocate, so it returns when it needs more capacity, and is then resumed.
            input_batches = buffers.get_input_batches(message_count, state.sessions, excluded_mask)
            processed_count, needs_capacity, exceeds_item_limit = build_inputs(
                state.sessions, rows, user_indices, item_ids, *input_batches.values(), buffers.outcomes, processed_count
            )
            if not needs_capacity:
                break
            state.sessions = state_schema.reserve_capacity(state.sessions)
        if processed_count < message_count:
            input_batches = buffers.get_input_batches(processed_count, state.sessions, excluded_mask)

        for plugin in state.plugins.values():
            plugin.bind_batch(batch, start_index, buffers.rows_per_message, state.items.names, state.get_item_id)
        stages = buffers.get_stages_for_cached_query() if uses_cached_features else buffers.stages
        for estimator, run_stage, output in stages:
            run_stage(input_batches[estimator.id_space], output)
        if not is_read_only:
            self._evaluate(input_batches["shared"])
        return processed_count, exceeds_item_limit

    def get_failed_indices(self) -> set[int]:
        """Return the indices of the messages of the latest micro-batch on which a plugin failed."""
        return {index for plugin in self._state.plugins.values() for index in plugin.failed_indices}

    def get_kernel_calls(self) -> KernelCalls:
        """Return a call on no rows for each kernel that events and queries use, with the slowest to compile first."""
        sessions = self._state.sessions
        input_batches = self._buffers.get_input_batches(0, sessions, sessions.hidden_mask)
        no_rows = np.zeros(0, MESSAGE_DTYPE)
        no_ids = np.zeros(0, np.uint32)
        calls: dict[Any, Callable[[], Any]] = {
            build_model_inputs: lambda: self._get_input_kernel()(
                sessions, no_rows, no_ids, no_ids, *input_batches.values(), self._buffers.outcomes, 0
            )
        }
        for estimator, run_stage, output in reversed(self._buffers.stages):
            if not (estimator.is_inactive or isinstance(estimator, PluginModel)):
                calls[type(estimator).kernel] = functools.partial(run_stage, input_batches[estimator.id_space], output)
        if self.ensemble is not None:
            calls |= self.ensemble.get_explanation_kernel_calls()
        calls[evaluate_batch] = functools.partial(self._evaluate, input_batches["shared"])
        return calls

    def _evaluate(self, input_batch: InputBatch) -> None:
        buffers = self._buffers
        self._evaluate_batch(
            self._state.metrics,
            input_batch,
            buffers.rankings,
            buffers.scores[buffers.primary_model_index],
            buffers.primary_model_index,
            buffers.evaluation_results,
            buffers.ranks,
        )
