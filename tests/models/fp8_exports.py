"""Writes a checkpoint again as each FP8 exporter would, and reads the result back in plain PyTorch."""

import json
import re

import torch
from oracles import edit_config, edit_tensors, read_tensors

FP8 = torch.float8_e4m3fn
PROJECTION = re.compile(r"\.(q|k|v|o|gate|up|down)_proj\.weight$")


def compressed(strategy, dynamic, **weights):
    float8 = {"type": "float", "num_bits": 8, "symmetric": True}
    group = {
        "targets": ["Linear"],
        "weights": float8 | {"strategy": strategy} | weights,
        "input_activations": float8 | {"dynamic": dynamic},
    }
    return {
        "quant_method": "compressed-tensors",
        "config_groups": {"group_0": group},
        "kv_cache_scheme": float8,
    }


# The config, the rows and columns under one scale (None for all), and the scale's name.
STYLES = {
    "hy3": (
        {"quant_method": "fp8", "activation_scheme": "static", "kv_cache_scheme": "static"},
        None,
        None,
        "scale",
    ),
    "block": ({"quant_method": "fp8", "weight_block_size": [128, 128]}, 128, 128, "scale_inv"),
    "compressed-tensor": (compressed("tensor", dynamic=False), None, None, "scale"),
    "compressed-channel": (compressed("channel", dynamic=True), 1, None, "scale"),
    "compressed-block": (compressed("block", dynamic=True, block_structure=[128, 128]), 128, 128, "scale"),
}
STATIC = "hy3", "compressed-tensor"


def export_fp8(folder, style, skip="^$", largest_input=None, headroom=3.0):
    """Quantise in place. Scales get a random extra `headroom`, so that one in the wrong place shows."""
    config, rows, columns, scale_name = STYLES[style]
    changes = {}
    for name, weight in read_tensors(folder).items():
        if not PROJECTION.search(name) or re.search(skip, name):
            continue
        tile = rows or weight.shape[0], columns or weight.shape[1]
        largest = torch.nn.functional.max_pool2d(weight.float().abs()[None], tile, ceil_mode=True)[0]
        scale = largest / 448 * (1 + headroom * torch.rand(largest.shape))
        if rows is None:
            scale = scale.reshape(()).bfloat16() if style == "hy3" else scale.reshape(1)
        changes[name] = (weight / spread(scale, weight)).clamp(-448, 448).to(FP8)
        changes[f"{name}_{scale_name}"] = scale
        if style in STATIC:
            module = name.removesuffix(".weight")
            usual = 20 + 10 * torch.rand(()).item() if module.endswith("down_proj") else 7.0
            changes[f"{module}.input_scale"] = torch.tensor([(largest_input or {}).get(module, usual) / 448])
    edit_tensors(folder, changes)
    edit_config(folder, quantization_config=config)


def spread(scale, weight):
    if scale.numel() == 1 or len(scale) == len(weight):
        return scale.float()
    return torch.kron(scale, torch.ones(128, 128))[: weight.shape[0], : weight.shape[1]]


def dequantized(tensors, module):
    weight = tensors[f"{module}.weight"]
    if weight.dtype != FP8:
        return weight.float()
    scale = tensors.get(f"{module}.weight_scale", tensors.get(f"{module}.weight_scale_inv"))
    return weight.float() * spread(scale, weight)


def dequantize_in_place(folder):
    tensors = read_tensors(folder)
    changes = {name: None for name in tensors if "_scale" in name}
    changes |= {x: dequantized(tensors, x.removesuffix(".weight")) for x in tensors if PROJECTION.search(x)}
    edit_tensors(folder, changes)
    config = json.loads((folder / "config.json").read_bytes())
    del config["quantization_config"]
    (folder / "config.json").write_text(json.dumps(config))


def project(tensors, module, x, style):
    """One stored projection of FP32 `x`, with the rounding of the input that its format prescribes."""
    if tensors[f"{module}.weight"].dtype == FP8:
        groups = []
        for group in x.split(STYLES[style][2] or x.shape[1], 1):
            scale = tensors.get(f"{module}.input_scale", group.abs().amax(1, keepdim=True) / 448)
            groups.append((group / scale).clamp(-448, 448).to(FP8).float() * scale)
        x = torch.cat(groups, 1)
    return x @ dequantized(tensors, module).T
