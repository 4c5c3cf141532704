"""WIME: a user's items as weighted nodes in a space of time and location, which drift, decay and are pruned.

Nodes are stored in blocks of VECTOR_WIDTH, one node per SIMD lane. An unused lane has item id 0.
"""

import dataclasses
import functools
from typing import Annotated, Any, Literal, NamedTuple

import jellyfish
import numpy as np
from msgspec import Meta

from .base import Count, Fraction, Model, NonNegative, Positive
from .core.batch import MAX_HISTORY, InputBatch, ItemIdRemapping, ModelInput
from .core.dtypes import Record, Records, stored_record
from .core.intrinsics import copy_values, fill_zeros, row_view
from .core.jit import inline, kernel
from .core.prefetching import prefetch_next_user
from .core.ragged_array import RaggedArray, has_capacity, resize_row
from .core.simd import VECTOR_WIDTH, Vector, count_bits, find_lowest_bit, get_zero_mask, load, load_bytes, sqrt, store
from .core.state_schema import USER
from .core.stored_names import SCRATCH, Stored
from .core.top_k import ModelOutput, add_score, write_ranking
from .explanation_groups import BASE_RATE_FEATURE, ExplanationGroup
from .search_space import DECAY_CHOICES, SearchRange, SearchSpace

SECONDS_PER_DAY = 86400.0
SECONDS_PER_WEEK = 604800.0
MIN_DISTANCE = 1e-6
"""The lower bound on the distance d in the ratio weight / d."""

_WEEK_OFFSET_SECONDS = 4 * SECONDS_PER_DAY  # The epoch is a Thursday, and the week's circle starts on Sunday.
_DIMENSION_COUNT = 6
_MIN_DECAY_FACTOR = 1e-20
_MIN_WEIGHT = 1e-12  # A lower weight is set to 0, to avoid subnormal floats.
_ALL_LANES_MASK = 2**VECTOR_WIDTH - 1
_EVICTED_ITEM_ID = 255  # In a stored sequence, an item that has been evicted. It matches no item.
# The default kernel compares a node's sequences as two uint8 vectors: their first items and their second items.
_MAX_SEQUENCE_LENGTH = 2
_MAX_SEQUENCE_COUNT = 32

_BLOCK_DTYPE = stored_record(
    position=("position", "f4", (_DIMENSION_COUNT, VECTOR_WIDTH)),
    decayed_weight=("decayed", "f4", VECTOR_WIDTH),  # v, at the time of the user's latest event
    weight=("weight", "f4", VECTOR_WIDTH),  # w, at the time of the node's latest event
    item_id=("item", "f4", VECTOR_WIDTH),  # a float, so that it has the same lanes as the other fields
    serial=("born", "i4", VECTOR_WIDTH),  # the order in which the user's nodes were created
    sequence_count=("stored", "u1", VECTOR_WIDTH),
    next_sequence_slot=("next_sequence", "u1", VECTOR_WIDTH),
)
_USER_DTYPE = stored_record(
    last_timestamp=("time", "f8"),
    node_count=("nodes", "i4"),
    created_node_count=("created", "i4"),
)


class WimeState(NamedTuple):
    """The nodes of every user, and scratch space for the context of one input."""

    blocks: Annotated[RaggedArray, Stored("blocks"), USER]
    # One record per node, with the first item of each of its sequences, then the second item of each, and so on.
    sequences: Annotated[RaggedArray, Stored("sequences"), USER]
    users: Annotated[Records, Stored("heads"), USER]
    scratch_position: Annotated[np.ndarray, SCRATCH]
    scratch_sequence: Annotated[np.ndarray, SCRATCH]  # newest item first, padded with zeros
    scratch_lanes: Annotated[np.ndarray, SCRATCH]  # one vector, for access to single lanes


def create_wime_state(sequence_length: int, sequence_count: int) -> WimeState:
    """Create an empty state in which a node holds `sequence_count` sequences of `sequence_length` items."""
    sequences_dtype = stored_record(item_ids=("ids", "u1", (sequence_length * sequence_count,)))
    return WimeState(
        blocks=RaggedArray.create(_BLOCK_DTYPE),
        sequences=RaggedArray.create(sequences_dtype),
        users=np.zeros(1, _USER_DTYPE),
        scratch_position=np.zeros(_DIMENSION_COUNT, np.float32),
        scratch_sequence=np.zeros(sequence_length, np.uint8),
        scratch_lanes=np.zeros(VECTOR_WIDTH, np.float32),
    )


# jellyfish compares grapheme clusters. In this Unicode plane, each code point is a cluster of its own.
_CHARACTERS_BY_ITEM_ID = [chr(0x20000 + item_id) for item_id in range(256)]


@functools.lru_cache(maxsize=4096)
def _encode_as_text(item_ids: bytes) -> str:
    return item_ids.decode("latin-1").translate(_CHARACTERS_BY_ITEM_ID)


def compute_similarity(query: bytes, stored: bytes) -> float:
    """Return the Jaro-Winkler similarity (JW) of `query` and `stored`, two sequences of local item ids."""
    if not query and not stored:
        return 1.0
    return jellyfish.jaro_winkler_similarity(_encode_as_text(query), _encode_as_text(stored))


# For sequences of at most two items, JW depends only on which items are equal. These are the values of JW ** 4 in
# all cases where it is neither 0 nor 1.
_STORED_IS_PREFIX_SIMILARITY = np.float32(compute_similarity(b"ab", b"a") ** 4)
_QUERY_IS_PREFIX_SIMILARITY = np.float32(compute_similarity(b"a", b"ab") ** 4)
_SAME_FIRST_SIMILARITY = np.float32(compute_similarity(b"ab", b"ax") ** 4)
_SAME_SECOND_SIMILARITY = np.float32(compute_similarity(b"ab", b"xb") ** 4)


@inline
def encode_context(state: WimeState, options: Record, batch: InputBatch, input_index: int, is_learning: bool) -> None:
    """Write the position and the sequence of input `input_index` to the scratch arrays of `state`.

    If `is_learning`, the sequence excludes the input's own event.
    """
    model_input = batch.inputs[input_index]
    if is_learning or not model_input.should_learn:  # Otherwise, learning has just computed the same position.
        local_timestamp = model_input.local_timestamp
        day_angle = 2 * np.pi * (local_timestamp % SECONDS_PER_DAY) / SECONDS_PER_DAY
        week_angle = 2 * np.pi * ((local_timestamp + _WEEK_OFFSET_SECONDS) % SECONDS_PER_WEEK) / SECONDS_PER_WEEK
        position = state.scratch_position
        position[0] = np.sin(day_angle)
        position[1] = np.cos(day_angle)
        position[2] = options.week_scale * np.sin(week_angle)
        position[3] = options.week_scale * np.cos(week_angle)
        position[4] = options.place_scale * model_input.east_km
        position[5] = options.place_scale * model_input.north_km

    fill_zeros(state.scratch_sequence)
    first_offset = 1 if is_learning else 0
    for offset in range(first_offset, min(model_input.history_length, first_offset + options.sequence_length)):
        item_id = batch.history[input_index, offset]
        if model_input.timestamp - batch.times[input_index, offset] > options.window or not item_id:
            break
        state.scratch_sequence[offset - first_offset] = item_id


@inline
def compute_squared_distances(block: Record, position: np.ndarray) -> Vector:
    """Return the squared Euclidean distance from each node of `block` to `position`."""
    difference = load(block.position, (0, 0)) - position[0]
    squared_distances = difference * difference
    for axis in range(1, _DIMENSION_COUNT):
        difference = load(block.position, (axis, 0)) - position[axis]
        squared_distances = squared_distances + difference * difference
    return squared_distances


@inline
def get_decay_factor(state: WimeState, options: Record, model_input: ModelInput) -> float:
    """Return the factor that converts the user's `decayed_weight` values to v at the time of `model_input`."""
    elapsed_seconds = max(model_input.timestamp - state.users[model_input.user_index].last_timestamp, 0.0)
    elapsed_days = elapsed_seconds / SECONDS_PER_DAY
    return max(options.decay**elapsed_days, _MIN_DECAY_FACTOR) if elapsed_days else 1.0


@inline
def _move_lane(target: np.ndarray, target_lane: int, source: np.ndarray, source_lane: int) -> None:
    target[target_lane] = source[source_lane]
    source[source_lane] = 0


@inline
def _delete_node(state: WimeState, user_index: int, node_index: int) -> None:
    """Delete a node by moving the user's last node to `node_index`."""
    user = state.users[user_index]
    user.node_count -= 1
    blocks = row_view(state.blocks, user_index)
    block = blocks[node_index // VECTOR_WIDTH]
    lane = node_index % VECTOR_WIDTH
    last_block = blocks[user.node_count // VECTOR_WIDTH]
    last_lane = user.node_count % VECTOR_WIDTH
    for axis in range(_DIMENSION_COUNT):
        block.position[axis, lane] = last_block.position[axis, last_lane]
        last_block.position[axis, last_lane] = 0
    _move_lane(block.decayed_weight, lane, last_block.decayed_weight, last_lane)
    _move_lane(block.weight, lane, last_block.weight, last_lane)
    _move_lane(block.item_id, lane, last_block.item_id, last_lane)
    _move_lane(block.serial, lane, last_block.serial, last_lane)
    _move_lane(block.sequence_count, lane, last_block.sequence_count, last_lane)
    _move_lane(block.next_sequence_slot, lane, last_block.next_sequence_slot, last_lane)
    sequences = row_view(state.sequences, user_index)
    copy_values(sequences[node_index].item_ids, sequences[user.node_count].item_ids)
    resize_row(state.sequences, user_index, user.node_count)
    resize_row(state.blocks, user_index, (user.node_count + VECTOR_WIDTH - 1) // VECTOR_WIDTH)


@inline
def _find_lightest_node(blocks: Records, node_count: int) -> int:
    lightest_index = 0
    lowest_weight = np.inf
    for node_index in range(node_count):
        weight = blocks[node_index // VECTOR_WIDTH].decayed_weight[node_index % VECTOR_WIDTH]
        if weight < lowest_weight:
            lightest_index = node_index
            lowest_weight = weight
    return lightest_index


@inline
def _get_nearby_mask(block: Record, squared_distances: Vector, options: Record) -> int:
    """Return a bit mask of the nodes of `block` that are within `radius`."""
    return get_zero_mask(squared_distances > options.radius**2) & ~get_zero_mask(load(block.item_id, 0))


@inline
def _decay_and_find_nearest(state: WimeState, options: Record, model_input: ModelInput) -> tuple[int, bool]:
    """Decay the user's nodes to the time of `model_input`, and search those within `radius`.

    Returns the nearest node of the event's item, or -1, and whether any node has decayed below `prune_below`.
    """
    blocks = row_view(state.blocks, model_input.user_index)
    decay_factor = get_decay_factor(state, options, model_input)
    nearest_index = -1
    nearest_key: Any = (np.inf, 0)  # The squared distance and the serial, so that the older node wins a tie.
    has_prunable_node = False
    for block_index in range(len(blocks)):
        block = blocks[block_index]
        weights = load(block.decayed_weight, 0) * decay_factor
        weights = weights * (weights > _MIN_WEIGHT)
        store(block.decayed_weight, 0, weights)
        squared_distances = compute_squared_distances(block, state.scratch_position)
        nearby_mask = _get_nearby_mask(block, squared_distances, options)
        has_prunable_node |= (nearby_mask & ~get_zero_mask(weights < options.prune_below)) != 0

        same_item_mask = nearby_mask & get_zero_mask(load(block.item_id, 0) - model_input.item_id)
        store(state.scratch_lanes, 0, squared_distances)
        while same_item_mask:
            lane = find_lowest_bit(same_item_mask)
            same_item_mask &= same_item_mask - 1
            key = (np.float64(state.scratch_lanes[lane]), np.int64(block.serial[lane]))
            if key < nearest_key:
                nearest_index = block_index * VECTOR_WIDTH + lane
                nearest_key = key
    return nearest_index, has_prunable_node


@inline
def _find_node_to_prune(state: WimeState, options: Record, user_index: int) -> int:
    """Return a nearby node below `prune_below`, or else the lightest if there are more than `max_nodes`, or else -1."""
    blocks = row_view(state.blocks, user_index)
    for block_index in range(len(blocks)):
        block = blocks[block_index]
        nearby_mask = _get_nearby_mask(block, compute_squared_distances(block, state.scratch_position), options)
        prunable_mask = nearby_mask & ~get_zero_mask(load(block.decayed_weight, 0) < options.prune_below)
        if prunable_mask:
            return block_index * VECTOR_WIDTH + find_lowest_bit(prunable_mask)
    node_count = state.users[user_index].node_count
    return _find_lightest_node(blocks, node_count) if node_count > options.max_nodes else -1


@inline
def _create_node(state: WimeState, user_index: int, item_id: int) -> int:
    """Append a node of weight 0 for `item_id`, and return its index."""
    user = state.users[user_index]
    node_index = user.node_count
    user.node_count += 1
    user.created_node_count += 1
    resize_row(state.blocks, user_index, node_index // VECTOR_WIDTH + 1)
    resize_row(state.sequences, user_index, node_index + 1)
    block = row_view(state.blocks, user_index)[node_index // VECTOR_WIDTH]
    block.item_id[node_index % VECTOR_WIDTH] = item_id
    block.serial[node_index % VECTOR_WIDTH] = user.created_node_count
    return node_index


@inline
def _fuse_event(state: WimeState, options: Record, user_index: int, node_index: int, should_move: bool) -> None:
    """Fuse the encoded context into a node: f = (v f + p) / (v + 1) if `should_move`, and w = v + 1."""
    block = row_view(state.blocks, user_index)[node_index // VECTOR_WIDTH]
    lane = node_index % VECTOR_WIDTH
    weight = block.decayed_weight[lane]
    if should_move:
        for axis in range(_DIMENSION_COUNT):
            weighted_sum = weight * block.position[axis, lane] + state.scratch_position[axis]
            block.position[axis, lane] = weighted_sum / (weight + 1)
    block.weight[lane] = weight + 1
    block.decayed_weight[lane] = weight + 1

    # The node's sequences are a ring buffer.
    item_ids = row_view(state.sequences, user_index)[node_index].item_ids
    slot = block.next_sequence_slot[lane]
    stride = len(item_ids) // len(state.scratch_sequence)
    for offset in range(len(state.scratch_sequence)):
        item_ids[offset * stride + slot] = state.scratch_sequence[offset]
    block.sequence_count[lane] = max(block.sequence_count[lane], slot + 1)
    block.next_sequence_slot[lane] = (slot + 1) % options.sequences


@inline
def learn_event(state: WimeState, options: Record, batch: InputBatch, input_index: int) -> None:
    """Fuse the event at `input_index` into the nearest node of its item, or into a new node, and then prune."""
    model_input = batch.inputs[input_index]
    user_index = model_input.user_index
    user = state.users[user_index]
    encode_context(state, options, batch, input_index, True)
    node_index, has_prunable_node = _decay_and_find_nearest(state, options, model_input)
    user.last_timestamp = model_input.timestamp
    is_new_node = node_index < 0
    if is_new_node:
        node_index = _create_node(state, user_index, model_input.item_id)
    _fuse_event(state, options, user_index, node_index, is_new_node or options.drift)

    while has_prunable_node or user.node_count > options.max_nodes:
        pruned_index = _find_node_to_prune(state, options, user_index)
        if pruned_index < 0:
            break
        _delete_node(state, user_index, pruned_index)


@inline
def _sum_sequence_similarities(item_ids: np.ndarray, sequence_count: int, first_item: int, second_item: int) -> Any:
    """Return the sum of JW ** 4 between the query `(first_item, second_item)` and each of a node's sequences."""
    first_items = load(item_ids, 0)
    second_items = load(item_ids, _MAX_SEQUENCE_COUNT)
    # Each mask has one bit per sequence.
    same_first = get_zero_mask(first_items ^ first_item) & ((1 << sequence_count) - 1)
    same_second = get_zero_mask(second_items ^ second_item)
    no_second = get_zero_mask(second_items)
    only_same_first = same_first & ~same_second
    other_second_similarity = _SAME_FIRST_SIMILARITY if second_item else _QUERY_IS_PREFIX_SIMILARITY
    return (
        np.float32(count_bits(same_first & same_second))
        + np.float32(count_bits(only_same_first & no_second)) * _STORED_IS_PREFIX_SIMILARITY
        + np.float32(count_bits(only_same_first & ~no_second)) * other_second_similarity
        + np.float32(count_bits(same_second & ~same_first & ~no_second)) * _SAME_SECOND_SIMILARITY
    )


@inline
def add_all_items(output: ModelOutput, max_item_id: int) -> None:
    """Add the items up to `max_item_id` to the empty `output`, so that their scores can be written directly."""
    for item_id in range(1, max_item_id + 1):
        add_score(output, item_id - 1, item_id, 0)


@inline
def _score_items(state: WimeState, options: Record, model_input: ModelInput, output: ModelOutput) -> int:
    """Add v ** 0.75 / (1 + d) ** 2 * (0.01 + s) to the item of each node, and return the number of scored items."""
    decay_factor = get_decay_factor(state, options, model_input)
    cutoff_ratio = np.arctanh(options.cutoff)
    lanes = state.scratch_lanes
    first_item = state.scratch_sequence[0]
    second_item = state.scratch_sequence[1]
    sequences = row_view(state.sequences, model_input.user_index)
    add_all_items(output, model_input.max_item_id)
    for block_index, block in enumerate(row_view(state.blocks, model_input.user_index)):
        weights = load(block.decayed_weight, 0) * decay_factor
        distances = sqrt(compute_squared_distances(block, state.scratch_position))

        # s is 0 unless tanh(v / d) > cutoff.
        store(lanes, 0, 0.0)
        passing_mask = ~get_zero_mask(weights > max(distances, MIN_DISTANCE) * cutoff_ratio) & _ALL_LANES_MASK
        while passing_mask:
            lane = find_lowest_bit(passing_mask)
            passing_mask &= passing_mask - 1
            item_ids = sequences[block_index * VECTOR_WIDTH + lane].item_ids
            lanes[lane] = _sum_sequence_similarities(item_ids, block.sequence_count[lane], first_item, second_item)
        similarities = load(lanes, 0) / max(load_bytes(block.sequence_count, 0), 1.0)

        root_weights = sqrt(weights)
        scores = root_weights * sqrt(root_weights) / ((1.0 + distances) * (1.0 + distances)) * (0.01 + similarities)
        store(lanes, 0, scores)
        for lane in range(VECTOR_WIDTH):
            output.score_buffer[np.uint32(block.item_id[lane])] += lanes[lane]
    return model_input.max_item_id


@kernel
def _process_batch(state: WimeState, options: Record, batch: InputBatch, output: ModelOutput, start: int) -> int:
    for input_index in range(start, len(batch.inputs)):
        model_input = batch.inputs[input_index]
        if not (has_capacity(state.blocks) and has_capacity(state.sequences)):
            return input_index
        prefetch_next_user(state.blocks, batch, input_index)
        prefetch_next_user(state.sequences, batch, input_index)
        if model_input.should_learn:
            learn_event(state, options, batch, input_index)
        # The scores depend on the time, so the ensemble's cached features do not cover this model.
        if model_input.should_rank or (model_input.uses_cached_features and not model_input.uses_cached_scores):
            encode_context(state, options, batch, input_index, False)
            write_ranking(batch, input_index, output, _score_items(state, options, model_input, output))
    return len(batch.inputs)


@kernel
def _remap_nodes(state: WimeState, remapping: ItemIdRemapping) -> None:
    """Apply `remapping` to the nodes and their sequences, and delete the nodes of removed items."""
    for index in range(len(remapping.model_rows)):
        user_index = remapping.model_rows[index]
        start = remapping.starts[index]
        # In reverse, because a deletion moves the last node.
        for node_index in range(state.users[user_index].node_count - 1, -1, -1):
            block = row_view(state.blocks, user_index)[node_index // VECTOR_WIDTH]
            lane = node_index % VECTOR_WIDTH
            block.item_id[lane] = remapping.new_ids[start + int(block.item_id[lane])]
            item_ids = row_view(state.sequences, user_index)[node_index].item_ids
            for position in range(len(item_ids)):
                if 0 < item_ids[position] < _EVICTED_ITEM_ID:
                    item_ids[position] = remapping.new_ids[start + item_ids[position]] or _EVICTED_ITEM_ID
            if not block.item_id[lane]:
                _delete_node(state, user_index, node_index)


@dataclasses.dataclass
class WIME(Model):
    """Ranks the items that the user has used at similar times and locations, and after similar sequences.

    A position combines a point on the day's circle, one on the week's circle, and map coordinates. A node has an item,
    a position f, a weight that decays to v, and its latest sequences. An event at position p fuses into the nearest
    node of its item, or into a new one: f = (v f + p) / (v + 1), and the weight becomes v + 1. For a query,

        score(i) = sum over the nodes of i of v ** 0.75 / (1 + d) ** 2 * (0.01 + s)

    where d is the node's distance, and s is the mean fourth power of the Jaro-Winkler similarity between the query's
    sequence and the node's sequences.

    Parameters
    ----------
    decay
        The factor by which a node's weight decays per day.
    radius
        An event fuses with and prunes only the nodes within this distance.
    prune_below, max_nodes
        A node within `radius` is deleted if its weight is below `prune_below`. If a user has more than `max_nodes`,
        the lightest is deleted.
    drift
        Whether a node moves to the weighted average position of its events.
    cutoff
        s is 0 unless tanh(v / d) is above this value.
    window, sequence_length, sequences
        A sequence is the user's latest `sequence_length` items within the last `window` seconds. A node keeps its
        latest `sequences` sequences.
    week_scale, place_scale
        The radius of the week's circle, and the distance per kilometre.

    References
    ----------
    Changmai and others, 2019: On-Device User Intent Prediction for Context and Sequence Aware Recommendation.
    """

    scope: Literal["user"] = "user"  # pyright: ignore[reportIncompatibleVariableOverride]
    decay: Fraction = 0.99
    radius: Positive = 0.5
    prune_below: Annotated[float, Meta(ge=0, lt=1)] = 0.3
    max_nodes: Count = 1280
    drift: bool = True
    cutoff: Annotated[float, Meta(ge=0, lt=1)] = 0.94
    window: NonNegative = 5400.0
    sequence_length: Annotated[int, Meta(ge=0, le=_MAX_SEQUENCE_LENGTH)] = 2
    sequences: Annotated[int, Meta(ge=1, le=_MAX_SEQUENCE_COUNT)] = 32
    week_scale: NonNegative = 0.25
    place_scale: NonNegative = 0.02

    kind = "WIME"
    description = "What the user opened at similar times and places."
    kernel = _process_batch
    is_time_dependent = True
    limit_options = ("max_nodes", "sequences")

    @property
    def history_length(self) -> int:
        return min(self.sequence_length + 1, MAX_HISTORY)

    @property
    def explanation_group(self) -> ExplanationGroup:
        return ExplanationGroup("opened at moments like this", BASE_RATE_FEATURE)

    def get_search_space(self, *, is_frozen: bool) -> SearchSpace:
        return {
            "decay": [0.4, 0.6, *DECAY_CHOICES],
            "radius": SearchRange(0.1, 1.0),
            "week_scale": SearchRange(0.0, 1.0),
            "window": SearchRange(300.0, 86400.0),
            "cutoff": [0.5, 0.8, 0.9, 0.94, 0.96, 0.99],
        }

    def create_state(self) -> WimeState:
        return create_wime_state(_MAX_SEQUENCE_LENGTH, _MAX_SEQUENCE_COUNT)

    def remap_item_ids(self, remapping: ItemIdRemapping) -> None:
        _remap_nodes(self.state, remapping)
