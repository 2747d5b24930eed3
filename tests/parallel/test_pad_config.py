import copy
import itertools

import pytest
from transformers import AutoConfig

from hycore import pad_config
from hycore.models import parse_config

HY3 = {
    "model_type": "hy_v3",
    "vocab_size": 120832,
    "num_hidden_layers": 80,
    "hidden_size": 4096,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "intermediate_size": 13312,
    "num_experts": 192,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 1536,
    "expert_hidden_dim": 1536,
}
ERNIE = {"hidden_size": 2560, "num_attention_heads": 20, "num_key_value_heads": 4, "intermediate_size": 12288}
SIGLIP = {
    "model_type": "siglip_vision_model",
    "hidden_size": 1152,
    "num_attention_heads": 16,
    "intermediate_size": 4304,
}


def heads_of(config):
    return config["num_attention_heads"], config["num_key_value_heads"]


@pytest.mark.parametrize(
    ("tp", "block", "heads", "dense", "expert"),
    [
        (1, None, (64, 8), 13312, 1536),
        (3, None, (72, 9), 13344, 1536),
        (5, None, (80, 10), 13440, 1600),
        (7, None, (112, 14), 13440, 1568),
        (8, [128, 128], (64, 8), 13312, 2048),
        (16, None, (64, 8), 13312, 1536),
    ],
)
def test_hy3(tp, block, heads, dense, expert):
    padded = pad_config(HY3, tp, block)
    assert (heads_of(padded), padded["intermediate_size"]) == (heads, dense)
    assert padded["moe_intermediate_size"] == padded["expert_hidden_dim"] == expert
    assert (padded["original_num_attention_heads"], padded["original_total_num_kv_heads"]) == (64, 8)
    assert (padded["original_intermediate_size"], padded["original_expert_hidden_dim"]) == (13312, 1536)


@pytest.mark.parametrize("family", ["hy_v3", "ernie4_5", "ernie4_5_moe"])
def test_an_implied_head_size_survives(family):
    config = HY3 | {"model_type": family, "head_dim": None}
    assert parse_config(pad_config(config, 3)).head_dim == parse_config(config).head_dim


def test_padding_is_pure_and_forgets_earlier_padding():
    linear = {"linear_num_key_heads": 16, "linear_num_value_heads": 32, "moe_intermediate_size": [1536, 512]}
    config = {"text_config": ERNIE | linear, "vision_config": SIGLIP, "architectures": ["A"]}
    before = copy.deepcopy(config)
    for first, second in itertools.product(range(1, 9), repeat=2):
        assert pad_config(pad_config(config, first), second) == pad_config(config, second)
    padded = pad_config(config, 3)
    padded["architectures"].clear()
    padded["text_config"]["original_moe_intermediate_size"].clear()
    assert config == before


@pytest.mark.parametrize(
    ("quantization", "width"),
    [
        (None, 12320),
        ({"quant_method": "fp8", "weight_block_size": None}, 12320),
        ({"weight_block_size": [128, 128]}, 12800),
        ({"config_groups": {"all": {"weights": {"block_structure": [128, 128]}}}}, 12800),
        ({"group_size": 64}, 12480),
        ({"group_size": -1}, 12320),
    ],
)
def test_the_block_comes_from_the_config_unless_it_is_given(quantization, width):
    config = {"text_config": ERNIE, "quantization_config": quantization}
    assert pad_config(config, 5)["text_config"]["intermediate_size"] == width
    assert pad_config(config, 5, (256, 256))["text_config"]["intermediate_size"] == 12800


@pytest.mark.parametrize(("head_dim", "tp", "kv_heads"), [(96, 3, 12), (64, 3, 6), (64, 4, 8), (64, 1, 4)])
def test_each_rank_has_whole_blocks_of_heads(head_dim, tp, kv_heads):
    assert heads_of(pad_config(ERNIE | {"head_dim": head_dim}, tp, [128, 128])) == (5 * kv_heads, kv_heads)


def test_latent_attention_aligns_by_both_parts_of_a_head():
    config = {"num_attention_heads": 128, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "head_dim": 64}
    padded = pad_config(config, 3, [128, 128])
    assert (padded["num_attention_heads"], padded["qk_head_dim"], padded["head_dim"]) == (132, 192, 64)


def test_null_sizes_stay_null():
    nulls = {"moe_intermediate_size": None, "vision_config": None, "text_config": None}
    assert pad_config(ERNIE | nulls, 3) == pad_config(ERNIE, 3) | nulls


def test_a_transformers_config_with_a_vision_tower():
    config = AutoConfig.for_model("gemma3", text_config=ERNIE, vision_config=SIGLIP)
    before, padded = config.to_dict(), pad_config(config, 3)
    assert type(padded) is type(config) and config.to_dict() == before
    assert padded.to_dict() == pad_config(before, 3) == pad_config(padded, 3).to_dict()
    vision = padded.vision_config
    assert (vision.num_attention_heads, vision.original_num_attention_heads, vision.head_dim) == (18, 16, 72)
    assert (vision.intermediate_size, padded.text_config.num_attention_heads) == (4320, 30)


@pytest.mark.parametrize("family", ["hy_v3", "ernie4_5", "ernie4_5_moe", "deepseek_v3", "qwen3_next"])
def test_a_transformers_config_pads_like_its_dict(family):
    config = AutoConfig.for_model(family)
    padded = pad_config(config, 7)
    assert padded.num_attention_heads % 7 == 0
    assert padded.to_dict() == pad_config(config.to_dict(), 7)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((ERNIE, 0), "tp_size"),
        ((ERNIE, 2.0), "tp_size"),
        (("config.json", 2), "config must be a dict"),
        (({}, 2), "no num_attention_heads"),
        ((ERNIE, 2, [128, 64]), "weight_block_size must be square"),
        ((ERNIE, 2, 128), "weight_block_size must be square"),
        ((ERNIE, 2, [0, 0]), "weight_block_size"),
        ((ERNIE | {"quantization_config": {"weight_block_size": [1, 128]}}, 2), "must be square"),
        ((ERNIE | {"num_key_value_heads": 3}, 2), "multiple of the KV heads"),
        ((ERNIE | {"intermediate_size": "wide"}, 2), "intermediate_size"),
        ((ERNIE | {"linear_num_key_heads": 4}, 2), "linear_num_value_heads"),
    ],
)
def test_bad_input_is_refused_by_name(arguments, message):
    with pytest.raises(ValueError, match=message):
        pad_config(*arguments)
