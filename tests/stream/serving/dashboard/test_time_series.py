"""`TimeSeriesSampler`, which provides the dashboard's chart data."""

from nextapp.stream.serving.dashboard.time_series import TimeSeriesSampler
from support.commands import generate_events
from support.dashboard_server import MonitoredEngine


def test_recent_metrics_are_constant_without_new_events():
    worker = MonitoredEngine(track_users=False)
    sampler = TimeSeriesSampler(worker.monitor)
    worker.process_messages(generate_events(300))
    for _ in range(300):
        sampler.record_sample()
    assert sampler.samples[-1]["recent"] == sampler.samples[0]["recent"] == sampler.cumulative_metrics
    assert sampler.cumulative_metrics["hr@5"][-1] > 0
