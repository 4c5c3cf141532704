"""Failures of a plugin model, which degrade predictions in a worker and raise elsewhere."""

import json
import sys
import types

import pytest
from nextapp.stream import Predictor
from nextapp.stream.engine import IncompatibleStateError, MessageBatch
from nextapp.stream.engine.plugin_invoker import PluginError
from nextapp.stream.monitoring.monitor import WorkerMonitor
from nextapp.stream.serving.batch_processor import BatchProcessor
from support.commands import write_messages
from support.engine_scenarios import copy_via_checkpoint
from support.engines import (
    create_engine,
    decompress_checkpoint,
    get_user_data,
    load_checkpoint,
    make_event,
    make_forget,
    make_query,
    serialize_engine,
)

PLUGIN_NAME = "faulty:FaultyModel"


@pytest.fixture
def failing_methods(monkeypatch):
    """Install the plugin, and return the mutable set of its method names that raise KeyError.

    Regardless of the set, `scores` raises ZeroDivisionError if the user's latest item is "poison".
    """
    method_names = set()

    class FaultyModel:
        def __init__(self):
            self.items_by_user = {}

        def __getattribute__(self, name):
            def raise_error(*arguments):
                raise KeyError(f"secret {arguments}")

            return raise_error if name in method_names else super().__getattribute__(name)

        def learn(self, moment, item):
            self.items_by_user.setdefault(moment.user, []).append(item)

        def scores(self, moment):
            if moment.history[:1] == ("poison",):
                raise ZeroDivisionError
            return dict.fromkeys(self.items_by_user.get(moment.user, ()), 1.0)

        def forget(self, user_id):
            self.items_by_user.pop(user_id, None)

        def dump_user(self, user_id):
            return self.items_by_user.get(user_id, [])

        def load_user(self, user_id, data):
            self.items_by_user[user_id] = data

        def dump(self):
            return 0

        def load(self, data):
            pass

    monkeypatch.setitem(sys.modules, "faulty", types.SimpleNamespace(FaultyModel=FaultyModel))
    return method_names


class PluginWorker:
    """An engine with the plugin, driven by a `BatchProcessor` as in a worker."""

    def __init__(self):
        self.engine = create_engine(add_models=(PLUGIN_NAME,))
        self.monitor = WorkerMonitor(self.engine)
        self.plugin = self.engine._state.plugins[PLUGIN_NAME].instance
        self._processor = BatchProcessor(self.engine, 0, self.monitor, is_compacted_output=True)

    def process_messages(self, messages):
        """Return the published predictions, without tombstones."""
        records = self._processor.process_batch(MessageBatch.from_messages(messages), range(len(messages)))
        return [json.loads(value) for _, _, value in records if value]

    def get_degraded_flags(self, messages):
        """Process `messages`, and return whether each published prediction is degraded."""
        return [prediction.get("degraded", False) for prediction in self.process_messages(messages)]

    def get_checkpointed_plugin_data(self, user_id):
        restored_engine = copy_via_checkpoint(self.engine, add_models=(PLUGIN_NAME,))
        return get_user_data(restored_engine, user_id)["stored"].get(PLUGIN_NAME)


@pytest.fixture
def worker(failing_methods):
    return PluginWorker()


@pytest.fixture
def poison_log_path(failing_methods):
    return write_messages("log.jsonl", [make_event("u", 0, "mail"), make_event("u", 60, "poison")])


@pytest.mark.parametrize("method", ["learn", "scores"])
def test_failure_degrades_predictions_and_is_logged_once_without_user_data(method, worker, failing_methods, caplog):
    failing_methods.add(method)
    predictions = worker.process_messages([make_event("alice", 60 * index, f"app{index % 3}") for index in range(30)])
    assert all(prediction["degraded"] and prediction["items"] for prediction in predictions[3:])
    assert worker.monitor.plugin_failure_counts[PLUGIN_NAME, method] >= 30
    (log_message,) = caplog.messages
    assert f"{PLUGIN_NAME} raised KeyError in {method}, at test_plugin_invoker.py:" in log_message
    assert not any(text in caplog.text for text in ("secret", "alice", "app0"))

    query_result = worker.engine.predict_batch(MessageBatch.from_messages([make_query("alice", 8000)]))[0]
    assert query_result.degraded == (method == "scores")

    failing_methods.clear()
    assert worker.get_degraded_flags([make_event("alice", 9000, "app0")]) == [False]


@pytest.mark.parametrize("scores", [None, ["mail"], {"mail": "high"}, {"mail": None}, {"mail": 10**400}])
def test_malformed_scores_are_a_failure(scores, worker, caplog):
    worker.plugin.scores = lambda moment: scores
    assert worker.get_degraded_flags([make_event("u", 0, "mail")]) == [True]
    assert "malformed value from scores" in caplog.text


@pytest.mark.parametrize("batch_size", [1, 3, 100])
@pytest.mark.parametrize("should_unload_users", [False, True])
def test_only_failed_predictions_are_degraded_for_any_batch_size(batch_size, should_unload_users, worker):
    messages = [
        make_event("u", 0, "mail"),
        make_event("u", 60, "poison"),
        make_event("v", 61, "mail"),
        make_event("u", 60, "poison"),  # The duplicate republishes the current prediction.
        make_query("u", 70, exclude=["maps"]),  # Publishes its result, then the current prediction.
        make_event("u", 80, "mail"),  # The synthetic query before this event fails.
        make_event("u", 140, "maps"),
    ]
    degraded_flags = []
    for start in range(0, len(messages), batch_size):
        degraded_flags += worker.get_degraded_flags(messages[start : start + batch_size])
        if should_unload_users:
            worker.engine.unload_users()
    assert degraded_flags == [False, True, False, True, True, True, True, False]


def test_dump_user_failure_retains_the_user_in_the_plugin_and_blocks_checkpoints(worker, failing_methods):
    worker.process_messages([make_event("u", 0, "mail")])
    failing_methods.add("dump_user")
    worker.engine.unload_users()
    assert worker.get_degraded_flags([make_event("u", 60, "maps")]) == [False]
    worker.engine.unload_users()
    with pytest.raises(PluginError, match="dump_user"):
        serialize_engine(worker.engine)
    failing_methods.clear()
    assert worker.get_checkpointed_plugin_data("u") == ["mail", "maps"]


def test_load_user_failure_preserves_the_stored_record(worker, failing_methods):
    worker.process_messages([make_event("u", 0, "mail")])
    worker.engine.unload_users()
    failing_methods.add("load_user")
    assert worker.get_degraded_flags([make_event("u", 60, "maps"), make_event("v", 61, "maps")]) == [True, False]
    assert worker.get_checkpointed_plugin_data("u") == ["mail"]


def test_forget_failure_blocks_checkpoints_until_a_retry_succeeds(worker, failing_methods):
    worker.plugin.dump = lambda: worker.plugin.items_by_user
    worker.process_messages([make_event("alice", 0, "private")])
    failing_methods.add("forget")
    messages = [make_forget("alice"), make_event("alice", 60, "mail"), make_event("bob", 61, "mail")]
    assert worker.get_degraded_flags(messages) == [True, False]
    with pytest.raises(PluginError, match="forget"):
        serialize_engine(worker.engine)

    failing_methods.clear()
    checkpoint = load_checkpoint(serialize_engine(worker.engine))
    plugin_metadata = bytes(checkpoint.read_shared_snapshot().header.model_metadata[PLUGIN_NAME])
    assert b"private" not in decompress_checkpoint(checkpoint) + plugin_metadata


def test_unserializable_dump_fails_the_checkpoint(worker):
    worker.plugin.dump = object
    with pytest.raises(PluginError, match="dump"):
        serialize_engine(worker.engine)
    assert worker.monitor.plugin_failure_counts[PLUGIN_NAME, "dump"] == 1


def test_load_failure_rejects_the_checkpoint(worker, failing_methods):
    checkpoint = load_checkpoint(serialize_engine(worker.engine))
    failing_methods.add("load")
    with pytest.raises(IncompatibleStateError, match="raised KeyError in load") as error_info:
        checkpoint.restore(create_engine(add_models=(PLUGIN_NAME,)))
    assert error_info.value.model == PLUGIN_NAME


def test_evaluate_command_reports_the_failure(poison_log_path, run_cli):
    error_line = run_cli("evaluate", poison_log_path, "--add-models", PLUGIN_NAME).error_line
    assert f"{PLUGIN_NAME} raised ZeroDivisionError in scores" in error_line


def test_predictor_raises_the_failure_with_its_cause(poison_log_path):
    with pytest.raises(PluginError) as error_info:
        Predictor(add_models=PLUGIN_NAME).learn_many(poison_log_path)
    assert isinstance(error_info.value.__cause__, ZeroDivisionError)
