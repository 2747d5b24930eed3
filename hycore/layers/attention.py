"""Grouped-query attention with RoPE and a paged cache."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from hycore.layers.dense import Linear
from hycore.layers.paged_attention import paged_attention
from hycore.layers.step import PAGE_SIZE, Step
from hycore.layers.weights import ExactBuffers, empty_weight
from hycore.ops.rope_norm_store import rope_norm_store, rope_table


class KVCache(NamedTuple):
    """One layer's keys and values, each [pages, PAGE_SIZE, kv_heads, head_dim]."""

    k: Tensor
    v: Tensor


class RopeTable(ExactBuffers):
    """Holds the one table that all layers share, in FP32 whatever the model is cast to."""

    def __init__(self, max_positions: int, head_dim: int, theta: float) -> None:
        super().__init__()
        table = rope_table(max_positions, head_dim, theta, torch.get_default_device())
        self.table = nn.Buffer(table, persistent=False)


class Attention(nn.Module):
    """`qkv` holds the rows of Q, then K, then V."""

    def __init__(
        self,
        hidden_size: int,
        heads: int,
        kv_heads: int,
        head_dim: int,
        qk_norm: bool,
        eps: float,
        dtype: torch.dtype,
    ) -> None:
        super().__init__()
        self.heads, self.kv_heads, self.head_dim, self.eps = heads, kv_heads, head_dim, eps
        self.qkv = Linear(hidden_size, (heads + 2 * kv_heads) * head_dim, dtype)
        self.out = Linear(heads * head_dim, hidden_size, dtype)
        self.q_gain = empty_weight(head_dim, dtype=dtype) if qk_norm else None
        self.k_gain = empty_weight(head_dim, dtype=dtype) if qk_norm else None

    def new_cache(self, pages: int) -> KVCache:
        shape = pages, PAGE_SIZE, self.kv_heads, self.head_dim
        return KVCache(self.qkv.weight.new_empty(shape), self.qkv.weight.new_empty(shape))

    def forward(self, x: Tensor, step: Step, cache: KVCache, table: Tensor) -> Tensor:
        q, _ = rope_norm_store(
            self.qkv(x), step.positions, step.slots, table, *cache, self.q_gain, self.k_gain, self.eps
        )
        y = paged_attention(q, *cache, step.page_table, step.seq_lens, step.query_offsets, step.max_query_len)
        return self.out(y.flatten(1))
