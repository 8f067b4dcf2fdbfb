"""Products, convolutions and windows as Linalg's named operations: first their legal forms, then their text."""

from collections.abc import Sequence

from torchlower.ir import DType, Node, Size, TensorType, Value, ops, sizes
from torchlower.ir.builder import emit
from torchlower.ir.primitives import free_axes, identity_of
from torchlower.ir.types import integer_type
from torchlower.passes.rewrite import copy_node
from torchlower.targets.linalg.function import FunctionWriter, Tensor, affine_map
from torchlower.targets.linalg.movement import collapse, expand
from torchlower.targets.linalg.translations import translates
from torchlower.targets.writer import SSA, listed

_SPATIAL = {1: "w", 2: "hw", 3: "dhw"}
# By the loops that index the two operands and the result.
_NAMED_PRODUCTS: dict[tuple[tuple[int, ...], ...], str] = {
    ((0,), (0,), ()): "dot",
    ((0, 1), (1,), (0,)): "matvec",
    ((1,), (1, 0), (0,)): "vecmat",
    ((0, 2), (2, 1), (0, 1)): "matmul",
    ((0, 1, 3), (0, 3, 2), (0, 1, 2)): "batch_matmul",
}
# Two of them also take operands that are transposed, or that lack the batch.
_WITH_MAPS = {
    "matmul": ([[0, 2], [2, 0]], [[2, 1], [1, 2]]),
    "batch_matmul": ([[0, 1, 3], [0, 3, 1]], [[0, 3, 2], [0, 2, 3], [3, 2]]),
}
_CONV_WIDTH_MULTIPLE = 4  # IREE vectorizes a convolution only over whole tiles of its output's last axis


def _widened(x: Value, accumulator: DType) -> Value:
    """A named operation extends its operands itself, but only as signed numbers."""
    extends = (
        not x.dtype.is_unsigned and x.dtype.bits < accumulator.bits and not (x.dtype.is_float and x.dtype.bits < 16)
    )
    return x if extends else ops.convert(x, accumulator)


def _merged(x: Value, groups: Sequence[Sequence[int]]) -> Value:
    ordered = ops.transpose(x, [axis for axes in groups for axis in axes])
    return ops.reshape(ordered, [sizes.product(x.shape[axis] for axis in axes) for axes in groups])


def plain_product(node: Node, a: Value, b: Value) -> Value:
    """Any axes, since `linalg.contract` takes any indexing maps."""
    dtype = node["dtype"].compute
    if not node["contract"][0]:  # a contraction must sum over something
        return legal_product(node, a, b)
    (product,) = copy_node(node, [x if x.dtype.is_float else _widened(x, dtype) for x in (a, b)], dtype=dtype)
    return ops.convert(product, node["dtype"])


def legal_product(node: Node, a: Value, b: Value) -> Value:
    """At most one batch axis, which leads, and one free and one contracted axis, in the order in which they lie."""
    batched = sizes.product(a.shape[axis] for axis in node["batch"][0]) != 1
    dtype, matrices, contracted = node["dtype"].compute, [], []
    for x, batch, summed in zip((a, b), node["batch"], node["contract"], strict=True):
        free = free_axes(x.rank, batch, summed)
        sums_first = bool(free and summed) and summed[0] < free[0]
        groups = [summed, free] if sums_first else [free, summed]
        matrices.append(_merged(_widened(x, dtype), [batch, *groups] if batched else [[*batch, *groups[0]], groups[1]]))
        contracted.append([batched + (not sums_first)])
    shared = [0] * batched
    product = emit(
        "dot_general", *matrices, batch=(tuple(shared),) * 2, contract=tuple(map(tuple, contracted)), dtype=dtype
    )
    return ops.convert(ops.reshape(product, node.result.shape), node["dtype"])


def _zeros(w: FunctionWriter, type: TensorType) -> SSA:
    return w.fill(type, w.number(0, type.dtype))


@translates("dot_general")
def _product(w: FunctionWriter, node: Node, a: Tensor, b: Tensor) -> SSA:
    """The loops are the result's axes and then the summed ones, which is also their order in the named products."""
    rank, batch, summed = node.result.rank, len(node["batch"][0]), len(node["contract"][0])
    free, maps = iter(range(batch, rank)), []
    for x, shared, contracted in zip((a, b), node["batch"], node["contract"], strict=True):
        loops = dict(zip((*shared, *contracted), (*range(batch), *range(rank, rank + summed)), strict=True))
        maps.append([loops[axis] if axis in loops else next(free) for axis in range(x.type.rank)])
    maps.append(list(range(rank)))
    op = _NAMED_PRODUCTS.get(tuple(map(tuple, maps)))
    if op is None:
        name = next((name for name, forms in _WITH_MAPS.items() if maps[0] in forms[0] and maps[1] in forms[1]), None)
        name = name if name and (rank, summed) == (2 + (name == "batch_matmul"), 1) else "contract"
        op = f"{name} indexing_maps = [{listed(affine_map(rank + summed, each) for each in maps)}]"
    return w.named(f"linalg.{op}", [w.store(a), w.store(b)], _zeros(w, node.result.type))


def legal_convolution(node: Node, x: Value, kernel: Value, plain: bool = False) -> Value:
    """No padding and no input dilation. A grouped convolution has its channels first and two spatial axes."""
    dtype, last, groups = node["dtype"].compute, node["channels_last"], node["groups"]
    strides, dilations, padding = node["strides"], node["dilations"], list(node["padding"])
    x, kernel, rank = _widened(x, dtype), _widened(kernel, dtype), x.rank
    if last:
        x, kernel = ops.move_axis(x, -1, 1), ops.transpose(kernel, [-1, -2, *range(rank - 2)])
    width = node.result.shape[-2 if last else -1]
    slides = any(size != 1 for size in kernel.shape[2:])
    if not plain and groups == 1 and slides and isinstance(width, int) and width > _CONV_WIDTH_MULTIPLE:
        spare = -width % _CONV_WIDTH_MULTIPLE * strides[-1]  # only outputs that are cut off see these columns
        if (pad := x.produced_by("pad")) and padding[-1][1] == 0 and node["input_dilations"][-1] == 1:
            high = ops.replaced(pad["high"], -1, pad["high"][-1] + spare)  # IREE fails on a pad of a pad
            x, spare = emit("pad", *pad.operands, **{**pad.attrs, "high": high}), 0
        padding[-1] = (padding[-1][0], padding[-1][1] + spare)
    x = ops.pad_spatial(x, padding, node["input_dilations"], False)
    for axis, (stride, dilation) in enumerate(zip(strides, dilations, strict=True), 2):
        reach = (kernel.shape[axis] - 1) * dilation + 1
        if not plain and sizes.is_static(x.shape[axis], reach) and reach < x.shape[axis] < reach + stride:
            x = ops.narrow(x, axis, 0, reach)  # IREE fails on input that a single window leaves over
    result = ops.narrow(_convolve(x, kernel, strides, dilations, groups, dtype), -1, 0, width)
    return ops.convert(ops.move_axis(result, 1, -1) if last else result, node["dtype"])


def _convolve(
    x: Value, kernel: Value, strides: tuple[int, ...], dilations: tuple[int, ...], groups: int, dtype: DType
) -> Value:
    count = x.rank - 2
    if groups > 1 and count == 1:
        flat = _convolve(ops.unsqueeze(x, 2), ops.unsqueeze(kernel, 2), (1, *strides), (1, *dilations), groups, dtype)
        return ops.squeeze(flat, 2)
    if groups > 1 and count == 3:
        return _grouped_volume(x, kernel, strides, dilations, groups, dtype)
    attrs = {"padding": ((0, 0),) * count, "input_dilations": (1,) * count, "channels_last": False}
    return emit("conv", x, kernel, strides=strides, dilations=dilations, groups=groups, dtype=dtype, **attrs)


def _grouped_volume(
    x: Value, kernel: Value, strides: tuple[int, ...], dilations: tuple[int, ...], groups: int, dtype: DType
) -> Value:
    """Linalg has no grouped convolution in three dimensions, so the depth's windows become channels of a flat one."""
    (batch, channels, depth, *area), taps = x.shape, kernel.shape[2]
    planes = sizes.floor_div(depth - (taps - 1) * dilations[0] - 1, strides[0]) + 1
    places = ops.iota((planes, taps), 0) * strides[0] + ops.iota((planes, taps), 1) * dilations[0]
    stacked = ops.reshape(ops.move_axis(ops.take(x, 2, places), 2, 1), [batch * planes, channels * taps, *area])
    flat = _convolve(stacked, ops.flatten(kernel, 1, 2), strides[1:], dilations[1:], groups, dtype)
    return ops.move_axis(ops.unflatten(flat, 0, [batch, planes]), 1, 2)


def _sliding(op: str, strides: Sequence[int], dilations: Sequence[int]) -> str:
    vector = f"vector<{len(strides)}xi64>"
    return f"{op} {{dilations = dense<{list(dilations)}> : {vector}, strides = dense<{list(strides)}> : {vector}}}"


def _split_axis(type: TensorType, axis: int, count: int) -> tuple[list[list[int]], TensorType]:
    """The reassociation and the type with one axis split in two, of which the first has `count` elements."""
    shape: list[Size] = list(type.shape)
    shape[axis : axis + 1] = count, sizes.floor_div(shape[axis], count)
    groups = [[i] if i < axis else [i + 1] if i > axis else [i, i + 1] for i in range(type.rank)]
    return groups, TensorType(shape, type.dtype)


@translates("conv")
def _convolution(w: FunctionWriter, node: Node, x: Tensor, kernel: Tensor) -> SSA:
    result, groups, count = node.result.type, node["groups"], x.type.rank - 2
    image, taps = w.store(x), w.store(kernel)

    def slide(name: str, operands: Sequence[SSA], type: TensorType) -> SSA:
        return w.named(_sliding(f"linalg.{name}", node["strides"], node["dilations"]), operands, _zeros(w, type))

    if groups == 1:
        return slide(f"conv_{count}d_nc{_SPATIAL[count]}_fc{_SPATIAL[count]}", [image, taps], result)
    if kernel.type.shape[:2] == (groups, 1):
        planes = collapse(w, taps, [[0, 1], [2], [3]], TensorType((groups, *kernel.type.shape[2:]), kernel.type.dtype))
        return slide("depthwise_conv_2d_nchw_chw", [image, planes], result)
    operands = [
        expand(w, image, *_split_axis(x.type, 1, groups)),
        expand(w, taps, *_split_axis(kernel.type, 0, groups)),
    ]
    reassociation, grouped = _split_axis(result, 1, groups)
    return collapse(w, slide("conv_2d_ngchw_gfchw", operands, grouped), reassociation, result)


def legal_window(node: Node, x: Value) -> Value:
    """Signed, with no padding, and over the last two of four axes, or over all but the first and the last."""
    combiner, dtype = node["combiner"], x.dtype
    low, high = zip(*node["padding"], strict=True)
    x = ops.pad(x, low, high, identity_of(combiner, dtype))
    flip = 1 << (dtype.bits - 1) if dtype.is_unsigned and combiner != "add" else 0  # keeps the order
    if dtype.is_unsigned:
        x = ops.bitcast(x ^ flip, integer_type(dtype.bits))
    steps = list(zip(node["window"], node["strides"], node["dilations"], strict=True))
    moving = [axis for axis, (size, stride, _) in enumerate(steps) if (size, stride) != (1, 1)]
    while moving:  # each combiner is separable, so a few axes can be taken at a time
        first, last = moving[0], max(axis for axis in moving if axis < moving[0] + len(_SPATIAL))
        x = _pool(x, combiner, first, steps[first : last + 1])
        moving = [axis for axis in moving if axis > last]
    return ops.bitcast(x, dtype) ^ flip if dtype.is_unsigned else x


def _pool(x: Value, combiner: str, first: int, steps: Sequence[tuple[int, int, int]]) -> Value:
    end, still = first + len(steps), [(1, 1, 1)]
    before, inside, after = x.shape[:first], x.shape[first:end], x.shape[end:]
    if len(steps) == 2 and not after and combiner != "min":
        shape, axes, start = [sizes.product(before[:-1]), sizes.product(before[-1:]), *inside], [*still * 2, *steps], 2
    else:
        shape, axes, start = [sizes.product(before), *inside, sizes.product(after)], [*still, *steps, *still], 1
    window, strides, dilations = zip(*axes, strict=True)
    attrs = {"window": window, "strides": strides, "dilations": dilations, "padding": ((0, 0),) * len(axes)}
    pooled = emit("window", ops.reshape(x, shape), combiner=combiner, **attrs)
    return ops.reshape(pooled, [*before, *pooled.shape[start : start + len(steps)], *after])


@translates("window")
def _window(w: FunctionWriter, node: Node, x: Tensor) -> SSA:
    dtype, combiner = x.type.dtype, node["combiner"]
    channels_first = (node["window"][-1], node["strides"][-1]) != (1, 1)
    moving = slice(2, None) if channels_first else slice(1, -1)
    layout = "nchw" if channels_first else f"n{_SPATIAL[x.type.rank - 2]}c"
    op = f"linalg.pooling_{layout}_{'sum' if combiner == 'add' else combiner}"
    operands = [w.store(x), w.empty(TensorType(node["window"][moving], dtype))]
    initial = w.fill(node.result.type, w.number(identity_of(combiner, dtype), dtype))
    return w.named(_sliding(op, node["strides"][moving], node["dilations"][moving]), operands, initial)
