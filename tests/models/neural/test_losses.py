"""The loss functions against their formulas, including the errors that ports of GRU4Rec commonly have."""

import math

import pytest
from support.commands import require_dependencies

require_dependencies(modules=["torch"])

import torch
from nextapp.models.neural import losses

SCORES = [0.5, 2.0, -1.0, 0.3]
TARGET_INDEX = 1
TARGET_SCORE = SCORES[TARGET_INDEX]
NEGATIVE_SCORES = [score for index, score in enumerate(SCORES) if index != TARGET_INDEX]

SCORE_TENSOR = torch.tensor([SCORES])
TARGET_COLUMNS = torch.tensor([TARGET_INDEX])
NEGATIVE_MASK = torch.tensor([[True, False, True, True]])


def sigmoid(value):
    return 1 / (1 + math.exp(-value))


def compute_top1_term(score):
    return sigmoid(score - TARGET_SCORE) + sigmoid(score**2)


def compute_softmax_weighted_sum(compute_term):
    """Return the sum of `compute_term(score)` over the negatives, weighted by the softmax of their scores."""
    normalizer = sum(map(math.exp, NEGATIVE_SCORES))
    return sum(math.exp(score) / normalizer * compute_term(score) for score in NEGATIVE_SCORES)


def test_cross_entropy_matches_formula():
    expected = -math.log(math.exp(TARGET_SCORE) / sum(map(math.exp, SCORES)))
    assert losses.cross_entropy(SCORE_TENSOR, TARGET_COLUMNS, NEGATIVE_MASK).item() == pytest.approx(expected)


def test_cross_entropy_applies_softmax_only_once():
    confident_scores = torch.tensor([[0, 30.0, 0, 0]])  # With a second softmax, the loss would be at least 0.74.
    assert losses.cross_entropy(confident_scores, TARGET_COLUMNS, NEGATIVE_MASK).item() < 1e-6


def test_bpr_max_weights_only_negatives_inside_logarithm():
    ranking_probability = compute_softmax_weighted_sum(lambda score: sigmoid(TARGET_SCORE - score))
    penalty = compute_softmax_weighted_sum(lambda score: score**2)
    loss = losses.bpr_max(SCORE_TENSOR, TARGET_COLUMNS, NEGATIVE_MASK, 0.5)
    assert loss.item() == pytest.approx(-math.log(ranking_probability) + 0.5 * penalty)


def test_bpr_max_gradient_matches_finite_differences():
    scores = SCORE_TENSOR.double().requires_grad_()
    assert torch.autograd.gradcheck(lambda scores: losses.bpr_max(scores, TARGET_COLUMNS, NEGATIVE_MASK, 0.5), scores)


def test_top1_max_matches_formula():
    expected = compute_softmax_weighted_sum(compute_top1_term)
    assert losses.top1_max(SCORE_TENSOR, TARGET_COLUMNS, NEGATIVE_MASK).item() == pytest.approx(expected)


def test_top1_matches_formula():
    expected = (sum(map(compute_top1_term, SCORES)) - sigmoid(TARGET_SCORE**2)) / len(SCORES)
    assert losses.top1(SCORE_TENSOR, TARGET_COLUMNS, NEGATIVE_MASK).item() == pytest.approx(expected)
