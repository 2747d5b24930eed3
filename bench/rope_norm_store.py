"""QK-norm, RoPE and the cache write. `fp8` is an FP8 cache, and an FP8 query scaled per token and head."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import hycore
from hycore import reference
from hycore.reference.numerics import FP8

from .case import (
    Call,
    Case,
    Setting,
    Variants,
    compile_afresh,
    input_sets,
    relative_errors,
    rounding_tolerance,
)
from .shapes import Shape

PAGE_SIZE = 64
FIRST_POSITION = 100  # position 0 would rotate nothing
EPS = 1e-5


class RopeNormStore(Case):
    operator = "rope_norm_store"
    formats = ("bf16", "fp16", "fp8")
    default_shapes = ("hy3-tp8", "hy3")
    default_tokens = (1, 64, 256, 2048, 8192, 32768)

    def __init__(self, setting: Setting, tokens: int) -> None:
        super().__init__(setting, tokens)
        assert self.shape.heads
        self.q_heads, self.kv_heads = self.shape.heads
        size, device = self.shape.head_size, setting.device
        self.slots = torch.arange(tokens, device=device)
        self.positions = self.slots + FIRST_POSITION
        self.table = hycore.rope_table(FIRST_POSITION + tokens, size, 1e6, device)
        self.q_weight, self.k_weight = (setting.near_one(size).to(setting.dtype) for _ in "qk")
        self.cache_scale = torch.ones(1, device=device)

        def cache() -> Tensor:
            dtype = torch.uint8 if setting.fp8 else setting.dtype
            return torch.empty(
                tokens // PAGE_SIZE + 1, PAGE_SIZE, self.kv_heads, size, dtype=dtype, device=device
            )

        row = (self.q_heads + 2 * self.kv_heads) * size
        self.inputs = [
            (setting.randn(tokens, row), cache(), cache()) for _ in range(input_sets(2 * tokens * row))
        ]
        written = row + 4 * self.q_heads if setting.fp8 else 2 * row
        self.bytes_moved = tokens * (2 * row + 4 * size + written)
        # vLLM rounds the table, the norm, its product with the gain, and the result.
        self.tolerance = rounding_tolerance(FP8, 2) if setting.fp8 else rounding_tolerance(setting.dtype, 4)

    @classmethod
    def label(cls, shape: Shape) -> str | None:
        return shape.heads_label

    def hycore(self) -> Variants:
        return {"fused": self._calls_to(hycore.rope_norm_store)}

    def compiled(self) -> Variants:
        return {"reference": self._calls_to(compile_afresh(reference.rope_norm_store))}

    def _calls_to(self, function: Callable[..., Any]) -> list[Call]:
        fp8 = self.setting.fp8
        scale = self.cache_scale if fp8 else None

        def call(qkv: Tensor, k_cache: Tensor, v_cache: Tensor) -> Any:
            return function(
                qkv, self.positions, self.slots, self.table, k_cache, v_cache, self.q_weight, self.k_weight,
                EPS, k_scale=scale, v_scale=scale, quantize_q=fp8,
            )  # fmt: skip

        return self.calls(call)

    def vllm(self, tune: bool) -> Variants:
        """vLLM has only static query scales, which are 1 here."""
        from vllm import _custom_ops as ops

        fp8, size, one = self.setting.fp8, self.shape.head_size, self.cache_scale
        gains, heads = (self.q_weight, self.k_weight), (self.q_heads, self.kv_heads, self.kv_heads)
        cache_dtype, narrow_table = "fp8" if fp8 else "auto", self.table.to(self.setting.dtype)

        def fused(qkv: Tensor, *caches: Tensor) -> tuple[Tensor, None]:
            q, _, _ = ops.fused_qknorm_rope_cache(
                qkv, *gains, narrow_table, self.positions, self.slots, *caches,
                num_q_heads=self.q_heads, num_kv_heads=self.kv_heads, head_dim=size, rotary_dim=size, eps=EPS,
                q_dtype=FP8 if fp8 else None, kv_cache_dtype=cache_dtype, k_scale=one, v_scale=one,
            )  # fmt: skip
            return q, None

        def chain(qkv: Tensor, *caches: Tensor) -> tuple[Tensor, None]:
            ops.fused_qk_norm_rope(
                qkv, *heads, size, EPS, *gains, self.table, is_neox=True, position_ids=self.positions
            )
            q, k, v = qkv.unflatten(1, (-1, size)).split(heads, 1)
            ops.reshape_and_cache_flash(k, v, *caches, self.slots, cache_dtype, one, one)
            return ops.scaled_fp8_quant(q.flatten(1), one)[0] if fp8 else q, None

        return {"fused": self.calls(fused), "chain": self.calls(chain)}

    def errors(self, call: Call) -> Tensor:
        qkv, *caches = self.inputs[0]
        rows = qkv[self.sample].double()  # before the call, as vLLM's chain works in place
        k, v = rows.new_zeros(2, len(rows), 1, self.kv_heads, self.shape.head_size)
        q, _ = reference.rope_norm_store(
            rows, self.positions[self.sample], None, self.table, k, v, self.q_weight, self.k_weight, EPS
        )

        for cache in caches:
            cache.zero_()
        query, scale = call()
        query = query[self.sample].double().reshape(q.shape)
        if scale is not None:
            query *= scale[self.sample, :, None]
        stored = [cache.flatten(0, 1)[: self.tokens][self.sample] for cache in caches]
        stored = [(x.view(FP8) if self.setting.fp8 else x).double() for x in stored]
        return relative_errors(torch.cat([query, *stored], 1), torch.cat([q, k[:, 0], v[:, 0]], 1))
