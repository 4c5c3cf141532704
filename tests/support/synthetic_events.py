"""Generates large synthetic workloads directly as message batches."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from nextapp.stream.engine import Engine, MessageBatch
from nextapp.stream.engine.message_batch import MESSAGE_DTYPE
from nextapp.stream.settings import EngineSettings

_BATCH_SIZE = 20_000


def train_engine_on_batches(settings: EngineSettings, batches: Iterable[MessageBatch]) -> Engine:
    """Return a new engine with `settings` that has learned `batches`."""
    engine = Engine(settings)
    for batch in batches:
        engine.learn_batch(batch)
    return engine


def generate_synthetic_batches(
    event_count: int, user_count: int, item_count: int, churn_rate: float = 0.0
) -> Iterator[MessageBatch]:
    """Yield `event_count` events of `user_count` users in round-robin order.

    Each user draws from `item_count` items with a Zipf distribution whose offset depends on the user. `churn_rate` is
    the number of users, and of items, that are replaced per event.
    """
    rng = np.random.default_rng(0)
    for start in range(0, event_count, _BATCH_SIZE):
        event_indexes = np.arange(start, min(start + _BATCH_SIZE, event_count))
        batch_size = len(event_indexes)
        replaced_counts = (event_indexes * churn_rate).astype(int)
        user_indexes = event_indexes % user_count
        user_indexes += (replaced_counts + user_count - 1 - user_indexes) // user_count * user_count
        item_indexes = (rng.zipf(1.5, batch_size) * 7919 + user_indexes % 97 * 31) % item_count + replaced_counts
        rows: Any = np.zeros(batch_size, MESSAGE_DTYPE)
        rows["time"] = 1.6e9 + (event_indexes // user_count + rng.random(batch_size)) * 600
        rows["lat"] = np.nan
        user_ids = [f"user {index}" for index in user_indexes.tolist()]
        item_names = [f"item {index}" for index in item_indexes.tolist()]
        yield MessageBatch(user_ids, item_names, rows)
