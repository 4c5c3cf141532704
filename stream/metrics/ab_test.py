"""A/B comparison: HR and MRR of impressions by surface and variant, and the differences between variants."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..engine import MOMENTS, Engine
from .accuracy import GAINS_BY_METRIC, compute_metrics
from .intervals import approximate_t_critical_value

MIN_USER_COUNT = 20
"""The number of users that each of two variants needs for their difference to have a confidence interval."""

COMPARED_METRICS = {"hr": "hr@20", "mrr": "mrr@20"}
"""Full metric names by short name. An impression has at most 20 items, so this cutoff covers all of them."""


def get_metric_moments(metric_name: str, rank_counts: np.ndarray, moments: np.ndarray) -> dict[str, float]:
    """Return the sums over users from which the variance of a metric is computed.

    Parameters
    ----------
    metric_name
        A key of `COMPARED_METRICS`.
    rank_counts
        The number of targets at each rank.
    moments
        The sums of all metrics, in the order of `MOMENTS`.

    Returns
    -------
    dict
        With g a user's total gain and n their number of targets, the sums of g (`total`), 1 (`users`),
        n ** 2 (`targets_squared`), g * n (`by_targets`) and g ** 2 (`squared`).
    """
    moments_by_name: dict[str, float] = dict(zip(MOMENTS, moments.tolist(), strict=True))
    return {
        "total": float(rank_counts @ GAINS_BY_METRIC[COMPARED_METRICS[metric_name]]),
        "users": moments_by_name["users"],
        "targets_squared": moments_by_name["targets_squared"],
        "by_targets": moments_by_name[f"{metric_name}_by_targets"],
        "squared": moments_by_name[f"{metric_name}_squared"],
    }


@dataclass(frozen=True)
class _VariantTotals:
    """The impression totals of one variant on one surface, summed over partitions."""

    surface: str
    variant: str
    rank_counts: np.ndarray
    moments: np.ndarray

    @property
    def target_count(self) -> int:
        return int(self.rank_counts.sum())

    @property
    def user_count(self) -> int:
        return round(self.moments[MOMENTS.index("users")])

    def compute_mean(self, metric_name: str) -> float:
        return get_metric_moments(metric_name, self.rank_counts, self.moments)["total"] / self.target_count

    def compute_variance(self, metric_name: str) -> float:
        """Return the variance of the mean, which is a ratio of two sums over independent users."""
        mean = self.compute_mean(metric_name)
        sums = get_metric_moments(metric_name, self.rank_counts, self.moments)
        squared_residual_sum = sums["squared"] - 2 * mean * sums["by_targets"] + mean**2 * sums["targets_squared"]
        return max(squared_residual_sum, 0) / self.target_count**2 * self.user_count / (self.user_count - 1)

    def to_dict(self) -> dict[str, Any]:
        return {
            "surface": self.surface,
            "variant": self.variant,
            "targets": self.target_count,
            "users": self.user_count,
            **compute_metrics(self.rank_counts),
        }


def compare_variants(engines: Sequence[Engine]) -> dict[str, list[dict[str, Any]]]:
    """Compare the variants that `engines` have scored impressions of.

    Returns
    -------
    dict
        `variants` has the metrics of each variant on each surface. `differences` has an entry for each compared metric
        and each pair of variants on one surface. Its `interval` is the 95% confidence interval, or None if a variant
        has fewer than `MIN_USER_COUNT` users or the variance is zero.
    """
    variants = _sum_variant_totals(engines)
    differences = [
        _compute_difference(control, treatment, metric_name)
        for control, treatment in itertools.combinations(variants, 2)
        if control.surface == treatment.surface
        for metric_name in COMPARED_METRICS
    ]
    return {"variants": [variant.to_dict() for variant in variants], "differences": differences}


def _sum_variant_totals(engines: Sequence[Engine]) -> list[_VariantTotals]:
    """Return the totals of each variant that has a target, sorted by surface and variant."""
    totals_by_engine = [engine.get_stats().impression_totals for engine in engines]
    labels = {label for engine_totals in totals_by_engine for label in engine_totals}
    variants = []
    for label in sorted(labels):
        surface, variant = label
        label_totals = [engine_totals[label] for engine_totals in totals_by_engine if label in engine_totals]
        rank_counts = np.sum([totals.rank_counts for totals in label_totals], axis=0)
        moments = np.sum([totals.moments for totals in label_totals], axis=0)
        if rank_counts.sum():
            variants.append(_VariantTotals(surface, variant, rank_counts, moments))
    return variants


def _compute_difference(control: _VariantTotals, treatment: _VariantTotals, metric_name: str) -> dict[str, Any]:
    """Return the metric of `treatment` minus that of `control`, with its confidence interval."""
    difference = treatment.compute_mean(metric_name) - control.compute_mean(metric_name)
    user_count = min(control.user_count, treatment.user_count)
    interval = None
    if user_count >= MIN_USER_COUNT:
        variance = control.compute_variance(metric_name) + treatment.compute_variance(metric_name)
        if variance:
            margin = approximate_t_critical_value(user_count - 1) * math.sqrt(variance)
            interval = [difference - margin, difference + margin]
    return {
        "surface": control.surface,
        "variant": treatment.variant,
        "against": control.variant,
        "figure": metric_name,
        "difference": difference,
        "interval": interval,
    }
