"""Replays messages at a multiple of real time."""

import math
import threading
import time
from collections.abc import Iterable, Iterator, Sequence

from ..wire.messages import Message

_BATCH_WINDOW_SECONDS = 0.002
"""Messages that are due within this interval are yielded together."""


def throttle_replay(
    batches: Iterable[Sequence[Message]], speed: float, max_wait_seconds: float, stop_event: threading.Event
) -> Iterator[Sequence[Message]]:
    """Yield the messages of `batches` at the pace of their timestamps, splitting batches where a delay is needed.

    Parameters
    ----------
    batches
        Messages in time order.
    speed
        Seconds of event time per second of real time. Infinity disables all delays.
    max_wait_seconds
        The maximum delay between two messages.
    stop_event
        Ends the replay when set, even during a delay.
    """
    due_time = time.monotonic()
    previous_timestamp = None
    for batch in batches:
        start_index = 0
        for index, message in enumerate(batch if speed < math.inf else ()):
            if message.ts:
                gap_seconds = max(message.ts - (previous_timestamp or message.ts), 0)
                due_time += min(gap_seconds / speed, max_wait_seconds)
                previous_timestamp = message.ts
            if due_time > time.monotonic() + _BATCH_WINDOW_SECONDS:
                if index > start_index:
                    yield batch[start_index:index]
                start_index = index
                if stop_event.wait(due_time - time.monotonic()):
                    return
        if stop_event.is_set():
            return
        yield batch[start_index:]
