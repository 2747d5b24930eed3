"""`rms_norm`, `swiglu` and `quantize`."""

import math
import random

import pytest
import torch
from op_checks import (
    BF16,
    FP16,
    FP32,
    assert_same_bits,
    case,
    inside_larger_tensors,
    poisoned_allocations,
    refused,
    tensors_in,
)
from rows_cases import rows_call, swiglu, verify_rows

import hycore

OPERATORS = {"rms_norm": hycore.rms_norm, "swiglu": swiglu, "quantize": hycore.quantize}
FORMS = [
    case("rms_norm", sanitize=True),
    case("rms_norm", residual=False, dtype=FP16),
    case("rms_norm", fp8="token", sanitize=True),
    case("rms_norm", fp8="static", residual=False),
    case("rms_norm", fp8="block", dtype=FP16),
    case("swiglu"),
    case("swiglu", fp8="token", dtype=FP16),
    case("swiglu", fp8="static"),
    case("swiglu", fp8="block", sanitize=True),
    case("quantize", fp8="token"),
    case("quantize", fp8="static", dtype=FP16),
    case("quantize", fp8="block"),
]
every_form = pytest.mark.parametrize(("stage", "settings"), FORMS)


def run(stage, call):
    with poisoned_allocations():
        return OPERATORS[stage](**call)


def check(stage, call):
    result = run(stage, call)
    verify_rows(call, result, gated=stage == "swiglu")
    return result


@every_form
@pytest.mark.parametrize(
    ("tokens", "columns"), [(5, 8), (3, 520), (2, 8200), (1, 16_392), (301, 520), (270, 4104)]
)
def test_forms(device, stage, settings, tokens, columns):
    check(stage, rows_call(device, tokens, stage=stage, columns=columns, **settings))


@pytest.mark.parametrize("residual", [False, True])
@pytest.mark.parametrize(("tokens", "columns"), [(2100, 4104), (9001, 1000)])
def test_rows_that_are_prefetched(hopper, tokens, columns, residual):
    check("rms_norm", rows_call(hopper, tokens, stage="rms_norm", columns=columns, residual=residual))


@pytest.mark.parametrize(("stage", "settings"), [case("rms_norm", fp8="token"), case("swiglu", fp8="block")])
@pytest.mark.parametrize("tokens", [3, 264, 265])
def test_both_sides_of_every_team_size(hopper, stage, settings, tokens):
    """A row gets a power of two of threads, and a quarter as many beyond two rows for each SM."""
    for columns in [2**power + more for power in range(7, 15) for more in (0, 8)] + [2560, 13_312, 32_768]:
        check(stage, rows_call(hopper, tokens, stage=stage, columns=columns, **settings))


@pytest.mark.parametrize("seed", range(24))
def test_random_forms(device, seed):
    pick = random.Random(seed).choice
    stage = pick(list(OPERATORS))
    settings = {
        "columns": 8 * pick(range(1, pick([40, 700]))),
        "dtype": pick([BF16, FP16]),
        "fp8": pick(["token", "block", "static"] + [None] * 2 * (stage != "quantize")),
        "residual": pick([False, True]),
    }
    check(stage, rows_call(device, pick(range(1, pick([10, 300]))), stage=stage, **settings))


@every_form
def test_slices_of_larger_tensors(device, stage, settings):
    call = rows_call(device, stage=stage, **settings)
    check(stage, inside_larger_tensors(call, "x", "residual", "weight"))


@every_form
@pytest.mark.parametrize("columns", [64, 512])
def test_tokens_do_not_affect_each_other(device, stage, settings, columns):
    call = rows_call(device, 12, stage=stage, columns=columns, **settings)
    before = [x[::4].clone() for x in tensors_in(run(stage, call))]
    call["x"][1::4], call["x"][2::4], call["x"][3::4] = math.nan, math.inf, 3e4
    assert_same_bits([x[::4] for x in tensors_in(run(stage, call))], before)


@every_form
def test_a_row_of_zeros_stays_zero(device, stage, settings):
    call = rows_call(device, stage=stage, **settings)
    call["x"][2] = call.get("residual", call["x"])[2] = 0
    assert not check(stage, call)[0][2].float().any()


@pytest.mark.parametrize("fp8", ["token", "block"])
def test_scales_follow_each_token_and_block(device, fp8):
    call = rows_call(device, stage="quantize", fp8=fp8)
    call["x"][::2] *= 2**-20
    call["x"][:, :128] *= 2**20
    check("quantize", call)


def test_squares_beyond_the_range_of_fp16(device):
    call = rows_call(device, stage="rms_norm", dtype=FP16)
    check("rms_norm", call | {"x": call["x"] * 4000})


def test_swiglu_of_huge_gates(device):
    gate_up = torch.tensor([[-3e4] * 4 + [3e4] * 4 + [0.5] * 8], dtype=FP16, device=device)
    assert hycore.swiglu(gate_up)[0].tolist() == [[0] * 4 + [1.5e4] * 4]


@pytest.mark.parametrize("settings", [case(dtype=FP32), case(columns=12), case(columns=32_776)])
def test_forms_that_only_the_reference_takes(device, settings):
    call = rows_call(device, stage="rms_norm", **settings)
    if device.type == "cpu":
        check("rms_norm", call)
    else:
        with refused("x"):
            hycore.rms_norm(**call)


BAD_ARGUMENTS = {
    "x of three dimensions": ("x", lambda x: x[None]),
    "x without channels": ("x", lambda x: x[:, :0]),
    "a token's residual missing": ("residual", lambda residual: residual[1:]),
    "an FP32 residual": ("residual", lambda residual: residual.float()),
    "a short weight": ("weight", lambda weight: weight[8:]),
    "an FP32 weight": ("weight", lambda weight: weight.float()),
    "a negative epsilon": ("eps", lambda eps: -eps),
    "an epsilon that is no number": ("eps", lambda eps: math.nan),
    "an unknown scaling": ("fp8", lambda scale: "channel"),
    "a scale for each token": ("fp8", lambda scale: scale.repeat(5)),
    "a BF16 scale": ("fp8", lambda scale: scale.bfloat16()),
}


@pytest.mark.parametrize("fault", BAD_ARGUMENTS)
def test_bad_argument_is_refused(device, fault):
    argument, spoil = BAD_ARGUMENTS[fault]
    call = rows_call(device, stage="rms_norm", fp8="static")
    with refused(argument):
        hycore.rms_norm(**call | {argument: spoil(call[argument])})


def test_swiglu_refuses_unequal_halves(device):
    with refused("x|gate_up"):
        hycore.swiglu(torch.ones(2, 17, dtype=BF16, device=device))
