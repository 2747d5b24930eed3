"""Calls of `generate` that share a workspace and its graph."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from oracles import random_ids, small_config

import hycore
from hycore.generation import decoding, workspace
from hycore.generation.batch import Batch


@pytest.fixture
def spaces(monkeypatch, device):
    """A weak reference to each batch's workspace. On the CPU they are reused as well, without graphs."""
    seen, run = [], Batch.run

    def watched(batch, prefill_chunk, cuda_graphs):
        seen.append(weakref.ref(batch.space))
        return run(batch, prefill_chunk, cuda_graphs and device.type == "cuda")

    monkeypatch.setattr(Batch, "run", watched)
    monkeypatch.setattr(decoding, "runs_kernels", lambda device: True)
    return seen


def new_model(device):
    return hycore.from_config(small_config(num_nextn_predict_layers=1), device)


def reused(spaces):
    return spaces[-2]() is spaces[-1]() is not None


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"draft_tokens": 2, "fp8_cache": True},
        {"temperature": 1, "top_k": 9, "draft_tokens": 1},
        {"repetition_penalty": 5},
    ],
    ids=["plain", "drafts", "sampled", "penalised"],
)
def test_later_calls_reuse_the_workspace_and_get_what_a_first_call_would(spaces, options, device):
    model, calls = new_model(device), [([5, 40], 6, 1), ([70, 1], 9, 2), ([16, 16], 3, 3)]
    calls = [([random_ids(n) for n in lengths], tokens, seed) for lengths, tokens, seed in calls]
    expected = [
        hycore.generate(model, *call, seed=seed, cuda_graphs=False, **options) for *call, seed in calls
    ]
    for (*call, seed), outputs in zip(calls, expected, strict=True):
        assert hycore.generate(model, *call, seed=seed, **options) == outputs
        for layer in *spaces[-1]().cache, *spaces[-1]().draft_cache:
            layer.v.fill_(torch.nan)
    assert len({space() for space in spaces[-3:]}) == 1


def test_a_reused_cache_holds_nothing_of_the_last_call(spaces, device):
    model = new_model(device)
    for length in 100, 5:
        hycore.generate(model, [random_ids(length)], 2, draft_tokens=1)
    assert reused(spaces)
    for k, v, _ in *spaces[-1]().cache, *spaces[-1]().draft_cache:
        assert k[0].any() and not k[1:].any() and not v[1:].any()


CHANGES = {
    "a new tensor": lambda model: setattr(model.head.weight, "data", model.head.weight.flip(0)),
    "a setting": lambda model: setattr(model.layers[1].mlp.router, "top_k", 1),
    "a cast": lambda model: model.half().head.weight.neg_(),
    "a hook": lambda model: model.embedding.register_forward_hook(lambda _, ids, x: -x),
    "a method": lambda model: setattr(model, "unembed", lambda x, **_: -model.head.logits(x)),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_changed_model_gets_a_new_graph(spaces, change, device):
    model, prompts = new_model(device), [random_ids(9)]
    before = hycore.generate(model, prompts, 8)
    old = spaces[-1]()
    old.drop_stale_graphs(model)
    graph = old.graphs[old.shape.width]
    change(model)
    after = hycore.generate(model, prompts, 8)
    spaces[-1]().drop_stale_graphs(model)
    assert graph not in spaces[-1]().graphs.values()
    assert before != after == hycore.generate(model, prompts, 8, cuda_graphs=False)


def test_weights_that_change_in_place_keep_the_graph(spaces, device):
    model, prompts = new_model(device), [random_ids(9)]
    before = hycore.generate(model, prompts, 8)
    graphs = dict(spaces[-1]().graphs)
    model.head.weight.neg_()
    after = hycore.generate(model, prompts, 8)
    assert reused(spaces) and spaces[-1]().graphs == graphs
    assert before != after == hycore.generate(model, prompts, 8, cuda_graphs=False)


def test_a_workspace_from_inference_mode_is_not_used_outside_it(spaces, device):
    model = new_model(device)
    with torch.inference_mode():
        inside = hycore.generate(model, [[1]], 4)
    assert hycore.generate(model, [[1]], 4) == inside


def test_a_large_workspace_is_freed_at_once_and_a_small_one_with_its_model(spaces, device, monkeypatch):
    model = new_model(device)
    hycore.generate(model, [[1]], 4)
    assert spaces[-1]() is not None
    del model
    gc.collect()
    assert spaces[-1]() is None
    monkeypatch.setattr(workspace, "KEPT_BYTES", 1000)
    hycore.generate(model := new_model(device), [[1]], 4)
    assert spaces[-1]() is None and model is not None


def test_a_kept_graph_outlives_that_of_another_model(spaces, device):
    first, second, prompts = new_model(device), new_model(device), [random_ids(3) for _ in range(100)]
    expected = hycore.generate(first, prompts, 4)
    assert hycore.generate(second, prompts, 4) == expected
    del first
    gc.collect()
    torch.cuda.empty_cache()
    assert hycore.generate(second, prompts, 4) == expected and reused(spaces)


def test_threads_share_a_model(spaces, device):
    model, calls = new_model(device), [[random_ids(7)] * (1 + i % 2) for i in range(8)]
    expected = [hycore.generate(model, prompts, 6, cuda_graphs=False) for prompts in calls]
    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(lambda prompts: hycore.generate(model, prompts, 6), calls)) == expected


@pytest.mark.parametrize("error", [KeyboardInterrupt, torch.OutOfMemoryError])
@pytest.mark.parametrize("failing_pass", range(3), ids=["prefill", "eager step", "capture"])
def test_a_call_that_is_cut_short_leaves_the_model_usable(spaces, error, failing_pass, device):
    model, prompts, passes = new_model(device), [random_ids(9)], iter(range(9))
    expected = hycore.generate(model, prompts, 6)

    def fail(*_):
        if next(passes) == failing_pass:
            raise error

    with model.layers[1].register_forward_pre_hook(fail), pytest.raises(error):
        hycore.generate(model, prompts, 6)
    assert hycore.generate(model, prompts, 6) == expected
