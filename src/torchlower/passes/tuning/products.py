"""Forms of matrix product that engines run faster."""

from torchlower.ir import Node, Value, ops
from torchlower.passes.rewrite import Replacement


def weights_by_rows(node: Node, operands: list[Value]) -> Replacement:
    """Stores constant weights as [in, out], where PyTorch has [out, in]."""
    if node.op != "dot_general" or not operands[1].produced_by("constant"):
        return None
    x, weights = operands
    if weights.rank != 2 or node["batch"][0] or node["contract"][1] != (1,):
        return None
    return ops.dot_general(x, ops.transpose(weights, [1, 0]), (node["contract"][0], [0]), dtype=node["dtype"])


def rows_merged(node: Node, operands: list[Value]) -> Replacement:
    """A linear layer on a batch of sequences as a plain matrix product."""
    if node.op != "dot_general" or node["batch"][0] or operands[0].rank <= 2 or operands[1].rank != 2:
        return None
    x, weights = operands
    if node["contract"][0] != (x.rank - 1,):
        return None
    y = ops.dot_general(ops.flatten(x, 0, -2), weights, ([1], node["contract"][1]), dtype=node["dtype"])
    return ops.reshape(y, node.result.shape)
