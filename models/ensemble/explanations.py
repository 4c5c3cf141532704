"""Explains the ensemble's ranking by ablation.

The importance of an explanation group to a candidate is the decrease of that candidate's logit when the group's
features are capped at reference values.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from ..base import Estimator
from ..core.jit import kernel
from ..explanation_groups import ExplanationGroup
from .features import qualify_feature_name
from .mlp import Activations, compute_logits

_MAX_REASONS = 3
_MIN_IMPORTANCE = 0.01
_MIN_RELATIVE_IMPORTANCE = 0.25
"""The minimum importance of a reason, as a fraction of that of the candidate's strongest reason."""
_MIN_CANDIDATES_FOR_QUARTILE = 4


@kernel
def run_logits_kernel(
    weights: np.ndarray, user_offsets: np.ndarray, activations: Activations, candidate_count: int
) -> None:
    """Call `compute_logits` from Python."""
    compute_logits(weights, user_offsets, activations, candidate_count)


class Explainer:
    """Attributes the logits of candidates to explanation groups.

    Parameters
    ----------
    members
        The ensemble's base models and feature extractors by name. They declare the groups.
    feature_names
        The ensemble's features, in the order of `Activations.features`.
    """

    def __init__(self, members: Mapping[str, Estimator], feature_names: Sequence[str]) -> None:
        self._feature_indices = {name: index for index, name in enumerate(feature_names)}
        # Both map a group to the indices of its features.
        self._groups: dict[ExplanationGroup, list[int]] = defaultdict(list)
        self._cold_start_groups: dict[ExplanationGroup, list[int]] = defaultdict(list)
        for member_name, member in members.items():
            for feature_name, group in member.explanation_groups.items():
                index = self._feature_indices.get(qualify_feature_name(member_name, feature_name))
                if index is None:  # The option `without` excludes the feature.
                    continue
                label = group.label.replace("{model}", member_name)
                self._groups[ExplanationGroup(label, group.reference_feature)].append(index)
                if group.cold_start_label:
                    cold_start_label = group.cold_start_label.replace("{model}", member_name)
                    self._cold_start_groups[ExplanationGroup(cold_start_label)].append(index)

    def explain_candidates(
        self,
        weights: np.ndarray,
        user_offsets: np.ndarray,
        activations: Activations,
        candidate_count: int,
        latest_item: str,
    ) -> list[list[str]]:
        """Return the main reasons for each of the first `candidate_count` slots of `activations`, strongest first.

        `weights` and `user_offsets` are those that ranked the candidates. `latest_item` is inserted into the labels,
        and is empty for a user without a history. The call overwrites `activations.probabilities`.
        """

        def compute_current_logits() -> np.ndarray:
            run_logits_kernel(weights, user_offsets, activations, candidate_count)
            return activations.probabilities[:candidate_count].copy()

        groups = self._groups if latest_item else self._cold_start_groups
        original_features = activations.features.copy()
        original_logits = compute_current_logits()
        lower_quartiles = _compute_lower_quartiles(original_features[:, :candidate_count])
        importances = np.zeros((len(groups), candidate_count), np.float32)
        for group_index, (group, feature_indices) in enumerate(groups.items()):
            reference_index = self._feature_indices.get(group.reference_feature)
            caps = lower_quartiles[feature_indices] if reference_index is None else original_features[reference_index]
            activations.features[feature_indices] = np.minimum(original_features[feature_indices], caps)
            importances[group_index] = original_logits - compute_current_logits()
            activations.features[feature_indices] = original_features[feature_indices]
        labels = [group.label.replace("{item}", latest_item) for group in groups]
        return [_select_reasons(labels, candidate_importances) for candidate_importances in importances.T]


def _compute_lower_quartiles(features: np.ndarray) -> np.ndarray:
    """Return the lower quartile of each row of `features` as a column, or zeros if there are too few candidates."""
    feature_count, candidate_count = features.shape
    if candidate_count < _MIN_CANDIDATES_FOR_QUARTILE:
        return np.zeros((feature_count, 1), features.dtype)
    return np.sort(features, axis=1)[:, candidate_count // 4, None]


def _select_reasons(labels: Sequence[str], importances: np.ndarray) -> list[str]:
    """Return the `labels` with the highest `importances`, omitting those that are insignificant."""
    threshold = max(_MIN_IMPORTANCE, importances.max(initial=0) * _MIN_RELATIVE_IMPORTANCE)
    strongest_indices: list[int] = np.argsort(-importances, kind="stable")[:_MAX_REASONS].tolist()
    return [labels[index] for index in strongest_indices if importances[index] > threshold]
