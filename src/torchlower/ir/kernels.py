"""The meaning of each primitive without regions or symbols, in NumPy."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from torchlower.ir.primitives import free_axes, identity_of, window_count
from torchlower.ir.types import DType

Array = np.ndarray
Ints = Sequence[int]

_COMBINERS: dict[str, np.ufunc] = {
    "add": np.add,
    "mul": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
}

KERNELS: dict[str, Callable[..., Any]] = {
    **_COMBINERS,
    **{name: getattr(np, name) for name in ("exp", "expm1", "log", "log1p", "sqrt", "sin", "cos", "tanh")},
    **{name: getattr(np, name) for name in ("floor", "ceil", "abs", "real", "imag")},
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "erf": np.vectorize(math.erf, otypes=[np.float64]),
    "round": np.rint,
    "neg": np.negative,
    "not": np.invert,
    "sub": np.subtract,
    "div": lambda a, b: (a - np.fmod(a, b)) // b if a.dtype.kind in "iu" else a / b,
    "rem": np.fmod,
    "pow": np.power,
    "atan2": np.arctan2,
    "xor": np.bitwise_xor,
    "shift_left": np.left_shift,
    "shift_right": np.right_shift,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "select": np.where,
    "convert": lambda x, dtype: x.astype(dtype.numpy),
    "bitcast": lambda x, dtype: x.view(dtype.numpy),
    "constant": lambda value: value,
    "iota": lambda size, dtype: np.arange(size, dtype=dtype.numpy),
    "size_value": lambda size: size,
    "reshape": lambda x, shape: x.reshape(shape),
    "transpose": lambda x, permutation: x.transpose(permutation),
    "concatenate": lambda *parts, axis: np.concatenate(parts, axis),
    "reverse": lambda x, axes: np.flip(x, axes),
    "arg_reduce": lambda x, axis, combiner: (np.argmax if combiner == "max" else np.argmin)(x, axis),
    "scan": lambda x, axis, combiner: _COMBINERS[combiner].accumulate(x, axis, dtype=x.dtype),
}


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    KERNELS[function.__name__.rstrip("_")] = function
    return function


@kernel
def complex_(re: Array, im: Array) -> Array:
    result = np.empty(re.shape, DType.of(re).complex.numpy)
    result.real, result.imag = re, im
    return result


@kernel
def broadcast(x: Array, shape: Ints, axes: Ints) -> Array:
    return np.broadcast_to(np.expand_dims(x, free_axes(len(shape), axes)), shape)


def _box(starts: Ints, shape: Ints, steps: Ints) -> tuple[slice, ...]:
    return tuple(slice(a, a + n * step, step) for a, n, step in zip(starts, shape, steps, strict=True))


@kernel
def slice_(x: Array, starts: Ints, shape: Ints, steps: Ints) -> Array:
    return x[_box(starts, shape, steps)]


def _clamped_box(x: Array, starts: Sequence[Array], shape: Ints) -> tuple[slice, ...]:
    clamped = [min(max(int(start), 0), size - n) for start, size, n in zip(starts, x.shape, shape, strict=True)]
    return _box(clamped, shape, [1] * x.ndim)


@kernel
def dynamic_slice(x: Array, *starts: Array, shape: Ints) -> Array:
    return x[_clamped_box(x, starts, shape)]


@kernel
def dynamic_update(x: Array, update: Array, *starts: Array) -> Array:
    result = x.copy()
    result[_clamped_box(x, starts, update.shape)] = update
    return result


@kernel
def pad(x: Array, fill: Any, low: Ints, high: Ints, interior: Ints) -> Array:
    shape = [a + n + max(n - 1, 0) * gap + b for a, n, gap, b in zip(low, x.shape, interior, high, strict=True)]
    result = np.full(shape, fill, x.dtype)
    result[_box(low, x.shape, [gap + 1 for gap in interior])] = x
    return result


@kernel
def gather(x: Array, *indices: Array) -> Array:
    if x.size == 0:
        return np.zeros(indices[0].shape + x.shape[len(indices) :], x.dtype)
    return x[tuple(np.clip(index, 0, size - 1) for index, size in zip(indices, x.shape, strict=False))]


@kernel
def scatter(x: Array, updates: Array, *indices: Array, combiner: str, unique: bool) -> Array:
    inside = functools.reduce(np.logical_and, [(i >= 0) & (i < n) for i, n in zip(indices, x.shape, strict=False)])
    places = tuple(index[inside] for index in indices)
    result = x.copy()
    if combiner == "set":
        result[places] = updates[inside]
    else:
        _COMBINERS[combiner].at(result, places, updates[inside])
    return result


@kernel
def reduce(x: Array, axes: tuple[int, ...], combiner: str) -> Array:
    dtype = DType.of(x)
    wide = np.float64 if dtype.is_float and combiner == "add" else x.dtype
    return _COMBINERS[combiner].reduce(x, axes, dtype=wide, initial=identity_of(combiner, dtype))


@kernel
def sort(keys: Array, *payloads: Array, axis: int, descending: bool) -> list[Array]:
    if descending:
        order = np.flip(keys.shape[axis] - 1 - np.argsort(np.flip(keys, axis), axis, kind="stable"), axis)
    else:
        order = np.argsort(keys, axis, kind="stable")
    return [np.take_along_axis(operand, order, axis) for operand in (keys, *payloads)]


def _taps(x: Array, window: Ints, strides: Ints, dilations: Ints) -> Iterator[tuple[tuple[int, ...], Array]]:
    """For each position in a window over the last axes, the element of every window at that position."""
    axes = zip(x.shape[x.ndim - len(window) :], window, strides, dilations, strict=True)
    counts = [window_count(*axis, (0, 0)) for axis in axes]
    for tap in itertools.product(*map(range, window)):
        yield tap, x[(..., *_box([i * d for i, d in zip(tap, dilations, strict=True)], counts, strides))]


@kernel
def window(x: Array, combiner: str, window: Ints, strides: Ints, dilations: Ints, padding: Sequence[Ints]) -> Array:
    low, high = zip(*padding, strict=True)
    x = pad(x, identity_of(combiner, DType.of(x)), low, high, [0] * x.ndim)
    return functools.reduce(_COMBINERS[combiner], (part for _, part in _taps(x, window, strides, dilations)))


@kernel
def dot_general(a: Array, b: Array, batch: Sequence[Ints], contract: Sequence[Ints], dtype: DType) -> Array:
    def as_matrices(x: Array, side: int) -> tuple[Array, list[int]]:
        groups = [batch[side], free_axes(x.ndim, batch[side], contract[side]), contract[side]]
        ordered = x.astype(dtype.compute.numpy, copy=False).transpose([axis for axes in groups for axis in axes])
        merged = ordered.reshape([math.prod(x.shape[axis] for axis in axes) for axes in groups])
        return merged, [x.shape[axis] for axis in groups[1]]

    (left, rows), (right, columns) = as_matrices(a, 0), as_matrices(b, 1)
    return (left @ right.swapaxes(1, 2)).reshape([a.shape[axis] for axis in batch[0]] + rows + columns)


@kernel
def conv(
    x: Array,
    weight: Array,
    strides: Ints,
    padding: Sequence[Ints],
    dilations: Ints,
    input_dilations: Ints,
    groups: int,
    channels_last: bool,
    dtype: DType,
) -> Array:
    if channels_last:
        x, weight = np.moveaxis(x, -1, 1), np.moveaxis(weight, (-1, -2), (0, 1))
    x, weight = x.astype(dtype.compute.numpy), weight.astype(dtype.compute.numpy)
    low, high = zip(*padding, strict=True)
    x = pad(x, 0, (0, 0, *low), (0, 0, *high), (0, 0, *(d - 1 for d in input_dilations)))
    outputs, inputs = weight.shape[:2]
    total: Any = 0
    for tap, part in _taps(x, weight.shape[2:], strides, dilations):
        columns = part.reshape(x.shape[0], groups, inputs, math.prod(part.shape[2:]))
        total = total + weight[(..., *tap)].reshape(groups, outputs // groups, inputs) @ columns
    result = total.reshape(x.shape[0], outputs, *part.shape[2:])
    return np.moveaxis(result, 1, -1) if channels_last else result
