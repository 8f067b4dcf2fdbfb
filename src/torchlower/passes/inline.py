"""Replaces composites with their expansions."""

from collections.abc import Callable

from torchlower.ir import Graph, Node, Value
from torchlower.passes.rewrite import Replacement, inline, rewrite


def inline_composites(graph: Graph, take_whole: Callable[[Node], bool] = lambda node: node["kept"]) -> Graph:
    def rule(node: Node, operands: list[Value]) -> Replacement:
        if node.op == "composite" and not take_whole(node):
            return inline(node["body"], operands, rule)
        return None

    return rewrite(graph, rule)
