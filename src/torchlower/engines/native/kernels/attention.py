"""Attention, without its matrix of scores ever being stored.

A unit is a block of one head's queries. It packs a block of keys and values, and takes a tile of queries at a time
through scores, weights and their product with the values. Each row keeps its largest score and its sum of weights, by
which earlier blocks of keys are rescaled.
"""

import math
from dataclasses import replace

from torchlower.engines.native.algebra.expressions import Expr
from torchlower.engines.native.algebra.formulas import converted, sizes_of
from torchlower.engines.native.algebra.index import ZERO, Index, Var, ceil_div, maximum, minimum, product
from torchlower.engines.native.codegen.elementary import exp_of_nonpositive, log
from torchlower.engines.native.codegen.kernel import Kernel, Point
from torchlower.engines.native.codegen.language import (
    I64,
    Module,
    Val,
    Variable,
    across,
    fma,
    larger,
    literal,
    loop,
    select,
    smaller,
    strips,
    when,
)
from torchlower.engines.native.codegen.pointers import Pointer
from torchlower.engines.native.kernels.template import Epilogue, Operands, Template
from torchlower.engines.native.kernels.tiles import Tile, pack, share
from torchlower.engines.native.steps import Description, Launch
from torchlower.ir import DType, Node, Value
from torchlower.ir.composites import is_composite

_KEYS_PER_BLOCK = 384  # a multiple of every tile's width
_TILES_PER_BLOCK = 64
_WIDEST_HEAD = 1024


def is_attention(node: Node) -> bool:
    """Whether this is an attention that the template takes. Any other is expanded."""
    if not is_composite(node, "attention"):
        return False
    q, k, v, *mask = node.operands
    has_heads = all(type(width) is int and 0 < width <= _WIDEST_HEAD for width in (q.shape[-1], v.shape[-1]))
    is_plain = q.dtype in (DType.F32, DType.F64) and q.dtype is k.dtype is v.dtype is node.results[0].dtype
    is_shaped = node.results[0].shape[:-1] == q.shape[:-1] and k.shape[-2] == v.shape[-2] and q.shape[-1] == k.shape[-1]
    return (
        has_heads
        and is_plain
        and is_shaped
        and isinstance(node["attributes"]["scale"], float | int | None)
        and len(mask) < 2
    )


class Attention(Template):
    def __init__(self, node: Node, operands: Operands) -> None:
        super().__init__(node, operands)
        q, k, v, *mask = node.operands
        self.dtype, self.causal, scale = q.dtype, node["attributes"]["causal"], node["attributes"]["scale"]
        self.scale = 1 / math.sqrt(q.shape[-1]) if scale is None else scale
        self.queries = operands.contiguous(q, [q.rank - 1], self.dtype)
        self.keys, self.values, *self.mask = (operands.elements(x) for x in (k, v, *mask))
        *self.heads, self.query, self.feature = map(Var, sizes_of(q))
        self.key, self.output = map(Var, sizes_of(v)[-2:])

    def _position(self, x: Value, *last: Var) -> list[Index]:
        """In an operand that broadcasts, or whose heads each serve a group of the query's."""
        position = []
        for var, size in zip([*self.heads, *last][-x.rank :], sizes_of(x), strict=bool(x.rank)):
            is_grouped = var in self.heads[-1:] and size != var.extent and x in self.node.operands[1:3]
            position.append(ZERO if size == 1 else var.index // (var.extent // size) if is_grouped else var.index)
        return position

    def write(self, module: Module, *epilogues: Epilogue | None) -> list[Launch]:
        dtype, processor, (_, k, v, *_) = self.dtype, module.processor, self.node.operands
        queries, keys, depth, outputs = (var.extent for var in (self.query, self.key, self.feature, self.output))
        scoring, mixing = (Tile.for_columns(processor, columns, dtype) for columns in (keys, outputs))
        rows, lanes = min(scoring.rows, mixing.rows), scoring.lanes
        scoring, mixing = replace(scoring, rows=rows), replace(mixing, rows=rows)
        tiles, heads = ceil_div(queries, rows), product(var.extent for var in self.heads)
        wanted = minimum(ceil_div(tiles, 4), ceil_div(2 * processor.cores, maximum(heads, 1)))
        block = Var(maximum(ceil_div(tiles, _TILES_PER_BLOCK), wanted))
        most_keys = min(-(-keys.high // scoring.width) * scoring.width, _KEYS_PER_BLOCK)
        most_rows = min(queries.high, _TILES_PER_BLOCK * rows)
        key_panel, value_panel = (depth.estimate + lanes) * scoring.width, most_keys * mixing.width
        value_panels = ceil_div(outputs, mixing.width).estimate
        score_stride, sum_stride = most_keys + lanes, value_panels * mixing.width
        key_element = self.keys(self._position(k, self.key, self.feature))
        value_element = self.values(self._position(v, self.key, self.output))

        with Kernel(module, "attention") as kernel:
            size = kernel.index
            table, weight_rows, packed_keys, packed_values, scores, sums, largest, totals = kernel.scratch(
                (I64, rows),
                (I64, rows),
                (dtype, most_keys // scoring.width * key_panel),
                (dtype, value_panels * value_panel),
                (dtype, rows * score_stride),
                (dtype, most_rows * sum_stride),
                (dtype, most_rows),
                (dtype, most_rows),
            )
            for i in range(rows):
                weight_rows[i] = (scores + i * score_stride).address
            for unit in kernel.units(*self.heads, block):
                first_tile, end_tile = share(unit.values[block], size(block.extent), size(tiles))
                first, end = (share(number, size(tiles), size(queries))[0] for number in (first_tile, end_tile))
                end_key = smaller(size(keys), end) if self.causal else size(keys)
                for start in loop(0, 1 if keys.high <= _KEYS_PER_BLOCK else larger(end_key, 1), _KEYS_PER_BLOCK):
                    count = smaller(end_key - start, _KEYS_PER_BLOCK)
                    for j in loop(0, count, scoring.width):
                        panel = packed_keys + j // scoring.width * key_panel
                        pack(
                            kernel,
                            scoring,
                            key_element,
                            unit,
                            (self.feature, literal(0), size(depth)),
                            (self.key, start + j),
                            panel,
                        )
                    for j in loop(value_panels):
                        panel = packed_values + j * value_panel
                        pack(
                            kernel,
                            mixing,
                            value_element,
                            unit,
                            (self.key, start, count),
                            (self.output, j * mixing.width),
                            panel,
                        )
                    for number in loop(first_tile, end_tile):
                        top, bottom = share(number, size(tiles), size(queries))
                        height, heights = bottom - top, scoring.heights(queries)
                        seen = larger(smaller(count, bottom - start), 0) if self.causal else count
                        for row in loop(height):
                            offset = self.queries.offset([*(var.index for var in (*self.heads, self.query)), ZERO])
                            table[row] = (
                                kernel.reading(self.queries.buffer) + size(offset, unit.at(self.query, top + row))
                            ).address
                        for j in loop(0, seen, scoring.width):
                            panel = packed_keys + j // scoring.width * key_panel
                            scoring.multiply(
                                height, heights, table, panel, size(depth), scores + j, stride=score_stride
                            )
                        for row in loop(top, bottom):
                            state = largest + (row - first), totals + (row - first), sums + (row - first) * sum_stride
                            self._weigh(
                                kernel,
                                unit.at(self.query, row),
                                scores + (row - top) * score_stride,
                                start,
                                seen,
                                *state,
                                sum_stride,
                            )
                        for j in loop(value_panels):
                            own = sums + (top - first) * sum_stride + j * mixing.width
                            mixing.multiply(
                                height,
                                heights,
                                weight_rows,
                                packed_values + j * value_panel,
                                seen,
                                own,
                                stride=sum_stride,
                                adds=start,
                            )
                for row in loop(end - first):
                    self._finish(
                        kernel,
                        unit.at(self.query, first + row),
                        largest[row],
                        totals[row],
                        sums + row * sum_stride,
                        *epilogues,
                    )
        flops = product([2, heads, queries, keys, depth + outputs]) // (2 if self.causal else 1)
        return [
            kernel.launch(
                Description("attention", flops), flops.estimate / 32 / max((heads * block.extent).estimate, 1)
            )
        ]

    def _bias(self) -> Expr | None:
        if not self.mask:
            return None
        element = self.mask[0](self._position(self.node.operands[3], self.query, self.key))
        return element if element.dtype.is_bool else converted(element, self.dtype)

    def _weigh(
        self,
        kernel: Kernel,
        row: Point,
        scores: Pointer,
        start: Val,
        count: Val,
        largest: Pointer,
        total: Pointer,
        sums: Pointer,
        width: int,
    ) -> None:
        """Turns one row of scores into weights. A NaN is left out of the largest score, but spoils the total."""
        lanes, bias = kernel.processor.lanes(self.dtype), self._bias()
        own = larger(smaller(count, row.values[self.query] + 1 - start), 0) if self.causal else count
        running = Variable(literal(-math.inf, self.dtype, lanes))
        for j, mask in strips(0, own, lanes, exact=not self.causal and self.key.extent % lanes == 0):
            score = (scores + j).load(lanes)
            added = None if bias is None else kernel.evaluate(bias, row.vector(self.key, start + j, lanes, mask))
            if added is not None and added.dtype.is_bool:
                added = select(added, literal(0, self.dtype), -math.inf)
            score = score * self.scale if added is None else fma(score, self.scale, added)
            score = score if mask is None else select(mask, score, -math.inf)
            (scores + j).store(score)
            running.set(larger(running.get(), score))
        peak = across(running.get(), larger)
        peak = peak if start.known == 0 else larger(peak, select(start > 0, largest[0], -math.inf))
        shift = select(peak.eq(-math.inf), 0, peak)
        running.set(0)
        for j in loop(0, own, lanes):
            weight = exp_of_nonpositive((scores + j).load(lanes) - shift)
            (scores + j).store(weight)
            running.set(running.get() + weight)
        for j in loop((own + (lanes - 1)) & -lanes, count, lanes) if self.causal else ():
            (scores + j).store(literal(0, self.dtype, lanes))
        weights = Variable(across(running.get(), Val.__add__))
        if start.known != 0:
            with when(start > 0):
                fading = exp_of_nonpositive(largest[0] - shift)
                weights.set(fma(total[0], fading, weights.get()))
                for vector in (sums + i for i in range(0, width, lanes)):
                    vector.store(vector.load(lanes) * fading)
        largest[0], total[0] = peak, weights.get()

    def _finish(
        self, kernel: Kernel, row: Point, largest: Val, total: Val, sums: Pointer, *epilogues: Epilogue | None
    ) -> None:
        position, (output, log_total) = [var.index for var in (*self.heads, self.query)], epilogues
        total = select(total.eq(0), 1, total)
        if output:
            output, lanes = output.at([*position, self.output.index]), kernel.processor.lanes(self.dtype)
            for point in kernel.vectors(self.output, row, lanes):
                output(kernel, point, (sums + point.values[self.output]).load(lanes) * (1 / total))
        if log_total:
            log_total.at(position)(kernel, row, select(largest.eq(-math.inf), 0, largest) + log(total))
