"""The layers that treat every token alike."""

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, linear, rms_norm, silu

from hycore.layers.fp8 import Fp8Format, blocks, fp8_linear
from hycore.layers.weights import ExactBuffers, empty_buffer, empty_weight
from hycore.reference.numerics import FP8

WIDENED_ROWS = 2048  # how much of the head exists in FP32 at a time, where a product cannot widen its result


class Embedding(nn.Module):
    def __init__(self, vocab_size: int, hidden_size: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight = empty_weight(vocab_size, hidden_size, dtype=dtype)

    def forward(self, token_ids: Tensor) -> Tensor:
        return embedding(token_ids, self.weight)


class Linear(ExactBuffers):
    def __init__(self, inputs: int, outputs: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight: Tensor = empty_weight(outputs, inputs, dtype=dtype)
        self.fp8: Fp8Format | None = None
        self.scale: Tensor | None = None
        self.input_scale: Tensor | None = None

    def use_fp8(self, fp8: Fp8Format) -> None:
        """Replace the weight with an empty one in FP8, and its scales as `fp8_linear` takes them."""
        outputs, inputs = self.weight.shape
        with self.weight.device:
            del self.weight, self.scale, self.input_scale
            self.weight = empty_buffer(outputs, inputs, dtype=FP8)
            self.scale = empty_buffer(blocks(inputs) if fp8.scaling == "block" else 1, outputs)
            self.input_scale = empty_buffer(1) if fp8.static else None
        self.fp8 = fp8

    def forward(self, x: Tensor) -> Tensor:
        if self.scale is None:
            return linear(x, self.weight)
        return fp8_linear(x, self.weight, self.scale, self.input_scale)


class RMSNorm(nn.Module):
    def __init__(self, size: int, eps: float, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight = empty_weight(size, dtype=dtype)
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight.shape, self.weight, self.eps)


class MLP(nn.Module):
    """SwiGLU. `gate_up` holds the gate's rows first."""

    def __init__(self, hidden_size: int, width: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.gate_up = Linear(hidden_size, 2 * width, dtype)
        self.down = Linear(width, hidden_size, dtype)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.gate_up(x).chunk(2, -1)
        return self.down(silu(gate) * up)


def fp32_logits(hidden: Tensor, head: Tensor) -> Tensor:
    """`hidden @ head.T`, never rounded to 16 bits, and without an FP32 copy of the head."""
    if head.is_cuda and head.element_size() == 2:
        return torch.mm(hidden, head.T, out_dtype=torch.float32)
    hidden = hidden.float()
    return torch.cat([linear(hidden, rows.float()) for rows in head.split(WIDENED_ROWS)], -1)
