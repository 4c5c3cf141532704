"""The engine keeps its user arrays within the `memory` setting, which affects no result."""

from pathlib import Path

import pytest
from nextapp.stream.engine.resources import _read_memory_limit
from nextapp.stream.settings import EngineSettings
from support.engines import (
    create_engine,
    generate_mixed_messages,
    make_event,
    merge_snapshots,
    process_messages,
    train_engine,
)
from support.synthetic_events import generate_synthetic_batches, train_engine_on_batches

SMALL_BUDGET_BYTES = 16 * 10**6
LARGE_BUDGET_BYTES = 10**10


@pytest.fixture(scope="module")
def batches():
    return list(generate_synthetic_batches(40_000, 5000, 500, churn_rate=0.02))


def test_memory_budget_does_not_affect_item_eviction(batches):
    small_engine = train_engine_on_batches(EngineSettings(memory=SMALL_BUDGET_BYTES, max_items=700), batches[:1])
    large_engine = train_engine_on_batches(EngineSettings(memory=LARGE_BUDGET_BYTES, max_items=700), batches[:1])
    assert (small_engine.get_counters().rank_counts == large_engine.get_counters().rank_counts).all()
    assert small_engine.get_item_names() == large_engine.get_item_names()


def test_memory_budget_is_enforced_without_changing_predictions(batches):
    small_engine = train_engine_on_batches(EngineSettings(memory=SMALL_BUDGET_BYTES), batches)
    large_engine = train_engine_on_batches(EngineSettings(memory=LARGE_BUDGET_BYTES), batches)
    assert small_engine._state.get_allocated_user_bytes() <= SMALL_BUDGET_BYTES
    assert large_engine._state.get_allocated_user_bytes() > 2 * SMALL_BUDGET_BYTES

    large_engine.set_memory_budget(SMALL_BUDGET_BYTES)
    assert large_engine._state.get_allocated_user_bytes() <= SMALL_BUDGET_BYTES
    events = [make_event(f"user {index}", 10**6, "item 1") for index in range(0, 6000, 7)]
    assert process_messages(small_engine, events) == process_messages(large_engine, events)


def test_batch_of_users_with_large_records_stays_within_the_budget():
    snapshot = train_engine(generate_mixed_messages(4000, user_count=1), memory=SMALL_BUDGET_BYTES).create_snapshot()
    ((row,),) = snapshot.user_store.iterate_latest_rows()
    snapshot.user_store.put_rows([row._replace(user_id=f"u{index}") for index in range(300)])
    engine = create_engine(memory=SMALL_BUDGET_BYTES)
    merge_snapshots([snapshot], engine)
    assert engine.user_count == 301

    process_messages(engine, [make_event(f"u{index}", 10**8, "mail") for index in range(300)])
    assert engine._state.get_allocated_user_bytes() <= SMALL_BUDGET_BYTES


def test_memory_limit_of_a_parent_cgroup_applies(tmp_path):
    Path("proc/self").mkdir(parents=True)
    Path("proc/self/cgroup").write_text("0::/pod/worker\n")
    Path("sys/fs/cgroup/pod/worker").mkdir(parents=True)
    Path("sys/fs/cgroup/pod/worker/memory.max").write_text("max\n")
    Path("sys/fs/cgroup/pod/memory.max").write_text("123456789\n")
    assert _read_memory_limit(tmp_path) == 123_456_789
