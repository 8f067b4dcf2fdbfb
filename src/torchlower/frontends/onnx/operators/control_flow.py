"""Branches and loops."""

import contextlib
import itertools
from collections.abc import Sequence
from typing import Any

from torchlower.errors import UnsupportedError
from torchlower.frontends.onnx.registry import operator
from torchlower.frontends.onnx.tracing import control, ops
from torchlower.frontends.onnx.tracing.control import Body, UnevenError
from torchlower.frontends.onnx.tracing.tensor import (
    Tensor,
    common_size,
    constant,
    expand,
)
from torchlower.frontends.onnx.tracing.values import (
    UndecidedError,
    number,
    read_size,
    size_in,
)
from torchlower.ir import sizes

_SHORT = 8  # passes of a loop that is better written out, so that its shapes may follow from its count
_LONGEST_UNROLLED = 1024
_ROOMIEST = 1 << 16  # a larger limit only says that the condition ends the loop


@operator("If")
def branch(condition: Tensor, *, then_branch: Body, else_branch: Body) -> tuple[Any, ...]:
    if condition.number is not None:
        return tuple((then_branch if condition.number else else_branch)())
    try:
        return tuple(control.cond(condition, then_branch, else_branch))
    except UnevenError as error:
        raise UndecidedError(f"{error}, so its condition must be known", condition.sources) from None


@operator("Loop")
def loop(count: Tensor | None = None, condition: Tensor | None = None, *initial: Any, body: Body) -> tuple[Any, ...]:
    count, going = count and ops.reshape(count, ()), ops.reshape(condition, ()) if condition else constant(True)

    def step(position: Tensor, going: Tensor, *carried: Any) -> list[Any]:
        """With no condition among the inputs, the one that the body gives does not count."""
        again, *results = body(position, going, *carried)
        return [ops.reshape(again, ()) if condition else going, *results]

    if count and count.number is not None and 0 < count.number <= _SHORT:
        with contextlib.suppress(UndecidedError):
            return _unrolled(step, count, going, initial)
    try:
        return _rolled(step, count, going, initial)
    except (UnevenError, UndecidedError):
        return _unrolled(step, count, going, initial)


def _unrolled(step: Body, count: Tensor | None, going: Tensor, carried: Sequence[Any]) -> tuple[Any, ...]:
    """For a loop whose shapes change from pass to pass. How often it runs must be known."""
    passes, width = [], len(carried)
    for position in itertools.count() if count is None else range(number(count)):
        if not number(going):
            break
        if position == _LONGEST_UNROLLED:
            raise UnsupportedError(f"its shapes change from pass to pass, and it makes over {position} passes")
        going, *results = step(constant(position), going, *carried)
        carried = results[:width]
        passes.append(results[width:])
    if passes:
        return *carried, *(ops.stack(rows, 0) for rows in zip(*passes, strict=True))
    rows = step(constant(0), constant(True), *carried)[1 + width :]
    return *carried, *(ops.full((0, *row.shape), 0, row.dtype) for row in rows)


def _rolled(step: Body, count: Tensor | None, going: Tensor, initial: Sequence[Any]) -> tuple[Tensor, ...]:
    """Rows are written into tensors that have room for them all. A first run counts those, if nothing else does."""
    width = len(initial)

    def run(*stacks: Tensor) -> list[Tensor]:
        def one_pass(position: Tensor, _: Tensor, *carried: Tensor) -> list[Tensor]:
            again, *results = step(position, constant(True), *carried[:width])
            rows = zip(carried[width:], results[width:], strict=False)
            written = [ops.index_put(stack, [ops.unsqueeze(position, 0)], row) for stack, row in rows]
            return [position + 1, again, *results[:width], *written]

        def test(position: Tensor, going: Tensor, *_: Tensor) -> Tensor:
            return going & (position < count) if count else going

        return control.while_loop(test, one_pass, [constant(0), going, *initial, *stacks])

    again, *results = control.preview(lambda at, *xs: step(at, constant(True), *xs), [constant(0), *initial])
    if not (rows := results[width:]):
        return tuple(run()[2:])
    runs_to_count = count is not None and bool(going.number and again.number)
    has_room = count is not None and count.known is not None and sizes.at_most(_ROOMIEST, size_in(count)) is not True
    room = size_in(ops.maximum(count, 0)) if runs_to_count or has_room else read_size(run()[0])
    made, _, *results = run(*(ops.full((room, *row.shape), 0, row.dtype) for row in rows))
    length = room if runs_to_count else read_size(made, 0, sizes.bounds(room)[1])
    return *results[:width], *(ops.narrow(stack, 0, 0, length) for stack in results[width:])


@operator("Scan", since=9)
def scan(
    *inputs: Tensor,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> tuple[Tensor, ...]:
    initial, given = inputs[:-num_scan_inputs], inputs[-num_scan_inputs:]
    sequences = [ops.move_axis(x, axis or 0, 0) for x, axis in itertools.zip_longest(given, scan_input_axes)]
    length = common_size(*(x.shape[0] for x in sequences))
    sequences = [expand(x, (length, *x.shape[1:])) for x in _in_directions(sequences, scan_input_directions)]
    results = control.scan(body, initial, sequences)
    stacks = itertools.zip_longest(_in_directions(results[len(initial) :], scan_output_directions), scan_output_axes)
    return *results[: len(initial)], *(ops.move_axis(x, 0, axis or 0) for x, axis in stacks)


def _in_directions(sequences: Sequence[Tensor], directions: Sequence[int]) -> list[Tensor]:
    return [ops.flip(x, 0) if backwards else x for x, backwards in itertools.zip_longest(sequences, directions)]


@operator("Scan")
def scan_batches(
    lengths: Tensor | None, *inputs: Tensor, directions: Sequence[int] = (), **others: Any
) -> tuple[Tensor, ...]:
    if lengths is not None:
        raise UnsupportedError("sequence_lens, which opset 9 removed, is not supported")
    return tuple(control.scan(lambda *rows: scan(*rows, scan_input_directions=directions, **others), [], inputs))
