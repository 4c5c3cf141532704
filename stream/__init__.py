"""The public Python API: `from nextapp.stream import Predictor, evaluate`."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .engine import Moment, OwnModel, Signal
    from .errors import NextappError
    from .evaluation_api import compare, evaluate
    from .predictor import Predictor

_MODULES_BY_EXPORT = {
    "Predictor": "predictor",
    "evaluate": "evaluation_api",
    "compare": "evaluation_api",
    "Signal": "engine",
    "Moment": "engine",
    "OwnModel": "engine",
    "NextappError": "errors",
}
__all__ = ["Moment", "NextappError", "OwnModel", "Predictor", "Signal", "compare", "evaluate"]


def __getattr__(name: str) -> Any:
    # Exports are imported lazily, so that `nextapp --help` does not load numba.
    if name not in _MODULES_BY_EXPORT:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f".{_MODULES_BY_EXPORT[name]}", __name__), name)
