"""Shares rows evenly among tiles, and tiles among blocks: 20 rows are four tiles of 5, and not 6, 6, 6 and 2."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torchlower.engines.native.algebra.index import Index, Var, ceil_div, maximum
from torchlower.engines.native.codegen.kernel import Kernel, Point
from torchlower.engines.native.codegen.language import I64, Number, Val, as_val, larger, literal, loop, smaller
from torchlower.ir import DType


def share(part: Number, parts: Number, total: Number) -> tuple[Val, Val]:
    """The start and the end of one of `parts` nearly equal parts."""
    part, parts, total = map(as_val, (part, parts, total))
    if parts.known == 1:
        return literal(0), total
    return _edge(part, parts, total), _edge(part + 1, parts, total)


def _edge(part: Val, parts: Val, total: Val) -> Val:
    """Where a part starts, or for the one after the last, where all end."""
    return (
        part * total if parts.known == 1 else ((part * total).to(DType.U64) // larger(parts, 1).to(DType.U64)).to(I64)
    )


class Span(NamedTuple):
    """The rows of one tile."""

    first: Val
    end: Val
    heights: Sequence[int]  # all that it may have, tallest first
    number: Val  # among the tiles of its block
    among: Val
    usually_among: int

    @staticmethod
    def whole(first: Val, limit: Val, height: int) -> "Span":
        """A tile that is computed at its full height, although only its rows before `limit` count."""
        return Span(first, smaller(first + height, limit), [height], literal(0), literal(1), 1)

    @property
    def height(self) -> Val:
        return self.end - self.first


class Block:
    """The block that `var` has at a point, of `rows` that are cut into tiles of at most `height`."""

    def __init__(self, kernel: Kernel, point: Point, var: Var, rows: Index, height: int) -> None:
        tiles = ceil_div(rows, height)
        self._usual = (tiles // maximum(var.extent, 1)).estimate
        self._heights: Sequence[int] = range(height, 0, -1)
        if rows.known and tiles.known:
            self._heights = sorted({rows.known // tiles.known, -(-rows.known // tiles.known)}, reverse=True)
        self._sharing = kernel.index(tiles), kernel.index(rows)
        self._tiles = share(point.values[var], kernel.index(var.extent), self._sharing[0])
        self.first, self.end = (_edge(number, *self._sharing) for number in self._tiles)

    def tiles(self) -> Iterator[Span]:
        first, end = self._tiles
        for number in loop(first, end):
            yield Span(*share(number, *self._sharing), self._heights, number - first, end - first, self._usual)
