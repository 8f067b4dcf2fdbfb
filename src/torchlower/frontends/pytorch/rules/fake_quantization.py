"""Fake quantization, its gradients, and the observer that PyTorch fuses with it."""

from typing import Any

import torch
from torch import Tensor

from torchlower.frontends.pytorch.rules.registry import aten, decomposition

_SMALLEST_SCALE = 6.1e-5  # PyTorch's, so that a scale is a normal number in float16


def _along(parameter: Tensor, x: Tensor, axis: int) -> Tensor:
    return parameter.reshape([-1 if i == axis % x.ndim else 1 for i in range(x.ndim)])


def _clamped(steps: Tensor, low: int, high: int) -> Tensor:
    """A NaN becomes the lowest step."""
    return torch.where(steps >= low, steps.clamp(max=high), low)


def _fake_quantize(x: Tensor, scale: Tensor, zero_point: Any, low: int, high: int) -> tuple[Tensor, Tensor]:
    """The result, and where the gradient passes."""
    scale = scale.float()
    scaled = x.to(torch.promote_types(x.dtype, torch.float32)) * (1 / scale)
    is_fractional = isinstance(zero_point, Tensor) and zero_point.is_floating_point()
    steps = (scaled + zero_point).round() if is_fractional else scaled.round() + zero_point
    return ((_clamped(steps, low, high) - zero_point).float() * scale).to(x.dtype), (steps >= low) & (steps <= high)


@decomposition(aten.fake_quantize_per_tensor_affine_cachemask.default)
def per_tensor(x: Tensor, scale: float, zero_point: int, low: int, high: int) -> tuple[Tensor, Tensor]:
    return _fake_quantize(x, x.new_full((), scale, dtype=torch.float32), zero_point, low, high)


@decomposition(aten._fake_quantize_per_tensor_affine_cachemask_tensor_qparams.default)
def per_tensor_if_enabled(x: Tensor, scale: Tensor, zero_point: Tensor, enabled: Tensor, low: int, high: int) -> Any:
    y, passes = _fake_quantize(x, scale.reshape(()), zero_point.reshape(()).int(), low, high)
    is_off = enabled.reshape(()) == 0
    return torch.where(is_off, x, y), passes | is_off


@decomposition(aten.fake_quantize_per_channel_affine_cachemask.default)
def per_channel(x: Tensor, scale: Tensor, zero_point: Tensor, axis: int, low: int, high: int) -> tuple[Tensor, Tensor]:
    return _fake_quantize(x, _along(scale, x, axis), _along(zero_point, x, axis), low, high)


def _whole(zero_point: Tensor, low: int, high: int) -> Tensor:
    return zero_point.round().clamp(low, high).int()


@decomposition(aten._fake_quantize_learnable_per_tensor_affine.default)
def learnable(x: Tensor, scale: Tensor, zero_point: Tensor, low: int, high: int, grad_factor: float = 1) -> Tensor:
    return _fake_quantize(x, scale[0], _whole(zero_point[0], low, high), low, high)[0]


@decomposition(aten._fake_quantize_learnable_per_channel_affine.default)
def learnable_per_channel(
    x: Tensor, scale: Tensor, zero_point: Tensor, axis: int, low: int, high: int, grad_factor: float = 1
) -> Tensor:
    return per_channel(x, scale, _whole(zero_point, low, high), axis, low, high)[0]


def _learnable_gradients(
    grad: Tensor, x: Tensor, scale: Tensor, offset: Tensor, low: int, high: int, factor: float
) -> Any:
    """Each element's share of the gradients for `x`, the scale and the zero point."""
    steps = (x * (1 / scale) + offset).round()
    inside, levels = (steps >= low) & (steps <= high), _clamped(steps, low, high) - offset
    by_scale = torch.where(inside, (levels * scale - x) * (1 / scale), levels)
    return grad * inside, grad * by_scale * factor, torch.where(inside, 0, -grad * scale * factor)


@decomposition(aten._fake_quantize_learnable_per_tensor_affine_backward.default)
def learnable_backward(
    grad: Tensor, x: Tensor, scale: Tensor, zero_point: Tensor, low: int, high: int, grad_factor: float = 1
) -> Any:
    offset = (zero_point[0] + 0.5).clamp(low, high).trunc()
    x_grad, *shares = _learnable_gradients(grad, x, scale[0], offset, low, high, grad_factor)
    return x_grad, *(share.sum().reshape(1) for share in shares)


@decomposition(aten._fake_quantize_learnable_per_channel_affine_backward.default)
def learnable_per_channel_backward(
    grad: Tensor, x: Tensor, scale: Tensor, zero_point: Tensor, axis: int, low: int, high: int, grad_factor: float = 1
) -> Any:
    scale, offset = _along(scale, x, axis), _along(_whole(zero_point, low, high), x, axis)
    x_grad, *shares = _learnable_gradients(grad, x, scale, offset, low, high, grad_factor)
    return x_grad, *(share.sum_to_size(scale.shape).flatten() for share in shares)


def _parameters(smallest: Tensor, largest: Tensor, low: int, high: int, symmetric: bool) -> tuple[Tensor, Tensor]:
    """The scale and zero point for a range of values."""
    half, is_centred = (high - low) // 2, (smallest < 0) & (largest > 0) & symmetric
    step = torch.maximum(-smallest / (half + 1), largest / half)
    smallest = torch.where(is_centred, -step * (half + 1), smallest).clamp(max=0)
    largest = torch.where(is_centred, step * half, largest).clamp(min=0)
    scale = (largest - smallest) / (high - low)
    scale = torch.where((1 / scale).isinf(), 0.1, scale)
    zero_point = torch.where(is_centred, low + half + 1, (low - smallest / scale).round().clamp(low, high))
    return scale.clamp(min=_SMALLEST_SCALE), zero_point


@decomposition(aten._fused_moving_avg_obs_fq_helper_functional.default)
def observe_and_quantize(
    x: Tensor,
    observes: Tensor,
    quantizes: Tensor,
    smallest: Tensor,
    largest: Tensor,
    scale: Tensor,
    zero_point: Tensor,
    rate: float,
    low: int,
    high: int,
    axis: int,
    per_row_fake_quant: bool = False,
    symmetric_quant: bool = False,
) -> Any:
    observes, quantizes = observes.reshape(()) != 0, quantizes.reshape(()) != 0
    rows = x.movedim(axis, 0).reshape(x.shape[axis], -1) if per_row_fake_quant else x.reshape(1, -1)
    if smallest.numel() != rows.shape[0]:
        raise ValueError("the observer takes its size in its first call; run the model once before lowering it")

    def averaged(old: Tensor, seen: Tensor) -> Tensor:
        seen = seen.reshape(old.shape).to(old.dtype)
        return torch.where(observes, torch.where(old.isinf(), seen, old + rate * (seen - old)), old)

    smallest, largest = averaged(smallest, rows.amin(1)), averaged(largest, rows.amax(1))
    chosen = _parameters(smallest, largest, low, high, symmetric_quant)
    scale, zero_point = (
        torch.where(quantizes, new.reshape(old.shape).to(old.dtype), old)
        for new, old in zip(chosen, (scale, zero_point), strict=True)
    )
    step, offset = (_along(p, x, axis) if per_row_fake_quant else p.reshape(()) for p in (scale, zero_point))
    y, passes = _fake_quantize(x, step, offset, low, high)
    return torch.where(quantizes, y, x), passes | ~quantizes, smallest, largest, scale, zero_point
