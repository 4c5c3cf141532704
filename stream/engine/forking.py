"""Hooks for `os.fork()`: they acquire registered locks, and track which children share this process's open files.

`subprocess` runs no hook unless it is given a `preexec_fn`.
"""

import contextlib
import os
import sys
import threading
import time
import weakref
from typing import Any, NamedTuple

from ..errors import NextappError

# It exceeds a cold compilation, and ends the deadlock in which a lock's holder waits for the forking thread.
_FORK_TIMEOUT_SECONDS = 120.0
_INITIAL_LOCK_TIMEOUT_SECONDS = 0.05

_lock_attributes = weakref.WeakKeyDictionary[Any, str]()
_registry_lock = threading.RLock()
_fork_count = 0
_inherited_fork_count = 0  # `_fork_count` when this process started
_child_pipes: dict[int, int | None] = {}
"""By fork count, the read end of a pipe that reaches EOF once that child and its descendants have exited or exec'd.

None if the pipe could not be created, in which case the child always counts as running.
"""


class _ForkInProgress(threading.local):
    def __init__(self) -> None:
        self.held_locks: list[Any] = []
        self.write_descriptor: int | None = None


_current_fork = _ForkInProgress()


class Generation(NamedTuple):
    """Identifies the interval between two forks of one process."""

    pid: int  # It also detects a fork by C code that runs no hook, such as uWSGI's.
    fork_count: int


def get_generation() -> Generation:
    """Return the generation that this process is in now."""
    return Generation(os.getpid(), _fork_count)


def is_shared_since(generation: Generation) -> bool:
    """Return whether another process may hold a file descriptor that was private to its process in `generation`."""
    if generation.pid != os.getpid() or generation.fork_count < _inherited_fork_count:
        return True
    with _registry_lock:
        _remove_finished_children()
        return any(fork_count > generation.fork_count for fork_count in _child_pipes)


def register_lock(owner: Any, attribute: str) -> None:
    """Hold the lock in `owner`'s `attribute` during every fork, so that the child inherits consistent state."""
    with _registry_lock:
        _lock_attributes[owner] = attribute


class _AbandonedLock:
    """In a child, replaces a lock whose holder is a thread of the parent."""

    def acquire(self, *args: Any, **kwargs: Any) -> bool:
        raise NextappError(
            f"this process was forked while another thread had held a nextapp lock for {_FORK_TIMEOUT_SECONDS:g} "
            "seconds, so its state is inconsistent: fork between calls, or use the `spawn` start method"
        )

    __enter__ = acquire

    def __exit__(self, *exception: object) -> None:
        pass


def _find_unheld_locks() -> list[Any]:
    locks = [getattr(owner, attribute) for owner, attribute in _lock_attributes.items()]
    held_locks = set(_current_fork.held_locks)
    return [lock for lock in (*locks, _registry_lock) if lock not in held_locks and type(lock) is not _AbandonedLock]


def _acquire_locks() -> None:
    """Acquire all registered locks.

    They have no global order, so after a timeout all are released, and the contended one is acquired first.
    """
    deadline = time.monotonic() + _FORK_TIMEOUT_SECONDS
    lock_timeout = _INITIAL_LOCK_TIMEOUT_SECONDS
    priorities: dict[Any, float] = {}
    while locks := _find_unheld_locks():
        remaining_seconds = deadline - time.monotonic()
        if remaining_seconds <= 0:
            _current_fork.held_locks += [lock for lock in locks if lock.acquire(blocking=False)]
            return
        for lock in sorted(locks, key=lambda lock: -priorities.get(lock, 0)):
            if not lock.acquire(timeout=min(lock_timeout, remaining_seconds)):
                _release_locks()
                priorities[lock] = lock_timeout
                lock_timeout *= 2
                break
            _current_fork.held_locks.append(lock)


def _release_locks() -> None:
    while _current_fork.held_locks:
        _current_fork.held_locks.pop().release()


def _remove_finished_children() -> None:
    for fork_count, descriptor in list(_child_pipes.items()):
        with contextlib.suppress(BlockingIOError):
            if descriptor is not None and os.read(descriptor, 1) == b"":
                del _child_pipes[fork_count]
                os.close(descriptor)


def _prepare_fork() -> None:
    global _fork_count
    try:
        _acquire_locks()
    finally:  # Python forks even if a hook raises, as on KeyboardInterrupt.
        _fork_count += 1
        _child_pipes[_fork_count] = None
    _remove_finished_children()
    with contextlib.suppress(OSError):
        read_descriptor, _current_fork.write_descriptor = os.pipe()  # Both are closed on exec.
        os.set_blocking(read_descriptor, False)
        _child_pipes[_fork_count] = read_descriptor


def _resume_parent() -> None:
    if _current_fork.write_descriptor is not None:
        os.close(_current_fork.write_descriptor)
        _current_fork.write_descriptor = None
    _release_locks()


def _resume_child() -> None:
    global _inherited_fork_count, _registry_lock
    _inherited_fork_count = _fork_count
    _current_fork.write_descriptor = None  # It stays open until this process exits or execs.
    for owner, attribute in _lock_attributes.items():
        if getattr(owner, attribute) not in _current_fork.held_locks:
            setattr(owner, attribute, _AbandonedLock())
    _release_locks()
    _registry_lock = threading.RLock()
    while _child_pipes:
        if (descriptor := _child_pipes.popitem()[1]) is not None:
            os.close(descriptor)


if sys.platform != "win32":
    os.register_at_fork(before=_prepare_fork, after_in_parent=_resume_parent, after_in_child=_resume_child)
