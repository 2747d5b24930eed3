"""What a model is, in terms that do not depend on its family."""

from dataclasses import dataclass, field

import torch

from hycore.layers import Fp8Format, Rope
from hycore.parallel import ModelSizes
from hycore.reference.numerics import FP8_BLOCK
from hycore.reference.route import Scoring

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
    scoring: Scoring
    renormalize: bool
    scale: float
    fp32_router: bool


@dataclass(frozen=True)
class Config:
    """Two configs are equal if they describe the same computation, however their weights are stored."""

    model_type: str
    vocab_size: int
    hidden_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    qk_norm: bool
    norm_eps: float
    rope: Rope
    max_positions: int
    dense_width: int
    moe: MoEConfig | None
    tied_head: bool
    mtp_layers: int = field(compare=False)
    """How many draft layers the config announces. A checkpoint that was saved again may have lost them."""
    dtype: torch.dtype = field(compare=False)
    """That of the checkpoint. A model may run in another."""
    fp8: Fp8Format | None = field(compare=False)
    """What the config announces. In a checkpoint, the tensors say which projections are FP8."""
    weight_only_fp8: bool = field(compare=False)
    """FP8 matrices that are meant for 16-bit inputs. They are widened as they are read."""

    @property
    def is_hy3(self) -> bool:
        return self.model_type == "hy_v3"

    @property
    def sizes(self) -> ModelSizes:
        return ModelSizes(
            layers=self.layers,
            heads=self.heads,
            kv_heads=self.kv_heads,
            head_dim=self.head_dim,
            dense_width=self.dense_width,
            vocab_size=self.vocab_size,
            experts=self.moe.experts if self.moe else 0,
            expert_width=self.moe.width if self.moe else 0,
            block=FP8_BLOCK if self.fp8 and self.fp8.scaling == "block" else None,
        )
