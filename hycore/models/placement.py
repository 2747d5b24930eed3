"""The device and dtype that a model runs in, and whether it can."""

import os

import torch
from torch import nn

from hycore.layers import Attention, ExpertSlots, Linear, MoE, RopeTable
from hycore.models.config import DTYPES, Config
from hycore.models.memory import free_bytes
from hycore.ops.library import runs_kernels
from hycore.parallel import Parallel, Ranks
from hycore.reference.numerics import FP8_BLOCK

KERNEL_DTYPES = torch.bfloat16, torch.float16
MAX_HEAD_DIM = 256


def choose_device(device: torch.device | str | None, parallel: Parallel | None = None) -> torch.device:
    """The given device, if it exists. By default the current GPU, or the CPU where there is none.

    Where torchrun has started several ranks, the GPU of each is that of its local rank.
    """
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if device is None:
        device = "cuda" if gpus else "cpu"
    try:
        device = torch.device(device)
    except RuntimeError:
        raise ValueError(f"device must be like 'cpu', 'cuda' or 'cuda:1', got {device!r}") from None
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"device {device} is not supported, only the CPU and CUDA GPUs")
    if device == torch.device("cuda") and gpus and parallel and parallel.world_size > 1:
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", torch.cuda.current_device())))
    if device.type == "cuda" and (device.index or 0) >= gpus:
        raise ValueError(f"device {device} does not exist: torch {torch.__version__} finds {gpus} GPUs")
    return device


def choose_dtype(dtype: torch.dtype | None, config: Config, device: torch.device) -> torch.dtype:
    """The given dtype, if it runs on the device. By default the checkpoint's, or BF16 if that does not."""
    usable = KERNEL_DTYPES if runs_kernels(device) else tuple(DTYPES.values())
    if dtype is None:
        return config.dtype if config.dtype in usable else torch.bfloat16
    if dtype not in usable:
        raise ValueError(f"dtype on {device} must be one of {', '.join(map(str, usable))}, got {dtype!r}")
    return dtype


def bytes_of(module: nn.Module) -> int:
    return sum(x.nbytes for x in (*module.parameters(), *module.buffers()))


def allocate(module: nn.Module, device: torch.device) -> None:
    """Take a module off the meta device, and fill the tensors that no checkpoint has."""
    for layer in module.to_empty(device=device).modules():
        if isinstance(layer, RopeTable | ExpertSlots):
            layer.fill()


def check_runs(module: nn.Module, device: torch.device, ranks: Ranks) -> None:
    """Refuse a module, still on the meta device, that would not fit or that the kernels would not take."""
    if runs_kernels(device):
        for layer in module.modules():
            _check_kernel_sizes(layer)
    needed, free = bytes_of(module), free_bytes(device, ranks)
    if needed > free:
        each = f" for each of {ranks.on_device} ranks" * (ranks.on_device > 1)
        raise ValueError(
            f"the weights take {needed / 1e9:,.2f} GB, but {device} has {free / 1e9:,.2f} GB free{each}"
        )


def _check_kernel_sizes(layer: nn.Module) -> None:
    def require(name: str, size: int, multiple: int) -> None:
        if size % multiple:
            raise ValueError(f"{name} must be a multiple of {multiple} on Hopper, got {size}")

    if isinstance(layer, Attention):
        require("head_dim", layer.head_dim, 16)
        if layer.head_dim > MAX_HEAD_DIM:
            raise ValueError(f"head_dim must be at most {MAX_HEAD_DIM} on Hopper, got {layer.head_dim}")
    elif isinstance(layer, MoE):
        require("hidden_size of a model with experts", layer.down.shape[1], 64)
        require("the expert width", layer.down.shape[2], 32)
    elif isinstance(layer, Linear) and layer.fp8:
        outputs, inputs = layer.weight.shape
        require("the output size of an FP8 projection", outputs, 16)
        grouped = layer.fp8.scaling == "block" and inputs > FP8_BLOCK
        require("the input size of an FP8 projection", inputs, FP8_BLOCK if grouped else 16)
