"""Detects sustained drops in each model's hit rate. Detection affects no prediction, and its state is not stored."""

import collections
import functools
import importlib.util
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

HIT_RATE_CUTOFF = 5

# ADWIN receives one hit count per block. Its bound on stationary data is the same, with a 32nd of the calls.
_TARGETS_PER_BLOCK = 32
_WINDOW_BLOCKS = 64  # About the span of the dashboard's accuracy curve.
_HISTORY_BLOCKS = 4 * _WINDOW_BLOCKS
_TREND_BLOCKS = 8
_MIN_HIT_RATE_DROP = 0.04


@functools.cache
def _load_adwin_class() -> Any:
    """Load River's ADWIN from its own module, because importing all of `river.drift` doubles the startup time."""
    import river

    module_path = Path(river.__path__[0], "drift", "adwin.py")
    spec: Any = importlib.util.spec_from_file_location("river.drift.adwin", module_path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.ADWIN


class DriftEvent(NamedTuple):
    """A confirmed drop in the HR@5 of `model`, detected after `target_count` targets had been observed."""

    model: str
    target_count: int
    hit_rate_before: float
    hit_rate_after: float

    def __str__(self) -> str:
        return f"HR@{HIT_RATE_CUTOFF} of {self.model} fell from {self.hit_rate_before:.3f} to {self.hit_rate_after:.3f}"


class _PendingDrop(NamedTuple):
    """A decrease that ADWIN has detected and that is not yet confirmed."""

    start_block_index: int  # The estimated change point.
    hit_rate_before: float


class DriftDetector:
    """Detects drift in the hit rate of each model in `model_names`.

    ADWIN detects a change. It is reported as drift once it has lowered the mean of the last 2,048 targets by 0.04.
    """

    def __init__(self, model_names: Sequence[str]) -> None:
        self._model_names = list(model_names)
        self._change_detectors = [
            _load_adwin_class()(clock=2, min_window_length=2, grace_period=4) for _ in self._model_names
        ]
        self._hit_count_histories = [collections.deque[int](maxlen=_HISTORY_BLOCKS) for _ in self._model_names]
        self._pending_drops: dict[int, _PendingDrop] = {}  # by model index
        self._buffered_ranks: list[np.ndarray] = []
        self._buffered_target_count = 0
        self._block_count = 0

    def observe_ranks(self, ranks: np.ndarray) -> list[DriftEvent]:
        """Process the next targets and return the drifts that they confirm.

        `ranks` has the shape [target, model]. It is buffered without a copy, so the caller must not modify it later.
        """
        self._buffered_ranks.append(ranks)
        self._buffered_target_count += len(ranks)
        if self._buffered_target_count < _TARGETS_PER_BLOCK:
            return []

        events = []
        for hit_counts in self._pop_block_hit_counts():
            self._block_count += 1
            for model_index, hit_count in enumerate(hit_counts):
                self._hit_count_histories[model_index].append(hit_count)
                change_detector = self._change_detectors[model_index]
                change_detector.update(hit_count)
                if change_detector.drift_detected and model_index not in self._pending_drops:
                    self._locate_change_point(model_index)
            for model_index in list(self._pending_drops):
                event = self._confirm_pending_drop(model_index)
                if event is not None:
                    events.append(event)
        return events

    def _pop_block_hit_counts(self) -> list[list[int]]:
        """Remove all complete blocks from the buffer, and return their hit counts as [block][model]."""
        ranks = np.concatenate(self._buffered_ranks)
        self._buffered_target_count %= _TARGETS_PER_BLOCK
        end_index = len(ranks) - self._buffered_target_count
        self._buffered_ranks = [ranks[end_index:]]
        block_ranks = ranks[:end_index]
        is_hit = (block_ranks > 0) & (block_ranks <= HIT_RATE_CUTOFF)
        return is_hit.reshape(-1, _TARGETS_PER_BLOCK, len(self._model_names)).sum(axis=1).tolist()

    def _get_hit_rates(self, model_index: int) -> np.ndarray:
        """Return the hit rate of each recent block, newest first."""
        return np.array(self._hit_count_histories[model_index])[::-1] / _TARGETS_PER_BLOCK

    def _locate_change_point(self, model_index: int) -> None:
        """Estimate when the detected change began, and record it as pending if it is a decrease.

        ADWIN does not report the change point. The estimate is the start of the suffix of blocks whose mean deviates
        most from that of the preceding window, scaled by the square root of its length.
        """
        hit_rates = self._get_hit_rates(model_index)
        suffix_lengths = np.arange(1, min(len(hit_rates) // 2, _WINDOW_BLOCKS) + 1)
        preceding_means = np.array([hit_rates[length : length + _WINDOW_BLOCKS].mean() for length in suffix_lengths])
        suffix_means = np.cumsum(hit_rates[: len(suffix_lengths)]) / suffix_lengths
        deviations = (suffix_means - preceding_means) * np.sqrt(suffix_lengths)
        suffix_index = int(np.abs(deviations).argmax())
        if deviations[suffix_index] < 0:
            self._pending_drops[model_index] = _PendingDrop(
                start_block_index=self._block_count - suffix_index - 1,
                hit_rate_before=float(preceding_means[suffix_index]),
            )

    def _confirm_pending_drop(self, model_index: int) -> DriftEvent | None:
        """Return an event if the model's pending drop is confirmed. An unconfirmed drop expires after one window."""
        drop = self._pending_drops[model_index]
        hit_rates = self._get_hit_rates(model_index)
        elapsed_block_count = self._block_count - drop.start_block_index

        # The window's mean is decreasing if the blocks that entered it last are below those that left it last.
        newest_mean = hit_rates[:_TREND_BLOCKS].mean()
        expired_mean = hit_rates[: _WINDOW_BLOCKS + _TREND_BLOCKS][-_TREND_BLOCKS:].mean()
        window_mean = hit_rates[:_WINDOW_BLOCKS].mean()
        is_confirmed = newest_mean < expired_mean and window_mean <= drop.hit_rate_before - _MIN_HIT_RATE_DROP

        if is_confirmed or elapsed_block_count >= _WINDOW_BLOCKS:
            del self._pending_drops[model_index]
        if not is_confirmed:
            return None

        # A clone has no observations, so the same drop is not reported again.
        self._change_detectors[model_index] = self._change_detectors[model_index].clone()
        return DriftEvent(
            model=self._model_names[model_index],
            target_count=self._block_count * _TARGETS_PER_BLOCK,
            hit_rate_before=drop.hit_rate_before,
            hit_rate_after=float(hit_rates[:elapsed_block_count].mean()),
        )
