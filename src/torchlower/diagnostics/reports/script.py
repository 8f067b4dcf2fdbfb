"""Writes a captured program as Python. It holds operators, types and the graph's scalars, but no tensor's values."""

import math
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from torchlower.frontends.pytorch.capture.graphs import outputs, placeholders, subgraph, walk
from torchlower.frontends.pytorch.capture.mutating import is_users_writer

FUNCTION = "failing"

_BUILT_IN = ("aten", "prims")
_DATA_DEPENDENT = "torch.library.get_ctx().new_dynamic_size()"
_ANY_SIZE = 3  # for a dynamic size whose example was not recorded


def script(graph: fx.Graph, heading: str) -> str:
    """A file whose function `failing` gives the `torchlower` command a model and its example arguments."""
    constants = [node for node in walk(graph) if isinstance(node.meta.get("attribute"), torch.Tensor)]
    names = {node: f"self.constant_{number}" for number, node in enumerate(constants)}
    examples = [node.meta["val"] for node in placeholders(graph)]
    dynamic = list(map(_dynamic_axes, examples))
    lines = [*(f"# {line}".rstrip() for line in heading.splitlines()), "", "import math", "import operator", ""]
    lines += ["import torch", "from torch.export import Dim"]
    if any(is_users_writer(node.target) for node in walk(graph)):
        lines += ["from torchlower.frontends.pytorch.capture.mutating import without_writes"]
    lines += [*_declarations(graph), "", ""]
    lines += ["class Failing(torch.nn.Module):", "    def __init__(self):", "        super().__init__()"]
    lines += [f"        {names[node]} = {_example(node.meta['attribute'])}" for node in constants]
    lines += ["", *_function("forward", graph, names, "    ", ["self"]), "", "", f"def {FUNCTION}():", "    return {"]
    lines += ['        "model": Failing(),', '        "args": (', *(f"            {_example(x)}," for x in examples)]
    lines += ["        ),"]
    if any(axes != "None" for axes in dynamic):
        lines += [f'        "dynamic_shapes": [{", ".join(dynamic)}],']
    return "\n".join([*lines, "    }", ""])


def _function(name: str, graph: fx.Graph, names: dict[fx.Node, str], indent: str, first: list[str]) -> Iterator[str]:
    for node in graph.nodes:
        names.setdefault(node, f"{node.name}_" if node.name in ("self", "torch", "math", "operator") else node.name)

    def text(item: Any) -> str:
        if isinstance(item, list | tuple):
            return f"[{', '.join(map(text, item))}]"
        return names[item] if isinstance(item, fx.Node) else _literal(item)

    yield f"{indent}def {name}({', '.join([*first, *map(text, placeholders(graph))])}):"
    for node in graph.nodes:
        if inner := subgraph(node):
            yield from _function(names[node], inner, names, indent + "    ", [])
        elif node.op == "call_function":
            given = [*map(text, node.args), *(f"{key}={text(item)}" for key, item in node.kwargs.items())]
            function = _literal(node.target)
            function = f"without_writes({function}, {function})" if is_users_writer(node.target) else function
            yield f"{indent}    {names[node]} = {function}({', '.join(given)})"
    results = "".join(f"{text(result)}, " for result in outputs(graph)).rstrip()
    # A loop's condition is the one subgraph that returns a bare tensor.
    is_condition = name.startswith("while_loop_cond")
    yield f"{indent}    return {results.rstrip(',') if is_condition else f'({results})'}"


def _literal(item: Any) -> str:
    if isinstance(item, torch._ops.OpOverload):
        return f"torch.ops.{item}"
    if isinstance(item, torch._ops.HigherOrderOperator):
        return f"torch.ops.higher_order.{item.name()}"
    if isinstance(item, torch.device):
        return 'torch.device("cpu")'
    if isinstance(item, complex):
        return f"complex({_literal(item.real)}, {_literal(item.imag)})"
    if isinstance(item, float) and not abs(item) < float("inf"):
        return f'float("{item}")'
    if item is None or isinstance(item, int | float | str | torch.dtype | torch.layout | torch.memory_format):
        return repr(item)
    name = getattr(item, "__name__", "")
    for module in (operator, math, torch):
        if getattr(module, name, None) is item:
            return f"{module.__name__}.{name}"
    raise ValueError(f"{item!r} cannot be written as Python")


def _size(size: Any, unknown: Any = _ANY_SIZE) -> Any:
    return size if isinstance(size, int | float) else unknown if size.node.hint is None else size.node.hint


def _example(value: Any) -> str:
    if not isinstance(value, torch.Tensor):
        return _literal(_size(value))
    shape = [int(_size(size)) for size in value.shape]
    if value.dtype.is_floating_point and value.dtype.itemsize > 1:
        return f"torch.rand({shape}, dtype={value.dtype})"
    return f"torch.zeros({shape}, dtype={value.dtype})"


def _dynamic_axes(value: Any) -> str:
    if not isinstance(value, torch.Tensor):
        return "Dim.AUTO" if isinstance(value, torch.SymInt) else "None"
    axes = [f"{axis}: Dim.AUTO" for axis, size in enumerate(value.shape) if not isinstance(size, int)]
    return f"{{{', '.join(axes)}}}" if axes else "None"


def _declarations(graph: fx.Graph) -> Iterator[str]:
    """Defines each operator that the user's own code defines, from its schema and the types that it gave."""
    declared = set()
    for node in walk(graph):
        target = node.target
        if not isinstance(target, torch._ops.OpOverload) or target.namespace in _BUILT_IN or target in declared:
            continue
        declared.add(target)
        schema, value = str(target._schema), node.meta.get("val")
        if is_users_writer(target):  # the graph's call also gives what it writes
            returned = value[: len(target._schema.returns)]
            value = returned[0] if len(returned) == 1 else returned or None
        results = f"[{', '.join(map(_result, value))}]" if isinstance(value, tuple | list) else _result(value)
        yield ""
        yield f"if not hasattr(torch.ops.{target.namespace}, {target._opname!r}):"
        yield f"    torch.library.define({target.name()!r}, {schema[schema.index('(') :]!r})"
        yield f"    torch.library.register_fake({target.name()!r}, lambda *args, **kwargs: {results})"


def _result(value: Any) -> str:
    if not isinstance(value, torch.Tensor):
        return "None" if value is None else str(_size(value, _DATA_DEPENDENT))
    return f"torch.empty([{', '.join(str(_size(n, _DATA_DEPENDENT)) for n in value.shape)}], dtype={value.dtype})"
