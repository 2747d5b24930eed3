"""`grouped_topk` and `route`, each alone and in one call with `dispatch`."""

import math
import random

import pytest
import torch
from op_checks import BF16, FP16, FP32, FP64, assert_rounded, assert_same_bits, case, poisoned, refused
from routing_cases import (
    LOGIT_ERROR,
    check_routing,
    route_call,
    shuffled_map,
    topk_call,
    verify_dispatch,
    verify_route_dispatch,
)

import hycore

TOKEN_COUNTS = [1, 16, 17, 33, 65, 129, 257, 700, 2049, 9000]
SELECTIONS = [
    case(experts=192, top_k=8, scale=2.826, sanitize=True),
    case(experts=64, top_k=6, scoring="softmax"),
    case(experts=128, top_k=8, scoring="softmax", biased=False, renormalize=False),
    case(experts=256, top_k=8, num_groups=8, topk_groups=4, scale=2.5, sanitize=True),
    case(experts=160, top_k=6, num_groups=8, topk_groups=3, scoring="softmax", biased=False),
    case(experts=72, top_k=6, num_groups=3, topk_groups=3),
    case(experts=6, top_k=6, sanitize=True),
    case(experts=6, top_k=2, num_groups=6, topk_groups=3),
    case(experts=33, top_k=1, renormalize=False),
    case(experts=384, top_k=8, sanitize=True),
    case(experts=1000, top_k=17, num_groups=10, topk_groups=2),
    case(experts=1024, top_k=32, scoring="softmax", sanitize=True),
    case(experts=1024, top_k=32, num_groups=32, topk_groups=1),
]


@pytest.fixture(params=["grouped_topk", "route"])
def select(request, device):
    """Selects from literal logits: directly, or as the gate weights of one-hot tokens."""

    def run(logits, top_k, bias=None, **options):
        logits = torch.as_tensor(logits, dtype=FP32, device=device)
        bias = None if bias is None else torch.as_tensor(bias, dtype=FP32, device=device)
        if request.param == "grouped_topk":
            return hycore.grouped_topk(logits, top_k, bias, **options)
        gate_weight = logits.new_zeros(logits.shape[1], 64)
        gate_weight[:, : len(logits)] = logits.T
        return hycore.route(
            torch.eye(len(logits), 64, dtype=BF16, device=device), gate_weight, top_k, bias, **options
        )

    return run


@pytest.mark.parametrize("settings", SELECTIONS)
def test_selections(device, settings):
    check_routing(topk_call(device, 37, **settings))
    check_routing(route_call(device, 37, **settings))


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_16_bit_logits(device, dtype):
    check_routing(topk_call(device, 37, dtype=dtype))


@pytest.mark.parametrize("tokens", TOKEN_COUNTS)
def test_token_counts(device, tokens):
    check_routing(topk_call(device, tokens, experts=64, top_k=6))
    check_routing(route_call(device, tokens, experts=72, hidden=136, gate=BF16))


@pytest.mark.parametrize("tokens", TOKEN_COUNTS)
@pytest.mark.parametrize(
    "settings",
    [
        case(experts=192, hidden=4096, gate=FP32),
        case(experts=192, hidden=4096, gate=BF16),
        case(experts=64, top_k=6, hidden=2560, dtype=FP16, scoring="softmax"),
        case(experts=256, hidden=7168, gate=BF16, num_groups=8, topk_groups=4),
        case(experts=1024, top_k=32, hidden=1096, dtype=FP16, gate=FP16),
        case(experts=6, top_k=2, hidden=8, dtype=FP16, gate=BF16),
    ],
)
def test_full_size_gates(hopper, tokens, settings):
    check_routing(route_call(hopper, tokens, **settings))


@pytest.mark.parametrize(
    ("tokens", "settings"),
    [
        case(1, dtype=BF16, gate=FP32, sanitize=True),
        case(16, dtype=BF16, gate=BF16, sanitize=True),
        case(19, dtype=BF16, gate=FP32, sanitize=True),
        case(17, dtype=FP16, gate=FP16),
        case(65, dtype=FP16, gate=BF16, sanitize=True),
        case(129, dtype=FP16, gate=FP32, sanitize=True),
        case(700, dtype=BF16, gate=FP32, sanitize=True),
        case(2049, dtype=BF16, gate=BF16, sanitize=True),
    ],
)
def test_gate_types(device, tokens, settings):
    check_routing(route_call(device, tokens, experts=72, hidden=328, **settings))


@pytest.mark.parametrize("seed", range(24))
def test_random_gates(device, seed):
    pick = random.Random(seed).choice
    groups, size = pick([1, 1, 2, 5, 8, 16]), pick(range(6, 65))
    kept, dtype, tokens = pick(range(1, groups + 1)), pick([BF16, FP16]), pick(range(1, pick([20, 300])))
    settings = {
        "experts": groups * size,
        "top_k": pick(range(1, min(32, kept * size) + 1)),
        "num_groups": groups,
        "topk_groups": kept,
        "scoring": pick(["sigmoid", "softmax"]),
        "biased": pick([True, False]),
        "renormalize": pick([True, False]),
        "padding_mask": torch.rand(tokens, device=device) < 0.2,
    }
    check_routing(topk_call(device, tokens, dtype=pick([FP32, dtype]), **settings))
    gate = pick([FP32, BF16, dtype])
    check_routing(
        route_call(device, tokens, hidden=8 * pick(range(1, 80)), dtype=dtype, gate=gate, **settings)
    )


@pytest.mark.parametrize("hidden", [pytest.param(520, marks=pytest.mark.sanitize), 2880, 8192, 8200])
@pytest.mark.parametrize("tokens", [1, 3, 21, 33, 34])
def test_a_small_fp32_gate(device, tokens, hidden):
    """It takes plain dot products, as long as their blocks are one wave."""
    check_routing(route_call(device, tokens, experts=7, top_k=2, hidden=hidden))


@pytest.mark.parametrize("settings", [case(dtype=FP32), case(dtype=FP64, gate=FP64), case(hidden=100)])
def test_gates_that_only_the_reference_takes(device, settings):
    call = route_call(device, **settings)
    if device.type == "cpu":
        check_routing(call)
    else:
        with refused("x"):
            hycore.route(**call)


def test_logits_with_a_row_stride(device):
    call = topk_call(device)
    wide = poisoned((5, 256), FP32, device)
    wide[:, :192] = call["logits"]
    check_routing(call | {"logits": wide[:, :192]})


@pytest.mark.parametrize("tokens", [3, 700])
def test_padding_mask(device, tokens):
    padding = torch.arange(tokens, device=device) % 3 == 1
    for call, rows in (topk_call(device, tokens), "logits"), (route_call(device, tokens), "x"):
        call[rows][padding] = math.nan
        check_routing(call | {"padding_mask": padding})


@pytest.mark.parametrize("tokens", [pytest.param(3, marks=pytest.mark.sanitize), 700])
def test_expert_map_leaves_the_ids_global(device, tokens):
    rank = {"expert_map": shuffled_map(device, 192, 24), "local_experts": 24}
    for operator, make in (hycore.route_dispatch, route_call), (hycore.grouped_topk_dispatch, topk_call):
        call = make(device, tokens, **rank)
        verify_route_dispatch(call, operator(**call))


@pytest.mark.parametrize(
    "settings",
    [case(sanitize=True), case(scoring="softmax"), case(num_groups=8, topk_groups=2), case(biased=False)],
)
def test_non_finite_rows_get_distinct_ids(device, settings):
    for operator, call, rows in [
        (hycore.grouped_topk_dispatch, topk_call(device, 8, **settings), "logits"),
        (hycore.route_dispatch, route_call(device, 8, **settings), "x"),
    ]:
        clean_weights, clean_ids, _ = operator(**call)
        call[rows][1], call[rows][3], call[rows][5], call[rows][7, 100] = (
            math.nan,
            math.inf,
            -math.inf,
            math.nan,
        )
        weights, ids, plan = operator(**call)
        for row in ids.tolist():
            assert len(set(row)) == 8 and set(row) <= set(range(192))
        assert_same_bits((weights[::2], ids[::2]), (clean_weights[::2], clean_ids[::2]))
        verify_dispatch({"ids": ids, "num_experts": 192}, plan)


def test_nan_ranks_last(device):
    logits = torch.tensor([[math.nan, -3, math.nan, 1]], device=device)
    assert hycore.grouped_topk(logits, 4)[1].tolist() == [[3, 1, 0, 2]]


@pytest.mark.parametrize("settings", [case(), case(num_groups=8, topk_groups=2)])
def test_ties_go_to_the_lower_id(select, settings):
    weights, ids = select([[0] * 192], 8, [0] * 192, scale=2.826, **settings)
    assert ids.tolist() == [list(range(8))]
    assert_rounded(weights, 0.35325, slack=1e-6)


def test_tied_groups_go_to_the_lower_id(select):
    _, ids = select([[0, 0, 1, 0, 1, 0, 1, 0]], 4, num_groups=4, topk_groups=2)
    assert ids.tolist() == [[2, 4, 3, 5]]


@pytest.mark.parametrize("experts", [40, 192, 1024])
def test_many_ties_follow_a_stable_sort(select, experts):
    logits = torch.randint(-4, 5, (33, experts)).tolist()
    _, ids = select(logits, 32)
    assert ids.tolist() == [sorted(range(experts), key=row.__getitem__, reverse=True)[:32] for row in logits]


def test_negative_scores(select):
    _, ids = select([[0] * 8], 2, [-2, -3, -4, -5, -9, -9, -9, -9], num_groups=2, topk_groups=1)
    assert ids.tolist() == [[0, 1]]


def test_groups_rank_by_their_best_two_only_with_a_bias(select):
    logits = torch.tensor([[0.9, 0.1, 0.1, 0.1, 0.6, 0.6, 0.1, 0.1]]).logit()
    assert select(logits, 2, [0] * 8, num_groups=2, topk_groups=1)[1].tolist() == [[4, 5]]
    assert select(logits, 2, num_groups=2, topk_groups=1)[1].tolist() == [[0, 1]]


@pytest.mark.parametrize("experts", [6, 72, 160, 192, 384])
def test_padding_lanes_are_never_chosen(select, experts):
    _, ids = select([[0] * (experts - 1) + [1]], 6, [-5] * experts)
    assert ids.tolist() == [[experts - 1, 0, 1, 2, 3, 4]]


def test_bias_only_selects(select):
    weights, ids = select([[2, 0, 1, -1]], 2, [0, 1, 0, 0])
    assert ids.tolist() == [[1, 0]]
    assert_rounded(weights, [[0.3621, 0.6379]], slack=5e-5)


def test_bias_keeps_fp32_precision(select):
    _, ids = select([[0] * 64], 6, [32 + 0.001 * expert for expert in range(64)])
    assert ids.tolist() == [[63, 62, 61, 60, 59, 58]]


@pytest.mark.parametrize("tokens", [1, 700])
@pytest.mark.parametrize("autocast", [False, True])
def test_logits_keep_fp32_precision(device, tokens, autocast):
    x, gate_weight = (
        torch.ones(tokens, 64, dtype=BF16, device=device),
        torch.zeros(2, 64, dtype=BF16, device=device),
    )
    gate_weight[:, 0], gate_weight[1, 63] = 4, 0.004
    with torch.autocast(device.type, BF16, enabled=autocast):
        assert (hycore.route(x, gate_weight, 1)[1] == 1).all()


@pytest.mark.parametrize("tokens", [1, 700])
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize("magnitude", [2.0**-14, 1.0, 2.0**15])
def test_fp32_gate_weights_are_not_rounded(device, tokens, dtype, magnitude):
    """Weights that differ in their 20th bit, also where FP16 would be subnormal or near overflow."""
    x, gate_weight = torch.zeros(tokens, 64, dtype=dtype, device=device), torch.zeros(2, 64, device=device)
    x[:, :2] = 1 / magnitude
    gate_weight[:, 0], gate_weight[:, 1] = magnitude * (1 + 2**-9 + 2**-12), -magnitude
    gate_weight[1, 0] += magnitude * 2**-19
    assert (hycore.route(x, gate_weight, 1)[1] == 1).all()


def test_underflow_gives_zero_weights(select):
    weights, ids = select([[-200] * 192], 8)
    assert ids.tolist() == [list(range(8))]
    assert_rounded(weights, 0, slack=1e-12)


def test_softmax_does_not_overflow(select):
    weights, ids = select([[1000, 1001, -1000, 0]], 2, scoring="softmax", renormalize=False)
    assert ids.tolist() == [[1, 0]]
    assert_rounded(weights, [[0.7311, 0.2689]], slack=1e-4)


def test_ernie_adds_its_bias_after_the_softmax(select):
    weights, ids = select([[2, 1, 0, 0]], 2, [[0, 0, 0, 0.3]], scoring="softmax")
    assert ids.tolist() == [[0, 3]]
    assert_rounded(weights, [[0.8808, 0.1192]], slack=5e-5)


def assert_matches_router(call, router, *arguments):
    """Compares the weight that each token gives each expert. A near-tie may turn one token in a hundred."""
    router.weight.data = call["gate_weight"]
    _, their_weights, their_ids = router(call["x"].float(), *arguments)
    weights, ids = hycore.route(**call)
    zeros = weights.new_zeros(len(ids), len(router.weight))
    ours, theirs = zeros.scatter(1, ids.long(), weights), zeros.scatter(1, their_ids, their_weights.detach())
    same_ids = ((ours > 0) == (theirs > 0)).all(1)
    assert same_ids.float().mean() >= 0.99
    assert_rounded(ours[same_ids], theirs[same_ids], slack=2 * LOGIT_ERROR * theirs[same_ids])


def test_matches_hy3_in_transformers(device):
    from transformers.models.hy_v3 import modeling_hy_v3 as hy3

    call = route_call(device, 200, scale=2.826)
    assert_matches_router(call, hy3.HYV3TopKRouter(hy3.HYV3Config(hidden_size=256)), call["bias"])


def test_matches_ernie_in_transformers(device):
    from transformers.models.ernie4_5_moe import modeling_ernie4_5_moe as ernie

    call = route_call(device, 200, experts=64, top_k=6, hidden=2560, scoring="softmax")
    router = ernie.Ernie4_5_MoeTopKRouter(ernie.Ernie4_5_MoeConfig())
    router.moe_statics.e_score_correction_bias.data = call["bias"] = call["bias"][None]
    assert_matches_router(call, router)


def test_matches_deepseek_v3_in_transformers(device):
    from transformers.models.deepseek_v3 import modeling_deepseek_v3 as deepseek

    call = route_call(device, 200, experts=256, num_groups=8, topk_groups=4, scale=2.5)
    router = deepseek.DeepseekV3TopkRouter(deepseek.DeepseekV3Config(hidden_size=256))
    router.e_score_correction_bias = call["bias"]
    assert_matches_router(call, router)


@pytest.mark.parametrize(
    ("argument", "settings"),
    [
        case("top_k", experts=6, top_k=7),
        case("top_k", top_k=0),
        case("top_k", top_k=33),
        case("top_k", experts=16, top_k=5, num_groups=4, topk_groups=1),
        case("num_groups", experts=10, top_k=2, num_groups=4),
        case("num_groups", num_groups=0),
        case("topk_groups", num_groups=4, topk_groups=5),
        case("topk_groups", num_groups=4, topk_groups=0),
        case("scoring", scoring="tanh"),
        case("scale", scale=math.nan),
        case("logits|gate_weight", experts=1025),
    ],
)
def test_impossible_settings_are_refused(device, argument, settings):
    for operator, make in [
        (hycore.grouped_topk, topk_call),
        (hycore.grouped_topk_dispatch, topk_call),
        (hycore.route, route_call),
        (hycore.route_dispatch, route_call),
    ]:
        with refused(argument):
            operator(**make(device, **settings))


BAD_ARGUMENTS = {
    "x of three dimensions": ("x", lambda x: x[None]),
    "a narrower gate": ("gate_weight", lambda gate: gate[:, :128]),
    "an FP16 gate for BF16 tokens": ("gate_weight", lambda gate: gate.half()),
    "a bias too few": ("bias", lambda bias: bias[:-1]),
    "a bias for each token": ("bias", lambda bias: bias.repeat(5, 1)),
    "a BF16 bias": ("bias", lambda bias: bias.bfloat16()),
    "a short mask": ("padding_mask", lambda mask: mask[:-1]),
    "a mask of integers": ("padding_mask", lambda mask: mask.int()),
    "a map of two dimensions": ("expert_map", lambda expert_map: expert_map.view(2, -1)),
    "a map that misses an expert": ("expert_map", lambda expert_map: expert_map[:-1]),
    "a map with no count": ("local_experts", lambda count: None),
    "no local experts": ("local_experts", lambda count: 0),
    "too many local experts": ("local_experts", lambda count: 1025),
}


@pytest.mark.parametrize("fault", BAD_ARGUMENTS)
def test_bad_argument_is_refused(device, fault):
    argument, spoil = BAD_ARGUMENTS[fault]
    call = route_call(device, expert_map=shuffled_map(device, 192, 24), local_experts=24)
    call["padding_mask"] = torch.zeros(5, dtype=torch.bool, device=device)
    with refused(argument):
        hycore.route_dispatch(**call | {argument: spoil(call[argument])})
