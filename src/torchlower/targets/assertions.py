"""The checks on sizes that a function makes before it computes anything."""

from collections.abc import Sequence
from dataclasses import dataclass

from torchlower.ir import Graph, Size, sizes
from torchlower.ir.requirements import Requirement
from torchlower.ir.sizes import SizeSymbol
from torchlower.ir.verifier import observed_sizes


@dataclass(frozen=True)
class SizePlan:
    """How a function finds its symbols, and what it asserts of them.

    The target reads each of `reads` from its arguments. `definitions`, in order, then give the program's symbols
    from those. Requirements are in terms of both, and must not be simplified further: the ranges that
    simplification would assume are among the things checked.
    """

    reads: Sequence[tuple[SizeSymbol, int, int | None]]  # (symbol, argument, axis or None for the argument's value)
    definitions: Sequence[tuple[SizeSymbol, Size]]
    requirements: Sequence[Requirement]


def plan_sizes(graph: Graph) -> SizePlan:
    observed = [entry for entry in observed_sizes(graph) if not isinstance(entry[2], int)]
    reads = [(SizeSymbol(f"arg{i}.{axis}", -sizes.UNBOUNDED), i, axis) for i, axis, _ in observed]
    steps = sizes.solve_symbols([size for _, _, size in observed])
    definitions = [(s, sizes.floor_div(reads[at][0] - offset, scale)) for s, at, scale, offset in steps]
    exact = {at for _, at, scale, _ in steps if scale == 1}
    requirements = []
    for at, (argument, axis, size) in enumerate(observed):
        if at not in exact:
            place = f"argument {argument}" if axis is None else f"dimension {axis} of argument {argument}"
            requirements.append(Requirement(reads[at][0], "==", size, f"{place} must be {size}"))
    for symbol, _ in definitions:
        if symbol.lower > 0:
            requirements.append(Requirement(symbol.lower, "<=", symbol, f"{symbol} is below its range"))
        if symbol.upper < sizes.UNBOUNDED:
            requirements.append(Requirement(symbol, "<=", symbol.upper, f"{symbol} is above its range"))
    return SizePlan(reads, definitions, requirements + graph.requirements)
