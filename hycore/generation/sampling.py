"""Chooses tokens from logits, and verifies drafts. Nothing here waits for the GPU."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from hycore.generation.penalties import Penalties
from hycore.parallel.padding import checked_size

COLDEST = 1e-6  # any lower temperature is greedy
HOTTEST = 1e30  # keeps its products within FP32
MAX_PENALTY = 1e3


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    penalties: Penalties = field(default_factory=Penalties)

    def __post_init__(self) -> None:
        checked_size("top_k", self.top_k, least=0)
        for name, value, least, most in (
            ("temperature", self.temperature, 0, HOTTEST),
            ("top_p", self.top_p, 0, 1),
            ("min_p", self.min_p, 0, 1),
            ("repetition_penalty", self.penalties.repetition, 1 / MAX_PENALTY, MAX_PENALTY),
            ("frequency_penalty", self.penalties.frequency, -MAX_PENALTY, MAX_PENALTY),
            ("presence_penalty", self.penalties.presence, -MAX_PENALTY, MAX_PENALTY),
        ):
            if isinstance(value, bool) or not isinstance(value, int | float) or not least <= value <= most:
                raise ValueError(f"{name} must be a number from {least:g} to {most:g}, got {value!r}")

    @property
    def greedy(self) -> bool:
        return self.temperature < COLDEST or self.top_k == 1 or self.top_p == 0

    def candidates(self, logits: Tensor) -> tuple[Tensor, Tensor | None]:
        """The logits that top-k leaves, with -inf where top-p or min-p then cuts; and their ids, or None."""
        if 0 < self.top_k < logits.shape[-1]:
            best, ids = logits.topk(self.top_k)
        elif self.top_p < 1:
            best, ids = logits.sort(descending=True, stable=True)
        else:
            best, ids = logits, None
        if self.top_p < 1:
            shares = (best / self.temperature).softmax(-1)
            best.masked_fill_(shares.cumsum(-1) - shares >= self.top_p, -math.inf)
        if self.min_p:
            least = best.amax(-1, keepdim=True) + self.temperature * math.log(self.min_p)
            best = best.masked_fill(best < least, -math.inf)
        return best, ids

    def probabilities(self, logits: Tensor) -> Tensor:
        """The temperature applies first, then top-k, top-p and min-p."""
        best, ids = self.candidates(logits)
        shares = (best / self.temperature).softmax(-1)
        return shares if ids is None else torch.zeros_like(logits).scatter_(-1, ids, shares)


class Sampler:
    """Greedy decoding for a batch of R requests, with k drafts each. Writing to `out` saves a launch."""

    def refresh(self, generator: torch.Generator) -> None:
        """Prepare a step. Unlike the other methods, this one is not captured in a graph."""

    def choose(self, logits: Tensor, requests: slice, out: Tensor) -> None:
        """The next token of each of these requests, where there is no draft to verify."""
        torch.argmax(logits, -1, out=out)

    def draft(self, logits: Tensor, position: int, out: Tensor) -> None:
        """Each request's draft for one of the k positions."""
        torch.argmax(logits, -1, out=out)

    def verify(self, logits: Tensor, drafts: Tensor) -> tuple[Tensor, Tensor]:
        """From the trunk's logits [R, k + 1, vocab]: the new tokens [R, k + 1], and how many drafts [R] hold.

        A request's tokens are its accepted drafts, then one from the trunk. The rest mean nothing.
        """
        tokens = logits.argmax(-1)
        return tokens, _leading(tokens[:, :-1] == drafts)


class RandomSampler(Sampler):
    """Samples, and verifies by rejection sampling, under which tokens keep the trunk's distribution.

    A step's random numbers are drawn before it, so that a captured step holds no generator.
    """

    def __init__(
        self, sampling: Sampling, requests: int, drafts: int, vocab_size: int, device: torch.device
    ) -> None:
        self.sampling = sampling
        with device:
            self.noise = torch.empty(requests, drafts + 1, vocab_size, dtype=torch.float32)
            self.thresholds = torch.empty(requests, drafts, dtype=torch.float32)
            # What each draft was drawn from. The last position has no draft, and stays zero.
            self.proposals = torch.zeros(requests, drafts and drafts + 1, vocab_size, dtype=torch.float32)

    def refresh(self, generator: torch.Generator) -> None:
        self.noise.exponential_(generator=generator).clamp_(min=1e-20)
        if self.thresholds.numel():
            self.thresholds.uniform_(generator=generator)

    def choose(self, logits: Tensor, requests: slice, out: Tensor) -> None:
        """The race of `_draw`, in logarithms and among the candidates alone, where it needs no softmax."""
        best, ids = self.sampling.candidates(logits)
        clocks = self.noise[requests, -1, : best.shape[1]]
        scores = torch.sub(best, clocks.log(), alpha=self.sampling.temperature)
        if ids is None:
            torch.argmax(scores, -1, out=out)
        else:
            torch.gather(ids, 1, scores.argmax(-1, keepdim=True), out=out[:, None])

    def draft(self, logits: Tensor, position: int, out: Tensor) -> None:
        self.proposals[:, position] = self.sampling.probabilities(logits)
        out.copy_(_draw(self.proposals[:, position], self.noise[:, position]))

    def verify(self, logits: Tensor, drafts: Tensor) -> tuple[Tensor, Tensor]:
        wanted = self.sampling.probabilities(logits)
        tokens = torch.cat([drafts, drafts.new_zeros(len(drafts), 1)], 1)
        p, q = (x.gather(2, tokens[..., None])[:, :-1, 0] for x in (wanted, self.proposals))
        accepted = _leading(self.thresholds * q < p)
        at = torch.arange(len(logits), device=logits.device), accepted
        shortfall = (wanted[at] - self.proposals[at]).clamp_(min=0)
        # Only rounding rejects a draft whose distribution is nowhere below the trunk's.
        shortfall = torch.where(shortfall.any(-1, keepdim=True), shortfall, wanted[at])
        return tokens.scatter_(1, accepted[:, None], _draw(shortfall, self.noise[:, -1])[:, None]), accepted


def _draw(weights: Tensor, noise: Tensor) -> Tensor:
    """The winner of a race of exponential clocks is a sample in proportion to their rates."""
    return (weights / noise).argmax(-1)


def _leading(flags: Tensor) -> Tensor:
    """How many of each row's flags are set before the first that is not."""
    return flags.cumprod(1).sum(1)
