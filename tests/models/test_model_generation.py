from unittest.mock import patch

import pytest
import torch
from constructed import make_batch
from oracles import (
    DENSE_ERNIE,
    ERNIE,
    HY3,
    assert_greedy,
    assert_same_logits,
    both_families,
    edit_config,
    greedy,
    oracle_logits,
    random_ids,
    small_config,
)
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import PreTrainedTokenizerFast
from typer.testing import CliRunner

import hycore
from hycore.cli import app
from hycore.generation import graphs
from hycore.generation.batch import Batch
from hycore.generation.penalties import Penalties
from hycore.generation.requests import Request
from hycore.generation.sampling import Sampler, Sampling
from hycore.generation.text import TextStream
from hycore.layers import CacheFormat, MoE

LENGTHS = 1, 15, 16, 17, 40  # around the end of a page


def tokens_of(outputs):
    return [output.token_ids for output in outputs]


@pytest.mark.parametrize("chunk", [5, 24])
@both_families
def test_a_batch_decodes_as_transformers_does(oracle, checkpoint, chunk, device):
    model, prompts = hycore.load(checkpoint, device), [random_ids(length) for length in LENGTHS]
    outputs = hycore.generate(model, prompts, 20, prefill_chunk=chunk)
    assert_greedy(model, oracle, prompts, outputs)
    assert {(len(x.token_ids), x.text, x.finish_reason) for x in outputs} == {(20, None, "length")}


@pytest.mark.parametrize("family", [HY3, ERNIE, DENSE_ERNIE])
def test_cached_steps_give_the_logits_of_transformers(oracle, checkpoint, device):
    seen = []

    class Dictating(Sampler):
        steps = -1  # the prompts take the first

        def refresh(self, generator):
            self.steps += 1

        def choose(self, logits, requests, out):
            seen.extend([logits] if self.steps else [])
            out.fill_(7 + self.steps)

    model, prompts = hycore.load(checkpoint, device), [random_ids(length) for length in LENGTHS]
    batch = make_batch(model, [Request(0, prompt, len(prompt) + 20, 0) for prompt in prompts])
    batch.space.sampler = Dictating()
    for k, v, _ in batch.space.cache:
        k.fill_(torch.nan)
        v.fill_(torch.nan)
    list(batch.run(prefill_chunk=24, cuda_graphs=False))
    exact = torch.stack([oracle_logits(oracle, [*prompt, *range(7, 27)])[-20:] for prompt in prompts])
    assert_same_logits(model, torch.stack(seen, 1), exact)


def test_decoding_goes_on_as_the_page_table_widens(oracle, checkpoint, device):
    model, prompts = hycore.load(checkpoint, device), [random_ids(244), random_ids(3)]
    for drafts in 0, 2:
        assert_greedy(model, oracle, prompts, hycore.generate(model, prompts, 30, draft_tokens=drafts))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"draft_tokens": 3},
        {"temperature": 1, "top_p": 0.9},
        {"temperature": 1, "top_k": 9, "draft_tokens": 2},
        {"fp8_cache": True, "fp8_query": True},
        {"repetition_penalty": 1.5},
        {"temperature": 1, "min_p": 0.1, "frequency_penalty": 1, "presence_penalty": 1, "draft_tokens": 2},
    ],
    ids=lambda options: ",".join(options) or "plain",
)
def test_graphs_give_the_same_tokens_as_eager_steps(checkpoint, options, hopper, monkeypatch):
    model, prompts = hycore.load(checkpoint, hopper), [random_ids(length) for length in (*LENGTHS, 240)]
    eager = hycore.generate(model, prompts, 32, seed=1, cuda_graphs=False, **options)
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    assert hycore.generate(model, prompts, 32, seed=1, **options) == eager
    assert len(replays) > 5


@pytest.mark.parametrize("head_dim", [32, 64])
def test_only_the_reference_attention_gets_a_widening_table(head_dim, device, monkeypatch):
    model, prompts = hycore.from_config(small_config(head_dim=head_dim), device), [random_ids(244)]
    options = {"max_new_tokens": 30, "stop_token_ids": []}
    eager = hycore.generate(model, prompts, cuda_graphs=False, **options)
    widths, decode = set(), Batch.decode
    monkeypatch.setattr(Batch, "decode", lambda batch, width: (widths.add(width), decode(batch, width)))
    assert hycore.generate(model, prompts, **options) == eager
    assert len(widths) == (1 if device.type == "cuda" and head_dim == 64 else 2)


def sampling_batch(model):
    hycore.load_draft(model)
    requests = [Request(0, random_ids(n), 60, 2) for n in (5, 20)]
    batch = make_batch(
        model, requests, Sampling(1.0, 20, 0.9, 0.1, Penalties(1.2, 0.1, 0.1)), CacheFormat(True, True)
    )
    batch.prefill(8192)
    return batch


def test_a_step_can_be_captured(checkpoint):
    """Outside the operators it reads no value, makes no tensor from host data, and rebinds no state."""
    forbidden = "_local_scalar_dense", "nonzero", "lift_fresh", "masked_select", "equal", "is_nonzero"

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            assert function.overloadpacket.__name__ not in forbidden
            return function(*args, **kwargs or {})

    batch = sampling_batch(hycore.load(checkpoint, "cpu"))
    before = [(owner, vars(owner).copy()) for owner in (batch, batch.space, batch.space.sampler)]
    with Watch():
        batch.decode(4)
    for owner, state in before:
        assert all(getattr(owner, name) is value for name, value in state.items())


def test_a_replayed_step_allocates_nothing(checkpoint, hopper):
    batch = sampling_batch(hycore.load(checkpoint, hopper))
    step, allocations = graphs.Graphed(), []
    for _ in range(6):
        batch.space.sampler.refresh(batch.generator)
        step(lambda: batch.decode(4), batch.model.device)
        graphs.Download(batch.space.report).wait()
        allocations.append(torch.cuda.memory_stats()["allocation.all.allocated"])
    assert allocations[1] == allocations[-1]


def test_a_greedy_step_adds_three_launches_to_the_operators(checkpoint):
    batch, launched = make_batch(hycore.load(checkpoint, "cpu"), [Request(0, [1, 2], 9, 0)]), []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function.namespace != "hycore" and not function.is_view:
                launched.append(function.overloadpacket.__name__)
            return function(*args, **kwargs or {})

    batch.prefill(8192)
    with Watch(), patch.object(MoE, "_takes_cpu_path", return_value=False):
        batch.decode(4)
    assert launched == ["embedding", "argmax", "add_"]


def test_each_request_stops_at_its_own_end_token(oracle, editable):
    prompts = [random_ids(length) for length in LENGTHS]
    ends = [
        greedy(oracle, prompts[1], 3)[-1],
        greedy(oracle, prompts[3], 7)[-1],
        greedy(oracle, prompts[4], 1)[0],
    ]
    edit_config(editable, eos_token_id=ends)
    model = hycore.load(editable, "cpu")
    outputs = hycore.generate(model, prompts, 12)
    assert tokens_of(outputs) == [greedy(oracle, prompt, 12, eos_token_id=ends) for prompt in prompts]
    assert outputs[1].finish_reason == outputs[3].finish_reason == outputs[4].finish_reason == "stop"
    assert {len(x) for x in tokens_of(hycore.generate(model, prompts, 12, stop_token_ids=[]))} == {12}


def test_a_seed_makes_sampling_repeatable(checkpoint, device):
    model = hycore.load(checkpoint, device)
    first, again, other, unseeded, unseeded_again = (
        tokens_of(hycore.generate(model, [[1, 2]] * 2, 8, 1.0, seed=seed)) for seed in (5, 5, 6, None, None)
    )
    assert first == again != other
    assert first[0] != first[1]
    assert unseeded != unseeded_again


def add_tokenizer(folder, template=None):
    """One token for each byte, so that most characters outside ASCII span several."""
    symbols = sorted(pre_tokenizers.ByteLevel.alphabet()) + [f"w{i}" for i in range(64)]
    bytewise = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(symbols)}, []))
    bytewise.pre_tokenizer, bytewise.decoder = (
        pre_tokenizers.ByteLevel(add_prefix_space=False),
        decoders.ByteLevel(),
    )
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=bytewise, chat_template=template)
    tokenizer.save_pretrained(folder)
    return tokenizer


TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}{{ '>' * add_generation_prompt }}"


def test_text_and_chats_go_through_the_tokenizer_and_are_streamed(editable, device):
    tokenizer, text, pieces = add_tokenizer(editable, TEMPLATE), "<user>Hi>", [[], [], []]
    model, prompts = (
        hycore.load(editable, device),
        [text, [{"role": "user", "content": "Hi"}], tokenizer.encode(text)],
    )
    first, *others = (hycore.generate(model, [prompt], 20)[0] for prompt in prompts)
    assert others == [first, first]
    assert first.text == tokenizer.decode(first.token_ids)
    outputs = hycore.generate(
        model, prompts, 20, 1.0, 2, seed=0, on_text=lambda i, piece: pieces[i].append(piece)
    )
    assert ["".join(x) for x in pieces] == [output.text for output in outputs]
    assert min(map(len, pieces)) > 1


def test_a_stream_never_splits_a_character(tmp_path):
    tokenizer = add_tokenizer(tmp_path)
    stream, ids = TextStream(tokenizer), tokenizer.encode("a 混元 🙂!")
    pieces = [stream.next_piece(ids[:n], n == len(ids)) for n in range(1, len(ids) + 1)]
    assert [piece for piece in pieces if piece] == list("a 混元 🙂!")


@pytest.mark.parametrize("raw", [False, True])
def test_the_command_streams_the_answer_and_reports_acceptance(editable, raw, device):
    add_tokenizer(editable, TEMPLATE)
    edit_config(editable, "generation_config.json", do_sample=True, temperature=0.5)
    options = ["--device", device.type, "--max-new-tokens", "9", "--seed", "4", "--draft-tokens", "2"]
    result = CliRunner().invoke(app, ["generate", str(editable), "Hi", *options] + ["--raw"] * raw)
    (output,) = hycore.generate(
        hycore.load(editable, device), ["Hi" if raw else "<user>Hi>"], 9, 0.5, 2, seed=4
    )
    assert result.stdout_bytes.decode() == f"{output.text}\n"
    assert (
        f"draft 1: {output.drafts_accepted[0]} of {output.drafts_checked[0]} accepted; draft 2"
        in result.stderr
    )


def test_generation_ends_with_the_context(device):
    model = hycore.from_config(small_config(max_position_embeddings=32), device)
    outputs = hycore.generate(model, [random_ids(32), random_ids(29)], max_new_tokens=10**9)
    assert [(len(x.token_ids), x.finish_reason) for x in outputs] == [(1, "length"), (4, "length")]


def test_a_small_cache_takes_prompts_in_turn_and_limits_their_length(oracle, checkpoint, device, monkeypatch):
    model, prompts, sizes = hycore.load(checkpoint, device), [random_ids(n) for n in (*LENGTHS, 60)], []
    new_cache = model.new_cache
    monkeypatch.setattr(
        model, "new_cache", lambda pages, *args: sizes.append(pages) or new_cache(pages, *args)
    )
    outputs = hycore.generate(model, prompts, 12, cache_tokens=64)
    assert sizes == [3, 4, 4, 4]
    assert [len(x) for x in tokens_of(outputs)] == [12] * 5 + [4]
    assert_greedy(model, oracle, prompts, outputs)


def test_nothing_to_generate(device):
    model = hycore.from_config(small_config(), device)
    assert hycore.generate(model, []) == []
    assert hycore.generate(model, [[1]], max_new_tokens=0)[0].token_ids == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"temperature": -1}, "temperature"),
        ({"temperature": float("nan")}, "temperature"),
        ({"top_k": 0.5}, "top_k"),
        ({"top_p": 90}, "top_p"),
        ({"min_p": 2}, "min_p"),
        ({"repetition_penalty": 0}, "repetition_penalty"),
        ({"frequency_penalty": "1"}, "frequency_penalty"),
        ({"presence_penalty": float("inf")}, "presence_penalty"),
        ({"presence_penalty": True}, "presence_penalty"),
        ({"seed": -1}, "seed"),
        ({"draft_tokens": 5}, "draft_tokens must be an integer from 0 to 4"),
        ({"draft_tokens": 2}, "draft_tokens needs an MTP head"),
        ({"max_new_tokens": -1}, "max_new_tokens"),
        ({"prefill_chunk": 0}, "prefill_chunk"),
        ({"stop_token_ids": [320]}, "stop_token_ids"),
        ({"stop_token_ids": 2}, "stop_token_ids"),
        ({"fp8_query": True}, "fp8_query needs fp8_cache"),
        ({"on_text": print}, "on_text needs a tokenizer"),
        ({"prompts": "text"}, "prompts must be a list"),
        ({"prompts": [{"role": "user", "content": "Hi"}]}, "prompts must be a list"),
        ({"prompts": ["text"]}, r"prompts\[0\] .* without a tokenizer"),
        ({"prompts": [1, 2]}, r"prompts\[0\] must be one flat sequence"),
        ({"prompts": [[1], []]}, r"prompts\[1\] is empty"),
        ({"prompts": [[1], [320]]}, r"prompts\[1\] holds the id 320"),
        ({"prompts": [[1] * 513]}, "context is 512"),
        ({"prompts": [[1] * 70], "cache_tokens": 64}, "70 tokens, but a cache of 64 tokens takes at most 63"),
    ],
)
def test_bad_requests_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        hycore.generate(hycore.from_config(small_config(), "cpu"), **{"prompts": [[1]]} | arguments)
