"""`cond`, `while_loop`, `scan` and `map`, and what their gradients use. A subgraph arrives as a function on values."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch._higher_order_ops

from torchlower.errors import UnsupportedError
from torchlower.frontends.pytorch.rules import scalars
from torchlower.frontends.pytorch.rules.random import loop_pass
from torchlower.frontends.pytorch.rules.registry import current_call, result_dtype, result_shape, rule
from torchlower.ir import Size, Value, ops
from torchlower.ir.builder import current
from torchlower.ir.sizes import UNBOUNDED, SizeSymbol
from torchlower.passes.trip_counts import constant_trip_count

Subgraph = Callable[..., Sequence[Any]]
higher_order = torch.ops.higher_order


def _values(results: Sequence[Any]) -> list[Value]:
    return [scalars.as_value(result) for result in results if result is not None]


def _with_gaps(results: Sequence[Value]) -> list[Value | None]:
    """A gradient that is not needed is `None` among the results."""
    remaining = iter(results)
    return [None if expected is None else next(remaining) for expected in current_call().node.meta["val"]]


def _row(x: Value, position: Value) -> Value:
    return ops.reshape(ops.dynamic_slice(x, [position, *[0] * (x.rank - 1)], (1, *x.shape[1:])), x.shape[1:])


def _with_row(x: Value, position: Value, row: Value) -> Value:
    row = ops.assume_shape(row, x.shape[1:], "every pass of a loop must give the same shapes")
    return ops.dynamic_update(x, ops.reshape(row, (1, *row.shape)), [position, *[0] * row.rank])


@rule(higher_order.cond)
def cond(predicate: Any, if_true: Subgraph, if_false: Subgraph, operands: Sequence[Any]) -> list[Value | None]:
    return _with_gaps(ops.cond(predicate, lambda: _values(if_true(*operands)), lambda: _values(if_false(*operands))))


def _counted_while(
    condition: Subgraph, body: Subgraph, carried: Sequence[Any], invariant: Sequence[Any]
) -> list[Value]:
    """The loop's results, after the number of passes that it made."""

    def test(count: Value, *values: Value) -> Value:
        with loop_pass(count):
            return scalars.as_value(condition(*values, *invariant)[0])

    def step(count: Value, *values: Value) -> list[Value]:
        with loop_pass(count):
            return [count + 1, *_values(body(*values, *invariant))]

    return ops.while_loop(test, step, [ops.constant(0), *_values(carried)])


@rule(higher_order.while_loop)
def while_loop(condition: Subgraph, body: Subgraph, carried: Sequence[Any], invariant: Sequence[Any]) -> list[Value]:
    draws, nodes = current_call().draws(), current().graph.nodes
    before = len(nodes)
    results = ops.while_loop(
        lambda *values: scalars.as_value(condition(*values, *invariant)[0]),
        lambda *values: _values(body(*values, *invariant)),
        _values(carried),
    )
    if current_call().draws() == draws:
        return results
    del nodes[before:]  # only a loop that turns out to be random pays for a counter
    return _counted_while(condition, body, carried, invariant)[1:]


@rule(higher_order.while_loop_stack_output)
def while_loop_history(
    condition: Subgraph, body: Subgraph, carried: Sequence[Any], invariant: Sequence[Any]
) -> list[Value]:
    """What each pass gave, or the initial values if there was none. A first run of the loop counts the passes."""
    draws = current_call().draws()
    count = _counted_while(condition, body, carried, invariant)[0]
    if current_call().draws() != draws:
        raise UnsupportedError("the gradient of a while_loop that draws random numbers is not supported")
    assert count.node is not None
    known = constant_trip_count(count.node)
    if known is None:
        symbol = SizeSymbol(f"passes_{len(current().data_symbols)}", 1, UNBOUNDED)
        length: Size = ops.bind_size(ops.maximum(count, 1), symbol)
    else:
        length = max(known, 1)
    initial = _values(carried)

    def step(position: Value, *values: Value) -> list[Value]:
        new = _values(body(*values[: len(initial)], *invariant))
        return [position + 1, *new, *map(_with_row, values[len(initial) :], [position] * len(new), new)]

    histories = [ops.broadcast_to(x, (length, *x.shape)) for x in initial]
    limit = count if known is None else known
    results = ops.while_loop(
        lambda position, *_: position < limit, step, [ops.constant(0), *initial, *histories], known
    )
    return results[1 + len(initial) :]


@rule(higher_order.scan)
def scan(combine: Subgraph, initial: Sequence[Any], xs: Sequence[Value], invariant: Sequence[Any]) -> list[Any]:
    expected, carried = current_call().node.meta["val"], len(initial)
    stacked = [at for at in range(carried, len(expected)) if expected[at] is not None]

    def step(position: Value, *values: Value) -> list[Value]:
        with loop_pass(position):
            results = combine(*values[:carried], *(_row(x, position) for x in xs), *invariant)
        rows = zip(values[carried:], _values([results[at] for at in stacked]), strict=True)
        return [*_values(results[:carried]), *(_with_row(stack, position, row) for stack, row in rows)]

    stacks = [ops.full(result_shape(at), 0, result_dtype(at)) for at in stacked]
    return _with_gaps(ops.repeat(xs[0].shape[0], step, [*_values(initial), *stacks]))


@rule(higher_order.associative_scan)
def associative_scan(combine: Subgraph, xs: Sequence[Value], invariant: Sequence[Any]) -> list[Value]:
    def step(position: Value, *stacks: Value) -> list[Value]:
        before, rows = ([_row(stack, at) for stack in stacks] for at in (position, position + 1))
        return list(map(_with_row, stacks, [position + 1] * len(stacks), combine(*before, *rows, *invariant)))

    return ops.repeat(xs[0].shape[0] - 1, step, xs)


@rule(higher_order.map_impl)
def map_rows(function: Subgraph, xs: Sequence[Value], invariant: Sequence[Any]) -> list[Any]:
    return scan(function, [], xs, invariant)
