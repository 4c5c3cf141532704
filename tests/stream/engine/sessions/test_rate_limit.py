"""The per-user limit on updates to shared state."""

import pytest
from nextapp.stream.engine.sessions.rate_limit import BURST_TOKENS
from support.engine_scenarios import get_correction_counts
from support.engines import get_rankings, make_event, make_query, process_messages, train_engine

pytestmark = pytest.mark.bounds_checked


def test_event_flood_does_not_evict_expose_or_outrank_items_of_other_users():
    regular_events = [make_event(user_id, index * 10, "abc"[index % 3]) for index in range(900) for user_id in "uvw"]
    engine = train_engine([*regular_events, make_event("u", 9000, "/orders/4711")], max_items=4000)
    unique_item_flood = [make_event("flooder", index, f"/orders/{index}") for index in range(20_000)]
    repeated_item_flood = [make_event("flooder", 30_000 + index, "xy"[index % 2]) for index in range(5000)]

    process_messages(engine, [*unique_item_flood, *repeated_item_flood, make_event("v", 9000, "x")])

    assert get_correction_counts(engine) == {"capped": 25_000 - BURST_TOKENS}
    assert set(get_rankings(engine, [make_query("stranger", 9999)])[0][:3]) == set("abc")
    assert not any(item.startswith("/") for item in get_rankings(engine, [make_query("w", 9999)])[0])
    # The limit does not apply to per-user models.
    assert get_rankings(engine, [make_event("flooder", 35_001, "x")])[0][0] == "y"
