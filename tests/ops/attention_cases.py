"""Random calls of `paged_attention`, and its FP64 oracle."""

from itertools import accumulate, pairwise

import torch
from op_checks import BF16, FP8, FP16, FP32, FP64, POISON, assert_rounded, poisoned_allocations, spread

import hycore

FP32_SLACK = 2**-14  # of scores and long sums in FP32, as a share of the terms' magnitudes
UNDERFLOW = 2**-20  # FP16 loses up to 2^-25 of a tiny weight: this covers a few such keys
WIDE_CAPACITY = 65_536  # tokens in a row of the page table
CACHES = "k_cache", "v_cache"
LAYOUTS = {
    "head-major": lambda k, v: [x.transpose(1, 2).contiguous().transpose(1, 2) for x in (k, v)],
    "halves of the last axis": lambda k, v: torch.cat([k, v], -1).chunk(2, -1),
    "halves of each page": lambda k, v: torch.stack([k, v], 1).unbind(1),
}


def attention_call(
    device,
    lengths=(70, 3, 200),
    counts=(1, 3, 8),
    heads=(10, 2),
    head_dim=64,
    page_size=16,
    dtype=BF16,
    cache=None,
    fp8_query=False,
    q_scales=None,
    kv_scales=None,
    index=torch.int32,
    padding=(0, 0),
):
    """Requests on shuffled pages, with `padding` rows before and after them. All that is unused is poison.

    `q_scales` and `kv_scales` are shapes, and "token" stands for [T, Hq].
    """
    needed = torch.tensor([-(-length // page_size) for length in lengths])
    used = torch.arange(int(needed.max()) + 1) < needed[:, None]
    pages = int(needed.sum()) + 2
    table = torch.full(used.shape, -1).masked_scatter(used, torch.randperm(pages))
    live = torch.zeros(pages, page_size, dtype=torch.bool)
    positions = torch.arange(used.shape[1] * page_size).view(-1, page_size)
    live[table[used]] = (positions < torch.tensor(lengths)[:, None, None])[used]

    offsets = list(accumulate(counts, initial=padding[0]))
    q = 2 * torch.randn(offsets[-1] + padding[1], heads[0], head_dim, device=device)
    call = {"q": q.to(FP8 if fp8_query else dtype)}
    for name in "k_cache", "v_cache":
        values = torch.randn(pages, page_size, heads[1], head_dim, device=device).to(FP8 if cache else dtype)
        values.view(torch.uint8).masked_fill_(~live.to(device)[..., None, None], POISON)
        call[name] = values.view(cache or dtype)
    for name, values in ("page_table", table), ("seq_lens", lengths), ("query_offsets", offsets):
        call[name] = torch.as_tensor(values).to(device, index)
    if q_scales is not None:
        call["q_scale"] = spread(q.shape[:2] if q_scales == "token" else q_scales, device)
    if kv_scales is not None:
        call |= {name: spread(kv_scales, device) for name in ("k_scale", "v_scale")}
    return call | ({"out_dtype": dtype} if fp8_query and cache and dtype != BF16 else {})


def random_formats(rng, kv_heads, cache, fp8_query):
    return {
        "head_dim": rng.choice([64, 128]),
        "page_size": rng.choice([1, 7, 16, 48, 64]),
        "dtype": rng.choice([BF16, FP16]),
        "cache": cache,
        "fp8_query": fp8_query,
        "q_scales": "token" if fp8_query else None,
        "kv_scales": [kv_heads] if cache else None,
        "index": rng.choice([torch.int32, torch.int64]),
        "padding": (rng.randint(0, 2), rng.randint(0, 2)),
    }


def shared_pages_call(device, tokens, most_requests=50, heads=(4, 2), **formats):
    """Requests that share a clean cache, so any table is valid. The shapes depend only on `tokens`."""
    requests = min(tokens // 3 + 1, 50)
    requests, width = min(requests, most_requests), tokens // requests // 8 + 12
    call = attention_call(device, [32 * 16], [tokens], heads, **formats)
    for name in "k_cache", "v_cache":
        call[name] = torch.randn(call[name].shape, device=device).to(call[name].dtype)
    offsets = torch.randint(tokens + 1, (requests + 1,)).sort().values
    offsets[0], offsets[-1] = 0, tokens
    return call | {
        "page_table": torch.randint(32, (requests, width), dtype=torch.int32, device=device),
        "seq_lens": torch.randint(width * 16 + 1, (requests,), dtype=torch.int32, device=device),
        "query_offsets": offsets.to(device, torch.int32),
    }


def widened(call):
    """The same requests in a table with room for long ones, where the kernel splits its work otherwise."""
    table = call["page_table"]
    spare = max(WIDE_CAPACITY // call["k_cache"].shape[1] - table.shape[1], 0)
    return call | {"page_table": torch.nn.functional.pad(table, (0, spare), value=-1)}


def real_values(x, scale):
    """`x` [..., heads, D] in FP64."""
    x = (x.view(FP8) if x.dtype == torch.uint8 else x).double()
    if scale is None:
        return x
    scale = torch.atleast_1d(scale)
    return x * scale.repeat_interleave(x.shape[-2] // scale.shape[-1], -1)[..., None]


def exact_attention(call):
    """Each element's exact value, and the sum and the root sum square of its terms' magnitudes."""
    q = real_values(call["q"], call.get("q_scale"))
    pages, page_size, kv_heads, head_dim = call["k_cache"].shape
    caches = torch.stack([real_values(call[f"{x}_cache"], call.get(f"{x}_scale")) for x in "kv"])
    caches = torch.cat([caches, torch.zeros_like(caches[:, :1])], 1)
    table = call["page_table"].long()
    table = table.where((table >= 0) & (table < pages), pages)
    lengths = call["seq_lens"].clamp(0, table.shape[1] * page_size).tolist()
    bounds = pairwise(call["query_offsets"].clamp(0, len(q)).tolist())

    results = q.new_zeros(3, *q.shape)
    for owned, length, (start, stop) in zip(table, lengths, bounds, strict=True):
        start = max(start, stop - length)  # earlier rows see no key
        if start == stop:
            continue
        k, v = caches[:, owned[: -(-length // page_size)]].flatten(1, 2)[:, :length]
        scores = torch.einsum("qhgd,khd->hgqk", q[start:stop].unflatten(1, (kv_heads, -1)), k) / head_dim**0.5
        future = q.new_ones(stop - start, length, dtype=torch.bool).triu(length - (stop - start) + 1)
        weights = scores.masked_fill(future, -torch.inf).softmax(-1)
        factors = torch.stack([weights, weights, weights**2]), torch.stack([v, v.abs(), v**2])
        results[:, start:stop] = torch.einsum("nhgqk,nkhd->nqhgd", *factors).flatten(2, 3)
    return results[0], results[1], results[2].sqrt()


def verify_attention(call, y):
    q, cache = call["q"], call["k_cache"]
    dtypes = [x.dtype for x in (q, cache) if x.element_size() > 1] + [call.get("out_dtype", BF16)]
    assert (y.shape, y.dtype, y.device) == (q.shape, dtypes[0], q.device)
    exact, magnitude, root_sum_square = exact_attention(call)
    slack = (2**-40 if y.dtype == FP64 else FP32_SLACK) * magnitude
    if y.is_cuda:
        # Each weight is rounded by up to half an epsilon. Four times the root sum square of that is the worst
        # case for 16 keys, and seven standard deviations for more. The weights' sum moves likewise.
        half_epsilon = torch.finfo(FP16 if cache.element_size() == 1 else cache.dtype).eps / 2
        slack += half_epsilon * (magnitude.minimum(4 * root_sum_square) + exact.abs()) + UNDERFLOW
    assert_rounded(y, exact, slack)
    assert not y[magnitude == 0].any()


def checked(call):
    """The kernel has a mode for wide page tables and one for narrow ones. The result is the call's own."""
    for variant in [widened(call), call] if call["q"].is_cuda else [call]:
        with poisoned_allocations():
            y = hycore.paged_attention(**variant)
        verify_attention(variant, y)
    return y


def fill(call, name, value):
    call[name] = torch.full_like(call[name], value, dtype=FP32).to(call[name].dtype)
