"""Products whose sum runs along the outer axes of both operands, as that of a weight's gradient does.

Neither operand has rows to read where they lie, so both are packed, straight from their formulas. A unit is a block
of rows by a few panels of columns, and one part of the sum if the result alone is too small to share among threads.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

from torchlower.engines.native.algebra.expressions import Expr
from torchlower.engines.native.algebra.formulas import Position, converted
from torchlower.engines.native.algebra.index import ONE, Index, Var, as_index, ceil_div, maximum, minimum, product
from torchlower.engines.native.codegen.kernel import Kernel, Point
from torchlower.engines.native.codegen.language import I64, Module, Val, literal, loop, only_if, smaller
from torchlower.engines.native.codegen.pointers import Pointer
from torchlower.engines.native.kernels.blocks import Span, share
from torchlower.engines.native.kernels.contractions import DotAxes
from torchlower.engines.native.kernels.loops import overwritable
from torchlower.engines.native.kernels.partial_sums import PartialSums
from torchlower.engines.native.kernels.template import Epilogue, Operands, Template
from torchlower.engines.native.kernels.tiles import BF16, Tile, finish, pack
from torchlower.engines.native.processor import Processor
from torchlower.engines.native.steps import Description, Launch
from torchlower.ir import Node

_DEEPEST, _TALLEST, _MOST_PANELS = 512, 384, 8  # of what a unit packs and sums at a time
_EVEN_ENOUGH = 0.85  # the share of the threads' time that units must fill


class OuterProduct(Template):
    """result[batch, m, tap, n] = the sum over k of left[batch, k, m] * right[batch, k, tap, n]"""

    kind: str

    def __init__(self, node: Node, extents: Sequence[Index], in_pairs: bool) -> None:
        super().__init__(node)
        self.type = node.result.type
        self.batch, self.m, self.tap, self.n, self.k = map(Var, extents)
        self.dtype, self.in_pairs, self.flops = node.result.dtype.compute, in_pairs, product([2, *extents])

    def factors(self) -> tuple[Expr, Expr]:
        raise NotImplementedError

    def result_position(self) -> Position:
        raise NotImplementedError

    def write(self, module: Module, *epilogues: Epilogue | None) -> list[Launch]:
        assert epilogues[0] is not None
        tile = Tile.for_columns(module.processor, self.n.extent, self.dtype)
        tile = tile.paired() if self.in_pairs else tile
        band = replace(tile, vectors=max(math.lcm(tile.rows, tile.lanes) // tile.lanes, 2))  # a panel of the left
        bands, across = ceil_div(self.m.extent, band.width), ceil_div(self.n.extent, tile.width)
        panels, together = self.tap.extent * across, 1 + self.in_pairs
        most_bands, most_panels = min(_TALLEST // band.width, bands.high), min(_MOST_PANELS, panels.high)
        deepest = min(_DEEPEST, module.processor.cache_bytes // 2048) * together
        block, group, part = map(Var, self._cut(module.processor, bands, most_bands, panels, deepest))
        partial = PartialSums(self.type, part, epilogues[0], self.result_order())
        epilogue = partial.of_part.at(self.result_position())
        passes = maximum(ceil_div(self.k.extent, part.extent * deepest), 1)
        room, panel_sums = (
            min(self.k.extent.high, deepest) + together * tile.lanes,
            most_bands * band.width * tile.width,
        )
        left, right = (x if x.dtype is tile.stored else converted(x, self.dtype) for x in self.factors())

        with Kernel(module, "outer_product") as kernel:
            size = kernel.index
            table, sums, rows, columns = kernel.scratch(
                (I64, tile.rows),
                (self.dtype, tile.rows * tile.width if passes == 1 else most_panels * panel_sums),
                (BF16 if self.in_pairs else self.dtype, most_bands * room * band.width),
                (BF16 if self.in_pairs else self.dtype, room * tile.width),
            )
            for unit in kernel.units(self.batch, part, block, group):
                first_band, end_band = share(unit.values[block], size(block.extent), size(bands))
                first_panel, end_panel = share(unit.values[group], size(group.extent), size(panels))
                for sweep in loop(size(passes)):
                    stretch = unit.values[part] * size(passes) + sweep
                    top, bottom = share(stretch, size(part.extent * passes), size(self.k.extent))
                    depths = self.k, top, bottom - top
                    for i in loop(end_band - first_band):
                        first = (first_band + i) * band.width
                        pack(kernel, band, left, unit, depths, (self.m, first), rows + i * (room * band.width))
                    for panel in loop(first_panel, end_panel):
                        column = panel % size(maximum(across, 1)) * tile.width
                        point = unit.at(self.tap, panel // size(maximum(across, 1))).at(self.n, column)
                        pack(kernel, tile, right, point, depths, (self.n, column), columns)
                        start = first_band * band.width
                        for row in loop(0, smaller(end_band * band.width, size(self.m.extent)) - start, tile.rows):
                            source = rows + row // band.width * (room * band.width) + row % band.width * together
                            own = sums if passes == 1 else sums + (panel - first_panel) * panel_sums + row * tile.width
                            span = Span.whole(start + row, size(self.m.extent), tile.rows)
                            is_last = literal(True) if passes == 1 else sweep.eq(size(passes - 1))
                            self._prepare(kernel, point, span, tile, table, source, epilogue, is_last)
                            tile.multiply(span, table, columns, bottom - top, own, adds=sweep, step=band.width)
                            for _ in only_if(is_last):
                                where = (self.m, span.first, span.end), (self.n, column)
                                finish(kernel, epilogue, point, *where, own, tile.width, partial.dtype)
        units = product(var.extent for var in (self.batch, part, block, group)).estimate
        description = Description("bf16 " * self.in_pairs + self.kind, self.flops)
        launch = kernel.launch(description, self.flops.estimate / 4 / tile.lanes / max(units, 1))
        launch.overwritable = overwritable(epilogue.store, beside=[left, right])
        return [launch, *partial.total(module)]

    def result_order(self) -> Sequence[int]:
        return range(self.type.rank)

    def _prepare(
        self,
        kernel: Kernel,
        point: Point,
        span: Span,
        tile: Tile,
        table: Pointer,
        source: Pointer,
        epilogue: Epilogue,
        is_last: Val,
    ) -> None:
        for i in range(tile.rows):
            table[i] = (source + i * (1 + self.in_pairs)).address
        for _ in only_if(is_last):
            for row in loop(span.first, span.end):
                epilogue.prefetch(kernel, point.at(self.m, row), self.n, tile.width)

    def _cut(
        self, processor: Processor, bands: Index, most_bands: int, panels: Index, deepest: int
    ) -> tuple[Index, Index, Index]:
        """The numbers of blocks of rows, of groups of panels, and of parts of the sum."""
        blocks, groups, cores = ceil_div(bands, most_bands), ceil_div(panels, _MOST_PANELS), processor.cores
        units = max((self.batch.extent * blocks * groups).estimate, 1)
        more = next(n for n in itertools.count(1) if units * n >= _EVEN_ENOUGH * -(-units * n // cores) * cores)
        if more > 1 and self.k.extent.estimate >= 2 * more * deepest:
            return blocks, groups, as_index(more)
        finer = minimum(groups * more, panels)
        return minimum(blocks * -(-more * groups.estimate // max(finer.estimate, 1)), bands), finer, ONE


class OuterDot(OuterProduct):
    kind = "outer product"

    def __init__(self, node: Node, operands: Operands, in_pairs: bool) -> None:
        self.axes = axes = DotAxes(node)
        batch, rows, columns, depth = map(product, (axes.batches, axes.rows, axes.columns, axes.depths))
        super().__init__(node, [batch, rows, ONE, columns, depth], in_pairs)
        self.left, self.right = (operands.elements(x, once=True) for x in node.operands)

    def factors(self) -> tuple[Expr, Expr]:
        batch, k = self.batch.index, self.k.index
        return self.left(self.axes.left(batch, self.m.index, k)), self.right(self.axes.right(batch, k, self.n.index))

    def result_position(self) -> Position:
        return self.axes.result(self.batch.index, self.m.index, self.n.index)
