"""What the printers of all dialects share: names, types, indentation, and the walk over a graph."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torchlower.errors import Location, UnsupportedError
from torchlower.ir import DType, Graph, Node, TensorType
from torchlower.passes.rewrite import refusal
from torchlower.targets.text import Piece, Text, literal, quote

_ELEMENT_TYPES = {
    DType.BOOL: "i1",
    DType.F8E4M3: "f8E4M3FN",
    DType.F8E5M2: "f8E5M2",
    DType.F8E4M3FNUZ: "f8E4M3FNUZ",
    DType.F8E5M2FNUZ: "f8E5M2FNUZ",
    DType.F8E8M0: "f8E8M0FNU",
    DType.C64: "complex<f32>",
    DType.C128: "complex<f64>",
}


def element_type(dtype: DType, *, signless: bool = False) -> str:
    if dtype.is_unsigned:
        return f"{'i' if signless else 'ui'}{dtype.bits}"
    return _ELEMENT_TYPES.get(dtype) or str(dtype)


def tensor_type(type: TensorType, *, signless: bool = False) -> str:
    dimensions = "".join(f"{size}x" if isinstance(size, int) else "?x" for size in type.shape)
    return f"tensor<{dimensions}{element_type(type.dtype, signless=signless)}>"


def listed(items: Iterable[object]) -> str:
    return ", ".join(map(str, items))


def attribute(value: Any) -> str:
    """A Python constant as a builtin attribute."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int):
        return f"{value} : i64"
    if isinstance(value, float):
        return f"{literal(value, DType.F64)} : f64"
    if isinstance(value, tuple | list):
        return f"[{listed(map(attribute, value))}]"
    if isinstance(value, dict):
        entries = [(name if name.isidentifier() and name.isascii() else quote(name), v) for name, v in value.items()]
        return f"{{{listed(f'{name} = {attribute(v)}' for name, v in entries if v is not None)}}}"
    return element_type(value) if isinstance(value, DType) else quote(str(value))


@dataclass(frozen=True, slots=True)
class SSA:
    """A value in the text, with its MLIR type. It formats as its name."""

    name: str
    type: str

    def __str__(self) -> str:
        return self.name


def types_of(values: Iterable[SSA]) -> str:
    return listed(value.type for value in values)


def declared(values: Iterable[SSA]) -> str:
    return listed(f"{value}: {value.type}" for value in values)


class Writer:
    """Writes lines of MLIR. A dialect's subclass defines `translate`."""

    stage = "target"

    def __init__(self) -> None:
        self.text = Text()
        self.location = Location()
        self._depth = 0
        self._numbers = itertools.count()

    def fresh(self, type: str) -> SSA:
        return SSA(f"%{next(self._numbers)}", type)

    def line(self, *pieces: Piece) -> None:
        """A line that is not a whole operation, or does not end one."""
        self.text.extend(("  " * self._depth, *pieces, "\n"))

    def statement(self, *pieces: Piece) -> None:
        """A whole operation, or the line that ends one."""
        self.line(*pieces, self.location)

    def assign(self, type: str, *pieces: Piece) -> SSA:
        result = self.fresh(type)
        self.statement(f"{result} = ", *pieces)
        return result

    def generic(self, op: str, operands: Sequence[SSA], types: Sequence[str], attributes: str = "") -> list[SSA]:
        """An operation without regions in the generic form, which every build of MLIR parses."""
        results = [self.fresh(type) for type in types]
        head = f"{listed(results)} = " if results else ""
        braces = f" {{{attributes}}}" if attributes else ""
        self.statement(f'{head}"{op}"({listed(operands)}){braces} : ({types_of(operands)}) -> ({listed(types)})')
        return results

    @contextmanager
    def indented(self) -> Iterator[None]:
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1

    def translate(self, node: Node, operands: list[SSA]) -> SSA | Sequence[SSA]:
        raise NotImplementedError

    def write_graph(self, graph: Graph, arguments: Sequence[SSA]) -> list[SSA]:
        """Writes a graph's nodes, and returns its results."""
        outer_location = self.location
        values = dict(zip(graph.arguments, arguments, strict=True))
        for node in graph.nodes:
            self.location = node.location
            try:
                results = self.translate(node, [values[operand] for operand in node.operands])
            except UnsupportedError as error:
                raise refusal(node, error, self.stage) from error
            values.update(zip(node.results, [results] if isinstance(results, SSA) else results, strict=True))
        self.location = outer_location
        return [values[result] for result in graph.results]
