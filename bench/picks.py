"""Random routing, for the operators that come after the router."""

import torch
from torch import Tensor

from .case import Setting

HOT_EXPERTS = 8


def random_picks(setting: Setting, tokens: int) -> tuple[Tensor, Tensor]:
    """Weights and distinct ids [T, k]. Skewed routing aims half of all picks at 8 experts, new each time."""
    experts, top_k, device = setting.shape.experts, setting.shape.top_k, setting.device
    merit = torch.rand(tokens, experts, device=device)
    if setting.routing == "skewed":
        quota = (top_k + torch.arange(tokens, device=device) % 2) // 2  # an odd k rounds down and up in turn
        hot = merit[:, :HOT_EXPERTS]
        hot += torch.where(hot.argsort() < quota[:, None], 1, -1)
        merit = merit[:, torch.randperm(experts, device=device)]
    return setting.near_one(tokens, top_k) / top_k, merit.topk(top_k).indices.int()
