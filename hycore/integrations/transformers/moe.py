"""Hy3's and ERNIE's MoE blocks as one `fused_moe` call, and their routers for when something watches them."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.ernie4_5_moe.modeling_ernie4_5_moe import (
    Ernie4_5_MoeSparseMoeBlock,
    Ernie4_5_MoeTopKRouter,
)
from transformers.models.hy_v3.modeling_hy_v3 import HYV3MoE, HYV3TopKRouter

from hycore.integrations.transformers.experts import IMPLEMENTATION, experts_arguments
from hycore.integrations.transformers.stock import must_be_called, needs_stock
from hycore.ops.fused_moe import fused_moe
from hycore.ops.linear import linear
from hycore.ops.route import grouped_topk


class FusedRouter:
    """Goes before a stock router class, whose subclass supplies `selection()`."""

    def forward(self: Any, hidden_states: Tensor, *bias: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        if needs_stock(hidden_states, self.weight) or must_be_called(*self.children()):
            return super().forward(hidden_states, *bias)  # type: ignore[misc]
        x = hidden_states.flatten(0, -2)
        if self.weight.dtype == x.dtype:
            logits = linear(x, self.weight, out_dtype=torch.float32)
        else:
            logits = nn.functional.linear(x.float(), self.weight.float())
        weights, ids = grouped_topk(logits, **self.selection(*bias))
        return logits, weights, ids.long()


class FusedHy3Router(FusedRouter, HYV3TopKRouter):  # type: ignore[misc]
    def selection(self, bias: Tensor) -> dict[str, Any]:
        return {"top_k": self.top_k, "bias": bias.float(), "scale": self.router_scaling_factor}


class FusedErnieRouter(FusedRouter, Ernie4_5_MoeTopKRouter):  # type: ignore[misc]
    NORM_MIN = 1e-12  # the floor that the operators put under the sum of softmax weights

    def selection(self) -> dict[str, Any]:
        bias = self.moe_statics.e_score_correction_bias
        return {"top_k": self.top_k, "bias": bias.float(), "scoring": "softmax"}


class FusedBlock:
    """Goes before a stock block class, whose subclass supplies `selection()`."""

    def forward(self: Any, hidden_states: Tensor) -> Tensor:
        gate, experts = self.gate, self.experts
        # PEFT wraps a module, and `output_router_logits` hooks one: then each has to be called.
        ours = isinstance(gate, FusedRouter) and hasattr(experts, "is_concatenated")
        ours = ours and experts.config._experts_implementation == IMPLEMENTATION
        if ours and not must_be_called(gate, *gate.children(), experts):
            arguments = experts_arguments(experts)
            if not needs_stock(hidden_states, gate.weight, *arguments.values()):
                x = hidden_states.flatten(0, -2)
                y = fused_moe(x, gate.weight, **arguments, **self.selection())
                # A sum in 16 bits is formed in FP32 and rounded once, as `enable_moe_fp32_combine` asks.
                y = y if self.shared_experts is None else y + self.shared_experts(x)
                return y.view_as(hidden_states)
        return super().forward(hidden_states)  # type: ignore[misc]


class FusedHy3Block(FusedBlock, HYV3MoE):  # type: ignore[misc]
    def selection(self: Any) -> dict[str, Any]:
        return self.gate.selection(self.e_score_correction_bias)


class FusedErnieBlock(FusedBlock, Ernie4_5_MoeSparseMoeBlock):  # type: ignore[misc]
    def selection(self: Any) -> dict[str, Any]:
        return self.gate.selection()
