"""Attention whose scores and mask are changed by the user's functions of one score and its position."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._higher_order_ops.flat_apply import flat_apply
from torch.utils import _pytree as pytree

from torchlower.errors import UnsupportedError
from torchlower.frontends.pytorch.rules.indexing import index
from torchlower.frontends.pytorch.rules.registry import result_dtype, rule
from torchlower.ir import DType, Node, Shape, TensorType, Value, ops
from torchlower.ir.builder import trace_regions
from torchlower.ir.composites.attention import repeat_heads
from torchlower.ir.primitives import POINTWISE
from torchlower.passes.rewrite import Replacement, copy_node, inline


def _for_each(function: Callable[..., Sequence[Value]], operands: Sequence[Value], shape: Shape) -> Value:
    """Applies a function of rank-0 values to each element of operands that have `shape`."""
    (graph,), captured = trace_regions([function], [TensorType((), x.dtype) for x in operands])

    def at_every_position(node: Node, inputs: list[Value]) -> Replacement:
        varies = [new.rank != old.rank for new, old in zip(inputs, node.operands, strict=True)]
        if not any(varies):
            return copy_node(node, inputs)
        if node.op in POINTWISE:
            return copy_node(node, [ops.broadcast_to(x, shape + node.result.shape) for x in inputs])
        if node.op == "reshape":
            return ops.reshape(inputs[0], shape + node.result.shape)
        if node.op == "broadcast":
            axes = [*range(len(shape)), *(len(shape) + axis for axis in node["axes"])]
            return ops.broadcast_in(inputs[0], shape + node.result.shape, axes)
        if node.op == "gather" and not varies[0]:
            return ops.gather(inputs[0], inputs[1:])
        if node.op == "gather":
            places = [ops.iota(shape + node.operands[1].shape, axis) for axis in range(len(shape))]
            return ops.gather(inputs[0], [*places, *inputs[1:]])
        raise UnsupportedError("a score or mask function may only compute with numbers and index tensors")

    return ops.broadcast_to(inline(graph, [*operands, *captured], at_every_position, "aten")[0], shape)


@rule(flat_apply)
def index_in_function(_: Any, layout: Any, *leaves: Any) -> Value:
    """Export records the indexing in a score or mask function as a call of an autograd function, by its name."""
    (name, *arguments), _ = pytree.tree_unflatten(leaves, layout)
    if not (isinstance(name, str) and name.endswith(".ModIndex")):
        raise UnsupportedError("it calls Python code that export did not trace")
    return index(*arguments)


@rule(torch.ops.higher_order.flex_attention)
def flex_attention(
    q: Value,
    k: Value,
    v: Value,
    score_function: Callable[..., Sequence[Value]],
    block_mask: Sequence[Any],
    scale: float,
    _: Any,
    score_tensors: Sequence[Any] = (),
    mask_tensors: Sequence[Any] = (),
) -> tuple[Value, Value, Value]:
    """Like eager, this evaluates the mask's function everywhere, and ignores its blocks. Logarithms are to base 2."""
    scores = (q @ ops.swap_axes(repeat_heads(k, q), -1, -2)) * scale
    shape = scores.shape
    positions = [ops.iota(shape, axis, DType.I32) for axis in range(4)]
    visible = _for_each(lambda *place: block_mask[-1](*place, *mask_tensors), positions, shape)
    changed = _for_each(lambda *given: score_function(*given, *score_tensors), [scores, *positions], shape)
    scores = ops.where(visible, ops.convert(changed, scores.dtype), -math.inf)
    largest = ops.reduce_max(scores, -1)
    weights = ops.exp(scores - ops.where(ops.eq(largest, -math.inf), 0, largest)[..., None])
    total = ops.reduce_sum(weights, -1)
    output = (weights @ repeat_heads(v, q)) / ops.where(ops.eq(total, 0), 1, total)[..., None]
    return ops.convert(output, result_dtype()), (largest + ops.log(total)) / math.log(2), largest / math.log(2)
