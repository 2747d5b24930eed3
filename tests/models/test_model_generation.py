import pytest
import torch
from hy3_oracle import SMALL, edit_config, oracle_logits, random_ids, small_config
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import hycore
from hycore.generation.batch import Batch

LENGTHS = 1, 15, 16, 17, 40  # around the end of a page


def greedy(oracle, prompt, count, **options):
    ids = torch.tensor([prompt])
    output = oracle.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False, **options
    )
    return output[0, len(prompt) :].tolist()


def test_a_batch_equals_greedy_decoding_by_transformers(oracle, checkpoint):
    prompts = [random_ids(length) for length in LENGTHS]
    outputs = hycore.generate(hycore.load(checkpoint, "cpu"), prompts, 20)
    assert [output.token_ids for output in outputs] == [greedy(oracle, prompt, 20) for prompt in prompts]
    assert {(output.text, output.finish_reason) for output in outputs} == {(None, "length")}


def test_cached_bf16_steps_are_as_accurate_as_one_pass(oracle, checkpoint, device):
    model, steps = hycore.load(checkpoint, device, torch.bfloat16), 20
    batch = Batch(model, [random_ids(length) for length in LENGTHS * 3], steps)
    for k, v in batch.cache:
        k.fill_(torch.nan)
        v.fill_(torch.nan)
    stepwise = []
    for _ in range(steps):
        stepwise.append(batch.advance(batch.requests).cpu())
        for request, token in zip(batch.requests, random_ids(len(batch.requests)), strict=True):
            request.tokens.append(token)

    fed = [request.tokens[:-1] for request in batch.requests]
    exact = torch.stack([oracle_logits(oracle, ids)[-steps:] for ids in fed])
    one_pass = torch.stack([model.logits(ids)[-steps:].cpu() for ids in fed])
    cached_error, one_pass_error = (
        (logits - exact).norm(dim=-1).median() for logits in (torch.stack(stepwise, 1), one_pass)
    )
    # Both round alike but sum in different orders. A wrong slot or position is far worse.
    assert cached_error < 1.5 * one_pass_error


def test_each_request_stops_at_its_own_end_token(oracle, editable):
    prompts = [random_ids(length) for length in LENGTHS]
    ends = [greedy(oracle, prompts[1], 3)[-1], greedy(oracle, prompts[3], 7)[-1]]
    edit_config(editable, eos_token_id=ends)
    outputs = hycore.generate(hycore.load(editable, "cpu"), prompts, 12)
    assert [output.token_ids for output in outputs] == [
        greedy(oracle, p, 12, eos_token_id=ends) for p in prompts
    ]
    assert outputs[1].finish_reason == outputs[3].finish_reason == "stop"
    assert len({len(output.token_ids) for output in outputs}) > 1


def test_strings_go_through_the_tokenizer_of_the_checkpoint(oracle, editable):
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(SMALL["vocab_size"])}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(editable)
    from_text, from_ids = hycore.generate(hycore.load(editable, "cpu"), ["w5 w9 w200", [5, 9, 200]], 6)
    assert from_text == from_ids
    assert from_text.text == " ".join(f"w{i}" for i in greedy(oracle, [5, 9, 200], 6))


def test_generation_ends_with_the_context(device):
    model = hycore.from_config(small_config(max_position_embeddings=32), device)
    outputs = hycore.generate(model, [random_ids(32), random_ids(29)], max_new_tokens=10**9)
    assert [(len(output.token_ids), output.finish_reason) for output in outputs] == [
        (1, "length"),
        (4, "length"),
    ]


def test_nothing_to_generate(device):
    model = hycore.from_config(small_config(), device)
    assert hycore.generate(model, []) == []
    assert hycore.generate(model, [[1]], max_new_tokens=0)[0].token_ids == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"temperature": 0.7}, "temperature"),
        ({"draft_tokens": 2}, "draft_tokens"),
        ({"max_new_tokens": -1}, "max_new_tokens"),
        ({"prompts": "text"}, "prompts must be a list"),
        ({"prompts": ["text"]}, r"prompts\[0\] .* without a tokenizer"),
        ({"prompts": [1, 2]}, r"prompts\[0\] must be one flat sequence"),
        ({"prompts": [[1], []]}, r"prompts\[1\] is empty"),
        ({"prompts": [[1], [320]]}, r"prompts\[1\] holds the id 320"),
        ({"prompts": [[1] * 513]}, "context is 512"),
    ],
)
def test_bad_requests_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        hycore.generate(hycore.from_config(small_config(), "cpu"), **{"prompts": [[1]]} | arguments)
