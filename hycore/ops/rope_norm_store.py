"""The attention prologue in one launch: QK-norm, RoPE, the paged cache write and an FP8 query."""

from typing import Any

import torch
from torch import Tensor

from hycore import reference
from hycore.ops.library import register
from hycore.reference.numerics import FP8
from hycore.reference.rope_norm_store import QKV


def rope_table(
    max_positions: int, rotary_dim: int, theta: float, device: torch.device | str | None = None
) -> Tensor:
    """FP32 [max_positions, rotary_dim]: each position's cosines, then its sines."""
    if rotary_dim <= 0 or rotary_dim % 2:
        raise ValueError(f"rotary_dim must be positive and even, got {rotary_dim}")
    if not 0 < theta < float("inf"):
        raise ValueError(f"theta must be positive and finite, got {theta}")
    exponents = torch.arange(0, rotary_dim, 2, dtype=torch.float64, device=device) / rotary_dim
    return table_from_frequencies(max_positions, theta**-exponents)


def table_from_frequencies(max_positions: int, frequencies: Tensor, magnitude: float = 1.0) -> Tensor:
    """The RoPE table for any frequencies [rotary_dim / 2]. Angles are formed in FP64 and rounded once."""
    if max_positions <= 0:
        raise ValueError(f"max_positions must be positive, got {max_positions}")
    angles = (
        torch.arange(max_positions, dtype=torch.float64, device=frequencies.device)[:, None] * frequencies
    )
    return torch.cat([(angles.cos() * magnitude).float(), (angles.sin() * magnitude).float()], -1)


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
    out: Tensor | None = None,
    out_scale: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Norm and rotate Q and K, write K and V to a paged cache, and return Q.

    Args:
        qkv: [T, (Hq + 2 Hkv) D], or a tuple of Q, K and V, each [T, H D] or [T, H, D].
        positions: [T] rows of `table`. A position outside it makes the token's Q and K NaN.
        slot_mapping: [at most T] `page * page_size + offset`. Tokens past its end, and slots outside the
            cache such as -1, write nothing. None puts token `t` in slot `t`.
        table: [max_positions, rotary_dim] from `rope_table`, in FP32 or the dtype of `qkv`. Channels past
            `rotary_dim` are not rotated.
        k_cache, v_cache: [pages, page_size, Hkv, D], in the dtype of `qkv` or in FP8 (also as uint8).
        q_weight, k_weight: [D] RMSNorm gains, in FP32 or the dtype of `qkv`. None means no norm.
        norm_first: norm before the rotation, as Hy3 does, or after it.
        interleaved: pair channels (2j, 2j + 1), as ERNIE does, rather than (j, j + rotary_dim / 2).
        k_scale, v_scale: FP32 [1] or [Hkv]. An FP8 cache stores `x / scale`; None means 1.
        quantize_q: return Q in FP8, divided by `q_scale` (FP32 [1], [Hkv] or [Hq]) if that is given, or
            else by a scale found for each token and head.
        padding_slot: one more slot that writes nothing, for engines that aim padding at slot 0.
        out, out_scale: where to put Q and the scales that were found.

    Returns:
        Q [T, Hq, D], and its scale: FP32 [T, Hq], the given `q_scale`, or None if it is not quantised.
    """
    options = (
        positions, slot_mapping, table, k_cache, v_cache, q_weight, k_weight, eps, norm_first, interleaved,
        k_scale, v_scale, quantize_q, q_scale, padding_slot,
    )  # fmt: skip
    finds_scales = quantize_q and q_scale is None
    if out is None and out_scale is None and isinstance(qkv, Tensor):
        out, found = _packed(qkv, *options)
        return out, found if finds_scales else q_scale

    q, k, v = _sources(qkv)
    if out is None:
        out = _empty_query(q, k is None, k_cache, quantize_q)
    if out_scale is None and finds_scales:
        out_scale = q.new_empty(out.shape[:2], dtype=torch.float32)
    _into(q, k, v, *options, out, out_scale)
    return out, out_scale if finds_scales else q_scale


def rope_norm(
    qkv: QKV, positions: Tensor, table: Tensor, kv_heads: int, head_dim: int, **options: Any
) -> tuple[Tensor, Tensor | None, Tensor, Tensor]:
    """`rope_norm_store` without a cache, and with the same options: returns Q, its scale, K and V.

    K and V are [T, kv_heads, head_dim], in FP8 if `k_scale` or `v_scale` is given.
    """
    if kv_heads <= 0 or head_dim <= 0:
        raise ValueError(f"kv_heads and head_dim must be positive, got {kv_heads} and {head_dim}")
    q = _sources(qkv)[0]
    scaled = options.get("k_scale") is not None or options.get("v_scale") is not None
    k, v = (q.new_empty((q.shape[0], 1, kv_heads, head_dim), dtype=FP8 if scaled else None) for _ in "kv")
    return *rope_norm_store(qkv, positions, None, table, k, v, **options), k.squeeze(1), v.squeeze(1)


def _sources(qkv: QKV) -> tuple[Tensor, Tensor | None, Tensor | None]:
    if isinstance(qkv, Tensor):
        return qkv, None, None
    if len(qkv) != 3:
        raise ValueError(f"qkv must be one tensor or three, got {len(qkv)}")
    return qkv


def _empty_query(q: Tensor, packed: bool, k_cache: Tensor, quantize_q: bool) -> Tensor:
    if k_cache.dim() != 4 or k_cache.shape[3] == 0:
        raise ValueError(f"k_cache must be [pages, page_size, heads, head_dim], got {list(k_cache.shape)}")
    if q.dim() not in (2, 3):
        raise ValueError(f"qkv must have 2 or 3 dimensions, got {list(q.shape)}")
    kv_heads, head_dim = k_cache.shape[2:]
    heads = q.shape[1] if q.dim() == 3 else q.shape[1] // head_dim
    heads = max(0, heads - 2 * kv_heads) if packed else heads
    return q.new_empty((q.shape[0], heads, head_dim), dtype=FP8 if quantize_q else None)


def _portable(qkv: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
    query, scale = reference.rope_norm_store(qkv, *options)
    given = options[-2]
    found = qkv.new_empty(0, dtype=torch.float32) if scale is None or given is not None else scale
    return query.contiguous(), found.contiguous()


def _fake(qkv: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
    _, _, _, k_cache, *_, quantize_q, q_scale, _ = options
    query = _empty_query(qkv, True, k_cache, quantize_q)
    return query, qkv.new_empty(query.shape[:2] if quantize_q and q_scale is None else 0, dtype=torch.float32)


def _portable_into(q: Tensor, k: Tensor | None, v: Tensor | None, *args: Any) -> None:
    *options, out, out_scale = args
    query, scale = reference.rope_norm_store(q if k is None or v is None else (q, k, v), *options)
    out.copy_(query)
    if out_scale is not None:
        out_scale.copy_(scale)


_packed = register("rope_norm_store", _portable, _fake)
_into = register("rope_norm_store_into", _portable_into, fake=lambda *args: None)
