"""The settings and mode flags that the sessionization kernel reads."""

from collections.abc import Mapping

import numpy as np

from ....models.core.dtypes import Record, define_record
from ...settings import EngineSettings

_SCORE_CACHE_SECONDS = 300.0
_SCORE_CACHE_DISABLED = -1.0

_CONFIG_DTYPE = define_record(
    session_gap_seconds="f8",
    max_clock_skew_seconds="f8",
    score_cache_seconds="f8",  # For this long after an event, a query reuses the scores of the base models.
    max_user_items="i8",
    rows_per_message="i8",  # 2 if each message has a model input for a synthetic query before its own; otherwise 1.
    should_merge_repeats="?",
    should_add_synthetic_queries="?",  # Events get synthetic queries.
    is_read_only="?",  # The messages are read-only queries.
    uses_cached_features="?",  # A query reuses the features that were computed for the user's current prediction.
    has_query_filter="?",  # The query has its own item filter.
    should_learn="?",  # Models learn from events.
    should_update_shared="?",  # Shared models learn from events too.
    should_rank="?",  # Models rank after each in-order event.
    has_excluded_items="?",  # The exclusion mask may have true entries.
    are_items_public="?",  # `--min-users` is 1, so an item is visible to all users from its first use.
)


def build_session_config(
    settings: EngineSettings, rows_per_message: int, has_plugins: bool, phase: Mapping[str, bool], **mode: bool
) -> Record:
    """Return the configuration record for `build_model_inputs`.

    `phase` and `mode` set its boolean fields by name. With `has_plugins`, queries never reuse cached scores.
    """
    config = np.zeros(1, _CONFIG_DTYPE)[0]
    for name, value in {**phase, **mode}.items():
        config[name] = value
    config["session_gap_seconds"] = settings.session_gap
    config["max_clock_skew_seconds"] = settings.max_clock_skew
    config["score_cache_seconds"] = _SCORE_CACHE_DISABLED if has_plugins else _SCORE_CACHE_SECONDS
    config["max_user_items"] = settings.user_items
    config["rows_per_message"] = rows_per_message
    config["should_merge_repeats"] = settings.repeats == "merge"
    config["are_items_public"] = settings.min_users == 1
    return config
