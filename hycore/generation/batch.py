"""Requests that share a paged cache and advance together. Their state is in a `Workspace`."""

from array import array
from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from hycore.generation.graphs import Download
from hycore.generation.requests import Request
from hycore.generation.workspace import Workspace
from hycore.layers import Span, Step
from hycore.layers.step import PAGE_SIZE, pages_for
from hycore.models import Model
from hycore.models.layer import Hidden
from hycore.ops.library import runs_kernels
from hycore.ops.paged_attention import KERNEL_HEAD_DIMS

# On a GPU the reference attention pays for its table's whole width, so that grows from here by doubling,
# with a graph for each width. The kernel pays only for the lengths, and gets the whole table at once.
FEWEST_PAGES = 16

Chunk = dict[int, tuple[int, int]]
"""A start and a stop for each prompt that has tokens in one forward pass."""


class Batch:
    """R requests with k drafts each. A step feeds each one's last token and its drafts to the trunk.

    Rejected drafts are never erased from the caches: they lie past the request's length, where the next step
    overwrites them. Only the host knows when a request has ended. Its row goes on in its own pages, up to its
    last position, and what it reports is ignored.

    Only the last stage of a pipeline samples. After each step, all ranks take the state of the last one.
    """

    def __init__(
        self, model: Model, requests: Sequence[Request], space: Workspace, generator: torch.Generator
    ) -> None:
        self.model, self.requests, self.space, self.generator = model, requests, space, generator
        self.drafts = space.shape.drafts
        bounds = [0, *accumulate(request.pages for request in requests)]
        self.pages = [range(*pair) for pair in pairwise(bounds)]
        table = [[*pages] + [-1] * (space.shape.width - len(pages)) for pages in self.pages]
        space.page_table.copy_(self._tensor(table))
        space.cursor.copy_(self._cursor([len(request.prompt) - 1 for request in requests]))
        space.limit.copy_(self._cursor([request.capacity - 1 for request in requests]))
        if space.history is not None:
            space.history.start([request.prompt for request in requests])

    @torch.inference_mode()
    def run(self, prefill_chunk: int, cuda_graphs: bool) -> Iterator[list[list[int]]]:
        """Each step's report, until the caller has seen every request end.

        On a GPU the next step is queued before a report is awaited, so the host never holds it up.
        """
        space, device = self.space, self.model.device
        self.prefill(prefill_chunk)
        queued, ahead = deque([self._publish()]), int(device.type == "cuda")
        longest = max(len(request.prompt) for request in self.requests)
        kernel = runs_kernels(device) and self.model.config.head_dim in KERNEL_HEAD_DIMS
        fewest = space.shape.width if kernel else FEWEST_PAGES
        steps = max(request.steps for request in self.requests)
        if cuda_graphs and steps:
            space.drop_stale_graphs(self.model)  # takes milliseconds, which the GPU spends on the prefill
        for _ in range(steps):
            if len(queued) > ahead:
                yield queued.popleft().wait()
            longest += self.drafts + 1  # as if every draft held: the true lengths are on the device
            needed = pages_for(longest + self.drafts)
            width = min(max(fewest, 1 << (needed - 1).bit_length()), space.shape.width)
            space.sampler.refresh(self.generator)
            if cuda_graphs:
                space.graphs[width](partial(self.decode, width), device)
            else:
                self.decode(width)
            queued.append(self._publish())
        yield from (download.wait() for download in queued)

    def prefill(self, chunk_size: int) -> None:
        """Cache the prompts, `chunk_size` tokens at a time. Then choose the first tokens and their drafts."""
        model, space, drafted = self.model, self.space, []
        space.sampler.refresh(self.generator)
        for chunk in _chunks([len(request.prompt) for request in self.requests], chunk_size):
            spans = [Span(self.pages[row], *bounds) for row, bounds in chunk.items()]
            step = Step.from_spans(spans, model.device)
            hidden = model(self._prompt_tokens(chunk, shift=0), step, space.cache, ends=not self.drafts)
            if hidden is None:
                continue
            ended = sum(stop == len(self.requests[row].prompt) for row, (_, stop) in chunk.items())
            requests = slice(min(chunk), min(chunk) + ended)
            last = step.query_offsets[1 : ended + 1] - 1 if self.drafts else slice(ended)
            if ended:
                logits = self._logits(hidden.normed[last], requests=requests)
                space.sampler.choose(logits, requests, space.tokens[requests, 0])
            if self.drafts:
                following = self._prompt_tokens(chunk, shift=1)
                following[last] = space.tokens[requests, 0]
                drafted.append(model.draft_forward(following, hidden, step, space.draft_cache).rows(last))
        if drafted:
            self._report(space.tokens, torch.zeros_like(space.cursor[0]))
        self._advance(1)
        if drafted:
            self._draft(Hidden(*map(torch.cat, zip(*drafted, strict=True))), space.shape.width)

    def decode(self, width: int) -> None:
        """One step, which sees `width` pages of each request. It only changes the workspace, in place."""
        model, space, count = self.model, self.space, self.drafts + 1
        step = self._step(0, count, width)
        if (hidden := model(space.tokens.flatten(), step, space.cache)) is None:
            return
        logits = self._logits(hidden.normed, self.drafts)
        if not self.drafts:
            space.sampler.choose(logits, slice(None), space.tokens[:, 0])
            self._advance(1)
            return
        tokens, accepted = space.sampler.verify(logits.unflatten(0, (-1, count)), space.tokens[:, 1:])
        torch.gather(tokens, 1, accepted[:, None], out=space.tokens[:, :1])
        self._report(tokens, accepted)
        self._advance(accepted + 1)
        drafted = model.draft_forward(tokens.flatten(), hidden, step, space.draft_cache)
        self._draft(drafted.rows(step.query_offsets[:-1] + accepted), width)

    def _step(self, skipped: int, count: int, width: int) -> Step:
        """`count` tokens of each request, from `skipped` past its last. Those past its limit get no slot."""
        space = self.space
        positions, slots, lengths = space.cursor
        if self.drafts:  # otherwise the cursor is the step, and costs no launch
            wanted = space.cursor[..., None] + space.offsets[skipped : skipped + count]
            last = space.limit[0, :, None]
            positions, lengths = wanted[0].minimum(last).flatten(), wanted[2, :, -1].contiguous()
            slots = wanted[1].masked_fill_(wanted[0] > last, -1).flatten()
        return Step(positions, slots, space.page_table[:, :width], lengths, space.query_offsets[count], count)

    def _logits(self, hidden: Tensor, drafts: int = 0, requests: slice = slice(None)) -> Tensor:
        """With the penalties. The last state of each of these requests follows its first `drafts` drafts."""
        logits, history = self.model.unembed(hidden, for_sampling=True), self.space.history
        if history is None:
            return logits
        return history.penalize(logits, requests, self.space.tokens[requests, 1 : 1 + drafts])

    def _advance(self, tokens: Tensor | int) -> None:
        """Move past the tokens in the report."""
        if self.space.history is not None:
            self.space.history.record(self.space.report)
        self.space.cursor.add_(tokens)
        if not self.space.shape.ends_together:
            self.space.cursor.clamp_(max=self.space.limit)

    def _report(self, tokens: Tensor, accepted: Tensor) -> None:
        self.space.report.copy_(tokens).masked_fill_(self.space.offsets > accepted[:, None], -1)

    def _publish(self) -> Download:
        # Outside the graph, since NCCL's timeout does not cover the collectives that are captured.
        self.model.ranks.world.broadcast(self.space.state, -1)
        return Download(self.space.report)

    def _draft(self, hidden: Hidden, width: int) -> None:
        """Draft from the head's state at each request's last cached position, feeding it its own output."""
        for position, token in enumerate(self.space.tokens[:, 1:].unbind(1)):
            self.space.sampler.draft(self._logits(hidden.normed, position), position, token)
            if position + 1 < self.drafts:
                step = self._step(position, 1, width)
                hidden = self.model.draft_forward(token, hidden, step, self.space.draft_cache)

    def _prompt_tokens(self, chunk: Chunk, shift: int) -> Tensor:
        """A chunk's tokens, or those that follow them. After a prompt's end there is none yet: 0."""
        tokens = array("q")  # which becomes a tensor much faster than a list
        for row, (start, stop) in chunk.items():
            tokens.fromlist([*self.requests[row].prompt[start + shift : stop + shift], 0][: stop - start])
        return torch.frombuffer(tokens, dtype=torch.int64).to(self.model.device)

    def _cursor(self, positions: list[int]) -> Tensor:
        """A request's pages are consecutive, and so are its slots."""
        slots = [pages.start * PAGE_SIZE + at for pages, at in zip(self.pages, positions, strict=True)]
        return self._tensor([positions, slots, [at + 1 for at in positions]])

    def _tensor(self, values: list[int] | list[list[int]]) -> Tensor:
        return torch.tensor(values, dtype=torch.int64, device=self.model.device)


def _chunks(lengths: Sequence[int], size: int) -> Iterator[Chunk]:
    """Cuts the prompts, laid end to end, into pieces of `size` tokens."""
    ends = list(accumulate(lengths))
    for begin in range(0, ends[-1], size):
        yield {
            row: (max(0, begin - (end - length)), min(length, begin + size - (end - length)))
            for row, (length, end) in enumerate(zip(lengths, ends, strict=True))
            if begin < end and end - length < begin + size
        }
