"""Computes and renders accuracy curves: over the dataset, over a user's history, and by day."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import polars as pl

from ...models.registry import BASELINES
from ..evaluation.prequential import PrequentialEvaluation
from ..metrics.intervals import MIN_TARGET_COUNT
from .document import ChartSeries, render_chart, render_paragraph, render_section

_SECONDS_PER_DAY = 86_400
_MAX_LEARNING_CURVE_BINS = 40


def compute_metric_curves(
    evaluation: PrequentialEvaluation,
    metric: str,
    x_values: np.ndarray,
    min_target_count: int,
    model_names: Iterable[str],
    max_gap: float = 0,
) -> ChartSeries:
    """Compute each model's mean of a metric over the targets that share an x value.

    Parameters
    ----------
    evaluation
        A completed evaluation.
    metric
        The name of the metric, such as "hr@5".
    x_values
        The x value of each target.
    min_target_count
        An x value with fewer targets is omitted.
    model_names
        The models to include.
    max_gap
        If not zero, the line breaks between points whose x values differ by more than this.

    Returns
    -------
    ChartSeries
        The points of each model. It is empty if no x value has enough targets.
    """
    bin_values, bin_indices, target_counts = np.unique(x_values, return_inverse=True, return_counts=True)
    has_enough_targets = target_counts >= min_target_count
    if not has_enough_targets.any():
        return {}
    plotted_x_values = bin_values[has_enough_targets]
    break_indices = (np.flatnonzero(np.diff(plotted_x_values) > max_gap) + 1).tolist() if max_gap else []

    series = {}
    for model_name in model_names:
        means = np.bincount(bin_indices, evaluation.get_gains(model_name, metric)) / target_counts
        points: list[Any] = np.column_stack([plotted_x_values, means[has_enough_targets].round(4)]).tolist()
        # Insert from the end, so that the remaining indices stay valid.
        for index in reversed(break_indices):
            points.insert(index, [points[index][0] - max_gap, None])
        series[model_name] = points
    return series


def _render_curves(series: ChartSeries, **options: object) -> str:
    return render_chart(series, **options) if series else render_paragraph("No point has enough targets to be drawn.")


def _build_annotations(evaluation: PrequentialEvaluation) -> list[dict[str, Any]]:
    """Return a chart annotation for each drift of the primary model and each promoted model version."""
    annotations = [
        {"x": drift.target_count, "kind": "drift", "text": str(drift)}
        for drift in evaluation.detect_drift()
        if drift.model == evaluation.primary_model_name
    ]
    if evaluation.retraining:
        cumulative_target_counts = np.cumsum(evaluation.is_target)
        annotations += [
            {"x": int(cumulative_target_counts[message_count - 1]), "kind": "version", "text": metadata.version}
            for message_count, metadata in evaluation.retraining.version_history
            if metadata.promoted
        ]
    return annotations


def _render_dataset_learning_curve(evaluation: PrequentialEvaluation, target_count: int) -> str:
    bin_count = max(min(target_count // MIN_TARGET_COUNT, _MAX_LEARNING_CURVE_BINS), 1)
    bin_indices = np.arange(target_count) * bin_count // target_count
    bin_centers = ((bin_indices + 0.5) * target_count / bin_count).round()
    annotations = _build_annotations(evaluation)
    series = compute_metric_curves(
        evaluation, "mrr@10", bin_centers, MIN_TARGET_COUNT, evaluation.reported_model_indices
    )
    return render_section(
        "Learning curve over the log",
        f"MRR@10 in {bin_count} equal parts.",
        _render_curves(series, lead=evaluation.primary_model_name, marks=annotations, xTitle="targets so far"),
    )


def _render_user_learning_curve(evaluation: PrequentialEvaluation, targets: pl.DataFrame) -> str:
    user_target_numbers = targets.select(pl.int_range(1, pl.len() + 1).over("user")).to_series().to_numpy()
    log2_bins = np.log2(user_target_numbers).astype(int)
    # With few users the first bins are too small, so they are merged until they have MIN_TARGET_COUNT targets.
    last_merged_bin = np.searchsorted(np.cumsum(np.bincount(log2_bins)), MIN_TARGET_COUNT)
    log2_bins[log2_bins <= last_merged_bin] = 0
    series = compute_metric_curves(evaluation, "mrr@10", log2_bins, MIN_TARGET_COUNT, evaluation.reported_model_indices)
    return render_section(
        "Learning curve of a user",
        "MRR@10 by how much the user had been seen, from their first target on. Each point covers the targets up to "
        "the next. Fewer users reach the right-hand end.",
        _render_curves(series, lead=evaluation.primary_model_name, x="power", xTitle="the user's targets so far"),
    )


def _render_daily_hit_ratio(evaluation: PrequentialEvaluation, targets: pl.DataFrame) -> str:
    day_starts = targets["ts"].to_numpy() // _SECONDS_PER_DAY * _SECONDS_PER_DAY
    _, daily_target_counts = np.unique(day_starts, return_counts=True)
    plotted_day_count = (daily_target_counts >= MIN_TARGET_COUNT).sum()
    # Daily values are noisy, so a line for every model would be unreadable.
    model_names = dict.fromkeys((*BASELINES, evaluation.primary_model_name))
    series = compute_metric_curves(
        evaluation, "hr@5", day_starts, MIN_TARGET_COUNT, model_names, max_gap=_SECONDS_PER_DAY
    )
    return render_section(
        "Hit ratio per day",
        f"HR@5 on each day, in UTC, that has at least {MIN_TARGET_COUNT} targets: "
        f"{plotted_day_count:,} of the {len(daily_target_counts):,} that have any. The lines break at the others.",
        _render_curves(series, lead=evaluation.primary_model_name, x="date"),
    )


def render_curve_sections(evaluation: PrequentialEvaluation, targets: pl.DataFrame) -> list[str]:
    """Return the HTML section of each curve. `targets` is the result of `evaluation.build_target_frame()`."""
    return [
        _render_dataset_learning_curve(evaluation, len(targets)),
        _render_user_learning_curve(evaluation, targets),
        _render_daily_hit_ratio(evaluation, targets),
    ]
