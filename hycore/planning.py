"""`hycore plan`: what each rank of a parallel layout would hold, from a model's config alone."""

from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, NamedTuple

import typer
from rich.console import Console
from rich.table import Column, Table
from torch import nn

from hycore.checkpoint import files, formats
from hycore.checkpoint.loading import META
from hycore.layers import RopeTable
from hycore.models import Config, parse_config
from hycore.models.layer import DecoderLayer
from hycore.parallel import ModelSizes, Parallel, Shard, Slice
from hycore.reference.numerics import FP8_BLOCK

MAX_TP = 1024  # padding makes any size possible, so this only keeps the table finite


class Footprint(NamedTuple):
    """One rank's bytes."""

    weights: int
    padding: int
    """The part of `weights` that is there only to make the ranks equal."""
    cache_per_token: int


def plan(
    model: Annotated[str, typer.Argument(help="A config file, or a checkpoint's folder or hub id.")],
    tp: Annotated[int, typer.Option(min=1, max=MAX_TP, help="Ranks that share each matrix.")] = 1,
    ep: Annotated[int, typer.Option(min=1, help="Groups of --tp ranks that share the experts.")] = 1,
    pp: Annotated[int, typer.Option(min=1, help="Pipeline stages.")] = 1,
) -> None:
    """Show what each of tp x ep x pp ranks would hold. Reads only the config, and runs nothing."""
    config = parse_config(files.find_config(model))
    parallel, sizes = Parallel(tp, ep, pp), sizes_of(config)
    shards = [parallel.shard(sizes, rank) for rank in range(parallel.world_size)]
    footprints = [footprint(config, shard) for shard in shards]
    console = Console(highlight=False)
    console.print(f"{config.model_type} on tp {tp} x ep {ep} x pp {pp} = {len(shards)} ranks", style="bold")
    console.print(_table([_describe_shard(shard) for shard in shards]))
    console.print("Ranges include both ends, and +N is padding.\n")
    console.print(_table([_describe_footprint(each) for each in footprints]))
    weights, padding = sum(x.weights for x in footprints), sum(x.padding for x in footprints)
    console.print(f"In all {weights / 1e9:,.2f} GB of weights, of which {padding / weights:.1%} is padding.")


def sizes_of(config: Config) -> ModelSizes:
    return ModelSizes(
        layers=config.layers,
        heads=config.heads,
        kv_heads=config.kv_heads,
        head_dim=config.head_dim,
        dense_width=config.dense_width,
        vocab_size=config.vocab_size,
        experts=config.moe.experts if config.moe else 0,
        expert_width=config.moe.width if config.moe else 0,
        block=FP8_BLOCK if config.fp8 and config.fp8.scaling == "block" else None,
    )


def footprint(config: Config, shard: Shard) -> Footprint:
    """In the config's dtype and FP8 format, without the MTP layers."""
    weights = _weight_bytes(config, shard, lambda part: part.size)
    real = _weight_bytes(config, shard, lambda part: len(part.real))
    cached = 2 * len(shard.layers) * shard.kv_heads.size * config.head_dim
    return Footprint(weights, weights - real, cached * config.dtype.itemsize)


def _weight_bytes(config: Config, shard: Shard, length: Callable[[Slice], int]) -> int:
    """Measured on the model's own layers, on the meta device, with each axis as long as `length` says."""
    local = replace(
        config,
        heads=length(shard.heads),
        kv_heads=length(shard.kv_heads),
        dense_width=length(shard.dense_width),
    )
    moe = config.moe
    sparse = len(moe.layers.intersection(shard.layers)) if moe else 0
    with META:
        layers = [(DecoderLayer(local, None, config.dtype), len(shard.layers) - sparse)]
        if moe:
            held = replace(moe, experts=len(shard.experts), width=length(shard.expert_width))
            layer = DecoderLayer(local, held, config.dtype)
            layer.mlp.router = DecoderLayer(local, moe, config.dtype).mlp.router  # it scores all the experts
            layers.append((layer, sparse))
        total = _bytes(RopeTable(config.max_positions, config.head_dim, config.rope))
    for layer, count in layers:
        formats.follow_config(layer, config)
        total += count * _bytes(layer)
    ends = shard.has_embedding, shard.has_head
    rows = length(shard.vocab) * (any(ends) if config.tied_head else sum(ends))
    final_norm = shard.has_head
    return total + (rows + final_norm) * config.hidden_size * config.dtype.itemsize


def _bytes(module: nn.Module) -> int:
    return sum(x.nbytes for x in (*module.parameters(), *module.buffers()))


def _describe_shard(shard: Shard) -> dict[str, str]:
    parts = {
        "layers": _span(shard.layers),
        "heads": _padded_span(shard.heads),
        "KV heads": _padded_span(shard.kv_heads),
        "MLP width": _padded_span(shard.dense_width),
    }
    if shard.experts:
        parts |= {"experts": _span(shard.experts), "expert width": _padded_span(shard.expert_width)}
    return parts | {"vocabulary": _padded_span(shard.vocab) if shard.has_embedding or shard.has_head else ""}


def _describe_footprint(held: Footprint) -> dict[str, str]:
    return {
        "weights": f"{held.weights / 1e9:,.2f} GB",
        "padding": f"{held.padding / held.weights:.1%}",
        "cache per token": f"{held.cache_per_token:,} B",
    }


def _span(entries: range) -> str:
    return f"{entries[0]}-{entries[-1]}" if len(entries) > 1 else "".join(map(str, entries))


def _padded_span(part: Slice) -> str:
    padding = part.size - len(part.real)
    return f"{_span(part.real)} +{padding}".lstrip() if padding else _span(part.real)


def _table(ranks: list[dict[str, str]]) -> Table:
    columns = (Column(name, justify="right", overflow="fold") for name in ("rank", *ranks[0]))
    table = Table(*columns, box=None, header_style="cyan", padding=(0, 1, 0, 0))
    for rank, facts in enumerate(ranks):
        table.add_row(str(rank), *facts.values())
    return table
