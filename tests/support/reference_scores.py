"""Inputs and drivers for comparing a model's scores with reference values."""

import numpy as np
from hypothesis import strategies as st
from nextapp.stream.wire.messages import Message

from support.engines import create_engine, get_last_scores, make_event, process_messages

SECONDS_PER_DAY = 86400
THESIS_TOLERANCE = 3e-5

SESSION_LISTS = st.lists(st.lists(st.sampled_from("abcdef"), min_size=1, max_size=6), min_size=2, max_size=12)
"""A strategy for the sessions of one user, each a list of items."""

_THESIS_TRAINING_SESSIONS = [("1", "123"), ("2", "2342"), ("1", "1215"), ("2", "3124"), ("1", "534")]

_WIME_START_TIMESTAMP = 1704067200.0
_WIME_QUERY_TIMESTAMP = 1704788100.0
_WIME_EVENTS = [  # day, hour, minute, item
    (1, 8, 0, "A"),
    (1, 8, 10, "B"),
    (1, 8, 20, "C"),
    (1, 20, 0, "D"),
    (2, 8, 10, "A"),
    (2, 13, 0, "E"),
    (3, 22, 0, "F"),
    (8, 8, 5, "A"),
    (8, 8, 15, "B"),
    (9, 8, 0, "C"),
    (9, 8, 5, "A"),
]


def _score_after_training(model_name, options, training_events, test_events):
    """Return the scores by item after `test_events`, with learning disabled after `training_events`."""
    engine = create_engine(model_name, options, repeats="keep")
    process_messages(engine, training_events)
    engine.set_phase(should_learn=False)
    return get_last_scores(engine, test_events)


def score_last_session(model_name, options, sessions):
    """Return the scores after the last of `sessions`, having learned only the others. Sessions are one day apart."""
    events_by_session = [
        [make_event("u", day * SECONDS_PER_DAY + index, item) for index, item in enumerate(items)]
        for day, items in enumerate(sessions)
    ]
    training_events = [event for events in events_by_session[:-1] for event in events]
    return _score_after_training(model_name, options, training_events, events_by_session[-1])


def score_thesis_example(model_name, options):
    """Return the scores of items 1 to 5 on the example whose expected values the thesis' framework computed."""
    training_events = [
        make_event(user_id, day * SECONDS_PER_DAY + 60 * index, item)
        for day, (user_id, items) in enumerate(_THESIS_TRAINING_SESSIONS)
        for index, item in enumerate(items)
    ]
    test_events = [make_event("1", 5 * SECONDS_PER_DAY - 60, 1), make_event("1", 5 * SECONDS_PER_DAY, 2)]
    scores = _score_after_training(model_name, options, training_events, test_events)
    return np.array([scores.get(item, 0) for item in "12345"])


def create_wime_example():
    """Return the events and the final query of the worked WIME example."""
    messages = []
    for day, hour, minute, item in _WIME_EVENTS:
        timestamp = _WIME_START_TIMESTAMP + (day - 1) * SECONDS_PER_DAY + hour * 3600 + minute * 60
        messages.append(Message("event", "u", timestamp, item))
    return [*messages, Message("query", "u", _WIME_QUERY_TIMESTAMP)]
