"""Requests that share a paged cache, and advance together."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from hycore.layers.step import Span, Step, pages_for
from hycore.models import Model


@dataclass
class Request:
    tokens: list[int]
    """The prompt, then what has been generated."""
    capacity: int
    """The most tokens that the cache may hold for it."""
    pages: range
    cached: int = 0


class Batch:
    def __init__(self, model: Model, prompts: Sequence[list[int]], max_new_tokens: int) -> None:
        self.model = model
        self.requests: list[Request] = []
        pages = range(0)
        for prompt in prompts:
            # The last new token is never fed back, so it needs neither a slot nor a position.
            capacity = min(len(prompt) + max_new_tokens - 1, model.config.max_positions)
            pages = range(pages.stop, pages.stop + pages_for(capacity))
            self.requests.append(Request(list(prompt), capacity, pages))
        self.cache = model.new_cache(pages.stop)

    def advance(self, requests: Sequence[Request]) -> Tensor:
        """Feed these requests' uncached tokens to the model, and return each one's next logits [R, vocab]."""
        device = self.model.device
        step = Step.from_spans([Span(r.pages, r.cached, len(r.tokens)) for r in requests], device)
        token_ids = torch.tensor([token for r in requests for token in r.tokens[r.cached :]], device=device)
        hidden = self.model(token_ids, step, self.cache)
        for request in requests:
            request.cached = len(request.tokens)
        return self.model.unembed(hidden[step.query_offsets[1:] - 1])
