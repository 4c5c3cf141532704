"""Contract tests for each private numba API that nextapp uses or overrides. Run them first when upgrading numba."""

import os
import threading

import numba
import numpy as np
import pytest
from nextapp.models.core import numba_overrides
from nextapp.models.core.dtypes import create_records, define_record
from nextapp.models.core.intrinsics import slice_view
from nextapp.models.core.jit import bind_kernel, inline
from numba.core import config
from numba.core.errors import NumbaError


def increment(value):
    return value + 1


def create_cached_dispatcher(directory):
    dispatcher = numba.njit(increment)
    numba_overrides.attach_cache(dispatcher, directory)
    return dispatcher


def spy_on_methods(monkeypatch, cls, names):
    """Return a set that collects the names of the methods of `cls` that are called."""
    called_names = set()

    def create_spy(name, method):
        def record_call(*arguments):
            called_names.add(name)
            return method(*arguments)

        return record_call

    for name in names:
        monkeypatch.setattr(cls, name, create_spy(name, getattr(cls, name)))
    return called_names


def test_no_runtime_options_disable_allocation():
    with pytest.raises(NumbaError, match="NRT"):
        numba.njit(**numba_overrides.NO_RUNTIME_OPTIONS)(lambda: np.zeros(3))()


def test_no_runtime_options_omit_the_c_wrapper():
    default = numba.njit(increment)
    reduced = numba.njit(**numba_overrides.NO_RUNTIME_OPTIONS)(increment)
    assert default(1) == reduced(1) == 2
    assert "@cfunc." in default.inspect_llvm(default.signatures[0])
    assert "@cfunc." not in reduced.inspect_llvm(reduced.signatures[0])


def test_replaced_compiler_lock_is_the_one_that_compilation_acquires(monkeypatch):
    class CountingLock:
        def __init__(self):
            self.lock = threading.RLock()
            self.acquire_count = 0

        def acquire(self):
            self.acquire_count += 1
            self.lock.acquire()

        def __getattr__(self, name):
            return getattr(self.lock, name)

    lock = CountingLock()
    assert type(getattr(numba_overrides.COMPILER_LOCK, numba_overrides.COMPILER_LOCK_ATTRIBUTE)) is type(lock.lock)
    monkeypatch.setattr(numba_overrides.COMPILER_LOCK, numba_overrides.COMPILER_LOCK_ATTRIBUTE, lock)
    numba.njit(increment)(1)
    assert lock.acquire_count > 0


def test_target_description_changes_with_bounds_checking(monkeypatch):
    monkeypatch.setattr(config, "BOUNDSCHECK", 0)
    unchecked = numba_overrides.describe_target()
    monkeypatch.setattr(config, "BOUNDSCHECK", 1)
    assert numba_overrides.is_bounds_checking_enabled()
    assert numba_overrides.describe_target() != unchecked


def test_entry_point_exists_only_for_a_single_overload():
    dispatcher = numba.njit(increment)
    assert numba_overrides.get_sole_entry_point(dispatcher) is None
    dispatcher(1)
    assert numba_overrides.get_sole_entry_point(dispatcher)(2) == 3
    dispatcher(0.5)
    assert numba_overrides.get_sole_entry_point(dispatcher) is None


def test_entry_point_accepts_a_record_as_bytes():
    options = create_records([(3, 0.5)], define_record(factor="i4", offset="f8"))[0]
    call = bind_kernel(numba.njit(lambda value, options: value * options.factor + options.offset), options)
    assert [call(1), call(2)] == [3.5, 6.5]


def test_array_view_shares_memory_with_its_parent():
    @numba.njit(**numba_overrides.NO_RUNTIME_OPTIONS)
    def negate_middle(values):
        view = slice_view(values, 1, 2)
        for index in range(len(view)):
            view[index] = -view[index]

    values = np.arange(1, 5)
    negate_middle(values)
    assert values.tolist() == [1, -2, -3, 4]


def test_inline_only_pipeline_calls_every_override_and_leaves_no_call(monkeypatch):
    names = {"_optimize_functions", "_optimize_final_module", "_finalize_final_module", "get_pointer_to_function"}
    called_names = spy_on_methods(monkeypatch, numba_overrides._InlineOnlyLibrary, names)

    @inline
    def triple_value(value):
        return 3 * value

    caller = numba.njit(lambda value: triple_value(value) + 1)
    assert caller(2) == 7
    assert called_names == names
    lines = caller.inspect_llvm(caller.signatures[0]).splitlines()
    assert not [line for line in lines if " call " in line and "triple_value" in line]


def test_cache_calls_every_file_override(tmp_path, monkeypatch):
    names = {"save", "load", "_save_index", "_load_index", "_save_data", "_load_data"}
    called_names = spy_on_methods(monkeypatch, numba_overrides._ChecksummedFiles, names)
    create_cached_dispatcher(tmp_path)(1)
    dispatcher = create_cached_dispatcher(tmp_path)
    assert dispatcher(1) == 2
    assert called_names == names
    assert not dispatcher.stats.cache_misses


def test_cache_is_written_to_the_given_directory(tmp_path):
    directory = tmp_path / "kernels"
    assert not numba_overrides.has_cached_overload(create_cached_dispatcher(directory))
    create_cached_dispatcher(directory)(1)
    assert sorted(path.suffix for path in directory.iterdir()) == [".nbc", ".nbi"]
    assert numba_overrides.has_cached_overload(create_cached_dispatcher(directory))


def test_cache_hit_updates_the_modification_time_of_the_directory(tmp_path):
    create_cached_dispatcher(tmp_path)(1)
    os.utime(tmp_path, (0, 0))
    create_cached_dispatcher(tmp_path)(1)
    assert tmp_path.stat().st_mtime > 0


def test_unusable_cache_directory_is_a_cache_miss(tmp_path):
    (tmp_path / "file").touch()
    assert create_cached_dispatcher(tmp_path / "file/kernels")(1) == 2
