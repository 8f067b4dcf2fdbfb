"""`torch.cond` and `torch.while_loop`. A subgraph arrives as a function on values."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from torchlower.aten import scalars
from torchlower.aten.registry import current_call, rule
from torchlower.errors import UnsupportedError
from torchlower.ir import Value, ops

Subgraph = Callable[..., Sequence[Any]]
higher_order = torch.ops.higher_order


def _values(results: Sequence[Any]) -> list[Value]:
    return [scalars.as_value(result) for result in results if result is not None]


@rule(higher_order.cond)
def cond(predicate: Any, if_true: Subgraph, if_false: Subgraph, operands: Sequence[Any]) -> list[Value | None]:
    results = iter(ops.cond(predicate, lambda: _values(if_true(*operands)), lambda: _values(if_false(*operands))))
    return [None if expected is None else next(results) for expected in current_call().node.meta["val"]]


@rule(higher_order.while_loop)
def while_loop(condition: Subgraph, body: Subgraph, carried: Sequence[Any], invariant: Sequence[Any]) -> list[Value]:
    draws = current_call().draws()
    results = ops.while_loop(
        lambda *values: scalars.as_value(condition(*values, *invariant)[0]),
        lambda *values: _values(body(*values, *invariant)),
        _values(carried),
    )
    if current_call().draws() != draws:
        raise UnsupportedError("a random operator in a loop would draw the same values on every pass")
    return results
