"""`as_strided`, whose meaning depends on how eager PyTorch would have laid its input out in memory."""

import operator
from collections.abc import Sequence

from torch import fx
from torch._ops import OpOverload

from torchlower.errors import UnsupportedError
from torchlower.frontends.pytorch.rules.registry import aten, current_call, prims, rule
from torchlower.ir import DType, Size, Value, ops, sizes


def _addresses(shape: Sequence[Size], strides: Sequence[Size], offset: Size) -> Value:
    total = ops.full(shape, offset, DType.I64)
    for axis, stride in enumerate(strides):
        total = total + ops.iota(shape, axis) * stride
    return total


def _span(shape: Sequence[Size], strides: Sequence[Size], offset: Size) -> Size:
    return sizes.normalize(offset + 1 + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True)))


def _layout(node: fx.Node) -> tuple[list[Size], Size]:
    example, size = node.meta["val"], current_call().size
    return [size(stride) for stride in example.stride()], size(example.storage_offset())


def _base(node: fx.Node) -> fx.Node:
    """The tensor that owns the memory that `node` views."""
    source = node.args[0] if node.target is operator.getitem else node
    if not (isinstance(source.target, OpOverload) and source.target.is_view):
        return node
    before, after = source.args[0].meta["val"], node.meta["val"]
    if before.dtype != after.dtype:
        return node
    copied = source.target._can_decompose() and after.untyped_storage()._cdata != before.untyped_storage()._cdata
    return node if copied else _base(source.args[0])


def _is_row_major(shape: Sequence[Size], strides: Sequence[Size]) -> bool:
    return all(n == 1 or strides[axis] == sizes.product(shape[axis + 1 :]) for axis, n in enumerate(shape))


def _memory(x: Value, strides: Sequence[Size], offset: Size) -> Value:
    if offset == 0 and _is_row_major(x.shape, strides):
        return ops.flatten(x)
    empty = ops.full((sizes.maximum(_span(x.shape, strides, offset), 0),), 0, x.dtype)
    return ops.scatter(empty, [_addresses(x.shape, strides, offset)], x)


def _check_inside(memory: Value, start: Size, shape: Sequence[Size], strides: Sequence[Size], offset: Size) -> None:
    if 0 not in shape:
        if sizes.at_most(start, offset) is False:
            raise UnsupportedError("it reaches memory before the tensor that the program was given")
        ops.require(_span(shape, strides, offset), "<=", memory.shape[0], "the view must stay inside its tensor")


def _view(memory: Value, shape: Sequence[Size], strides: Sequence[Size], offset: Size) -> Value:
    if _is_row_major(shape, strides):
        return ops.reshape(ops.narrow(memory, 0, offset, sizes.product(shape)), shape)
    return ops.gather(memory, [_addresses(shape, strides, offset)])


@rule(aten.as_strided, aten.as_strided_copy, prims.as_strided)
def as_strided(_: Value, shape: list[Size], strides: list[Size], offset: Size | None) -> Value:
    call = current_call()
    viewed = call.node.args[0]
    base = _base(viewed)
    offset = _layout(viewed)[1] if offset is None else offset
    memory = _memory(call.value_of(base), *_layout(base))
    _check_inside(memory, _layout(base)[1], shape, strides, offset)
    return _view(memory, shape, strides, offset)


@rule(aten.as_strided_scatter, prims.as_strided_scatter)
def as_strided_scatter(x: Value, part: Value, shape: list[Size], strides: list[Size], offset: Size | None) -> Value:
    own_strides, own_offset = _layout(current_call().node.args[0])
    addresses = _addresses(shape, strides, own_offset if offset is None else offset)
    memory = ops.scatter(_memory(x, own_strides, own_offset), [addresses], part)
    if own_offset == 0 and _is_row_major(x.shape, own_strides):
        return ops.reshape(memory, x.shape)
    return ops.gather(memory, [_addresses(x.shape, own_strides, own_offset)])


@rule(aten.resize.default)
def resize(x: Value, shape: list[Size]) -> Value:
    """The leading elements in memory. New ones, which eager leaves uninitialized, are zero."""
    result, size = current_call().node.meta["val"], current_call().size
    strides, offset = _layout(current_call().node.args[0])
    if offset != 0 or not _is_row_major(x.shape, strides):
        raise UnsupportedError("only a contiguous tensor can be resized")
    memory = ops.pad_axis(ops.flatten(x), 0, 0, sizes.product(shape) - x.numel)
    return _view(memory, shape, [size(stride) for stride in result.stride()], 0)
