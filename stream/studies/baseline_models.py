"""The five baseline models of the WIME paper's Table 3, and their shared training loop.

Each model is trained once and then frozen. Seeded results depend on the order in which parameters are created and
random numbers are drawn.
"""

from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

CONTEXT_LENGTH = 5
"""The number of previous items in an example."""

COMMON_SEARCH_SPACE: dict[str, list[Any]] = {
    "size": [16, 32, 64],
    "rate": [0.003, 0.01, 0.03],
    "decay": [0, 1e-6, 1e-5, 1e-4],
}
"""The embedding sizes, learning rates and weight decays that are searched for every model."""

_MAX_BATCH_SIZE = 1024
_TARGET_BATCHES_PER_EPOCH = 16  # A small training set uses smaller batches, to get about this many updates.
_NEGATIVE_SAMPLE_COUNT = 8
_INITIAL_EMBEDDING_NORM = 0.3
_MAX_EPOCHS_WITHOUT_IMPROVEMENT = 3
_VALIDATION_RANK_CUTOFF = 10


class ExampleBatch(NamedTuple):
    """Target events with their context, one per row. Id 0 is a user or an item that is not in the training set."""

    user_ids: Tensor
    previous_item_ids: Tensor  # [example, CONTEXT_LENGTH], newest first
    hours_since_previous: Tensor
    previous_location_ids: Tensor  # The location of the previous event, as a row index of `item_distances_km`.
    target_item_ids: Tensor

    @property
    def example_count(self) -> int:
        """The number of rows."""
        return len(self.target_item_ids)

    def select_rows(self, row_indices: Tensor | np.ndarray) -> ExampleBatch:
        """Return the examples at `row_indices`."""
        return ExampleBatch(*(column[row_indices] for column in self))


class TrainingResult(NamedTuple):
    """The best validation MRR@10 and the number of epochs that reached it. Without validation they are -1 and 0."""

    best_score: float
    best_epoch: int


class BaselineModel(nn.Module):
    """The base class of the baselines. A subclass's `forward` returns scores of shape [example, item].

    Parameters
    ----------
    user_count
        The number of user ids, including id 0.
    item_distances_km
        [location, item]: the distance from the location to the nearest training event of the item.
    options
        A value for each key of `COMMON_SEARCH_SPACE` and `extra_search_space`.
    """

    extra_search_space: ClassVar[dict[str, list[Any]]] = {}
    """The options that are searched in addition to `COMMON_SEARCH_SPACE`."""

    def __init__(self, user_count: int, item_distances_km: Tensor, options: dict[str, Any]) -> None:
        super().__init__()
        self.options = options
        self.item_distances_km = item_distances_km
        embedding_size = options["size"]
        item_count = item_distances_km.shape[1]
        self.user_embedding = _create_embedding(user_count, embedding_size)
        self.item_embedding = _create_embedding(item_count, embedding_size)
        self.previous_item_embedding = _create_embedding(item_count, embedding_size)
        self.next_item_embedding = _create_embedding(item_count, embedding_size)
        self.item_bias = nn.Parameter(torch.zeros(item_count))

    def compute_loss(self, scores: Tensor, target_item_ids: Tensor) -> Tensor:
        """Return the Bayesian personalised ranking loss of `scores`, for `target_item_ids` against random items."""
        positive_scores, negative_scores, is_negative = _sample_negatives(scores, target_item_ids)
        return -(functional.logsigmoid(positive_scores - negative_scores) * is_negative).mean()

    def _compute_preference_scores(self, batch: ExampleBatch) -> Tensor:
        return self.user_embedding(batch.user_ids) @ self.item_embedding.weight.T


def _create_embedding(row_count: int, embedding_size: int) -> nn.Embedding:
    embedding = nn.Embedding(row_count, embedding_size, padding_idx=0)
    embedding.weight.data *= _INITIAL_EMBEDDING_NORM / embedding_size**0.5
    return embedding


def _sample_negatives(scores: Tensor, target_item_ids: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the targets' scores, the scores of random items, and a mask of those items that are not the target."""
    target_column = target_item_ids[:, None]
    sampled_item_ids = torch.randint(1, scores.shape[1], (len(scores), _NEGATIVE_SAMPLE_COUNT))
    return scores.gather(1, target_column), scores.gather(1, sampled_item_ids), sampled_item_ids != target_column


def _compute_squared_distances(queries: Tensor, points: Tensor) -> Tensor:
    """Return the squared Euclidean distances, with shape [query, point]."""
    return (queries**2).sum(1, keepdim=True) - 2 * queries @ points.T + (points**2).sum(1)


class MF(BaselineModel):
    """Matrix factorisation with item biases (Koren, Bell and Volinsky, 2009)."""

    def forward(self, batch: ExampleBatch) -> Tensor:
        """Return the score of every item for each example of `batch`."""
        return self._compute_preference_scores(batch) + self.item_bias

    def compute_loss(self, scores: Tensor, target_item_ids: Tensor) -> Tensor:
        """Return the squared error of `scores`, against 1 for `target_item_ids` and 0 for random items."""
        positive_scores, negative_scores, is_negative = _sample_negatives(scores, target_item_ids)
        return ((positive_scores - 1) ** 2).mean() + (negative_scores**2 * is_negative).sum(1).mean()


class FPMC(BaselineModel):
    """User preferences plus a factorised Markov chain (Rendle, Freudenthaler and Schmidt-Thieme, 2010)."""

    def forward(self, batch: ExampleBatch) -> Tensor:
        """Return the score of every item for each example of `batch`."""
        preference_scores = self._compute_preference_scores(batch)
        previous_vectors = self.previous_item_embedding(batch.previous_item_ids[:, 0])
        return preference_scores + previous_vectors @ self.next_item_embedding.weight.T


class LBPR(FPMC):
    """FPMC with a listwise loss: the first stage of He, Li and Liao (2017), which ranks categories."""

    def compute_loss(self, scores: Tensor, target_item_ids: Tensor) -> Tensor:
        """Return the cross entropy of `scores` for `target_item_ids`."""
        return functional.cross_entropy(scores, target_item_ids)


class PRME(BaselineModel):
    """Personalised ranking metric embedding (Feng et al., 2015).

    An item scores higher the closer it is to the user in a preference space, and to the previous item in a sequential
    space. The option `alpha` is the weight of the preference distance. The sequential distance applies only within
    `window` hours of the previous event. A positive `power` penalises geographically distant items.
    """

    extra_search_space: ClassVar[dict[str, list[Any]]] = {
        "alpha": [0.2, 0.5, 0.8],
        "window": [6, 24],
        "power": [0, 0.25],
    }

    def forward(self, batch: ExampleBatch) -> Tensor:
        """Return the score of every item for each example of `batch`."""
        user_vectors = self.user_embedding(batch.user_ids)
        preference_distances = _compute_squared_distances(user_vectors, self.item_embedding.weight)
        previous_vectors = self.previous_item_embedding(batch.previous_item_ids[:, 0])
        sequential_distances = _compute_squared_distances(previous_vectors, self.previous_item_embedding.weight)
        geographic_weights = (1 + self.item_distances_km[batch.previous_location_ids]) ** self.options["power"]
        alpha = self.options["alpha"]
        combined_distances = geographic_weights * (alpha * preference_distances + (1 - alpha) * sequential_distances)
        is_within_window = batch.hours_since_previous[:, None] < self.options["window"]
        return -torch.where(is_within_window, combined_distances, preference_distances)


class Caser(BaselineModel):
    """Horizontal and vertical convolutions over the embeddings of the previous items (Tang and Wang, 2018).

    The option `filters` is the number of horizontal filters of each height, and `dropout` is the dropout rate.
    """

    extra_search_space: ClassVar[dict[str, list[Any]]] = {"filters": [4, 8, 16], "dropout": [0.1, 0.3, 0.5]}
    _VERTICAL_FILTER_COUNT = 4

    def __init__(self, user_count: int, item_distances_km: Tensor, options: dict[str, Any]) -> None:
        super().__init__(user_count, item_distances_km, options)
        embedding_size = options["size"]
        filter_count = options["filters"]
        self.horizontal_filters = nn.ModuleList(
            nn.Linear(embedding_size * height, filter_count) for height in range(1, CONTEXT_LENGTH + 1)
        )
        self.vertical_filters = nn.Linear(CONTEXT_LENGTH, self._VERTICAL_FILTER_COUNT)
        self.dropout = nn.Dropout(options["dropout"])
        feature_count = CONTEXT_LENGTH * filter_count + self._VERTICAL_FILTER_COUNT * embedding_size
        self.hidden_layer = nn.Linear(feature_count, embedding_size)

    def forward(self, batch: ExampleBatch) -> Tensor:
        """Return the score of every item for each example of `batch`."""
        context_embeddings = self.previous_item_embedding(batch.previous_item_ids)
        horizontal_features = [
            layer(context_embeddings.unfold(1, height, 1).flatten(2)).amax(1).relu()
            for height, layer in enumerate(self.horizontal_filters, 1)
        ]
        vertical_features = self.vertical_filters(context_embeddings.mT).flatten(1)
        features = self.dropout(torch.cat([*horizontal_features, vertical_features], 1))
        sequence_scores = self.hidden_layer(features).relu() @ self.next_item_embedding.weight.T
        return sequence_scores + self._compute_preference_scores(batch) + self.item_bias

    def compute_loss(self, scores: Tensor, target_item_ids: Tensor) -> Tensor:
        """Return the binary cross entropy of `scores`, for `target_item_ids` against random items."""
        positive_scores, negative_scores, is_negative = _sample_negatives(scores, target_item_ids)
        positive_loss = -functional.logsigmoid(positive_scores).mean()
        return positive_loss - (functional.logsigmoid(-negative_scores) * is_negative).sum(1).mean()


BASELINE_MODEL_CLASSES: dict[str, type[BaselineModel]] = {
    "MF": MF,
    "FPMC": FPMC,
    "PRME": PRME,
    "LBPR-N": LBPR,
    "Caser": Caser,
}


@torch.no_grad()
def compute_target_ranks(model: BaselineModel, examples: ExampleBatch) -> Tensor:
    """Return the rank that `model` gives each target of `examples`, or 0 for an unknown item.

    A target ranks below every item with an equal score.
    """
    model.eval()
    ranks = []
    for row_indices in torch.arange(examples.example_count).split(_MAX_BATCH_SIZE):
        batch = examples.select_rows(row_indices)
        scores = model(batch)
        target_scores = scores.gather(1, batch.target_item_ids[:, None])
        # Negating `<`, unlike `>=`, also ranks the target below a NaN score.
        batch_ranks = (~(scores[:, 1:] < target_scores)).sum(1)
        ranks.append(torch.where(batch.target_item_ids > 0, batch_ranks, 0))
    return torch.cat(ranks)


def _compute_validation_mrr(model: BaselineModel, examples: ExampleBatch) -> float:
    ranks = compute_target_ranks(model, examples)
    is_hit = (ranks > 0) & (ranks <= _VALIDATION_RANK_CUTOFF)
    return float((is_hit / ranks.clamp(min=1)).mean())


def train_baseline(
    model: BaselineModel,
    train_examples: ExampleBatch,
    max_epochs: int,
    validation_examples: ExampleBatch | None = None,
) -> TrainingResult:
    """Train `model` in place on `train_examples` for `max_epochs` epochs.

    With `validation_examples`, training stops early once their MRR@10 no longer improves.
    """
    optimizer = torch.optim.Adam(
        model.parameters(), lr=model.options["rate"], weight_decay=model.options["decay"], fused=True
    )
    batch_size = min(_MAX_BATCH_SIZE, train_examples.example_count // _TARGET_BATCHES_PER_EPOCH + 1)
    result = TrainingResult(best_score=-1.0, best_epoch=0)
    for epoch in range(1, max_epochs + 1):
        model.train()
        for row_indices in torch.randperm(train_examples.example_count).split(batch_size):
            batch = train_examples.select_rows(row_indices)
            optimizer.zero_grad()
            model.compute_loss(model(batch), batch.target_item_ids).backward()
            optimizer.step()
        if validation_examples is None:
            continue
        score = _compute_validation_mrr(model, validation_examples)
        if score > result.best_score:
            result = TrainingResult(score, epoch)
        if epoch - result.best_epoch >= _MAX_EPOCHS_WITHOUT_IMPROVEMENT:
            break
    return result
