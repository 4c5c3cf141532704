"""After a bit flip in any stored file, predictions are unchanged, or an error names the file and the remedy."""

import contextlib
import itertools
import os
import random
import shutil
import sqlite3
from pathlib import Path
from unittest import mock

import msgspec
import numpy as np
import pytest
from nextapp.stream import Predictor
from nextapp.stream.engine.users.deletion_log import DeletionLog
from nextapp.stream.engine.users.sqlite_pages import PAGE_BYTES
from nextapp.stream.engine.users.store import CorruptDiskError
from nextapp.stream.engine.versions import ModelVersion, VersionMetadata
from nextapp.stream.errors import NextappError
from nextapp.stream.settings import DeploymentSettings
from nextapp.stream.state import segments
from nextapp.stream.state.checkpoint import SourcePosition
from nextapp.stream.state.checkpoint_store import CheckpointStore
from nextapp.stream.state.manager import CheckpointManager
from nextapp.stream.training.version_store import VersionStore
from support.commands import generate_events, write_messages
from support.corruption import find_record_offset, flip_bit
from support.engines import create_engine, decompress_checkpoint, make_event, make_forget, process_messages

USERS = [f"user {index:02}" for index in range(24)]
FLIP_COUNT = int(os.environ.get("BIT_FLIP_COUNT", "10"))


def create_events(users, seconds):
    return [make_event(user, seconds, f"item {(index + seconds) % 5}") for index, user in enumerate(users)]


# The second batch leaves superseded rows in the first segment. The third erases one such user and evicts others.
BATCHES = [
    [*create_events(USERS, 0), *create_events(USERS, 1)],
    create_events(USERS[:6], 2),
    [*create_events(USERS[3:9], 3), make_forget(USERS[1]), *create_events(["new 1", "new 2", "new 3", "new 4"], 3)],
    create_events(USERS, 4),
]


def create_small_engine():
    return create_engine("ct", max_users=len(USERS))


def open_manager(**options):
    arguments = CheckpointStore("state", "main"), 0, create_small_engine(), DeploymentSettings(disk="disk")
    return CheckpointManager.restore(*arguments, lambda position: None, **options) or CheckpointManager.create_empty(
        *arguments
    )


def process_batch(manager, index):
    predictions = process_messages(manager.engine, BATCHES[index])
    manager.save_checkpoint(SourcePosition(offset=index + 1, erased_below=3 if index >= 2 else 0))
    return predictions


def create_state(batch_count=2):
    """Return the path of the local file."""
    with contextlib.closing(open_manager()) as manager:
        for index in range(batch_count):
            process_batch(manager, index)
    return Path(manager.local_store.path)


def compute_expected_predictions():
    engine = create_small_engine()
    return [process_messages(engine, batch) for batch in BATCHES]


def assert_recovers(expected):
    """Process the third batch as a Kafka worker does, and the last from the store alone."""
    for is_retry in False, True:
        with contextlib.closing(open_manager(verify_file=False)) as manager:
            try:
                assert manager.last_manifest.position.offset == 3 or process_batch(manager, 2) == expected[2]
                break
            except CorruptDiskError:
                assert not is_retry
    shutil.rmtree("disk")
    with contextlib.closing(open_manager()) as manager:
        assert manager.last_manifest.position.offset == 3
        assert USERS[1].encode() not in manager.store.apply_to_latest(0, decompress_checkpoint)
        assert process_messages(manager.engine, BATCHES[3]) == expected[3]


def list_offsets(path, b_tree):
    """Return the file offsets of a b-tree's page header and cell pointers, and of the start of each cell."""
    with contextlib.closing(sqlite3.connect(path)) as connection:
        root_pages = dict(connection.execute("select name, rootpage from sqlite_schema")) | {"sqlite_schema": 1}
    data = path.read_bytes()
    start = (root_pages[b_tree] - 1) * PAGE_BYTES
    header = start or 100  # The first page begins with the 100-byte database header.
    assert data[header] in (10, 13), "the root must be a leaf page"
    pointers = range(header + 8, header + 8 + 2 * int.from_bytes(data[header + 3 : header + 5]), 2)
    cells = [start + int.from_bytes(data[pointer : pointer + 2]) for pointer in pointers]
    cell_offsets = {cell + index for cell in cells for index in range(40 if data[header] == 13 else 14)}
    return list(range(start, pointers.stop)), sorted(offset for offset in cell_offsets if offset < start + PAGE_BYTES)


@pytest.mark.parametrize(
    "b_tree", ["sqlite_schema", "metadata", "users", "by_name", "by_name_copy", "by_age", "stale", "stale_by_name"]
)
def test_bit_flip_in_local_file_changes_no_prediction(b_tree, monkeypatch):
    monkeypatch.setattr(segments, "_MIN_COMPACTION_BYTES", 0)  # Keeps the first segment, with its superseded rows.
    path = create_state()
    expected = compute_expected_predictions()
    rng = random.Random(0)
    header_offsets, cell_offsets = list_offsets(path, b_tree)
    for directory in "state", "disk":
        shutil.copytree(directory, f"{directory}.original")
    for _ in range(FLIP_COUNT):
        for directory in "state", "disk":
            shutil.rmtree(directory)
            shutil.copytree(f"{directory}.original", directory)
        flip_bit(path, rng.choice(rng.choice([header_offsets, cell_offsets])), rng.randrange(8))
        assert_recovers(expected)


def test_corrupt_record_is_not_copied_to_the_store_by_a_forget():
    path = create_state()
    flip_bit(path, find_record_offset(path, USERS[20]))
    with contextlib.closing(open_manager(verify_file=False)) as manager:
        entries = manager.store.list_checkpoints()
        process_messages(manager.engine, [make_forget(USERS[19])])
        with pytest.raises(CorruptDiskError, match=path.name):
            manager.save_checkpoint(SourcePosition(offset=3, erased_below=3))
        assert manager.store.list_checkpoints() == entries
    assert not path.exists()


def test_corrupt_record_under_a_valid_segment_checksum_is_detected():
    """Release 0.2 copied records without verification."""
    create_state(1)
    store = CheckpointStore("state", "main")
    manifest = store.open_latest(0).manifest
    (segment,) = manifest.segments
    path = Path("state/main/partition-0", segment.file.name)
    flip_bit(path, path.stat().st_size - 20)
    segment = segments.Segment(
        segments.FileReference.from_data(path.name, path.read_bytes()), segment.last_row_id, segment.row_count
    )
    store.commit_manifest(msgspec.structs.replace(manifest, segments=[segment]))
    shutil.rmtree("disk")
    with pytest.raises(NextappError, match=rf"{path.name} contains a record.*state reset"):
        open_manager()


def downgrade_local_file(path):
    """Convert the file to the schema of release 0.2."""
    with contextlib.closing(sqlite3.connect(path)) as connection:
        connection.executescript("""
            insert into note select json from metadata; drop table metadata; alter table users drop column checksum;
            drop index by_name_copy; drop index by_age_copy; drop index stale_by_name_copy; vacuum;
        """)


@pytest.mark.parametrize("is_corrupt", [False, True])
def test_local_file_without_checksums_is_reused_unless_corrupt(is_corrupt):
    path = create_state()
    downgrade_local_file(path)
    if is_corrupt:
        flip_bit(path, find_record_offset(path, USERS[20]))
    with mock.patch.object(segments, "load_segments", wraps=segments.load_segments) as load_segments:
        open_manager(verify_file=False).close()
    assert load_segments.called == is_corrupt
    assert_recovers(compute_expected_predictions())


@pytest.mark.parametrize("suffix", ["snapshot", "shared"])
@pytest.mark.parametrize("index", [0, 1])
@pytest.mark.parametrize("is_imported", [False, True])
def test_no_manifest_or_shared_file_is_a_single_point_of_failure(suffix, index, is_imported):
    create_state(3)
    if is_imported:
        store = CheckpointStore("state", "main")
        store.import_checkpoint(store.open_latest(0).derive())
    flip_bit(sorted(Path("state/main/partition-0").glob(f"*.{suffix}"))[index])
    assert_recovers(compute_expected_predictions())


def test_corrupt_segment_is_rewritten_from_the_local_file():
    create_state(1)
    flip_bit(*Path("state").rglob("*.users"))
    with contextlib.closing(open_manager()) as manager:
        manager.save_checkpoint(SourcePosition(offset=1, inputs=((1, "hash"),)))
    shutil.rmtree("disk")
    with contextlib.closing(open_manager()) as manager:
        assert process_messages(manager.engine, BATCHES[1]) == compute_expected_predictions()[1]


def test_corrupt_segment_without_a_local_file_is_named_with_the_remedy():
    create_state(1)
    path = next(Path("state").rglob("*.users"))
    flip_bit(path)
    shutil.rmtree("disk")
    with pytest.raises(NextappError, match=rf"{path.name}.*backup.*state reset"):
        open_manager()


@pytest.fixture
def serve_input(run_cli):
    def serve_events(count, state="state"):
        path = write_messages(f"{count}.jsonl", generate_events(count))
        return run_cli("serve", "--input", path, "--state", state, "--models", "ct")

    return serve_events


def test_serve_input_restores_a_corrupt_local_file(serve_input):
    expected = serve_input(400, "reference").stdout
    output = serve_input(200).stdout
    path = next(Path("state").rglob("*.db"))
    flip_bit(path, find_record_offset(path, generate_events(200)[-1].user))
    result = serve_input(400)
    assert (result.exit_code, output + result.stdout) == (0, expected)
    assert not path.exists()


def test_serve_input_stops_on_corruption_during_a_run_and_resumes_identically(serve_input):
    expected = serve_input(400, "reference").stdout
    output = serve_input(200).stdout
    path = next(Path("state").rglob("*.db"))
    flip_bit(path, find_record_offset(path, generate_events(400)[-1].user))
    with mock.patch("nextapp.stream.engine.users.store.UserStore.verify_file"):  # as if the flip came after the start
        error = serve_input(400).error_line
    assert path.name in error
    assert "restored from the last checkpoint" in error
    assert output + serve_input(400).stdout == expected


def test_bit_flip_in_deletion_log_never_loses_an_entry():
    deletion_store = CheckpointStore("state", "main").deletions
    deletion_log = DeletionLog().create_empty_with_same_key()
    deletion_log.add("alice", 100.0)
    deletion_store.add(deletion_log)
    (path,) = Path("state").rglob("*.ledger/*.ledger")
    errors = set()
    for offset, bit in itertools.product(range(path.stat().st_size), range(8)):
        flip_bit(path, offset, bit)
        try:
            assert deletion_store.read().get_cutoffs(["alice"]).tolist() == [100.0]
        except NextappError as error:
            errors.add(str(error))
        flip_bit(path, offset, bit)
    (message,) = errors
    assert path.name in message
    assert "restore it" in message


def test_corrupt_deletion_log_stops_a_new_deployment(serve_input, run_cli):
    serve_input(200)
    assert run_cli("forget", generate_events(1)[0].user, "--state", "state").exit_code == 0
    shutil.rmtree("state/main")
    path = max(Path("state").rglob("*.ledger/*.ledger"), key=lambda path: path.stat().st_size)
    flip_bit(path, path.read_bytes().index(b"NUMPY"))
    result = serve_input(200)
    assert (result.stdout, path.name in result.error_line) == ("", True)


def create_version_store(version="abc123"):
    metadata = VersionMetadata(version, "gru4rec", {}, 1.0, 2.0, 30, 2, 0.5, promoted=True)
    version_store = VersionStore("state")
    version_store.add_version(ModelVersion(metadata, ["mail", "maps"], {"weights/table": np.arange(6.0)}))
    version_store.set_live_version(metadata)
    version_store.set_promotion_paused(True)
    return version_store


def read_version_store(version_store):
    version = version_store.read_version(*version_store.get_live_versions().values())
    arrays = {name: array.tolist() for name, array in version.arrays.items()}
    return (
        version_store.list_version_metadata(),
        version_store.get_live_versions(),
        version_store.is_promotion_paused,
        version.metadata,
        version.items,
        arrays,
    )


@pytest.mark.parametrize("suffix", ["", ".backup"])
@pytest.mark.parametrize("name", ["abc123.weights", "counts-abc123.weights", "abc123.card", "live", "paused"])
def test_bit_flip_in_version_store_changes_nothing(name, suffix):
    version_store = create_version_store(name.partition(".")[0] if "." in name else "abc123")
    expected = read_version_store(version_store)
    path = Path("state/neural.versions", name + suffix)
    rng = random.Random(0)
    for _ in range(100):
        position = rng.randrange(path.stat().st_size), rng.randrange(8)
        flip_bit(path, *position)
        assert read_version_store(version_store) == expected
        flip_bit(path, *position)


def test_live_pointer_written_without_its_backup_takes_precedence():
    version_store = create_version_store()
    Path("state/neural.versions/live").write_text('{"gru4rec":"def456"}')
    assert version_store.get_live_versions() == {"gru4rec": "def456"}


def test_corrupt_live_pointer_without_a_backup_is_named_with_the_remedy():
    version_store = create_version_store()
    Path("state/neural.versions/live.backup").unlink()
    flip_bit("state/neural.versions/live", 0)
    with pytest.raises(NextappError, match=r"neural\.versions/live .*restore it"):
        version_store.get_live_versions()


def test_corrupt_weights_without_a_backup_are_logged_with_the_remedy():
    version_store = create_version_store()
    Path("state/neural.versions/abc123.weights.backup").unlink()
    flip_bit("state/neural.versions/abc123.weights", 100)
    with mock.patch("nextapp.stream.training.version_store.logger") as logger:
        assert version_store.load_version("abc123") is None
    message = str(logger.error.call_args.args[-1])
    assert "abc123.weights" in message
    assert "restore it" in message


def test_bit_flip_in_saved_predictor_is_harmless_or_named():
    predictor = Predictor(models=["ct"])
    rng = random.Random(0)
    path = Path("saved.nextapp")
    for message in generate_events(100):
        predictor.learn_one(message.user, message.item, message.ts)
    predictor.save(path)
    user = generate_events(1)[0].user
    errors = []
    expected = predictor.predict(user)
    for _ in range(100):
        position = rng.randrange(path.stat().st_size), rng.randrange(8)
        flip_bit(path, *position)
        try:
            assert Predictor.load(path).predict(user) == expected
        except NextappError as error:
            errors.append(str(error))
        flip_bit(path, *position)
    assert errors
    assert all(path.name in error and "backup" in error for error in errors)
