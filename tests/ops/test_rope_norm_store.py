import math
import random

import pytest
import torch
from op_checks import (
    BF16,
    FP8,
    FP16,
    FP32,
    FP64,
    POISON,
    assert_rounded,
    assert_same_bits,
    case,
    is_poison,
    poisoned,
    refused,
)
from rope_cases import (
    POSITIONS,
    assert_heads,
    check_rope,
    exact_qkv,
    rope_call,
    split_heads,
    verify_cache,
    verify_query,
)

import hycore

FORMS = [
    case(sanitize=True),
    case(dtype=FP16, gains=FP16, index=torch.int32, sanitize=True),
    case(gains=BF16, table=BF16),
    case(gains=None, interleaved=True, sanitize=True),
    case(gains=None, dtype=FP16, table=FP16),
    case(norm_first=False),
    case(norm_first=False, interleaved=True, rotary_dim=64, eps=0.1),
    case(rotary_dim=16),
    case(rotary_dim=96, dtype=FP16),
    case(head_dim=16),
    case(head_dim=64, rotary_dim=32),
    case(head_dim=96, rotary_dim=48, quantize_q=True, sanitize=True),
    case(head_dim=256, cache=FP8, kv_scales=1, q_scales=1, sanitize=True),
    case(head_dim=256, rotary_dim=64, interleaved=True),
    case(cache=FP8),
    case(cache=FP8, kv_scales=2, quantize_q=True, sanitize=True),
    case(cache=torch.uint8, kv_scales=2, q_scales=2, dtype=FP16, interleaved=True, sanitize=True),
    case(q_scales=10),
    case(head_dim=256, quantize_q=True),
    case(page_size=1),
    case(page_size=7),
    case(page_size=256),
]


def constant_call(device, head, position=0, **settings):
    """One token whose Q, K and V heads all equal `head`, bound for slot 0."""
    call = rope_call(device, 1, heads=(1, 1), **settings)
    call["qkv"][0] = torch.as_tensor(head, device=device).expand(128).repeat(3)
    call["positions"][0], call["slot_mapping"][0] = position, 0
    return call


def run_constant(call):
    q, _ = hycore.rope_norm_store(**call)
    return q[0, 0], call["k_cache"][0, 0, 0], call["v_cache"][0, 0, 0]


def channels(values):
    return [float(values.get(channel, 0)) for channel in range(128)]


def with_slots(call, slots):
    return call | {"slot_mapping": call["slot_mapping"].new_tensor(slots)}


@pytest.mark.parametrize("settings", FORMS)
def test_forms(device, settings):
    prefill = 90_000 // settings.get("head_dim", 128)  # enough for each thread to take several heads
    for tokens in 37, prefill:
        check_rope(rope_call(device, tokens, heads=(10, 2), **settings))


@pytest.mark.parametrize(
    "heads", [(64, 8), (32, 4), (16, 2), (8, 1), (20, 4), (10, 2), (5, 1), (24, 3), (1, 1)], ids=str
)
def test_head_counts(device, heads):
    check_rope(rope_call(device, 3, heads=heads))
    check_rope(rope_call(device, 33, heads=heads, cache=FP8, kv_scales=heads[1], quantize_q=True))


@pytest.mark.parametrize("tokens", [1, 16, 17, 65, 129, 257, 700, 2049])
def test_token_counts(device, tokens):
    check_rope(rope_call(device, tokens, cache=FP8, kv_scales=1, quantize_q=True))


@pytest.mark.parametrize("settings", [case(), case(cache=FP8, kv_scales=8, quantize_q=True)])
def test_hy3_prefill(hopper, settings):
    check_rope(rope_call(hopper, 4099, heads=(64, 8), **settings))


@pytest.mark.parametrize("seed", range(24))
def test_random_forms(device, seed):
    pick = random.Random(seed).choice
    dtype, kv_heads, head_dim = pick([BF16, FP16]), pick([1, 2, 3, 8]), pick([32, 64, 80, 128, 192, 256])
    q_heads, cache = kv_heads * pick([1, 3, 5, 8]), pick([None, FP8, torch.uint8])
    query = pick([{}, {"quantize_q": True}, {"q_scales": pick([1, kv_heads, q_heads])}])
    settings = {
        "rotary_dim": pick(range(16, head_dim + 1, 16)),
        "gains": pick([None, FP32, dtype]),
        "table": pick([FP32, dtype]),
        "page_size": pick([1, 5, 16, 64]),
        "index": pick([torch.int32, torch.int64]),
        "norm_first": pick([True, False]),
        "interleaved": pick([True, False]),
        "kv_scales": pick([0, 1, kv_heads]) if cache else 0,
    }
    shape = {"tokens": pick(range(1, 70)), "heads": (q_heads, kv_heads), "head_dim": head_dim}
    call = rope_call(device, dtype=dtype, cache=cache, **shape, **settings, **query)
    call["slot_mapping"][pick(range(5)) :: 5] = -1
    check_rope(call)


@pytest.mark.parametrize(
    ("argument", "settings"),
    [
        case("qkv", dtype=FP32),
        case("qkv", dtype=FP64),
        case("k_cache", head_dim=72),
        case("table", rotary_dim=6),
    ],
)
def test_forms_that_only_the_reference_takes(device, argument, settings):
    call = rope_call(device, **settings)
    if device.type == "cpu":
        check_rope(call)
    else:
        with refused(argument):
            hycore.rope_norm_store(**call)


@pytest.mark.sanitize
def test_enough_tokens_to_prefetch_angles(hopper):
    check_rope(rope_call(hopper, 12_001, heads=(2, 1), rotary_dim=32))


@pytest.mark.parametrize("unnormed", ["q_weight", "k_weight"])
def test_one_gain_alone(device, unnormed):
    check_rope(rope_call(device) | {unnormed: None})


@pytest.mark.parametrize("flat", [True, False])
@pytest.mark.parametrize("copied", [True, False])
def test_separate_q_k_and_v(device, flat, copied):
    call = rope_call(device, heads=(6, 2))
    parts = [x.flatten(1) if flat else x for x in split_heads(call)]
    check_rope(call | {"qkv": tuple(x.clone() if copied else x for x in parts)})


def test_strided_qkv_and_outputs(device):
    call = rope_call(device, quantize_q=True)
    wide, outputs = poisoned((5, 2048), BF16, device), poisoned((5, 9, 128), FP8, device)
    wide[:, 256:1536] = call["qkv"]
    out, out_scale = outputs[:, :8], poisoned((5, 8), FP32, device)
    q, scale = check_rope(call | {"qkv": wide[:, 256:1536], "out": out, "out_scale": out_scale})
    assert q is out and scale is out_scale
    assert is_poison(outputs[:, 8])


def test_overlapping_destinations_and_other_near_misses(device):
    call = rope_call(device)
    with refused("v_cache"):
        hycore.rope_norm_store(**call | {"v_cache": call["k_cache"]})
    with refused("out"):
        hycore.rope_norm_store(
            **call, out=poisoned([5 * 8 * 128], BF16, device).as_strided((5, 8, 128), (128, 128, 1))
        )
    with refused("qkv"):
        hycore.rope_norm_store(**call | {"qkv": split_heads(call)[:2]})
    with refused("eps"):
        hycore.rope_norm_store(**call | {"eps": 1e300})


def test_query_in_place(device):
    call = rope_call(device, 37)
    exact_q, _, _ = exact_qkv(call)
    hycore.rope_norm_store(**call, out=split_heads(call)[0])
    assert_heads(split_heads(call)[0], exact_q)


def test_caches_of_two_types(device):
    call = rope_call(device)
    check_rope(call | {"v_cache": poisoned(call["v_cache"].shape, FP8, device)})


@pytest.mark.parametrize("settings", [case(), case(kv_scales=2, cache=FP8, quantize_q=True)])
def test_without_a_cache(device, settings):
    call = rope_call(device, 19, heads=(4, 2), **settings)
    options = {
        name: value for name, value in call.items() if name not in ("slot_mapping", "k_cache", "v_cache")
    }
    q, scale, k, v = hycore.rope_norm(**options, kv_heads=2, head_dim=128)
    exact_q, exact_k, exact_v = exact_qkv(call)
    verify_query(call, exact_q, q, scale)
    assert k.dtype == v.dtype == call["k_cache"].dtype
    assert_heads(k, exact_k, call.get("k_scale"))
    assert_heads(v, exact_v, call.get("v_scale"))


def test_no_slot_mapping_stores_tokens_in_order(device):
    check_rope(rope_call(device, 19, slot_mapping=None))


@pytest.mark.parametrize(
    ("slots", "settings"),
    [
        case([5, -1, 17], sanitize=True),
        case([5, 64, 17]),
        case([5, -2, 17]),
        case([5, 2**32 + 6, 17]),
        case([5, 0, 0], padding_slot=0),
        case([-1, -1, -1]),
    ],
)
def test_skipped_slots_write_nothing(device, slots, settings):
    call = with_slots(rope_call(device, 3, **settings), slots)
    memory = poisoned((2, 6, 16, 1, 128), BF16, device)
    call["k_cache"], call["v_cache"] = memory[:, 1:5]
    call["qkv"][1] = math.nan
    q, _ = hycore.rope_norm_store(**call)
    exact_q, exact_k, exact_v = exact_qkv(call)
    assert_heads(q[::2], exact_q[::2])
    verify_cache(call, "k", exact_k)
    verify_cache(call, "v", exact_v)
    assert is_poison(memory[:, ::5]), "a write before or after the cache"


def test_slot_0_is_ordinary_unless_reserved(device):
    check_rope(with_slots(rope_call(device, 3), [5, 0, 63]))


@pytest.mark.parametrize("count", [0, pytest.param(5, marks=pytest.mark.sanitize)])
def test_fewer_slots_than_rows(device, count):
    call = rope_call(device, 8)
    check_rope(call | {"slot_mapping": call["slot_mapping"][:count]})  # live slots lie just past its end


@pytest.mark.parametrize("position", [POSITIONS, -1, 2**32 + 1])
def test_position_outside_the_table_gives_nan(device, position):
    call = with_slots(rope_call(device, 3), [0, 1, 2])
    exact_q, exact_k, exact_v = exact_qkv(call)
    call["positions"][1] = position
    k = call["k_cache"].zero_()[0, :3]
    q, _ = hycore.rope_norm_store(**call)
    assert q[1].isnan().all() and k[1].isnan().all()
    assert_heads(q[::2], exact_q[::2])
    assert_heads(k[::2], exact_k[::2])
    verify_cache(call, "v", exact_v)


LAYOUTS = {
    "head-major": ((2, 6, 2, 16, 128), lambda memory: memory.transpose(2, 3)),
    "halves of the last axis": ((6, 16, 2, 256), lambda memory: memory.chunk(2, dim=-1)),
    "halves of each page": ((6, 2, 16, 2, 128), lambda memory: memory.unbind(1)),
    "unlike strides": ((2, 6, 16, 4, 128), lambda memory: (memory[0, :, :, :2], memory[1, :, :, ::2])),
}


@pytest.mark.parametrize("cache", [BF16, FP8], ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_cache_layouts(device, layout, cache):
    shape, views = LAYOUTS[layout]
    call = rope_call(device, 37, heads=(4, 2))
    call["k_cache"], call["v_cache"] = views(poisoned(shape, cache, device))
    check_rope(call)


@pytest.mark.heavy
@pytest.mark.parametrize(("pages", "page_stride"), [(32769, 2**16), (3, 2**30)])
def test_last_page_starts_at_element_2_to_the_31(device, pages, page_stride):
    call = with_slots(rope_call(device, 2, heads=(8, 8)), [(pages - 1) * 64, pages * 64 - 1])
    for name in "k_cache", "v_cache":
        call[name] = torch.empty_strided(
            (pages, 64, 8, 128), (page_stride, 1024, 128, 1), dtype=FP8, device=device
        )
        call[name][:: pages - 1].view(torch.uint8).fill_(POISON)
    hycore.rope_norm_store(**call)
    ends = with_slots(call, [64, 127]) | {name: call[name][:: pages - 1] for name in ("k_cache", "v_cache")}
    _, k, v = exact_qkv(ends)
    verify_cache(ends, "k", k)
    verify_cache(ends, "v", v)


@pytest.mark.heavy
@pytest.mark.parametrize("tokens", [209_717, 262_145], ids=["of qkv", "of the output"])
def test_last_row_starts_past_element_2_to_the_31(hopper, tokens):
    tail = rope_call(hopper, 3, heads=(64, 8))
    call = dict(tail)
    for name, filler in ("qkv", 0), ("positions", 0), ("slot_mapping", -1):
        call[name] = tail[name].new_full((tokens, *tail[name].shape[1:]), filler)
        call[name][-3:] = tail[name]
    q, _ = hycore.rope_norm_store(**call)
    exact_q, exact_k, exact_v = exact_qkv(tail)
    assert_heads(q[-3:], exact_q)
    verify_cache(tail, "k", exact_k)
    verify_cache(tail, "v", exact_v)


@pytest.mark.parametrize(
    ("value", "eps", "expected"), [(2**-10, 1e-5, 0.2951), (2**-10, 1e-6, 0.6987), (0.0, 1e-5, 0)]
)
def test_epsilon(device, value, eps, expected):
    ones = torch.ones(128, device=device)
    q, k, _ = run_constant(constant_call(device, value, eps=eps, q_weight=ones, k_weight=ones))
    assert_rounded(q, expected)
    assert_rounded(k, expected)


@pytest.mark.parametrize(("interleaved", "partner"), [(False, 64), (True, 1)])
def test_pairing(device, interleaved, partner):
    head = channels({0: 1})
    q, k, v = run_constant(constant_call(device, head, position=1, gains=None, interleaved=interleaved))
    assert_rounded(q, channels({0: 0.5403, partner: 0.8415}))
    assert_rounded(k, channels({0: 0.5403, partner: 0.8415}))
    assert v.tolist() == head


@pytest.mark.parametrize(("norm_first", "partner_value"), [(True, 9.514), (False, 19.03)])
def test_order_of_norm_and_rotation(device, norm_first, partner_value):
    head, gain = channels({0: 1}), 1 + torch.tensor(channels({64: 1}), device=device)
    q, k, v = run_constant(
        constant_call(device, head, 1, norm_first=norm_first, q_weight=gain, k_weight=gain)
    )
    assert_rounded(q, channels({0: 6.109, 64: partner_value}))
    assert_rounded(k, channels({0: 6.109, 64: partner_value}))
    assert v.tolist() == head


def test_far_position(device):
    call = constant_call(device, channels({0: 1}), position=262_143, gains=None)
    q, _, _ = run_constant(call | {"table": hycore.rope_table(262_144, 16, 11_158_840.0, device)})
    assert_rounded(q, channels({0: -0.6092, 8: 0.7930}))


def test_table_is_rounded_once(device):
    table = hycore.rope_table(131_072, 16, 500_000.0, device)
    assert table.shape == (131_072, 16) and table.dtype == FP32
    for position in 0, 1, 4097, 131_071:
        angles = [position / 500_000.0 ** (pair / 8) for pair in range(8)]
        assert_rounded(table[position], [*map(math.cos, angles), *map(math.sin, angles)], slack=1e-10)


@pytest.mark.parametrize("gains", [None, FP32], ids=str)
def test_all_zero_head_gets_a_positive_scale(device, gains):
    call = rope_call(device, gains=gains, quantize_q=True)
    call["qkv"][:, 256:384] = 0
    q, scale = check_rope(call)
    assert not q[:, 2].float().any()
    assert (scale[:, 2] > 0).all() and scale.isfinite().all()


def test_fp8_saturates(device):
    ones = {name: torch.ones(1, device=device) for name in ("q_scale", "k_scale", "v_scale")}
    head = channels({0: 448, 1: 500, 2: -10_000})
    for stored in run_constant(constant_call(device, head, gains=None, cache=FP8, quantize_q=True, **ones)):
        assert stored.float().tolist() == channels({0: 448, 1: 448, 2: -448})


def test_scales_divide(device):
    scales = {"q_scale": 2.0, "k_scale": 0.5, "v_scale": 4.0}
    scales = {name: torch.tensor([value], device=device) for name, value in scales.items()}
    stored = run_constant(constant_call(device, 8.0, gains=None, cache=FP8, quantize_q=True, **scales))
    assert [x.float().tolist() for x in stored] == [[4] * 128, [16] * 128, [2] * 128]


def test_each_token_and_head_has_its_own_q_scale(device):
    positions = torch.cat([torch.arange(length, device=device) for length in (1, 0, 129, 3)])
    _, scale = check_rope(rope_call(device, 133, gains=None, quantize_q=True, positions=positions))
    assert scale.max() > 100 * scale.min()


def test_v_keeps_its_bits(device):
    call = rope_call(device, 16, slot_mapping=None)
    hycore.rope_norm_store(**call)
    assert_same_bits(call["v_cache"][0], split_heads(call)[2])


def assert_matches_transformers(call, rotary, apply_rotary, q, k):
    """transformers forms its angles in FP32, so each is off by up to `position * 2**-22`."""
    positions = call["positions"][None]
    expected = apply_rotary(q[None], k[None], *rotary(q, positions), unsqueeze_dim=2)
    actual = hycore.rope_norm_store(**call)[0], call["k_cache"].flatten(0, 1)[call["slot_mapping"]]
    for ours, (theirs,) in zip(actual, expected, strict=True):
        assert_rounded(ours, theirs, slack=POSITIONS * 2**-22 * theirs.abs().amax(-1, keepdim=True))


@torch.no_grad()
def test_matches_hy3_in_transformers(device):
    from transformers.models.hy_v3 import modeling_hy_v3 as hy3

    config = hy3.HYV3Config()
    call = rope_call(device, 33, heads=(8, 2), eps=config.rms_norm_eps)
    call["table"] = hycore.rope_table(POSITIONS, 128, config.rope_parameters["rope_theta"], device)
    norm, normed = hy3.HYV3RMSNorm(128, config.rms_norm_eps).to(device), []
    for x, gain in zip(split_heads(call)[:2], ("q_weight", "k_weight"), strict=True):
        norm.weight.copy_(call[gain])
        normed.append(norm(x.float()))
    assert_matches_transformers(call, hy3.HYV3RotaryEmbedding(config), hy3.apply_rotary_pos_emb, *normed)


def test_matches_ernie_in_transformers(device):
    from transformers.models.ernie4_5_moe import modeling_ernie4_5_moe as ernie

    config = ernie.Ernie4_5_MoeConfig()
    call = rope_call(device, 33, heads=(20, 4), gains=None, interleaved=True)
    call["table"] = hycore.rope_table(POSITIONS, 128, config.rope_parameters["rope_theta"], device)
    q, k, _ = (x.float() for x in split_heads(call))
    assert_matches_transformers(
        call, ernie.Ernie4_5_MoeRotaryEmbedding(config), ernie.apply_rotary_pos_emb, q, k
    )


# What is wrong: the argument to spoil, and its new value as a function of the old.
BAD_ARGUMENTS = {
    "qkv of one dimension": ("qkv", lambda qkv: qkv[0]),
    "qkv that ends inside a head": ("qkv", lambda qkv: qkv[:, :-64]),
    "qkv too narrow for K and V": ("qkv", lambda qkv: qkv[:, :384]),
    "a position too few": ("positions", lambda positions: positions[:-1]),
    "positions of two dimensions": ("positions", lambda positions: positions[None]),
    "more slots than rows": ("slot_mapping", lambda slots: slots.repeat(2)),
    "a table wider than a head": ("table", lambda table: table.repeat(1, 2)),
    "a table of odd width": ("table", lambda table: table[:, :63]),
    "a table with no rows": ("table", lambda table: table[:0]),
    "an FP16 table for BF16 data": ("table", lambda table: table.half()),
    "a cache of three dimensions": ("k_cache", lambda cache: cache.flatten(0, 1)),
    "an e5m2 cache": ("k_cache", lambda cache: cache.view(torch.float8_e5m2)),
    "an FP16 cache for BF16 data": ("k_cache", lambda cache: poisoned(cache.shape, FP16, cache.device)),
    "an expanded cache": ("v_cache", lambda cache: cache[:1].expand_as(cache)),
    "caches of two sizes": ("v_cache", lambda cache: cache[:-1]),
    "a short Q gain": ("q_weight", lambda gain: gain[:64]),
    "a short K gain": ("k_weight", lambda gain: gain[:64]),
    "an FP16 gain for BF16 data": ("q_weight", lambda gain: gain.half()),
    "a negative epsilon": ("eps", lambda eps: -eps),
    "a NaN epsilon": ("eps", lambda eps: math.nan),
    "too many K scales": ("k_scale", lambda scale: scale.repeat(2)),
    "a BF16 V scale": ("v_scale", lambda scale: scale.bfloat16()),
    "no V scales": ("v_scale", lambda scale: scale[:0]),
    "Q scales that fit no head count": ("q_scale", lambda scale: scale[:3]),
    "an output one row short": ("out", lambda out: out[:-1]),
    "an output one head short": ("out", lambda out: out[:, :-1]),
    "a BF16 output for an FP8 query": ("out", lambda out: poisoned(out.shape, BF16, out.device)),
}


@pytest.mark.parametrize("fault", BAD_ARGUMENTS)
def test_bad_argument_is_refused(device, fault):
    argument, spoil = BAD_ARGUMENTS[fault]
    call = rope_call(device, heads=(8, 2), cache=FP8, kv_scales=2, q_scales=8, eps=1e-5)
    call["out"] = poisoned((5, 8, 128), FP8, device)
    with refused(argument):
        hycore.rope_norm_store(**call | {argument: spoil(call[argument])})
    assert is_poison(call["k_cache"]) and is_poison(call["v_cache"]) and is_poison(call["out"])


def test_contradictory_arguments_are_refused(device):
    call, one = rope_call(device), torch.ones(1, device=device)
    q, k, v = split_heads(call)
    for argument, change in [
        ("k_scale", {"k_scale": one}),  # the cache is not FP8
        ("q_scale", {"q_scale": one}),  # without quantize_q
        ("out_scale", {"out_scale": one.new_empty(5, 8)}),  # likewise
        ("out_scale", {"quantize_q": True, "out_scale": one.new_empty(4, 8)}),
        (r"qkv\[1]", {"qkv": (q, k[:-1], v)}),
        (r"qkv\[1]", {"qkv": (q, q, v)}),
        (r"qkv\[2]", {"qkv": (q, k, v.half())}),
    ]:
        with refused(argument):
            hycore.rope_norm_store(**call | change)
    assert is_poison(call["k_cache"]) and is_poison(call["v_cache"])


@pytest.mark.parametrize(
    ("argument", "value"),
    [("max_positions", 0), ("rotary_dim", 0), ("rotary_dim", 7), ("theta", 0.0), ("theta", math.nan)],
)
def test_bad_table_is_refused(argument, value):
    with refused(argument):
        hycore.rope_table(**{"max_positions": 8, "rotary_dim": 16, "theta": 1e4, argument: value})
