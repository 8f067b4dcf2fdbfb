"""Rewrites that make a graph faster on one engine. The portable output of `lower` never has them.

They are chosen by shape and engine, never by model.
"""

import math
from collections.abc import Sequence
from typing import Any

from torchlower.ir import Graph, Node, Value
from torchlower.passes.layout import channels_last
from torchlower.passes.rewrite import Replacement, Rule, rewrite
from torchlower.passes.simplify import simplify
from torchlower.passes.tuning import convolution, products
from torchlower.passes.tuning.affine import fold_affine
from torchlower.passes.weight_layout import contract_weights_last


def _folded(graph: Graph) -> Graph:
    return simplify(graph, fold_limit=math.inf)


def _first_of(rules: Sequence[Rule]) -> Rule:
    def rule(node: Node, operands: list[Value]) -> Replacement:
        return next((result for each in rules if (result := each(node, operands)) is not None), None)

    return rule


def tune(graph: Graph, engine: str) -> Graph:
    graph = fold_affine(_folded(graph))
    if engine != "xla":
        return contract_weights_last(graph)
    rules = [convolution.pointwise_as_dot, convolution.depthwise_as_shifts, convolution.window_as_shifts]
    return _folded(rewrite(channels_last(graph), _first_of([*rules, products.weights_by_rows])))


def xla_options(graph: Graph) -> dict[str, Any]:
    """XLA's fusion library is faster than its own code on matrix products, and slower on convolutions."""
    has_convolution = any(node.op == "conv" for node in graph.walk())
    return {"xla_cpu_experimental_ynn_fusion_type": ""} if has_convolution else {}
