"""Runs a TorchScript graph within a trace. A branch or loop that depends on data becomes `cond` or `while_loop`."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch._higher_order_ops
from torch.fx.experimental import proxy_tensor
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils import _pytree as pytree

from torchlower.errors import UnsupportedError
from torchlower.frontends.pytorch.capture.recorder import SYMBOLIC, untraced
from torchlower.frontends.pytorch.capture.torchscript import operators

Values = dict[int, Any]  # by the number of each of the graph's values

_SOURCE = re.compile(r'(?:File "(.+)", line (\d+)|^(.+)\((\d+)\): )')


def run_graph(graph: torch.Graph, arguments: Sequence[Any]) -> Any:
    (result,) = _run_block(graph, arguments, {})
    return pytree.tree_map(operators.plain, result)


def _run_block(block: Any, arguments: Sequence[Any], values: Values) -> list[Any]:
    values.update(zip((value.unique() for value in block.inputs()), arguments, strict=True))
    traced = proxy_tensor.get_proxy_mode()
    for node in block.nodes():
        last = traced and next(reversed(traced.tracer.graph.nodes), None)
        results = _run_node(node, [values[value.unique()] for value in node.inputs()], values)
        values.update(zip((value.unique() for value in node.outputs()), results, strict=False))
        for added in reversed(traced.tracer.graph.nodes) if traced else ():
            if added is last:
                break
            if added.op == "call_function" and (found := _SOURCE.search(node.sourceRange())):
                added.stack_trace = 'File "{}", line {}, in forward'.format(*filter(None, found.groups()))
    return [values[value.unique()] for value in block.outputs()]


def _constant(node: torch.Node) -> Any:
    with untraced():
        value = node.output().toIValue()
        is_size = isinstance(value, torch.Tensor) and value.ndim == 0 and value.dtype is torch.int64
        return operators.SizeTensor(int(value)) if is_size else value


def _run_node(node: torch.Node, args: list[Any], values: Values) -> Sequence[Any]:
    match node.kind().removeprefix("prim::"):
        case "Constant":
            return [_constant(node)]
        case "GetAttr":
            key = node.output().unique()
            return [values[key] if -key in values else getattr(args[0], node.s("name"))]
        case "SetAttr":
            setattr(args[0], node.s("name"), operators.plain(args[1]))
            return []
        case "ListConstruct":
            return [args]
        case "TupleConstruct":
            return [tuple(args)]
        case "DictConstruct":
            return [dict(zip(args[::2], args[1::2], strict=True))]
        case "ListUnpack" | "TupleUnpack":
            return args[0]
        case "TupleIndex":
            return [args[0][args[1]]]
        case "ConstantChunk":
            return args[0].chunk(node.i("chunks"), node.i("dim"))
        case "Uninitialized" | "Print" | "aten::warn":
            return [None]
        case "RaiseException":
            raise UnsupportedError(f"the TorchScript program raises: {args[0]}")
        case "If":
            return _branch(node, args[0], values)
        case "Loop":
            return _loop(node, args, values)
    result = operators.call(node, args)
    return result if node.outputsSize() > 1 else [result]


def _depends_on_data(number: Any) -> bool:
    return isinstance(number, SYMBOLIC) and bool(free_unbacked_symbols(number))


def _nested_nodes(node: torch.Node) -> Iterator[torch.Node]:
    for block in node.blocks():
        for inner in (*block.nodes(), block.returnNode()):
            yield inner
            yield from _nested_nodes(inner)


def _captured(node: torch.Node, values: Values) -> tuple[tuple[Any, ...], Callable[[Sequence[Any]], Values]]:
    """The tensors and sizes that a node's blocks read from outside, and the values with others in place of those."""
    inner = list(_nested_nodes(node))
    own = {value.unique() for each in inner for value in each.outputs()}
    own |= {value.unique() for each in (node, *inner) for block in each.blocks() for value in block.inputs()}
    outer = {
        value.unique(): values[value.unique()] for each in inner for value in each.inputs() if value.unique() not in own
    }
    for each in inner:
        if each.kind() in ("prim::SetAttr", "aten::append", "aten::_set_item"):
            raise UnsupportedError("a branch or loop that depends on data may not change an attribute or a container")
        if each.kind() == "prim::GetAttr":  # read beforehand, which the negated number marks
            key = each.output().unique()
            outer[key], outer[-key] = getattr(outer[each.input().unique()], each.s("name")), None
    leaves, layout = pytree.tree_flatten(outer)
    traced = {id(leaf): leaf for leaf in leaves if isinstance(leaf, torch.Tensor | torch.SymInt)}

    def rebuilt(operands: Sequence[Any]) -> Values:
        given = dict(zip(traced, operands, strict=True))
        return pytree.tree_unflatten([given.get(id(leaf), leaf) for leaf in leaves], layout)

    return tuple(traced.values()), rebuilt


def _as_tensor(value: Any) -> torch.Tensor:
    value = operators.plain(value)
    if isinstance(value, torch.Tensor):
        return value.clone(memory_format=torch.contiguous_format)
    for kinds, dtype in (
        (bool | torch.SymBool, torch.bool),
        (int | torch.SymInt, torch.int64),
        (float | torch.SymFloat, torch.float64),
    ):
        if isinstance(value, kinds):
            return torch.scalar_tensor(value, dtype=dtype)
    raise UnsupportedError("a branch or loop that depends on data may give only tensors and numbers")


def _as_typed(tensors: Sequence[torch.Tensor], values: Any) -> list[Any]:
    pairs = zip(tensors, values, strict=True)
    return [x if isinstance(value.type(), torch.TensorType) else x.item() for x, value in pairs]


def _branch(node: torch.Node, condition: Any, values: Values) -> Sequence[Any]:
    blocks = list(node.blocks())
    if not _depends_on_data(condition):
        return _run_block(blocks[0 if condition else 1], (), values)
    for block, other, holds in zip(blocks, reversed(blocks), (False, True), strict=True):
        if block.findNode("prim::RaiseException", False) is not None:
            torch._assert_async(_as_tensor(condition) == holds, "the TorchScript program raises an exception")
            return _run_block(other, (), values)
    operands, rebuilt = _captured(node, values)
    branches = [
        lambda *given, block=block: tuple(map(_as_tensor, _run_block(block, (), rebuilt(given)))) for block in blocks
    ]
    return _as_typed(torch.ops.higher_order.cond(_as_tensor(condition), *branches, operands), node.outputs())


def _loop(node: torch.Node, args: Sequence[Any], values: Values) -> Sequence[Any]:
    (body,), (limit, goes_on, *carried) = node.blocks(), args
    count = 0
    while not (_depends_on_data(goes_on) or _depends_on_data(limit)):
        if not (goes_on and count < limit):
            return carried
        goes_on, *carried = _run_block(body, [count, *carried], values)
        count += 1
    operands, rebuilt = _captured(node, values)

    def condition(limit: torch.Tensor, goes_on: torch.Tensor, count: torch.Tensor, *_: Any) -> torch.Tensor:
        return goes_on & (count < limit)

    def step(limit: torch.Tensor, _: torch.Tensor, count: torch.Tensor, *rest: Any) -> tuple[torch.Tensor, ...]:
        given = _as_typed([count, *rest[: len(carried)]], body.inputs())
        goes_on, *results = _run_block(body, given, rebuilt(rest[len(carried) :]))
        return tuple(map(_as_tensor, (limit, goes_on, count + 1, *results)))

    initial = tuple(map(_as_tensor, (limit, goes_on, count, *carried)))
    return _as_typed(torch.ops.higher_order.while_loop(condition, step, initial, operands)[3:], node.outputs())
