"""The tensors that decode steps work on, and the graphs over them, which can serve the next call too."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from hycore.generation.graphs import Graphed
from hycore.generation.penalties import History, Penalties
from hycore.generation.requests import Request, bytes_per_token
from hycore.generation.sampling import RandomSampler, Sampler, Sampling
from hycore.layers import CacheFormat
from hycore.layers.attention import clear_caches
from hycore.layers.step import PAGE_SIZE
from hycore.models import Model
from hycore.parallel.padding import round_up

WIDTH_MULTIPLE = 16  # pages; calls of about the same length then have the same shape
KEPT_BYTES = 1e9  # the most that a model holds on to between calls
SETTINGS = int, float, str, tuple, type(None)


class Shape(NamedTuple):
    """All that a captured step fixes, apart from the model."""

    rows: int
    drafts: int
    pages: int
    width: int
    """Of the page table."""
    ends_together: bool
    """Whether all rows reach their last position in the last step, so that none must be held there."""
    sampling: Sampling
    cache_format: CacheFormat

    @classmethod
    def of(cls, requests: Sequence[Request], sampling: Sampling, cache_format: CacheFormat) -> "Shape":
        pages, drafts = [request.pages for request in requests], requests[0].drafts
        together = not drafts and len({request.steps for request in requests}) == 1
        width = round_up(max(pages), WIDTH_MULTIPLE)
        return cls(len(requests), drafts, sum(pages), width, together, sampling, cache_format)


class Workspace:
    """For R requests with k drafts each. It does not refer to the model, which it must not keep alive."""

    def __init__(self, model: Model, shape: Shape) -> None:
        self.shape, samples = shape, model.shard.has_head
        rows, count, vocab_size = shape.rows, shape.drafts + 1, model.config.vocab_size
        self.cache = model.new_cache(shape.pages, shape.cache_format)
        drafting = shape.drafts and samples
        self.draft_cache = model.new_cache(shape.pages, shape.cache_format, model.draft) if drafting else []
        self.sampler = Sampler()
        if samples and not shape.sampling.greedy:
            self.sampler = RandomSampler(shape.sampling, rows, shape.drafts, vocab_size, model.device)
        self.history = None
        if samples and shape.sampling.penalties != Penalties():
            self.history = History(shape.sampling.penalties, rows, vocab_size, model.device)
        self.graphs: dict[int, Graphed] = defaultdict(Graphed)
        """One for each number of pages that a step sees."""
        self.graphed_facts: list[object] | None = None

        self.offsets = torch.arange(count, device=model.device)
        self.query_offsets = {n: torch.arange(0, rows * n + 1, n, device=model.device) for n in {1, count}}
        self.page_table = self.offsets.new_empty(rows, shape.width)
        self.state = self.offsets.new_zeros(rows * (3 + 2 * count))
        cursor, tokens, report = self.state.split([3 * rows, rows * count, rows * count])
        self.cursor = cursor.view(3, rows)
        """[3, R]: the last token's position, its slot, and the length with it. The three move together."""
        self.limit = torch.empty_like(self.cursor)
        self.tokens = tokens.view(rows, count)
        """[R, k + 1]: the last token, then the drafts."""
        self.report = report.view(rows, count) if shape.drafts else self.tokens
        """[R, k + 1]: the drafts that a step accepted and the token after them, padded with -1."""

    def clear(self) -> None:
        clear_caches(self.cache)
        clear_caches(self.draft_cache)

    def drop_stale_graphs(self, model: Model) -> None:
        facts = _what_a_graph_fixes(model)
        if facts is None or facts != self.graphed_facts:
            self.graphs.clear()
        self.graphed_facts = facts


_kept: WeakKeyDictionary[Model, tuple[object, Workspace]] = WeakKeyDictionary()


@contextmanager
def workspace(model: Model, shape: Shape, cache_tokens: int, reuse: bool) -> Iterator[Workspace]:
    """With `reuse` a small one is kept, and serves the next batch if that needs the same tensors.

    Only one batch has it at a time, and a batch that fails does not give it back.
    """
    roomy = shape._replace(pages=shape.rows * shape.width)
    key = None
    if reuse and roomy.pages * PAGE_SIZE <= cache_tokens and _bytes(model, roomy) <= KEPT_BYTES:
        stream = torch.cuda.current_stream(model.device) if model.device.type == "cuda" else None
        cached = model.device, model.dtype, len(model.layers)
        shape, key = roomy, (roomy, stream, torch.is_inference_mode_enabled(), cached)
    old_key, space = _kept.pop(model, (None, None))
    if space is not None and key == old_key:
        space.clear()
    else:
        del space  # its memory is free for the new one
        space = Workspace(model, shape)
    yield space
    if key is not None:
        _kept[model] = key, space


def _bytes(model: Model, shape: Shape) -> int:
    """The cache, and up to ten FP32 tensors of the logits' size, in the sampler and in the graph's pool."""
    logits = 4 * shape.rows * (shape.drafts + 1) * model.config.vocab_size
    return shape.pages * PAGE_SIZE * bytes_per_token(model, shape.cache_format, shape.drafts) + 10 * logits


def _what_a_graph_fixes(model: Model) -> list[object] | None:
    """The layers' settings and their tensors' places, or None if the user's own code takes part in a step."""
    facts: list[object] = []
    for module in model.modules():
        ours = type(module) is nn.ModuleList or type(module).__module__.startswith("hycore.")
        if not ours or module._forward_hooks or module._forward_pre_hooks:
            return None
        facts.append(type(module))
        attributes = (value for name, value in vars(module).items() if name[0] != "_")
        for value in chain(attributes, module._parameters.values(), module._buffers.values()):
            if isinstance(value, SETTINGS):
                facts.append(value)
            elif isinstance(value, Tensor):
                facts.append((value.data_ptr(), value.shape, value.stride(), value.dtype))
            elif callable(value) and value is not model.tokenizer:
                return None
    return facts
