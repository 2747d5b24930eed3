"""From prompts to their continuations."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from hycore.generation.batch import Batch
from hycore.models.decoder import Model, TokenIds


@dataclass(frozen=True)
class Output:
    token_ids: list[int]
    """The new tokens, with the end token if one came."""
    text: str | None
    """Their text without special tokens, or None if the model has no tokenizer."""
    finish_reason: Literal["stop", "length"]
    """An end token came, or `max_new_tokens` or the model's context ran out."""


def generate(
    model: Model,
    prompts: Sequence[str | TokenIds],
    max_new_tokens: int = 64,
    temperature: float = 0.0,
    draft_tokens: int = 0,
) -> list[Output]:
    """Continue a batch of prompts greedily. Each is a string or a sequence of token ids, of any length."""
    if temperature != 0:
        raise ValueError(f"temperature must be 0, as sampling is not supported, got {temperature}")
    if draft_tokens != 0:
        raise ValueError(f"draft_tokens must be 0, as speculation is not supported, got {draft_tokens}")
    if not isinstance(max_new_tokens, int) or max_new_tokens < 0:
        raise ValueError(f"max_new_tokens must be an integer from 0 up, got {max_new_tokens!r}")
    if isinstance(prompts, str):
        raise ValueError("prompts must be a list of prompts, got one string: put it in a list")
    encoded = [_encode(model, prompt, f"prompts[{i}]") for i, prompt in enumerate(prompts)]

    batch = Batch(model, encoded, max_new_tokens)
    running = batch.requests
    while running := [request for request in running if len(request.tokens) <= request.capacity]:
        for request, token in zip(running, batch.advance(running).argmax(-1).tolist(), strict=True):
            request.tokens.append(token)
        running = [request for request in running if request.tokens[-1] not in model.config.eos_token_ids]
    return [
        _output(model, r.tokens[len(prompt) :]) for r, prompt in zip(batch.requests, encoded, strict=True)
    ]


def _encode(model: Model, prompt: str | TokenIds, name: str) -> list[int]:
    if not isinstance(prompt, str):
        return model.checked_ids(prompt, name)
    if model.tokenizer is None:
        raise ValueError(f"{name} is a string, but the model came without a tokenizer: pass token ids")
    return model.checked_ids(model.tokenizer.encode(prompt), name)


def _output(model: Model, token_ids: list[int]) -> Output:
    tokenizer = model.tokenizer
    text = None if tokenizer is None else str(tokenizer.decode(token_ids, skip_special_tokens=True))
    stopped = bool(token_ids) and token_ids[-1] in model.config.eos_token_ids
    return Output(token_ids, text, "stop" if stopped else "length")
