"""The passes that bring a graph to the forms that the kernels take."""

import functools
import math
from collections.abc import Mapping

from torchlower.engines.native.algebra.formulas import RANDOM_WORD, sizes_of
from torchlower.engines.native.algebra.index import as_index, product
from torchlower.engines.native.integers import contraction_of_bytes, sums_of_weights
from torchlower.engines.native.planning.context import has_template
from torchlower.engines.native.planning.layouts import Layouts
from torchlower.engines.native.planning.scheduling import effects_first, updates_early
from torchlower.engines.native.processor import Processor, host
from torchlower.engines.native.quantized import pack_rounded_weights, pack_widened_weights
from torchlower.ir import DType, Graph, Node, TensorType, Trait, Value, ops
from torchlower.ir.builder import building, emit
from torchlower.ir.composites import COMPOSITES, is_composite
from torchlower.ir.primitives import free_axes
from torchlower.passes import convolution
from torchlower.passes.fold_affine import fold_affine
from torchlower.passes.inline import inline_composites
from torchlower.passes.pipeline import Pass, Pipeline
from torchlower.passes.positions import positions_by_reductions
from torchlower.passes.quantized import integer_contractions
from torchlower.passes.rewrite import Replacement, copy_node, inline, rewrite
from torchlower.passes.simplify import simplify
from torchlower.passes.split_complex import split_complex

_FOLD_LIMIT = 2**62  # everything is folded, but a limit keeps quantized weights in their bytes
_THIN = 16  # channels; with fewer, one tap is too short a sum for a register tile
_FEW_COLUMNS = 4
_FEW_TASKS, _LONG_REDUCTION, _SHORT_RUN, _PARTS = 16, 1 << 16, 64, 64


def pipeline(updates: Mapping[int, int] | None = None, processor: Processor | None = None) -> Pipeline:
    """`updates` maps an argument that is state to the result that replaces it."""
    fold, processor = Pass.of(simplify, fold_limit=_FOLD_LIMIT), processor or host()
    of_bytes = functools.partial(contraction_of_bytes, processor=processor)
    return [
        Pass.of(pack_rounded_weights, processor=processor),
        Pass.of(integer_contractions, only_bytes=True),
        Pass.of(inline_composites, take_whole=lambda node: has_template(node) or node["name"] == "random_bits"),
        split_complex,
        fold,
        fold_affine,
        pack_widened_weights,
        Pass.of_rules("channels_last", _channels_last, _extreme_then_position, _random_words),
        Pass.of_rules("transposed_as_phases", convolution.transposed_as_phases),
        Pass.of_rules("plain_convolutions", _explicit_padding, _pointwise_as_dot),
        Pass.of_rules("narrow_products", _narrow_product, _few_rows_of_a_table, of_bytes, sums_of_weights),
        fold,
        split_reductions,
        effects_first,
        Pass.of(updates_early, updates=updates or {}),
    ]


def _random_words(node: Node, operands: list[Value]) -> Replacement:
    """Each of the two results becomes one node with a formula, so that it costs a kernel little to draw it again."""
    if not is_composite(node, "random_bits"):
        return None

    def expansion(key: Value, word: int) -> Value:
        return COMPOSITES["random_bits"](key, **node["attributes"])[word]

    draw = node["attributes"]["draw"]
    return [
        ops.composite(RANDOM_WORD, functools.partial(expansion, word=i), operands, draw=draw, word=i) for i in (0, 1)
    ]


def _channels_last(node: Node, operands: list[Value]) -> Replacement:
    """The transposes are views, and cost nothing between one convolution and the next."""
    if node.op != "conv" or node["channels_last"]:
        return None
    x, kernel = ops.move_axis(operands[0], 1, -1), ops.transpose(operands[1], [*range(2, operands[1].rank), 1, 0])
    return ops.move_axis(copy_node(node, [x, kernel], channels_last=True)[0], -1, 1)


def _extreme_then_position(node: Node, operands: list[Value]) -> Replacement:
    is_search = node.has(Trait.POSITIONS)
    return positions_by_reductions(node, [ops.convert(x, x.dtype.compute) for x in operands]) if is_search else None


def _explicit_padding(node: Node, operands: list[Value]) -> Replacement:
    """For an input that is spread out, and for one so thin that a row of taps had better lie side by side."""
    if node.op != "conv":
        return None
    x, kernel = operands
    is_thin = node["groups"] == 1 and as_index(x.shape[-1]).high < _THIN and any(map(any, node["padding"]))
    if not is_thin and set(node["input_dilations"]) == {1}:
        return None
    padded, count = ops.pad_spatial(x, node["padding"], node["input_dilations"], channels_last=True), x.rank - 2
    (y,) = copy_node(node, [padded, kernel], padding=((0, 0),) * count, input_dilations=(1,) * count)
    return ops.assume_shape(y, node.result.shape)


def _pointwise_as_dot(node: Node, operands: list[Value]) -> Replacement:
    return None if node.op != "conv" or any(map(any, node["padding"])) else convolution.pointwise_as_dot(node, operands)


def _narrow_product(node: Node, operands: list[Value]) -> Replacement:
    """A tile's vectors run along the right operand's columns, so a product with few is a reduction, or is turned."""
    if node.op != "dot_general":
        return None
    (a, b), batch, summed, dtype = operands, node["batch"], node["contract"], node["dtype"]
    rows, columns = (free_axes(x.rank, batch[side], summed[side]) for side, x in enumerate(operands))
    height, width, depth = (
        math.prod(sizes_of(x)[axis].high for axis in axes) for x, axes in ((a, rows), (b, columns), (a, summed[0]))
    )
    lead, rank = len(batch[0]), node.result.rank
    if width >= _FEW_COLUMNS and depth > 1:
        if b.produced_by("constant") or not a.produced_by("constant") or height < _THIN:
            return None
        turned = emit("dot_general", b, a, batch=batch[::-1], contract=summed[::-1], dtype=dtype)
        return ops.transpose(
            turned, [*range(lead), *range(lead + len(columns), rank), *range(lead, lead + len(columns))]
        )
    shape, inner = (*node.result.shape, *(a.shape[axis] for axis in summed[0])), range(rank, rank + len(summed[0]))
    factors = [
        ops.broadcast_in(
            ops.transpose(ops.convert(x, dtype.compute), [*batch[side], *free, *summed[side]]),
            shape,
            [*range(lead), *range(first, first + len(free)), *inner],
        )
        for side, (x, free, first) in enumerate([(a, rows, lead), (b, columns, lead + len(rows))])
    ]
    return ops.convert(ops.reduce(factors[0] * factors[1], "add", inner), dtype)


def _few_rows_of_a_table(node: Node, operands: list[Value]) -> Replacement:
    """The gradient of an embedding is mostly zeros. Only the rows that were hit are stored, and users look them up."""
    if node.op != "scatter" or node["combiner"] != "add" or len(operands) != 3 or ops.splat_of(operands[0]) != 0:
        return None
    table, updates, indices = operands
    (rows, *row), count = table.shape, indices.numel
    is_sparse = as_index(count).low > 0 and as_index(rows).estimate >= 2 * as_index(count).estimate
    if not is_sparse or as_index(table.numel).estimate < _LONG_REDUCTION or product(row).estimate < _THIN:
        return None
    indices, none = ops.convert(ops.reshape(indices, [count]), DType.I64), ops.convert(count, DType.I64)
    slots = ops.scatter(ops.broadcast_to(none, [rows]), [indices], ops.arange(count, DType.I64), "min")
    own = ops.where((indices >= 0) & (indices < rows), ops.gather(slots, [indices]), -1)
    zeros = ops.full((count + 1, *row), ops.splat_of(table), table.dtype)  # the last is for all rows that were not hit
    return ops.gather(ops.scatter(zeros, [own], ops.reshape(updates, (count, *row)), "add"), [slots])


def split_reductions(graph: Graph) -> Graph:
    """Makes two of a reduction that would leave threads without work, or the lanes of its vectors."""
    layouts, own = Layouts(graph), set(graph.nodes)

    def rule(node: Node, operands: list[Value]) -> Replacement:
        if node.op != "reduce" or node not in own:
            return None
        (x,), combiner, lengths = operands, node["combiner"], [size.estimate for size in sizes_of(operands[0])]
        order = [axis for axis in layouts[node.operands[0]] if x.shape[axis] != 1]
        reduced = [axis for axis in order if axis in node["axes"]]
        kept = max((at for at, axis in enumerate(order) if axis not in reduced), default=-1)
        outer, run = (
            [axis for axis in order[: kept + 1] if axis in reduced],
            math.prod(lengths[axis] for axis in order[kept + 1 :]),
        )
        tasks = as_index(node.result.numel).estimate // (1 if run > 1 else _SHORT_RUN)
        if outer and 1 < run < _SHORT_RUN:
            first = outer[-1:]
        elif not reduced or tasks >= _FEW_TASKS or math.prod(lengths) < _LONG_REDUCTION:
            return None
        elif len(reduced) > 1 and lengths[reduced[0]] >= _FEW_TASKS // 2:
            first = reduced[1:]
        else:
            return _in_parts(x, combiner, node["axes"], max(reduced, key=lengths.__getitem__))
        return ops.reduce(ops.reduce(x, combiner, first, keepdim=True), combiner, node["axes"])

    return rewrite(graph, rule) if any(node.op == "reduce" for node in graph.nodes) else graph


def _in_parts(x: Value, combiner: str, axes: tuple[int, ...], axis: int) -> Value | None:
    size = x.shape[axis]
    if not isinstance(size, int) or size < 4 * _PARTS:
        return None
    count = min(_PARTS, size // _SHORT_RUN)
    whole = size - size % count
    parts = ops.unflatten(ops.narrow(x, axis, 0, whole), axis, (count, whole // count))
    partial = ops.reduce(parts, combiner, [each + (each >= axis) for each in axes], keepdim=True)
    total = ops.reduce(ops.squeeze(partial, axis + 1), combiner, axes)
    return (
        total
        if whole == size
        else ops.combine(combiner, total, ops.reduce(ops.narrow(x, axis, whole, size - whole), combiner, axes))
    )


def complex_as_pairs(graph: Graph) -> Graph:
    """A complex argument or result becomes a real one with a last axis of 2, which is the same memory."""
    if not any(value.dtype.is_complex for value in (*graph.arguments, *graph.results)):
        return graph

    def opened(type: TensorType) -> Value:
        if not type.dtype.is_complex:
            return builder.argument(type)
        pairs = builder.argument(TensorType((*type.shape, 2), type.dtype.real))
        return ops.make_complex(pairs[..., 0], pairs[..., 1])

    with building() as builder:
        builder.graph.size_arguments = dict(graph.size_arguments)
        results = inline(graph, [opened(argument.type) for argument in graph.arguments])
        builder.finish(ops.stack([ops.real(x), ops.imag(x)], x.rank) if x.dtype.is_complex else x for x in results)
    return simplify(builder.graph)
