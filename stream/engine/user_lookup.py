"""Read-only lookups of single users, who may be in memory or in the user store.

Records are read by their stored field names, which are the same for active and for stored users.
"""

import collections
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...models.core.stored_names import to_stored_records
from .plugins import DEGRADED_PREFIX
from .results import CurrentPrediction, resolve_item_names
from .sessions.history import get_entries_newest_first
from .state import PartitionState
from .users.cache import UserCache
from .users.record import DecodedRecord, decode_record, unpack_with_item_names

_SECONDS_PER_MINUTE = 60


class HistoryEvent(NamedTuple):
    """One retained event of a user."""

    timestamp: float
    utc_offset_seconds: int
    item: str


class UserHistory(NamedTuple):
    """A user's retained events, newest first, and the timestamp and UTC offset of the latest."""

    latest_timestamp: float
    utc_offset_seconds: int
    events: list[HistoryEvent]


def get_user_history(user_cache: UserCache, user_id: str) -> UserHistory | None:
    """Return the history of `user_id`, or None if `user_cache` has no such user."""
    with user_cache.read_user(user_id) as (row_index, state):
        if not row_index:
            return None
        sessions = state.sessions
        entries = get_entries_newest_first(sessions.history.get_row(row_index), sessions.users[row_index])
        events = [
            HistoryEvent(
                timestamp=float(entry["time"]),
                utc_offset_seconds=_SECONDS_PER_MINUTE * int(entry["zone"]),
                item=state.items.names[entry["item"]],
            )
            for entry in to_stored_records(entries)
        ]
        session_row = to_stored_records(sessions.users)[row_index]
        return UserHistory(float(session_row["latest"]), int(session_row["utc_offset"]), events)


def find_user_ids(user_cache: UserCache, prefix: str, limit: int) -> set[str]:
    """Return `prefix` if it is a user id, and up to `limit` ids in the user store that start with it."""
    candidates = [prefix]
    if user_cache.store.last_row_id:
        candidates += user_cache.store.list_user_ids_after(prefix, limit)
    return {user_id for user_id in candidates if user_id and user_id.startswith(prefix) and user_id in user_cache}


def has_degraded_prediction(state: PartitionState, user_cache: UserCache, user_id: str) -> bool:
    """Return whether a plugin failed while the current prediction of `user_id`, who must exist, was computed."""
    if user_cache.row_indices.get(user_id) or not state.plugins:
        return any(user_id in plugin.degraded_users for plugin in state.plugins.values())
    record = decode_record(*user_cache.get_records([user_id])[user_id])
    return any(section_name.startswith(DEGRADED_PREFIX) for section_name in record.header.plugins)


def get_current_predictions(
    state: PartitionState, user_cache: UserCache, user_ids: Sequence[str]
) -> dict[str, CurrentPrediction]:
    """Return the current prediction of each of `user_ids` that exists."""
    model_index = state.model_set.primary_model_index
    session_rows = to_stored_records(state.sessions.users)
    score_rows = to_stored_records(state.metrics.users)["scores"]
    predictions = {}
    inactive_user_ids = []
    for user_id in user_ids:
        row_index = user_cache.row_indices.get(user_id)
        if not row_index:
            inactive_user_ids.append(user_id)
            continue
        predictions[user_id] = _build_current_prediction(
            session_rows[row_index],
            state.metrics.current_predictions[row_index, model_index],
            score_rows[row_index],
            state.items.names,
            state.item_overrides.withdrawn,
        )
    if not inactive_user_ids:
        return predictions

    records_by_schema_id: dict[int, dict[str, DecodedRecord]] = collections.defaultdict(dict)
    for user_id, (schema, payload) in user_cache.get_records(inactive_user_ids).items():
        records_by_schema_id[schema.schema_id][user_id] = decode_record(schema, payload, state.item_overrides)
    for records in records_by_schema_id.values():
        predictions |= _read_stored_predictions(state, user_cache, records)
    return predictions


def _read_stored_predictions(
    state: PartitionState, user_cache: UserCache, records: dict[str, DecodedRecord]
) -> dict[str, CurrentPrediction]:
    """Read the current predictions from `records`, which have one schema, without loading the users."""
    fields, item_names = unpack_with_item_names(list(records.values()))
    column, (model_rankings, _) = fields["scoreboard/standing"][""]
    label = user_cache.codec.get_generation_label(state.model_set.primary_model)
    if label in column.labels:
        rankings = model_rankings[:, column.labels.index(label)]
    else:  # The primary model was added or reset after the records were written.
        rankings = np.zeros_like(model_rankings[:, 0])
    session_rows = fields["timelines/users"][""][1].values
    score_rows = fields["scoreboard/users"][""][1].values["scores"]
    return {
        user_id: _build_current_prediction(session_row, ranking, scores, item_names, state.item_overrides.withdrawn)
        for user_id, session_row, ranking, scores in zip(records, session_rows, rankings, score_rows, strict=True)
    }


def _build_current_prediction(
    session_row: np.void, ranking: np.ndarray, scores: np.ndarray, item_names: list[str], withdrawn_items: set[str]
) -> CurrentPrediction:
    [(items, item_scores)] = resolve_item_names([ranking.tolist()], [scores.tolist()], item_names)
    scores_by_item: dict[str, float] = {}
    for item, score in zip(items, item_scores, strict=True):
        if item not in withdrawn_items:
            scores_by_item.setdefault(item, score)  # A rename can give two items the same name.
    timestamp = float(max(session_row["latest"], session_row["asked_for"]))
    return CurrentPrediction(timestamp, list(scores_by_item), list(scores_by_item.values()))
