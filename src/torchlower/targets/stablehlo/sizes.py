"""Symbolic sizes as scalar tensors, computed only with operations that shape refinement can fold."""

from collections import ChainMap
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torchlower.ir import Graph, Size, sizes
from torchlower.ir.requirements import COMPARISON_OF
from torchlower.ir.sizes import FloorDiv, SizeSymbol
from torchlower.targets.assertions import plan_sizes
from torchlower.targets.text import quote
from torchlower.targets.writer import SSA, Writer, listed, types_of

SCALAR = "tensor<i64>"
_OPERATIONS = {"add": "add", "mul": "multiply", "max": "maximum", "min": "minimum"}


class SizeWriter(Writer):
    stage = "stablehlo"

    def __init__(self) -> None:
        super().__init__()
        self.known: ChainMap[Hashable, SSA] = ChainMap()

    @contextmanager
    def region(self) -> Iterator[None]:
        self.known = self.known.new_child()
        with self.indented():
            yield
        self.known = self.known.parents

    def apply(self, op: str, *operands: SSA) -> SSA:
        return self.assign(operands[0].type, f"stablehlo.{op} {listed(operands)} : {operands[0].type}")

    def call(self, type: str, op: str, operands: Sequence[SSA], rest: str = "") -> SSA:
        return self.assign(type, f"stablehlo.{op} {listed(operands)}{rest} : ({types_of(operands)}) -> {type}")

    def compare(self, name: str, a: SSA, b: SSA, type: str = "tensor<i1>") -> SSA:
        return self.assign(type, f"stablehlo.compare {name.upper()}, {a}, {b} : ({types_of([a, b])}) -> {type}")

    def size(self, size: Size) -> SSA:
        size = sizes.normalize(size)
        if size not in self.known:
            self.known[size] = self._compute(size)
        return self.known[size]

    def _compute(self, size: Size) -> SSA:
        if isinstance(size, int):
            return self.assign(SCALAR, f"stablehlo.constant dense<{size}> : {SCALAR}")
        if isinstance(size, FloorDiv):
            return self._floor_div(*size.args)

        def combine(name: str, a: Any, b: Any) -> SSA:
            return self.apply(_OPERATIONS[name], a, b)

        return sizes.combine_parts(size, self.size, combine)

    def _floor_div(self, dividend: Size, divisor: Size) -> SSA:
        a, b = self.size(dividend), self.size(divisor)
        if not sizes.is_static(sizes.normalize(divisor)) and sizes.at_most(0, divisor):
            b = self.apply("maximum", b, self.size(1))  # refinement would trap on an empty tensor's size
        if not (sizes.at_most(0, dividend) and sizes.at_most(0, divisor)):
            remainder = self.apply("remainder", self.apply("add", self.apply("remainder", a, b), b), b)
            a = self.apply("subtract", a, remainder)
        return self.apply("divide", a, b)

    def vector(self, scalars: Sequence[SSA]) -> SSA:
        key = tuple(scalars)
        if key not in self.known:
            parts = [self.call("tensor<1xi64>", "reshape", [scalar]) for scalar in scalars]
            self.known[key] = self.call(f"tensor<{len(parts)}xi64>", "concatenate", parts, ", dim = 0")
        return self.known[key]

    def shape(self, shape: Sequence[Size]) -> SSA:
        if not sizes.is_static(*shape):
            return self.vector([self.size(size) for size in shape])
        type = f"tensor<{len(shape)}xi64>"
        return self.assign(type, f"stablehlo.constant dense<{f'[{listed(shape)}]' if shape else ''}> : {type}")

    def bind_arguments(self, graph: Graph, arguments: Sequence[SSA], assertions: bool) -> None:
        plan = plan_sizes(graph)
        needed = sizes.symbols_in(*(size for _, size in plan.definitions))
        for read, position, axis in plan.reads:
            if assertions or read in needed:
                self.known[read] = arguments[position] if axis is None else self._dimension(arguments[position], axis)
        for symbol, size in plan.definitions:
            self.known[symbol] = self.size(size)
        for requirement in plan.requirements if assertions else ():
            sides = self.size(requirement.left), self.size(requirement.right)
            holds = self.compare(COMPARISON_OF[requirement.relation], *sides)
            text = requirement.reason if any(map(_is_read, requirement.symbols)) else str(requirement)
            message = quote(text.replace("{", "(").replace("}", ")") + "; the two sides are {0} and {1}")
            operands = [holds, *sides]
            self.statement(
                f"stablehlo.custom_call @shape_assertion({listed(operands)}) "
                f"{{error_message = {message}, has_side_effect = true}} : ({types_of(operands)}) -> ()"
            )

    def _dimension(self, tensor: SSA, axis: int) -> SSA:
        return self.call(
            SCALAR, "convert", [self.call("tensor<i32>", "get_dimension_size", [tensor], f", dim = {axis}")]
        )


def _is_read(symbol: SizeSymbol) -> bool:
    return symbol.name.startswith("arg") and symbol.lower == -sizes.UNBOUNDED
