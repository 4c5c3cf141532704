"""Measures recovery from abrupt concept drift, simulated by appending one user's history to another's."""

import dataclasses
import itertools
from typing import NamedTuple

import numpy as np
import polars as pl

from ..datasets.dataset import Dataset
from ..evaluation.prequential import PrequentialEvaluation
from ..metrics.intervals import ClusteredSample, Estimate
from ..settings import EngineSettings

SMOOTHING_WINDOW_EVENTS = 50
MIN_USER_EVENTS = 200
_MAX_USER_COUNT = 4
_MAX_EVENTS_AFTER_DRIFT = 2000
_RANK_CUTOFF = 5
_RECOVERY_FRACTION = 0.9
_SECONDS_PER_WEEK = 604800


class DriftRecovery(NamedTuple):
    """One model's HR@5 after the drift.

    Attributes
    ----------
    hit_rate_curve
        HR@5 over all user pairs, in the window of `SMOOTHING_WINDOW_EVENTS` that starts at each event after the drift.
    cold_start_curve
        The same curve for the second user's events without the first user's history.
    steady_state_hit_rate
        HR@5 on the second half of the cold-start events.
    target_count
        The number of targets after the drift, over all user pairs.
    """

    hit_rate_curve: np.ndarray
    cold_start_curve: np.ndarray
    steady_state_hit_rate: Estimate
    target_count: int

    def count_events_to_recover(self, *, cold_start: bool = False) -> int | None:
        """Return the midpoint of the first window that reaches 90% of the steady state, or None if none does.

        `cold_start` selects `cold_start_curve` instead of `hit_rate_curve`.
        """
        curve = self.cold_start_curve if cold_start else self.hit_rate_curve
        window_indices = np.flatnonzero(curve >= _RECOVERY_FRACTION * self.steady_state_hit_rate.value)
        if len(window_indices) == 0:
            return None
        return int(window_indices[0]) + SMOOTHING_WINDOW_EVENTS // 2


def _compute_tail_hits(
    dataset: Dataset, events: pl.DataFrame, settings: EngineSettings, row_count: int
) -> dict[str, np.ndarray]:
    """Evaluate `events`. Return each model's last `row_count` results: 1 for a hit, 0 for a miss, NaN for no target."""
    evaluation = PrequentialEvaluation(dataclasses.replace(dataset, frame=events), settings).run()
    ranks = evaluation.ranks[-row_count:]
    hits = np.where(evaluation.is_target[-row_count:, None], (ranks > 0) & (ranks <= _RANK_CUTOFF), np.nan)
    return {name: hits[:, index] for name, index in evaluation.reported_model_indices.items()}


def _concatenate_histories(first_events: pl.DataFrame, second_events: pl.DataFrame) -> pl.DataFrame:
    """Return `first_events` followed by `second_events`, all attributed to the first user."""
    # A shift by whole weeks preserves the second user's times of day and days of the week.
    week_count = (first_events["ts"][-1] - second_events["ts"][0]) // _SECONDS_PER_WEEK + 1
    shifted_events = second_events.with_columns(
        user=pl.lit(first_events["user"][0]), ts=pl.col("ts") + week_count * _SECONDS_PER_WEEK
    )
    return pl.concat([first_events, shifted_events])


def _compute_moving_hit_rate(hits: np.ndarray) -> np.ndarray:
    """Return the hit rate of `hits`, which has shape [run, event], in each window of events."""
    window = np.ones(SMOOTHING_WINDOW_EVENTS)
    hit_counts = np.convolve(np.nansum(hits, axis=0), window, "valid")
    target_counts = np.convolve(np.isfinite(hits).sum(axis=0), window, "valid")
    return hit_counts / target_counts.clip(1)


def _estimate_steady_state(cold_start_hits: np.ndarray) -> Estimate:
    second_half = cold_start_hits[:, -(cold_start_hits.shape[1] // 2) :]
    target_hits = second_half[np.isfinite(second_half)]
    if len(target_hits) == 0:
        return Estimate(0.0)
    return ClusteredSample(np.zeros(len(target_hits)), np.zeros(len(target_hits))).estimate_mean(target_hits)


def measure_drift_recovery(dataset: Dataset, settings: EngineSettings) -> dict[str, DriftRecovery]:
    """Measure the recovery of each model of `settings`, over all ordered pairs of the most active users of `dataset`.

    The result is empty unless two users have at least `MIN_USER_EVENTS` events each.
    """
    events = dataset.events.with_columns(pl.col("user").cast(pl.String))
    eligible_users = events.group_by("user").len().filter(pl.col("len") >= MIN_USER_EVENTS)
    top_users = eligible_users.sort("len", "user", descending=True).head(_MAX_USER_COUNT)
    if len(top_users) < 2:
        return {}
    row_count = min(_MAX_EVENTS_AFTER_DRIFT, *top_users["len"])
    histories = [events.filter(user=user_id) for user_id in top_users["user"]]

    drift_runs = []
    for first_history, second_history in itertools.permutations(histories, 2):
        combined_history = _concatenate_histories(first_history, second_history.head(row_count))
        drift_runs.append(_compute_tail_hits(dataset, combined_history, settings, row_count))
    cold_start_runs = [
        _compute_tail_hits(dataset, history.head(row_count), settings, row_count) for history in histories
    ]

    recoveries = {}
    for model_name in drift_runs[0]:
        drift_hits = np.array([run[model_name] for run in drift_runs])
        cold_start_hits = np.array([run[model_name] for run in cold_start_runs])
        recoveries[model_name] = DriftRecovery(
            hit_rate_curve=_compute_moving_hit_rate(drift_hits),
            cold_start_curve=_compute_moving_hit_rate(cold_start_hits),
            steady_state_hit_rate=_estimate_steady_state(cold_start_hits),
            target_count=int(np.isfinite(drift_hits).sum()),
        )
    return recoveries
