"""`nextapp inspect`: shows how a log is read, and optionally writes a cleaned copy."""

import msgspec
import polars as pl

from ..datasets.export import DATASET_FILE_SUFFIXES, validate_output_path, write_dataset
from ..engine import Outcome
from ..evaluation.prequential import PrequentialEvaluation
from ..options import InspectOptions, OutputOptions
from ..settings import EngineSettings
from . import terminal
from .parser import ParsedArgs
from .terminal import print_status, stdout_console

_MAX_TABLE_ROWS = 15
_EVENT_OUTCOMES = (Outcome.LEARNED, Outcome.MERGED, Outcome.DUPLICATE, Outcome.LATE)


def run_inspect(args: ParsedArgs) -> None:
    """Print the column mapping and the outcome counts of the log in `args`."""
    output_path = args[InspectOptions].write
    validate_output_path(output_path, DATASET_FILE_SUFFIXES, args.positionals)
    dataset = terminal.load_dataset_from_args(args)
    # Outcomes don't depend on the models, so the cheapest is enough.
    settings = msgspec.structs.replace(args[EngineSettings], models=("recent",), add_models=(), options={})
    evaluation = PrequentialEvaluation(dataset, settings).run()
    if args[OutputOptions].json:
        _print_as_json(evaluation)
    else:
        _print_as_tables(evaluation)
    if output_path:
        # Repeats are kept: they extend sessions, and the next reader decides whether to merge them.
        write_dataset(dataset.filter_rows(pl.Series(evaluation.outcomes != Outcome.DUPLICATE)), output_path)
        print_status(f"wrote {output_path}")


def _count_events(evaluation: PrequentialEvaluation) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return the learned events per item, and the events of each outcome per user, both in descending order."""
    rows = evaluation.dataset.frame.select(
        pl.col("user", "item").cast(pl.String), outcome=pl.Series(evaluation.outcomes)
    )
    item_counts = rows.filter(outcome=int(Outcome.LEARNED)).group_by("item").len("events")
    columns = [(pl.col("outcome") == int(outcome)).sum().alias(outcome.name.lower()) for outcome in _EVENT_OUTCOMES]
    user_counts = rows.drop_nulls("user").group_by("user").agg(columns)
    return (
        item_counts.sort("events", "item", descending=[True, False]),
        user_counts.sort("learned", "user", descending=[True, False]),
    )


def _print_as_json(evaluation: PrequentialEvaluation) -> None:
    summary = evaluation.build_summary()
    statistics = evaluation.dataset.read_statistics
    item_counts, user_counts = _count_events(evaluation)
    summary_keys = ("rows", "events", *evaluation.count_outcomes(), "users", "items", "first", "last")
    terminal.print_json(
        {
            **{key: summary[key] for key in summary_keys},
            "columns": {path: mapping.field_columns for path, mapping in statistics.column_mappings.items()},
            "rejected_examples": [example._asdict() for example in statistics.rejected_examples],
            "dropped_fields": statistics.dropped_field_counts,
            "warnings": statistics.warnings,
            "top_items": dict(item_counts.head(_MAX_TABLE_ROWS).iter_rows()),
            "per_user": user_counts.to_dicts(),
        }
    )


def _print_as_tables(evaluation: PrequentialEvaluation) -> None:
    summary = evaluation.build_summary()
    stdout_console.print(terminal.format_outcome_counts(summary["rows"], evaluation.count_outcomes()))
    stdout_console.print(
        f"{summary['users']:,} users and {summary['items']:,} items, from {summary['first']} to {summary['last']}"
    )
    for frame in _count_events(evaluation):
        stdout_console.print()
        stdout_console.print(terminal.build_table(frame.columns, frame.head(_MAX_TABLE_ROWS).rows()))
        if len(frame) > _MAX_TABLE_ROWS:
            stdout_console.print(f" and {len(frame) - _MAX_TABLE_ROWS:,} more")
