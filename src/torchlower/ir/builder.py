"""The graph under construction. The functions of `ops` add nodes to it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from torchlower.errors import Location, UnsupportedError
from torchlower.ir import sizes
from torchlower.ir.graph import Graph, Node, Value
from torchlower.ir.primitives import TYPE_RULES, InvalidIRError
from torchlower.ir.requirements import COMPARISON_OF, Relation, Requirement
from torchlower.ir.sizes import Size, SizeSymbol
from torchlower.ir.types import TensorType


class Builder:
    def __init__(self, parent: "Builder | None" = None) -> None:
        self.graph = Graph()
        self.parent = parent
        self.root: Builder = parent.root if parent else self
        self.location: Location = parent.location if parent else Location()
        self.captured: dict[Value, Value] = {}
        self.data_symbols: set[SizeSymbol] = parent.data_symbols if parent else set()
        self._scope = object()

    def argument(self, type: TensorType) -> Value:
        value = Value(type, None, self._scope)
        self.graph.arguments.append(value)
        return value

    def local(self, value: Value) -> Value:
        """`value` as this graph sees it: a region captures the outer values that it uses."""
        if value.scope is self._scope:
            return value
        if self.parent is None:
            raise InvalidIRError(f"{value} belongs to another graph")
        if value not in self.captured:
            node = value.produced_by("constant")
            if node and node["value"].size == 1:
                return self.emit("constant", (), node.attrs)[0]
            self.captured[value] = Value(value.type, None, self._scope)
        return self.captured[value]

    def emit(
        self, op: str, operands: Iterable[Value], attrs: dict[str, Any], types: Sequence[TensorType] | None = None
    ) -> tuple[Value, ...]:
        scope = self._scope
        operands = tuple([operand if operand.scope is scope else self.local(operand) for operand in operands])
        if types is None:
            inferred = TYPE_RULES[op](*[operand.type for operand in operands], **attrs)
            types = (inferred,) if isinstance(inferred, TensorType) else inferred
        node = Node(op, operands, attrs, self.location)
        node.results = tuple([Value(type, node, scope) for type in types])
        self.graph.nodes.append(node)
        if op == "bind_size":
            self.data_symbols.add(attrs["symbol"])
        return node.results

    def finish(self, results: Value | Iterable[Value]) -> Graph:
        self.graph.results = [self.local(result) for result in ([results] if isinstance(results, Value) else results)]
        return self.graph


_current: ContextVar[Builder] = ContextVar("builder")


def current() -> Builder:
    return _current.get()


@contextmanager
def building(parent: Builder | None = None, *, builder: Builder | None = None) -> Iterator[Builder]:
    """Directs `ops` to a new graph, which is a region if it has a parent, or to the given builder."""
    builder = builder or Builder(parent)
    token = _current.set(builder)
    try:
        yield builder
    finally:
        _current.reset(token)


def emit(op: str, *operands: Value, **attrs: Any) -> Value:
    """Adds a primitive that has one result."""
    (result,) = current().emit(op, operands, attrs)
    return result


def trace(function: Callable[..., Any], types: Iterable[TensorType]) -> Graph:
    """The graph of a function from values to one value or a sequence of them."""
    with building() as builder:
        return builder.finish(function(*map(builder.argument, types)))


def trace_regions(
    functions: Iterable[Callable[..., Any]], types: Sequence[TensorType]
) -> tuple[list[Graph], list[Value]]:
    """Traces closures into regions that all take `types` and then the outer values, also returned, that any uses."""
    builders = []
    for function in functions:
        with building(current()) as builder:
            builder.finish(function(*map(builder.argument, types)))
        builders.append(builder)
    captured = list(dict.fromkeys(value for builder in builders for value in builder.captured))
    for builder in builders:
        builder.graph.arguments += map(builder.local, captured)
    return [builder.graph for builder in builders], captured


def require(left: Size, relation: Relation, right: Size, reason: str) -> None:
    """Refuses a condition on sizes that is false, and has one that is unknown checked at run time."""
    builder = current()
    requirement = Requirement(sizes.normalize(left), relation, sizes.normalize(right), reason)
    holds = requirement.holds()
    if holds:
        return
    if holds is False:
        raise UnsupportedError(str(requirement))
    if builder.location.operator:
        reason = f"{builder.location.operator}: {reason}"
        requirement = Requirement(requirement.left, relation, requirement.right, reason)
    if requirement.symbols & builder.data_symbols:
        sides = [emit("size_value", size=side) for side in (requirement.left, requirement.right)]
        builder.emit("assert", [emit(COMPARISON_OF[relation], *sides)], {"message": str(requirement)})
    elif requirement not in builder.root.graph.requirements:
        builder.root.graph.requirements.append(requirement)
