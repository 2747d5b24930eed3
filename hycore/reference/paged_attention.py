"""Causal attention from each request's new tokens to its keys and values in a paged cache."""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from hycore.reference.numerics import FP8, widen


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
) -> Tensor:
    """Time and memory grow with the longest request, or on a GPU with the width of `page_table`."""
    tokens, (pages, page_size, kv_heads, _) = len(q), k_cache.shape
    dtype = output_dtype(q, k_cache, out_dtype)
    if tokens == 0 or page_table.numel() == 0:
        return q.new_zeros(q.shape, dtype=dtype)
    if q.is_cpu:  # where reading a length makes nothing wait
        page_table = page_table[:, : max(int(seq_lens.max()), 0) // page_size + 1]

    offsets = query_offsets.long().clamp(0, tokens)
    requests, rows = _tiles(offsets, tokens)
    keys = torch.arange(page_table.shape[1] * page_size, device=q.device)
    lengths, stops = seq_lens[requests, None].clamp(0, len(keys)), offsets[requests + 1, None]
    positions = (lengths - stops + rows).repeat_interleave(q.shape[1] // kv_heads, 1)[:, None, :, None]

    queries = _scaled(_scaled(widen(q), q_scale), k_scale)[rows.clamp_max(tokens - 1)]
    # The heads that share a KV head count as further queries of it, so K and V are not repeated.
    queries = queries.unflatten(2, (kv_heads, -1)).transpose(1, 2)
    wanted = page_table[requests]
    table = wanted.clamp(0, pages - 1)
    live = (keys < lengths).view(*table.shape, page_size) & (table == wanted)[..., None]
    k, v = (_read(cache, table, live).to(queries.dtype).transpose(1, 2) for cache in (k_cache, v_cache))
    y = scaled_dot_product_attention(queries.flatten(2, 3), k, v, keys <= positions)
    y = y.masked_fill(positions < 0, 0).unflatten(2, queries.shape[2:4]).transpose(1, 2).flatten(2, 3)

    out = y.new_zeros(tokens + 1, *q.shape[1:])  # the last row takes the padding's results
    out[rows.masked_fill(rows >= stops, tokens)] = y
    return _scaled(out[:-1], v_scale).to(dtype)


def output_dtype(q: Tensor, k_cache: Tensor, out_dtype: torch.dtype | None) -> torch.dtype:
    return next((x.dtype for x in (q, k_cache) if x.element_size() > 1), out_dtype or torch.bfloat16)


def _tiles(offsets: Tensor, tokens: int) -> tuple[Tensor, Tensor]:
    """Cuts each request's rows into tiles of the mean count. A tile's rows share one copy of the keys.

    Returns each tile's request, and its rows [tiles, size]. Rows past the request's last one are padding.
    """
    requests = len(offsets) - 1
    size = -(-tokens // requests)
    counts = (offsets.diff().clamp_min(0) + size - 1) // size
    ends = counts.cumsum(0)
    # The host would have to wait for a GPU's count, so there it takes the most that any offsets can need.
    total = max(int(ends[-1]), 1) if offsets.is_cpu else (tokens + requests * (size - 1)) // size
    tiles = torch.arange(total, device=offsets.device)
    owners = torch.searchsorted(ends, tiles, right=True).clamp_max(requests - 1)
    first_rows = offsets[owners] + (tiles - (ends - counts)[owners]) * size
    return owners, first_rows[:, None] + torch.arange(size, device=offsets.device)


def _read(cache: Tensor, table: Tensor, live: Tensor) -> Tensor:
    """A copy [tiles, keys, Hkv, D] of the pages in `table`, with zeros for the keys that are not `live`."""
    fp8 = cache.element_size() == 1
    pages = (cache.view(torch.uint8) if fp8 else cache).index_select(0, table.flatten())
    # Multiplying the bytes clears NaN too, and on a CPU is much faster than `masked_fill_`.
    pages.view(live.numel(), -1).view(torch.uint8).mul_(live.view(-1, 1).byte())
    return (pages.view(FP8) if fp8 else pages).view(len(table), -1, *cache.shape[2:])


def _scaled(x: Tensor, scale: Tensor | None) -> Tensor:
    """`x` [T, H, D] times `scale` [n] or [T, n], whose values each cover H / n heads."""
    if scale is None:
        return x
    scale = torch.atleast_1d(scale)
    return (x.unflatten(1, (scale.shape[-1], -1)) * scale[..., None, None]).flatten(1, 2)
