"""Replaces composites with their expansions."""

from collections.abc import Callable, Collection

from torchlower.errors import LoweringError
from torchlower.ir import Graph, Node, Value
from torchlower.ir.composites import COMPOSITES
from torchlower.passes.rewrite import Replacement, copy_node, inline, rewrite


def inline_composites(graph: Graph, take_whole: Callable[[Node], bool] = lambda node: node["kept"]) -> Graph:
    def rule(node: Node, operands: list[Value]) -> Replacement:
        if node.op == "composite" and not take_whole(node):
            return inline(node["body"], operands, rule)
        return None

    return rewrite(graph, rule)


def keep_composites(graph: Graph, names: Collection[str]) -> Graph:
    """Marks the composites of those names as kept, so that later passes leave them whole."""
    chosen = {names} if isinstance(names, str) else set(names)
    if unknown := chosen - COMPOSITES.keys():
        raise LoweringError(
            f"there is no composite named {min(unknown)!r}; they are {', '.join(sorted(COMPOSITES))}", "options"
        )

    def rule(node: Node, operands: list[Value]) -> Replacement:
        return copy_node(node, operands, kept=True) if node.op == "composite" and node["name"] in chosen else None

    return rewrite(graph, rule) if names else graph


def inline_all_composites(graph: Graph) -> Graph:
    return inline_composites(graph, lambda _: False)
