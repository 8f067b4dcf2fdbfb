"""Scans and sorts, in which each element along an axis depends on the others."""

from torchlower.engines.native.algebra.formulas import sizes_of
from torchlower.engines.native.algebra.index import Var, ceil_div
from torchlower.engines.native.codegen.kernel import Kernel, identity
from torchlower.engines.native.codegen.language import (
    F32,
    F64,
    I64,
    Function,
    Module,
    Val,
    Variable,
    call,
    forever,
    loop,
    select,
    smaller,
    when,
)
from torchlower.engines.native.codegen.operations import convert, operate
from torchlower.engines.native.codegen.pointers import Pointer
from torchlower.engines.native.kernels.template import Epilogue, Operands, Template
from torchlower.engines.native.steps import Description, Launch
from torchlower.ir import DType, Node


class Scan(Template):
    """f32 is accumulated in f64, as in eager."""

    hosts = False

    def __init__(self, node: Node, operands: Operands) -> None:
        super().__init__(node)
        self.elements = operands.elements(node.operands[0], once=True)

    def write(self, module: Module, *epilogues: Epilogue | None) -> list[Launch]:
        assert epilogues[0] is not None
        dtype, combiner, axes = self.node.result.dtype, self.node["combiner"], [*map(Var, sizes_of(self.node.result))]
        position, scanned = [var.index for var in axes], axes[self.node["axis"]]
        element, epilogue = self.elements(position), epilogues[0].at(position)
        wide = F64 if dtype.compute is F32 and combiner in ("add", "mul") else dtype.compute
        is_across = scanned is not axes[-1] and axes[-1].extent != 1
        beside, lanes = (axes[-1], module.processor.lanes()) if is_across else (Var(1), 1)
        band = Var(ceil_div(beside.extent, lanes))
        with Kernel(module, "scan") as kernel:
            for unit in kernel.units(*(var for var in axes if var not in (scanned, beside)), band):
                start = unit.values[band] * lanes
                for column in kernel.vectors(
                    beside, unit, lanes, start, smaller(start + lanes, kernel.index(beside.extent))
                ):
                    total = Variable(identity(combiner, wide, lanes))
                    for point in kernel.nest([scanned], column):
                        total.set(
                            operate(combiner, wide, [total.get(), convert(kernel.evaluate(element, point), wide)])
                        )
                        epilogue(kernel, point, convert(total.get(), dtype))
        return [kernel.launch(Description("scan"), 4 * scanned.extent.estimate)]


def _rank(key: Val) -> Val:
    """An i64 that is ordered as the keys are: NaN after every number, and both zeros alike."""
    if not key.dtype.is_float:
        return key.to(I64) ^ -(2**63) if key.dtype is DType.U64 else key.to(I64)
    number = convert(key, F64)
    size = abs(number).bits
    return select(number.ne(number), 2**63 - 1, select(number < 0, -size, size))


def _write_merge_sort(module: Module) -> Function:
    """Sorts pairs of a rank and a position, from the bottom up. `spare` has room for as many."""
    with Function(module, "merge_sort", 3) as function:
        pairs, spare, count = function.parameters
        source, target, run = Variable(pairs), Variable(spare), Variable(1)
        with forever() as stop_if:
            old, new, length = Pointer.at(source.get()), Pointer.at(target.get()), run.get()
            stop_if(length >= count)
            for merge in loop((count + length * 2 - 1) // (length * 2)):
                start = merge * length * 2
                middle, end = smaller(start + length, count), smaller(start + length * 2, count)
                left, right = Variable(start), Variable(middle)
                for place in loop(start, end):
                    i, j = left.get(), right.get()
                    takes_right = (j < end) & (
                        (i >= middle) | (old[smaller(j, end - 1) * 2] < old[smaller(i, end - 1) * 2])
                    )
                    (new + place * 2).store((old + select(takes_right, j, i) * 2).load(2))
                    left.set(i + (~takes_right).to(I64))
                    right.set(j + takes_right.to(I64))
            source.set(new.address)
            target.set(old.address)
            run.set(length * 2)
        with when(source.get().ne(pairs)):
            for place in loop(count):
                (Pointer.at(pairs) + place * 2).store((Pointer.at(spare) + place * 2).load(2))
    return function


class Sort(Template):
    hosts = False

    def __init__(self, node: Node, operands: Operands) -> None:
        super().__init__(node)
        self.elements = [operands.elements(x) for x in node.operands]

    def write(self, module: Module, *epilogues: Epilogue | None) -> list[Launch]:
        axes = [*map(Var, sizes_of(self.node.operands[0]))]
        position, along = [var.index for var in axes], axes[self.node["axis"]]
        with Kernel(module, "sort") as kernel:
            pairs, spare = kernel.scratch((I64, 2 * along.extent), (I64, 2 * along.extent))
            count = kernel.index(along.extent)
            for unit in kernel.units(*(var for var in axes if var is not along)):
                for i in loop(count):
                    rank = _rank(kernel.evaluate(self.elements[0](position), unit.at(along, i)))
                    pairs[i * 2], pairs[i * 2 + 1] = ~rank if self.node["descending"] else rank, i
                call(module.helper(_write_merge_sort), pairs.address, spare.address, count)
                for i in loop(count):
                    for elements, epilogue in zip(self.elements, epilogues, strict=True):
                        if epilogue:
                            moved = kernel.evaluate(elements(position), unit.at(along, pairs[i * 2 + 1]))
                            epilogue.at(position)(kernel, unit.at(along, i), moved)
        return [kernel.launch(Description("sort"), 100 * along.extent.estimate)]
