"""Random calls of the routing operators, and their FP64 oracles."""

import math

import torch
from op_checks import BF16, FP32, assert_rounded, poisoned_allocations

import hycore

SCORE_ERROR = 4e-6  # relative: an FP32 exponential of a logit below 10, a sum and a division
LOGIT_ERROR = 5e-5  # of an FP32 sum of thousands of terms, with variance 1. A BF16 logit is off by 4e-3.


def selection(device, experts, top_k, biased=True, **options):
    bias = torch.randn(experts, device=device) / (experts if options.get("scoring") == "softmax" else 8)
    return {"top_k": top_k} | ({"bias": bias} if biased else {}) | options


def topk_call(device, tokens=5, *, experts=192, top_k=8, dtype=FP32, **options):
    logits = torch.randn(tokens, experts, device=device).to(dtype)
    return {"logits": logits} | selection(device, experts, top_k, **options)


def route_call(device, tokens=5, *, experts=192, top_k=8, hidden=256, dtype=BF16, gate=FP32, **options):
    x = torch.randn(tokens, hidden, device=device).to(dtype)
    gate_weight = (torch.randn(experts, hidden, device=device) / hidden**0.5).to(gate)
    return {"x": x, "gate_weight": gate_weight} | selection(device, experts, top_k, **options)


def shuffled_map(device, experts, local_experts, dtype=torch.int32):
    """An expert map that keeps so many experts, in random places."""
    places = torch.randperm(experts, device=device)
    return places.masked_fill(places >= local_experts, -1).to(dtype)


def dispatch_call(device, tokens=5, *, experts=192, top_k=8, local_experts=None, dtype=torch.int32):
    """Ids repeat, and some of them are -1 and `experts`."""
    ids = torch.randint(-1, experts + 1, (tokens, top_k), dtype=dtype, device=device)
    if local_experts is None:
        return {"ids": ids, "num_experts": experts}
    expert_map = shuffled_map(device, experts, local_experts, dtype)
    return {"ids": ids, "num_experts": local_experts, "expert_map": expert_map}


def combine_call(device, tokens=5, *, hidden=256, top_k=8, dtype=BF16):
    return {
        "expert_rows": torch.randn(tokens * top_k, hidden, device=device).to(dtype),
        "weights": torch.randn(tokens, top_k, device=device),
        "plan": hycore.dispatch(**dispatch_call(device, tokens, experts=12, top_k=top_k)),
    }


def competitors(call, merit, ids, margin):
    """Verify the groups of `ids`, and return which experts were surely in the running."""
    groups, kept = call.get("num_groups", 1), call.get("topk_groups", 1)
    if kept == groups:
        return torch.ones_like(merit, dtype=torch.bool)
    size = merit.shape[1] // groups
    best_first = merit.unflatten(1, (groups, size)).sort(descending=True).values
    group_merit = best_first[..., : 2 if "bias" in call else 1].sum(-1)
    ranked = group_merit.sort(descending=True).values
    used = torch.zeros_like(group_merit, dtype=torch.bool).scatter_(1, ids // size, True)
    assert (~used | (group_merit >= ranked[:, kept - 1, None] - 2 * margin)).all(), "a losing group was used"
    running = used | (group_merit > ranked[:, kept, None] + 2 * margin)
    assert (running.sum(1) <= kept).all(), "too many groups were used"
    return running.repeat_interleave(size, dim=1)


def verify_selection(call, result):
    """Ids are judged by their merit, so that a near-tie may fall either way."""
    weights, ids = result[:2]
    if "logits" in call:
        logits, error = call["logits"].double(), SCORE_ERROR
    else:
        logits, error = call["x"].double() @ call["gate_weight"].double().T, SCORE_ERROR + LOGIT_ERROR
    assert (weights.dtype, ids.dtype) == (FP32, torch.int32)
    assert weights.shape == ids.shape == (len(logits), call["top_k"])
    if "padding_mask" in call:
        padding = call["padding_mask"]
        assert (ids[padding] == -1).all() and (weights[padding] == 0).all()
        logits, weights, ids = logits[~padding], weights[~padding], ids[~padding]

    ids = ids.long()
    assert ((ids >= 0) & (ids < logits.shape[1])).all(), "an id is out of range"
    assert (ids.sort().values.diff() > 0).all(), "an id is repeated"
    scores = logits.softmax(1) if call.get("scoring") == "softmax" else logits.sigmoid()
    merit = scores + call.get("bias", 0)
    margin = error * scores.amax(1, keepdim=True) + 2**-22 * merit.abs().amax(1, keepdim=True)
    chosen = merit.gather(1, ids)
    assert (chosen.diff() <= margin).all(), "the best is not first"
    passed_over = merit.masked_fill(~competitors(call, merit, ids, margin), -math.inf).scatter(
        1, ids, -math.inf
    )
    assert (passed_over <= chosen[:, -1:] + margin).all(), "a better expert was passed over"

    exact = scores.gather(1, ids)
    exact = exact / exact.sum(1, keepdim=True) if call.get("renormalize", True) else exact
    exact = exact * call.get("scale", 1.0)
    assert_rounded(weights, exact, slack=error * exact.abs())


def local_ids(ids, experts, expert_map=None):
    """Each pick's local expert, or -1."""
    ids = ids.long()
    if expert_map is not None:
        known = (ids >= 0) & (ids < len(expert_map))
        ids = torch.where(known, expert_map.long()[ids * known], -1)
    return torch.where((ids >= 0) & (ids < experts), ids, -1)


def verify_dispatch(call, plan):
    ids, experts = call["ids"], call["num_experts"]
    assert [(x.shape, x.dtype) for x in plan] == [
        (shape, torch.int32) for shape in ((ids.numel(),), (experts + 1,), ids.shape)
    ]
    order, offsets, inverse = (x.long().flatten() for x in plan)
    owners = local_ids(ids, experts, call.get("expert_map")).flatten() % (
        experts + 1
    )  # skipped picks go last
    picks = torch.arange(len(owners), device=ids.device)
    assert ((order >= 0) & (order < len(picks))).all(), "a row holds no pick"
    assert ((owners[order] * len(picks) + order).diff() > 0).all(), (
        "rows are not in order of expert, then pick"
    )
    counts = torch.bincount(owners, minlength=experts + 1)
    assert torch.equal(offsets, counts.cumsum(0) - counts)
    assert torch.equal(inverse[order], torch.where(owners[order] < experts, picks, -1))


def verify_route_dispatch(call, result):
    verify_selection(call, result)
    experts = call["logits"].shape[1] if "logits" in call else len(call["gate_weight"])
    plan_call = {"ids": result[1], "num_experts": call.get("local_experts", experts)}
    verify_dispatch(plan_call | {"expert_map": call.get("expert_map")}, result[2])


def verify_combine(call, y):
    rows, inverse = call["expert_rows"], call["plan"].inverse
    token, pick = ((inverse >= 0) & (inverse < len(rows))).nonzero().T
    terms = rows[inverse[token, pick]].double() * call["weights"][token, pick, None].double()
    zeros = terms.new_zeros(len(inverse), rows.shape[1])
    exact, magnitude = zeros.index_add(0, token, terms), zeros.index_add(0, token, terms.abs())
    assert y.dtype == rows.dtype
    assert_rounded(y, exact, slack=inverse.shape[1] * 2**-23 * magnitude)  # k FP32 products and sums


def check_routing(call):
    """Verify the selection alone, and again in one call with the dispatch."""
    alone, fused = hycore.route, hycore.route_dispatch
    if "logits" in call:
        alone, fused = hycore.grouped_topk, hycore.grouped_topk_dispatch
    with poisoned_allocations():
        result, fused_result = alone(**call), fused(**call)
    verify_selection(call, result)
    verify_route_dispatch(call, fused_result)
    return result


def check_dispatch(call):
    with poisoned_allocations():
        plan = hycore.dispatch(**call)
    verify_dispatch(call, plan)
    return plan


def check_combine(call):
    with poisoned_allocations():
        y = hycore.combine(**call)
    verify_combine(call, y)
    return y
