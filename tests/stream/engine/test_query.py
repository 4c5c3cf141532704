"""Read-only queries: their isolation from learning, their filters and their explanations."""

import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from nextapp.stream import Predictor
from support.commands import generate_events
from support.engine_scenarios import get_compacted_records, predict_for_user
from support.engines import (
    BASE_TIMESTAMP,
    create_engine,
    generate_mixed_messages,
    get_user_data,
    make_event,
    make_query,
    process_messages,
    train_engine,
)

EVENTS = generate_events(4000)
USER_ID = EVENTS[-1].user
QUERY_SECONDS = EVENTS[-1].ts - BASE_TIMESTAMP + 60
DAY_SECONDS = 86_400


@pytest.fixture(scope="module")
def trained_engine():
    """An engine that has learned `EVENTS`. Tests must not modify it."""
    return train_engine(EVENTS)


def predict_after_events(engine, user_id=USER_ID, **options):
    return predict_for_user(engine, user_id, QUERY_SECONDS, **options)


def sum_reciprocal_ranks(rank_counts):
    """Return the sum of the reciprocal ranks up to rank 10, from counts indexed by group and rank."""
    return rank_counts.sum(axis=0)[1:11] @ (1 / np.arange(1, 11))


@pytest.mark.parametrize(
    "settings", [{}, {"private": True}, {"max_items": 40, "user_items": 12}, {"models": ("sr_br",)}]
)
def test_queries_change_no_prediction_metric_or_user_record(settings):
    reference_engine = create_engine(**settings)
    queried_engine = create_engine(**settings)
    rng = random.Random(0)
    messages = generate_mixed_messages(1200)
    user_ids = sorted({message.user for message in messages})
    items = sorted({message.item for message in messages})

    for start in range(0, len(messages), 20):
        batch = messages[start : start + 20]
        assert process_messages(queried_engine, batch) == process_messages(reference_engine, batch)
        queried_engine._user_cache.unload_users(rng.sample(user_ids, 2))
        for user_id in [*user_ids, "stranger"]:
            filters = rng.choice([{}, {"only": rng.sample(items, 9)}, {"exclude": items[::2]}])
            seconds = batch[0].ts - BASE_TIMESTAMP + rng.choice([-999, 9, 10**5])
            predict_for_user(queried_engine, user_id, seconds, k=30, explain=rng.random() < 0.2, **filters)

    assert queried_engine.get_item_names() == reference_engine.get_item_names()
    for user_id in user_ids:
        assert get_user_data(queried_engine, user_id) == get_user_data(reference_engine, user_id)
    metrics = queried_engine._state.metrics
    expected_metrics = reference_engine._state.metrics
    assert (metrics.rank_counts == expected_metrics.rank_counts).all()
    assert (metrics.request_rank_counts == expected_metrics.request_rank_counts).all()
    assert (queried_engine.get_counters().outcome_counts == reference_engine.get_counters().outcome_counts).all()


def test_unloaded_user_gets_the_same_result():
    engine = train_engine(EVENTS)
    expected_result = predict_after_events(engine, explain=True)
    engine.unload_users()
    assert predict_after_events(engine, explain=True) == expected_result


def test_query_ranks_user_items_that_the_partition_has_evicted():
    user_events = [make_event("u", index, f"personal {index % 3}") for index in range(30)]
    evicting_events = [make_event("v", index, index) for index in range(99)]
    engine = train_engine(user_events + evicting_events, max_items=8)
    assert "personal 0" not in engine._state.items
    assert predict_for_user(engine, "u", 31, only=["personal 1", "personal 0"]).items == ["personal 0", "personal 1"]


def test_concurrent_queries_do_not_affect_a_learning_predictor():
    reference_predictor = Predictor()
    queried_predictor = Predictor()
    with ThreadPoolExecutor(4) as executor:
        for event in EVENTS[:600]:
            executor.submit(queried_predictor.predict, event.user, event.ts, exclude=["mail"])
            reference_predictor.learn_one(event.user, event.item, event.ts)
            queried_predictor.learn_one(event.user, event.item, event.ts)
    assert queried_predictor.figures() == reference_predictor.figures()
    assert queried_predictor.predict(USER_ID) == reference_predictor.predict(USER_ID)


def test_on_request_metric_matches_a_query_before_each_event():
    engine = train_engine(EVENTS[:3000], repeats="keep")
    request_sum_before = sum_reciprocal_ranks(engine.get_counters().request_rank_counts)
    published_sum_before = sum_reciprocal_ranks(engine.get_counters().rank_counts[-1])

    reciprocal_ranks = []
    for event in EVENTS[3000:]:
        seconds = event.ts - BASE_TIMESTAMP
        items = predict_for_user(engine, event.user, seconds, context=event.context, utc_offset=event.utc_offset).items
        reciprocal_ranks.append(1 / (items.index(event.item) + 1) if event.item in items else 0)
        process_messages(engine, [event])

    counters = engine.get_counters()
    request_mrr = (sum_reciprocal_ranks(counters.request_rank_counts) - request_sum_before) / 1000
    published_mrr = (sum_reciprocal_ranks(counters.rank_counts[-1]) - published_sum_before) / 1000
    assert request_mrr == pytest.approx(np.mean(reciprocal_ranks), abs=0.005)
    assert request_mrr > published_mrr


def select_allowed_items(engine, unfiltered_items):
    """Return the items at ranks 4 to 6 of `unfiltered_items`, an unknown item, and all known items outside it."""
    unranked_items = [item for item in engine.get_item_names()[1:] if item not in unfiltered_items]
    return [*unfiltered_items[3:6], "never seen", *unranked_items]


def test_only_filter_ranks_exactly_its_items_and_preserves_their_scores(trained_engine):
    unfiltered_result = predict_after_events(trained_engine, k=20)
    allowed_items = select_allowed_items(trained_engine, unfiltered_result.items)
    result = predict_after_events(trained_engine, only=allowed_items[::-1], k=1000)
    assert sorted(result.items) == sorted(allowed_items)
    assert result.items[:3] == unfiltered_result.items[3:6]
    assert (result.items[-1], result.scores[-1]) == ("never seen", 0)
    assert result.scores[:3] == pytest.approx(unfiltered_result.scores[3:6], rel=0.05)
    assert result.scores == sorted(result.scores, reverse=True)


def test_exclude_filter_overrides_the_only_filter(trained_engine):
    unfiltered_items = predict_after_events(trained_engine, k=20).items
    allowed_items = select_allowed_items(trained_engine, unfiltered_items)
    result = predict_after_events(trained_engine, only=allowed_items, exclude=allowed_items[:1], k=2)
    assert result.items == unfiltered_items[4:6]


def test_empty_only_filter_returns_no_items(trained_engine):
    assert predict_after_events(trained_engine, only=[]).items == []


@pytest.mark.parametrize("user_id", [USER_ID, "stranger"])
def test_excluding_most_items_still_returns_k_items(trained_engine, user_id):
    state = trained_engine._state
    item_names = trained_engine.get_item_names()
    public_items = [item for item in item_names[1:] if state.sessions.item_visibility["public_from"][state.items[item]]]
    allowed_items = set(public_items[-8:])
    result = predict_after_events(trained_engine, user_id, exclude=sorted(set(item_names) - allowed_items), k=5)
    assert len(result.items) == 5
    assert set(result.items) <= allowed_items
    assert result.known == (user_id == USER_ID)


def test_filters_do_not_reveal_a_private_item_of_another_user():
    other_user_events = [make_event("other", index, ["/orders/4711", "mail"][index % 2]) for index in range(99)]
    engine = train_engine([*EVENTS[:500], *other_user_events])
    result = predict_after_events(engine, only=["/orders/1", "/orders/4711"])
    assert result.items == ["/orders/1", "/orders/4711"]
    assert result.scores == [0, 0]
    assert "/orders/4711" not in predict_after_events(engine, exclude=["mail"], k=1000).items


def create_hour_condition(is_active):
    hour = 20 if is_active else 8
    return hour * 3600, {}


def create_context_condition(is_active):
    return 0, {"context": {"wifi": "1" if is_active else "0"}}


@pytest.mark.parametrize(
    ("explanation", "create_condition"),
    [("usual at this hour", create_hour_condition), ("usual in this context", create_context_condition)],
)
def test_explanation_and_high_score_require_the_explained_condition(explanation, create_condition):
    """`create_condition` returns the time of day in seconds and the message fields. It is active only for "app 1"."""
    rng = random.Random(0)
    engine = create_engine(repeats="keep")
    midnight_seconds = -BASE_TIMESTAMP % DAY_SECONDS
    for _ in range(600):
        app_index = rng.randrange(4)
        seconds, fields = create_condition(app_index == 1)
        midnight_seconds += DAY_SECONDS
        process_messages(engine, [make_event("u", midnight_seconds + seconds, f"app {app_index}", **fields)])

    def predict_next_day(is_active):
        seconds, fields = create_condition(is_active)
        query_seconds = midnight_seconds + DAY_SECONDS + seconds
        return predict_for_user(engine, "u", query_seconds, explain=True, only=["app 1"], **fields)

    active_result = predict_next_day(is_active=True)
    inactive_result = predict_next_day(is_active=False)
    assert explanation in active_result.why[0]
    assert explanation not in inactive_result.why[0]
    assert active_result.scores[0] > 4 * inactive_result.scores[0]


def test_transition_explanation_requires_its_previous_item():
    rng = random.Random(0)
    items = [item for _ in range(400) for item in rng.choice([["mail", "maps"], ["chat"], ["news"], ["game"]])]
    events = [make_event("u", index * 9, item) for index, item in enumerate(items)]

    def explain_maps_after(previous_item):
        engine = train_engine([*events, make_event("u", 9000, previous_item)])
        return predict_for_user(engine, "u", 9009, explain=True, only=["maps"])

    result_after_mail = explain_maps_after("mail")
    result_after_chat = explain_maps_after("chat")
    assert result_after_mail.why[0][0] == "follows mail"
    assert not any("follows" in explanation for explanation in result_after_chat.why[0])
    assert result_after_mail.scores[0] > 10 * result_after_chat.scores[0]


def test_query_without_a_utc_offset_uses_the_latest_offset_of_the_user():
    events = [make_event("u", index * 43_200, f"app {index % 2}", utc_offset=43_200) for index in range(200)]
    engine = train_engine(events, repeats="keep")
    expected_result = predict_for_user(engine, "u", 10**7, utc_offset=43_200)
    assert predict_for_user(engine, "u", 10**7) == expected_result
    assert predict_for_user(engine, "u", 10**7, utc_offset=0) != expected_result


def test_filtered_or_stale_query_is_followed_by_the_current_prediction_in_compacted_output():
    engine = train_engine(EVENTS[:500])
    user_id = EVENTS[499].user
    seconds = EVENTS[499].ts - BASE_TIMESTAMP
    ((_, current_prediction),) = get_compacted_records(engine, [make_query(user_id, seconds + 99)])
    for query in (
        make_query(user_id, seconds + 999, exclude=current_prediction["items"][:1]),
        make_query(user_id, seconds + 9),
        make_query(user_id, seconds + 999, only=["x"]),
    ):
        (_, query_prediction), (_, last_prediction) = get_compacted_records(engine, [query])
        assert query_prediction["standing"] is False
        assert last_prediction == current_prediction


def test_query_of_an_unknown_user_is_followed_by_a_tombstone_in_compacted_output():
    engine = train_engine(EVENTS[:500])
    query = make_query("stranger", EVENTS[499].ts - BASE_TIMESTAMP)
    records = get_compacted_records(engine, [query, EVENTS[500]])
    assert [bool(prediction) for _, prediction in records] == [True, False, True]
