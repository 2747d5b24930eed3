import json
import os
import shutil
import socket
import subprocess
import sys
from functools import cache

import pytest
import rank_jobs as jobs
import torch
from fp8_exports import STYLES
from oracles import (
    DENSE_ERNIE,
    ERNIE,
    HY3,
    both_families,
    edit_tensors,
    oracle_logits,
    random_oracle,
    read_tensors,
    small_config,
)
from rank_pool import layout, name_of
from safetensors.torch import save_file
from test_model_generation import add_tokenizer
from torch.testing import assert_close

import hycore

TP = [layout(tp=size) for size in (2, 3, 5, 8)]
EP, PP = [layout(ep=2), layout(ep=3), layout(ep=5)], [layout(pp=2), layout(pp=3)]
TP_PP, ALL = layout(tp=2, pp=2), layout(tp=2, ep=2, pp=2)
# Several blocks on each axis, of which the last is cut short.
WIDE = {
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "intermediate_size": 448,
    "moe_intermediate_size": 256,
}


def each_layout(*layouts):
    return pytest.mark.parametrize("parallel", layouts, ids=name_of)


@cache
def alone(job, *args):
    return job(None, *args)


def assert_all_equal(ranks, expected):
    for results in ranks:
        assert_close(results, expected, rtol=0, atol=1e-5)  # the head's product is in FP32


@each_layout(*TP, *EP, *PP, TP_PP, ALL)
@both_families
def test_every_rank_has_the_logits_of_one(pool, written, family, parallel):
    ranks = pool.run(jobs.load, parallel, written(family))
    assert_all_equal(ranks, alone(jobs.load, written(family)))
    assert_close(ranks[0]["logits"], oracle_logits(random_oracle(family), jobs.TEXTS[-1]), rtol=0, atol=1e-4)


@each_layout(*TP, *EP[:2], PP[0], TP_PP)
@both_families
def test_blocks_keep_their_scales(pool, written, family, parallel):
    folder = written(family, "block", **WIDE)
    assert_all_equal(pool.run(jobs.load, parallel, folder), alone(jobs.load, folder))


@each_layout(layout(tp=3), layout(tp=2, ep=2))
@pytest.mark.parametrize(
    ("family", "style", "options"),
    [
        (HY3, "hy3", {}),
        (ERNIE, "compressed-channel", {}),
        (HY3, "compressed-tensor", {"skip": "shared_mlp|o_proj"}),
        (ERNIE, "block", {"moe_intermediate_size": 192}),  # its shared experts straddle a block
    ],
)
def test_other_fp8_formats(pool, written, family, style, options, parallel):
    folder = written(family, style, **options)
    assert_all_equal(pool.run(jobs.load, parallel, folder), alone(jobs.load, folder))


def test_blocks_that_the_config_does_not_announce_are_not_cut(pool, written, tmp_path):
    folder = written(HY3, "block", **WIDE)
    config = json.loads((folder / "config.json").read_bytes())
    (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": None}))
    shutil.copy(folder / "model.safetensors", tmp_path)
    assert_all_equal(pool.run(jobs.load, TP[1], tmp_path), alone(jobs.load, folder))


@pytest.mark.parametrize(
    ("heads", "kv_heads", "tp"), [(20, 4, 3), (20, 4, 8), (64, 8, 4), (64, 8, 6), (64, 8, 7), (64, 8, 16)]
)
def test_the_published_head_counts(pool, written, heads, kv_heads, tp):
    folder = written(HY3, num_attention_heads=heads, num_key_value_heads=kv_heads, head_dim=16)
    assert_all_equal(pool.run(jobs.load, layout(tp=tp), folder), alone(jobs.load, folder))


@each_layout(TP[1], TP_PP)
def test_a_tied_head(pool, written, parallel):
    folder = written(DENSE_ERNIE, tie_word_embeddings=True)
    assert_all_equal(pool.run(jobs.load, parallel, folder), alone(jobs.load, folder))


@each_layout(TP[1], PP[0], ALL)
@pytest.mark.parametrize(("family", "style"), [(ERNIE, None), (HY3, "hy3"), (ERNIE, "block")])
def test_a_seed_gives_the_same_model_in_any_layout(pool, family, style, parallel):
    config = small_config(
        family, **WIDE, num_nextn_predict_layers=1, quantization_config=style and STYLES[style][0]
    )
    assert_all_equal(pool.run(jobs.from_config, parallel, config), jobs.from_config(None, config))


@each_layout(TP[1], ALL)
def test_an_adapter_is_merged_into_each_shard(pool, written, parallel, tmp_path):
    folder, factors = written(ERNIE), {}
    for name, weight in read_tensors(folder).items():
        if name.endswith(("_proj.weight", "lm_head.weight", "mlp.gate.weight")):
            module = f"base_model.model.{name.removesuffix('.weight')}"
            factors[f"{module}.lora_A.weight"] = torch.randn(2, weight.shape[1]) / 8
            factors[f"{module}.lora_B.weight"] = torch.randn(len(weight), 2) / 8
    save_file(factors, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "lora_alpha": 2}))
    expected = jobs.load(None, folder, tmp_path)
    assert (expected["logits"] - alone(jobs.load, folder)["logits"]).abs().mean() > 0.1
    assert_all_equal(pool.run(jobs.load, parallel, folder, tmp_path), expected)


@each_layout(TP[2], ALL)
def test_a_reload_rewrites_the_padding_and_is_refused_by_all_or_none(pool, written, parallel, tmp_path):
    first, second = written(HY3, "block", **WIDE), written(HY3, "block", seed=2, **WIDE)
    faulty = shutil.copytree(second, tmp_path / "faulty")
    edit_tensors(faulty, {"model.norm.weight": None})  # which only the last stage misses
    old, new = alone(jobs.load, first), alone(jobs.load, second)
    expected = old["logits"], new["logits"], new["draft logits"]
    assert_all_equal(pool.run(jobs.reload, parallel, first, faulty, second), expected)


@each_layout(TP[2], ALL)
def test_a_rank_reads_no_more_than_it_holds(pool, written, parallel):
    for read, held in pool.run(jobs.bytes_read_and_held, parallel, written(HY3)):
        assert 0 < read <= held


@each_layout(TP[1], EP[0], PP[1], ALL)
@both_families
def test_every_rank_generates_the_tokens_of_one(pool, written, family, parallel):
    calls = [
        {"max_new_tokens": 4, "prefill_chunk": 20},
        {"max_new_tokens": 4, "draft_tokens": 2, "temperature": 0.8, "seed": 3, "stop_token_ids": range(40)},
        {"max_new_tokens": 4, "draft_tokens": 1, "repetition_penalty": 0.3, "frequency_penalty": 3},
    ]
    expected = jobs.generate(None, written(family), calls)
    assert pool.run(jobs.generate, parallel, written(family), calls) == [expected] * parallel.world_size


def test_ranks_take_the_first_seed_and_the_smallest_cache(pool, written):
    options = {"max_new_tokens": 14, "temperature": 1.0, "seed": 7, "cache_tokens": 32}
    (expected,) = jobs.generate(None, written(HY3), [options])
    assert pool.run(jobs.generate_with_own_seed_and_cache, TP[0], written(HY3)) == [expected] * 2


def test_padding_is_never_sampled_when_every_logit_is_negative(pool, written, tmp_path):
    folder = shutil.copytree(written(HY3), tmp_path / "negative")
    tensors = read_tensors(folder)
    tensors["model.embed_tokens.weight"][:, 0], tensors["lm_head.weight"][:, 0] = 100, -5
    edit_tensors(folder, tensors)
    assert hycore.load(folder, "cpu").logits(jobs.TEXTS[0]).max() < 0
    calls = [{"max_new_tokens": 3}]
    assert pool.run(jobs.generate, TP[1], folder, calls)[0] == jobs.generate(None, folder, calls)


def test_the_command_answers_once_under_torchrun(written, tmp_path):
    folder = shutil.copytree(written(HY3), tmp_path / "model")
    add_tokenizer(folder)
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    launcher = f"torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    options = "Hi --tp 2 --device cpu --dtype float64 --max-new-tokens 9 --draft-tokens 1"
    command = [sys.executable, "-m", *launcher.split(), "-m", "hycore", "generate", folder, *options.split()]
    result = subprocess.run(command, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, capture_output=True)
    assert result.returncode == 0, result.stderr.decode()
    (output,) = hycore.generate(hycore.load(folder, **jobs.EXACT), ["Hi"], 9)
    assert result.stdout.decode() == f"{output.text}\n"
    assert result.stderr.count(b"tokens/s") == 1
