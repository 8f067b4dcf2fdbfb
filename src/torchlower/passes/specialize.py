"""Substitutes known values for size symbols."""

from collections.abc import Mapping

from torchlower.ir import Graph, Node, Size, TensorType, Value, ops
from torchlower.ir.interpreter import substitute_attribute
from torchlower.ir.sizes import SizeSymbol
from torchlower.passes.rewrite import Replacement, copy_node, rewrite, rewrite_regions


def specialize(graph: Graph, symbols: Mapping[SizeSymbol, Size]) -> Graph:
    """The graph at the given sizes, which the caller has checked against its requirements."""

    def retype(type: TensorType) -> TensorType:
        return TensorType(substitute_attribute(type.shape, symbols), type.dtype)

    def rule(node: Node, operands: list[Value]) -> Replacement:
        attrs = {**substitute_attribute(node.attrs, symbols), **rewrite_regions(node, operands, rule)}
        if node.op == "size_value":
            return ops.size_value(attrs["size"])
        if node.op == "custom_call":
            attrs["types"] = tuple(map(retype, attrs["types"]))
        return copy_node(node, operands, **attrs)

    result = rewrite(graph, rule, argument_types=[retype(argument.type) for argument in graph.arguments])
    requirements = [requirement.substitute(symbols) for requirement in graph.requirements]
    result.requirements = [requirement for requirement in requirements if not requirement.holds()]
    substituted = {position: substitute_attribute(size, symbols) for position, size in graph.size_arguments.items()}
    result.size_arguments = {position: size for position, size in substituted.items() if not isinstance(size, int)}
    return result
