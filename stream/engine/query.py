"""Applies a query's item filters, and builds its result from the output of the models."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ...models.core.batch import TOP_K
from ...models.protocols import PopularityModel
from ..wire.messages import Message
from .results import QueryResult, resolve_item_names
from .state import PartitionState


class QueryOptions(NamedTuple):
    """How one query is answered: with up to `k` items, and with explanations if `explain` is set."""

    k: int = TOP_K
    explain: bool = False


def build_exclusion_mask(request: Message, state: PartitionState) -> np.ndarray:
    """Return, by item id, whether the item is hidden in `state` or excluded by the filters of `request`."""
    hidden_mask = state.sessions.hidden_mask
    if request.only is None and not request.exclude:
        return hidden_mask
    excluded_mask = hidden_mask.copy() if request.only is None else np.ones_like(hidden_mask)
    allowed_ids = state.get_item_ids(request.only or ())
    excluded_mask[allowed_ids] = hidden_mask[allowed_ids]
    excluded_mask[state.get_item_ids(request.exclude or ())] = True
    return excluded_mask


def build_query_result(
    state: PartitionState, request: Message | None, user_index: int, excluded_mask: np.ndarray, options: QueryOptions
) -> QueryResult:
    """Build the result of the only query in the buffers of `state`. The models must have run on it.

    Parameters
    ----------
    state
        The partition's state.
    request
        The query message, if it has more fields than a batch row holds.
    user_index
        The user's row, or 0 for an unknown user.
    excluded_mask
        The result of `build_exclusion_mask`.
    options
        The number of items, and whether to explain them.
    """
    k, explain = options
    buffers = state.buffers
    row_index = buffers.rows_per_message - 1
    ranking = buffers.rankings[buffers.primary_model_index, row_index].tolist()
    ranking_scores = buffers.scores[buffers.primary_model_index, row_index].tolist()
    scores_by_id: dict[int, float] = dict(zip(ranking, ranking_scores, strict=False))
    scores_by_id.pop(0, None)

    explanations_by_id: dict[int, Sequence[str]] = {}
    # A ranking that is shorter than TOP_K and unfiltered already has every item that can be returned.
    is_exhaustive = excluded_mask is state.sessions.hidden_mask and len(scores_by_id) < TOP_K
    is_complete = len(scores_by_id) >= k or is_exhaustive
    if explain or not is_complete:
        explanations_by_id = _extend_and_explain(state, user_index, excluded_mask, options, scores_by_id)

    item_ids = list(scores_by_id)[:k]
    [(items, scores)] = resolve_item_names([item_ids], [list(scores_by_id.values())[:k]], state.items.names)
    explanations = [list(explanations_by_id.get(item_id, ())) for item_id in item_ids] if explain else None
    result = QueryResult(items, scores, user_index > 0, explanations)
    if len(items) < k and request and (request.only is not None or request.exclude):
        _append_fallback_items(result, k, _iter_fallback_items(state, request, user_index, excluded_mask, k))
    return result


def _extend_and_explain(
    state: PartitionState,
    user_index: int,
    excluded_mask: np.ndarray,
    options: QueryOptions,
    scores_by_id: dict[int, float],
) -> dict[int, Sequence[str]]:
    """Add the ensemble's remaining candidates to `scores_by_id`, and return any requested explanations by item id."""
    model_name = state.model_set.primary_model
    ensemble = state.model_set.ensemble
    explanations: dict[int, Sequence[str]] = dict.fromkeys(scores_by_id, (f"listed by {model_name}",))
    needs_more_items = options.k > TOP_K and len(scores_by_id) == TOP_K
    if ensemble is None or not (options.explain or needs_more_items):
        return explanations

    item_ids, probabilities = ensemble.get_candidate_probabilities(
        state.sessions.local_to_global_ids.get_row(user_index)
    )
    for index in np.argsort(np.negative(probabilities), kind="stable"):
        if not excluded_mask[item_ids[index]]:
            scores_by_id[item_ids[index]] = probabilities[index]
    if not (options.explain and item_ids):
        return explanations

    event_count, previous_id = state.buffers.get_first_message_context()
    previous_item = "the previous item" if state.sessions.hidden_mask[previous_id] else state.items.names[previous_id]
    return dict(zip(item_ids, ensemble.explain_candidates(user_index, event_count, previous_item), strict=True))


def _append_fallback_items(result: QueryResult, k: int, fallback_items: Iterator[tuple[str, list[str]]]) -> None:
    """Append new items from `fallback_items` to `result`, with a score of 0, until it has `k`."""
    seen_items = {"", *result.items}
    for item, explanation in fallback_items:
        if item in seen_items:
            continue
        seen_items.add(item)
        result.items.append(item)
        result.scores.append(0.0)
        if result.why is not None:
            result.why.append(explanation)
        if len(result.items) == k:
            return


def _iter_fallback_items(
    state: PartitionState, request: Message, user_index: int, excluded_mask: np.ndarray, k: int
) -> Iterator[tuple[str, list[str]]]:
    """Yield allowed items with their explanation: the user's by recency, popular ones, then the rest of `only`."""
    item_names = state.items.names
    recent_ids = state.sessions.recency.get_row(user_index)["item"]
    for item_id in recent_ids[~excluded_mask[recent_ids]].tolist():
        yield item_names[item_id], ["used before"]
    for item_id in _get_popular_item_ids(state, excluded_mask, k):
        yield item_names[item_id], ["popular"]
    get_current_name = state.item_overrides.get_current_name
    excluded_items = set(map(get_current_name, request.exclude or ()))
    for item in map(get_current_name, request.only or ()):
        if item not in excluded_items and not state.is_hidden(item):
            yield item, []


def _get_popular_item_ids(state: PartitionState, excluded_mask: np.ndarray, k: int) -> list[int]:
    """Return the `k` most popular public items that are not excluded, and any that tie with the last."""
    model = state.model_set.all_models.get("popular")
    if not isinstance(model, PopularityModel):
        return []
    id_count = state.sessions.totals["max_item_id"][0] + 1
    counts = model.get_item_counts()[:id_count]
    is_public = state.sessions.item_visibility["public_from"][:id_count] > 0
    item_ids = np.flatnonzero(~excluded_mask[:id_count] & is_public & (counts > 0))
    if len(item_ids) > k:
        min_count = np.partition(counts[item_ids], -k)[-k]
        item_ids = item_ids[counts[item_ids] >= min_count]
    return item_ids[np.argsort(-counts[item_ids], kind="stable")].tolist()
