"""Formats metrics and estimates as text, and defines the terms that the reports and the dashboard use."""

import re
from collections.abc import Iterable
from typing import Any

from ...models.registry import describe_model
from ..metrics.intervals import Estimate

TERM_DEFINITIONS = {
    "target": "An event that a list was judged on, before the models learned from it.",
    "HR@k": "Hit ratio: the share of targets that were among the first k items of the list.",
    "MRR@k": "Mean reciprocal rank: 1 for a target in first place, ½ in second, and so on, and 0 past k.",
    "published": "The list was made after the user's previous event, and knew nothing of the next.",
    "on request": "The list was asked for just before the target, and knew its time and context.",
    "baseline": "A simple rule that a model has to beat to be worth running.",
    "drift": "A lasting fall in HR@5.",
    "coverage@20": "The share of items that were ever listed.",
    "popularity@20": "How common the listed items are, from 0 for the rarest to 1 for the commonest.",
}


class DifferenceEstimate(Estimate):
    """An estimate of a difference, which is formatted with an explicit sign."""


def is_builtin_model(name: str) -> bool:
    """Return whether `name` is a preset of the model registry."""
    return describe_model(name) is not None


def describe_models(model_names: Iterable[str]) -> dict[str, str]:
    """Return the description of each name in `model_names`, for a glossary."""
    return {name: describe_model(name) or "A model of your own." for name in model_names}


def find_term_definitions(text: str) -> dict[str, str]:
    """Return the entries of `TERM_DEFINITIONS` whose terms occur in `text`. "HR@5" counts as "HR@k"."""
    normalized_text = re.sub(r"(HR|MRR)@\d+", r"\1@k", text).replace("on-request", "on request")
    return {term: definition for term, definition in TERM_DEFINITIONS.items() if term in normalized_text}


def format_metric_name(name: str) -> str:
    """Return `name` with its metric abbreviations in uppercase: "hr@5" becomes "HR@5"."""
    return re.sub(r"\b(hr|mrr)@", lambda match: match[0].upper(), name)


def format_estimate_parts(estimate: Estimate) -> tuple[str, str]:
    """Return the value of `estimate` and its confidence interval as text. The latter is empty if there is none."""
    format_spec = "+.3f" if isinstance(estimate, DifferenceEstimate) else ".3f"
    interval = "" if estimate.low is None else f"{estimate.low:{format_spec}} to {estimate.high:{format_spec}}"
    return format(estimate.value, format_spec), interval


def format_cell(value: Any) -> str:
    """Format `value` for a table cell in a page or a terminal. The result is not HTML-escaped."""
    if isinstance(value, Estimate):
        point_estimate, interval = format_estimate_parts(value)
        return f"{point_estimate} ({interval})" if interval else point_estimate
    if isinstance(value, float):
        return f"{value:.4f}"
    if value is None:
        return "-"
    if type(value) is int:
        return f"{value:,}"
    return str(value)


def describe_difference(difference: Estimate) -> str:
    """Return a phrase that describes `difference` and its significance, such as "ahead of {} by 0.020".

    The phrase follows the word "is". It is a format string with one field, for the subject of the comparison.
    """
    if difference.low is None or difference.high is None:
        return f"{difference.value:+.3f} from {{}}, with too little data to tell that from chance"
    if not difference.sign:
        return f"level with {{}} as far as this log can tell, at {format_cell(DifferenceEstimate(*difference))}"
    low, high = sorted([abs(difference.low), abs(difference.high)])
    magnitude = Estimate(abs(difference.value), low, high)
    direction = "ahead of" if difference.sign > 0 else "behind"
    return f"{direction} {{}} by {format_cell(magnitude)}"
