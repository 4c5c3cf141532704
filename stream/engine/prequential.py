"""Prequential evaluation: each event is scored against its user's current predictions, which are then replaced."""

from typing import Annotated, NamedTuple

import numpy as np

from ...models.core.batch import ROLE_SYNTHETIC_QUERY, TOP_K, InputBatch, ModelInput, is_query
from ...models.core.dtypes import Records, define_record, stored_record
from ...models.core.intrinsics import copy_values, slice_view
from ...models.core.jit import inline, kernel
from ...models.core.state_schema import ITEM, USER, ItemIds
from ...models.core.stored_names import Stored

NEW_USER_EVENTS = 20
"""A user counts as new for this many events."""
SPLITS = {
    "user": ("known", "new"),
    "position": ("mid_session", "session_start"),
    "move": ("switch", "repeat"),
    "request": ("published", "queried"),
}
"""The ways to split targets in two. A target's group has one bit for each split, in this order."""
GROUP_COUNT = 2 ** len(SPLITS)
NEW_USER = 1
SESSION_START = 2
REPEAT = 4
QUERIED = 8
NOT_A_TARGET = 255
"""The group of a message that does not count in the metrics."""

_NO_MIN_EVENT_COUNT = 2**62

EVALUATION_RESULT_DTYPE = define_record(
    evaluated_ranking=("u4", TOP_K),  # The primary model's ranking that the target was scored against.
    evaluated_scores=("f4", TOP_K),
    group="u1",
    request_rank="u1",  # The target's rank in the answer to its synthetic query, or 0.
)
_USER_DTYPE = stored_record(
    scores=("scores", "f4", TOP_K),  # The scores of the primary model's current prediction.
    is_query_result=("queried", "?"),  # Whether that prediction was computed for a query.
)
# The minimum and maximum of `item_counts` scale item popularity to the range from 0 to 1.
_TOTALS_DTYPE = stored_record(
    target_count=("targets", "i8"),
    max_event_count=("most_uses", "i8"),
    min_event_count=("fewest_uses", "i8"),
    items_at_minimum=("items_with_fewest", "i8"),  # The number of items whose count is `min_event_count`.
    max_item_id=("highest_item", "i8"),
)
_POPULARITY_DTYPE = stored_record(ranked_item_count=("items", "i8"), popularity_sum=("popularity", "f8"))


class PrequentialState(NamedTuple):
    """Each user's current predictions, and the accuracy counts of all ranking models. Rank 0 is a miss."""

    # [user, model, TOP_K]
    current_predictions: Annotated[np.ndarray, Stored("standing"), USER, ItemIds()]
    users: Annotated[Records, Stored("users"), USER]
    # [item]: the number of learned events.
    item_counts: Annotated[np.ndarray, Stored("uses"), ITEM]
    # [item, model]: whether the item was ever in an evaluated ranking.
    is_item_covered: Annotated[np.ndarray, Stored("listed"), ITEM]
    # [model, group, rank]: the number of targets.
    rank_counts: Annotated[np.ndarray, Stored("ranks")]
    # [group, rank]: the same for the ensemble, if it had been queried just before each target.
    request_rank_counts: Annotated[np.ndarray, Stored("request_ranks")]
    # [target, model]: a ring buffer of the latest ranks.
    recent_ranks: Annotated[np.ndarray, Stored("window")]
    # [model]
    popularity_totals: Annotated[Records, Stored("listings")]
    totals: Annotated[Records, Stored("totals")]

    @classmethod
    def create_empty(cls, model_count: int, window_size: int) -> PrequentialState:
        """Create the state of `model_count` models, with a ring buffer of `window_size` targets."""
        return cls(
            current_predictions=np.zeros((1, model_count, TOP_K), np.uint32),
            users=np.zeros(1, _USER_DTYPE),
            item_counts=np.zeros(1, np.int64),
            is_item_covered=np.zeros((1, model_count), bool),
            rank_counts=np.zeros((model_count, GROUP_COUNT, TOP_K + 1), np.int64),
            request_rank_counts=np.zeros((GROUP_COUNT, TOP_K + 1), np.int64),
            recent_ranks=np.zeros((window_size, model_count), np.uint8),
            popularity_totals=np.zeros(model_count, _POPULARITY_DTYPE),
            totals=np.zeros(1, _TOTALS_DTYPE),
        )


@kernel
def recompute_item_count_range(state: PrequentialState, max_item_id: int) -> None:
    """Recompute the minimum and maximum event count in `state` over the item ids from 1 to `max_item_id`."""
    totals = state.totals[0]
    totals.max_item_id = max_item_id
    totals.max_event_count = 0
    totals.min_event_count = _NO_MIN_EVENT_COUNT
    totals.items_at_minimum = 0
    for event_count in slice_view(state.item_counts, 1, max_item_id):
        totals.max_event_count = max(totals.max_event_count, event_count)
        if event_count < totals.min_event_count:
            totals.min_event_count = event_count
            totals.items_at_minimum = 0
        totals.items_at_minimum += event_count == totals.min_event_count


@inline
def _increment_item_count(state: PrequentialState, item_id: int) -> None:
    """Count one event of `item_id`, and update the minimum and maximum count."""
    totals = state.totals[0]
    event_count = state.item_counts[item_id] + 1
    state.item_counts[item_id] = event_count
    totals.max_event_count = max(totals.max_event_count, event_count)
    if item_id > totals.max_item_id:
        if totals.min_event_count != 1:
            totals.items_at_minimum = 0
        totals.items_at_minimum += 1
        totals.max_item_id = item_id
        totals.min_event_count = 1
    elif event_count - 1 == totals.min_event_count:
        totals.items_at_minimum -= 1
        if not totals.items_at_minimum:
            recompute_item_count_range(state, totals.max_item_id)


@inline
def _get_group(model_input: ModelInput, previous_item_id: int, is_query_result: bool) -> int:
    is_new_user = model_input.user_event_count <= NEW_USER_EVENTS
    is_session_start = model_input.session_length == 1
    is_repeat = previous_item_id == model_input.item_id
    return is_new_user * NEW_USER | is_session_start * SESSION_START | is_repeat * REPEAT | is_query_result * QUERIED


@inline
def _score_target(state: PrequentialState, model_input: ModelInput, group: int, ranks: np.ndarray) -> None:
    """Write the target's rank in each model's current prediction to `ranks`, and add it to the metrics."""
    totals = state.totals[0]
    target_id = model_input.item_id
    popularity_scale = 1 / max(totals.max_event_count - totals.min_event_count, 1)
    for model_index in range(len(ranks)):
        ranking = state.current_predictions[model_input.user_index, model_index]
        rank = 0
        event_count_sum = 0
        ranked_count = 0
        for position in range(TOP_K):
            item_id = ranking[position]
            rank += (position + 1) * (item_id == target_id)
            event_count_sum += state.item_counts[item_id]
            ranked_count += item_id > 0
            state.is_item_covered[item_id, model_index] = True
        ranks[model_index] = rank
        state.rank_counts[model_index, group, rank] += 1
        popularity = state.popularity_totals[model_index]
        popularity.ranked_item_count += ranked_count
        popularity.popularity_sum += (event_count_sum - ranked_count * totals.min_event_count) * popularity_scale
    copy_values(state.recent_ranks[totals.target_count % len(state.recent_ranks)], ranks)
    totals.target_count += 1


@inline
def _copy_current_prediction(
    state: PrequentialState,
    batch: InputBatch,
    user_index: int,
    model_index: int,
    ranking: np.ndarray,
    scores: np.ndarray,
) -> None:
    """Write the user's current prediction to `ranking` and `scores`, without the items that are now hidden."""
    write_index = 0
    for position, item_id in enumerate(state.current_predictions[user_index, model_index]):
        ranking[position] = 0
        scores[position] = 0
        ranking[write_index] = item_id * (not batch.hidden_mask[item_id])
        scores[write_index] = state.users[user_index].scores[position]
        write_index += ranking[write_index] > 0


@kernel
def evaluate_batch(
    state: PrequentialState,
    batch: InputBatch,
    rankings: np.ndarray,
    scores: np.ndarray,
    primary_index: int,
    results: Records,
    ranks: np.ndarray,
) -> None:
    """Score the targets in `batch`, fill `results` and `ranks`, and update the current predictions in `state`.

    `rankings` has the output of all models, and `scores` that of the model at `primary_index`. For an input that was
    not ranked, the user's current prediction is written to that model's output.
    """
    for row_index in range(len(batch.inputs)):
        model_input = batch.inputs[row_index]
        user_index = model_input.user_index
        user = state.users[user_index]
        result = results[row_index]
        result.group = NOT_A_TARGET
        result.request_rank = 0
        if model_input.is_read_only:
            continue

        if model_input.is_target:
            result.group = _get_group(model_input, batch.history[row_index, 1], user.is_query_result)
            copy_values(result.evaluated_ranking, state.current_predictions[user_index, primary_index])
            copy_values(result.evaluated_scores, user.scores)
            _score_target(state, model_input, result.group, ranks[row_index])
            if row_index and batch.inputs[row_index - 1].role == ROLE_SYNTHETIC_QUERY:
                for position in range(TOP_K):
                    is_hit = rankings[primary_index, row_index - 1, position] == model_input.item_id
                    result.request_rank += (position + 1) * is_hit
                state.request_rank_counts[result.group, result.request_rank] += 1
        if model_input.should_learn_user_state:
            _increment_item_count(state, model_input.item_id)

        if model_input.should_rank or model_input.uses_cached_features:
            # With cached features, the base models have written no ranking.
            first_model_index = primary_index if model_input.uses_cached_features else 0
            for model_index in range(first_model_index, len(rankings)):
                copy_values(state.current_predictions[user_index, model_index], rankings[model_index, row_index])
            copy_values(user.scores, scores[row_index])
            user.is_query_result = is_query(model_input) and not model_input.uses_cached_features
        else:
            ranking = rankings[primary_index, row_index]
            _copy_current_prediction(state, batch, user_index, primary_index, ranking, scores[row_index])
