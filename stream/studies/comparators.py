"""The WIME paper's Table 3: frozen baseline models and the online models, evaluated on the end of a dataset."""

import random
from collections.abc import Mapping
from typing import Any

import numpy as np
import polars as pl
import torch
from sklearn.neighbors import BallTree

from ...models.core.batch import TOP_K
from ..engine import Outcome
from ..evaluation.prequential import PrequentialEvaluation, build_clustered_sample
from ..metrics.accuracy import GAINS_BY_METRIC
from ..metrics.intervals import MIN_TARGET_COUNT, ClusteredSample
from ..reports.formatting import describe_difference, format_cell
from ..training.job import use_torch_seed
from .baseline_models import (
    BASELINE_MODEL_CLASSES,
    COMMON_SEARCH_SPACE,
    CONTEXT_LENGTH,
    BaselineModel,
    ExampleBatch,
    TrainingResult,
    compute_target_ranks,
    train_baseline,
)
from .results import Experiment, ExperimentResult, describe_insufficient_targets

VALIDATION_START_FRACTION = 0.7
TEST_START_FRACTION = 0.8
_VALIDATION_FRACTION = TEST_START_FRACTION - VALIDATION_START_FRACTION
_MAX_EPOCHS = 30
_EARTH_RADIUS_KM = 6371
_COORDINATE_DECIMALS = 3
_SECONDS_PER_HOUR = 3600


def _compute_item_distances(
    events: pl.DataFrame, train_event_count: int, item_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return each event's location id, and the km from each location to the nearest training event of each item.

    Location id 0 stands for an event without coordinates, and its distances are 0.
    """
    location_ids = np.zeros(len(events), int)
    if "lat" not in events or events["lat"][:train_event_count].is_null().all():
        return location_ids, np.zeros((1, item_count), np.float32)

    coordinates = np.radians(events.select("lat", "lon").to_numpy().round(_COORDINATE_DECIMALS))
    has_location = ~np.isnan(coordinates[:, 0])
    locations, location_indices = np.unique(coordinates[has_location], axis=0, return_inverse=True)
    location_ids[has_location] = location_indices + 1

    train_coordinates = coordinates[:train_event_count]
    located_item_ids = np.where(has_location, events["item"].to_numpy(), 0)[:train_event_count]
    distances_km = np.zeros((len(locations) + 1, item_count), np.float32)
    for item_id in np.unique(located_item_ids[located_item_ids > 0]).tolist():
        tree = BallTree(np.unique(train_coordinates[located_item_ids == item_id], axis=0), metric="haversine")
        distances_km[1:, item_id] = tree.query(locations)[0][:, 0] * _EARTH_RADIUS_KM
    return location_ids, distances_km


def _encode_ids(column: str, names: list[str]) -> pl.Expr:
    """Replace each value of `column` by its 1-based index in `names`, or by 0 if it is absent."""
    return pl.col(column).replace_strict(names, range(1, len(names) + 1), default=0)


def _shift_within_user(column: str, lag: int = 1) -> pl.Expr:
    # Grouping is by name because all users outside the training set share id 0.
    return pl.col(column).shift(lag).over("user_name").fill_null(0)


def _build_examples(events: pl.DataFrame) -> ExampleBatch:
    previous_item_ids = events.select(
        _shift_within_user("item", lag).alias(str(lag)) for lag in range(1, CONTEXT_LENGTH + 1)
    )
    context = events.select(
        hours_since_previous=(pl.col("ts") - _shift_within_user("ts")) / _SECONDS_PER_HOUR,
        previous_location_id=_shift_within_user("location_id"),
    )
    return ExampleBatch(
        user_ids=torch.tensor(events["user"].to_numpy()),
        previous_item_ids=torch.tensor(previous_item_ids.to_numpy()),
        hours_since_previous=torch.tensor(context["hours_since_previous"].to_numpy()),
        previous_location_ids=torch.tensor(context["previous_location_id"].to_numpy()),
        target_item_ids=torch.tensor(events["item"].to_numpy()),
    )


class BaselineSplit:
    """The targets of `events` as examples: those in the first `train_event_count` rows train, the rest are held out."""

    def __init__(self, events: pl.DataFrame, train_event_count: int) -> None:
        user_names = events["user"][:train_event_count].unique(maintain_order=True).to_list()
        item_names = events["item"][:train_event_count].unique(maintain_order=True).to_list()
        events = events.with_columns(
            user_name="user", user=_encode_ids("user", user_names), item=_encode_ids("item", item_names)
        )
        location_ids, distances_km = _compute_item_distances(events, train_event_count, len(item_names) + 1)
        examples = _build_examples(events.with_columns(location_id=location_ids))
        target_indices = np.flatnonzero(events["is_target"].to_numpy())
        self.train_examples = examples.select_rows(target_indices[target_indices < train_event_count])
        self.held_out_examples = examples.select_rows(target_indices[target_indices >= train_event_count])
        self.user_count = len(user_names) + 1
        self.item_distances_km = torch.tensor(distances_km)

    @property
    def has_examples(self) -> bool:
        """Whether there are both training examples and held-out examples."""
        return self.train_examples.example_count > 0 and self.held_out_examples.example_count > 0

    @property
    def has_locations(self) -> bool:
        """Whether any training event has coordinates."""
        return len(self.item_distances_km) > 1

    def fit_model(
        self, model_class: type[BaselineModel], options: dict[str, Any], max_epochs: int, *, use_validation: bool
    ) -> tuple[BaselineModel, TrainingResult]:
        """Create a `model_class` with `options`, and train it with a fixed seed for up to `max_epochs` epochs.

        With `use_validation`, the held-out examples are used for early stopping.
        """
        validation_examples = self.held_out_examples if use_validation else None
        with use_torch_seed(0):
            model = model_class(self.user_count, self.item_distances_km, options)
            result = train_baseline(model, self.train_examples, max_epochs, validation_examples)
        return model, result

    def compute_frequency_baseline_ranks(self) -> np.ndarray:
        """Return the held-out targets' ranks by the user's training counts, with ties broken by the global counts."""
        counts = torch.zeros(self.user_count, self.item_distances_km.shape[1])
        indices = (self.train_examples.user_ids, self.train_examples.target_item_ids)
        counts.index_put_(indices, torch.tensor(1.0), accumulate=True)
        global_frequencies = counts.sum(0) / (counts.sum() + 1)
        scores = (counts + global_frequencies)[self.held_out_examples.user_ids]
        target_item_ids = self.held_out_examples.target_item_ids
        ranks = (scores[:, 1:] >= scores.gather(1, target_item_ids[:, None])).sum(1)
        return torch.where(target_item_ids > 0, ranks, 0).numpy()


def tune_baseline(
    model_class: type[BaselineModel], validation_split: BaselineSplit, test_split: BaselineSplit, trial_count: int
) -> tuple[BaselineModel, dict[str, Any]]:
    """Run a random search of `trial_count` trials for `model_class` on `validation_split`.

    Return a model with the best options, retrained on the training examples of `test_split` (which include the
    validation events), and those options with the number of epochs.
    """
    rng = random.Random(0)
    search_space = COMMON_SEARCH_SPACE | model_class.extra_search_space
    trials = []
    for _ in range(trial_count):
        options = {name: rng.choice(values) for name, values in search_space.items()}
        _, result = validation_split.fit_model(model_class, options, _MAX_EPOCHS, use_validation=True)
        trials.append((result, options))
    best_result, best_options = max(trials, key=lambda trial: trial[0].best_score)
    model, _ = test_split.fit_model(model_class, best_options, best_result.best_epoch, use_validation=False)
    return model, best_options | {"epochs": best_result.best_epoch}


def build_baseline_splits(evaluation: PrequentialEvaluation) -> tuple[BaselineSplit, BaselineSplit]:
    """Split the learned events of `evaluation`. Return the validation split, with no test event, and the test split."""
    frame = evaluation.dataset.frame.with_columns(
        pl.col("user", "item").cast(pl.String), is_target=evaluation.is_target
    )
    events = frame.filter(evaluation.outcomes == Outcome.LEARNED)
    validation_start = int(len(events) * VALIDATION_START_FRACTION)
    test_start = int(len(events) * TEST_START_FRACTION)
    return BaselineSplit(events[:test_start], validation_start), BaselineSplit(events, test_start)


def _describe_comparison(sample: ClusteredSample, ranks: Mapping[str, np.ndarray], online_names: list[str]) -> str:
    """Compare the HR@1 of each model in `online_names` with that of the best baseline."""
    hits = {name: GAINS_BY_METRIC["hr@1"][model_ranks] for name, model_ranks in ranks.items()}
    best_name = max(BASELINE_MODEL_CLASSES, key=lambda name: hits[name].mean())
    comparisons = []
    for name in online_names:
        difference = sample.estimate_paired_difference(hits[name], hits[best_name])
        comparisons.append(f"{name} is {describe_difference(difference).format('it')}")
    best_hit_rate = format_cell(sample.estimate_mean(hits[best_name]))
    return f"At HR@1 the best comparator is {best_name}, with {best_hit_rate}: {'; '.join(comparisons)}."


def _describe_scope(test_split: BaselineSplit, sample: ClusteredSample, trial_count: int) -> str:
    description = (
        f"They are the last {1 - TEST_START_FRACTION:.0%} of the log. The comparators are frozen there, after "
        f"{trial_count} trials each on the {_VALIDATION_FRACTION:.0%} before, while the online models go on learning. "
    )
    if not test_split.has_locations:
        description += "The log has no places, so PRME has no geographic weight. "
    return description + sample.interval_description


def run_baseline_comparison(
    experiment: Experiment, online_evaluations: Mapping[str, PrequentialEvaluation], trial_count: int
) -> ExperimentResult:
    """Tune and train every baseline, and compare it with the online models on the same test targets.

    Parameters
    ----------
    experiment
        The name, title and question of the result.
    online_evaluations
        For each online model's name, a completed evaluation that reports it. All are of the same dataset.
    trial_count
        The number of random search trials per baseline.
    """
    first_evaluation = next(iter(online_evaluations.values()))
    validation_target_count = int(first_evaluation.is_target.sum() * _VALIDATION_FRACTION)
    if validation_target_count < MIN_TARGET_COUNT:
        advice = "That is for the tenth of the log that validates."
        return ExperimentResult(*experiment, describe_insufficient_targets(validation_target_count, advice))
    validation_split, test_split = build_baseline_splits(first_evaluation)
    if not (validation_split.has_examples and test_split.has_examples):
        return ExperimentResult(
            *experiment, "It takes targets in the first 70% of the log, in the next 10%, and in the rest."
        )

    full_ranks = {}
    best_options = {}
    for name, model_class in BASELINE_MODEL_CLASSES.items():
        model, best_options[name] = tune_baseline(model_class, validation_split, test_split, trial_count)
        full_ranks[name] = compute_target_ranks(model, test_split.held_out_examples).numpy()
    full_ranks["frequent, frozen"] = test_split.compute_frequency_baseline_ranks()

    target_count = test_split.held_out_examples.example_count
    ranks = {name: np.where(model_ranks <= TOP_K, model_ranks, 0) for name, model_ranks in full_ranks.items()}
    for name, evaluation in online_evaluations.items():
        ranks[name] = evaluation.ranks[evaluation.is_target, evaluation.reported_model_indices[name]][-target_count:]

    sample = build_clustered_sample(first_evaluation.build_target_frame().tail(target_count))
    rows: dict[str, dict[str, Any]] = {}
    for name, model_ranks in ranks.items():
        rows[name] = {
            metric: sample.estimate_mean(GAINS_BY_METRIC[metric][model_ranks]) for metric in ("hr@1", "hr@5", "hr@10")
        }
    for name, options in best_options.items():
        rows[name]["chosen"] = ", ".join(f"{option} {value}" for option, value in options.items())
    return ExperimentResult(
        *experiment,
        _describe_comparison(sample, ranks, list(online_evaluations)),
        target_count=target_count,
        rows=rows,
        scope_description=_describe_scope(test_split, sample, trial_count),
    )
