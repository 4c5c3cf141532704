"""The context tree, against the thesis' framework."""

import pytest
from support.reference_scores import THESIS_TOLERANCE, score_thesis_example


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0.31875, 0.225, 0.38125, 0.3, 0.16875]),
        ({"weights": "adaptive"}, [0.356003, 0.19223, 0.435505, 0.351937, 0.180034]),
    ],
)
def test_scores_match_thesis_framework(options, expected):
    assert score_thesis_example("ct_thesis", options) == pytest.approx(expected, abs=THESIS_TOLERANCE)
