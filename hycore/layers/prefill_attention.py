"""Attention for prompts where hycore has no kernel: through torch's, in memory linear in the length."""

import torch
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_flash_attention
from torch.nn.functional import pad, scaled_dot_product_attention

from hycore.layers.step import PAGE_SIZE, Step, last_tokens

QUERY_BLOCK = 192  # queries in one call, where a mask has to be spelled out
CPU_TOKENS = 2048  # below this blocks are faster: the CPU's causal kernel skips keys only 512 at a time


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
    """`paged_attention` for many new tokens, in `dtype`. The step must have its spans.

    Where FlashAttention runs, all requests share one launch.
    """
    counts, lengths = [span.stop - span.start for span in step.spans], [span.stop for span in step.spans]
    key_offsets = step.query_offsets if counts == lengths else pad(step.seq_lens.cumsum(0), (1, 0))
    slots = _key_slots(step, key_offsets, sum(lengths))
    q = _dequantize(q, q_scale, dtype)
    k, v = _read(k_cache, slots, k_scale, dtype), _read(v_cache, slots, v_scale, dtype)

    if _flash_takes(q, k, v):
        # The operator behind `varlen_attn`, whose keyword for grouped heads differs between torch's versions.
        offsets = step.query_offsets.int(), key_offsets.int()
        return torch.ops.aten._flash_attention_forward(
            q,
            k,
            v,
            *offsets,
            max(counts),
            max(lengths),
            dropout_p=0.0,
            is_causal=True,
            return_debug_mask=False,
        )[0]
    requests = zip(q.split(counts), k.split(lengths), v.split(lengths), strict=True)
    results = [_causal(*_by_head(*request))[0].transpose(0, 1) for request in requests]
    return torch.cat(results) if len(results) > 1 else results[0]


def _key_slots(step: Step, offsets: Tensor, total: int) -> Tensor | slice:
    """The slots of all the requests' tokens, earlier ones too, end to end. A slice is read in place."""
    pages = step.spans[0].pages
    if len(step.spans) == 1 and isinstance(pages, range) and pages.step == 1:
        return slice(pages.start * PAGE_SIZE, pages.start * PAGE_SIZE + total)
    if total == len(step.slots):
        return step.slots
    return last_tokens(step.page_table, step.seq_lens, offsets, total)[1]


def _read(cache: Tensor, slots: Tensor | slice, scale: Tensor | None, dtype: torch.dtype) -> Tensor:
    stored = cache.flatten(0, 1)
    if isinstance(slots, slice):
        return _dequantize(stored[slots], scale, dtype)
    gathered = stored.view(torch.uint8).index_select(0, slots)  # as bytes, for FP8's sake
    return _dequantize(gathered.view(cache.dtype), scale, dtype)


def _dequantize(heads: Tensor, scale: Tensor | None, dtype: torch.dtype) -> Tensor:
    return heads if scale is None else heads.to(dtype, copy=True).mul_(scale[..., None])


def _by_head(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """From [tokens, heads, D] to [1, heads, tokens, D]."""
    return q[None].transpose(1, 2), k[None].transpose(1, 2), v[None].transpose(1, 2)


def _flash_takes(q: Tensor, k: Tensor, v: Tensor) -> bool:
    if not q.is_cuda or q.shape[2] % 8:
        return False
    return can_use_flash_attention(SDPAParams(*_by_head(q, k, v), None, 0.0, False, True))


def _causal(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """One request, whose queries stand at the last of the keys' positions."""
    new, total = q.shape[2], k.shape[2]
    if q.is_cpu and new == total >= CPU_TOKENS:
        return scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    keys, results, stop = torch.arange(total, device=q.device), [], total - new
    for block in q.split(QUERY_BLOCK, 2):
        start, stop = stop, stop + block.shape[2]
        seen = k[:, :, :stop], v[:, :, :stop], keys[:stop] <= keys[start:stop, None]
        results.append(scaled_dot_product_attention(block, *seen, enable_gqa=True))
    return torch.cat(results, 2)
