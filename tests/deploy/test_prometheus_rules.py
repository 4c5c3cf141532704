"""Static checks of the Prometheus recording and alerting rules."""

import re
import subprocess

import yaml
from support.commands import REPOSITORY_ROOT, require_dependencies
from support.dashboards import read_dashboard_queries

from deploy.processes import PROMETHEUS_RULES_PATH

RULE_TESTS_PATH = PROMETHEUS_RULES_PATH.with_name("rules_test.yml")
RULES = [rule for group in yaml.safe_load(PROMETHEUS_RULES_PATH.read_text())["groups"] for rule in group["rules"]]
ALERT_EXPRESSIONS = [(rule["alert"], rule["expr"]) for rule in RULES if "alert" in rule]
RECORDED_EXPRESSIONS = {rule["record"]: rule["expr"] for rule in RULES if "record" in rule}


def find_metric_names(expression):
    """Return the nextapp metrics that `expression` reads, directly or through recording rules."""
    metric_names = set()
    for name in re.findall(r"[\w:]*nextapp_[\w:]+", expression):
        if name in RECORDED_EXPRESSIONS:
            metric_names |= find_metric_names(RECORDED_EXPRESSIONS[name])
        else:
            metric_names.add(name)
    return metric_names


def test_rules_pass_their_promtool_unit_tests():
    require_dependencies("promtool")
    subprocess.run(["promtool", "test", "rules", RULE_TESTS_PATH], check=True)


def test_every_alert_has_a_firing_and_a_non_firing_unit_test():
    rule_tests = yaml.safe_load(RULE_TESTS_PATH.read_text())["tests"]
    cases = [case for rule_test in rule_tests for case in rule_test.get("alert_rule_test", ())]
    tested_states = {(case["alertname"], "exp_alerts" in case) for case in cases}
    for alert_name, _ in ALERT_EXPRESSIONS:
        assert {(alert_name, True), (alert_name, False)} <= tested_states


def test_every_metric_of_an_alert_is_on_a_dashboard():
    dashboard_metric_names = find_metric_names(" ".join(read_dashboard_queries()))
    for alert_name, expression in ALERT_EXPRESSIONS:
        assert find_metric_names(expression) <= dashboard_metric_names, alert_name


def test_every_alert_is_documented():
    operations_manual = (REPOSITORY_ROOT / "docs/operations.md").read_text()
    for alert_name, _ in ALERT_EXPRESSIONS:
        assert f"| `{alert_name}` |" in operations_manual
