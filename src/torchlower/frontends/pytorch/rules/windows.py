"""The window functions of signal processing."""

import math
from typing import Any

import torch

from torchlower.frontends.pytorch.rules.registry import aten, decomposition, result_dtype, rule
from torchlower.ir import Size, Value, ops


def _phase(length: Size, periodic: bool) -> Value:
    """From 0 to 1 across the symmetric window. A window of one sample has it in the middle."""
    steps = ops.arange(length, result_dtype().compute)
    return ops.where(ops.eq(length, 1), 0.5, steps / (length if periodic else length - 1))


@rule(aten.hamming_window, widen=True)
def hamming(length: Size, periodic: bool = True, alpha: float = 0.54, beta: float = 0.46, **_: Any) -> Value:
    return ops.where(ops.eq(length, 1), 1, alpha - beta * ops.cos(2 * math.pi * _phase(length, periodic)))


@rule(aten.hann_window, widen=True)
def hann(length: Size, periodic: bool = True, **_: Any) -> Value:
    return hamming(length, periodic, 0.5, 0.5)


@rule(aten.blackman_window, widen=True)
def blackman(length: Size, periodic: bool = True, **_: Any) -> Value:
    angle = 2 * math.pi * _phase(length, periodic)
    return 0.08 * ops.cos(2 * angle) - 0.5 * ops.cos(angle) + 0.42


@rule(aten.bartlett_window, widen=True)
def bartlett(length: Size, periodic: bool = True, **_: Any) -> Value:
    return 1 - abs(2 * _phase(length, periodic) - 1)


@decomposition(aten.kaiser_window)
def kaiser(length: int, periodic: bool = True, beta: float = 12.0, **options: Any) -> torch.Tensor:
    dtype = options.pop("dtype", None) or torch.get_default_dtype()
    height = torch.bartlett_window(length, periodic, dtype=torch.promote_types(dtype, torch.float32), **options)
    return (torch.i0(beta * (height * (2 - height)).sqrt()) / torch.i0(height.new_full((), beta))).to(dtype)
