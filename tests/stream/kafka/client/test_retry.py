"""The retry loop that all Kafka code shares."""

from unittest import mock

import pytest
from nextapp.stream.kafka.client import retry
from nextapp.stream.kafka.client.retry import call_with_retries


class FakeClock:
    now = 0.0

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds


@pytest.fixture
def clock(monkeypatch):
    clock = FakeClock()
    monkeypatch.setattr(retry, "time", clock)
    return clock


def is_connection_error(error):
    return isinstance(error, ConnectionError)


def test_returns_first_result_after_backing_off(clock):
    operation = mock.Mock(side_effect=[ConnectionError(), ConnectionError(), "result"])
    assert call_with_retries(operation, should_retry=is_connection_error, backoff_seconds=2) == "result"
    assert clock.now == 4


def test_non_retriable_error_is_raised_immediately(clock):
    with pytest.raises(ValueError, match="fatal"):
        call_with_retries(
            mock.Mock(side_effect=ValueError("fatal")), should_retry=is_connection_error, backoff_seconds=1
        )
    assert clock.now == 0


def test_timeout_starts_at_first_failure(clock):
    def fail_slowly_once():
        clock.now = max(clock.now, 100)
        raise ConnectionError

    with pytest.raises(ConnectionError):
        call_with_retries(fail_slowly_once, should_retry=is_connection_error, backoff_seconds=1, timeout_seconds=3)
    assert clock.now == 103
