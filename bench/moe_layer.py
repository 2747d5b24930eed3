"""The whole MoE layer: the gate product, the selection, and the routed and shared experts."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

import torch
from torch import Tensor

import hycore
from hycore import reference

from .case import Call, Case, Setting, Variants, relative_errors
from .experts import Experts
from .fused_experts import ExpertsCase
from .router import Router, vllm_gate_product


class MoeLayer(ExpertsCase):
    operator = "moe_layer"
    formats = ("bf16", "fp8")
    default_shapes = ("hy3-tp8", "ernie-21b")

    def __init__(self, setting: Setting, tokens: int, experts: Experts) -> None:
        super().__init__(setting, tokens, experts)
        self.router = Router(setting)
        self.inputs = [
            (setting.randn(tokens, self.shape.hidden), self.router.random_gate()) for _ in range(self.sets)
        ]
        ids = [reference.route(x, gate, **self.router.options)[1] for x, gate in self.inputs]
        self.bytes_moved, self.operations = experts.work(torch.stack(ids))
        gate = self.inputs[0][1]
        self.bytes_moved += gate.nbytes
        self.operations += 2 * tokens * gate.numel()

    @classmethod
    def sweep(cls, setting: Setting, token_counts: Iterable[int]) -> Iterator[Case]:
        experts = Experts(setting, setting.shape.shared_experts)
        return (cls(setting, tokens, experts) for tokens in token_counts)

    def hycore(self) -> Variants:
        gate_up, down, options = self.experts.gate_up.weight, self.experts.down.weight, self.experts.options

        def layer(x: Tensor, gate: Tensor) -> tuple[Tensor, Tensor]:
            weights, ids = hycore.route(x, gate, **self.router.options)
            return hycore.fused_experts(x, gate_up, down, weights, ids, **options), ids

        return {"fused": self.calls(layer)}

    def vllm(self, tune: bool) -> Variants:
        """The shared MLP runs in line, or on a second stream as vLLM has it for small batches."""
        product, select = vllm_gate_product(self.tokens), self.router.vllm_select()

        def routed(run: Callable[..., Tensor], x: Tensor, gate: Tensor) -> tuple[Tensor, Tensor]:
            weights, ids = select(product(x, gate))
            return run(x, weights, ids), ids

        layers = {
            tile: partial(routed, run) for tile, run in self.experts.vllm_routed(self.tokens, tune).items()
        }
        if self.experts.shared:
            mlp, side = _vllm_shared_mlp(self.experts), torch.cuda.Stream()
            layers = {
                tile + suffix: partial(with_shared, mlp, layer)
                for tile, layer in layers.items()
                for suffix, with_shared in (("", _in_line), (", two streams", partial(_overlapped, side)))
            }
        inputs = [(x, gate.float()) for x, gate in self.inputs]
        return {name: [partial(layer, *arguments) for arguments in inputs] for name, layer in layers.items()}

    def errors(self, call: Call) -> Tensor:
        y, ids = call()
        x, gate = self.inputs[0]
        x = x[self.sample].double()
        picks = self.router.expected(x @ gate.double().T, ids[self.sample])
        return relative_errors(y[self.sample], self.experts.exact(x, *picks))


Mlp = Callable[[Tensor], Tensor]
Layer = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


def _in_line(mlp: Mlp, routed: Layer, x: Tensor, gate: Tensor) -> tuple[Tensor, Tensor]:
    y, ids = routed(x, gate)
    return y.add_(mlp(x)), ids


def _overlapped(
    side: torch.cuda.Stream, mlp: Mlp, routed: Layer, x: Tensor, gate: Tensor
) -> tuple[Tensor, Tensor]:
    main = torch.cuda.current_stream()
    side.wait_stream(main)
    with torch.cuda.stream(side):
        shared = mlp(x)
    y, ids = routed(x, gate)
    main.wait_stream(side)
    return y.add_(shared), ids


def _vllm_shared_mlp(experts: Experts) -> Mlp:
    """The shared experts as one wide MLP."""
    from vllm import _custom_ops as ops

    gate_up = experts.gate_up.weight[experts.routed :].unflatten(1, (2, -1)).transpose(0, 1).flatten(0, 2)
    down = experts.down.weight[experts.routed :].transpose(0, 1).flatten(1)
    gate_up_scale, down_scale = (
        None if scale is None else scale[-1:].clone() for scale in (experts.gate_up.scale, experts.down.scale)
    )

    def linear(x: Tensor, weight: Tensor, scale: Tensor | None, input_scale: Tensor | None) -> Tensor:
        if scale is None:
            return x @ weight.T
        return ops.cutlass_scaled_mm(
            ops.scaled_fp8_quant(x, input_scale)[0], weight.T, input_scale, scale, x.dtype
        )

    def mlp(x: Tensor) -> Tensor:
        hidden = x.new_empty(len(x), down.shape[1])
        torch.ops._C.silu_and_mul(hidden, linear(x, gate_up, gate_up_scale, experts.input_scale))
        return linear(hidden, down, down_scale, experts.hidden_scale)

    return mlp
