"""SwiGLU experts, from the gather to the weighted sum."""

from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import silu

from hycore.reference.combine import combine
from hycore.reference.dispatch import Plan, dispatch, local_experts
from hycore.reference.numerics import FP8, FP8_BLOCK, dynamic_scale, quantize, spread_scale, widen


def fused_experts(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    weights: Tensor,
    ids: Tensor,
    gate_up_scale: Tensor | None = None,
    down_scale: Tensor | None = None,
    expert_map: Tensor | None = None,
    input_scale: Tensor | None = None,
    hidden_scale: Tensor | None = None,
    shared_experts: int = 0,
) -> Tensor:
    experts = len(gate_up)
    plan, weights = plan_experts(weights, ids, experts, expert_map, shared_experts)
    tokens, rows = plan.tokens, x.new_empty(len(plan.order), x.shape[1])
    for e, (start, stop) in enumerate(pairwise(plan.offsets.tolist())):
        if start == stop:
            continue
        scales = [None if scale is None else scale[e] for scale in (gate_up_scale, down_scale)]
        static = None if hidden_scale is None else hidden_scale.flatten().expand(experts)[e]
        gate, up = project(x[tokens[start:stop]], gate_up[e], scales[0], input_scale, parts=2).chunk(2, -1)
        hidden = silu(gate) * up
        hidden = hidden.to(x.dtype) if static is None else hidden  # a static scale rounds only once
        rows[start:stop] = project(hidden, down[e], scales[1], static)
    return combine(rows, weights, plan)


def plan_experts(
    weights: Tensor, ids: Tensor, experts: int, expert_map: Tensor | None, shared_experts: int
) -> tuple[Plan, Tensor]:
    """The plan and the weights of each token's picks, followed by the shared experts."""
    routed = experts - shared_experts
    ids = local_experts(ids, routed, expert_map)
    shared_ids = torch.arange(routed, experts, device=ids.device).expand(len(ids), -1)
    plan = dispatch(torch.cat([ids.masked_fill(ids == routed, -1), shared_ids], 1), experts)
    return plan, torch.cat([weights, weights.new_ones(shared_ids.shape)], 1)


def project(
    x: Tensor, weight: Tensor, scale: Tensor | None, input_scale: Tensor | None, parts: int = 1
) -> Tensor:
    """`x @ weight.T` in working precision. With an FP8 weight, `x` is rounded to FP8 too.

    `weight` is `parts` matrices, one above the other. `scale` has one value for all, for each part or for
    each row, or is 2-D with one for each 128 x 128 block of each part.
    """
    x = widen(x)
    if weight.dtype != FP8:
        return x @ weight.to(x.dtype).T
    assert scale is not None
    blocked = scale.dim() == 2 and len(scale) != len(weight)
    scale = spread_scale(scale, weight, parts)

    def rounded(group: Tensor) -> Tensor:
        step = dynamic_scale(group) if input_scale is None else input_scale
        return quantize(group, step).to(x.dtype) * step

    x = torch.cat([rounded(group) for group in x.split(FP8_BLOCK if blocked else weight.shape[1], -1)], -1)
    return x @ (weight.to(x.dtype) * scale).T
