"""Sliding patches of an image as columns, and columns summed back into an image."""

from collections.abc import Sequence

from torchlower.frontends.pytorch.rules.registry import aten, result_shape, rule
from torchlower.ir import Size, Value, ops
from torchlower.ir.composites.pooling import per_axis
from torchlower.ir.primitives import window_count


def _positions(plane: Sequence[Size], *geometry: Sequence[int]) -> list[Value]:
    """Rows and columns in the padded image, which broadcast to [tap row, tap column, patch row, patch column]."""
    window, dilations, padding, strides = (per_axis(part, 2) for part in geometry)
    counts = [window_count(plane[i], window[i], strides[i], dilations[i], (padding[i],) * 2) for i in (0, 1)]
    for count in counts:
        ops.require(1, "<=", count, "the image must be at least as large as a patch")
    shape = (*window, *counts)
    return [ops.iota(shape, i) * dilations[i] + ops.iota(shape, 2 + i) * strides[i] for i in (0, 1)]


@rule(aten.im2col)
def im2col(x: Value, window: list[int], dilations: list[int], padding: list[int], strides: list[int]) -> Value:
    rows, columns = _positions(x.shape[-2:], window, dilations, padding, strides)
    margins = [0] * (x.rank - 2) + per_axis(padding, 2)
    padded = ops.pad(x, margins, margins)
    return ops.reshape(ops.take(ops.flatten(padded, -2), -1, rows * padded.shape[-1] + columns), result_shape())


@rule(aten.col2im, widen=True)
def col2im(
    x: Value, _: list[Size], window: list[int], dilations: list[int], padding: list[int], strides: list[int]
) -> Value:
    *lead, height, width = result_shape()
    rows, columns = _positions((height, width), window, dilations, padding, strides)
    top, left = per_axis(padding, 2)
    patches = ops.reshape(x, (*lead, *rows.shape))
    patches = ops.transpose(patches, [*range(-4, 0), *range(len(lead))])
    image = ops.scatter(ops.full((height, width, *lead), 0, x.dtype), [rows - top, columns - left], patches, "add")
    return ops.transpose(image, [*range(2, image.rank), 0, 1])
