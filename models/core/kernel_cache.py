"""The directories of the on-disk kernel cache: one per module version and CPU, wherever the source is installed."""

import contextlib
import functools
import hashlib
import os
import shutil
import time
from pathlib import Path
from typing import Any

import llvmlite
import numba
import numpy as np
import platformdirs

from . import numba_overrides
from .dependencies import collect_sources

_RETENTION_SECONDS = 30 * 86400
_ROOT = Path(os.environ.get("NEXTAPP_CACHE") or platformdirs.user_cache_path("nextapp"), "kernels")


@functools.cache
def _compute_directory(module_name: str) -> Path:
    """Return the cache directory for the kernels of module `module_name`.

    The name hashes the module's transitive imports, because numba does not detect a changed callee in another file.
    """
    library_versions = (numba.__version__, llvmlite.__version__, np.__version__)
    digest = hashlib.sha256(repr((library_versions, numba_overrides.describe_target(), module_name)).encode())
    for name, source in sorted(collect_sources(module_name).items()):
        digest.update(f"{name} {len(source)} ".encode())
        digest.update(source)
    return _ROOT / digest.hexdigest()[:16]


def enable_caching(kernel: Any) -> None:
    """Make the numba dispatcher `kernel` load and save its machine code in the directory of its module."""
    numba_overrides.attach_cache(kernel, _compute_directory(kernel.py_func.__module__))


def is_compiled(kernel: Any) -> bool:
    """Return whether `kernel` has machine code, either in memory or in the cache."""
    return bool(kernel.signatures) or numba_overrides.has_cached_overload(kernel)


def prepare_cache_root() -> bool:
    """Create the cache root, delete the directories unused for 30 days, and return whether the root is writable."""
    with contextlib.suppress(OSError):
        _ROOT.mkdir(parents=True, exist_ok=True)
        for directory in _ROOT.iterdir():
            if directory.stat().st_mtime < time.time() - _RETENTION_SECONDS:
                shutil.rmtree(directory, ignore_errors=True)
    return os.access(_ROOT, os.W_OK)
