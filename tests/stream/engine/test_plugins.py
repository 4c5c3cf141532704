"""The `Moment` that a plugin model receives."""

import importlib
import sys

import pytest
from nextapp.stream import Predictor
from support.commands import write_messages
from support.engine_scenarios import make_signal
from support.engines import BASE_TIMESTAMP, make_event

PLUGIN_NAME = "recorder:Recorder"
PLUGIN_SOURCE = """
calls = []

class Recorder:
    def learn(self, moment, item):
        calls.append((item, moment))

    def scores(self, moment):
        calls.append((None, moment))
        return {}

    def dump(self):
        return 0

    def load(self, data):
        pass
"""


@pytest.fixture
def plugin_calls(monkeypatch, tmp_path):
    """The (item, moment) pair of each call to the plugin. The item is None for a call to `scores`."""
    (tmp_path / "recorder.py").write_text(PLUGIN_SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("recorder").calls
    del sys.modules["recorder"]


@pytest.fixture
def predictor(plugin_calls):
    """A predictor that was saved and loaded after one event and two signals."""
    predictor = Predictor(add_models=PLUGIN_NAME)
    predictor.learn_many(
        write_messages("log.jsonl", [make_event("u", 0, "mail"), make_signal("u", 10, "alert", "chat")])
    )
    predictor.signal("u", "unlock", BASE_TIMESTAMP + 20)
    predictor.save("saved")
    loaded_predictor = Predictor.load("saved", own_models=[PLUGIN_NAME])
    plugin_calls.clear()
    return loaded_predictor


def test_moment_has_location_duration_and_signals_but_no_future_data(predictor, plugin_calls):
    predictor.learn_one("u", "chat", BASE_TIMESTAMP + 30, lat=48.0, lon=11.0, duration=12.5)
    predictor.figures()  # Flushes the pending event.

    (_, moment_before), (learned_item, learned_moment), (_, moment_after) = plugin_calls
    assert (moment_before.place, moment_before.duration, moment_before.history) == (None, None, ("mail",))
    assert [(signal.name, signal.item, signal.time.timestamp()) for signal in moment_before.signals] == [
        ("unlock", None, BASE_TIMESTAMP + 20),
        ("alert", "chat", BASE_TIMESTAMP + 10),
    ]
    assert (learned_item, learned_moment.place, learned_moment.duration) == ("chat", (48, 11), 12.5)
    assert learned_moment.signals == moment_before.signals
    assert (moment_after.place, moment_after.signals) == ((48, 11), ())


def test_moment_has_no_signal_from_before_a_forget(predictor, plugin_calls):
    predictor.signal("u", "unlock", BASE_TIMESTAMP + 40)
    predictor.forget("u")
    predictor.learn_one("u", "mail", BASE_TIMESTAMP + 50)
    predictor.figures()  # Flushes the pending event.
    _, learned_moment = plugin_calls[-2]
    assert learned_moment.signals == ()
