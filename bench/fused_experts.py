"""The routed experts, from the sort to the weighted sum, with 16-bit activations in and out."""

from collections.abc import Iterable, Iterator
from functools import cached_property, partial

import torch
from torch import Tensor

import hycore
from hycore.reference.numerics import FP8

from .case import Call, Case, Setting, Variants, relative_errors, rounding_tolerance
from .experts import Experts
from .picks import random_picks


class ExpertsCase(Case):
    """A case whose weights are made once for the whole sweep."""

    def __init__(self, setting: Setting, tokens: int, experts: Experts) -> None:
        super().__init__(setting, tokens)
        self.experts = experts
        self.sets = 24 if tokens <= 16 else 4  # a few tokens hit few experts, which the L2 cache could hold
        # In 16 bits vLLM rounds gate, up, SiLU, their product, the expert's row and the sums. In FP8 only `x`
        # and the product are rounded, but `x` passes through both gate and up, and SiLU magnifies its error.
        self.tolerance = rounding_tolerance(FP8 if setting.fp8 else setting.dtype, 8)

    def compiled(self) -> Variants:
        return {}  # the reference reads each expert's row count on the host


class FusedExperts(ExpertsCase):
    operator = "fused_experts"
    formats = ("bf16", "fp16", "fp8", "fp8-dynamic", "fp8-block")
    routings = ("uniform", "skewed")
    default_shapes = ("hy3-tp8", "hy3", "ernie-21b")

    def __init__(self, setting: Setting, tokens: int, experts: Experts) -> None:
        super().__init__(setting, tokens, experts)
        self.inputs = [
            (setting.randn(tokens, self.shape.hidden), *random_picks(setting, tokens))
            for _ in range(self.sets)
        ]
        self.bytes_moved, self.operations = experts.work(torch.stack([ids for _, _, ids in self.inputs]))

    @classmethod
    def sweep(cls, setting: Setting, token_counts: Iterable[int]) -> Iterator[Case]:
        experts = Experts(setting)
        return (cls(setting, tokens, experts) for tokens in token_counts)

    def hycore(self) -> Variants:
        gate_up, down, options = self.experts.gate_up.weight, self.experts.down.weight, self.experts.options
        run = partial(hycore.fused_experts, **options)
        return {"fused": [partial(run, x, gate_up, down, weights, ids) for x, weights, ids in self.inputs]}

    def vllm(self, tune: bool) -> Variants:
        return {tile: self.calls(run) for tile, run in self.experts.vllm_routed(self.tokens, tune).items()}

    def errors(self, call: Call) -> Tensor:
        return relative_errors(call()[self.sample], self._expected)

    @cached_property
    def _expected(self) -> Tensor:
        return self.experts.exact(*(tensor[self.sample] for tensor in self.inputs[0]))
