"""Builds the sections of an evaluation's JSON summary.

`engine_stats` has the statistics of each partition, and `model_indices` maps each reported model to its index in them.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import msgspec
import numpy as np
import polars as pl

from ..engine import CORRECTIONS, EngineStats
from ..metrics.accuracy import SPLIT_GROUP_MASKS, MetricValues, compute_diversity_metrics, compute_metrics
from ..wire.times import format_iso_timestamp

_VERSION_FIELDS = ("model", "version", "score", "rival_score", "promoted")


def sum_rank_counts(engine_stats: Sequence[EngineStats]) -> np.ndarray:
    """Return the target counts of all partitions in `engine_stats`, with the shape [model, group, rank]."""
    return np.sum([stats.rank_counts for stats in engine_stats], axis=0)


def summarize_events(events: pl.DataFrame) -> dict[str, Any]:
    """Return the numbers of distinct users and items in `events`, and the times of the first and last event."""
    first_timestamp, last_timestamp = events.select(first=pl.min("ts"), last=pl.max("ts")).row(0)
    return {
        "users": events["user"].n_unique(),
        "items": events["item"].n_unique(),
        "first": format_iso_timestamp(first_timestamp) if first_timestamp else None,
        "last": format_iso_timestamp(last_timestamp) if last_timestamp else None,
    }


def summarize_corrections(engine_stats: Sequence[EngineStats]) -> dict[str, int]:
    """Return the count of each type of input correction in `engine_stats`."""
    correction_counts = np.sum([stats.correction_counts for stats in engine_stats], axis=0)
    return dict(zip(CORRECTIONS, correction_counts.tolist(), strict=True))


def summarize_versions(version_history: Iterable[tuple[int, msgspec.Struct]]) -> list[dict[str, Any]]:
    """Return an entry for each trained version. `version_history` pairs a message count with the version's metadata."""
    versions = []
    for message_count, metadata in version_history:
        fields = msgspec.to_builtins(metadata)
        versions.append({"after": message_count} | {name: fields[name] for name in _VERSION_FIELDS})
    return versions


def summarize_models(engine_stats: Sequence[EngineStats], model_indices: Mapping[str, int]) -> dict[str, MetricValues]:
    """Return the accuracy and diversity of each model in `model_indices`, over all targets in `engine_stats`."""
    rank_counts = sum_rank_counts(engine_stats).sum(axis=1)
    return {
        model_name: compute_metrics(rank_counts[model_index]) | compute_diversity_metrics(engine_stats, model_index)
        for model_name, model_index in model_indices.items()
    }


def summarize_window(engine_stats: Sequence[EngineStats], model_indices: Mapping[str, int]) -> dict[str, Any]:
    """Return the accuracy of each model in `model_indices`, over the sliding windows in `engine_stats`."""
    rank_counts = np.sum([stats.window_rank_counts for stats in engine_stats], axis=0)
    return _summarize_accuracy(rank_counts, model_indices)


def summarize_splits(engine_stats: Sequence[EngineStats], model_indices: Mapping[str, int]) -> dict[str, Any]:
    """Return the accuracy of each model in `model_indices`, over the targets in `engine_stats` by split label."""
    rank_counts = sum_rank_counts(engine_stats)
    return {
        label: _summarize_accuracy(rank_counts[:, group_mask].sum(axis=1), model_indices)
        for label, group_mask in SPLIT_GROUP_MASKS.items()
    }


def _summarize_accuracy(rank_counts: np.ndarray, model_indices: Mapping[str, int]) -> dict[str, Any]:
    """`rank_counts` has the shape [model, rank]. Every model is scored on the same targets."""
    return {
        "targets": int(rank_counts[0].sum()),
        "models": {
            model_name: compute_metrics(rank_counts[model_index]) for model_name, model_index in model_indices.items()
        },
    }
