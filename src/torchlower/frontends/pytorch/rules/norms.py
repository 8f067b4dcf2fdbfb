"""Vector norms, distances between rows, and their gradients."""

import math
from typing import Any

from torchlower.frontends.pytorch.rules.arithmetic import sign
from torchlower.frontends.pytorch.rules.registry import aten, result_shape, rule
from torchlower.ir import DType, Size, Value, ops


def vector_norm(x: Value, order: float, axes: list[int] | None, keepdim: bool = False) -> Value:
    size = abs(x)
    if order == 0:
        return ops.reduce_sum(ops.convert(ops.ne(size, 0), size.dtype), axes, keepdim)
    if order == math.inf:
        return ops.maximum(ops.reduce_max(size, axes, keepdim), 0)
    if order == -math.inf:
        return ops.reduce_min(size, axes, keepdim)
    if ops.reduced_count(size, axes) == 1:  # the power might overflow
        return ops.reduce_sum(size, axes, keepdim)
    total = ops.reduce_sum(size**order, axes, keepdim)
    return ops.sqrt(total) if order == 2 else total ** (1 / order)


@rule(aten.linalg_vector_norm.default, widen=True)
def linalg_vector_norm(x: Value, order: float, dims: list[int] | None, keepdim: bool, *, dtype: DType | None) -> Value:
    return vector_norm(x if dtype is None else ops.convert(x, dtype.compute), order, dims or None, keepdim)


def _differences(a: Value, b: Value) -> Value:
    return a[..., :, None, :] - b[..., None, :, :]


def _distance_gradient(grad: Value, differences: Value, distances: Value, order: float) -> Value:
    """For the first operand's rows. The slope at a distance of zero is taken to be zero."""
    distances = distances[..., None]
    if order in (0, 1):
        slopes = sign(differences) * order
    elif order == math.inf:
        slopes = ops.where(ops.eq(abs(differences), distances), sign(differences), 0)
    else:
        slopes = sign(differences) * (abs(differences) / distances) ** (order - 1)
        slopes = ops.where(ops.eq(distances, 0) | ops.eq(differences, 0), 0, slopes)
    return ops.reduce_sum(slopes * grad[..., None], -2)


@rule(aten._cdist_forward.default, widen=True)
def cdist(a: Value, b: Value, order: float, _: Any) -> Value:
    return vector_norm(_differences(a, b), order, [-1])


@rule(aten._cdist_backward.default, widen=True)
def cdist_backward(grad: Value, a: Value, b: Value, order: float, distances: Value) -> Value:
    if 0 in grad.shape:
        return ops.full(result_shape(), 0, grad.dtype)
    return ops.reshape(_distance_gradient(grad, _differences(a, b), distances, order), result_shape())


def _pair_numbers(count: Size) -> tuple[Value, Value, Value]:
    """The row, the column, and the place that the pair has in the list of all pairs."""
    row, column = ops.iota((count, count), 0), ops.iota((count, count), 1)
    first, second = ops.minimum(row, column), ops.maximum(row, column)
    return row, column, first * count - ((first * (first + 3)) >> 1) + second - 1


@rule(aten._pdist_forward.default, widen=True)
def pdist(x: Value, order: float) -> Value:
    row, column, pair = _pair_numbers(x.shape[0])
    distances = vector_norm(_differences(x, x), order, [-1])
    return ops.scatter(ops.full(result_shape(), 0, x.dtype), [ops.where(row < column, pair, -1)], distances)


@rule(aten._pdist_backward.default, widen=True)
def pdist_backward(grad: Value, x: Value, order: float, distances: Value) -> Value:
    row, column, pair = _pair_numbers(x.shape[0])
    grad, distances = (ops.where(ops.ne(row, column), ops.gather(part, [pair]), 0) for part in (grad, distances))
    return _distance_gradient(grad, _differences(x, x), distances, order)


@rule(aten._weight_norm_interface_backward.default, widen=True)
def weight_norm_backward(grad: Value, direction: Value, length: Value, norms: Value, dim: int) -> list[Value]:
    others = [axis for axis in range(grad.rank) if axis != dim % grad.rank]
    along = ops.reduce_sum(grad * direction, others, keepdim=True)
    length, norms = ops.reshape(length, along.shape), ops.reshape(norms, along.shape)
    across = length / norms * (grad - direction * (along / (norms * norms)))
    return [across, ops.reshape(along / norms, result_shape(1))]
