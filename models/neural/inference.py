"""GRU4Rec and HGRU4Rec as engine models, which run exported weight arrays without torch."""

import dataclasses
import secrets
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

import numpy as np
from msgspec import Meta

from ..base import Count, Model, NonNegative, Positive
from ..core import state_schema
from ..core.batch import ROLE_EVENT, TOP_K, InputBatch, ItemIdRemapping, is_query
from ..core.dtypes import Record, Records, stored_record
from ..core.intrinsics import copy_values, fill_zeros, row_view, slice_view
from ..core.jit import inline, kernel
from ..core.ragged_array import RaggedArray, has_capacity, has_capacity_for, resize_row
from ..core.simd import VECTOR_WIDTH, Vector, exp2, find_lowest_bit, get_zero_mask, load, reduce_sum, store
from ..core.state_schema import ITEM, USER
from ..core.stored_names import SCRATCH, Stored, check_known_names
from ..core.top_k import ModelOutput, add_score, write_ranking
from ..explanation_groups import SEQUENCE_GROUPS_BY_SCOPE, ExplanationGroup
from ..remind import LastUses, add_recency_scores, create_last_uses, record_use, rescale_scores
from ..search_space import SearchRange, SearchSpace

REBUILD_HISTORY_LENGTH = 32
"""The number of latest events from which a user's hidden state is rebuilt after new weights have been loaded."""
GAP_BUCKET_COUNT = 16
GATE_COUNT = 3
"""The reset gate, the update gate and the candidate state, which are concatenated in this order."""
SCORE_GROUP_COUNT = 2 * VECTOR_WIDTH
"""The number of item rows is padded to a multiple of this."""
HOURS_PER_DAY = 24
SECONDS_PER_HOUR = 3600
ARCHITECTURE_DTYPE = stored_record(within_session=("within_session", "?"), hierarchical=("hierarchical", "?"))
Dropout = Annotated[float, Meta(ge=0, lt=1)]

_LOG2_E = 1.442695
_MIN_ITEM_LOGIT = np.float32(-1e8)  # Only the unknown item and padding rows have a lower logit.

# The rows of `scratch_vectors`.
_RESET_STATE = 0
_NEXT_STATE = 1
_SCORING_STATE = 2
_SCRATCH_VECTOR_COUNT = 3


class Weights(NamedTuple):
    """The weights of a network. A 3-D array is a matrix in the layout [block of outputs, input, VECTOR_WIDTH]."""

    # [item row, gate unit]: the item's embedding times the input weights, plus the bias. Row 0 is the unknown item.
    item_gates: Annotated[np.ndarray, Stored("inputs")]
    hour_gates: Annotated[np.ndarray, Stored("hours")]  # [hour of the day, gate unit]
    gap_gates: Annotated[np.ndarray, Stored("gaps")]  # [gap bucket, gate unit]
    recurrent: Annotated[np.ndarray, Stored("recurrent")]
    outputs: Annotated[np.ndarray, Stored("outputs")]
    output_bias: Annotated[np.ndarray, Stored("output_bias")]
    # The next six arrays are empty except in HGRU4Rec.
    user_inputs: Annotated[np.ndarray, Stored("user_inputs")]
    user_bias: Annotated[np.ndarray, Stored("user_bias")]
    user_recurrent: Annotated[np.ndarray, Stored("user_recurrent")]
    session_start: Annotated[np.ndarray, Stored("start")]
    session_start_bias: Annotated[np.ndarray, Stored("start_bias")]
    propagation: Annotated[np.ndarray, Stored("propagation")]
    architecture: Annotated[Records, Stored("form")]

    @classmethod
    def create_empty(cls) -> Weights:
        """Create weights whose arrays are empty but have the right number of dimensions."""
        vector = np.zeros(0, np.float32)
        table = np.zeros((0, 0), np.float32)
        matrix = np.zeros((0, 0, 0), np.float32)
        return cls(
            item_gates=table,
            hour_gates=table,
            gap_gates=table,
            recurrent=matrix,
            outputs=matrix,
            output_bias=vector,
            user_inputs=matrix,
            user_bias=vector,
            user_recurrent=matrix,
            session_start=matrix,
            session_start_bias=vector,
            propagation=matrix,
            architecture=np.zeros(1, ARCHITECTURE_DTYPE),
        )


class _NeuralState(NamedTuple):
    weights: Annotated[Weights, Stored("weights")]
    # The session state, followed in HGRU4Rec by the user state. A row is empty until it has been rebuilt.
    hidden_states: Annotated[RaggedArray, Stored("hidden"), USER]
    last_uses: Annotated[LastUses, Stored("last_uses")]  # only with Remind
    row_by_item_id: Annotated[np.ndarray, Stored("row_of"), ITEM]
    item_id_by_row: Annotated[np.ndarray, Stored("item_of")]
    scratch_gates: Annotated[np.ndarray, SCRATCH]
    scratch_vectors: Annotated[np.ndarray, SCRATCH]
    scratch_scores: Annotated[np.ndarray, SCRATCH]  # [item row]


@inline
def get_gap_bucket(gap_seconds: Any) -> Any:
    """Return the logarithmic bucket of `gap_seconds`, a number or an array, as a float for the caller to truncate.

    Buckets start at 1. The caller uses 0 for a user's first event.
    """
    return np.minimum(np.log2(1 + gap_seconds) * 0.7 + 1, GAP_BUCKET_COUNT - 1)


@inline
def _multiply_block(block: np.ndarray, vector: np.ndarray) -> Vector:
    """Return `vector @ block`. Four independent sums hide the latency of the additions."""
    zeros = load(block, (0, 0)) * 0.0
    sum_0 = zeros
    sum_1 = zeros
    sum_2 = zeros
    sum_3 = zeros
    for index in range(0, len(block), 4):
        sum_0 = sum_0 + load(block, (index, 0)) * vector[index]
        sum_1 = sum_1 + load(block, (index + 1, 0)) * vector[index + 1]
        sum_2 = sum_2 + load(block, (index + 2, 0)) * vector[index + 2]
        sum_3 = sum_3 + load(block, (index + 3, 0)) * vector[index + 3]
    return (sum_0 + sum_1) + (sum_2 + sum_3)


@inline
def _add_product(sums: np.ndarray, matrix: np.ndarray, vector: np.ndarray) -> None:
    """Compute `sums += vector @ matrix`."""
    for block_index in range(len(matrix)):
        offset = block_index * VECTOR_WIDTH
        store(sums, offset, load(sums, offset) + _multiply_block(matrix[block_index], vector))


@inline
def _sigmoid(x: Vector) -> Vector:
    return 1.0 / (1.0 + exp2(x * -_LOG2_E))


@inline
def _tanh(x: Vector) -> Vector:
    return 2.0 * _sigmoid(2.0 * x) - 1.0


@inline
def _apply_gru_cell(state: _NeuralState, recurrent: np.ndarray, hidden: np.ndarray) -> None:
    """Advance `hidden`, h, by one GRU step with the weights U in `recurrent` and the input terms x in `scratch_gates`.

    r = sigmoid(x_r + h U_r), z = sigmoid(x_z + h U_z), and h = (1 - z) h + z tanh(x_c + (r h) U_c).
    """
    gates = state.scratch_gates
    reset_state = state.scratch_vectors[_RESET_STATE]
    next_state = state.scratch_vectors[_NEXT_STATE]
    units = len(hidden)
    for offset in range(0, 2 * units, VECTOR_WIDTH):
        store(gates, offset, _sigmoid(load(gates, offset) + _multiply_block(recurrent[offset // VECTOR_WIDTH], hidden)))
    for offset in range(0, units, VECTOR_WIDTH):
        store(reset_state, offset, load(gates, offset) * load(hidden, offset))
    for offset in range(0, units, VECTOR_WIDTH):
        candidate_offset = 2 * units + offset
        recurrent_term = _multiply_block(recurrent[candidate_offset // VECTOR_WIDTH], reset_state)
        candidate = _tanh(load(gates, candidate_offset) + recurrent_term)
        previous = load(hidden, offset)
        store(next_state, offset, previous + load(gates, units + offset) * (candidate - previous))
    copy_values(hidden, next_state)


@inline
def _start_session(state: _NeuralState, session_state: np.ndarray, user_state: np.ndarray) -> None:
    """Update both states in place for the start of a session."""
    weights = state.weights
    if weights.architecture[0].hierarchical:
        copy_values(state.scratch_gates, weights.user_bias)
        _add_product(state.scratch_gates, weights.user_inputs, session_state)
        _apply_gru_cell(state, weights.user_recurrent, user_state)
        for offset in range(0, len(session_state), VECTOR_WIDTH):
            product = _multiply_block(weights.session_start[offset // VECTOR_WIDTH], user_state)
            store(session_state, offset, _tanh(load(weights.session_start_bias, offset) + product))
    elif weights.architecture[0].within_session:
        fill_zeros(session_state)


@inline
def _compute_input_gates(state: _NeuralState, batch: InputBatch, input_index: int, history_offset: int) -> None:
    """Set `scratch_gates` to the sum of the item, hour and gap terms of the history entry at `history_offset`."""
    model_input = batch.inputs[input_index]
    weights = state.weights
    timestamp = batch.times[input_index, history_offset]
    hour = int((timestamp + model_input.local_timestamp - model_input.timestamp) / SECONDS_PER_HOUR) % HOURS_PER_DAY
    gap_bucket = 0
    if history_offset + 1 < model_input.history_length:
        gap_bucket = int(get_gap_bucket(abs(timestamp - batch.times[input_index, history_offset + 1])))
    item_row = state.row_by_item_id[batch.history[input_index, history_offset]]
    for offset in range(0, len(state.scratch_gates), VECTOR_WIDTH):
        timing_term = load(weights.hour_gates, (hour, offset)) + load(weights.gap_gates, (gap_bucket, offset))
        store(state.scratch_gates, offset, load(weights.item_gates, (item_row, offset)) + timing_term)


@inline
def _update_hidden_state(state: _NeuralState, batch: InputBatch, input_index: int) -> None:
    """Advance the user's hidden state to input `input_index`, and copy the state to score with to `_SCORING_STATE`."""
    model_input = batch.inputs[input_index]
    user_index = model_input.user_index
    weights = state.weights
    units = len(state.scratch_gates) // GATE_COUNT
    scoring_state = state.scratch_vectors[_SCORING_STATE]
    if model_input.is_discontinuous and model_input.should_learn:
        resize_row(state.hidden_states, user_index, 0)
    should_rebuild = len(row_view(state.hidden_states, user_index)) == 0
    resize_row(state.hidden_states, user_index, 2 * units if weights.architecture[0].hierarchical else units)
    hidden = row_view(state.hidden_states, user_index)

    event_count = 0 if is_query(model_input) else 1
    if should_rebuild:
        event_count = min(model_input.history_length, REBUILD_HISTORY_LENGTH + event_count)
    # The offset -1 stands for a query that starts a session. It is part of this loop, so that `_start_session` is
    # inlined and compiled only once.
    is_query_in_new_session = (
        is_query(model_input) and model_input.session_length == 0 and model_input.history_length > 0
    )
    last_offset = -1 if is_query_in_new_session else 0
    for history_offset in range(event_count - 1, last_offset - 1, -1):
        if history_offset < 0:
            # A query must not change the stored state, so it continues on a copy.
            state_copy = slice_view(scoring_state, 0, len(hidden))
            copy_values(state_copy, hidden)
            hidden = state_copy
        session_state = slice_view(hidden, 0, units)
        user_state = slice_view(hidden, units, len(hidden) - units)
        is_first_event = should_rebuild and history_offset == event_count - 1
        if history_offset < 0 or ((model_input.session_start_bits >> history_offset) & 1 and not is_first_event):
            _start_session(state, session_state, user_state)
        if history_offset >= 0:
            _compute_input_gates(state, batch, input_index, history_offset)
            _add_product(state.scratch_gates, weights.propagation, user_state)
            _apply_gru_cell(state, weights.recurrent, session_state)
    copy_values(slice_view(scoring_state, 0, units), hidden)
    if should_rebuild and model_input.is_read_only:
        resize_row(state.hidden_states, user_index, 0)


@inline
def _find_logit_bounds(logits: np.ndarray, scratch: np.ndarray) -> tuple[Any, Any]:
    """Return the highest of `logits`, and a threshold that at least SCORE_GROUP_COUNT of them reach.

    The threshold is the lowest of the maxima of SCORE_GROUP_COUNT interleaved groups.
    """
    low_maxima = load(logits, 0)
    high_maxima = load(logits, VECTOR_WIDTH)
    for offset in range(0, len(logits), SCORE_GROUP_COUNT):
        low_maxima = max(low_maxima, load(logits, offset))
        high_maxima = max(high_maxima, load(logits, offset + VECTOR_WIDTH))
    store(scratch, 0, low_maxima)
    store(scratch, VECTOR_WIDTH, high_maxima)
    max_logit = scratch[0]
    threshold = scratch[0]
    for group_maximum in slice_view(scratch, 0, SCORE_GROUP_COUNT):
        max_logit = max(max_logit, group_maximum)
        threshold = min(threshold, group_maximum)
    return max_logit, threshold


@inline
def _score_items(state: _NeuralState, batch: InputBatch, input_index: int, output: ModelOutput) -> int:
    """Score items by softmax(h W + b), and return their number.

    Only the items that can reach the ranking, and the ensemble's candidates, are added to `output`.
    """
    model_input = batch.inputs[input_index]
    weights = state.weights
    scores = state.scratch_scores
    scoring_state = state.scratch_vectors[_SCORING_STATE]
    for block_index in range(len(weights.outputs)):
        offset = block_index * VECTOR_WIDTH
        product = _multiply_block(weights.outputs[block_index], scoring_state)
        store(scores, offset, load(weights.output_bias, offset) + product)
    max_logit, threshold = _find_logit_bounds(scores, state.scratch_gates)
    # If the best items may be excluded, any item can reach the ranking.
    threshold = _MIN_ITEM_LOGIT if model_input.has_excluded_items else max(threshold, _MIN_ITEM_LOGIT)

    exponential_sums = load(scores, 0) * 0.0
    scored_count = 0
    for offset in range(0, len(scores), VECTOR_WIDTH):
        logits = load(scores, offset)
        exponentials = exp2((logits - max_logit) * _LOG2_E)
        store(scores, offset, exponentials)
        exponential_sums = exponential_sums + exponentials
        passing_mask = get_zero_mask(threshold > logits)
        while passing_mask:
            item_row = offset + find_lowest_bit(passing_mask)
            passing_mask &= passing_mask - 1
            # The item of a later input in this batch may already have an id.
            if 0 < state.item_id_by_row[item_row] <= model_input.max_item_id:
                scored_count = add_score(output, scored_count, state.item_id_by_row[item_row], scores[item_row])
    for item_id in slice_view(batch.candidates[input_index], 0, model_input.candidate_count):
        if state.row_by_item_id[item_id] and not output.score_buffer[item_id]:
            scored_count = add_score(output, scored_count, item_id, scores[state.row_by_item_id[item_id]])

    denominator = reduce_sum(exponential_sums)
    for item_id in slice_view(output.scored_items, 0, scored_count):
        output.score_buffer[item_id] /= denominator
    return scored_count


@kernel
def _process_batch(state: _NeuralState, options: Record, batch: InputBatch, output: ModelOutput, start: int) -> int:
    for input_index in range(start, len(batch.inputs)):
        model_input = batch.inputs[input_index]
        if not (has_capacity_for(state.hidden_states, len(state.scratch_gates)) and has_capacity(state.last_uses)):
            return input_index
        if model_input.should_learn and options.remind_recency:
            record_use(state.last_uses, model_input)
        if model_input.should_rank or model_input.role == ROLE_EVENT:
            _update_hidden_state(state, batch, input_index)
        if model_input.should_rank:
            scored_count = _score_items(state, batch, input_index, output)
            if options.remind_recency:
                rescale_scores(output, scored_count, options.remind_base)
                scored_count = add_recency_scores(
                    state.last_uses, model_input, options.remind_recency, output, scored_count
                )
            write_ranking(batch, input_index, output, scored_count)
            # The softmax sums to 1 over all items, including those that were not added to `output`.
            output.scores[input_index, TOP_K] = max(output.scores[input_index, TOP_K], 1)
    return len(batch.inputs)


@dataclasses.dataclass
class GRU4Rec(Model):
    """Runs a gated recurrent unit (GRU) over the user's items, and scores every item from its state.

    With the input x of an event and the state h,

        r = sigmoid(x W_r + h U_r + b_r)
        z = sigmoid(x W_z + h U_z + b_z)
        h = (1 - z) h + z tanh(x W_c + (r h) U_c + b_c)
        scores = softmax(h W + b)

    The model ranks nothing until it has weights. All options but those of Remind apply to training, and a trained
    version contains the ones that inference needs.

    Parameters
    ----------
    units, embedding
        The size of h. The input embedding is the output matrix W (`shared`), `separate`, or `none` (one-hot).
    within_session
        Whether h starts at zero in each session, and a target must be in the same session as its input.
    timing
        Whether the hour and the time since the previous event are inputs.
    loss, activation, regularisation
        The loss, the function applied to the scores before a ranking loss, and BPR-max's penalty on their size.
    samples, sample_power
        The number of negatives besides the batch's other targets, drawn in proportion to count ** `sample_power`.
        Cross-entropy uses all items instead if there are at most twice as many items as `samples`.
    dropout, input_dropout, carry_dropout
        The dropout rates of h and of the embedding, and whether the next step receives h after dropout.
    optimiser, rate, weight_decay, momentum
        The optimiser and its learning rate. Only Adam uses `weight_decay`, and only Adagrad uses `momentum`.
    epochs, lanes, unroll
        The number of epochs, of sequences trained in parallel, and of time steps that a gradient spans.
    remind_recency, remind_base
        Remind: the weight of how recently the user used an item, and the weight of the network's score.

    References
    ----------
    Hidasi and Karatzoglou, 2018: Recurrent Neural Networks with Top-k Gains for Session-based Recommendations.
    """

    scope: Literal["shared"] = "shared"  # pyright: ignore[reportIncompatibleVariableOverride]
    units: Annotated[int, Meta(ge=1, le=1024)] = 128
    embedding: Literal["shared", "separate", "none"] = "shared"
    within_session: bool = False
    timing: bool = True
    loss: Literal["cross-entropy", "bpr-max", "top1-max", "top1"] = "cross-entropy"
    activation: Literal["linear", "elu", "relu", "tanh"] = "linear"
    regularisation: NonNegative = 1.0
    samples: Annotated[int, Meta(ge=0)] = 512
    sample_power: NonNegative = 0.5
    dropout: Dropout = 0.3
    input_dropout: Dropout = 0.3
    carry_dropout: bool = False
    optimiser: Literal["adam", "adagrad"] = "adam"
    rate: Positive = 0.02
    weight_decay: NonNegative = 0.15
    momentum: Dropout = 0.0
    epochs: Count = 3
    lanes: Count = 32
    unroll: Count = 16
    remind_recency: NonNegative = 0.0
    remind_base: Positive = 1.0

    kind = "GRU4Rec"
    description = "A recurrent neural network over the latest items."
    kernel = _process_batch
    hierarchical: ClassVar[bool] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        # Identifies one call of `load_weights`. A user's stored hidden state is valid only under the same id.
        self._load_id = ""
        self._row_by_item_name: dict[str, int] = {}

    @property
    def history_length(self) -> int:
        return REBUILD_HISTORY_LENGTH + 2

    @property
    def is_inactive(self) -> bool:
        return not len(self.state.item_id_by_row)

    @property
    def dependency_versions(self) -> dict[str, str]:
        return {"hidden": self._load_id}

    @property
    def metadata(self) -> dict[str, Any]:
        return {"adoption": self._load_id, "rows": self._row_by_item_name}

    @property
    def explanation_group(self) -> ExplanationGroup:
        return SEQUENCE_GROUPS_BY_SCOPE[self.scope]

    def get_search_space(self, *, is_frozen: bool) -> SearchSpace:
        is_adam = self.optimiser == "adam"
        search_space: SearchSpace = {
            "rate": SearchRange(0.003, 0.05 if is_adam else 0.5),
            "dropout": SearchRange(0.0, 0.7),
        }
        if is_adam:
            search_space["weight_decay"] = SearchRange(0.0, 0.3)
        else:
            search_space["momentum"] = SearchRange(0.0, 0.6)
        return search_space

    def create_state(self) -> _NeuralState:
        return _NeuralState(
            weights=Weights.create_empty(),
            hidden_states=RaggedArray.create(np.float32),
            last_uses=create_last_uses(),
            row_by_item_id=np.zeros(1, np.uint32),
            item_id_by_row=np.zeros(0, np.uint32),
            scratch_gates=np.zeros(0, np.float32),
            scratch_vectors=np.zeros((0, 0), np.float32),
            scratch_scores=np.zeros(0, np.float32),
        )

    def load_weights(
        self, arrays: Mapping[str, np.ndarray], row_item_names: Sequence[str], partition_item_names: Sequence[str]
    ) -> None:
        """Replace the weights with those in `arrays`, and discard every user's hidden state.

        `row_item_names` names the item rows from row 1, and `partition_item_names` names the global item ids from 0.
        """
        empty_weights = Weights.create_empty()
        weight_paths = [path for path in arrays if path.startswith("weights/")]
        check_known_names(weight_paths, state_schema.export_arrays(empty_weights, "weights"), "arrays")
        weights = state_schema.import_arrays(empty_weights, arrays, "weights")
        state = self.state._replace(
            weights=weights,
            hidden_states=RaggedArray.create(np.float32).reserve_rows(len(self.state.hidden_states.headers)),
            row_by_item_id=np.zeros_like(self.state.row_by_item_id),
            item_id_by_row=np.zeros(len(weights.output_bias), np.uint32),
        )
        self.restore_state(state, {"rows": {name: row for row, name in enumerate(row_item_names, 1)}})
        self.add_items(0, partition_item_names)

    def add_items(self, first_item_id: int, item_names: Sequence[str]) -> None:
        """Link `item_names`, whose ids start at `first_item_id`, to their rows. An evicted item regains its row."""
        if not self._row_by_item_name:
            return
        for item_id, name in enumerate(item_names, first_item_id):
            if item_row := self._row_by_item_name.get(name):
                self.state.row_by_item_id[item_id] = item_row
                self.state.item_id_by_row[item_row] = item_id

    def restore_state(self, state: _NeuralState, metadata: dict[str, Any]) -> None:
        self._row_by_item_name = metadata.get("rows", {})
        self._load_id = metadata.get("adoption") or secrets.token_hex(8)
        gate_unit_count = state.weights.item_gates.shape[1]
        self.state = state._replace(
            scratch_gates=np.zeros(gate_unit_count, np.float32),
            scratch_vectors=np.zeros((_SCRATCH_VECTOR_COUNT, gate_unit_count), np.float32),
            scratch_scores=np.zeros(len(state.item_id_by_row), np.float32),
        )

    def run_batch(self, batch: InputBatch, output: ModelOutput) -> None:
        if not self.is_inactive:  # Without weights, the output stays zero.
            super().run_batch(batch, output)

    def remap_item_ids(self, remapping: ItemIdRemapping) -> None:
        state_schema.remap_item_rows(self.state, remapping.new_ids)
        self.state.item_id_by_row[:] = remapping.new_ids[self.state.item_id_by_row]


@dataclasses.dataclass
class HGRU4Rec(GRU4Rec):
    """GRU4Rec with a second GRU across the user's sessions, whose state initialises each session.

    At the start of every session but the first, with the session state h and the user state g,

        g = GRU(input h, state g)
        h = tanh(g W_start + b_start)

    Parameters
    ----------
    propagation
        `init` uses g only at the start of a session. `all` also makes it an input at every event.
    user_dropout, start_dropout
        The dropout rates of g and of the initial h.

    References
    ----------
    Quadrana and others, 2017: Personalizing Session-based Recommendations with Hierarchical Recurrent
    Neural Networks.
    """

    propagation: Literal["init", "all"] = "all"
    user_dropout: Dropout = 0.0
    start_dropout: Dropout = 0.0

    kind = "HGRU4Rec"
    description = "A recurrent neural network with a second one across a user's sessions."
    hierarchical: ClassVar[bool] = True

    def get_search_space(self, *, is_frozen: bool) -> SearchSpace:
        return super().get_search_space(is_frozen=is_frozen) | {
            "user_dropout": SearchRange(0.0, 0.8),
            "propagation": ["init", "all"],
        }
