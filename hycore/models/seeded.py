"""Random weights under which every tensor matters."""

import torch

from hycore.layers import Router
from hycore.models.decoder import Model


def randomize(model: Model, seed: int) -> None:
    """Fill a model in place, keeping activations near unit size.

    The usual gains of 1 and biases of 0 would hide a misplaced norm or an ignored bias.
    """
    generator = torch.Generator(model.device).manual_seed(seed)
    for weight in model.parameters():
        mean, std = (1, 0.3) if weight.dim() == 1 else (0, weight.shape[-1] ** -0.5)
        weight.normal_(mean, std, generator=generator)
    for module in model.modules():
        if isinstance(module, Router):
            module.bias.normal_(0, 0.1, generator=generator)
