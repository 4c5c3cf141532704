"""Checkpoints are incremental, omit deleted users, and restore the engine's state after any failure."""

import random
import re
import shutil
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from nextapp.stream.engine.users.store import UserRow
from nextapp.stream.settings import DeploymentSettings
from nextapp.stream.state import local_store, segments
from nextapp.stream.state.blob_store import StoreError
from nextapp.stream.state.checkpoint import SourcePosition
from nextapp.stream.state.checkpoint_store import CheckpointStore
from nextapp.stream.state.manager import CheckpointManager
from support.engines import (
    create_engine,
    decompress_checkpoint,
    generate_mixed_messages,
    make_event,
    make_forget,
    process_messages,
)


def open_manager(store, disk="disk", **engine_settings):
    """Restore partition 0 from `store`, or create it if there is no checkpoint."""
    arguments = (store, 0, create_engine("ct", **engine_settings), DeploymentSettings(disk=disk))
    return CheckpointManager.restore(*arguments, lambda position: None) or CheckpointManager.create_empty(*arguments)


def simulate_crash(manager):
    """Close the database without the manager's shutdown sequence."""
    manager.local_store.close()


def create_events(user_indices, seconds):
    return [make_event(f"user {index:04}", seconds, f"item {index % 7} {seconds % 3}") for index in user_indices]


def find_user_ids_in_file(path):
    return set(re.findall(r"user \d{4}", Path(path).read_text("latin-1")))


@pytest.fixture
def store():
    return CheckpointStore("state", "main")


@pytest.mark.parametrize("backend", ["directory", "memory", "s3"])
def test_retention_keeps_three_checkpoints_until_a_deletion_replaces_them(backend, request, tmp_path):
    urls = {"directory": "state", "memory": f"memory://{tmp_path}"}
    store = CheckpointStore(urls.get(backend) or request.getfixturevalue("s3_url"), "main")
    manager = open_manager(store)
    for offset in range(1, 6):
        process_messages(manager.engine, create_events(range(50), offset))
        manager.save_checkpoint(SourcePosition(offset=offset))
    assert [entry.offset for entry in store.list_checkpoints()] == [5, 4, 3]

    process_messages(manager.engine, [make_forget("user 0007")])
    manager.save_checkpoint(SourcePosition(offset=9, erased_below=7))
    assert [entry.offset for entry in store.list_checkpoints()] == [9, 9]
    file_contents = [store.read(name) for name in store.list_file_sizes()]
    file_contents += [path.read_bytes() for path in Path("disk").rglob("*.db*")]
    assert not any(b"user 0007" in content for content in file_contents)
    assert sum(b"user 0008" in content for content in file_contents) >= 2
    assert store.open_latest(0).find_user_record("user 0008")
    assert store.open_latest(1) is None


@pytest.mark.parametrize("is_wipe_deferred", [False, True])
def test_deleted_user_is_wiped_from_pages_that_sqlite_rebalanced(store, is_wipe_deferred):
    manager = open_manager(store)
    database = manager.local_store
    rng = random.Random(0)
    user_ids = [f"user {index:04}" for index in range(3000)]
    for updated_ids in [user_ids, *(rng.sample(user_ids, 1000) for _ in range(5))]:
        rows = [UserRow(user_id, 1, 1, user_id.encode() * rng.randrange(100, 300)) for user_id in updated_ids]
        database.put_rows(rows)
    database.erase_users(user_ids[::2])
    remaining_ids = set(user_ids[1::2])
    assert find_user_ids_in_file(database.path) > remaining_ids  # `secure_delete` alone leaves copies.

    manager._next_wipe_time = 1e99 if is_wipe_deferred else 0.0
    manager.save_checkpoint(SourcePosition(offset=1, erased_below=1))
    database.put_rows([UserRow(user_id, 2, 1, b"") for user_id in user_ids[1::50]])
    assert database.query("pragma integrity_check") == [("ok",)]
    if is_wipe_deferred:
        manager.close()
    else:
        simulate_crash(manager)
    assert find_user_ids_in_file(database.path) == remaining_ids


def test_incremental_checkpoints_bound_write_and_space_amplification(store, monkeypatch):
    monkeypatch.setattr(segments, "SEGMENT_BYTES", 20_000)
    monkeypatch.setattr(segments, "_MIN_COMPACTION_BYTES", 500)
    manager = open_manager(store)
    rng = random.Random(0)
    process_messages(manager.engine, create_events(range(3000), 0))
    manager.save_checkpoint(SourcePosition(offset=1))
    for offset in range(2, 150):
        previous_files = store.list_file_sizes()
        process_messages(manager.engine, create_events(rng.sample(range(3000), 30), offset))
        manager.save_checkpoint(SourcePosition(offset=offset))
        record_bytes = manager.local_store.query("select total(length(record)) from users")[0][0]
        new_files = {name: size for name, size in store.list_file_sizes().items() if name not in previous_files}
        written_bytes = sum(size for name, size in new_files.items() if name.endswith(".users"))
        assert written_bytes <= 0.03 * record_bytes
    assert sum(store.list_file_sizes().values()) <= 2.5 * record_bytes
    assert len(store.list_file_sizes()) < 2.5 * record_bytes / 5000


class CheckpointScenario:
    """Operations on one partition, whose predictions are compared with those of an uninterrupted engine."""

    BATCH_SIZE = 25
    MAX_USERS = 24

    def __init__(self, directory, seed):
        self.directory = directory
        self.rng = random.Random(seed)
        self.messages = [
            make_forget(message.user) if self.rng.random() < 0.02 else message
            for message in generate_mixed_messages(700, user_count=30, seed=seed)
        ]
        self.expected = process_messages(create_engine("ct", max_users=self.MAX_USERS), self.messages)
        self.store = CheckpointStore(str(directory / "state"), "main")
        self.manager = open_manager(self.store, str(directory), max_users=self.MAX_USERS)
        self.manager.initialize_state(SourcePosition(offset=0))  # as a worker does for a new partition
        self.offset = 0

    def process_batch(self):
        batch = slice(self.offset, self.offset + self.BATCH_SIZE)
        assert process_messages(self.manager.engine, self.messages[batch]) == self.expected[batch]
        self.offset = min(batch.stop, len(self.messages))
        recent_user_ids = [message.user for message in self.messages[self.offset - 9 : self.offset]]
        self.manager.engine._user_cache.unload_users(recent_user_ids)

    def unload_users(self):
        self.manager.engine.unload_users()

    def save_checkpoint(self):
        write_checkpoint = self._prepare_checkpoint()
        write_checkpoint()
        manifest = self.manager.last_manifest
        stored_user_ids = {
            row.user_id
            for segment in manifest.segments
            for row in segments.decode_segment(segment, self.store.read(f"partition-0/{segment.file.name}"))
        }
        engine = self.manager.engine
        assert stored_user_ids == {user_id for user_id in engine.iterate_user_ids() if user_id in engine._user_cache}
        assert len(stored_user_ids) == manifest.user_count

    def process_batch_during_checkpoint(self):
        write_checkpoint = self._prepare_checkpoint()
        self.process_batch()
        write_checkpoint()

    def fail_before_commit(self):
        self._fail_checkpoint(StoreError("the store is unreachable"))

    def fail_after_commit(self):
        commit_manifest = self.store.commit_manifest

        def commit_and_raise(manifest):
            commit_manifest(manifest)
            raise StoreError("the response was lost")

        self._fail_checkpoint(commit_and_raise)

    def restart_on_same_disk(self):
        self._restart(self.directory)

    def restart_on_empty_disk(self):
        self._restart(self.directory / str(self.rng.random()))

    def _prepare_checkpoint(self):
        return self.manager.prepare_checkpoint(SourcePosition(offset=self.offset))

    def _fail_checkpoint(self, side_effect):
        with mock.patch.object(self.store, "commit_manifest", side_effect=side_effect), pytest.raises(StoreError):
            self._prepare_checkpoint()()

    def _restart(self, disk_directory):
        simulate_crash(self.manager)
        self.manager = open_manager(self.store, str(disk_directory), max_users=self.MAX_USERS)
        manifest = self.manager.last_manifest
        self.offset = manifest.position.offset if manifest else 0


OPERATIONS = [
    "process_batch",
    "process_batch",  # Listed twice to double its probability.
    "unload_users",
    "save_checkpoint",
    "process_batch_during_checkpoint",
    "fail_before_commit",
    "fail_after_commit",
    "restart_on_same_disk",
    "restart_on_empty_disk",
]


@settings(max_examples=40)
@given(st.lists(st.sampled_from(OPERATIONS), min_size=8, max_size=30), st.integers(0, 9))
def test_failures_and_restarts_in_any_order_change_no_prediction(tmp_path_factory, operations, seed):
    scenario = CheckpointScenario(tmp_path_factory.mktemp("scenario"), seed)
    with mock.patch.multiple(segments, SEGMENT_BYTES=3000, _MIN_COMPACTION_BYTES=0):
        for operation in [*operations, "restart_on_same_disk", "process_batch", "save_checkpoint"]:
            getattr(scenario, operation)()
    simulate_crash(scenario.manager)


def test_local_file_is_reused_unless_it_is_corrupt_or_the_host_crashed(store, monkeypatch):
    manager = open_manager(store)
    process_messages(manager.engine, create_events(range(20), 0))
    manager.save_checkpoint(SourcePosition(offset=1))

    def is_downloaded_after(stop_manager, new_boot_id=None):
        """Write users that no checkpoint has, restart, and return whether the restore downloaded the segments."""
        nonlocal manager
        process_messages(manager.engine, create_events(range(30), 1))
        manager.engine.unload_users()
        stop_manager(manager)
        if new_boot_id:
            monkeypatch.setattr(local_store, "_get_boot_id", lambda: new_boot_id)
        with mock.patch.object(segments, "load_segments", wraps=segments.load_segments) as load_segments:
            manager = open_manager(store)
        assert "user 0019" in manager.engine._user_cache
        assert "user 0029" not in manager.engine._user_cache
        assert len(list(Path("disk").rglob("*.db"))) == 1
        return load_segments.called

    def crash_and_corrupt_file(manager):
        simulate_crash(manager)
        Path(manager.local_store.path).write_bytes(b"damaged" * 999)

    assert not is_downloaded_after(simulate_crash)
    assert not is_downloaded_after(CheckpointManager.close, new_boot_id="second boot")
    assert is_downloaded_after(simulate_crash, new_boot_id="third boot")
    assert is_downloaded_after(crash_and_corrupt_file)


def test_segments_missing_from_the_store_are_rewritten(store):
    manager = open_manager(store)
    process_messages(manager.engine, create_events(range(20), 0))
    manager.save_checkpoint(SourcePosition(offset=1))
    shutil.rmtree("state")
    manager.save_checkpoint(SourcePosition(offset=2))
    assert b"user 0019" in decompress_checkpoint(store.open_latest(0))
