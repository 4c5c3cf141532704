"""Features from signals, such as a notification or an unlock. The meaning of each signal name is learned.

A signal that names an item is pending until the user opens that item, or until it is replaced or expires.
"""

import dataclasses
from collections.abc import Mapping
from typing import Annotated, NamedTuple, get_args

import numpy as np

from ..base import Count, FeatureExtractor, FeatureOutput, Scope
from ..core.batch import ROLE_EVENT, ROLE_MERGED_REPEAT, InputBatch, ItemIdRemapping, ModelInput, get_global_item_id
from ..core.dtypes import Record, Records, stored_record
from ..core.intrinsics import fill_zeros, row_view, slice_view
from ..core.jit import inline, kernel
from ..core.ragged_array import RaggedArray, has_capacity, remove_value, resize_row
from ..core.state_schema import OWNER, USER
from ..core.stored_names import Stored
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

# The names are stored, and so is the order: from `after_signal` on, a feature's index is the type in its context keys.
FEATURE_NAMES: tuple[str, ...] = (
    "signalled",  # Decreases with the age of a pending signal for the item.
    "answered",  # The open rate of that signal's name and item.
    "answered_in_time",  # The open rate of that signal's name and age.
    "after_signal",  # The item's share of the events after the latest signal's name.
    "after_signal_and_item",  # The same, given the latest item too.
    "after_signal_and_pause",  # The same, given the idle time before the signal too.
    "returns_after_signal",  # For the latest item, the rate at which the user returns to it after such a signal.
)
_SIGNALLED = FEATURE_NAMES.index("signalled")
_ANSWERED = FEATURE_NAMES.index("answered")
_ANSWERED_IN_TIME = FEATURE_NAMES.index("answered_in_time")
_AFTER_SIGNAL = FEATURE_NAMES.index("after_signal")
_AFTER_SIGNAL_AND_ITEM = FEATURE_NAMES.index("after_signal_and_item")
_AFTER_SIGNAL_AND_PAUSE = FEATURE_NAMES.index("after_signal_and_pause")
_RETURNS_AFTER_SIGNAL = FEATURE_NAMES.index("returns_after_signal")
_NEXT_ITEM_FEATURE_COUNT = _AFTER_SIGNAL_AND_PAUSE - _AFTER_SIGNAL + 1

_PENDING_SIGNAL_GROUP = ExplanationGroup("named by a signal")
_LATEST_SIGNAL_GROUP = ExplanationGroup("usual after the latest signal", BASE_RATE_FEATURE)

# The types in the context keys of pending signals.
_AGE_CONTEXT = 1
_ITEM_CONTEXT = 2
# Outcome counts have one of these in place of an item id.
_OPENED = 1
_NOT_OPENED = 2

_SHARED_SCOPE = get_args(Scope).index("shared")
_SHARED_ROW = 0
_MAX_PENDING_SIGNALS = 12
_PENDING_TIMEOUT_SECONDS = 86400.0
_AGE_BUCKET_COUNT = 8
_HASH_MULTIPLIER = 31
_PRIOR_WEIGHT_EVENTS = 3.0
_PRIOR_OPEN_RATE = 0.1
_PRIOR_RETURN_RATE = 0.2
_NEXT_ITEM_SMOOTHING_EVENTS = 4

_PENDING_SIGNAL_DTYPE = stored_record(
    timestamp=("time", "f8"),
    name_hash=("name", "u4"),
    item_key=("item", "u4"),
    has_outcome=("is_tried", "?"),  # An event for another item has followed the signal.
)
_USER_DTYPE = stored_record(
    name_hash=("name", "u4"),  # Of the latest signal, or 0 if there has been none since the latest event.
    latest_item_key=("item", "u4"),  # Of the latest event.
    idle_bucket=("pause", "u4"),  # The idle time before the latest signal.
    has_signals=("has_had", "?"),
)


class _SignalState(NamedTuple):
    users: Annotated[Records, Stored("latest"), USER]
    pending_signals: Annotated[RaggedArray, Stored("unopened"), USER]  # oldest first, with item keys rather than ids
    next_item_counts: Annotated[RaggedArray, Stored("followers"), USER]
    outcome_counts: Annotated[RaggedArray, Stored("rates"), USER]
    shared_outcome_counts: Annotated[RaggedArray, Stored("common_rates"), OWNER]


@inline
def _compute_age_key(signal: Record, timestamp: float) -> int:
    """Return the context key for the name of the pending `signal` and its age at `timestamp`."""
    age_bucket = min(int(np.log2(1 + abs(timestamp - signal.timestamp) / 8) / 2), _AGE_BUCKET_COUNT - 1)
    return compute_context_key(_AGE_CONTEXT, signal.name_hash * _AGE_BUCKET_COUNT + age_bucket)


@inline
def _compute_item_key(signal: Record) -> int:
    """Return the context key for the name and the item of the pending `signal`."""
    return compute_context_key(_ITEM_CONTEXT, signal.name_hash + _HASH_MULTIPLIER * signal.item_key)


@inline
def _compute_latest_signal_key(user: Record, feature: int) -> int:
    """Return the context key of `feature` for the latest signal of `user`."""
    if feature == _AFTER_SIGNAL:
        condition = np.uint32(0)
    elif feature == _AFTER_SIGNAL_AND_ITEM:
        condition = user.latest_item_key
    else:
        condition = user.idle_bucket
    return compute_context_key(feature, user.name_hash + _HASH_MULTIPLIER * condition)


@inline
def _estimate_open_rate(outcome_counts: RaggedArray, row_index: int, context_key: int, prior_rate: float) -> float:
    """Return the fraction of _OPENED outcomes for `context_key`, smoothed toward `prior_rate`."""
    entries = row_view(outcome_counts, row_index)
    opened_count = _PRIOR_WEIGHT_EVENTS * prior_rate
    total_count = _PRIOR_WEIGHT_EVENTS
    start, entry_count = find_context_range(entries, context_key)
    for entry in slice_view(entries, start, entry_count):
        if entry.key & ITEM_MASK == _OPENED:
            opened_count += entry.count
        total_count += entry.count
    return opened_count / total_count


@inline
def _record_signal(state: _SignalState, model_input: ModelInput) -> None:
    """Make `model_input` the latest signal and, if it names an item, a pending signal."""
    user_index = model_input.user_index
    name_hash = model_input.signal_name_hash
    item_key = model_input.signal_item_key
    user = state.users[user_index]
    user.name_hash = name_hash
    user.idle_bucket = int(np.log2(1 + model_input.idle_seconds / 20) / 2)
    user.has_signals = True
    for index in range(len(row_view(state.pending_signals, user_index)) - 1, -1, -1):
        signals = row_view(state.pending_signals, user_index)
        is_evicted = index == 0 and len(signals) >= _MAX_PENDING_SIGNALS and item_key != 0
        is_replaced = signals[index].name_hash == name_hash and signals[index].item_key == item_key
        is_expired = abs(model_input.timestamp - signals[index].timestamp) > _PENDING_TIMEOUT_SECONDS
        if is_evicted or is_replaced or is_expired:
            remove_value(state.pending_signals, user_index, index)
    if item_key:
        resize_row(state.pending_signals, user_index, len(row_view(state.pending_signals, user_index)) + 1)
        signal = row_view(state.pending_signals, user_index)[-1]
        signal.timestamp = model_input.timestamp
        signal.name_hash = name_hash
        signal.item_key = item_key


@inline
def _learn_pending_signals(state: _SignalState, options: Record, model_input: ModelInput, item_key: int) -> None:
    """Count for each pending signal whether the event, whose item has `item_key`, opened the signal's item."""
    user_index = model_input.user_index
    updates_shared_counts = options.scope == _SHARED_SCOPE and model_input.is_within_rate_limit
    for signal in row_view(state.pending_signals, user_index):
        outcome = _OPENED if signal.item_key == item_key else _NOT_OPENED
        age_key = _compute_age_key(signal, model_input.timestamp)
        increment_context_count(state.outcome_counts, user_index, age_key, outcome)
        if updates_shared_counts:
            increment_context_count(state.shared_outcome_counts, _SHARED_ROW, age_key, outcome)
        if not signal.has_outcome:
            increment_context_count(state.outcome_counts, user_index, _compute_item_key(signal), outcome)
        signal.has_outcome = True


@inline
def _learn_latest_signal(state: _SignalState, model_input: ModelInput, item_key: int) -> None:
    """Count the event, whose item has `item_key`, as the successor of the user's latest signal."""
    user_index = model_input.user_index
    user = state.users[user_index]
    for feature in range(_AFTER_SIGNAL, _AFTER_SIGNAL + _NEXT_ITEM_FEATURE_COUNT):
        context_key = _compute_latest_signal_key(user, feature)
        increment_context_count(state.next_item_counts, user_index, context_key, model_input.item_id)
    outcome = _OPENED if user.latest_item_key == item_key else _NOT_OPENED
    context_key = _compute_latest_signal_key(user, _RETURNS_AFTER_SIGNAL)
    increment_context_count(state.outcome_counts, user_index, context_key, outcome)


@inline
def _record_event(state: _SignalState, options: Record, model_input: ModelInput, item_key: int) -> None:
    """Learn from an event or a merged repeat whose item has `item_key`, and remove that item's pending signals."""
    user_index = model_input.user_index
    user = state.users[user_index]
    if model_input.should_learn:
        _learn_pending_signals(state, options, model_input, item_key)
    if model_input.should_learn and user.has_signals:
        if user.name_hash:
            _learn_latest_signal(state, model_input, item_key)
        for counts in state.next_item_counts, state.outcome_counts:
            decay_context_counts(counts, user_index, model_input.user_event_count, options.max_pairs)
        # An event count of 1 disables the periodic decay, so the shared counts are only limited in number.
        decay_context_counts(state.shared_outcome_counts, _SHARED_ROW, 1, options.max_pairs)
    for index in range(len(row_view(state.pending_signals, user_index)) - 1, -1, -1):
        if row_view(state.pending_signals, user_index)[index].item_key == item_key:
            remove_value(state.pending_signals, user_index, index)
    user.name_hash = 0
    user.latest_item_key = item_key


@inline
def _write_pending_signal_features(
    state: _SignalState, batch: InputBatch, input_index: int, features: np.ndarray
) -> None:
    """Write the features of the candidates that a pending signal names."""
    model_input = batch.inputs[input_index]
    user_index = model_input.user_index
    signals = row_view(state.pending_signals, user_index)
    if len(signals) == 0:
        return
    for slot in range(model_input.candidate_count):
        item_key = batch.items[get_global_item_id(batch, model_input, batch.candidates[input_index, slot])].key
        for signal in signals:
            if signal.item_key != item_key:
                continue
            age_key = _compute_age_key(signal, model_input.timestamp)
            shared_rate = _estimate_open_rate(state.shared_outcome_counts, _SHARED_ROW, age_key, _PRIOR_OPEN_RATE)
            age_rate = _estimate_open_rate(state.outcome_counts, user_index, age_key, shared_rate)
            item_rate = 0.0
            if not signal.has_outcome:
                item_rate = _estimate_open_rate(state.outcome_counts, user_index, _compute_item_key(signal), age_rate)
            age_seconds = abs(model_input.timestamp - signal.timestamp)
            features[_SIGNALLED, input_index, slot] = 0.1 / np.sqrt(1 + age_seconds * 0.1)
            features[_ANSWERED, input_index, slot] = max(features[_ANSWERED, input_index, slot], item_rate**2)
            features[_ANSWERED_IN_TIME, input_index, slot] = max(
                features[_ANSWERED_IN_TIME, input_index, slot], age_rate**2
            )


@inline
def _write_latest_signal_features(
    state: _SignalState, batch: InputBatch, input_index: int, output: FeatureOutput
) -> None:
    """Write the features that are conditioned on the latest signal, if there is one since the latest event."""
    model_input = batch.inputs[input_index]
    user = state.users[model_input.user_index]
    if not user.name_hash:
        return
    features = output.candidate_features
    return_key = _compute_latest_signal_key(user, _RETURNS_AFTER_SIGNAL)
    return_rate = _estimate_open_rate(state.outcome_counts, model_input.user_index, return_key, _PRIOR_RETURN_RATE)
    features[_RETURNS_AFTER_SIGNAL, input_index, 0] = return_rate**2  # Slot 0 has the latest item.
    entries = row_view(state.next_item_counts, model_input.user_index)
    for feature in range(_AFTER_SIGNAL, _AFTER_SIGNAL + _NEXT_ITEM_FEATURE_COUNT):
        start, entry_count = find_context_range(entries, _compute_latest_signal_key(user, feature))
        total_count = np.float32(_NEXT_ITEM_SMOOTHING_EVENTS)
        for entry in slice_view(entries, start, entry_count):
            output.score_buffer[entry.key & ITEM_MASK] = entry.count
            total_count += entry.count
        for slot in range(model_input.candidate_count):
            item_id = batch.candidates[input_index, slot]
            features[feature, input_index, slot] = output.score_buffer[item_id] / total_count
        for entry in slice_view(entries, start, entry_count):
            output.score_buffer[entry.key & ITEM_MASK] = 0


@kernel
def _extract_signal_features(
    state: _SignalState, options: Record, batch: InputBatch, output: FeatureOutput, start: int
) -> int:
    for input_index in range(start, len(batch.inputs)):
        model_input = batch.inputs[input_index]
        if not (
            has_capacity(state.pending_signals)
            and has_capacity(state.next_item_counts)
            and has_capacity(state.outcome_counts)
            and has_capacity(state.shared_outcome_counts)
        ):
            return input_index
        if model_input.signal_name_hash and model_input.user_index:
            _record_signal(state, model_input)
        elif model_input.role == ROLE_EVENT or model_input.role == ROLE_MERGED_REPEAT:
            _record_event(state, options, model_input, batch.items[model_input.global_item_id].key)
        if model_input.has_signals and (model_input.should_rank or model_input.uses_cached_features):
            for feature in range(len(FEATURE_NAMES)):
                fill_zeros(output.candidate_features[feature, input_index])
            _write_pending_signal_features(state, batch, input_index, output.candidate_features)
            _write_latest_signal_features(state, batch, input_index, output)
    return len(batch.inputs)


@dataclasses.dataclass
class SignalFeatures(FeatureExtractor):
    """Computes FEATURE_NAMES for each of the user's items, from the pending signals and the latest signal.

    The open rate of a signal is the fraction of subsequent events that opened the signal's item:

        (opened_count + 3 * prior_rate) / (total_count + 3)

    The rate over all users is the prior of a user's rate by signal age, which is the prior of their rate by item.

    Parameters
    ----------
    scope
        In `shared` scope, the open rates of all users are the prior of each user's rates.
    max_pairs
        The maximum number of entries in each table of counts, per user and shared. The rarest names are dropped.
    """

    scope: Scope = "shared"
    max_pairs: Count = 2048

    kind = "Cues"
    kernel = _extract_signal_features
    limit_options = ("max_pairs",)
    requires_signals = True

    @property
    def feature_names(self) -> tuple[str, ...]:
        return FEATURE_NAMES

    @property
    def explanation_groups(self) -> Mapping[str, ExplanationGroup]:
        pending_signal_groups = dict.fromkeys(FEATURE_NAMES[:_AFTER_SIGNAL], _PENDING_SIGNAL_GROUP)
        return pending_signal_groups | dict.fromkeys(FEATURE_NAMES[_AFTER_SIGNAL:], _LATEST_SIGNAL_GROUP)

    @property
    def id_space(self) -> Scope:
        return "user"

    def create_state(self) -> _SignalState:
        return _SignalState(
            users=np.zeros(1, _USER_DTYPE),
            pending_signals=RaggedArray.create(_PENDING_SIGNAL_DTYPE),
            next_item_counts=create_context_counts(_NEXT_ITEM_FEATURE_COUNT),
            outcome_counts=create_context_counts(2 * _MAX_PENDING_SIGNALS + 1),
            shared_outcome_counts=create_context_counts(_MAX_PENDING_SIGNALS),
        )

    def remap_item_ids(self, remapping: ItemIdRemapping) -> None:
        remap_context_counts(self.state.next_item_counts, remapping)
