"""`nextapp compare`: the paired difference between two settings files on one log."""

import functools
from typing import Any

import msgspec
from rich.table import Table

from ..errors import NextappError
from ..evaluation.comparison import PairedComparison
from ..evaluation_api import create_evaluation, diff_settings
from ..metrics.intervals import Estimate
from ..options import OutputOptions, PrivacySettings
from ..reports.formatting import DifferenceEstimate, describe_difference
from . import terminal
from .evaluate import run_with_progress
from .parser import ParsedArgs
from .terminal import stdout_console

_BREAKDOWN_TITLES = {
    "kind": "kind of target",
    "time": "part of the log",
    "item": "items that moved most",
    "user": "users who moved most",
}


def run_compare(args: ParsedArgs) -> None:
    """Evaluate the log in `args` under both settings files, and print the differences."""
    log_paths = args.positionals[:-2]
    config_paths = args.positionals[-2:]
    if not log_paths or not all(path.lower().endswith(".toml") for path in config_paths):
        raise NextappError("compare takes a log and then two files of settings: LOG a.toml b.toml")
    configurations = [args.load_settings_with_file(path) for path in config_paths]
    changed_settings = diff_settings(*configurations)
    dataset_loader = functools.partial(terminal.read_dataset_with_summary, log_paths)
    evaluations = (create_evaluation(configuration, dataset_loader) for configuration in configurations)
    comparison = PairedComparison(*map(run_with_progress, evaluations, config_paths, strict=True))
    frame = comparison.to_frame(show_users=args[PrivacySettings].show_users)
    if args[OutputOptions].json:
        unpaired_counts = dict(zip("ab", comparison.unpaired_counts, strict=True))
        terminal.print_json({"settings": changed_settings, "unpaired": unpaired_counts, "rows": frame.to_dicts()})
        return

    rows_by_breakdown = {name: rows.rows(named=True) for (name,), rows in frame.group_by("by", maintain_order=True)}
    lines = _describe_result(comparison, rows_by_breakdown["all"][-1], config_paths)
    for line in lines + _describe_changed_settings(changed_settings):
        stdout_console.print(terminal.escape_unprintable(line))
    for breakdown, rows in rows_by_breakdown.items():
        stdout_console.print()
        stdout_console.print(_build_breakdown_table(breakdown, rows))


def _describe_result(comparison: PairedComparison, mrr_row: dict[str, Any], config_paths: list[str]) -> list[str]:
    path_a, path_b = config_paths
    template = describe_difference(Estimate(mrr_row["difference"], mrr_row["low"], mrr_row["high"]))
    lines = [
        f"In MRR@10 on {mrr_row['targets']:,} targets, {path_b} is {template.format(path_a)}.",
        comparison.sample.interval_description,
    ]
    count_a, count_b = comparison.unpaired_counts
    if count_a or count_b:
        lines.append(f"Left out are {count_a:,} targets that only a has, and {count_b:,} that only b has.")
    return lines


def _describe_changed_settings(changed_settings: dict[str, tuple[Any, Any]]) -> list[str]:
    lines = []
    for name, values in changed_settings.items():
        text_a, text_b = (msgspec.json.encode(value).decode() for value in values)
        lines.append(f"{name} is {text_a} in a, and {text_b} in b.")
    return lines or ["No setting differs."]


def _build_breakdown_table(breakdown: str, rows: list[dict[str, Any]]) -> Table:
    is_overall = breakdown == "all"
    header = ["" if is_overall else f"MRR@10 by {_BREAKDOWN_TITLES[breakdown]}", "targets", "a", "b", "b - a"]
    if not is_overall:
        header.append("contribution")
    table_rows = []
    for row in rows:
        label = row["figure"].upper() if is_overall else row["part"].replace("_", " ")
        difference = DifferenceEstimate(row["difference"], row["low"], row["high"])
        cells = [label, row["targets"], row["a"], row["b"], difference]
        if not is_overall:
            cells.append(f"{row['contribution']:+.4f}")
        table_rows.append(cells)
    return terminal.build_table(header, table_rows)
