"""Optional capabilities of a model. Code outside `models/` tests for these protocols instead of concrete classes.

An `isinstance` check against a protocol is slow, so it belongs in set-up code and not on a per-event path.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from .base import Estimator


@runtime_checkable
class NeuralModel(Protocol):
    """A model whose weights are trained outside the engine."""

    def load_weights(self, arrays: Mapping[str, np.ndarray], items: Sequence[str], known: Sequence[str], /) -> None:
        """Replace the weights by `arrays`.

        `items` has the item name of each row of the weights, starting at row 1. `known` has the item name of each
        global item id.
        """
        ...


@runtime_checkable
class PopularityModel(Protocol):
    """A model that can order all items by popularity, to fill a filtered prediction."""

    def get_item_counts(self) -> np.ndarray:
        """Return the decayed event count of each global item id, up to a common factor."""
        ...


class BaseModelOutputs(NamedTuple):
    """The buffers that the base models and feature extractors write, and the ensemble reads."""

    rankings: np.ndarray  # [model, input, TOP_K]
    scores: np.ndarray  # [model, input, TOP_K + 1]
    candidate_features: np.ndarray  # [feature, input, candidate]
    context_features: np.ndarray  # [input, context feature]


@runtime_checkable
class Ensemble(Protocol):
    """A model that ranks candidates from the outputs of other estimators, and can explain its ranking."""

    def connect_models(self, members: Mapping[str, Estimator], outputs: BaseModelOutputs) -> None:
        """Create the state for `members`, which write to `outputs` in their iteration order."""
        ...

    def has_current_prediction(self, user_index: int) -> bool:
        """Return whether the features of a current prediction are cached for `user_index`."""
        ...

    def get_candidate_probabilities(self, local_to_global_ids: np.ndarray) -> tuple[list[int], list[float]]:
        """Return the global ids and the probabilities of the candidates of the last read-only query.

        `local_to_global_ids` is the id mapping of that query's user.
        """
        ...

    def explain_candidates(self, user_index: int, user_event_count: int, latest_item: str) -> list[list[str]]:
        """Return the main reasons for each candidate of the last read-only query, strongest first.

        `user_index` and `user_event_count` describe that query's user. `latest_item` is the text that stands for
        their latest item, and is empty if they have none.
        """
        ...

    def get_explanation_kernel_calls(self) -> dict[Any, Callable[[], Any]]:
        """Return each kernel of `explain_candidates`, with a call that compiles it and changes no learned state."""
        ...
