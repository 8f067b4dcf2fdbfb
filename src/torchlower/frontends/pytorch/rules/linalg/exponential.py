"""The matrix exponential, by Taylor's series of a scaled matrix and repeated squaring."""

import math

from torchlower.frontends.pytorch.rules.linalg import matrices as m
from torchlower.frontends.pytorch.rules.registry import aten, rule
from torchlower.ir import DType, Value, ops

_DEGREES = {DType.F32: 14, DType.F64: 24}  # enough for a norm of 2


@rule(aten.linalg_matrix_exp, widen=True)
def matrix_exp(a: Value) -> Value:
    a = m.square(a)
    if a.shape[-1] in (0, 1):
        return ops.exp(a)
    norm = ops.reduce_max(ops.reduce_sum(abs(a), -2, keepdim=True), -1, keepdim=True)
    is_finite = norm < math.inf
    halvings = ops.where(is_finite, ops.maximum(ops.ceil(ops.log(norm) / math.log(2)) - 1, 0), 0)
    scaled, one, degree = a * 0.5**halvings, m.identity(a.shape, a.dtype), _DEGREES[norm.dtype]
    (series,) = ops.repeat(degree, lambda i, total: [one + scaled @ total / (degree - i)], [one])
    _, power = ops.while_loop(
        lambda left, _: ops.reduce(left > 0, "or"),
        lambda left, power: [left - 1, ops.where(left > 0, power @ power, power)],
        [halvings, series],
    )
    return ops.where(is_finite, power, math.nan)
