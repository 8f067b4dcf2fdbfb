"""Branches, loops, assertions, and sizes that depend on data."""

from collections.abc import Sequence

from torchlower.ir import Graph, Node
from torchlower.targets.linalg.function import FunctionWriter, Tensor, uniform
from torchlower.targets.linalg.pointwise import HOST_TYPES
from torchlower.targets.linalg.scalars import type_of
from torchlower.targets.linalg.translations import translates, write_nodes
from torchlower.targets.text import quote
from torchlower.targets.writer import SSA


def write_assertion(w: FunctionWriter, condition: SSA, message: str) -> None:
    w.statement(f"cf.assert {condition}, {quote(message)}")


@translates("assert")
def _assert(w: FunctionWriter, node: Node, predicate: Tensor) -> list[SSA]:
    if w.module.options.assertions:
        write_assertion(w, w.scalar(predicate), node["message"])
    return []


@translates("bind_size")
def _bind_size(w: FunctionWriter, node: Node, x: Tensor) -> list[SSA]:
    w.known[node["symbol"]] = w.as_index(w.scalar(x))
    return []


@translates("cond")
def _cond(w: FunctionWriter, node: Node, predicate: Tensor, *operands: Tensor) -> list[SSA]:
    def run(region: Graph) -> list[SSA]:
        return [w.passed(result) for result in write_nodes(w, region, operands)]

    types = [type_of(result.type) for result in node.results]
    return w.branch(w.scalar(predicate), types, lambda: run(node["if_true"]), lambda: run(node["if_false"]))


@translates("while")
def _while(w: FunctionWriter, node: Node, *operands: Tensor) -> list[Tensor]:
    initial, invariant = operands[: len(node.results)], operands[len(node.results) :]
    is_scalar = [x.splat is not None and x.type.rank == 0 and x.type.dtype in HOST_TYPES for x in initial]

    def carry(tensors: Sequence[Tensor]) -> list[SSA]:
        return [w.scalar(x) if scalar else w.passed(x) for x, scalar in zip(tensors, is_scalar, strict=True)]

    def tensors(carried: Sequence[SSA]) -> list[Tensor]:
        entries = zip(initial, carried, is_scalar, strict=True)
        return [uniform(x.type, value) if scalar else Tensor(x.type, value) for x, value, scalar in entries]

    def run(region: str, carried: Sequence[SSA]) -> list[Tensor]:
        state = tensors(carried)
        w.varying.update(state)
        return write_nodes(w, node[region], [*state, *invariant])

    if node["trip_count"] is not None:
        stop = w.size(node["trip_count"])
        return tensors(w.count(w.index(0), stop, carry(initial), lambda _, *carried: carry(run("body", carried))))
    return tensors(w.loop(carry(initial), lambda *c: w.scalar(*run("condition", c)), lambda *c: carry(run("body", c))))
