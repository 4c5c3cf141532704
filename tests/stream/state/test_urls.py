"""State store URLs in error messages and suggested commands."""

import shlex

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from nextapp.stream.state.blob_store import BlobStore, StoreError
from nextapp.stream.state.checkpoint_store import CheckpointStore
from nextapp.stream.state.local_store import LocalStoreDirectory
from nextapp.stream.state.manager import create_reset_error


@pytest.fixture
def mock_filesystem(monkeypatch):
    monkeypatch.setattr(fsspec, "url_to_fs", lambda url, **options: (MemoryFileSystem(), "/unused"))


def get_suggested_url(url):
    error = create_reset_error("the state is damaged", CheckpointStore(url, "main"))
    arguments = shlex.split(str(error).partition("run: ")[2])
    return arguments[arguments.index("--state") + 1]


@pytest.mark.parametrize(
    "url",
    [
        "abfs://container@account.dfs.core.windows.net/state",
        "abfss://container@account",
        "az://container@account/state",
        "oci://bucket@namespace/state",
        "simplecache::abfs://container@account/state",
        "s3://bucket/team@example/state",
        "sftp://host:2222/team@example",
        "sftp://[::1]/team@example",
        "file:///team@example/state",
        "data//team@example",
    ],
)
def test_suggested_command_keeps_a_url_without_credentials(mock_filesystem, url):
    assert get_suggested_url(url) == url


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("sftp://user:hunter2@host:2222/state", "sftp://host:2222/state"),
        ("sftp://user:hunter@2@host/team@example", "sftp://host/team@example"),
        ("https://hunter2@host/state", "https://host/state"),
        ("abfs://account:hunter2@container/state", "abfs://container/state"),
        ("simplecache::ftp://user:hunter2@host/state", "simplecache::ftp://host/state"),
        ("abfs://container@account/state?sv=1&sig=hunter2", "abfs://container@account/state?sv=1&sig=REDACTED"),
    ],
)
def test_suggested_command_omits_credentials(mock_filesystem, url, expected):
    assert get_suggested_url(url) == expected


def test_containers_of_one_account_have_separate_local_directories(mock_filesystem):
    paths = {
        LocalStoreDirectory(CheckpointStore(f"abfs://{name}@account/state", "main"), "disk").path
        for name in ("one", "two")
    }
    assert len(paths) == 2


def test_credentials_in_a_filesystem_error_are_redacted(monkeypatch):
    def fail_to_open(url, **options):
        raise OSError(f"no route to {url}")

    monkeypatch.setattr(fsspec, "url_to_fs", fail_to_open)
    with pytest.raises(StoreError, match=r"store sftp://host/state: no route to sftp://host/state$"):
        BlobStore("sftp://user:hunter2@host/state", "main")


def test_unescaped_slash_in_a_password_is_rejected_without_quoting_it(mock_filesystem):
    with pytest.raises(StoreError, match="%2F") as raised:
        BlobStore("sftp://user:hunter/two@host/state", "main")
    assert "hunter" not in str(raised.value)
    assert "two" not in str(raised.value)
