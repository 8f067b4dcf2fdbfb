"""Which results replace which arguments, and what an engine needs in order to write them in place."""

from collections.abc import Mapping, Sequence

from torchlower.engines import Held
from torchlower.ir import Graph, Node, Value, ops
from torchlower.ir.builder import building
from torchlower.passes.rewrite import Replacement, inline, rewrite
from torchlower.signature import Signature


def written_arguments(signature: Signature) -> dict[int, int]:
    """The result that replaces each written argument. State that was frozen in has a result but no argument."""
    places = {(slot.kind, slot.name): position for position, slot in enumerate(signature.arguments)}
    keys = [(slot.kind, slot.name) for slot in signature.results]
    return {places[key]: result for result, key in enumerate(keys) if key in places}


def held_arguments(signature: Signature, has_status: bool = False) -> Held:
    """An input's memory is the caller's, so only state is overwritten. A status is an extra first result."""
    count = sum(slot.kind in ("weight", "state") for slot in signature.arguments)
    written = written_arguments(signature)
    return Held(count, {position: result + has_status for position, result in written.items() if position < count})


def _window_writes(argument: Value, result: Value) -> list[Node]:
    """The updates of windows that lead from an argument to a result, if nothing else does."""
    nodes = []
    while node := result.produced_by("dynamic_update"):
        nodes.append(node)
        result = node.operands[0]
    return nodes if result is argument else []


def windowed_updates(graph: Graph, signature: Signature) -> Held:
    """The state that IREE can safely write in place: a call replaces windows of it, and reads only the new value.

    IREE does not order such a write after other uses of the old value, and cannot undo it when an assertion fails.
    """
    held = held_arguments(signature)
    if not held.updates or any(node.op == "assert" for node in graph.walk()):
        return Held(held.count)
    users = graph.users()

    def is_safe(argument: int, result: int) -> bool:
        writes = _window_writes(graph.arguments[argument], graph.results[result])
        return bool(writes) and all(_only_feeds(write.operands[0], write, users) for write in writes)

    return Held(held.count, {a: r for a, r in held.updates.items() if is_safe(a, r)})


def _only_feeds(old: Value, write: Node, users: Mapping[Value, Sequence[Node | None]]) -> bool:
    """Whether the only other use of the old value is to choose between the old window and the new one."""
    choice = write.operands[1].produced_by("select")
    return all(
        user is write or (choice and user and user.op == "dynamic_slice" and users[user.result] == [choice])
        for user in users[old]
    )


def fence_window_writes(graph: Graph, signature: Signature) -> Graph:
    """Puts each update of a window of state in a branch, which XLA cannot fuse across.

    XLA would otherwise repeat the update inside each of its users, and give every repeat a copy of the whole tensor.
    """
    pairs = held_arguments(signature).updates.items()
    fenced = {node for a, r in pairs for node in _window_writes(graph.arguments[a], graph.results[r])}

    def rule(node: Node, operands: list[Value]) -> Replacement:
        if node not in fenced:
            return None
        x, window, *starts = operands
        axis = next((axis for axis, start in enumerate(starts) if not start.produced_by("constant")), None)
        if axis is None:
            return None
        return ops.cond(  # a negative start is clamped to 0, so both branches mean the same
            starts[axis] >= 0,
            lambda: [ops.dynamic_update(x, window, starts)],
            lambda: [ops.dynamic_update(x, window, ops.replaced(starts, axis, 0))],
        )

    return rewrite(graph, rule) if fenced else graph


def keep_state_on_failure(graph: Graph, signature: Signature) -> Graph:
    """Makes a graph whose first result is a status give back its old state when an assertion fails."""
    updates = held_arguments(signature, has_status=True).updates
    if not updates:
        return graph
    with building() as builder:
        builder.graph.requirements, builder.graph.size_arguments = list(graph.requirements), graph.size_arguments
        arguments = [builder.argument(argument.type) for argument in graph.arguments]
        results = inline(graph, arguments)
        succeeded = ops.eq(results[0], 0)
        for position, result in updates.items():
            results[result] = ops.where(succeeded, results[result], arguments[position])
        return builder.finish(results)
