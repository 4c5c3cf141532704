"""Decay, pruning and the size budget of `CountTree`."""

import collections

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from nextapp.models.core import count_tree
from nextapp.models.core.dtypes import define_record
from numba import njit

pytestmark = pytest.mark.bounds_checked

OPTIONS_DTYPE = define_record(visit_decay="f8", width="i8", half_life="f8", prune_below="f8", max_kb="i8")
MODEL_ROW = 0


@njit
def add_observation(tree, options, key, item_id):
    root_id = count_tree.ensure_root(tree, MODEL_ROW)
    node_id = count_tree.ensure_child(tree, MODEL_ROW, root_id, key)
    count_tree.add_count(tree, MODEL_ROW, node_id, item_id, 1.0, options)
    count_tree.decay_and_prune(tree, MODEL_ROW, options)


@njit
def get_decayed_count(tree, key, item_id):
    node_id = count_tree.find_child(tree, count_tree.get_root(tree, MODEL_ROW), key)
    return count_tree.get_stored_count(tree, node_id, item_id) * count_tree.get_decay_scale(tree, MODEL_ROW, node_id)


def build_tree(observations, *, half_life, visit_decay=1.0, width=100, prune_below=0.0, max_kb=1000):
    """Return a tree that has counted each (key, item id) pair in `observations`."""
    options = np.array([(visit_decay, width, half_life, prune_below, max_kb)], OPTIONS_DTYPE)[0]
    tree = count_tree.CountTree.create(2)
    for key, item_id in observations:
        tree = tree.reserve_capacity()
        add_observation(tree, options, key, item_id)
    return tree


@given(
    st.lists(st.tuples(st.integers(1, 3), st.integers(1, 5)), min_size=1, max_size=200),
    st.sampled_from([0.5, 0.9, 1.0]),
    st.sampled_from([10.0, 1000.0]),
)
def test_lazy_decay_equals_eager_decay(observations, visit_decay, half_life):
    expected = collections.defaultdict(float)
    for key, item_id in observations:
        for counted_key, counted_item_id in expected:
            if counted_key == key:
                expected[counted_key, counted_item_id] *= visit_decay
        expected[key, item_id] += 1
        for pair in expected:
            expected[pair] /= 1 + np.log(2) / half_life

    tree = build_tree(observations, visit_decay=visit_decay, half_life=half_life)
    assert {pair: get_decayed_count(tree, *pair) for pair in expected} == pytest.approx(expected, rel=1e-4, abs=1e-8)


def test_decayed_counts_are_pruned_and_their_nodes_reused():
    tree = build_tree([(key, 1) for key in range(1, 2000)], half_life=10.0, prune_below=0.1)
    assert get_decayed_count(tree, 1, 1) == 0
    assert get_decayed_count(tree, 1999, 1) > 0.9
    assert tree.pool["allocated_count"] < 60


def test_lowest_counts_are_evicted_first_when_over_budget():
    observations = [pair for key in range(2, 300) for pair in ((1, 1), (key, 1))]
    tree = build_tree(observations, half_life=np.inf, max_kb=1)
    assert tree.owners["size_bytes"] <= 1000
    assert get_decayed_count(tree, 1, 1) == 298


@given(st.lists(st.tuples(st.integers(1, 40), st.integers(1, 9)), max_size=400), st.sampled_from([0.5, 0.99]))
def test_one_pruning_pass_meets_size_budget(observations, visit_decay):
    tree = build_tree(observations, visit_decay=visit_decay, half_life=50.0, max_kb=1)
    assert tree.owners["size_bytes"] <= 1000
