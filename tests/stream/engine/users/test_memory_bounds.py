"""Bounds on the number of cached users and on the size of one user's state."""

import numpy as np
import pytest
from support.engines import create_engine, get_user_data, make_event, process_messages, train_engine

pytestmark = pytest.mark.bounds_checked


def get_state_bytes(engine, user_id):
    return sum(get_user_data(engine, user_id)["bytes"].values())


def test_least_recently_used_users_are_evicted():
    events = []
    for index in range(100):
        events += [make_event("regular", index * 999, "a"), make_event(f"once {index}", index, "b")]
    engine = train_engine(events, "ct", max_users=8)
    assert get_user_data(engine, "regular")["events"] == 100
    assert "once 99" in engine._user_cache
    assert len(engine._user_cache.row_indices.names) <= 10


def test_user_state_starts_small_and_stays_bounded():
    engine = create_engine()
    process_messages(engine, [make_event("light", index * 4000, index) for index in range(20)])
    assert get_state_bytes(engine, "light") <= 16_000

    rng = np.random.default_rng(0)
    locations = rng.uniform(-50, 50, (20_000, 2)).tolist()
    items = rng.zipf(1.1, 20_000) % 400
    events = [
        make_event("heavy", index * 97, items[index], lat=latitude, lon=longitude, context={"k": str(index % 999)})
        for index, (latitude, longitude) in enumerate(locations)
    ]
    for start in range(0, len(events), 1000):
        process_messages(engine, events[start : start + 1000])
        assert get_state_bytes(engine, "heavy") <= 512_000
    assert get_user_data(engine, "heavy")["bytes"]["wime"] > 100_000
