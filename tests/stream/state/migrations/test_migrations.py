"""The migrations of stored state. The format 1 fixtures' recorded predictions are checked in test_format1.py."""

import gzip
import io
import json
import subprocess
import sys

import numpy as np
import pytest
from nextapp.stream import Predictor
from nextapp.stream.engine.engine import Engine
from nextapp.stream.engine.message_batch import MessageBatch, Outcome
from nextapp.stream.state import archive
from nextapp.stream.state.checkpoint import Checkpoint
from nextapp.stream.state.migrations import MIGRATIONS, migrate_archive
from nextapp.stream.wire.messages import Message
from support.paths import FIXTURES_DIRECTORY

DEFAULT_FIXTURE = "format-1-default.snapshot.gz"
PLUGIN_FIXTURE = "format-1-deployment/plugin.snapshot.gz"

PER_USER_PLUGIN = """
class Follower:
    '''The fixture's plugin, after it has gained per-user storage.'''

    def __init__(self):
        self.successors = {}

    def learn(self, moment, item):
        pass

    def scores(self, moment):
        successor = self.successors.get(moment.user, {}).get(moment.history[0])
        return {successor: 1.0} if successor else {}

    def dump(self):
        return {}

    def load(self, data):
        for key, successor in data.items():
            user, item = key.split(" ", 1)
            self.successors.setdefault(user, {})[item] = successor

    def dump_user(self, user):
        return self.successors.get(user, {})

    def load_user(self, user, data):
        self.successors[user] = data

    def forget(self, user):
        self.successors.pop(user, None)
"""


def read_fixture(name):
    return gzip.decompress((FIXTURES_DIRECTORY / name).read_bytes())


def restore_engine(snapshot):
    checkpoint = Checkpoint.open(migrate_archive(snapshot))
    return checkpoint.restore(Engine(checkpoint.manifest.config.to_settings()))


def test_migrations_import_no_engine_or_model_module():
    script = "import sys, nextapp.stream.state.migrations; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    allowed_modules = {
        "nextapp.models",
        "nextapp.stream",
        "nextapp.stream.errors",
        "nextapp.stream.state",
        "nextapp.stream.state.archive",
    }
    allowed_packages = ("nextapp.models.core", "nextapp.stream.state.migrations")
    imported = {name for name in modules if name.startswith("nextapp.") and not name.startswith(allowed_packages)}
    assert imported == allowed_modules
    assert "nextapp.models.core.state_schema" not in modules


def test_every_earlier_format_has_a_migration():
    assert list(MIGRATIONS) == list(range(1, archive.FORMAT_VERSION))


def test_current_format_is_returned_unchanged():
    migrated = migrate_archive(archive.Archive(read_fixture(DEFAULT_FIXTURE)))
    assert migrated.format == archive.FORMAT_VERSION
    assert migrate_archive(migrated) is migrated


def test_migration_does_not_import_plugins(monkeypatch):
    monkeypatch.setitem(sys.modules, "mine", None)  # Importing it now raises.
    checkpoint = Checkpoint.open(migrate_archive(archive.Archive(read_fixture(PLUGIN_FIXTURE))))
    assert checkpoint.manifest.config.shape_configs["mine:Follower"]["kind"] == "Plugin"


def test_event_from_before_the_migration_is_detected_as_a_duplicate():
    snapshot = archive.Archive(read_fixture(DEFAULT_FIXTURE))
    user_id = json.loads(snapshot.read_array("users").tobytes())[1]
    item_names = json.loads(snapshot.read_array("items").tobytes())
    arrival_index = snapshot.read_array("timelines/arrivals/heads")["start"][1]
    arrival = snapshot.read_array("timelines/arrivals/cells")[arrival_index]
    engine = restore_engine(snapshot)
    duplicate_count = engine.get_counters().outcome_counts[Outcome.DUPLICATE]

    engine.learn_batch(
        MessageBatch.from_messages([Message("event", user_id, float(arrival["time"]), item_names[arrival["item"]])])
    )
    assert engine.get_counters().outcome_counts[Outcome.DUPLICATE] == duplicate_count + 1


def test_model_that_was_reset_in_format_1_starts_empty():
    snapshot = archive.Archive(read_fixture(DEFAULT_FIXTURE))
    header = snapshot.read_header(dict)
    del header["recipe"]["models"]["ct"]
    del header["layouts"]["ct"]
    header["scored"][header["scored"].index("ct")] = ""
    arrays = {path: array for path, array in snapshot.read_arrays().items() if not path.startswith("models/ct/")}
    buffer = io.BytesIO()
    archive.write_archive(buffer, header, arrays, format=1)

    engine = restore_engine(archive.Archive(buffer))
    target_counts = dict(
        zip(engine._state.model_set.ranking_models, np.sum(engine.get_counters().rank_counts, axis=(1, 2)), strict=True)
    )
    assert target_counts["ct"] == 0
    assert target_counts["sr"] > 0


def test_plugin_that_gained_per_user_storage_keeps_its_format_1_data(monkeypatch, tmp_path):
    (tmp_path / "mine.py").write_text(PER_USER_PLUGIN)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "mine", None)  # Removes the module again at teardown.
    del sys.modules["mine"]
    (tmp_path / "old").write_bytes(read_fixture(PLUGIN_FIXTURE))
    expected = json.loads(read_fixture("format-1-deployment/plugin.json.gz"))["standing"]
    assert any(expected.values())

    predictor = Predictor.load(tmp_path / "old", own_models=["mine:Follower"])
    for user in expected:
        predictor.predict(user, 2e9)  # Reading an idle user must not make the plugin forget them.
    predictor.save(tmp_path / "new")
    reloaded = Predictor.load(tmp_path / "new", own_models=["mine:Follower"])
    for user, expected_prediction in expected.items():
        assert reloaded.predict(user, 2e9) == pytest.approx(expected_prediction)
