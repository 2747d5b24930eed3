"""SwiGLU experts, from the gather to the weighted sum."""

from torch import Tensor

from hycore import reference
from hycore.ops.library import register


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
    """`y[t] = sum(weights[t, j] * down[e] @ (silu(gate[e] @ x[t]) * (up[e] @ x[t])))`, with `e = ids[t, j]`.

    Args:
        x: [T, K]. On Hopper, K is a multiple of 64 and the width I a multiple of 32.
        gate_up, down: [E, 2 I, K] with the gate rows first, and [E, K, I]; in the dtype of `x` or in FP8.
        weights, ids: [T, k]. Ids may repeat. One that names no expert, such as -1, adds nothing.
        gate_up_scale, down_scale: FP32 scales of FP8 weights, told apart by shape. Per tensor: [E, 2] or
            [E], and [E]. Per channel: [E, 2 I] and [E, K], with or without a last axis of 1. Per
            128 x 128 block: [E, 2 ceil(I / 128), ceil(K / 128)] and [E, ceil(K / 128), ceil(I / 128)].
        expert_map: [global experts]: each id's index into the weights, or -1 if another rank has it.
        input_scale, hidden_scale: static FP32 scales of `x` ([1]) and of the SwiGLU output ([1] or [E]).
            Without them, activations are scaled per token, or per 128 channels under block scales.
        shared_experts: the last so many of the E experts take every token with weight 1, and no ids.

    Returns:
        [T, K] in the dtype of `x`.
    """
    return _op(
        x, gate_up, down, weights, ids, gate_up_scale, down_scale, expert_map, input_scale, hidden_scale,
        shared_experts,
    )  # fmt: skip


_op = register("fused_experts", reference.fused_experts, fake=lambda x, *args: x.new_empty(x.shape))
