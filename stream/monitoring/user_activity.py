"""The dashboard's view of one user: recent events, what was predicted for them, and the prediction for now."""

import collections
import itertools
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..engine import NOT_A_TARGET, BatchResult, Engine, MessageBatch, Outcome, QueryOptions, UserHistory
from ..wire.messages import Message

_MAX_RECENT_USERS = 200
_MAX_VIEWED_USERS = 32
_MAX_ROWS_PER_USER = 8
_DISPLAYED_ITEM_COUNT = 5
_MAX_SEARCH_RESULTS = 20
_MAX_SCANNED_USERS = 100_000
_SECONDS_PER_MINUTE = 60
_SECONDS_PER_HOUR = 3600
_SECONDS_PER_DAY = 86400

type ActivityRow = dict[str, Any]
"""One event or signal, as `/live.json` returns it. Its `clock` is a timestamp in the user's local time."""
type ActivityRows = collections.deque[ActivityRow]
type ActivityByUser = collections.OrderedDict[str, ActivityRows]


class UserActivityTracker:
    """Retains the latest activity of the most recently active users, and of the most recently viewed ones."""

    def __init__(self) -> None:
        # Both are ordered from least to most recently used. A user who is in both has one shared deque.
        self._recent_users: ActivityByUser = collections.OrderedDict()
        self._viewed_users: ActivityByUser = collections.OrderedDict()
        self._lock = threading.Lock()  # Lock order: an engine's lock is acquired before this one.

    def record_batch(self, engine: Engine, batch: MessageBatch, result: BatchResult) -> None:
        """Record the targets and signals in `result`, which `engine` returned for `batch`.

        The activity of users who were deleted or merged is discarded.
        """
        ranks = result.ranks[:, engine.reported_models[engine.primary_model]]
        inputs = result.inputs
        is_target = result.groups != NOT_A_TARGET
        is_signal = (result.outcomes == Outcome.SIGNAL) & (inputs["signal_name_hash"] > 0) & (inputs["user_index"] > 0)
        with self._lock:
            for result_index in np.flatnonzero(is_target | is_signal).tolist():
                batch_index = result.start_index + result_index
                row: ActivityRow = {"clock": float(inputs["local_timestamp"][result_index])}
                if is_target[result_index]:
                    predicted_ids = result.evaluated_rankings[result_index, :_DISPLAYED_ITEM_COUNT].tolist()
                    row["item"] = batch.items[batch_index]
                    row["rank"] = int(ranks[result_index])
                    row["predicted"] = [result.item_names[item_id] for item_id in predicted_ids if item_id]
                elif signal := batch.get_extended_message(batch_index):
                    row["item"] = signal.item
                    row["signal"] = signal.name
                self._retain_user(batch.users[batch_index], self._recent_users, _MAX_RECENT_USERS).appendleft(row)
            for user_id in result.changed_user_ids:
                self._recent_users.pop(user_id, None)
                self._viewed_users.pop(user_id, None)

    def search_users(self, text: str, engines: Sequence[Engine]) -> list[str]:
        """Return the ids of active users that contain `text`, and of stored users that start with it, in `engines`."""
        folded_text = text.casefold()
        matches: set[str] = set()
        for engine in engines:
            with engine.lock:
                active_user_ids = engine.get_active_user_ids(_MAX_SCANNED_USERS)
                matches |= engine.find_user_ids(text, _MAX_SEARCH_RESULTS)
            active_matches = (user_id for user_id in active_user_ids if folded_text in user_id.casefold())
            matches.update(itertools.islice(active_matches, _MAX_SEARCH_RESULTS))
        # An exact match is sorted first.
        return sorted(matches, key=lambda user_id: (user_id != text, user_id))[:_MAX_SEARCH_RESULTS]

    def get_user_activity(self, user_id: str, time_of_day: str, engines: Sequence[Engine]) -> dict[str, Any] | None:
        """Return the latest rows of `user_id` and a prediction, or None if none of `engines` has the user.

        The prediction is for the first `time_of_day` (HH:MM) from the user's latest message on. If `time_of_day` is
        empty, it is for the time of that message.
        """
        if not user_id:
            return None
        for engine in engines:
            with engine.lock:
                history = engine.get_user_history(user_id)
                if history is None:
                    continue
                with self._lock:
                    tracked_rows = list(self._retain_user(user_id, self._viewed_users, _MAX_VIEWED_USERS))
                return _build_user_view(engine, user_id, history, tracked_rows, time_of_day)
        return None

    def _retain_user(self, user_id: str, cache: ActivityByUser, max_user_count: int) -> ActivityRows:
        """Make `user_id` the most recently used entry of `cache`, and return the user's rows, newest first."""
        rows = self._viewed_users.get(user_id, self._recent_users.get(user_id))
        if rows is None:
            rows = collections.deque[ActivityRow](maxlen=_MAX_ROWS_PER_USER)
        cache[user_id] = rows
        cache.move_to_end(user_id)
        if len(cache) > max_user_count:
            cache.popitem(last=False)
        return rows


def _build_user_view(
    engine: Engine, user_id: str, history: UserHistory, tracked_rows: list[ActivityRow], time_of_day: str
) -> dict[str, Any]:
    # Events from before the tracked rows come from the engine's history, which does not have their predictions.
    rows = tracked_rows.copy()
    for event in history.events[:_MAX_ROWS_PER_USER]:
        event_local_timestamp = event.timestamp + event.utc_offset_seconds
        if not tracked_rows or event_local_timestamp < tracked_rows[-1]["clock"]:
            rows.append({"clock": event_local_timestamp, "item": event.item})

    utc_offset_seconds = history.utc_offset_seconds
    local_timestamp = history.latest_timestamp + utc_offset_seconds
    if rows:  # A signal can be newer than the latest event.
        local_timestamp = max(local_timestamp, rows[0]["clock"])
    if time_of_day:
        hours, minutes = map(int, time_of_day.split(":"))
        seconds_since_midnight = hours * _SECONDS_PER_HOUR + minutes * _SECONDS_PER_MINUTE
        local_timestamp += (seconds_since_midnight - local_timestamp) % _SECONDS_PER_DAY

    query = Message("query", user_id, local_timestamp - utc_offset_seconds, "", utc_offset_seconds)
    options = QueryOptions(_DISPLAYED_ITEM_COUNT, explain=True)
    [prediction] = engine.predict_batch(MessageBatch.from_messages([query]), [options])
    return {
        "rows": rows[:_MAX_ROWS_PER_USER],
        "clock": local_timestamp,
        "next": list(zip(prediction.items, prediction.scores, prediction.why or (), strict=False)),
    }
