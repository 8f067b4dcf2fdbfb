"""Operators that see how a number is stored, and the divisors of integers."""

import functools

from torchlower.frontends.pytorch.rules.registry import aten, pointwise, prims, result_shape, rule
from torchlower.ir import DType, Value, ops
from torchlower.ir.types import integer_type


def _as_unsigned(x: Value) -> Value:
    if x.dtype.is_complex:
        return _as_unsigned(ops.stack([ops.real(x), ops.imag(x)], -1))
    return ops.convert(x, DType.U8) if x.dtype.is_bool else ops.bitcast(x, integer_type(x.dtype.bits, unsigned=True))


def _regrouped(words: Value, dtype: DType) -> Value:
    """The same little-endian bytes as a vector of another unsigned type."""
    words, have, want = ops.flatten(words), words.dtype.bits, dtype.bits
    if have > want:
        return ops.flatten(ops.stack([ops.convert(words >> at, dtype) for at in range(0, have, want)], -1))
    groups = ops.convert(ops.reshape(words, (words.numel // (want // have), want // have)), dtype)
    return functools.reduce(ops.bit_or, [groups[:, i] << (i * have) for i in range(want // have)])


@rule(aten.view.dtype, aten.view_copy.dtype, prims.view_of_dtype)
def view_as_type(x: Value, dtype: DType) -> Value:
    shape, width = result_shape(), max(dtype.real.bits, 8)
    if x.dtype.bits == dtype.bits and not (x.dtype.is_complex or dtype.is_complex):
        return ops.bitcast(x, dtype)
    words = _regrouped(_as_unsigned(x), integer_type(width, unsigned=True))
    if dtype.is_complex:
        pairs = ops.reshape(ops.bitcast(words, dtype.real), (*shape, 2))
        return ops.make_complex(pairs[..., 0], pairs[..., 1])
    return ops.reshape(ops.convert(words, dtype) if dtype.is_bool else ops.bitcast(words, dtype), shape)


@rule(aten.hash_tensor.default)
def hash_tensor(x: Value, dims: list[int], *, keepdim: bool, mode: int) -> Value:
    """The exclusive or of the elements as 64-bit words: each bit is the parity of a sum."""
    words = ops.bitcast(ops.convert(x, DType.F64), DType.I64) if x.dtype.is_float else ops.convert(x, DType.I64)
    places = ops.arange(64)
    ones = ops.reduce_sum((words[..., None] >> places) & 1, ops.normalize_axes(x, dims or None), keepdim)
    return ops.bitcast(ops.reduce_sum((ones & 1) << places, -1), DType.U64)


@pointwise(aten.gcd, prims.gcd)
def gcd(a: Value, b: Value) -> Value:
    def step(a: Value, b: Value) -> list[Value]:
        return [ops.where(ops.eq(b, 0), a, b), ops.truncating_remainder(a, b)]

    return ops.while_loop(lambda _, b: ops.reduce(ops.ne(b, 0), "or"), step, ops.unify(abs(a), abs(b)))[0]


@pointwise(aten.lcm)
def lcm(a: Value, b: Value) -> Value:
    wide = a.dtype if a.dtype.bits >= 32 else DType.I32  # as C promotes it
    return abs(ops.convert(ops.truncating_divide(a, gcd(a, b)), wide) * ops.convert(b, wide))
