"""Where each tensor of a published checkpoint belongs in the model."""

from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from hycore.checkpoint import names
from hycore.layers import MLP, Attention, Linear, MoE
from hycore.layers.fp8 import blocks
from hycore.models import Config, Model
from hycore.models.draft import DraftHead
from hycore.models.layer import DecoderLayer
from hycore.reference.numerics import FP8_BLOCK

Shape = tuple[int, ...]
SCALAR: list[Shape] = [(), (1,), (1, 1)]


class Target(NamedTuple):
    view: Tensor
    """The part of the model that takes the tensor's elements in their order, or repeats of them."""
    shapes: list[Shape]
    """The shapes that it may have in a file, the published one first."""
    role: Literal["weight", "weight_scale", "input_scale", "cache_scale"] = "weight"
    owner: Linear | MoE | None = None
    """The layer whose format it shares, if it is a matrix that may be FP8."""
    arrange: Callable[[Tensor], Tensor] | None = None

    def reset(self) -> None:
        if self.role in ("input_scale", "cache_scale"):
            self.view.fill_(0 if self.role == "input_scale" else 1)

    def write(self, tensor: Tensor) -> None:
        if (
            self.role == "input_scale"
        ):  # stacked matrices read one input, so the largest scale serves them all
            self.view.clamp_(min=tensor.item())
            return
        tensor = self.arrange(tensor) if self.arrange else tensor
        self.view.copy_(tensor.reshape(self.view.shape if tensor.numel() == self.view.numel() else -1))


Targets = Iterator[tuple[str, Target]]


def trunk_targets(model: Model) -> dict[str, Target]:
    found = {names.EMBEDDING: _whole(model.embedding.weight), "model.norm.weight": _whole(model.norm.weight)}
    if model.head is not None:
        found[names.HEAD] = _whole(model.head.weight)
    for i, layer in enumerate(model.layers):
        assert isinstance(layer, DecoderLayer)
        found.update(_layer(names.layer_name(i), layer, model.config))
    return found


def draft_targets(draft: DraftHead, config: Config) -> dict[str, Target]:
    called = names.draft_names(config, draft.index)
    found = {
        f"{called.embedding_norm}.weight": _whole(draft.embedding_norm.weight),
        f"{called.hidden_norm}.weight": _whole(draft.hidden_norm.weight),
        **dict(_linear(draft.projection, {called.projection: config.hidden_size})),
        **dict(_layer(called.layer, draft.layer, config)),
    }
    if draft.norm is not None:
        found[f"{called.layer}.final_layernorm.weight"] = _whole(draft.norm.weight)
    if not config.is_hy3 and not draft.projection.fp8:  # the 300B stores its projection transposed
        name, size = f"{called.projection}.weight", config.hidden_size
        found[name] = found[name]._replace(
            shapes=[(size, 2 * size), (2 * size, size)], arrange=lambda x: x if len(x) == size else x.T
        )
    return found


def _whole(view: Tensor) -> Target:
    return Target(view, [tuple(view.shape)])


def _layer(name: str, layer: DecoderLayer, config: Config) -> Targets:
    yield f"{name}.input_layernorm.weight", _whole(layer.attention_norm.weight)
    yield from _attention(f"{name}.self_attn", layer.attention)
    yield f"{name}.post_attention_layernorm.weight", _whole(layer.mlp_norm.weight)
    if isinstance(layer.mlp, MoE):
        yield from _moe(name, layer.mlp, config)
    else:
        yield from _mlp(f"{name}.mlp", layer.mlp)


def _attention(name: str, attention: Attention) -> Targets:
    heads = {"q": attention.heads, "k": attention.kv_heads, "v": attention.kv_heads}
    yield from _linear(attention.qkv, {f"{name}.{x}_proj": n * attention.head_dim for x, n in heads.items()})
    yield from _linear(attention.out, {f"{name}.o_proj": len(attention.out.weight)})
    for letter, gain in ("q", attention.q_gain), ("k", attention.k_gain):
        if gain is not None:
            yield f"{name}.{letter}_norm.weight", _whole(gain)
    for letter, scale in ("k", attention.k_scale), ("v", attention.v_scale):
        shapes = [*SCALAR, (len(scale),), (len(scale), 1, 1)]
        yield f"{name}.{letter}_cache.scale", Target(scale, shapes, "cache_scale")


def _mlp(name: str, mlp: MLP) -> Targets:
    hidden_size, width = mlp.down.weight.shape
    yield from _linear(mlp.gate_up, {f"{name}.gate_proj": width, f"{name}.up_proj": width})
    yield from _linear(mlp.down, {f"{name}.down_proj": hidden_size})


def _linear(linear: Linear, parts: dict[str, int]) -> Targets:
    """The stored matrices, by name and height, that stand one above the other in a layer."""
    stop = 0
    for name, height in parts.items():
        start, stop = stop, stop + height
        scale = None if linear.scale is None else linear.scale.T[start:stop]
        shape = height, linear.weight.shape[1]
        yield from _matrix(name, shape, linear, linear.weight[start:stop], scale, linear.input_scale)


def _moe(name: str, moe: MoE, config: Config) -> Targets:
    family, routed = names.moe_names(config), moe.routed_experts
    yield f"{name}.{family.router}", _whole(moe.router.weight)
    bias_shapes: list[Shape] = [(routed,), (1, routed)]
    yield (
        f"{name}.{family.bias}",
        Target(moe.router.bias, bias_shapes if config.is_hy3 else bias_shapes[::-1]),
    )
    for e in range(routed):
        yield from _experts(f"{name}.mlp.experts.{e}", moe, slice(e, e + 1))
    if moe.shared_experts:
        yield from _experts(f"{name}.{family.shared}", moe, slice(routed, None))
    if moe.shared_mlp is not None:
        yield from _mlp(f"{name}.{family.shared}", moe.shared_mlp)


def _experts(name: str, moe: MoE, experts: slice) -> Targets:
    """One MLP of the files, whose channels are dealt out to these experts."""
    down = moe.down[experts]
    count, hidden_size, width = down.shape
    scales = (None, None) if moe.gate_up_scale is None else moe.gate_up_scale[experts].chunk(2, 1)
    for part, weight, scale in zip(("gate", "up"), moe.gate_up[experts].chunk(2, 1), scales, strict=True):
        yield from _matrix(
            f"{name}.{part}_proj", (count * width, hidden_size), moe, weight, scale, moe.input_scale
        )
    scale, input_scale = (None if x is None else x[experts] for x in (moe.down_scale, moe.hidden_scale))
    if scale is not None and scale.dim() == 3:
        scale = scale.transpose(0, 1)
    yield from _matrix(
        f"{name}.down_proj", (hidden_size, count * width), moe, down.transpose(0, 1), scale, input_scale
    )


def _matrix(
    name: str,
    shape: tuple[int, int],
    owner: Linear | MoE,
    weight: Tensor,
    scale: Tensor | None,
    input_scale: Tensor | None,
) -> Targets:
    yield f"{name}.weight", Target(weight, [shape], owner=owner)
    if owner.fp8 is None or scale is None:
        return
    rows, columns = shape

    def to_each_row(x: Tensor) -> Tensor:
        return torch.repeat_interleave(x, FP8_BLOCK, 0)[:rows]

    shapes: list[Shape] = SCALAR if owner.fp8.scaling == "tensor" else [(rows, 1), (rows,), *SCALAR]
    arrange = None
    if owner.fp8.scaling == "block":
        shapes, arrange = (
            [(blocks(rows), blocks(columns))],
            to_each_row if isinstance(owner, Linear) else None,
        )
    yield f"{name}.weight_scale", Target(scale, shapes, "weight_scale", arrange=arrange)
    if input_scale is not None:
        yield f"{name}.input_scale", Target(input_scale, SCALAR, "input_scale")
