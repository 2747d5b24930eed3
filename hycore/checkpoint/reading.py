"""Checks a checkpoint against the places that its tensors go to, and then streams them there."""

import math
from collections.abc import Container, Mapping
from pathlib import Path

from rich.console import Console
from rich.progress import DownloadColumn, Progress, TransferSpeedColumn

from hycore.checkpoint import files, names
from hycore.checkpoint.adapter import Adapter, read_adapter
from hycore.checkpoint.catalog import FLOATS, FP8, Catalog, Stored, read_tensors
from hycore.checkpoint.targets import Target
from hycore.models import Config
from hycore.reference import numerics


class Reader:
    """The tensors of some parts of a model: None stands for the trunk, and a number for that MTP layer."""

    def __init__(
        self,
        folder: Path,
        catalog: Catalog,
        adapter: Path | None,
        config: Config,
        parts: Container[int | None],
    ) -> None:
        def wanted(name: str) -> bool:
            # A query's scale is found for each token and head, so a stored one is of no use.
            unused = name.endswith(".q_cache.scale") or (config.tied_head and name == names.HEAD)
            return not unused and names.draft_index(name, config, catalog) in parts

        changes = read_adapter(adapter, config) if adapter else Adapter()
        self.folder = folder
        self.catalog = {name: x for name, x in (catalog | changes.replacements).items() if wanted(name)}
        self.updates = {name: x for name, x in changes.updates.items() if wanted(name)}

    def fill(self, targets: Mapping[str, Target]) -> None:
        """Nothing is written unless every header and every scale is in order."""
        self._check(targets)
        for target in targets.values():
            target.reset()
        sizes = {
            name: math.prod(x.shape) * targets[name].view.element_size() for name, x in self.catalog.items()
        }
        console = Console(stderr=True)
        columns = *Progress.get_default_columns(), DownloadColumn(), TransferSpeedColumn()
        with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
            task = progress.add_task("Loading", total=sum(sizes.values()))
            for name, tensor in read_tensors(self.catalog):
                target = targets[name]
                if update := self.updates.get(name):
                    tensor = update.added_to(tensor.to(target.view.device))
                target.write(tensor)
                progress.advance(task, sizes[name])

    def _check(self, targets: Mapping[str, Target]) -> None:
        for name, stored in self.catalog.items():
            if name in targets:
                _check_header(stored, targets[name])
        if missing := [
            name for name, x in targets.items() if name not in self.catalog and x.role != "cache_scale"
        ]:
            others = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
            raise ValueError(f"{files.expected_file(self.folder, missing[0])} lacks {missing[0]}{others}")
        for name, stored in self.catalog.items():
            if name not in targets:
                raise ValueError(f"{stored} is not part of the model in its config")
        for name, update in self.updates.items():
            if name not in targets or update.shape != self.catalog[name].shape:
                raise ValueError(
                    f"{update.source} gives a matrix {list(update.shape)} that the model does not have"
                )
            if self.catalog[name].dtype == FP8:
                raise ValueError(
                    f"{update.source} adapts an FP8 matrix: merge it into the unquantised checkpoint"
                )
        scales = {name: stored for name, stored in self.catalog.items() if targets[name].role != "weight"}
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
    dtypes = (FP8,) if target.view.dtype == numerics.FP8 else FLOATS
    if stored.dtype not in dtypes:
        raise ValueError(f"{stored} is {stored.dtype}, but its layer takes {', '.join(dtypes)}")
