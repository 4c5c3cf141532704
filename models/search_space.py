"""The types in which a model declares the option values that `tune` searches."""

from typing import Any, NamedTuple


class SearchRange(NamedTuple):
    """An inclusive range of option values.

    The values are integers if `low` and `high` are. The scale is logarithmic unless `low` is zero.
    """

    low: float
    high: float


type SearchSpace = dict[str, SearchRange | list[Any]]
"""By option name, a range or a list of choices. The order of the options affects the seeded search."""

DECAY_CHOICES = [0.8, 0.9, 0.93, 0.95, 0.97, 0.98, 0.99, 0.995, 0.999, 1.0]

EXTENSION_RANGES = {
    "boost": SearchRange(0.1, 4.0),
    "remind_recency": SearchRange(0.5, 9.0),
    "remind_similarity": SearchRange(0.5, 9.0),
}
"""The ranges of the extensions that several models share. Each is searched only if its option is not zero."""
