"""Random weights under which every tensor matters."""

import torch
from torch import Tensor, nn

from hycore.layers import Attention, Linear, MoE, Router
from hycore.reference.numerics import FP8, FP8_MAX

STORED_STD = 64  # of FP8 weights: the largest value is 7 of these
LARGEST_ACTIVATION = 24


def randomize(root: nn.Module, seed: int, device: torch.device) -> None:
    """Fill a model or a draft head in place, keeping activations near unit size.

    The usual gains of 1 and biases of 0 would hide a misplaced norm or an ignored bias.
    """
    generator = torch.Generator(device).manual_seed(seed)

    def scale(tensor: Tensor | None, typical: float) -> None:
        if tensor is not None:
            tensor.uniform_(0.8 * typical, 1.2 * typical, generator=generator)

    def fp8_matrices(weight: Tensor, weight_scale: Tensor | None, input_scale: Tensor | None) -> None:
        if weight.dtype == FP8:
            for matrix in weight.view(-1, *weight.shape[-2:]):
                values = torch.empty_like(matrix, dtype=torch.float32).normal_(
                    0, STORED_STD, generator=generator
                )
                matrix.copy_(values.clamp_(-FP8_MAX, FP8_MAX))
            scale(weight_scale, weight.shape[-1] ** -0.5 / STORED_STD)
            scale(input_scale, LARGEST_ACTIVATION / FP8_MAX)

    for weight in root.parameters():
        mean, std = (1, 0.3) if weight.dim() == 1 else (0, weight.shape[-1] ** -0.5)
        weight.normal_(mean, std, generator=generator)
    for module in root.modules():
        if isinstance(module, Router):
            experts, hidden_size = module.weight.shape
            if not isinstance(module.weight, nn.Parameter):
                module.weight.normal_(0, hidden_size**-0.5, generator=generator)
            # Softmax scores are near 1 / experts, and a bias that dwarfs them would fix the choice.
            module.bias.normal_(0, 0.1 if module.scoring == "sigmoid" else 0.1 / experts, generator=generator)
        elif isinstance(module, Attention):
            scale(module.k_scale, LARGEST_ACTIVATION / FP8_MAX)
            scale(module.v_scale, LARGEST_ACTIVATION / FP8_MAX)
        elif isinstance(module, Linear):
            fp8_matrices(module.weight, module.scale, module.input_scale)
        elif isinstance(module, MoE):
            fp8_matrices(module.gate_up, module.gate_up_scale, module.input_scale)
            fp8_matrices(module.down, module.down_scale, module.hidden_scale)
