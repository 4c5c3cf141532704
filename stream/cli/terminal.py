"""Terminal output that the commands share. Results go to standard output, and status to standard error."""

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import msgspec
import numba.core.event
from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table

from ..datasets.dataset import Dataset, ReadStatistics, read_dataset
from ..engine import CORRECTIONS
from ..reports.formatting import format_cell
from ..settings import EngineSettings, InputSettings
from .parser import ParsedArgs

_PIPE_WIDTH = 200  # wide enough that a redirected table is never wrapped
_ABBREVIATED_TITLES = {"coverage@20": "cov@20", "popularity@20": "pop@20"}
_ALWAYS_PRINTED_OUTCOMES = ("merged", "filtered", "rejected")

# Markup is off, so that users' text is never interpreted.
stdout_console = Console(markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else _PIPE_WIDTH)
stderr_console = Console(markup=False, highlight=False, emoji=False, stderr=True, soft_wrap=True)


def escape_unprintable(text: str) -> str:
    """Return `text` with control characters escaped, so that a terminal does not interpret them."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def print_status(text: str) -> None:
    """Print `text` to standard error."""
    stderr_console.print(escape_unprintable(text))


def format_json(value: Any) -> bytes:
    """Return `value` as indented JSON, with a final newline."""
    return msgspec.json.format(msgspec.json.encode(value)) + b"\n"


def print_json(value: Any) -> None:
    """Print `value` as JSON to standard output."""
    sys.stdout.buffer.write(format_json(value))


def build_table(header: Sequence[str], rows: Sequence[Sequence[Any]], highlighted_label: Any = None) -> Table:
    """Return a table of `header` and `rows`. The row whose first cell is `highlighted_label` is bold."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, padding=(0, 0, 0, 1), collapse_padding=True)
    for column_index, title in enumerate(header):
        is_text = any(isinstance(row[column_index], str) for row in rows)
        table.add_column(title, justify="left" if is_text else "right", overflow="fold")
    for row in rows:
        cells = [escape_unprintable(format_cell(value)) for value in row]
        table.add_row(*cells, style="bold" if row[0] == highlighted_label else None)
    return table


def build_leaderboard(
    metrics_by_model: Mapping[str, Mapping[str, Any]], primary_model: str = "", metric_names: Sequence[str] = ()
) -> Table:
    """Return a table of `metrics_by_model` in descending order of MRR@10, with `primary_model` in bold.

    `metric_names` selects the columns. The default is all of them.
    """
    metric_names = metric_names or list(next(iter(metrics_by_model.values())))
    titles = [
        name.upper() if name.startswith(("hr", "mrr")) else _ABBREVIATED_TITLES.get(name, name) for name in metric_names
    ]
    ranked_models = sorted(metrics_by_model, key=lambda model: -(metrics_by_model[model]["mrr@10"] or 0))
    rows = [[model, *(metrics_by_model[model][name] for name in metric_names)] for model in ranked_models]
    return build_table(["model", *titles], rows, primary_model)


@contextlib.contextmanager
def show_progress(total: int | None, label: str) -> Iterator[Callable[[int], None]]:
    """Show a progress bar of `total` steps titled `label`, and yield a function that advances it."""
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
    with Progress(
        *columns, console=stderr_console, transient=True, disable=not stderr_console.is_terminal, redirect_stdout=False
    ) as progress:
        task_id = progress.add_task(label, total=total)
        yield lambda step_count: progress.advance(task_id, step_count)


def read_dataset_with_summary(
    paths: Sequence[str], input_settings: InputSettings, engine_settings: EngineSettings
) -> Dataset:
    """Read `paths` under `input_settings` and `engine_settings`, and print how they were read."""
    dataset = read_dataset(paths, input_settings, engine_settings)
    print_read_summary(dataset.read_statistics)
    return dataset


def load_dataset_from_args(args: ParsedArgs, paths: Sequence[str] = ()) -> Dataset:
    """Read `paths`, by default the positional arguments, under the settings in `args`."""
    return read_dataset_with_summary(paths or args.positionals, args[InputSettings], args[EngineSettings])


def print_read_summary(statistics: ReadStatistics) -> None:
    """Print the column mappings, rejected rows and warnings in `statistics`."""
    paths_by_mapping: dict[str, list[str]] = {}
    for path, mapping in statistics.column_mappings.items():
        paths_by_mapping.setdefault(str(mapping), []).append(path)
    for mapping_text, (first_path, *other_paths) in paths_by_mapping.items():
        suffix = f" and {len(other_paths):,} more" if other_paths else ""
        print_status(f"{first_path}{suffix}: {mapping_text}")
    for example in statistics.rejected_examples:
        print_status(f"rejected: {example}")
    if statistics.rejected_count > len(statistics.rejected_examples):
        totals = ", ".join(f"{count:,} {reason}" for reason, count in statistics.rejection_counts.most_common())
        print_status(f"rejected in all: {totals}")
    for warning in statistics.warnings:
        print_status(f"warning: {warning}")


def format_outcome_counts(row_count: int, outcome_counts: Mapping[str, int]) -> str:
    """Return one line with `row_count` and its breakdown by `outcome_counts`."""
    phrases = [
        f"{count:,} {'used' if outcome == 'learned' else outcome}"
        for outcome, count in outcome_counts.items()
        if count or outcome in _ALWAYS_PRINTED_OUTCOMES
    ]
    return f"{row_count:,} rows read: {', '.join(phrases)}"


def print_corrections(correction_counts: Iterable[int]) -> None:
    """Print each of `correction_counts` that is not zero. They are in the order of `CORRECTIONS`."""
    for description, count in zip(CORRECTIONS.values(), correction_counts, strict=True):
        if count:
            print_status(f"{count:,} of the events {description}.")


class _CompilationNotice(numba.core.event.Listener):
    """Prints a notice when the first compilation starts, because the command would otherwise seem to hang."""

    has_printed = False

    def on_start(self, event: Any) -> None:
        if not self.has_printed:
            self.has_printed = True
            print_status("Compiling the models. This happens once, and takes about half a minute.")

    def on_end(self, event: Any) -> None:
        pass


numba.core.event.register("numba:compile", _CompilationNotice())
