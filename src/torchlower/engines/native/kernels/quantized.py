"""Products with packed integer weights, and lookups in them.

With rows of floats, a tile widens each weight in a register by the program's own formula. Rows that may be rounded
become bytes in groups of their own, and multiply the integer weights in the processor's dot product.
"""

import functools
import itertools
import operator
from collections.abc import Iterable, Sequence

from torchlower.engines.native.algebra.buffers import Buffer
from torchlower.engines.native.algebra.expressions import as_position, load
from torchlower.engines.native.algebra.formulas import converted, sizes_of
from torchlower.engines.native.algebra.index import ZERO, Var, as_index, ceil_div, clamp, product
from torchlower.engines.native.codegen.integer_products import GroupSum
from torchlower.engines.native.codegen.kernel import CACHE_LINE, Kernel
from torchlower.engines.native.codegen.language import (
    F32,
    I32,
    U8,
    Function,
    Module,
    Number,
    Val,
    Variable,
    call,
    fma,
    intrinsic,
    larger,
    literal,
    loop,
    reduce_lanes,
    select,
    shuffle,
    smaller,
)
from torchlower.engines.native.codegen.operations import convert
from torchlower.engines.native.codegen.pointers import Pointer
from torchlower.engines.native.kernels.blocks import EvenBlocks, GroupedBlocks, RowBlocks
from torchlower.engines.native.kernels.packed_weights import RUN, PackedWeights, Panels
from torchlower.engines.native.kernels.template import CacheKey, Epilogue, Operands, Template, opaque_load
from torchlower.engines.native.kernels.tiles import STREAM_DISTANCE, finish
from torchlower.engines.native.steps import Description, Launch
from torchlower.ir import DType, Node
from torchlower.passes.quantized.weights import GROUP

_GROUPS_PER_UNIT = 64
_CHAINS = 8  # multiply-adds that a core has in flight
_TALLEST_BLOCK = 32  # tiles
_SMALLEST_PEAK = 2.0**-120  # below it the inverse of the scale would overflow, and the group becomes zeros


class RoundRows(Template):
    """Quantizes a matrix to bytes, with a scale and a correction for each group of them.

    A NaN or an infinity makes its group's scale NaN.
    """

    fuses_epilogue = False

    def __init__(self, node: Node, operands: Operands) -> None:
        super().__init__(node)
        self.x = operands.elements(node.operands[0], once=True)

    def cache_key(self, module: Module) -> CacheKey:
        axes = [*map(Var, sizes_of(self.node.operands[0]))]
        return CacheKey(self.node["attributes"]["offset"], axes, [self.x([var.index for var in axes])])

    def write(self, module: Module, *epilogues: Epilogue | None) -> list[Launch]:
        integers, scales, corrections = epilogues
        assert integers and scales and corrections
        row, group, within = *map(Var, sizes_of(self.node.results[1])), Var(GROUP)
        position = [row.index, group.index * GROUP + within.index]
        element, stretch = converted(self.x(position), F32), Var(ceil_div(group.extent, _GROUPS_PER_UNIT))
        with Kernel(module, "round_rows") as kernel:
            for unit in kernel.units(row, stretch):
                first = unit.values[stretch] * _GROUPS_PER_UNIT
                for number in loop(first, smaller(first + _GROUPS_PER_UNIT, kernel.index(group.extent))):
                    point = unit.at(group, number)
                    x = kernel.evaluate(element, vector := point.vector(within, 0, GROUP)).splat(GROUP)
                    peak = reduce_lanes(abs(x).bits, larger).view(F32)  # as integers, a NaN is the largest
                    rounded = intrinsic("rint", x * select(peak > _SMALLEST_PEAK, 127 / peak, 0)).to(I32)
                    integers.at(position)(kernel, vector, rounded.to(DType.I8))
                    scales.at([row.index, group.index])(kernel, point, peak * (1 / 127) + (peak - peak))
                    correction = reduce_lanes(rounded, operator.add) * -self.node["attributes"]["offset"]
                    corrections.at([row.index, group.index])(kernel, point, correction)
        return [kernel.launch(Description("rounding"), 20 * min(group.extent.estimate, _GROUPS_PER_UNIT))]


class QuantizedProduct(Template):
    """Its operands are the rows, as floats or as `RoundRows` gives them, and last the ends of their groups, if any."""

    def __init__(self, node: Node, operands: Operands) -> None:
        super().__init__(node)
        self.operands, self.weights = operands, node["attributes"]["weights"]
        self.rounds = node.operands[0].dtype is DType.I8
        left, ends = node.operands[: 3 if self.rounds else 1], node.operands[3 if self.rounds else 1 :]
        self.left = [operands.contiguous(x, [0, 1], x.dtype if self.rounds else F32) for x in left]
        self.ends = [operands.contiguous(x, [0], x.dtype) for x in ends]

    def cache_key(self, module: Module) -> CacheKey:
        panels, row = self.weights.panels(module.processor), Var(sizes_of(self.node.result)[0])
        reads = [*(load(x, [row.index, ZERO]) for x in self.left), *(load(x, [row.index]) for x in self.ends)]
        return CacheKey(panels, [row], [opaque_load(_buffer(self.operands, self.weights, panels)), *reads])

    def write(self, module: Module, *epilogues: Epilogue | None) -> list[Launch]:
        assert epilogues[0] is not None
        weights: PackedWeights = self.weights
        processor, panels = module.processor, weights.panels(module.processor)
        m, n = map(Var, sizes_of(self.node.result))
        epilogue = epilogues[0].at([m.index, n.index])
        panel, matrix = Var(ceil_div(n.extent, panels.width)), Var(len(weights.integers))
        method = GroupSum.on(processor, weights.bits) if self.rounds else None
        height = _tile_height(processor.registers, panels.vectors, self.rounds)
        row_bytes = panels.depth * (1 if self.rounds else 4)
        tallest = min(max(processor.cache_bytes // 3 // (height * row_bytes), 4), _TALLEST_BLOCK)
        blocks: RowBlocks = EvenBlocks(matrix, ceil_div(m.extent, height * tallest), m.extent, height)
        if self.ends:
            blocks = GroupedBlocks(matrix, self.ends[0], m.extent, height, tallest)
        with Kernel(module, "quantized_product") as kernel:
            (sums,) = kernel.scratch((F32, height * panels.width))
            for unit, block in blocks.of(kernel, panel):
                start = kernel.index((matrix.index * panel.extent + panel.index) * panels.bytes, unit)
                right = kernel.reading(_buffer(self.operands, weights, panels)) + start
                column = unit.values[panel] * panels.width
                for span in block.tiles():
                    row = unit.at(m, span.first)
                    left = [kernel.reading(x.buffer) + kernel.index(x.offset([m.index, ZERO]), row) for x in self.left]
                    for each in span.switch_on_height():
                        tile = module.helper(_write_tile, panels, method, each)
                        call(tile, *(x.address for x in (right, sums, *left)))
                    where = (m, span.first, span.end), (n, column)
                    finish(kernel, epilogue, unit, *where, sums, panels.width, self.node.result.dtype)
        flops = product([2, m.extent, n.extent, panels.depth])
        return [kernel.launch(Description(f"int{weights.bits} product", flops), panels.bytes / 8)]


class QuantizedRows(Template):
    """Looks up rows of a table in its panels, so that a product with the same weights needs no second copy."""

    def __init__(self, node: Node, operands: Operands) -> None:
        super().__init__(node)
        self.operands, self.weights = operands, node["attributes"]["weights"]
        self.indices = operands.elements(node.operands[0])

    def write(self, module: Module, *epilogues: Epilogue | None) -> list[Launch]:
        assert epilogues[0] is not None
        panels: Panels = self.weights.panels(module.processor)
        row, group, run, k = Var(sizes_of(self.node.result)[0]), *map(Var, (panels.groups, panels.group // RUN, RUN))
        epilogue = epilogues[0].at([row.index, group.index * panels.group + run.index * RUN + k.index])
        found = clamp(as_position(self.indices([row.index])), as_index(self.weights.integers.shape[1] - 1))
        with Kernel(module, "quantized_rows") as kernel:
            for unit in kernel.units(row):
                panel = kernel.reading(_buffer(self.operands, self.weights, panels))
                panel += kernel.index(found // panels.width * panels.bytes, unit)
                column = kernel.index(found % panels.width, unit)
                for point in kernel.nest([group, run], unit):
                    own = panel + point.values[group] * panels.group_bytes
                    stored = _gathered(
                        [panels.read_integers(panels.run(own, point.values[run]), i, column, 1) for i in range(RUN)]
                    )
                    weights = panels.weights(stored, panels.read_parameters(own, column, 1))
                    epilogue(kernel, point.vector(k, 0, RUN), convert(weights, self.node.result.dtype))
        return [kernel.launch(Description(f"int{panels.bits} lookup"), 8 * panels.depth)]


def _gathered(scalars: Sequence[Val]) -> Val:
    vector = scalars[0].splat(len(scalars))
    for at, scalar in enumerate(scalars[1:], 1):
        picks = [vector.lanes + i if i == at else i for i in range(vector.lanes)]
        vector = shuffle(vector, scalar.splat(vector.lanes), picks)
    return vector


def _buffer(operands: Operands, weights: PackedWeights, panels: Panels) -> Buffer:
    return operands.packed(weights.integers, weights, weights.buffer(panels))


def _tile_height(registers: int, vectors: int, rounds: bool) -> int:
    """With integer products, each sum takes two registers, unless there are too few to keep the floats in."""
    return (registers * 3 // 8 if rounds and registers > 16 else registers // 2) // vectors


def _write_tile(module: Module, panels: Panels, method: GroupSum | None, height: int) -> Function:
    with Function(module, f"int{panels.bits}_tile{height}", 5 if method else 3) as function:
        right, target, *left = function.parameters
        sums = [[Variable(literal(0, F32, panels.lanes)) for _ in range(panels.vectors)] for _ in range(height)]
        for number in loop(panels.groups):
            group = Pointer.at(right, U8) + number * panels.group_bytes
            if method:
                _add_rounded(panels, method, group, number, left, sums)
            else:
                _add_floats(panels, group, Pointer.at(left[0], F32) + number * panels.group, sums)
        for at, total in enumerate(total for row in sums for total in row):
            (Pointer.at(target, F32) + at * panels.lanes).store(total.get())
    return function


def _prefetch(start: Pointer, count: int) -> None:
    """Panels lie in the order of their use, so the way ahead leads into the next one, or into the next layer's."""
    for offset in range(0, count, CACHE_LINE):
        (start.view(U8) + (STREAM_DISTANCE + offset)).prefetch()


def _add_rounded(
    panels: Panels, method: GroupSum, group: Pointer, number: Val, left: Sequence[Val], sums: list[list[Variable]]
) -> None:
    lanes, columns = panels.lanes, range(0, panels.width, panels.lanes)
    words = Pointer.at(left[0], I32) + number * (GROUP // 4)
    scales, corrections = Pointer.at(left[1], F32) + number, Pointer.at(left[2], I32) + number
    _prefetch(group, panels.group_bytes)
    starts = [method.start(corrections[i * panels.groups], lanes) for i in range(len(sums))]
    totals = [[Variable(start) for _ in columns] for start in starts]
    # Without a dot product, an unrolled tile of several rows spills most of its products from the registers.
    is_unrolled = method.method != "pairs" or len(sums) == 1
    runs: Iterable[Number] = range(GROUP // RUN) if is_unrolled else loop(GROUP // RUN)
    for run in runs:
        for half in range(2):
            right = [panels.read_words(panels.run(group, run), half, j, lanes) for j in columns]
            for i, row in enumerate(totals):
                factors = (words + run * 2)[i * panels.depth // 4 + half]
                for total, weights in zip(row, right, strict=True):
                    total.set(method.add(total.get(), weights, factors))
    weight_scales = [convert(panels.read_parameters(group, j, lanes)[0], F32) for j in columns]
    for i, row in enumerate(totals):
        scale, correction = scales[i * panels.groups], corrections[i * panels.groups]
        for total, weight_scale, running in zip(row, weight_scales, sums[i], strict=True):
            running.set(fma(method.finish(total.get(), correction).to(F32), weight_scale * scale, running.get()))


def _add_floats(panels: Panels, group: Pointer, left: Pointer, sums: list[list[Variable]]) -> None:
    columns = range(0, panels.width, panels.lanes)
    parameters = [panels.read_parameters(group, j, panels.lanes) for j in columns]
    _prefetch(group, panels.group_bytes - panels.group // RUN * panels.run_bytes)
    ways = max(_CHAINS // (len(sums) * panels.vectors), 1)  # a short tile would wait for each sum in turn
    chains = [
        sums,
        *([[Variable(literal(0, F32, panels.lanes)) for _ in row] for row in sums] for _ in range(ways - 1)),
    ]
    for number in loop(panels.group // RUN):
        _prefetch(run := panels.run(group, number), panels.run_bytes)
        for k in range(RUN):
            stored = [panels.read_integers(run, k, j, panels.lanes) for j in columns]
            right = [convert(panels.weights(*pair), F32) for pair in zip(stored, parameters, strict=True)]
            for i, row in enumerate(chains[k % ways]):
                factor = (left + number * RUN)[i * panels.depth + k]
                for total, weights in zip(row, right, strict=True):
                    total.set(fma(factor, weights, total.get()))
    for total, *others in zip(*map(itertools.chain.from_iterable, chains), strict=True):
        total.set(functools.reduce(operator.add, (x.get() for x in others), total.get()))
