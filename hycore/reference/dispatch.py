"""The stable sort of picks by expert."""

from typing import NamedTuple

import torch
from torch import Tensor


class Plan(NamedTuple):
    """Where each pick (one token's choice of one expert) stands in expert order. All int32."""

    order: Tensor
    """[T * k]: the pick `token * k + j` that each row holds. Skipped picks come last."""
    offsets: Tensor
    """[E + 1]: expert `e` owns rows `offsets[e]` to `offsets[e + 1]`."""
    inverse: Tensor
    """[T, k]: the row of each pick, or -1 if it was skipped."""

    @property
    def tokens(self) -> Tensor:
        """[T * k]: the token of each row, so that `x[plan.tokens]` is the experts' input."""
        return self.order // self.inverse.shape[1]


def dispatch(ids: Tensor, num_experts: int, expert_map: Tensor | None = None) -> Plan:
    experts = local_experts(ids, num_experts, expert_map).flatten()
    in_order, order = experts.sort(stable=True)
    offsets = torch.searchsorted(in_order, torch.arange(num_experts + 1, device=ids.device))
    rows = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=ids.device))
    inverse = rows.masked_fill(experts == num_experts, -1).view(ids.shape)
    return Plan(order.int(), offsets.int(), inverse.int())


def local_experts(ids: Tensor, num_experts: int, expert_map: Tensor | None) -> Tensor:
    """Each pick's local expert, or `num_experts` if it has none."""
    ids = ids.long()
    if expert_map is not None:
        known = (ids >= 0) & (ids < len(expert_map))
        ids = expert_map[ids.clamp(0, len(expert_map) - 1)].long().masked_fill(~known, -1)
    return ids.masked_fill((ids < 0) | (ids >= num_experts), num_experts)
