"""Cluster-robust 95% confidence intervals for means over targets."""

import math
from typing import NamedTuple

import numpy as np

MIN_TARGET_COUNT = 30
"""The effective number of targets that a confidence interval needs."""

_MIN_CLUSTER_COUNT = 4
_RUN_COUNT = 12
_SECONDS_PER_DAY = 86400
_NORMAL_CRITICAL_VALUE = 1.959964  # two-sided, 95%

_DESCRIPTIONS_BY_CLUSTER_UNIT = {
    "user": "The 95% intervals hold for other users like these.",
    "day": "The 95% intervals hold for other days like these. There are too few users to speak for others.",
    "run": "The 95% intervals allow for chance alone. There are too few users and days to speak for others.",
}


class Estimate(NamedTuple):
    """A point estimate `value` with its 95% confidence interval. `low` and `high` are None without enough data."""

    value: float
    low: float | None = None
    high: float | None = None

    @property
    def sign(self) -> int:
        """1 if the whole interval is above zero, -1 if it is below zero, and otherwise 0."""
        if self.low is None or self.high is None:
            return 0
        if self.low > 0:
            return 1
        return -1 if self.high < 0 else 0


def approximate_t_critical_value(degrees_of_freedom: float) -> float:
    """Return the two-sided 95% critical value of Student's t distribution, by the Cornish-Fisher expansion.

    The error is below 1% if `degrees_of_freedom` is at least 3.
    """
    return (
        _NORMAL_CRITICAL_VALUE
        + 2.372 / degrees_of_freedom
        + 2.823 / degrees_of_freedom**2
        + 2.556 / degrees_of_freedom**3
    )


def _compute_effective_size(weights: np.ndarray) -> float:
    """Return Kish's effective sample size: the number of equally weighted units that are equivalent to `weights`."""
    return float(weights.sum() ** 2 / (weights @ weights)) if len(weights) else 0.0


class ClusteredSample:
    """A sample of targets that are correlated within clusters and independent between them.

    A cluster is a user. With too few users it is a day, and with too few days it is a run of consecutive targets.
    `cluster_unit` is "user", "day" or "run" accordingly.

    Parameters
    ----------
    user_ids
        The user of each target, in the order of the dataset.
    timestamps
        The time of each target, in seconds.
    weights
        The weight of each target. The default is 1.
    """

    def __init__(self, user_ids: np.ndarray, timestamps: np.ndarray, weights: np.ndarray | None = None) -> None:
        target_count = len(user_ids)
        self._user_ids = user_ids
        self._timestamps = timestamps
        self._weights = np.ones(target_count) if weights is None else weights
        self._effective_target_count = _compute_effective_size(self._weights)

        labels_by_unit = {
            "user": user_ids,
            "day": timestamps // _SECONDS_PER_DAY,
            "run": np.arange(target_count) * _RUN_COUNT // max(target_count, 1),
        }
        for cluster_unit, labels in labels_by_unit.items():
            self.cluster_unit = cluster_unit
            self._cluster_indices = np.unique(labels, return_inverse=True)[1]
            self._cluster_weights = np.bincount(self._cluster_indices, self._weights)
            self._effective_cluster_count = _compute_effective_size(self._cluster_weights)
            if self._effective_cluster_count >= _MIN_CLUSTER_COUNT:
                break

    def __len__(self) -> int:
        return len(self._user_ids)

    @property
    def has_enough_data(self) -> bool:
        """Whether there are enough targets and clusters for a confidence interval."""
        return self._effective_target_count >= MIN_TARGET_COUNT and self._effective_cluster_count >= _MIN_CLUSTER_COUNT

    @property
    def interval_description(self) -> str:
        """A sentence for reports that states which population the intervals generalize to."""
        if not self.has_enough_data:
            return f"There is too little data for intervals, which need {MIN_TARGET_COUNT} targets."
        return _DESCRIPTIONS_BY_CLUSTER_UNIT[self.cluster_unit]

    def select_targets(self, mask: np.ndarray) -> ClusteredSample:
        """Return the sample of the targets in `mask`. Its cluster unit is chosen independently."""
        return ClusteredSample(self._user_ids[mask], self._timestamps[mask], self._weights[mask])

    def estimate_mean(self, gains: np.ndarray) -> Estimate:
        """Estimate the mean of `gains`, which has a value from 0 to 1 for each target."""
        return self._estimate_bounded_mean(gains, lower_bound=0, pseudo_count=2)

    def estimate_paired_difference(self, gains: np.ndarray, baseline_gains: np.ndarray) -> Estimate:
        """Estimate the mean of `gains` minus `baseline_gains`, which are measured on the same targets."""
        return self._estimate_bounded_mean(gains - baseline_gains, lower_bound=-1, pseudo_count=1)

    def _estimate_bounded_mean(self, values: np.ndarray, lower_bound: int, pseudo_count: int) -> Estimate:
        """Estimate the mean of `values`, which range from `lower_bound` to 1."""
        cluster_sums = np.bincount(self._cluster_indices, values * self._weights)
        mean = float(cluster_sums.sum() / self._cluster_weights.sum())
        if not self.has_enough_data:
            return Estimate(mean)

        # The jackknife variance is too small if the clusters agree by chance, so the interval is widened to include
        # the one for independent targets.
        margin = self._compute_jackknife_margin(cluster_sums)
        independent_low, independent_high = self._compute_agresti_coull_interval(
            values, mean, lower_bound, pseudo_count
        )
        low = min(mean - margin, independent_low)
        high = max(mean + margin, independent_high)
        return Estimate(mean, max(low, lower_bound), min(high, 1))

    def _compute_jackknife_margin(self, cluster_sums: np.ndarray) -> float:
        """Return the half-width of the leave-one-cluster-out jackknife interval."""
        remaining_weights = self._cluster_weights.sum() - self._cluster_weights
        leave_one_out_means = (cluster_sums.sum() - cluster_sums) / remaining_weights
        standard_error = math.sqrt((len(cluster_sums) - 1) * leave_one_out_means.var())
        return approximate_t_critical_value(self._effective_cluster_count - 1) * standard_error

    def _compute_agresti_coull_interval(
        self, values: np.ndarray, mean: float, lower_bound: int, pseudo_count: int
    ) -> tuple[float, float]:
        """Return the interval for independent targets, adding `pseudo_count` observations at `lower_bound` and at 1."""
        target_count = self._effective_target_count
        mean_square = float(values**2 @ self._weights / self._cluster_weights.sum())
        adjusted_count = target_count + 2 * pseudo_count
        adjusted_mean = (target_count * mean + pseudo_count * (1 + lower_bound)) / adjusted_count
        adjusted_mean_square = (target_count * mean_square + pseudo_count * (1 + lower_bound**2)) / adjusted_count
        margin = _NORMAL_CRITICAL_VALUE * math.sqrt((adjusted_mean_square - adjusted_mean**2) / adjusted_count)
        return adjusted_mean - margin, adjusted_mean + margin
