"""Attention, without its matrix of scores ever being stored.

A unit is a block of one head's queries. It packs a block of keys and values, and takes a tile of queries at a time
through scores, weights and their product with the values. Each row keeps its largest score and its sum of weights, by
which earlier blocks of keys are rescaled.
"""

import functools
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from torchlower.engines.native.algebra.expressions import Expr, load
from torchlower.engines.native.algebra.formulas import sizes_of
from torchlower.engines.native.algebra.index import ZERO, Index, Var, ceil_div, maximum, minimum, product
from torchlower.engines.native.codegen.elementary import exp_of_nonpositive, log
from torchlower.engines.native.codegen.kernel import Kernel, Point
from torchlower.engines.native.codegen.language import (
    I64,
    Module,
    Number,
    Val,
    Variable,
    across,
    current,
    first_lanes,
    fma,
    larger,
    literal,
    loop,
    only_if,
    select,
    smaller,
    strips,
)
from torchlower.engines.native.codegen.narrow_floats import as_factor
from torchlower.engines.native.codegen.operations import convert
from torchlower.engines.native.codegen.pointers import Pointer
from torchlower.engines.native.kernels.blocks import Block, Span, share
from torchlower.engines.native.kernels.template import Epilogue, Operands, Template, prefetch
from torchlower.engines.native.kernels.tiles import BF16, Tile, pack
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
    return fits_template(node, q, k, v, node.results[0], mask)


def fits_template(node: Node, q: Value, k: Value, v: Value, output: Value, mask: Sequence[Value]) -> bool:
    has_heads = all(type(width) is int and 0 < width <= _WIDEST_HEAD for width in (q.shape[-1], v.shape[-1]))
    is_plain = q.dtype in (DType.F32, DType.F64) and q.dtype is k.dtype is v.dtype is output.dtype
    is_shaped = output.shape[:-1] == q.shape[:-1] and k.shape[-2] == v.shape[-2] and q.shape[-1] == k.shape[-1]
    return (
        has_heads
        and is_plain
        and is_shaped
        and isinstance(node["attributes"]["scale"], float | int | None)
        and len(mask) < 2
    )


class _Row(NamedTuple):
    """One query's part of the scratch."""

    point: Point
    scores: Pointer
    weights: Pointer
    sums: Pointer  # of its weighted values
    width: int
    total: Pointer  # of its weights, lane by lane
    largest: Pointer


class Attention(Template):
    """With `may_round`, the factors of both products are rounded to bf16."""

    def __init__(self, node: Node, operands: Operands, may_round: bool = False) -> None:
        super().__init__(node)
        q, k, v, *mask = node.operands
        self.in_pairs = may_round and q.shape[-1] % 2 == 0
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

    @functools.cached_property
    def _key_element(self) -> Expr:
        return self.keys(self._position(self.node.operands[1], self.key, self.feature))

    @functools.cached_property
    def _value_element(self) -> Expr:
        return self.values(self._position(self.node.operands[2], self.key, self.output))

    def write(self, module: Module, *epilogues: Epilogue | None) -> list[Launch]:
        dtype, processor = self.dtype, module.processor
        queries, keys, depth, outputs = (var.extent for var in (self.query, self.key, self.feature, self.output))
        scoring, mixing = (Tile.for_columns(processor, columns, dtype) for columns in (keys, outputs))
        rows, lanes = min(scoring.rows, mixing.rows), scoring.lanes
        scoring, mixing = (replace(x.paired() if self.in_pairs else x, rows=rows) for x in (scoring, mixing))
        tiles, heads = ceil_div(queries, rows), product(var.extent for var in self.heads)
        wanted = minimum(ceil_div(tiles, 4), ceil_div(2 * processor.cores, maximum(heads, 1)))
        block = Var(maximum(ceil_div(tiles, _TILES_PER_BLOCK), wanted))
        most_keys = min(-(-keys.high // scoring.width) * scoring.width, _KEYS_PER_BLOCK)
        most_rows = min(tiles.high, _TILES_PER_BLOCK) * rows
        key_panel, value_panel = (depth.estimate + 2 * lanes) * scoring.width, most_keys * mixing.width
        value_panels = ceil_div(outputs, mixing.width).estimate
        score_stride, width = most_keys + lanes, value_panels * mixing.width
        stride = width + 2 * lanes
        key, value = self._key_element, self._value_element
        query = self.queries.offset([*(var.index for var in (*self.heads, self.query)), ZERO])

        with Kernel(module, "attention") as kernel:
            size = kernel.index
            query_rows, weight_rows, packed_keys, packed_values, scores, states, rounded = kernel.scratch(
                (I64, rows),
                (I64, rows),
                (scoring.stored, most_keys // scoring.width * key_panel),
                (mixing.stored, value_panels * value_panel + lanes * mixing.width),
                (dtype, rows * score_stride),
                (dtype, most_rows * stride),
                (BF16, rows * (score_stride + depth) * self.in_pairs),
            )
            for j in loop(0, rows * score_stride, lanes):  # a short tile weighs rows that it never scores
                (scores + j).store(literal(0, dtype, lanes))

            weights = rounded if self.in_pairs else scores

            def row(unit: Point, span: Span, i: Number) -> _Row:
                sums = states + span.number * (rows * stride) + i * stride
                point = unit.at(self.query, smaller(span.first + i, span.end - 1))
                own = scores + i * score_stride, weights + i * score_stride
                return _Row(point, *own, sums, width, sums + width, sums + (width + lanes))

            for i in range(rows):
                weight_rows[i] = (weights + i * score_stride).address
            for unit in kernel.units(*self.heads, block):
                own = Block(kernel, unit, block, queries, rows)
                end_key = smaller(size(keys), own.end) if self.causal else size(keys)
                for start in loop(0, 1 if keys.high <= _KEYS_PER_BLOCK else larger(end_key, 1), _KEYS_PER_BLOCK):
                    count, features = smaller(end_key - start, _KEYS_PER_BLOCK), (self.feature, literal(0), size(depth))
                    for j in loop(0, count, scoring.width):
                        panel = packed_keys + j // scoring.width * key_panel
                        pack(kernel, scoring, key, unit, features, (self.key, start + j), panel)
                    for j in loop(value_panels):
                        panel = packed_values + j * value_panel
                        pack(
                            kernel,
                            mixing,
                            value,
                            unit,
                            (self.key, start, count),
                            (self.output, j * mixing.width),
                            panel,
                        )
                    following = self._following(unit, start + _KEYS_PER_BLOCK, end_key)
                    for span in own.tiles():
                        self._prefetch(kernel, unit, span, following, epilogues[0])
                        seen = larger(smaller(count, span.end - start), 0) if self.causal else count
                        tile = [row(unit, span, i) for i in range(span.heights[0])]
                        for i, each in enumerate(tile):
                            address = kernel.reading(self.queries.buffer) + size(query, each.point)
                            if self.in_pairs:
                                address = _round(
                                    address, depth.estimate, rounded + (rows * score_stride + i * depth.estimate)
                                )
                            query_rows[i] = address.address
                        for j, vectors in _panels(seen, scoring):
                            panel = packed_keys + j // scoring.width * key_panel
                            scoring.multiply(
                                span, query_rows, panel, size(depth), scores + j, stride=score_stride, vectors=vectors
                            )
                        self._weigh(kernel, tile, start, seen)
                        for j in loop(value_panels):
                            panel, sums = packed_values + j * value_panel, tile[0].sums + j * mixing.width
                            mixing.multiply(span, weight_rows, panel, seen, sums, stride=stride, adds=start)
                for span in own.tiles():
                    for number in loop(span.height):
                        self._finish(kernel, row(unit, span, number), *epilogues)
        flops = product([2, heads, queries, keys, depth + outputs]) // (2 if self.causal else 1)
        units = max((heads * block.extent).estimate, 1)
        return [kernel.launch(Description("bf16 " * self.in_pairs + "attention", flops), flops.estimate / 32 / units)]

    def _following(self, unit: Point, key: Val, end_key: Val) -> Point:
        """Where the next block of keys is likely to start: further on in this head, or in the next."""
        is_last = key >= end_key
        for head in self.heads[-1:]:
            unit = unit.at(head, unit.values[head] + is_last.to(I64))
        return unit.at(self.key, select(is_last, 0, key)).at(self.feature, 0).at(self.output, 0)

    def _prefetch(self, kernel: Kernel, unit: Point, span: Span, following: Point, output: Epilogue | None) -> None:
        """A tile asks for its share of the following keys and values, the next tile's queries, and its own results."""
        depth, outputs = self.feature.extent.estimate, self.output.extent.estimate
        for j in loop(*share(span.number, span.among, smaller(kernel.index(self.key.extent), _KEYS_PER_BLOCK))):
            row = following.at(self.key, following.values[self.key] + j)
            prefetch(kernel, self._key_element, row, self.feature, depth)
            prefetch(kernel, self._value_element, row, self.output, outputs)
        position = [var.index for var in (*self.heads, self.query)]
        for i in loop(span.first, span.end):
            ahead = unit.at(self.query, i + span.height).at(self.feature, 0)
            prefetch(kernel, load(self.queries, [*position, self.feature.index]), ahead, self.feature, depth)
            if output:
                here = unit.at(self.query, i).at(self.output, 0)
                output.at([*position, self.output.index]).prefetch(kernel, here, self.output, outputs)

    def _score(self, kernel: Kernel, product: Val, point: Point) -> Val:
        mask = self.mask[0](self._position(self.node.operands[3], self.query, self.key)) if self.mask else None
        visible = point.values[self.query] + 1 - point.values[self.key] if self.causal else None
        return masked_score(kernel, product, point, self.scale, mask, visible)

    def _weigh(self, kernel: Kernel, rows: Sequence[_Row], start: Val, count: Val) -> None:
        """Turns scores into weights, for all rows together. A NaN is never the largest score, but spoils the total."""
        lanes = kernel.processor.lanes(self.dtype)
        running = [Variable(literal(-math.inf, self.dtype, lanes)) for _ in rows]
        for j, mask in strips(0, count, lanes, exact=not self.causal and self.key.extent % lanes == 0):
            for row, largest in zip(rows, running, strict=True):
                point = row.point.vector(self.key, start + j, lanes, mask)
                (row.scores + j).store(score := self._score(kernel, (row.scores + j).load(lanes), point))
                largest.set(larger(largest.get(), score))
        peaks = [Variable(across(largest.get(), larger)) for largest in running]
        totals = [Variable(literal(0, self.dtype, lanes)) for _ in rows]
        for _ in only_if(literal(False) if start.known == 0 else start > 0):
            for row, peak, total in zip(rows, peaks, totals, strict=True):
                peak.set(larger(peak.get(), row.largest[0]))
                fading = exp_of_nonpositive(row.largest[0] - _shift(peak.get()))
                total.set(row.total.load(lanes) * fading)
                for j in loop(0, row.width, lanes):
                    (row.sums + j).store((row.sums + j).load(lanes) * fading)
        shifts = [_shift(peak.get()) for peak in peaks]
        for j in loop(0, count, lanes):
            for row, shift, total in zip(rows, shifts, totals, strict=True):
                weight = exp_of_nonpositive((row.scores + j).load(lanes) - shift)
                (row.weights + j).store(as_factor(weight) if self.in_pairs else weight)
                total.set(total.get() + weight)
        for row, peak, total in zip(rows, peaks, totals, strict=True):
            row.largest.store(peak.get())
            row.total.store(total.get())

    def _finish(self, kernel: Kernel, row: _Row, *epilogues: Epilogue | None) -> None:
        position, (output, log_total) = [var.index for var in (*self.heads, self.query)], epilogues
        lanes = kernel.processor.lanes(self.dtype)
        total = across(row.total.load(lanes), operator.add)
        total = select(total.eq(0), 1, total)
        if output:
            output = output.at([*position, self.output.index])
            for point in kernel.vectors(self.output, row.point, lanes):
                output(kernel, point, (row.sums + point.values[self.output]).load(lanes) * (1 / total))
        if log_total:
            log_total.at(position)(kernel, row.point, _shift(row.largest[0]) + log(total))


def masked_score(
    kernel: Kernel, product: Val, point: Point, scale: float, mask: Expr | None, visible: Val | None
) -> Val:
    """Scales and masks a vector of products of a query and keys, of which a causal query sees the first `visible`."""
    score, dtype = product * scale, product.dtype
    if mask is not None:
        bias = kernel.evaluate(mask, point)
        bias = select(bias, literal(0, dtype), -math.inf) if bias.dtype.is_bool else convert(bias, dtype)
        score = fma(product, scale, bias)
    if visible is not None:
        score = select(first_lanes(visible, point.lanes), score, -math.inf)
    return score if point.mask is None else select(point.mask, score, -math.inf)


def _panels(count: Val, tile: Tile) -> Iterator[tuple[Val, int]]:
    """The first column of each panel, and how many of its vectors are needed."""
    rest = 0 if count.known is None else count.known % tile.width
    yield from ((j, tile.vectors) for j in loop(0, count.known - rest if rest else count, tile.width))
    if rest:
        yield literal(count.known - rest), -(-rest // tile.lanes)


def _round(source: Pointer, count: int, target: Pointer) -> Pointer:
    lanes = current().processor.lanes()
    for j, mask in strips(0, count, lanes):
        (target + j).store(as_factor((source + j).load(lanes, mask)), mask)
    return target


def _shift(largest: Val) -> Val:
    return select(largest.eq(-math.inf), 0, largest)
