"""The adapter against transformers' own layers, on models in which every tensor is random."""

import copy
import subprocess
import sys

import pytest
import torch
from operator_calls import Calls
from peft import LoraConfig, get_peft_model
from torch.testing import assert_close
from transformers import AutoConfig, AutoModelForCausalLM, FineGrainedFP8Config
from transformers.integrations import finegrained_fp8
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

from hycore.integrations.transformers import accelerate

SMALL = {
    "vocab_size": 320,
    "hidden_size": 128,
    "intermediate_size": 160,
    "moe_intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 64,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": 0,
}
HY3, ERNIE, QWEN, DEEPSEEK = "hy_v3", "ernie4_5_moe", "qwen3_moe", "deepseek_v3"
FAMILIES = {  # the second layer of each has the experts
    HY3: {"num_experts": 12, "num_experts_per_tok": 4, "rms_norm_eps": 0.05},
    ERNIE: {"moe_num_experts": 12, "moe_k": 3},
    QWEN: {"num_experts": 12, "num_experts_per_tok": 3, "mlp_only_layers": [0]},
    DEEPSEEK: {
        "n_routed_experts": 16,
        "n_group": 4,
        "topk_group": 2,
        "num_experts_per_tok": 4,
        "first_k_dense_replace": 1,
        "num_key_value_heads": 6,
        "q_lora_rank": 32,
        "kv_lora_rank": 32,
    },
}
BLOCK, EXPERTS, ROUTER = (f"model.layers.1.mlp{part}" for part in ("", ".experts", ".gate"))
ATTENTION = ["model.layers.0.self_attn", "model.layers.1.self_attn"]
ALL_OPERATORS = {"rope_norm_store_into": 2, "fused_moe": 1}
every_family = pytest.mark.parametrize("family", FAMILIES)
fused_families = pytest.mark.parametrize("family", [HY3, ERNIE])


def random_model(family, device, dtype=None, **changes):
    """In FP32 on the CPU, where comparisons can be tight, and in BF16 for the kernels."""
    dtype = dtype or (torch.float32 if device.type == "cpu" else torch.bfloat16)
    config = AutoConfig.for_model(family, **SMALL | FAMILIES.get(family, {}) | changes)
    model = AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    for name, tensor in model.eval().requires_grad_(False).state_dict().items():
        noise = torch.randn(tensor.shape)
        if name.endswith("bias"):
            tensor.copy_(0.1 * noise)
        else:
            tensor.copy_(1 + 0.3 * noise if tensor.dim() == 1 else noise / tensor.shape[-1] ** 0.5)
    return model.to(device, dtype)


def stock_and_fused(family, device, **changes):
    stock = random_model(family, device, **changes)
    fused = copy.deepcopy(stock)
    accelerate(fused)
    return stock, fused


def prompts(device, batch=3, length=11):
    return torch.randint(1, SMALL["vocab_size"], (batch, length), device=device)


def assert_same(got, want, dtype):
    assert got.shape == want.shape and got.dtype == want.dtype
    if dtype == torch.float32:  # only the order of the sums differs
        assert_close(got, want, rtol=1e-4, atol=1e-4)
    else:
        # Some 25 roundings on each side add up to about 3 eps. A few tokens are further off, where rounding
        # changes the choice between two experts that nearly tie.
        errors = (got.float() - want.float()).norm(dim=-1) / want.float().norm(dim=-1)
        assert errors.isfinite().all()
        assert errors.quantile(0.75) < 6 * torch.finfo(dtype).eps


def assert_same_gradient(got, want, dtype):
    # In BF16, a token that rounding sends to another expert takes its share of the gradient along.
    assert (got - want).norm() < (1e-4 if dtype == torch.float32 else 0.3) * want.norm()


def test_importing_hycore_imports_no_engine():
    code = "import sys, hycore; assert not {'transformers', 'vllm', 'sglang'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@every_family
def test_experts_implementation(family, device, tmp_path):
    model, ids = random_model(family, device), prompts(device)
    model.save_pretrained(tmp_path)
    stock, fused = (
        AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation=name).to(device)
        for name in ("eager", "hycore")
    )
    with torch.no_grad(), Calls() as calls:
        assert_same(fused(ids).logits, stock(ids).logits, model.dtype)
    assert calls.counts == {"fused_experts": 1}


@fused_families
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("dtype", [None, torch.bfloat16, torch.float16])
def test_accelerated_logits(family, attention, dtype, device):
    (stock, fused), ids = stock_and_fused(family, device, dtype=dtype), prompts(device)
    fused.set_attn_implementation(attention)
    with Calls() as calls:
        assert_same(fused(ids).logits, stock(ids).logits, stock.dtype)
    assert calls.counts == ALL_OPERATORS


@every_family
def test_report(family, device):
    model = random_model(family, device)
    report = accelerate(model)
    others = [BLOCK, ROUTER, *ATTENTION] if family in (HY3, ERNIE) else []
    assert set(report.swapped) == {EXPERTS, *others}
    assert not report.kept
    assert accelerate(model) == report


@fused_families
def test_weights_are_shared_and_saved(family, device, tmp_path):
    model, ids = random_model(family, device), prompts(device)
    model.save_pretrained(tmp_path / "before")
    addresses = {name: x.data_ptr() for name, x in model.state_dict().items()}
    accelerate(model)
    model(ids)
    assert {name: x.data_ptr() for name, x in model.state_dict().items()} == addresses
    model.save_pretrained(tmp_path / "after")
    for file in (tmp_path / "before").iterdir():
        assert file.read_bytes() == (tmp_path / "after" / file.name).read_bytes(), file.name

    other = random_model(family, device)
    model.load_state_dict(other.state_dict())
    assert_same(model(ids).logits, other(ids).logits, model.dtype)


@fused_families
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate_from_a_left_padded_batch(family, cache, device):
    (stock, fused), ids = stock_and_fused(family, device), prompts(device)
    ids[0, :4] = ids[2, :9] = 0
    with Calls() as calls:
        output = fused.generate(
            ids, attention_mask=ids != 0, max_new_tokens=8, do_sample=False, cache_implementation=cache,
            disable_compile=True, output_logits=True, return_dict_in_generate=True,
        )  # fmt: skip
    assert calls.counts == {name: 8 * count for name, count in ALL_OPERATORS.items()}
    rows = zip(output.sequences, (4, 0, 9), strict=True)
    alone = torch.stack([stock(row[None, padding:-1]).logits[0, -8:] for row, padding in rows])
    assert_same(torch.stack(output.logits, 1), alone.float(), stock.dtype)


@fused_families
@pytest.mark.parametrize("kind", ["linear", "dynamic", "yarn"])
def test_rope_scaling(family, kind, device):
    rope = {"rope_type": kind, "rope_theta": 1e4, "factor": 4.0}
    (stock, fused), ids = stock_and_fused(family, device, rope_parameters=rope), prompts(device, 2, 80)
    assert_same(fused(ids).logits, stock(ids).logits, stock.dtype)


@fused_families
def test_router_logits(family, device):
    (stock, fused), ids = stock_and_fused(family, device), prompts(device)
    with Calls() as calls:
        got, want = (model(ids, output_router_logits=True) for model in (fused, stock))
    assert_same(torch.cat(got.router_logits), torch.cat(want.router_logits), stock.dtype)
    assert_same(got.logits, want.logits, stock.dtype)
    assert calls.counts["route"] == calls.counts["fused_experts"] == 1


def test_a_gate_that_loads_in_fp32(device, tmp_path):
    random_model(ERNIE, device, torch.bfloat16).save_pretrained(tmp_path)
    stock, fused = (AutoModelForCausalLM.from_pretrained(tmp_path).to(device) for _ in range(2))
    accelerate(fused)
    assert fused.get_submodule(ROUTER).weight.dtype == torch.float32
    for watched in False, True:
        ids = prompts(device)
        with torch.no_grad():
            got, want = (model(ids, output_router_logits=watched).logits for model in (fused, stock))
        assert_same(got, want, torch.bfloat16)


def test_ernie_without_shared_experts(device):
    (stock, fused), ids = stock_and_fused(ERNIE, device, moe_num_shared_experts=0), prompts(device)
    assert_same(fused(ids).logits, stock(ids).logits, stock.dtype)


@pytest.mark.parametrize(
    ("family", "name"),
    [(HY3, EXPERTS), (ERNIE, f"{ROUTER}.moe_statics")] + [(HY3, f"{ATTENTION[0]}.{x}_norm") for x in "qk"],
)
def test_a_hook_on_a_fused_module_runs(family, name, device):
    models, ids = stock_and_fused(family, device), prompts(device)
    for model in models:
        model.get_submodule(name).register_forward_hook(lambda module, args, y: -y)
    assert_same(*(model(ids).logits for model in models), models[0].dtype)


def test_a_norm_of_another_class_runs(device):
    models, ids = stock_and_fused(HY3, device), prompts(device)
    for model in models:
        model.set_submodule(f"{ATTENTION[0]}.k_norm", torch.nn.Tanh())
    assert_same(*(model(ids).logits for model in models), models[0].dtype)


def test_the_experts_can_be_switched_back(device):
    (stock, fused), ids = stock_and_fused(HY3, device), prompts(device)
    fused.set_experts_implementation("eager")
    with Calls() as calls:
        assert_same(fused(ids).logits, stock(ids).logits, stock.dtype)
    assert not {"fused_moe", "fused_experts"} & set(calls.counts)


@pytest.mark.heavy
@fused_families
def test_generate_in_cuda_graphs(family, hopper):
    """With a static cache, `generate` compiles the decode step and captures it."""
    torch.compiler.reset()
    (stock, fused), ids = stock_and_fused(family, hopper), prompts(hopper)
    output = fused.generate(
        ids, max_new_tokens=8, do_sample=False, cache_implementation="static", output_logits=True,
        return_dict_in_generate=True,
    )  # fmt: skip
    want = stock(output.sequences[:, :-1]).logits[:, -8:]
    assert_same(torch.stack(output.logits, 1), want.float(), stock.dtype)


def dequantized_linear(x, weight, scale, *args, **options):
    """Stands for transformers' FP8 kernel, which it downloads. Each scale covers an equal tile."""
    tile = torch.ones(weight.shape[0] // scale.shape[0], weight.shape[1] // scale.shape[1], device=x.device)
    return (x.float() @ (weight.float() * torch.kron(scale.float(), tile)).T).to(x.dtype)


@pytest.fixture
def fp8_model(device, tmp_path, monkeypatch):
    """Loads a model whose routed experts transformers has quantised."""
    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *args, **kwargs: None)
    monkeypatch.setattr(finegrained_fp8, "fp8_linear", dequantized_linear)

    def load(family, implementation="eager", **scheme):
        model = random_model(family, device, hidden_size=256, moe_intermediate_size=256)
        experts = model.get_submodule(EXPERTS)
        for weight in experts.gate_up_proj, experts.down_proj:  # so that no two tiles have the same scale
            tiles = weight.unflatten(2, (-1, 128)).unflatten(1, (-1, 128))
            tiles *= 2 ** (3 * torch.rand_like(tiles[:, :, :1, :, :1]) - 2)
        model.save_pretrained(tmp_path)
        dense = [name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)]
        config = FineGrainedFP8Config(modules_to_not_convert=dense, **scheme)
        model = AutoModelForCausalLM.from_pretrained(
            tmp_path, quantization_config=config, experts_implementation=implementation
        )
        assert model.get_submodule(EXPERTS).down_proj.dtype == torch.float8_e4m3fn
        return model.to(device).requires_grad_(False)

    return load


def assert_same_in_fp8(got, want):
    # Rounding to FP8 moves a row by 2.7%. The input's error passes through gate and up, and the SwiGLU
    # output is rounded again: 5% in all.
    assert ((got - want).float().norm(dim=-1) / want.float().norm(dim=-1)).quantile(0.75) < 0.06


@every_family
@pytest.mark.parametrize("scheme", [{}, {"weight_block_size": None}, {"scale_fmt": "ue8m0"}], ids=str)
def test_fp8_experts(family, scheme, fp8_model, device):
    model = fp8_model(family, "hycore", **scheme)
    block, x = model.get_submodule(BLOCK), torch.randn(3, 11, 256, dtype=model.dtype, device=device)
    with Calls() as calls:
        chosen = block(x)
        model.set_experts_implementation("eager")
        want = block(x)
        assert not accelerate(model).kept
        accelerated = block(x)
    assert calls.counts["fused_experts"] + calls.counts["fused_moe"] == 2
    assert_same_in_fp8(chosen, want)
    assert_same_in_fp8(accelerated, want)


def test_fp8_experts_leave_gradients_to_transformers(fp8_model, device):
    stock, ids = fp8_model(HY3), prompts(device)
    fused = copy.deepcopy(stock)
    accelerate(fused)
    gradients = []
    for model in fused, stock:
        weight = model.get_input_embeddings().weight.requires_grad_()
        gradients += torch.autograd.grad(model(ids, labels=ids).loss, weight)
    assert_same_gradient(*gradients, stock.dtype)


@pytest.mark.parametrize("option", ["swiglu_alpha", "limit", "gate_softcap"])
def test_fp8_experts_with_another_gate_are_kept(fp8_model, option):
    model = fp8_model(HY3)
    setattr(model.get_submodule(EXPERTS), option, 2.0)
    assert accelerate(model).kept[EXPERTS] == "the experts have a gating function of their own"


def test_fp8_experts_with_other_blocks_are_kept(fp8_model):
    kept = accelerate(fp8_model(HY3, weight_block_size=(64, 64))).kept
    assert kept == dict.fromkeys(
        [EXPERTS, BLOCK], "the experts' scales are not for whole blocks of 128 x 128"
    )


@fused_families
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.heavy)])
def test_compile(family, backend, device):
    torch.compiler.reset()
    stock, fused = stock_and_fused(family, device)
    compiled = torch.compile(fused, fullgraph=True, backend=backend)
    for ids in prompts(device), prompts(device, 2, 17):
        with torch.no_grad():
            assert_same(compiled(ids).logits, stock(ids).logits, stock.dtype)


@fused_families
def test_compile_with_router_logits(family, device):
    torch.compiler.reset()
    (stock, fused), ids = stock_and_fused(family, device), prompts(device)
    fused(ids, output_router_logits=True)  # transformers installs its hooks under a lock, which breaks graphs
    compiled = torch.compile(fused.model, fullgraph=True, backend="aot_eager")
    got, want = (model(ids, output_router_logits=True).router_logits for model in (compiled, stock.model))
    assert_same(torch.cat(got), torch.cat(want), stock.dtype)


@pytest.mark.parametrize(
    ("family", "trained"),
    [(HY3, "1.self_attn.k_norm.weight")]
    + [
        (family, trained)
        for family in (HY3, ERNIE)
        for trained in (
            "embed_tokens.weight",
            "1.self_attn.v_proj.weight",
            "gate.weight",
            "experts.down_proj",
        )
    ],
)
def test_gradients(family, trained, device):
    (stock, fused), ids = stock_and_fused(family, device), prompts(device)
    gradients = []
    for model in fused, stock:
        (weight,) = (x for name, x in model.named_parameters() if name.endswith(trained))
        weight.requires_grad_()
        gradients += torch.autograd.grad(model(ids, labels=ids).loss, weight)
    assert_same_gradient(*gradients, stock.dtype)


@pytest.mark.parametrize("target", ["experts.down_proj", "mlp.gate.weight"])
def test_gradients_of_a_lora_on_a_parameter(target, device):
    """PEFT keeps these factors outside the module whose weight they change."""
    lora = LoraConfig(target_modules=[], target_parameters=[target], init_lora_weights=False)
    stock, ids = get_peft_model(random_model(HY3, device), lora), prompts(device)
    fused = copy.deepcopy(stock)
    accelerate(fused)
    gradients = []
    for model in fused, stock:
        factor = next(x for x in model.parameters() if x.requires_grad)
        gradients += torch.autograd.grad(model(ids, labels=ids).loss, factor)
    assert_same_gradient(*gradients, stock.dtype)


def test_gradients_that_enter_through_a_hook(device):
    models, ids = stock_and_fused(HY3, device), prompts(device)
    shift = torch.zeros(128, dtype=models[0].dtype, device=device, requires_grad=True)
    gradients = []
    for model in reversed(models):
        model.get_submodule(ATTENTION[1]).v_proj.register_forward_hook(lambda module, args, v: v + shift)
        gradients += torch.autograd.grad(model(ids, labels=ids).loss, shift)
    assert_same_gradient(*gradients, shift.dtype)


@fused_families
def test_autocast_takes_the_stock_layers(family, device):
    (stock, fused), ids = stock_and_fused(family, device), prompts(device)
    stock.set_experts_implementation("grouped_mm")
    with torch.autocast(device.type, torch.bfloat16):
        assert_close(fused(ids).logits, stock(ids).logits)


@pytest.mark.parametrize(
    ("family", "changes", "reason"),
    [(QWEN, {"hidden_act": "gelu"}, "not SiLU"), ("gpt_oss", {"num_local_experts": 8}, "biases")],
)
def test_other_experts_are_kept_or_refused(family, changes, reason, device):
    model, ids = random_model(family, device, **changes), prompts(device)
    before = model(ids).logits
    report = accelerate(model)
    assert not report.swapped and reason in report.kept[EXPERTS]
    assert_close(model(ids).logits, before)
    model.set_experts_implementation("hycore")
    with pytest.raises(ValueError, match=reason):
        model(ids)


@pytest.mark.parametrize(
    ("attribute", "value", "reason"),
    [
        ("has_gate", False, "no gate"),
        ("is_transposed", True, "transposed"),
        ("is_concatenated", False, "interleaved"),
        ("has_post_expert_norm", True, "norm their output"),
        ("_apply_gate", lambda self, x: x.chunk(2, -1)[0], "gating function"),
    ],
)
def test_other_layouts_are_refused(attribute, value, reason, device, monkeypatch):
    _, model = stock_and_fused(QWEN, device)
    experts = model.get_submodule(EXPERTS)
    monkeypatch.setattr(type(experts) if callable(value) else experts, attribute, value, raising=False)
    with pytest.raises(ValueError, match=reason):
        model(prompts(device))


def test_quantised_experts_are_kept(device):
    model = random_model(HY3, device)
    model.get_submodule(EXPERTS).to(torch.float8_e4m3fn)
    assert accelerate(model).kept[EXPERTS].startswith("the experts are quantised")


def test_a_router_with_another_floor_is_kept(device):
    stock, fused = stock_and_fused(ERNIE, device, moe_norm_min=0.9)
    assert list(accelerate(fused).kept) == [BLOCK, ROUTER]
    ids = prompts(device)
    assert_same(fused(ids).logits, stock(ids).logits, stock.dtype)


def test_a_layer_with_a_replaced_forward_is_kept(device):
    model = random_model(HY3, device)
    norm = model.get_submodule(ATTENTION[0]).q_norm
    norm.forward = norm.forward
    assert list(accelerate(model).kept) == [ATTENTION[0]]


def test_a_dense_model_is_refused(device):
    with pytest.raises(ValueError, match="LlamaForCausalLM has none"):
        accelerate(random_model("llama", device, num_attention_heads=4))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dtype": torch.float32}, "qkv"),
        ({"head_dim": 40}, "multiple of 16"),
        ({"hidden_size": 96}, "multiple of 64"),
        ({"moe_intermediate_size": 48}, "multiple of 32"),
    ],
)
def test_what_the_kernels_cannot_take_is_an_error(changes, message, hopper):
    _, model = stock_and_fused(HY3, hopper, **changes)
    with pytest.raises(ValueError, match=message):
        model(prompts(hopper))
