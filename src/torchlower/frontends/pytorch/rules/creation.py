"""New tensors, copies, and changes of element type."""

from typing import Any

from torchlower.frontends.pytorch.rules.registry import aten, prims, result_dtype, result_shape, rule
from torchlower.ir import DType, Size, Value, ops
from torchlower.ir.ops import Operand


def _filled(fill: Operand) -> Value:
    return ops.full(result_shape(), fill, result_dtype())


@rule(aten.zeros, aten.zeros_like, aten.new_zeros, aten.zero, aten._efficientzerotensor)
@rule(aten.empty, aten.empty_like, aten.new_empty, aten.empty_strided, aten.new_empty_strided, aten.empty_permuted)
@rule(prims.empty_strided, prims.empty_permuted)
def zeros(*_: Any, **__: Any) -> Value:
    return _filled(0)


@rule(aten.ones, aten.ones_like, aten.new_ones)
def ones(*_: Any, **__: Any) -> Value:
    return _filled(1)


@rule(aten.full, aten.full_like, aten.fill, prims.fill)
def full(_: Any, fill: Operand, **__: Any) -> Value:
    return _filled(fill)


@rule(aten.new_full)
def new_full(_: Value, size: Any, fill: Operand, **__: Any) -> Value:
    return _filled(fill)


@rule(aten.scalar_tensor)
def scalar_tensor(fill: Operand, **_: Any) -> Value:
    return _filled(fill)


def _progression(start: Operand, step: Operand) -> Value:
    (count,), dtype = result_shape(), result_dtype()
    counts = ops.arange(count)
    if dtype.is_integer or ops.result_type(start, step).category < 2:
        return ops.convert(counts * ops.convert(step, DType.I64) + ops.convert(start, DType.I64), dtype)
    wide = dtype.compute
    return ops.convert(ops.convert(counts, wide) * ops.convert(step, wide) + ops.convert(start, wide), dtype)


@rule(aten.arange)
def arange(start: Operand, end: Any = None, step: Operand = 1, **_: Any) -> Value:
    return _progression(0 if end is None else start, step)


@rule(aten.range.step, aten.range.default)
def inclusive_range(start: Operand, end: Any, step: Operand = 1, **_: Any) -> Value:
    return _progression(start, step)


@rule(prims.iota)
def iota(_: Any, *, start: Operand, step: Operand, **__: Any) -> Value:
    return _progression(start, step)


def evenly_spaced(first: Value, last: Value, count: Size) -> Value:
    """Each half is counted from its own end, so that both ends are exact."""
    steps = ops.arange(count)
    step = (last - first) / ops.maximum(count - 1, 1)
    is_early = (steps < count // 2) | ops.eq(count, 1)
    return ops.where(is_early, first + step * steps, last - step * (count - 1 - steps))


@rule(aten.eye)
def eye(*_: Any, **__: Any) -> Value:
    return ops.convert(ops.eq(ops.iota(result_shape(), 0), ops.iota(result_shape(), 1)), result_dtype())


@rule(aten.clone, aten.alias, aten.alias_copy, aten.detach, aten.detach_copy, aten.contiguous, aten.positive)
@rule(aten.lift_fresh, aten.lift_fresh_copy, aten.resolve_conj, aten.resolve_neg, aten._lazy_clone)
@rule(aten._to_copy, aten.to, aten.type_as)
@rule(prims.clone, prims.view_of, prims.convert_element_type, prims.device_put, prims.copy_strided)
def as_result_type(x: Operand, *_: Any, **__: Any) -> Value:
    return ops.convert(x, result_dtype())


@rule(aten.copy.default)
def copy(_: Value, source: Operand, non_blocking: bool) -> Value:
    if isinstance(source, Value) and source.rank > len(result_shape()):
        source = ops.reshape(source, source.shape[source.rank - len(result_shape()) :])
    return _filled(source)


rule(aten.real, prims.real)(ops.real)
rule(aten.imag, prims.imag)(ops.imag)
rule(aten.complex)(ops.make_complex)
rule(aten._conj, aten._conj_copy, aten._conj_physical, aten.conj_physical, prims.conj, prims.conj_physical)(
    ops.conjugate
)
rule(aten._neg_view, aten._neg_view_copy)(ops.neg)


@rule(aten.view_as_real, aten.view_as_real_copy)
def view_as_real(x: Value) -> Value:
    return ops.stack([ops.real(x), ops.imag(x)], -1)


@rule(aten.view_as_complex, aten.view_as_complex_copy)
def view_as_complex(x: Value) -> Value:
    return ops.make_complex(x[..., 0], x[..., 1])
