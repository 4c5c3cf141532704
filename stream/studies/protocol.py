"""The thesis' holdout protocol: split by session, train, freeze, and predict each test session's later events."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np
import polars as pl

from ...models.core.batch import TOP_K
from ...models.protocols import NeuralModel
from ..engine import Engine, Vocabulary, build_model_set, hash_name
from ..errors import NextappError
from ..metrics.accuracy import MetricValues, compute_metrics
from ..settings import EngineSettings, SplitSettings
from ..training import job
from .sessions import sessions_to_batch

if TYPE_CHECKING:
    from ...models.neural.inference import GRU4Rec

_SESSION_LENGTH = pl.len().over("session")
_TEST_SESSION_ID_OFFSET = 2**31
_UNLIMITED_CAPACITY = 10**8


class SessionSplit(NamedTuple):
    """The training, validation and test events, each in the format of `sessionize_dataset`."""

    train: pl.DataFrame
    validation: pl.DataFrame
    test: pl.DataFrame


def _drop_short_sessions(events: pl.DataFrame, settings: SplitSettings) -> pl.DataFrame:
    return events.filter(_SESSION_LENGTH.ge(settings.min_session_length))


def _filter_split(split: SessionSplit, settings: SplitSettings) -> SessionSplit:
    """Drop rare items and then short sessions from each part of `split`.

    Items are counted in the training set only, so that held-out events cannot influence it.
    """
    is_frequent_item = pl.len().over("item") >= settings.min_item_events
    train = _drop_short_sessions(split.train.filter(is_frequent_item), settings)
    is_train_item = pl.col("item").is_in(train["item"].unique().implode())
    return SessionSplit(
        train=train,
        validation=_drop_short_sessions(split.validation.filter(is_train_item), settings),
        test=_drop_short_sessions(split.test.filter(is_train_item), settings),
    )


def _split_by_last_sessions(events: pl.DataFrame, settings: SplitSettings) -> SessionSplit:
    """Assign each user's last sessions to the test set, and equally many before them to the validation set."""
    rank_from_end = pl.col("session").rank("dense", descending=True).over("user")
    # Each of the two held-out sets gets at most a third of a user's sessions.
    held_out_count = pl.min_horizontal(settings.test_sessions, pl.col("session").n_unique().over("user") // 3)
    events = _drop_short_sessions(events, settings).filter(held_out_count > 0)
    return SessionSplit(
        train=events.filter(rank_from_end > 2 * held_out_count),
        validation=events.filter(rank_from_end > held_out_count, rank_from_end <= 2 * held_out_count),
        test=events.filter(rank_from_end <= held_out_count),
    )


def _split_at_timestamp(events: pl.DataFrame, timestamp: float) -> SessionSplit:
    # The offset turns a session that spans `timestamp` into two sessions.
    test = events.filter(pl.col("ts") >= timestamp).with_columns(pl.col("session") + _TEST_SESSION_ID_OFFSET)
    return SessionSplit(train=events.filter(pl.col("ts") < timestamp), validation=events.clear(), test=test)


def split_sessions(events: pl.DataFrame, settings: SplitSettings, split_at: float | None = None) -> list[SessionSplit]:
    """Divide `events` into `settings.windows` time windows of equal duration, and return a split of each.

    With the timestamp `split_at`, return one split at that time instead, with an empty validation set.
    """
    if split_at is not None:
        return [_filter_split(_split_at_timestamp(events, split_at), settings)]
    session_start = pl.col("ts").min().over("session")
    elapsed_fraction = (session_start - pl.min("ts")) / (pl.max("ts") - pl.min("ts") + 1)
    events = events.with_columns(window=(elapsed_fraction * settings.windows).floor())
    windows = events.sort("window", maintain_order=True).partition_by("window", include_key=False)
    return [_filter_split(_split_by_last_sessions(window, settings), settings) for window in windows]


@dataclasses.dataclass
class HoldoutPredictions:
    """The frozen models' rankings for one test set. An array has one entry per target unless stated otherwise."""

    rankings: dict[str, np.ndarray]  # By model name: [target, TOP_K].
    target_item_ids: np.ndarray
    user_keys: np.ndarray  # Hashes of the user ids.
    timestamps: np.ndarray
    session_positions: np.ndarray  # 1 for a session's second event.
    session_lengths: np.ndarray
    item_names: list[str]  # By item id.
    train_item_counts: np.ndarray  # By item id.

    def compute_ranks(self, model_name: str, categories: Mapping[str, str] | None = None) -> np.ndarray:
        """Return the rank of each target in the ranking of `model_name`, or 0 for a miss.

        With `categories`, any item of the target's category is a hit. An item without a category matches only itself.
        """
        label_ids = np.arange(len(self.item_names))
        if categories:
            labels = [
                f"category {categories[name]}" if name in categories else f"item {name}" for name in self.item_names
            ]
            label_ids = np.unique(labels, return_inverse=True)[1]
        is_match = label_ids[self.rankings[model_name]] == label_ids[self.target_item_ids][:, None]
        return np.where(is_match.any(axis=1), is_match.argmax(axis=1) + 1, 0)

    def compute_metrics(
        self,
        model_name: str,
        target_mask: np.ndarray | slice = slice(None),
        categories: Mapping[str, str] | None = None,
    ) -> MetricValues:
        """Return the accuracy, coverage and popularity of `model_name` on the targets that `target_mask` selects.

        `categories` applies to the accuracy metrics, as in `compute_ranks`.
        """
        rankings = self.rankings[model_name][target_mask]
        ranked_item_ids = rankings[rankings > 0]
        nonzero_counts = self.train_item_counts[self.train_item_counts > 0]
        count_range = max(nonzero_counts.max() - nonzero_counts.min(), 1)
        popularities = (self.train_item_counts[ranked_item_ids] - nonzero_counts.min()) / count_range
        rank_counts = np.bincount(self.compute_ranks(model_name, categories)[target_mask], minlength=TOP_K + 1)
        return compute_metrics(rank_counts) | {
            "coverage@20": len(np.unique(ranked_item_ids)) / len(nonzero_counts),
            "popularity@20": float(popularities.mean()) if len(ranked_item_ids) else 0.0,
        }


def build_holdout_settings(settings: EngineSettings, model_names: Sequence[str]) -> EngineSettings:
    """Return the settings for a holdout evaluation of `model_names`, with their options from `settings`.

    The events already have sessions, so no session setting is copied. No item is hidden and nothing is evicted.
    """
    if "blend" in model_names:
        raise NextappError(
            "model 'blend' does not support the thesis protocol: it learns only from its own online predictions"
        )
    return EngineSettings(
        models=tuple(model_names),
        options={name: options for name, options in settings.options.items() if name in model_names},
        repeats="keep",
        max_users=_UNLIMITED_CAPACITY,
        max_items=_UNLIMITED_CAPACITY,
        min_users=1,
    )


def _train_engine(train_events: pl.DataFrame, settings: EngineSettings, device: str) -> Engine:
    engine = Engine(settings)
    batch = sessions_to_batch(train_events)
    engine.set_phase(should_rank=False)
    engine.learn_batch(batch)
    for name, model in build_model_set(settings).ranking_models.items():
        if isinstance(model, NeuralModel):
            engine.load_weights(job.train_version(name, cast("GRU4Rec", model), batch, settings, device=device))
    return engine


def run_holdout_evaluation(
    train_events: pl.DataFrame, test_events: pl.DataFrame, settings: EngineSettings, device: str = "cpu"
) -> HoldoutPredictions | None:
    """Train on `train_events`, freeze the models, and predict `test_events`. Return None if either is empty.

    `settings` comes from `build_holdout_settings`. Neural models are trained on the torch device `device`.
    """
    if train_events.is_empty() or test_events.is_empty():
        return None
    engine = _train_engine(train_events, settings, device)
    train_item_counts = engine.get_stats().item_event_counts

    engine.set_phase(should_learn=False)
    test_events = test_events.sort("user", "session", maintain_order=True)
    batch_results = engine.process_batch(sessions_to_batch(test_events))
    model_rankings = np.concatenate([result.model_rankings.copy() for result in batch_results], axis=1)

    sessions = test_events.select(position=pl.int_range(pl.len()).over("session"), length=_SESSION_LENGTH)
    session_positions = sessions["position"].to_numpy()
    # Every event but the first of its session is a target, and is predicted by the ranking of the preceding row.
    target_indices = np.flatnonzero(session_positions)
    rankings = {
        name: model_rankings[model_index, target_indices - 1]
        for model_index, name in enumerate(engine.model_names)
        if name in settings.models
    }
    vocabulary = Vocabulary(engine.get_item_names())
    item_ids = vocabulary.intern_names(test_events["item"].to_list())
    user_keys = np.array([hash_name(user_id) for user_id in test_events["user"]])
    return HoldoutPredictions(
        rankings=rankings,
        target_item_ids=item_ids[target_indices],
        user_keys=user_keys[target_indices],
        timestamps=test_events["ts"].to_numpy()[target_indices],
        session_positions=session_positions[target_indices],
        session_lengths=sessions["length"].to_numpy()[target_indices],
        item_names=vocabulary.names,
        train_item_counts=np.pad(train_item_counts, (0, len(vocabulary.names) - len(train_item_counts))),
    )
