"""The background probe that records the time of the latest broker response."""

import threading

from kafka.errors import KafkaTimeoutError
from nextapp.stream.kafka.client import health

from deploy.processes import wait_until


def test_probe_records_no_contact_during_an_outage_and_resumes_after_it(monkeypatch):
    monkeypatch.setattr(health, "_PROBE_INTERVAL_SECONDS", 0.01)
    outage_event = threading.Event()
    stop_event = threading.Event()
    contact_timestamps = []
    contact_counts_at_failure = []

    def send_request():
        if outage_event.is_set():
            contact_counts_at_failure.append(len(contact_timestamps))
            raise KafkaTimeoutError

    health.start_broker_probe(send_request, contact_timestamps.append, stop_event)
    try:
        wait_until(lambda: len(contact_timestamps) > 2, "successful probes", 10)
        outage_event.set()
        wait_until(lambda: len(contact_counts_at_failure) > 2, "failed probes", 10)
        assert set(contact_counts_at_failure) == {len(contact_timestamps)}
        outage_event.clear()
        wait_until(lambda: len(contact_timestamps) > contact_counts_at_failure[-1], "a probe after the outage", 10)
    finally:
        stop_event.set()
