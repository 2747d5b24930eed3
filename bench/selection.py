"""Which rows to run."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

import torch

from .case import Case, Setting
from .combine import Combine
from .fused_experts import FusedExperts
from .linear import Linear, NormLinear, SwigluLinear
from .moe_layer import MoeLayer, NormMoe
from .paged_attention import PagedAttention, PromptAttention
from .rope_norm_store import RopeNormStore
from .route import GroupedTopkDispatch, RouteDispatch
from .rows import Quantize, RmsNorm, Swiglu
from .shapes import SHAPES, Shape

CASES: list[type[Case]] = [
    RopeNormStore,
    PagedAttention,
    PromptAttention,
    GroupedTopkDispatch,
    RouteDispatch,
    Combine,
    FusedExperts,
    MoeLayer,
    NormMoe,
    RmsNorm,
    Swiglu,
    Quantize,
    NormLinear,
    Linear,
    SwigluLinear,
]
OPERATORS = {case.operator: case for case in CASES}
FORMATS = tuple(dict.fromkeys(name for case in CASES for name in case.formats))
ROUTINGS = FusedExperts.routings
DEFAULT_FORMATS = "bf16", "fp8", "fp32", "fp32-gate"
CPU_TOKENS = 1, 16, 64


class Sweep(NamedTuple):
    case: type[Case]
    setting: Setting
    tokens: Sequence[int]

    def cases(self) -> Iterator[Case]:
        torch.manual_seed(0)
        return self.case.sweep(self.setting, self.tokens)


def select(
    device: torch.device,
    operators: Sequence[str],
    shapes: Sequence[Shape],
    sizes: dict[str, Any],
    formats: Sequence[str],
    routings: Sequence[str],
    tokens: Sequence[int],
) -> list[Sweep]:
    """Every combination that an operator has. An empty choice means its defaults, which are small on a CPU.

    `sizes` replaces fields of each shape.
    """
    on_gpu = device.type == "cuda"
    if not shapes and (sizes or not on_gpu):
        shapes = [SHAPES["hy3" if on_gpu else "tiny"]]
    if sizes:
        shapes = [replace(shape, name=f"{shape.name}*", **sizes) for shape in shapes]

    sweeps = []
    for case in (OPERATORS[name] for name in operators or OPERATORS):
        labelled = {
            case.label(shape): shape for shape in shapes or [SHAPES[name] for name in case.default_shapes]
        }
        labelled.pop(None, None)
        counts = tokens or (case.default_tokens if on_gpu else CPU_TOKENS)
        sweeps += [
            Sweep(case, Setting(shape, format, routing, device), counts)
            for shape, format, routing in product(
                labelled.values(), formats or DEFAULT_FORMATS, routings or ["uniform"]
            )
            if format in case.formats and routing in case.routings
        ]
    if not sweeps:
        raise ValueError("nothing to time: no chosen operator has this shape, format and routing")
    return sweeps
