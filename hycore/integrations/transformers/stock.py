"""Which calls are left to transformers."""

import torch
from torch import Tensor, nn


def needs_stock(*inputs: Tensor) -> bool:
    """The operators have neither a backward pass nor rules for autocast.

    Pass the very tensors that an operator reads: a LoRA makes weights that are not a module's parameters.
    """
    if torch.is_autocast_enabled(inputs[0].device.type):
        return True
    return torch.is_grad_enabled() and any(x.requires_grad for x in inputs)


def must_be_called(*modules: nn.Module) -> bool:
    """Whether any has a hook or a replaced `forward`, which an operator that reads its weights would skip."""
    return any(x._forward_hooks or x._forward_pre_hooks or "forward" in vars(x) for x in modules)
