"""The stable sort of picks by expert."""

import torch
from torch import Tensor

from hycore import reference
from hycore.ops.library import register
from hycore.reference import Plan


def dispatch(ids: Tensor, num_experts: int, expert_map: Tensor | None = None) -> Plan:
    """Put the picks in expert order, keeping the order of tokens within each expert.

    Args:
        ids: int32 or int64 [T, k]. Ids may repeat. One that names no expert, such as -1, is skipped.
        num_experts: how many experts the plan covers, up to 1,024. With a map, those of this rank.
        expert_map: int32 or int64 [global experts]: each id's local expert, or -1 to skip it.
    """
    return Plan(*_op(ids, num_experts, expert_map))


def empty_plan(ids: Tensor, num_experts: int) -> Plan:
    shapes = (ids.numel(),), (num_experts + 1,), ids.shape
    return Plan(*(ids.new_empty(shape, dtype=torch.int32) for shape in shapes))


_op = register(
    "dispatch",
    portable=lambda *args: tuple(reference.dispatch(*args)),
    fake=lambda ids, num_experts, expert_map: tuple(empty_plan(ids, num_experts)),
)
