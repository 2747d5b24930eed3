"""Makes a model, from a checkpoint or from a seed."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from hycore.checkpoint import files, names
from hycore.models import Config, Model, parse_config
from hycore.models.placement import choose_device, choose_dtype
from hycore.models.seeded import randomize

STORED_DTYPES = "BF16", "F16", "F32", "F64"


def load(
    folder_or_hub_id: str | Path, device: torch.device | str | None = None, dtype: torch.dtype | None = None
) -> Model:
    """Read a safetensors checkpoint in the published layout, with its tokenizer if it has one.

    Args:
        device: by default the current GPU, or the CPU where there is none.
        dtype: by default the checkpoint's. Hopper takes BF16 and FP16, and runs wider checkpoints in BF16.
    """
    # The config comes first, so that a model that cannot run is refused before its weights are downloaded.
    model = _empty_model(files.read_config(folder_or_hub_id), device, dtype)
    folder = files.locate(folder_or_hub_id)
    shards, targets = files.list_shards(folder), names.targets(model)
    _check_headers(shards, targets, model.config)
    model.tokenizer = files.read_tokenizer(folder)
    for path in shards:
        with files.open_shard(path) as shard:
            for name in shard.offset_keys():
                if target := targets.get(name):
                    target.view.copy_(shard.get_tensor(name).view(target.view.shape))
    return model


def from_config(
    config: Mapping[str, Any] | str | Path,
    device: torch.device | str | None = None,
    dtype: torch.dtype | None = None,
    seed: int = 0,
) -> Model:
    """A model with random weights, which are the same for the same seed, kind of device and dtype.

    `config` is a Hugging Face config: a dict, a JSON file, or a checkpoint's folder or hub id. `device` and
    `dtype` are as for `load`.
    """
    if not isinstance(config, Mapping):
        path = Path(config)
        is_file = path.suffix == ".json" or path.is_file()
        config = files.read_object(path) if is_file else files.read_config(config)
    model = _empty_model(config, device, dtype)
    randomize(model, seed)
    return model


def _empty_model(
    values: Mapping[str, Any], device: torch.device | str | None, dtype: torch.dtype | None
) -> Model:
    config, device = parse_config(values), choose_device(device)
    return Model(config, device, choose_dtype(dtype, config, device))


def _check_headers(shards: list[Path], targets: dict[str, names.Target], config: Config) -> None:
    """Require each target exactly once and in its shape, before any weight is read."""
    seen: dict[str, Path] = {}
    for path in shards:
        with files.open_shard(path) as shard:
            for name in shard.offset_keys():
                if names.is_unused(name, config):
                    continue
                if name not in targets:
                    raise ValueError(f"{path} holds {name}, which is not part of the model in its config")
                if name in seen:
                    raise ValueError(f"{name} is in both {seen[name]} and {path}")
                header = shard.get_slice(name)
                shape, expected = header.get_shape(), list(targets[name].shape)
                if shape != expected:
                    raise ValueError(f"{name} in {path} is {shape}, but the config makes it {expected}")
                if header.get_dtype() not in STORED_DTYPES:
                    raise ValueError(
                        f"{name} in {path} is {header.get_dtype()}: quantised tensors are not supported"
                    )
                seen[name] = path
    if missing := [name for name in targets if name not in seen]:
        others = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
        raise ValueError(f"the checkpoint in {shards[0].parent} lacks {missing[0]}{others}")
