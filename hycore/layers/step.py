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
    """The same facts on the host. Only `prefill_attention` needs them, so decoding can stay on the GPU."""

    @classmethod
    def from_spans(cls, spans: Sequence[Span], device: torch.device) -> "Step":
        def tensor(values: list[int] | list[list[int]]) -> Tensor:
            return torch.tensor(values, dtype=torch.int64, device=device)

        counts = [span.stop - span.start for span in spans]
        used_pages = [list(span.pages[: pages_for(span.stop)]) for span in spans]
        width = max(map(len, used_pages))
        page_table = tensor([pages + [-1] * (width - len(pages)) for pages in used_pages])
        lengths = tensor([span.stop for span in spans])
        offsets = tensor([0, *accumulate(counts)])
        positions, slots = last_tokens(page_table, lengths, offsets, sum(counts))
        return cls(positions, slots, page_table, lengths, offsets, max(counts), spans)


def last_tokens(page_table: Tensor, lengths: Tensor, offsets: Tensor, total: int) -> tuple[Tensor, Tensor]:
    """The positions and slots of each request's last tokens. `offsets` counts them, up to `total`."""
    requests = torch.repeat_interleave(offsets.diff(), output_size=total)
    positions = torch.arange(total, device=offsets.device) + (lengths - offsets[1:])[requests]
    return positions, page_table[requests, positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE
