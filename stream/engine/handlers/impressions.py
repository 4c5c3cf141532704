"""Evaluation of the lists that an app reports in `shown` messages, by surface and variant. No model learns from it."""

from typing import Annotated, NamedTuple

import numpy as np

from ....models.core import state_schema
from ....models.core.batch import TOP_K
from ....models.core.dtypes import Record, Records, define_record, stored_record
from ....models.core.intrinsics import copy_values, row_view
from ....models.core.jit import inline, kernel
from ....models.core.ragged_array import RaggedArray, has_capacity, resize_row
from ....models.core.stored_names import Stored
from ...wire.messages import Message
from ..message_batch import OUTCOME_LEARNED, OUTCOME_MERGED, OUTCOME_SHOWN
from ..vocabulary import hash_name

ImpressionLabel = tuple[str, str]
"""A surface and a variant."""

MAX_LABELS = 32
OVERFLOW_LABEL = ("other", "other")
"""Replaces each new label once there are `MAX_LABELS`."""
MOMENTS = ("users", "targets_squared", "hr_by_targets", "hr_squared", "mrr_by_targets", "mrr_squared")
"""Sums, over users, of products of per-user totals. They give a metric's variance, clustered by user."""

_IMPRESSION_DTYPE = define_record(label_hash="u4", surface_hash="u4", item_count="i4", item_keys=("u4", TOP_K))
_USER_IMPRESSION_DTYPE = stored_record(
    label_hash=("label", "u4"),
    surface_hash=("surface", "u4"),
    item_count=("count", "i4"),  # 0 once the impression has been scored or replaced.
    item_keys=("items", "u4", TOP_K),
    target_count=("targets", "f8"),
    hit_count=("hr", "f8"),
    reciprocal_rank_sum=("mrr", "f8"),
)
_TOTALS_DTYPE = stored_record(
    label_hash=("label", "u4"),
    ranks=("ranks", "i8", TOP_K + 1),  # The number of targets at each rank. Rank 0 is a miss.
    moments=("moments", "f8", len(MOMENTS)),
)


class ImpressionState(NamedTuple):
    """Each user's latest impression for each label, and the totals of each label."""

    impressions: Annotated[RaggedArray, Stored("lists"), state_schema.USER]
    totals: Annotated[Records, Stored("totals")]

    @classmethod
    def create_empty(cls) -> ImpressionState:
        """Return a state with no impressions."""
        return cls(RaggedArray.create(_USER_IMPRESSION_DTYPE), np.zeros(MAX_LABELS + 1, _TOTALS_DTYPE))


def encode_impressions(
    state: ImpressionState, labels: list[ImpressionLabel], messages: list[Message], item_keys: list[list[int]]
) -> Records:
    """Return a record for each of the `shown` `messages`, whose items have `item_keys`.

    A new label is appended to `labels`, and gets a row in the totals of `state`.
    """
    impressions: Records = np.zeros(len(messages), _IMPRESSION_DTYPE)
    for impression, message, keys in zip(impressions, messages, item_keys, strict=True):
        label = (message.surface or "", message.variant or "")
        if label not in labels and len(labels) >= MAX_LABELS:
            label = OVERFLOW_LABEL
        impression["label_hash"] = hash_name(repr(label))
        impression["surface_hash"] = hash_name(label[0])
        impression["item_count"] = len(keys)
        impression["item_keys"][: len(keys)] = keys
        if label not in labels:
            state.totals["label_hash"][len(labels)] = impression["label_hash"]
            labels.append(label)
    return impressions


@inline
def _store_impression(user_impressions: RaggedArray, user_index: int, impression: Record) -> None:
    """Store `impression` under its label, and discard the user's other pending impressions on the same surface."""
    entry_count = len(row_view(user_impressions, user_index))
    target_index = entry_count
    for index, entry in enumerate(row_view(user_impressions, user_index)):
        if entry.surface_hash == impression.surface_hash:
            entry.item_count = 0
        if entry.label_hash == impression.label_hash:
            target_index = index
    resize_row(user_impressions, user_index, max(entry_count, target_index + 1))
    entry = row_view(user_impressions, user_index)[target_index]
    entry.label_hash = impression.label_hash
    entry.surface_hash = impression.surface_hash
    entry.item_count = impression.item_count
    copy_values(entry.item_keys, impression.item_keys)


@inline
def _add_moments(moments: np.ndarray, entry: Record, sign: int) -> None:
    """Add a user's contribution to `moments`, or subtract it if `sign` is -1."""
    if entry.target_count > 0:
        moments[0] += sign
    products = (
        entry.target_count**2,
        entry.hit_count * entry.target_count,
        entry.hit_count**2,
        entry.reciprocal_rank_sum * entry.target_count,
        entry.reciprocal_rank_sum**2,
    )
    for index, product in enumerate(products):
        moments[index + 1] += sign * product


@inline
def _score_impression(totals: Records, entry: Record, target_key: int) -> None:
    """Score the pending impression `entry` against the item with `target_key`, and mark it as scored."""
    rank = 0
    for index in range(entry.item_count):
        if entry.item_keys[index] == target_key:
            rank = index + 1
            break
    for label_totals in totals:
        if label_totals.label_hash == entry.label_hash:
            label_totals.ranks[rank] += 1
            _add_moments(label_totals.moments, entry, -1)
            entry.target_count += 1
            if rank > 0:
                entry.hit_count += 1
                entry.reciprocal_rank_sum += 1 / rank
            _add_moments(label_totals.moments, entry, 1)
    entry.item_count = 0


@kernel
def evaluate_impressions(
    state: ImpressionState,
    outcomes: np.ndarray,
    user_indices: np.ndarray,
    item_keys: np.ndarray,
    impressions: Records,
    start: int,
) -> int:
    """Store the impressions of a micro-batch from index `start`, and score each against its user's next event.

    `outcomes`, `user_indices` and `item_keys` have an entry for each message. An item key of 0 means that the event
    is not scored. `impressions` has a record for each `shown` message. Return the number of processed messages, which
    is less than `len(outcomes)` if `state` needs more capacity.
    """
    impression_index = 0
    for index, outcome in enumerate(outcomes):
        if index >= start:
            if not has_capacity(state.impressions):
                return index
            if user_indices[index] and outcome == OUTCOME_SHOWN:
                _store_impression(state.impressions, user_indices[index], impressions[impression_index])
            elif item_keys[index] and ((outcome == OUTCOME_LEARNED) | (outcome == OUTCOME_MERGED)):
                for entry in row_view(state.impressions, user_indices[index]):
                    if entry.item_count:
                        _score_impression(state.totals, entry, item_keys[index])
        if outcome == OUTCOME_SHOWN:
            impression_index += 1
    return len(outcomes)
