"""Backpropagation in the ensemble's network."""

import numpy as np
import pytest
from nextapp.models.ensemble import mlp
from numba import njit

CANDIDATE_COUNT = 5
TARGET_SLOT = 2
STEP_SIZE = 0.004


@njit
def compute_loss_and_gradients(weights, user_offsets, activations):
    mlp.forward(weights, user_offsets, activations, CANDIDATE_COUNT)
    loss = -np.log(np.float64(activations.probabilities[TARGET_SLOT]))
    mlp.backward(weights, activations, CANDIDATE_COUNT, TARGET_SLOT)
    return loss, activations.gradients.copy()


def test_gradients_match_central_differences():
    weights = 2 * mlp.create_initial_weights(["a", "b", "c"], ["one", "x"], {"a": 1.0})
    user_offsets = np.zeros(16, np.float32)
    activations = mlp.create_activations(
        feature_count=3, shared_feature_count=3, context_feature_count=2, weight_count=len(weights)
    )
    activations.features[:, :CANDIDATE_COUNT] = np.random.default_rng(1).random((3, CANDIDATE_COUNT))
    activations.context[:] = [1, 0.7]

    _, gradients = compute_loss_and_gradients(weights, user_offsets, activations)
    numerical_gradients = []
    for perturbation in np.eye(len(weights), dtype=np.float32) * STEP_SIZE:
        upper_loss, _ = compute_loss_and_gradients(weights + perturbation, user_offsets, activations)
        lower_loss, _ = compute_loss_and_gradients(weights - perturbation, user_offsets, activations)
        numerical_gradients.append((upper_loss - lower_loss) / (2 * STEP_SIZE))

    assert np.abs(gradients).max() > 0.1
    assert gradients == pytest.approx(numerical_gradients, abs=0.01)
