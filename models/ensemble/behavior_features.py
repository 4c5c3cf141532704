"""Features of a user's behavior: how recently, how often, when, where and in what context they used each item."""

import dataclasses
from collections.abc import Mapping
from typing import Annotated, Literal, NamedTuple

import numpy as np

from ..base import Count, FeatureExtractor, FeatureOutput, Positive
from ..core.batch import (
    MAX_CANDIDATES,
    MAX_CONTEXT_FIELDS,
    ROLE_EVENT,
    InputBatch,
    ItemIdRemapping,
    ModelInput,
    is_query,
    remap_item_keys,
)
from ..core.dtypes import Record, Records, define_record, stored_record
from ..core.intrinsics import fill_zeros, row_view, slice_view
from ..core.jit import inline, kernel
from ..core.prefetching import prefetch_next_user
from ..core.ragged_array import RaggedArray, has_capacity, has_capacity_for, resize_row
from ..core.simd import VECTOR_WIDTH, approximate_log2, exp2, load, sqrt, store
from ..core.state_schema import USER, ItemIds
from ..core.stored_names import SCRATCH, Stored
from ..explanation_groups import BASE_RATE_FEATURE, ExplanationGroup
from .context_counts import (
    ITEM_MASK,
    compute_context_key,
    create_context_counts,
    decay_context_counts,
    find_context_range,
    increment_context_count,
    remap_context_counts,
)

_FREQUENCY_DECAYS = 0.7, 0.93, 0.99, 0.999
_LOG2_FREQUENCY_DECAYS = tuple(np.log2(_FREQUENCY_DECAYS).tolist())
_DECAY_COUNT = len(_FREQUENCY_DECAYS)

# The names are stored, and so is the order: a feature's index is the type in its context keys.
FEATURE_NAMES = (
    "recency",  # The reciprocal of the item's recency rank.
    "latest",  # Whether it is the latest item.
    "time_since",  # Decreases with the time since its last use.
    "returns",  # How often the user returns to the item at this recency rank.
    *(f"frequency_{decay}" for decay in _FREQUENCY_DECAYS),  # Its share of events, with that decay per event.
    "period",  # Decreases with its usual interval between uses.
    "due",  # How close the time since its last use is to that interval.
    # From here to `context`, the item's share of the events in the same context.
    "hour",  # The hour of the day.
    "week",  # Four hours of a weekday or of a weekend day.
    "after_hour",  # The two hours of the day in which the latest event occurred.
    "idle",  # The idle time, in logarithmic buckets.
    "place",  # The cell of a location grid.
    "after_place",  # The cell of the latest event.
    "context",  # The values of all context fields.
    "still_open",  # Whether it is the latest item, at a query that continues a session.
    "merging",  # Whether it is the latest item, and an event for it would be merged.
)
_RECENCY = FEATURE_NAMES.index("recency")
_LATEST = FEATURE_NAMES.index("latest")
_TIME_SINCE = FEATURE_NAMES.index("time_since")
_RETURNS = FEATURE_NAMES.index("returns")
_FIRST_FREQUENCY = FEATURE_NAMES.index(f"frequency_{_FREQUENCY_DECAYS[0]}")
_BASE_RATE = FEATURE_NAMES.index(BASE_RATE_FEATURE)
_PERIOD = FEATURE_NAMES.index("period")
_DUE = FEATURE_NAMES.index("due")
_HOUR = FEATURE_NAMES.index("hour")
_WEEK = FEATURE_NAMES.index("week")
_AFTER_HOUR = FEATURE_NAMES.index("after_hour")
_IDLE = FEATURE_NAMES.index("idle")
_LOCATION = FEATURE_NAMES.index("place")
_AFTER_LOCATION = FEATURE_NAMES.index("after_place")
_CONTEXT = FEATURE_NAMES.index("context")
_STILL_OPEN = FEATURE_NAMES.index("still_open")
_MERGING = FEATURE_NAMES.index("merging")

CONTEXT_FEATURE_NAMES = (
    "query",
    "query_idle",
    "idle",
    "session_length",
    "events",
    "novelty",
    "variety",
    "day_sin",
    "day_cos",
    "signal",
)
"""The features that are the same for all candidates, in the order in which `_write_context_features` writes them."""

_FEATURES_BY_GROUP = {
    ExplanationGroup("usual at this hour", BASE_RATE_FEATURE): ("hour", "week", "after_hour"),
    ExplanationGroup("usual at this place", BASE_RATE_FEATURE): ("place", "after_place"),
    ExplanationGroup("usual in this context", BASE_RATE_FEATURE): ("context",),
    ExplanationGroup("usual after such a pause", BASE_RATE_FEATURE): ("idle",),
    ExplanationGroup("used often"): ("frequency_0.99", "frequency_0.999", "period"),
    ExplanationGroup("used lately"): ("recency", "latest", "time_since", "returns", "frequency_0.7", "frequency_0.93"),
    ExplanationGroup("due again"): ("due",),
}

_SECONDS_PER_HOUR = 3600
_SECONDS_PER_DAY = 86400
_EPOCH_WEEKDAY = 3  # 1970-01-01 was a Thursday, and Monday is 0.
_SATURDAY = 5
_GRID_CELL_KM = 0.5
_GRID_HASH_MULTIPLIER = 727
_RETURN_DECAY = 0.99
_NOVELTY_DECAY = 0.9
# The values for an item that has no measured interval yet, in log2 seconds.
_DEFAULT_LOG_INTERVAL = 20
_DEFAULT_INTERVAL_DEVIATION = 4
_INITIAL_INTERVAL_DEVIATION = 3  # The value after the first interval.

_ITEM_STATS_DTYPE = stored_record(
    key=("key", "u4"),  # The local item id.
    last_event_count=("at", "u4"),  # The user's `event_count` at the item's last use.
    last_timestamp=("time", "f8"),
    log_interval=("period", "f4"),  # A moving average of log2 of the seconds between uses.
    interval_deviation=("spread", "f4"),  # The mean absolute deviation from `log_interval`.
    counts=("counts", "f4", _DECAY_COUNT),  # The decayed use counts, as of the last use.
)
_USER_STATS_DTYPE = stored_record(
    return_counts=("returns", "f4", MAX_CANDIDATES),  # By recency rank, how often the item at that rank came next.
    previous_candidates=("previous", "u1", MAX_CANDIDATES),  # The candidates after the latest event.
    total_counts=("totals", "f4", _DECAY_COUNT),
    total_return_count=("returns_total", "f4"),
    novelty=("novelty", "f4"),  # The recent fraction of events whose item was not a candidate.
    event_count=("at", "u4"),
    after_place_key=("place", "u4"),
    after_hour_key=("hour", "u4"),
)
# The statistics of the current candidates, with one array per field for vector loads.
_CANDIDATE_COLUMNS_DTYPE = define_record(
    recency_ranks=("f4", MAX_CANDIDATES),
    events_since=("f4", MAX_CANDIDATES),
    seconds_since=("f4", MAX_CANDIDATES),
    log_intervals=("f4", MAX_CANDIDATES),
    interval_deviations=("f4", MAX_CANDIDATES),
    context_counts=("f4", MAX_CANDIDATES),
    counts=("f4", (_DECAY_COUNT, MAX_CANDIDATES)),
)


class _BehaviorState(NamedTuple):
    user_stats: Annotated[Records, Stored("habits"), USER]
    item_stats: Annotated[RaggedArray, Stored("uses"), USER, ItemIds("key")]  # indexed by local item id minus 1
    context_counts: Annotated[RaggedArray, Stored("situations"), USER]
    context_keys: Annotated[np.ndarray, SCRATCH]  # by feature, with one entry per context field from _CONTEXT on
    candidate_columns: Annotated[Records, SCRATCH]


@inline
def _compute_context_keys(user_stats: Record, model_input: ModelInput, keys: np.ndarray) -> None:
    """Write the context key of each feature from _HOUR on to `keys`, or 0 if the feature does not apply."""
    epoch_hours = int(model_input.local_timestamp / _SECONDS_PER_HOUR)
    hour = epoch_hours % 24
    is_weekend = (epoch_hours // 24 + _EPOCH_WEEKDAY) % 7 >= _SATURDAY
    east_cell = int(np.floor(model_input.east_km / _GRID_CELL_KM))
    north_cell = int(np.floor(model_input.north_km / _GRID_CELL_KM))
    cell_hash = east_cell * _GRID_HASH_MULTIPLIER + north_cell
    keys[_HOUR] = compute_context_key(_HOUR, hour)
    keys[_WEEK] = compute_context_key(_WEEK, hour // 4 * 2 + int(is_weekend))
    keys[_IDLE] = compute_context_key(_IDLE, int(np.log2(1 + model_input.idle_seconds / 15) / 2))
    keys[_LOCATION] = compute_context_key(_LOCATION, cell_hash) if model_input.has_location else 0
    keys[_AFTER_HOUR] = user_stats.after_hour_key
    keys[_AFTER_LOCATION] = user_stats.after_place_key
    for field_index in range(MAX_CONTEXT_FIELDS):
        field_hash = model_input.context_hashes[field_index]
        keys[_CONTEXT + field_index] = compute_context_key(_CONTEXT, field_hash) if field_hash else 0


@inline
def _add_new_items(state: _BehaviorState, model_input: ModelInput) -> None:
    """Extend the user's item statistics to cover every local item id."""
    item_count = len(row_view(state.item_stats, model_input.user_index))
    if item_count < model_input.max_item_id:
        resize_row(state.item_stats, model_input.user_index, model_input.max_item_id)
        for item_id in range(item_count + 1, model_input.max_item_id + 1):
            row_view(state.item_stats, model_input.user_index)[item_id - 1].key = item_id


@inline
def _update_item_stats(state: _BehaviorState, model_input: ModelInput) -> None:
    """Update the use counts of the event's item and, if the event is in order, its usual interval."""
    user_stats = state.user_stats[model_input.user_index]
    item_stats = row_view(state.item_stats, model_input.user_index)[model_input.item_id - 1]
    is_in_order = model_input.role == ROLE_EVENT
    user_stats.event_count += 1
    events_since = min(user_stats.event_count - item_stats.last_event_count, 1e5)
    for index in range(_DECAY_COUNT):
        decay = np.exp2(np.float32(_LOG2_FREQUENCY_DECAYS[index] * events_since))
        item_stats.counts[index] = item_stats.counts[index] * decay + 1
        user_stats.total_counts[index] = user_stats.total_counts[index] * _FREQUENCY_DECAYS[index] + 1
    if 0 < item_stats.last_timestamp <= model_input.timestamp and is_in_order:
        log_interval = np.log2(np.float32(1 + model_input.timestamp - item_stats.last_timestamp))
        error = log_interval - item_stats.log_interval
        learning_rate = max(1 / max(item_stats.counts[_DECAY_COUNT - 1] - 1, 1), 0.1)
        if item_stats.log_interval:
            item_stats.interval_deviation += (abs(error) - item_stats.interval_deviation) * learning_rate
        else:
            item_stats.interval_deviation += _INITIAL_INTERVAL_DEVIATION
        item_stats.log_interval += error * learning_rate
    item_stats.last_event_count = user_stats.event_count
    if is_in_order:
        item_stats.last_timestamp = model_input.timestamp
    else:
        item_stats.last_timestamp = max(item_stats.last_timestamp, model_input.timestamp)


@inline
def _update_context_counts(state: _BehaviorState, options: Record, model_input: ModelInput) -> None:
    """Count the event's item in each of its contexts. A late event does not count as following the latest event."""
    keys = state.context_keys
    user_index = model_input.user_index
    for feature in range(_HOUR, len(keys)):
        if keys[feature] and (model_input.role == ROLE_EVENT or feature not in (_AFTER_HOUR, _AFTER_LOCATION)):
            increment_context_count(state.context_counts, user_index, keys[feature], model_input.item_id)
    decay_context_counts(state.context_counts, user_index, model_input.user_event_count, options.max_pairs)


@inline
def _record_latest_event(state: _BehaviorState, model_input: ModelInput, candidates: np.ndarray) -> None:
    """Update the return counts and the novelty, and make `model_input` the context of the `after_` features."""
    user_stats = state.user_stats[model_input.user_index]
    keys = state.context_keys
    is_novel = True
    for rank in range(MAX_CANDIDATES):
        is_return = user_stats.previous_candidates[rank] == model_input.item_id
        is_novel &= not is_return
        decayed_count = max(user_stats.return_counts[rank] * np.float32(_RETURN_DECAY), np.float32(1e-9))
        user_stats.return_counts[rank] = decayed_count + is_return
        user_stats.previous_candidates[rank] = candidates[rank] * (rank < model_input.candidate_count)
    user_stats.total_return_count = user_stats.total_return_count * _RETURN_DECAY + 1
    learning_rate = max(1 - _NOVELTY_DECAY, 1 / user_stats.event_count)
    user_stats.novelty = max(user_stats.novelty + (is_novel - user_stats.novelty) * learning_rate, 1e-9)
    hour = int(model_input.local_timestamp / _SECONDS_PER_HOUR) % 24
    user_stats.after_hour_key = compute_context_key(_AFTER_HOUR, hour // 2)
    user_stats.after_place_key = keys[_LOCATION] + _AFTER_LOCATION - _LOCATION if keys[_LOCATION] else 0
    keys[_AFTER_HOUR] = user_stats.after_hour_key
    keys[_AFTER_LOCATION] = user_stats.after_place_key


@inline
def _gather_candidate_stats(state: _BehaviorState, model_input: ModelInput, candidates: np.ndarray) -> None:
    """Copy the item statistics of `candidates` to `state.candidate_columns`."""
    event_count = state.user_stats[model_input.user_index].event_count
    all_item_stats = row_view(state.item_stats, model_input.user_index)
    columns = state.candidate_columns[0]
    for slot in range(model_input.candidate_count):
        item_stats = all_item_stats[candidates[slot] - 1]
        columns.events_since[slot] = event_count - item_stats.last_event_count
        columns.seconds_since[slot] = abs(model_input.timestamp - item_stats.last_timestamp)
        columns.log_intervals[slot] = item_stats.log_interval or _DEFAULT_LOG_INTERVAL
        columns.interval_deviations[slot] = item_stats.interval_deviation or _DEFAULT_INTERVAL_DEVIATION
        for index in range(_DECAY_COUNT):
            columns.counts[index, slot] = item_stats.counts[index]


@inline
def _write_usage_features(
    state: _BehaviorState, model_input: ModelInput, features: np.ndarray, input_index: int
) -> None:
    """Write the recency, frequency and periodicity features from `state.candidate_columns`."""
    user_stats = state.user_stats[model_input.user_index]
    columns = state.candidate_columns[0]
    still_open_value = 0.02 if is_query(model_input) and model_input.session_length > 0 else 0.0
    merging_value = 1.0 if model_input.would_merge_repeat else 0.0
    for slot in range(0, model_input.candidate_count, VECTOR_WIDTH):
        ranks = load(columns.recency_ranks, slot)
        is_latest = ranks < 1.5
        seconds_since = load(columns.seconds_since, slot)
        store(features, (_RECENCY, input_index, slot), 1.0 / ranks)
        store(features, (_LATEST, input_index, slot), is_latest * 0.02)
        store(features, (_STILL_OPEN, input_index, slot), is_latest * still_open_value)
        store(features, (_MERGING, input_index, slot), is_latest * merging_value)
        store(features, (_TIME_SINCE, input_index, slot), 1.0 / sqrt(1.0 + seconds_since * 0.1))

        log_intervals = load(columns.log_intervals, slot)
        deviations = load(columns.interval_deviations, slot) + 0.3
        z_scores = (approximate_log2(1.0 + seconds_since) - log_intervals) / deviations
        store(features, (_PERIOD, input_index, slot), exp2(log_intervals * -0.5))
        store(features, (_DUE, input_index, slot), exp2(z_scores * z_scores * -0.5) / deviations * 0.1)

        return_rates = (load(user_stats.return_counts, slot) + 1.0 / ranks) / (user_stats.total_return_count + 4)
        store(features, (_RETURNS, input_index, slot), return_rates)
        for index in range(_DECAY_COUNT):
            decays = exp2(load(columns.events_since, slot) * _LOG2_FREQUENCY_DECAYS[index])
            shares = load(columns.counts, (index, slot)) * decays / (user_stats.total_counts[index] + 1)
            store(features, (_FIRST_FREQUENCY + index, input_index, slot), shares)


@inline
def _write_context_shares(
    state: _BehaviorState,
    options: Record,
    model_input: ModelInput,
    candidates: np.ndarray,
    output: FeatureOutput,
    input_index: int,
) -> None:
    """Write each candidate's share of the events in each current context, smoothed toward its base rate."""
    entries = row_view(state.context_counts, model_input.user_index)
    keys = state.context_keys
    features = output.candidate_features
    candidate_counts = state.candidate_columns[0].context_counts
    if not is_query(model_input):  # The idle time before the next event is known only for a query.
        keys[_IDLE] = 0
    for feature in range(_HOUR, len(keys)):
        if feature > _CONTEXT and not keys[feature]:
            break
        start, entry_count = find_context_range(entries, keys[feature]) if keys[feature] else (0, 0)
        total_count = np.float32(options.smoothing)
        for entry in slice_view(entries, start, entry_count):
            output.score_buffer[entry.key & ITEM_MASK] = entry.count
            total_count += entry.count
        fill_zeros(candidate_counts)
        for slot in range(model_input.candidate_count if entry_count else 0):
            candidate_counts[slot] = output.score_buffer[candidates[slot]]
        for entry in slice_view(entries, start, entry_count):
            output.score_buffer[entry.key & ITEM_MASK] = 0
        for slot in range(0, model_input.candidate_count, VECTOR_WIDTH):
            base_rates = load(features, (_BASE_RATE, input_index, slot))
            shares = (load(candidate_counts, slot) + base_rates * options.smoothing) / total_count
            if feature > _CONTEXT:  # Each further context field multiplies the feature by its lift, as in naive Bayes.
                shares = min(load(features, (_CONTEXT, input_index, slot)) * shares / max(base_rates, 1e-9), 4.0)
            store(features, (min(feature, _CONTEXT), input_index, slot), shares)


@inline
def _write_context_features(user_stats: Record, model_input: ModelInput, context: np.ndarray) -> None:
    """Write the values of CONTEXT_FEATURE_NAMES to `context`."""
    log_idle_time = np.log2(np.float32(1 + model_input.idle_seconds / 10)) / 8
    day_angle = np.float32(model_input.local_timestamp % _SECONDS_PER_DAY * (2 * np.pi / _SECONDS_PER_DAY))
    context[0] = is_query(model_input)
    context[1] = log_idle_time if is_query(model_input) else 0.0
    context[2] = 0.0 if is_query(model_input) else log_idle_time
    context[3] = 1 / (1 + model_input.session_length) * 2
    context[4] = np.log2(np.float32(1 + model_input.user_event_count)) / 8
    context[5] = user_stats.novelty * 2 if model_input.user_event_count else 2
    context[6] = model_input.candidate_count / MAX_CANDIDATES
    context[7] = np.sin(day_angle) / 2
    context[8] = np.cos(day_angle) / 2
    context[9] = model_input.signal_name_hash != 0


@kernel
def _extract_behavior_features(
    state: _BehaviorState, options: Record, batch: InputBatch, output: FeatureOutput, start: int
) -> int:
    for input_index in range(start, len(batch.inputs)):
        model_input = batch.inputs[input_index]
        candidates = batch.candidates[input_index]
        if not (has_capacity_for(state.item_stats, model_input.max_item_id) and has_capacity(state.context_counts)):
            return input_index
        prefetch_next_user(state.item_stats, batch, input_index)
        prefetch_next_user(state.context_counts, batch, input_index)
        _add_new_items(state, model_input)
        user_stats = state.user_stats[model_input.user_index]
        needs_features = model_input.should_rank or model_input.uses_cached_features
        if model_input.should_learn or needs_features:
            _compute_context_keys(user_stats, model_input, state.context_keys)
        if model_input.should_learn:
            _update_item_stats(state, model_input)
            _update_context_counts(state, options, model_input)
            if model_input.role == ROLE_EVENT:
                _record_latest_event(state, model_input, candidates)
        if needs_features:
            _gather_candidate_stats(state, model_input, candidates)
            _write_usage_features(state, model_input, output.candidate_features, input_index)
            _write_context_shares(state, options, model_input, candidates, output, input_index)
            _write_context_features(user_stats, model_input, output.context_features[input_index])
    return len(batch.inputs)


@dataclasses.dataclass
class BehaviorFeatures(FeatureExtractor):
    """Computes FEATURE_NAMES for each of the user's items, and the ensemble's CONTEXT_FEATURE_NAMES.

    An item's feature for a context, such as the current hour, is its smoothed share of the user's events there:

        (count(item, context) + smoothing * base_rate(item)) / (count(context) + smoothing)

    Parameters
    ----------
    smoothing
        The weight of the user's base rates in each context, as a number of events.
    max_pairs
        The maximum number of counts per user. There is one count for each pair of a context and an item.
    """

    scope: Literal["user"] = "user"  # pyright: ignore[reportIncompatibleVariableOverride]
    smoothing: Positive = 4.0
    max_pairs: Count = 4096

    kind = "Habits"
    kernel = _extract_behavior_features
    limit_options = ("max_pairs",)

    @property
    def feature_names(self) -> tuple[str, ...]:
        return FEATURE_NAMES

    @property
    def explanation_groups(self) -> Mapping[str, ExplanationGroup]:
        return {name: group for group, names in _FEATURES_BY_GROUP.items() for name in names}

    def create_state(self) -> _BehaviorState:
        key_count = _CONTEXT + MAX_CONTEXT_FIELDS
        candidate_columns = np.zeros(1, _CANDIDATE_COLUMNS_DTYPE)
        candidate_columns["recency_ranks"] = np.arange(1, MAX_CANDIDATES + 1)
        return _BehaviorState(
            user_stats=np.zeros(1, _USER_STATS_DTYPE),
            item_stats=RaggedArray.create(_ITEM_STATS_DTYPE),
            context_counts=create_context_counts(key_count),
            context_keys=np.zeros(key_count, np.uint32),
            candidate_columns=candidate_columns,
        )

    def remap_item_ids(self, remapping: ItemIdRemapping) -> None:
        remap_item_keys(self.state.item_stats, remapping)
        remap_context_counts(self.state.context_counts, remapping)
        item_ids = self.state.user_stats["previous_candidates"]
        rows = remapping.model_rows
        item_ids[rows] = remapping.new_ids[remapping.starts[:, None] + item_ids[rows]]
