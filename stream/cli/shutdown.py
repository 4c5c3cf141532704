"""Graceful shutdown on SIGINT and SIGTERM."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def handle_shutdown_signals() -> Iterator[threading.Event]:
    """Yield an event that SIGINT or SIGTERM sets. A second signal of the same type ends the process at once."""
    stop_event = threading.Event()

    def handle_signal(signal_number: int, _frame: Any) -> None:
        signal.signal(signal_number, signal.SIG_DFL)
        # The interrupted code may hold the event's lock, so setting it on this thread could deadlock.
        threading.Thread(target=stop_event.set).start()

    previous_handlers = {
        signal_number: signal.signal(signal_number, handle_signal) for signal_number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        yield stop_event
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)
