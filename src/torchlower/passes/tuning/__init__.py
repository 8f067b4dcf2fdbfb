"""Rewrites that make a graph faster on one engine. The portable output of `lower` never has them."""

import math
from typing import Any

from torchlower.ir import Graph
from torchlower.passes.simplify import simplify


def tune(graph: Graph, engine: str) -> Graph:
    return simplify(graph, fold_limit=math.inf)


def xla_options(graph: Graph) -> dict[str, Any]:
    return {}
