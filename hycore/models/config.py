"""What a model is, in terms that do not depend on its family."""

from dataclasses import dataclass

import torch

DTYPES = {
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "float32": torch.float32,
    "float64": torch.float64,
}


@dataclass(frozen=True)
class MoEConfig:
    layers: frozenset[int]
    """The layers that have experts. The others have a dense MLP."""
    experts: int
    top_k: int
    width: int
    shared_experts: int
    renormalize: bool
    scale: float


@dataclass(frozen=True)
class Config:
    model_type: str
    vocab_size: int
    hidden_size: int
    layers: int
    mtp_layers: int
    """Draft layers that the checkpoint holds after the trunk's."""
    heads: int
    kv_heads: int
    head_dim: int
    qk_norm: bool
    norm_eps: float
    rope_theta: float
    max_positions: int
    dense_width: int
    moe: MoEConfig | None
    tied_head: bool
    eos_token_ids: frozenset[int]
    dtype: torch.dtype
    """That of the checkpoint. A model may run in another."""
