"""The dashboard exposes user activity only if it is enabled, only to local requests, and never after a forget."""

import json

import pytest
from nextapp.stream.engine import MessageBatch
from support.commands import generate_events
from support.dashboard_server import MonitoredEngine, run_dashboard_server
from support.engines import make_event, make_forget

from deploy.processes import fetch_url


@pytest.fixture
def server():
    with run_dashboard_server() as dashboard_server:
        dashboard_server.worker.process_messages(generate_events(150))
        yield dashboard_server


def fetch_displayed_user_id(url):
    return json.loads(fetch_url(f"{url}/live.json"))["people"]["user"]


def test_server_listens_on_loopback_and_exposes_no_user_id_without_tracking():
    with run_dashboard_server(track_users=False) as (url, worker):
        assert url.startswith("http://127.0.0.1:")
        worker.process_messages(generate_events(150))
        assert "simulated-" not in fetch_url(f"{url}/live.json") + fetch_url(f"{url}/metrics")


def test_request_with_a_non_local_host_header_gets_no_user_id(server):
    user_id = fetch_displayed_user_id(server.url)
    assert user_id not in fetch_url(f"{server.url}/live.json", {"Host": "elsewhere.example"})


def test_forget_erases_the_activity_of_a_user(server):
    user_id = fetch_displayed_user_id(server.url)
    server.worker.process_messages([make_forget(user_id)])
    assert user_id not in fetch_url(f"{server.url}/live.json")

    server.worker.process_messages([make_event(user_id, 0, "a"), make_event(user_id, 9, "b")])
    activity = json.loads(fetch_url(f"{server.url}/live.json?user={user_id}"))["people"]["person"]
    assert [row["item"] for row in activity["rows"]] == ["b", "a"]


def test_unregistering_a_partition_discards_its_activity():
    """The partition's next owner may process a forget that this tracker never observes."""
    worker = MonitoredEngine()
    worker.process_messages([make_event("u", 0, "a"), make_event("u", 1, "private")])
    worker.monitor.unregister_partition(0)
    worker.engine.learn_batch(MessageBatch.from_messages([make_forget("u"), make_event("u", 9, "new")]))
    activity = worker.monitor.activity_tracker.get_user_activity("u", "", [worker.engine])
    assert [row["item"] for row in activity["rows"]] == ["new"]
