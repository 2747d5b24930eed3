"""PEFT LoRA adapters, which are added to the weights as those are read."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from hycore.checkpoint import files, names
from hycore.checkpoint.catalog import Catalog, Stored, head_is_embedding, read_headers, read_tensors
from hycore.checkpoint.cuts import Cut
from hycore.models import Config
from hycore.models.settings import Settings

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"

# Each of these makes the adapter something other than a sum with the original weights.
UNSUPPORTED = (
    "use_dora", "use_qalora", "lora_bias", "fan_in_fan_out", "layer_replication", "trainable_token_indices",
    "alora_invocation_tokens", "arrow_config", "use_bdlora", "kasa_config",
)  # fmt: skip
_FACTOR = re.compile(r"(.*)\.lora_(embedding_)?([AB])(?:\.weight)?")


class Update(NamedTuple):
    """`scale * left @ right` is added to a matrix."""

    left: Tensor
    right: Tensor
    scale: float
    source: Stored

    @property
    def shape(self) -> tuple[int, int]:
        return self.left.shape[0], self.right.shape[1]

    def added_to(self, matrix: Tensor, cut: Cut | None) -> Tensor:
        """`matrix` is what `cut` leaves of the whole. In FP32, so that the sum is rounded only once."""
        left = cut.take(self.left) if cut and cut.axis == "rows" else self.left
        right = cut.take(self.right) if cut and cut.axis == "columns" else self.right
        left, right = (factor.to(matrix.device).float() for factor in (left, right))
        return matrix.float().addmm(left, right, alpha=self.scale)


@dataclass
class Adapter:
    updates: dict[str, Update] = field(default_factory=dict)
    replacements: Catalog = field(default_factory=dict)
    """Whole tensors that were trained beside the factors: PEFT's `modules_to_save`."""


def read_adapter(folder: Path, config: Config) -> Adapter:
    values = files.read_object(folder / CONFIG)
    settings = Settings(values, str(folder / CONFIG))
    settings.supported("peft_type", "LORA")
    settings.supported("init_lora_weights", True, False, "gaussian", "eva", "orthogonal")
    for key in UNSUPPORTED:
        if values.get(key):
            raise ValueError(f"{key} in {folder / CONFIG} is not supported")
    if not (folder / WEIGHTS).is_file():
        raise FileNotFoundError(f"{folder} has no {WEIGHTS}")

    headers = {stored.key: stored for stored in read_headers(folder / WEIGHTS)}
    tensors, adapter = dict(read_tensors(headers)), Adapter()
    for key, stored in headers.items():
        name = key.removeprefix("base_model.model.").replace(".base_layer", "")
        if not (match := _FACTOR.fullmatch(name)):
            adapter.replacements[names.published(name, config)] = stored
            continue
        a, b = (tensors.get(re.sub(r"(?<=_)[AB](?=\.weight$|$)", letter, key)) for letter in "AB")
        if a is None or b is None or a.dim() != 2 or b.shape[1:] != a.shape[:1]:
            raise ValueError(f"{stored} lacks the other factor, or the two do not fit together")
        if match[3] == "A":
            left, right = (a.T, b.T) if match[2] else (b, a)
            adapter.updates.update(_updates(match[1], left, right, stored, settings, config))
    tied = {names.EMBEDDING, names.HEAD} if config.tied_head else set()
    parts_them = tied & adapter.replacements.keys() and not head_is_embedding(adapter.replacements)
    if parts_them or tied & adapter.updates.keys():
        raise ValueError(
            f"{folder} adapts the embedding or the head, which this model ties: it cannot be merged"
        )
    return adapter


def _updates(
    module: str, left: Tensor, right: Tensor, source: Stored, settings: Settings, config: Config
) -> Iterator[tuple[str, Update]]:
    moe = config.moe
    if not module.endswith(".experts") or moe is None or len(right) % moe.experts:
        scale = _scale(settings, module, len(right))
        yield names.published(f"{module}.weight", config), Update(left, right, scale, source)
        return
    # One pair of factors serves all experts, and only its shape says for which of their two tensors.
    fused = "gate_up" if (len(left), right.shape[1]) == (2 * moe.width, config.hidden_size) else "down"
    rank, parts = len(right) // moe.experts, fused.split("_")
    scale = _scale(settings, f"{module}.{fused}_proj", rank)
    for e, expert_right in enumerate(right.split(rank)):
        for part, expert_left in zip(parts, left[:, e :: moe.experts].chunk(len(parts)), strict=True):
            yield f"{module}.{e}.{part}_proj.weight", Update(expert_left, expert_right, scale, source)


def _scale(settings: Settings, module: str, rank: int) -> float:
    patterns = settings.section("alpha_pattern")
    alphas = (
        patterns.number(pattern)
        for pattern in patterns
        if any(re.fullmatch(rf"(.*\.)?({pattern})", name) for name in (module, f"{module}.weight"))
    )
    try:
        alpha = next(alphas, settings.number("lora_alpha", 8))
    except re.error as error:
        raise ValueError(
            f"the keys of alpha_pattern in {CONFIG} must be regular expressions: {error}"
        ) from None
    return alpha / (math.sqrt(rank) if settings.flag("use_rslora", False) else rank)
