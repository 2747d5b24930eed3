"""Where each tensor of a published checkpoint belongs in the model."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from hycore.layers import Attention, MoE
from hycore.models import Config, Model
from hycore.models.decoder import DecoderLayer

HEAD = "lm_head.weight"


class Target(NamedTuple):
    view: Tensor
    """The part of a parameter that takes the tensor's elements, in their order."""
    shape: tuple[int, ...]
    """The tensor's shape in the file."""


Targets = Iterator[tuple[str, Target]]


def targets(model: Model) -> dict[str, Target]:
    """Every tensor that the model needs, by its name in the files."""
    found = {
        "model.embed_tokens.weight": _whole(model.embedding.weight),
        "model.norm.weight": _whole(model.norm.weight),
    }
    if model.head is not None:
        found[HEAD] = _whole(model.head.weight)
    for i, layer in enumerate(model.layers):
        assert isinstance(layer, DecoderLayer)
        found.update((_layer_prefix(i) + name, target) for name, target in _layer(layer))
    return found


def is_unused(name: str, config: Config) -> bool:
    """Whether a tensor belongs in such a checkpoint although the model does not need it."""
    mtp_prefixes = tuple(_layer_prefix(config.layers + i) for i in range(config.mtp_layers))
    return name.startswith(mtp_prefixes) or (config.tied_head and name == HEAD)


def _layer_prefix(index: int) -> str:
    return f"model.layers.{index}."


def _whole(view: Tensor) -> Target:
    return Target(view, tuple(view.shape))


def _layer(layer: DecoderLayer) -> Targets:
    yield "input_layernorm.weight", _whole(layer.attention_norm.weight)
    yield from _attention(layer.attention)
    yield "post_attention_layernorm.weight", _whole(layer.mlp_norm.weight)
    if isinstance(layer.mlp, MoE):
        yield from _moe(layer.mlp)
    else:
        yield from _mlp("mlp", layer.mlp.gate_up.weight[None], layer.mlp.down.weight[None])


def _attention(attention: Attention) -> Targets:
    rows = [heads * attention.head_dim for heads in (attention.heads, attention.kv_heads, attention.kv_heads)]
    for letter, view in zip("qkv", attention.qkv.weight.split(rows), strict=True):
        yield f"self_attn.{letter}_proj.weight", _whole(view)
    yield "self_attn.o_proj.weight", _whole(attention.out.weight)
    for letter, gain in ("q", attention.q_gain), ("k", attention.k_gain):
        if gain is not None:
            yield f"self_attn.{letter}_norm.weight", _whole(gain)


def _moe(moe: MoE) -> Targets:
    yield "mlp.router.gate.weight", _whole(moe.router.weight)
    yield "mlp.expert_bias", _whole(moe.router.bias)
    routed = moe.routed_experts
    for e in range(routed):
        yield from _mlp(f"mlp.experts.{e}", moe.gate_up[e : e + 1], moe.down[e : e + 1])
    if moe.shared_experts:
        yield from _mlp("mlp.shared_mlp", moe.gate_up[routed:], moe.down[routed:])


def _mlp(prefix: str, gate_up: Tensor, down: Tensor) -> Targets:
    """One MLP of the files, whose channels are dealt out to the experts [n, 2 I, K] and [n, K, I]."""
    experts, hidden_size, width = down.shape
    gate, up = gate_up.chunk(2, 1)
    yield f"{prefix}.gate_proj.weight", Target(gate, (experts * width, hidden_size))
    yield f"{prefix}.up_proj.weight", Target(up, (experts * width, hidden_size))
    yield f"{prefix}.down_proj.weight", Target(down.transpose(0, 1), (hidden_size, experts * width))
