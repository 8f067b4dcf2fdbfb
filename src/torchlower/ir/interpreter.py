"""Runs a graph in NumPy. It folds constants, and tells a wrong rule from a wrong target."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import sympy

from torchlower.errors import ArgumentError, UnsupportedError
from torchlower.ir import sizes
from torchlower.ir.graph import Graph, Node, Value
from torchlower.ir.handlers import HANDLERS
from torchlower.ir.kernels import KERNELS
from torchlower.ir.primitives import InvalidIRError
from torchlower.ir.sizes import Size, SizeSymbol
from torchlower.ir.verifier import observed_sizes

Arrays = Sequence[np.ndarray]
Bindings = dict[SizeSymbol, Size]


def interpret(graph: Graph, arguments: Arrays) -> list[np.ndarray]:
    observed = observed_sizes(graph)
    actual = [int(arguments[i]) if axis is None else arguments[i].shape[axis] for i, axis, _ in observed]
    symbols: Bindings = {}
    for symbol, position, scale, offset in sizes.solve_symbols([size for _, _, size in observed]):
        symbols[symbol] = (actual[position] - sizes.substitute(offset, symbols)) // scale
    for requirement in graph.requirements:
        if not requirement.substitute(symbols).holds():
            raise ArgumentError(str(requirement))
    return _run(graph, arguments, symbols)


def substitute_attribute(attr: Any, symbols: Mapping[SizeSymbol, Size]) -> Any:
    if isinstance(attr, tuple | list):
        return tuple(substitute_attribute(item, symbols) for item in attr)
    if isinstance(attr, dict):
        return {name: substitute_attribute(item, symbols) for name, item in attr.items()}
    return sizes.substitute(attr, symbols) if isinstance(attr, sympy.Expr) else attr


def evaluate(node: Node, operands: Arrays, symbols: Bindings) -> list[np.ndarray]:
    """The results of one node, checked against its types."""
    with np.errstate(all="ignore"):
        computed = _compute(node, operands, symbols)
        results = []
        for value, array in zip(node.results, computed if isinstance(computed, list) else [computed], strict=True):
            results.append(np.asarray(array).astype(value.dtype.numpy, copy=False))
            if results[-1].shape != substitute_attribute(value.shape, symbols):
                raise InvalidIRError(f"'{node.op}' gave the shape {results[-1].shape} for {value.type}")
    return results


def _compute(node: Node, operands: Arrays, symbols: Bindings) -> Any:
    match node.op:
        case "composite":
            return _run(node["body"], operands, symbols)
        case "cond":
            return _run(node["if_true" if operands[0] else "if_false"], operands[1:], symbols)
        case "while":
            carried, invariant = list(operands[: len(node.results)]), operands[len(node.results) :]
            while _run(node["condition"], [*carried, *invariant], symbols)[0]:
                carried = _run(node["body"], [*carried, *invariant], symbols)
            return carried
        case "bind_size":
            symbols[node["symbol"]] = int(operands[0])
            return []
        case "assert":
            if not operands[0]:
                raise ArgumentError(node["message"])
            return []
        case "custom_call" if node["name"] in HANDLERS:
            return HANDLERS[node["name"]](operands, node["attributes"])
        case "custom_call":
            raise UnsupportedError(f"the interpreter cannot run the custom call '{node['name']}'")
    attrs = substitute_attribute(node.attrs, symbols) if symbols else node.attrs
    return KERNELS[node.op](*operands, **attrs)


def _run(graph: Graph, arguments: Arrays, symbols: Bindings) -> list[np.ndarray]:
    values: dict[Value, np.ndarray] = dict(zip(graph.arguments, arguments, strict=True))
    last_use = {operand: node for node in graph.nodes for operand in node.operands}
    for result in graph.results:
        last_use.pop(result, None)
    for node in graph.nodes:
        results = evaluate(node, [values[operand] for operand in node.operands], symbols)
        values.update(zip(node.results, results, strict=True))
        for operand in node.operands:
            if last_use.get(operand) is node:
                values.pop(operand, None)
    return [values[result] for result in graph.results]
