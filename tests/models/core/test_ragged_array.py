"""`RaggedArray`, against Python sets."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from nextapp.models.core.dtypes import define_record
from nextapp.models.core.intrinsics import row_view
from nextapp.models.core.ragged_array import RaggedArray, has_capacity, insert_value, remove_value, search_sorted
from numba import njit

pytestmark = pytest.mark.bounds_checked

ROW_COUNT = 4
CLEAR_ROW_KEY = 0


@njit
def toggle_key(array, row_index, key):
    """Insert `key` into the sorted row, or remove it if it is present. Return False if `array` must grow first."""
    if not has_capacity(array):
        return False
    row = row_view(array, row_index)
    index = search_sorted(row, key)
    if index < len(row) and row[index].key == key:
        remove_value(array, row_index, index)
    else:
        insert_value(array, row_index, index).key = key
    return True


@given(st.lists(st.tuples(st.integers(0, ROW_COUNT - 1), st.integers(0, 40)), max_size=300))
def test_rows_match_sets_and_unused_storage_is_zeroed(operations):
    array = RaggedArray.create(define_record(key="u4")).reserve_rows(ROW_COUNT)
    expected_rows = [set() for _ in range(ROW_COUNT)]
    for row_index, key in operations:
        if key == CLEAR_ROW_KEY:
            array.clear_rows(np.array([row_index]))
            expected_rows[row_index].clear()
            continue
        while not toggle_key(array, row_index, key):
            array = array.reserve_capacity()
        expected_rows[row_index] ^= {key}

    for actual in (array, array.compact()):
        rows = [actual.get_row(row_index)["key"].tolist() for row_index in range(ROW_COUNT)]
        assert rows == [sorted(keys) for keys in expected_rows]
        assert np.count_nonzero(actual.values["key"]) == sum(map(len, expected_rows))
