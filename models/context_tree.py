"""Context Tree: a variable-order Markov model."""

import dataclasses
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

import numpy as np
from msgspec import Meta

from .base import CountingModel, Positive
from .core.batch import MAX_HISTORY, InputBatch, ItemIdRemapping, ModelInput
from .core.count_tree import (
    CountTree,
    add_count,
    decay_and_prune,
    ensure_child,
    ensure_root,
    find_child,
    get_decay_scale,
    get_root,
    get_stored_count,
    prefetch_paths,
    tree_has_capacity,
)
from .core.dtypes import Record
from .core.intrinsics import row_view
from .core.jit import inline, kernel
from .core.state_schema import OWNER, ItemIds
from .core.stored_names import SCRATCH, Stored
from .core.top_k import ModelOutput, add_score, write_ranking
from .explanation_groups import SEQUENCE_GROUPS_BY_SCOPE, ExplanationGroup
from .search_space import SearchRange, SearchSpace

# A kernel reads the option `weights` as the position of its value in the Literal.
_EVIDENCE_WEIGHTS = 0
_ADAPTIVE_WEIGHTS = 2

_PREFETCH_PATH_COUNT = 2  # the contexts with and without the input's event
_MAX_PREFETCH_DEPTH = 4


class _ContextTreeState(NamedTuple):
    tree: Annotated[CountTree, Stored("tree"), OWNER, ItemIds("key")]
    scratch_path: Annotated[np.ndarray, SCRATCH]  # [depth]: the nodes that match the history


@inline
def _get_context_length(options: Record, model_input: ModelInput) -> int:
    """Return the number of history entries that a context may use."""
    return model_input.session_length if options.within_session else model_input.history_length


@inline
def _learn_event(tree: CountTree, options: Record, model_input: ModelInput, history: np.ndarray) -> None:
    """Count the event, `history[0]`, in each context that precedes it, from the empty context to the longest."""
    model_row = model_input.model_row
    item_id = model_input.item_id
    max_depth = min(_get_context_length(options, model_input) - 1, options.depth)
    node_id = ensure_root(tree, model_row)
    mixture = 0.0  # q(x)
    for depth in range(max_depth + 1):
        if depth:
            if not history[depth]:
                break
            node_id = ensure_child(tree, model_row, node_id, history[depth])
        node = tree.nodes[node_id]
        is_new_context = node.total_count == 0
        if is_new_context:
            node.weight = 0.5**depth
        if options.weights == _ADAPTIVE_WEIGHTS:
            # Bayes' rule: w = w p(x) / q(x).
            scale = get_decay_scale(tree, model_row, node_id)
            item_count = get_stored_count(tree, node_id, item_id) * scale
            weighted_estimate = node.weight * (item_count + 1) / (node.total_count * scale + 2)
            mixture = weighted_estimate + (1 - node.weight) * mixture
            node.weight = weighted_estimate / mixture
        add_count(tree, model_row, node_id, item_id, 1.0, options)
        if is_new_context and options.grow_slowly:
            break
    decay_and_prune(tree, model_row, options)


@inline
def _match_contexts(state: _ContextTreeState, options: Record, model_input: ModelInput, history: np.ndarray) -> int:
    """Write the nodes that match `history` to `scratch_path`, starting with the root, and return their number."""
    max_depth = min(_get_context_length(options, model_input), options.depth)
    node_id = get_root(state.tree, model_input.model_row)
    depth = 0
    while node_id:
        state.scratch_path[depth] = node_id
        node_id = find_child(state.tree, node_id, history[depth]) if depth < max_depth else 0
        depth += 1
    return depth


@inline
def _score_items(
    state: _ContextTreeState, options: Record, model_input: ModelInput, history: np.ndarray, output: ModelOutput
) -> int:
    """Compute q(x), and return the number of scored items.

    In the unrolled recursion, a context contributes w p(x) times the product of (1 - w) over the longer contexts.
    """
    tree = state.tree
    scored_count = 0
    remaining_weight = 1.0
    prior_score = 0.0  # The sum of the terms from the 1 in (k + 1) / (n + 2). The root adds it to every item.
    for depth in range(_match_contexts(state, options, model_input, history) - 1, -1, -1):
        node_id = state.scratch_path[depth]
        node = tree.nodes[node_id]
        entries = row_view(tree.counts, node_id)
        scale = get_decay_scale(tree, model_input.model_row, node_id)
        total_count = node.total_count * scale
        if options.weights == _EVIDENCE_WEIGHTS:
            weight = total_count / (total_count + options.smoothing + options.escape * len(entries)) if depth else 1.0
            score_per_count = remaining_weight * weight / total_count
        else:
            weight = node.weight
            score_per_count = remaining_weight * weight / (total_count + 2)
            prior_score += score_per_count
        slope = np.float32(score_per_count * scale)
        intercept = np.float32(0 if depth else prior_score)
        for entry in entries:
            scored_count = add_score(output, scored_count, entry.key, entry.count * slope + intercept)
        remaining_weight *= 1 - weight
    return scored_count


@kernel
def _process_batch(
    state: _ContextTreeState, options: Record, batch: InputBatch, output: ModelOutput, start: int
) -> int:
    for input_index in range(start, len(batch.inputs)):
        model_input = batch.inputs[input_index]
        history = batch.history[input_index]
        if not tree_has_capacity(state.tree):
            return input_index
        prefetch_paths(state.tree, batch, input_index, _PREFETCH_PATH_COUNT, min(options.depth, _MAX_PREFETCH_DEPTH))
        if model_input.should_learn:
            _learn_event(state.tree, options, model_input, history)
        if model_input.should_rank:
            write_ranking(batch, input_index, output, _score_items(state, options, model_input, history, output))
    return len(batch.inputs)


@dataclasses.dataclass
class ContextTree(CountingModel):
    """Predicts from the items that have followed each suffix of the history, mixing suffixes of all lengths.

    A context is a sequence of latest items. It has counts k(x) that sum to n, an estimate p(x) and a weight w.
    From the empty context, at depth 0, to the longest that matches the history,

        q_d(x) = w_d p_d(x) + (1 - w_d) q_(d-1)(x)

    and the last q(x) is the score of item x.

    Parameters
    ----------
    depth
        The maximum length of a context.
    within_session
        Whether contexts stop at the start of the session.
    weights
        `evidence`: p = k / n and w = n / (n + smoothing + escape * distinct items).
        `frozen`: p = (k + 1) / (n + 2) and w = 2 ** -depth, as in the thesis' experiments.
        `adaptive`: the same, but w is updated by Bayes' rule, as the paper intends.
    smoothing, escape
        The constants of the `evidence` weights. Higher values give more weight to shorter contexts.
    grow_slowly
        Whether an event adds at most one context, so that a context must recur before a longer one is created.

    References
    ----------
    Mi and Faltings, 2018: Context Tree for Adaptive Session-based Recommendation.
    """

    depth: Annotated[int, Meta(ge=0, lt=MAX_HISTORY)] = 3
    within_session: bool = False
    weights: Literal["evidence", "frozen", "adaptive"] = "evidence"
    smoothing: Positive = 8.0
    escape: Annotated[float, Meta(ge=0)] = 1.0
    grow_slowly: bool = True
    visit_decay: Annotated[float, Meta(ge=0.1, le=1)] = 0.95
    max_kb: Annotated[int, Meta(ge=1, le=1_000_000)] = 80

    kind = "CT"
    description = "Context tree: what follows the last few items."
    kernel = _process_batch
    shape_options = ("depth",)
    shared_defaults: ClassVar[dict[str, Any]] = CountingModel.shared_defaults | {
        "visit_decay": 0.99,
        "escape": 2.0,
        "grow_slowly": False,
    }

    @property
    def history_length(self) -> int:
        return self.depth + 1

    @property
    def explanation_group(self) -> ExplanationGroup:
        return SEQUENCE_GROUPS_BY_SCOPE[self.scope]

    def get_search_space(self, *, is_frozen: bool) -> SearchSpace:
        search_space = super().get_search_space(is_frozen=is_frozen)
        search_space["depth"] = SearchRange(1, 12)
        if self.weights == "evidence":
            search_space["smoothing"] = SearchRange(0.5, 32.0)
            search_space["escape"] = SearchRange(0.0, 4.0)
        return search_space

    def create_state(self) -> _ContextTreeState:
        path_length = self.depth + 1
        return _ContextTreeState(tree=CountTree.create(path_length), scratch_path=np.zeros(path_length, np.int32))

    def remap_item_ids(self, remapping: ItemIdRemapping) -> None:
        self.state.tree.remap_item_ids(*remapping)
