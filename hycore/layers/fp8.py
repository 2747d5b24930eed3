"""Dense products with FP8 weights and FP8 activations."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from hycore.ops.library import runs_kernels
from hycore.reference.fused_experts import linear
from hycore.reference.numerics import FP8_BLOCK, dynamic_scale, quantize

Scaling = Literal["tensor", "row", "block"]
TOKEN_MULTIPLE = 16  # with several groups, cuBLAS has kernels only for aligned numbers of tokens


class Fp8Format(NamedTuple):
    scaling: Scaling
    """What one weight scale covers: a stored matrix, an output channel, or 128 x 128 values."""
    static: bool
    """Whether the activations have a stored scale, rather than one found for each token."""


def blocks(size: int) -> int:
    return -(-size // FP8_BLOCK)


def fp8_linear(x: Tensor, weight: Tensor, scale: Tensor, input_scale: Tensor | None) -> Tensor:
    """`x @ weight.T` for an FP8 weight [N, K], with `x` rounded to FP8 too.

    `scale` is [groups, N], where a group is all K columns or 128 of them. Every stored form spreads out to
    that, so matrices with different scales are stacked without being rounded again.
    """
    if runs_kernels(x.device):
        return scaled_product(x, weight, scale, input_scale)
    size = FP8_BLOCK if len(scale) > 1 else x.shape[1]
    groups = zip(x.split(size, 1), weight.split(size, 1), scale, strict=True)
    first, *others = (linear(*group, input_scale) for group in groups)
    return sum(others, first).to(x.dtype)


def scaled_product(x: Tensor, weight: Tensor, scale: Tensor, input_scale: Tensor | None) -> Tensor:
    """`fp8_linear` through cuBLAS. N and K are multiples of 16, and with several groups K is one of 128."""
    tokens, groups = len(x), len(scale)
    if groups > 1 and tokens % TOKEN_MULTIPLE:
        x = pad(x, (0, 0, 0, -tokens % TOKEN_MULTIPLE))
    grouped = x.unflatten(1, (groups, -1))
    x_scale = dynamic_scale(grouped) if input_scale is None else input_scale.expand(len(x), groups, 1)
    stored = quantize(grouped, x_scale).flatten(1)
    tokens_innermost = x_scale[..., 0].T.contiguous().T
    return torch._scaled_mm(stored, weight.T, tokens_innermost, scale, out_dtype=x.dtype)[:tokens]
