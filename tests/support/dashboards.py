"""Access to the Grafana dashboards in deploy/."""

import json

from .commands import REPOSITORY_ROOT


def read_dashboard_queries():
    """Return the PromQL query of every panel, with the Grafana variables replaced by values."""
    queries = []
    for path in sorted((REPOSITORY_ROOT / "deploy/grafana/dashboards").glob("*.json")):
        for panel in json.loads(path.read_text())["panels"]:
            for target in panel["targets"]:
                query = target["expr"].replace("$deployment", ".*").replace("$k", "5")
                queries.append(query.replace("$__rate_interval", "1m"))
    return queries
