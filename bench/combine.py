"""The weighted sum of each token's expert outputs."""

from torch import Tensor

import hycore
from hycore import Plan, reference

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
from .picks import random_picks


class Combine(Case):
    operator = "combine"
    formats = ("bf16", "fp16")

    def __init__(self, setting: Setting, tokens: int) -> None:
        super().__init__(setting, tokens)
        rows, hidden = tokens * self.shape.top_k, self.shape.hidden
        picks = (random_picks(setting, tokens) for _ in range(input_sets(2 * rows * hidden)))
        self.inputs = [
            (setting.randn(rows, hidden), weights, reference.dispatch(ids, self.shape.experts))
            for weights, ids in picks
        ]
        self.bytes_moved = 2 * (rows + tokens) * hidden + 8 * rows
        self.tolerance = rounding_tolerance(setting.dtype, 1)

    def hycore(self) -> Variants:
        return {"fused": self.calls(hycore.combine)}

    def compiled(self) -> Variants:
        return {"reference": self.calls(compile_afresh(reference.combine))}

    def vllm(self, tune: bool) -> Variants:
        from vllm.model_executor.layers.fused_moe.moe_permute_unpermute import moe_unpermute

        def unpermute(rows: Tensor, weights: Tensor, plan: Plan) -> Tensor:
            out = rows.new_empty(self.tokens, self.shape.hidden)
            moe_unpermute(out, rows, weights, plan.inverse)
            return out

        return {"unpermute": self.calls(unpermute)}

    def errors(self, call: Call) -> Tensor:
        rows, weights, plan = self.inputs[0]
        terms = rows[plan.inverse[self.sample]].double() * weights[self.sample, :, None]
        return relative_errors(call()[self.sample], terms.sum(1))
