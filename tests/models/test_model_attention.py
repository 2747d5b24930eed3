import sys
from unittest.mock import patch

import pytest
import torch
from oracles import random_ids, small_config
from torch.testing import assert_close

import hycore
from hycore.layers import attention
from hycore.layers.prefill_attention import QUERY_BLOCK, prefill_attention
from hycore.layers.step import PAGE_SIZE, Span, Step

# BF16 rounds the result, and before it the probabilities that multiply values of up to 4, by 2^-8.
BF16 = {"rtol": 2**-8, "atol": 2**-6}


def plain_attention(q, k, v):
    """In FP64. The queries are the last of the keys' positions."""
    k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q.double(), k) / q.shape[-1] ** 0.5
    future = torch.ones(len(q), len(k), dtype=torch.bool).triu(len(k) - len(q) + 1)
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(future, -torch.inf).softmax(-1), v)


def kernel_attention(q, k, v, step, dtype):
    return hycore.paged_attention(
        q, k, v, step.page_table, step.seq_lens, step.query_offsets, out_dtype=dtype
    )


def kernel_attention_of_other_gpus(*arguments):
    module = sys.modules["hycore.reference.paged_attention"]
    with patch.object(module, "_one_by_one", module._all_at_once):
        return kernel_attention(*arguments)


@pytest.mark.parametrize(("heads", "kv_heads"), [(2, 2), (10, 2), (8, 1)])
@pytest.mark.parametrize(
    ("attend", "bounds"),
    [
        (kernel_attention, [(0, 1), (15, 16), (16, 17), (99, 100)]),
        (kernel_attention, [(0, 8), (7, 10), (40, 41), (60, 65)]),
        (kernel_attention_of_other_gpus, [(0, 8), (7, 10), (40, 41), (60, 65)]),
        (prefill_attention, [(0, 17), (7, 10), (40, 41), (5, QUERY_BLOCK + 20)]),
    ],
    ids=["decode", "drafts", "padded", "prefill"],
)
def test_attention_reads_only_live_tokens_of_shuffled_pages(heads, kv_heads, attend, bounds, device):
    pages = torch.randperm(80).view(4, 20).tolist()
    spans = [Span(owned, *bound) for owned, bound in zip(pages, bounds, strict=True)]
    caches = torch.full((2, 80, PAGE_SIZE, kv_heads, 64), torch.nan, dtype=torch.bfloat16)
    queries, expected = [], []
    for span in spans:
        kv = torch.randn(2, span.stop, kv_heads, 64).bfloat16()
        positions = torch.arange(span.stop)
        caches[:, torch.tensor(span.pages)[positions // PAGE_SIZE], positions % PAGE_SIZE] = kv
        queries.append(torch.randn(span.stop - span.start, heads, 64).bfloat16())
        expected.append(plain_attention(queries[-1], *kv))

    step = Step.from_spans(spans, device)
    step.page_table.masked_fill_(step.page_table < 0, 2**30)
    y = attend(torch.cat(queries).to(device), *caches.to(device), step, torch.bfloat16)
    assert_close(y.cpu().double(), torch.cat(expected), **BF16)


@pytest.mark.parametrize("fp8_cache", [False, True])
@pytest.mark.parametrize("tokens", [70, 1000])
def test_torch_gives_a_prefill_the_logits_of_the_kernel(hopper, tokens, fp8_cache, monkeypatch):
    config = small_config(head_dim=64, num_hidden_layers=1, max_position_embeddings=1024)
    model, ids, logits = hycore.from_config(config, hopper), random_ids(tokens), []
    for head_dims, calls in ([64], 1), ([], 0):
        monkeypatch.setattr(attention, "KERNEL_HEAD_DIMS", head_dims)
        with patch.object(attention, "paged_attention", wraps=attention.paged_attention) as kernel:
            logits.append(model.logits(ids, fp8_cache=fp8_cache))
        assert kernel.call_count == calls
    assert ((logits[0] - logits[1]).norm(dim=1) / logits[1].norm(dim=1)).max() < 2**-5


@pytest.mark.parametrize("start", [0, 8192])
@pytest.mark.parametrize("attend", [kernel_attention, prefill_attention])
def test_a_long_prompt_takes_memory_in_proportion(attend, start, hopper):
    stop = start + 8192
    q = torch.randn(stop - start, 10, 128, device=hopper).bfloat16()
    k, v = torch.randn(2, stop // PAGE_SIZE, PAGE_SIZE, 2, 128, device=hopper).bfloat16()
    step = Step.from_spans([Span(range(len(k)), start, stop)], hopper)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    y = attend(q, k, v, step, torch.bfloat16)
    assert (
        torch.cuda.max_memory_allocated() - before < 10 * q.nbytes
    )  # the scores would be 32 times q, or more
    keys, values = (x.flatten(0, 1)[: start + 300].cpu() for x in (k, v))
    assert_close(y[200:300].cpu().double(), plain_attention(q[200:300].cpu(), keys, values), **BF16)
