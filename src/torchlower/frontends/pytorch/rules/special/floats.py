"""Functions of a float's representation. They work on its bits, since engines flush subnormal numbers to zero."""

import math

from torchlower.frontends.pytorch.rules.registry import aten, pointwise, prims, result_dtype, result_shape, rule
from torchlower.ir import DType, Value, ops
from torchlower.ir.types import integer_type


def _bits(x: Value) -> tuple[Value, Value]:
    """All bits, and those of the magnitude."""
    bits = ops.bitcast(x, integer_type(x.dtype.bits))
    return bits, bits & bits.dtype.highest


@rule(aten.nextafter, prims.nextafter)
def nextafter(start: Value, goal: Value) -> Value:
    x, y = ops.unify(start, goal, dtype=result_dtype())
    (bits, size), (goal_bits, goal_size) = _bits(x), _bits(y)
    shrinks = ((bits ^ goal_bits) < 0) | (goal_size < size)
    moved = ops.where(ops.eq(size, 0), (goal_bits ^ goal_size) | 1, ops.where(shrinks, bits - 1, bits + 1))
    moved = ops.where(ops.eq(bits, goal_bits) | ops.eq(size | goal_size, 0), goal_bits, moved)
    return ops.where(ops.is_nan(x) | ops.is_nan(y), math.nan, ops.bitcast(moved, x.dtype))


@rule(aten.frexp, prims.frexp, widen=True)
def frexp(x: Value) -> tuple[Value, Value]:
    places, lowest = int(x.dtype.finfo.nmant), int(x.dtype.finfo.minexp)
    bits, size = _bits(x)
    is_subnormal = size < 1 << places
    normal = ops.where(is_subnormal, _bits(ops.convert(size, x.dtype))[0], size)
    exponent = (normal >> places) + lowest + ops.where(is_subnormal, ops.full_like(size, lowest - places), 0)
    mantissa = ops.bitcast((bits ^ size) | (normal & (1 << places) - 1) | (-lowest << places), x.dtype)
    is_plain = ops.ne(size, 0) & (abs(x) < math.inf)
    return ops.where(is_plain, mantissa, x), ops.convert(ops.where(is_plain, exponent, 0), DType.I32)


def _power_of_two(n: Value, dtype: DType) -> Value:
    biased = ops.convert(n, integer_type(dtype.bits)) + (1 - int(dtype.finfo.minexp))
    return ops.bitcast(biased << int(dtype.finfo.nmant), dtype)


@rule(aten.ldexp.Tensor, widen=True)
def ldexp(x: Value, n: Value) -> Value:
    x = ops.full(result_shape(), x, result_dtype().compute)
    if n.dtype.category > 1:
        return x * ops.power(2.0, ops.convert(n, x.dtype))
    # The power may be out of range where the product is not, but a third of it never is.
    limit = -3 * (int(x.dtype.finfo.minexp) + 2)
    n = ops.convert(ops.clamp(n if n.dtype is DType.I64 else ops.convert(n, DType.I32), -limit, limit), DType.I32)
    third = ops.truncating_divide(n, 3)
    factor = _power_of_two(third, x.dtype.real)
    return x * factor * factor * _power_of_two(n - 2 * third, x.dtype.real)


@pointwise(prims.cbrt)
def cbrt(x: Value) -> Value:
    root = abs(x) ** (1 / 3)
    refined = root + (abs(x) / (root * root) - root) / 3  # a third is rounded, which a large argument magnifies
    return ops.copy_sign(ops.where((root > 0) & (root < math.inf), refined, root), x)
