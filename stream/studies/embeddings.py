"""Trains and analyses the item embeddings of a GRU, as in section 5.1.3 of the thesis."""

import collections
from collections.abc import Mapping
from typing import cast

import numpy as np
import polars as pl

from ...models.neural.inference import GRU4Rec
from ...models.registry import build_model
from ..metrics.intervals import ClusteredSample
from ..reports.formatting import format_cell
from ..settings import EngineSettings
from ..training import job
from .results import ExperimentResult
from .sessions import sessions_to_batch

_MODEL_NAME = "gru4rec_thesis"
_EMBEDDING_SIZE = 128
_MIN_ITEM_COUNT = 4
_MAX_ITEM_COUNT = 2000
_MAX_CLUSTER_COUNT = 15
_MAX_PERPLEXITY = 30
_LISTED_ITEMS_PER_CLUSTER = 5
_CHART_OPTIONS = {"scatter": True, "height": 420}
_CATEGORY_QUESTION = "Do the vectors that a GRU learns for items reflect their categories?"


def train_item_embeddings(events: pl.DataFrame, min_item_events: int, device: str) -> tuple[list[str], np.ndarray]:
    """Train the thesis' GRU4Rec, with an embedding layer, on the sessionized `events` on the torch device `device`.

    Return the items with at least `min_item_events` events, most frequent first, and their embeddings with shape
    [item, 128]. Both are empty if there are fewer than four such items.
    """
    batch = sessions_to_batch(events.filter(pl.len().over("item") >= min_item_events))
    if len(set(batch.items)) < _MIN_ITEM_COUNT:
        return [], np.zeros((0, 0))
    model = cast(GRU4Rec, build_model(_MODEL_NAME, {"embedding": "separate", "units": _EMBEDDING_SIZE}))
    version = job.train_version(_MODEL_NAME, model, batch, EngineSettings(repeats="keep", min_users=1), device=device)
    return version.items, version.arrays["parameters/embeddings"][1:]


def _group_points(labels: list[str], points: list[tuple]) -> dict[str, list[tuple]]:
    """Return `points` grouped by their `labels`, in label order."""
    points_by_label = collections.defaultdict(list)
    for label, point in zip(labels, points, strict=True):
        points_by_label[label].append(point)
    return dict(sorted(points_by_label.items()))


def _build_cluster_result(cluster_indices: np.ndarray, points: list[tuple]) -> ExperimentResult:
    clusters = _group_points([f"cluster {index + 1:02}" for index in cluster_indices], points)
    rows = {}
    for label, cluster_points in clusters.items():
        top_items = [item for _, _, item in cluster_points[:_LISTED_ITEMS_PER_CLUSTER]]
        rows[label] = {"items": len(cluster_points), "commonest": ", ".join(top_items)}
    max_cluster_size = max(map(len, clusters.values()))
    return ExperimentResult(
        name="clusters",
        title="Embeddings by cluster",
        question="Which items does a GRU put near each other? The clusters are by k-means, and drawn by t-SNE.",
        answer=f"The largest of {len(clusters)} clusters has {max_cluster_size:,} of the {len(points):,} items.",
        rows=rows,
        series=clusters,
        chart_options=_CHART_OPTIONS,
    )


def _build_category_result(
    labels: np.ndarray, vectors: np.ndarray, points_by_category: dict[str, list[tuple]]
) -> ExperimentResult:
    """Measure how often the nearest neighbour of a row of `vectors` has the same category in `labels`."""
    item_count = len(labels)
    unit_vectors = vectors / np.linalg.norm(vectors, axis=1)[:, None]
    similarities = unit_vectors @ unit_vectors.T
    np.fill_diagonal(similarities, -np.inf)  # An item is not its own neighbour.
    has_same_category = labels[similarities.argmax(axis=1)] == labels
    sample = ClusteredSample(np.arange(item_count), np.zeros(item_count))
    match_rate = sample.estimate_mean(has_same_category.astype(float))
    matching_pair_count = (labels[:, None] == labels).sum() - item_count
    chance_rate = float(matching_pair_count / (item_count * (item_count - 1)))
    return ExperimentResult(
        name="embeddings",
        title="Embeddings by category",
        question=_CATEGORY_QUESTION,
        answer=(
            f"The share of items whose nearest neighbour, by cosine, has their category is {format_cell(match_rate)}, "
            f"against {chance_rate:.3f} by chance."
        ),
        rows={"nearest neighbour": {"items": item_count, "same category": match_rate, "by chance": chance_rate}},
        series=points_by_category,
        chart_options=_CHART_OPTIONS,
    )


def analyze_embeddings(items: list[str], vectors: np.ndarray, categories: Mapping[str, str]) -> list[ExperimentResult]:
    """Cluster the `vectors` of the most frequent `items`, and compare them with `categories` if two items have one."""
    if not items:
        return [ExperimentResult("embeddings", "Embeddings", _CATEGORY_QUESTION, "It takes four items that recur.")]
    # scikit-learn is an optional dependency.
    from sklearn.cluster import KMeans
    from sklearn.manifold import TSNE

    items = items[:_MAX_ITEM_COUNT]
    vectors = vectors[:_MAX_ITEM_COUNT]
    cluster_count = min(_MAX_CLUSTER_COUNT, len(items) // 2)
    cluster_indices = KMeans(cluster_count, n_init="auto", random_state=0).fit_predict(vectors)
    perplexity = min(_MAX_PERPLEXITY, (len(items) - 1) / 3)
    projection = TSNE(perplexity=perplexity, random_state=0).fit_transform(vectors)
    coordinates = projection.astype(float).round(2).tolist()
    points = [(x, y, item) for (x, y), item in zip(coordinates, items, strict=True)]
    results = [_build_cluster_result(cluster_indices, points)]

    categorized_indices = [index for index, item in enumerate(items) if item in categories]
    if len(categorized_indices) > 1:
        labels = np.array([categories[items[index]] for index in categorized_indices])
        points_by_category = _group_points([categories.get(item, "none") for item in items], points)
        results.append(_build_category_result(labels, vectors[categorized_indices], points_by_category))
    return results
