"""Keeps XLA from copying a whole tensor of state in order to update a window of it."""

from collections.abc import Mapping

from torchlower.engines.donation import window_writes
from torchlower.ir import Graph, Node, Value, ops
from torchlower.passes.rewrite import Replacement, rewrite


def fence_window_writes(graph: Graph, updates: Mapping[int, int]) -> Graph:
    """Puts each update of a window of state in a branch, which XLA cannot fuse across.

    XLA would otherwise repeat the update inside each of its users, and give every repeat a copy of the whole tensor.
    """
    fenced = {node for a, r in updates.items() for node in window_writes(graph.arguments[a], graph.results[r])}

    def rule(node: Node, operands: list[Value]) -> Replacement:
        if node not in fenced:
            return None
        x, window, *starts = operands
        axis = next((axis for axis, start in enumerate(starts) if not start.produced_by("constant")), None)
        if axis is None:
            return None
        return ops.cond(  # a negative start is clamped to 0, so both branches mean the same
            starts[axis] >= 0,
            lambda: [ops.dynamic_update(x, window, starts)],
            lambda: [ops.dynamic_update(x, window, ops.replaced(starts, axis, 0))],
        )

    return rewrite(graph, rule) if fenced else graph
