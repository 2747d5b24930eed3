import copy
import json
import re
import shutil

import pytest
import torch
from fp8_exports import FP8, STYLES, compressed, dequantize_in_place, dequantized, export_fp8, project
from oracles import (
    ERNIE,
    HY3,
    both_families,
    edit_config,
    edit_tensors,
    median_error,
    oracle_logits,
    random_ids,
    read_tensors,
    small_config,
)
from safetensors.torch import save_file
from torch.nn.functional import silu
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

import hycore
from hycore.layers import CacheFormat, Span, Step

# FP8 keeps 3 bits, so each product's input is off by about 3%, and the logits after three or four layers by
# 10 to 20%. A scale in the wrong place is off by a factor of up to 4.
FP8_ERROR = 0.3


@pytest.fixture
def exported(saved, family, tmp_path):
    def export(style, width=128, **options):
        _, source, _ = saved(family, intermediate_size=256, moe_intermediate_size=width)
        folder = shutil.copytree(source, tmp_path / style)
        export_fp8(folder, style, **options)
        return folder

    return export


@pytest.mark.parametrize("style", STYLES)
@both_families
def test_each_export_runs_in_fp8_near_its_dequantised_weights(exported, style, device):
    folder, ids = exported(style), random_ids(61)
    model = hycore.load(folder, device)
    hycore.load_draft(model)
    attention, dense, sparse = model.draft.layer.attention, model.layers[0].mlp, model.layers[1].mlp
    assert attention.qkv.weight.dtype == dense.down.weight.dtype == sparse.gate_up.dtype == FP8

    dequantize_in_place(folder)
    plain = hycore.load(folder, "cpu")
    hycore.load_draft(plain)
    oracle = AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager")
    assert median_error(model.logits(ids), oracle_logits(oracle, ids)) < FP8_ERROR
    assert median_error(model.draft_logits(ids), plain.draft_logits(ids)) < FP8_ERROR


@pytest.mark.parametrize(
    ("family", "style", "options"),
    [
        (HY3, "hy3", {}),
        (HY3, "block", {"width": 192}),
        (HY3, "compressed-channel", {}),
        (HY3, "compressed-block", {"skip": "shared_mlp|o_proj"}),
        (ERNIE, "compressed-tensor", {}),
        (ERNIE, "block", {"width": 256}),
    ],
)
def test_layers_follow_the_stored_scales(exported, family, style, options, device):
    folder = exported(style, **options)
    tensors, model = read_tensors(folder), hycore.load(folder, device)
    layer, x = model.layers[1], torch.randn(37, 128).bfloat16().float()
    ours = x.to(device, model.dtype)

    def mlp(name):
        gate, up = (
            project(tensors, f"model.layers.1.mlp.{name}.{part}_proj", x, style) for part in ("gate", "up")
        )
        return project(tensors, f"model.layers.1.mlp.{name}.down_proj", silu(gate) * up, style)

    qkv = torch.cat(
        [project(tensors, f"model.layers.1.self_attn.{part}_proj", x, style) for part in "qkv"], 1
    )
    weights, ids = (result.cpu() for result in layer.mlp.router(ours))
    picked = torch.stack([mlp(f"experts.{e}") for e in range(12)], 1)[torch.arange(37)[:, None], ids.long()]
    moe = (picked * weights[..., None]).sum(1) + mlp("shared_mlp" if family == HY3 else "shared_experts")
    # In BF16 the result is rounded, and the experts' hidden values now and then round to another FP8 value.
    exact = model.dtype == torch.float32
    assert median_error(layer.attention.qkv(ours), qkv) < (1e-5 if exact else 2**-8)
    assert median_error(layer.mlp(ours), moe) < (1e-5 if exact else 0.025)


def without_activations(folder):
    config = json.loads((folder / "config.json").read_bytes())["quantization_config"]
    config["config_groups"]["group_0"]["input_activations"] = None
    edit_config(folder, quantization_config=config)
    return folder


@pytest.mark.parametrize("style", [style for style in STYLES if style.startswith("compressed")])
@both_families
def test_a_weight_only_export_does_not_round_its_inputs(exported, style):
    folder, ids = without_activations(exported(style, width=192, skip="o_proj")), random_ids(61)
    model = hycore.load(folder, "cpu", torch.float32)
    hycore.load_draft(model)
    hycore.reload(model, folder)

    dequantize_in_place(folder)
    plain = hycore.load(folder, "cpu", torch.float32)
    hycore.load_draft(plain)
    oracle = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, experts_implementation="eager")
    assert_close(model.logits(ids), oracle_logits(oracle, ids), rtol=1e-4, atol=1e-4)
    assert torch.equal(model.draft_logits(ids), plain.draft_logits(ids))


@pytest.mark.parametrize(
    ("scale", "message"),
    [(None, "has no weight_scale"), (torch.ones(3), "no scale of"), (torch.zeros(1), "positive and finite")],
)
@pytest.mark.parametrize("family", [HY3])
def test_a_weight_only_export_with_a_bad_scale_is_refused(exported, scale, message):
    folder = without_activations(exported("compressed-channel"))
    edit_tensors(folder, {"model.layers.0.self_attn.q_proj.weight_scale": scale})
    with pytest.raises(ValueError, match=f"q_proj.*{message}"):
        hycore.load(folder, "cpu")


@pytest.mark.parametrize("family", [ERNIE])
def test_shared_experts_that_straddle_blocks_run_as_one_mlp(exported):
    folder = exported("block", width=192)
    down = hycore.load(folder, "cpu").layers[1].mlp.shared_mlp.down
    weight = down.weight.float() * down.scale.T.repeat_interleave(128, 1)
    assert_close(weight, dequantized(read_tensors(folder), "model.layers.1.mlp.shared_experts.down_proj"))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize(("inputs", "groups"), [(208, 1), (384, 3)])
def test_cublas_equals_the_reference(inputs, groups, static, dtype, hopper):
    weight, scale = (64 * torch.randn(208, inputs)).to(FP8), (1 + torch.rand(groups, 208)) / 2048
    input_scale = torch.tensor([0.01]) if static else None
    for tokens in 1, 3, 130:
        x = torch.randn(tokens, inputs).to(dtype)
        y = hycore.linear(*(None if t is None else t.to(hopper) for t in (x, weight, scale, input_scale)))
        assert (y.shape, y.dtype) == ((tokens, 208), dtype)
        # The result is rounded to 16 bits, and an input halfway between two FP8 values may go either way.
        assert median_error(y.float(), hycore.linear(x.float(), weight, scale, input_scale)) < 0.01


def test_fused_fp8_experts_equal_separate_ones(exported):
    folder = exported("block")
    expected, tensors, changes = hycore.load(folder, "cpu").state_dict(), read_tensors(folder), {}
    for old, new in ("weight", ""), ("weight_scale_inv", "_scale_inv"):
        for fused in "gate_up", "down":
            names = [
                [f"model.layers.1.mlp.experts.{e}.{x}_proj.{old}" for x in fused.split("_")]
                for e in range(12)
            ]
            changes |= {name: None for expert in names for name in expert}
            stacked = torch.stack([torch.cat([tensors[name] for name in expert]) for expert in names])
            changes[f"model.layers.1.mlp.experts.{fused}_proj{new}"] = stacked
    edit_tensors(folder, changes)
    assert_close(hycore.load(folder, "cpu").state_dict(), expected, rtol=0, atol=0)


def test_stacked_matrices_take_the_largest_input_scale_also_after_a_reload(exported):
    folder, name = exported("hy3"), "model.layers.1.mlp.experts.5.up_proj.input_scale"
    edit_tensors(folder, {name: torch.tensor([0.5])})
    model = hycore.load(folder, "cpu")
    assert model.layers[1].mlp.input_scale == 0.5
    edit_tensors(folder, {name: torch.tensor([0.25])})
    hycore.reload(model, folder)
    assert model.layers[1].mlp.input_scale == 0.25


def test_an_fp8_draft_projection_loads(exported):
    folder, name = exported("compressed-channel"), "model.layers.3.eh_proj.weight"
    edit_tensors(
        folder, {name: (read_tensors(folder)[name] * 256).to(FP8), f"{name}_scale": torch.tensor(1 / 256)}
    )
    model, x = hycore.load(folder, "cpu"), torch.randn(5, 256)
    hycore.load_draft(model)
    expected = project(read_tensors(folder), "model.layers.3.eh_proj", x, "compressed-channel")
    assert_close(model.draft.projection(x), expected)


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("mlp.experts.3.up_proj.weight_scale", None, "lacks"),
        ("self_attn.k_proj.weight", None, "lacks"),
        ("self_attn.o_proj.input_scale", None, "lacks"),
        ("self_attn.o_proj.weight_scale", torch.ones(5), "is [5]"),
        ("self_attn.o_proj.weight_zero_point", torch.zeros(1), "not part of the model"),
        ("self_attn.k_proj.weight", torch.ones(128, 128), "is F32, but its layer takes F8_E4M3"),
        ("self_attn.o_proj.weight_scale", torch.tensor(0.0), "positive and finite, got 0"),
        ("mlp.experts.0.down_proj.input_scale", torch.tensor([torch.nan]), "positive and finite, got nan"),
        ("self_attn.k_cache.scale", torch.tensor([1.0, -1.0]), "positive and finite, got -1"),
        ("self_attn.v_cache.scale", torch.tensor([torch.inf]), "positive and finite, got inf"),
    ],
)
def test_a_faulty_fp8_tensor_is_named_with_its_file(exported, name, tensor, message):
    folder = exported("hy3")
    edit_tensors(folder, {f"model.layers.1.{name}": tensor})
    with pytest.raises(ValueError, match=re.escape(message)) as raised:
        hycore.load(folder, "cpu")
    assert f"model.layers.1.{name}" in str(raised.value)
    assert "model.safetensors" in str(raised.value)


@pytest.mark.parametrize(
    "names",
    [
        ("k_cache.scale", "v_cache.scale", "q.scale"),
        ("k_scale", "v_scale", "q_scale"),
        ("k_proj.k_scale", "v_proj.v_scale"),
        ("attn.k_scale", "attn.v_scale"),
        ("kv_scale",),
    ],
    ids=lambda names: names[0],
)
def test_kv_scales_load_under_every_name_from_a_file_of_their_own(editable, names):
    scales = {
        f"model.layers.1.self_attn.{name}": torch.tensor([0.02 * (1 + i)]) for i, name in enumerate(names)
    }
    save_file(scales, editable / "kv_cache_scales.safetensors")
    weight_map = dict.fromkeys(read_tensors(editable), "model.safetensors")
    weight_map |= dict.fromkeys(scales, "kv_cache_scales.safetensors")
    (editable / "model.safetensors.index.json").write_text(
        json.dumps({"metadata": {}, "weight_map": weight_map})
    )
    first, second, _ = (layer.attention for layer in hycore.load(editable, "cpu").layers)
    assert second.k_scale.tolist() == pytest.approx([0.02] * 2)
    assert second.v_scale.tolist() == pytest.approx([0.02 if len(names) == 1 else 0.04] * 2)
    assert first.k_scale.tolist() == first.v_scale.tolist() == [1, 1]


def test_an_fp8_cache_holds_values_over_the_stored_scales(editable, device):
    scales = {"k": torch.tensor([0.02, 0.05]), "v": torch.tensor([0.001])}
    edit_tensors(
        editable, {f"model.layers.0.self_attn.{x}_cache.scale": scale for x, scale in scales.items()}
    )
    model, step = hycore.load(editable, device), Step.from_spans([Span(range(1), 0, 16)], device)
    plain, fp8 = (model.new_cache(1, CacheFormat(fp8)) for fp8 in (False, True))
    for cache in plain, fp8:
        model(torch.arange(16, device=device), step, cache)
    for x, scale in scales.items():
        expected = (getattr(plain[0], x).float().cpu() / scale[:, None]).clamp(-448, 448)
        assert_close(getattr(fp8[0], x).float().cpu(), expected, rtol=2**-4 + 2**-7, atol=2**-9)


@pytest.mark.parametrize("fp8_query", [False, True])
def test_an_fp8_cache_stays_near_the_plain_one(oracle, editable, fp8_query, device):
    scales = {
        f"model.layers.{i}.self_attn.{x}_cache.scale": 0.02 + torch.rand(2) for i in range(3) for x in "kv"
    }
    edit_tensors(editable, scales)
    model, prompt = hycore.load(editable, device), random_ids(40)
    options = {"fp8_cache": True, "fp8_query": fp8_query}
    exact = oracle_logits(oracle, prompt)
    assert (
        median_error(model.logits(prompt), exact)
        < median_error(model.logits(prompt, **options), exact)
        < FP8_ERROR
    )
    assert median_error(model.logits(prompt[:8], **options), exact[:8]) < FP8_ERROR  # the decode path

    assert_decodes_as_it_prefills(model, **options)


def assert_decodes_as_it_prefills(model, **options):
    """FP8 turns a difference in the last bit into one of 6%, so only the typical token must be the same."""
    prompts, agreed = [random_ids(12) for _ in range(6)], []
    outputs = hycore.generate(model, prompts, 8, draft_tokens=2, prefill_chunk=27, **options)
    for prompt, output in zip(prompts, outputs, strict=True):
        best = model.logits(prompt + output.token_ids[:-1], **options)[11:].argmax(-1)
        agreed.append(best.cpu() == torch.tensor(output.token_ids))
    assert torch.cat(agreed).float().mean() > 0.5


@pytest.mark.parametrize("style", ["hy3", "block", "compressed-channel"])
def test_a_seeded_fp8_model_generates(style, device):
    config = small_config(
        intermediate_size=256, quantization_config=STYLES[style][0], num_nextn_predict_layers=1
    )
    model = hycore.from_config(config, device)
    assert_decodes_as_it_prefills(model)
    assert model.layers[1].mlp.down.dtype == model.draft.layer.attention.out.weight.dtype == FP8
    assert 0.5 < model.logits([1, 2, 3]).std() < 2


def test_casting_leaves_fp8_weights_and_their_scales_alone():
    model = hycore.from_config(small_config(quantization_config=STYLES["hy3"][0]), "cpu")
    cast = copy.deepcopy(model).to(torch.float16)
    assert_close(dict(cast.named_buffers()), dict(model.named_buffers()), rtol=0, atol=0)
    assert cast.layers[0].mlp.down.weight.dtype == FP8


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ({"quant_method": "gptq"}, "gptq"),
        ({"quant_method": "fp8", "weight_block_size": [64, 128]}, "weight_block_size"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "e5m2"),
        (compressed("channel", True, type="int"), "'int' in weights"),
        (compressed("group", True), "strategy 'group'"),
        (compressed("tensor", True) | {"transform_config": {"config_groups": {}}}, "transform_config"),
    ],
)
def test_other_quantisation_is_refused_by_name(editable, section, message):
    edit_config(editable, quantization_config=section)
    with pytest.raises(ValueError, match=message):
        hycore.load(editable, "cpu")
