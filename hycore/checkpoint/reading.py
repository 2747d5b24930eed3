"""Checks a checkpoint against the places that its tensors go to, and then streams them there."""

import math
from collections.abc import Container, Mapping

import torch
from rich.console import Console
from rich.progress import DownloadColumn, Progress, TransferSpeedColumn

from hycore.checkpoint import files, names
from hycore.checkpoint.adapter import Adapter, read_adapter
from hycore.checkpoint.catalog import FLOATS, FP8, Catalog, Stored, read_tensors, scales_to_apply
from hycore.checkpoint.targets import Target
from hycore.models import Model
from hycore.models.decoder import Origin
from hycore.reference import numerics


class Reader:
    """The tensors of some parts of a model: None stands for the trunk, and a number for that MTP layer."""

    def __init__(self, model: Model, origin: Origin, catalog: Catalog, parts: Container[int | None]) -> None:
        config = model.config

        def wanted(name: str) -> bool:
            # A query's scale is found for each token and head, so a stored one is of no use.
            unused = name.endswith(".q_cache.scale") or (config.tied_head and name == names.HEAD)
            # A draft head may need its own copy of the embedding.
            return not unused and (
                name == names.EMBEDDING or names.draft_index(name, config, catalog) in parts
            )

        assert origin.folder is not None
        changes = read_adapter(origin.adapter, config) if origin.adapter else Adapter()
        self.model, self.folder = model, origin.folder
        self.catalog = {name: x for name, x in (catalog | changes.replacements).items() if wanted(name)}
        self.updates = {name: x for name, x in changes.updates.items() if wanted(name)}

    def fill(self, targets: Mapping[str, Target]) -> None:
        """Write targets that have been checked. A tensor of which the rank holds nothing is not read."""
        for target in targets.values():
            target.reset()
        sizes = {name: x.view.nbytes for name, x in targets.items() if name in self.catalog}
        held = {name: stored for name, stored in self.catalog.items() if sizes.get(name)}
        console = Console(stderr=True)
        columns = *Progress.get_default_columns(), DownloadColumn(), TransferSpeedColumn()
        shown = console.is_terminal and self.model.ranks.rank == 0
        with Progress(*columns, console=console, transient=True, disable=not shown) as progress:
            task = progress.add_task("Loading", total=sum(sizes.values()))
            for name, tensor in read_tensors(held):
                targets[name].write(tensor, self.updates.get(name))
                progress.advance(task, sizes[name])
        if self.model.device.type == "cuda":
            torch.cuda.current_stream(self.model.device).synchronize()

    def check(self, targets: Mapping[str, Target]) -> None:
        """Raise unless every header and every scale is in order."""

        def elsewhere(name: str) -> bool:
            return name not in targets and names.on_another_stage(
                name, self.model.config, self.model.shard.layers
            )

        for name, stored in self.catalog.items():
            if name in targets:
                _check_header(stored, targets[name])
        if missing := [
            name for name, x in targets.items() if name not in self.catalog and x.role != "cache_scale"
        ]:
            others = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
            raise ValueError(f"{files.expected_file(self.folder, missing[0])} lacks {missing[0]}{others}")
        for name, stored in self.catalog.items():
            if name not in targets and not elsewhere(name):
                raise ValueError(f"{stored} is not part of the model in its config")
        for name, update in self.updates.items():
            if elsewhere(name):
                continue
            if name not in targets or update.shape != self.catalog[name].shape:
                raise ValueError(
                    f"{update.source} gives a matrix {list(update.shape)} that the model does not have"
                )
            if self.catalog[name].dtype == FP8:
                raise ValueError(
                    f"{update.source} adapts an FP8 matrix: merge it into the unquantised checkpoint"
                )
        scales = scales_to_apply(self.catalog) | {
            name: self.catalog[name]
            for name, x in targets.items()
            if x.role != "weight" and name in self.catalog
        }
        for name, scale in read_tensors(scales):
            least, most = (x.item() for x in scale.float().aminmax())
            if not 0 < least <= most < math.inf:
                raise ValueError(
                    f"{scales[name]} must be positive and finite, got {most if least > 0 else least}"
                )


def _check_header(stored: Stored, target: Target) -> None:
    if stored.shape not in target.shapes:
        raise ValueError(
            f"{stored} is {list(stored.shape)}, but the config makes it {list(target.shapes[0])}"
        )
    dtypes = (FP8,) if target.padded.dtype == numerics.FP8 else FLOATS
    if stored.dtype not in dtypes:
        raise ValueError(f"{stored} is {stored.dtype}, but its layer takes {', '.join(dtypes)}")
