"""Symbolic sizes.

A static size is an `int`. A dynamic one is a polynomial with integer coefficients over `SizeSymbol`, `FloorDiv`,
`Max` and `Min`. Write arithmetic with `+ - * // %`, and `maximum` and `minimum` from here; `normalize` brings the
result to the one form that types hold. A comparison is true, false or unknown (`None`), and never adds a guard.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import sympy

Size: TypeAlias = int | sympy.Expr
Shape: TypeAlias = tuple[Size, ...]
T = TypeVar("T")

UNBOUNDED = 2**62


class SizeSymbol(sympy.Symbol):
    """An integer that is known only at run time, with the range that it lies in."""

    __slots__ = ("lower", "upper")
    lower: int
    upper: int

    def __new__(cls, name: str, lower: int = 0, upper: int = UNBOUNDED) -> "SizeSymbol":
        symbol = sympy.Symbol.__xnew__(cls, name, integer=True)
        symbol.lower, symbol.upper = lower, upper
        return symbol

    def _hashable_content(self) -> tuple[Any, ...]:
        return (*super()._hashable_content(), self.lower, self.upper)

    def __getnewargs_ex__(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return (self.name, self.lower, self.upper), {}


class FloorDiv(sympy.Function):
    is_integer = True

    @classmethod
    def eval(cls, dividend: sympy.Expr, divisor: sympy.Expr) -> sympy.Expr | None:
        if divisor == 0:
            raise ZeroDivisionError("a size is divided by zero")
        if divisor.is_Integer:
            return _divide_by_integer(dividend, int(divisor))
        quotient = sympy.cancel(dividend / divisor)
        numerator, denominator = quotient.as_numer_denom()
        if denominator == 1:
            return sympy.expand(numerator)
        cancelled = denominator not in (divisor, -divisor)
        return FloorDiv(sympy.expand(numerator), sympy.expand(denominator)) if cancelled else None

    def _sympystr(self, printer: Any) -> str:
        dividend, divisor = (printer.parenthesize(argument, 50) for argument in self.args)
        return f"({dividend}//{divisor})"


def _divide_by_integer(dividend: sympy.Expr, divisor: int) -> sympy.Expr | None:
    """Takes whole multiples and common factors out and merges nested divisions, so that equal sizes look equal."""
    if divisor < 0:
        return FloorDiv(sympy.expand(-dividend), -divisor)
    terms = dividend.as_coefficients_dict()
    whole = sympy.Add(*(term * (int(k) // divisor) for term, k in terms.items() if term == 1 or k % divisor == 0))
    rest = sympy.expand(dividend - whole * divisor)
    low, high = bounds(rest)
    if low // divisor == high // divisor:
        return whole + low // divisor
    if whole != 0:
        return whole + FloorDiv(rest, divisor)
    common = math.gcd(divisor, *(int(k) for term, k in terms.items() if term != 1))
    if common > 1:
        return FloorDiv(sympy.Add(*(term * (int(k) // common) for term, k in terms.items())), divisor // common)
    for term, k in terms.items():
        if k == 1 and isinstance(term, FloorDiv) and term.args[1].is_Integer:
            inner, by = term.args
            return FloorDiv(sympy.expand(inner + (dividend - term) * by), by * divisor)
    return None


class Max(sympy.Function):
    is_integer = True

    @classmethod
    def eval(cls, a: sympy.Expr, b: sympy.Expr) -> sympy.Expr | None:
        return b if at_most(a, b) else a if at_most(b, a) else _in_order(cls, a, b)


class Min(sympy.Function):
    is_integer = True

    @classmethod
    def eval(cls, a: sympy.Expr, b: sympy.Expr) -> sympy.Expr | None:
        return a if at_most(a, b) else b if at_most(b, a) else _in_order(cls, a, b)


def _in_order(function: Any, a: sympy.Expr, b: sympy.Expr) -> sympy.Expr | None:
    return function(b, a) if a.compare(b) > 0 else None


def normalize(size: Size) -> Size:
    if type(size) is int:
        return size
    return _normalize(size) if isinstance(size, sympy.Basic) else operator.index(size)


@functools.lru_cache(maxsize=1 << 14)
def _normalize(size: sympy.Expr) -> Size:
    if size.has(sympy.floor, sympy.Mod):
        size = size.replace(sympy.Mod, lambda a, b: a - b * sympy.floor(a / b))
        size = size.replace(sympy.floor, lambda a: FloorDiv(*map(sympy.expand, sympy.together(a).as_numer_denom())))
    size = sympy.expand(size)
    return int(size) if size.is_Integer else size


def normalize_shape(shape: Iterable[Size]) -> Shape:
    return tuple(size if type(size) is int else normalize(size) for size in shape)


def is_static(*sizes: Size) -> bool:
    return all(isinstance(normalize(size), int) for size in sizes)


def floor_div(a: Size, b: Size) -> Size:
    a, b = normalize(a), normalize(b)
    return a // b if isinstance(a, int) and isinstance(b, int) else normalize(FloorDiv(a, b))


def ceil_div(a: Size, b: Size) -> Size:
    return floor_div(a + b - 1, b)


def maximum(a: Size, b: Size) -> Size:
    a, b = normalize(a), normalize(b)
    return max(a, b) if isinstance(a, int) and isinstance(b, int) else normalize(Max(a, b))


def minimum(a: Size, b: Size) -> Size:
    a, b = normalize(a), normalize(b)
    return min(a, b) if isinstance(a, int) and isinstance(b, int) else normalize(Min(a, b))


def product(sizes: Iterable[Size]) -> Size:
    return normalize(math.prod(sizes))


def compute(size: Size, leaf: Callable[[Any], T], combine: Callable[[str, T, T], T]) -> T:
    """Walks a size from the leaves (integers and symbols) up. `combine` gets add, mul, floor_div, max or min."""
    size = normalize(size)
    if isinstance(size, int | SizeSymbol):
        return leaf(size)
    return combine_parts(size, lambda part: compute(part, leaf, combine), combine)


def combine_parts(size: sympy.Expr, part: Callable[[Size], T], combine: Callable[[str, T, T], T]) -> T:
    """One step of `compute`, for a caller that remembers the parts that it has seen."""
    if size.is_Pow and size.exp.is_Integer and size.exp > 0:
        name, arguments = "mul", [size.base] * int(size.exp)
    elif type(size) in _OPERATION_NAMES:
        name, arguments = _OPERATION_NAMES[type(size)], size.args
    else:
        raise ValueError(f"{size} is not an integer size")
    return functools.reduce(lambda a, b: combine(name, a, b), [part(argument) for argument in arguments])


_OPERATION_NAMES = {sympy.Add: "add", sympy.Mul: "mul", FloorDiv: "floor_div", Max: "max", Min: "min"}
OPERATIONS: dict[str, Callable[[Any, Any], Any]] = {
    "add": operator.add,
    "mul": operator.mul,
    "floor_div": floor_div,
    "max": maximum,
    "min": minimum,
}


def substitute(size: Size, values: Mapping[SizeSymbol, Size]) -> Size:
    """Replaces the symbols that `values` holds, and leaves the others."""
    if type(size) is int:
        return size
    result = compute(size, lambda leaf: values.get(leaf, leaf), lambda name, a, b: OPERATIONS[name](a, b))
    return normalize(result)


def symbols_in(*sizes: Size) -> set[SizeSymbol]:
    return {symbol for size in sizes if not isinstance(size, int) for symbol in size.free_symbols}


@functools.lru_cache(maxsize=1 << 14)
def bounds(size: Size) -> tuple[int, int]:
    """An interval that holds every value of `size`."""
    return compute(size, _leaf_bounds, _combine_bounds)


def _leaf_bounds(leaf: Any) -> tuple[int, int]:
    return (leaf, leaf) if isinstance(leaf, int) else (leaf.lower, leaf.upper)


def _combine_bounds(name: str, a: tuple[int, int], b: tuple[int, int]) -> tuple[int, int]:
    ends: Sequence[int] = b
    if name == "floor_div":
        ends = [end for end in (*b, -1, 1) if end != 0 and b[0] <= end <= b[1]] or [1]
    corners = [OPERATIONS[name](x, y) for x in a for y in ends]
    return min(corners), max(corners)


def at_most(a: Size, b: Size) -> bool | None:
    low, high = bounds(normalize(b - a))
    return True if low >= 0 else False if high < 0 else None


def equal(a: Size, b: Size) -> bool | None:
    low, high = bounds(normalize(b - a))
    return True if low == high == 0 else False if low > 0 or high < 0 else None


def solve_symbols(observed: Sequence[Size]) -> list[tuple[SizeSymbol, int, int, Size]]:
    """Plans how to find symbols from sizes that can be read at run time, such as the arguments' dimensions.

    Each step `(symbol, position, scale, offset)` says `symbol = (observed[position] - offset) // scale`, where
    `offset` holds only symbols of earlier steps. Plain occurrences of a symbol are preferred to derived ones.
    """
    steps: list[tuple[SizeSymbol, int, int, Size]] = []
    known: set[SizeSymbol] = set()
    pending = [(i, size) for i, size in enumerate(observed) if not isinstance(size, int)]
    pending.sort(key=lambda item: not isinstance(item[1], SizeSymbol))
    progress = True
    while progress:
        progress = False
        for position, size in pending:
            unknown = symbols_in(size) - known
            if len(unknown) != 1:
                continue
            (symbol,) = unknown
            scale = size.coeff(symbol)
            offset = normalize(size - scale * symbol)
            if scale.is_Integer and scale != 0 and symbol not in symbols_in(offset):
                steps.append((symbol, position, int(scale), offset))
                known.add(symbol)
                progress = True
    return steps
