"""Products and convolutions as TOSA's operators, which take f32, f16 or i8, and otherwise as sums of products."""

import itertools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from torchlower.ir import DType, Node, Value, ops
from torchlower.ir.primitives import free_axes, window_count
from torchlower.targets.tosa.dynamic import count_dynamic
from torchlower.targets.tosa.operators import operator, zero_point
from torchlower.targets.tosa.windows import exact_padding

Attributes = Mapping[str, Any]
ZeroPoints = tuple[int, int]


def _is_native(a: Value, dtype: DType) -> bool:
    return dtype.is_float or (a.dtype is DType.I8 and dtype is DType.I32)


def _accumulator(x: Value) -> DType:
    return DType.I32 if x.dtype is DType.I8 else DType.F32


def _result_type(x: Value) -> DType:
    """Of a convolution, which rounds its sums itself."""
    return DType.F16 if x.dtype is DType.F16 else _accumulator(x)


def _native_operands(a: Value, b: Value, dtype: DType) -> tuple[Value, Value]:
    is_widened = dtype.is_float and a.dtype is not DType.F16
    return (ops.convert(a, DType.F32), ops.convert(b, DType.F32)) if is_widened else (a, b)


def as_matrices(x: Value, attrs: Attributes, side: int, *, contracted_last: bool) -> Value:
    batch, contract = attrs["batch"][side], attrs["contract"][side]
    free = free_axes(x.rank, batch, contract)
    groups = [batch, free, contract] if contracted_last else [batch, contract, free]
    ordered = ops.transpose(x, [axis for group in groups for axis in group])
    return ops.reshape(ordered, [math.prod(x.shape[axis] for axis in group) for group in groups])


def matmul(a: Value, b: Value, attrs: Attributes, zero_points: ZeroPoints = (0, 0)) -> Value:
    left, right = as_matrices(a, attrs, 0, contracted_last=True), as_matrices(b, attrs, 1, contracted_last=False)
    operands = [left, right, *(zero_point(number, a.dtype) for number in zero_points)]
    return operator("matmul", operands, (*left.shape[:2], right.shape[2]), _accumulator(a))


def dot_general(node: Node, a: Value, b: Value) -> Value:
    dtype = node["dtype"]
    if (a.rank, b.rank, node["contract"][0]) == (3, 2, (2,)) and count_dynamic(a.shape[:2]) == 2:
        # Merged, the two dynamic axes could not be parted again.
        weights = ops.broadcast_to(
            ops.move_axis(b, node["contract"][1][0], 0), (a.shape[0], a.shape[2], node.result.shape[2])
        )
        return ops.dot_general(a, weights, ([2], [1]), ([0], [0]), dtype)
    if _is_native(a, dtype):
        product = matmul(*_native_operands(a, b, dtype), node.attrs)
    else:
        left, right = (as_matrices(x, node.attrs, side, contracted_last=True) for side, x in enumerate((a, b)))
        product = ops.reduce_sum(ops.convert(left, dtype)[:, :, None] * ops.convert(right, dtype)[:, None], 3)
    return ops.convert(ops.reshape(product, node.result.shape), dtype)


def conv(node: Node, x: Value, kernel: Value, bias: np.ndarray | None = None) -> Value:
    assert node["channels_last"]
    dtype = node["dtype"]
    if not _is_native(x, dtype):
        return _conv_by_taps(ops.convert(x, dtype), ops.convert(kernel, dtype), node)
    return ops.convert(convolve(*_native_operands(x, kernel, dtype), node.attrs, bias), dtype)


def _conv_by_taps(x: Value, kernel: Value, node: Node) -> Value:
    x = ops.pad_spatial(x, node["padding"], node["input_dilations"], channels_last=True)
    *taps, inputs, _ = kernel.shape
    groups, shape = node["groups"], node.result.shape
    total = ops.full((math.prod(shape[:-1]), groups, shape[-1] // groups), 0, x.dtype)
    for tap in itertools.product(*map(range, taps)):
        starts = [at * dilation for at, dilation in zip(tap, node["dilations"], strict=True)]
        seen = ops.strided_slice(x, (0, *starts, 0), (*shape[:-1], x.shape[-1]), (1, *node["strides"], 1))
        weights = ops.transpose(ops.reshape(kernel[tap], (inputs, groups, -1)), (1, 2, 0))
        total = total + ops.reduce_sum(ops.reshape(seen, (-1, groups, 1, inputs)) * weights, 3)
    return ops.reshape(total, shape)


def convolve(
    x: Value, kernel: Value, attrs: Attributes, bias: np.ndarray | None = None, zero_points: ZeroPoints = (0, 0)
) -> Value:
    """The `conv` primitive, channels last, of operands less their zero points, plus a bias for each channel."""
    if x.rank == 3:
        lifted = {name: (1, *attrs[name]) for name in ("strides", "dilations", "input_dilations")}
        attrs = {**attrs, **lifted, "padding": ((0, 0), *attrs["padding"])}
        return ops.squeeze(convolve(ops.unsqueeze(x, 1), ops.unsqueeze(kernel, 0), attrs, bias, zero_points), 1)
    *taps, inputs, outputs = kernel.shape
    groups, strides, dilations = attrs["groups"], attrs["strides"], attrs["dilations"]
    accumulator = _accumulator(x)
    bias = np.zeros(outputs) if bias is None else bias
    is_depthwise = x.rank == 4 and groups > 1 and inputs == 1
    if groups > 1 and not is_depthwise:
        single, width = {**attrs, "groups": 1}, outputs // groups
        parts = [
            (ops.narrow(x, -1, group * inputs, inputs), ops.narrow(kernel, -1, group * width, width))
            for group in range(groups)
        ]
        biases = np.split(bias, groups)
        return ops.concatenate(
            [convolve(*part, single, b, zero_points) for part, b in zip(parts, biases, strict=True)], -1
        )

    offsets = [
        ops.constant(bias.astype(_result_type(x).numpy)),
        *(zero_point(number, x.dtype) for number in zero_points),
    ]
    if any(dilation > 1 for dilation in attrs["input_dilations"]):
        if x.rank == 4 and groups == 1 and strides == dilations == (1, 1):
            return _transposed_conv(x, kernel, attrs, offsets)
        gaps = (0, *(dilation - 1 for dilation in attrs["input_dilations"]), 0)
        x = ops.pad(x, [0] * x.rank, [0] * x.rank, zero_points[0], gaps)
    counts = [
        window_count(*axis) for axis in zip(x.shape[1:-1], taps, strides, dilations, attrs["padding"], strict=True)
    ]
    spans = [(tap - 1) * dilation + 1 for tap, dilation in zip(taps, dilations, strict=True)]
    x, padding = exact_padding(x, spans, strides, attrs["padding"], zero_points[0])
    if is_depthwise:
        name, weights = "depthwise_conv2d", ops.reshape(kernel, (*taps, groups, -1))
    else:
        name, weights = f"conv{len(taps)}d", ops.move_axis(kernel, -1, 0)
    attributes = {"pad": padding, "stride": strides, "dilation": dilations, "acc_type": accumulator}
    return operator(name, [x, weights, *offsets], (x.shape[0], *counts, outputs), _result_type(x), **attributes)


def _transposed_conv(x: Value, kernel: Value, attrs: Attributes, offsets: list[Value]) -> Value:
    *taps, _, outputs = kernel.shape
    strides, accumulator = attrs["input_dilations"], _accumulator(x)
    margins = [(low - tap + 1, high - tap + 1) for tap, (low, high) in zip(taps, attrs["padding"], strict=True)]
    axes = zip(x.shape[1:3], strides, taps, margins, strict=True)
    shape = (x.shape[0], *((size - 1) * stride + tap + sum(margin) for size, stride, tap, margin in axes), outputs)
    weights = ops.reverse(ops.move_axis(kernel, -1, 0), (1, 2))
    attributes = {"out_pad": (*margins[0], *margins[1]), "stride": strides, "acc_type": accumulator}
    return operator("transpose_conv2d", [x, weights, *offsets], shape, _result_type(x), **attributes)
