"""Random calls of `rope_norm_store`, and their FP64 oracle."""

import torch
from op_checks import (
    BF16,
    FP8,
    FP8_MAX,
    FP32,
    POISON,
    as_bytes,
    assert_rounded,
    is_poison,
    poisoned,
    poisoned_allocations,
    spread,
)

import hycore

POSITIONS = 4096
FP32_ERROR = 2e-6  # some 16 FP32 roundings, as a share of a head's largest value


def rope_call(
    device, tokens=5, *, heads=(8, 1), head_dim=128, rotary_dim=None, dtype=BF16, gains=FP32, table=FP32,
    cache=None, page_size=16, index=torch.int64, kv_scales=0, q_scales=0, **options,
):  # fmt: skip
    """Keyword arguments with shuffled slots and a poisoned cache. `*_scales` count the scales to draw."""
    q_heads, kv_heads = heads
    shape = tokens, q_heads + 2 * kv_heads
    qkv = torch.randn(*shape, head_dim, device=device) * spread((*shape, 1), device, octaves=4)
    pages = tokens // page_size + 4
    call = {
        "qkv": qkv.to(dtype).flatten(1),
        "positions": torch.randint(POSITIONS, (tokens,), dtype=index, device=device),
        "slot_mapping": torch.randperm(pages * page_size, device=device)[:tokens].to(index),
        "table": hycore.rope_table(POSITIONS, rotary_dim or head_dim, 10_000.0, device).to(table),
    }
    for name in "k_cache", "v_cache":
        call[name] = poisoned((pages, page_size, kv_heads, head_dim), cache or dtype, device)
    if gains is not None:
        call |= {name: spread(head_dim, device).to(gains) for name in ("q_weight", "k_weight")}
    if kv_scales:
        call |= {name: spread(kv_scales, device, octaves=2) / 16 for name in ("k_scale", "v_scale")}
    if q_scales:
        call |= {"quantize_q": True, "q_scale": spread(q_scales, device, octaves=2) / 16}
    return call | options


def split_heads(call):
    """Views of Q, K and V, each [T, heads, head_dim]."""
    qkv, (kv_heads, head_dim) = call["qkv"], call["k_cache"].shape[2:]
    if isinstance(qkv, torch.Tensor):
        qkv = qkv.flatten(1).tensor_split([-2 * kv_heads * head_dim, -kv_heads * head_dim], dim=1)
    return tuple(x.flatten(1).unflatten(1, (-1, head_dim)) for x in qkv)


def exact_qkv(call):
    cos, sin = call["table"][call["positions"]].double()[:, None].chunk(2, dim=-1)
    width = call["table"].shape[1]
    first, second = slice(0, width // 2), slice(width // 2, width)
    if call.get("interleaved"):
        first, second = slice(0, width, 2), slice(1, width, 2)

    def rotate(x):
        y = x.clone()
        y[..., first] = x[..., first] * cos - x[..., second] * sin
        y[..., second] = x[..., first] * sin + x[..., second] * cos
        return y

    def norm(x, gain):
        return (
            x if gain is None else gain * x / ((x * x).mean(-1, keepdim=True) + call.get("eps", 1e-5)).sqrt()
        )

    def prepare(x, gain):
        return rotate(norm(x, gain)) if call.get("norm_first", True) else norm(rotate(x), gain)

    q, k, v = (x.double() for x in split_heads(call))
    return prepare(q, call.get("q_weight")), prepare(k, call.get("k_weight")), v


def assert_heads(actual, exact, scale=None):
    """`actual` [T, heads, head_dim] is `exact / scale`, where neighbouring heads may share a scale."""
    if scale is not None:
        exact = exact / scale.repeat_interleave(exact.shape[1] // scale.shape[-1], dim=-1)[..., None]
    assert_rounded(actual, exact, slack=FP32_ERROR * exact.abs().amax(-1, keepdim=True))


def verify_query(call, exact, q, scale):
    assert q.dtype == (FP8 if call.get("quantize_q") else split_heads(call)[0].dtype)
    if not call.get("quantize_q"):
        assert scale is None
    elif "q_scale" in call:
        assert scale is call["q_scale"]
    else:
        largest = (exact.abs().amax(-1) / FP8_MAX).float()
        torch.testing.assert_close(scale, largest, rtol=FP32_ERROR, atol=1e-30)
        assert (scale > 0).all()
    assert_heads(q, exact, scale)


def verify_cache(call, name, exact):
    """The slots that were named hold their rows, and all others still hold poison."""
    cache, slots = call[f"{name}_cache"], call["slot_mapping"]
    stored = as_bytes(cache).view(cache.shape[0] * cache.shape[1], cache.shape[2], -1)
    slots = torch.arange(len(exact), device=cache.device) if slots is None else slots.long()
    live = (slots >= 0) & (slots < len(stored)) & (slots != call.get("padding_slot", -1))
    written = stored[slots[live]].view(FP8 if cache.dtype == torch.uint8 else cache.dtype)
    assert_heads(written, exact[: len(slots)][live], call.get(f"{name}_scale"))
    assert is_poison(stored.index_fill(0, slots[live], POISON)), f"a stray write to {name}_cache"


def verify_rope(call, result):
    q, k, v = exact_qkv(call)
    verify_query(call, q, *result)
    verify_cache(call, "k", k)
    verify_cache(call, "v", v)


def check_rope(call):
    with poisoned_allocations():
        result = hycore.rope_norm_store(**call)
    verify_rope(call, result)
    return result
