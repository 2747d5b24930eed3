"""Working precision and FP8 quantisation. A scale is a dequantisation factor: `x = stored * scale`."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
FP8_BLOCK = 128
SMALLEST_MAXIMUM = 1e-30  # keeps the scale of an all-zero row positive, and its reciprocal finite


def widen(x: Tensor) -> Tensor:
    """`x` in the precision that sums are kept in: FP32, unless it is FP64 already."""
    return x if x.dtype == torch.float64 else x.float()


def no_autocast(x: Tensor) -> AbstractContextManager[object]:
    """Entering `torch.autocast` takes longer than a small operation, so only where it changes something."""
    kind = x.device.type
    return torch.autocast(kind, enabled=False) if torch.is_autocast_enabled(kind) else nullcontext()


def dynamic_scale(x: Tensor) -> Tensor:
    """The scale [..., 1] that maps the largest magnitude of each row to the largest FP8 value."""
    return x.abs().amax(-1, keepdim=True).float().clamp_min(SMALLEST_MAXIMUM) / FP8_MAX


def quantize(x: Tensor, scale: Tensor | float) -> Tensor:
    """`x / scale` in FP8, saturating."""
    return (widen(x) / scale).clamp(-FP8_MAX, FP8_MAX).to(FP8)


def spread_scale(scale: Tensor, weight: Tensor, parts: int = 1) -> Tensor:
    """A weight's scale as [rows, 1], or from blocks as [rows, columns]. Each part has its own blocks."""
    rows, columns = weight.shape
    if scale.dim() < 2 or len(scale) == rows or scale.numel() == parts:
        return scale.reshape(-1, 1).repeat_interleave(rows // scale.numel(), 0)
    scale = scale.unflatten(0, (parts, -1)).repeat_interleave(FP8_BLOCK, 1)[:, : rows // parts]
    return scale.flatten(0, 1).repeat_interleave(FP8_BLOCK, 1)[:, :columns]
