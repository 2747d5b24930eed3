"""Grouped-query attention with RoPE and a paged cache."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from hycore import reference
from hycore.layers.dense import Linear
from hycore.layers.prefill_attention import prefill_attention
from hycore.layers.step import PAGE_SIZE, Step
from hycore.layers.weights import ExactBuffers, empty_buffer, empty_weight
from hycore.ops.library import runs_kernels
from hycore.ops.paged_attention import KERNEL_HEAD_DIMS, paged_attention
from hycore.ops.rope_norm_store import rope_norm_store
from hycore.reference import Norm
from hycore.reference.numerics import FP8

MAX_NEW_TOKENS = 8  # a step in which one request has more is a prefill


@dataclass(frozen=True)
class CacheFormat:
    fp8: bool = False
    """Keys and values are stored in FP8, by the layer's scales."""
    fp8_query: bool = False
    """Queries are rounded to FP8 too, with a scale for each token and head."""

    def __post_init__(self) -> None:
        if self.fp8_query and not self.fp8:
            raise ValueError("fp8_query needs fp8_cache")


class KVCache(NamedTuple):
    """One layer's keys and values, each [pages, PAGE_SIZE, kv_heads, head_dim]."""

    k: Tensor
    v: Tensor
    format: CacheFormat


class Attention(ExactBuffers):
    """`qkv` holds the rows of Q, then K, then V."""

    def __init__(
        self,
        hidden_size: int,
        heads: int,
        kv_heads: int,
        head_dim: int,
        qk_norm: bool,
        eps: float,
        interleaved: bool,
        dtype: torch.dtype,
    ) -> None:
        super().__init__()
        self.heads, self.kv_heads, self.head_dim = heads, kv_heads, head_dim
        self.eps, self.interleaved = eps, interleaved
        self.qkv = Linear(hidden_size, (heads + 2 * kv_heads) * head_dim, dtype)
        self.out = Linear(heads * head_dim, hidden_size, dtype)
        self.q_gain = empty_weight(head_dim, dtype=dtype) if qk_norm else None
        self.k_gain = empty_weight(head_dim, dtype=dtype) if qk_norm else None
        self.k_scale, self.v_scale = empty_buffer(kv_heads), empty_buffer(kv_heads)

    def forward(
        self, x: Tensor, norm: Norm, step: Step, cache: KVCache, table: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Attention over the normed sum of `x` and the residual, and that sum."""
        qkv, total = self.qkv.after_norm(x, norm)
        k_scale, v_scale = (self.k_scale, self.v_scale) if cache.format.fp8 else (None, None)
        q, q_scale = rope_norm_store(
            qkv, step.positions, step.slots, table, cache.k, cache.v, self.q_gain, self.k_gain,
            self.eps, interleaved=self.interleaved, k_scale=k_scale, v_scale=v_scale,
            quantize_q=cache.format.fp8_query,
        )  # fmt: skip
        scales = q_scale, k_scale, v_scale
        has_kernel = self.head_dim in KERNEL_HEAD_DIMS
        if step.max_query_len > MAX_NEW_TOKENS and not (has_kernel and runs_kernels(q.device)):
            y = prefill_attention(q, cache.k, cache.v, step, x.dtype, *scales)
        else:
            attend = paged_attention if has_kernel else reference.paged_attention
            requests = step.page_table, step.seq_lens, step.query_offsets
            y = attend(q, cache.k, cache.v, *requests, *scales, x.dtype, fast_scores=True)
        return self.out(y.flatten(1)), total


def new_caches(
    layers: Sequence[Attention], pages: int, dtype: torch.dtype, cache_format: CacheFormat
) -> list[KVCache]:
    """Zeroed pages for layers with the same heads. They share one allocation, and so take one launch."""
    if not layers:
        return []
    shape = len(layers), 2, pages, PAGE_SIZE, layers[0].kv_heads, layers[0].head_dim
    stored = layers[0].k_scale.new_zeros(shape, dtype=FP8 if cache_format.fp8 else dtype)
    return [KVCache(k, v, cache_format) for k, v in zip(stored[:, 0], stored[:, 1], strict=True)]


def clear_caches(caches: Sequence[KVCache]) -> None:
    """Zeroes again what one call of `new_caches` made."""
    if caches:
        first = caches[0].k
        first.new_empty(0, dtype=torch.uint8).set_(first.untyped_storage()).zero_()
