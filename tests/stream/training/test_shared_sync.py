"""Shared model updates between partitions: their content, their effect and their retention."""

import random

import numpy as np
import pytest
from nextapp.stream.engine import Engine, MessageBatch
from nextapp.stream.settings import EngineSettings
from nextapp.stream.state.blob_store import BlobStore
from nextapp.stream.training.retention import VersionPruner
from nextapp.stream.training.shared_sync import SharedUpdateBuilder
from nextapp.stream.training.version_store import VersionStore
from nextapp.stream.wire.messages import Message
from support.commands import write_messages
from support.engines import get_rankings, make_event, make_forget

pytestmark = pytest.mark.bounds_checked

SOURCE_PARTITION_ID = 1


def generate_playlist_events(user_count):
    """Return events in which each user plays five consecutive songs from a random position in a playlist."""
    rng = random.Random(0)
    events = []
    for user_index in range(user_count):
        first_song = rng.randrange(400)
        events += [
            make_event(f"u{user_index}", user_index * 99 + index, f"song {first_song + index}") for index in range(5)
        ]
    return events


def build_shared_update(messages):
    builder = SharedUpdateBuilder(EngineSettings())
    builder.observe_batch(MessageBatch.from_messages(messages), np.full(len(messages), SOURCE_PARTITION_ID))
    return builder.build_update()


@pytest.fixture
def sensitive_messages():
    """Messages with single-user items, an event flood, and an item whose first user was deleted."""
    messages = [
        make_event(user_id, seconds, item)
        for user_id in "uvw"
        for seconds, item in enumerate(["a", "b", f"diary of {user_id}", "c", "d"])
    ]
    messages += [make_event("flooder", index, "ab"[index % 2]) for index in range(5000)]
    return [*messages, make_forget("w", 9), make_event("x", 0, "diary of w")]


def test_synchronized_partitions_are_nearly_as_accurate_as_one_partition(run_cli):
    log_path = write_messages("log.jsonl", generate_playlist_events(2000))

    def evaluate_mrr(*flags):
        return run_cli("evaluate", log_path, "--json", *flags).json_output["models"]["blend"]["mrr@10"]

    threshold = 0.9 * evaluate_mrr()
    assert evaluate_mrr("--partitions", 8) > threshold
    assert evaluate_mrr("--partitions", 8, "--unshared") < threshold


def test_update_excludes_single_user_items_and_limits_events_per_user(sensitive_messages):
    update = build_shared_update(sensitive_messages)
    assert sorted(update.items) == list("abcd")
    assert len(update.item_sequences) <= 1000 + 9


def test_version_id_is_deterministic(sensitive_messages):
    assert build_shared_update(sensitive_messages).version_id == build_shared_update(sensitive_messages).version_id


@pytest.mark.parametrize(
    ("partition_id", "settings", "expected_items"),
    [
        pytest.param(0, {"models": ("sr_shared",)}, ["b"], id="other-partition"),
        pytest.param(SOURCE_PARTITION_ID, {"models": ("sr_shared",)}, [], id="source-partition"),
        pytest.param(0, {"private": True}, [], id="private-partition"),
    ],
)
def test_update_is_learned_only_by_other_non_private_partitions(partition_id, settings, expected_items):
    events = [make_event(user_id, seconds, item) for user_id in "uv" for seconds, item in enumerate("ab")]
    update = build_shared_update(events)
    engine = Engine(EngineSettings(**settings), lambda version_id: update)
    engine.partition_id = partition_id
    ranking = get_rankings(engine, [Message("model", version=update.version_id), make_event("new", 0, "a")])[-1]
    assert [item for item in ranking if item != "a"] == expected_items
    assert not engine.neural_status.is_degraded


def test_update_is_retained_while_any_checkpoint_can_replay_its_announcement():
    version_store = VersionStore("state")
    blob_store = BlobStore("state", "")
    pruner = VersionPruner(version_store, "state")
    update = build_shared_update(generate_playlist_events(500))
    version_store.add_shared_update(update)
    for checkpoint_name in "main/partition-0/50-1-a", "main/partition-1/90-1-a", "trial/partition-1/5-1-a":
        blob_store.write(f"{checkpoint_name}.snapshot", lambda file: None)

    for _ in range(3):
        pruner.prune_versions(earliest_offsets=[0, 0], end_offsets=[40, 40])
    assert version_store.read_shared_update(update.version_id).items == update.items

    # Topic retention has deleted offset 5 of partition 1, from which the "trial" checkpoint would replay.
    pruner.prune_versions(earliest_offsets=[0, 40], end_offsets=[99, 99])
    assert not version_store.list_retired_versions()
