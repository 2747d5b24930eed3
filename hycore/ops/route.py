"""Expert selection, alone or fused with the gate product before it and the dispatch after it."""

from typing import Any

import torch
from torch import Tensor

from hycore import reference
from hycore.ops.dispatch import empty_plan
from hycore.ops.library import register
from hycore.reference import Plan
from hycore.reference.route import Scoring


def grouped_topk(
    logits: Tensor,
    top_k: int,
    bias: Tensor | None = None,
    num_groups: int = 1,
    topk_groups: int = 1,
    scoring: Scoring = "sigmoid",
    renormalize: bool = True,
    scale: float = 1.0,
    padding_mask: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Choose each token's `top_k` experts.

    Args:
        logits: [T, E], with E up to 1,024 and `top_k` up to 32.
        bias: FP32 [E] or [1, E]. Experts are ranked by score plus bias; the weights leave it out.
        num_groups, topk_groups: only experts of the best `topk_groups` groups can be chosen. Groups rank
            by the sum of their best two experts with a bias, and by their best one without.
        renormalize: make each token's weights add up to 1, before they are multiplied by `scale`.
        padding_mask: bool [T]. A token that is marked gets weights 0 and ids -1.

    Returns:
        FP32 weights and int32 ids [T, top_k], best first. Ties go to the lower id and NaN ranks as -inf,
        so a token's ids are distinct and in range whatever its logits.
    """
    return _route(
        logits, None, top_k, bias, num_groups, topk_groups, scoring, renormalize, scale, padding_mask
    )


def route(
    x: Tensor,
    gate_weight: Tensor,
    top_k: int,
    bias: Tensor | None = None,
    num_groups: int = 1,
    topk_groups: int = 1,
    scoring: Scoring = "sigmoid",
    renormalize: bool = True,
    scale: float = 1.0,
    padding_mask: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`grouped_topk` of `x @ gate_weight.T`, whose logits are never rounded below FP32.

    `x` is [T, K]. `gate_weight` is [E, K], in FP32, BF16 or the dtype of `x`.
    """
    return _route(
        x, gate_weight, top_k, bias, num_groups, topk_groups, scoring, renormalize, scale, padding_mask
    )


def grouped_topk_dispatch(
    logits: Tensor, top_k: int, *args: Any, **kwargs: Any
) -> tuple[Tensor, Tensor, Plan]:
    """`grouped_topk` and `dispatch` in one call. Takes the options of `route_dispatch`."""
    return route_dispatch(logits, None, top_k, *args, **kwargs)


def route_dispatch(
    x: Tensor,
    gate_weight: Tensor | None,
    top_k: int,
    bias: Tensor | None = None,
    num_groups: int = 1,
    topk_groups: int = 1,
    scoring: Scoring = "sigmoid",
    renormalize: bool = True,
    scale: float = 1.0,
    padding_mask: Tensor | None = None,
    expert_map: Tensor | None = None,
    local_experts: int | None = None,
) -> tuple[Tensor, Tensor, Plan]:
    """`route` and `dispatch` in one call: returns weights, ids and the plan.

    With an `expert_map` the ids stay global, and the plan covers `local_experts` experts. With no
    `gate_weight`, `x` holds the logits.
    """
    weights, ids, order, offsets, inverse = _route_dispatch(
        x, gate_weight, top_k, bias, num_groups, topk_groups, scoring, renormalize, scale, padding_mask,
        expert_map, local_experts,
    )  # fmt: skip
    return weights, ids, Plan(order, offsets, inverse)


def _portable(x: Tensor, gate_weight: Tensor | None, *options: Any) -> tuple[Tensor, Tensor]:
    if gate_weight is None:
        return reference.grouped_topk(x, *options)
    return reference.route(x, gate_weight, *options)


def _fake(x: Tensor, gate_weight: Tensor | None, top_k: int, *options: Any) -> tuple[Tensor, Tensor]:
    shape = x.shape[0], top_k
    return x.new_empty(shape, dtype=torch.float32), x.new_empty(shape, dtype=torch.int32)


def _planned_experts(x: Tensor, gate_weight: Tensor | None, local_experts: int | None) -> int:
    if local_experts is not None:
        return local_experts
    return x.shape[1] if gate_weight is None else gate_weight.shape[0]


def _portable_dispatch(x: Tensor, gate_weight: Tensor | None, *args: Any) -> tuple[Tensor, ...]:
    *options, expert_map, local_experts = args
    weights, ids = _portable(x, gate_weight, *options)
    return weights, ids, *reference.dispatch(ids, _planned_experts(x, gate_weight, local_experts), expert_map)


def _fake_dispatch(x: Tensor, gate_weight: Tensor | None, *args: Any) -> tuple[Tensor, ...]:
    weights, ids = _fake(x, gate_weight, *args)
    return weights, ids, *empty_plan(ids, _planned_experts(x, gate_weight, args[-1]))


_route = register("route", _portable, _fake)
_route_dispatch = register("route_dispatch", _portable_dispatch, _fake_dispatch)
