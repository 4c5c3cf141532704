"""The decorators that compile this package's functions with numba."""

from collections.abc import Callable
from typing import Any, cast

import numba
import numpy as np
from numba.extending import intrinsic, register_jitable

from . import kernel_cache, numba_overrides

_COMPILER_OPTIONS: dict[str, Any] = {**numba_overrides.NO_RUNTIME_OPTIONS, "error_model": "numpy"}


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function` for calls from Python, and cache its machine code on disk if the cache is writable.

    A kernel releases the GIL and cannot allocate. It runs without reference counting, which would double its time.
    """
    dispatcher: Any = numba.njit(nogil=True, **_COMPILER_OPTIONS)(function)
    kernel_cache.enable_caching(dispatcher)
    return dispatcher


def bind_kernel(dispatcher: Any, *records: Any) -> Callable[..., Any]:
    """Return a function `(state, *arguments)` that calls `dispatcher(state, *records, *arguments)` with less overhead.

    On every call, numba infers the argument types and numpy describes each field of a record. For a single event,
    either takes longer than the kernel. The returned function skips both after its first call, so the types of its
    arguments must never change.
    """
    target = dispatcher

    def call(state: Any, *arguments: Any) -> Any:
        nonlocal target, records
        result = target(state, *records, *arguments)
        if target is dispatcher:
            # If the kernel has only one overload, it is the one that has just run.
            entry_point = numba_overrides.get_sole_entry_point(dispatcher)
            if entry_point is not None:
                target = entry_point
                records = tuple(np.frombuffer(record, np.uint8) for record in records)
        return result

    return call


def inline[Function: Callable[..., Any]](function: Function) -> Function:
    """Make `function` callable from compiled code, where it is always inlined."""
    decorator = register_jitable(
        forceinline=True, pipeline_class=numba_overrides.InlineOnlyCompiler, **_COMPILER_OPTIONS
    )
    return cast(Function, decorator(function))


def primitive(definition: Callable[..., Any]) -> Callable[..., Any]:
    """Define a numba intrinsic. `definition` maps argument types to a signature and an LLVM code generator."""
    return intrinsic(definition)
