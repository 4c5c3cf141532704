"""State resets and dropout in the torch networks, which ports of GRU4Rec commonly get wrong."""

from typing import NamedTuple

import pytest
from support.commands import require_dependencies

require_dependencies(modules=["torch"])

import torch
from nextapp.models.neural.networks import Network, SequenceBatch
from nextapp.models.registry import build_model

ITEM_ROW_COUNT = 9


def create_network(model_name, **options):
    torch.manual_seed(0)
    return Network(build_model(model_name, {"units": 20} | options), ITEM_ROW_COUNT).eval()


def run_network(network, items, session_starts, sequence_starts=None):
    """Return the outputs, as [time step, lane, unit], and the final states. Each argument has one list per lane."""
    item_rows = torch.tensor(items).T
    is_session_start = torch.tensor(session_starts).T.bool()
    if sequence_starts is None:
        is_sequence_start = torch.zeros_like(is_session_start)
    else:
        is_sequence_start = torch.tensor(sequence_starts).T.bool()
    batch = SequenceBatch(
        item_rows=item_rows,
        hours=torch.zeros_like(item_rows),
        gap_buckets=torch.zeros_like(item_rows),
        is_sequence_start=is_sequence_start,
        is_session_start=is_session_start,
    )
    initial_state = torch.zeros(len(items), network.spec.units)
    return network(batch, (initial_state, initial_state))


def run_single_session(network, items):
    """Return the outputs, as [time step, unit], for one session of `items`."""
    session_starts = [index == 0 for index in range(len(items))]
    outputs, _ = run_network(network, [items], [session_starts])
    return outputs[:, 0]


def test_session_start_resets_only_its_lane_before_its_first_item():
    network = create_network("gru4rec_thesis")
    outputs, _ = run_network(network, [[1, 2, 3, 4], [5, 6, 7, 8]], session_starts=[[1, 0, 1, 0], [1, 0, 0, 0]])
    assert torch.allclose(outputs[2:, 0], run_single_session(network, [3, 4]), atol=1e-6)
    assert torch.allclose(outputs[:2, 0], run_single_session(network, [1, 2]), atol=1e-6)
    assert torch.allclose(outputs[:, 1], run_single_session(network, [5, 6, 7, 8]), atol=1e-6)
    assert not torch.allclose(outputs[3, 1], run_single_session(network, [7, 8])[1], atol=1e-3)


def test_user_state_persists_across_sessions_but_not_across_users():
    network = create_network("hgru4rec_thesis")
    items = [[1, 2, 3, 4]]
    session_starts = [[1, 0, 1, 0]]
    isolated_outputs, _ = run_network(network, [[3, 4]], session_starts=[[1, 0]], sequence_starts=[[1, 0]])
    same_user_outputs, _ = run_network(network, items, session_starts, sequence_starts=[[1, 0, 0, 0]])
    new_user_outputs, _ = run_network(network, items, session_starts, sequence_starts=[[1, 0, 1, 0]])
    assert torch.allclose(new_user_outputs[2:], isolated_outputs, atol=1e-6)
    assert not torch.allclose(same_user_outputs[2:], isolated_outputs, atol=1e-3)


class DropoutResult(NamedTuple):
    evaluation_output: torch.Tensor
    training_output: torch.Tensor
    training_state: torch.Tensor


def run_with_dropout(**options):
    """Run one step in evaluation mode, checking that it is deterministic, and one in training mode."""
    network = create_network("gru4rec", units=400, **{"dropout": 0, "input_dropout": 0} | options)
    evaluation_output = run_single_session(network, [1])
    assert torch.equal(evaluation_output, run_single_session(network, [1]))
    training_output, (training_state, _) = run_network(network.train(), [[1]], session_starts=[[1]])
    return DropoutResult(evaluation_output.flatten(), training_output.flatten(), training_state.flatten())


def test_dropout_zeroes_and_rescales_training_output():
    result = run_with_dropout(dropout=0.5, carry_dropout=True)
    is_dropped = result.training_output == 0
    assert is_dropped.float().mean() == pytest.approx(0.5, abs=0.1)
    assert torch.allclose(result.training_output[~is_dropped], 2 * result.evaluation_output[~is_dropped])


def test_carry_dropout_applies_dropout_to_recurrent_state():
    result = run_with_dropout(dropout=0.5, carry_dropout=True)
    assert torch.equal(result.training_state, result.training_output)


def test_recurrent_state_has_no_dropout_by_default():
    result = run_with_dropout(dropout=0.5)
    assert torch.equal(result.training_state, result.evaluation_output)


def test_input_dropout_applies_to_embedding_and_not_to_output():
    result = run_with_dropout(input_dropout=0.5)
    assert (result.training_output != 0).all()
    assert not torch.allclose(result.training_output, result.evaluation_output)
