"""The integer core of a model quantized with PT2E, for an NPU that has no floats at all."""

import copy
from dataclasses import dataclass

import torch
from torch import fx

from torchlower.errors import LoweringError


@dataclass(frozen=True)
class Quantization:
    """An integer `q` from `low` to `high` stands for `(q - zero_point) * scale`."""

    scale: float
    zero_point: int
    low: int
    high: int
    dtype: torch.dtype

    def quantize(self, x: torch.Tensor) -> torch.Tensor:
        return ((x * (1 / self.scale)).round() + self.zero_point).clamp(self.low, self.high).to(self.dtype)

    def dequantize(self, q: torch.Tensor) -> torch.Tensor:
        return (q.float() - self.zero_point) * self.scale


def _quantization(nodes: list[fx.Node], operator: str, place: str) -> Quantization:
    name = f"quantized_decomposed.{operator}.default"
    if any(str(node.target) != name for node in nodes) or len({node.args[1:] for node in nodes}) != 1:
        raise LoweringError(f"{place} does not go through one {operator} with constant parameters", "capture")
    return Quantization(*nodes[0].args[1:6])


def integer_core(model: fx.GraphModule) -> tuple[fx.GraphModule, list[Quantization], list[Quantization]]:
    """A copy of `convert_pt2e`'s result without its first quantizes and last dequantizes.

    Also gives the quantization of each float input, and of each float output, in order.
    """
    core = copy.deepcopy(model)
    graph, inputs, outputs = core.graph, [], []
    for node in graph.find_nodes(op="placeholder"):
        users = [user for user in node.users if user.op == "call_function"]  # the others are export's guards
        if users and _is_float(node):
            inputs.append(_quantization(users, "quantize_per_tensor", f"the input '{node.name}'"))
            for user in users:
                user.replace_all_uses_with(node)
                graph.erase_node(user)

    def stripped(node: fx.Node) -> fx.Node:
        if not _is_float(node):
            return node
        outputs.append(_quantization([node], "dequantize_per_tensor", f"the output '{node.name}'"))
        return node.args[0]

    graph.output_node().args = fx.map_arg(graph.output_node().args, stripped)
    graph.eliminate_dead_code()
    core.recompile()
    return core, inputs, outputs


def _is_float(node: fx.Node) -> bool:
    """The nodes that `convert_pt2e` adds may record no value."""
    value = node.meta.get("val")
    return "dequantize" in str(node.target) or (isinstance(value, torch.Tensor) and value.is_floating_point())
