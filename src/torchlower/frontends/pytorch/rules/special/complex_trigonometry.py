"""Hyperbolic and inverse functions of complex numbers, in terms of real ones.

The inverses use Kahan's formulas, in which the sign of a zero picks the side of a branch cut.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from torchlower.frontends.pytorch.rules.registry import aten, decomposition, prims

Pair = tuple[Tensor, Tensor]
OnParts = Callable[[Tensor, Tensor], Pair]


def _on_parts(name: str) -> Callable[[OnParts], OnParts]:
    def register(function: OnParts) -> OnParts:
        decomposition(getattr(aten, name), getattr(prims, name))(lambda z: torch.complex(*function(z.real, z.imag)))
        return function

    return register


def _root(x: Tensor, y: Tensor) -> Pair:
    root = torch.sqrt(torch.complex(x, y))
    return root.real, root.imag


def _times(large: Tensor, x: Tensor) -> Tensor:
    """A zero stays zero when the other factor overflows."""
    return torch.where(x == 0, x * large.sign(), large * x)


@_on_parts("sinh")
def sinh(x: Tensor, y: Tensor) -> Pair:
    return x.sinh() * y.cos(), _times(x.cosh(), y.sin())


@_on_parts("cosh")
def cosh(x: Tensor, y: Tensor) -> Pair:
    return x.cosh() * y.cos(), _times(x.sinh(), y.sin())


@_on_parts("asin")
def asin(x: Tensor, y: Tensor) -> Pair:
    (a, b), (c, d) = _root(1 - x, -y), _root(1 + x, y)
    return torch.atan2(x, a * c - b * d), torch.asinh(a * d - b * c)


@_on_parts("acos")
def acos(x: Tensor, y: Tensor) -> Pair:
    (a, b), (c, d) = _root(1 - x, -y), _root(1 + x, y)
    return 2 * torch.atan2(a, c), torch.asinh(b * c - a * d)


@_on_parts("acosh")
def acosh(x: Tensor, y: Tensor) -> Pair:
    re, im = acos(x, y)
    return im.abs(), re.copysign(y)


@_on_parts("asinh")
def asinh(x: Tensor, y: Tensor) -> Pair:
    return asin(y, x)[::-1]


@_on_parts("atanh")
def atanh(x: Tensor, y: Tensor) -> Pair:
    a = x.abs()
    distance = torch.hypot(1 - a, y)
    re = torch.log1p(4 * (a / distance) / distance) / 4
    return re.copysign(x), torch.atan2(2 * y, (1 - a) * (1 + a) - y * y) / 2


@_on_parts("atan")
def atan(x: Tensor, y: Tensor) -> Pair:
    return atanh(y, x)[::-1]
