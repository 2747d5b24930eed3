import random

import pytest
import torch
from attention_cases import CACHES, LAYOUTS, attention_call, checked, fill, random_formats, widened
from op_checks import (
    BF16,
    FP8,
    FP16,
    FP32,
    FP64,
    assert_rounded,
    assert_same_bits,
    case,
    peak_bytes,
    refused,
)

import hycore

# A hung kernel never returns to Python, so only a watching thread can end the run.
pytestmark = pytest.mark.timeout(300, method="thread")

both_caches = pytest.mark.parametrize("cache", [None, FP8], ids=["bf16", "fp8"])


@pytest.mark.parametrize(
    "settings",
    [
        case(sanitize=True),
        case(head_dim=128, index=torch.int64, sanitize=True),
        case(dtype=FP16, page_size=1, sanitize=True),
        case(dtype=FP16, head_dim=128, page_size=64, sanitize=True),
        case(cache=FP8, kv_scales=[2], padding=(2, 3), sanitize=True),
        case(cache=FP8, kv_scales=[1], head_dim=128, fp8_query=True, q_scales="token", sanitize=True),
        case(lengths=(0, 2, 1500, 9), counts=(1, 5, 2, 0), sanitize=True),
        case(cache=FP8),
        case(cache=FP8, kv_scales=[], dtype=FP16, head_dim=128),
        case(cache=torch.uint8, kv_scales=[2]),
        case(cache=torch.uint8, fp8_query=True),
        case(cache=FP8, fp8_query=True, q_scales=[1], dtype=FP16),
        case(cache=FP8, fp8_query=True, q_scales=[2], kv_scales=[2]),
        case(fp8_query=True, q_scales=[10]),
        case(fp8_query=True, q_scales="token", dtype=FP16, head_dim=128),
        case(page_size=5),
        case(page_size=256),
        case(heads=(48, 1)),
        case(counts=(70, 9, 33)),
        case(counts=(0, 0, 0), padding=(1, 2)),
    ],
)
def test_formats_and_sizes(device, settings):
    checked(attention_call(device, **settings))


@pytest.mark.parametrize("settings", [case(dtype=FP32, head_dim=10), case(dtype=FP64, head_dim=3, cache=FP8)])
def test_the_reference_takes_wide_types_and_any_head_size(settings):
    checked(attention_call("cpu", **settings))


@pytest.mark.parametrize("page_size", [1, 16, 64])
@pytest.mark.parametrize("group", [1, 4, 5, 8])
def test_every_query_length_at_the_edges_of_pages(device, group, page_size):
    lengths, counts = [63, 64, 65] * 8, list(range(1, 9)) * 3
    checked(attention_call(device, lengths, counts, (3 * group, 3), page_size=page_size))


@pytest.mark.parametrize("count", range(1, 9))
def test_equal_query_lengths(device, count):
    checked(attention_call(device, [63, 64, 65], [count] * 3, head_dim=128))


@both_caches
@pytest.mark.parametrize("head_dim", [64, 128])
@pytest.mark.parametrize(
    ("count", "group"),
    [
        *[pytest.param(count, 8, marks=pytest.mark.sanitize) for count in (1, 2, 4)],
        *[(1, 5), (2, 5), (3, 8), (8, 5), (8, 8)],
    ],
)
def test_query_rows_per_request(device, count, group, head_dim, cache):
    """A request's tokens times the group make its rows, which the kernel takes 8, 16 or 32 at a time."""
    checked(attention_call(device, [count, 700, 65], [count] * 3, (2 * group, 2), head_dim, cache=cache))


@both_caches
@pytest.mark.parametrize("page_size", [8, 16, 24, 80])
@pytest.mark.parametrize(("count", "group"), [(1, 16), (1, 71), (8, 16), (40, 8)])
def test_many_rows_for_each_kv_head(device, count, group, page_size, cache):
    """Pages that hold whole runs of 16 keys are read by TMA, and others row by row."""
    lengths, counts = [count, 530, 97], [count, count, 1]
    checked(attention_call(device, lengths, counts, (2 * group, 2), 128, page_size, cache=cache))


@pytest.mark.parametrize("page_size", [5, 16])
def test_narrow_tables_take_one_launch_and_wide_ones_two(hopper, page_size):
    """Only two launches need scratch. This keeps `checked` honest about reaching both modes."""
    call = attention_call(hopper, page_size=page_size)
    result = call["q"].nbytes
    assert (
        peak_bytes(hycore.paged_attention, call) == result < peak_bytes(hycore.paged_attention, widened(call))
    )


@pytest.mark.parametrize("page_size", [7, 16])
def test_consecutive_pages(device, page_size):
    """The reference reads these without a copy, unless they run past the end of the cache."""
    call = attention_call(device, page_size=page_size)
    table, pages = call["page_table"], len(call["k_cache"])
    call |= {name: torch.randn_like(call[name]) for name in ("k_cache", "v_cache")}
    for first in -1, 0, pages - 1:
        run = torch.arange(first, first + table.shape[1], dtype=table.dtype, device=device)
        checked(call | {"page_table": run.repeat(len(table), 1)})


@pytest.mark.parametrize("page_size", [7, 16])
def test_a_table_with_no_spare_entry(device, page_size):
    call = attention_call(device, [40 * page_size] * 3, page_size=page_size)
    checked(call | {"page_table": call["page_table"][:, :-1].contiguous()})


@pytest.mark.parametrize("counts", [(1,) * 15 + (8,), (2,) * 15 + (8,), (8,) * 15 + (1,), (0,) * 15 + (8,)])
def test_one_request_has_other_rows_than_the_rest(device, counts):
    checked(attention_call(device, range(20, 340, 20), counts, heads=(7, 1)))


@both_caches
@pytest.mark.parametrize("length", [127, 256, 257, 1025, 2047, 3000, 4096, 4097, 8191, 8200])
def test_lengths_between_narrow_and_wide_tables(hopper, length, cache):
    checked(attention_call(hopper, [length, length // 3], [1, 1], (8, 1), head_dim=128, cache=cache))


@both_caches
@pytest.mark.parametrize("dirt", [torch.nan, torch.inf])
def test_unused_cache_has_no_effect(device, cache, dirt):
    call = attention_call(device, [17], [2], cache=cache)

    def result_with(value):
        caches = {name: call[name].float().nan_to_num(value).to(call[name].dtype) for name in CACHES}
        return checked(call | caches)

    assert_same_bits(result_with(dirt), result_with(0))


@pytest.mark.parametrize(("index", "entry"), [(torch.int32, 2**30), (torch.int64, 2**40), (torch.int32, 0)])
def test_unneeded_table_entries_are_never_followed(device, index, entry):
    call = attention_call(device, index=index)
    table = call["page_table"]
    assert_same_bits(checked(call | {"page_table": table.where(table >= 0, entry)}), checked(call))


@pytest.mark.sanitize
@pytest.mark.parametrize("index", [torch.int32, torch.int64], ids=str)
def test_a_needed_page_outside_the_cache_reads_as_zeros(device, index):
    call = attention_call(device, index=index)
    table = call["page_table"]
    table[0, 1], table[1, 0], table[2, 3] = -1, len(call["k_cache"]), torch.iinfo(index).max // 2 + 1
    assert not checked(call)[1:4].any()


@pytest.mark.parametrize("index", [torch.int32, torch.int64], ids=str)
def test_lengths_and_offsets_are_clamped(device, index):
    call = attention_call(device, [32, 32, 32], [2, 2, 2], index=index)
    call["page_table"] = call["page_table"][:, :2]
    huge = torch.iinfo(index).max // 2 + 1
    call["seq_lens"][1], call["seq_lens"][2] = -5, huge
    call["query_offsets"][0], call["query_offsets"][3] = -3, huge
    assert checked(call).flatten(1).any(1).tolist() == [True, True, False, False, True, True]


@pytest.mark.parametrize(("requests", "width"), [(0, 4), (3, 0)])
def test_an_empty_table_gives_zeros(device, requests, width):
    call = attention_call(device)
    call["page_table"] = call["page_table"][:requests, :width]
    call["seq_lens"], call["query_offsets"] = (
        call["seq_lens"][:requests],
        call["query_offsets"][: requests + 1],
    )
    assert not checked(call).any()


def test_empty_and_uneven_requests(device):
    call = attention_call(device, [0, 1, 100_000], [1, 1, 1], heads=(4, 1))
    y = checked(call)
    assert not y[0].any()
    assert torch.equal(y[1], call["v_cache"][int(call["page_table"][1, 0]), 0].expand(4, -1))


def test_the_causal_mask_ends_at_the_last_key(device):
    call = attention_call(device, [10], [3])
    fill(call, "q", 0)
    call["v_cache"][:] = torch.arange(16, device=device)[:, None, None]
    assert [row.unique().tolist() for row in checked(call)] == [[3.5], [4], [4.5]]


@pytest.mark.parametrize("count", [1, 20])
def test_long_fp8_sums_lose_nothing(device, count):
    call = attention_call(device, [131_072], [count], heads=(2, 1), cache=FP8, fp8_query=True)
    for name in "q", *CACHES:
        fill(call, name, 1)
    assert_rounded(hycore.paged_attention(**call), 1.0)


@both_caches
@pytest.mark.parametrize("factor", [2**-20, 8])
def test_flat_and_peaked_scores(device, cache, factor):
    call = attention_call(device, cache=cache)
    checked(call | {"q": call["q"] * factor})


def test_requests_share_pages(device):
    call = attention_call(device, [200, 3, 100])
    call["page_table"][1:] = call["page_table"][0]
    checked(call)


@pytest.mark.parametrize("cache", [None, torch.uint8], ids=["bf16", "fp8"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_cache_layouts(device, layout, cache):
    call = attention_call(device, cache=cache)
    caches = LAYOUTS[layout](call["k_cache"], call["v_cache"])
    checked(call | dict(zip(CACHES, caches, strict=True)))


@pytest.mark.parametrize("layout", [None, *LAYOUTS])
@pytest.mark.parametrize(
    "settings",
    [
        case(cache=FP8, head_dim=128, kv_scales=[6], fp8_query=True, q_scales="token"),
        case(cache=FP8, kv_scales=[6], page_size=48),
        case(dtype=FP16, padding=(1, 2)),
    ],
)
def test_pairs_of_kv_heads(device, settings, layout):
    """Short rows and few queries. One request has more rows than a pair's tile holds."""
    call = attention_call(device, [3000, 1, 0, 129, 40], [1, 1, 0, 1, 4], (30, 6), **settings)
    caches = [call[name] for name in CACHES]
    if layout:
        stored = [x.view(torch.uint8) for x in caches]
        caches = [x.view(caches[0].dtype) for x in LAYOUTS[layout](*stored)]
    checked(call | dict(zip(CACHES, caches, strict=True)))


def test_a_query_inside_a_packed_row(device):
    call = attention_call(device)
    checked(call | {"q": call["q"].repeat(1, 2, 1)[:, :10]})


@pytest.mark.parametrize("requests", [33, 1100])
def test_many_requests(device, requests):
    lengths, counts = (torch.randint(most + 1, (requests,)).tolist() for most in (90, 3))
    checked(attention_call(device, lengths, counts, heads=(4, 2)))


@both_caches
@pytest.mark.parametrize(
    ("lengths", "counts"),
    [([131_072], [4]), ([4096] * 15 + [131_072] + [4096] * 16, [1, 2] * 16), ([4096] * 64, [1] * 64)],
    ids=["long", "skewed", "even"],
)
def test_large_batches(hopper, lengths, counts, cache):
    checked(attention_call(hopper, lengths, counts, head_dim=128, page_size=64, cache=cache))


@pytest.mark.parametrize("draw", range(30))
def test_random_calls(device, draw):
    rng = random.Random(draw)
    requests, kv_heads, longest = rng.randint(1, 10), rng.randint(1, 4), rng.choice([10, 200, 2000])
    cache, fp8_query = rng.choice([None, FP8]), rng.random() < 0.3
    call = attention_call(
        device,
        lengths=[rng.randint(0, longest) for _ in range(requests)],
        counts=[rng.randint(0, 9) for _ in range(requests)],
        heads=(kv_heads * rng.randint(1, 9), kv_heads),
        **random_formats(rng, kv_heads, cache, fp8_query),
    )
    checked(call)


BAD_ARGUMENTS = {
    "a flat query": ("q", lambda x: x.flatten(1)),
    "heads that form no groups": ("q", lambda x: x[:, :9]),
    "another head size": ("q", lambda x: x[..., :32]),
    "a cache without pages": ("k_cache", lambda x: x[0]),
    "a cache of another dtype": ("k_cache", lambda x: x.to(FP16)),
    "fewer values than keys": ("v_cache", lambda x: x[1:]),
    "values of another dtype": ("v_cache", lambda x: x.to(BF16)),
    "a flat table": ("page_table", lambda x: x[0]),
    "a table of floats": ("page_table", lambda x: x.float()),
    "too few lengths": ("seq_lens", lambda x: x[1:]),
    "too few offsets": ("query_offsets", lambda x: x[1:]),
    "a scale for a 16-bit query": ("q_scale", lambda _: torch.ones(1)),
    "too many scales": ("k_scale", lambda _: torch.ones(3)),
    "a 16-bit scale": ("v_scale", lambda _: torch.ones(2, dtype=BF16)),
    "a result unlike the query": ("out_dtype", lambda _: FP16),
}


@pytest.mark.parametrize("fault", BAD_ARGUMENTS)
def test_bad_arguments_are_refused(device, fault):
    name, change = BAD_ARGUMENTS[fault]
    call = attention_call(device, cache=FP8)
    value = change(call.get(name))
    with refused(name):
        hycore.paged_attention(**call | {name: value.to(device) if torch.is_tensor(value) else value})


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        case("k_cache", head_dim=96),
        case("q", dtype=FP32),
        case("out_dtype", dtype=FP32, cache=FP8, fp8_query=True),
    ],
)
def test_what_only_the_kernel_refuses(hopper, name, settings):
    with refused(name):
        hycore.paged_attention(**attention_call(hopper, **settings))


def test_the_kernel_refuses_caches_of_unequal_strides(hopper):
    call = attention_call(hopper)
    _, call["v_cache"] = LAYOUTS["head-major"](call["k_cache"], call["v_cache"])
    with refused("v_cache"):
        hycore.paged_attention(**call)
