"""Matrix products and direct convolutions, which differ only in how a row of the left operand is found.

A unit is a block of rows by one panel. Each tile's sums go through the nearest cache to the epilogue.
"""

import math
from collections.abc import Hashable, Iterable, Sequence

import numpy as np

from torchlower.engines.native.algebra.buffers import Buffer, Place, constant_buffer
from torchlower.engines.native.algebra.expressions import TRUE, Expr, both, load, within
from torchlower.engines.native.algebra.formulas import Position, converted, sizes_of
from torchlower.engines.native.algebra.index import (
    ONE,
    ZERO,
    Index,
    Var,
    ceil_div,
    maximum,
    minimum,
    product,
    unflatten,
)
from torchlower.engines.native.codegen.kernel import Kernel, Point
from torchlower.engines.native.codegen.language import I32, I64, Module, Number, Val, branches, literal, loop, select
from torchlower.engines.native.codegen.operations import convert
from torchlower.engines.native.codegen.pointers import Pointer
from torchlower.engines.native.kernels.template import Epilogue, Operands, Template
from torchlower.engines.native.kernels.tiles import Tile, fullness, pack, pack_constant, share, vectors_of_panel
from torchlower.engines.native.processor import Processor
from torchlower.engines.native.steps import Description, Launch
from torchlower.ir import DType, Node, Value
from torchlower.ir.primitives import free_axes

_DEEPEST = 1024  # rows of a panel that are summed in one pass; more would leave the cache, and lose accuracy
_TALLEST_BLOCK = 64  # tiles
_SHORT_BLOCK = 8
_UNITS_PER_CORE = 8
_UNROLLED_TAPS = 27


class Product(Template):
    """`result[batch, m, n]` is the sum of `left[batch, m, tap, k] * right[batch, tap, k, n]`."""

    kind: str
    left: Place
    weights: np.ndarray | None  # the right operand, if it is constant
    form: Hashable  # what `right_matrices` depends on

    def __init__(self, node: Node, operands: Operands, *extents: Index) -> None:
        super().__init__(node, operands)
        self.operands = operands
        self.batch, self.m, self.tap, self.k, self.n = map(Var, extents)
        summed = node.result.dtype.compute
        self.dtype = I32 if summed.bits < 32 else summed

    def left_row(self) -> tuple[Position, Expr]:
        """The position of a row's first element in the left operand, and whether it is there and not padding."""
        raise NotImplementedError

    def right_element(self, depth: Index) -> Expr:
        raise NotImplementedError

    def right_matrices(self, array: np.ndarray) -> np.ndarray:
        """As `[batch, tap * k, n]`."""
        raise NotImplementedError

    def result_position(self) -> Position:
        raise NotImplementedError

    def _panels(self, weights: np.ndarray, tile: Tile) -> Buffer:
        count = product([self.batch.extent, ceil_div(self.n.extent, tile.width), self.tap.extent, self.k.extent])

        def make() -> Buffer:
            def fill(panels: np.ndarray) -> None:
                pack_constant(self.right_matrices(weights), tile.width, panels)

            return constant_buffer(tile.stored, count.estimate * tile.width, fill)

        return self.operands.packed(weights, (self.kind, self.form, tile.width), make)

    def _blocks(self, processor: Processor, tile: Tile, tiles: Index, columns: Index, packs: bool) -> Index:
        """Into how many blocks the rows are cut. A block's rows stay in the cache while the panels pass."""
        depth = max((self.tap.extent * self.k.extent).estimate, 1)
        room = processor.cache_bytes // 3 // (tile.rows * tile.dtype.numpy.itemsize * max(self.k.extent.estimate, 1))
        weights_stay = not packs and depth * self.n.extent.estimate * 4 <= processor.cache_bytes // 4
        tallest = (
            _SHORT_BLOCK
            if weights_stay
            else _TALLEST_BLOCK
            if packs
            else min(max(room, 2 * _SHORT_BLOCK), _TALLEST_BLOCK)
        )
        if columns.known is not None and columns.known % processor.cores == 0:
            return ceil_div(tiles, tallest)
        wanted = ceil_div(processor.cores * (2 if packs else _UNITS_PER_CORE), maximum(columns, 1))
        return maximum(ceil_div(tiles, tallest), minimum(ceil_div(tiles, 4), wanted))

    def write(self, module: Module, *epilogues: Epilogue | None) -> list[Launch]:
        assert epilogues[0] is not None
        epilogue, weights = epilogues[0].at(self.result_position()), self.weights
        rows, taps, depth, columns = (var.extent for var in (self.m, self.tap, self.k, self.n))
        stored = self.dtype if weights is None else DType.of(weights)
        tile = Tile.for_columns(module.processor, columns, self.dtype, stored)
        tiles, panel = ceil_div(rows, tile.rows), Var(ceil_div(columns, tile.width))
        block = Var(self._blocks(module.processor, tile, tiles, self.batch.extent * panel.extent, weights is None))
        tap_passes = maximum(ceil_div(taps, maximum(_DEEPEST // maximum(depth, 1), 1)), 1)
        depth_passes = maximum(ceil_div(depth, _DEEPEST), 1)
        passes = tap_passes * depth_passes
        tile_sums = tile.rows * tile.width

        with Kernel(module, self.kind) as kernel:
            size = kernel.index
            table, sums, packed = kernel.scratch(
                (I64, min(taps.high, _DEEPEST) * tile.rows),
                (self.dtype, tile_sums * (1 if passes == 1 else _TALLEST_BLOCK)),
                (
                    self.dtype,
                    0 if weights is not None else (min((taps * depth).high, _DEEPEST) + tile.lanes) * tile.width,
                ),
            )
            for unit in kernel.units(self.batch, block, panel):
                first_tile, end_tile = share(unit.values[block], size(block.extent), size(tiles))
                first_column = unit.values[panel] * tile.width
                for sweep in loop(size(passes)):
                    first_tap, end_tap = (
                        (literal(0), size(taps))
                        if tap_passes == 1
                        else share(sweep // size(depth_passes), size(tap_passes), size(taps))
                    )
                    first_k, end_k = (
                        (literal(0), size(depth))
                        if depth_passes == 1
                        else share(sweep % size(depth_passes), size(depth_passes), size(depth))
                    )
                    top, length = first_tap * size(depth) + first_k, (end_tap - first_tap) * (end_k - first_k)
                    if weights is None:
                        right, deep = packed, Var(taps * depth)
                        element = converted(self.right_element(deep.index), self.dtype)
                        pack(kernel, tile, element, unit, (deep, top, length), (self.n, first_column), packed)
                    else:
                        number = size((self.batch.index * panel.extent + panel.index) * taps * depth, unit)
                        right = kernel.reading(self._panels(weights, tile)) + (number + top) * tile.width
                    for number in loop(first_tile, end_tile):
                        first_row, end_row = share(number, size(tiles), size(rows))
                        own = sums if passes == 1 else sums + (number - first_tile) * tile_sums
                        for row in loop(end_row - first_row):
                            self._find_row(
                                kernel, unit.at(self.m, first_row + row), table + row, tile, first_tap, end_tap, first_k
                            )
                        ahead = weights is not None and tile.prefetch(
                            right + length * tile.width,
                            length,
                            number - first_tile,
                            end_tile - first_tile,
                            (tiles // maximum(block.extent, 1)).estimate,
                        )
                        tile.multiply(
                            end_row - first_row,
                            tile.heights(rows),
                            table,
                            right,
                            end_k - first_k,
                            own,
                            taps=end_tap - first_tap,
                            adds=sweep,
                            ahead=ahead or None,
                        )
                        for _ in filter(None, branches(literal(True) if passes == 1 else sweep.eq(size(passes - 1)))):
                            self._finish(kernel, unit, tile, own, first_row, end_row, first_column, epilogue)
        flops = product([2, self.batch.extent, rows, taps, depth, columns])
        units = max((self.batch.extent * block.extent * panel.extent).estimate, 1)
        work = product(
            [self.batch.extent, maximum(rows, tile.rows), taps * depth + 8, panel.extent, tile.vectors]
        ).estimate
        return [kernel.launch(Description(self.kind, flops), work / 2 / units)]

    def _find_row(
        self, kernel: Kernel, point: Point, table: Pointer, tile: Tile, first_tap: Val, end_tap: Val, first_k: Val
    ) -> None:
        position, is_inside = self.left_row()
        source = kernel.reading(self.left.buffer) + first_k
        taps: Iterable[Number] = loop(first_tap, end_tap)
        if end_tap.known is not None and end_tap.known <= _UNROLLED_TAPS:
            taps = range(end_tap.known)
        for tap in taps:
            at = point.at(self.tap, tap)
            address = (source + kernel.index(self.left.offset(position), at)).address
            if is_inside is not TRUE:
                address = select(kernel.evaluate(is_inside, at), address, kernel.reading(self._zeros()).address)
            table[(tap - first_tap) * tile.rows] = address

    def _zeros(self) -> Buffer:
        return self.operands.zeros(self.dtype, min(self.k.extent.high, _DEEPEST))

    def _finish(
        self,
        kernel: Kernel,
        unit: Point,
        tile: Tile,
        sums: Pointer,
        first_row: Val,
        end_row: Val,
        first_column: Val,
        epilogue: Epilogue,
    ) -> None:
        remaining = kernel.index(self.n.extent) - first_column
        for is_full in fullness(self.n.extent, remaining, tile.width):
            for row in loop(end_row - first_row):
                for j, mask in vectors_of_panel(self.n.extent, remaining, tile, is_full):
                    point = unit.at(self.m, first_row + row).vector(self.n, first_column + j, tile.lanes, mask)
                    total = (sums + row * tile.width + j).load(tile.lanes)
                    epilogue(kernel, point, convert(total, self.node.result.dtype))


def _placed(rank: int, *groups: tuple[Sequence[int], Position]) -> list[Index]:
    digits = {axis: digit for axes, position in groups for axis, digit in zip(axes, position, strict=True)}
    return [digits[axis] for axis in range(rank)]


def _lengths(x: Value, axes: Sequence[int]) -> list[Index]:
    return [sizes_of(x)[axis] for axis in axes]


class Dot(Product):
    kind = "product"

    def __init__(self, node: Node, operands: Operands) -> None:
        a, b = node.operands
        sides = zip(node.operands, node["batch"], node["contract"], strict=True)
        self.axes = [(batch, tuple(free_axes(x.rank, batch, summed)), summed) for x, batch, summed in sides]
        self.batches, self.rows, self.depths = (_lengths(a, axes) for axes in self.axes[0])
        self.columns, self.form = _lengths(b, self.axes[1][1]), self.axes[1]
        super().__init__(
            node, operands, product(self.batches), product(self.rows), ONE, product(self.depths), product(self.columns)
        )
        self.left = operands.contiguous(a, node["contract"][0], self.dtype)
        self.weights = operands.constant(b)
        if self.weights is None:
            self.right = operands.elements(b, once=self.m.extent.high <= 4 * _TALLEST_BLOCK)

    def left_row(self) -> tuple[Position, Expr]:
        digits = (
            unflatten(self.batch.index, self.batches),
            unflatten(self.m.index, self.rows),
            [ZERO] * len(self.depths),
        )
        return _placed(self.node.operands[0].rank, *zip(self.axes[0], digits, strict=True)), TRUE

    def right_element(self, depth: Index) -> Expr:
        digits = (
            unflatten(self.batch.index, self.batches),
            unflatten(self.n.index, self.columns),
            unflatten(depth, self.depths),
        )
        return self.right(_placed(self.node.operands[1].rank, *zip(self.axes[1], digits, strict=True)))

    def right_matrices(self, array: np.ndarray) -> np.ndarray:
        batch, free, summed = self.axes[1]
        return array.transpose(*batch, *summed, *free).reshape(
            [var.extent.estimate for var in (self.batch, self.k, self.n)]
        )

    def result_position(self) -> Position:
        groups = zip((self.batch, self.m, self.n), (self.batches, self.rows, self.columns), strict=True)
        return [digit for var, shape in groups for digit in unflatten(var.index, shape)]


class Convolution(Product):
    """Channels last. A group is a batch, a pixel of the result a row, and a tap in the padding a row of zeros."""

    kind = "convolution"

    def __init__(self, node: Node, operands: Operands) -> None:
        x, weights = node.operands
        *window, inputs, outputs = sizes_of(weights)
        self.form = groups = node["groups"]
        self.inputs, self.pixels = inputs, sizes_of(node.result)[:-1]
        # Without padding, the taps along the last axis lie side by side and make one long tap.
        is_run = groups == 1 and node["dilations"][-1] == 1 and node["padding"][-1] == (0, 0)
        self.window, depth = (window[:-1], window[-1] * inputs) if is_run else (window, inputs)
        super().__init__(
            node, operands, ONE * groups, product(self.pixels), product(self.window), depth, outputs // groups
        )
        self.left = operands.contiguous(x, [x.rank - 2, x.rank - 1] if depth != inputs else [x.rank - 1], self.dtype)
        self.weights = operands.constant(weights)
        if self.weights is None:
            self.right = operands.contiguous(weights, [weights.rank - 1], self.dtype)

    def left_row(self) -> tuple[Position, Expr]:
        node, (image, *pixel) = self.node, unflatten(self.m.index, self.pixels)
        taps = [*unflatten(self.tap.index, self.window), ZERO]
        axes = zip(pixel, taps, node["strides"], node["dilations"], node["padding"], strict=False)
        source = [at * stride + tap * dilation - low for at, tap, stride, dilation, (low, _) in axes]
        is_inside = TRUE
        for at, size, padding in zip(source, sizes_of(node.operands[0])[1:-1], node["padding"], strict=True):
            is_inside = both(is_inside, within(at, size)) if any(padding) else is_inside
        return [image, *source, self.batch.index * self.inputs], is_inside

    def right_element(self, depth: Index) -> Expr:
        return load(self.right, [*unflatten(depth, self.node.operands[1].shape[:-1]), self._channel])

    def right_matrices(self, array: np.ndarray) -> np.ndarray:
        return array.reshape(math.prod(array.shape[:-1]), self.node["groups"], -1).swapaxes(0, 1)

    def result_position(self) -> Position:
        return [*unflatten(self.m.index, self.pixels), self._channel]

    @property
    def _channel(self) -> Index:
        return self.batch.index * self.n.extent + self.n.index
