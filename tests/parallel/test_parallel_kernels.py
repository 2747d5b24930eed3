"""Shards in BF16 and FP8, and on Hopper through the kernels."""

import statistics

import pytest
import rank_jobs as jobs
import torch
from fp8_exports import STYLES
from oracles import DENSE_ERNIE, ERNIE, HY3, median_error, small_config
from rank_pool import layout, name_of
from test_model_fp8 import FP8_ERROR

import hycore
from hycore.checkpoint.formats import follow_config
from hycore.checkpoint.seeding import copy_shard
from hycore.checkpoint.targets import trunk_parts
from hycore.layers import CacheFormat, Span, Step
from hycore.layers.attention import new_caches
from hycore.models import Model
from hycore.models.placement import allocate, check_runs
from hycore.parallel import Ranks

FORMATS = [(HY3, None), (HY3, "hy3"), (ERNIE, "block")]


def check_ranks_in_16_bits(pool, written, family, style, parallel, device):
    folder = written(family, style, intermediate_size=256, moe_intermediate_size=256)
    first, *others = pool.run(jobs.run_in_16_bits, parallel, folder, device)
    for logits, tokens in others:
        assert tokens == first[1] and all(map(torch.equal, logits, first[0]))
    # The bounds are those of a whole model in these types: rounding differs from the first sum on.
    for logits, expected in zip(first[0], jobs.run_in_16_bits(None, folder, device)[0], strict=True):
        assert median_error(logits, expected) < (FP8_ERROR if style else 0.04)
    model, ranks = hycore.load(folder, device, torch.bfloat16), []
    for text, tokens in zip([*jobs.TEXTS, jobs.TEXTS[0]], first[1], strict=True):
        logits = model.logits(text + tokens[:-1])[len(text) - 1 :]
        ranks += (logits > logits[range(len(tokens)), tokens][:, None]).sum(1).tolist()
    assert statistics.median(ranks) <= 1  # the typical token is one rank's choice, or a near tie with it


@pytest.mark.parametrize(
    ("family", "style", "parallel"),
    [
        (HY3, None, layout(tp=5)),
        (HY3, None, layout(ep=5)),
        (HY3, "hy3", layout(tp=8)),
        (HY3, "hy3", layout(tp=2, ep=2, pp=2)),
        (ERNIE, "block", layout(tp=3)),
        (ERNIE, "block", layout(ep=2, pp=2)),
    ],
    ids=name_of,
)
def test_ranks_that_share_a_gpu(pool, written, family, style, parallel, hopper):
    check_ranks_in_16_bits(pool, written, family, style, parallel, hopper)


@pytest.mark.parametrize(("family", "style"), FORMATS)
def test_ranks_in_16_bits_on_the_cpu(pool, written, family, style):
    check_ranks_in_16_bits(pool, written, family, style, layout(tp=3), "cpu")


def test_nccl_collectives_are_captured_in_the_decode_graph(pool, written, hopper):
    ((outputs, expected, captured),) = pool.run(jobs.generate_through_nccl, layout(), written(HY3))
    assert outputs == expected
    assert captured == 2 * (1 + 2 * 3) + 2 * (1 + 2)  # the embedding and the layers, twice; two drafts


def published(family, vocab, hidden, heads, kv_heads, dense, top_k=None, width=None, **others):
    """A dense and a sparse layer. There are only as many experts as a token takes, so that none can flip."""
    return {
        "model_type": family, "num_hidden_layers": 2, "max_position_embeddings": 128, "head_dim": 128,
        "vocab_size": vocab, "hidden_size": hidden, "intermediate_size": dense, "num_attention_heads": heads,
        "num_key_value_heads": kv_heads, "num_experts": top_k, "num_experts_per_tok": top_k,
        "moe_intermediate_size": width, "tie_word_embeddings": True, **others,
    }  # fmt: skip


PUBLISHED = {
    "Hy3": published(HY3, 120832, 4096, 64, 8, 13312, 8, 1536),
    "ERNIE-21B": published(ERNIE, 103424, 2560, 20, 4, 12288, 6, 1536, moe_num_shared_experts=2),
    "ERNIE-300B": published(ERNIE, 103424, 8192, 64, 8, 28672, 8, 3584, moe_num_shared_experts=0),
    "ERNIE-0.3B": published(DENSE_ERNIE, 103424, 1024, 16, 2, 3072),
}


def sublayers(model, inputs):
    """This rank's terms of attention, of both MLPs and of the logits, for each input."""
    dense, sparse = model.layers
    terms, logits = [], []
    for x in inputs:
        step, norm = Step.from_spans([Span(range(3), 0, len(x))], x.device), dense.mlp_norm.of(x)
        (cache,) = new_caches([dense.attention], 3, x.dtype, CacheFormat())
        terms.append(dense.attention(x, norm, step, cache, model.rope.table)[0])
        terms += [layer.mlp.after_norm(x, norm)[0] for layer in (dense, sparse)]
        logits.append(model.unembed(x)[:, : len(model.shard.vocab.real)])
    return torch.cat(terms).float(), torch.cat(logits)


def check_shards_add_up(values, style, sizes, device):
    whole = hycore.from_config(values | {"quantization_config": style and STYLES[style][0]}, device)
    config, wholes = whole.config, trunk_parts(whole)
    inputs = [torch.randn(tokens, config.hidden_size).to(device, whole.dtype) for tokens in (1, 4, 40)]
    expected = sublayers(whole, inputs)
    for tp in sizes:
        results = []
        for rank in range(tp):
            ranks = Ranks(hycore.Parallel(tp=tp), rank)  # with no groups, so that nothing is summed
            model = Model(config, torch.device("meta"), whole.dtype, ranks)
            follow_config(model, config)
            check_runs(model, device, ranks)
            allocate(model, device)
            for name, part in trunk_parts(model).items():
                copy_shard(name, wholes[name], part, config, model.shard)
            results.append(sublayers(model, inputs))
        terms, logits = zip(*results, strict=True)
        errors = [
            ((x - y).norm(dim=1) / y.norm(dim=1)).max()
            for x, y in zip((sum(terms), torch.cat(logits, 1)), expected, strict=True)
        ]
        # A few roundings to BF16. With FP8, some of the hidden values also fall on the next value up or down.
        assert errors[0] < (2**-4 if style else 2**-6), f"tp {tp}"
        assert errors[1] < 1e-4, f"tp {tp}"


@pytest.mark.parametrize(
    ("name", "style"),
    [
        ("Hy3", None),
        ("Hy3", "hy3"),
        ("Hy3", "block"),
        ("ERNIE-21B", None),
        ("ERNIE-300B", "block"),
        ("ERNIE-0.3B", None),
    ],
)
def test_the_published_shards_add_up(name, style, hopper):
    check_shards_add_up(PUBLISHED[name], style, [*range(2, 9), 16], hopper)


@pytest.mark.parametrize(("family", "style"), FORMATS)
def test_small_shards_add_up_on_the_cpu(family, style):
    values = small_config(family, num_hidden_layers=2, moe_intermediate_size=256)
    check_shards_add_up(values, style, [3], torch.device("cpu"))
