"""Attention to `tokens` cached tokens. `fp8` is an FP8 cache and query, with static scales."""

import math
from functools import cached_property, partial
from itertools import pairwise

import torch
from torch import Tensor

import hycore
from hycore import reference
from hycore.reference.numerics import FP8

from .case import Call, Case, Setting, Variants, input_sets, relative_errors, rounding_tolerance
from .shapes import Shape

PAGE_SIZE = 64
VLLM_GRAPH_SPLITS = 32  # the most parts that vLLM lets a request's keys be split into, under CUDA graphs
BATCHES = {sum(lengths): lengths for lengths in ([1024], [131_072], [131_072] + [4096] * 31, [4096] * 64)}
"""The requests' lengths, by their sum. Any other token count is one request."""


class PagedAttention(Case):
    """One decode step."""

    operator = "paged_attention"
    formats = ("bf16", "fp16", "fp8")
    default_shapes = ("hy3-tp8", "hy3", "ernie-21b")
    default_tokens = tuple(BATCHES)

    def __init__(self, setting: Setting, tokens: int) -> None:
        super().__init__(setting, tokens)
        assert self.shape.heads
        self.q_heads, self.kv_heads = self.shape.heads
        self.lengths, self.new = self._requests()
        size, device, requests = self.shape.head_size, setting.device, len(self.lengths)

        counts = [math.ceil(length / PAGE_SIZE) for length in self.lengths]
        self.pages = torch.randperm(sum(counts), dtype=torch.int32, device=device).split(counts)
        self.page_table = torch.nn.utils.rnn.pad_sequence(list(self.pages), batch_first=True)
        self.seq_lens = torch.tensor(self.lengths, dtype=torch.int32, device=device)
        self.offsets = torch.arange(requests + 1, dtype=torch.int32, device=device) * self.new
        self.scale = torch.ones(1, device=device) if setting.fp8 else None

        self.stored = FP8 if setting.fp8 else setting.dtype
        query, cache = (
            (requests * self.new, self.q_heads, size),
            (sum(counts), PAGE_SIZE, self.kv_heads, size),
        )
        cache_bytes = 2 * tokens * self.kv_heads * size * self.stored.itemsize
        self.bytes_moved = cache_bytes + math.prod(query) * (self.stored.itemsize + setting.dtype.itemsize)
        self.operations = 4 * self.new * (tokens - requests * (self.new - 1) / 2) * self.q_heads * size
        self.inputs = [
            tuple(setting.randn(*shape).to(self.stored) for shape in (query, cache, cache))
            for _ in range(input_sets(self.bytes_moved))
        ]
        # The softmax weights are rounded, by FlashAttention to the cache's type, and so is the result.
        self.tolerance = rounding_tolerance(self.stored, 2)

    def _requests(self) -> tuple[list[int], int]:
        """Their lengths, and the new tokens of each."""
        tokens, requests = self.tokens, self.setting.requests
        return _uneven(tokens, requests) if requests else BATCHES.get(tokens, [tokens]), 1

    @classmethod
    def label(cls, shape: Shape) -> str | None:
        return shape.heads_label

    def hycore(self) -> Variants:
        return {"fused": self.calls(self._attend)}

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, fast_scores: bool = False) -> Tensor:
        requests = self.page_table, self.seq_lens, self.offsets
        scales = self.scale, self.scale, self.scale
        return hycore.paged_attention(q, k, v, *requests, *scales, fast_scores=fast_scores)

    def compiled(self) -> Variants:
        """Nothing: the reference copies the longest request's length for every request, in FP32."""
        return {}

    def vllm(self, tune: bool) -> Variants:
        """FlashAttention 3, whose schedule serves all layers and is not timed. In FP8, vLLM prefers 4."""
        from vllm.vllm_flash_attn import flash_attn_varlen_func, get_scheduler_metadata

        requests, splits = len(self.lengths), VLLM_GRAPH_SPLITS if self.new == 1 else 0  # 0: its own choice
        shared = {
            "max_seqlen_q": self.new,
            "max_seqlen_k": max(self.lengths),
            "cu_seqlens_q": self.offsets,
            "causal": True,
        }
        schedule = get_scheduler_metadata(
            batch_size=requests, num_heads_q=self.q_heads, num_heads_kv=self.kv_heads,
            headdim=self.shape.head_size, cache_seqlens=self.seq_lens, qkv_dtype=self.stored,
            page_size=PAGE_SIZE, num_splits=splits, **shared,
        )  # fmt: skip
        scale = None if self.scale is None else self.scale.expand(requests, self.kv_heads)
        calls = partial(
            self.calls, flash_attn_varlen_func, seqused_k=self.seq_lens, block_table=self.page_table,
            out=torch.empty_like(self.inputs[0][0], dtype=self.setting.dtype),
            q_descale=scale, k_descale=scale, v_descale=scale, **shared,
        )  # fmt: skip
        variants = {"fa3": calls(fa_version=3, scheduler_metadata=schedule, num_splits=splits)}
        return variants | ({"fa4": calls(fa_version=4)} if self.setting.fp8 else {})

    def errors(self, call: Call) -> Tensor:
        return relative_errors(call()[self.rows], self.expected)

    @property
    def rows(self) -> slice:
        return slice(None) if self.new == 1 else self.sample

    @cached_property
    def expected(self) -> Tensor:
        """In FP64, and row by row, which keeps the reference's copies small."""
        q, k, v = self.inputs[0]
        one_row, results = self.offsets.new_tensor([0, 1]), []
        for row in range(len(q))[self.rows]:
            request, later = row // self.new, self.new - 1 - row % self.new
            seen = self.pages[request][None], self.seq_lens[request, None] - later
            results.append(reference.paged_attention(q[row, None].double(), k, v, *seen, one_row))
        return torch.cat(results)


class PromptAttention(PagedAttention):
    """One request, whose tokens are all new."""

    operator = "prompt_attention"
    default_tokens = 256, 2048, 8192, 32_768

    def _requests(self) -> tuple[list[int], int]:
        return [self.tokens], self.tokens

    def hycore(self) -> Variants:
        fast = {"fast_scores": self.calls(self._attend, fast_scores=True)} if self.setting.fp8 else {}
        return super().hycore() | fast


def _uneven(tokens: int, requests: int) -> list[int]:
    """Lengths between random cuts."""
    cuts = (torch.randperm(tokens - 1)[: requests - 1] + 1).tolist()
    return [stop - start for start, stop in pairwise([0, *sorted(cuts), tokens])]
