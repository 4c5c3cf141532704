"""Error handling in the checkpoint store."""

import errno
import zipfile

import pytest
from nextapp.stream.errors import NextappError
from nextapp.stream.state.checkpoint_store import CheckpointStore
from support.engines import generate_mixed_messages, load_checkpoint, serialize_engine, train_engine


def test_newer_format_raises_instead_of_falling_back_to_an_older_checkpoint():
    store = CheckpointStore("state", "main")
    engine = train_engine(generate_mixed_messages(900)[:200], "ct")
    store.import_checkpoint(load_checkpoint(serialize_engine(engine)))
    with zipfile.ZipFile("state/main/partition-0/00000000000000000009-1-abc.snapshot", "w") as archive:
        archive.writestr("header.json", '{"format": 3}')
    with pytest.raises(NextappError, match="newer nextapp"):
        store.open_latest(0)


def test_failed_write_leaves_no_file():
    def write_partially(file):
        file.write(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(NextappError, match="No space left"):
        CheckpointStore("state", "main").write("file", write_partially)
    assert CheckpointStore("state", "main").list_file_sizes() == {}
