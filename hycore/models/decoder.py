"""The decoder stack."""

import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from hycore.layers import (
    MLP,
    Attention,
    Embedding,
    KVCache,
    Linear,
    MoE,
    RMSNorm,
    RopeTable,
    Router,
    Span,
    Step,
    fp32_logits,
)
from hycore.layers.step import pages_for
from hycore.models.config import Config, MoEConfig

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

TokenIds = Sequence[int] | Tensor


class DecoderLayer(nn.Module):
    def __init__(self, config: Config, moe: MoEConfig | None, dtype: torch.dtype) -> None:
        super().__init__()
        size, eps = config.hidden_size, config.norm_eps
        self.attention_norm = RMSNorm(size, eps, dtype)
        self.attention = Attention(
            size, config.heads, config.kv_heads, config.head_dim, config.qk_norm, eps, dtype
        )
        self.mlp_norm = RMSNorm(size, eps, dtype)
        self.mlp: MLP | MoE
        if moe is None:
            self.mlp = MLP(size, config.dense_width, dtype)
        else:
            router = Router(size, moe.experts, moe.top_k, moe.renormalize, moe.scale, dtype)
            self.mlp = MoE(router, moe.width, moe.shared_experts, dtype)

    def forward(self, x: Tensor, step: Step, cache: KVCache, table: Tensor) -> Tensor:
        x = x + self.attention(self.attention_norm(x), step, cache, table)
        return x + self.mlp(self.mlp_norm(x))


class Model(nn.Module):
    """A causal language model. `hycore.load` and `hycore.from_config` make one and fill its weights."""

    def __init__(self, config: Config, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__()
        self.config = config
        self.tokenizer: PreTrainedTokenizerBase | None = None
        moe = config.moe
        with device:
            self.embedding = Embedding(config.vocab_size, config.hidden_size, dtype)
            self.rope = RopeTable(config.max_positions, config.head_dim, config.rope_theta)
            self.layers = nn.ModuleList(
                DecoderLayer(config, moe if moe and i in moe.layers else None, dtype)
                for i in range(config.layers)
            )
            self.norm = RMSNorm(config.hidden_size, config.norm_eps, dtype)
            self.head = None if config.tied_head else Linear(config.hidden_size, config.vocab_size, dtype)

    @property
    def device(self) -> torch.device:
        return self.embedding.weight.device

    @property
    def dtype(self) -> torch.dtype:
        return self.embedding.weight.dtype

    def new_cache(self, pages: int) -> list[KVCache]:
        return [layer.new_cache(pages) for layer in self.layers.modules() if isinstance(layer, Attention)]

    def forward(self, token_ids: Tensor, step: Step, cache: Sequence[KVCache]) -> Tensor:
        """Add a step's tokens to the cache, and return their hidden states after the last norm."""
        x = self.embedding(token_ids)
        for layer, layer_cache in zip(self.layers, cache, strict=True):
            x = layer(x, step, layer_cache, self.rope.table)
        return self.norm(x)

    def unembed(self, hidden: Tensor) -> Tensor:
        """FP32 logits [T, vocab] of hidden states."""
        return fp32_logits(hidden, (self.head or self.embedding).weight)

    def logits(self, token_ids: TokenIds) -> Tensor:
        """FP32 [len, vocab]: after each token of one sequence, the logits of the next."""
        ids = self.checked_ids(token_ids, "token_ids")
        pages = pages_for(len(ids))
        step = Step.from_spans([Span(range(pages), 0, len(ids))], self.device)
        return self.unembed(self(torch.tensor(ids, device=self.device), step, self.new_cache(pages)))

    def checked_ids(self, token_ids: TokenIds, name: str) -> list[int]:
        """One sequence as a list. It is checked on the host, since a bad index would disable the GPU."""
        try:
            values = token_ids.tolist() if isinstance(token_ids, Tensor) else token_ids
            ids = [operator.index(token) for token in values]
        except TypeError as error:
            raise ValueError(f"{name} must be one flat sequence of integers: {error}") from None
        vocab_size, context = self.config.vocab_size, self.config.max_positions
        if not ids:
            raise ValueError(f"{name} is empty")
        if len(ids) > context:
            raise ValueError(f"{name} has {len(ids)} tokens, but the model's context is {context}")
        for token in min(ids), max(ids):
            if not 0 <= token < vocab_size:
                raise ValueError(f"{name} holds the id {token}, outside the vocabulary of {vocab_size}")
        return ids
