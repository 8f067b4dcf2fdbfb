"""TOSA's tools take at most 6 axes. An operation on more is done one axis at a time, on views of 3 or 4.

Reshapes to and from the high rank are left around each, and cancel when the graph is simplified.
"""

import math

from torchlower.errors import UnsupportedError
from torchlower.ir import Graph, Node, TensorType, Value, ops
from torchlower.ir.builder import building
from torchlower.ir.primitives import POINTWISE
from torchlower.passes.rewrite import Replacement, copy_node, inline, remove_dead_nodes, rewrite
from torchlower.targets.tosa.dynamic import require_static
from torchlower.targets.tosa.operators import MAX_RANK, around


def _transpose(x: Value, permutation: tuple[int, ...]) -> Value:
    order = list(range(x.rank))
    for place, axis in enumerate(permutation):
        source, shape = order.index(axis), list(x.shape)
        groups = (shape[:place], shape[place:source], shape[source : source + 1], shape[source + 1 :])
        swapped = ops.swap_axes(ops.reshape(x, map(math.prod, groups)), 1, 2) if source > place else x
        order.insert(place, order.pop(source))
        shape.insert(place, shape.pop(source))
        x = ops.reshape(swapped, shape)
    return x


def _along(node: Node, axis: int, x: Value, *others: Value) -> Value:
    """What `node` does to one axis, done to the middle one of three."""
    match node.op:
        case "broadcast":
            return ops.broadcast_to(x, ops.replaced(x.shape, 1, node["shape"][axis]))
        case "slice":
            return ops.narrow(x, 1, node["starts"][axis], node["shape"][axis])
        case "pad":
            return ops.pad_axis(x, 1, node["low"][axis], node["high"][axis], others[0])
        case "reverse":
            return ops.reverse(x, [1]) if axis in node["axes"] else x
        case "reduce":
            return ops.reduce(x, node["combiner"], 1, keepdim=True) if axis in node["axes"] else x
    raise UnsupportedError(f"TOSA cannot do '{node.op}' on more than {MAX_RANK} dimensions")


def _rule(node: Node, operands: list[Value]) -> Replacement:
    if node.op in ("reshape", "constant") or all(x.rank <= MAX_RANK for x in (*node.operands, *node.results)):
        return None
    require_static(f"beyond {MAX_RANK} dimensions", *(size for x in (*operands, *node.results) for size in x.shape))
    if node.regions:
        raise UnsupportedError(f"TOSA cannot pass more than {MAX_RANK} dimensions to a branch or a loop")
    x = operands[0]
    if node.op in POINTWISE:
        (x,) = copy_node(node, [ops.flatten(operand) for operand in operands])
    elif node.op == "transpose":
        x = _transpose(x, node["permutation"])
    elif node.op == "concatenate":
        x = ops.concatenate([around(part, node["axis"]) for part in operands], 1)
    elif node.op == "broadcast" and x.numel == 1:
        x = ops.broadcast_to(ops.reshape(x, ()), [node.result.numel])
    else:
        if node.op == "broadcast":
            sizes = dict(zip(node["axes"], x.shape, strict=True))
            x = ops.reshape(x, [sizes.get(axis, 1) for axis in range(node.result.rank)])
        for axis in range(x.rank):
            done = _along(node, axis, around(x, axis), *operands[1:])
            x = ops.reshape(done, ops.replaced(x.shape, axis, done.shape[1]))
    return ops.reshape(x, node.result.shape)


def limit_ranks(graph: Graph) -> Graph:
    """An argument or a result of too high a rank is flattened."""

    def limited(x: Value) -> TensorType:
        return x.type if x.rank <= MAX_RANK else TensorType([x.numel], x.dtype)

    graph = rewrite(graph, _rule, stage="target")
    with building() as builder:
        arguments = [ops.reshape(builder.argument(limited(x)), x.shape) for x in graph.arguments]
        results = [ops.reshape(x, limited(x).shape) for x in inline(graph, arguments)]
        return remove_dead_nodes(builder.finish(results))
