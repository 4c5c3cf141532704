"""Trains a network on event sequences, which run in parallel in the lanes of a mini-batch."""

import heapq
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from . import losses
from .inference import HOURS_PER_DAY, SECONDS_PER_HOUR, GRU4Rec, get_gap_bucket
from .networks import Network, SequenceBatch

_MAX_SEQUENCE_LENGTH = 128  # Longer histories are split, so that a few very active users still fill all lanes.
_ADAGRAD_EPSILON = 1e-6
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "linear": lambda scores: scores,
    "elu": lambda scores: torch.nn.functional.elu(scores, 0.5),
    "relu": torch.relu,
    "tanh": torch.tanh,
}


class Histories(NamedTuple):
    """The training events, grouped by user and in order of time. Each array has one element per event."""

    item_rows: np.ndarray
    timestamps: np.ndarray
    local_timestamps: np.ndarray
    is_user_start: np.ndarray
    is_session_start: np.ndarray


def schedule_sequences(histories: Histories, spec: GRU4Rec, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Split `histories` into sequences, and assign each to the first of `spec.lanes` lanes that becomes free.

    Returns two arrays of shape [time step, lane]: the index of the event, or -1 for none, and whether it starts a
    sequence. `rng` chooses where long sequences are split and, with Adam, their order.
    """
    is_split_by_session = spec.within_session and not spec.hierarchical
    is_start = (histories.is_session_start if is_split_by_session else histories.is_user_start).copy()
    positions = np.arange(len(is_start)) - np.flatnonzero(is_start)[np.cumsum(is_start) - 1]
    split_offset = rng.integers(_MAX_SEQUENCE_LENGTH)
    is_start |= (positions >= _MAX_SEQUENCE_LENGTH // 2) & ((positions + split_offset) % _MAX_SEQUENCE_LENGTH == 0)
    starts = np.flatnonzero(is_start)
    lengths = np.diff(starts, append=len(is_start))
    if spec.optimiser == "adagrad":
        order = np.argsort(histories.timestamps[starts], kind="stable")
    else:
        order = rng.permutation(len(starts))
    order = order[lengths[order] > 1]  # A sequence of one event has no target.

    lane_count = min(spec.lanes, max(len(order), 1))
    lane_heap = [(0, lane) for lane in range(lane_count)]  # ordered by the first free time step
    assignments = []
    for start, length in zip(starts[order].tolist(), lengths[order].tolist(), strict=True):
        first_step, lane = lane_heap[0]
        heapq.heapreplace(lane_heap, (first_step + length, lane))
        assignments.append((first_step, lane, start, length))
    step_count, _ = max(lane_heap)
    event_indices = np.full((step_count, lane_count), -1)
    for first_step, lane, start, length in assignments:
        event_indices[first_step : first_step + length, lane] = np.arange(start, start + length)
    return event_indices, is_start[event_indices]


class Adagrad(torch.optim.Optimizer):
    """The optimiser of GRU4Rec: Adagrad with classical `momentum` and the learning `rate`.

    A row of a parameter moves only in the steps in which it has a nonzero gradient.
    """

    def __init__(self, parameters: Iterable[Tensor], rate: float, momentum: float) -> None:
        super().__init__(parameters, {"lr": rate, "momentum": momentum})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        """Update every parameter that has a gradient. `closure` is ignored."""
        (group,) = self.param_groups
        for parameter in group["params"]:
            gradient = parameter.grad
            if gradient is None:
                continue
            state = self.state[parameter]
            if not state:
                state["squared_gradient_sum"] = torch.zeros_like(parameter)
                state["velocity"] = torch.zeros_like(parameter)
            state["squared_gradient_sum"].addcmul_(gradient, gradient)
            update = gradient * state["squared_gradient_sum"].add(_ADAGRAD_EPSILON).rsqrt_() * -group["lr"]
            if group["momentum"]:
                has_gradient = gradient.ne(0).any(-1, keepdim=True) if gradient.ndim > 1 else gradient.ne(0)
                new_velocity = state["velocity"] * group["momentum"] + update
                state["velocity"] = torch.where(has_gradient, new_velocity, state["velocity"])
                update = state["velocity"] * has_gradient
            parameter += update


def compute_loss(network: Network, states: Tensor, targets: Tensor, item_counts: Tensor, samples: Tensor) -> Tensor:
    """Return the loss of `network` for predicting the item rows `targets` from the session `states`.

    The negatives are the other targets and the item rows `samples`. `item_counts` has the number of events per row.
    """
    spec = network.spec
    if spec.loss == "cross-entropy" and len(item_counts) <= 2 * spec.samples:
        return losses.cross_entropy(network.compute_scores(states), targets, None)
    columns = torch.cat([targets, samples])
    target_columns = torch.arange(len(targets), device=states.device)
    scores = network.compute_scores(states, columns)
    # With few items, many columns hold the target's own item. Those are not negatives.
    negative_mask = columns[None, :] != targets[:, None]
    if spec.loss == "cross-entropy":
        # The logQ correction: subtracting the log of each item's expected number of columns estimates the full softmax.
        sampling_weights = item_counts**spec.sample_power
        expected_as_target = len(targets) * item_counts[columns] / item_counts.sum()
        expected_as_sample = len(samples) * sampling_weights[columns] / sampling_weights.sum()
        corrections = (expected_as_target + expected_as_sample).log() * negative_mask
        return losses.cross_entropy(scores - corrections, target_columns, negative_mask)
    scores = _ACTIVATIONS[spec.activation](scores)
    if spec.loss == "bpr-max":
        return losses.bpr_max(scores, target_columns, negative_mask, spec.regularisation)
    if spec.loss == "top1-max":
        return losses.top1_max(scores, target_columns, negative_mask)
    return losses.top1(scores, target_columns, negative_mask)


def _compute_targets(histories: Histories, within_session: bool) -> np.ndarray:
    """Return the item row that follows each event. 0 means no target, so an unknown item is not a target either."""
    is_start = histories.is_session_start if within_session else histories.is_user_start
    is_last = np.append(is_start[1:], True)
    return np.where(is_last, 0, np.roll(histories.item_rows, -1))


def _create_optimiser(network: Network) -> torch.optim.Optimizer:
    spec = network.spec
    if spec.optimiser == "adam":
        return torch.optim.AdamW(network.parameters(), spec.rate, weight_decay=spec.weight_decay, fused=True)
    return Adagrad(network.parameters(), spec.rate, spec.momentum)


def fit_network(
    network: Network, histories: Histories, seed: int, should_stop: Callable[[], bool] = lambda: False
) -> float:
    """Train `network` in place on `histories`, with `seed` for the order of sequences and the negative samples.

    Returns the mean loss of the last epoch. It is NaN if there is no target, or if `should_stop` returns true, which
    is checked before each update.
    """
    spec = network.spec
    rng = np.random.default_rng(seed)
    device = network.weights["bias"].device

    def to_tensor(array: np.ndarray) -> Tensor:
        return torch.as_tensor(array, device=device)

    gap_seconds = np.abs(np.diff(histories.timestamps, prepend=0))
    gap_buckets = np.where(histories.is_user_start, 0, get_gap_bucket(gap_seconds)).astype(np.int64)
    hours = (histories.local_timestamps // SECONDS_PER_HOUR % HOURS_PER_DAY).astype(np.int64)
    event_targets = _compute_targets(histories, spec.within_session)
    row_count = len(network.weights["output_bias"])
    item_counts = np.bincount(histories.item_rows, minlength=row_count).astype(np.float32)
    item_counts[0] = 0
    if not item_counts.any():  # No item has enough users to be in the vocabulary.
        return float("nan")
    sampling_weights = np.where(item_counts > 0, item_counts.astype(float) ** spec.sample_power, 0)
    sampling_probabilities = sampling_weights / sampling_weights.sum()
    optimiser = _create_optimiser(network)

    network.train()
    epoch_losses: list[float] = []
    for epoch in range(spec.epochs):
        epoch_losses = []
        event_indices, is_sequence_start = schedule_sequences(histories, spec, rng)
        step_count, lane_count = event_indices.shape
        inputs = SequenceBatch(
            item_rows=to_tensor(histories.item_rows[event_indices]),
            hours=to_tensor(hours[event_indices]),
            gap_buckets=to_tensor(gap_buckets[event_indices]),
            is_sequence_start=to_tensor(is_sequence_start),
            is_session_start=to_tensor(histories.is_session_start[event_indices]),
        )
        targets = to_tensor(np.where(event_indices >= 0, event_targets[event_indices], 0))
        samples_shape = (step_count // spec.unroll + 1, spec.samples)
        samples = to_tensor(rng.choice(len(item_counts), samples_shape, p=sampling_probabilities))
        zero_state = torch.zeros(lane_count, spec.units, device=device)
        states = (zero_state, zero_state)
        for update_index, first_step in enumerate(range(0, step_count, spec.unroll)):
            if should_stop():
                return float("nan")
            steps = slice(first_step, first_step + spec.unroll)
            outputs, (session_state, user_state) = network(SequenceBatch(*(field[steps] for field in inputs)), states)
            states = (session_state.detach(), user_state.detach())
            has_target = targets[steps] > 0
            if not has_target.any():
                continue
            if spec.optimiser == "adam":
                # The rate decays linearly to zero, so that the weights have converged at the end of each round.
                progress = (epoch + first_step / step_count) / spec.epochs
                optimiser.param_groups[0]["lr"] = spec.rate * (1 - progress)
            loss = compute_loss(
                network, outputs[has_target], targets[steps][has_target], to_tensor(item_counts), samples[update_index]
            )
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            epoch_losses.append(loss.item())
    return float(np.mean(epoch_losses)) if epoch_losses else float("nan")
