"""The groups of features to which the ensemble attributes a recommendation."""

from typing import NamedTuple

BASE_RATE_FEATURE = "frequency_0.99"
"""The feature that estimates an item's share of the user's events, regardless of context."""


class ExplanationGroup(NamedTuple):
    """A set of features that is ablated together, and reported as one reason.

    Parameters
    ----------
    label
        The reason shown to the user. `{item}` is replaced by the user's latest item, and `{model}` by the name of
        the model that provides the feature.
    reference_feature
        The feature whose values cap the group's features in the ablation. If it is empty or not in use, each
        feature is capped at its lower quartile over the candidates.
    cold_start_label
        The reason shown to a user without a history. If it is empty, the group is not reported to such a user.
    """

    label: str
    reference_feature: str = ""
    cold_start_label: str = ""


MODEL_NAME_GROUP = ExplanationGroup("listed by {model}", cold_start_label="listed by {model}")
SEQUENCE_GROUPS_BY_SCOPE = {
    "user": ExplanationGroup("follows {item}", BASE_RATE_FEATURE),
    "shared": ExplanationGroup("others open it after {item}", "popular", cold_start_label="popular"),
}
"""The groups of the models that predict the next item from the previous items."""
