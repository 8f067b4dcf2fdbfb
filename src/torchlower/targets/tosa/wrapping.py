"""Arithmetic that wraps, and unsigned types. TOSA has neither: an i32 sum that overflows is undefined.

A u8 or u16 becomes an i32 of the same value, and a u32 one of the same bits.
"""

from collections.abc import Callable

import numpy as np

from torchlower.errors import UnsupportedError
from torchlower.ir import DType, Graph, Node, TensorType, Value, ops
from torchlower.ir.builder import emit
from torchlower.passes.rewrite import Replacement, rewrite
from torchlower.passes.simplify import SMALL_CONSTANT
from torchlower.targets.tosa.operators import INT32_MAX, INT32_MIN
from torchlower.targets.tosa.ranges import Ranges


def _add(a: Value, b: Value) -> Value:
    """Operands of opposite signs cannot overflow, and forcing those signs changes only the sum's top bit."""
    return ((a | INT32_MIN) + (b & INT32_MAX)) ^ ((~a ^ b) & INT32_MIN)


def _sub(a: Value, b: Value) -> Value:
    return ((a & INT32_MAX) - (b & INT32_MAX)) ^ ((a ^ b) & INT32_MIN)


def _neg(x: Value) -> Value:
    return x * -1  # a product keeps its low 32 bits


def _abs(x: Value) -> Value:
    return ops.maximum(x, _neg(x))


def _shift_in_zeros(x: Value, amount: Value) -> Value:
    copies_of_sign = emit("shift_right", ops.full_like(x, INT32_MIN), amount) << 1
    return emit("shift_right", x, amount) & ~copies_of_sign


def _at_least(a: Value, b: Value) -> Value:
    return (a ^ INT32_MIN) >= (b ^ INT32_MIN)


def _divide(a: Value, b: Value) -> Value:
    """Half the dividend is a positive i32, and twice its quotient is at most 1 too small."""
    quotient = ops.where(b < 0, 0, emit("div", (a >> 1) & INT32_MAX, ops.maximum(b, 1)) << 1)
    return quotient | ops.convert(_at_least(_sub(a, quotient * b), b), DType.I32)


_WRAPPING: dict[str, Callable[..., Value]] = {"add": _add, "sub": _sub, "neg": _neg, "abs": _abs}
_ON_U32: dict[str, Callable[..., Value]] = {
    **_WRAPPING,
    "abs": lambda x: x,
    "shift_right": _shift_in_zeros,
    "div": _divide,
    "rem": lambda a, b: _sub(a, _divide(a, b) * b),
    "ge": _at_least,
    "le": lambda a, b: _at_least(b, a),
    "lt": lambda a, b: ~_at_least(a, b),
    "gt": lambda a, b: ~_at_least(b, a),
    "max": lambda a, b: ops.where(_at_least(a, b), a, b),
    "min": lambda a, b: ops.where(_at_least(a, b), b, a),
}


def _convert(x: Value, source: DType, dtype: DType) -> Value:
    if source is DType.U32 and dtype.is_float:
        high, low = (ops.convert(half & 0xFFFF, dtype.compute) for half in (x >> 16, x))
        return ops.convert(high * 65536.0 + low, dtype)
    if source is DType.U32 and dtype is DType.I64:
        return ops.convert((x >> 16) & 0xFFFF, dtype) * 65536 + ops.convert(x & 0xFFFF, dtype)
    if not dtype.is_unsigned:
        return ops.convert(x, dtype)
    if source.is_float:
        x = ops.convert(x, source.compute)
        x = ops.where(x >= 2.0**31, x - 2.0**32, x)
    x = ops.convert(x, DType.I32)
    return x if dtype is DType.U32 else x & dtype.highest


def _constant(array: np.ndarray) -> Value:
    if array.itemsize == 4 or array.size <= SMALL_CONSTANT:
        return ops.constant(array.astype(np.int32))
    return ops.convert(ops.constant(array.view(f"i{array.itemsize}")), DType.I32) & DType.of(array).highest


def remove_unsigned(graph: Graph) -> Graph:
    ranges = Ranges(graph)

    def rule(node: Node, operands: list[Value]) -> Replacement:
        dtypes = [x.dtype for x in (*node.operands, *node.results)]
        if DType.U64 in dtypes:
            raise UnsupportedError("TOSA has no 64-bit integers, and uint64 arithmetic does not survive narrowing")
        if node.op == "custom_call" and any(dtype.is_unsigned for dtype in dtypes):
            raise UnsupportedError("TOSA has no unsigned type to pass to a custom call")
        if node.op == "constant":
            return _constant(node["value"]) if dtypes[0].is_unsigned else None
        if node.op == "iota":
            return _constant(np.arange(node["size"], dtype=dtypes[0].numpy)) if dtypes[0].is_unsigned else None
        if node.op == "convert":
            return _convert(operands[0], *dtypes) if dtypes[0].is_unsigned or dtypes[1].is_unsigned else None
        if node.op in _ON_U32 and dtypes[0] is DType.U32:
            return _ON_U32[node.op](*operands)
        if node.op in _WRAPPING and dtypes[0] is DType.I32 and not ranges.never_overflows(node.result):
            return _WRAPPING[node.op](*operands)
        return None

    types = [
        TensorType(x.shape, DType.I32) if x.dtype.is_unsigned and x.dtype.bits < 64 else x.type for x in graph.arguments
    ]
    return rewrite(graph, rule, stage="target", argument_types=types)
