"""Attention for prompts and chunks of them, through torch's SDPA, in memory that is linear in the length."""

import torch
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_flash_attention
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from hycore.layers.step import Step, pages_for

QUERY_BLOCK = 256  # queries in one call, where a mask has to be spelled out
CUDNN_TOKENS = 2048  # cuDNN has Hopper's own attention kernels, but must first plan each new length
BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def prefill_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    step: Step,
    dtype: torch.dtype,
    q_scale: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
) -> Tensor:
    """`paged_attention` for many new tokens, request by request, in `dtype`. The step must have its spans."""
    queries = _dequantize(q, q_scale, dtype).split([span.stop - span.start for span in step.spans])
    results = []
    for span, pages, query in zip(step.spans, step.page_table, queries, strict=True):
        k, v = (
            _read(cache, pages[: pages_for(span.stop)], scale, dtype).flatten(0, 1)[: span.stop]
            for cache, scale in ((k_cache, k_scale), (v_cache, v_scale))
        )
        results.append(_causal(*(x[None].transpose(1, 2) for x in (query, k, v)))[0].transpose(0, 1))
    return torch.cat(results)


def _read(cache: Tensor, pages: Tensor, scale: Tensor | None, dtype: torch.dtype) -> Tensor:
    if scale is None:
        return cache[pages]
    return _dequantize(cache.view(torch.uint8)[pages].view(cache.dtype), scale, dtype)


def _dequantize(heads: Tensor, scale: Tensor | None, dtype: torch.dtype) -> Tensor:
    return heads if scale is None else heads.to(dtype).mul_(scale[..., None])


def _causal(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """All are [1, heads, tokens, D], and the queries stand at the last of the keys' positions."""
    new, total = q.shape[2], k.shape[2]
    flash = (
        q.is_cuda
        and q.shape[3] % 8 == 0
        and can_use_flash_attention(SDPAParams(q, k, v, None, 0.0, False, True))
    )
    if new == total and (flash or q.is_cpu):
        preferred = [SDPBackend.CUDNN_ATTENTION] if flash and new >= CUDNN_TOKENS else []
        with sdpa_kernel(preferred + BACKENDS, set_priority=True):
            return scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    if flash:  # unlike the public function, the kernel aligns its causal mask with the last key
        return torch.ops.aten._scaled_dot_product_flash_attention(q, k, v, 0.0, True)[0]
    keys = torch.arange(total, device=q.device)
    pieces = zip(q.split(QUERY_BLOCK, 2), keys[-new:, None].split(QUERY_BLOCK), strict=True)
    return torch.cat(
        [scaled_dot_product_attention(x, k, v, keys <= at, enable_gqa=True) for x, at in pieces], 2
    )
