"""Thin modules over the operators, for inference. Activations are [tokens, channels], with no padding.

Weights are made on torch's default device and are not initialised: a checkpoint or a seed fills them.
"""

from hycore.layers.attention import Attention, KVCache, RopeTable
from hycore.layers.dense import MLP, Embedding, Linear, RMSNorm, fp32_logits
from hycore.layers.moe import MoE, Router
from hycore.layers.step import Span, Step

__all__ = [
    "MLP",
    "Attention",
    "Embedding",
    "KVCache",
    "Linear",
    "MoE",
    "RMSNorm",
    "RopeTable",
    "Router",
    "Span",
    "Step",
    "fp32_logits",
]
