"""Convolution over one to three axes, its transpose, and their gradients."""

from dataclasses import dataclass
from typing import Any

from torchlower.frontends.pytorch.rules.registry import aten, result_dtype, result_shape, rule
from torchlower.ir import Shape, Value, ops
from torchlower.ir.composites.convolution import conv_kernel_gradient
from torchlower.ir.composites.pooling import per_axis


@dataclass(frozen=True)
class _Geometry:
    strides: list[int]
    padding: list[int]
    dilations: list[int]
    groups: int

    @staticmethod
    def of(kernel: Value, strides: Any, padding: Any, dilations: Any, groups: int) -> "_Geometry":
        count = kernel.rank - 2
        return _Geometry(per_axis(strides, count), per_axis(padding, count), per_axis(dilations, count), groups)

    def forward(self, x: Value, kernel: Value) -> Value:
        return ops.conv(x, kernel, self.strides, [(p, p) for p in self.padding], self.dilations, groups=self.groups)

    def input_gradient(self, grad: Value, kernel: Value, input_shape: Shape) -> Value:
        """Also the transposed convolution."""
        swapped = ops.swap_axes(kernel, 0, 1)
        if self.groups != 1:
            swapped = ops.flatten(ops.swap_axes(ops.unflatten(kernel, 0, (self.groups, -1)), 1, 2), 0, 1)
        flipped = ops.reverse(swapped, range(2, kernel.rank))
        axes = zip(
            input_shape[2:], grad.shape[2:], kernel.shape[2:], self.strides, self.padding, self.dilations, strict=True
        )
        padding = [(d * (k - 1) - p, size + p - (count - 1) * s - 1) for size, count, k, s, p, d in axes]
        ones = [1] * len(padding)
        result = ops.conv(
            grad, flipped, ones, padding, self.dilations, input_dilations=self.strides, groups=self.groups
        )
        return ops.assume_shape(result, input_shape)

    def kernel_gradient(self, grad: Value, x: Value, kernel_shape: Shape) -> Value:
        return conv_kernel_gradient(grad, x, shape=kernel_shape, **vars(self))


def _with_bias(y: Value, bias: Value | None) -> Value:
    return ops.convert(y if bias is None else y + ops.broadcast_in(bias, y.shape, [1]), result_dtype())


@rule(aten.convolution, aten._convolution.default)
def convolution(
    x: Value,
    kernel: Value,
    bias: Value | None,
    strides: list[int],
    padding: list[int],
    dilations: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
    *_: Any,
) -> Value:
    geometry = _Geometry.of(kernel, strides, padding, dilations, groups)
    y = geometry.input_gradient(x, kernel, result_shape()) if transposed else geometry.forward(x, kernel)
    return _with_bias(y, bias)


@rule(aten.conv1d.default, aten.conv2d.default, aten.conv3d.default)
def conv(x: Value, kernel: Value, bias: Value | None, *geometry: Any) -> Value:
    batched = x if x.rank == kernel.rank else x[None]
    y = _with_bias(_Geometry.of(kernel, *geometry).forward(batched, kernel), bias)
    return y if x.rank == kernel.rank else y[0]


@rule(aten.convolution_backward)
def convolution_backward(
    grad: Value,
    x: Value,
    kernel: Value,
    bias_shape: Any,
    strides: list[int],
    padding: list[int],
    dilations: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
    wanted: list[bool],
) -> list[Value | None]:
    geometry = _Geometry.of(kernel, strides, padding, dilations, groups)
    results: list[Value | None] = [None, None, ops.reduce_sum(grad, [0, *range(2, grad.rank)]) if wanted[2] else None]
    if wanted[0] and transposed:  # output padding can leave room for one more window than there were inputs
        results[0] = ops.strided_slice(geometry.forward(grad, kernel), [0] * x.rank, x.shape)
    elif wanted[0]:
        results[0] = geometry.input_gradient(grad, kernel, x.shape)
    if wanted[1]:
        results[1] = geometry.kernel_gradient(*((x, grad) if transposed else (grad, x)), kernel.shape)
    return [result if result is None else ops.convert(result, x.dtype) for result in results]
