"""The weighted sum of each token's expert outputs."""

import torch
from torch import Tensor

from hycore.reference.dispatch import Plan
from hycore.reference.numerics import widen


def combine(expert_rows: Tensor, weights: Tensor, plan: Plan) -> Tensor:
    return weighted_sum(expert_rows, weights, plan.inverse)


def weighted_sum(expert_rows: Tensor, weights: Tensor, inverse: Tensor) -> Tensor:
    total = widen(expert_rows.new_zeros(len(inverse), expert_rows.shape[1]))
    if len(expert_rows):
        for rows, weight in zip(inverse.T, weights.T, strict=True):
            term = widen(expert_rows[rows.clamp(0, len(expert_rows) - 1)]) * weight[:, None]
            total += torch.where(((rows >= 0) & (rows < len(expert_rows)))[:, None], term, 0)
    return total.to(expert_rows.dtype)
