"""Padding with a tensor's own elements: reflected, replicated or wrapped around. A negative amount crops."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch import fx

from torchlower.frontends.pytorch.capture.operators import named_arguments
from torchlower.frontends.pytorch.rules.registry import aten, rule
from torchlower.ir import Size, Value, ops, sizes


def _sides(padding: Sequence[Size]) -> Iterator[tuple[int, Size, Size, Size, Size]]:
    """Each padded axis, with what is added before and after it, and then what is cropped there, negated."""
    for i in range(len(padding) // 2):
        low, high = padding[2 * i : 2 * i + 2]
        yield -1 - i, sizes.maximum(low, 0), sizes.maximum(high, 0), sizes.minimum(low, 0), sizes.minimum(high, 0)


def _mirrored(x: Value, axis: int, start: Size, length: Size) -> Value:
    return ops.reverse(ops.narrow(x, axis, start, length), [axis])


@rule(aten.reflection_pad1d, aten.reflection_pad2d, aten.reflection_pad3d)
def reflection_pad(x: Value, padding: Sequence[Size]) -> Value:
    for axis, low, high, *crops in _sides(padding):
        size = x.shape[axis]
        ops.require(sizes.maximum(low, high) + 1, "<=", size, "a reflection must be shorter than its axis")
        x = ops.concatenate([_mirrored(x, axis, 1, low), x, _mirrored(x, axis, size - 1 - high, high)], axis)
        x = ops.pad_axis(x, axis, *crops)
    return x


@rule(aten.reflection_pad1d_backward, aten.reflection_pad2d_backward, aten.reflection_pad3d_backward, widen=True)
def reflection_pad_backward(grad: Value, x: Value, padding: Sequence[Size]) -> Value:
    for axis, low, high, crop_low, crop_high in _sides(padding):
        size, whole = x.shape[axis], ops.pad_axis(grad, axis, -crop_low, -crop_high)
        before = ops.pad_axis(_mirrored(whole, axis, 0, low), axis, 1, size - 1 - low)
        after = ops.pad_axis(_mirrored(whole, axis, low + size, high), axis, size - 1 - high, 1)
        grad = ops.narrow(whole, axis, low, size) + before + after
    return grad


@rule(aten.replication_pad1d, aten.replication_pad2d, aten.replication_pad3d)
def replication_pad(x: Value, padding: Sequence[Size]) -> Value:
    for axis, low, high, *crops in _sides(padding):
        before, after = (
            ops.broadcast_to(ops.narrow(x, axis, edge, 1), ops.replaced(x.shape, axis, amount))
            for edge, amount in ((0, low), (x.shape[axis] - 1, high))
        )
        x = ops.pad_axis(ops.concatenate([before, x, after], axis), axis, *crops)
    return x


@rule(aten.replication_pad1d_backward, aten.replication_pad2d_backward, aten.replication_pad3d_backward, widen=True)
def replication_pad_backward(grad: Value, x: Value, padding: Sequence[Size]) -> Value:
    for axis, low, high, crop_low, crop_high in _sides(padding):
        size, whole = x.shape[axis], ops.pad_axis(grad, axis, -crop_low, -crop_high)
        before = ops.reduce_sum(ops.narrow(whole, axis, 0, low), axis, keepdim=True)
        after = ops.reduce_sum(ops.narrow(whole, axis, low + size, high), axis, keepdim=True)
        edges = ops.pad_axis(before, axis, 0, size - 1) + ops.pad_axis(after, axis, size - 1, 0)
        grad = ops.narrow(whole, axis, low, size) + edges
    return grad


@rule(aten._pad_circular)
def circular_pad(x: Value, padding: Sequence[Size]) -> Value:
    for axis, low, high, *crops in _sides(padding):
        x = ops.pad_axis(x, axis, *crops)
        size = x.shape[axis]
        ops.require(sizes.maximum(low, high), "<=", size, "circular padding must not wrap around more than once")
        x = ops.concatenate([ops.narrow(x, axis, size - low, low), x, ops.narrow(x, axis, 0, high)], axis)
    return x


PADDINGS = {"reflect": reflection_pad, "replicate": replication_pad, "circular": circular_pad}


def _pads_with_own_elements(node: fx.Node) -> bool:
    return named_arguments(node)["mode"] in PADDINGS


@rule(aten.pad, when=_pads_with_own_elements)
def pad(x: Value, padding: Sequence[Size], mode: str, _: Any) -> Value:
    return PADDINGS[mode](x, padding)
