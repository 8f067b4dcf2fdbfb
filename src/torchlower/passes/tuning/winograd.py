"""Winograd's minimal filtering for 3x3 convolutions at stride 1.

It needs a quarter to a half of the multiplications. Rounding differs from the direct sum by about 1e-5 of the output's
scale for each layer, and an infinity or NaN in the input spreads over its whole tile.
"""

import functools
from collections.abc import Sequence

import numpy as np

from torchlower.ir import DType, Node, Value, ops, sizes
from torchlower.passes.rewrite import Replacement

# By tile size: the transforms of the input (B^T), the kernel (G) and the output (A^T), from Lavin and Gray, 2016.
_INPUT = {
    2: [[1, 0, -1, 0], [0, 1, 1, 0], [0, -1, 1, 0], [0, 1, 0, -1]],
    4: [
        [4, 0, -5, 0, 1, 0],
        [0, -4, -4, 1, 1, 0],
        [0, 4, -4, -1, 1, 0],
        [0, -2, -1, 2, 1, 0],
        [0, 2, -1, -2, 1, 0],
        [0, 4, 0, -5, 0, 1],
    ],
}
_KERNEL = {
    2: np.array([[2, 0, 0], [1, 1, 1], [1, -1, 1], [0, 0, 2]]) / 2,
    4: np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24,
}
_OUTPUT = {
    2: np.array([[1, 1, 1, 0], [0, 1, -1, -1]]),
    4: np.array([[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]]),
}
_MIN_CHANNELS = 32  # below this the transforms cost more than they save
_MIN_TILES = {4: 32, 2: 32}  # rows of each product; with fewer, reading the larger weights takes longer than computing


def _tile_size(batch: int, height: int, width: int) -> int | None:
    for tile, needed in _MIN_TILES.items():
        if batch * sizes.ceil_div(height, tile) * sizes.ceil_div(width, tile) >= needed and min(height, width) >= tile:
            return tile
    return None


def _transform_axis(x: Value, axis: int, tile: int, count: int) -> Value:
    """The input transform along one axis, stacked on a new first axis."""
    parts = [ops.narrow(x, axis, offset, count, tile) for offset in range(tile + 2)]

    def weighted(row: Sequence[int]) -> Value:
        return functools.reduce(ops.add, (part * weight for part, weight in zip(parts, row, strict=True) if weight))

    return ops.stack([weighted(row) for row in _INPUT[tile]], 0)


def _transform_kernel(kernel: Value, tile: int) -> Value:
    both = ops.constant(np.kron(_KERNEL[tile], _KERNEL[tile]), kernel.dtype)
    return ops.dot_general(both, ops.flatten(kernel, 0, 1), ([1], [0]))


def winograd(node: Node, operands: list[Value]) -> Replacement:
    if node.op != "conv" or node["groups"] != 1 or operands[0].dtype is not DType.F32:
        return None
    x, kernel = operands
    plain = {*node["strides"], *node["dilations"], *node["input_dilations"]} == {1}
    if not (plain and x.type.is_static and kernel.shape[:-2] == (3, 3) and min(kernel.shape[-2:]) >= _MIN_CHANNELS):
        return None
    batch, height, width, channels = node.result.shape
    tile = _tile_size(batch, height, width)
    if tile is None:
        return None
    rows, columns = sizes.ceil_div(height, tile), sizes.ceil_div(width, tile)
    (top, bottom), (left, right) = node["padding"]
    x = ops.pad(x, [0, top, left, 0], [0, bottom + rows * tile - height, right + columns * tile - width, 0])
    transformed = _transform_axis(_transform_axis(x, 2, tile, columns), 2, tile, rows)
    tiles = ops.reshape(transformed, ((tile + 2) ** 2, batch * rows * columns, x.shape[-1]))
    products = ops.dot_general(tiles, _transform_kernel(kernel, tile), ([2], [1]), ([0], [0]))
    both = ops.constant(np.kron(_OUTPUT[tile], _OUTPUT[tile]), x.dtype)
    y = ops.dot_general(both, ops.flatten(products, 1, 2), ([1], [0]))
    y = ops.transpose(ops.reshape(y, (tile, tile, batch, rows, columns, channels)), [2, 3, 0, 4, 1, 5])
    y = ops.reshape(y, (batch, rows * tile, columns * tile, channels))
    return ops.strided_slice(y, [0] * 4, node.result.shape)
