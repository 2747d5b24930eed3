"""Trained weights: SmolLM2 is a Llama, which is a Hy3 with dense layers and no QK-norm."""

import json
import shutil
from pathlib import Path

import huggingface_hub as hub

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
FILES = "model.safetensors", "generation_config.json", "tokenizer.json", "tokenizer_config.json"
KEPT = (
    "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads",
    "num_key_value_heads", "max_position_embeddings", "rms_norm_eps", "rope_theta", "tie_word_embeddings",
    "eos_token_id", "torch_dtype",
)  # fmt: skip


def download():
    """The model's folder. Raises within seconds if it is neither cached nor within reach."""
    wanted = ["config.json", *FILES]
    cached = [hub.try_to_load_from_cache(NAME, name) for name in wanted]
    if all(isinstance(path, str) for path in cached):
        return Path(cached[0]).parent
    hub.get_hf_file_metadata(hub.hf_hub_url(NAME, "config.json"), timeout=3)
    return Path(hub.snapshot_download(NAME, allow_patterns=wanted))


def write_as_hy3(source, folder):
    llama = json.loads((source / "config.json").read_bytes())
    config = {key: llama[key] for key in KEPT} | {
        "model_type": "hy_v3",
        "head_dim": llama["hidden_size"] // llama["num_attention_heads"],
        "first_k_dense_replace": llama["num_hidden_layers"],
        "qk_norm": False,
    }
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    for name in FILES:
        shutil.copyfile(source / name, folder / name)
    return folder
