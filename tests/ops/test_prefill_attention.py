"""Attention for prompts, against the oracle of `paged_attention`."""

import random

import pytest
import torch
from attention_cases import attention_call, verify_attention
from op_checks import FP8, FP16, FP32, POISON
from torch.utils._python_dispatch import TorchDispatchMode

from hycore.layers.prefill_attention import CPU_TOKENS, prefill_attention
from hycore.layers.step import PAGE_SIZE, Span, Step, pages_for


def prefill(device, lengths, counts, pages=None, **formats):
    """A call for the oracle, and the same for `prefill_attention`. Scales are powers of two, and so exact."""
    dtype = FP16 if device.type == "cuda" else FP32
    call = attention_call(device, lengths, counts, page_size=PAGE_SIZE, dtype=dtype, **formats)
    scales = {name: call[name].log2_().round_().exp2_() for name in call if name.endswith("_scale")}
    if pages:  # the one request moves there
        for name in "k_cache", "v_cache":
            stored = call[name].view(torch.uint8)
            moved = stored.new_full((max(pages) + 2, *stored.shape[1:]), POISON)
            moved[list(pages)] = stored[call["page_table"][0, : len(pages)]]
            call[name] = moved.view(call[name].dtype)
        call["page_table"] = call["page_table"].new_tensor([list(pages)])
    requests = zip([pages] if pages else call["page_table"].tolist(), lengths, counts, strict=True)
    step = Step.from_spans([Span(pages, stop - count, stop) for pages, stop, count in requests], device)
    return call, lambda: prefill_attention(call["q"], call["k_cache"], call["v_cache"], step, dtype, **scales)


@pytest.mark.parametrize("seed", range(12))
def test_random_batches(device, seed):
    rng = random.Random(seed)
    kv_heads = rng.randint(1, 3)
    lengths = [rng.randint(1, rng.choice([20, 300])) for _ in range(rng.choice([1, 3, 40]))]
    counts = [rng.randint(1, length) for length in lengths] if seed % 2 else lengths
    formats = {"heads": (kv_heads * rng.choice([1, 5, 8]), kv_heads), "head_dim": rng.choice([32, 64, 128])}
    formats |= {"cache": FP8, "kv_scales": [kv_heads]} if seed % 3 else {}
    formats |= {"fp8_query": True, "q_scales": "token"} if seed % 3 == 2 else {}
    call, attend = prefill(device, lengths, counts, **formats)
    verify_attention(call, attend())


@pytest.mark.parametrize("formats", [{}, {"cache": FP8, "kv_scales": [2]}])
@pytest.mark.parametrize("pages", [range(2, 9), range(14, 0, -2)])
@pytest.mark.parametrize("count", [40, 100])
def test_a_range_of_pages(device, formats, pages, count):
    call, attend = prefill(device, [100], [count], pages, heads=(4, 2), **formats)
    verify_attention(call, attend())


@pytest.mark.parametrize("extra", [0, 37])
def test_a_long_request_is_read_in_place(device, extra):
    length = CPU_TOKENS + extra
    call, attend = prefill(device, [length], [length], range(1, 1 + pages_for(length)), heads=(2, 1))
    verify_attention(call, attend())


@pytest.mark.parametrize("extra", [0, 37])
def test_a_long_request_follows_a_short_one(device, extra):
    length = CPU_TOKENS + extra
    call, attend = prefill(device, [700, length], [50, length], heads=(2, 1))
    verify_attention(call, attend())


@pytest.mark.parametrize("cached", [0, 5])
def test_more_prompts_take_no_more_launches(hopper, cached):
    class Count(TorchDispatchMode):
        calls = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            self.calls += 1
            return function(*args, **kwargs or {})

    def calls(prompts):
        _, attend = prefill(hopper, [20 + cached] * prompts, [20] * prompts)
        with Count() as count:
            attend()
        return count.calls

    assert calls(200) == calls(2)
