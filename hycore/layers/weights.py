"""How layers hold their tensors."""

from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor, nn


def empty_weight(*shape: int, dtype: torch.dtype) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape, dtype=dtype), requires_grad=False)


def empty_buffer(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return nn.Buffer(torch.empty(shape, dtype=dtype))


class ExactBuffers(nn.Module):
    """A module whose buffers follow it to another device, but keep their dtype when it is cast."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        originals = dict(self.named_buffers(recurse=False))
        super()._apply(fn, recurse)
        for name, original in originals.items():
            converted = self.get_buffer(name)
            if converted.dtype != original.dtype:
                setattr(self, name, original.to(converted.device))
        return self
