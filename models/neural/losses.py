"""The ranking losses of GRU4Rec.

Each takes raw `scores` of shape [target, column], the column of each target in `target_columns`, and a boolean
`negative_mask` of the columns that are negatives for each target. It applies any softmax itself, and returns the mean
over the targets. In the formulas, r_i is the target's score, r_j is a negative's, and s_j is the softmax over the
negatives.
"""

import torch
from torch import Tensor

_LOG_EPSILON = 1e-24
_MASKED_SCORE = -1e30


def _get_target_scores(scores: Tensor, target_columns: Tensor) -> Tensor:
    return scores.gather(1, target_columns[:, None])


def _compute_negative_softmax(scores: Tensor, negative_mask: Tensor) -> Tensor:
    return torch.softmax(scores.masked_fill(~negative_mask, _MASKED_SCORE), dim=1) * negative_mask


def _compute_top1_terms(scores: Tensor, target_columns: Tensor) -> Tensor:
    return torch.sigmoid(scores - _get_target_scores(scores, target_columns)) + torch.sigmoid(scores**2)


def cross_entropy(scores: Tensor, target_columns: Tensor, negative_mask: Tensor | None) -> Tensor:
    """Return -ln(exp(r_i) / (exp(r_i) + sum_j exp(r_j))). If `negative_mask` is None, j is every other column."""
    if negative_mask is not None:
        ignored_mask = (~negative_mask).scatter(1, target_columns[:, None], False)
        scores = scores.masked_fill(ignored_mask, _MASKED_SCORE)
    return torch.nn.functional.cross_entropy(scores, target_columns)


def bpr_max(scores: Tensor, target_columns: Tensor, negative_mask: Tensor, regularisation: float) -> Tensor:
    """Return -ln(sum_j s_j sigmoid(r_i - r_j)) + `regularisation` * sum_j s_j r_j ** 2."""
    weights = _compute_negative_softmax(scores, negative_mask)
    probabilities = (weights * torch.sigmoid(_get_target_scores(scores, target_columns) - scores)).sum(1)
    return (-torch.log(probabilities + _LOG_EPSILON) + regularisation * (weights * scores**2).sum(1)).mean()


def top1_max(scores: Tensor, target_columns: Tensor, negative_mask: Tensor) -> Tensor:
    """Return sum_j s_j (sigmoid(r_j - r_i) + sigmoid(r_j ** 2))."""
    weights = _compute_negative_softmax(scores, negative_mask)
    return (weights * _compute_top1_terms(scores, target_columns)).sum(1).mean()


def top1(scores: Tensor, target_columns: Tensor, negative_mask: Tensor) -> Tensor:
    """Return the mean of sigmoid(r_j - r_i) + sigmoid(r_j ** 2) over all columns. The target's adds only sigmoid(0)."""
    negative_sums = (_compute_top1_terms(scores, target_columns) * negative_mask).sum(1)
    return ((negative_sums + 0.5) / scores.shape[1]).mean()
