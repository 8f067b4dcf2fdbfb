"""Finds the divisions that XLA must not turn into a product with the reciprocal.

That costs one rounding, which is harmless until something steps on the result: `floor(41 / 41)` would be 0.
"""

from collections.abc import Iterator

from torchlower.ir import Graph, Node, Value
from torchlower.ir.primitives import COMPARISONS

_STEPS = COMPARISONS | {"floor", "ceil", "round", "rem"}
_CARRIERS = {"reshape", "transpose", "broadcast", "slice", "concatenate", "add", "sub", "mul", "div", "neg", "abs"}
_CARRIERS |= {"min", "max", "convert"}


def _steps(node: Node) -> bool:
    return node.op in _STEPS or (node.op == "convert" and node.result.dtype.is_integer)


def divisions_before_a_step(graph: Graph) -> Iterator[Node]:
    stepped: set[Value] = set()
    for node in reversed(graph.nodes):
        reaches_step = node.op in _CARRIERS and node.result in stepped
        if reaches_step or _steps(node):
            stepped.update(operand for operand in node.operands if operand.dtype.is_float)
        if reaches_step and node.op == "div" and node.operands[1].produced_by("broadcast", "constant"):
            yield node
