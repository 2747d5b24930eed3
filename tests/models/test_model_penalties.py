import copy
from importlib.util import find_spec

import pytest
import torch
from constructed import predictable_model
from oracles import both_families, edit_config, greedy, oracle_logits, random_ids, small_config
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, RepetitionPenaltyLogitsProcessor

import hycore
from hycore.generation.penalties import History, Penalties


def penalized(logits, prompt, output, penalties):
    """transformers' repetition penalty, and the other two as OpenAI's API defines them."""
    repetition, frequency, presence = penalties
    processor = RepetitionPenaltyLogitsProcessor(float(repetition))
    logits = processor(torch.tensor([prompt + output]), logits[None])[0]
    for token in set(output):
        logits[token] -= frequency * output.count(token) + presence
    return logits


def assert_greedy_under(penalties, model, oracle, prompts, outputs):
    """Each token is the oracle's choice after the same text. In 16 bits a near tie may go either way."""
    agreed, unaffected = [], []
    for prompt, output in zip(prompts, (x.token_ids for x in outputs), strict=True):
        for i, logits in enumerate(oracle_logits(oracle, prompt + output[:-1])[len(prompt) - 1 :]):
            agreed.append(penalized(logits, prompt, output[:i], penalties).argmax() == output[i])
            unaffected.append(logits.argmax() == output[i])
    assert sum(agreed) / len(agreed) >= (1 if model.dtype == torch.float32 else 0.8)
    assert sum(unaffected) / len(unaffected) < 0.8  # so a model that ignored them would fail


@pytest.mark.parametrize("drafts", [0, 2])
@both_families
def test_the_repetition_penalty_of_a_checkpoint_acts_as_in_transformers(oracle, editable, drafts, device):
    edit_config(editable, "generation_config.json", repetition_penalty=1.8)
    model, prompts = hycore.load(editable, device), [random_ids(n) for n in (1, 17, 150, 200)]
    outputs = hycore.generate(model, prompts, 24, draft_tokens=drafts, prefill_chunk=100)
    assert_greedy_under(Penalties(1.8), model, oracle, prompts, outputs)
    if model.dtype == torch.float32:
        theirs = AutoModelForCausalLM.from_pretrained(editable)
        assert [x.token_ids for x in outputs] == [greedy(theirs, prompt, 24) for prompt in prompts]
        assert hycore.generate(model, prompts[2:3], 9, repetition_penalty=1)[0].token_ids == greedy(
            oracle, prompts[2], 9
        )


@pytest.mark.parametrize("drafts", [0, 1, 4])
def test_drafts_that_hold_and_fail_are_penalized_as_plain_tokens_are(drafts, device):
    """The vocabulary is so small that tokens recur within one step's drafts."""
    exact = predictable_model(small_config(vocab_size=16), "cpu", torch.float32, damping=0.25)
    model = exact if device.type == "cpu" else copy.deepcopy(exact).to(device, torch.bfloat16)
    prompts, penalties = [random_ids(n, 16) for n in (1, 2, 5, 9)], Penalties(1.3, 0.4, 0.3)
    options = {f"{name}_penalty": value for name, value in penalties._asdict().items()}
    outputs = hycore.generate(model, prompts, 40, draft_tokens=drafts, **options)
    assert_greedy_under(penalties, model, exact, prompts, outputs)
    if drafts:
        accepted, checked = torch.tensor([(x.drafts_accepted, x.drafts_checked) for x in outputs]).sum((0, 2))
        assert 0.5 < accepted / checked < 1


def test_the_head_drafts_under_the_same_penalties(device):
    model = predictable_model(small_config(vocab_size=16), "cpu").to(device)
    outputs = hycore.generate(model, [[i] for i in range(16)], 21, draft_tokens=4, frequency_penalty=2)
    accepted, checked = torch.tensor([(x.drafts_accepted, x.drafts_checked) for x in outputs]).sum(0)
    assert (accepted / checked).min() > 0.85


@pytest.mark.parametrize(
    "penalties", [Penalties(0.7), Penalties(1, -0.5), Penalties(1, 0, 2), Penalties(1.5, 0.2, 0.1)]
)
@pytest.mark.parametrize(("positions", "drafts"), [(1, 0), (1, 3), (4, 3)])
def test_each_position_sees_the_tokens_before_it(penalties, positions, drafts, device):
    prompts, history = [random_ids(n, 12) for n in (1, 4, 9)], History(penalties, 3, 12, device)
    report = torch.randint(12, (3, 5)).masked_fill(torch.arange(5) > torch.tensor([[4], [0], [2]]), -1)
    logits, pending = torch.randn(2, positions, 12), torch.randint(3, (2, drafts))
    history.start(prompts)
    history.record(report.to(device))
    result = history.penalize(logits.flatten(0, 1).to(device), slice(1, 3), pending.to(device))
    expected = []
    for prompt, new, rows, drafted in zip(prompts[1:], report[1:], logits, pending.tolist(), strict=True):
        for count, row in enumerate(rows, drafts + 1 - positions):
            expected.append(penalized(row, prompt, new[new >= 0].tolist() + drafted[:count], penalties))
    assert_close(result.cpu(), torch.stack(expected))


@pytest.mark.skipif(find_spec("vllm") is None, reason="needs vLLM")
def test_the_three_penalties_equal_those_of_vllm():
    from vllm.model_executor.layers.utils import apply_penalties

    prompts, outputs, logits = torch.randint(30, (4, 9)), torch.randint(30, (4, 20)), torch.randn(4, 30)
    history = History(Penalties(1.5, 0.2, 0.7), 4, 30, logits.device)
    history.start(prompts.tolist())
    history.record(outputs)
    theirs = apply_penalties(logits.clone(), prompts, outputs, *(torch.full([4], x) for x in (0.7, 0.2, 1.5)))
    assert_close(history.penalize(logits, slice(None), outputs[:, :0]), theirs)
