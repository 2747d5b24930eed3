"""Lowers the logits of tokens that a request already has. Nothing in a step waits for the GPU."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

IN_PROMPT, GENERATED = 1, 2


class Penalties(NamedTuple):
    repetition: float = 1.0
    """Divides the positive logit of a token in the prompt or the output, and multiplies a negative one."""
    frequency: float = 0.0
    """Is then subtracted for each time that a token is in the output."""
    presence: float = 0.0
    """Is subtracted once if it is there at all."""


class History:
    """For each of R requests and each token: `IN_PROMPT` if it is there, plus `GENERATED` for each time."""

    def __init__(self, penalties: Penalties, requests: int, vocab_size: int, device: torch.device) -> None:
        self.penalties = penalties
        self.marks = torch.empty(requests, vocab_size, dtype=torch.int32, device=device)

    def start(self, prompts: Sequence[list[int]]) -> None:
        places = [row * self.marks.shape[1] + token for row, ids in enumerate(prompts) for token in set(ids)]
        self.marks.zero_().view(-1).index_fill_(0, torch.tensor(places, device=self.marks.device), IN_PROMPT)

    def record(self, report: Tensor) -> None:
        """Add a step's new tokens [R, n], which are padded with -1."""
        self.marks.scatter_add_(1, report.clamp(min=0), (report >= 0).int() * GENERATED)

    def penalize(self, logits: Tensor, requests: slice, drafts: Tensor) -> Tensor:
        """`logits` [R n, vocab] has n positions of each request, and the last follows all `drafts` [R, m].

        Each position counts the drafts before it as output, since it matters only if they hold.
        """
        logits, marks = logits.unflatten(0, (len(drafts), -1)), self.marks[requests, None]
        n, m = logits.shape[1], drafts.shape[1]
        if m:
            before = marks.new_full((n, m), GENERATED).tril_(m - n).expand(len(drafts), n, m)
            marks = marks.repeat(1, n, 1).scatter_add_(2, drafts[:, None].expand_as(before), before)
        repetition, frequency, presence = self.penalties
        if repetition != 1:
            lowered = torch.where(logits < 0, logits * repetition, logits / repetition)
            logits = torch.where(marks > 0, lowered, logits)
        if frequency:
            logits = logits.sub(marks // GENERATED, alpha=frequency)
        if presence:
            logits = logits.sub((marks >= GENERATED).int(), alpha=presence)
        return logits.flatten(0, 1)
