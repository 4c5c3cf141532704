"""Invalidation and corruption of the kernel cache."""

import importlib
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest
from nextapp.models.core import dependencies, kernel_cache

HELPER_SOURCE = """from nextapp.models.core.jit import inline

@inline
def get_offset():
    return {offset}
"""
KERNEL_SOURCE = """from nextapp.models.core.jit import kernel
{statement}

@kernel
def add_offset(value):
    return value + {callee}()
"""


def write_module(path, source):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(source)


def write_package(statement="from ..helpers.offsets import get_offset", callee="get_offset"):
    write_module("sample/__init__.py", "")
    write_module("sample/helpers/__init__.py", "from .offsets import get_offset")
    write_module("sample/helpers/offsets.py", HELPER_SOURCE.format(offset=1))
    write_module("sample/kernels/__init__.py", "")
    write_module("sample/kernels/adding.py", KERNEL_SOURCE.format(statement=statement, callee=callee))


def unload_package():
    for name in [name for name in sys.modules if name.partition(".")[0] == "sample"]:
        del sys.modules[name]
    kernel_cache._compute_directory.cache_clear()
    for function in dependencies._find_spec, dependencies._read_source, dependencies._list_imported_names:
        function.cache_clear()
    importlib.invalidate_caches()


def import_kernel(module="sample.kernels.adding"):
    """Import it as a new process would."""
    unload_package()
    return importlib.import_module(module).add_offset


@pytest.fixture(autouse=True)
def isolated_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(kernel_cache, "_ROOT", tmp_path / "cache/kernels")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    unload_package()


@pytest.mark.parametrize(
    ("statement", "callee"),
    [
        ("from ..helpers.offsets import get_offset", "get_offset"),
        ("from sample.helpers.offsets import get_offset as renamed", "renamed"),
        ("from ..helpers import get_offset", "get_offset"),
        ("from ..helpers import *", "get_offset"),
        ("from .. import helpers", "helpers.get_offset"),
        ("from sample import (  # a comment (with parentheses)\nhelpers,\n)", "helpers.offsets.get_offset"),
        ("import os, sample.helpers.offsets", "sample.helpers.offsets.get_offset"),
        ("import sample.helpers as renamed", "renamed.get_offset"),
        ("try:\n    from ..helpers import get_offset\nexcept ImportError:\n    pass", "get_offset"),
        ("pass; from .. \\\n    import helpers", "helpers.get_offset"),
    ],
)
def test_changed_helper_invalidates_its_caller(statement, callee):
    write_package(statement, callee)
    assert import_kernel()(10) == 11
    assert kernel_cache.is_compiled(import_kernel())
    write_module("sample/helpers/offsets.py", HELPER_SOURCE.format(offset=2))
    assert import_kernel()(10) == 12


def test_kernel_in_a_package_init_tracks_its_imports():
    write_package()
    source = KERNEL_SOURCE.format(statement="from .helpers import get_offset", callee="get_offset")
    write_module("sample/__init__.py", source)
    assert import_kernel("sample")(10) == 11
    write_module("sample/helpers/offsets.py", HELPER_SOURCE.format(offset=2))
    assert import_kernel("sample")(10) == 12


def test_unrelated_change_keeps_the_entry():
    write_package()
    import_kernel()(10)
    write_module("sample/helpers/unrelated.py", "VALUE = 1")
    kernel = import_kernel()
    assert kernel(10) == 11
    assert not kernel.stats.cache_misses


def test_moved_module_does_not_load_the_entry_of_its_old_name():
    write_package()
    import_kernel()(10)
    Path("sample/kernels").rename("sample/moved")
    kernel = import_kernel("sample.moved.adding")
    assert not kernel_cache.is_compiled(kernel)
    assert kernel(10) == 11


def test_directory_does_not_depend_on_loaded_modules():
    write_package("def load_lazily():\n    from ..helpers.offsets import get_offset")
    expected = import_kernel()._cache.cache_path
    assert "sample.helpers" not in sys.modules
    unload_package()
    importlib.import_module("sample.helpers")
    assert importlib.import_module("sample.kernels.adding").add_offset._cache.cache_path == expected


def generate_corruptions(content):
    yield from (b"", content[:10], content[: len(content) // 2], content[:-1], bytes(len(content)))
    for bit in random.Random(0).sample(range(8 * len(content)), 5):
        yield (int.from_bytes(content) ^ 1 << bit).to_bytes(len(content))


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
def test_corrupt_file_is_recompiled_and_replaced(suffix):
    write_package()
    import_kernel()(10)
    [path] = Path("cache").rglob(f"*.{suffix}")
    for content in generate_corruptions(path.read_bytes()):
        path.write_bytes(content)
        kernel = import_kernel()
        assert not kernel_cache.is_compiled(kernel)
        assert kernel(10) == 11
        assert kernel.stats.cache_misses
        kernel = import_kernel()
        assert kernel(10) == 11
        assert not kernel.stats.cache_misses


def test_data_file_of_another_signature_is_a_miss():
    write_package()
    kernel = import_kernel()
    assert (kernel(10), kernel(0.5)) == (11, 1.5)
    integer_path, float_path = sorted(Path("cache").rglob("*.nbc"))
    float_path.write_bytes(integer_path.read_bytes())
    assert import_kernel()(0.5) == 1.5


def test_entry_of_another_cpu_does_not_count_as_compiled():
    write_package()
    subprocess.run(
        [sys.executable, "-c", "from sample.kernels.adding import add_offset; add_offset(10)"],
        env=os.environ | {"NEXTAPP_CACHE": "cache", "NUMBA_CPU_NAME": "generic"},
        check=True,
    )
    assert list(Path("cache").rglob("*.nbc"))
    assert not kernel_cache.is_compiled(import_kernel())
