"""Samples a worker's accuracy, throughput, latency and size for the dashboard's charts."""

import collections
import time
from typing import Any, NamedTuple

import numpy as np

from ...metrics.accuracy import GAINS_BY_METRIC, PRIMARY_METRICS
from ...monitoring.monitor import WorkerMonitor
from ...monitoring.prometheus import LATENCY_BUCKETS_SECONDS

_MAX_SAMPLES = 1800
_ACCURACY_WINDOW_TARGETS = 2000
_RATE_WINDOW_SAMPLES = 3
_IDLE_AFTER_SECONDS = 5.0
_METRIC_DECIMALS = 4
_LATENCY_QUANTILE = 0.99
_MILLISECONDS_PER_SECOND = 1000
_BYTES_PER_MEGABYTE = 1e6


class _TrafficSnapshot(NamedTuple):
    monotonic_time: float
    message_count: int
    latency_bucket_counts: np.ndarray


class TimeSeriesSampler:
    """Builds time series from the cumulative counters of `monitor`.

    Attributes
    ----------
    samples
        The latest samples, oldest first, in the form that `/live.json` returns.
    cumulative_metrics
        The accuracy since the process started, as of the latest sample.
    """

    def __init__(self, monitor: WorkerMonitor) -> None:
        self._monitor = monitor
        self._last_message_time = time.monotonic()
        self._is_finished = False
        rank_counts = self._read_rank_counts()
        self.samples = collections.deque[dict[str, Any]](maxlen=_MAX_SAMPLES)
        self.cumulative_metrics = _compute_accuracy(rank_counts)
        # Cumulative rank counts at earlier samples. Each has more targets than the one before it.
        self._rank_count_history = collections.deque([rank_counts])
        self._traffic_history = collections.deque([self._read_traffic()], maxlen=_RATE_WINDOW_SAMPLES + 1)

    @property
    def worker_status(self) -> str:
        """The status that the dashboard displays."""
        if self._is_finished:
            return "finished"
        if not self._monitor.is_ready:
            return "not ready"
        if not self._monitor.is_alive:
            return "stalled"
        return "live" if time.monotonic() - self._last_message_time < _IDLE_AFTER_SECONDS else "no messages"

    def record_sample(self) -> None:
        """Append one sample, unless the previous one already covers the end of the input."""
        if self._is_finished:
            return
        is_final_sample = self._monitor.is_finished  # Read first, so that the final sample has the final counts.
        rank_counts = self._read_rank_counts()
        traffic = self._read_traffic()
        window_rank_counts = self._advance_accuracy_window(rank_counts)
        if traffic.message_count > self._traffic_history[-1].message_count:
            self._last_message_time = traffic.monotonic_time
        self._traffic_history.append(traffic)
        oldest_traffic = self._traffic_history[0]
        elapsed_seconds = traffic.monotonic_time - oldest_traffic.monotonic_time

        statuses = self._monitor.partitions.statuses.values()
        lags = [status.lag_records for status in statuses if status.lag_records is not None]
        engine_stats = [status.engine.get_stats() for status in statuses]
        self.cumulative_metrics = _compute_accuracy(rank_counts)
        self.samples.append(
            {
                "time": round(time.time(), 3),
                "recent": _compute_accuracy(window_rank_counts),
                "throughput": (traffic.message_count - oldest_traffic.message_count) / elapsed_seconds,
                "latency": _estimate_latency_ms(traffic.latency_bucket_counts - oldest_traffic.latency_bucket_counts),
                "lag": sum(lags) if lags else None,
                "users": sum(stats.user_count for stats in engine_stats),
                "memory": sum(stats.allocated_bytes for stats in engine_stats) / _BYTES_PER_MEGABYTE,
            }
        )
        self._is_finished = is_final_sample

    def _advance_accuracy_window(self, rank_counts: np.ndarray) -> np.ndarray:
        """Return the part of the cumulative `rank_counts` that is in the sliding window.

        The window is a number of targets and not a duration, so recent accuracy is constant while no events arrive.
        """
        history = self._rank_count_history
        target_count = _count_targets(rank_counts)
        if target_count > _count_targets(history[-1]):
            history.append(rank_counts)
        while len(history) > 1 and target_count - _count_targets(history[1]) >= _ACCURACY_WINDOW_TARGETS:
            history.popleft()
        return rank_counts - history[0]

    def _read_rank_counts(self) -> np.ndarray:
        """Return the target counts by [model, rank], with a last row for the predictions made on request."""
        counters = self._monitor.counters
        return np.vstack([counters.rank_counts.sum(axis=1), counters.request_rank_counts.sum(axis=0)])

    def _read_traffic(self) -> _TrafficSnapshot:
        return _TrafficSnapshot(
            monotonic_time=time.monotonic(),
            message_count=int(self._monitor.outcome_counts.sum()),
            latency_bucket_counts=np.array(self._monitor.engine_latency.bucket_counts),
        )


def _count_targets(rank_counts: np.ndarray) -> int:
    return int(rank_counts[0].sum())


def _compute_accuracy(rank_counts: np.ndarray) -> dict[str, Any]:
    """Return the number of targets, and each primary metric for each row of `rank_counts`."""
    target_counts = rank_counts.sum(axis=1).tolist()
    accuracy: dict[str, Any] = {"targets": _count_targets(rank_counts)}
    for metric_name in PRIMARY_METRICS:
        gains = (rank_counts @ GAINS_BY_METRIC[metric_name]).tolist()
        accuracy[metric_name] = [
            round(gain / target_count, _METRIC_DECIMALS) if target_count else None
            for gain, target_count in zip(gains, target_counts, strict=True)
        ]
    return accuracy


def _estimate_latency_ms(bucket_counts: np.ndarray) -> float | None:
    """Return `_LATENCY_QUANTILE` of a histogram, interpolated within its bucket as Prometheus does."""
    if not bucket_counts.any():
        return None
    cumulative_counts = [0, *bucket_counts.cumsum()]
    upper_bounds = [0, *LATENCY_BUCKETS_SECONDS, LATENCY_BUCKETS_SECONDS[-1]]  # +Inf is clamped to the last bound.
    seconds = np.interp(_LATENCY_QUANTILE * bucket_counts.sum(), cumulative_counts, upper_bounds)
    return _MILLISECONDS_PER_SECOND * float(seconds)
