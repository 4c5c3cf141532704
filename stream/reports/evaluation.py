"""Builds the HTML report of `evaluate --report`."""

import collections
from collections.abc import Sequence
from typing import Any

import polars as pl

from ...models.registry import BASELINES
from ..engine import Outcome
from ..evaluation.prequential import PrequentialEvaluation, build_clustered_sample
from ..metrics.accuracy import PRIMARY_METRICS
from ..metrics.intervals import MIN_TARGET_COUNT, ClusteredSample
from ..settings import SettingsGroup
from .curves import render_curve_sections
from .document import (
    describe_input_files,
    render_conclusion,
    render_glossary,
    render_section,
    render_settings_section,
    render_table,
    render_tiles,
    write_html_document,
)
from .error_analysis import render_error_analysis_sections
from .formatting import DifferenceEstimate, describe_difference, describe_models, format_cell

_SECONDARY_METRICS = ("hr@20", "mrr@5", "mrr@20", "coverage@20", "popularity@20")
_MAX_LISTED_ITEMS = 10
_MAX_LISTED_MAPPINGS = 20


def _describe_accuracy(evaluation: PrequentialEvaluation, sample: ClusteredSample) -> str:
    """Return the report's conclusion: the primary model's HR@5, compared with that of the best baseline."""
    if not sample.has_enough_data:
        return f"This log has {len(sample)} targets, and it takes {MIN_TARGET_COUNT} to say how good the lists are."
    primary_model_name = evaluation.primary_model_name
    hits = evaluation.get_gains(primary_model_name, "hr@5")
    baseline_name = max(
        (name for name in BASELINES if name != primary_model_name),
        key=lambda name: evaluation.get_gains(name, "hr@5").mean(),
    )
    baseline_description = describe_models([baseline_name])[baseline_name]
    baseline_phrase = baseline_description.removeprefix("Baseline. ").rstrip(".").lower()
    difference = sample.estimate_paired_difference(hits, evaluation.get_gains(baseline_name, "hr@5"))
    comparison = describe_difference(difference).format(f"the best baseline, {baseline_phrase},")
    return (
        f"The next item was among the first five that {primary_model_name} listed "
        f"for {hits.mean():.1%} of {len(hits):,} targets. "
        f"That HR@5 of {format_cell(sample.estimate_mean(hits))} is {comparison}. {sample.interval_description}"
    )


def _render_leaderboard(evaluation: PrequentialEvaluation, summary: dict[str, Any], sample: ClusteredSample) -> str:
    primary_model_name = evaluation.primary_model_name
    primary_gains = evaluation.get_gains(primary_model_name, "mrr@10")
    metrics_by_model = summary["models"]

    primary_metric_rows = []
    secondary_metric_rows = []
    for model_name in sorted(metrics_by_model, key=lambda name: -metrics_by_model[name]["mrr@10"]):
        estimates = [sample.estimate_mean(evaluation.get_gains(model_name, metric)) for metric in PRIMARY_METRICS]
        difference = None
        if model_name != primary_model_name:
            gains = evaluation.get_gains(model_name, "mrr@10")
            difference = DifferenceEstimate(*sample.estimate_paired_difference(gains, primary_gains))
        primary_metric_rows.append([model_name, *estimates, difference])
        metrics = metrics_by_model[model_name]
        secondary_metric_rows.append([model_name, *(metrics[metric] for metric in _SECONDARY_METRICS)])

    primary_metric_header = ["model", *PRIMARY_METRICS, f"MRR@10 less {primary_model_name}'s"]
    return render_section(
        "Leaderboard",
        "With 95% intervals. The last column is paired: where it leaves out zero, the difference is more than chance.",
        render_table(primary_metric_header, primary_metric_rows, primary_model_name),
        render_table(["model", *_SECONDARY_METRICS], secondary_metric_rows, primary_model_name),
    )


def build_split_table(summary: dict[str, Any]) -> tuple[list[str], list[list[Any]]]:
    """Return the header and rows of a table of each model's MRR@10 on each non-empty split of targets in `summary`."""
    splits = {name.replace("_", " "): split for name, split in summary["splits"].items() if split["targets"]}
    target_count_row = ["targets", *(split["targets"] for split in splits.values())]
    model_rows = [
        [model_name, *(split["models"][model_name]["mrr@10"] for split in splits.values())]
        for model_name in summary["models"]
    ]
    return ["MRR@10", *splits], [target_count_row, *model_rows]


def _render_split_section(summary: dict[str, Any], primary_model_name: str) -> str:
    header, rows = build_split_table(summary)
    return render_section(
        "By kind of target",
        "A user is new for their first 20 events. A repeat is the previous item again. "
        "A queried target met a list that the log had asked for.",
        render_table(header, rows, primary_model_name),
    )


def _render_dataset_section(evaluation: PrequentialEvaluation, summary: dict[str, Any]) -> str:
    dataset = evaluation.dataset
    outcome_rows = [
        [name.replace("_", " "), summary[name]] for name in ("rows", *evaluation.count_outcomes()) if summary[name]
    ]
    items = dataset.frame["item"].filter(evaluation.outcomes < Outcome.QUERY).drop_nulls().cast(pl.String)
    item_counts = items.value_counts().sort("count", "item", descending=[True, False])
    file_counts_by_mapping = collections.Counter(map(str, dataset.read_statistics.column_mappings.values()))
    return render_section(
        "Data",
        f"From {summary['first']} to {summary['last']}.",
        render_table(["what became of the rows", ""], outcome_rows),
        render_table(["most used", "events"], item_counts.head(_MAX_LISTED_ITEMS).rows()),
        render_table(["read as", "files"], file_counts_by_mapping.most_common(_MAX_LISTED_MAPPINGS)),
    )


def write_evaluation_report(
    evaluation: PrequentialEvaluation,
    summary: dict[str, Any],
    path: str,
    settings_groups: Sequence[SettingsGroup],
    *,
    show_users: bool,
) -> None:
    """Write the report as a self-contained HTML file. With too few targets, the accuracy sections are omitted.

    Parameters
    ----------
    evaluation
        A completed evaluation.
    summary
        Its counts and metrics, as in the output of `evaluate --json`.
    path
        The output file.
    settings_groups
        The settings to list in the report.
    show_users
        Whether the report may contain user ids, and file names that could be user ids.
    """
    targets = evaluation.build_target_frame()
    sample = build_clustered_sample(targets)
    counts = {name: summary[name] for name in ("events", "targets", "users", "items")}
    fragments = [
        render_conclusion(_describe_accuracy(evaluation, sample)),
        render_tiles(counts | {"lists": evaluation.mode.replace("-", " ")}),
    ]
    if sample.has_enough_data:
        fragments += [
            _render_leaderboard(evaluation, summary, sample),
            *render_error_analysis_sections(targets, show_users=show_users),
            *render_curve_sections(evaluation, targets),
            _render_split_section(summary, evaluation.primary_model_name),
        ]
    glossary = render_glossary(fragments, evaluation.reported_model_indices)
    fragments += [
        _render_dataset_section(evaluation, summary),
        glossary,
        render_settings_section(settings_groups, evaluation.engines[0].get_model_options()),
    ]
    subtitle = describe_input_files(evaluation.dataset.read_statistics, show_users=show_users)
    write_html_document(path, "nextapp evaluation", subtitle, fragments)
