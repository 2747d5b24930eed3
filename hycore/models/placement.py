"""The device and dtype that a model runs in."""

import torch

from hycore.models.config import DTYPES, Config
from hycore.ops.library import runs_kernels

KERNEL_DTYPES = torch.bfloat16, torch.float16


def choose_device(device: torch.device | str | None) -> torch.device:
    """The given device, if it exists. By default the current GPU, or the CPU where there is none."""
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if device is None:
        device = "cuda" if gpus else "cpu"
    try:
        device = torch.device(device)
    except RuntimeError:
        raise ValueError(f"device must be like 'cpu', 'cuda' or 'cuda:1', got {device!r}") from None
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"device {device} is not supported, only the CPU and CUDA GPUs")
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
