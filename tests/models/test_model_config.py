import math

import pytest
import torch
from hy3_oracle import small_config

import hycore
from hycore.checkpoint.names import targets
from hycore.models import Model, parse_config

HY3 = {
    "model_type": "hy_v3",
    "vocab_size": 120832,
    "hidden_size": 4096,
    "intermediate_size": 13312,
    "num_hidden_layers": 80,
    "first_k_dense_replace": 1,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "num_experts": 192,
    "num_experts_per_tok": 8,
    "expert_hidden_dim": 1536,
}


def test_full_size_hy3_expects_the_published_trunk():
    expected = targets(Model(parse_config(HY3), torch.device("meta"), torch.bfloat16))
    assert len(expected) == 47_138 - 593  # less the MTP layer
    assert sum(math.prod(target.shape) for target in expected.values()) == 295_033_543_488
    assert expected["model.layers.0.self_attn.q_proj.weight"].shape == (64 * 128, 4096)


@pytest.mark.parametrize(
    "form",
    [
        {"rope_theta": 5000},
        {"rope_theta": 5000.0, "rope_scaling": None},
        {"rope_parameters": {"rope_theta": 5000.0, "rope_type": "default"}},
    ],
)
def test_each_form_of_the_rope_base_gives_the_same_table(form):
    model = hycore.from_config(small_config(**form), "cpu")
    assert torch.equal(model.rope.table, hycore.rope_table(512, 64, 5000.0))


def test_expert_hidden_dim_outranks_moe_intermediate_size():
    assert parse_config(small_config(expert_hidden_dim=32, moe_intermediate_size=64)).moe.width == 32


@pytest.mark.parametrize(
    ("changes", "sparse"),
    [
        ({}, {1, 2}),
        ({"first_k_dense_replace": 0}, {0, 1, 2}),
        ({"first_k_dense_replace": 2, "mlp_layer_types": ["dense", "dense", "sparse"]}, {2}),
    ],
)
def test_which_layers_have_experts(changes, sparse):
    assert parse_config(small_config(**changes)).moe.layers == sparse


def test_a_config_may_be_a_file_or_a_folder(checkpoint):
    sources = checkpoint, checkpoint / "config.json", str(checkpoint / "config.json")
    configs = {hycore.from_config(source, "cpu").config for source in sources}
    assert configs == {parse_config(small_config(dtype="float32"))}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "ernie4_5_moe"}, "model_type 'ernie4_5_moe' is not supported"),
        ({"model_type": None}, "no model_type"),
        ({"quantization_config": {"quant_method": "fp8"}}, "quantization_config"),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 4.0}}, "rope_parameters.*yarn"),
        ({"rope_scaling": {"type": "linear", "factor": 2.0}}, "rope_scaling.*linear"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"attention_bias": True}, "attention_bias"),
        ({"moe_router_use_sigmoid": False}, "moe_router_use_sigmoid"),
        ({"dtype": "int8"}, "dtype"),
        ({"hidden_size": None}, "no hidden_size"),
        ({"hidden_size": "128"}, "hidden_size"),
        ({"num_hidden_layers": 0}, "num_hidden_layers"),
        ({"rms_norm_eps": -1.0}, "rms_norm_eps"),
        ({"qk_norm": "false"}, "qk_norm"),
        ({"eos_token_id": "</s>"}, "eos_token_id"),
        ({"head_dim": 15}, "head_dim"),
        ({"num_key_value_heads": 4}, "num_key_value_heads"),
        ({"num_experts_per_tok": 13}, "num_experts_per_tok"),
        ({"mlp_layer_types": ["dense"]}, "mlp_layer_types"),
        ({"first_k_dense_replace": 2, "mlp_layer_types": ["dense", "sparse", "sparse"]}, "contradicts"),
    ],
)
def test_a_config_that_cannot_run_is_refused_by_its_key(changes, message):
    with pytest.raises(ValueError, match=message):
        hycore.from_config(small_config(**changes), "cpu")
