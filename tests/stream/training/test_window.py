"""The sliding window of training events."""

import numpy as np
import pytest
from nextapp.stream.engine import MessageBatch
from nextapp.stream.training.window import TrainingWindow
from support.engines import make_event, make_forget


@pytest.fixture
def window():
    """A window with a capacity of 50 that has received 300 events."""
    window = TrainingWindow(50)
    for start in range(0, 300, 30):
        events = [make_event(f"u{index % 3}", index, index) for index in range(start, start + 30)]
        window.add_batch(MessageBatch.from_messages(events), np.arange(start, start + 30.0))
    return window


def test_window_keeps_only_the_most_recent_events(window):
    events, _ = window.get_events()
    assert events.items == [str(index) for index in range(250, 300)]


def test_forget_removes_the_earlier_events_of_the_user(window):
    messages = [make_event("u1", 300, "before"), make_forget("u1"), make_event("u1", 301, "after")]
    window.add_batch(MessageBatch.from_messages(messages), np.arange(300, 303.0))
    events, _ = window.get_events()
    assert [item for user_id, item in zip(events.users, events.items, strict=True) if user_id == "u1"] == ["after"]
