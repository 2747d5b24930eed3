"""Causal attention from each request's new tokens to its keys and values in a paged cache."""

from itertools import pairwise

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
    fast_scores: bool = False,
) -> Tensor:
    """Time and memory grow with the requests' lengths, or on a GPU with the width of `page_table`."""
    dtype = output_dtype(q, k_cache, out_dtype)
    if len(q) == 0 or page_table.numel() == 0:
        return q.new_zeros(q.shape, dtype=dtype)
    # The heads that share a KV head count as further queries of it, so K and V are not repeated.
    queries = _scaled(_scaled(widen(q), q_scale), k_scale).unflatten(1, (k_cache.shape[2], -1))
    attend = _one_by_one if q.is_cpu else _all_at_once
    y = attend(queries, k_cache, v_cache, page_table, seq_lens, query_offsets)
    return _scaled(y.flatten(1, 2), v_scale).to(dtype)


def _one_by_one(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, page_table: Tensor, lengths: Tensor, offsets: Tensor
) -> Tensor:
    """`q` is [T, Hkv, group, D]. On a CPU reading a length makes nothing wait, so nothing is padded."""
    page_size, out = k_cache.shape[1], torch.zeros_like(q)
    bounds = pairwise(min(max(offset, 0), len(q)) for offset in offsets.tolist())
    for (start, stop), length, row in zip(bounds, lengths.tolist(), page_table, strict=True):
        length = min(length, len(row) * page_size)
        if (count := min(stop - start, length)) <= 0:
            continue
        k, v = (x[:, :length] for x in _pages_of(row[: -(-length // page_size)], k_cache, v_cache))
        positions = None if count == 1 else torch.arange(length - count, length)[None]
        out[None, stop - count : stop] = _attend(q[None, stop - count : stop], k, v, positions)
    return out


def _pages_of(wanted: Tensor, *caches: Tensor) -> list[Tensor]:
    """One request's part [1, keys, Hkv, D] of each cache. Consecutive pages are read where they lie."""
    (pages, page_size, _, _), listed = caches[0].shape, wanted.tolist()
    first, stop = listed[0], listed[0] + len(listed)
    if 0 <= first < stop <= pages and listed == [*range(first, stop)]:
        return [_typed(cache[None, first:stop].flatten(1, 2)) for cache in caches]
    table = wanted.clamp(0, pages - 1)
    live = None if torch.equal(table, wanted) else (table == wanted).repeat_interleave(page_size)
    return [_read(cache, table[None], live) for cache in caches]


def _all_at_once(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, page_table: Tensor, lengths: Tensor, offsets: Tensor
) -> Tensor:
    """No shape depends on a value, so the host never waits."""
    tokens, (pages, page_size, _, _) = len(q), k_cache.shape
    lengths, offsets = lengths.clamp(0, page_table.shape[1] * page_size), offsets.long().clamp(0, tokens)
    requests, rows = _tiles(offsets, tokens)
    lengths, stops, wanted = lengths[requests, None], offsets[requests + 1, None], page_table[requests]
    table = wanted.clamp(0, pages - 1)
    keys = torch.arange(table.shape[1] * page_size, device=q.device)
    live = (keys < lengths).view(*table.shape, page_size) & (table == wanted)[..., None]
    k, v = (_read(cache, table, live) for cache in (k_cache, v_cache))
    positions = lengths - stops + rows
    y = _attend(q[rows.clamp_max(tokens - 1)], k, v, positions)
    out = y.new_zeros(tokens + 1, *q.shape[1:])  # the last row takes the padding's results
    out[rows.masked_fill(rows >= stops, tokens)] = y.masked_fill(positions[..., None, None, None] < 0, 0)
    return out[:-1]


def _attend(q: Tensor, k: Tensor, v: Tensor, positions: Tensor | None) -> Tensor:
    """`q` [tiles, n, Hkv, group, D] sees `k` [tiles, keys, Hkv, D] up to `positions` [tiles, n], or all."""
    mask = None
    if positions is not None:
        keys = torch.arange(k.shape[1], device=k.device)
        mask = keys <= positions.repeat_interleave(q.shape[3], 1)[:, None, :, None]
    k, v = (x.to(q.dtype).transpose(1, 2) for x in (k, v))
    y = scaled_dot_product_attention(q.transpose(1, 2).flatten(2, 3), k, v, mask)
    return y.unflatten(2, (q.shape[1], -1)).transpose(1, 2)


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
    total = (tokens + requests * (size - 1)) // size  # the most that any offsets can need
    tiles = torch.arange(total, device=offsets.device)
    owners = torch.searchsorted(ends, tiles, right=True).clamp_max(requests - 1)
    first_rows = offsets[owners] + (tiles - (ends - counts)[owners]) * size
    return owners, first_rows[:, None] + torch.arange(size, device=offsets.device)


def _read(cache: Tensor, table: Tensor, live: Tensor | None) -> Tensor:
    """A copy [tiles, keys, Hkv, D] of the pages in `table`, with zeros for the keys that are not `live`."""
    pages = (cache.view(torch.uint8) if cache.element_size() == 1 else cache).index_select(0, table.flatten())
    if live is not None:  # multiplying the bytes clears NaN too
        pages.view(live.numel(), -1).view(torch.uint8).mul_(live.view(-1, 1).byte())
    return _typed(pages).view(len(table), -1, *cache.shape[2:])


def _typed(stored: Tensor) -> Tensor:
    """Bytes stand for FP8."""
    return stored.view(FP8) if stored.dtype == torch.uint8 else stored


def _scaled(x: Tensor, scale: Tensor | None) -> Tensor:
    """`x` [T, H, D] times `scale` [n] or [T, n], whose values each cover H / n heads."""
    if scale is None:
        return x
    scale = torch.atleast_1d(scale)
    return (x.unflatten(1, (scale.shape[-1], -1)) * scale[..., None, None]).flatten(1, 2)
