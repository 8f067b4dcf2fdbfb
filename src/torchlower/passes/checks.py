"""Assertions on data, for an engine that has no way to fail."""

from collections.abc import Sequence
from dataclasses import replace

from torchlower.ir import Graph, Node, Value, ops
from torchlower.ir.builder import building
from torchlower.passes.rewrite import Replacement, has_effects, inline, remove_dead_nodes, rewrite


def assertions_as_result(graph: Graph) -> tuple[Graph, list[str]]:
    """Adds a first result: 0, or one more than the position in the returned list of the first failure's message."""
    messages: list[str] = []
    if not has_assertions(graph):
        return graph, messages

    def checked(region: Graph, arguments: Sequence[Value], status: Value) -> list[Value]:
        def rule(node: Node, operands: list[Value]) -> Replacement:
            nonlocal status
            if node.op == "assert":
                messages.append(node["message"])
                status = ops.where(operands[0] | ops.ne(status, 0), status, len(messages))
                return []
            if not (node.regions and has_effects(node)):
                return None
            status, *results = _through_regions(node, operands, status)
            return results

        results = inline(region, arguments, rule)
        return [status, *results]

    def _through_regions(node: Node, operands: list[Value], status: Value) -> list[Value]:
        if node.op == "composite":
            return checked(node["body"], operands, status)
        if node.op == "cond":
            return ops.cond(
                operands[0],
                lambda: checked(node["if_true"], operands[1:], status),
                lambda: checked(node["if_false"], operands[1:], status),
            )
        carried, invariant = operands[: len(node.results)], operands[len(node.results) :]
        return ops.while_loop(
            lambda status, *values: ops.eq(status, 0) & checked(node["condition"], [*values, *invariant], status)[1],
            lambda status, *values: checked(node["body"], [*values, *invariant], status),
            [status, *carried],
        )

    with building() as builder:
        builder.graph.requirements, builder.graph.size_arguments = list(graph.requirements), graph.size_arguments
        results = checked(graph, [builder.argument(argument.type) for argument in graph.arguments], ops.constant(0))
        return remove_dead_nodes(builder.finish(results)), messages


def has_assertions(graph: Graph) -> bool:
    return any(node.op == "assert" for node in graph.walk())


def drop_assertions(graph: Graph) -> Graph:
    return rewrite(graph, lambda node, _: [] if node.op == "assert" else None)


def only_assertions(graph: Graph) -> tuple[Graph, list[str]]:
    """A graph of the same arguments whose one result is that of `assertions_as_result`."""
    checked, messages = assertions_as_result(graph)
    return remove_dead_nodes(replace(checked, results=checked.results[:1])), messages
