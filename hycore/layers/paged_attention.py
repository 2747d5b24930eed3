"""Causal attention over a paged cache, through torch's SDPA."""

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

QUERY_BLOCK = 256  # queries per request and call, which keeps the mask linear in the length
# cuDNN is left out because it builds a plan for each new shape, and lengths keep changing.
BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    page_table: Tensor,
    seq_lens: Tensor,
    query_offsets: Tensor,
    max_query_len: int,
) -> Tensor:
    """Attend from `q` [T, Hq, D] to caches [pages, page_size, Hkv, D] that hold this step's tokens already.

    The other arguments are those of a `Step`, in which every request has at least one token. Shapes do not
    depend on any tensor's contents, so the host never waits. Short requests are padded with repeats of their
    last key and their last query, so unused cache and unused entries of the table are never read.
    """
    _, page_size, kv_heads, _ = k_cache.shape
    group = q.shape[1] // kv_heads
    last_position = seq_lens[:, None] - 1
    first_row, last_row = query_offsets[:-1, None], query_offsets[1:, None] - 1

    key_positions = torch.arange(page_table.shape[1] * page_size, device=q.device)
    live = key_positions.minimum(last_position)
    where = page_table.gather(1, live // page_size), live % page_size
    k, v = k_cache[where].transpose(1, 2), v_cache[where].transpose(1, 2)  # [R, Hkv, keys, D]

    out = q.new_empty(len(q) + 1, *q.shape[1:])  # the last row takes the padding's results
    for block in torch.arange(max_query_len, device=q.device).split(QUERY_BLOCK):
        wanted = first_row + block  # [R, block]
        rows = wanted.minimum(last_row)
        positions = (last_position - (last_row - rows)).repeat_interleave(group, 1)
        # The heads that share a KV head count as further queries of it, so K and V are not repeated.
        queries = q[rows].unflatten(2, (kv_heads, group)).transpose(1, 2).flatten(2, 3)
        with sdpa_kernel(BACKENDS):
            y = scaled_dot_product_attention(queries, k, v, key_positions <= positions[:, None, :, None])
        y = y.unflatten(2, (-1, group)).transpose(1, 2).flatten(2, 3)
        out[rows.masked_fill(wanted > last_row, len(q))] = y
    return out[:-1]
