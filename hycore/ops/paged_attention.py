"""Attention to a paged cache: for decoding, for the verification of drafts and for prompts."""

from typing import Any

import torch
from torch import Tensor

from hycore import reference
from hycore.ops.library import register
from hycore.reference.paged_attention import output_dtype

KERNEL_HEAD_DIMS = 64, 128


def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    page_table: Tensor,
    seq_lens: Tensor,
    query_offsets: Tensor,
    q_scale: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    fast_scores: bool = False,
) -> Tensor:
    """Causal attention, scaled by 1 / sqrt(D), from R requests' new tokens to a cache that includes them.

    Args:
        q: [T, Hq, D], one request after the other. It may be FP8.
        k_cache, v_cache: [pages, page_size, Hkv, D], in the dtype of the result or in FP8 (also as uint8).
        page_table: [R, width]: each request's pages in order. Entries past the last needed one are never
            followed, and a needed page outside the cache reads as zeros.
        seq_lens: [R]: each request's length, with its new tokens. The i-th of n sees keys 0 to
            `length - n + i`.
        query_offsets: [R + 1], never decreasing: request `r` has rows `query_offsets[r]` to
            `query_offsets[r + 1]`. Any count works.
        q_scale: FP32 [T, Hq], [1], [Hkv] or [Hq], for an FP8 query. None means 1.
        k_scale, v_scale: FP32 [1] or [Hkv], for an FP8 cache. None means 1.
        out_dtype: that of the result if both the query and the cache are FP8; by default BF16.
        fast_scores: if both are FP8, prompts may multiply them on the FP8 tensor cores, whose sums have
            about 14 bits.

    Returns:
        [T, Hq, D] in the dtype of `q`, or if that is FP8 of the cache. A row that sees no key, or that no
        request has, is zero.
    """
    scales = q_scale, k_scale, v_scale
    return _op(q, k_cache, v_cache, page_table, seq_lens, query_offsets, *scales, out_dtype, fast_scores)


def _fake(q: Tensor, k_cache: Tensor, *options: Any) -> Tensor:
    return q.new_empty(q.shape, dtype=output_dtype(q, k_cache, out_dtype=options[-2]))


_op = register("paged_attention", reference.paged_attention, _fake)
