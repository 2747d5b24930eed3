import copy

import pytest
import torch
from fp8_exports import export_fp8
from oracles import (
    assert_same_function,
    both_families,
    edit_config,
    median_error,
    oracle_logits,
    random_ids,
    random_oracle,
)
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import hycore

EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
RECIPES = {
    "q-and-v": {"target_modules": ["q_proj", "v_proj"]},
    "all": {"target_modules": "all-linear", "target_parameters": [*EXPERTS, "mlp.gate.weight"]},
    "gate-up-down": {"target_modules": ["gate_proj", "up_proj", "down_proj"]},
    "patterns": {
        "target_modules": ["k_proj", "o_proj"],
        "target_parameters": EXPERTS,
        "use_rslora": True,
        "rank_pattern": {"k_proj": 2},
        "alpha_pattern": {r"layers\.1\..*o_proj": 9, "experts.down_proj": 1},
    },
    "vocabulary": {"target_modules": ["embed_tokens", "lm_head"]},
    "saved-head": {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]},
}


def train(oracle, folder, recipe="q-and-v"):
    """Returns PEFT's own model, with random factors, and saves its adapter."""
    peft = pytest.importorskip("peft")
    tuned = peft.get_peft_model(copy.deepcopy(oracle), peft.LoraConfig(r=4, lora_alpha=6, **RECIPES[recipe]))
    for weight in tuned.parameters():
        if weight.requires_grad:
            weight.data.normal_(0, 0.07)
    tuned.save_pretrained(folder, save_embedding_layers=recipe == "vocabulary")
    return tuned.eval()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("recipe", RECIPES)
@both_families
def test_a_merged_adapter_equals_peft(oracle, checkpoint, recipe, tmp_path, device):
    tuned, ids = train(oracle, tmp_path, recipe), random_ids(12)
    assert median_error(oracle_logits(oracle, ids), oracle_logits(tuned, ids)) > 0.1
    model = hycore.load(checkpoint, device, adapter=tmp_path)
    assert_same_function(model, model.logits, lambda ids: oracle_logits(tuned, ids))


def write_adapter(folder, factors):
    folder.mkdir()
    (folder / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 2, "lora_alpha": 4}')
    tensors = {f"base_model.model.{name}.weight": torch.randn(shape) for name, shape in factors.items()}
    save_file(tensors, folder / "adapter_model.safetensors")
    return folder


def pair(module, outputs=128):
    return {f"{module}.lora_A": (2, 128), f"{module}.lora_B": (outputs, 2)}


def test_factors_of_one_expert_are_merged_and_a_reload_removes_them(checkpoint, tmp_path, device):
    adapter = write_adapter(tmp_path / "adapter", pair("model.layers.1.mlp.experts.5.up_proj", 96))
    a, b = (tensor for _, tensor in sorted(load_file(adapter / "adapter_model.safetensors").items()))
    model, plain = hycore.load(checkpoint, device, adapter=adapter), hycore.load(checkpoint, device)
    expected = plain.layers[1].mlp.gate_up.float().clone()
    expected[5, 96:] += 2 * (b @ a).to(device)
    assert_close(model.layers[1].mlp.gate_up, expected.to(model.dtype))
    hycore.reload(model, checkpoint)
    assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("factors", "settings", "message"),
    [
        (pair("model.layers.9.self_attn.k_proj"), {}, r"layers\.9.* that the model does not have"),
        (pair("model.layers.0.self_attn.q_proj"), {}, r"q_proj.* \[128, 128\] that the model does not have"),
        ({"model.layers.0.self_attn.k_proj.lora_B": (128, 2)}, {}, "lacks the other factor"),
        ({"score": (2, 128)}, {}, "score.* not part of the model"),
        (pair("model.layers.0.self_attn.k_proj"), {"alpha_pattern": {"*.k_proj": 4}}, "alpha_pattern"),
        ({}, {"use_dora": True}, "use_dora"),
        ({}, {"peft_type": "IA3"}, "IA3"),
        ({}, {"init_lora_weights": "pissa"}, "pissa"),
    ],
)
def test_an_adapter_that_cannot_be_merged_is_refused(checkpoint, tmp_path, factors, settings, message):
    adapter = write_adapter(tmp_path / "adapter", factors)
    edit_config(adapter, "adapter_config.json", **settings)
    with pytest.raises(ValueError, match=message):
        hycore.load(checkpoint, "cpu", adapter=adapter)


def test_fp8_matrices_and_a_tied_head_take_no_adapter(editable, tmp_path):
    export_fp8(editable, "hy3")
    with pytest.raises(ValueError, match="adapts an FP8 matrix"):
        hycore.load(
            editable, "cpu", adapter=write_adapter(tmp_path / "k", pair("model.layers.0.self_attn.k_proj"))
        )
    random_oracle(tie_word_embeddings=True).save_pretrained(tmp_path / "tied")
    for i, factors in enumerate(
        [pair("lm_head", 320), {"lm_head": (320, 128)}, {"model.embed_tokens": (320, 128)}]
    ):
        with pytest.raises(ValueError, match="which this model ties"):
            hycore.load(tmp_path / "tied", "cpu", adapter=write_adapter(tmp_path / str(i), factors))
