"""Branches, loops, assertions, and sizes that depend on data."""

from dataclasses import replace

from torchlower.ir import Graph, Node
from torchlower.targets.linalg import loops
from torchlower.targets.linalg.function import FunctionWriter, Tensor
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
def _cond(w: FunctionWriter, node: Node, predicate: Tensor, *operands: Tensor) -> list[Tensor]:
    arms = (lambda name=name: write_nodes(w, node[name], operands) for name in ("if_true", "if_false"))
    return loops.branch(w, w.scalar(predicate), [result.type for result in node.results], *arms)


@translates("while")
def _while(w: FunctionWriter, node: Node, *operands: Tensor) -> list[Tensor]:
    initial, invariant = operands[: len(node.results)], operands[len(node.results) :]
    body: Graph = node["body"]
    updates = _final_updates(body) if loops.flow(w) is w else {}
    needed = [updates[at].operands[1:] if at in updates else [x] for at, x in enumerate(body.results)]
    nodes = [inner for inner in body.nodes if inner not in updates.values()]
    before_updates = replace(body, nodes=nodes, results=[x for values in needed for x in values])

    def step(*carried: Tensor) -> list[Tensor | loops.Window]:
        tensors = iter(write_nodes(w, before_updates, [*carried, *invariant]))
        taken = [[next(tensors) for _ in values] for values in needed]
        return [loops.Window(x, starts) if at in updates else x for at, (x, *starts) in enumerate(taken)]

    def condition(*carried: Tensor) -> SSA:
        return w.scalar(*write_nodes(w, node["condition"], [*carried, *invariant]))

    if node["trip_count"] is None:
        return loops.iterate(w, initial, condition, step, list(updates))
    return loops.repeat(w, w.size(node["trip_count"]), initial, lambda _, *carried: step(*carried), list(updates))


def _final_updates(body: Graph) -> dict[int, Node]:
    """The results that replace a part of their own old value, which needs no copy of the rest."""
    users = body.users()

    def is_in_place(update: Node, at: int) -> bool:
        whole, part = update.operands[:2]
        is_window = part.shape != whole.shape and 0 not in part.shape and part not in body.arguments
        return whole is body.arguments[at] and is_window and users[update.result] == [None]

    made = [x.produced_by("dynamic_update") for x in body.results]
    return {at: update for at, update in enumerate(made) if update and is_in_place(update, at)}
