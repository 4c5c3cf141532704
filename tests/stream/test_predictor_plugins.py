"""Evaluating, saving and loading plugin models through the public interfaces."""

import gzip
import json
import sys
from pathlib import Path

import numpy as np
import pytest
from nextapp.stream import NextappError, Predictor
from support.commands import generate_events, write_messages
from support.engines import load_checkpoint
from support.paths import FIXTURES_DIRECTORY

EVENTS = generate_events(1200)
REPEAT_WINDOW_SECONDS = 300
# The format 1 fixture refers to the plugin as mine:Follower.
PLUGIN_SOURCE = """
from river import naive_bayes
from nextapp.stream.river import RiverModel

class Follower:
    def __init__(self):
        self.successors = {}
    def learn(self, moment, item):
        if moment.history:
            self.successors[f"{moment.user} {moment.history[0]}"] = item
    def scores(self, moment):
        item = self.successors.get(f"{moment.user} {moment.history[0]}") if moment.history else None
        return {item: 1.0, "never seen": 2.0} if item else {}
    def forget(self, user):
        self.successors = {key: item for key, item in self.successors.items() if key.split()[0] != user}
    def dump(self):
        return self.successors
    def load(self, data):
        self.successors = data

class PerUser:
    scope = "user"
    def __init__(self):
        self.successors = {}
    def learn(self, moment, item):
        self.successors.setdefault(moment.user, {})["".join(moment.history[:1])] = item
    def scores(self, moment):
        item = self.successors.get(moment.user, {}).get("".join(moment.history[:1]))
        return {item: 1.0} if item else {}
    def forget(self, user):
        self.successors.pop(user, None)
    def dump_user(self, user):
        return self.successors.get(user, {})
    def load_user(self, user, data):
        self.successors[user] = data

def create_naive_bayes():
    def extract_features(moment):
        return {"".join(moment.history[:1]): 1, str(moment.context): 1}
    return RiverModel(naive_bayes.MultinomialNB(), extract_features)
"""


@pytest.fixture(autouse=True)
def plugin_module(monkeypatch, tmp_path):
    (tmp_path / "mine.py").write_text(PLUGIN_SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("mine", None)


def train_predictor(model_name):
    predictor = Predictor(models=model_name)
    for event in EVENTS:
        predictor.learn_one(event.user, event.item, event.ts)
    return predictor


def compute_follower_hit_rate():
    """Return the hit rate at 1 of the Follower plugin, computed without the engine."""
    successors = {}
    last_events = {}
    hits = []
    for event in EVENTS:
        previous = last_events.get(event.user)
        last_events[event.user] = event
        if previous is None:
            continue
        is_merged_repeat = previous.item == event.item and event.ts - previous.ts <= REPEAT_WINDOW_SECONDS
        if not is_merged_repeat:
            hits.append(successors.get((event.user, previous.item)) == event.item)
            successors[event.user, previous.item] = event.item
    return np.mean(hits)


def read_fixture(name):
    return gzip.decompress((FIXTURES_DIRECTORY / "format-1-deployment" / name).read_bytes())


def test_plugins_are_evaluated_and_improve_the_ensemble(run_cli):
    log_path = write_messages("log.jsonl", EVENTS)

    def evaluate_models(model_names):
        return run_cli("evaluate", log_path, "--json", "--models", model_names).json_output["models"]

    metrics = evaluate_models("mine:Follower,mine:create_naive_bayes,blend")
    assert metrics["mine:Follower"]["hr@1"] == pytest.approx(compute_follower_hit_rate())
    assert metrics["mine:create_naive_bayes"]["hr@10"] > 0.3
    baseline_metrics = evaluate_models("popular,blend")
    assert metrics["blend"]["hr@1"] > baseline_metrics["blend"]["hr@1"] + 0.03


def test_missing_plugin_is_named_in_the_error(run_cli):
    result = run_cli("evaluate", write_messages("log.jsonl", EVENTS), "--models", "mine:Nope")
    assert "can't make the model mine:Nope" in result.error_line


def test_saved_plugin_omits_deleted_users_and_loads_only_with_own_models():
    predictor = train_predictor("mine:Follower")
    predictor.forget("simulated-3")
    predictor.save("model")
    header = load_checkpoint(Path("model").read_bytes()).read_shared_snapshot().header
    assert b"simulated-3" not in bytes(header.model_metadata["mine:Follower"])

    with pytest.raises(NextappError, match="own_models"):
        Predictor.load("model")
    loaded = Predictor.load("model", own_models=["mine:Follower"])
    assert loaded.predict("simulated-1", 2e9) == predictor.predict("simulated-1", 2e9) != {}


def test_plugin_without_dump_and_load_cannot_be_saved():
    with pytest.raises(NextappError, match="dump and load"):
        train_predictor("mine:create_naive_bayes").save("model")


def test_per_user_plugin_state_is_unloaded_to_disk_and_restored():
    reference = train_predictor("mine:PerUser")
    unloaded = train_predictor("mine:PerUser")
    unloaded.save("model")
    unloaded._engine.unload_users()
    assert unloaded._engine._state.model_set.ranking_models["mine:PerUser"].instance.successors == {}

    loaded = Predictor.load("model", own_models=["mine:PerUser"], memory="16MB")
    for predictor in (unloaded, loaded):
        assert predictor.predict("simulated-1") == reference.predict("simulated-1") != {}
        assert predictor.predict("simulated-2", 2e9) == reference.predict("simulated-2", 2e9) != {}


def test_format_1_predictor_with_a_plugin_reproduces_the_recorded_predictions():
    Path("model").write_bytes(read_fixture("plugin.snapshot.gz"))
    expected = json.loads(read_fixture("plugin.json.gz"))
    with pytest.raises(NextappError, match="own_models"):
        Predictor.load("model")
    predictor = Predictor.load("model", own_models=["mine:Follower"])
    for user_id, expected_prediction in expected["standing"].items():
        assert predictor.predict(user_id) == pytest.approx(expected_prediction, abs=1e-5)
    for step in expected["further"]:
        predictor.learn_one(**step["event"])
        assert predictor.predict(step["event"]["user"]) == pytest.approx(step["predicted"], abs=1e-5)
