"""Quantized tensors, in which an integer `q` stands for `(q - zero_point) * scale`, and products of them."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
import torch.ao.quantization.fx._decomposed  # defines the operators
from onnx import TensorProto

from torchlower.errors import UnsupportedError
from torchlower.frontends.onnx.element_types import CARRIERS, NARROW_INTEGERS, onnx_type, torch_type
from torchlower.frontends.onnx.operators.casts import convert
from torchlower.frontends.onnx.operators.convolution import convolve
from torchlower.frontends.onnx.registry import MICROSOFT, operator
from torchlower.frontends.onnx.tracing import ops
from torchlower.frontends.onnx.tracing.tensor import (
    Tensor,
    aten,
    call,
    cast,
    constant,
    expand,
    pointwise,
)
from torchlower.ir.ops import replaced

decomposed = torch.ops.quantized_decomposed
_BYTES = (torch.int8, torch.uint8)


def _spread(parameter: Tensor, x: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """A scale or a zero point, for the whole of `x`, for each place along an axis, or for each block."""
    if parameter.numel == 1:
        return ops.reshape(parameter, ())
    if not block_size:
        return ops.along(parameter, axis, x.rank)
    axis = ops.axis_of(x, axis)
    blocks = ops.unsqueeze(parameter, axis + 1)
    repeated = ops.flatten(expand(blocks, replaced(blocks.shape, axis + 1, block_size)), axis, axis + 2)
    return ops.narrow(repeated, axis, 0, x.shape[axis])


def _limits(code: int) -> tuple[int, int]:
    return NARROW_INTEGERS.get(code) or (ops.lowest(torch_type(code)), ops.highest(torch_type(code)))


@operator("QuantizeLinear")
@operator("QuantizeLinear", domain=MICROSOFT)
def quantize(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    saturate: int = 1,
    precision: int = 0,
) -> Tensor:
    code = output_dtype or (onnx_type(zero_point) if zero_point else TensorProto.UINT8)
    divided_in = torch_type(precision) if precision else scale.dtype if scale.dtype.itemsize > 1 else torch.float32
    divided_in = divided_in if divided_in.is_floating_point else torch.float32
    steps = ops.widened(cast(x, divided_in) / _spread(cast(scale, divided_in), x, axis, block_size))
    offset = _spread(cast(zero_point, steps.dtype), x, axis, block_size) if zero_point else 0
    if torch_type(code).is_floating_point:
        return convert(steps + offset, to=code, saturate=saturate)
    q = cast(ops.clamp(ops.round_even(steps) + offset, *_limits(code)), torch_type(code))
    return dataclasses.replace(q, narrow_type=code) if code in CARRIERS else q


@operator("DequantizeLinear")
@operator("DequantizeLinear", domain=MICROSOFT)
def dequantize(
    q: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    """PyTorch's own operator where there is one, since the passes make integer products of that."""
    dtype, scale = torch_type(output_dtype) if output_dtype else scale.dtype, cast(scale, torch.float32)
    if q.dtype in _BYTES and not block_size:
        zero_point = cast(zero_point, torch.int64) if zero_point else ops.full(scale.shape, 0, torch.int64)
        parameters: list[Any]
        if scale.numel == 1:
            target = decomposed.dequantize_per_tensor.tensor
            parameters = [ops.reshape(x, ()) for x in (scale, zero_point)]
        else:
            target, parameters = decomposed.dequantize_per_channel.default, [scale, zero_point, ops.axis_of(q, axis)]
        args = [q, *parameters, ops.lowest(q.dtype), ops.highest(q.dtype), q.dtype]
        return cast(call(target, args, q.shape, torch.float32), dtype)
    steps = cast(q, torch.float32)
    steps = steps - _spread(cast(zero_point, torch.float32), q, axis, block_size) if zero_point else steps
    return cast(steps * _spread(scale, q, axis, block_size), dtype)


@operator("DynamicQuantizeLinear")
def quantize_by_range(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    low, high = ops.minimum(ops.amin(x, range(x.rank)), 0), ops.maximum(ops.amax(x, range(x.rank)), 0)
    scale = ops.where(high > low, (high - low) / 255, 1)
    zero_point = cast(ops.round_even(ops.clamp(-low / scale, 0, 255)), torch.uint8)
    return quantize(x, scale, zero_point), scale, zero_point


def _offset(zero_point: Tensor | None, axis: int, rank: int) -> Tensor | None:
    """In i32, and shaped to broadcast. `None` if it is known to be zero."""
    if zero_point is None or (zero_point.value is not None and not zero_point.value.any()):
        return None
    return _for_matrix(cast(zero_point, torch.int32), axis, rank)


def _for_matrix(parameter: Tensor, axis: int, rank: int) -> Tensor:
    """One number, a vector for the rows or the columns, or a tensor that broadcasts already."""
    if parameter.numel == 1:
        return ops.reshape(parameter, ())
    return ops.along(parameter, axis, rank) if parameter.rank == 1 else parameter


@operator("MatMulInteger")
def multiply_integers(
    a: Tensor, b: Tensor, a_zero_point: Tensor | None = None, b_zero_point: Tensor | None = None
) -> Tensor:
    """The bytes are multiplied as they are, which processors have instructions for. The zero points come off after."""
    if min(a.rank, b.rank) == 1:
        matrices = ops.unsqueeze(a, 0) if a.rank == 1 else a, ops.unsqueeze(b, 1) if b.rank == 1 else b
        product = multiply_integers(*matrices, a_zero_point, b_zero_point)
        return ops.reshape(product, (*product.shape[:-2], *a.shape[-2:-1], *b.shape[1:][-1:]))
    a_offset, b_offset = _offset(a_zero_point, -2, a.rank), _offset(b_zero_point, -1, b.rank)
    if b.dtype is torch.uint8 and b.value is not None:  # those instructions take signed weights
        b, b_offset = constant(b.value.view(torch.int8) ^ -128), (b_offset or constant(0, torch.int32)) - 128
    a, b = cast(a, torch.int32), cast(b, torch.int32)
    product = ops.matmul(a, b)
    if a_offset:
        product = product - a_offset * ops.total(b, [-2], True)
    if b_offset:
        rows = ops.total(a, [-1], True)
        product = product - (rows - a_offset * a.shape[-1] if a_offset else rows) * b_offset
    return product


@operator("ConvInteger")
def convolve_integers(
    x: Tensor, w: Tensor, x_zero_point: Tensor | None = None, w_zero_point: Tensor | None = None, **others: Any
) -> Tensor:
    pairs = ((x, _offset(x_zero_point, 1, x.rank)), (w, _offset(w_zero_point, 0, w.rank)))
    x, w = (cast(q, torch.int32) - offset if offset else cast(q, torch.int32) for q, offset in pairs)
    return convolve(x, w, **others)


@operator("MatMulIntegerToFloat", domain=MICROSOFT)
def multiply_to_floats(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero_point: Any = None,
    b_zero_point: Any = None,
    bias: Any = None,
) -> Tensor:
    scale = _for_matrix(ops.widened(a_scale), -2, a.rank) * _for_matrix(ops.widened(b_scale), -1, b.rank)
    if a.dtype.is_floating_point:
        product = ops.matmul(
            *(ops.widened(q) - (ops.widened(z) if z else 0) for q, z in ((a, a_zero_point), (b, b_zero_point)))
        )
    else:
        product = cast(multiply_integers(a, b, a_zero_point, b_zero_point), torch.float32)
    return cast(product * scale + ops.widened(bias) if bias else product * scale, bias.dtype if bias else scale.dtype)


@operator("DynamicQuantizeMatMul", domain=MICROSOFT)
def multiply_by_integers(a: Tensor, b: Tensor, b_scale: Tensor, b_zero_point: Any = None, bias: Any = None) -> Tensor:
    q, scale, zero_point = quantize_by_range(a)
    return multiply_to_floats(q, b, scale, b_scale, zero_point, b_zero_point, bias)


@operator("QLinearMatMul")
def multiply_quantized(
    a: Tensor,
    a_scale: Tensor,
    a_zero_point: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero_point: Tensor,
    scale: Tensor,
    zero_point: Tensor,
) -> Tensor:
    product = multiply_to_floats(a, b, a_scale, b_scale, a_zero_point, b_zero_point)
    return quantize(product, ops.widened(scale), zero_point, axis=-2)


@operator("QLinearConv")
def convolve_quantized(
    x: Tensor,
    x_scale: Tensor,
    x_zero_point: Tensor,
    w: Tensor,
    w_scale: Tensor,
    w_zero_point: Tensor,
    scale: Tensor,
    zero_point: Tensor,
    bias: Tensor | None = None,
    **others: Any,
) -> Tensor:
    y = convolve(dequantize(x, x_scale, x_zero_point), dequantize(w, w_scale, w_zero_point, axis=0), **others)
    return quantize(y + ops.along(cast(bias, y.dtype) * x_scale * w_scale, 1, y.rank) if bias else y, scale, zero_point)


def _register_quantized(name: str, function: Callable[..., Tensor]) -> None:
    """ONNX Runtime's operators that take a scale and a zero point after each operand, and then the result's."""

    @operator(f"QLinear{name}", domain=MICROSOFT)
    def quantized(*inputs: Any, **attributes: Any) -> Tensor:
        count = (len(inputs) - 1) // 3
        scale, *zero_point = inputs[3 * count :]
        y = function(*(dequantize(*inputs[3 * at : 3 * at + 3]) for at in range(count)), **attributes)
        return quantize(y, scale, *zero_point, output_dtype=onnx_type(inputs[0]))


_register_quantized("Add", Tensor.__add__)
_register_quantized("Mul", Tensor.__mul__)
_register_quantized("Sigmoid", ops.sigmoid)
_register_quantized("LeakyRelu", lambda x, alpha=0.01: ops.like(aten.leaky_relu.default, x, alpha))
_register_quantized(
    "GlobalAveragePool", lambda x, channels_last=0: ops.mean(x, range(2 - channels_last, x.rank - channels_last), True)
)


@operator("QLinearConcat", domain=MICROSOFT)
def concatenate_quantized(scale: Tensor, zero_point: Tensor, *inputs: Tensor, axis: int) -> Tensor:
    return quantize(
        ops.cat([dequantize(*inputs[at : at + 3]) for at in range(0, len(inputs), 3)], axis), scale, zero_point
    )


@operator("QGemm", domain=MICROSOFT)
def gemm_quantized(
    a: Tensor,
    a_scale: Tensor,
    a_zero_point: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero_point: Tensor,
    c: Tensor | None = None,
    scale: Tensor | None = None,
    zero_point: Tensor | None = None,
    *,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    total = multiply_integers(
        ops.transposed(a) if transA else a, ops.transposed(b) if transB else b, a_zero_point, b_zero_point
    )
    y = cast(total + c if c else total, torch.float32) * (a_scale * b_scale * alpha)
    return quantize(y, scale, zero_point) if scale else y


def _unpacked(packed: Tensor, bits: int) -> Tensor:
    """Each byte as several numbers along the last axis, the lowest bits first."""
    if packed.value is not None:
        shifts = torch.arange(0, 8, bits, dtype=torch.uint8)
        return constant((packed.value[..., None] >> shifts & 2**bits - 1).flatten(-2))
    shifted = pointwise(
        aten.bitwise_right_shift.Tensor, ops.unsqueeze(packed, -1), constant(range(0, 8, bits), torch.uint8)
    )
    return ops.flatten(pointwise(aten.bitwise_and.Tensor, shifted, 2**bits - 1), -2)


@operator("MatMulNBits", domain=MICROSOFT)
def multiply_by_blocks(
    x: Tensor,
    packed: Tensor,
    scales: Tensor,
    zero_points: Tensor | None = None,
    groups: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
) -> Tensor:
    """`accuracy_level` is the least that would do, so it is always met."""
    if bits not in (2, 4, 8):
        raise UnsupportedError(f"weights of {bits} bits are not supported")
    steps, scales = _unpacked(ops.reshape(packed, (N, -1)), bits), ops.reshape(ops.widened(scales), (N, -1))
    if zero_points is None:
        zero_points = ops.full(scales.shape, 2 ** (bits - 1), scales.dtype)
    elif zero_points.dtype is torch.uint8:
        zero_points = ops.narrow(_unpacked(ops.reshape(zero_points, (N, -1)), bits), 1, 0, scales.shape[1])
    offsets = ops.reshape(cast(zero_points, scales.dtype), scales.shape)
    if groups is None:
        blocks = cast(ops.unflatten(steps, 1, (-1, block_size)), scales.dtype)
        weight = ops.flatten((blocks - ops.unsqueeze(offsets, 2)) * ops.unsqueeze(scales, 2), 1)
    else:
        used = cast(ops.narrow(steps, 1, 0, groups.numel), scales.dtype)
        weight = (used - ops.take(offsets, 1, groups)) * ops.take(scales, 1, groups)
    return cast(ops.linear(ops.widened(x), ops.narrow(weight, 1, 0, K), bias and ops.widened(bias)), x.dtype)


@operator("GatherBlockQuantized", domain=MICROSOFT)
def gather_blocks(
    table: Tensor,
    indices: Tensor,
    scales: Tensor,
    zero_points: Tensor | None = None,
    *,
    gather_axis: int = 0,
    quantize_axis: int = 1,
    block_size: int = 128,
    bits: int = 4,
) -> Tensor:
    if ops.axis_of(table, gather_axis) >= ops.axis_of(table, quantize_axis):
        raise UnsupportedError("the blocks must lie along an axis after the one that is gathered")
    axis = ops.axis_of(table, quantize_axis) - table.rank
    steps, scales = (ops.take(x, gather_axis, indices) for x in (table, scales))
    offsets = zero_points and ops.take(zero_points, gather_axis, indices)
    if table.dtype is torch.uint8 and not table.narrow_type:
        steps, middle = _unpacked(steps, bits), ops.full(scales.shape, 2 ** (bits - 1), torch.uint8)
        offsets = ops.narrow(_unpacked(offsets, bits), -1, 0, scales.shape[-1]) if offsets else middle
    return dequantize(steps, scales, offsets, axis=axis, block_size=block_size)
