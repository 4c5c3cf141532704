"""The two types of artifact in the version store."""

from pathlib import Path

import numpy as np
import pytest
from nextapp.models.core.stored_names import to_stored_records
from nextapp.stream.engine import ITEM_SEQUENCE_DTYPE, ModelVersion, SharedModelUpdate, VersionMetadata
from nextapp.stream.training.version_store import VersionStore


@pytest.fixture
def version_store():
    return VersionStore("state")


@pytest.fixture
def shared_update():
    sequences = np.zeros(3, ITEM_SEQUENCE_DTYPE)
    sequences["items"][:, 0] = [1, 2, 1]
    return SharedModelUpdate("counts-abc123", 5.0, ["mail", "maps"], to_stored_records(sequences))


def create_neural_version(version_id):
    metadata = VersionMetadata(version_id, "gru4rec", {}, 1.0, 2.0, 30, 2, 0.5, promoted=True)
    return ModelVersion(metadata, ["mail", "maps"], {"weights/table": np.arange(6.0)})


def test_shared_update_is_loaded_as_shared_update(version_store, shared_update):
    version_store.add_shared_update(shared_update)
    loaded = version_store.load_version("counts-abc123")
    assert isinstance(loaded, SharedModelUpdate)
    assert (loaded.version_id, loaded.created_at, loaded.items) == ("counts-abc123", 5.0, ["mail", "maps"])
    assert np.array_equal(loaded.item_sequences, shared_update.item_sequences)


def test_neural_version_is_loaded_as_neural_version(version_store):
    version = create_neural_version("abc123")
    version_store.add_version(version)
    loaded = version_store.load_version("abc123")
    assert isinstance(loaded, ModelVersion)
    assert loaded.metadata == version.metadata


def test_shared_update_is_stored_without_metadata_file(version_store, shared_update):
    version_store.add_shared_update(shared_update)
    file_names = sorted(path.name for path in Path("state/neural.versions").iterdir())
    assert file_names == ["counts-abc123.weights", "counts-abc123.weights.backup"]


def test_shared_update_without_item_sequences_is_skipped(version_store):
    version_store.add_version(create_neural_version("counts-abc123"))
    assert version_store.load_version("counts-abc123") is None
