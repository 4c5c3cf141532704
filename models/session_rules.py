"""Session rules: a two-hop walk from the current session's items, over a co-occurrence graph of all users' sessions."""

import dataclasses
from typing import Annotated, Literal, NamedTuple

import numpy as np
from msgspec import Meta

from .base import Count, CountingModel, Fraction, NonNegative, Positive
from .core.batch import SYNC_HISTORY_LENGTH, InputBatch, ItemIdRemapping, ModelInput
from .core.count_tree import (
    CountTree,
    add_count,
    decay_and_prune,
    ensure_child,
    ensure_root,
    find_child,
    get_decay_scale,
    get_root,
    prefetch_paths,
    tree_has_capacity,
)
from .core.dtypes import Record
from .core.intrinsics import row_view, slice_view
from .core.jit import inline, kernel
from .core.state_schema import OWNER, ItemIds
from .core.stored_names import Stored
from .core.top_k import ModelOutput, add_score, decode_sort_key, select_top_k, write_ranking
from .explanation_groups import ExplanationGroup

_SHARED_ROW = 0


class _SessionRulesState(NamedTuple):
    # The root has a child for each item, which counts the item's neighbours.
    rules: Annotated[CountTree, Stored("rules"), OWNER, ItemIds("key")]


@inline
def _learn_event(tree: CountTree, options: Record, model_input: ModelInput, history: np.ndarray) -> None:
    """Add an edge in each direction between the event's item and each earlier item in the window."""
    root = ensure_root(tree, _SHARED_ROW)
    item_id = history[0]
    for distance in range(1, min(model_input.session_length, options.window + 1)):
        earlier_item_id = history[distance]
        weight = distance**-options.nearness
        if earlier_item_id and earlier_item_id != item_id:
            earlier_node_id = ensure_child(tree, _SHARED_ROW, root, earlier_item_id)
            add_count(tree, _SHARED_ROW, earlier_node_id, item_id, weight, options)
            node_id = ensure_child(tree, _SHARED_ROW, root, item_id)
            add_count(tree, _SHARED_ROW, node_id, earlier_item_id, weight * options.backward, options)
    decay_and_prune(tree, _SHARED_ROW, options)


@inline
def _score_neighbours(
    tree: CountTree, options: Record, item_id: int, weight: float, output: ModelOutput, scored_count: int
) -> int:
    """Add `weight` * P(b | `item_id`) to the score of each neighbour b, and return the new `scored_count`."""
    node_id = find_child(tree, get_root(tree, _SHARED_ROW), item_id)
    scale = get_decay_scale(tree, _SHARED_ROW, node_id)
    score_per_count = np.float32(weight * scale / (tree.nodes[node_id].total_count * scale + options.smoothing))
    for rule in row_view(tree.counts, node_id):
        scored_count = add_score(output, scored_count, rule.key, rule.count * score_per_count)
    return scored_count


@inline
def _score_items(
    tree: CountTree, options: Record, model_input: ModelInput, history: np.ndarray, output: ModelOutput
) -> int:
    """Walk one hop from the session's items and a second from the best results. Return the number of scored items."""
    context_length = min(max(model_input.session_length, 1), model_input.history_length, options.context)
    scored_count = 0
    weight = 1.0
    for item_id in slice_view(history, 0, context_length):
        scored_count = _score_neighbours(tree, options, item_id, weight, output, scored_count)
        weight *= options.recency

    select_top_k(output, scored_count)
    for rank in range(min(scored_count, options.hops)):
        score, top_item_id = decode_sort_key(output.top_k_buffer[rank])
        scored_count = _score_neighbours(tree, options, top_item_id, score * options.second_step, output, scored_count)
    return scored_count


@kernel
def _process_batch(
    state: _SessionRulesState, options: Record, batch: InputBatch, output: ModelOutput, start: int
) -> int:
    tree = state.rules
    for input_index in range(start, len(batch.inputs)):
        model_input = batch.inputs[input_index]
        history = batch.history[input_index]
        should_activate = model_input.should_learn and model_input.max_item_id >= options.min_items
        if not (get_root(tree, _SHARED_ROW) or should_activate):
            continue
        if not tree_has_capacity(tree):
            return input_index
        prefetch_paths(tree, batch, input_index, 1, 1)
        if model_input.should_learn:
            _learn_event(tree, options, model_input, history)
        if model_input.should_rank:
            write_ranking(batch, input_index, output, _score_items(tree, options, model_input, history, output))
    return len(batch.inputs)


@dataclasses.dataclass
class SessionRules(CountingModel):
    """Ranks the items that are one or two edges from the current session's items, in a graph of co-occurrences.

    It generates candidates in a large catalogue, where the latest item alone has too few successors. With edge
    weights R and the session's items c_0, c_1, ... from newest to oldest,

        P(b | a) = R[a, b] / (total weight of a's edges + smoothing)
        first(b) = sum over n of recency ** n * P(b | c_n)
        score(b) = first(b) + second_step * sum over the `hops` best items a of first(a) * P(b | a)

    Parameters
    ----------
    min_items
        The number of items that the partition must have before the model learns or ranks.
    window, nearness, backward
        If b comes d <= `window` events after a in a session, R[a, b] gains d ** -`nearness`, and R[b, a] gains
        `backward` times that.
    context, recency
        The maximum number of session items to start from, and the factor on an item's weight for each later item.
    smoothing
        The constant in the denominator of P(b | a).
    hops, second_step
        The number of items from which the second hop starts, and the factor on their scores.
    """

    scope: Literal["shared"] = "shared"  # pyright: ignore[reportIncompatibleVariableOverride]
    min_items: Count = 2000
    window: Annotated[int, Meta(ge=1, lt=SYNC_HISTORY_LENGTH)] = 4
    nearness: NonNegative = 1.1
    backward: Fraction = 0.6
    context: Annotated[int, Meta(ge=1, le=16)] = 5
    recency: Fraction = 0.6
    smoothing: Positive = 1.0
    hops: Annotated[int, Meta(ge=0, le=32)] = 8
    second_step: Positive = 3.0
    half_life: Annotated[float, Meta(ge=1)] = 200_000.0
    visit_decay: Annotated[float, Meta(ge=0.1, le=1)] = 0.995
    prune_below: NonNegative = 0.01
    width: Count = 48
    max_kb: Annotated[int, Meta(ge=1, le=1_000_000)] = 32_000

    kind = "SessionRules"
    description = "What shares anyone's sessions with this session's items."
    kernel = _process_batch

    @property
    def history_length(self) -> int:
        return max(self.window + 1, self.context)

    @property
    def is_inactive(self) -> bool:
        return not self.state.rules.owners["root"][_SHARED_ROW]

    @property
    def explanation_group(self) -> ExplanationGroup:
        return ExplanationGroup("goes with this session's items")

    def run_batch(self, batch: InputBatch, output: ModelOutput) -> None:
        # Most catalogues never reach `min_items`, and then the kernel is never compiled.
        has_enough_items = (
            len(batch.hidden_mask) > self.min_items and batch.inputs["max_item_id"].max(initial=0) >= self.min_items
        )
        if has_enough_items or not self.is_inactive:
            super().run_batch(batch, output)

    def create_state(self) -> _SessionRulesState:
        return _SessionRulesState(CountTree.create(2 * SYNC_HISTORY_LENGTH))

    def remap_item_ids(self, remapping: ItemIdRemapping) -> None:
        self.state.rules.remap_item_ids(*remapping)
