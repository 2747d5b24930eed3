"""Which part of a model each rank holds."""

from dataclasses import dataclass
from typing import NamedTuple

from hycore.parallel.padding import checked_size, pad_heads, pad_vocab, pad_width


@dataclass(frozen=True)
class ModelSizes:
    """A model's true sizes. A dense model has no experts."""

    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    dense_width: int
    vocab_size: int
    experts: int = 0
    expert_width: int = 0
    block: int | None = None
    """The side of a quantisation block."""


class Slice(NamedTuple):
    """One rank's part of an axis: the checkpoint's entries `real`, then zeroes up to `size`."""

    real: range
    size: int


@dataclass(frozen=True)
class Shard:
    """What one rank holds. Heads are counted whole: head `h` starts at row `h * head_dim`."""

    layers: range
    heads: Slice
    kv_heads: Slice
    dense_width: Slice
    experts: range
    """The routed ones. Every rank has the router and the shared experts."""
    expert_width: Slice
    """Of each expert, routed or shared."""
    vocab: Slice
    has_embedding: bool
    has_head: bool


@dataclass(frozen=True)
class Parallel:
    """A layout of `tp * ep * pp` ranks, numbered with the tensor index fastest and the stage slowest.

    Args:
        tp: how many ranks share each matrix.
        ep: how many such groups share the routed experts. Each group has all of the other weights.
        pp: how many pipeline stages share the layers.
    """

    tp: int = 1
    ep: int = 1
    pp: int = 1

    def __post_init__(self) -> None:
        for name, size in vars(self).items():
            checked_size(name, size)

    @property
    def world_size(self) -> int:
        return self.tp * self.ep * self.pp

    def shard(self, model: ModelSizes, rank: int) -> Shard:
        """What `rank` holds of a model."""
        if checked_size("rank", rank, least=0) >= self.world_size:
            raise ValueError(f"rank must be below tp * ep * pp ({self.world_size}), got {rank}")
        if self.pp > model.layers:
            raise ValueError(f"pp ({self.pp}) is more than the model's {model.layers} layers")
        if self.ep > max(model.experts, 1):
            raise ValueError(f"ep ({self.ep}) is more than the model's {model.experts} experts")
        tp, block = self.tp, model.block
        groups_before, index = divmod(rank, tp)
        stage, group = divmod(groups_before, self.ep)
        heads, kv_heads = pad_heads(model.heads, model.kv_heads, model.head_dim, tp, block)
        kv_parts = min(tp, kv_heads)  # fewer than tp: neighbouring ranks hold the same head
        return Shard(
            layers=_uneven_part(model.layers, self.pp, stage),
            heads=_equal_part(model.heads, heads, tp, index),
            kv_heads=_equal_part(model.kv_heads, kv_heads, kv_parts, index * kv_parts // tp),
            dense_width=_equal_part(model.dense_width, pad_width(model.dense_width, tp, block), tp, index),
            experts=_uneven_part(model.experts, self.ep, group),
            expert_width=_equal_part(model.expert_width, pad_width(model.expert_width, tp, block), tp, index),
            vocab=_equal_part(model.vocab_size, pad_vocab(model.vocab_size, tp), tp, index),
            has_embedding=stage == 0,
            has_head=stage == self.pp - 1,
        )


def _equal_part(length: int, padded: int, parts: int, index: int) -> Slice:
    size = padded // parts
    return Slice(range(length)[index * size : (index + 1) * size], size)


def _uneven_part(length: int, parts: int, index: int) -> range:
    """The first parts take the remainder. Experts are never padded, since a zero router logit can win."""
    size, remainder = divmod(length, parts)
    start = index * size + min(index, remainder)
    return range(start, start + size + (index < remainder))
