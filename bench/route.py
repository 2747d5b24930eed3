"""Expert selection and the sort by expert, from FP32 logits or from hidden states."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import hycore
from hycore import Plan, reference

from .case import Call, Case, Setting, Variants, compile_afresh, relative_errors
from .router import TOLERANCE, Router, vllm_gate_product

INPUT_SETS = 32


class Blocks(NamedTuple):
    """vLLM's plan: the picks in blocks of one expert each, padded with numbers past the last pick."""

    size: int
    picks: Tensor
    experts: Tensor
    length: Tensor


class Routing(Case):
    tolerance = TOLERANCE

    def __init__(self, setting: Setting, tokens: int) -> None:
        super().__init__(setting, tokens)
        self.router = Router(setting)
        self.bytes_moved = 4 * 4 * tokens * self.shape.top_k  # weights, ids, order and inverse

    def compiled_with(self, select: Callable[..., tuple[Tensor, Tensor]]) -> Variants:
        def whole(*arguments: Tensor) -> tuple[Tensor, Tensor, Plan]:
            weights, ids = select(*arguments, **self.router.options)
            return weights, ids, reference.dispatch(ids, self.shape.experts)

        return {"reference": self.calls(compile_afresh(whole))}

    def vllm_from_logits(self) -> Callable[[Tensor], tuple[Tensor, Tensor, Blocks]]:
        from vllm.model_executor.layers.fused_moe.moe_align_block_size import moe_align_block_size

        select, size = self.router.vllm_select(), 16 if self.tokens <= 256 else 64

        def whole(logits: Tensor) -> tuple[Tensor, Tensor, Blocks]:
            weights, ids = select(logits)
            return weights, ids, Blocks(size, *moe_align_block_size(ids, size, self.shape.experts))

        return whole

    def errors_given(self, logits: Tensor, call: Call) -> Tensor:
        weights, ids, plan = call()
        if not self._sorts(plan, ids):
            raise ArithmeticError("wrong result: the plan does not sort the picks by expert")
        weights, ids, spread = weights[self.sample], ids[self.sample], self.router.spread
        return relative_errors(spread(weights, ids), spread(*self.router.expected(logits, ids)))

    def _sorts(self, plan: Plan | Blocks, ids: Tensor) -> bool:
        if isinstance(plan, Plan):
            return all(map(torch.equal, plan, reference.dispatch(ids, self.shape.experts)))
        rows = (plan.picks[: int(plan.length)] < ids.numel()).nonzero().flatten()
        picks, place = plan.picks[rows].sort()
        owners = plan.experts[rows[place] // plan.size]
        return torch.equal(picks, torch.arange(ids.numel()).to(picks)) and torch.equal(owners, ids.flatten())


class GroupedTopkDispatch(Routing):
    operator = "grouped_topk+dispatch"
    formats = ("fp32",)

    def __init__(self, setting: Setting, tokens: int) -> None:
        super().__init__(setting, tokens)
        self.inputs = [
            (setting.randn(tokens, self.shape.experts, dtype=torch.float32),) for _ in range(INPUT_SETS)
        ]
        self.bytes_moved += self.inputs[0][0].nbytes

    def hycore(self) -> Variants:
        return {"fused": self.calls(hycore.grouped_topk_dispatch, **self.router.options)}

    def compiled(self) -> Variants:
        return self.compiled_with(reference.grouped_topk)

    def vllm(self, tune: bool) -> Variants:
        return {"chain": self.calls(self.vllm_from_logits())}

    def errors(self, call: Call) -> Tensor:
        return self.errors_given(self.inputs[0][0][self.sample], call)


class RouteDispatch(Routing):
    operator = "route+dispatch"
    formats = ("bf16", "fp32-gate")

    def __init__(self, setting: Setting, tokens: int) -> None:
        super().__init__(setting, tokens)
        gate_dtype = torch.float32 if setting.format == "fp32-gate" else torch.bfloat16
        self.inputs = [
            (setting.randn(tokens, self.shape.hidden), self.router.random_gate(gate_dtype))
            for _ in range(INPUT_SETS)
        ]
        self.bytes_moved += sum(tensor.nbytes for tensor in self.inputs[0])
        self.operations = 2 * tokens * self.shape.experts * self.shape.hidden

    def hycore(self) -> Variants:
        return {"fused": self.calls(hycore.route_dispatch, **self.router.options)}

    def compiled(self) -> Variants:
        return self.compiled_with(reference.route)

    def vllm(self, tune: bool) -> Variants:
        product, from_logits = vllm_gate_product(self.tokens), self.vllm_from_logits()

        def chain(x: Tensor, gate: Tensor) -> Any:
            return from_logits(product(x, gate))

        return {"chain": [partial(chain, x, gate.float()) for x, gate in self.inputs]}

    def errors(self, call: Call) -> Tensor:
        x, gate = self.inputs[0]
        return self.errors_given(x[self.sample].double() @ gate.double().T, call)
