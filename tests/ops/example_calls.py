"""One example of each public operator, for the contract that they all share."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from attention_cases import shared_pages_call, verify_attention, widened
from experts_cases import experts_call, verify_experts
from linear_cases import linear_call, norm_linear, verify_linear
from moe_cases import moe_call, norm_moe, verify_moe
from op_checks import BF16, FP8
from rope_cases import rope_call, verify_rope
from routing_cases import (
    combine_call,
    dispatch_call,
    route_call,
    shuffled_map,
    topk_call,
    verify_combine,
    verify_dispatch,
    verify_route_dispatch,
    verify_selection,
)
from rows_cases import rows_call, swiglu, verify_rows

import hycore


class Example(NamedTuple):
    operator: Callable
    make: Callable
    """Random keyword arguments, given a device and a token count."""
    verify: Callable
    """Checks a result against the FP64 oracle, given the arguments."""
    scratch_per_token: int = 0
    """Bytes, beside the index scratch that every operator may take."""
    fixed_scratch: int = 0
    writes: tuple[str, ...] = ()
    """The arguments that the operator writes to."""

    def run(self, call):
        """All that a call produces: its result, and the arguments that it writes to."""
        return self.operator(**call), self.written(call)

    def written(self, call):
        return [call[name] for name in self.writes if name in call]


def masked_topk_call(device, tokens):
    padding_mask = torch.rand(tokens, device=device) < 0.2
    return topk_call(device, tokens, experts=64, num_groups=4, topk_groups=2, padding_mask=padding_mask)


def mapped_route_call(device, tokens):
    expert_map = shuffled_map(device, 64, 24)
    return route_call(
        device, tokens, experts=64, hidden=128, gate=BF16, expert_map=expert_map, local_experts=24
    )


def wide_table_call(device, tokens):
    return widened(shared_pages_call(device, tokens))


small_rope_call = partial(rope_call, heads=(2, 2), head_dim=64)
small_experts_call = partial(experts_call, top_k=8, hidden=128, width=64)
small_moe_call = partial(moe_call, experts=12, top_k=8, hidden=128, width=64)
norm_call = partial(rows_call, stage="rms_norm")
linear_example = partial(Example, verify=verify_linear, scratch_per_token=256 * 2, fixed_scratch=1 << 20)
rope_example = partial(
    Example, hycore.rope_norm_store, verify=verify_rope, writes=("k_cache", "v_cache", "out", "out_scale")
)
attention_example = partial(Example, hycore.paged_attention, verify=verify_attention, fixed_scratch=3_400_000)
LOGITS = 64 * 4
# What an unfused path holds: each pick's 16-bit activations and outputs, and FP8 copies of the inputs.
ACTIVATIONS, FP8_COPIES = 8 * (64 + 128) * 2, 128 + 8 * 64
MOE_SCRATCH = LOGITS + ACTIVATIONS + 128 * 2  # with the normed rows

EXAMPLES = {
    "rope_norm_store": rope_example(partial(small_rope_call, gains=BF16)),
    "rope_norm_store-fp8": rope_example(partial(small_rope_call, cache=FP8, kv_scales=2, quantize_q=True)),
    "paged_attention": attention_example(shared_pages_call),
    "paged_attention-wide": attention_example(wide_table_call),
    "paged_attention-fp8": attention_example(
        partial(shared_pages_call, cache=FP8, kv_scales=[2], fp8_query=True, q_scales="token")
    ),
    "paged_attention-prompts": attention_example(
        partial(shared_pages_call, most_requests=4, heads=(16, 2), cache=FP8, kv_scales=[2])
    ),
    "grouped_topk": Example(hycore.grouped_topk, masked_topk_call, verify_selection),
    "grouped_topk_dispatch": Example(
        hycore.grouped_topk_dispatch, partial(topk_call, experts=64, dtype=BF16), verify_route_dispatch
    ),
    "route": Example(hycore.route, partial(route_call, experts=64, hidden=1024), verify_selection, LOGITS),
    "route_dispatch": Example(hycore.route_dispatch, mapped_route_call, verify_route_dispatch, LOGITS),
    "dispatch": Example(hycore.dispatch, partial(dispatch_call, local_experts=24), verify_dispatch),
    "combine": Example(hycore.combine, partial(combine_call, hidden=32), verify_combine),
    "fused_experts": Example(hycore.fused_experts, small_experts_call, verify_experts, ACTIVATIONS),
    "fused_experts-fp8": Example(
        hycore.fused_experts,
        partial(small_experts_call, scales="tensor", static="input+hidden", global_experts=12),
        verify_experts,
        ACTIVATIONS + FP8_COPIES,
    ),
    "rms_norm": Example(hycore.rms_norm, norm_call, verify_rows),
    "rms_norm-fp8": Example(hycore.rms_norm, partial(norm_call, fp8="static"), verify_rows),
    "swiglu": Example(swiglu, partial(rows_call, stage="swiglu"), partial(verify_rows, gated=True)),
    "quantize": Example(hycore.quantize, partial(rows_call, stage="quantize", fp8="block"), verify_rows),
    "linear": linear_example(hycore.linear, linear_call),
    "linear-fp8": linear_example(hycore.linear, partial(linear_call, stage="swiglu", scales="channel")),
    "norm_linear": linear_example(norm_linear, partial(linear_call, stage="rms_norm")),
    "norm_linear-fp8": linear_example(
        norm_linear, partial(linear_call, stage="rms_norm", scales="channel", static=True)
    ),
    "fused_moe": Example(hycore.fused_moe, partial(small_moe_call, gate=BF16), verify_moe, MOE_SCRATCH),
    "norm_moe-fp8": Example(
        norm_moe,
        partial(small_moe_call, norm=True, scales="tensor", static="input+hidden", padded=True),
        verify_moe,
        MOE_SCRATCH + FP8_COPIES,
    ),
}
