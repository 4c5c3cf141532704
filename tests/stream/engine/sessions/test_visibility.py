"""Items that fewer than `min_users` users have used are private."""

import pytest
from support.engines import (
    decompress_checkpoint,
    get_rankings,
    load_checkpoint,
    make_event,
    make_forget,
    make_query,
    process_messages,
    serialize_engine,
    train_engine,
)

HISTORY = [
    make_event(user_id, seconds, item)
    for user_id in "uv"
    for seconds, item in enumerate(["a", f"diary of {user_id}", "both"] * 9)
]


@pytest.fixture
def engine():
    """An engine in which "u" and "v" have one private item each, and "w" has one event."""
    return train_engine([*HISTORY, make_event("w", 99, "a")], add_models=("stan_shared",))


def test_private_item_is_not_predicted_for_another_user():
    engine = train_engine(HISTORY, add_models=("stan_shared",))
    (ranking,) = get_rankings(engine, [make_event("w", 99, "a")])
    assert set(ranking) <= {"a", "both"}
    assert "both" in ranking


def test_private_item_is_predicted_for_its_user(engine):
    assert "diary of u" in get_rankings(engine, [make_query("u", 99)])[0]


def test_single_user_item_is_public_when_min_users_is_one():
    engine = train_engine(HISTORY, min_users=1)
    assert "diary of u" in get_rankings(engine, [make_event("w", 99, "a")])[0]


def test_private_item_is_deleted_with_its_user(engine):
    process_messages(engine, [make_query("u", 99), make_forget("u")])
    checkpoint_content = decompress_checkpoint(load_checkpoint(serialize_engine(engine)))
    assert b"diary of u" not in checkpoint_content
    assert b"diary of v" in checkpoint_content
