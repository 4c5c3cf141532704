"""Metrics, alerts and dashboards, with a Prometheus server that scrapes running workers."""

import functools
import math
import re
import signal
import subprocess
from pathlib import Path

import pytest
from nextapp.stream.engine import Engine
from nextapp.stream.settings import EngineSettings
from nextapp.stream.training.version_store import VersionStore
from support.commands import REPOSITORY_ROOT, generate_events, require_dependencies, write_messages
from support.dashboards import read_dashboard_queries
from support.engines import make_event, make_forget
from support.faults import FaultInjectionRun, suspend_processes

from deploy.processes import PROMETHEUS_RULES_PATH, PrometheusProcess, fetch_url, wait_until

CONTACT_METRIC = "nextapp_kafka_contact_timestamp_seconds"

# `forget("u")` raises until the file `allow_forget` exists.
FAILING_PLUGIN_SOURCE = """
import os

class FailingModel:
    learn = scores = dump = load = lambda *_: {}

    def forget(self, user):
        if user == "u":
            os.stat("allow_forget")
"""


def get_firing_alerts(prometheus):
    """Return the names of the firing alerts, except the one that depends on the free disk space of the host."""
    alert_names = {labels["alertname"] for labels, _ in prometheus.run_query('ALERTS{alertstate="firing"}')}
    return alert_names - {"NextappDiskFilling"}


def query_sum(prometheus, expression):
    return sum(value for _, value in prometheus.run_query(expression))


def assert_metrics_are_valid_and_documented(service):
    exposition = fetch_url(f"{service.url}/metrics")
    subprocess.run(["promtool", "check", "metrics"], input=exposition.encode(), check=True)
    metric_names = [line.split()[2] for line in exposition.splitlines() if line.startswith("# TYPE nextapp_")]
    documentation = (REPOSITORY_ROOT / "docs/metrics.md").read_text()
    assert [name for name in metric_names if name not in documentation] == []


def test_kafka_alert_fires_during_an_outage_but_not_on_an_idle_topic(create_deployment, broker, tmp_path):
    require_dependencies("prometheus")
    rules_path = tmp_path / "rules.yml"
    immediate_rules = re.sub(r"for: \w+", "for: 0s", PROMETHEUS_RULES_PATH.read_text())
    rules_path.write_text(immediate_rules.replace("seconds > 120", "seconds > 5"))
    deployment = create_deployment(2)
    worker = deployment.start_worker()
    deployment.wait_for_rebalance(worker)
    idle_query = f"{CONTACT_METRIC} > {worker.get_metric(CONTACT_METRIC) + 5}"

    jobs = {"kubernetes-pods": [worker.port]}
    with PrometheusProcess(jobs, tmp_path, scrape_interval="250ms", rules_path=rules_path) as prometheus:
        wait_until(
            lambda: prometheus.run_query(idle_query) and not get_firing_alerts(prometheus),
            "an idle period without alerts",
        )
        with suspend_processes(broker.process):
            wait_until(lambda: get_firing_alerts(prometheus) == {"NextappKafkaUnreachable"}, "the alert to fire", 30)
        wait_until(lambda: not get_firing_alerts(prometheus), "the alert to resolve")


def test_erasure_is_pending_while_a_plugin_fails_to_forget(create_deployment):
    Path("failing_plugin.py").write_text(FAILING_PLUGIN_SOURCE)
    deployment = create_deployment()
    worker = deployment.start_worker("--models", "failing_plugin:FailingModel", "--snapshot-every", "1s")
    worker.wait_until_ready()
    deployment.send_messages([make_event("u", 0, "mail"), make_forget("u"), make_event("v", 1, "maps")])
    worker.wait_until(lambda: worker.get_metric("nextapp_snapshot_failures_total"), "a checkpoint failed")
    deployment.wait_until_consumed(worker)
    assert worker.get_metric("nextapp_erasure_pending_seconds") > 0
    assert worker.get_metric("nextapp_model_failures_total", method="forget") > 0

    Path("allow_forget").touch()
    worker.wait_until(lambda: worker.get_metric("nextapp_erasure_pending_seconds") == 0, "the erasure completed")
    assert worker.stop() == 0


def test_every_dashboard_query_has_data_and_every_metric_is_valid(create_deployment, broker, tmp_path):
    require_dependencies("prometheus", "promtool", modules=["torch"])
    deployment = create_deployment(4)

    def check_metrics(run):
        trainer = deployment.start_service(
            "train", "--state", deployment.state_url, "--train-after", 500, "--set", "gru4rec.units=16"
        ).wait_until_ready()
        source_topic = deployment.cluster.ensure_topic(f"source-{deployment.kafka_settings.group}", 1).name
        ingester = deployment.start_service("ingest", "--from", source_topic).wait_until_ready()
        jobs = {
            "nextapp-worker": [worker.port for worker in run.workers],
            "nextapp-trainer": [trainer.port],
            "nextapp-ingest": [ingester.port],
        }

        def has_data(query):
            fetch_url(f"{run.workers[0].url}/predict", body=b'{"user": "u"}')  # Some panels show request rates.
            return any(math.isfinite(value) for _, value in prometheus.run_query(query))

        with PrometheusProcess(jobs, tmp_path) as prometheus:
            for query in read_dashboard_queries():
                wait_until(functools.partial(has_data, query), query)
        for service in run.workers[0], trainer, ingester:
            assert_metrics_are_valid_and_documented(service)
        assert trainer.stop() == 0
        assert ingester.stop() == 0

    def create_engine():
        return Engine(EngineSettings(), VersionStore(deployment.state_url).load_version)

    report = FaultInjectionRun(deployment, broker, events_per_second=400).run(check_metrics, new_engine=create_engine)
    assert report.is_consistent


def test_aggregated_hit_ratio_is_correct_after_a_crash_and_a_rebalance(create_deployment, run_cli, tmp_path):
    require_dependencies("prometheus")
    deployment = create_deployment(4)
    events = generate_events(6000, user_count=30)
    first_worker = deployment.start_worker("--snapshot-every", "1000s")
    second_worker = deployment.start_worker("--snapshot-every", "1000s")
    deployment.wait_for_rebalance(first_worker, second_worker)

    def wait_for_offline_metrics(event_count):
        """Wait until Prometheus agrees with `evaluate` on the first `event_count` events, and return their HR@5."""
        deployment.wait_until_consumed(first_worker)
        log_path = write_messages("log.jsonl", events[:event_count])
        expected = run_cli("evaluate", log_path, "--partitions", 4, "--unshared", "--json").json_output
        hit_ratio = expected["models"]["blend"]["hr@5"]
        target_query = 'model:nextapp_targets:all_time{model="blend"}'
        ratio_query = 'model_k:nextapp_hit_ratio:all_time{model="blend", k="5"}'
        wait_until(lambda: query_sum(prometheus, target_query) == expected["targets"], "the target count")
        wait_until(lambda: query_sum(prometheus, ratio_query) == pytest.approx(hit_ratio), "the all-time hit ratio")
        return hit_ratio

    with PrometheusProcess({"nextapp-worker": [first_worker.port, second_worker.port]}, tmp_path) as prometheus:
        wait_until(lambda: query_sum(prometheus, "up") == 2, "the first scrapes")
        deployment.send_messages(events[:2000])
        wait_for_offline_metrics(2000)

        # No checkpoint exists, so the first worker replays the reassigned partitions. It must not count them twice.
        second_worker.stop(signal.SIGKILL)
        deployment.send_messages(events[2000:4000])
        wait_for_offline_metrics(4000)

        restarted_worker = deployment.start_worker(port=second_worker.port)
        deployment.wait_for_rebalance(first_worker, restarted_worker)
        scrape_query = f'count(nextapp_users{{instance=~".*:{restarted_worker.port}"}})'
        wait_until(lambda: query_sum(prometheus, scrape_query), "a scrape of the restarted worker")
        deployment.send_messages(events[4000:])
        expected_ratio = pytest.approx(wait_for_offline_metrics(6000), abs=0.01)
        recent_ratio_query = 'model_k:nextapp_hit_ratio:rate5m{model="blend", k="5"}'
        wait_until(lambda: query_sum(prometheus, recent_ratio_query) == expected_ratio, "the 5-minute hit ratio")
