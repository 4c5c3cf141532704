"""WIME with the ranking rule of its paper, in which the five nearest nodes are ordered by their sequences."""

import dataclasses
import math
from typing import Annotated

import numpy as np
from msgspec import Meta

from .base import Fraction, Positive
from .core import state_schema
from .core.batch import MAX_HISTORY, TOP_K, InputBatch, ModelInput, get_global_item_id
from .core.dtypes import Record, Records, define_record
from .core.intrinsics import copy_values, row_view
from .core.jit import inline, kernel
from .core.ragged_array import has_capacity
from .core.simd import VECTOR_WIDTH, sqrt, store
from .core.top_k import ModelOutput, write_ranking
from .wime import (
    MIN_DISTANCE,
    WIME,
    WimeState,
    add_all_items,
    compute_similarity,
    compute_squared_distances,
    create_wime_state,
    encode_context,
    learn_event,
)

_NEIGHBOUR_COUNT = 5
_SIMILARITY_DECIMALS = 9  # Similarities are rounded, so that floating-point error does not break a tie.
_NEIGHBOUR_DTYPE = define_record(
    distance="f8", ratio="f8", serial="i4", node_index="i4", item_id="u4", sequence_count="i4"
)


@inline
def _scan_nodes(state: WimeState, model_input: ModelInput, output: ModelOutput, neighbours: Records) -> int:
    """Score each item by its highest ratio w / d, and return the number of scored items.

    The nearest nodes are written to `neighbours` in order. Its last record is scratch space.
    """
    blocks = row_view(state.blocks, model_input.user_index)
    distances = state.scratch_lanes
    add_all_items(output, model_input.max_item_id)
    for node_index in range(state.users[model_input.user_index].node_count):
        block = blocks[node_index // VECTOR_WIDTH]
        lane = node_index % VECTOR_WIDTH
        if lane == 0:
            store(distances, 0, sqrt(compute_squared_distances(block, state.scratch_position)))
        item_id = int(block.item_id[lane])
        distance = distances[lane]
        serial = block.serial[lane]
        ratio = block.weight[lane] / max(distance, MIN_DISTANCE)
        output.score_buffer[item_id] = max(output.score_buffer[item_id], ratio)

        rank = min(node_index, _NEIGHBOUR_COUNT)
        while rank and (distance, serial) < (neighbours[rank - 1].distance, neighbours[rank - 1].serial):
            neighbours[rank] = neighbours[rank - 1]
            rank -= 1
        neighbour = neighbours[rank]
        neighbour.distance = distance
        neighbour.ratio = ratio
        neighbour.serial = serial
        neighbour.node_index = node_index
        neighbour.item_id = item_id
        neighbour.sequence_count = block.sequence_count[lane]
    return model_input.max_item_id


@kernel
def _process_batch(
    state: WimeState,
    options: Record,
    batch: InputBatch,
    output: ModelOutput,
    neighbours: Records,
    neighbour_sequences: np.ndarray,
    query_sequences: np.ndarray,
    start: int,
) -> int:
    """Learn, rank by w / d, and write each input's sequence and nearest nodes for `PaperWIME.run_batch` to reorder."""
    for input_index in range(start, len(batch.inputs)):
        model_input = batch.inputs[input_index]
        if not (has_capacity(state.blocks) and has_capacity(state.sequences)):
            return input_index
        if model_input.should_learn:
            learn_event(state, options, batch, input_index)
        if model_input.should_rank:
            encode_context(state, options, batch, input_index, False)
            write_ranking(batch, input_index, output, _scan_nodes(state, model_input, output, neighbours[input_index]))
            copy_values(query_sequences[input_index], state.scratch_sequence)
            sequences = row_view(state.sequences, model_input.user_index)
            for rank in range(min(state.users[model_input.user_index].node_count, _NEIGHBOUR_COUNT)):
                neighbour = neighbours[input_index, rank]
                copy_values(neighbour_sequences[input_index, rank], sequences[neighbour.node_index].item_ids)
                global_item_id = get_global_item_id(batch, model_input, neighbour.item_id)
                neighbour.item_id = 0 if batch.excluded_mask[global_item_id] else global_item_id
    return len(batch.inputs)


def _to_byte_strings(sequences: np.ndarray) -> list:
    """Convert the last axis of `sequences` to byte strings without their trailing zeros, in nested lists."""
    return np.ascontiguousarray(sequences).view(f"S{sequences.shape[-1]}")[..., 0].tolist()


@dataclasses.dataclass
class PaperWIME(WIME):
    """WIME with the paper's constants and its ranking in three tiers.

    With r = stored weight / distance, the nodes are ordered as follows, and each item is ranked at its first node:

    1. Those of the five nearest nodes with tanh(r) > `cutoff`, by their best Jaro-Winkler similarity and then by r.
    2. The rest of the five nearest nodes, by r.
    3. All other nodes, by r.

    The item at rank n scores 1 / n. The parameters are those of `WIME`.

    References
    ----------
    Changmai and others, 2019: On-Device User Intent Prediction for Context and Sequence Aware Recommendation.
    """

    decay: Fraction = 0.6
    radius: Positive = 0.25
    sequence_length: Annotated[int, Meta(ge=0, le=MAX_HISTORY)] = MAX_HISTORY
    sequences: Annotated[int, Meta(ge=1, le=32)] = 8

    kind = "PaperWIME"
    kernel = _process_batch
    is_time_dependent = False  # Ranking for a synthetic query would take as long as processing the event.
    shape_options = ("sequence_length", "sequences")

    def create_state(self) -> WimeState:
        return create_wime_state(max(self.sequence_length, 1), self.sequences)

    def run_batch(self, batch: InputBatch, output: ModelOutput) -> None:
        input_count = len(batch.inputs)
        sequence_length = len(self.state.scratch_sequence)
        neighbours = np.zeros((input_count, _NEIGHBOUR_COUNT + 1), _NEIGHBOUR_DTYPE)
        sequences = np.zeros((input_count, _NEIGHBOUR_COUNT, sequence_length * self.sequences), np.uint8)
        queries = np.zeros((input_count, sequence_length), np.uint8)
        self.state = state_schema.run_kernel(
            self._kernel, self.state, input_count, batch, output, neighbours, sequences, queries
        )

        # Compiled code cannot call jellyfish. Learning does not depend on the ranking, so it can be reordered here.
        ranked_indices = np.flatnonzero(batch.inputs["should_rank"])
        sequences = sequences.reshape(input_count, _NEIGHBOUR_COUNT, sequence_length, self.sequences).swapaxes(2, 3)
        rankings = output.rankings[ranked_indices].tolist()
        for ranking, input_neighbours, input_sequences, query in zip(
            rankings,
            neighbours[ranked_indices, :_NEIGHBOUR_COUNT].tolist(),
            _to_byte_strings(sequences[ranked_indices]),
            _to_byte_strings(queries[ranked_indices]),
            strict=True,
        ):
            ordered_ids = self._rank_neighbours(input_neighbours, input_sequences, query) + ranking
            distinct_ids = [item_id for item_id in dict.fromkeys(ordered_ids) if item_id][:TOP_K]
            ranking[: len(distinct_ids)] = distinct_ids
        output.rankings[ranked_indices] = np.reshape(rankings, (-1, TOP_K))
        reciprocal_ranks = 1 / np.arange(1, TOP_K + 1)
        output.scores[ranked_indices, :TOP_K] = np.where(output.rankings[ranked_indices] > 0, reciprocal_ranks, 0)

    def _rank_neighbours(self, neighbours: list[tuple], sequences: list[list[bytes]], query: bytes) -> list[int]:
        """Return the item ids of `neighbours` in the order of the first two tiers. The older node wins a tie."""
        sort_keys = []
        for (_, ratio, serial, _, item_id, sequence_count), node_sequences in zip(neighbours, sequences, strict=True):
            similarity = -1.0
            if sequence_count and math.tanh(ratio) > self.cutoff:
                distinct_sequences = set(node_sequences[:sequence_count])
                similarity = max(compute_similarity(query, sequence) for sequence in distinct_sequences)
            sort_keys.append((-round(similarity, _SIMILARITY_DECIMALS), -ratio, serial, item_id))
        return [item_id for *_, item_id in sorted(sort_keys)]
