"""Makes every convolution channels-last, and keeps activations that way from one to the next."""

from collections.abc import Sequence
from typing import Any

from torchlower.ir import Graph, Node, Trait, Value, ops
from torchlower.ir.composites import is_composite, quantization
from torchlower.passes.rewrite import Replacement, copy_node, rewrite
from torchlower.passes.simplify import simplify

_PER_AXIS_ATTRIBUTES = {
    "pad": ("low", "high", "interior"),
    "slice": ("starts", "shape", "steps"),
    "window": ("window", "strides", "dilations", "padding"),
}


def channels_last(graph: Graph, everywhere: bool = False) -> Graph:
    """With `everywhere`, a graph that has no convolution but has channels-last values is rewritten too."""
    if not any(node.op == "conv" or any(map(_is_channels_last, node.results * everywhere)) for node in graph.walk()):
        return graph
    return simplify(rewrite(graph, _sink_transposes))


def _to_channels_first(rank: int) -> tuple[int, ...]:
    return (0, rank - 1, *range(1, rank - 1))


def _is_channels_last(x: Value) -> bool:
    """Whether `x` is a view, in PyTorch's order, of a channels-last value."""
    node = x.produced_by("transpose")
    return node is not None and x.rank > 2 and node["permutation"] == _to_channels_first(x.rank)


def _stored(x: Value) -> Value:
    return x.node.operands[0] if x.node and _is_channels_last(x) else ops.move_axis(x, 1, -1)


def _viewed(x: Value) -> Value:
    return ops.move_axis(x, -1, 1)


def _reordered(items: Sequence[Any]) -> tuple[Any, ...]:
    return (items[0], *items[2:], items[1])


def _sink_transposes(node: Node, operands: list[Value]) -> Replacement:
    if node.op == "conv" and not node["channels_last"]:
        x, kernel = operands
        kernel = ops.transpose(kernel, [*range(2, kernel.rank), 1, 0])
        return _viewed(copy_node(node, [_stored(x), kernel], channels_last=True)[0])
    if not any(map(_is_channels_last, operands)):
        return None
    x = operands[0]
    place = _to_channels_first(x.rank)
    if node.has(Trait.POINTWISE):
        return _viewed(copy_node(node, list(map(_stored, operands)))[0])
    if is_composite(node, "quantize", "dequantize"):
        attributes, build = node["attributes"], getattr(quantization, node["name"])
        axis = None if attributes["axis"] is None else place[attributes["axis"]]
        return _viewed(build(_stored(x), *operands[1:], **{**attributes, "axis": axis}))
    if node.op in _PER_AXIS_ATTRIBUTES:
        changes = {name: _reordered(node[name]) for name in _PER_AXIS_ATTRIBUTES[node.op]}
        return _viewed(copy_node(node, [_stored(x), *operands[1:]], **changes)[0])
    if node.op == "concatenate":
        return _viewed(copy_node(node, list(map(_stored, operands)), axis=place[node["axis"]])[0])
    if node.op in ("reverse", "reduce"):
        (result,) = copy_node(node, [_stored(x)], axes=tuple(sorted(place[axis] for axis in node["axes"])))
        kept = [place[axis] for axis in range(x.rank) if node.op == "reverse" or axis not in node["axes"]]
        return ops.transpose(result, [sorted(kept).index(axis) for axis in kept])
    return None
