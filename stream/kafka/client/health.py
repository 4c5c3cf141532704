"""The broker health probe.

A poll returns no records both during an outage and on an idle topic, so only a request can tell the two apart.
"""

import contextlib
import threading
import time
from collections.abc import Callable

_PROBE_INTERVAL_SECONDS = 2.0


def start_broker_probe(
    send_request: Callable[[], object], on_response: Callable[[float], None], stop_event: threading.Event
) -> None:
    """Call `send_request` periodically until `stop_event` is set, and pass each success's time to `on_response`.

    The probe has a dedicated thread, because the other threads can be busy for minutes.
    """

    def run_probe_loop() -> None:
        while not stop_event.wait(_PROBE_INTERVAL_SECONDS):
            with contextlib.suppress(Exception):  # Every failure is reported by the timestamp becoming stale.
                send_request()
                on_response(time.time())

    on_response(time.time())  # The caller has a `KafkaCluster`, so a broker has already responded.
    threading.Thread(target=run_probe_loop, name="broker-probe", daemon=True).start()
