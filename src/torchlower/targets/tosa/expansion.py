"""Expresses the structured primitives in those that TOSA has, whatever their element type."""

from collections.abc import Callable, Sequence

import numpy as np

from torchlower.ir import DType, Graph, Node, Size, Value
from torchlower.passes.rewrite import Replacement, rewrite
from torchlower.targets.tosa import bitcasts, contractions, indexing, ordering, windows
from torchlower.targets.tosa.constants import channel_constant
from torchlower.targets.tosa.dynamic import require_static

# Each takes a node and its operands, and returns `None` for a form that is already legal.
_EXPANSIONS: dict[str, Callable[..., Replacement]] = {
    "scan": ordering.scan,
    "sort": ordering.sort,
    "reduce": ordering.reduce,
    "arg_reduce": ordering.arg_reduce,
    "gather": indexing.gather,
    "scatter": indexing.scatter,
    "dynamic_slice": indexing.dynamic_slice,
    "dynamic_update": indexing.dynamic_update,
    "slice": indexing.slice_,
    "pad": indexing.pad,
    "window": windows.window,
    "dot_general": contractions.dot_general,
    "conv": contractions.conv,
    "bitcast": bitcasts.bitcast,
}

# The expansions that write a step for each of some elements, with the sizes that they count those by.
_NEEDED_STATIC: dict[str, tuple[str, Callable[..., Sequence[Size]]]] = {
    "scan": ("along a cumulative sum", lambda node, x: [x.shape[node["axis"]]]),
    "sort": ("to sort", lambda _, keys, *__: keys.shape),
    "scatter": ("to scatter", lambda _, x, updates, *__: (*x.shape, *updates.shape)),
}


def expand(graph: Graph) -> Graph:
    """An expansion may use primitives that need expanding, so this runs until none is left."""
    changed = True

    def rule(node: Node, operands: list[Value]) -> Replacement:
        nonlocal changed
        if node.op in _NEEDED_STATIC:
            purpose, needed = _NEEDED_STATIC[node.op]
            require_static(purpose, *needed(node, *operands))
        replacement = _EXPANSIONS[node.op](node, *operands) if node.op in _EXPANSIONS else None
        changed |= replacement is not None
        return replacement

    graph = _fuse_biases(graph)
    while changed:
        changed = False
        graph = rewrite(graph, rule, stage="target")
    return graph


def _fuse_biases(graph: Graph) -> Graph:
    users = graph.users()

    def rule(node: Node, operands: list[Value]) -> Replacement:
        conv = operands[0].produced_by("conv") if node.op == "add" and node.result.dtype is DType.F32 else None
        if conv is None or len(users.get(node.operands[0], ())) != 1:
            return None
        bias = channel_constant(operands[1])
        if bias is not None and not np.array_equal(bias.astype(conv.operands[0].dtype.numpy), bias):
            return None
        return None if bias is None else contractions.conv(conv, conv.operands[0], conv.operands[1], bias)

    return rewrite(graph, rule, stage="target")
