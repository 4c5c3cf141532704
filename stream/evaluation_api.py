"""The functions `evaluate` and `compare`, and the steps that they share with the commands of the same names."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgspec
import polars as pl

from ..models.core.batch import TOP_K
from .config import SettingsByGroup, parse_settings_groups, read_config_file, require_known_settings
from .datasets.dataset import Dataset
from .datasets.export import TABLE_FILE_SUFFIXES, validate_output_path, write_table
from .datasets.frames import get_input_paths, load_dataset, match_input_frame_type
from .evaluation.comparison import PairedComparison
from .evaluation.prequential import PrequentialEvaluation
from .options import (
    COMPARE_SETTINGS_GROUPS,
    EVALUATE_SETTINGS_GROUPS,
    EVALUATION_SETTINGS_GROUPS,
    EvaluateOptions,
    PrivacySettings,
    ReportOptions,
    RetrainingOptions,
    ScoringOptions,
    SharedSyncOptions,
)
from .reports.evaluation import write_evaluation_report
from .settings import EngineSettings, InputSettings, PartitionSettings, TrainingSettings
from .training.in_process import resolve_training_settings

DatasetLoader = Callable[[InputSettings, EngineSettings], Dataset]


def create_evaluation(
    settings_groups: SettingsByGroup, dataset_loader: DatasetLoader, recorded_list_length: int = 0
) -> PrequentialEvaluation:
    """Return an evaluation under `settings_groups` of the dataset from `dataset_loader`, ready to run.

    It records the first `recorded_list_length` items of each evaluated ranking.
    """
    engine_settings, training_settings = resolve_training_settings(
        settings_groups[EngineSettings],
        settings_groups[TrainingSettings],
        is_requested=settings_groups[RetrainingOptions].neural,
    )
    if ReportOptions in settings_groups and settings_groups[ReportOptions].report:
        recorded_list_length = max(recorded_list_length, 1)  # The error analysis needs the top item.
    partition_settings = settings_groups[PartitionSettings]
    return PrequentialEvaluation(
        dataset_loader(settings_groups[InputSettings], engine_settings),
        engine_settings,
        settings_groups[ScoringOptions].mode,
        partition_settings.partitions,
        training_settings,
        partition_settings.partitioner,
        sync_shared_models=not settings_groups[SharedSyncOptions].unshared,
        recorded_list_length=recorded_list_length,
    )


def check_output_paths(settings_groups: SettingsByGroup, input_paths: Sequence[str]) -> None:
    """Raise `NextappError` if an output path in `settings_groups` is unusable, or is one of `input_paths`."""
    validate_output_path(settings_groups[ReportOptions].report, [".html"], input_paths)
    validate_output_path(settings_groups[EvaluateOptions].ranks, TABLE_FILE_SUFFIXES, input_paths)


def write_output_files(
    evaluation: PrequentialEvaluation, summary: dict[str, Any], settings_groups: SettingsByGroup
) -> list[str]:
    """Write the files that `settings_groups` requests for `evaluation` and its `summary`, and return their paths."""
    written_paths = []
    if ranks_path := settings_groups[EvaluateOptions].ranks:
        targets = evaluation.build_target_frame().select("user", "ts", "item")
        write_table(targets.hstack(evaluation.build_rank_frame()), ranks_path)
        written_paths.append(ranks_path)
    if report_path := settings_groups[ReportOptions].report:
        write_evaluation_report(
            evaluation,
            summary,
            report_path,
            [settings_groups[group] for group in EVALUATION_SETTINGS_GROUPS],
            show_users=settings_groups[PrivacySettings].show_users,
        )
        written_paths.append(report_path)
    return written_paths


def diff_settings(a: SettingsByGroup, b: SettingsByGroup) -> dict[str, tuple[Any, Any]]:
    """Return the values in `a` and `b` of each evaluation setting in which they differ."""
    differences = {}
    for group in EVALUATION_SETTINGS_GROUPS:
        for name, value_a in msgspec.structs.asdict(a[group]).items():
            value_b = getattr(b[group], name)
            if value_a != value_b:
                differences[name] = (value_a, value_b)
    return differences


def evaluate(data: Any, *, targets: bool = False, **settings: Any) -> Any:
    """Evaluate every model prequentially: each event is scored before it is learned.

    Parameters
    ----------
    data
        A pandas or polars frame, a path, or several paths.
    targets
        Whether to also return a frame with a row per target.
    settings
        The settings of `nextapp evaluate`.

    Returns
    -------
    A frame with a row per model, in descending order of MRR@10: pandas for a pandas frame, and otherwise polars.
    With `splits=True`, rows for each kind of target follow. With `targets`, a pair of frames.
    """
    require_known_settings(settings, EVALUATE_SETTINGS_GROUPS)
    settings_groups = parse_settings_groups(EVALUATE_SETTINGS_GROUPS, [settings])
    check_output_paths(settings_groups, get_input_paths(data))
    dataset_loader = functools.partial(load_dataset, data)
    evaluation = create_evaluation(settings_groups, dataset_loader, TOP_K if targets else 0).run()
    summary = evaluation.build_summary()
    write_output_files(evaluation, summary, settings_groups)
    rows = _build_model_rows(summary, evaluation.mode, include_splits=settings_groups[EvaluateOptions].splits)
    model_frame = match_input_frame_type(data, pl.DataFrame(rows))
    if not targets:
        return model_frame
    target_frame = evaluation.build_target_frame().hstack(evaluation.build_rank_frame("rank_"))
    return model_frame, match_input_frame_type(data, target_frame)


def _build_model_rows(summary: dict[str, Any], mode: str, *, include_splits: bool) -> list[dict[str, Any]]:
    splits = {"all": summary}
    if include_splits:
        splits |= {name: split for name, split in summary["splits"].items() if split["targets"]}
    rows = []
    for split_name, split in splits.items():
        split_column = {"split": split_name} if include_splits else {}
        for model_name, metrics in sorted(split["models"].items(), key=lambda entry: -(entry[1]["mrr@10"] or 0)):
            rows.append({"model": model_name, "mode": mode, **split_column, "targets": split["targets"], **metrics})
    return rows


def compare(data: Any, a: Any, b: Any, **settings: Any) -> Any:
    """Measure the paired difference in accuracy between two configurations.

    Parameters
    ----------
    data
        A pandas or polars frame, a path, or several paths.
    a, b
        The configurations, each a dict of settings or the path of a TOML file. Differences are `b - a`.
    settings
        Settings of `nextapp compare` that apply to both.

    Returns
    -------
    A frame whose first rows cover all targets, and whose other rows cover subsets of them.
    """
    require_known_settings(settings, COMPARE_SETTINGS_GROUPS)
    configurations = []
    for configuration in a, b:
        if isinstance(configuration, Mapping):
            require_known_settings(configuration, EVALUATION_SETTINGS_GROUPS)
            values = configuration
        else:
            values = read_config_file(configuration)
        configurations.append(parse_settings_groups(COMPARE_SETTINGS_GROUPS, [values, settings]))
    dataset_loader = functools.partial(load_dataset, data)
    comparison = PairedComparison(*(create_evaluation(groups, dataset_loader).run() for groups in configurations))
    return match_input_frame_type(data, comparison.to_frame(show_users=configurations[0][PrivacySettings].show_users))
