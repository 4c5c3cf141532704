"""The compiled inference kernels, against the torch network whose weights they load."""

from typing import Any, NamedTuple

import numpy as np
import pytest
from support.commands import generate_events, require_dependencies
from support.engines import create_engine, get_last_scores, get_rankings, process_messages

require_dependencies(modules=["torch"])

import torch
from nextapp.models.neural.inference import get_gap_bucket
from nextapp.models.neural.networks import Network, SequenceBatch
from nextapp.models.registry import build_model
from nextapp.stream.engine import MessageBatch
from nextapp.stream.settings import EngineSettings
from nextapp.stream.training.job import train_version

UNIT_COUNT = 20
SESSION_GAP_SECONDS = 300


class TrainedModel(NamedTuple):
    name: str
    version: Any
    user_events: list
    expected_scores: list  # For each of `user_events`, torch's probabilities by item.


def compute_torch_scores(model, version, events):
    """Return the probabilities by item after each of `events`, which are those of one user."""
    row_indices = np.arange(len(version.items) + 1)  # Row 0 is for unknown items.
    network = Network(model, len(row_indices)).eval()
    weights = {path.removeprefix("parameters/"): array for path, array in version.arrays.items()}
    network.load_previous_weights(weights, row_indices, row_indices)

    rows_by_item = {item: row_index for row_index, item in enumerate(version.items, start=1)}
    gaps_seconds = np.diff([event.ts for event in events], prepend=0)
    columns = {
        "item_rows": [rows_by_item.get(event.item, 0) for event in events],
        "hours": [int(event.ts + event.utc_offset) // 3600 % 24 for event in events],
        "gap_buckets": [0, *get_gap_bucket(gaps_seconds[1:]).astype(int)],
        "is_sequence_start": np.arange(len(events)) == 0,
        "is_session_start": gaps_seconds > SESSION_GAP_SECONDS,
    }
    batch = SequenceBatch(**{name: torch.tensor(column)[:, None] for name, column in columns.items()})
    initial_state = torch.zeros(1, UNIT_COUNT)
    outputs, _ = network(batch, (initial_state, initial_state))
    probabilities = torch.softmax(network.compute_scores(outputs[:, 0])[:, 1:], 1)
    return [dict(zip(version.items, row, strict=True)) for row in probabilities.tolist()]


@pytest.fixture(scope="module", params=["gru4rec", "hgru4rec", "gru4rec_thesis", "hgru4rec_thesis"])
def trained_model(request):
    model_name = request.param
    model = build_model(model_name, {"units": UNIT_COUNT, "epochs": 1})
    events = generate_events(600)
    version = train_version(model_name, model, MessageBatch.from_messages(events), EngineSettings())
    user_events = [event for event in events if event.user == events[0].user][:60]
    user_events[5].item = "unknown to the network"
    return TrainedModel(model_name, version, user_events, compute_torch_scores(model, version, user_events))


def test_scores_match_torch(trained_model):
    engine = create_engine(trained_model.name, repeats="keep")
    engine.load_weights(trained_model.version)
    results = process_messages(engine, trained_model.user_events)
    for (_, prediction), expected in zip(results, trained_model.expected_scores, strict=True):
        assert dict(prediction) == pytest.approx({item: expected[item] for item, _ in prediction}, rel=2e-3)
        _, lowest_score = prediction[-1]
        assert lowest_score == pytest.approx(sorted(expected.values())[-20], rel=2e-3)


def test_user_state_is_rebuilt_from_history_when_weights_load_late(trained_model):
    engine = create_engine(trained_model.name, repeats="keep")
    assert get_rankings(engine, trained_model.user_events[:20])[-1] == []

    engine.load_weights(trained_model.version)
    scores = get_last_scores(engine, [trained_model.user_events[20]])
    expected = trained_model.expected_scores[20]
    assert scores
    assert scores == pytest.approx({item: expected[item] for item in scores}, rel=2e-3)
