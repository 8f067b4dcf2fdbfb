"""Bessel functions of orders 0 and 1, and the Airy function.

Near zero, what is left of each function without its singularity is fitted. Far out, what is left without its growth
or oscillation is fitted in `1 / x`.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

from torchlower.frontends.pytorch.rules.registry import aten, pointwise, prims
from torchlower.frontends.pytorch.rules.special.approximation import Fit, fitted, mp
from torchlower.ir import Value, ops

_FAR = 8.0
_K_FAR = 2.0
_AIRY_FAR = 3.0
_AIRY_FAR_PHASE = 2 / 3 * _AIRY_FAR**1.5


def _parts(function: Callable[[Any], Any], high: float) -> tuple[Fit, Fit]:
    function = functools.cache(function)
    return Fit(lambda u: function(u).real, 0, high), Fit(lambda u: function(u).imag, 0, high)


def _exact_scaled_k(order: Any, z: Any) -> Any:
    """`K(z) exp(z) sqrt(z)`. Turning `z` in the complex plane gives all the other functions' envelopes."""
    return mp.sqrt(mp.pi / 2) * mp.hyp2f0(0.5 + order, 0.5 - order, -1 / (2 * z))


class _Bessel:
    def __init__(self, order: int) -> None:
        def smooth_y(square: Any) -> Any:
            x = mp.sqrt(square)
            return (mp.bessely(order, x) - 2 / mp.pi * mp.log(x) * mp.besselj(order, x)) * x**order

        def smooth_k(square: Any) -> Any:
            x = mp.sqrt(square)
            return (mp.besselk(order, x) + (-1) ** order * mp.log(x) * mp.besseli(order, x)) * x**order

        def hankel_envelope(u: Any) -> Any:
            return 2 / mp.pi * mp.expjpi(-(2 * order + 1) / 4) * _exact_scaled_k(order, mp.mpc(0, -1 / u))

        self._order = order
        self._near_j = Fit(lambda s: mp.besselj(order, mp.sqrt(s)) / mp.sqrt(s) ** order, 0, _FAR**2)
        self._near_y = Fit(smooth_y, 0, _FAR**2)
        self._envelope = _parts(hankel_envelope, 1 / _FAR)
        self._near_i = Fit(lambda x: mp.besseli(order, x) * mp.exp(-x) / x**order, 0, _FAR)
        self._far_i = Fit(lambda u: mp.besseli(order, 1 / u) * mp.exp(-1 / u) / mp.sqrt(u), 0, 1 / _FAR)
        self._near_k = Fit(smooth_k, 0, _K_FAR**2)
        self._far_k = Fit(lambda u: _exact_scaled_k(order, 1 / u), 0, 1 / _K_FAR)

    def _with_parity(self, x: Value, near: Value, far: Value) -> Value:
        if self._order:
            near, far = near * x, ops.where(x < 0, -far, far)
        return ops.where(abs(x) <= _FAR, near, far)

    def _far_j_and_y(self, x: Value) -> tuple[Value, Value]:
        (re, im), cos, sin = (part(1 / x) * ops.rsqrt(x) for part in self._envelope), ops.cos(x), ops.sin(x)
        return re * cos - im * sin, re * sin + im * cos

    def j(self, x: Value) -> Value:
        return self._with_parity(x, self._near_j(x * x), self._far_j_and_y(abs(x))[0])

    def y(self, x: Value) -> Value:
        smooth, j = self._near_y(x * x), self._near_j(x * x)
        near = (smooth / x if self._order else smooth) + 2 / math.pi * ops.log(x) * (j * x if self._order else j)
        return ops.where(ops.eq(x, 0), -math.inf, ops.where(x <= _FAR, near, self._far_j_and_y(x)[1]))

    def scaled_i(self, x: Value) -> Value:
        return self._with_parity(x, self._near_i(abs(x)), self._far_i(1 / abs(x)) * ops.rsqrt(abs(x)))

    def i(self, x: Value) -> Value:
        return ops.exp(abs(x)) * self.scaled_i(x)

    def k(self, x: Value, scaled: bool = False) -> Value:
        smooth, singular = self._near_k(x * x), ops.log(x) * ops.exp(x) * self._near_i(x)
        near = smooth / x + singular * x if self._order else smooth - singular
        far = self._far_k(1 / x) * ops.rsqrt(x)
        near, far = (near * ops.exp(x), far) if scaled else (near, far * ops.exp(-x))
        return ops.where(ops.eq(x, 0), math.inf, ops.where(x <= _K_FAR, near, far))


for _order, _i in enumerate([aten.i0, aten.special_i1]):
    _bessel = _Bessel(_order)
    pointwise(getattr(aten, f"special_bessel_j{_order}"), getattr(prims, f"bessel_j{_order}"))(_bessel.j)
    pointwise(getattr(aten, f"special_bessel_y{_order}"))(_bessel.y)
    pointwise(_i, getattr(aten, f"special_modified_bessel_i{_order}"), getattr(prims, f"bessel_i{_order}"))(_bessel.i)
    pointwise(getattr(aten, f"special_i{_order}e"), getattr(prims, f"bessel_i{_order}e"))(_bessel.scaled_i)
    pointwise(getattr(aten, f"special_modified_bessel_k{_order}"))(_bessel.k)
    pointwise(getattr(aten, f"special_scaled_modified_bessel_k{_order}"))(functools.partial(_bessel.k, scaled=True))


@pointwise(aten.special_spherical_bessel_j0, prims.spherical_bessel_j0)
def spherical_j0(x: Value) -> Value:
    return ops.where(ops.is_inf(x), 0, ops.where(ops.eq(x, 0), 1, ops.sin(x) / x))


_near_airy = Fit(mp.airyai, -_AIRY_FAR, 1)
_middle_airy = Fit(mp.airyai, 1, _AIRY_FAR)


def _exact_airy_envelope(z: Any) -> Any:
    return _exact_scaled_k(mp.mpf(1) / 3, z) / (mp.pi * mp.sqrt(2))


@fitted(0, 1 / _AIRY_FAR_PHASE)
def _airy_decay(u: Any) -> Any:
    return _exact_airy_envelope(1 / u)


_airy_wave = _parts(lambda u: 2 * mp.expjpi(-0.25) * _exact_airy_envelope(mp.mpc(0, -1 / u)), 1 / _AIRY_FAR_PHASE)


@pointwise(aten.special_airy_ai)
def airy_ai(x: Value) -> Value:
    root = ops.sqrt(abs(x))
    phase = 2 / 3 * abs(x) * root
    wave = _airy_wave[0](1 / phase) * ops.cos(phase) - _airy_wave[1](1 / phase) * ops.sin(phase)
    far = ops.where(x < 0, wave, _airy_decay(1 / phase) * ops.exp(-phase)) * ops.rsqrt(root)
    near = ops.where(x < 1, _near_airy(x), _middle_airy(x))
    return ops.where(ops.is_inf(x), math.nan, ops.where(abs(x) <= _AIRY_FAR, near, far))
