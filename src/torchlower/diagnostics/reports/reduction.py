"""Shrinks a failing program."""

import bisect
import time
from collections.abc import Callable

from torch import fx

from torchlower.errors import Location, LoweringError
from torchlower.frontends.pytorch.capture.graphs import subgraph, walk
from torchlower.frontends.pytorch.capture.locations import locate
from torchlower.frontends.pytorch.capture.program import Program
from torchlower.frontends.pytorch.capture.slices import around, calls, extract, neighbourhoods, values_of

BUDGET = 20.0  # seconds of trials, after which the smallest failing graph so far is taken


def smallest_failing(program: Program, error: LoweringError, attempt: Callable[[Program], object]) -> Program | None:
    """A part of the program on which `attempt` fails as `error` says, or `None` if not even the whole does."""
    deadline, wanted = time.monotonic() + BUDGET, _kinds(error)[0]

    def fails(part: Program) -> bool:
        try:
            if time.monotonic() < deadline or part is program:
                attempt(part)
        except LoweringError as other:
            return other.stage == error.stage and wanted in _kinds(other)
        return False

    def grown(seeds: list[fx.Node]) -> Program | None:
        parts = (around(program, seed, nodes).program for seed in seeds for nodes in neighbourhoods([seed]))
        return next(filter(fails, parts), None)

    if (found := grown(_suspects(program.graph, error.problems[0].location))) is not None:
        return found
    if not fails(program):
        return None
    nodes, smallest = calls(program.graph), program

    def prefix_fails(last: int) -> bool:
        nonlocal smallest
        before = set(nodes[: last + 1])
        live = [node for node in nodes[: last + 1] if not before.issuperset(node.users)]
        part = extract(program, before, list(dict.fromkeys(value for node in live for value in values_of(node))))
        smallest = part.program if (failed := fails(part.program)) else smallest
        return failed

    culprit = bisect.bisect_left(range(len(nodes)), True, key=prefix_fails)
    return grown(nodes[culprit : culprit + 1]) or smallest


def _kinds(error: LoweringError) -> list[tuple[str, str]]:
    """What stays the same in a smaller program. Later words of a reason hold names, sizes and positions."""
    return [(p.location.operator, " ".join(p.reason.split()[:4])) for p in error.problems]


def _suspects(graph: fx.Graph, location: Location) -> list[fx.Node]:
    """The nodes that a location can mean, innermost first, and then those whose branches or bodies hold them."""

    def is_meant(node: fx.Node) -> bool:
        place = locate(node)
        return node.op == "call_function" and (place.node, place.line) == (location.node, location.line)

    meant = [node for node in walk(graph) if is_meant(node)]
    meant.sort(key=lambda node: locate(node).operator != location.operator)
    holders = [node for node in graph.nodes if (inner := subgraph(node)) and any(map(is_meant, walk(inner)))]
    return meant[:4] + [user for holder in holders for user in holder.users]
