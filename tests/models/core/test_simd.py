"""The vectorized exponential and logarithm, against numpy."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from nextapp.models.core import simd
from numba import njit

pytestmark = pytest.mark.bounds_checked

VECTOR_WIDTH = 16
EXPONENT_VECTORS = st.lists(st.floats(-59, 59), min_size=VECTOR_WIDTH, max_size=VECTOR_WIDTH)


@njit
def compute_powers_and_logarithms(exponents):
    """Return two rows: 2 ** `exponents`, and the base-2 logarithms of those powers."""
    result = np.zeros((2, VECTOR_WIDTH), np.float32)
    simd.store(result, (0, 0), simd.exp2(simd.load(exponents, 0)))
    simd.store(result, (1, 0), simd.approximate_log2(simd.load(result, (0, 0))))
    return result


@given(EXPONENT_VECTORS)
def test_exp2_matches_numpy(exponents):
    powers, _ = compute_powers_and_logarithms(np.array(exponents, np.float32))
    assert powers == pytest.approx(np.exp2(exponents), rel=2e-5)


@given(EXPONENT_VECTORS)
def test_approximate_log2_inverts_exp2(exponents):
    _, logarithms = compute_powers_and_logarithms(np.array(exponents, np.float32))
    assert logarithms == pytest.approx(exponents, abs=0.09)
