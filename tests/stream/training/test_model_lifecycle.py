"""Training, promoting, rolling back and serving versions of a neural model."""

import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from nextapp.stream.engine import Engine, MessageBatch
from nextapp.stream.serving.training_service import TrainingService
from nextapp.stream.settings import EngineSettings, TrainingSettings
from nextapp.stream.training.trainer import Trainer
from nextapp.stream.training.version_store import VersionStore
from nextapp.stream.wire.messages import Message
from support.commands import generate_events, require_dependencies, write_messages
from support.engines import process_messages

SMALL_MODEL_FLAGS = ("--set", "gru4rec.units=16")


@pytest.fixture
def require_torch():
    require_dependencies(modules=["torch"])


def test_evaluate_does_not_train_on_future_events(require_torch, run_cli):
    def evaluate_events(name, events):
        log_path = write_messages(f"{name}.jsonl", events)
        flags = ("--neural", "--repeats", "keep", "--ranks", f"{name}.parquet", "--json", *SMALL_MODEL_FLAGS)
        summary = run_cli("evaluate", log_path, *flags).json_output
        return summary, pl.read_parquet(f"{name}.parquet")

    events = generate_events(6000)
    modified_suffix = [
        Message("event", event.user, event.ts, unrelated_event.item)
        for event, unrelated_event in zip(events[4700:], generate_events(6000, seed=1), strict=False)
    ]
    _, original_ranks = evaluate_events("original", events)
    summary, modified_ranks = evaluate_events("modified", events[:4700] + modified_suffix)
    assert original_ranks[:4690].equals(modified_ranks[:4690])
    assert original_ranks["gru4rec"][:1990].is_null().all()
    assert original_ranks["gru4rec"][2100:].is_not_null().mean() > 0.7
    assert [version["after"] for version in summary["versions"]] == [2000, 4000, 6000]


def test_versions_are_promoted_rejected_rolled_back_and_served(require_torch, run_cli):
    events = generate_events(9000)

    def train_and_list_statuses(event_count, *flags):
        log_path = write_messages("log.jsonl", events[:event_count])
        assert run_cli("train", log_path, *SMALL_MODEL_FLAGS, *flags).exit_code == 0
        return [version["status"] for version in run_cli("versions", "list", "--json").json_output["versions"]]

    # A candidate is promoted only if it outperforms the live version.
    assert train_and_list_statuses(500) == ["live"]
    assert train_and_list_statuses(3000, "--set", "gru4rec.rate=100") == ["live", "refused"]
    assert train_and_list_statuses(5000) == ["replaced", "refused", "live"]

    # A rollback pauses promotion until `versions resume`.
    assert run_cli("versions", "rollback").exit_code == 0
    assert train_and_list_statuses(7000) == ["live", "refused", "replaced", "refused"]
    assert run_cli("versions", "resume").exit_code == 0
    assert train_and_list_statuses(9000)[-1] == "live"
    assert "no usable weights" in run_cli("versions", "rollback", "abc").error_line

    # With a missing or corrupt version, the engine keeps predicting in degraded mode.
    version_store = VersionStore("nextapp-state")
    valid_version, _, corrupt_version, *_ = (metadata.version for metadata in version_store.list_version_metadata())
    for suffix in ("weights", "weights.backup"):
        Path(f"nextapp-state/neural.versions/{corrupt_version}.{suffix}").write_bytes(b"PK damaged")
    engine = Engine(EngineSettings(), version_store.load_version)
    for version, is_degraded in [("missing", True), (valid_version, False), (corrupt_version, True)]:
        assert process_messages(engine, [Message("model", version=version), *events[:50]])[-1][1]
        assert engine.neural_status.is_degraded == is_degraded

    # `serve` marks degraded predictions, and does not import torch.
    messages = [Message("model", version=valid_version), *events[:9], Message("model", version="missing"), events[9]]
    script = "import sys; from nextapp.stream.cli import main; main(sys.argv[1:]); sys.exit('torch' in sys.modules)"
    command = [sys.executable, "-c", script, "serve", "--input", write_messages("served.jsonl", messages)]
    result = subprocess.run(command, capture_output=True, check=True)
    assert [b'"degraded":true' in line for line in result.stdout.splitlines()] == [False] * 9 + [True]


def test_running_trainer_respects_a_rollback_on_s3(require_torch, s3_url, run_cli):
    trainer = Trainer(EngineSettings(options={"gru4rec": {"units": 16}}), TrainingSettings())
    announced_versions = []
    service = TrainingService(trainer, VersionStore(s3_url), announced_versions.append, threading.Event())
    events = generate_events(6000)

    def run_round(start, end):
        trainer.observe_batch(MessageBatch.from_messages(events[start:end]), np.arange(float(start), end))
        return service.run_training_round()[0]

    first = run_round(0, 500)
    second = run_round(500, 3000)
    assert run_cli("versions", "rollback", "--state", s3_url).exit_code == 0
    third = run_round(3000, 6000)
    assert third.score > third.rival_score
    assert announced_versions == [first.version, second.version, first.version]
    assert VersionStore(s3_url).get_live_versions() == {"gru4rec": first.version}


@pytest.mark.parametrize(
    "command", [("evaluate", "log.jsonl", "--neural"), ("demo", "--neural"), ("train", "log.jsonl")]
)
def test_missing_torch_error_names_the_extra(command, run_cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    write_messages("log.jsonl", generate_events(10))
    assert "[neural]" in run_cli(*command).error_line
