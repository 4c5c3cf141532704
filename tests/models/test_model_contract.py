"""The invariants of every registered model, with default options and with limits small enough to force eviction."""

import dataclasses
import functools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from nextapp.models.registry import PRESETS, build_model
from nextapp.stream.engine import MessageBatch, Outcome
from nextapp.stream.engine.model_set import FEATURE_EXTRACTORS
from nextapp.stream.settings import EngineSettings
from nextapp.stream.training.job import train_version
from support.commands import require_dependencies
from support.engines import (
    create_engine,
    decompress_checkpoint,
    generate_mixed_messages,
    get_rankings,
    get_user_data,
    load_checkpoint,
    make_event,
    make_forget,
    make_query,
    merge_snapshots,
    process_messages,
    serialize_engine,
)

pytestmark = pytest.mark.bounds_checked

MODEL_NAMES = [name for name in PRESETS if name not in FEATURE_EXTRACTORS]
NEURAL_MODEL_NAMES = [name for name in MODEL_NAMES if "gru" in name]
PRIVATE_MODEL_NAMES = [*(name for name in MODEL_NAMES if build_model(name).scope == "user"), "blend"]
TINY_OPTIONS = {"max_kb": 2, "width": 3, "capacity": 32, "max_nodes": 5, "half_life": 40.0}
TINY_LIMITS = {"max_users": 4, "max_items": 24, "user_items": 8}
MESSAGES = generate_mixed_messages(700)
USER_IDS = sorted({message.user for message in MESSAGES})

parametrize_models = pytest.mark.parametrize("model_name", MODEL_NAMES)
parametrize_sizes = pytest.mark.parametrize("is_tiny", [False, True], ids=["default", "tiny"])


@functools.cache
def train_neural_version(model_name):
    require_dependencies(modules=["torch"])
    events = [
        message for message in generate_mixed_messages(300, seed=2) if message.item and "rare" not in message.item
    ]
    model = build_model(model_name, {"units": 8, "epochs": 1})
    return train_version(model_name, model, MessageBatch.from_messages(events), EngineSettings())


def create_model_engine(model_name, is_tiny=False, tiny_limits=TINY_LIMITS, **engine_settings):
    """Return an engine that publishes `model_name`. If `is_tiny`, it has `TINY_OPTIONS` and `tiny_limits`."""
    option_names = {field.name for field in dataclasses.fields(PRESETS[model_name][0])}
    options = {}
    limits = {}
    if is_tiny:
        options = {name: value for name, value in TINY_OPTIONS.items() if name in option_names}
        limits = tiny_limits
    if "min_items" in option_names:
        options["min_items"] = 1
    engine = create_engine(model_name, options, **limits, **engine_settings)
    if model_name in NEURAL_MODEL_NAMES:
        engine.load_weights(train_neural_version(model_name))
    return engine


@functools.cache
def get_reference_results(model_name, is_tiny):
    """Return the (outcome, prediction) pair of each of `MESSAGES`, from one uninterrupted run."""
    return process_messages(create_model_engine(model_name, is_tiny), MESSAGES)


def get_model_scope(engine, model_name):
    return engine._state.model_set.ranking_models[model_name].scope


@parametrize_models
@parametrize_sizes
def test_predictions_do_not_depend_on_batch_size(model_name, is_tiny):
    expected = get_reference_results(model_name, is_tiny)
    assert sum(len(prediction) for _, prediction in expected) > len(MESSAGES) / 2
    assert process_messages(create_model_engine(model_name, is_tiny), MESSAGES, batch_size=1) == expected
    assert process_messages(create_model_engine(model_name, is_tiny), MESSAGES, batch_size=37) == expected


@parametrize_models
@parametrize_sizes
def test_predictions_do_not_depend_on_later_events(model_name, is_tiny):
    diverging_messages = MESSAGES[:400] + generate_mixed_messages(700, seed=1)[400:]
    reference_results = get_reference_results(model_name, is_tiny)
    results = process_messages(create_model_engine(model_name, is_tiny), diverging_messages)
    assert results[:400] == reference_results[:400]
    assert results[400:] != reference_results[400:]


@pytest.mark.parametrize("model_name", PRIVATE_MODEL_NAMES)
@parametrize_sizes
def test_private_predictions_do_not_depend_on_other_users(model_name, is_tiny):
    # max_users and max_items apply to all users of a partition together, so only the per-user limit is reduced.
    create_private_engine = functools.partial(
        create_model_engine, model_name, is_tiny, tiny_limits={"user_items": 8}, private=True
    )
    all_results = process_messages(create_private_engine(), MESSAGES)
    for user_id in ("simulated-2", "simulated-5"):
        indices = [index for index, message in enumerate(MESSAGES) if message.user == user_id]
        user_results = process_messages(create_private_engine(), [MESSAGES[index] for index in indices])
        assert user_results == [all_results[index] for index in indices]


@pytest.mark.parametrize("model_name", [name for name in MODEL_NAMES if name != "blend"])
@parametrize_sizes
def test_queries_do_not_affect_learning(model_name, is_tiny):
    reference_results = get_reference_results(model_name, is_tiny)
    indices = [index for index, message in enumerate(MESSAGES) if message.type != "query"]
    results = process_messages(create_model_engine(model_name, is_tiny), [MESSAGES[index] for index in indices])

    def select_event_predictions(results):
        return [prediction for outcome, prediction in results if outcome == Outcome.LEARNED]

    assert select_event_predictions(results) == select_event_predictions(reference_results[index] for index in indices)


@parametrize_models
@parametrize_sizes
def test_unknown_users_and_items_get_valid_rankings(model_name, is_tiny):
    engine = create_model_engine(model_name, is_tiny)

    # Before any event, only a neural version can have added items to the vocabulary.
    initial_ranking, _ = get_rankings(engine, [make_query("nobody", 0, exclude=["nothing"]), make_forget("nobody")])
    assert set(initial_ranking) <= set(engine._state.items)

    # A query does not create its user, and only a shared model can answer it.
    process_messages(engine, MESSAGES)
    user_count = engine.user_count
    (unknown_user_ranking,) = get_rankings(engine, [make_query("nobody", 10**9)])
    assert engine.user_count == user_count
    assert not unknown_user_ranking or get_model_scope(engine, model_name) == "shared"

    # The first event of a new user has a new item.
    (new_user_ranking,) = get_rankings(engine, [make_event("newcomer", 10**9, "never seen")])
    assert len(set(new_user_ranking)) == len(new_user_ranking)
    assert set(new_user_ranking) <= set(engine._state.items)


@parametrize_models
def test_state_size_is_bounded_with_unbounded_users_and_items(model_name):
    engine = create_model_engine(model_name, is_tiny=True)
    checkpoint_sizes = []
    for start_index in range(0, 2400, 400):
        indices = range(start_index, start_index + 400)
        process_messages(engine, [make_event(f"{index % 3} {index // 80}", index * 100, index) for index in indices])
        checkpoint_sizes.append(len(decompress_checkpoint(load_checkpoint(serialize_engine(engine)))))
    assert max(checkpoint_sizes[3:]) <= 1.1 * max(checkpoint_sizes[:3])
    assert engine.user_count <= TINY_LIMITS["max_users"]
    assert engine._state.items.name_count <= TINY_LIMITS["max_items"]


@parametrize_models
@parametrize_sizes
def test_restored_engine_matches_uninterrupted_engine(model_name, is_tiny):
    engine = create_model_engine(model_name, is_tiny)
    process_messages(engine, MESSAGES[:450])
    restored_engine = load_checkpoint(serialize_engine(engine)).restore(create_model_engine(model_name, is_tiny))
    assert process_messages(restored_engine, MESSAGES[450:]) == process_messages(engine, MESSAGES[450:])
    assert (restored_engine.get_counters().rank_counts == engine.get_counters().rank_counts).all()


@parametrize_models
@parametrize_sizes
@settings(max_examples=4)
@given(
    st.dictionaries(
        st.integers(1, len(MESSAGES) - 1), st.sets(st.sampled_from(USER_IDS), min_size=1), min_size=8, max_size=30
    )
)
def test_unloading_users_does_not_change_predictions(model_name, is_tiny, user_ids_by_message_index):
    engine = create_model_engine(model_name, is_tiny)
    results = []
    for message_index, user_ids in sorted(user_ids_by_message_index.items()):
        results += process_messages(engine, MESSAGES[len(results) : message_index])
        engine._user_cache.unload_users(sorted(user_ids))
    results += process_messages(engine, MESSAGES[len(results) :])
    assert results == get_reference_results(model_name, is_tiny)


@parametrize_models
def test_user_data_is_exported_as_json(model_name):
    engine = create_model_engine(model_name)
    ranking = get_rankings(engine, [*MESSAGES, make_event("u", 10**8, "a"), make_event("u", 10**8 + 1, "b")])[-1]
    user_data = json.loads(json.dumps(get_user_data(engine, "u")))
    assert user_data["items"] == ["b", "a"]
    assert user_data["lists"][model_name] == ranking


@pytest.mark.parametrize("model_name", PRIVATE_MODEL_NAMES)
def test_user_records_are_portable_between_partitions(model_name):
    source_engine = create_model_engine(model_name, private=True)
    process_messages(source_engine, MESSAGES[:400])
    other_engine = create_model_engine(model_name, private=True)
    other_messages = [message for message in generate_mixed_messages(200, seed=5) if message.type != "forget"]
    process_messages(other_engine, other_messages)

    # The target has the item ids of `other_engine`, and the records of `source_engine` replace those of the same users.
    target_engine = create_model_engine(model_name, private=True)
    merge_snapshots([other_engine.create_snapshot(), source_engine.create_snapshot()], target_engine)
    assert process_messages(target_engine, MESSAGES[400:]) == process_messages(source_engine, MESSAGES[400:])


@parametrize_models
@parametrize_sizes
def test_hidden_and_excluded_items_are_never_ranked(model_name, is_tiny):
    engine = create_model_engine(model_name, is_tiny, hide=("rare 1*", "messages"))
    for message, ranking in zip(MESSAGES, get_rankings(engine, MESSAGES), strict=True):
        assert not any(item == "messages" or item.startswith("rare 1") for item in ranking)
        assert not set(ranking) & set(message.exclude or ())


# A neural version identifies items by name, so it is not affected by eviction.
@pytest.mark.parametrize("model_name", [name for name in MODEL_NAMES if name not in NEURAL_MODEL_NAMES])
def test_evicted_item_remains_only_in_records_of_its_users(model_name):
    engine = create_model_engine(model_name, max_items=8)
    old_events = [make_event("u", index * 10, f"old {index % 4}") for index in range(40)]
    evicting_events = [make_event("v", 1000 + index * 10 + index // 5 * 400, f"new {index % 8}") for index in range(40)]
    later_events = [make_event("w", 9000 + index, f"new {index % 8}") for index in range(20)]

    later_rankings = get_rankings(engine, old_events + evicting_events + later_events)[-len(later_events) :]
    assert not any(item.startswith("old") for ranking in later_rankings for item in ranking)
    assert later_rankings[-1]
    assert not any(item.startswith("old") for item in engine._state.items)
    assert get_user_data(engine, "u")["items"] == ["old 3", "old 2", "old 1", "old 0"]

    if get_model_scope(engine, model_name) == "user":
        returning_event = make_event("u", 9999, "old 0")
        expected = get_rankings(create_model_engine(model_name), [*old_events, returning_event])[-1]
        assert get_rankings(engine, [returning_event])[-1] == expected
