"""Max and average pooling with a fixed window, and their gradients."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

from torchlower.frontends.pytorch.rules.convolution import per_axis
from torchlower.frontends.pytorch.rules.indexing import along_axis
from torchlower.frontends.pytorch.rules.registry import aten, result_shape, rule
from torchlower.ir import DType, Shape, Size, Value, ops, sizes

_MAX_UNROLLED_TAPS = 32


class _Windows:
    """The windows over the last `count` axes of an input, given the output's shape."""

    def __init__(
        self, count: int, given: Shape, pooled: Shape, window: Any, strides: Any, padding: Any, dilations: Any = 1
    ) -> None:
        self.count = count
        self.sizes, self.counts = given[-count:], pooled[-count:]
        self.window, self.strides = per_axis(window, count), per_axis(strides or window, count)
        self.low, self.dilations = per_axis(padding, count), per_axis(dilations, count)
        self.overhang = [
            sizes.normalize((n - 1) * s + (k - 1) * d + 1 - size - p)
            for n, s, k, d, size, p in zip(
                self.counts, self.strides, self.window, self.dilations, self.sizes, self.low, strict=True
            )
        ]

    def padding(self, ceil_mode: bool) -> list[tuple[Size, Size]]:
        return list(zip(self.low, [sizes.maximum(h, 0) for h in self.overhang] if ceil_mode else self.low, strict=True))

    def reduce(self, x: Value, combiner: str, ceil_mode: bool) -> Value:
        pooled = ops.window(x, combiner, self.window, self.strides, self.padding(ceil_mode), self.dilations)
        return ops.assume_shape(pooled, x.shape[: -self.count] + self.counts)

    def starts(self, axis: int) -> Value:
        return ops.iota(self.counts, axis) * self.strides[axis] - self.low[axis]

    def taps(self) -> Iterator[list[int]]:
        """The offset of each element of a window from its start."""
        for tap in itertools.product(*map(range, self.window)):
            yield [i * dilation for i, dilation in zip(tap, self.dilations, strict=True)]

    def position(self, coordinates: list[Value]) -> Value:
        """The flat position in the input's plane, or -1 in the padding."""
        flat, inside = ops.constant(0), ops.constant(True)
        for coordinate, size in zip(coordinates, self.sizes, strict=True):
            flat, inside = flat * size + coordinate, inside & (coordinate >= 0) & (coordinate < size)
        return ops.where(inside, flat, -1)

    def tap_position(self, offsets: list[int]) -> Value:
        return self.position([self.starts(axis) + offset for axis, offset in enumerate(offsets)])

    def spread(self, pooled: Value, offsets: list[int], extra: list[int]) -> Value:
        """Each pooled element at one tap's place in the input, with `extra` more zeros before each axis."""
        lead = [0] * (pooled.rank - self.count)
        low = [offset - p for offset, p in zip(offsets, self.low, strict=True)]
        high = [
            size - a - (n - 1) * s - 1 for size, a, n, s in zip(self.sizes, low, self.counts, self.strides, strict=True)
        ]
        low = [a + more for a, more in zip(low, extra, strict=True)]
        return ops.pad(pooled, lead + low, lead + high, 0, lead + [stride - 1 for stride in self.strides])


def _argmax_by_taps(x: Value, largest: Value, windows: _Windows) -> Value:
    """The first maximum of each window, or its last NaN, as in eager."""
    lead = [0] * (x.rank - windows.count)
    padded = ops.pad(x, lead + windows.low, lead + [sizes.maximum(h, 0) for h in windows.overhang])
    is_small = sizes.at_most(sizes.product(windows.sizes), DType.I32.highest)
    found = ops.full(largest.shape, -1, DType.I32 if is_small else DType.I64)
    for offsets in windows.taps():
        tap = ops.strided_slice(padded, lead + offsets, largest.shape, [1] * len(lead) + windows.strides)
        position = ops.convert(windows.tap_position(offsets), found.dtype)
        found = ops.where((position >= 0) & ((ops.eq(tap, largest) & (found < 0)) | ops.is_nan(tap)), position, found)
    return ops.convert(found, DType.I64)


def _argmax_by_gather(x: Value, largest: Value, windows: _Windows) -> Value:
    count, shape = windows.count, (*windows.window, *windows.counts)
    coordinates = [windows.starts(axis) + ops.iota(shape, axis) * windows.dilations[axis] for axis in range(count)]
    positions = windows.position(coordinates)
    taps = ops.take(ops.flatten(x, -count), -1, positions)
    axes, inside = range(-2 * count, -count), positions >= 0
    largest = ops.reshape(largest, (*x.shape[:-count], *[1] * count, *windows.counts))
    first = ops.reduce_min(ops.where(inside & ops.eq(taps, largest), positions, sizes.product(windows.sizes)), axes)
    last_nan = ops.reduce_max(ops.where(inside & ops.is_nan(taps), positions, -1), axes)
    return ops.where(last_nan >= 0, last_nan, first)


def _register_max_pool(count: int, values: Any, with_indices: Any, backward: Any = None) -> None:
    @rule(values)
    def max_pool(x: Value, window: Any, strides: Any, padding: Any, dilations: Any, ceil_mode: bool) -> Value:
        return _Windows(count, x.shape, result_shape(), window, strides, padding, dilations).reduce(x, "max", ceil_mode)

    @rule(with_indices)
    def max_pool_with_indices(x: Value, *geometry: Any) -> tuple[Value, Value]:
        windows, largest = _Windows(count, x.shape, result_shape(), *geometry[:4]), max_pool(x, *geometry)
        find = _argmax_by_taps if math.prod(windows.window) <= _MAX_UNROLLED_TAPS else _argmax_by_gather
        return largest, find(x, largest, windows)

    def max_pool_backward(grad: Value, x: Value, *geometry: Any) -> Value:
        windows, indices = _Windows(count, x.shape, grad.shape, *geometry[:4]), geometry[-1]
        if math.prod(windows.window) > _MAX_UNROLLED_TAPS:
            return scatter_into_planes(grad, indices, x.shape, count)

        def by_taps(grad: Value, indices: Value) -> Value:
            def share(offsets: list[int]) -> Value:
                routed = ops.where(ops.eq(indices, windows.tap_position(offsets)), grad, 0)
                return ops.assume_shape(windows.spread(routed, offsets, [0] * count), x.shape)

            return functools.reduce(ops.add, map(share, windows.taps()))

        return ops.composite("max_pool_gradient", by_taps, [grad, indices], count=count)

    if backward is not None:
        rule(backward, widen=True)(max_pool_backward)


def scatter_into_planes(grad: Value, indices: Value, shape: Shape, count: int) -> Value:
    """Sums `grad` into zeros of `shape`, at flat positions in the last `count` axes."""
    planes = ops.flatten(ops.full(shape, 0, grad.dtype), -count)
    places = along_axis(ops.flatten(indices, -count), -1)
    return ops.reshape(ops.scatter(planes, places, ops.flatten(grad, -count), "add"), shape)


_register_max_pool(1, aten.max_pool1d, aten.max_pool1d_with_indices)
_register_max_pool(2, aten.max_pool2d, aten.max_pool2d_with_indices, aten.max_pool2d_with_indices_backward)
_register_max_pool(3, aten.max_pool3d, aten.max_pool3d_with_indices, aten.max_pool3d_with_indices_backward)


def _divisor(windows: _Windows, ceil_mode: bool, count_padding: bool, override: int | None) -> ops.Operand:
    """Padding may count, but what a last window reaches beyond the padding never does."""
    if override or (not ceil_mode and (count_padding or not any(windows.low))):
        return override or math.prod(windows.window)
    total = ops.constant(1)
    for axis, (size, low) in enumerate(zip(windows.sizes, windows.low, strict=True)):
        start, margin = windows.starts(axis), low if count_padding else 0
        total = total * (ops.minimum(start + windows.window[axis], size + margin) - ops.maximum(start, -margin))
    return total


def _register_avg_pool(count: int, forward: Any, backward: Any = None) -> None:
    @rule(forward, widen=True)
    def avg_pool(
        x: Value,
        window: Any,
        strides: Any,
        padding: Any,
        ceil_mode: bool,
        count_padding: bool,
        override: int | None = None,
    ) -> Value:
        windows = _Windows(count, x.shape, result_shape(), window, strides, padding)

        def expansion(x: Value) -> Value:
            total, divisor = windows.reduce(x, "add", ceil_mode), _divisor(windows, ceil_mode, count_padding, override)
            return ops.truncating_divide(total, divisor) if x.dtype.is_integer else total / divisor

        return ops.composite(
            "avg_pool",
            expansion,
            [x],
            window=tuple(windows.window),
            strides=tuple(windows.strides),
            padding=tuple(windows.padding(False)),
            count_include_pad=count_padding,
            ceil_mode=ceil_mode,
            divisor=override,
        )

    def avg_pool_backward(grad: Value, x: Value, window: Any, strides: Any, padding: Any, *counting: Any) -> Value:
        windows = _Windows(count, x.shape, grad.shape, window, strides, padding)
        shares = windows.spread(grad / _divisor(windows, *counting), [0] * count, [k - 1 for k in windows.window])
        return ops.window(shares, "add", windows.window, [1] * count)

    if backward is not None:
        rule(backward, widen=True)(avg_pool_backward)


_register_avg_pool(1, aten.avg_pool1d)
_register_avg_pool(2, aten.avg_pool2d, aten.avg_pool2d_backward)
_register_avg_pool(3, aten.avg_pool3d, aten.avg_pool3d_backward)
