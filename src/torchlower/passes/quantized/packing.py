"""Stores weights of 4 bits two to a byte. PyTorch keeps each in a byte of its own."""

import numpy as np

from torchlower.ir import DType, Graph, Node, Trait, Value, ops
from torchlower.ir.composites import is_composite
from torchlower.passes.rewrite import Replacement, rewrite
from torchlower.passes.simplify import SMALL_CONSTANT


def _lowest_nibble(node: Node) -> int | None:
    """The low end of the 4-bit range, signed or not, that holds a constant."""
    if node.op != "constant" or node.result.dtype not in (DType.I8, DType.U8):
        return None
    array = node["value"]
    if array.size <= 2 * SMALL_CONSTANT or array.size % 2:
        return None
    return next((low for low in (-8, 0) if low <= array.min() and array.max() < low + 16), None)


def pack_nibbles(graph: Graph) -> Graph:
    """Only weights that the program widens are packed: an integer contraction takes its bytes as they are."""
    users = graph.users()

    def is_only_widened(x: Value) -> bool:
        return all(
            user is not None
            and (
                user.op == "convert"
                or is_composite(user, "dequantize")
                or (user.has(Trait.VIEW) and is_only_widened(user.result))
            )
            for user in users.get(x, [None])
        )

    lows = {
        node: low for node in graph.nodes if (low := _lowest_nibble(node)) is not None and is_only_widened(node.result)
    }

    def rule(node: Node, operands: list[Value]) -> Replacement:
        if node not in lows:
            return None
        first, second = (node["value"].astype(np.int8) - np.int8(lows[node])).reshape(-1, 2).T
        packed = ops.convert(ops.constant(first | (second << 4)), DType.I32)
        nibbles = ops.stack([packed & 15, (packed >> 4) & 15], 1) + lows[node]
        return ops.convert(ops.reshape(nibbles, node.result.shape), node.result.dtype)

    return rewrite(graph, rule) if lows else graph
