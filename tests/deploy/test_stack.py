"""The local stack of deploy/stack.py."""

import signal
import sys

from support.commands import REPOSITORY_ROOT, require_dependencies

from deploy.broker import is_listening
from deploy.processes import ManagedProcess, fetch_url


def test_stack_reports_metrics_and_releases_its_ports_on_interrupt(tmp_path, monkeypatch):
    require_dependencies("java", "mvn", "prometheus")
    monkeypatch.chdir(REPOSITORY_ROOT)
    with ManagedProcess([sys.executable, "-m", "deploy.stack"], tmp_path / "stack.log") as stack:
        stack.wait_until(lambda: "Ctrl-C" in stack.output, "it was ready")
        ports = [int(word.rpartition(":")[2]) for word in stack.output.split() if "127.0.0.1:" in word]
        query_url = f"http://127.0.0.1:{ports[-1]}/api/v1/query?query=model_k:nextapp_mrr:all_time"
        stack.wait_until(lambda: '"value"' in fetch_url(query_url), "Prometheus had samples")
        assert stack.stop(signal.SIGINT) == 0
    assert len(ports) == 4
    assert not any(map(is_listening, ports))
