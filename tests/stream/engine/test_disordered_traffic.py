"""Accuracy and determinism of the engine under clock skew, delivery delays and batched uploads."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from nextapp.stream.settings import EngineSettings
from support import traffic
from support.commands import generate_events
from support.engines import BASE_TIMESTAMP, create_engine, make_event, process_messages
from support.traffic import HOUR_SECONDS, YEAR_SECONDS

pytestmark = pytest.mark.bounds_checked

EVENT_PARAMETERS = st.tuples(
    st.sampled_from("uv"),
    st.sampled_from([0, 0, 0, -90, -HOUR_SECONDS, HOUR_SECONDS, -3 * YEAR_SECONDS, 9 * YEAR_SECONDS]),
    st.sampled_from("abcde"),
    st.sampled_from([None, None, "phone", "tablet"]),
    st.sampled_from([1, 40, 900]),
    st.booleans(),
)


def compute_final_hit_rate(replay):
    return (replay.ranks[4800:] == 1).mean()


def test_disordered_traffic_loses_little_accuracy_and_leaks_no_item():
    events = generate_events(6000)
    baseline = traffic.replay_traffic(list(enumerate(events)), EngineSettings())
    for disordered_events in (
        traffic.inject_device_clock_skew(events, False),
        traffic.inject_delivery_delays(events),
        traffic.inject_batched_uploads(events, True, True),
    ):
        replay = traffic.replay_traffic(disordered_events, EngineSettings())
        assert compute_final_hit_rate(replay) > compute_final_hit_rate(baseline) - 0.03
        assert not replay.leaked_item_count


@settings(max_examples=25)
@given(st.lists(EVENT_PARAMETERS, min_size=100, max_size=250), st.integers(1, 50))
def test_predictions_do_not_depend_on_batch_size_or_user_unloading(event_parameters, batch_size):
    events = []
    elapsed_seconds = 0
    for user_id, skew_seconds, item, device, gap_seconds, has_record_timestamp in event_parameters:
        elapsed_seconds += gap_seconds
        received = float(BASE_TIMESTAMP + elapsed_seconds) if has_record_timestamp else 0.0
        events.append(make_event(user_id, elapsed_seconds + skew_seconds, item, device=device, received=received))

    engine = create_engine(add_models=("stan_shared",))
    results = []
    for start in range(0, len(events), batch_size):
        results += process_messages(engine, events[start : start + batch_size])
        engine.unload_users()

    assert results == process_messages(create_engine(add_models=("stan_shared",)), events)
    assert all(0 <= score <= 1 for _, prediction in results for _, score in prediction)
