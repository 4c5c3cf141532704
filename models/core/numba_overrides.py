"""Every use and override of numba's private API. This module is the reason that numba's minor version is pinned.

Each has a contract test in tests/models/core/test_numba_overrides.py. Run those first when upgrading numba.
"""

import contextlib
import functools
import hashlib
import os
import pickle
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from numba.core import caching, config
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.np.arrayobj import populate_array

NO_RUNTIME_OPTIONS = {"_nrt": False, "no_cfunc_wrapper": True}
"""Undocumented compiler options that omit reference counting, allocation and the wrapper for calls from C."""

COMPILER_LOCK = global_compiler_lock
"""The lock that numba holds while it compiles or loads a function."""
COMPILER_LOCK_ATTRIBUTE = "_lock"
"""The attribute of `COMPILER_LOCK` that holds the underlying `threading.RLock`."""

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def is_bounds_checking_enabled() -> bool:
    """Return whether the environment variable NUMBA_BOUNDSCHECK turns on bounds checks."""
    return bool(getattr(config, "BOUNDSCHECK", None))


def describe_target() -> tuple[Any, ...]:
    """Return what machine code depends on besides its source: the platform, the CPU and bounds checking."""
    target_context: Any = cpu_target.target_context
    return target_context.codegen().magic_tuple(), is_bounds_checking_enabled()


def get_sole_entry_point(dispatcher: Any) -> Callable[..., Any] | None:
    """Return the machine code entry point of `dispatcher`, or None unless it has exactly one overload.

    The entry point does not check argument types, and accepts any buffer with the right bytes in place of a record.
    """
    if len(dispatcher.overloads) != 1:
        return None
    return dispatcher.get_overload(dispatcher.signatures[0])


def build_array_view(context: Any, builder: Any, array_type: Any, parent: Any, start: Any, size: Any) -> Any:
    """Generate the LLVM value of `parent[start : start + size]`, without a reference count.

    `parent` is the struct proxy of a contiguous 1-D array of the numba type `array_type`.
    """
    view = context.make_array(array_type)(context, builder)
    populate_array(view, builder.gep(parent.data, [start]), [size], parent.strides, parent.itemsize, None)
    return view._getvalue()


class _InlineOnlyLibrary(JITCodeLibrary):
    """A code library that keeps its LLVM IR for linking, but is never optimised or compiled to machine code."""

    def _optimize_functions(self, ll_module: Any) -> None:
        ll_module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True

    def get_pointer_to_function(self, name: str) -> int:
        self._ensure_finalized()
        return 0

    @property
    def codegen(self) -> Any:
        """Once finalized, a stub that ignores `set_env`: no machine code exists to hold the environment pointer."""
        if self._finalized:
            return SimpleNamespace(set_env=lambda *_: None)
        return self._codegen


class InlineOnlyCompiler(Compiler):
    """The compiler pipeline for functions that are always inlined.

    By default, numba optimises each function and generates its machine code, and then repeats both in every caller.
    This pipeline leaves both to the calling kernel.
    """

    def compile_extra(self, func: Any) -> Any:
        """Compile the Python function `func` to LLVM IR only."""
        self.state.library = _InlineOnlyLibrary(self.state.targetctx.codegen(), func.__qualname__)
        return super().compile_extra(func)


def _read_verified_payload(path: str) -> bytes | None:
    """Return the payload of a cache file, or None if the file is missing, unreadable or fails its checksum."""
    try:
        content = Path(path).read_bytes()
    except OSError:
        return None
    payload = content[_CHECKSUM_BYTES:]
    return payload if hashlib.sha256(payload).digest() == content[:_CHECKSUM_BYTES] else None


def _load_verified_object(path: str) -> Any:
    """Return the object in a cache file, or None if it is unusable."""
    payload = _read_verified_payload(path)
    if payload is None:
        return None
    try:
        return pickle.loads(payload)
    except Exception:  # If the class of an argument type has moved or changed, unpickling can raise anything.
        return None


class _ChecksummedFiles(caching.IndexDataCacheFile):
    """numba's index and data files, each prefixed with its SHA-256, since corrupt machine code crashes the process."""

    def _write_file(self, path: str, value: Any) -> None:
        payload = self._dump(value)
        with self._open_for_write(path) as file:
            file.write(hashlib.sha256(payload).digest() + payload)

    def _load_index(self) -> Any:
        return _load_verified_object(self._index_path) or {}

    def _save_index(self, overloads: Any) -> None:
        self._write_file(self._index_path, overloads)

    def _load_data(self, name: str) -> Any:
        return _load_verified_object(self._data_path(name))

    def _save_data(self, name: str, data: Any) -> None:
        self._write_file(self._data_path(name), data)

    def save(self, key: Any, data: Any) -> None:
        super().save(key, (key, data))

    def load(self, key: Any) -> Any:
        # After a lost index or a race between writers, a data file may hold the code of another signature.
        stored_key, data = super().load(key) or (None, None)
        return data if stored_key == key else None

    def has_valid_entry(self) -> bool:
        return any(_read_verified_payload(self._data_path(name)) for name in self._load_index().values())


class _DirectoryLocator(caching._CacheLocator):
    """Locates a function's cache in a fixed directory, whose name identifies the version of the source."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def from_function(self, py_func: Any, py_file: str) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        return self

    def get_cache_path(self) -> Any:
        return str(self._directory)

    def get_source_stamp(self) -> Any:
        return 0

    def get_disambiguator(self) -> Any:
        return "0"


class _DirectoryCacheImpl(caching.CompileResultCacheImpl):
    """numba's serializer of compiled functions, with `_DirectoryLocator` as its only locator."""

    def __init__(self, function: Any, directory: Path) -> None:
        self._locator_classes: list[Any] = [_DirectoryLocator(directory)]
        super().__init__(function)


class _ChecksummedCache(caching.FunctionCache):
    """The cache of one function. An entry that is corrupt, or that could not be written, is a cache miss."""

    def __init__(self, function: Any, directory: Path) -> None:
        self._impl_class: Any = functools.partial(_DirectoryCacheImpl, directory=directory)
        super().__init__(function)
        self._cache_file = _ChecksummedFiles(self.cache_path, self._impl.filename_base, source_stamp=0)

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        with contextlib.suppress(OSError):
            os.utime(self.cache_path)  # Directories expire by modification time.
        with contextlib.suppress(OSError):
            return super().load_overload(sig, target_context)

    def save_overload(self, sig: Any, data: Any) -> None:
        with contextlib.suppress(OSError):
            super().save_overload(sig, data)


def attach_cache(dispatcher: Any, directory: Path) -> None:
    """Make `dispatcher` cache its overloads in `directory`. A changed source needs a different `directory`."""
    dispatcher._cache = _ChecksummedCache(dispatcher.py_func, directory)


def has_cached_overload(dispatcher: Any) -> bool:
    """Return whether the cache that `attach_cache` gave `dispatcher` has an entry with a valid checksum."""
    return dispatcher._cache._cache_file.has_valid_entry()
