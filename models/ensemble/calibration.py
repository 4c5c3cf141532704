"""Calibration of the ranker's softmax output into probabilities of the next item.

A multinomial logistic regression, trained on every event, predicts one of three outcomes: the next item is the best
candidate, another candidate, or not a candidate. It is trained separately from the ranker, so that it can correct for
the ranker's noise.
"""

import numpy as np

from ..core.jit import inline

OUTCOME_OTHER = 0  # The reference class, whose logit is always zero.
OUTCOME_BEST = 1
OUTCOME_NONE = 2
_OUTCOME_COUNT = 3

_LEARNING_RATE = 0.05
_MIN_ACCUMULATOR = 0.5
_ACCUMULATOR_DECAY = 0.9999
_MAX_LOGIT = 20.0


def create_calibration_weights(mode_count: int, context_feature_count: int) -> np.ndarray:
    """Return zeros indexed by `[model row, mode, weights or Adagrad accumulators, outcome, input]`.

    The inputs are the `context_feature_count` context features, followed by the log odds of the best candidate.
    """
    return np.zeros((1, mode_count, 2, _OUTCOME_COUNT, context_feature_count + 1), np.float32)


@inline
def compute_log_odds(probability: float) -> float:
    """Return the log odds of `probability`, smoothed to be finite at 0 and 1."""
    return np.log((probability + 0.01) / (1.01 - probability))


@inline
def compute_outcome_probabilities(
    weights: np.ndarray, context: np.ndarray, log_odds: float
) -> tuple[float, float, float]:
    """Return the probabilities of OUTCOME_OTHER, OUTCOME_BEST and OUTCOME_NONE.

    `context` has the context features, and `log_odds` is the ranker's for its best candidate. With all `weights`
    zero, the result follows the ranker and gives OUTCOME_NONE a low probability.
    """
    best_logit = log_odds * (1 + weights[OUTCOME_BEST, -1])
    none_logit = log_odds * weights[OUTCOME_NONE, -1] + max(log_odds, 0.0) - 1
    for index in range(len(context)):
        best_logit += weights[OUTCOME_BEST, index] * context[index]
        none_logit += weights[OUTCOME_NONE, index] * context[index]
    best_odds = np.exp(min(best_logit, _MAX_LOGIT))
    none_odds = np.exp(min(none_logit, _MAX_LOGIT))
    total = 1 + best_odds + none_odds
    return 1 / total, best_odds / total, none_odds / total


@inline
def update_calibration(calibration: np.ndarray, context: np.ndarray, log_odds: float, actual_outcome: int) -> None:
    """Apply one Adagrad step to `calibration`, for the example of `context`, `log_odds` and `actual_outcome`."""
    weights = calibration[0]
    accumulators = calibration[1]
    probabilities = compute_outcome_probabilities(weights, context, log_odds)
    for outcome in range(OUTCOME_BEST, OUTCOME_NONE + 1):
        error = np.float32(probabilities[outcome] - (outcome == actual_outcome))
        for index in range(len(context) + 1):
            gradient = error * (context[index] if index < len(context) else np.float32(log_odds))
            decayed = max(accumulators[outcome, index] * np.float32(_ACCUMULATOR_DECAY), np.float32(_MIN_ACCUMULATOR))
            accumulator = decayed + gradient * gradient
            accumulators[outcome, index] = accumulator
            weights[outcome, index] -= gradient * np.float32(_LEARNING_RATE) / np.sqrt(accumulator)
