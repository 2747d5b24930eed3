"""Attention from a few new tokens of each request to a paged cache, through torch's SDPA."""

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from hycore.layers.step import Step

MAX_NEW_TOKENS = 8
# cuDNN is left out because it builds a plan for each new shape, and lengths keep changing.
BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    step: Step,
    dtype: torch.dtype,
    q_scale: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
) -> Tensor:
    """Attend from `q` [T, Hq, D] to caches [pages, page_size, Hkv, D] that hold this step's tokens already.

    FP8 tensors come with their scales, [T, Hq] or [Hkv], and the result is in `dtype`. Shapes do not depend
    on any tensor's contents, so the host never waits. Short requests are padded with repeats of their last
    key and their last query, so unused cache and unused entries of the table are never read.
    """
    _, page_size, kv_heads, _ = k_cache.shape
    group = q.shape[1] // kv_heads
    last_position = step.seq_lens[:, None] - 1
    first_row, last_row = step.query_offsets[:-1, None], step.query_offsets[1:, None] - 1

    key_positions = torch.arange(step.page_table.shape[1] * page_size, device=q.device)
    live = key_positions.minimum(last_position)
    where = step.page_table.gather(1, live // page_size), live % page_size
    k = read_cache(k_cache, where, k_scale, dtype).transpose(1, 2)  # [R, Hkv, keys, D]
    v = read_cache(v_cache, where, v_scale, dtype).transpose(1, 2)

    wanted = first_row + torch.arange(step.max_query_len, device=q.device)
    rows = wanted.minimum(last_row)
    positions = (last_position - (last_row - rows))[..., None].expand(-1, -1, group).flatten(1)
    # The heads that share a KV head count as further queries of it, so K and V are not repeated.
    queries = (
        dequantize(q, q_scale, dtype)[rows].unflatten(2, (kv_heads, group)).transpose(1, 2).flatten(2, 3)
    )
    with sdpa_kernel(BACKENDS):
        y = scaled_dot_product_attention(queries, k, v, key_positions <= positions[:, None, :, None])
    y = y.unflatten(2, (-1, group)).transpose(1, 2).flatten(2, 3)
    out = y.new_empty(len(q) + 1, *q.shape[1:])  # the last row takes the padding's results
    out[rows.masked_fill(wanted > last_row, len(q))] = y
    return out[:-1]


def read_cache(cache: Tensor, where: tuple[Tensor, ...], scale: Tensor | None, dtype: torch.dtype) -> Tensor:
    if scale is None:
        return cache[where]
    return dequantize(cache.view(torch.uint8)[where].view(cache.dtype), scale, dtype)


def dequantize(heads: Tensor, scale: Tensor | None, dtype: torch.dtype) -> Tensor:
    return heads if scale is None else heads.to(dtype).mul_(scale[..., None])
