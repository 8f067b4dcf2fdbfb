"""Runs a captured graph with PyTorch's own kernels, and keeps every value."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from torchlower.frontends.pytorch.capture.graphs import outputs, placeholders
from torchlower.frontends.pytorch.capture.locations import operator_name
from torchlower.frontends.pytorch.capture.mutating import is_users_writer, without_writes


def evaluate(graph: fx.Graph, arguments: Sequence[Any]) -> dict[fx.Node, Any]:
    values: dict[fx.Node, Any] = dict(zip(placeholders(graph), arguments, strict=True))
    for node in graph.nodes:
        if node.op == "get_attr":
            attribute = node.meta["attribute"]
            values[node] = _as_function(attribute, node.name) if isinstance(attribute, fx.Graph) else attribute
        elif node.op == "call_function":
            args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
            function = without_writes(node.target, node.target) if is_users_writer(node.target) else node.target
            with torch.no_grad():
                values[node] = function(*args, **kwargs)
            if operator_name(node.target).startswith(("aten.empty", "aten.new_empty")):
                values[node].zero_()  # as the rules fill it, or whatever the memory held would count as a difference
    return values


def _as_function(graph: fx.Graph, name: str) -> Any:
    def function(*arguments: Any) -> Any:
        results = tuple(fx.map_arg(outputs(graph), evaluate(graph, arguments).__getitem__))
        return results[0] if name.startswith("while_loop_cond") else results

    return function
