"""GRU4Rec and HGRU4Rec as a torch module, and their export to the arrays that `inference` runs.

The keys of `Network.weights` are stored in model versions, so they must not change.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import dropout, embedding

from ..core.simd import VECTOR_WIDTH
from ..core.stored_names import replace_stored_fields
from .inference import (
    ARCHITECTURE_DTYPE,
    GAP_BUCKET_COUNT,
    GATE_COUNT,
    HOURS_PER_DAY,
    SCORE_GROUP_COUNT,
    GRU4Rec,
    Weights,
)

_PER_ITEM_PARAMETERS = ("embeddings", "outputs", "output_bias")
_TIMING_ROW_COUNTS = {"hours": HOURS_PER_DAY, "gaps": GAP_BUCKET_COUNT}
_EXCLUDED_ROW_BIAS = -1e9  # The output bias of the unknown item and of padding rows, which must never be ranked.


class SequenceBatch(NamedTuple):
    """The inputs for several sequences that run in parallel. Each tensor has the shape [time step, lane]."""

    item_rows: Tensor
    hours: Tensor
    gap_buckets: Tensor
    is_sequence_start: Tensor  # The lane's states are reset to zero.
    is_session_start: Tensor


def _apply_gru_cell(input_gates: Tensor, state: Tensor, recurrent_weights: tuple[Tensor, ...]) -> Tensor:
    """Return the next `state` of the original GRU, which applies the reset gate before the recurrent weights.

    torch's GRUCell applies it after them. `recurrent_weights` has those of the two gates and those of the candidate.
    """
    units = state.shape[1]
    gate_weights, candidate_weights = recurrent_weights
    reset, update = torch.sigmoid(torch.addmm(input_gates[:, : 2 * units], state, gate_weights)).chunk(2, 1)
    candidate = torch.tanh(torch.addmm(input_gates[:, 2 * units :], reset * state, candidate_weights))
    return torch.lerp(state, candidate, update)


def _get_parameter_shapes(spec: Any, row_count: int) -> dict[str, tuple[int, ...]]:
    """Return the shape of each parameter that the options `spec` call for, by stored name."""
    units = spec.units
    gate_units = GATE_COUNT * units
    shapes: dict[str, tuple[int, ...]] = {
        "recurrent": (units, gate_units),
        "bias": (gate_units,),
        "outputs": (row_count, units),
        "output_bias": (row_count,),
    }
    if spec.embedding != "shared":
        shapes["embeddings"] = (row_count, gate_units if spec.embedding == "none" else units)
    if spec.embedding != "none":
        shapes["inputs"] = (units, gate_units)
    if spec.timing:
        shapes |= {name: (size, gate_units) for name, size in _TIMING_ROW_COUNTS.items()}
    if spec.hierarchical:
        shapes["user_inputs"] = (units, gate_units)
        shapes["user_recurrent"] = (units, gate_units)
        shapes["user_bias"] = (gate_units,)
        shapes["start"] = (units, units)
        shapes["start_bias"] = (units,)
        if spec.propagation == "all":
            shapes["propagation"] = (units, gate_units)
    return shapes


def _pad_gates(array: np.ndarray, units: int) -> np.ndarray:
    """Pad each gate's `units` on the last axis with zeros to whole SIMD vectors. The added units always stay zero."""
    array_by_gate = array.reshape(*array.shape[:-1], -1, units)
    padding = [(0, 0)] * array.ndim + [(0, -units % VECTOR_WIDTH)]
    return np.pad(array_by_gate, padding).reshape(*array.shape[:-1], -1)


def _split_into_blocks(matrix: np.ndarray) -> np.ndarray:
    """Convert a matrix [input, output] to [block of outputs, input, VECTOR_WIDTH], and pad the inputs with zeros."""
    matrix = np.pad(matrix, [(0, -len(matrix) % VECTOR_WIDTH), (0, 0)])
    return np.ascontiguousarray(matrix.reshape(len(matrix), -1, VECTOR_WIDTH).transpose(1, 0, 2))


class Network(torch.nn.Module):
    """The trainable network of a `GRU4Rec` or `HGRU4Rec` model.

    Parameters
    ----------
    spec
        The model whose options define the architecture.
    row_count
        The number of item rows. Row 0 stands for any unknown item.
    """

    def __init__(self, spec: GRU4Rec, row_count: int) -> None:
        super().__init__()
        self.spec: Any = spec
        shapes = _get_parameter_shapes(spec, row_count)
        self.weights = torch.nn.ParameterDict({name: torch.zeros(shape) for name, shape in shapes.items()})
        for name, weight in self.weights.items():
            if weight.ndim == 2 and name not in _TIMING_ROW_COUNTS:
                bound = (6 / (len(weight) + spec.units)) ** 0.5  # Glorot initialisation, for each gate separately.
                torch.nn.init.uniform_(weight, -bound, bound)

    @torch.no_grad()
    def load_previous_weights(
        self, parameters: Mapping[str, np.ndarray], old_rows: np.ndarray, new_rows: np.ndarray
    ) -> None:
        """Initialise from the `parameters` of an earlier version, whose item `old_rows[n]` is now at `new_rows[n]`."""
        for name, weight in self.weights.items():
            old_weight = torch.tensor(parameters[name], device=weight.device)
            if name in _PER_ITEM_PARAMETERS:
                weight[torch.tensor(new_rows)] = old_weight[torch.tensor(old_rows)]
            else:
                weight.copy_(old_weight)

    def _compute_item_gates(self, item_rows: Tensor) -> Tensor:
        """Return the term that each of `item_rows` adds to the gates, including the bias."""
        vectors = embedding(item_rows, self.weights["outputs" if self.spec.embedding == "shared" else "embeddings"])
        if self.spec.embedding != "none":
            vectors = dropout(vectors, self.spec.input_dropout, self.training) @ self.weights["inputs"]
        return vectors + self.weights["bias"]

    def forward(self, batch: SequenceBatch, states: tuple[Tensor, Tensor]) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        """Run `batch` from `states`, the session state and the user state of each lane.

        Returns the session state to score with after each time step, and the two states to continue from.
        """
        spec = self.spec
        weights = self.weights
        session_state, user_state = states
        input_gates = self._compute_item_gates(batch.item_rows)
        if spec.timing:
            input_gates = input_gates + embedding(batch.hours, weights["hours"])
            input_gates = input_gates + embedding(batch.gap_buckets, weights["gaps"])
        recurrent_weights = weights["recurrent"].split(2 * spec.units, 1)

        is_reset = batch.is_sequence_start
        if spec.within_session and not spec.hierarchical:
            is_reset = is_reset | batch.is_session_start
        carry_factors = (~is_reset)[..., None].float()
        is_later_session_start = (batch.is_session_start & ~batch.is_sequence_start)[..., None]

        outputs = []
        for step, step_gates in enumerate(input_gates.unbind()):
            session_state = session_state * carry_factors[step]
            if spec.hierarchical:
                session_state, user_state = self._start_sessions(
                    session_state, user_state * carry_factors[step], is_later_session_start[step]
                )
                if "propagation" in weights:
                    step_gates = step_gates + user_state @ weights["propagation"]
            session_state = _apply_gru_cell(step_gates, session_state, recurrent_weights)
            if spec.carry_dropout:
                session_state = dropout(session_state, spec.dropout, self.training)
            outputs.append(session_state)
        output_states = torch.stack(outputs)
        if not spec.carry_dropout:
            output_states = dropout(output_states, spec.dropout, self.training)
        return output_states, (session_state, user_state)

    def _start_sessions(self, session_state: Tensor, user_state: Tensor, lane_mask: Tensor) -> tuple[Tensor, Tensor]:
        """In the lanes of `lane_mask`, update the user state with the ended session, and derive a new session state."""
        spec = self.spec
        weights = self.weights
        user_gates = torch.addmm(weights["user_bias"], session_state, weights["user_inputs"])
        new_user_state = _apply_gru_cell(user_gates, user_state, weights["user_recurrent"].split(2 * spec.units, 1))
        new_user_state = dropout(new_user_state, spec.user_dropout, self.training)
        new_session_state = torch.tanh(torch.addmm(weights["start_bias"], new_user_state, weights["start"]))
        new_session_state = dropout(new_session_state, spec.start_dropout, self.training)
        return (
            torch.where(lane_mask, new_session_state, session_state),
            torch.where(lane_mask, new_user_state, user_state),
        )

    def compute_scores(self, states: Tensor, item_rows: Tensor | None = None) -> Tensor:
        """Return the raw score of each of `item_rows`, by default all, for each of the session `states`."""
        output_weights = self.weights["outputs"]
        output_bias = self.weights["output_bias"]
        if item_rows is not None:
            output_weights = embedding(item_rows, output_weights)
            output_bias = output_bias[item_rows]
        return torch.addmm(output_bias, states, output_weights.T)

    def export_parameters(self) -> dict[str, np.ndarray]:
        """Return the parameters as arrays, by stored name, in the form that `load_previous_weights` reads."""
        return {name: weight.detach().cpu().numpy() for name, weight in self.weights.items()}

    @torch.no_grad()
    def export_weights(self) -> Weights:
        """Switch to evaluation mode, and return the weights in the layout that the inference kernel reads."""
        self.eval()
        parameters = self.export_parameters()
        units = self.spec.units
        row_count = len(parameters["outputs"])

        arrays = {}
        for name in "recurrent", "user_inputs", "user_recurrent", "start", "propagation":
            if name in parameters:
                arrays[name] = _split_into_blocks(_pad_gates(parameters[name], units))
        for name in "user_bias", "start_bias":
            if name in parameters:
                arrays[name] = _pad_gates(parameters[name], units)
        for name, size in _TIMING_ROW_COUNTS.items():
            arrays[name] = _pad_gates(parameters.get(name, np.zeros((size, GATE_COUNT * units), np.float32)), units)
        item_gates = self._compute_item_gates(torch.arange(row_count, device=self.weights["bias"].device))
        arrays["inputs"] = _pad_gates(item_gates.cpu().numpy(), units)

        padding_row_count = -row_count % SCORE_GROUP_COUNT
        arrays["outputs"] = _split_into_blocks(np.pad(parameters["outputs"].T, [(0, 0), (0, padding_row_count)]))
        arrays["output_bias"] = np.pad(
            parameters["output_bias"][1:], (1, padding_row_count), constant_values=_EXCLUDED_ROW_BIAS
        )
        arrays["form"] = np.array([(self.spec.within_session, self.spec.hierarchical)], ARCHITECTURE_DTYPE)
        return replace_stored_fields(Weights.create_empty(), arrays)
