"""Calls with so many query rows that the kernel takes them in tiles of 128."""

import random

import pytest
import torch
from attention_cases import (
    CACHES,
    LAYOUTS,
    attention_call,
    checked,
    exact_attention,
    fill,
    random_formats,
    widened,
)
from op_checks import FP8, FP16, assert_rounded, assert_same_bits, case, peak_bytes

import hycore

pytestmark = pytest.mark.timeout(300, method="thread")

# An FP8 cache is widened once for the long requests, and by each tile for the short ones.
LONG = {"lengths": (300, 129, 520), "counts": (300, 1, 150)}
SHORT = {"lengths": (40, 129, 300, 7, 128) * 2, "counts": (40, 33, 60, 12, 26) * 2}
both_sizes = pytest.mark.parametrize("sizes", [LONG, SHORT], ids=["long", "short"])
both_caches = pytest.mark.parametrize("cache", [None, FP8], ids=["bf16", "fp8"])


@both_sizes
@both_caches
def test_these_sizes_take_tiles(hopper, sizes, cache):
    """With a wide table, the decoding kernels would need scratch. Tiles need it only for a widened copy."""
    call = widened(attention_call(hopper, **sizes, cache=cache))
    scratch = peak_bytes(hycore.paged_attention, call) - call["q"].nbytes
    assert scratch > 2**26 if cache and sizes is LONG else scratch == 0


@both_sizes
@pytest.mark.parametrize(
    "settings",
    [
        case(head_dim=128, index=torch.int64, padding=(2, 3), sanitize=True),
        case(cache=FP8, kv_scales=[2], page_size=5, sanitize=True),
        case(cache=FP8, kv_scales=[1], head_dim=128, fp8_query=True, q_scales="token", sanitize=True),
        case(),
        case(dtype=FP16, page_size=1),
        case(dtype=FP16, head_dim=128, page_size=256),
        case(cache=FP8, head_dim=128),
        case(cache=torch.uint8, kv_scales=[2], dtype=FP16, head_dim=128),
        case(cache=FP8, fp8_query=True, q_scales=[2], dtype=FP16),
        case(fp8_query=True, q_scales=[10]),
        case(fp8_query=True, q_scales="token", dtype=FP16, head_dim=128),
        case(heads=(12, 12)),
        case(heads=(131, 1)),
    ],
)
def test_formats_and_sizes(device, sizes, settings):
    checked(attention_call(device, **sizes, **settings))


@both_caches
@pytest.mark.parametrize("length", [127, 128, 129, 256, 257])
def test_the_edges_of_tiles_and_steps(hopper, length, cache):
    checked(attention_call(hopper, [length, length + 128], [length] * 2, (16, 16), cache=cache))


@both_caches
@pytest.mark.parametrize("requests", [pytest.param(150, marks=pytest.mark.sanitize), 1100])
def test_blocks_take_many_tiles(device, requests, cache):
    """Some requests have no rows, and some rows no keys."""
    lengths, counts = (torch.randint(most + 1, (requests,)).tolist() for most in (140, 30))
    checked(attention_call(device, lengths, counts, heads=(6, 2), cache=cache))


@both_caches
def test_a_chunk_after_a_long_context(hopper, cache):
    checked(attention_call(hopper, [20_000], [450], (8, 1), 128, cache=cache))


def test_long_fp8_sums_lose_nothing(hopper):
    call = attention_call(hopper, [131_072], [512], heads=(8, 1), cache=FP8, fp8_query=True)
    for name in "q", *CACHES:
        fill(call, name, 1)
    assert_rounded(hycore.paged_attention(**call), 1.0)


@both_sizes
@both_caches
@pytest.mark.parametrize("factor", [0, 2**-20, 8, 2**30])
def test_flat_and_peaked_scores(device, sizes, cache, factor):
    call = attention_call(device, **sizes, cache=cache)
    checked(call | {"q": call["q"] * factor})


def ramp_call(device, scores, cache):
    """Every row gives key i the score `scores[i]`, which FP8 must hold, times the row's own scale."""
    call = attention_call(device, [len(scores)], [450], (8, 1), cache=cache, fp8_query=True, q_scales="token")
    fill(call, "q", 1 / 8)
    keys = scores.to(device).view(-1, 16, 1, 1).expand(-1, -1, 1, 64).to(call["k_cache"].dtype)
    bits = call["k_cache"].view(torch.uint8)
    bits[call["page_table"][0, : len(keys)].long()] = keys.contiguous().view(torch.uint8)
    return call


@both_caches
@pytest.mark.parametrize(
    "levels",
    [range(12), range(0, 60, 5), range(60, 0, -5), [0, 0, 224, 0, 0, 448, 0, 0, 0, 0], [-448] * 5 + [-8] * 5],
    ids=["creeping", "climbing", "falling", "leaping", "negative"],
)
def test_scores_that_change_from_step_to_step(device, cache, levels):
    scores = torch.tensor(levels).float().to(FP8).float().repeat_interleave(128)
    checked(ramp_call(device, scores, cache))


@both_caches
@pytest.mark.parametrize("scale", [2**12, 2**20, 2**40])
def test_equal_huge_scores_weigh_the_same(hopper, cache, scale):
    call = ramp_call(hopper, torch.ones(1280), cache)
    checked(call | {"q_scale": call["q_scale"] * scale})


@both_caches
def test_a_row_does_not_feel_its_neighbours(hopper, cache):
    call = attention_call(hopper, [2000], [450], (8, 1), cache=cache)
    calm = hycore.paged_attention(**call)
    call["q"][:, ::2] *= 16
    assert_same_bits(hycore.paged_attention(**call)[:, 1::2], calm[:, 1::2])


@both_sizes
@pytest.mark.parametrize(
    "settings",
    [
        case(head_dim=128, sanitize=True),
        case(page_size=5, dtype=FP16, padding=(2, 3), sanitize=True),
        case(head_dim=128, heads=(131, 1), index=torch.int64),
    ],
)
def test_fast_scores_of_small_integers_lose_nothing(device, sizes, settings):
    call = attention_call(
        device, **sizes, **settings, cache=FP8, fp8_query=True, q_scales="token", kv_scales=[1]
    )
    checked(
        call | {name: call[name].float().round().to(FP8) for name in ("q", "k_cache")} | {"fast_scores": True}
    )


def test_fast_scores_add_little_to_the_rounding_of_the_result(hopper):
    call = attention_call(hopper, **LONG, head_dim=128, cache=FP8, fp8_query=True)
    exact = exact_attention(call)[0]
    plain, fast = ((hycore.paged_attention(**call, fast_scores=x) - exact).norm() for x in (False, True))
    assert plain < fast < 1.25 * plain


@pytest.mark.parametrize("settings", [case(), case(cache=FP8), case(fp8_query=True)])
def test_fast_scores_need_both_in_fp8(device, settings):
    call = attention_call(device, **LONG, **settings)
    assert_same_bits(hycore.paged_attention(**call, fast_scores=True), hycore.paged_attention(**call))


def test_scales_of_any_sign(device):
    call = attention_call(device, **LONG, cache=FP8, fp8_query=True, q_scales="token", kv_scales=[2])
    call["q_scale"] *= torch.randint_like(call["q_scale"], -1, 2)
    call["k_scale"][0] *= -1
    checked(call)


@both_sizes
@both_caches
def test_pages_outside_the_cache_read_as_zeros(device, sizes, cache):
    call = attention_call(device, **sizes, cache=cache, index=torch.int64)
    table = call["page_table"]
    table[0, 1], table[1, 0], table[2, 9] = -1, len(call["k_cache"]), 2**40
    checked(call)


@both_sizes
@both_caches
def test_a_request_keeps_its_nan_to_itself(hopper, sizes, cache):
    """Three times the requests make each block go on from a spoilt tile to a clean one."""
    call = attention_call(hopper, *(sizes[name] * 3 for name in ("lengths", "counts")), (40, 8), cache=cache)
    clean = hycore.paged_attention(**call)
    for name in CACHES:
        call[name].view(torch.uint8)[call["page_table"][::2, 0].long()] = 0xFF
    spoilt = (torch.arange(len(call["seq_lens"])) % 2 == 0).repeat_interleave(
        torch.tensor(sizes["counts"] * 3)
    )
    y = hycore.paged_attention(**call)
    assert_same_bits(y[~spoilt], clean[~spoilt])
    assert y[spoilt].isnan().all()


@both_sizes
@pytest.mark.parametrize("cache", [None, torch.uint8], ids=["bf16", "fp8"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_strides(device, sizes, layout, cache):
    call = attention_call(device, **sizes, cache=cache)
    caches = LAYOUTS[layout](call["k_cache"], call["v_cache"])
    checked(call | dict(zip(CACHES, caches, strict=True)) | {"q": call["q"].repeat(1, 2, 2)[:, :10, :64]})


@pytest.mark.parametrize("draw", range(20))
def test_random_calls(device, draw):
    rng = random.Random(draw)
    requests, kv_heads = rng.choice([1, 3, 40]), rng.randint(1, 4)
    group, cache, fp8_query = rng.randint(3, 9), rng.choice([None, FP8]), rng.random() < 0.3
    mean = max(4000 // (requests * kv_heads * group), 12)
    counts = [rng.randint(mean // 2, 2 * mean) for _ in range(requests)]
    call = attention_call(
        device,
        lengths=[max(count + rng.choice([0, rng.randint(-9, 400)]), 0) for count in counts],
        counts=counts,
        heads=(kv_heads * group, kv_heads),
        **random_formats(rng, kv_heads, cache, fp8_query),
    )
    checked(call)
