"""Writes scalar code: the body of a `linalg.generic`, or a function's arithmetic on sizes."""

from collections import ChainMap
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from torchlower.ir import DType, TensorType
from torchlower.ir.types import integer_type
from torchlower.targets.text import literal
from torchlower.targets.writer import SSA, Writer, declared, element_type, listed, tensor_type, types_of

Step = Callable[..., Sequence[SSA]]


def scalar_type(dtype: DType) -> str:
    return element_type(dtype, signless=True)


def type_of(type: TensorType) -> str:
    return tensor_type(type, signless=True)


def signless(array: np.ndarray) -> np.ndarray:
    dtype = DType.of(array)
    return array.view(integer_type(dtype.bits).numpy) if dtype.is_unsigned else array


class ScalarWriter(Writer):
    stage = "linalg"

    def __init__(self) -> None:
        super().__init__()
        self.known: ChainMap[Hashable, SSA] = ChainMap()  # what the enclosing blocks have already computed

    def once(self, key: Hashable, compute: Callable[[], SSA]) -> SSA:
        if key not in self.known:
            self.known[key] = compute()
        return self.known[key]

    def pure(self, type: str, operation: str) -> SSA:
        return self.once(operation, lambda: self.assign(type, operation))

    @contextmanager
    def scope(self) -> Iterator[None]:
        """What is computed inside is not reused after it."""
        self.known = self.known.new_child()
        yield
        self.known = self.known.parents

    @contextmanager
    def block(self) -> Iterator[None]:
        with self.scope(), self.indented():
            yield

    def number(self, value: object, dtype: DType) -> SSA:
        array, type = signless(np.asarray(value).astype(dtype.numpy)), scalar_type(dtype)
        suffix = "" if dtype.is_bool else f" : {type}"
        return self.pure(type, f"arith.constant {literal(array, DType.of(array))}{suffix}")

    def index(self, value: int) -> SSA:
        return self.pure("index", f"arith.constant {value} : index")

    def apply(self, op: str, *operands: SSA) -> SSA:
        """An operation whose result has the type of its last operand."""
        return self.pure(operands[-1].type, f"{op} {listed(operands)} : {operands[-1].type}")

    def compare(self, predicate: str, a: SSA, b: SSA, op: str = "arith.cmpi") -> SSA:
        return self.pure("i1", f"{op} {predicate}, {a}, {b} : {a.type}")

    def select(self, condition: SSA, if_true: SSA, if_false: SSA) -> SSA:
        return self.apply("arith.select", condition, if_true, if_false)

    def cast(self, op: str, x: SSA, type: str) -> SSA:
        return x if x.type == type else self.pure(type, f"{op} {x} : {x.type} to {type}")

    def as_index(self, x: SSA) -> SSA:
        return self.cast("arith.index_cast", x, "index")

    def clamped_index(self, x: SSA, last: SSA) -> SSA:
        """Clamps in i64, because an engine may narrow the index type."""
        wide, limit = self.cast("arith.extsi", x, "i64"), self.cast("arith.index_cast", last, "i64")
        below = self.apply("arith.minsi", wide, limit)
        return self.as_index(self.apply("arith.maxsi", below, self.number(0, DType.I64)))

    def label(self) -> str:
        return f"^bb{next(self._numbers)}"

    def _open(self, types: Sequence[str], operation: str) -> list[SSA]:
        results = [self.fresh(type) for type in types]
        self.line(f"{listed(results)} = " if results else "", operation, " {")
        return results

    def _yield(self, values: Sequence[SSA]) -> None:
        self.statement(f"scf.yield {listed(values)} : {types_of(values)}" if values else "scf.yield")

    def branch(self, condition: SSA, types: Sequence[str], if_true: Step, if_false: Step) -> list[SSA]:
        results = self._open(types, f"scf.if {condition} -> ({listed(types)})")
        with self.block():
            self._yield(if_true())
        self.line("} else {")
        with self.block():
            self._yield(if_false())
        self.statement("}")
        return results

    def count(self, start: SSA, stop: SSA, initial: Sequence[SSA], step: Step) -> list[SSA]:
        """`carried = step(i, *carried)` for each `i` in `[start, stop)`."""
        one, counter, carried = self.index(1), self.fresh("index"), [self.fresh(x.type) for x in initial]
        bound = listed(f"{name} = {x}" for name, x in zip(carried, initial, strict=True))
        header = f"scf.for {counter} = {start} to {stop} step {one} iter_args({bound}) -> ({types_of(initial)})"
        results = self._open([x.type for x in initial], header)
        with self.block():
            self._yield(step(counter, *carried))
        self.statement("}")
        return results

    def loop(self, initial: Sequence[SSA], condition: Callable[..., SSA], step: Step) -> list[SSA]:
        """`carried = step(*carried)` while `condition(*carried)`."""
        tested, carried = ([self.fresh(x.type) for x in initial] for _ in range(2))
        bound, types = listed(f"{name} = {x}" for name, x in zip(tested, initial, strict=True)), types_of(initial)
        results = self._open([x.type for x in initial], f"scf.while ({bound}) : ({types}) -> ({types})")
        with self.block():
            self.statement(f"scf.condition({condition(*tested)})", f" {listed(tested)} : {types}" if tested else "")
        self.line("} do {")
        self.line(f"^bb0({declared(carried)}):")
        with self.block():
            self._yield(step(*carried))
        self.statement("}")
        return results
