"""Hy3's and ERNIE's routers as one `route` call."""

from typing import Any

from torch import Tensor
from torch.nn.functional import linear
from transformers.models.ernie4_5_moe.modeling_ernie4_5_moe import Ernie4_5_MoeTopKRouter
from transformers.models.hy_v3.modeling_hy_v3 import HYV3TopKRouter

from hycore.integrations.transformers.stock import needs_stock
from hycore.ops.route import route

Routing = tuple[Any, ...]  # logits, weights and ids


def _route(router: Any, x: Tensor, bias: Tensor, **options: Any) -> Routing:
    x = x.flatten(0, -2)
    weights, ids = route(x, router.weight, router.top_k, bias.float(), **options)
    # `route` returns no logits, and only hooks read them: that is how `output_router_logits` works.
    logits = linear(x.float(), router.weight.float()) if router._forward_hooks else None
    return logits, weights, ids.long()


class FusedHy3Router(HYV3TopKRouter):
    def forward(self, hidden_states: Tensor, e_score_correction_bias: Tensor) -> Routing:
        if needs_stock(hidden_states, self.weight):
            return super().forward(hidden_states, e_score_correction_bias)
        return _route(self, hidden_states, e_score_correction_bias, scale=self.router_scaling_factor)


class FusedErnieRouter(Ernie4_5_MoeTopKRouter):
    NORM_MIN = 1e-12  # the floor that `route` puts under the sum of softmax weights

    def forward(self, hidden_states: Tensor) -> Routing:
        if needs_stock(hidden_states, self.weight):
            return super().forward(hidden_states)
        return _route(self, hidden_states, self.moe_statics.e_score_correction_bias, scoring="softmax")
