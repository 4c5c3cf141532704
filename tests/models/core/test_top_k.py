"""Top-k selection, against Python's stable sort."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from nextapp.models.core import simd
from nextapp.models.core.top_k import (
    TOP_K_BUFFER_SIZE,
    decode_sort_key,
    encode_sort_key,
    insert_top_k,
    insert_top_k_pair,
)
from numba import njit

pytestmark = pytest.mark.bounds_checked


@njit
def select_top_item_ids(scores):
    """Return the ids of the best items, where item `i` has the score `scores[i - 1]`."""
    sort_keys = np.zeros(TOP_K_BUFFER_SIZE)
    top_k = simd.load(sort_keys, 0)
    for item_id in range(1, len(scores), 2):
        first_key = encode_sort_key(scores[item_id - 1], item_id)
        second_key = encode_sort_key(scores[item_id], item_id + 1)
        top_k = insert_top_k_pair(top_k, first_key, second_key)
    if len(scores) % 2:
        top_k = insert_top_k(top_k, encode_sort_key(scores[-1], len(scores)))
    simd.store(sort_keys, 0, top_k)
    return [decode_sort_key(key)[1] for key in sort_keys if key]


@given(st.lists(st.integers(1, 12), max_size=100))
def test_items_are_sorted_by_descending_score_then_by_id(scores):
    expected = sorted(range(1, len(scores) + 1), key=lambda item_id: -scores[item_id - 1])[:TOP_K_BUFFER_SIZE]
    assert select_top_item_ids(np.array(scores, np.float32) / 7) == expected
