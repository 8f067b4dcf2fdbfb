"""The complementary and inverse error functions, and the normal distribution's quantile."""

import math
from typing import Any

from torchlower.frontends.pytorch.rules.registry import aten, pointwise, prims
from torchlower.frontends.pytorch.rules.special.approximation import Fit, fitted, mp
from torchlower.ir import Value, ops

_PIVOT = 4.0  # u = pivot / (x + pivot) takes the positive axis to (0, 1]
_CENTRAL = 5.0
_FAR = 45.0
_SMALLEST_EXPONENT = 750.0  # exp(-750) is below the smallest f64


@fitted(0, 1)
def _erfcx_over_u(u: Any) -> Any:
    x = _PIVOT / u - _PIVOT
    with mp.extradps(10):
        return mp.erfc(x) * mp.exp(x * x) / u


def _erfcx_of_magnitude(x: Value) -> Value:
    u = _PIVOT / (abs(x) + _PIVOT)
    return u * _erfcx_over_u(u)


@pointwise(aten.special_erfcx, prims.erfcx)
def erfcx(x: Value) -> Value:
    scaled = _erfcx_of_magnitude(x)
    return ops.where(x < 0, 2 * ops.exp(x * x) - scaled, scaled)


@pointwise(aten.erfc, prims.erfc)
def erfc(x: Value) -> Value:
    return ops.where(x < 0.5, 1 - ops.erf(x), ops.exp(-x * x) * _erfcx_of_magnitude(x))


def _exact_gain(w: Any) -> Any:
    """`erfinv(x) / x` where `w = -log(1 - x * x)`, by Newton's method on `log(erfc(z))`."""
    x = mp.sqrt(-mp.expm1(-w))
    target, z = -w - mp.log(1 + x), mp.sqrt(w)
    for _ in range(6):
        tail = mp.erfc(z)
        z += (mp.log(tail) - target) * tail * mp.exp(z * z) * mp.sqrt(mp.pi) / 2
    return z / x


_central_gain = Fit(_exact_gain, 0, _CENTRAL)


def _exact_tail_gain(log_w: Any) -> Any:
    return _exact_gain(mp.exp(log_w)) / mp.exp(log_w / 2)


_tail_gain = Fit(_exact_tail_gain, math.log(_CENTRAL), math.log(_FAR))
_far_gain = Fit(_exact_tail_gain, math.log(_FAR), math.log(_SMALLEST_EXPONENT))


def _gain(w: Value) -> Value:
    log_w = ops.log(w)
    tail = ops.where(ops.is_inf(w), w, ops.sqrt(w) * ops.where(w < _FAR, _tail_gain(log_w), _far_gain(log_w)))
    return ops.where(w < _CENTRAL, _central_gain(w), tail)


@pointwise(aten.erfinv, prims.erf_inv)
def erfinv(x: Value) -> Value:
    return x * _gain(-ops.log((1 - x) * (1 + x)))


@pointwise(aten.special_ndtri, prims.ndtri)
def ndtri(p: Value) -> Value:
    return math.sqrt(2) * (2 * p - 1) * _gain(-ops.log(4 * p * (1 - p)))
