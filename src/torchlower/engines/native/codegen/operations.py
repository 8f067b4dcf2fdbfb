"""The pointwise primitives in the vector language. No operation is contracted or reordered."""

import functools
import operator
from collections.abc import Callable, Sequence

from torchlower.engines.native.codegen import elementary
from torchlower.engines.native.codegen.language import F32, I64, Val, intrinsic, larger, select, smaller
from torchlower.engines.native.codegen.narrow_floats import is_narrow, narrow, widen
from torchlower.ir import DType


def _propagating_nan(choose: Callable[[Val, Val], Val]) -> Callable[[Val, Val], Val]:
    def operation(a: Val, b: Val) -> Val:
        if a.known is not None and a.known == a.known:
            a, b = b, a
        is_number = not b.dtype.is_float or (b.known is not None and b.known == b.known)
        return choose(a, b) if is_number else select(b.ne(b), b, choose(a, b))

    return operation


def _divisor(b: Val) -> Val:
    """The program never divides by what would trap, but a lane outside the mask may hold anything."""
    return b if b.known or b.dtype.is_float else select(b.eq(0), 1, b)


def _divide(a: Val, b: Val) -> Val:
    if a.dtype.is_float:
        return a / b
    if a.dtype.is_unsigned or b.known not in (None, -1):
        return a // _divisor(b)
    return select(b.eq(-1), -a, a // select(b.eq(-1), 1, _divisor(b)))


_OPERATIONS: dict[str, Callable[..., Val]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs", "xor", "lt", "le", "gt", "ge")},
    **{name: getattr(elementary, name) for name in ("exp", "expm1", "log", "log1p", "sin", "cos", "tanh")},
    **{name: getattr(elementary, name) for name in ("logistic", "erf", "atan2")},
    **{name: functools.partial(intrinsic, name) for name in ("sqrt", "floor", "ceil")},
    "round": functools.partial(intrinsic, "rint"),
    "rsqrt": lambda x: 1 / intrinsic("sqrt", x),
    "pow": elementary.power,
    "div": _divide,
    "rem": lambda a, b: a % b if a.dtype.is_float else a - _divide(a, b) * b,
    "max": _propagating_nan(larger),
    "min": _propagating_nan(smaller),
    "not": operator.invert,
    "and": operator.and_,
    "or": operator.or_,
    "eq": Val.eq,
    "ne": Val.ne,
    "shift_left": lambda a, b: a << (b & (a.dtype.bits - 1)),
    "shift_right": lambda a, b: a >> (b & (a.dtype.bits - 1)),
}


def convert(x: Val, dtype: DType) -> Val:
    """A narrow float is reached through f32, as in PyTorch."""
    if x.dtype is dtype:
        return x
    x = widen(x) if is_narrow(x.dtype) else x
    if is_narrow(dtype):
        return narrow(x.to(F32), dtype)
    if x.dtype.is_float and dtype.is_unsigned:  # a negative number wraps
        wrapped = x.to(I64).to(dtype)
        return select(x >= 2.0**63, x.to(dtype), wrapped) if dtype.bits == 64 else wrapped
    return x.to(dtype)


def operate(op: str, dtype: DType, operands: Sequence[Val]) -> Val:
    """`dtype` is that of the result."""
    match op:
        case "select":
            return select(*operands)
        case "convert":
            return convert(operands[0], dtype)
        case "bitcast":
            return operands[0].view(dtype)
    return convert(_OPERATIONS[op](*(convert(x, x.dtype.compute) for x in operands)), dtype)
