"""The weighted sum of each token's expert outputs."""

from torch import Tensor

from hycore.ops.library import register
from hycore.reference import Plan
from hycore.reference.combine import weighted_sum


def combine(expert_rows: Tensor, weights: Tensor, plan: Plan) -> Tensor:
    """Undo a dispatch: `y[t] = sum(weights[t, j] * expert_rows[plan.inverse[t, j]] for j in range(k))`.

    `expert_rows` is [rows, K] and `weights` [T, k]. The sum is kept in FP32 and runs in the order of `j`.
    A skipped pick adds nothing, whatever its weight, and so does one whose row is past `expert_rows`.
    """
    return _op(expert_rows, weights, plan.inverse)


_op = register(
    "combine",
    portable=weighted_sum,
    fake=lambda rows, weights, inverse: rows.new_empty(inverse.shape[0], rows.shape[1]),
)
