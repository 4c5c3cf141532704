"""The error boundary around the decoding and validation of one record."""

import logging
import time
import traceback
from pathlib import Path

from .messages import InvalidRecordError

_LOG_INTERVAL_SECONDS = 60.0
_LOGGED_FRAME_COUNT = 12
_next_log_times: dict[str, float] = {}  # keyed by exception type and source line, so the code bounds its size
logger = logging.getLogger(__name__)


def convert_to_rejection(error: BaseException) -> InvalidRecordError:
    """Return the rejection for `error`, which one record caused. The caller counts it by its reason.

    An unexpected exception gets the reason `internal_error`, and is logged at most once a minute per source line.
    Its message is omitted, because it may quote personal data. `MemoryError` is re-raised: it depends on the host,
    so a replay of the same record could give another result.
    """
    if isinstance(error, InvalidRecordError):
        return error.with_traceback(None)
    if isinstance(error, MemoryError):
        raise error
    frames = traceback.extract_tb(error.__traceback__, -_LOGGED_FRAME_COUNT)
    summary = f"unexpected {type(error).__name__} at {Path(frames[-1].filename).name}:{frames[-1].lineno}"
    now = time.monotonic()
    if now >= _next_log_times.get(summary, now):
        _next_log_times[summary] = now + _LOG_INTERVAL_SECONDS
        logger.error("rejected a record: %s\n%s", summary, "".join(frames.format()).rstrip())
    return InvalidRecordError("internal_error", summary)
