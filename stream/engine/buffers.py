"""Preallocated buffers that carry one micro-batch from the sessionizer through the models to the evaluation."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ...models.base import SCORE_FEATURE, Estimator, FeatureExtractor, FeatureOutput
from ...models.core.batch import INPUT_DTYPE, MAX_CANDIDATES, MAX_USER_ITEMS, SYNC_HISTORY_LENGTH, TOP_K, InputBatch
from ...models.core.dtypes import create_aligned_zeros
from ...models.core.top_k import TOP_K_BUFFER_SIZE, ModelOutput
from ...models.protocols import BaseModelOutputs
from ..errors import NextappError
from .model_set import ModelSet
from .prequential import EVALUATION_RESULT_DTYPE
from .sessions.state import SessionState

MAX_BATCH_ROWS = 512
"""Model inputs per micro-batch: enough to amortize a kernel call, and few enough to stay in the CPU cache."""

_SCORE_BUFFER_PADDING = 4


class _InputArrays(NamedTuple):
    """The leading fields of an `InputBatch`, for one id space."""

    inputs: np.ndarray
    history: np.ndarray
    timestamps: np.ndarray
    candidates: np.ndarray


class Stage(NamedTuple):
    """One estimator in the processing of a micro-batch. The engine calls `run(batch, output)`."""

    estimator: Estimator
    run: Callable[[InputBatch, Any], None]
    output: ModelOutput | FeatureOutput


class BatchBuffers:
    """The input and output arrays of the models in `model_set`.

    Views of the arrays are cached, because creating them would dominate the time to process a single message.

    Attributes
    ----------
    rows_per_message
        The number of model inputs per message: 2 with the ensemble, which gets a synthetic query before each event.
    max_messages
        The number of messages that fit in one micro-batch.
    inputs, history
        The model inputs and their item histories, with global item ids.
    rankings, scores
        [ranking model, row, position]: the output of each ranking model.
    outcomes
        By message, its `Outcome`.
    evaluation_results, ranks
        By row, the output of the prequential evaluation.
    stages
        Each model and feature extractor with its output arrays, in execution order.
    get_result_views
        Returns the array fields of a `BatchResult` for a number of messages.
    """

    def __init__(self, model_set: ModelSet) -> None:
        ensemble = model_set.ensemble
        self.rows_per_message = 2 if ensemble else 1
        self.max_messages = MAX_BATCH_ROWS // self.rows_per_message

        self._input_arrays = _create_input_arrays(model_set)
        self.inputs = self._input_arrays["shared"].inputs
        self.history = self._input_arrays["shared"].history

        model_count = len(model_set.ranking_models)
        self.rankings = np.zeros((model_count, MAX_BATCH_ROWS, TOP_K), np.uint32)
        self.scores = np.zeros((model_count, MAX_BATCH_ROWS, TOP_K + 1), np.float32)
        self.outcomes = np.zeros(MAX_BATCH_ROWS, np.uint8)
        self.evaluation_results = np.zeros(MAX_BATCH_ROWS, EVALUATION_RESULT_DTYPE)
        self.ranks = np.zeros((MAX_BATCH_ROWS, model_count), np.uint8)

        feature_counts = [len(model.feature_names) if ensemble else 0 for model in model_set.all_models.values()]
        # The extra row lets the ensemble prefetch the next input, and maps the features to different cache sets.
        candidate_features = create_aligned_zeros((sum(feature_counts), MAX_BATCH_ROWS + 1, MAX_CANDIDATES), np.float32)
        self._context_features = np.zeros_like(self.scores[0])
        self._features_by_estimator = np.split(candidate_features, np.cumsum(feature_counts)[:-1])
        self._model_set = model_set

        self.stages: list[Stage] = []
        self._stages_with_cached_features: list[Stage] = []
        self._stages_with_cached_scores: list[Stage] = []

        self.primary_model_index = model_set.primary_model_index
        self._first_message_uses_cached_scores = self.inputs["uses_cached_scores"][1:2]
        self.get_result_views = functools.lru_cache(maxsize=2)(self._create_result_views)
        self._cached_batches: dict[str, InputBatch] = {}
        self._cached_message_count = -1
        self._cached_sessions: SessionState | None = None
        self._cached_excluded_mask: np.ndarray | None = None

        if ensemble is not None:
            base_models = {name: model for name, model in model_set.all_models.items() if model is not ensemble}
            outputs = BaseModelOutputs(self.rankings, self.scores, candidate_features, self._context_features)
            try:
                ensemble.connect_models(base_models, outputs)
            except ValueError as error:
                raise NextappError(str(error)) from None

    def reserve_capacity(self, item_count: int) -> None:
        """Allocate the scratch arrays that the models share, for `item_count` item ids."""
        size = max(item_count, MAX_USER_ITEMS) + _SCORE_BUFFER_PADDING
        self.stages = self._create_stages(size)
        self._stages_with_cached_features = [
            stage for stage in self.stages if not stage.estimator.has_cacheable_features
        ]
        self._stages_with_cached_scores = [
            stage for stage in self._stages_with_cached_features if SCORE_FEATURE not in stage.estimator.feature_names
        ]

    def _create_stages(self, scratch_size: int) -> list[Stage]:
        score_buffer = np.zeros(scratch_size, np.float32)
        scratch_arrays = (score_buffer, np.zeros(scratch_size, np.uint32), np.zeros(TOP_K_BUFFER_SIZE))
        models = self._model_set.ranking_models
        stages = []
        for (name, estimator), features in zip(
            self._model_set.all_models.items(), self._features_by_estimator, strict=True
        ):
            if isinstance(estimator, FeatureExtractor):
                output = FeatureOutput(features, self._context_features, score_buffer)
                stages.append(Stage(estimator, estimator.extract_features, output))
            else:
                index = list(models).index(name)
                output = ModelOutput(self.rankings[index], self.scores[index], features, *scratch_arrays)
                stages.append(Stage(estimator, models[name].run_batch, output))
        return stages

    def get_input_batches(
        self, message_count: int, sessions: SessionState, excluded_mask: np.ndarray
    ) -> dict[str, InputBatch]:
        """Return the inputs of `message_count` messages by id space: `shared` first, and then `user`."""
        if (
            message_count == self._cached_message_count
            and sessions is self._cached_sessions
            and excluded_mask is self._cached_excluded_mask
        ):
            return self._cached_batches
        item_arrays = (
            sessions.local_to_global_ids.values,
            sessions.hidden_mask,
            sessions.item_visibility,
            sessions.items,
            excluded_mask,
        )
        row_count = message_count * self.rows_per_message
        self._cached_batches = {
            id_space: InputBatch(inputs[:row_count], history, timestamps, candidates, *item_arrays)
            for id_space, (inputs, history, timestamps, candidates) in self._input_arrays.items()
        }
        self._cached_message_count = message_count
        self._cached_sessions = sessions
        self._cached_excluded_mask = excluded_mask
        return self._cached_batches

    def _create_result_views(self, message_count: int) -> tuple[np.ndarray, ...]:
        """Return views of the results of `message_count` messages, in the order of the fields of `BatchResult`."""
        # A message's own row is the last of its rows. The row before it is its synthetic query.
        rows = slice(self.rows_per_message - 1, message_count * self.rows_per_message, self.rows_per_message)
        model_rankings = self.rankings[:, rows]
        evaluation_results = self.evaluation_results[rows]
        return (
            self.outcomes[:message_count],
            model_rankings,
            model_rankings[self.primary_model_index],
            self.scores[self.primary_model_index, rows],
            evaluation_results["group"],
            evaluation_results["evaluated_ranking"],
            evaluation_results["evaluated_scores"],
            self.ranks[rows],
            evaluation_results["request_rank"],
            self.inputs[rows],
            self.history[rows],
        )

    def get_stages_for_cached_query(self) -> list[Stage]:
        """Return the stages that must run when the only message is a query that uses cached features."""
        if self._first_message_uses_cached_scores.item():
            return self._stages_with_cached_scores
        return self._stages_with_cached_features

    def get_first_message_context(self) -> tuple[int, int]:
        """Return the event count of the first message's user, and the id of the preceding item or 0."""
        row_index = self.rows_per_message - 1
        previous_item_id = self.history.item(row_index, 0) if self.inputs["history_length"][row_index] else 0
        return self.inputs["user_event_count"].item(row_index), previous_item_id


def _create_input_arrays(model_set: ModelSet) -> dict[str, _InputArrays]:
    history_length = max(SYNC_HISTORY_LENGTH, *(model.history_length for model in model_set.all_models.values()))
    timestamps = np.zeros((MAX_BATCH_ROWS, history_length))  # They are the same in both id spaces.
    return {
        id_space: _InputArrays(
            inputs=np.zeros(MAX_BATCH_ROWS, INPUT_DTYPE),
            history=np.zeros((MAX_BATCH_ROWS, history_length), np.uint32),
            timestamps=timestamps,
            candidates=np.zeros((MAX_BATCH_ROWS, MAX_CANDIDATES), np.uint32),
        )
        for id_space in ("shared", "user")
    }
