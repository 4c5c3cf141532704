"""After start-up, /readyz keeps returning 200 during rebalances and topic changes."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

from support.commands import generate_events
from support.engines import make_event
from support.topics import get_json_or_error_status, run_worker_to_completion

from deploy.processes import fetch_url


@contextlib.contextmanager
def assert_always_ready(service):
    """Poll /readyz of `service` for the duration of the block, and assert that no request fails."""
    stop_event = threading.Event()

    def poll_readiness():
        while not stop_event.wait(0.002):
            fetch_url(f"{service.url}/readyz")  # Raises HTTPError for status 503.

    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(poll_readiness)
        try:
            yield
        finally:
            stop_event.set()
        assert future.exception() is None


def test_worker_stays_ready_while_it_takes_over_partitions(create_deployment):
    deployment = create_deployment(4)
    deployment.send_messages([])
    survivor = deployment.start_worker().wait_until_ready()
    with assert_always_ready(survivor):
        peer = deployment.start_worker()
        deployment.wait_for_rebalance(survivor, peer)
        deployment.send_messages(generate_events(3000))
        deployment.wait_until_consumed(survivor)
        peer.popen.kill()  # The peer writes no checkpoint, so the survivor must replay its partitions.
        deployment.send_messages(generate_events(100))
        deployment.wait_for_rebalance(survivor)
        deployment.wait_until_consumed(survivor)


def test_lookup_stays_ready_when_partitions_and_items_topic_are_added(create_deployment):
    deployment = create_deployment()
    run_worker_to_completion(deployment, [make_event("first", 0, "mail")])
    lookup = deployment.start_service("lookup").wait_until_ready()
    with assert_always_ready(lookup):
        deployment.cluster.ensure_partition_count(deployment.kafka_settings.predictions_topic, 2)
        deployment.cluster.ensure_topic(f"{deployment.kafka_settings.predictions_topic}-items", 1, is_compacted=True)
        deployment.send_raw_records(
            [(1, b"second", b'{"items": ["mail"], "scores": [1.0]}')], deployment.kafka_settings.predictions_topic
        )
        lookup.wait_until(
            lambda: get_json_or_error_status(f"{lookup.url}/users/second/next") != 404,
            "lookup had read the added partition",
        )
    assert get_json_or_error_status(f"{lookup.url}/users/first/next")["user"] == "first"
