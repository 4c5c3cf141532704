"""The blob store on a local directory, on S3 and on another fsspec file system."""

import secrets
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import fsspec
import pytest
from nextapp.stream.state.blob_store import BlobStore, StoreError

from deploy.s3 import build_s3_environment


@pytest.fixture(params=["directory", "s3", "memory"])
def url(request):
    if request.param == "s3":
        return request.getfixturevalue("s3_url")
    return "state" if request.param == "directory" else f"memory://{secrets.token_hex(4)}"


@pytest.fixture
def populated_store(url):
    store = BlobStore(url, "main")
    for name, content in {"part-1/a": b"0123456789", "part-10/b": b"x", "empty": b""}.items():
        write_bytes(store, name, content)
    return store


def write_bytes(store, name, content):
    store.write(name, lambda file: file.write(content))


def assert_operations_raise_store_error(store):
    operations = [
        store.list_file_sizes,
        store.check_writable,
        lambda: store.list_file_sizes("a"),
        lambda: store.read("a/b"),
        lambda: store.read("a/b", 4),
        lambda: store.remove("a/b"),
    ]
    for operation in operations:
        with pytest.raises(StoreError, match="the state store"):
            operation()


def test_check_writable_leaves_no_file(url):
    store = BlobStore(url, "main")
    store.check_writable()
    assert store.list_file_sizes() == store.list_file_sizes("part-1") == {}


def test_listing_matches_whole_path_components(populated_store, url):
    write_bytes(BlobStore(url, "main-2"), "other", b"y")
    assert populated_store.list_file_sizes() == {"part-1/a": 10, "part-10/b": 1, "empty": 0}
    assert populated_store.list_file_sizes("part-1") == {"part-1/a": 10}
    assert BlobStore(url, "").list_file_sizes("main-2") == {"main-2/other": 1}


def test_read_returns_the_requested_prefix(populated_store):
    prefixes = [populated_store.read("part-1/a", end) for end in (0, 4, 99, None)]
    assert prefixes == [b"", b"0123", b"0123456789", b"0123456789"]
    assert populated_store.read("empty") == populated_store.read("empty", 4) == b""


def test_remove_is_idempotent(populated_store):
    populated_store.remove("part-1/a")
    populated_store.remove("part-1/a")
    for end in (None, 0, 4):
        with pytest.raises(FileNotFoundError):
            populated_store.read("part-1/a", end)


def test_only_a_local_directory_has_a_local_root(url, tmp_path):
    assert BlobStore(url, "main").local_root == (tmp_path / "state" if url == "state" else None)


def test_changes_by_another_writer_are_visible_immediately(url):
    reader = BlobStore(url, "main")
    writer = BlobStore(url, "main")
    write_bytes(writer, "versions/1", b"one")
    assert reader.list_file_sizes() == reader.list_file_sizes("versions") == {"versions/1": 3}

    write_bytes(writer, "versions/paused", b"yes")
    write_bytes(writer, "versions/1", b"longer")
    assert (reader.read("versions/paused"), reader.read("versions/1")) == (b"yes", b"longer")

    writer.remove("versions/paused")
    assert reader.list_file_sizes("versions") == {"versions/1": 6}


def test_store_is_thread_safe(url):
    store = BlobStore(url, "main")
    contents = [bytes([thread_index]) * (50_000 + thread_index) for thread_index in range(4)]

    def run_operations(thread_index):
        for iteration in range(8):
            private_name = f"{thread_index}/{iteration}"
            write_bytes(store, "shared", contents[thread_index])
            write_bytes(store, private_name, b"private")
            assert store.read("shared") in contents
            assert private_name in store.list_file_sizes()
            store.remove(private_name)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(run_operations, range(4)))
    assert list(store.list_file_sizes()) == ["shared"]


def test_failed_write_preserves_the_existing_file(url):
    def write_partially(file):
        file.write(b"half")
        raise OSError("disk full")

    store = BlobStore(url, "main")
    write_bytes(store, "a", b"old")
    with pytest.raises(StoreError, match="disk full"):
        store.write("a", write_partially)
    assert (store.list_file_sizes(), store.read("a")) == ({"a": 3}, b"old")


def test_killed_writer_leaves_no_partial_upload_on_s3(s3_url):
    store = BlobStore(s3_url, "main")
    write_bytes(store, "a", b"old")
    script = f"""
import os
from nextapp.stream.state.blob_store import BlobStore
BlobStore({s3_url!r}, "main").write("a", lambda file: (file.write(bytes(60 * 2**20)), os._exit(9)))
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 9
    assert (store.list_file_sizes(), store.read("a")) == ({"a": 3}, b"old")
    bucket_name = s3_url.split("/")[2]
    assert not fsspec.filesystem("s3", skip_instance_cache=True).list_multipart_uploads(bucket_name)


def test_large_file_takes_one_request_to_write_and_one_to_read(s3_url, s3_server):
    store = BlobStore(s3_url, "main")
    content = bytes(101 * 2**20)
    write_bytes(store, "large", content)
    assert store.read("large") == content
    key_prefix = s3_url.rpartition("/")[2]
    assert s3_server.process.output.count(f"{key_prefix}/main/large") == 2


def test_root_that_is_a_regular_file_raises(tmp_path):
    (tmp_path / "state").touch()
    assert_operations_raise_store_error(BlobStore("state", "main"))


def test_missing_bucket_raises(s3_url):
    assert_operations_raise_store_error(BlobStore("s3://no-such-bucket/state", "main"))


def test_unreachable_server_raises(s3_url, monkeypatch):
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))  # It does not listen, so connections are refused.
        environment = build_s3_environment(bound_socket.getsockname()[1]) | {"AWS_MAX_ATTEMPTS": "1"}
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        assert_operations_raise_store_error(BlobStore(s3_url, "main"))


def test_s3_fixture_connects_only_to_the_local_server(s3_url, s3_server, monkeypatch):
    addresses = set()
    original_connect = socket.socket.connect

    def check_and_connect(self, address):
        addresses.add(address)
        assert address == ("127.0.0.1", s3_server.process.port)
        return original_connect(self, address)

    monkeypatch.setattr(socket.socket, "connect", check_and_connect)
    BlobStore(s3_url, "main").check_writable()
    assert len(addresses) == 1
