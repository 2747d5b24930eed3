"""A shape's experts: random weights in each format, vLLM's calls on them, and their FP64 result.

`fp8` has a scale per tensor and static activation scales, `fp8-dynamic` a scale per channel and per token,
and `fp8-block` a scale per 128 x 128 weights and per 128 activations.
"""

import math
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu

from hycore import reference
from hycore.reference.numerics import FP8, FP8_BLOCK, FP8_MAX

from .case import Setting

FP8_DEVIATION = 32  # of the stored values: far from both ends of the FP8 range
LARGEST_INPUT, LARGEST_HIDDEN = 8, 64

# Rows, columns and depth of a tile, warps and stages: for experts with at most 16 rows each, and with more.
TILE_KEYS = "BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K", "num_warps", "num_stages"
SHORT_TILES = (
    (16, 32, 256, 4, 4),
    (16, 64, 64, 4, 4),
    (16, 64, 128, 4, 4),
    (16, 128, 128, 4, 3),
    (32, 128, 64, 4, 4),
)
TALL_TILES = (64, 128, 64, 4, 4), (64, 128, 128, 4, 3), (128, 128, 64, 8, 4), (128, 256, 64, 8, 4)


class Projection:
    """For each expert, `parts` matrices [rows, columns] above one another, that keep a variance near 1."""

    def __init__(self, setting: Setting, count: int, parts: int, rows: int, columns: int) -> None:
        self.blocked, self.parts = setting.format == "fp8-block", parts
        dtype, deviation = (FP8, FP8_DEVIATION) if setting.fp8 else (setting.dtype, columns**-0.5)
        self.weight = torch.empty(count, parts * rows, columns, dtype=dtype, device=setting.device)
        for some in self.weight.split(16):
            some.copy_(torch.empty_like(some, dtype=setting.dtype).normal_(std=deviation))

        self.scale: Tensor | None = None
        if setting.fp8:
            size = {
                "fp8": (),
                "fp8-dynamic": (parts * rows, 1),
                "fp8-block": (parts * math.ceil(rows / FP8_BLOCK), math.ceil(columns / FP8_BLOCK)),
            }[setting.format]
            self.scale = setting.near_one(count, *size) * (columns**-0.5 / FP8_DEVIATION)

    def dequantised(self, expert: int) -> Tensor:
        matrix = self.weight[expert].double()
        if self.scale is None:
            return matrix
        if not self.blocked:
            return matrix.mul_(self.scale[expert])
        for part, scale in zip(matrix.chunk(self.parts), self.scale[expert].chunk(self.parts), strict=True):
            part *= torch.kron(scale, scale.new_ones(FP8_BLOCK, FP8_BLOCK))[: len(part), : part.shape[1]]
        return matrix


class Experts:
    """This GPU's routed experts, then `shared` experts that take every token."""

    def __init__(self, setting: Setting, shared: int = 0) -> None:
        shape, device = setting.shape, setting.device
        self.setting, self.routed, self.shared = setting, shape.local_experts, shared
        self.gate_up = Projection(setting, self.routed + shared, 2, shape.width, shape.hidden)
        self.down = Projection(setting, self.routed + shared, 1, shape.hidden, shape.width)
        for scale in self.gate_up.scale, self.down.scale:
            if scale is not None and shared:  # the shared experts are slices of one MLP
                scale[self.routed :] = scale[-1].clone()

        ids = torch.arange(shape.experts, dtype=torch.int32, device=device)
        self.expert_map = ids.masked_fill(ids >= self.routed, -1) if shape.ranks > 1 else None
        self.input_scale, self.hidden_scale = (
            torch.full((1,), largest / FP8_MAX, device=device) if setting.format == "fp8" else None
            for largest in (LARGEST_INPUT, LARGEST_HIDDEN)
        )
        self.options: dict[str, Any] = {
            "gate_up_scale": self.gate_up.scale,
            "down_scale": self.down.scale,
            "expert_map": self.expert_map,
            "input_scale": self.input_scale,
            "hidden_scale": self.hidden_scale,
            "shared_experts": shared,
        }

    def work(self, ids: Tensor) -> tuple[float, float]:
        """Mean bytes and operations of calls with ids [calls, T, k]. Only experts that are hit count."""
        calls, tokens, _ = ids.shape
        hit = torch.zeros(calls, self.setting.shape.experts, device=ids.device)
        hit.scatter_(1, ids.flatten(1).long(), 1)
        experts = float(hit[:, : self.routed].sum()) / calls + self.shared
        rows = int((ids < self.routed).sum()) / calls + tokens * self.shared
        size = self.gate_up.weight[0].numel() + self.down.weight[0].numel()
        activations = 2 * tokens * self.setting.shape.hidden * self.setting.dtype.itemsize
        return experts * size * self.down.weight.itemsize + activations, 2 * rows * size

    def exact(self, x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        """The result in FP64, from dequantised weights and activations that are never rounded."""
        x = x.double()

        def expert(e: int, rows: Tensor) -> Tensor:
            gate, up = (rows @ self.gate_up.dequantised(e).T).chunk(2, -1)
            return (silu(gate) * up) @ self.down.dequantised(e).T

        plan = reference.dispatch(ids, self.routed, self.expert_map)
        rows = x[plan.tokens]
        for e, (start, stop) in enumerate(pairwise(plan.offsets.tolist())):
            if start < stop:
                rows[start:stop] = expert(e, rows[start:stop])
        shared = (expert(self.routed + e, x) for e in range(self.shared))
        return sum(shared, reference.combine(rows, weights, plan))

    def vllm_routed(self, tokens: int, tune: bool) -> dict[str, Callable[[Tensor, Tensor, Tensor], Tensor]]:
        """vLLM's Triton path, as a function of `x`, weights and ids, for each tile to try."""
        from vllm.model_executor.layers.fused_moe import override_config
        from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts_impl

        setting, shape = self.setting, self.setting.shape
        w1, w2, w1_scale, w2_scale = (
            None if tensor is None else tensor[: self.routed]
            for tensor in (self.gate_up.weight, self.down.weight, self.gate_up.scale, self.down.scale)
        )
        options = {
            "global_num_experts": shape.experts,
            "expert_map": self.expert_map,
            "use_fp8_w8a8": setting.fp8,
            "per_channel_quant": setting.format == "fp8-dynamic",
            "block_shape": [FP8_BLOCK, FP8_BLOCK] if setting.format == "fp8-block" else None,
            "w1_scale": w1_scale,
            "w2_scale": w2_scale,
            "a1_scale": self.input_scale,
            "a2_scale": self.hidden_scale,
        }

        def run(config: dict[str, int] | None, x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
            # Also for the default: vLLM leaves an override in force when a call under it raises.
            with override_config(config):
                return fused_experts_impl(x, w1, w2, weights, ids, **options)

        configs: dict[str, dict[str, int] | None] = {"default": None}
        if tune:
            short = tokens * shape.top_k <= 16 * shape.experts
            for tile in SHORT_TILES if short else TALL_TILES:
                config = dict(zip(TILE_KEYS, tile, strict=True), GROUP_SIZE_M=1 if short else 16, SPLIT_K=1)
                configs["x".join(map(str, tile[:3]))] = config
        return {name: partial(run, config) for name, config in configs.items()}
