"""What makes a graph valid."""

from torchlower.errors import blame
from torchlower.ir import sizes
from torchlower.ir.graph import Graph
from torchlower.ir.primitives import TYPE_RULES, check
from torchlower.ir.sizes import Size, SizeSymbol
from torchlower.ir.types import TensorType


def observed_sizes(graph: Graph) -> list[tuple[int, int | None, Size]]:
    """The sizes that a call reveals, as `(argument, axis, size)`. The axis is `None` for a size argument's value."""
    dimensions: list[tuple[int, int | None, Size]] = [
        (position, axis, size)
        for position, argument in enumerate(graph.arguments)
        for axis, size in enumerate(argument.shape)
    ]
    return dimensions + [(position, None, size) for position, size in graph.size_arguments.items()]


def verify(graph: Graph) -> None:
    """Raises unless every value and symbol is defined before its use, and every node obeys its primitive."""
    bound = {step[0] for step in sizes.solve_symbols([size for _, _, size in observed_sizes(graph)])}
    for requirement in graph.requirements:
        check(requirement.symbols <= bound, f"a requirement holds a size that no argument gives: {requirement}")
    _verify_region(graph, bound)


def _verify_region(graph: Graph, bound: set[SizeSymbol]) -> None:
    defined = set(graph.arguments)
    for node in graph.nodes:
        with blame(node.location, "verify"):
            check(defined.issuperset(node.operands), f"'{node.op}' uses a value before its definition")
            inferred = TYPE_RULES[node.op](*(operand.type for operand in node.operands), **node.attrs)
            types = [inferred] if isinstance(inferred, TensorType) else list(inferred)
            check(types == [result.type for result in node.results], f"'{node.op}' has the wrong result types")
            used = [size for type in types for size in type.shape] + [node.attrs.get("size", 0)]
            unknown = sizes.symbols_in(*used) - bound - set(node.bound_symbols)
            check(not unknown, f"the size {', '.join(map(str, unknown))} cannot be found from the arguments")
        for region in node.regions.values():
            _verify_region(region, bound)
        if symbols := node.bound_symbols:
            bound = bound | set(symbols)
        defined.update(node.results)
    check(defined.issuperset(graph.results), "a result is not defined in its graph")
