"""Small Hy3 checkpoints, written and run by transformers."""

import json

import torch
from safetensors.torch import load_file, save_file
from transformers import HYV3Config, HYV3ForCausalLM

# All widths differ, and the heads do not add up to the hidden size, so that a mix-up cannot fit.
SMALL = {
    "vocab_size": 320,
    "hidden_size": 128,
    "intermediate_size": 160,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "num_experts": 12,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 96,
    "max_position_embeddings": 512,
}


def small_config(**changes):
    return {"model_type": "hy_v3", **SMALL, **changes}


def random_oracle(**changes):
    """An FP32 model in which every tensor is random, and exact in BF16 unless it is the router's bias."""
    config = HYV3Config(**SMALL | changes, experts_implementation="eager")
    model = HYV3ForCausalLM(config).eval().requires_grad_(False)
    generator = torch.Generator().manual_seed(1)
    for name, tensor in model.state_dict().items():
        noise = torch.randn(tensor.shape, generator=generator)
        if name.endswith("bias"):
            tensor.copy_(0.1 * noise)
        else:
            tensor.copy_(
                (1 + 0.3 * noise if tensor.dim() == 1 else noise / tensor.shape[-1] ** 0.5).bfloat16()
            )
    return model


def oracle_logits(oracle, ids):
    with torch.no_grad():
        return oracle(torch.tensor([ids], device=oracle.device)).logits[0].float().cpu()


def random_ids(length):
    return torch.randint(SMALL["vocab_size"], (length,)).tolist()


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_bytes()) | changes))


def edit_tensors(folder, changes):
    """Add or replace tensors of a checkpoint in one file. None removes one."""
    path = folder / "model.safetensors"
    tensors = load_file(path) | changes
    save_file({name: tensor.clone() for name, tensor in tensors.items() if tensor is not None}, path)
