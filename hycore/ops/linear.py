"""Dense products. A few tokens take one kernel; many take the row kernel and then cuBLAS."""

from typing import Any

import torch
from torch import Tensor

from hycore import reference
from hycore.ops.library import register
from hycore.reference.rows import Norm


def linear(
    x: Tensor,
    weight: Tensor,
    weight_scale: Tensor | None = None,
    input_scale: Tensor | None = None,
    swiglu: bool = False,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`x @ weight.T`. With an FP8 weight, `x` is rounded to FP8 too.

    Args:
        x: [T, K].
        weight: [N, K], in the dtype of `x` or in FP8. On Hopper, FP8 needs multiples of 16 for both.
        weight_scale: FP32, for an FP8 weight. Per tensor: [1]. Per channel: [N], [N, 1] or [1, N]. For each
            channel and 128 inputs: [ceil(K / 128), N]; on Hopper, K is then a multiple of 128.
        input_scale: a static FP32 scale [1]. Without one, `x` is scaled per token, or per 128 channels.
        swiglu: `x` is [T, 2 K] with the gate first, and `silu(gate) * up` is multiplied.
        out_dtype: that of `x`, or FP32 unless the weight is FP8.
    """
    return _op(x, None, None, 0.0, swiglu, weight, weight_scale, input_scale, out_dtype)[0]


def norm_linear(
    x: Tensor,
    norm: Norm,
    weight: Tensor,
    weight_scale: Tensor | None = None,
    input_scale: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`rms_norm`, then `linear`. Returns the product, and `x + norm.residual`."""
    y, total = _op(x, norm.residual, norm.weight, norm.eps, False, weight, weight_scale, input_scale, None)
    return y, x if norm.residual is None else total


def _portable(
    x: Tensor,
    residual: Tensor | None,
    gain: Tensor | None,
    eps: float,
    gated: bool,
    weight: Tensor,
    weight_scale: Tensor | None,
    input_scale: Tensor | None,
    out_dtype: torch.dtype | None,
) -> tuple[Tensor, Tensor]:
    normed, _, total = (x, None, x) if gain is None else reference.rms_norm(x, gain, eps, residual)
    y = reference.linear(normed, weight, weight_scale, input_scale, gated, out_dtype)
    return y, x.new_empty(0) if residual is None else total.contiguous()


def _fake(x: Tensor, residual: Tensor | None, *args: Any) -> tuple[Tensor, Tensor]:
    *_, weight, _, _, out_dtype = args
    y = x.new_empty(x.shape[0], weight.shape[0], dtype=out_dtype)
    return y, x.new_empty((0,) if residual is None else x.shape)


_op = register("linear", _portable, _fake)
