"""Where each tensor of a published checkpoint belongs in one rank's model."""

from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from hycore.checkpoint import names
from hycore.checkpoint.adapter import Update
from hycore.checkpoint.catalog import SCALAR
from hycore.checkpoint.cuts import Cut
from hycore.checkpoint.upload import copy_into
from hycore.layers import MLP, Attention, Embedding, Linear, MoE, RMSNorm
from hycore.layers.fp8 import blocks
from hycore.models import Config, Model
from hycore.models.draft import DraftHead
from hycore.models.layer import DecoderLayer
from hycore.parallel import Shard, Slice
from hycore.reference.numerics import FP8_BLOCK

Shape = tuple[int, ...]


class Target(NamedTuple):
    padded: Tensor
    """The rank's part of the tensor, with its padding. It is empty for another rank's expert."""
    shapes: list[Shape]
    """The shapes that the tensor may have in a file, the published one first."""
    role: Literal["weight", "weight_scale", "input_scale", "cache_scale"] = "weight"
    cut: Cut | None = None
    owner: Linear | MoE | None = None
    """The layer whose format it shares, if it is a matrix that may be FP8."""
    arrange: Callable[[Tensor], Tensor] | None = None

    @property
    def view(self) -> Tensor:
        """What takes the part's elements in their order, or repeats of them."""
        return self.cut.unpadded(self.padded) if self.cut else self.padded

    def reset(self) -> None:
        """Fill the padding, and the scales that a file may leave out or only raise."""
        if self.role in ("input_scale", "cache_scale") or self.view.shape != self.padded.shape:
            self.padded.fill_(0 if self.role in ("weight", "input_scale") else 1)

    def part_of(self, whole: Tensor) -> Tensor:
        return self.cut.take(whole) if self.cut and whole.numel() > 1 else whole

    def place(self, part: Tensor) -> None:
        view = self.view
        copy_into(view, part.reshape(view.shape if part.numel() == view.numel() else -1))

    def write(self, stored: Tensor, update: Update | None) -> None:
        if self.role == "input_scale":  # stacked matrices read one input, so the largest scale serves all
            self.view.clamp_(min=stored.item())
            return
        if update is not None and self.cut is None:  # the update has the shape in the file
            stored, update = update.added_to(stored, None), None
        part = self.part_of(self.arrange(stored) if self.arrange else stored)
        self.place(part if update is None else update.added_to(part.to(self.view.device), self.cut))


Targets = Iterator[tuple[str, Target]]


def trunk_parts(model: Model) -> dict[str, nn.Module]:
    """The modules that the rank holds, under their published names."""
    layers = dict(zip(map(names.layer_name, model.shard.layers), model.layers, strict=True))
    parts = {names.EMBEDDING: model.embedding, **layers, names.NORM: model.norm, names.HEAD: model.head}
    return {name: part for name, part in parts.items() if part is not None}


def draft_parts(draft: DraftHead, config: Config) -> dict[str, nn.Module]:
    called = names.draft_names(config, draft.index)
    parts = {
        names.EMBEDDING: draft.embedding,
        f"{called.embedding_norm}.weight": draft.embedding_norm,
        f"{called.hidden_norm}.weight": draft.hidden_norm,
        called.projection: draft.projection,
        called.layer: draft.layer,
        f"{called.layer}.final_layernorm.weight": draft.norm,
    }
    return {name: part for name, part in parts.items() if part is not None}


def trunk_targets(model: Model) -> dict[str, Target]:
    return targets_of(trunk_parts(model), model.config, model.shard)


def draft_targets(draft: DraftHead, config: Config) -> dict[str, Target]:
    return targets_of(draft_parts(draft, config), config, draft.shard)


def targets_of(parts: dict[str, nn.Module], config: Config, shard: Shard) -> dict[str, Target]:
    found: dict[str, Target] = {}
    for name, part in parts.items():
        if isinstance(part, DecoderLayer):
            found.update(_layer(name, part, config, shard))
        elif isinstance(part, RMSNorm):
            found[name] = _whole(part.weight)
        elif isinstance(part, Embedding):
            shape = config.vocab_size, config.hidden_size
            found[name] = Target(part.weight, [shape], cut=Cut.of(config.vocab_size, shard.vocab))
        else:
            assert isinstance(part, Linear)
            found.update(_draft_projection(name, part, config))
    return found


def _whole(view: Tensor) -> Target:
    return Target(view, [tuple(view.shape)])


def _draft_projection(name: str, projection: Linear, config: Config) -> Targets:
    size = config.hidden_size
    for key, target in _by_rows(projection, {name: (size, Cut("rows", size, range(size)))}):
        if not config.is_hy3 and not projection.fp8:  # the 300B stores it transposed
            target = target._replace(
                shapes=[(size, 2 * size), (2 * size, size)],
                cut=None,
                arrange=lambda x: x if len(x) == size else x.T,
            )
        yield key, target


def _layer(name: str, layer: DecoderLayer, config: Config, shard: Shard) -> Targets:
    yield f"{name}.input_layernorm.weight", _whole(layer.attention_norm.weight)
    yield from _attention(f"{name}.self_attn", layer.attention, config, shard)
    yield f"{name}.post_attention_layernorm.weight", _whole(layer.mlp_norm.weight)
    if isinstance(layer.mlp, MoE):
        yield from _moe(name, layer.mlp, config, shard)
    else:
        yield from _mlp(f"{name}.mlp", layer.mlp, Cut.of(config.dense_width, shard.dense_width))


def _attention(name: str, attention: Attention, config: Config, shard: Shard) -> Targets:
    def rows(heads: int, part: Slice) -> tuple[int, Cut]:
        return part.size * config.head_dim, Cut.of(heads, part, config.head_dim)

    q, kv = rows(config.heads, shard.heads), rows(config.kv_heads, shard.kv_heads)
    yield from _by_rows(attention.qkv, {f"{name}.q_proj": q, f"{name}.k_proj": kv, f"{name}.v_proj": kv})
    yield from _by_columns(f"{name}.o_proj", attention.out, q[1])
    for letter, gain in ("q", attention.q_gain), ("k", attention.k_gain):
        if gain is not None:
            yield f"{name}.{letter}_norm.weight", _whole(gain)
    shapes, cut = (
        [*SCALAR, (config.kv_heads,), (config.kv_heads, 1, 1)],
        Cut.of(config.kv_heads, shard.kv_heads),
    )
    for letter, scale in ("k", attention.k_scale), ("v", attention.v_scale):
        yield f"{name}.{letter}_cache.scale", Target(scale[:, None], shapes, "cache_scale", cut)


def _mlp(name: str, mlp: MLP, cut: Cut) -> Targets:
    half = mlp.down.weight.shape[1], cut
    yield from _by_rows(mlp.gate_up, {f"{name}.gate_proj": half, f"{name}.up_proj": half})
    yield from _by_columns(f"{name}.down_proj", mlp.down, cut)


def _by_rows(linear: Linear, parts: dict[str, tuple[int, Cut]]) -> Targets:
    """The stored matrices that stand one above the other in a layer, each with its padded height there."""
    stop = 0
    for name, (height, cut) in parts.items():
        start, stop = stop, stop + height
        scale = None if linear.scale is None else linear.scale.T[start:stop]
        yield from _matrix(name, cut, linear, linear.weight[start:stop], scale, linear.input_scale)


def _by_columns(name: str, linear: Linear, cut: Cut) -> Targets:
    scale = None if linear.scale is None else linear.scale.T
    return _matrix(name, cut.as_columns(), linear, linear.weight, scale, linear.input_scale)


def _moe(name: str, moe: MoE, config: Config, shard: Shard) -> Targets:
    assert config.moe is not None
    family, experts, width = names.moe_names(config), config.moe.experts, config.moe.width
    yield f"{name}.{family.router}", _whole(moe.router.weight)
    bias_shapes: list[Shape] = [(experts,), (1, experts)]
    yield (
        f"{name}.{family.bias}",
        Target(moe.router.bias, bias_shapes if config.is_hy3 else bias_shapes[::-1]),
    )
    # Other ranks' experts have targets too: their input scales count, and their headers are checked.
    cut = Cut.of(width, shard.expert_width)
    slots = {e: slice(i, i + 1) for i, e in enumerate(moe.slots.held if moe.slots else range(experts))}
    for e in range(experts):
        yield from _experts(f"{name}.mlp.experts.{e}", moe, slots.get(e, slice(0)), cut)
    shared = f"{name}.{family.shared}"
    if moe.shared_experts:
        yield from _experts(
            shared, moe, slice(moe.routed_experts, None), cut._replace(runs=moe.shared_experts)
        )
    if moe.shared_mlp is not None:
        length, size = config.moe.shared_experts * width, moe.shared_mlp.down.weight.shape[1]
        yield from _mlp(shared, moe.shared_mlp, Cut.of(length, Slice.nth(length, size, shard.index)))


def _experts(name: str, moe: MoE, experts: slice, cut: Cut) -> Targets:
    """One MLP of the files, whose channels are dealt out to these experts."""
    scales = (None, None) if moe.gate_up_scale is None else moe.gate_up_scale[experts].chunk(2, 1)
    for part, weight, scale in zip(("gate", "up"), moe.gate_up[experts].chunk(2, 1), scales, strict=True):
        if scale is not None and scale.dim() == 2:
            scale = scale[..., None]
        yield from _matrix(f"{name}.{part}_proj", cut, moe, weight, scale, moe.input_scale)
    scale, input_scale = (None if x is None else x[experts] for x in (moe.down_scale, moe.hidden_scale))
    if scale is not None and scale.dim() == 3:
        scale = scale.transpose(0, 1)
    down = moe.down[experts].transpose(0, 1)
    yield from _matrix(f"{name}.down_proj", cut.as_columns(), moe, down, scale, input_scale)


def _matrix(
    name: str, cut: Cut, owner: Linear | MoE, weight: Tensor, scale: Tensor | None, input_scale: Tensor | None
) -> Targets:
    by_rows = cut.axis == "rows"
    rows, columns = (cut.total, weight.shape[-1]) if by_rows else (len(weight), cut.total)
    yield f"{name}.weight", Target(weight, [(rows, columns)], cut=cut, owner=owner)
    if owner.fp8 is None or scale is None:
        return
    scaling, each_row = owner.fp8.scaling, isinstance(owner, Linear)  # which has a scale for every row

    def to_each_row(x: Tensor) -> Tensor:
        return torch.repeat_interleave(x, FP8_BLOCK, 0)[:rows]

    if scaling == "block":
        target = Target(
            scale,
            [(blocks(rows), blocks(columns))],
            "weight_scale",
            cut if by_rows and each_row else cut.in_blocks(),
            arrange=to_each_row if each_row else None,
        )
    else:
        shapes: list[Shape] = SCALAR if scaling == "tensor" else [(rows, 1), (rows,), *SCALAR]
        is_cut = by_rows and (each_row or scaling == "row")
        target = Target(scale, shapes, "weight_scale", cut if is_cut else None)
    yield f"{name}.weight_scale", target
    if input_scale is not None:
        yield f"{name}.input_scale", Target(input_scale, SCALAR, "input_scale")
