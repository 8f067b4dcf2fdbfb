"""Takes large constants out of a graph, so that they reach the engine as memory and not as text."""

import numpy as np

from torchlower.ir import Graph, Node, Value
from torchlower.ir.builder import building
from torchlower.passes.rewrite import Replacement, inline

_LARGEST_INLINE = 64  # elements


def hoist_weights(graph: Graph) -> tuple[Graph, list[np.ndarray]]:
    """A graph that takes the returned arrays as leading arguments."""

    def is_weight(node: Node) -> bool:
        return node.op == "constant" and node["value"].size > _LARGEST_INLINE

    arrays = {id(node["value"]): node.result for node in graph.nodes if is_weight(node)}
    top_level = set(graph.nodes)
    with building() as builder:
        weights = {key: builder.argument(value.type) for key, value in arrays.items()}

        def rule(node: Node, _: list[Value]) -> Replacement:
            return weights[id(node["value"])] if is_weight(node) and node in top_level else None

        builder.finish(inline(graph, [builder.argument(argument.type) for argument in graph.arguments], rule))
    builder.graph.requirements = list(graph.requirements)
    builder.graph.size_arguments = {len(arrays) + at: size for at, size in graph.size_arguments.items()}
    return builder.graph, [value.node["value"] for value in arrays.values() if value.node]
