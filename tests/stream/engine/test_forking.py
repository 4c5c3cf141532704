"""A predictor and its private SQLite file across `os.fork()`."""

import gc
import multiprocessing
import os
import random
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
from nextapp.models.core import numba_overrides
from nextapp.stream import NextappError, Predictor
from nextapp.stream.engine import forking, precompile
from nextapp.stream.engine.users.store import UserRow, UserStore, UserStoreError

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")

FORK_CONTEXT = multiprocessing.get_context("fork")
TIMEOUT_SECONDS = 180
USER_IDS = [f"user {index}" for index in range(1000)]


def create_records(seed):
    """Return 16 MB of records, which is twice the size of SQLite's page cache."""
    rng = random.Random(seed)
    return [rng.randbytes(16_000) for _ in USER_IDS]


def write_records(store, seed):
    for user_id, record in zip(USER_IDS, create_records(seed), strict=True):
        store.put_rows([UserRow(user_id, 1, 1, record)])


def has_records(store, seed):
    return [record for _, record in store.find_records(USER_IDS, 2**62)] == create_records(seed)


def create_store():
    store = UserStore()
    write_records(store, seed=0)
    return store


def start_child(target):
    child = FORK_CONTEXT.Process(target=target, daemon=True)
    child.start()
    return child


def assert_child_succeeds(child):
    child.join(TIMEOUT_SECONDS)
    exit_code = child.exitcode
    child.kill()
    assert exit_code == 0


def overwrite_and_verify(store, seed):
    assert has_records(store, seed=0)
    write_records(store, seed)
    assert has_records(store, seed)
    assert store.query("pragma integrity_check") == [("ok",)]


@pytest.mark.parametrize("first_process", ["parent", "child"])
@pytest.mark.parametrize("action", ["write", "close", "collect"])
def test_store_is_unaffected_by_the_other_process(first_process, action):
    stores = [create_store()]
    action_done = FORK_CONTEXT.Event()

    def run_action():
        if action == "write":
            overwrite_and_verify(stores[0], seed=1)
        elif action == "close":
            stores[0].close()
        else:
            stores.clear()
            gc.collect()
        action_done.set()

    def verify_store():
        assert action_done.wait(TIMEOUT_SECONDS)
        overwrite_and_verify(stores[0], seed=2)

    if first_process == "child":
        child = start_child(run_action)
        verify_store()
    else:
        child = start_child(verify_store)
        run_action()
    assert_child_succeeds(child)


def test_concurrent_processes_write_independent_copies():
    store = create_store()
    children = [start_child(lambda seed=seed: overwrite_and_verify(store, seed)) for seed in (1, 2, 3)]
    overwrite_and_verify(store, seed=4)
    for child in children:
        assert_child_succeeds(child)


def test_grandchild_keeps_its_copy_after_the_child_exits():
    store = create_store()
    parent_done = FORK_CONTEXT.Event()
    receiver, sender = FORK_CONTEXT.Pipe(duplex=False)

    def daemonize():
        if os.fork() == 0:
            sender.send(parent_done.wait(TIMEOUT_SECONDS) and has_records(store, seed=0))
        os._exit(0)

    child = start_child(daemonize)
    sender.close()
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while child.is_alive() and time.monotonic() < deadline:  # `join` would wait for the grandchild too.
        time.sleep(0.01)
    write_records(store, seed=1)
    parent_done.set()
    assert receiver.recv() is True


@pytest.mark.parametrize("preexec_fn", [None, os.getpid])
def test_subprocess_causes_no_copy(preexec_fn):
    store = create_store()
    connection = store._connection
    with subprocess.Popen([sys.executable, "-c", "open(0).read()"], stdin=subprocess.PIPE, preexec_fn=preexec_fn):
        write_records(store, seed=1)
    assert store._connection is connection


def test_lookups_cause_no_copy():
    store = create_store()
    connection = store._connection

    def read_records():
        assert has_records(store, seed=0)
        assert store._connection is connection

    assert_child_succeeds(start_child(read_records))


def test_failed_copy_raises_and_can_be_retried():
    store = create_store()

    def copy_with_file_size_limit():
        import resource

        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, limits[1]))
        with pytest.raises(UserStoreError, match="TMPDIR"):
            write_records(store, seed=1)
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        overwrite_and_verify(store, seed=1)

    assert_child_succeeds(start_child(copy_with_file_size_limit))
    assert has_records(store, seed=0)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_copy_has_no_directory_entry():
    store = create_store()

    def list_open_files():
        return {str(link.readlink()) for link in list(Path("/proc/self/fd").iterdir()) if link.is_symlink()}

    def inspect_copy():
        inherited_files = list_open_files()
        write_records(store, seed=1)
        new_files = list_open_files() - inherited_files
        assert new_files
        assert all(name.endswith(" (deleted)") for name in new_files)

    assert_child_succeeds(start_child(inspect_copy))


def create_predictor():
    predictor = Predictor(models=["recent"])
    for user_id in USER_IDS[:50]:
        predictor.learn_one(user_id, f"item of {user_id}", 1e9)
    predictor.save("model")
    return Predictor.load("model")


def test_loaded_predictor_diverges_after_fork():
    predictor = create_predictor()
    expected_predictions = [predictor.predict(user_id) for user_id in USER_IDS[:50]]
    parent_done = FORK_CONTEXT.Event()

    def verify_child():
        assert parent_done.wait(TIMEOUT_SECONDS)
        assert [predictor.predict(user_id) for user_id in USER_IDS[:50]] == expected_predictions
        predictor.forget(USER_IDS[1])

    child = start_child(verify_child)
    predictor.forget(USER_IDS[0])
    predictor.learn_one(USER_IDS[2], "new item", 2e9)
    predictor.save("model")
    parent_done.set()
    assert_child_succeeds(child)
    assert predictor.predict(USER_IDS[1]) == expected_predictions[1] != {}


@pytest.mark.parametrize("lock_name", ["engine", "store", "compiler", "precompile"])
def test_fork_waits_for_a_lock_held_by_another_thread(lock_name):
    predictor = create_predictor()
    store = predictor._engine._user_cache.store
    lock = {
        "engine": predictor._engine.lock,
        "store": store._lock,
        "compiler": numba_overrides.COMPILER_LOCK,
        "precompile": precompile._precompile_lock,
    }[lock_name]
    acquired = threading.Event()
    completed = threading.Event()

    def hold_lock():
        with lock:
            acquired.set()
            time.sleep(0.2)
            if lock_name != "store":
                store.query("select 1")  # The fork may hold this inner lock already.
            completed.set()

    def verify_child():
        with lock:
            assert completed.is_set()
        assert predictor.predict(USER_IDS[0])

    thread = threading.Thread(target=hold_lock)
    thread.start()
    assert acquired.wait(TIMEOUT_SECONDS)
    assert_child_succeeds(start_child(verify_child))
    thread.join()


def test_child_raises_if_a_lock_is_held_beyond_the_fork_timeout(monkeypatch):
    monkeypatch.setattr(forking, "_FORK_TIMEOUT_SECONDS", 0.1)
    predictor = create_predictor()

    def verify_child():
        with pytest.raises(NextappError, match="forked while another thread"):
            predictor.predict(USER_IDS[0])

    children = []
    with predictor._engine.lock:
        thread = threading.Thread(target=lambda: children.append(start_child(verify_child)))
        thread.start()
        thread.join()
    assert_child_succeeds(children[0])
    assert predictor.predict(USER_IDS[0])
