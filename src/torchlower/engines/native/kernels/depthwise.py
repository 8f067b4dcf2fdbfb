"""Convolutions in which each channel has a filter of its own. Vectors run along the channels."""

import itertools
import math

from torchlower.engines.native.algebra.expressions import TRUE, both, within
from torchlower.engines.native.algebra.formulas import sizes_of
from torchlower.engines.native.algebra.index import ZERO, Index, Var, ceil_div, maximum, minimum, product, unflatten
from torchlower.engines.native.codegen.kernel import Kernel, Point
from torchlower.engines.native.codegen.language import Module, Variable, fma, literal, loop, only_if, select
from torchlower.engines.native.codegen.operations import convert
from torchlower.engines.native.codegen.pointers import Pointer
from torchlower.engines.native.kernels.template import Epilogue, Operands, Template
from torchlower.engines.native.steps import Description, Launch
from torchlower.ir import Node

_WIDEST_FILTER = 32


def is_depthwise(node: Node) -> bool:
    weights = node.operands[1]
    is_small = weights.type.is_static and weights.shape[-3] <= _WIDEST_FILTER
    return is_small and weights.shape[-2:] == (1, node["groups"]) and node["groups"] > 1 and node.result.dtype.is_float


class Depthwise(Template):
    """A unit is a strip of pixels along the last axis, whose sums stay in registers and share what they load."""

    def __init__(self, node: Node, operands: Operands) -> None:
        super().__init__(node, operands)
        self.dtype = node.result.dtype.compute
        self.x, self.weights = (operands.contiguous(value, [value.rank - 1], self.dtype) for value in node.operands)
        self.zeros = operands.zeros(self.dtype, node["groups"])

    def write(self, module: Module, *epilogues: Epilogue | None) -> list[Launch]:
        assert epilogues[0] is not None
        node, lanes = self.node, module.processor.lanes(self.dtype)
        *lead, width, channels = sizes_of(node.result)
        *rows, columns = window = node.operands[1].shape[:-2]
        longest = module.processor.registers // 2 - 2
        length = min(longest, 8) if not width.known else -(-width.known // -(-width.known // longest))
        outer, strip, channel, row = (
            [*map(Var, lead)],
            Var(ceil_div(width, length)),
            Var(channels),
            Var(math.prod(rows)),
        )
        first = maximum(minimum(strip.index * length, width - length), 0)  # the last strip overlaps the one before it
        stride, dilation, (low, _) = (node[name][-1] for name in ("strides", "dilations", "padding"))
        axes = zip(
            outer[1:], unflatten(row.index, rows), node["strides"], node["dilations"], node["padding"], strict=False
        )
        above = [var.index * step + tap * spread - pair[0] for var, tap, step, spread, pair in axes]
        _, *heights, input_width, _ = sizes_of(node.operands[0])
        has_row = TRUE
        for at, size in zip(above, heights, strict=True):
            has_row = both(has_row, within(at, size))
        readers: dict[int, list[tuple[int, int]]] = {}  # for each pixel of the input, who multiplies it by which tap
        for pixel, tap in itertools.product(range(length), range(columns)):
            readers.setdefault(pixel * stride + tap * dilation - low, []).append((pixel, tap))

        with Kernel(module, "depthwise") as kernel:

            def input_pixel(column: Index, point: Point) -> Pointer:
                offset = self.x.offset([outer[0].index, *above, column, ZERO])
                pixel, is_inside = (
                    kernel.reading(self.x.buffer) + kernel.index(offset, point),
                    within(column, input_width),
                )
                if is_inside is TRUE:
                    return pixel
                zeros = kernel.reading(self.zeros).address
                return Pointer.at(select(kernel.evaluate(is_inside, point), pixel.address, zeros), self.dtype)

            for unit in kernel.units(*outer, strip):
                for point in kernel.vectors(channel, unit, lanes):
                    sums = [Variable(literal(0, self.dtype, lanes)) for _ in range(length)]
                    for number in loop(math.prod(rows)):
                        at = point.first_lane.at(row, number)
                        for _ in only_if(kernel.evaluate(has_row, at)):
                            taps = [
                                self.weights.offset([*unflatten(row.index, rows), ZERO + tap, ZERO, channel.index])
                                for tap in range(columns)
                            ]
                            weights = [
                                (kernel.reading(self.weights.buffer) + kernel.index(tap, at)).load(lanes, point.mask)
                                for tap in taps
                            ]
                            for shift, uses in sorted(readers.items()):
                                x = (input_pixel(first * stride + shift, at) + at.values[channel]).load(
                                    lanes, point.mask
                                )
                                for pixel, tap in uses:
                                    sums[pixel].set(fma(x, weights[tap], sums[pixel].get()))
                    for pixel, total in enumerate(sums):
                        epilogue = epilogues[0].at([*(var.index for var in outer), first + pixel, channel.index])
                        exists = TRUE if width.low >= length else within(first + pixel, width)
                        for _ in only_if(kernel.evaluate(exists, unit)):
                            epilogue(kernel, point, convert(total.get(), node.result.dtype))
        flops = product([2, *node.result.shape, *window])
        return [kernel.launch(Description("depthwise", flops), length * math.prod(window) * channels.estimate / lanes)]
