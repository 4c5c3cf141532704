"""What a forget message erases, and which later messages it blocks."""

import numpy as np
import pytest
from nextapp.models.core.state_schema import export_arrays
from nextapp.stream.engine import MessageBatch
from nextapp.stream.wire.messages import Message
from support.engine_scenarios import copy_via_checkpoint, get_outcome_names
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
    process_messages,
    serialize_engine,
    train_engine,
)
from support.traffic import HOUR_SECONDS, YEAR_SECONDS

pytestmark = pytest.mark.bounds_checked


def dump_memory_and_checkpoint(engine):
    """Return the bytes of every state array of `engine`, followed by those of its decompressed checkpoint."""
    memory = b"".join(
        array.tobytes()
        for name, _, state in engine._state.get_sections()
        for array in export_arrays(state, name).values()
    )
    return memory + decompress_checkpoint(load_checkpoint(serialize_engine(engine)))


def create_engine_with_deleted_user(max_event_seconds):
    """Return an engine that has deleted user "u", whose events are out of order, by a forget with no timestamp."""
    events = [make_event("u", 0, "a"), make_event("u", max_event_seconds, "b"), make_event("u", 10, "c")]
    return train_engine([*events, make_forget("u")], "ct")


def test_forget_erases_the_user_id_timestamps_and_location():
    engine = create_engine(add_models=("stan_shared", "vstan_ebr", "sr_br"))
    events = [
        make_event("secret-user", 1234.5 + index, "abc"[index % 3], lat=12.345678, lon=3.0) for index in range(200)
    ]
    personal_values = [b"secret-user", np.float64(events[-1].ts).tobytes(), np.float64(12.345678).tobytes()]
    process_messages(engine, [*events, *generate_mixed_messages(100)])
    dump_before = dump_memory_and_checkpoint(engine)
    assert [value in dump_before for value in personal_values] == [True] * 3

    process_messages(engine, [make_forget("secret-user", 9999)])

    dump_after = dump_memory_and_checkpoint(engine)
    assert [value in dump_after for value in personal_values] == [False] * 3
    assert get_user_data(engine, "secret-user") is None


def test_forget_removes_the_user_sessions_from_a_shared_index():
    engine = train_engine([make_event("u", 0, "a"), make_event("u", 1, "sensitive")], "stan_shared", min_users=1)
    messages = [make_event("v", 2, "a"), make_forget("u"), make_query("v", 3)]
    ranking_before, _, ranking_after = get_rankings(engine, messages)
    assert ranking_before == ["sensitive"]
    assert ranking_after == []


def test_forget_without_a_timestamp_covers_the_maximum_event_timestamp():
    engine = create_engine_with_deleted_user(max_event_seconds=HOUR_SECONDS)
    assert get_outcome_names(engine, [make_event("u", HOUR_SECONDS, "b")]) == ["forgotten"]


def test_forget_without_a_timestamp_ignores_an_outlier_event_timestamp():
    engine = create_engine_with_deleted_user(max_event_seconds=10 * YEAR_SECONDS)
    assert get_outcome_names(engine, [make_event("u", 20, "a")]) == ["learned"]


@pytest.mark.parametrize("batch_size", [1, 4096])
@pytest.mark.parametrize(("forget_message", "cutoff_seconds"), [(make_forget("u", 50), 50), (make_forget("u"), 20)])
def test_deleted_user_is_blocked_until_an_event_after_the_cutoff(forget_message, cutoff_seconds, batch_size):
    engine = copy_via_checkpoint(train_engine([make_event("u", 10, "a"), make_event("u", 20, "b"), forget_message]))
    cases = [
        (make_event("u", cutoff_seconds, "b"), "forgotten"),
        (make_query("u", 99), "forgotten"),
        (make_event("v", 0, "a"), "learned"),
        (make_event("u", cutoff_seconds + 1, "c"), "learned"),
        (make_query("u", 99), "query"),
        (make_event("u", 10, "a"), "forgotten"),
    ]
    messages, expected_outcomes = zip(*cases, strict=True)
    assert get_outcome_names(engine, messages, batch_size) == list(expected_outcomes)
    assert get_user_data(engine, "u")["items"] == ["c"]


@pytest.mark.parametrize(
    ("is_local", "is_stored", "expected_user_ids"), [(True, False, ["u"]), (False, True, ["u"]), (False, False, [])]
)
def test_forwarded_forget_gives_a_tombstone_only_for_a_local_or_stored_user(is_local, is_stored, expected_user_ids):
    engine = create_engine("ct")
    if is_stored:
        engine.learn_batch(MessageBatch.from_messages([make_event("u", 0, "mail")]))
    engine.is_local_user = lambda user_id: is_local
    [result] = engine.process_batch(MessageBatch.from_messages([Message("forget", "u", is_forwarded=True)]))
    assert list(result.changed_user_ids) == expected_user_ids
    assert not engine.has_user("u")
