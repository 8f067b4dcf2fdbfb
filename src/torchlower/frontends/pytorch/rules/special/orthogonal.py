"""Orthogonal polynomials, by their three-term recurrences. Each element may have a degree of its own."""

import math
from collections.abc import Callable

from torchlower.frontends.pytorch.rules.registry import aten, pointwise
from torchlower.ir import DType, Value, ops
from torchlower.ir.ops import Operand

# From x, k and the polynomials of degrees k - 1 and k, to that of degree k + 1.
Step = Callable[[Value, Value, Value, Value], Value]

_HERMITE_LIMITS = {DType.F32: 128, DType.F64: 512}  # eager gives NaN for higher degrees
_LONGEST_CHEBYSHEV_RECURRENCE = 8


def _degree(n: Value) -> Value:
    """What eager's conversion to i64 gives: a number that does not fit comes out negative."""
    return ops.where(n < 2.0**63, ops.truncate(n), -1)


def _recur(x: Value, degree: Value, linear: Value, step: Step) -> Value:
    def advance(i: Value, previous: Value, current: Value) -> list[Value]:
        k = ops.convert(i + 1, x.dtype)
        return [current, ops.where((k < degree) & ~ops.is_nan(current), step(x, k, previous, current), current)]

    def is_unfinished(i: Value, _: Value, current: Value) -> Value:
        return ops.reduce((i + 1 < degree) & ~ops.is_nan(current), "or")

    start = [ops.full_like(x, 1), linear]
    value = ops.while_loop(is_unfinished, lambda i, *pair: [i + 1, *advance(i, *pair)], [ops.constant(0), *start])[2]
    return ops.where(degree < 0, 0, ops.where(degree < 1, 1, value))


def _register_chebyshev(kind: str, linear: Callable[[Value], Value], closed: Callable[[Value, Value], Value]) -> None:
    @pointwise(getattr(aten, f"special_chebyshev_polynomial_{kind}"))
    def chebyshev(point: Value, n: Operand) -> Value:
        x, degree = ops.unify(point, n, dtype=point.dtype)
        degree, angle = _degree(degree), ops.atan2(ops.sqrt((1 - x) * (1 + x)), x)
        is_closed = (abs(x) < 1) & (degree > _LONGEST_CHEBYSHEV_RECURRENCE)
        recurred = _recur(x, ops.where(is_closed, 0, degree), linear(x), lambda x, _, p, q: 2 * x * q - p)
        return ops.where(is_closed, closed(degree, angle), recurred)

    pointwise(getattr(aten, f"special_shifted_chebyshev_polynomial_{kind}"))(lambda x, n: chebyshev(2 * x - 1, n))


_register_chebyshev("t", lambda x: x, lambda n, angle: ops.cos(n * angle))
_register_chebyshev("u", lambda x: 2 * x, lambda n, angle: ops.sin((n + 1) * angle) / ops.sin(angle))
_register_chebyshev("v", lambda x: 2 * x - 1, lambda n, angle: ops.cos((n + 0.5) * angle) / ops.cos(angle / 2))
_register_chebyshev("w", lambda x: 2 * x + 1, lambda n, angle: ops.sin((n + 0.5) * angle) / ops.sin(angle / 2))


def _hermite(point: Value, n: Operand, factor: int) -> Value:
    x, degree = ops.unify(point, n, dtype=point.dtype)
    degree = _degree(degree)
    is_too_high = degree > _HERMITE_LIMITS[x.dtype]
    value = _recur(x, ops.where(is_too_high, 0, degree), factor * x, lambda x, k, p, q: factor * x * q - factor * k * p)
    return ops.where(is_too_high, math.nan, value)


pointwise(aten.special_hermite_polynomial_h)(lambda x, n: _hermite(x, n, 2))
pointwise(aten.special_hermite_polynomial_he)(lambda x, n: _hermite(x, n, 1))


@pointwise(aten.special_laguerre_polynomial_l)
def laguerre(point: Value, n: Operand) -> Value:
    x, degree = ops.unify(point, n, dtype=point.dtype)
    return _recur(x, _degree(degree), 1 - x, lambda x, k, p, q: ((2 * k + (1 - x)) * q - k * p) / (k + 1))


@pointwise(aten.special_legendre_polynomial_p)
def legendre(point: Value, n: Operand) -> Value:
    x, degree = ops.unify(point, n, dtype=point.dtype)
    return _recur(x, _degree(degree), x, lambda x, k, p, q: ((2 * k + 1) * x * q - k * p) / (k + 1))
