"""Pooling of regions of interest into bins, and its gradients.

How many elements a bin reads may depend on its region. A loop then runs as often as the largest needs.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from torchlower.errors import UnsupportedError
from torchlower.frontends.pytorch.capture.detection import ROI_ALIGN, ROI_POOL
from torchlower.frontends.pytorch.rules.registry import rule
from torchlower.ir import DType, Size, Value, ops

_UNROLLED = 4  # samples of a bin


def _for_each(
    rows: Value | int, columns: Value | int, step: Callable[..., Sequence[Value]], carried: Sequence[Value]
) -> Sequence[Value]:
    """Runs `carried = step(row, column, *carried)` in row-major order."""
    if isinstance(rows, int) and isinstance(columns, int):
        if rows * columns > _UNROLLED:
            return ops.repeat(rows * columns, lambda i, *rest: step(i // columns, i % columns, *rest), carried)
        for row, column in itertools.product(range(rows), range(columns)):
            carried = step(ops.constant(row), ops.constant(column), *carried)
        return carried

    def body(i: Value, *rest: Value) -> list[Value]:
        return [i + 1, *step(ops.truncating_divide(i, columns), ops.truncating_remainder(i, columns), *rest)]

    total = ops.mul(rows, columns)
    return ops.while_loop(lambda i, *_: i < total, body, [ops.constant(0), *carried])[1:]


def _largest(counts: Value) -> Value:
    return ops.maximum(ops.reduce_max(ops.convert(counts, DType.I64)), 0)


def _per_region(x: Value) -> Value:
    return x[:, None, None]


def _bin_numbers(bins: Sequence[int], axis: int, dtype: DType) -> Value:
    return ops.reshape(ops.arange(bins[axis], dtype), ops.replaced([1, 1, 1], 1 + axis, bins[axis]))


@dataclass(frozen=True)
class _Samples:
    """Where the bins of every region are sampled along one axis. Values broadcast to [regions, rows, columns]."""

    size: Size
    starts: Value
    width: Value  # of a bin
    count: Value  # in a bin
    most: Value | int

    def neighbours(self, sample: Value) -> tuple[Value, list[tuple[Value, Value]]]:
        """Whether the sample counts, and the position and weight of the element on each side of it."""
        dtype = self.starts.dtype
        number, size = ops.convert(sample, dtype), ops.convert(self.size, dtype)
        point = self.starts + (number + 0.5) * self.width / self.count
        inside = (point >= -1) & (point <= size) & (number < self.count)
        point = ops.where(inside, ops.clamp(point, 0, size - 1), 0)
        low = ops.floor(point)
        position, share = ops.convert(low, DType.I64), point - low
        return inside, [(position, 1 - share), (ops.minimum(position + 1, self.size - 1), share)]


class _Grid:
    def __init__(
        self, plane: Sequence[Size], boxes: Value, scale: float, bins: Sequence[int], samples: int, aligned: bool
    ) -> None:
        corners = boxes * scale - 0.5 if aligned else boxes * scale
        self.axes = []
        for axis, size in enumerate(plane):
            start, end = _per_region(corners[:, 1 - axis]), _per_region(corners[:, 3 - axis])
            width = (end - start if aligned else ops.maximum(end - start, 1)) / bins[axis]
            count = ops.full_like(width, samples) if samples > 0 else ops.where(width > 0, ops.ceil(width), 0)
            starts = start + _bin_numbers(bins, axis, boxes.dtype) * width
            self.axes.append(_Samples(size, starts, width, count, samples if samples > 0 else _largest(count)))
        self.count = (self.axes[0].count * self.axes[1].count)[..., None]

    def corners(self, row: Value, column: Value) -> Iterator[tuple[list[Value], Value, Value]]:
        """The position and weight of each of the four elements around a sample, and whether the sample counts."""
        (row_inside, rows), (column_inside, columns) = self.axes[0].neighbours(row), self.axes[1].neighbours(column)
        for (y, vertical), (x, horizontal) in itertools.product(rows, columns):
            yield [y, x], (vertical * horizontal)[..., None], (row_inside & column_inside)[..., None]

    def fold(self, step: Callable[[Value, Value, Value], Value], initial: Value) -> Value:
        return _for_each(self.axes[0].most, self.axes[1].most, lambda *given: [step(*given)], [initial])[0]


@rule(ROI_ALIGN, widen=True)
def align_regions(
    x: Value,
    boxes: Value,
    images: Value,
    scale: float,
    bins: Sequence[int],
    samples: int,
    aligned: bool,
    mode: str = "avg",
) -> Value:
    """In ONNX's mode "max", a bin takes the largest weighted element, and not the largest interpolated one."""
    if mode not in ("avg", "max"):
        raise UnsupportedError(f"the mode must be 'avg' or 'max', not {mode!r}")
    grid, pixels = _Grid(x.shape[2:], boxes, scale, bins, samples, aligned), ops.move_axis(x, 1, -1)
    images = _per_region(ops.assume_shape(ops.convert(images, DType.I64), boxes.shape[:1], "each box needs an image"))
    combiner = "add" if mode == "avg" else "max"

    def step(row: Value, column: Value, pooled: Value) -> Value:
        terms = [
            ops.where(inside, ops.gather(pixels, [images, *position]) * weight, 0)
            for position, weight, inside in grid.corners(row, column)
        ]
        sample = terms[0]
        for term in terms[1:]:
            sample = ops.combine(combiner, sample, term)
        if mode == "max":
            sample = ops.where(((row < grid.axes[0].count) & (column < grid.axes[1].count))[..., None], sample, -np.inf)
        return ops.combine(combiner, pooled, sample)

    pooled = grid.fold(step, ops.full((boxes.shape[0], *bins, x.shape[1]), 0 if mode == "avg" else -np.inf, x.dtype))
    pooled = pooled / ops.maximum(grid.count, 1) if mode == "avg" else ops.where(grid.count > 0, pooled, 0)
    return ops.move_axis(pooled, -1, 1)


@rule("torchvision::roi_align", widen=True)
def roi_align(x: Value, rois: Value, scale: float, rows: int, columns: int, samples: int, aligned: bool) -> Value:
    return align_regions(x, rois[:, 1:], rois[:, 0], scale, (rows, columns), samples, aligned)


@rule("torchvision::_roi_align_backward", widen=True)
def roi_align_backward(
    grad: Value,
    rois: Value,
    scale: float,
    rows: int,
    columns: int,
    batch: Size,
    channels: Size,
    height: Size,
    width: Size,
    samples: int,
    aligned: bool,
) -> Value:
    grid = _Grid((height, width), rois[:, 1:], scale, (rows, columns), samples, aligned)
    images, shares = _per_region(ops.convert(rois[:, 0], DType.I64)), ops.move_axis(grad, 1, -1) / grid.count

    def step(row: Value, column: Value, total: Value) -> Value:
        for position, weight, inside in grid.corners(row, column):
            total = ops.scatter(total, [images, *position], ops.where(inside, shares * weight, 0), "add")
        return total

    return ops.move_axis(grid.fold(step, ops.full((batch, height, width, channels), 0, grad.dtype)), -1, 1)


def _round_away(x: Value) -> Value:
    """To the nearest integer, with a tie away from zero."""
    whole = ops.truncate(x)
    return ops.where(abs(x - whole) >= 0.5, ops.where(x < 0, whole - 1, whole + 1), whole)


def _bin_edges(corners: Value, bins: Sequence[int], axis: int, size: Size) -> list[Value]:
    start, end = _per_region(corners[:, 1 - axis]), _per_region(corners[:, 3 - axis])
    width, number = ops.maximum(end - start + 1, 1) / bins[axis], _bin_numbers(bins, axis, corners.dtype)
    edges = ops.floor(number * width) + start, ops.ceil((number + 1) * width) + start
    return [ops.convert(ops.where(edge > 0, ops.minimum(edge, size), 0), DType.I64) for edge in edges]


@rule("torchvision::roi_pool", widen=True)
def roi_pool(x: Value, rois: Value, scale: float, *bins: int) -> list[Value]:
    """The largest element of each bin, and its position in its plane. An empty bin gives 0 and -1."""
    corners, pixels = _round_away(rois[:, 1:] * scale), ops.move_axis(x, 1, -1)
    images = _per_region(ops.convert(rois[:, 0], DType.I64))
    (top, bottom), (left, right) = (_bin_edges(corners, bins, axis, x.shape[2 + axis]) for axis in (0, 1))

    def step(row: Value, column: Value, best: Value, place: Value) -> list[Value]:
        down, across = top + row, left + column
        element = ops.gather(pixels, [images, down, across])
        wins = ((down < bottom) & (across < right))[..., None] & (element > best)
        position = ops.convert(down * x.shape[3] + across, DType.I32)[..., None]
        return [ops.where(wins, element, best), ops.where(wins, position, place)]

    shape = (rois.shape[0], *bins, x.shape[1])
    initial = [ops.full(shape, float(np.finfo(np.float32).min), x.dtype), ops.full(shape, -1, DType.I32)]
    best, place = _for_each(_largest(bottom - top), _largest(right - left), step, initial)
    best = ops.where(((top < bottom) & (left < right))[..., None], best, 0)
    return [ops.move_axis(best, -1, 1), ops.move_axis(place, -1, 1)]


@rule(ROI_POOL, widen=True)
def pool_regions(x: Value, rois: Value, scale: float, bins: Sequence[int]) -> Value:
    return roi_pool(x, rois, scale, *bins)[0]


@rule("torchvision::_roi_pool_backward", widen=True)
def roi_pool_backward(grad: Value, rois: Value, places: Value, _: float, __: int, ___: int, *shape: Size) -> Value:
    images = ops.convert(rois[:, 0], DType.I64)[:, None, None, None]
    total = ops.full((*shape[:2], shape[2] * shape[3]), 0, grad.dtype)
    return ops.reshape(ops.scatter(total, [images, ops.iota(grad.shape, 1), places], grad, "add"), shape)
