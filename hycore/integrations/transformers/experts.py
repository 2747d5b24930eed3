"""`fused_experts` behind transformers' experts interface."""

from typing import Any

from torch import Tensor, nn
from transformers.activations import SiLUActivation
from transformers.integrations.moe import _default_apply_gate, grouped_mm_experts_forward

from hycore.integrations.transformers.stock import needs_stock
from hycore.ops.fused_experts import fused_experts

IMPLEMENTATION = "hycore"


def experts_obstacle(experts: Any) -> str | None:
    """Why `fused_experts` would not compute what these experts do, if there is a reason."""
    if not experts.has_gate:
        return "the experts have no gate"
    if experts.has_bias:
        return "the experts have biases"
    if experts.is_transposed or not experts.is_concatenated:
        return "the experts' weights are transposed or interleaved"
    if getattr(experts, "has_post_expert_norm", False):
        return "the experts norm their output"
    if type(experts)._apply_gate is not _default_apply_gate:
        return "the experts have a gating function of their own"
    if not (isinstance(experts.act_fn, (SiLUActivation, nn.SiLU)) or experts.act_fn is nn.functional.silu):
        return "the experts' activation is not SiLU"
    if experts.gate_up_proj.element_size() == 1:
        return "the experts are quantised"
    return None


def experts_forward(
    experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    if obstacle := experts_obstacle(experts):
        raise ValueError(
            f"hycore cannot run {type(experts).__name__}: {obstacle}. Choose another experts_implementation."
        )
    gate_up, down = experts.gate_up_proj, experts.down_proj
    if needs_stock(hidden_states, top_k_weights, gate_up, down):
        return grouped_mm_experts_forward(experts, hidden_states, top_k_index, top_k_weights)
    # The weights hold the routed scale already. Some routers return slices or transposes.
    picks = top_k_weights.contiguous(), top_k_index.contiguous()
    return fused_experts(hidden_states.contiguous(), gate_up, down, *picks)
