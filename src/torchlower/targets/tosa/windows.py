"""Sliding windows: TOSA's pooling where it means the same, and combined slices elsewhere."""

import functools
from collections.abc import Sequence
from typing import Any

from torchlower.ir import DType, Node, Value, ops
from torchlower.ir.primitives import identity_of, window_count
from torchlower.targets.tosa.dynamic import require_static
from torchlower.targets.tosa.operators import around, operator, zero_point

Ints = Sequence[int]
Pairs = Sequence[tuple[int, int]]


def exact_padding(x: Value, spans: Ints, strides: Ints, padding: Pairs, fill: Any) -> tuple[Value, tuple[int, ...]]:
    """TOSA wants the last window to end with the padded input. Drops what no window sees, channels last."""
    amounts: list[int] = []
    for axis, (span, stride, (low, high)) in enumerate(zip(spans, strides, padding, strict=True), 1):
        if stride == 1 and not isinstance(x.shape[axis], int):
            amounts += [low, high]
            continue
        require_static("along a window that has a stride", x.shape[axis])
        high -= (low + x.shape[axis] + high - span) % stride
        if x.shape[axis] + high <= 0:
            x, low = ops.pad_axis(x, axis, low, 0, fill), 0
        x = ops.pad_axis(x, axis, 0, min(high, 0))
        amounts += [low, max(high, 0)]
    return x, tuple(amounts)


def pool(name: str, x: Value, kernel: Ints, strides: Ints, padding: Pairs, offset: int = 0) -> Value:
    """Pools NHWC. Each amount of padding is less than the kernel. `offset` is an average's zero point."""
    counts = [window_count(x.shape[1 + at], kernel[at], strides[at], 1, padding[at]) for at in range(2)]
    x, amounts = exact_padding(x, kernel, strides, padding, 0)
    operands, attributes = [x], dict[str, Any](kernel=tuple(kernel), stride=tuple(strides), pad=amounts)
    if name == "avg_pool2d":
        operands += [zero_point(offset, x.dtype)] * 2
        attributes["acc_type"] = DType.F32 if x.dtype.is_float else DType.I32
    return operator(name, operands, (x.shape[0], *counts, x.shape[3]), x.dtype, **attributes)


def window(node: Node, x: Value) -> Value:
    """Every combiner can take the axes one at a time."""
    combiner = node["combiner"]
    axes = list(zip(node["window"], node["strides"], node["dilations"], node["padding"], strict=True))
    pending = [axis for axis, (size, stride, _, pair) in enumerate(axes) if (size, stride, pair) != (1, 1, (0, 0))]

    def fits_max_pool(axis: int) -> bool:
        size, _, dilation, pair = axes[axis]
        return combiner == "max" and x.dtype in (DType.F32, DType.I8) and dilation == 1 and max(pair) < size

    while pending:
        axis = pending.pop(0)
        if not fits_max_pool(axis):
            x = _combine_slices(x, axis, combiner, *axes[axis])
            continue
        last = pending.pop(0) if pending[:1] == [axis + 1] and fits_max_pool(axis + 1) else axis
        image = around(x, axis, last) if last > axis else ops.unsqueeze(around(x, axis), 2)
        height, row_stride, _, row_padding = axes[axis]
        width, column_stride, _, column_padding = axes[last] if last > axis else (1, 1, 1, (0, 0))
        kernel, strides, padding = (height, width), (row_stride, column_stride), (row_padding, column_padding)
        shape = (*node.result.shape[: last + 1], *x.shape[last + 1 :])
        x = ops.reshape(pool("max_pool2d", image, kernel, strides, padding), shape)
    return x


def _combine_slices(
    x: Value, axis: int, combiner: str, size: int, stride: int, dilation: int, padding: tuple[int, int]
) -> Value:
    count = window_count(x.shape[axis], size, stride, dilation, padding)
    fill = identity_of(combiner, x.dtype)
    if x.dtype is DType.I64 and combiner != "add":
        fill = ops.reduce(x, "min" if combiner == "max" else "max")  # as neutral as the identity, and it fits in i32
    x = ops.pad_axis(x, axis, *padding, fill)
    if count == 1:
        return ops.reduce(ops.narrow(x, axis, 0, size, dilation), combiner, axis, keepdim=True)
    taps = (ops.narrow(x, axis, tap * dilation, count, stride) for tap in range(size))
    return functools.reduce(functools.partial(ops.combine, combiner), taps)
