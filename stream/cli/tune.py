"""`nextapp tune`: hyperparameter search on the earlier part of a log, tested on the later part."""

import hashlib
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from ...models.base import build_search_space
from ...models.protocols import NeuralModel
from ..datasets.dataset import Dataset
from ..datasets.export import open_output_file, validate_output_path
from ..engine import build_model_set
from ..errors import NextappError
from ..metrics.accuracy import compute_metrics
from ..options import OutputOptions, TuneOptions
from ..serving.input_fingerprint import InputFingerprint
from ..settings import EngineSettings, SplitSettings, TrainingSettings
from ..studies import tuning
from ..training.in_process import resolve_training_settings
from . import terminal
from .parser import ParsedArgs
from .terminal import print_status, stdout_console

Evaluator = tuning.HoldoutEvaluator | tuning.PrequentialEvaluator


def run_tune(args: ParsedArgs) -> None:
    """Search the options of the model in `args`, write the best as a settings file, and print their test metrics."""
    options = args[TuneOptions]
    model_name = options.tuned_model
    if not model_name:
        raise NextappError("name the model to tune with --model")
    validate_output_path(options.settings_file, [".toml"], args.positionals)
    settings = args[EngineSettings]
    fixed_options = settings.options.get(model_name, {})
    if model_name != "blend":  # Any other model runs alone.
        settings = replace(settings, models=(model_name,), add_models=(), options={model_name: fixed_options})
    model = build_model_set(settings).ranking_models[model_name]
    full_search_space = build_search_space(model, is_frozen=options.protocol == "thesis")
    search_space = {name: values for name, values in full_search_space.items() if name not in fixed_options}
    if not search_space:
        raise NextappError(f"{model_name} has nothing left to tune")

    dataset = terminal.load_dataset_from_args(args)
    evaluator = _create_evaluator(args, dataset, settings)
    journal = _open_journal(args, dataset, settings)
    with terminal.show_progress(options.trials, "trials") as advance_progress:
        best_options = tuning.search_hyperparameters(
            evaluator,
            search_space,
            journal,
            trial_count=options.trials,
            sampler=options.sampler,
            seed=options.seed,
            thread_count=1 if isinstance(model, NeuralModel) else None,  # torch's random state is global.
            on_trial=advance_progress,
        )
    _write_settings_file(options.settings_file, args[EngineSettings], model_name, best_options)
    _print_test_metrics(args, evaluator, best_options)
    print_status(f"wrote {options.settings_file}, for --config")


def _create_evaluator(args: ParsedArgs, dataset: Dataset, settings: EngineSettings) -> Evaluator:
    options = args[TuneOptions]
    if options.protocol == "thesis":
        device = args[TrainingSettings].device
        return tuning.HoldoutEvaluator(dataset, settings, options.tuned_model, args[SplitSettings], device)
    _, training_settings = resolve_training_settings(settings, args[TrainingSettings], is_requested=False)
    return tuning.PrequentialEvaluator(dataset, settings, options.tuned_model, options.mode, training_settings)


def _open_journal(args: ParsedArgs, dataset: Dataset, settings: EngineSettings) -> tuning.TrialJournal:
    """Open the record of finished trials. A rerun reuses them only for the same data and settings."""
    options = args[TuneOptions]
    fingerprint = InputFingerprint()
    fingerprint.add_batches(dataset.iter_batches())
    search_inputs = [
        fingerprint.hexdigest(),
        options.tuned_model,
        settings,
        args[SplitSettings],
        args[TrainingSettings],
        options.protocol,
        options.mode,
    ]
    search_id = hashlib.sha256(msgspec.json.encode(search_inputs)).hexdigest()
    return tuning.TrialJournal(Path(options.settings_file).with_suffix(".trials"), search_id)


def _write_settings_file(path: str, settings: EngineSettings, model_name: str, best_options: dict[str, Any]) -> None:
    if model_name not in build_model_set(replace(settings, options={})).ranking_models:
        settings = replace(settings, add_models=(*settings.add_models, model_name))
    tuned_settings = tuning.override_model_options(settings, model_name, best_options)
    with open_output_file(path) as file:
        file.write(tuning.format_settings_toml(tuned_settings).encode())


def _print_test_metrics(args: ParsedArgs, evaluator: Evaluator, best_options: dict[str, Any]) -> None:
    options = args[TuneOptions]
    rank_counts = {"default": evaluator.evaluate_test({}), "tuned": evaluator.evaluate_test(best_options)}
    metrics = {label: compute_metrics(counts) for label, counts in rank_counts.items()}
    target_count = int(rank_counts["tuned"].sum())
    if args[OutputOptions].json:
        search = {"model": options.tuned_model, "protocol": options.protocol, "options": best_options}
        terminal.print_json({**search, "targets": target_count, **metrics})
        return
    protocol_text = "frozen" if options.protocol == "thesis" else f"{options.mode} mode"
    stdout_console.print(
        f"{options.tuned_model} on {target_count:,} later targets that tuning never saw ({protocol_text})\n"
    )
    stdout_console.print(terminal.build_leaderboard(metrics))
    options_text = ", ".join(f"{name}={value}" for name, value in best_options.items())
    stdout_console.print(f"\n{options_text or 'No trial beat the defaults.'}")
