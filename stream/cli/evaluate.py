"""`nextapp evaluate`: prequential evaluation of every model on a log."""

import functools
from typing import Any

from ..engine import warm_up
from ..evaluation.prequential import PrequentialEvaluation
from ..evaluation_api import check_output_paths, create_evaluation, write_output_files
from ..metrics.ab_test import COMPARED_METRICS
from ..metrics.accuracy import PRIMARY_METRICS
from ..options import EvaluateOptions, OutputOptions
from ..reports.evaluation import build_split_table
from . import terminal
from .parser import ParsedArgs
from .terminal import print_status, stdout_console

_FULL_LEADERBOARD_WIDTH = 92  # terminal columns
_OPTIONAL_METRICS = ("mrr@5", "popularity@20")  # omitted in a narrower terminal


def run_with_progress(evaluation: PrequentialEvaluation, label: str) -> PrequentialEvaluation:
    """Run `evaluation` with a progress bar titled `label`, and return it."""
    warm_up(evaluation.settings)
    with terminal.show_progress(len(evaluation.dataset), terminal.escape_unprintable(label)) as advance_progress:
        return evaluation.run(advance_progress)


def run_evaluate(args: ParsedArgs) -> None:
    """Evaluate the log in `args`, print the metrics, and write the requested files."""
    check_output_paths(args.settings_groups, args.positionals)
    dataset_loader = functools.partial(terminal.read_dataset_with_summary, args.positionals)
    evaluation = run_with_progress(create_evaluation(args.settings_groups, dataset_loader), "evaluating")
    summary = evaluation.build_summary()
    print_status(terminal.format_outcome_counts(summary["rows"], evaluation.count_outcomes()))
    terminal.print_corrections(summary["corrections"].values())
    if args[OutputOptions].json:
        terminal.print_json(summary)
    else:
        _print_summary(summary, include_splits=args[EvaluateOptions].splits)
    for path in write_output_files(evaluation, summary, args.settings_groups):
        print_status(f"wrote {path}")


def _print_summary(summary: dict[str, Any], *, include_splits: bool) -> None:
    stdout_console.print(
        f"{summary['targets']:,} targets, {summary['mode']} mode: "
        f"{summary['users']:,} users, {summary['items']:,} items, "
        f"{(summary['first'] or '')[:10]} to {(summary['last'] or '')[:10]}\n"
    )
    primary_model = summary["published"]
    metric_names = list(summary["models"][primary_model])
    if stdout_console.width < _FULL_LEADERBOARD_WIDTH:
        metric_names = [name for name in metric_names if name not in _OPTIONAL_METRICS]
    stdout_console.print(terminal.build_leaderboard(summary["models"], primary_model, metric_names))
    if len(summary["modes"]) > 1:
        rows = [[mode, *(metrics[name] for name in PRIMARY_METRICS)] for mode, metrics in summary["modes"].items()]
        stdout_console.print()
        stdout_console.print(terminal.build_table([primary_model, *map(str.upper, PRIMARY_METRICS)], rows))
    _print_ab_results(**summary["showings"])
    if include_splits:
        header, rows = build_split_table(summary)
        stdout_console.print()
        stdout_console.print(terminal.build_table(header, rows, primary_model))
    print_status(f"The engine took {summary['seconds']:.2f} s.")


def _print_ab_results(variants: list[dict[str, Any]], differences: list[dict[str, Any]]) -> None:
    if variants:
        keys = ("surface", "variant", "users", "targets", *COMPARED_METRICS.values())
        header = ["shown on", "variant", "users", "targets", *map(str.upper, COMPARED_METRICS)]
        stdout_console.print()
        stdout_console.print(terminal.build_table(header, [[variant[key] for key in keys] for variant in variants]))
    for row in differences:
        if row["interval"]:
            low, high = row["interval"]
            uncertainty = f"95% interval {low:+.4f} to {high:+.4f}"
        else:
            uncertainty = "too little data to tell from chance"
        subject = f"{row['surface']}: {row['figure'].upper()} of {row['variant']} less {row['against']}"
        stdout_console.print(terminal.escape_unprintable(f"{subject} is {row['difference']:+.4f}, {uncertainty}"))
