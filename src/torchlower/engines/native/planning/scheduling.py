"""The order of a graph's nodes, which is that of its steps."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

from torchlower.ir import Graph, Node, Trait, Value
from torchlower.passes.rewrite import has_effects


def effects_first(graph: Graph) -> Graph:
    """Checks come as early as they can, since state is written in place only after the last of them."""
    early: set[Node] = set()
    for node in reversed(graph.nodes):
        if node in early or has_effects(node):
            early.update([node, *(x.node for x in node.operands if x.node)])
    return replace(graph, nodes=sorted(graph.nodes, key=lambda node: node not in early))


def _is_light(node: Node) -> bool:
    return node.has(Trait.POINTWISE | Trait.VIEW) or node.op == "constant"


def updates_early(graph: Graph, updates: Mapping[int, int]) -> Graph:
    """Moves each elementwise update of state to where its old value is last read and its operands are there.

    An optimizer then takes each gradient while it is still in the cache, or even in registers, and none is kept.
    """
    users, times = graph.users(), {node: time for time, node in enumerate(graph.nodes)}
    new_values = {graph.results[result] for result in updates.values()}
    movable: set[Node] = set()
    done: dict[Node, int] = {}  # by when a node has run, if it joins the kernel of its first user
    for node in reversed(graph.nodes):
        later = [user for x in node.results for user in users.get(x, ())]
        if _is_light(node) and all(user in movable if user else node.result in new_values for user in later):
            movable.add(node)
        first = min((user for user in later if user and user not in movable), key=times.__getitem__, default=None)
        done[node] = times[node] if first is None else done[first] if _is_light(first) else times[first]

    def last_read(value: Value) -> int:
        readers = [user for user in users.get(value, ()) if user and user not in movable]
        return max((last_read(x.result) if x.has(Trait.VIEW) else done[x] for x in readers), default=-1)

    ready: dict[Node, int] = {}
    for node in graph.nodes:
        sources = [ready[x.node] if x.node in movable else times[x.node] for x in node.operands if x.node]
        ready[node] = max(sources, default=-1)
    checked = max((time for node, time in times.items() if has_effects(node)), default=-1)
    due: dict[int, list[Node]] = defaultdict(list)
    for argument, result in updates.items():
        if (last := graph.results[result].node) and last in movable:
            due[max(ready[last], last_read(graph.arguments[argument]), checked)].append(last)
    nodes: dict[Node, None] = {}
    for time in range(-1, len(graph.nodes)):
        pending, needed = [*due[time], *graph.nodes[time : time + 1]], set()
        pending = [node for node in pending if node not in movable or node in due[time]]
        while pending:
            if (node := pending.pop()) not in nodes and node not in needed:
                needed.add(node)
                pending += [x.node for x in node.operands if x.node]
        nodes |= dict.fromkeys(sorted(needed, key=lambda node: (node in movable, times[node])))
    return replace(graph, nodes=[*nodes, *(node for node in graph.nodes if node not in nodes)])
