"""From prompts to their continuations."""

import secrets
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import torch

from hycore.checkpoint import load_draft
from hycore.generation.batch import Batch
from hycore.generation.penalties import Penalties
from hycore.generation.requests import Request, admit, affordable_tokens
from hycore.generation.sampling import Sampling
from hycore.generation.text import Prompt, TextStream, decode, encode
from hycore.generation.workspace import Shape, workspace
from hycore.layers import CacheFormat
from hycore.models import Model
from hycore.ops.library import runs_kernels
from hycore.parallel import RankError
from hycore.parallel.padding import checked_size

MAX_DRAFTS = 4


@dataclass(frozen=True)
class Output:
    token_ids: list[int]
    """The new tokens, with the stop token if one came."""
    text: str | None
    """Their text without special tokens, or None if the model has no tokenizer."""
    finish_reason: Literal["stop", "length"]
    """A stop token came, or `max_new_tokens`, the context or the cache ran out."""
    drafts_checked: list[int]
    """For each draft position, how often its draft was judged: all the earlier ones of that step had held."""
    drafts_accepted: list[int]

    @property
    def acceptance(self) -> list[float | None]:
        """For each draft position, the share of the judged drafts that held, or None if there were none."""
        pairs = zip(self.drafts_accepted, self.drafts_checked, strict=True)
        return [accepted / checked if checked else None for accepted, checked in pairs]


def generate(
    model: Model,
    prompts: Sequence[Prompt],
    max_new_tokens: int = 64,
    temperature: float | None = 0.0,
    draft_tokens: int = 0,
    *,
    top_k: int | None = None,
    top_p: float | None = None,
    min_p: float | None = None,
    repetition_penalty: float | None = None,
    frequency_penalty: float | None = None,
    presence_penalty: float | None = None,
    seed: int | None = None,
    stop_token_ids: Collection[int] | None = None,
    ignore_unsupported: bool = False,
    on_text: Callable[[int, str], object] | None = None,
    fp8_cache: bool = False,
    fp8_query: bool = False,
    cache_tokens: int | None = None,
    prefill_chunk: int = 8192,
    cuda_graphs: bool = True,
) -> list[Output]:
    """Continue a batch of prompts. Each is a string, a list of chat messages or a sequence of token ids.

    Args:
        temperature, top_k, top_p, min_p, stop_token_ids: None follows the checkpoint's generation config.
            A temperature of 0 is greedy, and a `top_k` of 0 sets no limit.
        repetition_penalty: as in transformers, on the prompt and the output. None follows the checkpoint.
        frequency_penalty, presence_penalty: as in vLLM, on the output alone. None follows the checkpoint.
        ignore_unsupported: go on though the generation config asks for something else, such as beam search.
        draft_tokens: how many tokens the MTP head drafts in each step, up to 4. It is loaded if need be.
        seed: makes sampling repeatable, for the same arguments on the same kind of device.
        on_text: is called with a prompt's index and each new piece of its text.
        fp8_cache, fp8_query: keep keys and values in FP8, and round the queries to it too.
        cache_tokens: the most tokens to cache at once; by default what the free memory allows. Prompts that
            do not fit together run one batch after another.
        prefill_chunk: the most prompt tokens in one forward pass.
        cuda_graphs: replay decode steps from a graph, where the kernels run.

    With a parallel model every rank makes the same call, and gets the same outputs.
    """
    ranks, defaults = model.ranks, model.defaults
    with ranks.together():
        sampling = Sampling(
            defaults.temperature if temperature is None else temperature,
            defaults.top_k if top_k is None else top_k,
            defaults.top_p if top_p is None else top_p,
            defaults.min_p if min_p is None else min_p,
            Penalties(
                defaults.repetition_penalty if repetition_penalty is None else repetition_penalty,
                defaults.frequency_penalty if frequency_penalty is None else frequency_penalty,
                defaults.presence_penalty if presence_penalty is None else presence_penalty,
            ),
        )
        if not ignore_unsupported:
            defaults.check_supported(sampling.greedy)
        cache_format = CacheFormat(fp8_cache, fp8_query)
        seed = secrets.randbits(63) if seed is None else seed
        checked_size("seed", seed, 0, 2**64 - 1)
        checked_size("max_new_tokens", max_new_tokens, 0)
        checked_size("draft_tokens", draft_tokens, 0, MAX_DRAFTS)
        checked_size("prefill_chunk", prefill_chunk, 1)
        if cache_tokens is not None:
            checked_size("cache_tokens", cache_tokens, 0)
        stops = _stop_tokens(model, stop_token_ids)
        if on_text is not None and model.tokenizer is None:
            raise ValueError("on_text needs a tokenizer, but the model came without one")
        encoded = encode(model, prompts)
    ranks.require_same(
        "the prompts and options of generate",
        (encoded, max_new_tokens, sampling, draft_tokens, stops, cache_format, prefill_chunk, cuda_graphs),
    )
    if draft_tokens and not model.has_draft():
        try:
            load_draft(model)
        except (ValueError, RankError) as error:
            raise ValueError(f"draft_tokens needs an MTP head, but {error}") from None
    if cache_tokens is None:
        cache_tokens = affordable_tokens(model, cache_format, draft_tokens)
    seed, cache_tokens = ranks.exchange(seed)[0], min(ranks.exchange(cache_tokens))

    batches = admit(encoded, max_new_tokens, draft_tokens, model.config.max_positions, cache_tokens)
    generator = torch.Generator(model.device).manual_seed(seed)
    streams = [TextStream(model.tokenizer) for _ in encoded] if model.tokenizer is not None else []

    graphed = cuda_graphs and runs_kernels(model.device) and ranks.capturable
    # NCCL cannot shut down while a graph holds its collectives, so only a single rank keeps any.
    reuse = graphed and ranks.world.handle is None

    def run(requests: list[Request]) -> None:
        with workspace(model, Shape.of(requests, sampling, cache_format), cache_tokens, reuse) as space:
            reports = Batch(model, requests, space, generator).run(prefill_chunk, graphed)
            for request in _follow(reports, requests, stops):
                if on_text and (
                    piece := streams[request.index].next_piece(request.new_tokens, request.ended)
                ):
                    on_text(request.index, piece)

    for requests in batches if max_new_tokens else ():
        run(requests)
    return [_output(model, request) for requests in batches for request in requests]


def _follow(
    reports: Iterator[list[list[int]]], requests: list[Request], stops: frozenset[int]
) -> Iterator[Request]:
    """Record the reports until all requests have ended. Yields each that grew."""
    while not all(request.ended for request in requests):
        for request, padded in zip(requests, next(reports), strict=True):
            if not request.ended:
                request.record([token for token in padded if token >= 0], stops)
                yield request


def _stop_tokens(model: Model, given: Collection[int] | None) -> frozenset[int]:
    vocabulary = range(model.config.vocab_size)
    if given is None:  # a config that was cut down may name a token that can never come
        return frozenset(token for token in model.defaults.stop_token_ids if token in vocabulary)
    if not isinstance(given, Collection) or not all(isinstance(x, int) and x in vocabulary for x in given):
        raise ValueError(f"stop_token_ids must be a list of ids below {len(vocabulary)}, got {given!r}")
    return frozenset(given)


def _output(model: Model, request: Request) -> Output:
    token_ids = request.new_tokens
    text = None if model.tokenizer is None else decode(model.tokenizer, token_ids)
    reason: Literal["stop", "length"] = "stop" if request.stopped else "length"
    return Output(token_ids, text, reason, request.drafts_checked, request.drafts_accepted)
