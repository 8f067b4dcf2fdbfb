"""Complex arithmetic on pairs of real values."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from torchlower.ir import Value, ops

Pair: TypeAlias = tuple[Value, Value]

_TANH_SATURATES = 20.0  # beyond this the real part rounds to 1 even in f64


def multiply(z: Pair, w: Pair) -> Pair:
    (a, b), (c, d) = z, w
    return a * c - b * d, a * d + b * c


def divide(z: Pair, w: Pair) -> Pair:
    """Smith's method, which does not overflow in `c * c + d * d`."""
    (a, b), (c, d) = z, w
    wide = abs(c) >= abs(d)
    large, small = ops.where(wide, c, d), ops.where(wide, d, c)
    ratio = small / large
    scale = large + small * ratio
    re = ops.where(wide, a + b * ratio, a * ratio + b) / scale
    im = ops.where(wide, b - a * ratio, b * ratio - a) / scale
    zero = ops.eq(large, 0)
    return ops.where(zero, a / abs(c), re), ops.where(zero, b / abs(d), im)


def _reciprocal(z: Pair) -> Pair:
    return divide((ops.full_like(z[0], 1), ops.zeros_like(z[0])), z)


def _scaled(factor: Value, x: Value) -> Value:
    """`factor * x`, but a zero `x` stays zero when the factor overflows."""
    return ops.where(ops.eq(x, 0), x, factor * x)


def _exp(z: Pair) -> Pair:
    size = ops.exp(z[0])
    return size * ops.cos(z[1]), _scaled(size, ops.sin(z[1]))


def _expm1(z: Pair) -> Pair:
    a, b = z
    half = ops.sin(b / 2)
    return ops.expm1(a) * ops.cos(b) - 2 * half * half, _scaled(ops.exp(a), ops.sin(b))


def _log(z: Pair) -> Pair:
    return ops.log(ops.hypot(*z)), ops.atan2(z[1], z[0])


def _log1p(z: Pair) -> Pair:
    a, b = z
    re, im = _log((a + 1, b))
    return ops.where((abs(a) < 0.5) & (abs(b) < 0.5), ops.log1p(a * (a + 2) + b * b) / 2, re), im


def _sqrt(z: Pair) -> Pair:
    a, b = z
    large = ops.sqrt(abs(a) / 2 + ops.hypot(a, b) / 2)
    small = ops.where(ops.eq(large, 0), 0, ops.where(ops.is_inf(b), np.inf, abs(b) / (2 * large)))
    return ops.where(a < 0, small, large), ops.copy_sign(ops.where(a < 0, large, small), b)


def _sinh(x: Value) -> Value:
    return (ops.expm1(x) - ops.expm1(-x)) / 2


def _cosh(x: Value) -> Value:
    return (ops.exp(x) + ops.exp(-x)) / 2


def _sin(z: Pair) -> Pair:
    a, b = z
    return _scaled(_cosh(b), ops.sin(a)), ops.cos(a) * _sinh(b)


def _cos(z: Pair) -> Pair:
    a, b = z
    return ops.cos(a) * _cosh(b), -ops.where(ops.eq(a, 0), a * b, ops.sin(a) * _sinh(b))


def _tanh(z: Pair) -> Pair:
    a, b = z
    sinh, sin, cos = _sinh(a), ops.sin(b), ops.cos(b)
    scale = sinh * sinh + cos * cos
    saturated = abs(a) > _TANH_SATURATES
    re = ops.where(saturated, ops.copy_sign(1.0, a), sinh * _cosh(a) / scale)
    return re, sin * cos * ops.where(saturated, 4 * ops.exp(-2 * abs(a)), 1 / scale)


def _logistic(z: Pair) -> Pair:
    re, im = _exp((-z[0], -z[1]))
    overflows = ops.is_inf(re) | ops.is_inf(im)
    a, b = _reciprocal((re + 1, im))
    return ops.where(overflows, 0, a), ops.where(overflows, 0, b)


def _power(z: Pair, w: Pair) -> Pair:
    re, im = _exp(multiply(w, _log(z)))
    one = ops.eq(w[0], 0) & ops.eq(w[1], 0)
    zero = ops.eq(z[0], 0) & ops.eq(z[1], 0) & (w[0] > 0)
    return ops.where(one, 1, ops.where(zero, 0, re)), ops.where(one | zero, 0, im)


FUNCTIONS: dict[str, Callable[..., Pair]] = {
    "mul": multiply,
    "div": divide,
    "exp": _exp,
    "expm1": _expm1,
    "log": _log,
    "log1p": _log1p,
    "sqrt": _sqrt,
    "rsqrt": lambda z: _reciprocal(_sqrt(z)),
    "sin": _sin,
    "cos": _cos,
    "tanh": _tanh,
    "logistic": _logistic,
    "pow": _power,
}
