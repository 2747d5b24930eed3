"""Makes a model and its draft head, from a checkpoint or from a seed."""

from collections.abc import Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import torch

from hycore.checkpoint import files, formats, names
from hycore.checkpoint.catalog import Catalog, head_is_embedding, read_catalog
from hycore.checkpoint.reading import Reader
from hycore.checkpoint.seeding import seed_parts
from hycore.checkpoint.targets import draft_parts, draft_targets, trunk_parts, trunk_targets
from hycore.models import Config, Model, parse_config
from hycore.models.decoder import Origin
from hycore.models.defaults import parse_defaults
from hycore.models.draft import DraftHead
from hycore.models.placement import allocate, check_runs, choose_device, choose_dtype
from hycore.parallel import Parallel, Ranks, connect
from hycore.parallel.padding import checked_size

META = torch.device("meta")


def load(
    folder_or_hub_id: str | Path,
    device: torch.device | str | None = None,
    dtype: torch.dtype | None = None,
    adapter: str | Path | None = None,
    parallel: Parallel | None = None,
) -> Model:
    """Read a safetensors checkpoint, with its tokenizer and generation config if it has them.

    Args:
        device: by default the current GPU, or the CPU where there is none.
        dtype: by default the checkpoint's. Hopper takes BF16 and FP16, and runs wider checkpoints in BF16.
            FP8 weights stay FP8, and this is then the dtype of the activations.
        adapter: the folder or hub id of a PEFT LoRA adapter to merge into the weights.
        parallel: how the processes of a job share the model. Each makes this call, and gets its shard.
    """
    device, ranks = _place(device, parallel)
    with ranks.together():  # a model that cannot run is refused before its weights are downloaded
        values = files.read_config(folder_or_hub_id)
        dtype = _announced_model(values, device, dtype, ranks).dtype
    with ranks.together():
        origin = _locate(folder_or_hub_id, adapter)
        config, catalog = _open(origin, values)
        model = Model(config, META, dtype, ranks)
        reader = Reader(model, origin, catalog, {None})
        model.origin, model.tokenizer = origin, files.read_tokenizer(reader.folder, values)
        model.defaults = parse_defaults(values, files.read_generation_config(reader.folder))
        formats.follow_tensors(trunk_targets(model), reader.catalog, config)
        check_runs(model, device, ranks)
    ranks.require_same("the config and dtype", (config, dtype))
    with ranks.together():
        allocate(model, device)
        reader.check(targets := trunk_targets(model))
    with ranks.together():
        reader.fill(targets)
    return model


def from_config(
    config: Mapping[str, Any] | str | Path,
    device: torch.device | str | None = None,
    dtype: torch.dtype | None = None,
    seed: int = 0,
    parallel: Parallel | None = None,
) -> Model:
    """A model with random weights, which are the same for the same seed, kind of device and dtype.

    `config` is a Hugging Face config: a dict, a JSON file, or a checkpoint's folder or hub id. The other
    arguments are as for `load`, and every parallel layout holds the same weights.
    """
    device, ranks = _place(device, parallel)
    with ranks.together():
        values = config if isinstance(config, Mapping) else files.find_config(config)
        model = _announced_model(values, device, dtype, ranks)
        model.origin, model.defaults = Origin(seed=seed), parse_defaults(values, {})
    ranks.require_same("the config, dtype and seed", (model.config, model.dtype, seed))
    with ranks.together():
        allocate(model, device)
        seed_parts(model, trunk_parts(model), lambda: trunk_parts(Model(model.config, META, model.dtype)))
    return model


def load_draft(model: Model, layer: int = 0, variant: str = "authors") -> None:
    """Give a model the MTP head of its checkpoint. `generate` does so itself when it first needs drafts.

    Args:
        layer: which MTP layer, if there are several.
        variant: whose wiring to follow: "authors", "sglang", "vllm", or for ERNIE "pretraining".
    """
    with model.ranks.together():
        checked_size("layer", layer, least=0)
        make = _seeded_draft if model.origin.folder is None else _stored_draft
        draft = make(model, layer, variant) if model.shard.has_head else None
    model.draft = draft


def reload(model: Model, folder_or_hub_id: str | Path, adapter: str | Path | None = None) -> None:
    """Overwrite a model's weights, and its draft head's, with a checkpoint of the same shape and format.

    Every tensor keeps its address, so captured CUDA graphs stay valid. If the checkpoint is refused, the
    model is unchanged. If the copying is cut short, the model refuses to run until a reload has completed.
    """
    draft = model.draft
    with model.ranks.together():
        origin = _locate(folder_or_hub_id, adapter)
        config, catalog = _open(origin, files.read_config(folder_or_hub_id))
        for key in (field.name for field in fields(config) if field.compare):
            if (new := getattr(config, key)) != (old := getattr(model.config, key)):
                raise ValueError(f"{folder_or_hub_id} is another model: its {key} is {new}, not {old}")
        # The shards stay as they were cut, so the format that they were cut for stays too.
        config = replace(config, fp8=model.config.fp8)
        reader = Reader(model, origin, catalog, {None, draft.index} if draft else {None})
        targets = trunk_targets(model) | (draft_targets(draft, config) if draft else {})
        reader.check(targets)
    model.is_whole = False
    with model.ranks.together():
        reader.fill(targets)
    model.config, model.origin, model.is_whole = config, origin, True


def _place(device: torch.device | str | None, parallel: Parallel | None) -> tuple[torch.device, Ranks]:
    if not isinstance(parallel, Parallel | None):
        raise ValueError(f"parallel must be a hycore.Parallel, got {parallel!r}")
    device = choose_device(device, parallel)
    return device, connect(parallel or Parallel(), device)


def _announced_model(
    values: Mapping[str, Any], device: torch.device, dtype: torch.dtype | None, ranks: Ranks
) -> Model:
    """The model that a config describes, on the meta device, if it can run on the real one."""
    config = parse_config(values)
    model = Model(config, META, choose_dtype(dtype, config, device), ranks)
    formats.follow_config(model, config)
    check_runs(model, device, ranks)
    return model


def _meta_draft(model: Model, layer: int, variant: str, ranks: Ranks) -> DraftHead:
    with META:
        return DraftHead(model.config, layer, variant, model.dtype, ranks)


def _seeded_draft(model: Model, layer: int, variant: str) -> DraftHead:
    config, draft = model.config, _meta_draft(model, layer, variant, model.ranks)
    if layer >= config.mtp_layers:
        raise ValueError(f"there is no MTP layer {layer}: num_nextn_predict_layers is {config.mtp_layers}")
    formats.follow_config(draft, config)
    check_runs(draft, model.device, model.ranks)
    allocate(draft, model.device)
    seed_parts(
        model,
        draft_parts(draft, config),
        lambda: (
            trunk_parts(Model(config, META, model.dtype))
            | draft_parts(_meta_draft(model, layer, variant, Ranks()), config)
        ),
    )
    return draft


def _stored_draft(model: Model, layer: int, variant: str) -> DraftHead:
    config, origin, draft = model.config, model.origin, _meta_draft(model, layer, variant, model.ranks)
    assert origin.folder is not None
    reader = Reader(model, origin, read_catalog(origin.folder, config), {layer})
    if reader.catalog.keys() <= {names.EMBEDDING}:
        raise ValueError(f"the checkpoint in {origin.folder} has no tensors of MTP layer {layer}")
    formats.follow_tensors(draft_targets(draft, config), reader.catalog, config)
    check_runs(draft, model.device, model.ranks)
    allocate(draft, model.device)
    reader.check(targets := draft_targets(draft, config))
    reader.fill(targets)
    return draft


def _locate(source: str | Path, adapter: str | Path | None) -> Origin:
    adapter_folder = None if adapter is None else files.locate(adapter).absolute()
    return Origin(files.locate(source).absolute(), adapter_folder)


def _open(origin: Origin, values: dict[str, Any]) -> tuple[Config, Catalog]:
    assert origin.folder is not None
    config = parse_config(values)
    catalog = read_catalog(origin.folder, config)
    stated = {key: value for key, value in values.items() if value is not None}
    config = parse_config(_implied_settings(catalog, config) | stated)
    if config.tied_head and names.HEAD in catalog and not head_is_embedding(catalog):
        config = replace(config, tied_head=False)  # it was trained apart, and transformers uses it too
    return formats.with_stored_blocks(config, catalog), catalog


def _implied_settings(catalog: Catalog, config: Config) -> dict[str, Any]:
    """ERNIE's defaults for these keys fit only the 21B, so where a config omits them the tensors decide."""
    if config.is_hy3:
        return {}
    implied: dict[str, Any] = {"tie_word_embeddings": names.HEAD not in catalog}
    if moe := config.moe:
        shared = catalog.get(f"{names.layer_name(min(moe.layers))}.{names.ERNIE.shared}.gate_proj.weight")
        implied["moe_num_shared_experts"] = shared.shape[0] // moe.width if shared and shared.shape else 0
    return implied
