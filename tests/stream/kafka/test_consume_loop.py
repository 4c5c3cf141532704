"""The restart rules of the shared consume loop."""

import threading
from unittest import mock

import pytest
from kafka import errors
from nextapp.stream.kafka import consume_loop
from nextapp.stream.kafka.client.cluster import TopicInfo
from nextapp.stream.kafka.client.protocols import OffsetOutOfRangeError

TOPIC = TopicInfo("events", "id", 2)


class EndOfTestError(Exception):
    """Ends the loop, which has no handler for it."""


@pytest.fixture
def cluster(monkeypatch):
    monkeypatch.setattr(consume_loop, "_RESTART_BACKOFF_SECONDS", 0)
    return mock.Mock()


@pytest.fixture
def handler():
    handler = mock.Mock()
    handler.resolve_topic.return_value = TOPIC
    handler.get_start_offsets.return_value = [3, 5]
    return handler


def run_until_end_of_test(cluster, handler):
    with pytest.raises(EndOfTestError):
        consume_loop.run_consume_loop(cluster, TOPIC.name, handler, threading.Event())


def test_partitions_start_at_handler_offsets(cluster, handler):
    handler.process_poll.side_effect = [True, EndOfTestError]
    run_until_end_of_test(cluster, handler)
    assert cluster.create_consumer.return_value.start_partition.mock_calls == [mock.call(0, 3), mock.call(1, 5)]


def test_missing_topic_gets_no_consumer(cluster, handler):
    handler.resolve_topic.side_effect = [None, None, EndOfTestError]
    run_until_end_of_test(cluster, handler)
    cluster.create_consumer.assert_not_called()


def test_restart_closes_and_replaces_consumer(cluster, handler):
    handler.process_poll.side_effect = [False, EndOfTestError]
    run_until_end_of_test(cluster, handler)
    assert cluster.create_consumer.call_count == cluster.create_consumer.return_value.close.call_count == 2


@pytest.mark.parametrize("error", [OffsetOutOfRangeError("deleted"), errors.KafkaConnectionError()])
def test_recoverable_error_is_passed_to_handler_before_restart(cluster, handler, error):
    handler.process_poll.side_effect = [error, EndOfTestError]
    run_until_end_of_test(cluster, handler)
    handler.handle_error.assert_called_once_with(error)


def test_stop_event_ends_loop(cluster, handler):
    stop_event = threading.Event()
    handler.process_poll.side_effect = lambda *_: stop_event.set() or True
    consume_loop.run_consume_loop(cluster, TOPIC.name, handler, stop_event)
    handler.process_poll.assert_called_once()
