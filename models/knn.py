"""SKNN, STAN and VSTAN: nearest-neighbour models that rank the items of the past sessions most like the current one.

In the formulas, c is the context (the current session, newest item first) and s is a past session.
"""

import dataclasses
import secrets
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

import numpy as np
from msgspec import Meta

from .base import NO_DECAY, Count, Model, NonNegative, Positive
from .core.batch import MAX_HISTORY, InputBatch, ItemIdRemapping, ModelInput, remap_item_keys
from .core.dtypes import Record, Records, define_record
from .core.intrinsics import row_view, slice_view
from .core.jit import inline, kernel
from .core.ragged_array import has_capacity
from .core.simd import VECTOR_WIDTH, exp2, load, sqrt, store
from .core.stored_names import SCRATCH, Stored
from .core.top_k import MIN_SCORE, ModelOutput, add_score, write_ranking
from .explanation_groups import SEQUENCE_GROUPS_BY_SCOPE, ExplanationGroup
from .remind import LastUses, add_recency_scores, create_last_uses, record_use, rescale_scores
from .search_space import SearchRange, SearchSpace
from .session_index import (
    MAX_ENTRIES_PER_INPUT,
    SessionIndex,
    append_entry,
    get_last_serial,
    get_latest_session_length,
    get_oldest_serial,
    index_has_capacity,
    prefetch_chains,
    remap_index_item_ids,
)

_JACCARD_SIMILARITY = 1  # A kernel reads the option `similarity` as the position of its value in the Literal.
_SECONDS_PER_DAY = 86400
_LOG2_E = 1 / np.log(2)
_MIN_DECAY = 1e-15  # A lower factor is set to 0.

# The rows of `scratch_decays`, named after the options lambda_spw, lambda_inh and lambda_ipw.
_SPW_DECAY = 0
_INH_DECAY = 1
_IPW_DECAY = 2

# The rows of `scratch_match_values`.
_SCORE = 0  # the value by which matches are selected
_SQUARED_DENOMINATOR = 1
_LOG2_AGE_DECAY = 2

_MATCH_DTYPE = define_record(
    first_serial="i8",  # identifies s in the index
    overlap="f4",  # the sum of the weights of the items that s shares with c
    anchor_position="u1",  # in s
    context_offset="u1",  # the position in c of the newest shared item
)


class _KnnState(NamedTuple):
    index: Annotated[SessionIndex, Stored("index")]  # pyright: ignore[reportIncompatibleMethodOverride]
    last_uses: Annotated[LastUses, Stored("last_uses")]  # only with Remind
    scratch_matches: Annotated[Records, SCRATCH]  # the sessions that share an item with c
    scratch_match_numbers: Annotated[np.ndarray, SCRATCH]  # [ring position]: 1 + the index of the session's match, or 0
    scratch_match_values: Annotated[np.ndarray, SCRATCH]  # [3, match]
    scratch_decays: Annotated[np.ndarray, SCRATCH]  # [3, distance]: exp(-distance / lambda)


@inline
def _learn_event(index: SessionIndex, options: Record, model_input: ModelInput, history: np.ndarray) -> None:
    """Append the event to the user's latest indexed session, or start a new one."""
    cursor = index.cursors[model_input.user_index]
    if model_input.is_discontinuous:
        # The user's latest entry is not this event's predecessor, so a new session starts with the predecessor.
        has_unindexed_predecessor = model_input.history_length > 1 and history[1] != 0
        indexed_length = 1 if has_unindexed_predecessor else 0
        is_new_session = model_input.session_length == 1
    else:
        has_unindexed_predecessor = False
        indexed_length = get_latest_session_length(index, model_input, options.capacity)
        is_new_session = cursor.session_index != model_input.session_index
    is_session_start = (
        indexed_length == 0 or indexed_length >= options.max_length or (options.within_session and is_new_session)
    )
    # With `forward`, the event also ends the previous session, whose last item would otherwise have no successor.
    should_end_previous = is_session_start and options.forward and indexed_length > 0
    should_index_predecessor = has_unindexed_predecessor and (should_end_previous or not is_session_start)

    # The three possible entries are the predecessor, the end of the previous session, and the event itself.
    # A loop rather than three calls, so that `append_entry` is inlined and compiled only once.
    should_append = (should_index_predecessor, should_end_previous, True)
    item_ids = (history[1], history[0], history[0])
    starts_session = (True, False, is_session_start)
    for number in range(MAX_ENTRIES_PER_INPUT):
        if should_append[number]:
            is_searchable = number != 1
            append_entry(index, model_input, item_ids[number], starts_session[number], is_searchable, options.capacity)
    cursor.session_index = model_input.session_index


@inline
def _is_newest_occurrence(context: np.ndarray, offset: int) -> bool:
    """Return whether `context[offset]` is an item that does not occur at a lower offset."""
    for newer_offset in range(offset):
        if context[newer_offset] == context[offset]:
            return False
    return context[offset] != 0


@inline
def _find_matches(state: _KnnState, options: Record, model_input: ModelInput, context: np.ndarray) -> tuple[int, float]:
    """Collect the newest `sample_size` sessions of each item of c. Return their number and the squared norm of c."""
    index = state.index
    matches = state.scratch_matches
    match_numbers = state.scratch_match_numbers
    entries = row_view(index.entries, model_input.model_row)
    items = row_view(index.items, model_input.model_row)
    mask = options.capacity - 1
    oldest_serial = get_oldest_serial(index, model_input.model_row, options.capacity)
    cursor = index.cursors[model_input.user_index]
    should_skip_current = cursor.session_index == model_input.session_index and not options.forward
    skipped_first_serial = cursor.first_serial if should_skip_current else 0

    match_count = 0
    squared_norm = 0.0
    for context_offset in range(len(context)):
        if not _is_newest_occurrence(context, context_offset):
            continue
        item_id = context[context_offset]
        item_weight = state.scratch_decays[_SPW_DECAY, context_offset]
        squared_norm += item_weight * item_weight
        serial = items[item_id].newest_serial if item_id < len(items) else 0
        remaining_count = options.sample_size
        while serial >= oldest_serial and remaining_count:
            entry = entries[serial & mask]
            first_serial = serial + min(entry.boundary_offset, 0)
            serial = serial - entry.same_item_offset if entry.same_item_offset else 0
            if entry.is_superseded or first_serial < oldest_serial or first_serial == skipped_first_serial:
                continue
            remaining_count -= 1
            if not match_numbers[first_serial & mask]:
                match = matches[match_count]
                match.first_serial = first_serial
                match.overlap = 0
                match.anchor_position = entry.position
                match.context_offset = context_offset
                match_count += 1
                match_numbers[first_serial & mask] = match_count
            match = matches[match_numbers[first_serial & mask] - 1]
            match.overlap += item_weight
            if not options.forward:
                match.anchor_position = max(match.anchor_position, entry.position)
    for match in slice_view(matches, 0, match_count):
        match_numbers[match.first_serial & mask] = 0
    return match_count, squared_norm


@inline
def _count_at_least(values: np.ndarray, threshold: int) -> int:
    # All arithmetic is in int32, so that the loop is vectorised at full width.
    count = np.int32(0)
    for position in range(len(values)):
        count = np.int32(count + np.int32(values[position] >= np.int32(threshold)))
    return int(count)


@inline
def _select_best_matches(state: _KnnState, match_count: int, limit: int) -> int:
    """Keep the `limit` matches with the highest `_SCORE`, in order, and return their number. Earlier ones win ties."""
    if match_count <= limit:
        return match_count
    matches = state.scratch_matches
    scores = slice_view(state.scratch_match_values[_SCORE], 0, match_count)
    # Non-negative floats are ordered like their bit patterns, so the threshold can be found one bit at a time.
    score_bits = scores.view(np.int32)
    threshold = 0
    for bit in range(30, -1, -1):
        passing_count = _count_at_least(score_bits, threshold | 1 << bit)
        threshold |= (passing_count >= limit) << bit
        if passing_count == limit:
            break

    retained_count = 0
    remaining_tie_count = limit - _count_at_least(score_bits, threshold + 1)
    for position in range(match_count):  # Branchless, because the comparisons are unpredictable.
        is_tie = score_bits[position] == threshold
        is_retained = (score_bits[position] > threshold) | (is_tie & (remaining_tie_count > 0))
        matches[retained_count] = matches[position]
        scores[retained_count] = scores[position]
        retained_count += is_retained
        remaining_tie_count -= is_tie
    return retained_count


@inline
def _sample_newest_matches(state: _KnnState, options: Record, model_input: ModelInput, match_count: int) -> int:
    """Keep the `sample_size` matches whose sessions ended last, and return their number."""
    if match_count <= options.sample_size:
        return match_count
    entries = row_view(state.index.entries, model_input.model_row)
    oldest_serial = get_oldest_serial(state.index, model_input.model_row, options.capacity)
    for position in range(match_count):
        last_serial = get_last_serial(entries, state.scratch_matches[position].first_serial, options.capacity - 1)
        state.scratch_match_values[_SCORE, position] = last_serial - oldest_serial
    return _select_best_matches(state, match_count, options.sample_size)


@inline
def _compute_similarities(
    state: _KnnState, options: Record, model_input: ModelInput, match_count: int, squared_norm: float
) -> None:
    """Set the `_SCORE` of each match to sim(c, s), including Boost."""
    entries = row_view(state.index.entries, model_input.model_row)
    newest_serial = state.index.totals[model_input.model_row].newest_serial
    values = state.scratch_match_values
    mask = options.capacity - 1
    log2_decay_per_second = _LOG2_E / (_SECONDS_PER_DAY * options.lambda_snh)
    log2_decay_per_event = 1 / options.half_life
    for position in range(match_count):
        match = state.scratch_matches[position]
        session = entries[match.first_serial & mask]
        overlap = match.overlap * np.float32(1 + options.boost * (session.user_key == model_input.user_key))
        if options.similarity == _JACCARD_SIMILARITY:
            values[_SCORE, position] = overlap / (session.distinct_item_count + squared_norm - match.overlap)
            values[_SQUARED_DENOMINATOR, position] = 1
        else:
            values[_SCORE, position] = overlap
            values[_SQUARED_DENOMINATOR, position] = session.distinct_item_count * squared_norm
        age_seconds = max(model_input.timestamp - session.last_timestamp, 0.0)
        age_events = newest_serial - match.first_serial - session.boundary_offset
        values[_LOG2_AGE_DECAY, position] = -age_seconds * log2_decay_per_second - age_events * log2_decay_per_event
    for start in range(0, match_count, VECTOR_WIDTH):
        similarities = load(values, (_SCORE, start)) / sqrt(load(values, (_SQUARED_DENOMINATOR, start)))
        store(values, (_SCORE, start), similarities * exp2(load(values, (_LOG2_AGE_DECAY, start))))


@inline
def _score_neighbour_items(
    state: _KnnState, options: Record, model_input: ModelInput, neighbour_count: int, output: ModelOutput
) -> int:
    """Score the items of the first `neighbour_count` matches, and return the number of scored items.

    Each adds sim(c, s) * exp(-context_offset / lambda_ipw) * exp(-|position - anchor| / lambda_inh).
    """
    entries = row_view(state.index.entries, model_input.model_row)
    mask = options.capacity - 1
    decays = state.scratch_decays
    scored_count = 0
    for match_index in range(neighbour_count):
        match = state.scratch_matches[match_index]
        session_weight = state.scratch_match_values[_SCORE, match_index] * decays[_IPW_DECAY, match.context_offset]
        anchor_position = np.int64(match.anchor_position)
        stop_position = anchor_position if options.forward else 0
        serial = get_last_serial(entries, match.first_serial, mask)
        for position in range(entries[serial & mask].position, stop_position, -1):
            entry = entries[serial & mask]
            serial -= entry.previous_offset
            if entry.item_id and (options.forward or not entry.is_superseded):
                score = session_weight * decays[_INH_DECAY, abs(position - anchor_position)]
                scored_count = add_score(output, scored_count, entry.item_id, score)
    return scored_count


@inline
def _apply_idf(
    index: SessionIndex, options: Record, model_input: ModelInput, output: ModelOutput, scored_count: int
) -> None:
    """Multiply each score by 1 + lambda_idf * ln(past sessions / the item's events)."""
    items = row_view(index.items, model_input.model_row)
    session_count = index.totals[model_input.model_row].session_count
    if index.cursors[model_input.user_index].session_index == model_input.session_index:
        session_count -= 1
    for item_id in slice_view(output.scored_items, 0, scored_count):
        idf = np.log(max(session_count, 1) / items[item_id].event_count)
        output.score_buffer[item_id] = max(output.score_buffer[item_id] * (1 + options.lambda_idf * idf), MIN_SCORE)


@inline
def _compute_session_similarity(
    state: _KnnState, options: Record, model_input: ModelInput, context: np.ndarray, first_serial: int
) -> float:
    """Return sim(c, s) for the session at `first_serial`, without the factors that are the same for every session."""
    entries = row_view(state.index.entries, model_input.model_row)
    mask = options.capacity - 1
    session = entries[first_serial & mask]
    overlap = 0.0
    serial = get_last_serial(entries, first_serial, mask)
    for _ in range(entries[serial & mask].position):
        entry = entries[serial & mask]
        serial -= entry.previous_offset
        if entry.item_id and not entry.is_superseded:
            for context_offset in range(len(context)):
                if context[context_offset] == entry.item_id:
                    overlap += state.scratch_decays[_SPW_DECAY, context_offset]
                    break
    age_days = max(model_input.timestamp - session.last_timestamp, 0.0) / _SECONDS_PER_DAY
    return overlap / np.sqrt(np.float64(session.distinct_item_count)) * np.exp(-age_days / options.lambda_snh)


@inline
def _add_user_session_scores(
    state: _KnnState,
    options: Record,
    model_input: ModelInput,
    context: np.ndarray,
    output: ModelOutput,
    scored_count: int,
) -> int:
    """Add Remind's remind_similarity * SSim(i) / max(SSim), and return the new `scored_count`.

    SSim(i) is the sum of sim(c, s) over the occurrences of i in the user's last `remind_sessions` sessions.
    """
    entries = row_view(state.index.entries, model_input.model_row)
    mask = options.capacity - 1
    cursor = state.index.cursors[model_input.user_index]
    oldest_serial = get_oldest_serial(state.index, model_input.model_row, options.capacity)
    # The matches are no longer needed, so their buffers hold the items: an item's id is in the `first_serial` field.
    item_slots = state.scratch_matches
    similarity_sums = state.scratch_match_values[_SCORE]
    item_count = 0
    max_sum = 0.0
    first_serial = cursor.first_serial
    remaining_session_count = options.remind_sessions
    while first_serial >= oldest_serial and remaining_session_count:
        is_current_session = first_serial == cursor.first_serial and cursor.session_index == model_input.session_index
        if not is_current_session:
            remaining_session_count -= 1
            similarity = _compute_session_similarity(state, options, model_input, context, first_serial)
            serial = get_last_serial(entries, first_serial, mask)
            for _ in range(entries[serial & mask].position):
                entry = entries[serial & mask]
                serial -= entry.previous_offset
                slot = 0
                while slot < item_count and item_slots[slot].first_serial != entry.item_id:
                    slot += 1
                if slot == item_count:
                    item_slots[slot].first_serial = entry.item_id
                    similarity_sums[slot] = 0
                    item_count += 1
                if entry.item_id:
                    similarity_sums[slot] += similarity
                max_sum = max(max_sum, similarity_sums[slot])
        previous_offset = entries[first_serial & mask].previous_offset
        first_serial = first_serial - previous_offset if previous_offset else 0

    for slot in range(item_count):
        if similarity_sums[slot]:
            score = options.remind_similarity * similarity_sums[slot] / max_sum
            scored_count = add_score(output, scored_count, item_slots[slot].first_serial, score)
    return scored_count


@inline
def _score_items(
    state: _KnnState, options: Record, model_input: ModelInput, history: np.ndarray, output: ModelOutput
) -> int:
    """Score the items of the k nearest sessions, apply the extensions, and return the number of scored items."""
    session_length = model_input.session_length if options.within_session else 0
    context_length = max(min(session_length, options.max_length), options.extend)
    context = slice_view(history, 0, min(context_length, model_input.history_length))

    match_count, squared_norm = _find_matches(state, options, model_input, context)
    match_count = _sample_newest_matches(state, options, model_input, match_count)
    _compute_similarities(state, options, model_input, match_count, squared_norm)
    neighbour_count = _select_best_matches(state, match_count, options.k)
    scored_count = _score_neighbour_items(state, options, model_input, neighbour_count, output)

    if options.lambda_idf:
        _apply_idf(state.index, options, model_input, output, scored_count)
    if options.remind_recency or options.remind_similarity:
        rescale_scores(output, scored_count, options.remind_base)
        scored_count = add_recency_scores(state.last_uses, model_input, options.remind_recency, output, scored_count)
        scored_count = _add_user_session_scores(state, options, model_input, context, output, scored_count)
    return scored_count


@kernel
def _process_batch(state: _KnnState, options: Record, batch: InputBatch, output: ModelOutput, start: int) -> int:
    for input_index in range(start, len(batch.inputs)):
        model_input = batch.inputs[input_index]
        history = batch.history[input_index]
        if not (index_has_capacity(state.index, model_input) and has_capacity(state.last_uses)):
            return input_index
        prefetch_chains(state.index, batch, input_index, options.sample_size, options.capacity)
        if model_input.should_learn:
            _learn_event(state.index, options, model_input, history)
            if options.remind_recency:
                record_use(state.last_uses, model_input)
        if model_input.should_rank:
            write_ranking(batch, input_index, output, _score_items(state, options, model_input, history, output))
    return len(batch.inputs)


@dataclasses.dataclass
class STAN(Model):
    """Ranks the items of the past sessions most like the current one, favouring those near where the two match.

    An item of the current session c that is n events old has the weight a = exp(-n / lambda_spw). For a past session s,

        sim(c, s) = (sum of a over the shared items) / (norm of a * sqrt(distinct items of s))
                    * exp(-age in days / lambda_snh) * 2 ** (-age in events / half_life)
        score(i) = sum over the k most similar s of sim(c, s) * exp(-|position of i - anchor| / lambda_inh)

    Parameters
    ----------
    k, sample_size
        The neighbours are the `k` most similar of the `sample_size` newest sessions that share an item with c.
    capacity
        The number of events in the index, per user or per partition. It must be a power of two.
    within_session, max_length
        The index splits a user's events at session boundaries if `within_session`, and after `max_length` events.
    forward
        If true, the anchor is the shared item that is newest in c, and only the items after it are scored. If false,
        as published, the anchor is the shared item that is last in s, and the items on both sides are scored.
    similarity
        `cosine` is the formula above. `jaccard` divides by the weighted size of the union of c and s instead.
    lambda_spw, lambda_inh, lambda_ipw
        Decay constants in positions: of the older items of c, of the items far from the anchor, and of the sessions
        that share only older items of c. `inf` disables a decay.
    lambda_snh, half_life
        The decay of old sessions, in days and in events.
    lambda_idf
        An item's score is multiplied by 1 + `lambda_idf` * ln(sessions / events of the item).
    extend
        Extend: c is filled up to this length from the user's earlier sessions.
    boost
        Boost: the similarity of the user's own sessions is multiplied by 1 + `boost`.
    remind_recency, remind_similarity, remind_base, remind_sessions
        Remind: the weights of how recently the user used an item, of the similarity of those of the user's last
        `remind_sessions` sessions that contain it, and of the neighbours' score.

    References
    ----------
    Garg and others, 2019: Sequence and Time Aware Neighborhood for Session-based Recommendations.
    """

    k: Count = 48
    sample_size: Annotated[int, Meta(ge=1, le=100_000)] = 48
    capacity: Annotated[int, Meta(ge=4, le=2**24)] = 2048
    within_session: bool = True
    max_length: Annotated[int, Meta(ge=2, le=MAX_HISTORY)] = 3
    forward: bool = True
    similarity: Literal["cosine", "jaccard"] = "cosine"
    lambda_spw: Positive = 2.0
    lambda_inh: Positive = 1.0
    lambda_ipw: Positive = NO_DECAY
    lambda_snh: Positive = NO_DECAY
    half_life: Positive = 500.0
    lambda_idf: NonNegative = 0.0
    extend: Annotated[int, Meta(ge=0, le=MAX_HISTORY)] = 3
    boost: NonNegative = 0.0
    remind_recency: NonNegative = 0.0
    remind_similarity: NonNegative = 0.0
    remind_base: Positive = 1.0
    remind_sessions: Annotated[int, Meta(ge=1, le=32)] = 6

    kind = "STAN"
    description = "What came in similar past sessions, with more weight on recent items and sessions."
    kernel = _process_batch
    shape_options = ("capacity", "max_length")
    shared_defaults: ClassVar[dict[str, Any]] = {
        "capacity": 2**18,
        "half_life": 200_000.0,
        "extend": 2,
        "max_length": 2,
        "sample_size": 64,
        "k": 64,
        "boost": 2.0,
    }

    def __post_init__(self) -> None:
        if self.capacity.bit_count() != 1:
            raise ValueError(f"capacity must be a power of two, got {self.capacity}")
        super().__post_init__()
        # A user's stored cursor is valid only in the shared index with this id.
        self._index_id = secrets.token_hex(8)

    @property
    def history_length(self) -> int:
        return max(self.max_length if self.within_session else 0, self.extend, 2)

    @property
    def dependency_versions(self) -> dict[str, str]:
        return {"index/cursors": self._index_id} if self.scope == "shared" else {}

    @property
    def metadata(self) -> dict[str, Any]:
        return {"index": self._index_id}

    @property
    def explanation_group(self) -> ExplanationGroup:
        return SEQUENCE_GROUPS_BY_SCOPE[self.scope]

    def get_search_space(self, *, is_frozen: bool) -> SearchSpace:
        search_space: SearchSpace = {
            "k": SearchRange(16, 1500),
            "sample_size": SearchRange(32, 500 if self.forward else 10_000),
        }
        if self.forward:
            search_space["max_length"] = SearchRange(2, 12)
            search_space["half_life"] = SearchRange(100.0, 1e6)
        search_space |= self._get_weighting_search_space()
        if self.extend:
            search_space["extend"] = SearchRange(1, 6 if self.forward else 25)
        return search_space

    def _get_weighting_search_space(self) -> SearchSpace:
        """Return the search space of the `lambda_` options that this class uses."""
        search_space: SearchSpace = {"lambda_spw": SearchRange(0.4, 8.0), "lambda_inh": SearchRange(0.2, 8.0)}
        if not self.forward:
            search_space["lambda_snh"] = SearchRange(2.5, 100.0)
        return search_space

    def create_state(self) -> _KnnState:
        decay_constants = np.array([[self.lambda_spw], [self.lambda_inh], [self.lambda_ipw]])
        decays = np.exp(-np.arange(MAX_HISTORY + 2) / decay_constants)
        max_match_count = max(self.sample_size * self.history_length, self.remind_sessions * (self.max_length + 1))
        buffer_size = min(max_match_count, self.capacity) + VECTOR_WIDTH  # The last vector may pass the last match.
        return _KnnState(
            index=SessionIndex.create_empty(),
            last_uses=create_last_uses(),
            scratch_matches=np.zeros(buffer_size, _MATCH_DTYPE),
            scratch_match_numbers=np.zeros(self.capacity, np.int32),
            scratch_match_values=np.ones((3, buffer_size), np.float32),
            scratch_decays=np.where(decays > _MIN_DECAY, decays, 0).astype(np.float32),
        )

    def restore_state(self, state: _KnnState, metadata: dict[str, Any]) -> None:
        self.state = state
        self._index_id = metadata.get("index", self._index_id)

    def erase_users(self, user_keys: np.ndarray) -> None:
        if self.scope == "shared":
            self.state.index.erase_users(user_keys, self.capacity)

    def remap_item_ids(self, remapping: ItemIdRemapping) -> None:
        remap_index_item_ids(self.state.index, remapping, self.capacity)
        if self.scope == "user":
            remap_item_keys(self.state.last_uses, remapping)


@dataclasses.dataclass
class VSTAN(STAN):
    """STAN, with less weight on the sessions that share only older items of the current one.

    A neighbour's contribution is multiplied by exp(-n / lambda_ipw), where its newest shared item is n events old.
    The parameters are those of `STAN`.
    """

    lambda_ipw: Positive = 1.02

    kind = "VSTAN"
    description = "STAN, with more weight on rare items."

    def _get_weighting_search_space(self) -> SearchSpace:
        return super()._get_weighting_search_space() | {"lambda_ipw": SearchRange(0.2, 8.0), "lambda_idf": [0, 1, 2, 5]}


@dataclasses.dataclass
class SKNN(STAN):
    """Session-based k-nearest neighbours: ranks the items of the most similar sessions, ignoring their positions.

    This is `STAN` with the Jaccard similarity and no decay by position, and it has the same parameters:

        score(i) = sum of sim(c, s) over the k most similar sessions s that contain i

    References
    ----------
    Ludewig and Jannach, 2018: Evaluation of Session-based Recommendation Algorithms.
    """

    similarity: Literal["cosine", "jaccard"] = "jaccard"
    lambda_spw: Positive = NO_DECAY
    lambda_inh: Positive = NO_DECAY

    kind = "SKNN"
    description = "What came in the most similar past sessions."

    def _get_weighting_search_space(self) -> SearchSpace:
        return {}
