"""Writes a module: its public functions with their checks on sizes, and the private functions that they call."""

from collections.abc import Mapping, Sequence

from torchlower.ir import Graph, Node
from torchlower.ir.sizes import SizeSymbol
from torchlower.options import CompileOptions
from torchlower.targets.assertions import plan_sizes
from torchlower.targets.linalg import control, movement, named, pointwise, searches  # noqa: F401  (they fill the table)
from torchlower.targets.linalg.function import FunctionWriter, Module, Tensor
from torchlower.targets.linalg.scalars import type_of
from torchlower.targets.linalg.translations import translates, write_nodes
from torchlower.targets.text import Text, symbol
from torchlower.targets.writer import SSA, attribute, declared, listed, types_of

_PREDICATES = {"==": "eq", "!=": "ne", "<=": "sle"}


def write(functions: Mapping[str, Graph], options: CompileOptions) -> Text:
    module = Module(options, set(functions))
    for name, graph in functions.items():
        w, arguments = FunctionWriter(module), _arguments(graph)
        w.varying.update(arguments)
        if _has_updates(graph):
            w.borrowed.update(x for at, x in enumerate(arguments) if at not in options.donated)
        _find_sizes(w, graph, arguments)
        _define(w, symbol(name), graph, arguments)
        assert not w.outer_symbols, f"no argument gives the sizes {listed(w.outer_symbols)}"
    return Text(["module {\n", *module.text.pieces, "}\n"])


def _has_updates(graph: Graph) -> bool:
    return any(node.op == "dynamic_update" for node in graph.walk())


def _arguments(graph: Graph) -> list[Tensor]:
    return [Tensor(x.type, SSA(f"%arg{i}", type_of(x.type))) for i, x in enumerate(graph.arguments)]


def _dimension(w: FunctionWriter, x: Tensor, axis: int) -> SSA:
    return w.pure("index", f"tensor.dim {w.store(x)}, {w.index(axis)} : {type_of(x.type)}")


def _find_sizes(w: FunctionWriter, graph: Graph, arguments: Sequence[Tensor]) -> None:
    plan = plan_sizes(graph)
    for size, position, axis in plan.reads:
        x = arguments[position]
        w.known[size] = w.as_index(w.scalar(x)) if axis is None else _dimension(w, x, axis)
    for size, definition in plan.definitions:
        w.known[size] = w.size(definition)
    for requirement in plan.requirements if w.module.options.assertions else ():
        holds = w.compare(_PREDICATES[requirement.relation], w.size(requirement.left), w.size(requirement.right))
        control.write_assertion(w, holds, str(requirement))


def _define(w: FunctionWriter, head: str, graph: Graph, arguments: Sequence[Tensor], attributes: str = "") -> None:
    results = [w.store(result) for result in write_nodes(w, graph, arguments)]
    w.statement(f"return {listed(results)} : {types_of(results)}" if results else "return")
    parameters = declared([*map(w.store, arguments), *w.outer_symbols.values()])
    header = f"  func.func {head}({parameters}) -> ({types_of(results)}){attributes} {{\n"
    w.module.text.extend([header, *w.text.pieces, "  }\n"])


def _call(w: FunctionWriter, node: Node, name: str, operands: Sequence[SSA]) -> list[SSA]:
    results = [w.fresh(type_of(result.type)) for result in node.results]
    attributes = f" {{torchlower.attributes = {attribute(node['attributes'])}}}" if node["attributes"] else ""
    call = f"func.call {symbol(name)}({listed(operands)}){attributes} : ({types_of(operands)}) -> ({types_of(results)})"
    w.statement(f"{listed(results)} = " if results else "", call)
    return results


@translates("composite")
def _composite(w: FunctionWriter, node: Node, *operands: Tensor) -> list[SSA]:
    """The function reads what sizes it can from its arguments, and takes any others as further arguments."""
    callee, arguments, name = FunctionWriter(w.module), _arguments(node["body"]), w.module.new_name(node["name"])
    callee.borrowed.update(arguments if _has_updates(node["body"]) else ())
    for x in arguments:
        for axis, size in enumerate(x.type.shape):
            if isinstance(size, SizeSymbol) and size not in callee.known:
                callee.known[size] = _dimension(callee, x, axis)
    _define(callee, f"private {symbol(name)}", node["body"], arguments)
    return _call(w, node, name, [*map(w.store, operands), *map(w.size, callee.outer_symbols)])


@translates("custom_call")
def _custom_call(w: FunctionWriter, node: Node, *operands: Tensor) -> list[SSA]:
    values = [w.store(x) for x in operands]
    signature = f"({types_of(values)}) -> ({listed(type_of(result.type) for result in node.results)})"
    key, module = (node["name"], signature), w.module
    if key not in module.declarations:
        module.declarations[key] = module.new_name(node["name"])
        module.text.extend([f"  func.func private {symbol(module.declarations[key])}{signature}\n"])
    return _call(w, node, module.declarations[key], values)
