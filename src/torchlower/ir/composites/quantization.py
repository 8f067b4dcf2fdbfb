"""Affine quantization, in which an integer `q` stands for `(q - zero_point) * scale`.

The parameters are operands: f32 scales and i32 zero points, of rank 0, or of rank 1 along the attribute `axis`.
"""

from torchlower.ir import DType, Value, ops
from torchlower.ir.composites.definition import composite


def along(parameter: Value, x: Value, axis: int | None) -> Value:
    return ops.broadcast_in(parameter, x.shape, [axis] if parameter.rank and axis is not None else [])


@composite
def quantize(
    x: Value, inverse_scale: Value, zero_point: Value, *, axis: int | None, low: int, high: int, dtype: DType
) -> Value:
    offset = along(zero_point, x, axis)
    top = min(high, 2**31 - 128)  # the largest f32 that an i32 holds
    bounded = ops.clamp(x * along(inverse_scale, x, axis), float(low) - offset, float(top) - offset)
    return ops.convert(ops.convert(ops.round_even(bounded), DType.I32) + offset, dtype)


@composite
def dequantize(q: Value, scale: Value, zero_point: Value, *, axis: int | None) -> Value:
    return (ops.convert(q, DType.F32) - along(zero_point, q, axis)) * along(scale, q, axis)


@composite
def scale_groups(steps: Value, scales: Value) -> Value:
    """Weights that were rounded to steps, with one scale for each group of neighbours along the last axis."""
    groups = ops.unflatten(ops.convert(steps, DType.F32), -1, (scales.shape[-1], -1))
    return ops.reshape(groups * ops.convert(scales, DType.F32)[..., None], steps.shape)


@composite
def from_fp4(nibbles: Value) -> Value:
    """The floats of type E2M1 whose bits are the low halves of these bytes."""
    codes = ops.convert(nibbles, DType.I32)
    exponent, fraction = (codes >> 1) & 3, codes & 1
    halves = ops.where(ops.eq(exponent, 0), fraction, (2 + fraction) << ops.maximum(exponent - 1, 0))
    return ops.convert(halves, DType.F32) * ops.where(codes < 8, ops.constant(0.5, DType.F32), -0.5)
