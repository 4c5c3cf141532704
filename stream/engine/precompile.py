"""Compiles kernels in several processes, which share the on-disk kernel cache.

A temporary directory has one task file per kernel. A process claims a kernel by deleting its task file.
"""

import contextlib
import gc
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import msgspec

from ...models.core import kernel_cache, numba_overrides
from ..settings import EngineSettings
from .forking import register_lock
from .resources import get_cpu_count

type KernelCalls = Mapping[Any, Callable[[], Any]]
"""For each kernel, a function that calls it on no rows, and so compiles it."""

_MAX_WORKER_PROCESSES = 5
_MIN_KERNELS_PER_WORKER = 3
_SETTINGS_FILE_NAME = "settings"

_precompile_lock = threading.Lock()

register_lock(sys.modules[__name__], "_precompile_lock")
register_lock(numba_overrides.COMPILER_LOCK, numba_overrides.COMPILER_LOCK_ATTRIBUTE)


def precompile_kernels(kernel_calls: KernelCalls, settings: EngineSettings) -> None:
    """Fill the cache for `kernel_calls`, with the help of worker processes that build an engine from `settings`.

    A kernel that a worker fails to compile is compiled when it is first called.
    """
    missing_kernels = [kernel for kernel in kernel_calls if not kernel_cache.is_compiled(kernel)]
    if len(missing_kernels) < 2 or not kernel_cache.prepare_cache_root():
        return
    worker_count = min(get_cpu_count() - 1, len(missing_kernels) // _MIN_KERNELS_PER_WORKER, _MAX_WORKER_PROCESSES)
    with (
        _precompile_lock,
        contextlib.suppress(OSError),
        tempfile.TemporaryDirectory() as task_directory,
        contextlib.ExitStack() as workers,
    ):
        encoded_settings = msgspec.msgpack.encode(_remove_plugins(settings), enc_hook=str)
        Path(task_directory, _SETTINGS_FILE_NAME).write_bytes(encoded_settings)
        for kernel in missing_kernels:
            _get_task_path(task_directory, kernel).touch()
        for _ in range(worker_count):
            workers.enter_context(_start_worker(task_directory))
        _compile_unclaimed_kernels(kernel_calls, task_directory)


def run_compile_worker(get_kernel_calls: Callable[[EngineSettings], KernelCalls], task_directory: str) -> None:
    """Compile the unclaimed kernels in `task_directory`. `get_kernel_calls` is called with the settings in it."""
    settings = msgspec.msgpack.decode(Path(task_directory, _SETTINGS_FILE_NAME).read_bytes(), type=EngineSettings)
    _compile_unclaimed_kernels(get_kernel_calls(settings), task_directory)


def _start_worker(task_directory: str) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-P", "-m", f"{__package__}.warmup", task_directory]
    return subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def _get_task_path(task_directory: str, kernel: Any) -> Path:
    return Path(task_directory, f"{kernel.__module__}.{kernel.__name__}")


def _compile_unclaimed_kernels(kernel_calls: KernelCalls, task_directory: str) -> None:
    was_gc_enabled = gc.isenabled()
    gc.disable()  # Garbage collection would take a tenth of the compilation time, and free almost nothing.
    try:
        for kernel, call_kernel in kernel_calls.items():
            with contextlib.suppress(FileNotFoundError):
                _get_task_path(task_directory, kernel).unlink()  # It succeeds in only one process.
                call_kernel()
    finally:
        if was_gc_enabled:
            gc.enable()


def _remove_plugins(settings: EngineSettings) -> EngineSettings:
    """Return the model selection of `settings` without plugins, which a worker process must not import."""
    return EngineSettings(
        models=tuple(name for name in settings.models if ":" not in name),
        add_models=tuple(name for name in settings.add_models if ":" not in name),
        options={name: options for name, options in settings.options.items() if ":" not in name},
        private=settings.private,
    )
