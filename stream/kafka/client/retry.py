"""The retry loop that all Kafka code shares."""

import math
import time
from collections.abc import Callable


def call_with_retries[Result](
    operation: Callable[[], Result],
    *,
    should_retry: Callable[[Exception], bool],
    backoff_seconds: float,
    timeout_seconds: float = math.inf,
) -> Result:
    """Call `operation` until it returns, and return its result.

    Parameters
    ----------
    operation
        The call to attempt. It must be safe to repeat.
    should_retry
        Called with the error of each failed attempt. It may also prepare the next attempt, for example by refreshing
        metadata. If it returns False, the error is raised.
    backoff_seconds
        The delay between attempts.
    timeout_seconds
        The time after the first failure from which a further failure is raised. The first attempt does not count
        towards it, so an attempt that fails slowly is still retried.
    """
    deadline = None
    while True:
        try:
            return operation()
        except Exception as error:
            if deadline is None:
                deadline = time.monotonic() + timeout_seconds
            if not should_retry(error) or time.monotonic() >= deadline:
                raise
        time.sleep(backoff_seconds)
