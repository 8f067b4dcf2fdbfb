"""Winograd's minimal filtering, for constant 3x3 filters at stride 1.

A patch of the input and the filter are both evaluated at a few points, where a convolution is one product for each
point, and the result is interpolated from those. Rounding differs from the direct sum by a few millionths of the
result's scale, and an infinity or NaN spreads over its whole patch.
"""

import functools
from collections.abc import Sequence

import numpy as np

from torchlower.engines.native.algebra.buffers import Buffer, Role, constant_buffer
from torchlower.engines.native.algebra.expressions import within
from torchlower.engines.native.algebra.formulas import sizes_of
from torchlower.engines.native.algebra.index import (
    ZERO,
    Index,
    Var,
    as_index,
    ceil_div,
    maximum,
    minimum,
    product,
    unflatten,
)
from torchlower.engines.native.codegen.kernel import Kernel, Point
from torchlower.engines.native.codegen.language import F32, I64, Module, Val, fma, loop, select, smaller, strips
from torchlower.engines.native.codegen.pointers import Pointer
from torchlower.engines.native.kernels.template import Epilogue, Operands, Template
from torchlower.engines.native.kernels.tiles import Tile, fullness, pack_constant, share, vectors_of_panel
from torchlower.engines.native.processor import Processor
from torchlower.engines.native.steps import Description, Launch
from torchlower.ir import Node

# By the side of a patch of the result. Points near 1 in size keep the transforms' coefficients, and so errors, small.
_POINTS = {2: (0, 1, -1), 3: (0, 1, -1, 2), 4: (0, 0.625, -0.625, 1.5, -1.5)}
_FEWEST_CHANNELS = 16
_ROWS_PER_STREAM = 10  # a product of fewer rows waits for its weights to come from memory
_TRANSFORM_DEPTH = 24  # transforming a vector costs as much as this many products of it
_FUSED_TILES, _STAGED_TILES = 3, 8  # register tiles in a unit


def best_side(node: Node) -> int | None:
    """The side of the patches at which the convolution is fastest, or `None` if the direct sum is."""
    x, weights = node.operands
    is_plain = (
        node["groups"] == 1 and {*node["strides"], *node["dilations"]} == {1} and x.dtype is node.result.dtype is F32
    )
    if not is_plain or weights.shape[:-2] != (3, 3) or min(weights.shape[2:]) < _FEWEST_CHANNELS:
        return None
    images, height, width, _ = (size.estimate for size in sizes_of(node.result))
    inputs, outputs = weights.shape[2:]

    def cost(side: int | None) -> float:
        if side is None:
            return 9 * max(images * height * width, _ROWS_PER_STREAM)
        patches = images * -(-height // side) * -(-width // side)
        return (side + 2) ** 2 * (
            max(patches, _ROWS_PER_STREAM) + 2 + patches * _TRANSFORM_DEPTH * (1 / inputs + 1 / outputs)
        )

    return min([None, *_POINTS], key=cost)


@functools.cache
def _transforms(side: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Those of the input, the filter and the result, along one axis."""

    def evaluation(terms: int) -> np.ndarray:
        """Of a polynomial at each point, and last at infinity."""
        return np.vstack([np.vander(np.array(_POINTS[side], float), terms, increasing=True), np.eye(terms)[-1]])

    interpolation = np.linalg.inv(evaluation(side + 2)).T.round(14)
    leading = np.array([row[np.flatnonzero(row)[-1]] for row in interpolation])[:, None]
    return (interpolation / leading).round(10), evaluation(3) * leading, evaluation(side).T


def _combination(weights: Sequence[float], values: Sequence[Val]) -> Val:
    terms = sorted(((float(w), x) for w, x in zip(weights, values, strict=True) if w), key=lambda term: term[0] != 1)
    total = terms[0][1] if terms[0][0] == 1 else terms[0][1] * terms[0][0]
    for weight, x in terms[1:]:
        total = total + x if weight == 1 else total - x if weight == -1 else fma(x, weight, total)
    return total


def _opposite_points(side: int) -> list[int]:
    """The positions of the points that are followed by their negatives. Such a pair shares its even and odd terms."""
    points = _POINTS[side]
    return [at for at in range(1, len(points) - 1) if points[at] == -points[at + 1]]


def _to_points(side: int, values: Sequence[Val]) -> list[Val]:
    matrix = _transforms(side)[0]
    results = {}
    for at in _opposite_points(side):
        if (abs(matrix[at]) == abs(matrix[at + 1])).all():
            shared, opposed = (matrix[at] + matrix[at + 1]) / 2, (matrix[at] - matrix[at + 1]) / 2
            scale = float(opposed[np.flatnonzero(opposed)[-1]])
            even, odd = _combination(shared, values), _combination(opposed / scale, values)
            results[at], results[at + 1] = (_combination([1, sign * scale], [even, odd]) for sign in (1, -1))
    return [results[at] if at in results else _combination(row, values) for at, row in enumerate(matrix)]


def _from_points(side: int, values: Sequence[Val]) -> list[Val]:
    matrix, values = _transforms(side)[2].copy(), list(values)
    for at in _opposite_points(side):
        values[at : at + 2] = values[at] + values[at + 1], values[at] - values[at + 1]
        matrix[:, at : at + 2] = matrix[:, at : at + 2] @ [[0.5, 0.5], [0.5, -0.5]]
    return [_combination(row, values) for row in matrix]


class Winograd(Template):
    """Where the filters fit in a core's cache, a unit takes a few patches through all three stages.

    Otherwise the input is transformed first, and a unit is a block of patches by one panel of the filters.
    """

    def __init__(self, node: Node, operands: Operands, side: int) -> None:
        super().__init__(node, operands)
        x, weights = node.operands
        self.side, self.points, self.operands = side, (side + 2) ** 2, operands
        self.inputs, self.outputs = weights.shape[2:]
        self.x, self.zeros = operands.contiguous(x, [3], F32), operands.zeros(F32, self.inputs)
        images, height, width, _ = sizes_of(node.result)
        grid = [images, ceil_div(height, side), ceil_div(width, side)]
        self.patch = Var(product(grid))
        self.image, *corner = unflatten(self.patch.index, grid)
        self.corner = [at * side for at in corner]

    def _filters(self, tile: Tile) -> Buffer:
        """As `[panel, point, input, width]`."""
        weights = self.operands.constant(self.node.operands[1])
        assert weights is not None
        to_points = np.kron(*[_transforms(self.side)[1]] * 2).astype(np.float32)

        def fill(panels: np.ndarray) -> None:
            taps = np.zeros((-(-self.outputs // tile.width), 9, self.inputs * tile.width), np.float32)
            pack_constant(weights.reshape(9 * self.inputs, self.outputs), tile.width, taps)
            np.matmul(to_points, taps, out=panels.reshape(len(taps), self.points, -1))

        count = -(-self.outputs // tile.width) * tile.width * self.points * self.inputs
        return self.operands.packed(weights, ("winograd", self.side, tile.width), constant_buffer(F32, count, fill))

    def _is_fused(self, processor: Processor) -> bool:
        return self.points * self.inputs * self.outputs * 4 <= processor.cache_bytes * 3 // 4

    def write(self, module: Module, *epilogues: Epilogue | None) -> list[Launch]:
        assert epilogues[0] is not None
        processor, patches = module.processor, self.patch.extent
        tile = Tile.for_columns(processor, as_index(self.outputs), F32)
        tiles, panels, is_fused = (
            ceil_div(patches, tile.rows),
            -(-self.outputs // tile.width),
            self._is_fused(processor),
        )
        most = _FUSED_TILES if is_fused else _STAGED_TILES
        wanted = -(-processor.cores // (1 if is_fused else panels))
        block, panel = Var(minimum(ceil_div(ceil_div(tiles, most), wanted) * wanted, tiles)), Var(panels)
        # Each point's matrix starts a vector later than it need, so that the points do not share sets of the cache.
        input_stride = (as_index(most * tile.rows) if is_fused else patches) * self.inputs + tile.lanes
        sum_stride = most * tile.rows * tile.width + tile.lanes
        transformed = Buffer(Role.TEMPORARY, F32, input_stride * self.points)
        launches = []
        if not is_fused:
            with Kernel(module, "winograd_input") as kernel:
                for unit in kernel.units(self.patch):
                    target = kernel.writing(transformed) + unit.values[self.patch] * self.inputs
                    self._transform_input(kernel, unit, target, kernel.index(input_stride))
            launches.append(kernel.launch(Description("winograd input"), self.points * self.inputs / 4))

        with Kernel(module, "winograd") as kernel:
            size = kernel.index
            table, sums, inputs = kernel.scratch(
                (I64, tile.rows), (F32, sum_stride * self.points), (F32, transformed.count * is_fused)
            )
            for unit in kernel.units(block) if is_fused else kernel.units(block, panel):
                first_tile, end_tile = share(unit.values[block], size(block.extent), size(tiles))
                first, end = (share(number, size(tiles), size(patches))[0] for number in (first_tile, end_tile))
                if is_fused:
                    for patch in loop(first, end):
                        self._transform_input(
                            kernel,
                            unit.at(self.patch, patch),
                            inputs + (patch - first) * self.inputs,
                            size(input_stride),
                        )
                else:
                    inputs = kernel.reading(transformed) + first * self.inputs
                for number in loop(panels) if is_fused else [unit.values[panel]]:
                    for point in loop(self.points):
                        filters = kernel.reading(self._filters(tile)) + (number * self.points + point) * (
                            self.inputs * tile.width
                        )
                        for part in loop(first_tile, end_tile):
                            top, bottom = share(part, size(tiles), size(patches))
                            for row in range(tile.rows):
                                table[row] = (
                                    inputs + point * size(input_stride) + (top - first + row) * self.inputs
                                ).address
                            ahead = tile.prefetch(
                                filters,
                                self.inputs,
                                part - first_tile,
                                end_tile - first_tile,
                                (tiles // maximum(block.extent, 1)).estimate,
                            )
                            own = sums + point * sum_stride + (top - first) * tile.width
                            tile.multiply(
                                bottom - top, tile.heights(patches), table, filters, self.inputs, own, ahead=ahead
                            )
                    for patch in loop(first, end):
                        own = sums + (patch - first) * tile.width
                        self._transform_result(
                            kernel, unit.at(self.patch, patch), own, sum_stride, number * tile.width, tile, epilogues[0]
                        )
        flops = product([2, patches, self.points, self.inputs, self.outputs])
        return [
            *launches,
            kernel.launch(Description(f"winograd {self.side}x{self.side}", flops), self.points * self.inputs * 12),
        ]

    def _transform_input(self, kernel: Kernel, patch: Point, target: Pointer, stride: Val) -> None:
        span, lanes = self.side + 2, kernel.processor.lanes()
        rows, columns = (
            [at + i - pair[0] for i in range(span)] for at, pair in zip(self.corner, self.node["padding"], strict=True)
        )
        _, height, width, _ = sizes_of(self.node.operands[0])

        has_row = {row: kernel.evaluate(within(row, height), patch) for row in rows}
        has_column = {column: kernel.evaluate(within(column, width), patch) for column in columns}

        def pixel(row: Index, column: Index) -> Pointer:
            address = kernel.reading(self.x.buffer) + kernel.index(
                self.x.offset([self.image, row, column, ZERO]), patch
            )
            is_inside = has_row[row] & has_column[column]
            return Pointer.at(select(is_inside, address.address, kernel.reading(self.zeros).address), F32)

        pixels = [[pixel(row, column) for column in columns] for row in rows]
        for channel, mask in strips(0, self.inputs, lanes):
            halfway = [_to_points(self.side, [(x + channel).load(lanes, mask) for x in row]) for row in pixels]
            for j, column in enumerate(zip(*halfway, strict=True)):
                for i, value in enumerate(_to_points(self.side, column)):
                    (target + channel + stride * (i * span + j)).store(value, mask)

    def _transform_result(
        self, kernel: Kernel, patch: Point, sums: Pointer, stride: int, left: Val, tile: Tile, epilogue: Epilogue
    ) -> None:
        side, span, lanes = self.side, self.side + 2, tile.lanes
        pixels = Pointer.on_stack(F32, side * side * tile.width)
        for j in loop(0, tile.width, lanes):
            rows = [[(sums + j + (i * span + k) * stride).load(lanes) for k in range(span)] for i in range(span)]
            halfway = [_from_points(side, row) for row in rows]
            for k, column in enumerate(zip(*halfway, strict=True)):
                for i, value in enumerate(_from_points(side, column)):
                    (pixels + j + (i * side + k) * tile.width).store(value)
        down, right, channel = Var(side), Var(side), Var(self.outputs)
        epilogue = epilogue.at([self.image, self.corner[0] + down.index, self.corner[1] + right.index, channel.index])
        height, width = (
            side if size % side == 0 else smaller(kernel.index(size - at, patch), side)
            for size, at in zip(sizes_of(self.node.result)[1:3], self.corner, strict=True)
        )
        remaining = self.outputs - left
        for is_full in fullness(channel.extent, remaining, tile.width):
            for y in loop(height):
                for x in loop(width):
                    for first, mask in vectors_of_panel(channel.extent, remaining, tile.width, lanes, is_full):
                        point = patch.at(down, y).at(right, x).vector(channel, left + first, lanes, mask)
                        epilogue(kernel, point, (pixels + (y * side + x) * tile.width + first).load(lanes))
