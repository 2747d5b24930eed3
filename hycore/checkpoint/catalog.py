"""What a checkpoint holds, from its headers alone, under the published names whatever its layout."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from hycore.checkpoint import files, names
from hycore.layers.fp8 import blocks
from hycore.models import Config
from hycore.reference.numerics import spread_scale

FP8 = "F8_E4M3"
FLOATS = "BF16", "F16", "F32", "F64"
SCALAR: list[tuple[int, ...]] = [(), (1,), (1, 1)]

_FUSED = re.compile(r"(.*\.experts)\.(gate_up|down)_proj(|_scale_inv|_activation_scale)")
_FUSED_KINDS = {"": "weight", "_scale_inv": "weight_scale", "_activation_scale": "input_scale"}


class Stored(NamedTuple):
    path: Path
    key: str
    """Its name in the file."""
    dtype: str
    shape: tuple[int, ...]
    part: tuple[int | slice, ...] = ()
    """Where it lies in a tensor that holds all experts."""
    scale: "Stored | None" = None
    """Of an FP8 matrix that is read as its product with this."""

    def __str__(self) -> str:
        return f"{self.key}{f' (expert {self.part[0]})' if self.part else ''} in {self.path}"


Catalog = dict[str, Stored]


def read_headers(path: Path) -> list[Stored]:
    with files.open_shard(path) as shard:
        headers = ((key, shard.get_slice(key)) for key in shard.offset_keys())
        return [Stored(path, key, header.get_dtype(), tuple(header.get_shape())) for key, header in headers]


def read_catalog(folder: Path, config: Config) -> Catalog:
    catalog: Catalog = {}
    for path in files.list_shards(folder):
        for whole in read_headers(path):
            if whole.key.startswith("ernie."):
                raise ValueError(f"{whole} is in Paddle's layout: use the checkpoint whose name ends in -PT")
            for name, stored in _pieces(names.published(whole.key, config), whole):
                if name in catalog:
                    raise ValueError(f"{name} is stored twice: as {catalog[name]}, and as {stored}")
                catalog[name] = stored
    return _widened(catalog) if config.weight_only_fp8 else catalog


def _widened(catalog: Catalog) -> Catalog:
    """The same checkpoint with every FP8 matrix in FP32, and so without their scales."""
    for name, matrix in list(catalog.items()):
        if matrix.dtype != FP8 or len(matrix.shape) != 2:
            continue
        if (scale := catalog.pop(f"{name}_scale", None)) is None:
            raise ValueError(f"{matrix} is FP8, but has no weight_scale")
        rows, columns = matrix.shape
        if scale.shape not in [*SCALAR, (rows,), (rows, 1), (blocks(rows), blocks(columns))]:
            raise ValueError(f"{scale} is {list(scale.shape)}, which is no scale of {[rows, columns]}")
        catalog.pop(name.removesuffix("weight") + "input_scale", None)
        catalog[name] = matrix._replace(dtype="F32", scale=scale)
    return catalog


def _pieces(name: str, whole: Stored) -> Iterator[tuple[str, Stored]]:
    if name.endswith(".kv_cache.scale"):
        yield from ((name.replace(".kv_cache.", f".{letter}_cache."), whole) for letter in "kv")
    elif (match := _FUSED.fullmatch(name)) and whole.shape:
        experts, *shape = whole.shape
        halves: dict[str, tuple[slice, ...]] = dict.fromkeys(match[2].split("_"), ())
        if match[2] == "gate_up" and shape and shape[0] % 2 == 0:
            shape[0] //= 2
            halves = {"gate": (slice(shape[0]),), "up": (slice(shape[0], None),)}
        for expert in range(experts):
            for projection, rows in halves.items():
                piece = whole._replace(shape=tuple(shape), part=(expert, *rows))
                yield f"{match[1]}.{expert}.{projection}_proj.{_FUSED_KINDS[match[3]]}", piece
    else:
        yield name, whole


def scales_to_apply(catalog: Mapping[str, Stored]) -> Catalog:
    """Under the names of their matrices."""
    return {name: stored.scale for name, stored in catalog.items() if stored.scale}


def read_tensors(catalog: Mapping[str, Stored]) -> Iterator[tuple[str, Tensor]]:
    """Each tensor as a view of its mapped file, unless it is widened. Only one file is open at a time."""
    scales = {name: x.clone() for name, x in _mapped(scales_to_apply(catalog))}
    for name, x in _mapped(catalog):
        yield name, x.float().mul_(spread_scale(scales[name], x)) if name in scales else x


def _mapped(catalog: Mapping[str, Stored]) -> Iterator[tuple[str, Tensor]]:
    by_file = defaultdict(list)
    for name, stored in catalog.items():
        by_file[stored.path].append((name, stored))
    for path, entries in by_file.items():
        with files.open_shard(path) as shard:
            for name, stored in entries:
                yield name, shard.get_tensor(stored.key)[stored.part]


def head_is_embedding(catalog: Catalog) -> bool:
    """Whether both are stored, with the same values."""
    both = [
        x for _, x in read_tensors({x: catalog[x] for x in (names.EMBEDDING, names.HEAD) if x in catalog})
    ]
    return len(both) == 2 and both[0].equal(both[1].to(both[0].dtype))
