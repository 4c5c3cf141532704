"""The values that an engine returns for messages and queries, and the conversion of item ids to names."""

import dataclasses
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..wire.messages import InvalidRecordError
from .message_batch import HAS_PREDICTION

PUBLISHED_SCORE_DECIMALS = 5


class QueryResult(NamedTuple):
    """The answer to one query. The fields are named like those of the HTTP response."""

    items: list[str]
    scores: list[float]
    known: bool  # Whether the engine has the user.
    why: list[list[str]] | None = None  # The explanations of each item, if they were requested.
    degraded: bool = False  # Whether a plugin failed, or a neural model version could not be loaded.


class CurrentPrediction(NamedTuple):
    """The primary model's latest ranking for a user. The user's next event is evaluated against it."""

    ts: float  # The timestamp of the event or query that it was computed for.
    items: list[str]
    scores: list[float]


@dataclasses.dataclass(slots=True)
class BatchResult:
    """The results of consecutive messages of a batch.

    The arrays are views of the engine's buffers, and are valid until the engine processes the next message or query.
    `HAS_PREDICTION[outcomes]` tells which messages have rankings. Rankings are item ids, and 0 is an empty position.

    Attributes
    ----------
    start_index
        The index in the batch of the first message.
    outcomes
        By message, its `Outcome`.
    model_rankings
        [model, message, TOP_K]: the ranking of each model.
    rankings, scores
        [message, TOP_K]: the ranking of the primary model, and its scores.
    groups
        By message, the evaluation group of a target, or `NOT_A_TARGET`.
    evaluated_rankings, evaluated_scores
        [message, TOP_K]: for a target, the primary model's ranking that it was evaluated against, and its scores.
    ranks
        [message, model]: the rank of the target, from 1, or 0 for a miss.
    request_ranks
        By message, the rank that the ensemble would have given the target if queried just before it.
    inputs
        By message, the model input record.
    histories
        [message, position]: the user's latest item ids, newest first. The input record has the valid length.
    item_names
        The item names by item id.
    changed_user_ids
        The users who were deleted, or whose current prediction must be published after the last message.
    changed_items
        The current name of the item that the last message renamed, withdrew or restored.
    rejection
        The cause, if the outcome of the only message is `Outcome.REJECTED`.
    has_deletion
        Whether the only message erased a user.
    degraded_indices
        The indices in the batch of the messages on which a plugin failed.
    """

    start_index: int
    outcomes: np.ndarray
    model_rankings: np.ndarray
    rankings: np.ndarray
    scores: np.ndarray
    groups: np.ndarray
    evaluated_rankings: np.ndarray
    evaluated_scores: np.ndarray
    ranks: np.ndarray
    request_ranks: np.ndarray
    inputs: np.ndarray
    histories: np.ndarray
    item_names: list[str]
    changed_user_ids: Sequence[str] = ()
    changed_items: Sequence[str] = ()
    rejection: InvalidRecordError | None = None
    has_deletion: bool = False
    degraded_indices: Collection[int] = ()

    def iter_rankings(self, k: int) -> Iterator[tuple[list[str], list[float]]]:
        """Return each message's top `k` item names and rounded scores. Both are empty if it has no prediction."""
        rankings = np.where(HAS_PREDICTION[self.outcomes, None], self.rankings[:, :k], 0)
        scores = np.round(self.scores[:, :k].astype(np.float64), PUBLISHED_SCORE_DECIMALS)
        return resolve_item_names(rankings.tolist(), scores.tolist(), self.item_names)


def resolve_item_names(
    rankings: Iterable[list[int]], scores: Iterable[list[float]], item_names: Sequence[str]
) -> Iterator[tuple[list[str], list[float]]]:
    """Yield the `item_names` and the `scores` of each of `rankings`, without its empty positions."""
    for item_ids, item_scores in zip(rankings, scores, strict=True):
        if 0 in item_ids:
            item_scores = [score for item_id, score in zip(item_ids, item_scores, strict=True) if item_id]
        yield [item_names[item_id] for item_id in item_ids if item_id], item_scores
