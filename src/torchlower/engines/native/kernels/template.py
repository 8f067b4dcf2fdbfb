"""What a template may ask of the planner, and what the planner gives it to finish each element with."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, Protocol, TypeAlias

import numpy as np

from torchlower.engines.native.algebra.buffers import Buffer, Place
from torchlower.engines.native.algebra.expressions import Expr, apply, substitute
from torchlower.engines.native.algebra.formulas import Position
from torchlower.engines.native.algebra.index import ZERO, Var
from torchlower.engines.native.codegen.kernel import CACHE_LINE, Kernel, Point
from torchlower.engines.native.codegen.language import Module, Val
from torchlower.engines.native.steps import Launch
from torchlower.ir import DType, Node, Value

Elements: TypeAlias = Callable[[Position], Expr]


class Operands(Protocol):
    repeats: bool  # whether the template is in a loop

    def constant(self, value: Value) -> np.ndarray | None:
        """The value, if it is known now."""

    def is_narrowed(self, value: Value) -> bool:
        """Whether all that uses the value first rounds it to bf16."""

    def innermost(self, value: Value) -> int | None:
        """The axis along which the value's elements would lie side by side, of those longer than 1."""

    def packed(self, array: np.ndarray, form: Hashable, buffer: Buffer) -> Buffer:
        """`buffer`, or an equal one if this array was wanted in this form before."""

    def zeros(self, dtype: DType, count: int) -> Buffer:
        """What a row in the padding is read from."""

    def contiguous(self, value: Value, axes: Sequence[int], dtype: DType) -> Place:
        """The value in memory, with the elements along `axes` side by side in that order. It may be a copy."""

    def elements(self, value: Value, *, once: bool = False) -> Elements:
        """Formulas for the value's elements, for use in `write`. If each is read `once`, it need not be stored."""


def prefetch(kernel: Kernel, expr: Expr, point: Point, column: Var, count: int) -> None:
    """Asks for the memory of `count` elements along `column`, but not for what is broadcast and so cached."""
    for access in expr.walk():
        is_direct = access.op in ("load", "store") and len(access.inputs) == len(access.operands)
        if is_direct and access.at.stride(column) == 1 and access.at.variables >= expr.variables:
            start = kernel.address(access, point)
            for offset in range(0, count, CACHE_LINE // access.dtype.numpy.itemsize):
                (start + offset).prefetch()


@dataclass(frozen=True)
class Epilogue:
    """What becomes of each element of a template's result: a store of some formula of it."""

    axes: Sequence[Var]
    store: Expr

    def at(self, position: Position) -> "Epilogue":
        """The same, in the template's own variables."""
        return replace(self, store=substitute(self.store, dict(zip(self.axes, position, strict=True))))

    def prefetch(self, kernel: Kernel, point: Point, column: Var, count: int) -> None:
        """Asks for what `count` columns from a point will read and write, so that it arrives while they are summed."""
        prefetch(kernel, self.store, point, column, count)

    def __call__(self, kernel: Kernel, point: Point, value: Val) -> None:
        kernel.store(self.store, replace(point, hosted=value))


class Outline(NamedTuple):
    """All that a template's code depends on, besides its node's types and its epilogues."""

    choices: Hashable
    variables: Sequence[Var]
    reads: Sequence[Expr]  # one for each buffer, or formula, that it reads


def whole(buffer: Buffer) -> Expr:
    """Stands in an outline for a buffer whose layout the choices decide."""
    return apply("load", buffer.dtype, index=ZERO, detail=buffer)


class Template:
    """A kernel written by hand. The constructor asks for operands, and `write` comes once everything has its place."""

    hosts: ClassVar[bool] = True  # whether elementwise work on its first result should become its epilogue

    def __init__(self, node: Node) -> None:
        self.node = node

    def outline(self, module: Module) -> Outline | None:
        """With one, equal layers are written only once."""
        return None

    def write(self, module: Module, *epilogues: Epilogue | None) -> list[Launch]:
        """Takes an epilogue for each result that is used."""
        raise NotImplementedError
