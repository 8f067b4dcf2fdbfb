"""Stores the constant of a matrix product with its contracted axis last."""

from torchlower.ir import Graph, Node, Value, ops
from torchlower.passes.rewrite import Replacement, copy_node, rewrite


def contract_weights_last(graph: Graph) -> Graph:
    """IREE then reads both operands in order. A constant with other users is left, so that it stays stored once."""
    users = graph.users()

    def is_stored_by_rows(node: Node) -> bool:
        if node.op != "dot_general" or node["batch"][1] or node["contract"][1] != (0,):
            return False
        weight = node.operands[1]
        return weight.rank == 2 and bool(weight.produced_by("constant")) and len(users[weight]) == 1

    products = set(filter(is_stored_by_rows, graph.nodes))

    def rule(node: Node, operands: list[Value]) -> Replacement:
        if node not in products or not (weight := operands[1].node):
            return None
        return copy_node(node, [operands[0], ops.constant(weight["value"].T)], contract=(node["contract"][0], (1,)))

    return rewrite(graph, rule) if products else graph
