"""`nextapp study thesis`: the experiments of Wiegrebe's "What Next?" (2021)."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import msgspec
import numpy as np
import polars as pl

from ...models.registry import BASELINES, SEQUENCE_LEVEL_OPTIONS
from ..metrics.accuracy import GAINS_BY_METRIC, HIT_RATE_CUTOFFS
from ..metrics.intervals import MIN_TARGET_COUNT, ClusteredSample, Estimate
from ..reports.formatting import describe_difference, format_cell
from ..settings import EngineSettings, SplitSettings
from .protocol import HoldoutPredictions, build_holdout_settings, run_holdout_evaluation, split_sessions
from .results import (
    BASELINE_MODEL_NAME,
    Experiment,
    ExperimentResult,
    PaperReference,
    describe_best_model,
    describe_insufficient_targets,
)
from .sessions import drop_session_markers, tokenize_sessions

NON_NEURAL_MODELS = (
    "ar_thesis",
    "sr_thesis",
    "sr_br",
    "ct_thesis",
    "sknn_thesis",
    "stan_thesis",
    "vstan_thesis",
    "vstan_ebr",
)
NEURAL_MODELS = ("gru4rec_thesis", "gru4rec_r", "hgru4rec_thesis")
THESIS_REFERENCE = PaperReference(
    citation=(
        "Simon Wiegrebe, “What next? Modeling human behavior using smartphone usage data and (deep) recommender "
        "systems”, master's thesis, LMU Munich, 2021"
    ),
    protocol_description=(
        "Models are trained on each user's earlier sessions and then frozen, and predict every event of the last "
        "sessions but their first. Unless the log is split at a time, each figure is the mean over several periods "
        "of it."
    ),
    term_definitions={
        "session": "A user's events with no long pause between them.",
        "frozen": "It learns nothing from the test.",
    },
)
_MAX_REPORTED_POSITION = 10
_METRICS_WITH_INTERVALS = ("hr@1", "hr@10", "mrr@10")
_INSUFFICIENT_TARGETS_ADVICE = "Raise --test-sessions, or lower --windows."


def _concatenate_arrays(arrays: Iterable[np.ndarray]) -> np.ndarray:
    """Concatenate `arrays`. Unlike `np.concatenate`, accept an empty sequence."""
    return np.concatenate(list(arrays) or [np.zeros(0, int)])


class _TargetSet:
    """The targets of several windows, weighted so that each window contributes equally.

    Parameters
    ----------
    windows
        The predictions for each window.
    min_session_length
        Targets in shorter sessions are excluded.
    categories
        If given, any item of the target's category is a hit.
    """

    def __init__(
        self,
        windows: Sequence[HoldoutPredictions],
        *,
        min_session_length: int = 0,
        categories: Mapping[str, str] | None = None,
    ) -> None:
        self._categories = categories
        self._masked_windows: list[tuple[HoldoutPredictions, np.ndarray]] = []
        for window in windows:
            mask = window.session_lengths >= min_session_length
            if mask.any():
                self._masked_windows.append((window, mask))
        self.sample = ClusteredSample(
            _concatenate_arrays(window.user_keys[mask] for window, mask in self._masked_windows),
            _concatenate_arrays(window.timestamps[mask] for window, mask in self._masked_windows),
            _concatenate_arrays(np.full(mask.sum(), 1 / mask.sum()) for _, mask in self._masked_windows),
        )

    def compute_gains(self, model_name: str, metric: str) -> np.ndarray:
        """Return the value of `metric` that `model_name` achieves on each target."""
        ranks = _concatenate_arrays(
            window.compute_ranks(model_name, self._categories)[mask] for window, mask in self._masked_windows
        )
        return GAINS_BY_METRIC[metric][ranks]

    def estimate_metric(self, model_name: str, metric: str) -> Estimate:
        """Return the mean of `metric` for `model_name`, with its confidence interval."""
        return self.sample.estimate_mean(self.compute_gains(model_name, metric))

    def build_table_row(self, model_name: str) -> dict[str, Any]:
        """Return every metric of `model_name`, averaged over the windows. The set must not be empty."""
        window_metrics = [
            window.compute_metrics(model_name, mask, self._categories) for window, mask in self._masked_windows
        ]
        means = {
            metric: float(np.mean([metrics[metric] or 0 for metrics in window_metrics])) for metric in window_metrics[0]
        }
        return means | {metric: self.estimate_metric(model_name, metric) for metric in _METRICS_WITH_INTERVALS}


class ThesisStudy:
    """Runs the thesis' experiments. Each `run_*` method returns the results of one experiment.

    Parameters
    ----------
    events
        The output of `sessionize_dataset`.
    settings
        Provides the model options and the session markers.
    split_settings
        How the sessions are filtered and split.
    models
        The names of the models to evaluate. The baseline is always added.
    categories
        The category of each item. It may be empty.
    split_at
        A timestamp at which to split once, instead of splitting each window.
    device
        The torch device on which neural models are trained.
    """

    def __init__(
        self,
        events: pl.DataFrame,
        settings: EngineSettings,
        split_settings: SplitSettings,
        *,
        models: Sequence[str],
        categories: Mapping[str, str],
        split_at: float | None = None,
        device: str = "cpu",
    ) -> None:
        self._events = events
        self._settings = settings
        self._split_settings = split_settings
        self._model_names = list(dict.fromkeys([*models, BASELINE_MODEL_NAME]))
        self._holdout_settings = build_holdout_settings(settings, self._model_names)
        self._categories = categories
        self._split_at = split_at
        self._device = device

    def run_next_item_experiment(self) -> list[ExperimentResult]:
        """Compare the models on next-item prediction. This is the main experiment."""
        experiment = Experiment("main", "Next item", "Which model best predicts the next item?")
        return [self._build_result(experiment, self._main_targets)]

    def run_session_marker_experiment(self) -> list[ExperimentResult]:
        """Repeat the main experiment without the items that start and end sessions."""
        experiment = Experiment(
            "markers",
            "Without screen-on and screen-off",
            "Do the events that open and close sessions inflate accuracy?",
        )
        events = drop_session_markers(self._events, self._settings)
        if len(events) == len(self._events):
            return [ExperimentResult(*experiment, "Name these items with --session-start and --session-end.")]
        targets = _TargetSet(self._evaluate_windows(events, self._split_settings, self._holdout_settings))
        describe_effect = functools.partial(
            self._describe_unpaired_difference, targets, "without them", self._main_targets, "with them"
        )
        return [self._build_result(experiment, targets, describe_effect)]

    def run_position_experiment(self) -> list[ExperimentResult]:
        """Break down the main experiment's HR@1 by the target's position in its session."""
        experiment = Experiment(
            "positions",
            "HR@1 by position in the session",
            "Is a session's next item easier to predict as it goes on? Position 1 is its second event.",
        )
        windows = self._main_windows
        positions = _concatenate_arrays(window.session_positions for window in windows)
        if len(positions) == 0:
            return [ExperimentResult(*experiment, describe_insufficient_targets(0, _INSUFFICIENT_TARGETS_ADVICE))]
        sample = ClusteredSample(
            np.concatenate([window.user_keys for window in windows]),
            np.concatenate([window.timestamps for window in windows]),
        )
        masks = {str(position): positions == position for position in range(1, _MAX_REPORTED_POSITION + 1)}
        masks["later"] = positions > _MAX_REPORTED_POSITION
        target_counts = {label: int(mask.sum()) for label, mask in masks.items() if mask.any()}

        hits = {name: self._main_targets.compute_gains(name, "hr@1") for name in self._model_names}
        rows = {}
        series = {}
        for name, model_hits in hits.items():
            rows[name] = {label: float(model_hits[masks[label]].mean()) for label in target_counts}
            series[name] = [
                (position, hit_rate)
                for position, (label, hit_rate) in enumerate(rows[name].items(), 1)
                if target_counts[label] >= MIN_TARGET_COUNT
            ]
        result = ExperimentResult(
            *experiment,
            self._describe_position_effect(sample, positions, hits[self._best_model_name]),
            target_count=len(sample),
            rows=rows | {"targets": target_counts},
            series=series if any(series.values()) else None,
            chart_options={"xTitle": "position"},
            scope_description=sample.interval_description,
        )
        return [result]

    def run_long_session_experiment(self) -> list[ExperimentResult]:
        """Test on long sessions, after training on long sessions only and after training on all sessions."""
        min_length = self._split_settings.long_session
        split_settings = msgspec.structs.replace(self._split_settings, min_session_length=min_length)
        trained_on_long = _TargetSet(self._evaluate_windows(self._events, split_settings, self._holdout_settings))
        trained_on_all = _TargetSet(self._main_windows, min_session_length=min_length)
        describe_effect = functools.partial(
            self._describe_unpaired_difference,
            trained_on_long,
            "trained on long sessions",
            trained_on_all,
            "trained on all",
        )
        long_training_experiment = Experiment(
            "long",
            "Trained and tested on long sessions",
            f"Are sessions of {min_length} events or more predicted better by models that have seen only such?",
        )
        full_training_experiment = Experiment(
            "long_test", "Trained on all sessions, tested on long ones", "How do the usual models fare on them?"
        )
        return [
            self._build_result(long_training_experiment, trained_on_long, describe_effect),
            self._build_result(full_training_experiment, trained_on_all),
        ]

    def run_category_experiment(self) -> list[ExperimentResult]:
        """Rescore the main experiment, counting any item of the target's category as a hit."""
        experiment = Experiment(
            "category", "Next category", "Is the next item's category easier to predict than the item?"
        )
        if not self._categories:
            return [ExperimentResult(*experiment, "Give --categories; --write-categories makes a file to fill in.")]
        targets = _TargetSet(self._main_windows, categories=self._categories)
        return [self._build_result(experiment, targets, functools.partial(self._describe_category_effect, targets))]

    def run_next_session_experiment(self) -> list[ExperimentResult]:
        """Predict each whole session, as one token, from the user's earlier sessions of that day."""
        token_contents = "categories" if self._categories else "items"
        experiment = Experiment(
            "sequence",
            "Next session",
            "Can the whole next session be predicted? "
            f"A session's {token_contents} are one token, and a day is one sequence.",
        )
        options = {
            name: SEQUENCE_LEVEL_OPTIONS.get(name, {}) | self._holdout_settings.options.get(name, {})
            for name in self._model_names
        }
        windows = self._evaluate_windows(
            tokenize_sessions(self._events, self._categories),
            msgspec.structs.replace(self._split_settings, min_item_events=2 * self._split_settings.min_item_events),
            msgspec.structs.replace(self._holdout_settings, options=options),
        )
        return [self._build_result(experiment, _TargetSet(windows))]

    def _evaluate_windows(
        self, events: pl.DataFrame, split_settings: SplitSettings, settings: EngineSettings
    ) -> list[HoldoutPredictions]:
        """Return the predictions for each window of `events` that has both training and test events."""
        windows = []
        for split in split_sessions(events, split_settings, self._split_at):
            predictions = run_holdout_evaluation(split.train, split.test, settings, self._device)
            if predictions is not None:
                windows.append(predictions)
        return windows

    @functools.cached_property
    def _main_windows(self) -> list[HoldoutPredictions]:
        return self._evaluate_windows(self._events, self._split_settings, self._holdout_settings)

    @functools.cached_property
    def _main_targets(self) -> _TargetSet:
        return _TargetSet(self._main_windows)

    @functools.cached_property
    def _best_model_name(self) -> str:
        """The model with the best HR@1 in the main experiment. The other experiments' answers describe this model."""
        candidates = [name for name in self._model_names if name not in BASELINES] or self._model_names
        return max(candidates, key=lambda name: self._main_targets.estimate_metric(name, "hr@1").value)

    def _build_result(
        self, experiment: Experiment, targets: _TargetSet, describe_effect: Callable[[], str] | None = None
    ) -> ExperimentResult:
        """Compare the models on `targets`.

        `describe_effect` returns the start of the answer. It is called only if `targets` is large enough and the main
        experiment has predictions.
        """
        sample = targets.sample
        target_count = len(sample)
        rows = {name: targets.build_table_row(name) for name in self._model_names} if target_count else {}
        if target_count < MIN_TARGET_COUNT:
            answer = describe_insufficient_targets(target_count, _INSUFFICIENT_TARGETS_ADVICE)
            return ExperimentResult(*experiment, answer, target_count=target_count, rows=rows)

        series = {
            name: [(k, targets.estimate_metric(name, f"hr@{k}").value) for k in HIT_RATE_CUTOFFS] for name in rows
        }
        answer = describe_best_model(sample, {name: targets.compute_gains(name, "mrr@10") for name in rows}, "mrr@10")
        if describe_effect is not None and self._main_windows:
            answer = f"{describe_effect()} {answer}".strip()
        return ExperimentResult(
            *experiment,
            answer,
            target_count=target_count,
            rows=rows,
            series=series,
            chart_options={"xTitle": "HR@k by k"},
            scope_description=sample.interval_description,
        )

    def _describe_unpaired_difference(
        self, targets: _TargetSet, label: str, reference_targets: _TargetSet, reference_label: str
    ) -> str:
        """Compare the best model's HR@1 on two different target sets, for which a paired test is impossible."""
        if len(reference_targets.sample) < MIN_TARGET_COUNT:
            return ""
        hit_rate = targets.estimate_metric(self._best_model_name, "hr@1")
        reference_hit_rate = reference_targets.estimate_metric(self._best_model_name, "hr@1")
        overlap_low = max(hit_rate.low or 0, reference_hit_rate.low or 0)
        overlap_high = min(hit_rate.high or 1, reference_hit_rate.high or 1)
        conclusion = "do not overlap" if overlap_low > overlap_high else "leave it open"
        return (
            f"{self._best_model_name}'s HR@1 is {format_cell(hit_rate)} {label}, "
            f"and {format_cell(reference_hit_rate)} {reference_label}. "
            f"The targets differ, and the intervals {conclusion}."
        )

    def _describe_position_effect(self, sample: ClusteredSample, positions: np.ndarray, hits: np.ndarray) -> str:
        """Compare the best model's `hits` at position 1 with those at later `positions`."""
        if len(sample) < MIN_TARGET_COUNT:
            return describe_insufficient_targets(len(sample), _INSUFFICIENT_TARGETS_ADVICE)
        masks = {"at position 1": positions == 1, "later": positions > 1}
        hit_rates = ", and ".join(
            f"{format_cell(sample.select_targets(mask).estimate_mean(hits[mask]))} {label}"
            for label, mask in masks.items()
            if mask.any()
        )
        return f"{self._best_model_name}'s HR@1 is {hit_rates}. The chart leaves out positions with few targets."

    def _describe_category_effect(self, category_targets: _TargetSet) -> str:
        """Compare the best model's HR@1 on `category_targets` with its HR@1 on items."""
        difference = category_targets.sample.estimate_paired_difference(
            category_targets.compute_gains(self._best_model_name, "hr@1"),
            self._main_targets.compute_gains(self._best_model_name, "hr@1"),
        )
        has_category = self._events["item"].is_in(list(self._categories)).to_numpy()
        uncategorized_fraction = float(np.mean(~has_category))
        return (
            f"When any item of the right category is a hit, {self._best_model_name}'s HR@1 is "
            f"{describe_difference(difference).format('its own for items')}. "
            f"{uncategorized_fraction:.1%} of events have no category."
        )
