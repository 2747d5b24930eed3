"""QK-norm, RoPE, the paged cache write and FP8 quantisation of the query."""

import torch
from torch import Tensor

from hycore.reference.numerics import dynamic_scale, quantize, widen

QKV = Tensor | tuple[Tensor, Tensor, Tensor]


def rope_norm_store(
    qkv: QKV,
    positions: Tensor,
    slot_mapping: Tensor | None,
    table: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    q_weight: Tensor | None = None,
    k_weight: Tensor | None = None,
    eps: float = 1e-5,
    norm_first: bool = True,
    interleaved: bool = False,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    quantize_q: bool = False,
    q_scale: Tensor | None = None,
    padding_slot: int = -1,
) -> tuple[Tensor, Tensor | None]:
    q, k, v = _split_heads(qkv, *k_cache.shape[2:])
    known = (positions >= 0) & (positions < len(table))
    angles = table[positions.clamp(0, len(table) - 1)].masked_fill(~known[:, None], torch.nan)
    cos, sin = widen(angles)[:, None].chunk(2, dim=-1)

    def prepare(x: Tensor, gain: Tensor | None) -> Tensor:
        if norm_first:
            return _rotate(_norm(widen(x), gain, eps), cos, sin, interleaved)
        return _norm(_rotate(widen(x), cos, sin, interleaved), gain, eps)

    slots = torch.arange(len(q), device=q.device) if slot_mapping is None else slot_mapping
    _store(k_cache, slots, prepare(k, k_weight), k_scale, padding_slot)
    _store(v_cache, slots, v, v_scale, padding_slot)

    query = prepare(q, q_weight)
    if not quantize_q:
        return query.to(q.dtype), None
    if q_scale is not None:
        return quantize(query, _per_head(q_scale, q.shape[1])), q_scale
    scale = dynamic_scale(query)
    return quantize(query, scale), scale.squeeze(-1)


def _split_heads(qkv: QKV, kv_heads: int, head_dim: int) -> list[Tensor]:
    if not isinstance(qkv, Tensor):
        return [x.flatten(1).unflatten(1, (-1, head_dim)) for x in qkv]
    heads = qkv.flatten(1).unflatten(1, (-1, head_dim))
    return list(heads.split([heads.shape[1] - 2 * kv_heads, kv_heads, kv_heads], dim=1))


def _norm(x: Tensor, gain: Tensor | None, eps: float) -> Tensor:
    return x if gain is None else x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * gain


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    pairs = cos.shape[-1]
    pair_axis, shape = (-1, (pairs, 2)) if interleaved else (-2, (2, pairs))
    a, b = x[..., : 2 * pairs].unflatten(-1, shape).unbind(pair_axis)
    turned = torch.stack([a * cos - b * sin, b * cos + a * sin], pair_axis).flatten(-2)
    return torch.cat([turned, x[..., 2 * pairs :]], -1)


def _per_head(scale: Tensor, heads: int) -> Tensor:
    return scale.reshape(-1, 1).repeat_interleave(heads // scale.numel(), dim=0)


def _store(cache: Tensor, slots: Tensor, rows: Tensor, scale: Tensor | None, padding_slot: int) -> None:
    pages, page_size, heads, _ = cache.shape
    if len(slots) == 0 or pages * page_size == 0:
        return
    if cache.element_size() == 1:
        rows = quantize(rows, 1.0 if scale is None else _per_head(scale, heads)).view(torch.uint8)
        cache = cache.view(torch.uint8)
    # Shapes must not depend on the data, so a skipped row repeats the write of the first live one.
    # If no row is live, one slot is rewritten with its own contents.
    live = (slots >= 0) & (slots < pages * page_size) & (slots != padding_slot)
    source = torch.where(live, torch.arange(len(slots), device=slots.device), live.int().argmax())
    target = slots[source].long().clamp(0, pages * page_size - 1)
    where = target // page_size, target % page_size
    cache[where] = torch.where(live.any(), rows[source].to(cache.dtype), cache[where])
