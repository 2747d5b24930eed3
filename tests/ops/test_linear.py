"""`linear` and `norm_linear`. Up to 128 tokens take the kernel, and more the row kernel and cuBLAS."""

import math
import random

import pytest
import torch
from linear_cases import check_linear, exact_linear, linear_call, run_linear
from op_checks import (
    BF16,
    FP8,
    FP16,
    FP32,
    assert_same_bits,
    case,
    first_tokens,
    inside_larger_tensors,
    refused,
    tensors_in,
)

import hycore

# A hung kernel never returns to Python, so only a watching thread can end the run.
pytestmark = pytest.mark.timeout(120, method="thread")

LIBRARY = 140  # tokens, too many for the kernel
WIDE = 63, 64, 65, 127, 128, 129, 300  # tokens, around the widths of its tiles
MAIN_FORMS = [
    case(),
    case(stage="rms_norm"),
    case(stage="rms_norm", scales="channel"),
    case(stage="swiglu", scales="tensor", static=True),
    case(scales="block"),
]
FORMS = [
    case(sanitize=True),
    case(dtype=FP16),
    case(out_dtype=FP32),
    case(out_dtype=FP32, dtype=FP16, stage="swiglu"),
    case(stage="swiglu"),
    case(stage="rms_norm", sanitize=True),
    case(stage="rms_norm", residual=False, dtype=FP16),
    case(scales="scalar"),
    case(scales="tensor", static=True, dtype=FP16),
    case(scales="column", stage="swiglu", static=True, sanitize=True),
    case(scales="row", stage="rms_norm", sanitize=True),
    case(scales="channel", stage="rms_norm", residual=False, static=True),
    case(scales="channel", stage="swiglu", dtype=FP16),
    case(scales="block"),
    case(scales="block", stage="swiglu", static=True),
    case(scales="block", stage="rms_norm", dtype=FP16),
]
HY3_FP8 = {"scales": "row", "static": True}
PROJECTIONS = {
    "Hy3 rank qkv": {"depth": 4096, "channels": 1280, "stage": "rms_norm", **HY3_FP8},
    "Hy3 rank out": {"depth": 1024, "channels": 4096, **HY3_FP8},
    "Hy3 rank gate_up": {"depth": 4096, "channels": 3328, "stage": "rms_norm", **HY3_FP8},
    "Hy3 rank down": {"depth": 1664, "channels": 4096, "stage": "swiglu", **HY3_FP8},
    "Hy3 rank head": {"depth": 4096, "channels": 15_104, "out_dtype": FP32},
    "ERNIE qkv": {"depth": 2560, "channels": 3584, "stage": "rms_norm"},
    "ERNIE out": {"depth": 2560, "channels": 2560},
    "ERNIE gate_up": {"depth": 2560, "channels": 24_576, "stage": "rms_norm"},
    "ERNIE down": {"depth": 12_288, "channels": 2560, "stage": "swiglu"},
    "ERNIE head": {"depth": 2560, "channels": 103_424, "out_dtype": FP32},
}


def check_counts(call, counts):
    for tokens in counts:
        check_linear(first_tokens(call, tokens))


@pytest.mark.parametrize("tokens", [1, 7, 19])
@pytest.mark.parametrize("settings", FORMS)
def test_forms(device, settings, tokens):
    """Every block prepares up to eight tokens for itself. More are streamed with the weights."""
    check_linear(linear_call(device, tokens, depth=384, channels=400, **settings))


@pytest.mark.parametrize("tokens", [33, 70, LIBRARY])
@pytest.mark.parametrize("settings", [pytest.param(*form.values, id=form.id) for form in FORMS])
def test_forms_that_may_take_cublas(device, settings, tokens):
    """Not for the sanitizer, which does not see what cuBLAS stores by TMA."""
    check_linear(linear_call(device, tokens, depth=384, channels=400, **settings))


@pytest.mark.sanitize
@pytest.mark.parametrize(("tokens", "scales"), [(33, "channel"), (70, "tensor"), (60, "block")])
@pytest.mark.parametrize("depth", [384, 2176])
def test_wide_tiles(device, tokens, scales, depth):
    check_linear(linear_call(device, tokens, depth=depth, channels=144, stage="rms_norm", scales=scales))


@pytest.mark.parametrize("settings", MAIN_FORMS)
def test_every_token_count(device, settings):
    check_counts(linear_call(device, 300, depth=1152, channels=272, **settings), [*range(35), *WIDE])


@pytest.mark.parametrize("name", PROJECTIONS)
def test_real_projections(hopper, name):
    check_counts(linear_call(hopper, 700, **PROJECTIONS[name]), [1, 2, 3, 4, 5, 8, 9, 16, 31, 32, 33, *WIDE])


@pytest.mark.parametrize("settings", MAIN_FORMS)
@pytest.mark.parametrize("depth", [128, 512, 1024, 2048, 4096, 8192, 16_384, 32_768])
def test_both_sides_of_every_depth_limit(hopper, settings, depth):
    """A token's threads hold 2 or 8 chunks of it each, and the more tokens, the fewer threads each has."""
    for more in 0, 128:
        call = linear_call(hopper, 128, depth=depth + more, channels=528, **settings)
        check_counts(call, [1, 2, 3, 5, 8, 9, 24, 48, 128])


@pytest.mark.parametrize("settings", [case(), case(stage="rms_norm"), case(out_dtype=FP32, stage="swiglu")])
@pytest.mark.parametrize("channels", [1, 7, 131, 133, 1061, 2112, 2113, 4229, 8448, 8449, 20_011])
def test_any_number_of_channels(device, settings, channels):
    """An SM's share of the channels is cut into units of up to 16 or 64, and the last share may be short."""
    check_counts(linear_call(device, 90, depth=192, channels=channels, **settings), [1, 6, 17, 90])


@pytest.mark.sanitize
@pytest.mark.parametrize("settings", MAIN_FORMS)
@pytest.mark.parametrize(
    ("tokens", "depth", "channels"), [(2, 4224, 48), (5, 2176, 48), (3, 896, 8464), (30, 2176, 144)]
)
def test_long_rows_and_several_units(device, settings, tokens, depth, channels):
    check_linear(linear_call(device, tokens, depth=depth, channels=channels, **settings))


@pytest.mark.parametrize("tokens", [3, 40])
@pytest.mark.parametrize(
    "settings",
    [
        case(depth=8),
        case(depth=72, stage="rms_norm"),
        case(depth=100, stage="rms_norm"),
        case(depth=100, stage="swiglu", out_dtype=FP32),
        case(depth=16, scales="tensor"),
        case(depth=176, scales="channel", stage="rms_norm"),
    ],
)
def test_depths_that_are_left_to_the_library(device, settings, tokens):
    check_linear(linear_call(device, tokens, **settings))


@pytest.mark.parametrize("stage", [None, "rms_norm"])
@pytest.mark.parametrize("depth", [96, pytest.param(224, marks=pytest.mark.sanitize), 2880, 10_944])
def test_fp8_depths_of_padded_slices(device, depth, stage):
    call = linear_call(device, 128, depth=depth, channels=272, scales="channel", stage=stage)
    check_counts(call, [1, 3, 20, 128])


@pytest.mark.parametrize("tokens", [1, 8, 32, 40, 128, LIBRARY])
@pytest.mark.parametrize("scales", [None, "channel", "block"])
def test_sums_of_small_integers_are_exact(device, scales, tokens):
    """Here even FP8's short sums lose nothing, so one product too many or too few shows."""
    call = linear_call(device, tokens, depth=4096, channels=272, dtype=FP16, scales=scales, static=True)
    for name in "x", "weight":
        call[name] = torch.randint(-1, 2, call[name].shape, device=device).to(call[name].dtype)
    call |= {name: torch.ones_like(call[name]) for name in call if name.endswith("_scale")}
    assert torch.equal(run_linear(call).double(), exact_linear(call)[0])


@pytest.mark.parametrize("seed", range(40))
def test_random_forms(device, seed):
    pick = random.Random(seed).choice
    scales = pick([None, None, None, "tensor", "channel", "row", "block"])
    settings = {
        "depth": (128 if scales else 64) * pick(range(1, pick([6, 24]))),
        "channels": 16 * pick(range(1, 100)) if scales else pick(range(1, pick([300, 3000]))),
        "dtype": pick([BF16, FP16]),
        "stage": pick([None, "rms_norm", "swiglu"]),
        "residual": pick([False, True]),
        "static": pick([False, True]),
    }
    check_linear(linear_call(device, pick(range(1, pick([9, 40, 160]))), scales=scales, **settings))


@pytest.mark.parametrize("tokens", [3, 20, 100, LIBRARY])
@pytest.mark.parametrize("settings", MAIN_FORMS)
def test_slices_of_larger_tensors(device, settings, tokens):
    call = linear_call(device, tokens, depth=1152, **settings)
    check_linear(inside_larger_tensors(call, "x", "residual", "norm.weight", "weight"))


@pytest.mark.parametrize("tokens", [3, LIBRARY])
@pytest.mark.parametrize("scales", ["tensor", "channel", "block"])
def test_scales_at_any_address(device, scales, tokens):
    call = linear_call(device, tokens, scales=scales, static=True)
    for name in "weight_scale", "input_scale":
        call[name] = torch.nn.functional.pad(call[name].flatten(), (1, 0))[1:].view_as(call[name])
    check_linear(call)


@pytest.mark.parametrize("tokens", [3, LIBRARY])
@pytest.mark.parametrize("settings", [case(), case(out_dtype=FP32), case(stage="rms_norm")])
def test_autocast_and_trainable_weights_change_nothing(device, settings, tokens):
    call = linear_call(device, tokens, **settings)
    expected = run_linear(call)
    with torch.autocast(device.type, FP16):
        actual = run_linear(call | {"weight": torch.nn.Parameter(call["weight"])})
    for a, b in zip(tensors_in(actual), tensors_in(expected), strict=True):
        assert not a.requires_grad
        assert_same_bits(a, b)


@pytest.mark.parametrize("tokens", [4, 7, 20, 100, LIBRARY])
@pytest.mark.parametrize("settings", MAIN_FORMS)
def test_tokens_do_not_affect_each_other(device, settings, tokens):
    call = linear_call(device, tokens, depth=1152, **settings)
    before = [x[::4] for x in tensors_in(run_linear(call))]
    call["x"][1::4], call["x"][2::4], call["x"][3::4] = math.nan, math.inf, 3e4
    assert_same_bits([x[::4] for x in tensors_in(run_linear(call))], before)


@pytest.mark.parametrize("tokens", [3, 20, 100, LIBRARY])
@pytest.mark.parametrize("settings", MAIN_FORMS)
def test_all_zero_token_gives_zeros(device, settings, tokens):
    call = linear_call(device, tokens, residual=False, **settings)
    call["x"][2] = 0
    assert not tensors_in(run_linear(call))[0][2].any()


@pytest.mark.parametrize("tokens", [3, 20, 100, LIBRARY])
@pytest.mark.parametrize("scales", ["channel", "block"])
def test_dynamic_scales_follow_each_token_and_block(device, scales, tokens):
    """Magnitudes 2^20 apart, more than FP8 spans: under a shared scale the small ones would vanish."""
    call = linear_call(device, tokens, scales=scales)
    call["x"][::2] *= 2**-20
    if scales == "block":
        call["x"][:, :128] *= 2**-20
        call["weight_scale"][0] *= 2**20
    check_linear(call)


@pytest.mark.parametrize(
    ("argument", "settings"),
    [
        case("x", dtype=FP32, stage="rms_norm"),
        case("weight", scales="tensor", channels=40),
        case("weight", scales="channel", depth=72),
        case("weight", scales="block", depth=320),
    ],
)
def test_forms_that_only_the_reference_takes(device, argument, settings):
    call = linear_call(device, **settings)
    if device.type == "cpu":
        check_linear(call)
    else:
        with refused(argument):
            run_linear(call)


BAD_ARGUMENTS = {
    "x of three dimensions": ("x", lambda x: x[None]),
    "a transposed weight": ("weight", lambda weight: weight.T),
    "a weight without rows": ("weight", lambda weight: weight[:0]),
    "an FP16 weight for BF16 tokens": ("weight", lambda weight: weight.half()),
    "no weight scale": ("weight_scale", lambda scale: None),
    "a channel's scale missing": ("weight_scale", lambda scale: scale[1:]),
    "a block of scales too many": ("weight_scale", lambda scale: scale.repeat(3, 1)),
    "BF16 scales": ("weight_scale", lambda scale: scale.bfloat16()),
    "an input scale for each token": ("input_scale", lambda scale: scale.repeat(5)),
    "a short gain": ("norm.weight", lambda gain: gain[8:]),
    "a token's residual missing": ("residual", lambda residual: residual[1:]),
    "a negative epsilon": ("eps", lambda eps: -eps),
}


@pytest.mark.parametrize("fault", BAD_ARGUMENTS)
def test_bad_argument_is_refused(device, fault):
    argument, spoil = BAD_ARGUMENTS[fault]
    call = linear_call(device, stage="rms_norm", scales="channel", static=True)
    with refused(argument):
        run_linear(call | {argument: spoil(call[argument])})


@pytest.mark.parametrize("argument", ["weight_scale", "input_scale"])
def test_scales_without_fp8_are_refused(device, argument):
    with refused(argument):
        hycore.linear(**linear_call(device), **{argument: torch.ones(1, device=device)})


@pytest.mark.parametrize(
    "settings", [case(out_dtype=FP16), case(out_dtype=FP8), case(out_dtype=FP32, scales="tensor")]
)
def test_other_result_types_are_refused(device, settings):
    with refused("out_dtype"):
        hycore.linear(**linear_call(device, **settings))
