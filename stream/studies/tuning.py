"""`nextapp tune`: searches a model's options on the earlier part of a dataset, and tests them on the later part."""

import json
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Protocol

import msgspec
import numpy as np
import optuna
import polars as pl

from ...models.core.batch import TOP_K
from ...models.search_space import SearchRange, SearchSpace
from ..datasets.dataset import Dataset
from ..engine import get_cpu_count
from ..errors import NextappError
from ..evaluation.prequential import EvaluationMode, PrequentialEvaluation
from ..metrics.accuracy import compute_metrics
from ..settings import EngineSettings, SplitSettings, TrainingSettings
from .protocol import build_holdout_settings, run_holdout_evaluation, split_sessions
from .sessions import sessionize_dataset

# Trials are proposed in batches of a fixed size, so that the results do not depend on the number of threads.
_TRIAL_BATCH_SIZE = 8

ModelOptions = dict[str, Any]


class TuningEvaluator(Protocol):
    """Evaluates one model with candidate options. A result has the number of targets at each rank; 0 is a miss."""

    def evaluate_validation(self, options: ModelOptions) -> np.ndarray:
        """Return the rank counts of `options` on the validation targets."""
        ...

    def evaluate_test(self, options: ModelOptions) -> np.ndarray:
        """Return the rank counts of `options` on the test targets."""
        ...


def override_model_options(settings: EngineSettings, model_name: str, options: ModelOptions) -> EngineSettings:
    """Return `settings` with `options` merged into the options of `model_name`."""
    model_options = settings.options.get(model_name, {}) | options
    return msgspec.structs.replace(settings, options=settings.options | {model_name: model_options})


class PrequentialEvaluator:
    """Evaluates `model_name` online, with the first half of `dataset` for validation and the second for the test.

    `settings`, `mode` and `training` are passed to `PrequentialEvaluation`.
    """

    def __init__(
        self,
        dataset: Dataset,
        settings: EngineSettings,
        model_name: str,
        mode: EvaluationMode,
        training: TrainingSettings | None,
    ) -> None:
        self._dataset = dataset
        self._settings = settings
        self._model_name = model_name
        self._mode: EvaluationMode = mode
        self._training = training
        self._test_start_index = len(dataset) // 2

    def evaluate_validation(self, options: ModelOptions) -> np.ndarray:
        """Return the rank counts of `options` on the first half."""
        return self._count_ranks(options, 0, self._test_start_index)

    def evaluate_test(self, options: ModelOptions) -> np.ndarray:
        """Return the rank counts of `options` on the second half, after learning the first."""
        return self._count_ranks(options, self._test_start_index, len(self._dataset))

    def _count_ranks(self, options: ModelOptions, start_index: int, end_index: int) -> np.ndarray:
        settings = override_model_options(self._settings, self._model_name, options)
        dataset = self._dataset.slice_rows(0, end_index)
        evaluation = PrequentialEvaluation(dataset, settings, self._mode, training=self._training).run()
        ranks = evaluation.ranks[start_index:, evaluation.model_names.index(self._model_name)]
        return np.bincount(ranks[evaluation.is_target[start_index:]], minlength=TOP_K + 1)


class HoldoutEvaluator:
    """Evaluates `model_name` under the thesis' protocol, with `dataset` as a single window of `split_settings`.

    For both validation and test, the model has its options from `settings` and learns only the training set. A neural
    model is trained on `device`.
    """

    def __init__(
        self, dataset: Dataset, settings: EngineSettings, model_name: str, split_settings: SplitSettings, device: str
    ) -> None:
        single_window_settings = msgspec.structs.replace(split_settings, windows=1)
        (self._split,) = split_sessions(sessionize_dataset(dataset), single_window_settings)
        self._settings = build_holdout_settings(settings, [model_name])
        self._model_name = model_name
        self._device = device

    def evaluate_validation(self, options: ModelOptions) -> np.ndarray:
        """Return the rank counts of `options` on the validation sessions."""
        return self._count_ranks(options, self._split.validation)

    def evaluate_test(self, options: ModelOptions) -> np.ndarray:
        """Return the rank counts of `options` on the test sessions."""
        return self._count_ranks(options, self._split.test)

    def _count_ranks(self, options: ModelOptions, held_out_events: pl.DataFrame) -> np.ndarray:
        settings = override_model_options(self._settings, self._model_name, options)
        predictions = run_holdout_evaluation(self._split.train, held_out_events, settings, self._device)
        if predictions is None:
            return np.zeros(TOP_K + 1, int)
        return np.bincount(predictions.compute_ranks(self._model_name), minlength=TOP_K + 1)


class TrialJournal:
    """The scores of completed trials, stored at `path` so that an interrupted search can resume.

    The first line of the file is `search_id`, which identifies the dataset and the settings. Each further line is the
    JSON array of one trial's key and score.
    """

    def __init__(self, path: Path, search_id: str) -> None:
        self._path = path
        text = path.read_text("utf-8") if path.exists() else ""
        # Any text after the last newline is an interrupted write. Rewriting the file removes it.
        lines = text.split("\n")[:-1] or [search_id]
        if lines[0] != search_id:
            raise NextappError(f"{path} is from another log or other settings: remove it, or use a different --out")
        self.scores: dict[str, float] = dict(map(json.loads, lines[1:]))
        path.write_text("".join(f"{line}\n" for line in lines), "utf-8")

    def record_score(self, key: str, score: float) -> None:
        """Append `score` for the trial whose JSON-encoded options are `key`."""
        self.scores[key] = score
        with self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps([key, score]) + "\n")


def _suggest_options(trial: optuna.Trial, search_space: SearchSpace) -> ModelOptions:
    options = {}
    for name, values in search_space.items():
        if not isinstance(values, SearchRange):
            options[name] = trial.suggest_categorical(name, values)
        elif isinstance(values.low, int):
            options[name] = trial.suggest_int(name, values.low, int(values.high), log=True)
        else:
            value = trial.suggest_float(name, values.low, values.high, log=values.low > 0)
            options[name] = float(f"{value:.3g}")
    return options


def _create_study(sampler_name: str, seed: int) -> optuna.Study:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    if sampler_name == "random":
        sampler = optuna.samplers.RandomSampler(seed)
    else:
        sampler = optuna.samplers.TPESampler(seed=seed, constant_liar=True)
    return optuna.create_study(direction="maximize", sampler=sampler)


def _compute_objective(rank_counts: np.ndarray) -> float:
    return compute_metrics(rank_counts)["mrr@10"] or 0.0


def search_hyperparameters(
    evaluator: TuningEvaluator,
    search_space: SearchSpace,
    journal: TrialJournal,
    *,
    trial_count: int,
    sampler: str,
    seed: int,
    thread_count: int | None,
    on_trial: Callable[[int], Any],
) -> ModelOptions:
    """Return the options with the best validation MRR@10, or an empty dict if no trial beats the defaults.

    Parameters
    ----------
    evaluator
        Scores the options of each trial.
    search_space
        The candidate values of each option.
    journal
        Supplies the scores of trials that already ran, and records the new ones.
    trial_count
        The number of trials, including those in `journal`.
    sampler, seed
        The sampler, "random" or "tpe", and its seed.
    thread_count
        The number of concurrent trials, or None for one per CPU.
    on_trial
        A progress callback, called with 1 after each trial.

    Raises
    ------
    NextappError
        If there are no validation targets.
    """

    def score_options(options: ModelOptions) -> float:
        key = json.dumps(options)
        if key in journal.scores:
            return journal.scores[key]
        return _compute_objective(evaluator.evaluate_validation(options))

    default_rank_counts = evaluator.evaluate_validation({})
    if default_rank_counts.sum() == 0:
        raise NextappError("the earlier part of the log has no target to tune on")
    study = _create_study(sampler, seed)
    best_score = _compute_objective(default_rank_counts)
    best_options: ModelOptions = {}
    # Threads run trials in parallel because the kernels release the GIL.
    with ThreadPoolExecutor(thread_count or get_cpu_count()) as executor:
        for start_index in range(0, trial_count, _TRIAL_BATCH_SIZE):
            trials = []
            candidates = []
            for _ in range(min(_TRIAL_BATCH_SIZE, trial_count - start_index)):
                trial = study.ask()
                trials.append(trial)
                candidates.append(_suggest_options(trial, search_space))
            scores = executor.map(score_options, candidates)
            for trial, options, score in zip(trials, candidates, scores, strict=True):
                study.tell(trial, score)
                key = json.dumps(options)
                if key not in journal.scores:
                    journal.record_score(key, score)
                if score > best_score:
                    best_score = score
                    best_options = options
                on_trial(1)
    return best_options


def _format_toml_pairs(values: Mapping[str, Any]) -> str:
    lines = []
    for name, value in values.items():
        # Python spells an infinite float as TOML does, and JSON does not.
        literal = str(value) if isinstance(value, float) else json.dumps(value, ensure_ascii=False)
        lines.append(f"{name} = {literal}\n")
    return "".join(lines)


def format_settings_toml(settings: EngineSettings) -> str:
    """Return a TOML document with the fields of `settings` that differ from the defaults."""
    defaults = EngineSettings()
    changed_fields = {
        name: value
        for name, value in msgspec.structs.asdict(settings).items()
        if name != "options" and value != getattr(defaults, name)
    }
    sections = [_format_toml_pairs(changed_fields)]
    for model_name, options in settings.options.items():
        sections.append(f"[options.{json.dumps(model_name)}]\n{_format_toml_pairs(options)}")
    return "\n".join(sections)
