"""The ensemble's network: a softmax over candidates, from a gated linear term and one hidden layer of ReLU units.

For a candidate with the features `x`, and the context features `c` that all candidates share:

    logit = x . (user_offsets + gates' c) + output_weights . relu(W' x + U' c)

The weights are one flat array. It has a row of hidden units per feature (`W`) and per context feature (`U`), then the
output weights, and then a row of gates per context feature. The hidden layer is exactly one SIMD vector wide.
"""

import zlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ..core.dtypes import Record, Records, create_aligned_zeros, define_record
from ..core.intrinsics import slice_view
from ..core.jit import inline
from ..core.simd import VECTOR_WIDTH, exp2, load, multiply_add, reduce_sum, sqrt, store

MAX_SLOTS = 64
"""The maximum number of candidates. Each occupies one slot of the arrays in `Activations`."""
_MIN_BACKPROPAGATED_ERROR = 0.002
_USER_OFFSET_DECAY = 0.999
_INITIAL_WEIGHT_SCALE = 0.2
_LOG2_E = 1.442695

# The part of `Activations.features` that can be non-zero: the first `feature_count` features in the first
# `user_item_count` slots, and the first `shared_feature_count` features in the other slots.
_EXTENT_DTYPE = define_record(feature_count="i8", user_item_count="i8", shared_feature_count="i8")


class Activations(NamedTuple):
    """The inputs and the intermediate values of one forward and backward pass."""

    features: np.ndarray  # [feature, slot]
    context: np.ndarray  # [context feature]: the first is always 1
    hidden: np.ndarray  # [slot, unit]
    probabilities: np.ndarray  # [slot]: logits after `compute_logits`, and errors after `backward`
    extent: Records  # one record of _EXTENT_DTYPE
    error_slots: np.ndarray  # the slots whose errors are propagated to the hidden layer
    linear: np.ndarray  # [feature]: the gated weight after `forward`, and its gradient after `backward`
    gradients: np.ndarray  # in the layout of the weights


@inline
def pad_to_vector_width(count: int) -> int:
    """Round `count` up to a multiple of VECTOR_WIDTH."""
    return (count + VECTOR_WIDTH - 1) // VECTOR_WIDTH * VECTOR_WIDTH


def build_weight_names(feature_names: Sequence[str], context_names: Sequence[str]) -> list[str]:
    """Return the name of each weight, given `feature_names` and `context_names`.

    The names seed the initial weights and label stored weights, so their format must not change.
    """
    row_names = [*feature_names, *context_names, "output"]
    unit_names = [f"unit {unit} of {row_name}" for row_name in row_names for unit in range(VECTOR_WIDTH)]
    padding_count = pad_to_vector_width(len(feature_names)) - len(feature_names)
    padded_names = [*feature_names, *(f"padding {index}" for index in range(padding_count))]
    gate_names = [f"{name} by {context_name}" for context_name in context_names for name in padded_names]
    return unit_names + gate_names


def create_initial_weights(
    feature_names: Sequence[str], context_names: Sequence[str], priors: Mapping[str, float]
) -> np.ndarray:
    """Return small hidden weights that are seeded by their names, and the linear weights in `priors`.

    `priors` is keyed by the names in `feature_names`. The first of `context_names` must be the constant 1.
    """
    gate_weights = {f"{name} by {context_names[0]}": weight for name, weight in priors.items()}
    weights = [
        _generate_weight(name) if name.startswith("unit") else gate_weights.get(name, 0)
        for name in build_weight_names(feature_names, context_names)
    ]
    return np.array(weights, np.float32)


def _generate_weight(name: str) -> float:
    """Return a pseudo-random weight that depends only on `name`."""
    return (zlib.crc32(zlib.compress(name.encode())) / 2**31 - 1) * _INITIAL_WEIGHT_SCALE


def create_activations(
    feature_count: int, shared_feature_count: int, context_feature_count: int, weight_count: int
) -> Activations:
    """Allocate the arrays for a network with `weight_count` weights and `context_feature_count` context features.

    Of the `feature_count` features, the first `shared_feature_count` are the scores of shared models.
    """
    return Activations(
        features=create_aligned_zeros((feature_count, MAX_SLOTS), np.float32),
        context=create_aligned_zeros(context_feature_count, np.float32),
        hidden=create_aligned_zeros((MAX_SLOTS, VECTOR_WIDTH), np.float32),
        probabilities=create_aligned_zeros(MAX_SLOTS, np.float32),
        extent=np.array([(feature_count, MAX_SLOTS, shared_feature_count)], _EXTENT_DTYPE),
        error_slots=np.zeros(MAX_SLOTS, np.uint8),
        linear=create_aligned_zeros(pad_to_vector_width(feature_count), np.float32),
        gradients=create_aligned_zeros(weight_count, np.float32),
    )


@inline
def _get_context_offset(activations: Activations, context_index: int) -> int:
    """Return the index of the hidden-layer weights of the context feature `context_index`."""
    return (len(activations.features) + context_index) * VECTOR_WIDTH


@inline
def _get_output_offset(activations: Activations) -> int:
    """Return the index of the output weights."""
    return _get_context_offset(activations, len(activations.context))


@inline
def _get_gate_offset(activations: Activations, context_index: int) -> int:
    """Return the index of the gates of the context feature `context_index`."""
    return _get_output_offset(activations) + VECTOR_WIDTH + context_index * len(activations.linear)


@inline
def _get_active_feature_count(activations: Activations, slot: int) -> int:
    """Return the number of leading features that can be non-zero in `slot` and the slots after it."""
    extent = activations.extent[0]
    return extent.feature_count if slot < extent.user_item_count else extent.shared_feature_count


@inline
def _compute_linear_weights(weights: np.ndarray, user_offsets: np.ndarray, activations: Activations) -> None:
    """Set `activations.linear` to `user_offsets + gates' c`."""
    for feature in range(0, activations.extent[0].feature_count, VECTOR_WIDTH):
        gated = load(weights, _get_gate_offset(activations, 0) + feature) + load(user_offsets, feature)
        for index in range(1, len(activations.context)):
            gates = load(weights, _get_gate_offset(activations, index) + feature)
            gated = multiply_add(gated, gates, activations.context[index])
        store(activations.linear, feature, gated)


@inline
def _compute_hidden_layer(weights: np.ndarray, activations: Activations, candidate_count: int) -> None:
    """Set `activations.hidden`, and initialize each logit with the output of the hidden layer."""
    output_offset = _get_output_offset(activations)
    bias = load(weights, _get_context_offset(activations, 0))
    for index in range(1, len(activations.context)):
        bias = multiply_add(bias, load(weights, _get_context_offset(activations, index)), activations.context[index])

    # Four independent sums per iteration hide the latency of the multiply-add instruction.
    for slot in range(0, candidate_count, 4):
        sum_0 = bias
        sum_1 = bias
        sum_2 = bias
        sum_3 = bias
        for feature in range(_get_active_feature_count(activations, slot)):
            unit_weights = load(weights, feature * VECTOR_WIDTH)
            values = activations.features[feature]
            sum_0 = multiply_add(sum_0, unit_weights, values[slot])
            sum_1 = multiply_add(sum_1, unit_weights, values[slot + 1])
            sum_2 = multiply_add(sum_2, unit_weights, values[slot + 2])
            sum_3 = multiply_add(sum_3, unit_weights, values[slot + 3])
        for offset, unit_sums in enumerate((sum_0, sum_1, sum_2, sum_3)):
            units = max(unit_sums, 0.0)
            store(activations.hidden, (slot + offset, 0), units)
            activations.probabilities[slot + offset] = reduce_sum(units * load(weights, output_offset))


@inline
def compute_logits(
    weights: np.ndarray, user_offsets: np.ndarray, activations: Activations, candidate_count: int
) -> None:
    """Write the logits of the first `candidate_count` slots to `activations.probabilities`."""
    _compute_linear_weights(weights, user_offsets, activations)
    _compute_hidden_layer(weights, activations, candidate_count)
    for slot in range(0, candidate_count, VECTOR_WIDTH):
        logits = load(activations.probabilities, slot)
        for feature in range(_get_active_feature_count(activations, slot)):
            logits = multiply_add(logits, load(activations.features, (feature, slot)), activations.linear[feature])
        store(activations.probabilities, slot, logits)


@inline
def _apply_softmax(values: np.ndarray, count: int) -> None:
    """Replace the first `count` of `values` by their softmax, and the others by zero."""
    max_logit = values[0]
    for slot in range(count):
        max_logit = max(max_logit, values[slot])
    for slot in range(count, MAX_SLOTS):
        values[slot] = -1e9
    total = np.float32(1e-20)
    for slot in range(0, MAX_SLOTS, VECTOR_WIDTH):
        logits = load(values, slot)
        exponentials = exp2((logits - max_logit) * _LOG2_E) * (logits > -1e8)
        store(values, slot, exponentials)
        total += reduce_sum(exponentials)
    for slot in range(0, MAX_SLOTS, VECTOR_WIDTH):
        store(values, slot, load(values, slot) / total)


@inline
def forward(weights: np.ndarray, user_offsets: np.ndarray, activations: Activations, candidate_count: int) -> None:
    """Set `activations.probabilities` for the first `candidate_count` slots, and to zero for the others."""
    compute_logits(weights, user_offsets, activations, candidate_count)
    _apply_softmax(activations.probabilities, candidate_count)


@inline
def _compute_linear_gradients(activations: Activations, candidate_count: int) -> None:
    """Set `activations.linear` to the gradient of each feature's gated weight."""
    errors = activations.probabilities
    extent = activations.extent[0]
    feature_count = extent.feature_count
    for feature in range(feature_count, len(activations.linear)):
        activations.linear[feature] = 0
    for feature in range(feature_count):
        slot_count = candidate_count if feature < extent.shared_feature_count else extent.user_item_count
        products = load(errors, 0) * load(activations.features, (feature, 0))
        for slot in range(VECTOR_WIDTH, slot_count, VECTOR_WIDTH):
            products = multiply_add(products, load(errors, slot), load(activations.features, (feature, slot)))
        activations.linear[feature] = reduce_sum(products)


@inline
def _select_error_slots(activations: Activations, candidate_count: int, target_slot: int) -> int:
    """Write `target_slot` and the slots with a significant error to `activations.error_slots`, and return their count.

    The errors of the other slots are added to that of `target_slot`.
    """
    errors = activations.probabilities
    selected_count = 0
    for slot in range(candidate_count):
        is_selected = (slot == target_slot) | (errors[slot] >= _MIN_BACKPROPAGATED_ERROR)
        # The selected errors must still sum to zero, or all logits drift.
        errors[target_slot] += errors[slot] * (not is_selected)
        activations.error_slots[selected_count] = slot
        selected_count += is_selected
    return selected_count


@inline
def backward(weights: np.ndarray, activations: Activations, candidate_count: int, target_slot: int) -> None:
    """After `forward`, set `activations.gradients` to the gradients of the cross-entropy of `target_slot`.

    Of the `candidate_count` slots, those with a negligible error are not propagated through the hidden layer.
    """
    errors = activations.probabilities
    features = activations.features
    gradients = activations.gradients
    feature_count = activations.extent[0].feature_count
    output_offset = _get_output_offset(activations)
    errors[target_slot] -= 1
    _compute_linear_gradients(activations, candidate_count)
    error_slot_count = _select_error_slots(activations, candidate_count, target_slot)
    error_slots = slice_view(activations.error_slots, 0, error_slot_count)

    zeros = load(weights, output_offset) * 0.0
    output_gradients = zeros
    bias_gradients = zeros
    for slot in error_slots:
        units = load(activations.hidden, (slot, 0))
        unit_errors = (units > 0.0) * load(weights, output_offset) * errors[slot]
        output_gradients = output_gradients + units * errors[slot]
        bias_gradients = bias_gradients + unit_errors
        store(activations.hidden, (slot, 0), unit_errors)

    # Four features per iteration, as in `_compute_hidden_layer`. The last group overlaps the previous one.
    last_feature = feature_count - 1
    for start in range(0, feature_count, 4):
        first_feature = max(min(start, feature_count - 4), 0)
        sum_0 = zeros
        sum_1 = zeros
        sum_2 = zeros
        sum_3 = zeros
        for slot in error_slots:
            unit_errors = load(activations.hidden, (slot, 0))
            sum_0 = multiply_add(sum_0, unit_errors, features[first_feature, slot])
            sum_1 = multiply_add(sum_1, unit_errors, features[min(first_feature + 1, last_feature), slot])
            sum_2 = multiply_add(sum_2, unit_errors, features[min(first_feature + 2, last_feature), slot])
            sum_3 = multiply_add(sum_3, unit_errors, features[min(first_feature + 3, last_feature), slot])
        for offset, unit_gradients in enumerate((sum_0, sum_1, sum_2, sum_3)):
            store(gradients, min(first_feature + offset, last_feature) * VECTOR_WIDTH, unit_gradients)

    store(gradients, output_offset, output_gradients)
    for index in range(len(activations.context)):
        context_value = activations.context[index]
        store(gradients, _get_context_offset(activations, index), bias_gradients * context_value)
        gate_offset = _get_gate_offset(activations, index)
        for feature in range(0, feature_count, VECTOR_WIDTH):
            store(gradients, gate_offset + feature, load(activations.linear, feature) * context_value)


@inline
def _get_weight_block(activations: Activations, options: Record, block: int) -> tuple[int, int, float]:
    """Return the start, the size and the learning rate of a contiguous `block` of weights that have gradients.

    Block 0 is `W`, block 1 is `U` with the output weights, and each further block is one row of gates.
    """
    feature_count = activations.extent[0].feature_count
    if block == 0:
        return 0, feature_count * VECTOR_WIDTH, options.rate
    if block == 1:
        return _get_context_offset(activations, 0), (len(activations.context) + 1) * VECTOR_WIDTH, options.rate
    return _get_gate_offset(activations, block - 2), feature_count, options.gate_rate


@inline
def apply_adagrad(weights: np.ndarray, accumulators: np.ndarray, activations: Activations, options: Record) -> None:
    """After `backward`, apply one Adagrad step to `weights`. The `accumulators` decay, so that learning never stops."""
    accumulator_decay = 1 - 1 / options.memory
    for block in range(2 + len(activations.context)):
        start, size, learning_rate = _get_weight_block(activations, options, block)
        for index in range(start, start + size, VECTOR_WIDTH):
            gradient = load(activations.gradients, index)
            accumulator = max(load(accumulators, index) * accumulator_decay, options.damping) + gradient * gradient
            store(accumulators, index, accumulator)
            store(weights, index, load(weights, index) - gradient * learning_rate / sqrt(accumulator))


@inline
def update_user_offsets(user_offsets: np.ndarray, activations: Activations, options: Record) -> None:
    """After `backward`, apply one step of gradient descent with weight decay to `user_offsets`."""
    for index in range(0, len(user_offsets), VECTOR_WIDTH):
        decayed = load(user_offsets, index) * _USER_OFFSET_DECAY
        updated = decayed - load(activations.linear, index) * options.personal_rate
        # Flush tiny values to zero, because arithmetic on denormal numbers is slow.
        store(user_offsets, index, updated * (updated * updated > 1e-20))
