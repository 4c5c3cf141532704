"""Operations on the columnar batch of messages."""

import numpy as np
import pytest
from nextapp.stream.engine import MessageBatch
from support.engines import make_event, make_forget

pytestmark = pytest.mark.bounds_checked


def test_synthetic_query_has_the_time_and_context_of_its_event_but_no_location_or_session():
    event = make_event("u", 0, "a", lat=1.0, lon=2.0, session="s", context={"k": "v"})
    batch, source_indices = MessageBatch.from_messages([event, make_forget("u")]).insert_synthetic_queries()
    query_row, event_row, _ = batch.rows
    assert source_indices.tolist() == [0, 0, 1]
    assert batch.items == ["", "a", ""]
    assert query_row["time"] == event_row["time"]
    assert query_row["context"][0] == event_row["context"][0]
    assert query_row["session"] == 0
    assert np.isnan(query_row["lat"])
