"""The mixture-of-experts layer."""

import torch
from torch import Tensor, nn

from hycore.layers.weights import ExactBuffers, empty_weight
from hycore.ops.fused_experts import fused_experts
from hycore.ops.route import route


class Router(ExactBuffers):
    """Chooses each token's experts. The bias stays FP32: neighbouring values would tie in 16 bits."""

    def __init__(
        self, hidden_size: int, experts: int, top_k: int, renormalize: bool, scale: float, dtype: torch.dtype
    ) -> None:
        super().__init__()
        self.weight = empty_weight(experts, hidden_size, dtype=dtype)
        self.bias = nn.Buffer(torch.empty(experts, dtype=torch.float32))
        self.top_k, self.renormalize, self.scale = top_k, renormalize, scale

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return route(x, self.weight, self.top_k, self.bias, renormalize=self.renormalize, scale=self.scale)


class MoE(nn.Module):
    """Routed experts, followed in the same tensors by the shared ones, so that one call computes both.

    SwiGLU acts on each channel alone, so a shared MLP that is `n` times as wide is `n` shared experts.
    """

    def __init__(self, router: Router, width: int, shared_experts: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.router = router
        self.routed_experts, hidden_size = router.weight.shape
        self.shared_experts = shared_experts
        experts = self.routed_experts + shared_experts
        self.gate_up = empty_weight(experts, 2 * width, hidden_size, dtype=dtype)
        self.down = empty_weight(experts, hidden_size, width, dtype=dtype)

    def forward(self, x: Tensor) -> Tensor:
        weights, ids = self.router(x)
        return fused_experts(x, self.gate_up, self.down, weights, ids, shared_experts=self.shared_experts)
