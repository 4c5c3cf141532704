"""An engine with a monitor and a dashboard server, all in the test process."""

import contextlib
from typing import NamedTuple

from nextapp.stream.engine import Engine, MessageBatch
from nextapp.stream.monitoring.monitor import WorkerMonitor
from nextapp.stream.monitoring.user_activity import UserActivityTracker
from nextapp.stream.serving.app import run_worker_http_server
from nextapp.stream.serving.batch_processor import BatchProcessor
from nextapp.stream.settings import EngineSettings


class MonitoredEngine:
    """An engine that is registered with a monitor as partition 0. `track_users` enables the activity tracker."""

    def __init__(self, track_users=True):
        self.engine = Engine(EngineSettings())
        self.monitor = WorkerMonitor(self.engine)
        self.processor = BatchProcessor(self.engine, 0, self.monitor)
        self.monitor.activity_tracker = UserActivityTracker() if track_users else None

    def process_messages(self, messages):
        """Process `messages` as one batch."""
        self.processor.process_batch(MessageBatch.from_messages(messages), range(len(messages)))


class DashboardServer(NamedTuple):
    """The base `url` of a running dashboard, and the `worker` that it displays."""

    url: str
    worker: MonitoredEngine


@contextlib.contextmanager
def run_dashboard_server(token="", track_users=True):
    """Yield a `DashboardServer` on a free loopback port. If `token` is not empty, user data requires it."""
    worker = MonitoredEngine(track_users)
    worker.monitor.is_ready = True
    worker.processor.status.is_serving = True
    with run_worker_http_server(worker.monitor, worker.engine.settings, "0", token, allow_port_fallback=False) as (
        url,
        _,
    ):
        yield DashboardServer(url, worker)
