"""SKNN, STAN and VSTAN, against the thesis' framework and the definition of VSTAN."""

import collections
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.reference_scores import (
    SECONDS_PER_DAY,
    SESSION_LISTS,
    THESIS_TOLERANCE,
    score_last_session,
    score_thesis_example,
)

STAN_OPTIONS = {"k": 10, "lambda_spw": 1.02, "lambda_snh": 5, "lambda_inh": 2.05}
VSTAN_OPTIONS = STAN_OPTIONS | {"lambda_ipw": 1.02, "lambda_idf": 5}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"k": 10}, [0.88, 1, 0.68, 0.36, 0.32]),
        ({"k": 10, "similarity": "cosine"}, [0.851457, 1, 0.702914, 0.405827, 0.297086]),
    ],
)
def test_normalized_sknn_scores_match_thesis_framework(options, expected):
    scores = score_thesis_example("sknn_thesis", options)
    assert scores / scores.max() == pytest.approx(expected, abs=THESIS_TOLERANCE)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({}, [0.841141, 1.198828, 0.422285, 0.414248, 0.250583]),
        ({"k": 2}, [0.673193, 0.682294, 0.162739, 0.265059, 0.250583]),
    ],
)
def test_stan_scores_match_thesis_framework(overrides, expected):
    scores = score_thesis_example("stan_thesis", STAN_OPTIONS | overrides)
    assert scores == pytest.approx(expected, abs=THESIS_TOLERANCE)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({}, [1.779616, 1.198828, 0.893436, 1.472291, 1.39862]),
        ({"extend": 4}, [1.468335, 1.007437, 1.078454, 2.402364, 1.410095]),
        ({"boost": 1}, [2.998444, 1.722954, 1.248766, 1.472291, 2.797239]),
        ({"remind_base": 6, "remind_recency": 2}, [6.666049, 4.707758, 5.01084, 6.96385, 6.712687]),
        ({"remind_base": 6, "remind_similarity": 3, "remind_sessions": 2}, [9, 5.541863, 3.01223, 4.96385, 6.215464]),
    ],
)
def test_vstan_scores_match_thesis_framework(overrides, expected):
    scores = score_thesis_example("vstan_thesis", VSTAN_OPTIONS | overrides)
    assert scores == pytest.approx(expected, abs=THESIS_TOLERANCE)


def find_last_position(item, session):
    """Return the 1-based position of the last occurrence of `item` in `session`."""
    return len(session) - session[::-1].index(item)


def compute_reference_vstan_scores(sessions, *, k, sample_size, lambda_spw, lambda_snh, lambda_inh, lambda_ipw):
    """Return the VSTAN scores, without IDF weighting, after the last of `sessions`. Sessions are one day apart."""
    *past_sessions, current_session = sessions
    item_weights = {
        item: math.exp((find_last_position(item, current_session) - len(current_session)) / lambda_spw)
        for item in current_session
    }
    candidates = [(day, session) for day, session in enumerate(past_sessions) if set(session) & set(current_session)]

    neighbours = []
    for day, session in candidates[-sample_size:]:
        overlap = sum(item_weights[item] for item in set(session) & set(current_session))
        cosine = overlap / math.hypot(*item_weights.values()) / len(set(session)) ** 0.5
        age_seconds = (len(past_sessions) - day) * SECONDS_PER_DAY + len(current_session) - len(session)
        neighbours.append((cosine * math.exp(-age_seconds / SECONDS_PER_DAY / lambda_snh), session))

    scores = collections.Counter()
    for similarity, session in sorted(neighbours, reverse=True)[:k]:
        shared_items = set(session) & set(current_session)
        anchor_position = max(find_last_position(item, session) for item in shared_items)
        match_position = max(find_last_position(item, current_session) for item in shared_items)
        match_age = len(current_session) - match_position
        for item in set(session):
            anchor_distance = abs(find_last_position(item, session) - anchor_position)
            scores[item] += similarity * math.exp(-anchor_distance / lambda_inh - match_age / lambda_ipw)
    return scores


@given(SESSION_LISTS, st.integers(1, 8), st.integers(1, 8))
def test_vstan_matches_reference_implementation(sessions, k, sample_size):
    options = {"k": k, "sample_size": sample_size, "lambda_spw": 1.5, "lambda_snh": 3, "lambda_inh": 2, "lambda_ipw": 4}
    expected = compute_reference_vstan_scores(sessions, **options)
    scores = score_last_session("vstan_thesis", options | {"lambda_idf": 0}, sessions)
    assert scores == pytest.approx(expected, rel=1e-4)
