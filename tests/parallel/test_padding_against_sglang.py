"""Compares `pad_config` with SGLang's function. SGLang need only be on the path: it is never imported."""

import importlib.util
import itertools
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from hycore import pad_config

WIDTHS = (
    "intermediate_size",
    "moe_intermediate_size",
    "intermediate_size_mlp",
    "shared_expert_intermediate_size",
)
SIZES = [*range(1, 9), 12, 16]


@pytest.fixture
def theirs(monkeypatch):
    package = importlib.util.find_spec("sglang")
    if package is None:
        pytest.skip("needs SGLang's source on the path")

    def up(size, multiple):
        return size + -size % multiple

    stubs = {
        "utils": SimpleNamespace(log_debug_on_rank0=lambda *_: None, round_up=up),
        "layers.vocab_parallel_embedding": SimpleNamespace(pad_vocab_size=up),
        "model_loader.loader": SimpleNamespace(_get_quantization_config=lambda _, loading: loading),
    }
    for name, stub in stubs.items():
        monkeypatch.setitem(sys.modules, f"sglang.srt.{name}", stub)
    module = runpy.run_path(str(Path(package.origin).parent / "srt/configs/update_config.py"))

    def pad(values, tp, block=None):
        nested = {key: SimpleNamespace(**x) for key, x in values.items() if isinstance(x, dict)}
        config = SimpleNamespace(model_type="any", **values | nested)
        text = nested.get("text_config", config)
        model = SimpleNamespace(hf_config=config, hf_text_config=text, quantization=None)
        model.hidden_size, model.num_attention_heads = text.hidden_size, text.num_attention_heads
        model.get_total_num_kv_heads = lambda: text.num_key_value_heads
        module["adjust_config_with_unaligned_cpu_tp"](model, SimpleNamespace(weight_block_size=block), tp)
        return config

    return pad


def text_config(heads=20, kv_heads=4, **others):
    widths = dict(zip(WIDTHS, (13312, 1536, 3000, 512), strict=True))
    return (
        {"hidden_size": 2560, "num_attention_heads": heads, "num_key_value_heads": kv_heads} | widths | others
    )


def test_heads_and_widths_differ_only_as_documented(theirs):
    counts = (64, 8), (20, 4), (16, 2), (32, 32), (12, 1), (28, 7)
    latent = {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64}
    head_sizes = [(size, {"head_dim": size}) for size in (64, 96, 128, 256)] + [(192, latent)]
    outcomes = set()
    for (heads, kv_heads), (size, keys), tp, block in itertools.product(
        counts, head_sizes, SIZES, (None, [128, 128])
    ):
        config = text_config(heads, kv_heads, **keys)
        ours, other = pad_config(config, tp, block), vars(theirs(config, tp, block))
        for key in *WIDTHS, "original_num_attention_heads", "original_total_num_kv_heads":
            assert ours[key] == other[key]
        our_heads, their_heads = ((x["num_attention_heads"], x["num_key_value_heads"]) for x in (ours, other))
        if block and size % 128 and tp > 1:
            outcomes.add("aligned")
            whole = (n for n in itertools.count(kv_heads) if n % tp == 0 and n // tp * size % 128 == 0)
            assert our_heads[1] == next(whole)
        elif (block and size % 128) or (tp % kv_heads == 0 and heads % tp == 0):
            outcomes.add("unpadded")
            assert our_heads == (heads, kv_heads)
        else:
            outcomes.add("same")
            assert our_heads == their_heads
    assert outcomes == {"aligned", "unpadded", "same"}


@pytest.mark.parametrize("tp", SIZES)
def test_nested_linear_attention_and_siglip_agree(theirs, tp):
    text = text_config(head_dim=128, linear_num_key_heads=16, linear_num_value_heads=48)
    vision = {"hidden_size": 1152, "num_attention_heads": 16, "intermediate_size": 4304}
    config = {"text_config": text, "vision_config": vision | {"model_type": "siglip_vision_model"}}
    ours, other = pad_config(config, tp), theirs(config, tp)
    for key in "num_attention_heads", "num_key_value_heads", *WIDTHS:
        assert ours["text_config"][key] == getattr(other.text_config, key)
    for key in "linear_num_key_heads", "linear_num_value_heads":
        assert ours["text_config"][key] == getattr(other.text_config, f"{key}_cpu")
    for key in "num_attention_heads", "original_num_attention_heads", "intermediate_size":
        assert ours["vision_config"][key] == getattr(other.vision_config, key)
