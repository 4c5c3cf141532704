"""The worker's metric table: its export to Prometheus, and the manual's table that is generated from it."""

import re

import pytest
from nextapp.stream.engine import Engine, MessageBatch
from nextapp.stream.monitoring import metric_docs, metric_table
from nextapp.stream.monitoring.monitor import WorkerMonitor
from nextapp.stream.serving.app import run_worker_http_server
from nextapp.stream.serving.batch_processor import BatchProcessor
from nextapp.stream.settings import EngineSettings
from support.commands import REPOSITORY_ROOT, generate_events
from support.engines import create_engine, make_event

from deploy.processes import fetch_url

METRICS_PAGE = (REPOSITORY_ROOT / "docs/metrics.md").read_text()


@pytest.fixture
def engine():
    return create_engine()


@pytest.fixture
def monitor(engine):
    return WorkerMonitor(engine)


def scrape_metrics(monitor, settings):
    with run_worker_http_server(monitor, settings, "0", "", allow_port_fallback=False) as (url, _):
        return fetch_url(f"{url}/metrics")


def test_generated_docs_table_is_current():
    assert metric_docs.replace_metric_table(METRICS_PAGE) == METRICS_PAGE, metric_docs.START_MARKER


def test_docs_generator_rejects_page_without_markers():
    with pytest.raises(ValueError, match="must contain"):
        metric_docs.replace_metric_table("# Metrics\n")


def test_every_exported_metric_is_documented(engine, monitor):
    monitor.register_partition(0, engine)
    metric_names = re.findall(r"^# TYPE (nextapp_\w+)", scrape_metrics(monitor, engine.settings), re.MULTILINE)
    assert "nextapp_predict_latency_seconds" in metric_names
    assert [name for name in metric_names if f"`{name}`" not in METRICS_PAGE] == []


def test_process_counters_exclude_replay(engine, monitor):
    events = generate_events(100)
    processor = BatchProcessor(engine, 0, monitor)
    processor.replay_batch(MessageBatch.from_messages(events[:70]), range(70))
    processor.process_batch(MessageBatch.from_messages(events[70:]), range(70, 100))
    exposition = scrape_metrics(monitor, engine.settings)
    assert sum(map(float, re.findall(r"^nextapp_messages_total\S+ (\S+)", exposition, re.MULTILINE))) == 30
    assert 'nextapp_engine_latency_seconds_count{deployment="main"} 30.0' in exposition


def test_readiness_reason_names_partitions_that_are_not_serving(engine, monitor):
    monitor.register_partition(1, engine).is_serving = True
    monitor.register_partition(2, engine)
    assert monitor.partitions.describe_startup() == "restoring partition 2"


def test_one_table_row_exports_and_documents_a_named_count(monkeypatch):
    definition = metric_table.MetricDefinition(
        "counter", "item_evictions", "Item evictions.", lambda counters: counters.named_counts["item_evictions"]
    )
    extended_table = [*metric_table.ENGINE_COUNTERS, definition]
    monkeypatch.setattr(metric_table, "ENGINE_COUNTERS", extended_table)
    monkeypatch.setattr(metric_docs, "ENGINE_COUNTERS", extended_table)
    engine = Engine(EngineSettings(models=("recent",), max_items=64))
    monitor = WorkerMonitor(engine)
    processor = BatchProcessor(engine, 0, monitor)
    for offsets in range(150), range(150, 300):
        events = [make_event(f"user-{offset % 10}", offset, f"item-{offset}") for offset in offsets]
        processor.process_batch(MessageBatch.from_messages(events), offsets)
    assert engine.item_eviction_count > 1
    expected_sample = f'nextapp_item_evictions_total{{deployment="main"}} {float(engine.item_eviction_count)}'
    assert expected_sample in scrape_metrics(monitor, engine.settings)
    assert "`nextapp_item_evictions_total`" in metric_docs.render_metric_table()
