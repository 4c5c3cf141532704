"""WIME, against a worked example and a plain Python implementation of its definition."""

import collections
import math
from dataclasses import dataclass, field

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from nextapp.models.wime import compute_similarity
from support.engines import BASE_TIMESTAMP, create_engine, get_last_scores, make_event
from support.reference_scores import SECONDS_PER_DAY, create_wime_example

SECONDS_PER_WEEK = 7 * SECONDS_PER_DAY
WEEK_OFFSET_SECONDS = 4 * SECONDS_PER_DAY
DAILY_DECAY = 0.9
NEIGHBOUR_RADIUS = 0.5
MIN_NODE_WEIGHT = 0.3
SEQUENCE_WINDOW_SECONDS = 5400
SEQUENCE_LENGTH = 2
MAX_SEQUENCES_PER_NODE = 32


@dataclass(eq=False)
class Node:
    item: str
    position: np.ndarray
    timestamp: int
    weight: float = 0
    sequences: list = field(default_factory=list)

    def get_decayed_weight(self, timestamp):
        return self.weight * DAILY_DECAY ** ((timestamp - self.timestamp) / SECONDS_PER_DAY)


def embed_timestamp(timestamp):
    day_angle = 2 * math.pi * (timestamp % SECONDS_PER_DAY) / SECONDS_PER_DAY
    week_angle = 2 * math.pi * ((timestamp + WEEK_OFFSET_SECONDS) % SECONDS_PER_WEEK) / SECONDS_PER_WEEK
    return np.array(
        [math.sin(day_angle), math.cos(day_angle), 0.25 * math.sin(week_angle), 0.25 * math.cos(week_angle)]
    )


class ReferenceWime:
    """WIME for one user whose items are single characters."""

    def __init__(self):
        self._nodes = []
        self._history = []

    def learn_event(self, timestamp, item):
        position = embed_timestamp(timestamp)
        neighbours = [node for node in self._nodes if math.dist(node.position, position) <= NEIGHBOUR_RADIUS]
        matches = [node for node in neighbours if node.item == item]
        if matches:
            nearest = min(matches, key=lambda node: math.dist(node.position, position))
        else:
            nearest = Node(item, position, timestamp)
            self._nodes.append(nearest)

        weight = nearest.get_decayed_weight(timestamp)
        nearest.position = (weight * nearest.position + position) / (weight + 1)
        nearest.weight = weight + 1
        nearest.timestamp = timestamp
        nearest.sequences = [*nearest.sequences, self._get_recent_sequence(timestamp)][-MAX_SEQUENCES_PER_NODE:]

        for node in neighbours:
            if node.get_decayed_weight(timestamp) < MIN_NODE_WEIGHT:
                self._nodes.remove(node)
        self._history.append((timestamp, item))

    def score_items(self, timestamp):
        sequence = self._get_recent_sequence(timestamp)
        scores = collections.Counter()
        for node in self._nodes:
            distance = math.dist(node.position, embed_timestamp(timestamp))
            weight = node.get_decayed_weight(timestamp)
            similarity = 0
            if math.tanh(weight / max(distance, 1e-6)) > 0.94:
                similarity = np.mean([compute_similarity(sequence, stored) ** 4 for stored in node.sequences])
            scores[node.item] += weight**0.75 / (1 + distance) ** 2 * (0.01 + similarity)
        return scores

    def _get_recent_sequence(self, timestamp):
        """Return the items that precede `timestamp` within the window, newest first."""
        recent_items = bytes(
            ord(item)
            for event_timestamp, item in reversed(self._history)
            if timestamp - event_timestamp <= SEQUENCE_WINDOW_SECONDS
        )
        return recent_items[:SEQUENCE_LENGTH]


@given(
    st.lists(
        st.tuples(st.sampled_from([61, 613, 7001, 86_000, 400_003]), st.sampled_from("abc")), min_size=1, max_size=60
    )
)
def test_scores_match_reference_implementation(gaps_and_items):
    reference = ReferenceWime()
    events = []
    elapsed_seconds = 0
    for gap_seconds, item in gaps_and_items:
        elapsed_seconds += gap_seconds
        reference.learn_event(BASE_TIMESTAMP + elapsed_seconds, item)
        events.append(make_event("u", elapsed_seconds, item))

    expected = reference.score_items(BASE_TIMESTAMP + elapsed_seconds)
    engine = create_engine("wime", {"decay": DAILY_DECAY}, repeats="keep")
    assert get_last_scores(engine, events) == pytest.approx(expected, rel=1e-3, abs=1e-8)


def test_default_scores_match_worked_example():
    expected = {"B": 0.58370, "A": 0.02198, "C": 0.01331, "E": 0.00203, "F": 0.00108, "D": 0.00105}
    assert get_last_scores(create_engine("wime"), create_wime_example()) == pytest.approx(expected, abs=1e-5)
