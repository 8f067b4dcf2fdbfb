"""`flex_attention` in ATen's operators, since the dialect has no operation that takes the user's functions."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._higher_order_ops.flat_apply import flat_apply
from torch.utils import _pytree as pytree

from torchlower.errors import LoweringError, Problem
from torchlower.frontends.pytorch.capture.graphs import copy_node, outputs, placeholders, subgraph, walk
from torchlower.frontends.pytorch.capture.locations import locate
from torchlower.frontends.pytorch.capture.program import Program
from torchlower.frontends.pytorch.capture.recorder import Recorder, shape_env_of

_FLEX_ATTENTION = torch.ops.higher_order.flex_attention


def _index(_: Any, layout: Any, *leaves: Any) -> Tensor:
    (_, x, indices), _ = pytree.tree_unflatten(leaves, layout)
    return torch.ops.aten.index(x, indices)


def _at_every_position(graph: fx.Graph, tensors: Sequence[Any], takes_score: bool) -> Callable[..., Tensor]:
    def at_one(*arguments: Any) -> Tensor:
        values = dict(zip(placeholders(graph), (*arguments, *tensors), strict=True))
        for node in graph.nodes:
            if node.op == "get_attr":
                values[node] = node.meta["attribute"]
            elif node.op == "call_function":
                args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
                values[node] = (_index if node.target is flat_apply else node.target)(*args, **kwargs)
        return values[outputs(graph)[0]]

    function = at_one
    for axis in reversed(range(4)):
        function = torch.vmap(function, (0,) * takes_score + tuple(0 if i == axis else None for i in range(4)))
    return function


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    score_function: fx.Graph,
    block_mask: Sequence[Any],
    scale: float,
    _: Any,
    score_tensors: Sequence[Any] = (),
    mask_tensors: Sequence[Any] = (),
) -> list[Tensor]:
    """The output, and the logarithms to base 2 of the softmax's denominator and of its largest term."""
    dtype, groups = torch.promote_types(q.dtype, torch.float32), q.shape[1] // k.shape[1]
    k, v = (x.to(dtype)[:, :, None].expand(-1, -1, groups, -1, -1).flatten(1, 2) for x in (k, v))
    scores = q.to(dtype) @ k.mT * scale
    positions = [torch.arange(size, dtype=torch.int32, device=q.device) for size in scores.shape]
    visible = _at_every_position(block_mask[-1], mask_tensors, False)(*positions)
    changed = _at_every_position(score_function, score_tensors, True)(scores, *positions)
    scores = torch.where(visible, changed.to(dtype), -math.inf)
    largest = scores.amax(-1)
    weights = (scores - torch.where(largest == -math.inf, 0, largest)[..., None]).exp()
    total = weights.sum(-1)
    output = weights @ v / torch.where(total == 0, 1, total)[..., None]
    return [output.to(q.dtype), (largest + total.log()) / math.log(2), largest / math.log(2)]


def _expanded(source: fx.Graph) -> fx.Graph:
    graph = fx.Graph()
    values: dict[fx.Node, Any] = {}
    for node in source.nodes:
        if node.target is not _FLEX_ATTENTION:
            values[node] = copy_node(graph, node, values.__getitem__)
            if node.op == "get_attr" and (inner := subgraph(node)):
                values[node].meta["attribute"] = _expanded(inner)
            continue
        recorder = Recorder(graph, shape_env_of(source))
        try:
            with recorder.recording(locate(node)):
                operands = {each: subgraph(each) or recorder.fake(values[each]) for each in node.all_input_nodes}
                values[node] = recorder.current(_attend(*fx.map_arg(node.args, operands.__getitem__)))
            if recorder.fixed_sizes():
                raise ValueError("PyTorch fixes a dynamic size to do so")
        except Exception as error:
            raise LoweringError(
                [Problem(f"cannot be written in ATen's operators: {error}", locate(node))], "torch"
            ) from error
        first = next(iter(graph.nodes))
        first.meta["guards"] = [*first.meta.get("guards", ()), *recorder.new_guards()]
    for node in graph.find_nodes(op="get_attr"):
        if not node.users:
            graph.erase_node(node)
    return graph


def without_flex_attention(program: Program) -> Program:
    if all(node.target is not _FLEX_ATTENTION for node in walk(program.graph)):
        return program
    return dataclasses.replace(program, graph=_expanded(program.graph))
