"""Where the tokens of one forward pass stand in their requests and in the cache."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

PAGE_SIZE = 16


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


class Span(NamedTuple):
    """One request's share of a step: its positions `start` to `stop`. Earlier ones are in the cache."""

    pages: Sequence[int]
    start: int
    stop: int


class Step(NamedTuple):
    """T tokens of R requests, one request after the other."""

    positions: Tensor
    """[T]"""
    slots: Tensor
    """[T]: where each token's K and V go, as `page * PAGE_SIZE + offset`."""
    page_table: Tensor
    """[R, pages]: each request's pages in order, padded with -1."""
    seq_lens: Tensor
    """[R]: each request's length, with this step's tokens."""
    query_offsets: Tensor
    """[R + 1]: request `r` owns tokens `query_offsets[r]` to `query_offsets[r + 1]`."""
    max_query_len: int
    """The most tokens that one request has in this step."""
    spans: Sequence[Span] = ()
    """The same facts on the host. Only prefill needs them, so a decode step can be made on the GPU."""

    @classmethod
    def from_spans(cls, spans: Sequence[Span], device: torch.device) -> "Step":
        def tensor(values: list[int] | list[list[int]]) -> Tensor:
            return torch.tensor(values, dtype=torch.int64, device=device)

        tokens = [(span.pages, position) for span in spans for position in range(span.start, span.stop)]
        query_lens = [span.stop - span.start for span in spans]
        used_pages = [list(span.pages[: pages_for(span.stop)]) for span in spans]
        width = max(map(len, used_pages))
        return cls(
            positions=tensor([position for _, position in tokens]),
            slots=tensor([pages[i // PAGE_SIZE] * PAGE_SIZE + i % PAGE_SIZE for pages, i in tokens]),
            page_table=tensor([pages + [-1] * (width - len(pages)) for pages in used_pages]),
            seq_lens=tensor([span.stop for span in spans]),
            query_offsets=tensor([0, *accumulate(query_lens)]),
            max_query_len=max(query_lens),
            spans=spans,
        )
