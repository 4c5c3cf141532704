"""Sessionization, session markers and session tokens."""

import pytest
from nextapp.stream.settings import EngineSettings
from nextapp.stream.studies.sessions import drop_session_markers, tokenize_sessions
from nextapp.stream.wire.messages import Message
from support.engines import make_event
from support.sessionized_events import format_sessions, sessionize_messages

MARKER_SETTINGS = {"session_start": ("(",), "session_end": (")",)}


def make_signal(seconds, name):
    return Message("signal", "u", make_event("u", seconds, "").ts, name=name)


MESSAGES_WITH_SIGNALS = [
    make_signal(0, "("),
    make_event("u", 1, "a"),
    make_signal(2, "!"),
    make_signal(3, ")"),
    make_signal(4, "("),
    make_event("u", 5, "b"),
]


@pytest.fixture
def events_with_markers():
    messages = [make_event("u", index * 1000, item) for index, item in enumerate("(ab)(c)")]
    return sessionize_messages(messages, **MARKER_SETTINGS)


def test_markers_delimit_sessions(events_with_markers):
    assert format_sessions(events_with_markers) == ["(ab)", "(c)"]


def test_dropping_markers_preserves_session_boundaries(events_with_markers):
    events = drop_session_markers(events_with_markers, EngineSettings(**MARKER_SETTINGS))
    assert format_sessions(events) == ["ab", "c"]


def test_token_joins_categories_without_consecutive_repeats(events_with_markers):
    tokens = tokenize_sessions(events_with_markers, {"a": "chat", "b": "chat"})
    assert tokens["item"].to_list() == ["( > chat > )", "( > c > )"]
    assert tokens["session"].n_unique() == 1


def test_marker_signals_become_events():
    assert format_sessions(sessionize_messages(MESSAGES_WITH_SIGNALS, **MARKER_SETTINGS)) == ["(a)", "(b"]


def test_signals_are_dropped_without_marker_settings():
    assert format_sessions(sessionize_messages(MESSAGES_WITH_SIGNALS)) == ["ab"]
