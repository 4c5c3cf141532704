"""Sequence scheduling, the optimizer, and end-to-end training of the neural models."""

import random

import numpy as np
import pytest
from support.commands import require_dependencies
from support.engines import create_engine, get_rankings, make_event, make_query

require_dependencies(modules=["torch"])

import torch
from nextapp.models.neural import training
from nextapp.models.registry import build_model
from nextapp.stream.engine import MessageBatch
from nextapp.stream.settings import EngineSettings
from nextapp.stream.training import job

THESIS_OVERRIDES = {"rate": 0.1, "samples": 8, "lanes": 8, "epochs": 8, "activation": "tanh"}


def train_version(model_name, options, events, previous_version=None):
    model = build_model(model_name, options)
    return job.train_version(model_name, model, MessageBatch.from_messages(events), EngineSettings(), previous_version)


def score_version(version, events, validation_count):
    return job.score_version(version, MessageBatch.from_messages(events), validation_count, EngineSettings())


def test_sessions_are_scheduled_once_each_in_time_order():
    histories = training.Histories(
        item_rows=np.arange(12),
        timestamps=np.arange(12.0),
        local_timestamps=np.arange(12.0),
        is_user_start=np.arange(12) == 0,
        is_session_start=np.array([1, 0, 0, 1, 0, 1, 0, 0, 0, 1, 1, 0], bool),
    )
    model = build_model("gru4rec_thesis", {"lanes": 2})
    event_indices, is_start = training.schedule_sequences(histories, model, np.random.default_rng(0))
    # Event 9 is omitted, because a session of one event has no target.
    assert event_indices.T.tolist() == [[0, 1, 2, 10, 11, -1], [3, 4, 5, 6, 7, 8]]
    assert is_start.T[:, :5].astype(int).tolist() == [[1, 0, 0, 1, 0], [1, 0, 1, 0, 0]]


def test_adagrad_applies_classical_momentum_only_to_rows_with_gradient():
    weights = torch.zeros(2, 1, requires_grad=True)
    optimizer = training.Adagrad([weights], rate=0.1, momentum=0.5)
    for gradients in ([3.0, 1.0], [4.0, 0.0]):
        weights.grad = torch.tensor(gradients)[:, None]
        optimizer.step()
    assert weights.flatten().tolist() == pytest.approx([-0.1 + (-0.05 - 0.1 * 4 / 5), -0.1], abs=1e-5)


@pytest.mark.parametrize(
    ("model_name", "options"),
    [
        ("gru4rec", {"loss": "cross-entropy", "samples": 8}),
        ("gru4rec", {"loss": "bpr-max", "samples": 8}),
        ("gru4rec", {"loss": "top1-max", "samples": 8}),
        ("gru4rec", {"loss": "top1", "samples": 8}),
        ("gru4rec", {"embedding": "separate"}),
        ("hgru4rec", {}),
        ("gru4rec_thesis", THESIS_OVERRIDES),
        ("hgru4rec_thesis", THESIS_OVERRIDES),
    ],
)
def test_model_learns_deterministic_transitions(model_name, options):
    rng = random.Random(0)
    events = []
    for session_index in range(300):
        user_id = f"u{session_index % 20}"
        first_item = rng.randrange(30)
        events += [make_event(user_id, session_index * 1000 + index, (first_item + index) % 30) for index in range(6)]

    version = train_version(model_name, {"units": 32, "lanes": 8, "unroll": 4} | options, events[:1500])
    # One event in six starts a session and is unpredictable.
    assert score_version(version, events, validation_count=300) > 0.7


def generate_cyclic_events(item_prefix, start_seconds):
    return [make_event(f"u{index // 50}", start_seconds + index, f"{item_prefix} {index % 5}") for index in range(1000)]


def test_warm_start_preserves_weights_when_vocabulary_grows():
    first_version = train_version("gru4rec", {"units": 16, "epochs": 8, "lanes": 4}, generate_cyclic_events("old", 0))
    # The learning rate is negligible, so the second version can only predict what it has inherited.
    second_version = train_version(
        "gru4rec", {"units": 16, "rate": 1e-9}, generate_cyclic_events("new", 5000), previous_version=first_version
    )
    assert second_version.items[5:] == first_version.items

    engine = create_engine("gru4rec")
    engine.load_weights(second_version)
    query = make_query("v", 2, exclude=[f"new {index}" for index in range(5)])
    ranking = get_rankings(engine, [make_event("v", 0, "old 1"), make_event("v", 1, "old 2"), query])[-1]
    assert ranking[0] == "old 3"


def test_items_of_single_user_produce_empty_version():
    events = [make_event("alone", index, index % 5) for index in range(300)]
    version = train_version("gru4rec", {"units": 16}, events)
    assert version.items == []
    assert version.metadata.loss is None
    assert score_version(version, events, validation_count=50) == 0
