"""The position of an extreme from two plain reductions, for consumers that have no such operation."""

from torchlower.ir import Node, Trait, Value, ops
from torchlower.passes.rewrite import Replacement


def positions_by_reductions(node: Node, operands: list[Value]) -> Replacement:
    if not node.has(Trait.POSITIONS):
        return None
    (x,), axis = operands, node["axis"]
    wins = ops.eq(x, ops.reduce(x, node["combiner"], axis, keepdim=True))
    if x.dtype.is_float:
        wins |= ops.is_nan(x)
    return ops.reduce_min(ops.where(wins, ops.iota(x.shape, axis), x.shape[axis] - 1), axis)
