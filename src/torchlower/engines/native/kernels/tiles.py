"""The register tile that serves every product, and the panels that it reads its right operand from.

The left operand is read where it lies, through a pointer for each row. A panel holds a few vectors' worth of columns
of the right operand, row after row.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from torchlower.engines.native.algebra.expressions import Expr
from torchlower.engines.native.algebra.index import Index, Var, ceil_div
from torchlower.engines.native.codegen.kernel import CACHE_LINE, Kernel, Point
from torchlower.engines.native.codegen.language import (
    Function,
    Module,
    Number,
    Val,
    Variable,
    branches,
    call,
    current,
    fma,
    larger,
    literal,
    loop,
    only_if,
    smaller,
    strips,
)
from torchlower.engines.native.codegen.operations import convert
from torchlower.engines.native.codegen.pointers import Pointer
from torchlower.engines.native.kernels.blocks import Span
from torchlower.engines.native.kernels.nests import cycles
from torchlower.engines.native.kernels.template import Epilogue
from torchlower.engines.native.kernels.transposing import transpose
from torchlower.engines.native.processor import Processor
from torchlower.ir import DType

_UNROLLING = 4
_MOST_ROWS = 8  # each takes a general register
_SLOWDOWN = {1: 1.6, 2: 1.12, 3: 1.02, 4: 1}  # by a tile's vectors: a narrow one loads more for each product


@dataclass(frozen=True)
class Tile:
    dtype: DType  # of the left operand, the products and the sums
    stored: DType  # of the panels
    lanes: int
    vectors: int
    rows: int

    @staticmethod
    def for_columns(processor: Processor, columns: Index, dtype: DType, stored: DType | None = None) -> "Tile":
        lanes, widest = processor.lanes(dtype), processor.registers // 8
        vectors = min(range(widest, 0, -1), key=lambda n: ceil_div(columns, n * lanes).estimate * n * _SLOWDOWN[n])
        vectors = widest if columns.known is None else vectors
        return Tile(dtype, stored or dtype, lanes, vectors, min(processor.registers * 3 // 4 // vectors, _MOST_ROWS))

    @property
    def width(self) -> int:
        return self.lanes * self.vectors

    @property
    def row_bytes(self) -> int:
        """Of a panel."""
        return self.width * self.stored.numpy.itemsize

    def multiply(
        self,
        span: Span,
        rows: Pointer,
        panel: Pointer,
        depth: Number,
        sums: Pointer,
        *,
        stride: int = 0,
        taps: Number = 1,
        adds: Number = 0,
        prefetches: bool = False,
    ) -> None:
        """Writes the span's rows of sums, `stride` apart, or adds to them if `adds` is not zero.

        `rows` holds `self.rows` addresses for each of the taps, which follow one another in the panel. If it
        `prefetches`, each of a block's tiles fetches its share of as much again as it reads, from where that ends.
        """
        lines = -(-self.row_bytes * _UNROLLING // (CACHE_LINE * max(span.usually_among, 1))) * prefetches
        step = (span.among + (self.row_bytes - 1)) // larger(span.among, 1)
        ahead = Pointer(panel.register, DType.U8) + (span.number * step + self.row_bytes) * depth * taps
        arguments = rows.address, panel.address, depth, sums.address, stride or self.width, taps, adds
        for height in span.heights:
            for _ in only_if(literal(True) if len(span.heights) == 1 else span.height.eq(height)):
                call(current().module.helper(_write_tile, self, height, lines), *arguments, ahead.address, step)


def _write_tile(module: Module, tile: Tile, height: int, prefetched_lines: int) -> Function:
    with Function(module, f"tile{height}x{tile.width}", 9) as function:
        table, first, depth, target, stride, taps, adds, ahead, step = function.parameters
        sums = [[Variable(literal(0, tile.dtype, tile.lanes)) for _ in range(tile.vectors)] for _ in range(height)]

        def add_products(rows: Sequence[Pointer], panel: Pointer, k: Val, more: int = 0) -> None:
            columns = panel + k * tile.width + more * tile.width
            right = [convert((columns + j * tile.lanes).load(tile.lanes), tile.dtype) for j in range(tile.vectors)]
            for row, totals in zip(rows, sums, strict=True):
                left = (row + k)[more]
                for vector, total in zip(right, totals, strict=True):
                    total.set(fma(left, vector, total.get()))

        for tap in loop(taps):
            rows = [Pointer.at(Pointer.at(table)[tap * tile.rows + i], tile.dtype) for i in range(height)]
            panel = Pointer.at(first, tile.stored) + tap * depth * tile.width
            for k in loop(0, depth & -_UNROLLING, _UNROLLING):
                for line in range(prefetched_lines):
                    (Pointer.at(ahead, DType.U8) + tap * depth * step + k * step + line * CACHE_LINE).prefetch()
                for more in range(_UNROLLING):
                    add_products(rows, panel, k, more)
            for k in loop(depth & -_UNROLLING, depth):
                add_products(rows, panel, k)
        for accumulates in branches(adds.ne(0)):
            row = Pointer.at(target, tile.dtype)
            for totals in sums:
                for j, total in enumerate(totals):
                    place = row + j * tile.lanes
                    place.store(total.get() + place.load(tile.lanes) if accumulates else total.get())
                row += stride
    return function


def pack_constant(matrices: np.ndarray, width: int, panels: np.ndarray) -> None:
    """From `[..., depth, columns]` into zeros, as `[..., panel, depth, width]`."""
    *batch, depth, columns = matrices.shape
    panels = panels.reshape(*batch, -(-columns // width), depth, width)
    for number, first in enumerate(range(0, columns, width)):
        panels[..., number, :, : min(width, columns - first)] = matrices[..., first : first + width]


def pack(
    kernel: Kernel,
    tile: Tile,
    element: Expr,
    point: Point,
    rows: tuple[Var, Val, Val],
    columns: tuple[Var, Val],
    panel: Pointer,
) -> None:
    """Computes a panel: some `rows` (the variable, its start and a count) of the `columns` from a start.

    The panel must have room for a whole number of vectors of rows. Columns past the last are of no use.
    """
    (k, top, depth), (n, left), lanes = rows, columns, tile.lanes
    count = kernel.index(n.extent) - left
    if cycles(element, [k, n], n, lanes) <= cycles(element, [n, k], k, lanes):
        for is_full in fullness(n.extent, count, tile.width):
            for row in loop(depth):
                target = panel + row * tile.width
                for column in range(0, 0 if is_full else tile.width, lanes):
                    (target + column).store(literal(0, tile.stored, lanes))
                for j, mask in vectors_of_panel(n.extent, count, tile.width, lanes, is_full):
                    source = point.at(k, top + row).vector(n, left + j, lanes, mask)
                    (target + j).store(kernel.evaluate(element, source).splat(lanes))
        return
    square = Pointer.on_stack(tile.stored, lanes * lanes)
    for j in loop(0, tile.width, lanes):
        for row, mask in strips(0, depth, lanes):
            for i in loop(lanes):
                source = point.at(n, left + smaller(j + i, count - 1)).vector(k, top + row, lanes, mask)
                (square + i * lanes).store(kernel.evaluate(element, source).splat(lanes))
            transpose(square, lanes, panel + row * tile.width + j, tile.width)


def fullness(columns: Index, remaining: Val, width: int) -> Iterable[bool]:
    """Branches on whether a panel has all its columns, unless that is known."""
    if columns % width == 0 or columns.high < width:
        return [columns % width == 0]
    return branches(remaining >= width)


def vectors_of_panel(
    columns: Index, remaining: Val, width: int, lanes: int, is_full: bool
) -> Iterable[tuple[Number, Val | None]]:
    """The first column of each vector in a panel, and its mask."""
    if is_full:
        return [(j, None) for j in range(0, width, lanes)]
    return strips(0, remaining if columns.known is None else columns.known % width, lanes)


def finish(
    kernel: Kernel,
    epilogue: Epilogue,
    point: Point,
    rows: tuple[Var, Val, Val],
    columns: tuple[Var, Val],
    sums: Pointer,
    width: int,
    dtype: DType,
) -> None:
    """Hands a tile's sums to the epilogue: some `rows` (the variable, its start and its end) of a panel's `columns`."""
    (m, first, end), (n, left), lanes = rows, columns, kernel.processor.lanes(sums.dtype)
    remaining = kernel.index(n.extent) - left
    for is_full in fullness(n.extent, remaining, width):
        for row in loop(end - first):
            for j, mask in vectors_of_panel(n.extent, remaining, width, lanes, is_full):
                total = convert((sums + row * width + j).load(lanes), dtype)
                epilogue(kernel, point.at(m, first + row).vector(n, left + j, lanes, mask), total)
