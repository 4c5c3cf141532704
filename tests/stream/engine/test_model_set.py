"""Validation of the configured models, and their behaviour with large catalogues and tables."""

import random

import numpy as np
import pytest
from nextapp.models.core.prefetching import MIN_PREFETCH_BYTES
from nextapp.stream.engine import MessageBatch
from nextapp.stream.errors import NextappError
from nextapp.stream.settings import EngineSettings
from support.engines import create_engine, get_rankings, get_target_ranks, make_event, make_query, train_engine
from support.synthetic_events import generate_synthetic_batches, train_engine_on_batches

pytestmark = pytest.mark.bounds_checked


@pytest.fixture(scope="module")
def topic_events():
    """One session for each user, whose first item determines its last. Three random items separate them."""
    rng = random.Random(0)
    events = []
    for user_index in range(3000):
        topic = rng.randrange(150)
        noise_items = [f"noise {rng.randrange(10**6)}" for _ in range(3)]
        items = [f"product {topic}", *noise_items, f"extra {topic}"]
        events += [make_event(f"u{user_index}", user_index * 9 + index, item) for index, item in enumerate(items)]
    return events


def train_in_batches(settings, batch, batch_count):
    row_index_groups = np.array_split(np.arange(len(batch)), batch_count)
    return train_engine_on_batches(settings, map(batch.select_rows, row_index_groups))


@pytest.mark.parametrize(
    ("model", "options", "expected_error"),
    [
        ("nope", {}, "no model 'nope'"),
        ("ct", {"deep": 1}, "no option 'deep'"),
        ("ct", {"depth": -1}, "depth"),
        ("wime", {"scope": "shared"}, "scope"),
        ("stan", {"capacity": 100}, "power of two"),
        ("blend", {"without": "x"}, "no feature 'x'"),
    ],
)
def test_invalid_model_configuration_error_names_the_cause(model, options, expected_error):
    with pytest.raises(NextappError, match=expected_error):
        create_engine(model, options)


def test_session_model_is_inactive_for_a_small_catalogue(topic_events):
    assert "session" not in train_engine(topic_events[:2000]).reported_models


def test_session_model_predicts_from_earlier_session_items_in_a_large_catalogue(topic_events):
    engine = create_engine()
    # Each session has four targets, and only the last one is predictable.
    last_item_ranks = get_target_ranks(engine, topic_events)[-400:][3::4]
    is_hit = (last_item_ranks > 0) & (last_item_ranks <= 5)
    hit_rates = dict(zip(engine._state.model_set.ranking_models, is_hit.mean(axis=0), strict=True))
    assert hit_rates["blend"] > 0.9
    assert hit_rates["session"] > 0.9
    assert hit_rates["sr_shared"] < 0.2
    assert not any(item.startswith("noise") for item in get_rankings(engine, [make_query("stranger", 10**6)])[0])


def test_prefetching_in_large_tables_does_not_change_ranks():
    events = MessageBatch.concatenate(list(generate_synthetic_batches(100_000, 6000, 3000, churn_rate=0.01)))
    batch, _ = events.insert_synthetic_queries()
    options = {"stan": {"capacity": 16}, "stan_shared": {"capacity": 2**16}}
    settings = EngineSettings(models=("ct", "ct_shared", "sr", "stan", "stan_shared"), options=options, max_users=6500)

    # Prefetching starts at fixed row indices of a batch, so other batch boundaries prefetch other entries.
    engine = train_in_batches(settings, batch, batch_count=1)
    small_batch_engine = train_in_batches(settings, batch, batch_count=4001)

    assert (engine.get_counters().rank_counts == small_batch_engine.get_counters().rank_counts).all()
    models = engine._state.model_set.ranking_models
    prefetched_arrays = [
        models["ct"].state.tree.nodes,
        models["ct_shared"].state.tree.nodes,
        models["sr"].state.rules.nodes,
        models["stan"].state.index.entries.values,
        models["stan_shared"].state.index.entries.values,
    ]
    assert min(array.nbytes for array in prefetched_arrays) >= MIN_PREFETCH_BYTES
