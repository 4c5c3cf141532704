"""Sequential rules (SR) and association rules (AR), against the thesis' framework and the definition of SR."""

import collections

import pytest
from hypothesis import given
from support.reference_scores import SESSION_LISTS, THESIS_TOLERANCE, score_last_session, score_thesis_example

SR_OPTIONS = {"steps": 10, "weighting": "div"}


@pytest.mark.parametrize(
    ("model_name", "options", "expected"),
    [
        ("sr_thesis", SR_OPTIONS, [0.5, 0.166667, 1, 0.75, 0.25]),
        ("sr_thesis", SR_OPTIONS | {"weighting": "quadratic"}, [0.5, 0.055556, 1, 0.625, 0.125]),
        ("sr_thesis", SR_OPTIONS | {"boost": 1}, [0.5, 0.083333, 1, 0.375, 0.25]),
        ("ar_thesis", {}, [1, 0.5, 1, 0.75, 0.25]),
    ],
)
def test_normalized_scores_match_thesis_framework(model_name, options, expected):
    scores = score_thesis_example(model_name, options)
    assert scores / scores.max() == pytest.approx(expected, abs=THESIS_TOLERANCE)


def test_sr_scores_with_reminders_match_thesis_framework():
    scores = score_thesis_example("sr_thesis", SR_OPTIONS | {"boost": 1, "remind_base": 5, "remind_recency": 3})
    assert scores == pytest.approx([3.499074, 1.415509, 7.997915, 4.875, 4.245833], abs=THESIS_TOLERANCE)


@given(SESSION_LISTS)
def test_sr_matches_reference_implementation(sessions):
    max_distance = 3
    current_item = sessions[-1][-1]
    expected = collections.Counter()
    for items in sessions[:-1]:
        for index, item in enumerate(items):
            for distance in range(1, min(max_distance, index) + 1):
                if items[index - distance] == current_item:
                    expected[item] += 1 / distance
    assert score_last_session("sr_thesis", {"steps": max_distance}, sessions) == pytest.approx(expected, rel=1e-5)
