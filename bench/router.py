"""A shape's router: its parameters, vLLM's calls for it, and the choice that it should make."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hycore import reference

from .case import Setting

TOLERANCE = 1e-4  # above the error of FP32 sums, and below that of logits rounded to BF16


class Router:
    def __init__(self, setting: Setting) -> None:
        self.setting, self.shape = setting, setting.shape
        # Small beside the scores, so that the experts stay about equally likely.
        self.bias = setting.randn(self.shape.experts, dtype=torch.float32) * (0.3 / self.shape.experts)
        self.options: dict[str, Any] = {
            "top_k": self.shape.top_k,
            "bias": self.bias,
            "num_groups": self.shape.num_groups,
            "topk_groups": self.shape.topk_groups,
            "scoring": self.shape.scoring,
        }

    def random_gate(self, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        return (
            self.setting.randn(self.shape.experts, self.shape.hidden, dtype=dtype) * self.shape.hidden**-0.5
        )

    def expected(self, logits: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
        """The reference's weights and ids, with every choice too close to call settled in favour of `ids`."""
        favour = self.spread(torch.full_like(ids, TOLERANCE, dtype=torch.float32), ids)
        options: dict[str, Any] = self.options | {"bias": self.bias + favour}
        return reference.grouped_topk(logits, **options)

    def spread(self, weights: Tensor, ids: Tensor) -> Tensor:
        """[T, E]: each expert's weight, whatever the order of the picks. Ids out of range add nothing."""
        picked = ids[..., None] == torch.arange(self.shape.experts, device=ids.device)
        return (picked * weights[..., None]).sum(1)

    def vllm_select(self) -> Callable[[Tensor], tuple[Tensor, Tensor]]:
        from vllm import _custom_ops as ops

        shape = self.shape

        def sigmoid(logits: Tensor) -> tuple[Tensor, Tensor]:
            return ops.grouped_topk(
                logits, shape.num_groups, shape.topk_groups, shape.top_k,
                renormalize=True, routed_scaling_factor=1.0, bias=self.bias, scoring_func=1,
            )  # fmt: skip

        def softmax(logits: Tensor) -> tuple[Tensor, Tensor]:
            weights = logits.new_empty(len(logits), shape.top_k)
            ids, sources = (torch.empty_like(weights, dtype=torch.int32) for _ in range(2))
            ops.topk_softmax(
                weights, ids, sources, logits, renormalize=True, e_score_correction_bias=self.bias
            )
            return weights, ids

        return sigmoid if shape.scoring == "sigmoid" else softmax


def vllm_gate_product(tokens: int) -> Callable[[Tensor, Tensor], Tensor]:
    """The kernel that vLLM's gate layer picks on Hopper. It takes an FP32 copy of the gate."""
    if tokens <= 32:
        from vllm.model_executor.kernels.linear.cute_dsl.ll_fp32w import LL_FP32W_GEMM_KERNEL

        return LL_FP32W_GEMM_KERNEL
    from vllm.model_executor.layers.fused_moe.router.bf16x3_router_gemm_sm90 import bf16x3_router_gemm

    return bf16x3_router_gemm
