"""Makes a model and its draft head, from a checkpoint or from a seed."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch
from torch import nn

from hycore.checkpoint import files, formats, names
from hycore.checkpoint.catalog import Catalog, read_catalog, read_tensors
from hycore.checkpoint.reading import Reader
from hycore.checkpoint.targets import Target, draft_targets, trunk_targets
from hycore.models import Config, Model, parse_config
from hycore.models.decoder import Origin
from hycore.models.draft import DraftHead
from hycore.models.families import parse_defaults
from hycore.models.placement import check_runs, choose_device, choose_dtype
from hycore.models.seeded import randomize

META = torch.device("meta")


def load(
    folder_or_hub_id: str | Path,
    device: torch.device | str | None = None,
    dtype: torch.dtype | None = None,
    adapter: str | Path | None = None,
) -> Model:
    """Read a safetensors checkpoint, with its tokenizer and generation config if it has them.

    Args:
        device: by default the current GPU, or the CPU where there is none.
        dtype: by default the checkpoint's. Hopper takes BF16 and FP16, and runs wider checkpoints in BF16.
            FP8 weights stay FP8, and this is then the dtype of the activations.
        adapter: the folder or hub id of a PEFT LoRA adapter to merge into the weights.
    """
    # The config comes first, so that a model that cannot run is refused before its weights are downloaded.
    values, device = files.read_config(folder_or_hub_id), choose_device(device)
    announced = _announced_model(values, device, dtype)
    origin = _locate(folder_or_hub_id, adapter)
    config, reader = _open(origin, values, {None})
    model = Model(config, META, announced.dtype)
    model.origin, model.tokenizer = origin, files.read_tokenizer(reader.folder)
    model.defaults = parse_defaults(values, files.read_generation_config(reader.folder))
    _read_into(model, device, config, reader, lambda: trunk_targets(model))
    model.rope.fill()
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
        config = files.find_config(config)
    device = choose_device(device)
    model = _announced_model(config, device, dtype).to_empty(device=device)
    model.origin, model.defaults = Origin(seed=seed), parse_defaults(config, {})
    randomize(model, seed, device)
    model.rope.fill()
    return model


def load_draft(model: Model, layer: int = 0, variant: str = "authors") -> None:
    """Give a model the MTP head of its checkpoint. `generate` does so itself when it first needs drafts.

    Args:
        layer: which MTP layer, if there are several.
        variant: whose wiring to follow: "authors", "sglang", "vllm", or for ERNIE "pretraining".
    """
    config, origin, device = model.config, model.origin, model.device
    if type(layer) is not int or layer < 0:
        raise ValueError(f"layer must be an integer from 0 up, got {layer!r}")
    with META:
        draft = DraftHead(config, layer, variant, model.dtype)
    if origin.folder is None:
        if layer >= config.mtp_layers:
            raise ValueError(
                f"there is no MTP layer {layer}: num_nextn_predict_layers is {config.mtp_layers}"
            )
        formats.follow_config(draft, config)
        check_runs(draft, device)
        randomize(draft.to_empty(device=device), origin.seed + 1 + layer, device)
    else:
        reader = Reader(origin.folder, read_catalog(origin.folder, config), origin.adapter, config, {layer})
        if not reader.catalog:
            raise ValueError(f"the checkpoint in {origin.folder} has no tensors of MTP layer {layer}")
        _read_into(draft, device, config, reader, lambda: draft_targets(draft, config))
    model.draft = draft


def reload(model: Model, folder_or_hub_id: str | Path, adapter: str | Path | None = None) -> None:
    """Overwrite a model's weights, and its draft head's, with a checkpoint of the same shape and format.

    Every tensor keeps its address, so captured CUDA graphs stay valid. If the checkpoint is refused, the
    model is unchanged.
    """
    origin, draft = _locate(folder_or_hub_id, adapter), model.draft
    config, reader = _open(
        origin, files.read_config(folder_or_hub_id), {None, draft.index} if draft else {None}
    )
    for key in (field.name for field in fields(config) if field.compare):
        if (new := getattr(config, key)) != (old := getattr(model.config, key)):
            raise ValueError(f"{folder_or_hub_id} is another model: its {key} is {new}, not {old}")
    reader.fill(trunk_targets(model) | (draft_targets(draft, config) if draft else {}))
    model.config, model.origin = config, origin


def _announced_model(values: Mapping[str, Any], device: torch.device, dtype: torch.dtype | None) -> Model:
    """The model that a config describes, on the meta device, if it can run on the real one."""
    config = parse_config(values)
    model = Model(config, META, choose_dtype(dtype, config, device))
    formats.follow_config(model, config)
    check_runs(model, device)
    return model


def _locate(source: str | Path, adapter: str | Path | None) -> Origin:
    adapter_folder = None if adapter is None else files.locate(adapter).absolute()
    return Origin(files.locate(source).absolute(), adapter_folder)


def _open(origin: Origin, values: dict[str, Any], parts: set[int | None]) -> tuple[Config, Reader]:
    assert origin.folder is not None
    config = parse_config(values)
    catalog = read_catalog(origin.folder, config)
    stated = {key: value for key, value in values.items() if value is not None}
    config = parse_config(_implied_settings(catalog, config) | stated)
    if config.tied_head and _stores_another_head(catalog):
        warnings.warn(
            f"{catalog[names.HEAD]} differs from the embedding, but tie_word_embeddings skips it",
            stacklevel=3,
        )
    return config, Reader(origin.folder, catalog, origin.adapter, config, parts)


def _implied_settings(catalog: Catalog, config: Config) -> dict[str, Any]:
    """ERNIE's defaults for these keys fit only the 21B, so where a config omits them the tensors decide."""
    if config.is_hy3:
        return {}
    implied: dict[str, Any] = {"tie_word_embeddings": names.HEAD not in catalog}
    if moe := config.moe:
        shared = catalog.get(f"{names.layer_name(min(moe.layers))}.{names.ERNIE.shared}.gate_proj.weight")
        implied["moe_num_shared_experts"] = shared.shape[0] // moe.width if shared and shared.shape else 0
    return implied


def _stores_another_head(catalog: Catalog) -> bool:
    both = {name: catalog[name] for name in (names.HEAD, names.EMBEDDING) if name in catalog}
    samples = [tensor.flatten()[:65536].bfloat16() for _, tensor in read_tensors(both)]
    return len(samples) == 2 and not torch.equal(*samples)


def _read_into(
    module: nn.Module,
    device: torch.device,
    config: Config,
    reader: Reader,
    targets: Callable[[], dict[str, Target]],
) -> None:
    """Take a module off the meta device. Its targets change with its formats and with its device."""
    formats.follow_tensors(targets(), reader.catalog, config)
    check_runs(module, device)
    module.to_empty(device=device)
    reader.fill(targets())
