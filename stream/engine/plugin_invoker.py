"""The exception boundary around a plugin. Every call of a plugin's methods goes through it."""

import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from ..errors import NextappError

PLUGIN_METHODS = ("learn", "scores", "forget", "dump_user", "load_user", "dump", "load")
CALL_FAILED: Any = object()
"""The result of a call whose failure was passed to the error handler."""

type PluginErrorHandler = Callable[[str, str, str], None]
"""Takes the model name, the method name, and a summary that contains no user id or item name."""

_RESULT_CONVERTERS: dict[str, Callable[[Any], Any]] = {
    "scores": lambda scores: {item: float(score) for item, score in scores.items()},
    "dump_user": msgspec.json.encode,
    "dump": msgspec.json.encode,
}


class PluginError(NextappError):
    """A plugin raised an exception or returned a malformed value."""


class PluginInvoker:
    """Calls the methods of `instance`, the plugin named `model_name`.

    A failure is passed to `error_handler` if one is set, and is otherwise raised as a `PluginError`.
    """

    def __init__(self, model_name: str, instance: Any) -> None:
        self._model_name = model_name
        self._instance = instance
        self.error_handler: PluginErrorHandler | None = None

    def call(self, method_name: str, *arguments: Any) -> Any:
        """Call `method_name` with `arguments`. Return scores as floats, dumps as JSON, or `CALL_FAILED`."""
        try:
            result = getattr(self._instance, method_name)(*arguments)
        except Exception as error:
            frame, line_number = list(traceback.walk_tb(error.__traceback__))[-1]
            location = f"{Path(frame.f_code.co_filename).name}:{line_number}"
            return self._report_failure(
                method_name, f"raised {type(error).__name__} in {method_name}, at {location}", error
            )
        if method_name not in _RESULT_CONVERTERS:
            return result
        try:
            return _RESULT_CONVERTERS[method_name](result)
        except Exception as error:
            return self._report_failure(method_name, f"returned a malformed value from {method_name}", error)

    def _report_failure(self, method_name: str, description: str, error: Exception) -> Any:
        summary = f"the model {self._model_name} {description}"
        if not self.error_handler:
            raise PluginError(f"{summary}: {error}") from error
        # The handler does not get the exception's message, which may contain a user's data.
        self.error_handler(self._model_name, method_name, summary)
        return CALL_FAILED
