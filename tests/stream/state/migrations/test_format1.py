"""State written in format 1 by the released code loads completely. Never regenerate tests/fixtures/format-1-*."""

import gzip
import json

import pytest
from nextapp.stream.engine import Engine, MessageBatch
from nextapp.stream.serving.input_fingerprint import InputFingerprint
from nextapp.stream.state.archive import Archive
from nextapp.stream.state.checkpoint import Checkpoint
from nextapp.stream.state.migrations import migrate_archive
from support.engines import make_event, make_forget, make_query
from support.paths import FIXTURES_DIRECTORY


@pytest.mark.parametrize("fixture_path", sorted(FIXTURES_DIRECTORY.glob("*.snapshot.gz")), ids=lambda path: path.name)
def test_released_snapshot_reproduces_the_recorded_results(fixture_path):
    """A change that fails this test needs a migration."""
    checkpoint = Checkpoint.open(migrate_archive(Archive(gzip.decompress(fixture_path.read_bytes()))))
    expected = json.loads(fixture_path.with_suffix("").with_suffix(".json").read_text())
    engine = checkpoint.restore(Engine(checkpoint.manifest.config.to_settings()))
    model_names = list(engine._state.model_set.ranking_models)
    model_indices = [model_names.index(model_name) for model_name in expected["lists"]]
    assert engine.get_counters().rank_counts[model_indices].sum(axis=1).tolist() == expected["ranks"]

    user_id, seconds, item = expected["next"]
    for _ in engine.process_batch(MessageBatch.from_messages([make_event(user_id, seconds, item)])):
        row_index = engine._user_cache.row_indices[user_id]
        rankings = engine._state.metrics.current_predictions[row_index, model_indices, :3]
    item_names = engine.get_item_names()
    predictions = {
        model_name: [item_names[item_id] for item_id in ranking]
        for model_name, ranking in zip(expected["lists"], rankings, strict=True)
    }
    assert predictions == expected["lists"]


def test_input_fingerprint_equals_the_one_that_format_1_stored():
    messages = [
        make_event("u", 0, "a", lat=1.0, lon=2.0, session="s", context={"k": "v"}),
        make_query("u", 1, exclude=["a"]),
        make_forget("u"),
    ]
    fingerprint = InputFingerprint()
    fingerprint.add_batches([MessageBatch.from_messages(messages)])
    assert fingerprint.hexdigest() == "244c2dc04f7cf42dc31f00bb38e33d2f"
