import random

import pytest
import torch
from op_checks import case, refused
from routing_cases import check_dispatch, dispatch_call

import hycore


def test_plan_of_a_small_example(device):
    plan = hycore.dispatch(torch.tensor([[2, 0], [-1, 2], [2, 2], [4, 0]], device=device), 4)
    assert plan.order.tolist() == [1, 7, 0, 3, 4, 5, 2, 6]
    assert plan.offsets.tolist() == [0, 2, 2, 6, 6]
    assert plan.inverse.tolist() == [[2, 0], [-1, 3], [4, 5], [-1, 1]]
    assert plan.tokens.tolist() == [0, 3, 0, 1, 2, 2, 1, 3]


@pytest.mark.parametrize("tokens", [1, 16, 17, 33, 65, 129, 257, 700, 2049, 9000, 131_072])
def test_token_counts(device, tokens):
    check_dispatch(dispatch_call(device, tokens))


@pytest.mark.parametrize(
    ("tokens", "settings"),
    [
        case(3, experts=1, top_k=1),
        case(3, local_experts=24, dtype=torch.int64, sanitize=True),
        case(129, experts=1024, top_k=32, sanitize=True),
        case(2049, experts=6, top_k=3, dtype=torch.int64),
        case(2049, local_experts=24, sanitize=True),
        case(2049, experts=4096, local_experts=1024),
        case(9000, experts=1024, top_k=32),
    ],
)
def test_forms(device, tokens, settings):
    check_dispatch(dispatch_call(device, tokens, **settings))


@pytest.mark.parametrize("seed", range(16))
def test_random_forms(device, seed):
    pick = random.Random(seed).choice
    experts, tokens = pick(range(1, pick([40, 1025]))), pick(range(1, pick([40, 3000])))
    local_experts, dtype = pick([None, pick(range(1, experts + 1))]), pick([torch.int32, torch.int64])
    top_k = pick(range(1, 33))
    check_dispatch(
        dispatch_call(device, tokens, experts=experts, top_k=top_k, local_experts=local_experts, dtype=dtype)
    )


@pytest.mark.parametrize("picks", [list(range(184, 192)), [7] * 8, [-1] * 8], ids=["eight", "one", "none"])
def test_every_token_picks_the_same_experts(device, picks):
    check_dispatch({"ids": torch.tensor(picks, device=device).repeat(4097, 1), "num_experts": 192})


@pytest.mark.parametrize("mapped", [False, True])
def test_ids_that_name_no_expert_are_skipped(device, mapped):
    ids = torch.tensor([[-1, -2, 4, 2**31 - 1, -(2**31), 2**32 + 1, -(2**32) + 1, 3]], device=device)
    plan = hycore.dispatch(ids, 4, torch.arange(4, device=device) if mapped else None)
    assert plan.inverse.tolist() == [[-1] * 7 + [0]]


def test_map_entries_that_name_no_expert_are_skipped(device):
    expert_map = torch.tensor([-1, 2, 2**32, -5, 1], device=device)
    plan = hycore.dispatch(torch.arange(5, device=device)[None], 2, expert_map)
    assert plan.inverse.tolist() == [[-1, -1, -1, -1, 0]]


BAD_ARGUMENTS = {
    "ids of one dimension": ("ids", lambda ids: ids[0]),
    "no experts": ("num_experts", lambda count: 0),
    "too many experts": ("num_experts", lambda count: 1025),
    "a map of two dimensions": ("expert_map", lambda expert_map: expert_map.view(2, -1)),
    "an empty map": ("expert_map", lambda expert_map: expert_map[:0]),
}


@pytest.mark.parametrize("fault", BAD_ARGUMENTS)
def test_bad_argument_is_refused(device, fault):
    argument, spoil = BAD_ARGUMENTS[fault]
    call = dispatch_call(device, local_experts=24)
    with refused(argument):
        hycore.dispatch(**call | {argument: spoil(call[argument])})
