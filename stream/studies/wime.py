"""`nextapp study wime`: the experiments of Changmai et al. (2019)."""

import functools
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np
import polars as pl

from ...models.wime import WIME
from ...models.wime_paper import PaperWIME
from ..datasets.dataset import Dataset
from ..engine import ItemOverrides, build_model_set, export_user_data
from ..evaluation.prequential import EvaluationMode, PrequentialEvaluation, build_clustered_sample
from ..metrics.intervals import MIN_TARGET_COUNT, ClusteredSample, Estimate
from ..reports.curves import compute_metric_curves
from ..reports.formatting import DifferenceEstimate, describe_difference, format_cell
from ..settings import EngineSettings
from .concept_drift import MIN_USER_EVENTS, DriftRecovery, measure_drift_recovery
from .results import (
    BASELINE_MODEL_NAME,
    Experiment,
    ExperimentResult,
    PaperReference,
    describe_best_model,
    describe_insufficient_targets,
)

DEFAULT_MODELS = ("wime_paper", "wime")
WIME_REFERENCE = PaperReference(
    citation=(
        "Changmai, Nagaraju, Mohanty, Singh, Bansal and Moharana, “On-device User Intent Prediction for Context and "
        "Sequence Aware Recommendation”, 2019"
    ),
    protocol_description="It introduced WIME. Each event is scored, and only then learned.",
    term_definitions={
        "node": "One of WIME's weighted points: an item, at a time of day and week and a place.",
        "drifting average": "A node moves toward each event that it absorbs.",
        "sequences": "Nodes that followed items like the user's latest rank higher.",
        "frozen": "Trained on the earlier part of the log, and learning nothing from the rest.",
        "MF, FPMC": "Matrix factorisation of users and items, and the same with a factorised Markov chain.",
        "PRME": "Personalised ranking metric embedding: items near the user and near the last item are likely.",
        "LBPR-N": "FPMC's factors, trained on whole lists by cross entropy.",
        "Caser": "A convolutional network over the last five items.",
        "decay": "What a node's weight is multiplied by each day.",
        "cutoff": "How near and heavy a node must be for its sequences to count.",
    },
)
_REFERENCE_VARIANT = "as specified"
ABLATION_VARIANTS: dict[str, dict[str, Any]] = {
    _REFERENCE_VARIANT: {},
    "drifting average off": {"drift": False},
    "sequences off": {"sequence_length": 0},
    **{f"decay {decay}": {"decay": decay} for decay in (0.4, 0.6, 0.8, 1.0)},
    **{f"cutoff {cutoff}": {"cutoff": cutoff} for cutoff in (0.9, 0.99)},
}
"""The option overrides of each ablation, by row name."""

_DAY_RANGES = {"day 1": (1, 1), "days 2-6": (2, 6), "days 7-12": (7, 12), "later": (13, np.inf)}  # Inclusive.
_MAX_CHART_DAY = 60
_DRIFT_CHART_STRIDE_EVENTS = 10
_SECONDS_PER_DAY = 86400


def build_experiment_settings(
    settings: EngineSettings, model_names: Sequence[str], **option_overrides: Any
) -> EngineSettings:
    """Return `settings` restricted to `model_names`, with `option_overrides` applied to each of those models."""
    # The blend runs other models as its members, so their options are kept.
    has_blend = "blend" in model_names
    options = {name: values for name, values in settings.options.items() if has_blend or name in model_names}
    for name in model_names:
        options[name] = options.get(name, {}) | option_overrides
    return msgspec.structs.replace(settings, models=tuple(model_names), add_models=(), options=options)


def _describe_drift_recovery(model_name: str, recovery: DriftRecovery) -> str:
    event_count = recovery.count_events_to_recover()
    recovery_time = "at no point" if event_count is None else f"after {event_count:,} events"
    hit_rate = format_cell(recovery.steady_state_hit_rate)
    return f"{model_name} is back at 90% of its settled HR@5, {hit_rate}, {recovery_time}."


class WimeStudy:
    """Runs the WIME paper's experiments on `dataset`, in the evaluation mode `mode`.

    Each `run_*` method returns the results of one experiment.
    """

    def __init__(self, dataset: Dataset, mode: EvaluationMode) -> None:
        settings = dataset.settings
        self._dataset = dataset
        self._settings = settings
        self._mode: EvaluationMode = mode
        self._model_names = tuple(dict.fromkeys((*(settings.models or DEFAULT_MODELS), *settings.add_models)))
        self._model_names_with_baseline = tuple(dict.fromkeys((*self._model_names, BASELINE_MODEL_NAME)))

    def run_daily_hit_rate_experiment(self) -> list[ExperimentResult]:
        """Break down HR@1 by the number of days since the user's first event."""
        experiment = Experiment(
            "daily", "Hit ratio per day", "How soon is a user learned? The paper's HR@1 nears 0.81 within a week."
        )
        if len(self._sample) < MIN_TARGET_COUNT:
            return [self._build_insufficient_targets_result(experiment)]
        evaluation = self._main_evaluation
        model_names = evaluation.reported_model_indices
        day_number = ((pl.col("ts") - pl.col("ts").min().over("user")) // _SECONDS_PER_DAY + 1).cast(pl.Int64)
        target_days = self._dataset.frame.select(day_number).to_series().to_numpy()[evaluation.is_target]

        rows: dict[str, dict[str, Estimate]] = {name: {} for name in model_names}
        for label, (first_day, last_day) in _DAY_RANGES.items():
            mask = (target_days >= first_day) & (target_days <= last_day)
            if not mask.any():
                continue
            range_sample = self._sample.select_targets(mask)
            for name, row in rows.items():
                row[label] = range_sample.estimate_mean(evaluation.get_gains(name, "hr@1")[mask])

        curves = compute_metric_curves(evaluation, "hr@1", target_days, MIN_TARGET_COUNT, model_names, max_gap=1)
        series = {name: [point for point in curve if point[0] <= _MAX_CHART_DAY] for name, curve in curves.items()}
        result = ExperimentResult(
            *experiment,
            self._describe_daily_hit_rates(self._model_names[0], rows[self._model_names[0]]),
            target_count=len(self._sample),
            rows=rows,
            series=series,
            chart_options={"lead": self._model_names[-1], "xTitle": "days since the user's first event"},
            scope_description=self._describe_scope(),
        )
        return [result]

    def run_ablation_experiment(self) -> list[ExperimentResult]:
        """Evaluate the selected WIME models with each of `ABLATION_VARIANTS`."""
        experiment = Experiment("ablations", "Ablations", "What is each part of WIME worth? One is changed at a time.")
        if len(self._sample) < MIN_TARGET_COUNT:
            return [self._build_insufficient_targets_result(experiment)]
        models = build_model_set(build_experiment_settings(self._settings, self._model_names)).ranking_models
        wime_names = [name for name in self._model_names if isinstance(models[name], WIME | PaperWIME)]
        if not wime_names:
            return [ExperimentResult(*experiment, "None of --models is WIME.")]

        rows = {
            variant: self._build_ablation_row(wime_names, overrides) for variant, overrides in ABLATION_VARIANTS.items()
        }
        rows_by_decay = {
            overrides["decay"]: rows[variant]
            for variant, overrides in ABLATION_VARIANTS.items()
            if "decay" in overrides
        }
        series = {
            name: [(decay, row[f"{name} hr@1"].value) for decay, row in rows_by_decay.items()] for name in wime_names
        }
        result = ExperimentResult(
            *experiment,
            self._describe_ablations(wime_names, rows),
            target_count=len(self._sample),
            rows=rows,
            series=series,
            chart_options={"xTitle": "HR@1 by decay per day"},
            scope_description=self._describe_scope(),
        )
        return [result]

    def run_drift_recovery_experiment(self) -> list[ExperimentResult]:
        """Measure how many events each model needs to recover from abrupt concept drift."""
        experiment = Experiment(
            "change",
            "Recovery from a sudden change",
            "How soon do the lists recover when one user's history turns into another's?",
        )
        recoveries = measure_drift_recovery(self._dataset, build_experiment_settings(self._settings, self._model_names))
        if not recoveries:
            return [ExperimentResult(*experiment, f"It takes two users with {MIN_USER_EVENTS} events each.")]
        rows = {}
        series = {}
        for name, recovery in recoveries.items():
            rows[name] = {
                "settled hr@5": recovery.steady_state_hit_rate,
                "events to 90% of it": recovery.count_events_to_recover(),
            }
            points = list(enumerate(recovery.hit_rate_curve.round(4).tolist()))
            series[name] = points[::_DRIFT_CHART_STRIDE_EVENTS]
        result = ExperimentResult(
            *experiment,
            " ".join(_describe_drift_recovery(name, recoveries[name]) for name in self._model_names_with_baseline),
            target_count=recoveries[BASELINE_MODEL_NAME].target_count,
            rows=rows,
            series=series,
            chart_options={"lead": self._model_names[-1], "xTitle": "HR@5 by events since the change"},
            scope_description="Lists are published. The pairs are of the heaviest users, who speak for no others.",
        )
        return [result]

    def run_category_experiment(self) -> list[ExperimentResult]:
        """Report HR@1, HR@5 and HR@10, averaged over targets and over users."""
        experiment = Experiment(
            "category",
            "The next item at 1, 5 and 10",
            "How well is the next item predicted, or on check-ins the next category?",
        )
        if len(self._sample) < MIN_TARGET_COUNT:
            return [self._build_insufficient_targets_result(experiment)]
        evaluation = self._main_evaluation
        user_indices = evaluation.build_target_frame()["user"].rank("dense").to_numpy() - 1
        user_target_counts = np.bincount(user_indices)
        rows: dict[str, dict[str, Any]] = {name: {} for name in evaluation.reported_model_indices}
        for name, row in rows.items():
            for k in (1, 5, 10):
                hits = evaluation.get_gains(name, f"hr@{k}")
                row[f"hr@{k}"] = self._sample.estimate_mean(hits)
                row[f"per user @{k}"] = float((np.bincount(user_indices, hits) / user_target_counts).mean())
        result = ExperimentResult(
            *experiment,
            describe_best_model(self._sample, {name: evaluation.get_gains(name, "hr@1") for name in rows}, "hr@1"),
            target_count=len(self._sample),
            rows=rows,
            scope_description=f"“Per user” is the mean of each user's own. {self._describe_scope()}",
        )
        return [result]

    def run_baseline_experiment(self, trial_count: int) -> list[ExperimentResult]:
        """Compare with the paper's five baselines, each tuned for `trial_count` trials. 0 skips the experiment."""
        experiment = Experiment(
            "comparators",
            "Against five comparators",
            "Does WIME beat MF, FPMC, PRME and LBPR-N, and come near Caser, as in the paper's Table 3?",
        )
        if not trial_count:
            return [ExperimentResult(*experiment, "Give --neural, which needs the extra `neural`.")]
        # This module imports torch, which is an optional dependency.
        from .comparators import run_baseline_comparison

        online_evaluations = dict.fromkeys(self._model_names_with_baseline, self._main_evaluation)
        if "blend" not in online_evaluations:
            online_evaluations["blend"] = self._evaluate_models(["blend"])
        return [run_baseline_comparison(experiment, online_evaluations, trial_count)]

    def run_model_size_experiment(self) -> list[ExperimentResult]:
        """Measure each model's state size per user and its CPU time per event."""
        experiment = Experiment(
            "size", "Size and time per user", "How much is held for a user? The paper has 198 nodes and 70 kB."
        )
        if len(self._sample) < MIN_TARGET_COUNT:
            return [self._build_insufficient_targets_result(experiment)]
        rows = {name: self._build_model_size_row(name) for name in self._model_names_with_baseline}
        descriptions = []
        for name, row in rows.items():
            description = f"{name} takes {row['mean bytes'] / 1000:.1f} kB"
            if "mean nodes" in row:
                description += f" in {row['mean nodes']} nodes"
            descriptions.append(description)
        result = ExperimentResult(
            *experiment,
            f"For the mean user, {', '.join(descriptions)}.",
            target_count=len(self._sample),
            rows=rows,
            scope_description=(
                "Sizes are of all users at the end of the log, and so are exact. Time covers learning and ranking."
            ),
        )
        return [result]

    def _evaluate_models(self, model_names: Sequence[str], **option_overrides: Any) -> PrequentialEvaluation:
        settings = build_experiment_settings(self._settings, model_names, **option_overrides)
        return PrequentialEvaluation(self._dataset, settings, self._mode).run()

    @functools.cached_property
    def _main_evaluation(self) -> PrequentialEvaluation:
        """The evaluation of the selected models without option overrides."""
        return self._evaluate_models(self._model_names)

    @functools.cached_property
    def _sample(self) -> ClusteredSample:
        return build_clustered_sample(self._main_evaluation.build_target_frame())

    def _build_insufficient_targets_result(self, experiment: Experiment) -> ExperimentResult:
        return ExperimentResult(*experiment, describe_insufficient_targets(len(self._sample)))

    def _build_ablation_row(self, model_names: Sequence[str], option_overrides: dict[str, Any]) -> dict[str, Any]:
        evaluation = self._main_evaluation
        if option_overrides:
            evaluation = self._evaluate_models(model_names, **option_overrides)
        row = {}
        for name in model_names:
            hits = evaluation.get_gains(name, "hr@1")
            difference = None
            if option_overrides:
                reference_hits = self._main_evaluation.get_gains(name, "hr@1")
                difference = DifferenceEstimate(*self._sample.estimate_paired_difference(hits, reference_hits))
            row[f"{name} hr@1"] = self._sample.estimate_mean(hits)
            row[f"{name} change"] = difference
            row[f"{name} mrr@10"] = float(evaluation.get_gains(name, "mrr@10").mean())
        return row

    def _build_model_size_row(self, model_name: str) -> dict[str, Any]:
        evaluation = self._evaluate_models([model_name])
        engine = evaluation.engines[0]
        node_counts = []
        byte_counts = []
        for user_id in engine.iterate_user_ids():
            for schema, record in engine.get_user_records([user_id]).values():
                user_data = export_user_data(user_id, schema, record, ItemOverrides())
                node_counts.append(len(user_data["stored"].get(f"models/{model_name}/blocks", ())))
                byte_counts.append(user_data["bytes"].get(model_name, 0))
        row = {}
        if any(node_counts):
            row["mean nodes"] = round(np.mean(node_counts))
            row["most nodes"] = max(node_counts)
        row["mean bytes"] = round(np.mean(byte_counts))
        row["microseconds per event"] = evaluation.cpu_seconds / len(self._dataset) * 1e6
        return row

    def _describe_scope(self) -> str:
        mode_description = "published" if self._mode == "published" else "made on request"
        return f"Lists are {mode_description}. {self._sample.interval_description}"

    def _describe_daily_hit_rates(self, model_name: str, hit_rates: dict[str, Estimate]) -> str:
        descriptions = []
        for label, hit_rate in hit_rates.items():
            period = label if label == "later" else f"on {label}"
            descriptions.append(f"{format_cell(hit_rate)} {period}")
        difference = self._sample.estimate_paired_difference(
            self._main_evaluation.get_gains(model_name, "hr@1"),
            self._main_evaluation.get_gains(BASELINE_MODEL_NAME, "hr@1"),
        )
        comparison = describe_difference(difference).format(f"the baseline {BASELINE_MODEL_NAME}")
        return f"{model_name}'s HR@1 is {', '.join(descriptions)}. Overall it is {comparison}."

    def _describe_ablations(self, model_names: Sequence[str], rows: dict[str, dict[str, Any]]) -> str:
        sentences = []
        for name in model_names:
            differences = {
                variant: row[f"{name} change"] for variant, row in rows.items() if variant != _REFERENCE_VARIANT
            }
            significant_variants = ", ".join(
                f"{variant} ({difference.value:+.3f})" for variant, difference in differences.items() if difference.sign
            )
            sentences.append(f"{name}'s HR@1 moves by more than chance with {significant_variants or 'none of these'}.")
        baseline_hit_rate = self._sample.estimate_mean(self._main_evaluation.get_gains(BASELINE_MODEL_NAME, "hr@1"))
        sentences.append(f"The baseline {BASELINE_MODEL_NAME} has {format_cell(baseline_hit_rate)}.")
        return " ".join(sentences)
