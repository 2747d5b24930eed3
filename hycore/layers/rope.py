"""The RoPE table, with linear or YaRN scaling."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from hycore.layers.weights import ExactBuffers
from hycore.ops.rope_norm_store import table_from_frequencies


@dataclass(frozen=True)
class Yarn:
    """Pairs that turn often within the trained context keep their speed, and those that turn rarely slow."""

    trained_positions: int
    fast_turns: float
    slow_turns: float
    whole_pairs: bool
    """Whether the ramp between the two starts and ends on a pair."""
    magnitude: float


@dataclass(frozen=True)
class Rope:
    theta: float
    interleaved: bool
    factor: float = 1.0
    """How much slower the pairs turn: all of them, or those that `yarn` picks."""
    yarn: Yarn | None = None

    def frequencies(self, head_dim: int, device: torch.device) -> Tensor:
        pairs = torch.arange(head_dim // 2, dtype=torch.float64, device=device)
        plain = self.theta ** -(2 * pairs / head_dim)
        if (yarn := self.yarn) is None:
            return plain / self.factor
        first, last = (
            head_dim / 2 * math.log(yarn.trained_positions / (math.tau * turns), self.theta)
            for turns in (yarn.fast_turns, yarn.slow_turns)
        )
        if yarn.whole_pairs:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, head_dim - 1)
        return plain.lerp(plain / self.factor, ((pairs - first) / (last - first or 1e-3)).clamp(0, 1))


class RopeTable(ExactBuffers):
    """Holds the one table that all layers share, in FP32 whatever the model is cast to."""

    def __init__(self, max_positions: int, head_dim: int, rope: Rope) -> None:
        super().__init__()
        self.rope = rope
        self.table = nn.Buffer(torch.empty(max_positions, head_dim, dtype=torch.float32), persistent=False)

    def fill(self) -> None:
        max_positions, head_dim = self.table.shape
        frequencies = self.rope.frequencies(head_dim, self.table.device)
        magnitude = self.rope.yarn.magnitude if self.rope.yarn else 1.0
        self.table.copy_(table_from_frequencies(max_positions, frequencies, magnitude))
