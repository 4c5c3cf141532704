"""The ensemble ranker: combines the outputs of all other estimators with a network that is trained on every event."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Annotated, Any, get_args

import numpy as np
from msgspec import Meta

from ..base import Estimator, Model, NonNegative, Positive, Scope
from ..core import state_schema
from ..core.batch import (
    MAX_CANDIDATES,
    ROLE_SYNTHETIC_QUERY,
    InputBatch,
    ItemIdRemapping,
    ModelInput,
    get_global_item_id,
    is_query,
)
from ..core.dtypes import Record, create_records
from ..core.intrinsics import copy_values
from ..core.jit import inline, kernel
from ..core.prefetching import prefetch_next_user
from ..core.ragged_array import RaggedArray, has_capacity_for
from ..core.simd import VECTOR_WIDTH, load, store
from ..core.state_schema import OWNER, USER, reindex_axis, reserve_rows
from ..core.stored_names import get_stored_fields, replace_stored_fields
from ..core.top_k import ModelOutput, add_score, encode_sort_key, write_ranking
from ..protocols import BaseModelOutputs
from ..search_space import SearchRange, SearchSpace
from .behavior_features import CONTEXT_FEATURE_NAMES
from .calibration import (
    OUTCOME_BEST,
    OUTCOME_NONE,
    OUTCOME_OTHER,
    compute_log_odds,
    compute_outcome_probabilities,
    create_calibration_weights,
    update_calibration,
)
from .explanations import Explainer, run_logits_kernel
from .features import (
    FEATURE_SOURCE_DTYPE,
    build_feature_sources,
    cache_features,
    gather_candidates,
    load_cached_features,
    normalize_features,
)
from .mlp import (
    MAX_SLOTS,
    apply_adagrad,
    backward,
    build_weight_names,
    create_activations,
    create_initial_weights,
    forward,
    pad_to_vector_width,
    update_user_offsets,
)
from .state import (
    MODE_COUNT,
    MODE_ON_REQUEST,
    MODE_PUBLISHED,
    PREDICTION_DTYPE,
    READ_ONLY_ROW,
    EnsembleState,
    get_prediction_row,
)

_USER_SCOPE = get_args(Scope).index("user")

# The model rows in shared scope.
_ALL_USERS_ROW = 0  # It is trained on every user, including new users.
_NEW_USERS_ROW = 1
_SHARED_ROW_COUNT = 2

# The training examples of an event, in the order in which they are learned.
_SYNTHETIC_QUERY_EXAMPLE = 0
_CURRENT_PREDICTION_EXAMPLE = 1

_FEATURE_PRIORS = {"popular": 0.2, "session": 0.4, "merging": -3.0, "answered": 0.5, "answered_in_time": 0.5}
"""By feature name, the initial linear weights that differ from those of the geometric mean."""
_MODEL_ROW_FIELDS = "weights", "squares", "calibration"
"""The stored names of the arrays that are indexed by model row and have axis labels."""


@inline
def _get_model_row(options: Record, user_index: int, user_event_count: int) -> int:
    """Return the row of the weights that rank for a user.

    New users have separate weights, because weights that suit long histories can rank very badly for short ones.
    """
    if options.scope == _USER_SCOPE:
        return user_index
    return _NEW_USERS_ROW if user_event_count <= options.newcomer_events else _ALL_USERS_ROW


@inline
def _get_mode(prediction: Record) -> int:
    return MODE_ON_REQUEST if prediction.is_on_request else MODE_PUBLISHED


@inline
def _find_outcome(prediction: Record, item_id: int) -> tuple[int, int]:
    """Return the calibration outcome of `prediction` if `item_id` is the next item, and the slot of that item."""
    for slot in range(prediction.candidate_count):
        if prediction.items[slot] == item_id:
            return (OUTCOME_BEST if slot == prediction.best_slot else OUTCOME_OTHER), slot
    return OUTCOME_NONE, -1


@inline
def _train(
    state: EnsembleState, options: Record, model_input: ModelInput, prediction: Record, has_forward_pass: bool
) -> None:
    """Learn that the event `model_input` followed `prediction`, whose features are in `state.activations`.

    If `has_forward_pass`, the activations also hold the rest of that prediction's forward pass.
    """
    activations = state.activations
    mode = _get_mode(prediction)
    is_user_scope = options.scope == _USER_SCOPE
    user_offsets = state.user_offsets[model_input.user_index, mode]
    model_row = _get_model_row(options, model_input.user_index, model_input.user_event_count - 1)
    outcome, target_slot = _find_outcome(prediction, model_input.item_id)
    # An event that exceeds its user's rate limit updates only that user's offsets.
    should_update_weights = model_input.should_learn or is_user_scope
    if should_update_weights:
        update_calibration(state.calibration[model_row, mode], activations.context, prediction.best_log_odds, outcome)
    if outcome == OUTCOME_NONE:
        return
    first_row = model_row if is_user_scope else _ALL_USERS_ROW
    for row in range(first_row, model_row + 1):
        weights = state.weights[row, mode]
        if not state.is_initialized[row, mode]:
            copy_values(weights, state.initial_weights)
            state.is_initialized[row, mode] = True
        # If two rows are trained, the first overwrites the forward pass that the second could have reused.
        if has_forward_pass and first_row == model_row:
            copy_values(activations.probabilities, state.uncalibrated_probabilities)
        else:
            forward(weights, user_offsets, activations, prediction.candidate_count)
        backward(weights, activations, prediction.candidate_count, target_slot)
        if should_update_weights:
            apply_adagrad(weights, state.accumulators[row, mode], activations, options)
    update_user_offsets(user_offsets, activations, options)


@inline
def _learn_event(state: EnsembleState, options: Record, batch: InputBatch, input_index: int) -> None:
    """Train on the synthetic query before the event `input_index`, and then on the user's current prediction.

    The synthetic query is skipped if a real query made the current prediction.
    """
    model_input = batch.inputs[input_index]
    follows_synthetic_query = input_index > 0 and batch.inputs[input_index - 1].role == ROLE_SYNTHETIC_QUERY
    first_example = _CURRENT_PREDICTION_EXAMPLE
    if follows_synthetic_query and not state.predictions[model_input.user_index].is_on_request:
        first_example = _SYNTHETIC_QUERY_EXAMPLE
    # The loop keeps `_train` to one call site, so that it is inlined only once.
    for example in range(first_example, _CURRENT_PREDICTION_EXAMPLE + 1):
        is_synthetic = example == _SYNTHETIC_QUERY_EXAMPLE
        if not is_synthetic:
            load_cached_features(state, model_input, only_reusable=False)
        prediction = state.predictions[READ_ONLY_ROW if is_synthetic else model_input.user_index]
        _train(state, options, model_input, prediction, has_forward_pass=is_synthetic)


@inline
def _calibrate(
    state: EnsembleState, batch: InputBatch, model_input: ModelInput, model_row: int, prediction: Record
) -> None:
    """Replace the softmax output by calibrated probabilities, in the same order. Query filters have no effect on it."""
    probabilities = state.activations.probabilities
    best_slot = 0
    best_key = 0.0
    second_best = np.float32(1e-6)
    for slot in range(prediction.candidate_count):
        item_id = prediction.items[slot]
        if model_input.has_excluded_items and batch.hidden_mask[get_global_item_id(batch, model_input, item_id)]:
            continue
        sort_key = encode_sort_key(probabilities[slot], item_id)
        second_best = max(second_best, min(probabilities[slot], np.float32(best_key)))
        best_slot = slot if sort_key > best_key else best_slot
        best_key = max(sort_key, best_key)
    prediction.best_slot = best_slot
    prediction.best_log_odds = compute_log_odds(probabilities[best_slot])
    other_probability, best_probability, _ = compute_outcome_probabilities(
        state.calibration[model_row, _get_mode(prediction), 0], state.activations.context, prediction.best_log_odds
    )
    max_scale = 0.9999 * best_probability / second_best  # It keeps the second candidate below the best.
    scale = np.float32(min(other_probability / max(1 - probabilities[best_slot], 1e-6), max_scale))
    for slot in range(0, MAX_SLOTS, VECTOR_WIDTH):
        store(probabilities, slot, load(probabilities, slot) * scale)
    probabilities[best_slot] = best_probability


@inline
def _rank(
    state: EnsembleState,
    options: Record,
    base_outputs: BaseModelOutputs,
    batch: InputBatch,
    input_index: int,
    output: ModelOutput,
) -> None:
    """Write the ranking for the input `input_index`. Unless it is read-only, it becomes the current prediction."""
    model_input = batch.inputs[input_index]
    activations = state.activations
    model_row = _get_model_row(options, model_input.user_index, model_input.user_event_count)
    prediction = state.predictions[get_prediction_row(model_input)]
    candidate_count = gather_candidates(state, options, base_outputs, batch, input_index, output.score_buffer)
    prediction.candidate_count = candidate_count
    normalize_features(state, base_outputs, model_input, input_index, candidate_count)
    if not model_input.is_read_only:
        cache_features(state, model_input.user_index)
    # A signal or a merged repeat refreshes the published prediction from cached features, and is not a request.
    prediction.is_on_request = is_query(model_input) and (
        model_input.is_read_only or not model_input.uses_cached_features
    )
    mode = _get_mode(prediction)
    user_offsets = state.user_offsets[model_input.user_index, mode]
    weights = state.weights[model_row, mode] if state.is_initialized[model_row, mode] else state.initial_weights
    forward(weights, user_offsets, activations, candidate_count)
    copy_values(state.uncalibrated_probabilities, activations.probabilities)
    _calibrate(state, batch, model_input, model_row, prediction)
    for slot in range(candidate_count):
        add_score(output, slot, prediction.items[slot], activations.probabilities[slot])
    write_ranking(batch, input_index, output, candidate_count, True)


@kernel
def _run_ensemble(
    state: EnsembleState,
    options: Record,
    base_outputs: BaseModelOutputs,
    batch: InputBatch,
    output: ModelOutput,
    start: int,
) -> int:
    for input_index in range(start, len(batch.inputs)):
        model_input = batch.inputs[input_index]
        if not (model_input.should_rank or model_input.uses_cached_features):
            continue
        if not has_capacity_for(state.cached_features, state.activations.features.size):
            return input_index
        prefetch_next_user(state.cached_features, batch, input_index)
        if (
            model_input.should_learn_user_state
            and state.predictions[model_input.user_index].candidate_count
            and not batch.hidden_mask[get_global_item_id(batch, model_input, model_input.item_id)]
        ):
            _learn_event(state, options, batch, input_index)
        if model_input.uses_cached_features:
            load_cached_features(state, model_input, only_reusable=True)
        _rank(state, options, base_outputs, batch, input_index, output)
    return len(batch.inputs)


def _build_axis_labels(feature_names: list[str], context_names: list[str]) -> dict[str, list[str]]:
    """Return the labels of each array's last axis, by stored name. The labels are stored too, and must not change."""
    padding = [""] * (pad_to_vector_width(len(feature_names)) - len(feature_names))
    # The prefix keeps the names unique: `idle` is both a candidate feature and a context feature.
    weight_names = build_weight_names(feature_names, [f"the fact {name}" for name in context_names])
    return {
        "personal": feature_names + padding,
        "calibration": [*context_names, "odds"],
        "weights": weight_names,
        "squares": weight_names,
    }


def _build_priors(members: Mapping[str, Estimator], score_names: list[str]) -> dict[str, float]:
    """Return the initial linear weights by feature name. `score_names` are the `members` whose scores are features.

    The untrained ranker is roughly a geometric mean of the active base models and of two usage frequencies.
    """
    averaged_names = [name for name in score_names if name != "popular" and not members[name].is_inactive]
    averaged_names += "frequency_0.93", "frequency_0.999"
    # A normalized feature is log2(share) / 4, so the factor 4 ln 2 converts it to ln(share).
    weight = float(4 * np.log(2) / len(averaged_names))
    return dict.fromkeys(averaged_names, weight) | _FEATURE_PRIORS


@dataclasses.dataclass
class EnsembleRanker(Model):
    """A stacked ensemble that ranks the user's recent items and the shared models' best items.

    Each candidate has the features `x`: the base models' scores and the feature extractors' outputs, as log shares.
    With the context features `c`, which are the same for all candidates, its logit is

        x . (user_offsets + gates' c) + output_weights . relu(W' x + U' c)

    A softmax over the logits is calibrated into probabilities. Their sum falls short of 1 by the probability that the
    next item is not a candidate. Each event is a training example for the user's current prediction, and for a
    synthetic query just before the event. `connect_models` must be called before the first batch.

    Parameters
    ----------
    scope
        Whether the partition shares the weights, or each user has separate ones.
    recent, suggested
        The maximum number of candidates from the user's own items, and from the shared models' rankings.
    rate, gate_rate, personal_rate
        The learning rates of the hidden layer, of the gates, and of each user's offsets to the linear weights.
    damping, memory
        The lower bound of Adagrad's sums of squared gradients, and the number of events over which they decay.
    newcomer_events
        A user with at most this many events is ranked by weights that are trained only on such users.
    without
        The features to exclude in an ablation, joined by `+`, such as `hour+week`.

    References
    ----------
    Duchi, Hazan and Singer, 2011: Adaptive Subgradient Methods for Online Learning and Stochastic Optimization.
    """

    scope: Scope = "shared"
    recent: Annotated[int, Meta(ge=1, le=MAX_CANDIDATES)] = MAX_CANDIDATES
    suggested: Annotated[int, Meta(ge=0, le=MAX_SLOTS)] = MAX_SLOTS
    rate: Positive = 0.05
    gate_rate: Positive = 0.02
    personal_rate: NonNegative = 0.005
    damping: Positive = 0.5
    memory: Annotated[float, Meta(ge=1)] = 50_000.0
    newcomer_events: Annotated[int, Meta(ge=0)] = 100
    without: str = ""

    kind = "Blend"
    description = "A small ranker that combines the other models with the user's habits."
    kernel = _run_ensemble
    is_time_dependent = True

    def create_state(self) -> None:
        return None  # The shapes depend on the members, so `connect_models` creates the state.

    def connect_models(self, members: Mapping[str, Estimator], outputs: BaseModelOutputs) -> None:
        """Create the state for `members`, which write to `outputs` in their iteration order."""
        sources = build_feature_sources(members, self.without)
        score_names = [name for name, source in sources.items() if source.is_score]
        self.input_feature_names = list(sources)
        self.context_feature_names = ["one", *CONTEXT_FEATURE_NAMES, *(f"{name} evidence" for name in score_names)]
        self._base_outputs = outputs
        self._explainer = Explainer(members, self.input_feature_names)
        # Global ids break ties, so without a shared member they would be the only influence of other users.
        self._id_space: Scope = "shared" if any(member.scope == "shared" for member in members.values()) else "user"

        priors = _build_priors(members, score_names)
        initial_weights = create_initial_weights(self.input_feature_names, self.context_feature_names, priors)
        weight_count = len(initial_weights)
        context_count = len(self.context_feature_names)
        shared_feature_count = sum(source.adds_candidates for source in sources.values())
        self.state = EnsembleState(
            weights=np.zeros((1, MODE_COUNT, weight_count), np.float32),
            accumulators=np.zeros((1, MODE_COUNT, weight_count), np.float32),
            user_offsets=np.zeros((1, MODE_COUNT, pad_to_vector_width(len(sources))), np.float32),
            calibration=create_calibration_weights(MODE_COUNT, context_count),
            is_initialized=np.zeros((1, MODE_COUNT), bool),
            predictions=np.zeros(1, PREDICTION_DTYPE),
            cached_features=RaggedArray.create(np.uint8),
            cached_context=np.zeros((1, context_count), np.float32),
            initial_weights=initial_weights,
            feature_sources=create_records(list(sources.values()), FEATURE_SOURCE_DTYPE),
            signal_feature_count=np.array([sum(source.requires_signals for source in sources.values())]),
            uncalibrated_probabilities=np.zeros(MAX_SLOTS, np.float32),
            activations=create_activations(len(sources), shared_feature_count, context_count, weight_count),
        )

    @property
    def feature_names(self) -> tuple[str, ...]:
        return ()

    @property
    def id_space(self) -> Scope:
        return self._id_space

    def get_search_space(self, *, is_frozen: bool) -> SearchSpace:
        return {
            "rate": SearchRange(0.01, 0.2),
            "gate_rate": SearchRange(0.003, 0.1),
            "personal_rate": SearchRange(0.0, 0.02),
        }

    def reserve_capacity(self, user_count: int, item_count: int) -> None:
        model_row_count = user_count if self.scope == "user" else _SHARED_ROW_COUNT
        self.state = reserve_rows(self.state, {USER: user_count, OWNER: model_row_count})

    def run_batch(self, batch: InputBatch, output: ModelOutput) -> None:
        self.state = state_schema.run_kernel(
            self._kernel, self.state, len(batch.inputs), self._base_outputs, batch, output
        )

    def has_current_prediction(self, user_index: int) -> bool:
        """See `Ensemble.has_current_prediction`."""
        return user_index > 0 and self.state.predictions["candidate_count"][user_index] > 0

    def get_candidate_probabilities(self, local_to_global_ids: np.ndarray) -> tuple[list[int], list[float]]:
        """See `Ensemble.get_candidate_probabilities`."""
        prediction = self.state.predictions[READ_ONLY_ROW]
        item_ids = prediction["items"][: prediction["candidate_count"]]
        if self.id_space == "user":
            item_ids = local_to_global_ids[item_ids]
        return item_ids.tolist(), self.state.activations.probabilities[: len(item_ids)].tolist()

    def explain_candidates(self, user_index: int, user_event_count: int, latest_item: str) -> list[list[str]]:
        """See `Ensemble.explain_candidates`."""
        state = self.state
        model_row = _get_model_row(np.rec.array(self.options), user_index, user_event_count)
        is_initialized = state.is_initialized[model_row, MODE_ON_REQUEST]
        return self._explainer.explain_candidates(
            weights=state.weights[model_row, MODE_ON_REQUEST] if is_initialized else state.initial_weights,
            user_offsets=state.user_offsets[user_index, MODE_ON_REQUEST],
            activations=state.activations,
            candidate_count=int(state.predictions["candidate_count"][READ_ONLY_ROW]),
            latest_item=latest_item,
        )

    def get_explanation_kernel_calls(self) -> dict[Any, Callable[[], Any]]:
        """See `Ensemble.get_explanation_kernel_calls`."""
        state = self.state
        user_offsets = state.user_offsets[READ_ONLY_ROW, MODE_ON_REQUEST]
        return {run_logits_kernel: lambda: run_logits_kernel(state.initial_weights, user_offsets, state.activations, 0)}

    def remap_item_ids(self, remapping: ItemIdRemapping) -> None:
        if self.id_space == "user":
            item_ids = self.state.predictions["items"]
            rows = remapping.model_rows
            item_ids[rows] = remapping.new_ids[remapping.starts[:, None] + item_ids[rows]]

    @property
    def metadata(self) -> dict[str, Any]:
        return {"features": self.input_feature_names, "facts": self.context_feature_names, "numbering": self.id_space}

    @property
    def dependency_versions(self) -> dict[str, str]:
        """A change of members discards the cached features, so each user's next event is not a training example."""
        return dict.fromkeys(("pending", "pending_features", "pending_facts"), repr(self.metadata))

    @property
    def axis_labels(self) -> dict[str, list[str]]:
        return _build_axis_labels(self.input_feature_names, self.context_feature_names)

    def restore_state(self, state: EnsembleState, metadata: dict[str, Any]) -> None:
        """Continue from `state`. If `metadata` has other members, keep the weights of those that remain."""
        if metadata != self.metadata and self.scope == "shared":
            stored_labels = _build_axis_labels(metadata["features"], metadata["facts"])
            stored_arrays = get_stored_fields(state)
            reindexed_arrays = {}
            for name in _MODEL_ROW_FIELDS:
                fill_value = self.state.initial_weights if name == "weights" else 0
                reindexed_arrays[name] = reindex_axis(
                    stored_arrays[name], stored_labels[name], self.axis_labels[name], -1, fill_value
                )
            state = replace_stored_fields(state, reindexed_arrays)
        self.state = state
