"""Finds how often a loop runs, where constants alone decide that."""

from collections.abc import Sequence

import numpy as np

from torchlower.ir import Graph, Node, Trait, Value
from torchlower.ir.interpreter import evaluate
from torchlower.ir.sizes import is_static

Known = np.ndarray | None

_MOST_PASSES = 10_000
_LARGEST_VALUE = 64  # elements; counters are small, and anything larger is not worth computing


def constant_trip_count(loop: Node) -> int | None:
    values = [_constant(operand) for operand in loop.operands]
    for count in range(_MOST_PASSES):
        (continues,) = _run(loop["condition"], values)
        if continues is None or not continues:
            return None if continues is None else count
        values[: len(loop.results)] = _run(loop["body"], values)
    return None


def _is_cheap(node: Node) -> bool:
    small = all(result.type.is_static and result.numel <= _LARGEST_VALUE for result in node.results)
    plain = not node.regions and not node.has(Trait.RUN_TIME)
    return bool(node.results) and small and plain and is_static(*node.attrs.get("starts", ()))


def _constant(value: Value, depth: int = 8) -> Known:
    if value.node is None or not depth or not _is_cheap(value.node):
        return None
    results = _results(value.node, [_constant(operand, depth - 1) for operand in value.node.operands])
    return results[value.node.results.index(value)]


def _results(node: Node, operands: Sequence[Known]) -> Sequence[Known]:
    known = [operand for operand in operands if operand is not None]
    return evaluate(node, known, {}) if len(known) == len(operands) and _is_cheap(node) else [None] * len(node.results)


def _run(graph: Graph, arguments: Sequence[Known]) -> list[Known]:
    values = dict(zip(graph.arguments, arguments, strict=True))
    for node in graph.nodes:
        values.update(zip(node.results, _results(node, [values[x] for x in node.operands]), strict=True))
    return [values[result] for result in graph.results]
