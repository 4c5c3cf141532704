"""Sequential Rules and Association Rules: weighted counts of the items that occur near the latest item."""

import dataclasses
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

import numpy as np
from msgspec import Meta

from .base import CountingModel, NonNegative, Positive
from .core.batch import MAX_HISTORY, InputBatch, ItemIdRemapping, ModelInput, remap_item_keys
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
from .core.intrinsics import row_view, slice_view
from .core.jit import inline, kernel
from .core.ragged_array import has_capacity
from .core.state_schema import OWNER, USER, ItemIds
from .core.stored_names import SCRATCH, Stored
from .core.top_k import TOP_K_BUFFER_SIZE, ModelOutput, add_score, truncate_scores, write_ranking
from .explanation_groups import SEQUENCE_GROUPS_BY_SCOPE, ExplanationGroup
from .remind import LastUses, add_recency_scores, create_last_uses, record_use, rescale_scores
from .search_space import SearchRange, SearchSpace

Weighting = Literal["div", "same", "quadratic", "log", "linear"]
_WEIGHT_FUNCTIONS = {
    "div": lambda distance: 1 / distance,
    "same": lambda distance: 1.0,
    "quadratic": lambda distance: 1 / distance**2,
    "log": lambda distance: 1 / np.log10(distance + 1.7),
    "linear": lambda distance: max(1 - 0.1 * distance, 0.0),
}
_MAX_PREFETCH_PATH_COUNT = 4


class _RulesState(NamedTuple):
    # In both trees, the root has a child for each antecedent, which counts its consequents.
    rules: Annotated[CountTree, Stored("rules"), OWNER, ItemIds("key")]
    user_rules: Annotated[CountTree, Stored("own_rules"), USER, ItemIds("key", is_sorted=True)]  # only with Boost
    last_uses: Annotated[LastUses, Stored("last_uses")]  # only with Remind
    scratch_weights: Annotated[np.ndarray, SCRATCH]  # [distance]: w(d)


@inline
def _get_context_length(options: Record, model_input: ModelInput) -> int:
    """Return the number of history entries that a rule may span."""
    return model_input.session_length if options.within_session else model_input.history_length


@inline
def _learn_event(
    tree: CountTree, model_row: int, weights: np.ndarray, options: Record, model_input: ModelInput, history: np.ndarray
) -> None:
    """Add w(d) to R[a, b], where b is the event's item and a is the item d events earlier."""
    root = ensure_root(tree, model_row)
    max_distance = min(_get_context_length(options, model_input) - 1, options.steps)
    for distance in range(1, max_distance + 1):
        if history[distance] and weights[distance]:
            for direction in range(2 if options.symmetric else 1):
                antecedent = history[distance] if direction == 0 else history[0]
                consequent = history[0] if direction == 0 else history[distance]
                node_id = ensure_child(tree, model_row, root, antecedent)
                add_count(tree, model_row, node_id, consequent, weights[distance], options)
    decay_and_prune(tree, model_row, options)


@inline
def _score_items(
    state: _RulesState, options: Record, model_input: ModelInput, antecedent: int, output: ModelOutput
) -> int:
    """Score each item b by R[`antecedent`, b], apply Boost and Remind, and return the number of scored items."""
    rules = state.rules
    node_id = find_child(rules, get_root(rules, model_input.model_row), antecedent)
    scale = np.float32(get_decay_scale(rules, model_input.model_row, node_id))
    scored_count = 0
    for rule in row_view(rules.counts, node_id):
        scored_count = add_score(output, scored_count, rule.key, rule.count * scale)
    if options.pruning:
        scored_count = truncate_scores(output, scored_count, options.pruning)
    if options.boost:
        user_node_id = find_child(state.user_rules, get_root(state.user_rules, model_input.user_index), antecedent)
        for item_id in slice_view(output.scored_items, 0, scored_count):
            if get_stored_count(state.user_rules, user_node_id, item_id):
                output.score_buffer[item_id] *= 1 + options.boost
    if options.remind_recency:
        rescale_scores(output, scored_count, options.remind_base)
        scored_count = add_recency_scores(state.last_uses, model_input, options.remind_recency, output, scored_count)
    return scored_count


@kernel
def _process_batch(state: _RulesState, options: Record, batch: InputBatch, output: ModelOutput, start: int) -> int:
    for input_index in range(start, len(batch.inputs)):
        model_input = batch.inputs[input_index]
        history = batch.history[input_index]
        have_trees_capacity = tree_has_capacity(state.rules) and tree_has_capacity(state.user_rules)
        if not (have_trees_capacity and has_capacity(state.last_uses)):
            return input_index
        prefetch_paths(state.rules, batch, input_index, min(options.steps + 1, _MAX_PREFETCH_PATH_COUNT), 1)
        if model_input.should_learn:
            # A loop rather than two calls, so that `_learn_event` is inlined and compiled only once.
            for tree_index in range(2 if options.boost else 1):
                tree = state.rules if tree_index == 0 else state.user_rules
                model_row = model_input.model_row if tree_index == 0 else model_input.user_index
                _learn_event(tree, model_row, state.scratch_weights, options, model_input, history)
            if options.remind_recency:
                record_use(state.last_uses, model_input)
        if model_input.should_rank:
            antecedent = history[0] if _get_context_length(options, model_input) > 0 else 0
            write_ranking(batch, input_index, output, _score_items(state, options, model_input, antecedent, output))
    return len(batch.inputs)


@dataclasses.dataclass
class SR(CountingModel):
    """Sequential Rules: ranks the items that have come soon after the latest item.

    Whenever item b comes d events after item a, the rule a -> b gains weight:

        R[a, b] += w(d)
        score(b) = R[latest item, b]

    Parameters
    ----------
    steps
        The maximum distance d between a and b.
    weighting
        w(d): 1 / d (`div`), 1 (`same`), 1 / d ** 2 (`quadratic`), 1 / log10(d + 1.7) (`log`) or
        max(1 - d / 10, 0) (`linear`).
    within_session
        Whether a and b must be in the same session.
    symmetric
        Whether to count b -> a as well.
    pruning
        The number of an item's heaviest rules to use, or 0 for all. It matters with Boost and Remind.
    boost
        Boost: a shared rule is multiplied by 1 + `boost` if this user has produced it too.
    remind_recency, remind_base
        Remind: the weight of how recently the user used an item, and the weight of the rules' score.

    References
    ----------
    Ludewig and Jannach, 2018: Evaluation of Session-based Recommendation Algorithms.
    """

    steps: Annotated[int, Meta(ge=1, lt=MAX_HISTORY)] = 3
    weighting: Weighting = "quadratic"
    within_session: bool = False
    symmetric: bool = False
    pruning: Annotated[int, Meta(ge=0, le=TOP_K_BUFFER_SIZE)] = 0
    boost: NonNegative = 0.0
    remind_recency: NonNegative = 0.0
    remind_base: Positive = 1.0
    visit_decay: Annotated[float, Meta(ge=0.1, le=1)] = 0.95

    kind = "SR"
    description = "Sequential rules: what follows the latest item."
    kernel = _process_batch
    shape_options = ("steps",)
    shared_defaults: ClassVar[dict[str, Any]] = CountingModel.shared_defaults | {"visit_decay": 0.99}

    @property
    def history_length(self) -> int:
        return self.steps + 1

    @property
    def accepts_shared_updates(self) -> bool:
        return self.scope == "shared" and not (self.boost or self.remind_recency)

    @property
    def explanation_group(self) -> ExplanationGroup:
        return SEQUENCE_GROUPS_BY_SCOPE[self.scope]

    def get_search_space(self, *, is_frozen: bool) -> SearchSpace:
        return super().get_search_space(is_frozen=is_frozen) | {
            "steps": SearchRange(1, 30),
            "weighting": ["div", "same", "quadratic", "log", "linear"],
        }

    def create_state(self) -> _RulesState:
        max_nodes_per_input = 2 * self.steps + 1
        return _RulesState(
            rules=CountTree.create(max_nodes_per_input),
            user_rules=CountTree.create(max_nodes_per_input),
            last_uses=create_last_uses(),
            scratch_weights=np.array([0.0, *map(_WEIGHT_FUNCTIONS[self.weighting], range(1, self.steps + 1))]),
        )

    def remap_item_ids(self, remapping: ItemIdRemapping) -> None:
        self.state.rules.remap_item_ids(*remapping)
        if self.scope == "user":
            self.state.user_rules.remap_item_ids(*remapping)
            remap_item_keys(self.state.last_uses, remapping)


@dataclasses.dataclass
class AR(SR):
    """Association Rules: ranks the items that have shared a session with the latest item, in either order.

    This is `SR` with symmetric rules within a session and w(d) = 1. It has the same parameters.

    References
    ----------
    Ludewig and Jannach, 2018: Evaluation of Session-based Recommendation Algorithms.
    """

    steps: Annotated[int, Meta(ge=1, lt=MAX_HISTORY)] = 3
    weighting: Weighting = "same"
    within_session: bool = True
    symmetric: bool = True
    visit_decay: Annotated[float, Meta(ge=0.1, le=1)] = 0.995

    kind = "AR"
    description = "Association rules: what shares a session with the latest item."
