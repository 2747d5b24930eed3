"""Requests that share a paged cache and advance together. Their state lives on the model's device."""

from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from hycore.generation.graphs import Download, Graphed
from hycore.generation.requests import Request
from hycore.generation.sampling import Sampler
from hycore.layers import CacheFormat, Span, Step
from hycore.layers.step import PAGE_SIZE, pages_for
from hycore.models import Model
from hycore.models.layer import Hidden
from hycore.ops.library import runs_kernels
from hycore.ops.paged_attention import KERNEL_HEAD_DIMS

# On a GPU the reference attention pays for its table's whole width, so that grows from here by doubling,
# with a graph for each width. The kernel pays only for the lengths, and gets the whole table at once.
FEWEST_PAGES = 16


class Batch:
    """R requests with k drafts each. A step feeds each one's last token and its drafts to the trunk.

    A request that has ended stays in its row, and writes nothing. Rejected drafts are never erased from the
    caches: they lie past the request's length, where the next step overwrites them.
    """

    def __init__(
        self,
        model: Model,
        requests: Sequence[Request],
        sampler: Sampler,
        stop_token_ids: Collection[int],
        cache_format: CacheFormat,
    ) -> None:
        self.model, self.requests, self.sampler, self.drafts = model, requests, sampler, requests[0].drafts
        bounds = [0, *accumulate(request.pages for request in requests)]
        self.pages = [range(*pair) for pair in pairwise(bounds)]
        self.cache = model.new_cache(bounds[-1], cache_format)
        self.draft_cache = model.new_cache(bounds[-1], cache_format, model.draft) if self.drafts else []

        width = max(map(len, self.pages))
        self.page_table = self._tensor([[*pages] + [-1] * (width - len(pages)) for pages in self.pages])
        self.lengths = self._tensor([len(request.prompt) - 1 for request in requests])
        """[R]: the position of the last token. It reaches the capacity when the request ends."""
        self.capacities = self._tensor([request.capacity for request in requests])
        self.tokens = self._tensor([[0] * (self.drafts + 1)] * len(requests))
        """[R, k + 1]: the last token, then the drafts."""
        self.report = self._tensor([[-1] * (self.drafts + 2)] * len(requests))
        """[R, k + 2]: a step's new tokens, padded with -1, then how many drafts it accepted."""
        self.offsets = torch.arange(self.drafts + 1, device=model.device)
        self.rows = torch.arange(len(requests) + 1, device=model.device)
        self.is_stop = torch.zeros(model.config.vocab_size, dtype=torch.bool, device=model.device)
        self.is_stop[self._tensor(list(stop_token_ids))] = True

    def run(self, prefill_chunk: int, cuda_graphs: bool) -> Iterator[list[list[int]]]:
        """Each step's report, until the caller has seen every request end.

        On a GPU the next step is queued before a report is awaited, so the host never holds it up.
        """
        self.prefill(prefill_chunk)
        queued, ahead = deque([Download(self.report)]), int(self.report.is_cuda)
        longest = max(len(request.prompt) for request in self.requests)
        kernel = runs_kernels(self.model.device) and self.model.config.head_dim in KERNEL_HEAD_DIMS
        width, fewest = 0, self.page_table.shape[1] if kernel else FEWEST_PAGES
        for _ in range(max(request.capacity - len(request.prompt) for request in self.requests)):
            if len(queued) > ahead:
                yield queued.popleft().wait()
            longest += self.drafts + 1  # as if every draft held: the true lengths are on the device
            needed = min(pages_for(longest + self.drafts), self.page_table.shape[1])
            if needed > width:
                width = max(fewest, 1 << (needed - 1).bit_length())
                decode: Callable[[], None] = partial(self.decode, width)
                decode = Graphed(decode, self.model.device) if cuda_graphs else decode
            self.sampler.refresh()
            decode()
            queued.append(Download(self.report))
        yield from (download.wait() for download in queued)

    def prefill(self, chunk_size: int) -> None:
        """Cache the prompts, `chunk_size` tokens at a time. Then choose the first tokens and their drafts."""
        model, drafted = self.model, []
        self.sampler.refresh()
        for chunk in _chunks([len(request.prompt) for request in self.requests], chunk_size):
            step = Step.from_spans(
                [Span(self.pages[row], *bounds) for row, bounds in chunk.items()], model.device
            )
            # Each span's tokens, and one more. A prompt's end has no token after it yet.
            pieces = [
                [*self.requests[row].prompt, 0][start : stop + 1] for row, (start, stop) in chunk.items()
            ]
            hidden = model(
                self._tensor([token for piece in pieces for token in piece[:-1]]), step, self.cache
            )

            ended = sum(stop == len(self.requests[row].prompt) for row, (_, stop) in chunk.items())
            requests, last = slice(min(chunk), min(chunk) + ended), step.query_offsets[1 : ended + 1] - 1
            if ended:
                self.tokens[requests, 0] = self.sampler.first(model.unembed(hidden.normed[last]), requests)
            if self.drafts:
                following = self._tensor([token for piece in pieces for token in piece[1:]])
                following[last] = self.tokens[requests, 0]
                drafted.append(model.draft_forward(following, hidden, step, self.draft_cache).rows(last))
        self._commit(self.tokens[:, :1].clone(), torch.zeros_like(self.lengths))
        if self.drafts:
            self._draft(Hidden(*map(torch.cat, zip(*drafted, strict=True))), self.page_table.shape[1])

    def decode(self, width: int) -> None:
        """One step, which sees `width` pages of each request. It only changes tensors in place."""
        model, count = self.model, self.drafts + 1
        step = self._step(self.lengths, count, width)
        hidden = model(self.tokens.flatten(), step, self.cache)
        logits = model.unembed(hidden.normed).unflatten(0, (-1, count))
        tokens, accepted = self.sampler.verify(logits, self.tokens[:, 1:])
        self._commit(tokens, accepted)
        if self.drafts:
            drafted = model.draft_forward(tokens.flatten(), hidden, step, self.draft_cache)
            self._draft(drafted.rows(step.query_offsets[:-1] + accepted), width)

    def _step(self, first: Tensor, count: int, width: int) -> Step:
        """`count` tokens of each request from position `first`. Those past its capacity get no slot."""
        wanted = first[:, None] + self.offsets[:count]
        positions = wanted.minimum(self.capacities[:, None] - 1)
        slots = self.page_table.gather(1, positions // PAGE_SIZE) * PAGE_SIZE + positions % PAGE_SIZE
        slots = slots.masked_fill(wanted > positions, -1)
        table = self.page_table[:, :width]
        return Step(positions.flatten(), slots.flatten(), table, first + count, self.rows * count, count)

    def _commit(self, tokens: Tensor, accepted: Tensor) -> None:
        """Keep the accepted drafts and the token after them, up to a stop token or the capacity."""
        count = tokens.shape[1]
        stops = self.is_stop[tokens]
        most = (accepted + 1).minimum(self.capacities - self.lengths)
        kept = (self.offsets[:count] < most[:, None]) & (stops.cumsum(1) == stops)
        self.lengths += kept.sum(1)
        self.capacities.copy_(torch.where((stops & kept).any(1), self.lengths, self.capacities))
        self.tokens[:, :1] = tokens.gather(1, accepted[:, None])
        self.report[:, :count] = tokens.masked_fill(~kept, -1)
        self.report[:, -1] = accepted

    def _draft(self, hidden: Hidden, width: int) -> None:
        """Draft from the head's state at each request's last cached position, feeding it its own output."""
        for position in range(self.drafts):
            token = self.sampler.draft(self.model.unembed(hidden.normed), position)
            self.tokens[:, position + 1] = token
            if position + 1 < self.drafts:
                step = self._step(self.lengths + position, 1, width)
                hidden = self.model.draft_forward(token, hidden, step, self.draft_cache)

    def _tensor(self, values: list[int] | list[list[int]]) -> Tensor:
        return torch.tensor(values, dtype=torch.int64, device=self.model.device)


def _chunks(lengths: Sequence[int], size: int) -> Iterator[dict[int, tuple[int, int]]]:
    """Cuts the prompts, laid end to end, into pieces: a start and a stop for each prompt in the piece."""
    ends = list(accumulate(lengths))
    for begin in range(0, ends[-1], size):
        yield {
            row: (max(0, begin - (end - length)), min(length, begin + size - (end - length)))
            for row, (length, end) in enumerate(zip(lengths, ends, strict=True))
            if begin < end and end - length < begin + size
        }
