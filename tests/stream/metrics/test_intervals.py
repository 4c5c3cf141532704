"""Confidence intervals, checked on simulated targets whose true mean is known."""

import numpy as np
import pytest
from nextapp.stream.metrics.intervals import ClusteredSample, Estimate, approximate_t_critical_value

TRIAL_COUNT = 400
SECONDS_PER_DAY = 86400


def simulate_sample(rng, user_count, day_count, daily_target_count, hit_rate):
    """Return a sample and the hit probability of each of its targets.

    The probability varies by user if there are enough users to estimate that variance, and otherwise by day if there
    are enough days. With many users, their activity is log-normal, so that some have many times more targets.
    """
    activity_sigma = 0.7 if user_count > 9 else 0.0
    user_activity = rng.lognormal(0, activity_sigma, (user_count, 1))
    target_counts = rng.poisson(daily_target_count * user_activity, (user_count, day_count))
    user_ids, days = (np.repeat(indices.ravel(), target_counts.ravel()) for indices in np.indices(target_counts.shape))

    max_effect = min(hit_rate, 1 - hit_rate) / 2
    user_effects = rng.uniform(-max_effect, max_effect, user_count)
    day_effects = rng.uniform(-max_effect, max_effect, day_count)
    probabilities = np.full(len(user_ids), hit_rate)
    if user_count > 4:
        probabilities += user_effects[user_ids]
    if user_count < 4 and day_count > 4:
        probabilities += day_effects[days]

    timestamps = (days + rng.random(len(days))) * SECONDS_PER_DAY
    order = np.argsort(timestamps)
    return ClusteredSample(user_ids[order], timestamps[order]), probabilities[order]


def create_single_user_sample(target_count):
    return ClusteredSample(np.zeros(target_count), np.arange(target_count))


@pytest.mark.parametrize("hit_rate", [0.02, 0.5])
@pytest.mark.parametrize(
    ("user_count", "day_count", "daily_target_count"),
    [(1, 1, 60), (1, 1, 900), (1, 2, 32), (1, 6, 100), (2, 30, 40), (3, 1, 50), (6, 1, 200), (16, 9, 20), (300, 2, 3)],
)
def test_intervals_have_about_95_percent_coverage(user_count, day_count, daily_target_count, hit_rate):
    rng = np.random.default_rng(0)
    is_mean_covered = []
    is_difference_covered = []
    for _ in range(TRIAL_COUNT):
        sample, probabilities = simulate_sample(rng, user_count, day_count, daily_target_count, hit_rate)
        hits = rng.random(len(probabilities)) < probabilities
        baseline_hits = hits & (rng.random(len(hits)) < 0.9)
        mean = sample.estimate_mean(hits.astype(float))
        difference = sample.estimate_paired_difference(hits.astype(float), baseline_hits.astype(float))
        is_mean_covered.append(mean.low <= hit_rate <= mean.high)
        is_difference_covered.append(difference.low <= hit_rate / 10 <= difference.high)

    assert np.mean(is_mean_covered) >= 0.925
    assert np.mean(is_difference_covered) >= 0.925
    if hit_rate >= 0.1:  # The intervals are conservative for rare hits.
        assert np.mean(is_mean_covered) <= 0.99


def test_sample_below_min_target_count_has_no_interval():
    sample = create_single_user_sample(29)
    assert sample.estimate_mean(np.ones(29)) == Estimate(1.0)
    assert "too little data" in sample.interval_description


def test_mean_of_constant_gains_has_nonzero_width():
    assert create_single_user_sample(60).estimate_mean(np.zeros(60)).high > 0.05


def test_difference_of_identical_gains_has_interval_around_zero():
    difference = create_single_user_sample(60).estimate_paired_difference(np.ones(60), np.ones(60))
    assert difference.low < 0 < difference.high
    assert difference.sign == 0


@pytest.mark.parametrize(("degrees_of_freedom", "expected"), [(3, 3.182), (10, 2.228), (1000, 1.962)])
def test_t_critical_value_matches_table(degrees_of_freedom, expected):
    assert approximate_t_critical_value(degrees_of_freedom) == pytest.approx(expected, rel=0.01)
