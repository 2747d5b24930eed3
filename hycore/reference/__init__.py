"""The operators in plain PyTorch: their specification, and the code that runs off Hopper.

These functions take the arguments of their namesakes in `hycore`, and assume that those are valid.
"""

from hycore.reference.combine import combine
from hycore.reference.dispatch import Plan, dispatch
from hycore.reference.fused_experts import fused_experts
from hycore.reference.paged_attention import paged_attention
from hycore.reference.rope_norm_store import rope_norm_store
from hycore.reference.route import grouped_topk, route

__all__ = [
    "Plan",
    "combine",
    "dispatch",
    "fused_experts",
    "grouped_topk",
    "paged_attention",
    "rope_norm_store",
    "route",
]
