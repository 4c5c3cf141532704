"""Prefetching of the state that upcoming inputs need. None of it changes a result.

With many users, a user's state has usually left the CPU cache before their next input arrives.
"""

import numpy as np

from .batch import InputBatch
from .intrinsics import prefetch, row_view
from .jit import inline
from .ragged_array import RaggedArray

PREFETCH_GROUP_SIZE = 32
"""The number of inputs whose pointer chains are followed together, one link at a time, so that cache misses overlap."""
MIN_PREFETCH_BYTES = 2**20
"""The size below which an array is assumed to be in the CPU cache."""


@inline
def prefetch_next_user(user_rows: RaggedArray, batch: InputBatch, input_index: int) -> None:
    """Prefetch the row of `user_rows` for the input after `input_index`, if that input is from another user."""
    inputs = batch.inputs
    if input_index + 1 < len(inputs) and inputs[input_index + 1].user_index != inputs[input_index].user_index:
        prefetch(row_view(user_rows, inputs[input_index + 1].user_index))


@inline
def get_prefetch_count(batch: InputBatch, input_index: int, array: np.ndarray) -> int:
    """Return the number of inputs, starting at `input_index`, for which to prefetch from `array`.

    It is 0 unless `input_index` starts a group and `array` is large.
    """
    if input_index % PREFETCH_GROUP_SIZE or len(array) * array.itemsize < MIN_PREFETCH_BYTES:
        return 0
    return min(PREFETCH_GROUP_SIZE, len(batch.inputs) - input_index)
