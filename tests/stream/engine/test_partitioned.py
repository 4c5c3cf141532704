"""Several partitions in one process."""

import pytest
from nextapp.stream import evaluate
from nextapp.stream.engine import partitioned
from support.commands import generate_events, write_messages
from support.engines import make_forget

pytestmark = pytest.mark.bounds_checked


def test_predictions_do_not_depend_on_the_cpu_count(monkeypatch):
    log_path = write_messages("log.jsonl", [*generate_events(5000, user_count=30), make_forget("simulated-01")])

    def evaluate_targets(cpu_count):
        monkeypatch.setattr(partitioned, "get_cpu_count", lambda: cpu_count)
        return evaluate(log_path, partitions=4, targets=True)[1]

    assert evaluate_targets(cpu_count=1).equals(evaluate_targets(cpu_count=4))
