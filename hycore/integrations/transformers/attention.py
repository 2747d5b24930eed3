"""Hy3's and ERNIE's attention, with QK-norm and RoPE in one `rope_norm` call."""

from functools import partial
from inspect import signature
from typing import Any

import torch
from torch import Tensor
from transformers import Cache
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.ernie4_5_moe.modeling_ernie4_5_moe import Ernie4_5_MoeAttention
from transformers.models.hy_v3.modeling_hy_v3 import HYV3Attention, HYV3RMSNorm, eager_attention_forward

from hycore.integrations.transformers.stock import must_be_called, needs_stock
from hycore.ops.rope_norm_store import rope_norm

# Where the argument is `past_key_values`, a keyword `cache` is meant for the attention function.
CACHE_ARGUMENT = "cache" if "cache" in signature(HYV3Attention.forward).parameters else "past_key_values"


class FusedPrologue:
    """Goes before a stock attention class, whose subclass supplies `rope_options()`, or None if it cannot."""

    def forward(
        self: Any,
        hidden_states: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        attention_mask: Tensor | None = None,
        past_key_values: Cache | None = None,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None]:
        cache = kwargs.pop(CACHE_ARGUMENT, past_key_values)
        stock = partial(super().forward, hidden_states, position_embeddings, attention_mask, cache)  # type: ignore[misc]
        options = self.rope_options()
        if options is None or needs_stock(hidden_states, *position_embeddings):
            return stock(**kwargs)
        q, k, v = (
            project(hidden_states).flatten(0, 1) for project in (self.q_proj, self.k_proj, self.v_proj)
        )
        # Only the first layer that is trained gets here with gradients, and so projects twice.
        if needs_stock(q, k, v, *(x for x in options.values() if isinstance(x, Tensor))):
            return stock(**kwargs)

        batch, length, _ = hidden_states.shape
        # The model's own angles, a row for each token, carry its RoPE scaling and any padding.
        table = torch.cat([x[..., : self.head_dim // 2] for x in position_embeddings], -1)
        table = table.expand(batch, length, -1).flatten(0, 1)
        rows, kv_heads = torch.arange(batch * length, device=q.device), k.shape[1] // self.head_dim
        q, _, k, v = rope_norm((q, k, v), rows, table, kv_heads, self.head_dim, **options)
        q, k, v = (x.unflatten(0, (batch, length)).transpose(1, 2) for x in (q, k, v))

        if cache is not None:
            k, v = cache.update(k, v, self.layer_idx, kwargs=kwargs)
        attend = ALL_ATTENTION_FUNCTIONS.get_interface(
            self.config._attn_implementation, eager_attention_forward
        )
        dropout = self.attention_dropout if self.training else 0.0
        y, weights = attend(self, q, k, v, attention_mask, dropout=dropout, scaling=self.scaling, **kwargs)
        return self.o_proj(y.reshape(batch, length, -1)), weights


class FusedHy3Attention(FusedPrologue, HYV3Attention):  # type: ignore[misc]
    def rope_options(self) -> dict[str, Any] | None:
        if any(type(norm) is not HYV3RMSNorm or must_be_called(norm) for norm in (self.q_norm, self.k_norm)):
            return None
        return {
            "q_weight": self.q_norm.weight,
            "k_weight": self.k_norm.weight,
            "eps": self.q_norm.variance_epsilon,
        }


class FusedErnieAttention(FusedPrologue, Ernie4_5_MoeAttention):  # type: ignore[misc]
    def rope_options(self) -> dict[str, Any]:
        return {"interleaved": True}
