"""The decoder stack."""

import operator
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from hycore.layers import (
    Attention,
    CacheFormat,
    Embedding,
    KVCache,
    RMSNorm,
    RopeTable,
    Span,
    Step,
    normalize,
)
from hycore.layers.attention import new_caches
from hycore.layers.step import pages_for
from hycore.models.config import Config
from hycore.models.defaults import GenerationDefaults
from hycore.models.draft import DraftHead
from hycore.models.layer import DecoderLayer, Hidden
from hycore.parallel import Ranks

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

TokenIds = Sequence[int] | Tensor


class Origin(NamedTuple):
    """Where the weights came from, so that a draft head can follow them later."""

    folder: Path | None = None
    adapter: Path | None = None
    seed: int = 0


class Model(nn.Module):
    """A causal language model, or one rank's shard of it. `hycore.load` and `hycore.from_config` make one."""

    def __init__(
        self, config: Config, device: torch.device, dtype: torch.dtype, ranks: Ranks | None = None
    ) -> None:
        super().__init__()
        self.config = config
        self.origin = Origin()
        self.is_whole = True
        """False while the weights are a mixture of two checkpoints."""
        self.defaults = GenerationDefaults()
        self.tokenizer: PreTrainedTokenizerBase | None = None
        self.ranks = ranks = ranks or Ranks()
        self.shard = shard = ranks.parallel.shard(config.sizes, ranks.rank)
        moe, size, tied = config.moe, config.hidden_size, config.tied_head

        def vocabulary() -> Embedding:
            return Embedding(config.vocab_size, shard.vocab, size, dtype, ranks.tensor)

        with device:
            self.embedding = vocabulary() if shard.has_embedding or (shard.has_head and tied) else None
            self.rope = RopeTable(config.max_positions, config.head_dim, config.rope)
            self.layers = nn.ModuleList(
                DecoderLayer(config, moe if moe and i in moe.layers else None, dtype, shard, ranks)
                for i in shard.layers
            )
            self.norm = RMSNorm(size, config.norm_eps, dtype) if shard.has_head else None
            self.head = vocabulary() if shard.has_head and not tied else None
        self.draft: DraftHead | None = None

    @property
    def device(self) -> torch.device:
        return self.rope.table.device

    @property
    def dtype(self) -> torch.dtype:
        return next(self.parameters()).dtype

    def new_cache(
        self, pages: int, cache_format: CacheFormat, part: nn.Module | None = None
    ) -> list[KVCache]:
        """Zeroed pages for each layer of the trunk, or of another `part`: the draft head."""
        layers = [x for x in (part or self.layers).modules() if isinstance(x, Attention)]
        return new_caches(layers, pages, self.dtype, cache_format)

    def forward(
        self, inputs: Tensor, step: Step, cache: Sequence[KVCache], ends: bool = False
    ) -> Hidden | None:
        """Add a step's tokens to the cache. `inputs` are their ids [T], or their embeddings [T, hidden].

        The result is for every token, or with `ends` for the last of each request. Only the last stage of a
        pipeline has one.
        """
        if not self.is_whole:
            raise RuntimeError("a reload was cut short, and left the weights mixed: call hycore.reload again")
        x = self._first_state(inputs)
        residual: Any = None
        for layer, layer_cache in zip(self.layers, cache, strict=True):
            narrows = ends and self.shard.has_head and layer is self.layers[-1]
            x, residual = layer(x, residual, step, layer_cache, self.rope.table, narrows)
        if self.norm is None:
            self.ranks.outbound.broadcast(x + residual, 0)  # rounded as the next layer would round it
            return None
        return Hidden(*normalize(x, self.norm.of(residual)))

    def draft_forward(self, next_ids: Tensor, hidden: Hidden, step: Step, cache: Sequence[KVCache]) -> Hidden:
        """From each position's hidden state and the next token, the state that predicts the one after."""
        assert self.draft is not None and self.norm is not None
        embedding = self.embedding or self.draft.embedding
        assert embedding is not None
        return self.draft(embedding(next_ids), hidden, step, cache[0], self.rope.table, self.norm)

    def unembed(self, hidden: Tensor, for_sampling: bool = False) -> Tensor:
        """FP32 logits [T, vocab] of normed hidden states."""
        head = self.head or self.embedding
        assert head is not None
        return head.logits(hidden, for_sampling)

    def has_draft(self) -> bool:
        """Whether a draft head is loaded. Only the last stage holds it, so every rank must ask."""
        return self.ranks.exchange(self.draft is not None)[-1]

    def logits(
        self,
        token_ids: TokenIds | None = None,
        *,
        inputs_embeds: Tensor | None = None,
        fp8_cache: bool = False,
        fp8_query: bool = False,
    ) -> Tensor:
        """FP32 [len, vocab]: after each token of one sequence, the logits of the next.

        The sequence is given as ids, or as `inputs_embeds` [len, hidden].
        """
        with self.ranks.together():
            if token_ids is not None and inputs_embeds is None:
                inputs = torch.tensor(self.checked_ids(token_ids, "token_ids"), device=self.device)
            elif token_ids is None and inputs_embeds is not None:
                inputs = self._checked_embeds(inputs_embeds)
            else:
                raise ValueError("give either token_ids or inputs_embeds")
            cache = self.new_cache(pages_for(len(inputs)), CacheFormat(fp8_cache, fp8_query))
        self.ranks.require_same("the sequence", inputs.shape if token_ids is None else inputs.tolist())
        return self._logits_everywhere(self(inputs, self._whole_step(len(inputs)), cache), len(inputs))

    def draft_logits(self, token_ids: TokenIds) -> Tensor:
        """FP32 [len - 1, vocab]: row `i` is the draft head's guess at token `i + 2`, from those before it."""
        if not self.has_draft():
            raise ValueError("the model has no draft head: call hycore.load_draft first")
        with self.ranks.together():
            ids = torch.tensor(self.checked_ids(token_ids, "token_ids"), device=self.device)
            if len(ids) < 2:
                raise ValueError("token_ids must have at least 2 tokens for a draft")
        self.ranks.require_same("token_ids", ids.tolist())
        step, pages = self._whole_step(len(ids) - 1), pages_for(len(ids))
        hidden = self(ids[:-1], step, self.new_cache(pages, CacheFormat()))
        if hidden is not None:
            hidden = self.draft_forward(
                ids[1:], hidden, step, self.new_cache(pages, CacheFormat(), self.draft)
            )
        return self._logits_everywhere(hidden, len(ids) - 1)

    def checked_ids(self, token_ids: TokenIds, name: str) -> list[int]:
        """One sequence as a list. It is checked on the host, since a bad index would disable the GPU."""
        try:
            values = token_ids.tolist() if isinstance(token_ids, Tensor) else token_ids
            ids = list(map(operator.index, values))
        except TypeError as error:
            raise ValueError(f"{name} must be one flat sequence of integers: {error}") from None
        vocab_size, context = self.config.vocab_size, self.config.max_positions
        if not ids:
            raise ValueError(f"{name} is empty")
        if len(ids) > context:
            raise ValueError(f"{name} has {len(ids)} tokens, but the model's context is {context}")
        for token in min(ids), max(ids):
            if not 0 <= token < vocab_size:
                raise ValueError(f"{name} holds the id {token}, outside the vocabulary of {vocab_size}")
        return ids

    def _first_state(self, inputs: Tensor) -> Tensor:
        if not self.shard.has_embedding:
            x = inputs.new_empty(len(inputs), self.config.hidden_size, dtype=self.dtype)
            return self.ranks.inbound.broadcast(x, 0)
        assert self.embedding is not None
        return inputs if inputs.is_floating_point() else self.embedding(inputs)

    def _logits_everywhere(self, hidden: Hidden | None, tokens: int) -> Tensor:
        if hidden is None:
            logits = torch.empty(tokens, self.config.vocab_size, dtype=torch.float32, device=self.device)
        else:
            logits = self.unembed(hidden.normed).contiguous()
        return self.ranks.world.broadcast(logits, -1)

    def _checked_embeds(self, embeds: Tensor) -> Tensor:
        size, context = self.config.hidden_size, self.config.max_positions
        if not (embeds.is_floating_point() and embeds.shape[1:] == (size,) and 0 < len(embeds) <= context):
            raise ValueError(
                f"inputs_embeds must be floats of shape [1 to {context}, {size}], "
                f"got {embeds.dtype} {list(embeds.shape)}"
            )
        return embeds.detach().to(self.device, self.dtype).contiguous()

    def _whole_step(self, tokens: int) -> Step:
        return Step.from_spans([Span(range(pages_for(tokens)), 0, tokens)], self.device)
