"""`nextapp study`: repeats the experiments of the two papers on a log."""

from collections.abc import Callable, Mapping

import polars as pl

from ..datasets.dataset import Dataset
from ..datasets.export import TABLE_FILE_SUFFIXES, open_output_file, validate_output_path, write_table
from ..errors import NextappError
from ..options import OutputOptions, StudyOptions, ThesisOptions, WimeOptions
from ..reports.document import describe_input_files
from ..settings import EngineSettings, InputSettings, SplitSettings, TrainingSettings
from ..studies import embeddings, thesis, wime
from ..studies.results import ExperimentResult, PaperReference, write_study_report
from ..studies.sessions import read_categories, sessionize_dataset, write_category_template
from ..training.job import require_torch
from ..wire.times import parse_timestamp, parse_timezone
from . import terminal
from .parser import ParsedArgs
from .terminal import print_status, stdout_console

Experiment = Callable[[], list[ExperimentResult]]


def _print_result(result: ExperimentResult) -> None:
    stdout_console.print(f"\n{result.title}", style="bold")
    stdout_console.print(terminal.escape_unprintable(f"{result.question} {result.answer}"))
    if result.has_results:
        stdout_console.print(terminal.build_table(*result.header_and_rows), result.caption)


def _run_experiments(
    args: ParsedArgs, study_name: str, paper: PaperReference, dataset: Dataset, experiments: Mapping[str, Experiment]
) -> None:
    """Run the `experiments` that `--only` selects, print their results, and write the JSON file and the report."""
    options = args[StudyOptions]
    output_stem = options.out or f"study-{study_name}"
    json_path = f"{output_stem}.json"
    report_path = f"{output_stem}.html"
    validate_output_path(json_path, [".json"], args.positionals)
    for name in options.only:
        if name not in experiments:
            raise NextappError(f"there is no experiment {name!r}; choose from {', '.join(experiments)}")
    results = []
    for name in options.only or experiments:
        for result in experiments[name]():
            results.append(result)
            if not args[OutputOptions].json:
                _print_result(result)
    json_results = {result.name: result.to_json_object() for result in results}
    if args[OutputOptions].json:
        terminal.print_json(json_results)
    with open_output_file(json_path) as file:
        file.write(terminal.format_json(json_results))
    reported_settings = [
        settings for group, settings in args.settings_groups.items() if group not in (StudyOptions, OutputOptions)
    ]
    input_description = describe_input_files(dataset.read_statistics)
    write_study_report(
        results, report_path, f"nextapp study: {study_name}", input_description, paper, reported_settings
    )
    print_status(f"wrote {json_path} and {report_path}")


def run_study_wime(args: ParsedArgs) -> None:
    """Run the experiments of the WIME paper on the log in `args`."""
    options = args[WimeOptions]
    should_train_baselines = options.neural or "comparators" in args[StudyOptions].only
    if should_train_baselines:
        require_torch()
    dataset = terminal.load_dataset_from_args(args)
    study = wime.WimeStudy(dataset, options.mode)
    experiments = {
        "daily": study.run_daily_hit_rate_experiment,
        "ablations": study.run_ablation_experiment,
        "change": study.run_drift_recovery_experiment,
        "category": study.run_category_experiment,
        "size": study.run_model_size_experiment,
        "comparators": lambda: study.run_baseline_experiment(options.trials if should_train_baselines else 0),
    }
    _run_experiments(args, "wime", wime.WIME_REFERENCE, dataset, experiments)


def _parse_split_time(text: str, timezone_name: str) -> float | None:
    try:
        timezone = parse_timezone(timezone_name) if timezone_name else None
        return parse_timestamp(text, None, timezone)[0] if text else None
    except ValueError as error:
        raise NextappError(f"--split-at: {error}") from None


def run_study_thesis(args: ParsedArgs) -> None:
    """Run the experiments of the thesis on the log in `args`."""
    options = args[ThesisOptions]
    settings = args[EngineSettings]
    split_settings = args[SplitSettings]
    device = args[TrainingSettings].device
    validate_output_path(options.vectors, TABLE_FILE_SUFFIXES, args.positionals)
    validate_output_path(options.write_categories, [".csv"], args.positionals)
    should_train_embeddings = options.neural or options.vectors or "embeddings" in args[StudyOptions].only
    if should_train_embeddings:
        require_torch(device)
    split_time = _parse_split_time(options.split_at, settings.timezone)
    categories = read_categories(options.categories, args[InputSettings].encoding) if options.categories else {}
    dataset = terminal.load_dataset_from_args(args)
    events = sessionize_dataset(dataset)
    if options.write_categories:
        write_category_template(events, options.write_categories)
        print_status(f"wrote {options.write_categories}: fill in the categories, and give it as --categories")
        return

    def run_embedding_experiment() -> list[ExperimentResult]:
        items, vectors = embeddings.train_item_embeddings(events, split_settings.min_item_events, device)
        if options.vectors and items:
            write_table(pl.DataFrame({"item": items}).hstack(pl.DataFrame(vectors)), options.vectors)
        return embeddings.analyze_embeddings(items, vectors, categories)

    default_models = thesis.NON_NEURAL_MODELS + (thesis.NEURAL_MODELS if options.neural else ())
    models = (*(settings.models or default_models), *settings.add_models)
    study = thesis.ThesisStudy(
        events, settings, split_settings, models=models, categories=categories, split_at=split_time, device=device
    )
    experiments: dict[str, Experiment] = {
        "main": study.run_next_item_experiment,
        "markers": study.run_session_marker_experiment,
        "positions": study.run_position_experiment,
        "long": study.run_long_session_experiment,
        "category": study.run_category_experiment,
        "sequence": study.run_next_session_experiment,
    }
    if should_train_embeddings:
        experiments["embeddings"] = run_embedding_experiment
    _run_experiments(args, "thesis", thesis.THESIS_REFERENCE, dataset, experiments)
