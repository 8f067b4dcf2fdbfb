"""Rewrites that make a graph faster on one engine. The portable output of `lower` never has them.

They are chosen by shape, engine and device, never by model.
"""

import functools
import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

from torchlower.engines.xla.tuning import gradients, products, winograd
from torchlower.ir import DType, Graph, Node, Value
from torchlower.passes import convolution
from torchlower.passes.fold_affine import fold_affine
from torchlower.passes.inline import inline_composites
from torchlower.passes.layout import channels_last
from torchlower.passes.rewrite import Replacement, Rule, rewrite
from torchlower.passes.simplify import simplify
from torchlower.passes.weight_layout import contract_weights_last


@dataclass(frozen=True)
class Tuned:
    graph: Graph
    xla_options: dict[str, Any]


def _folded(graph: Graph) -> Graph:
    return simplify(graph, fold_limit=math.inf)


def _applying(graph: Graph, *rules: Rule) -> Graph:
    """Gives each node to the first rule that takes it."""

    def rule(node: Node, operands: list[Value]) -> Replacement:
        return next((result for each in rules if (result := each(node, operands)) is not None), None)

    return rewrite(graph, rule)


def _flat(graph: Graph) -> Graph:
    return fold_affine(_folded(inline_composites(graph, lambda _: False)))


def tune(graph: Graph, engine: str, *, on_cpu: bool = True, allow_winograd: bool = True) -> Tuned:
    if not on_cpu:
        return Tuned(_flat(graph), {})
    if engine != "xla":
        return Tuned(contract_weights_last(_for_iree(_flat(graph))), {})
    names = Counter(node["name"] if node.op == "composite" else node.op for node in graph.walk())
    convolutions = names["conv"] + names["conv_kernel_gradient"]
    is_mostly_images = convolutions and products.convolution_share(graph) > 0.5
    graph = _for_images(graph, allow_winograd) if convolutions else _flat(graph)
    graph = _applying(graph, convolution.window_as_shifts, products.weights_on_the_left, products.weights_by_rows)
    options = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}
    if is_mostly_images:
        # XLA's fusion library is faster than its own code on a transformer's products, and slower on these. It is
        # faster on reductions too, but takes in every layer that feeds only a reduction, as before a global pool.
        reductions = sum(node.op == "reduce" for node in graph.walk())
        is_worth_it = 2 * reductions > max(convolutions, 2)
        options["xla_cpu_experimental_ynn_fusion_type"] = "LIBRARY_FUSION_TYPE_REDUCE" if is_worth_it else ""
    return Tuned(_folded(graph), options)


def _for_iree(graph: Graph) -> Graph:
    operands = [operand for node in graph.walk() if node.op == "conv" for operand in node.operands]
    if not operands or not all(x.type.is_static and x.dtype is DType.F32 for x in operands):
        return graph
    return _folded(_applying(channels_last(graph), convolution.depthwise_as_shifts, convolution.patches_as_dot))


def _for_images(graph: Graph, allow_winograd: bool) -> Graph:
    kernel_gradient = functools.partial(gradients.kernel_gradient_as_dot, winograd=allow_winograd)
    graph = _flat(_applying(graph, kernel_gradient, gradients.pool_gradient_as_scatter))
    graph = _folded(_applying(channels_last(graph, everywhere=True), convolution.transposed_as_phases))
    tiled = [winograd.by_tiles, convolution.thin_stem_as_blocks] if allow_winograd else []
    return _applying(graph, convolution.pointwise_as_dot, convolution.depthwise_as_shifts, *tiled)
