"""What is asked for, what has come of it, and how requests share a cache of limited size."""

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field

from hycore.layers import CacheFormat
from hycore.layers.step import PAGE_SIZE, pages_for
from hycore.models import Model
from hycore.models.memory import free_bytes

MAX_BATCH = 256  # bounds the logits and the sampler's buffers, which are as wide as the vocabulary
CACHE_SHARE = 0.7  # of the free memory; the rest is for activations


@dataclass
class Request:
    index: int
    prompt: list[int]
    capacity: int
    """The most tokens that the cache will hold for it. The last new token is never fed back."""
    drafts: int
    new_tokens: list[int] = field(default_factory=list)
    stopped: bool = False
    drafts_checked: list[int] = field(init=False)
    drafts_accepted: list[int] = field(init=False)

    def __post_init__(self) -> None:
        self.drafts_checked, self.drafts_accepted = [0] * self.drafts, [0] * self.drafts

    @property
    def pages(self) -> int:
        """A step reads past the capacity by up to its own width, though it writes nothing there."""
        return pages_for(self.capacity + self.drafts + 1)

    @property
    def steps(self) -> int:
        """The most decode steps that it can need."""
        return self.capacity - len(self.prompt)

    @property
    def ended(self) -> bool:
        return self.stopped or len(self.prompt) + len(self.new_tokens) > self.capacity

    def record(self, tokens: list[int], stops: Container[int]) -> None:
        """Take a step's accepted drafts and the token after them, up to a stop token or the capacity."""
        judged = self.drafts if self.new_tokens else 0  # the first token comes from the prompt alone
        for position, token in enumerate(tokens):
            if self.ended:
                break
            if position < judged:
                self.drafts_checked[position] += 1
                self.drafts_accepted[position] += position < len(tokens) - 1
            self.new_tokens.append(token)
            self.stopped = token in stops


def bytes_per_token(model: Model, cache_format: CacheFormat, drafts: int) -> int:
    """In this rank's cache."""
    shard = model.shard
    layers = len(shard.layers) + (drafts > 0 and shard.has_head)
    itemsize = 1 if cache_format.fp8 else model.dtype.itemsize
    return 2 * layers * shard.kv_heads.size * model.config.head_dim * itemsize


def affordable_tokens(model: Model, cache_format: CacheFormat, drafts: int) -> int:
    free = free_bytes(model.device, model.ranks)
    return int(CACHE_SHARE * free / bytes_per_token(model, cache_format, drafts))


def admit(
    prompts: Sequence[list[int]], max_new_tokens: int, drafts: int, context: int, cache_tokens: int
) -> list[list[Request]]:
    """The requests, in batches that run one after the other because they fit the cache together."""
    cache_pages = cache_tokens // PAGE_SIZE
    longest = max(0, cache_pages * PAGE_SIZE - drafts - 1)
    requests = []
    for i, prompt in enumerate(prompts):
        if len(prompt) > longest:
            raise ValueError(
                f"prompts[{i}] has {len(prompt)} tokens, "
                f"but a cache of {cache_tokens} tokens takes at most {longest}"
            )
        requests.append(Request(i, prompt, min(len(prompt) + max_new_tokens - 1, context, longest), drafts))
    return list(_batches(requests, cache_pages))


def _batches(requests: list[Request], cache_pages: int) -> Iterator[list[Request]]:
    batch: list[Request] = []
    used = 0
    for request in requests:
        if used + request.pages > cache_pages or len(batch) == MAX_BATCH:
            yield batch
            batch, used = [], 0
        batch.append(request)
        used += request.pages
    if batch:
        yield batch
