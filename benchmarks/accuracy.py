"""Prequential accuracy by model, partition count and feature, and after concept drift."""

import dataclasses
import itertools
import statistics
import time
from collections.abc import Iterator
from typing import Any, get_args

import numpy as np
import polars as pl
from nextapp.models.ensemble.behavior_features import FEATURE_NAMES
from nextapp.stream.datasets.dataset import read_dataset
from nextapp.stream.engine.model_set import SHARED_BASE_MODELS, USER_BASE_MODELS
from nextapp.stream.evaluation.prequential import EvaluationMode, PrequentialEvaluation
from nextapp.stream.metrics.accuracy import GAINS_BY_METRIC
from nextapp.stream.settings import EngineSettings, InputSettings, TrainingSettings
from nextapp.stream.studies.concept_drift import measure_drift_recovery

from .common import (
    BenchmarkContext,
    print_table,
)

_TIMING_RUN_COUNT = 9


def _evaluate_dataset(
    context: BenchmarkContext,
    dataset_name: str,
    mode: EvaluationMode = "published",
    *,
    neural: bool = False,
    **overrides: Any,
) -> PrequentialEvaluation:
    settings = context.build_settings(dataset_name, **overrides)
    training_settings = TrainingSettings() if neural else None
    return PrequentialEvaluation(context.datasets[dataset_name], settings, mode, 1, training_settings).run()


def _compute_metric(
    evaluation: PrequentialEvaluation, model: str = "blend", metric: str = "mrr@10", *, second_half: bool = False
) -> float:
    start_index = len(evaluation.dataset) // 2 if second_half else 0
    ranks = evaluation.ranks[start_index:, evaluation.model_names.index(model)]
    return float(GAINS_BY_METRIC[metric][ranks[evaluation.is_target[start_index:]]].mean())


def _generate_accuracy_rows(context: BenchmarkContext, mode: EvaluationMode) -> Iterator[list[Any]]:
    def evaluate_all(**overrides: Any) -> Iterator[PrequentialEvaluation]:
        return (_evaluate_dataset(context, name, mode, **overrides) for name in context.datasets)

    runs = list(evaluate_all())
    base_models = [model for model in runs[0].reported_model_indices if model != "blend"]
    reported_models = base_models if mode == "published" else ["wime"]
    for model in ["blend", *reported_models]:
        yield [model, *(_compute_metric(run, model) for run in runs)]
    yield ["blend, second half", *(_compute_metric(run, second_half=True) for run in runs)]
    yield ["blend, `--private`", *map(_compute_metric, evaluate_all(private=True))]
    yield ["`wime_paper`", *(_compute_metric(run, "wime_paper") for run in evaluate_all(models=("wime_paper",)))]
    yield ["HR@1 of the blend", *(_compute_metric(run, metric="hr@1") for run in runs)]
    yield [
        "HR@1 of its best member",
        *(max(_compute_metric(run, model, "hr@1") for model in base_models) for run in runs),
    ]
    yield ["HR@5 of the blend", *(_compute_metric(run, metric="hr@5") for run in runs)]
    yield ["calibration error", *(run.compute_calibration_error() for run in runs)]


def benchmark_accuracy(context: BenchmarkContext) -> None:
    """Print the accuracy of the ensemble and its base models in each evaluation mode."""
    for mode in get_args(EvaluationMode):
        print_table(f"MRR@10, {mode}", ["", *context.datasets], _generate_accuracy_rows(context, mode))


def benchmark_partition_accuracy(context: BenchmarkContext) -> None:
    """Print MRR@10 by partition count, with and without synchronization of the shared models."""

    def measure_row(partition_count: int, sync_shared_models: bool) -> list[Any]:
        runs = (
            PrequentialEvaluation(
                dataset,
                context.build_settings(name),
                partition_count=partition_count,
                sync_shared_models=sync_shared_models,
            ).run()
            for name, dataset in context.datasets.items()
        )
        return [partition_count, sync_shared_models, *map(_compute_metric, runs)]

    cases = [(1, False), (4, False), (4, True), (32, False), (32, True)]
    header = ["partitions", "sharing", *context.datasets]
    print_table("Published MRR@10 by partitions", header, itertools.starmap(measure_row, cases))


def _add_noise_signals(frame: pl.DataFrame) -> pl.DataFrame:
    """Insert a signal with a random name and item after each row of `frame`."""
    indexed_frame = frame.with_row_index()
    signal_names = pl.Series(np.random.default_rng(0).choice(list("abcde"), len(frame)))
    signals = indexed_frame.select(
        "index", "user", "ts", "utc_offset", pl.col("item").shuffle(0), type=pl.lit("signal")
    )
    signals = signals.with_columns(name=signal_names)
    return pl.concat([indexed_frame, signals], how="diagonal").sort("index", maintain_order=True).drop("index")


def benchmark_signal_noise(context: BenchmarkContext) -> None:
    """Print MRR@10 on each dataset, unmodified and with random signals."""

    def measure_row(name: str) -> list[Any]:
        # The repeats of a dataset with signals have not been merged, so it needs the default settings.
        settings = EngineSettings() if "signals" in name else context.build_settings(name)
        dataset = read_dataset([context.dataset_paths[name]], InputSettings(), settings)
        noisy_dataset = dataclasses.replace(dataset, frame=_add_noise_signals(dataset.frame))
        runs = (PrequentialEvaluation(variant, settings).run() for variant in (dataset, noisy_dataset))
        return [name, *map(_compute_metric, runs)]

    print_table("Published MRR@10 with signals", ["", "as it is", "with noise"], map(measure_row, context.datasets))


def _build_ablations() -> dict[str, dict[str, Any]]:
    """Return the settings overrides that remove one base model or one feature group, by row label."""
    base_models = [name for name in USER_BASE_MODELS + SHARED_BASE_MODELS if name not in ("popular", "gru4rec")]
    ablations: dict[str, dict[str, Any]] = {}
    for removed_model in base_models:
        remaining_models = [name for name in base_models if name != removed_model]
        ablations[f"`{removed_model}`"] = {"models": (*remaining_models, "gru4rec", "blend")}

    feature_groups = {"frequency": [name for name in FEATURE_NAMES if name.startswith("frequency")]}
    for name in (*FEATURE_NAMES, "loyalty", "crowd_hour"):
        if not name.startswith("frequency"):
            feature_groups[name] = [name]
    feature_groups["all of those signals"] = list(itertools.chain(*feature_groups.values()))
    for label, feature_names in feature_groups.items():
        ablations[label] = {"options": {"blend": {"without": "+".join(feature_names)}}}
    return ablations


def benchmark_ablation(context: BenchmarkContext) -> None:
    """Print the relative change of MRR@10 and of CPU time when the ensemble lacks one base model or feature."""

    def compute_mean_mrr(mode: EvaluationMode, overrides: dict[str, Any]) -> float:
        return statistics.fmean(
            _compute_metric(_evaluate_dataset(context, name, mode, **overrides)) for name in context.datasets
        )

    def measure_time_ratio(overrides: dict[str, Any]) -> float:
        # Ablated and baseline runs alternate, so that changes in machine load affect both equally.
        ratios = []
        for _ in range(_TIMING_RUN_COUNT):
            ablated_seconds = _evaluate_dataset(context, context.primary_dataset_name, **overrides).cpu_seconds
            baseline_seconds = _evaluate_dataset(context, context.primary_dataset_name).cpu_seconds
            ratios.append(ablated_seconds / baseline_seconds)
        return statistics.median(ratios)

    baseline_mrrs = {mode: compute_mean_mrr(mode, {}) for mode in get_args(EvaluationMode)}

    def measure_row(label: str, overrides: dict[str, Any]) -> list[Any]:
        changes = [
            f"{compute_mean_mrr(mode, overrides) / baseline - 1:+.2%}" for mode, baseline in baseline_mrrs.items()
        ]
        return [label, *changes, f"{measure_time_ratio(overrides) - 1:+.0%}"]

    header = ["without", "mean MRR@10, published", "on request", f"time on {context.primary_dataset_name}"]
    rows = itertools.starmap(measure_row, _build_ablations().items())
    print_table("The blend without one member or signal", header, rows)


def benchmark_drift_recovery(context: BenchmarkContext) -> None:
    """Print the number of events until HR@5 recovers from sudden concept drift."""
    no_decay_options = {"ct": {"visit_decay": 1, "half_life": "inf", "max_kb": 10**6}}

    def generate_rows() -> Iterator[list[Any]]:
        for name, dataset in context.datasets.items():
            blend_recovery = measure_drift_recovery(dataset, context.build_settings(name)).get("blend")
            if not blend_recovery:
                continue
            ct_settings = context.build_settings(name, models=("ct",), options=no_decay_options)
            ct_recovery = measure_drift_recovery(dataset, ct_settings)["ct"]
            yield [
                name,
                blend_recovery.steady_state_hit_rate.value,
                blend_recovery.count_events_to_recover(),
                blend_recovery.count_events_to_recover(cold_start=True),
                ct_recovery.steady_state_hit_rate.value,
                ct_recovery.count_events_to_recover(),
            ]

    header = ["", "blend: settled", "events", "as a new user", "undecayed CT: settled", "events"]
    print_table("Events until HR@5 is back at 90% after a splice", header, generate_rows())


def benchmark_neural_retraining(context: BenchmarkContext) -> None:
    """Print MRR@10 with and without periodic retraining of the neural model, and the CPU time with it."""

    def measure_row(name: str) -> list[Any]:
        start_time = time.process_time()
        neural_run = _evaluate_dataset(context, name, neural=True)
        cpu_seconds = time.process_time() - start_time
        thesis_run = _evaluate_dataset(context, name, models=("ct_thesis",))
        baseline_mrr = _compute_metric(_evaluate_dataset(context, name))
        neural_mrr = _compute_metric(neural_run)
        return [
            name,
            _compute_metric(neural_run, "gru4rec", second_half=True),
            _compute_metric(thesis_run, "ct_thesis", second_half=True),
            baseline_mrr,
            neural_mrr,
            f"{neural_mrr / baseline_mrr - 1:+.1%}",
            round(cpu_seconds),
        ]

    header = ["", "`gru4rec`, second half", "`ct_thesis`, second half", "blend", "with `--neural`", "gain", "seconds"]
    print_table("MRR@10 with neural retraining", header, map(measure_row, context.datasets))
