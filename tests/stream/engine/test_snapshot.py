"""Engines exchange their state as snapshots, and a repartition redistributes it."""

import re

import pytest
from nextapp.stream.engine import IncompatibleStateError, SnapshotRedistributor, UserStore
from support.commands import REPOSITORY_ROOT
from support.engines import (
    create_engine,
    generate_mixed_messages,
    get_user_data,
    make_event,
    make_forget,
    process_messages,
    train_engine,
)


def test_restored_engine_gives_the_same_predictions():
    messages = generate_mixed_messages(400)
    restored = create_engine("ct")
    restored.restore_snapshot(train_engine(messages[:200], "ct").create_snapshot())
    assert process_messages(restored, messages[200:]) == process_messages(create_engine("ct"), messages)[200:]


def test_restore_rejects_a_conflicting_configuration():
    snapshot = create_engine("ct").create_snapshot()
    with pytest.raises(IncompatibleStateError, match=r"ct\.depth"):
        create_engine("ct", options={"depth": 1}).restore_snapshot(snapshot)


@pytest.mark.parametrize(
    ("correct_source_messages", "expected_items"),
    [([], ["misrouted"]), ([make_event("user", 0, "correct")], ["correct"]), ([make_forget("user", 10)], None)],
)
def test_misrouted_record_is_used_only_if_the_correct_source_has_nothing(correct_source_messages, expected_items):
    correct_snapshot = train_engine(correct_source_messages, "ct").create_snapshot()
    wrong_snapshot = train_engine([make_event("user", 0, "misrouted")], "ct").create_snapshot()
    redistributor = SnapshotRedistributor([UserStore()], lambda user_id: 0)
    redistributor.add_source(correct_snapshot, is_local_user=lambda user_id: True)
    redistributor.add_source(wrong_snapshot, is_local_user=lambda user_id: False)
    engine = create_engine("ct")
    engine.restore_snapshot(redistributor.create_target_snapshot(0, correct_snapshot.shared))
    user_data = get_user_data(engine, "user")
    assert (user_data and user_data["items"]) == expected_items


def test_only_the_user_store_runs_sql_on_the_user_database():
    source_root = REPOSITORY_ROOT / "stream"
    paths = [path for package in ("engine", "state") for path in (source_root / package).rglob("*.py")]
    sql_pattern = re.compile(r"import sqlite3|store\.query\(|self\.query\(")
    assert [path for path in paths if sql_pattern.search(path.read_text())] == [source_root / "engine/users/store.py"]
