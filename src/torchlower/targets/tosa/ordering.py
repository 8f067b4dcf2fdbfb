"""Sorts, scans and the reductions that TOSA lacks, as fixed networks of elementwise steps."""

import numpy as np

from torchlower.ir import DType, Node, Value, ops
from torchlower.targets.tosa.dynamic import require_static
from torchlower.targets.tosa.operators import around

_ALL_PAIRS_LIMIT = 1 << 20  # comparisons; below it one step that compares all pairs beats a network of many steps


def scan(node: Node, x: Value) -> Value:
    """Each step doubles the number of elements that a position has seen."""
    axis, size, distance = node["axis"], x.shape[node["axis"]], 1
    while distance < size:
        earlier, later = (ops.narrow(x, axis, start, size - distance) for start in (0, distance))
        x = ops.concatenate([ops.narrow(x, axis, 0, distance), ops.combine(node["combiner"], earlier, later)], axis)
        distance *= 2
    return x


def reduce(node: Node, x: Value) -> Value | None:
    """Combines halves where TOSA has no such reduction, or one that does not wrap."""
    combiner = node["combiner"]
    wraps = x.dtype is DType.U32 or (x.dtype is DType.I32 and combiner == "add")
    if not (wraps or (x.dtype.is_integer and combiner == "mul")):
        return None
    require_static("for a sum or product of integers that may wrap", *(x.shape[axis] for axis in node["axes"]))
    for axis in node["axes"]:
        while (half := x.shape[axis] // 2) > 0:
            combined = ops.combine(combiner, ops.narrow(x, axis, 0, half), ops.narrow(x, axis, half, half))
            x = ops.concatenate([combined, ops.narrow(x, axis, 2 * half, x.shape[axis] % 2)], axis)
    return ops.reshape(x, node.result.shape)


def arg_reduce(node: Node, x: Value) -> Value | None:
    """TOSA finds only the first maximum, and only of floats and i8."""
    axis, combiner = node["axis"], node["combiner"]
    if x.dtype.is_float:
        return None if combiner == "max" else ops.arg_reduce(-x, "max", axis)
    if x.dtype is DType.I8 and combiner == "max":
        return None
    found = ops.eq(x, ops.reduce(x, combiner, axis, keepdim=True))
    return ops.arg_reduce(ops.convert(found, DType.I8), "max", axis)


def sort(node: Node, keys: Value, *payloads: Value) -> list[Value]:
    axis = node["axis"]
    moved = ops.move_axis(keys, axis, -1).shape

    def as_rows(x: Value) -> Value:
        return ops.reshape(ops.swap_axes(around(x, axis), 1, 2), (-1, keys.shape[axis]))

    def restored(rows: Value) -> Value:
        return ops.move_axis(ops.reshape(rows, moved), -1, axis)

    rows = as_rows(keys)
    find_order = _order_by_counting if rows.numel * rows.shape[1] <= _ALL_PAIRS_LIMIT else _order_by_merging
    order = find_order(rows, node["descending"]) + ops.iota(rows.shape, 0) * rows.shape[1]
    return [restored(ops.gather(ops.flatten(as_rows(x)), [order])) for x in (keys, *payloads)]


def _precedes(a: Value, b: Value, wins_ties: Value, descending: bool) -> Value:
    def less(x: Value, y: Value) -> Value:
        return (x < y) | (ops.is_nan(y) & ops.eq(x, x)) if x.dtype.is_float else x < y

    first, second = (b, a) if descending else (a, b)
    return less(first, second) | (wins_ties & ~less(second, first))


def _order_by_counting(rows: Value, descending: bool) -> Value:
    """An element's place is the number of those that precede it."""
    positions = ops.arange(rows.shape[1])
    before = _precedes(rows[:, None, :], rows[:, :, None], positions[None, :] < positions[:, None], descending)
    places = ops.reduce_sum(before, 2)
    return ops.reduce_sum(ops.where(ops.eq(places[:, None, :], positions[:, None]), positions, 0), 2)


def _order_by_merging(rows: Value, descending: bool) -> Value:
    """A bitonic network. Positions break ties, so it is stable, and the padding stays at the end."""
    count, size = rows.shape
    padded = 1 << (size - 1).bit_length()
    stored = DType.I32 if rows.dtype is DType.I64 else rows.dtype
    last = stored.lowest if descending else np.nan if stored.is_float else stored.highest
    keys, order = ops.pad_axis(rows, 1, 0, padded - size, last), ops.iota((count, padded), 1)
    for level in range(padded.bit_length() - 1):
        for step in range(level, -1, -1):
            keys, order = _exchange(keys, order, 1 << step, step == level, descending)
    return ops.narrow(order, 1, 0, size)


def _exchange(keys: Value, order: Value, distance: int, mirrored: bool, descending: bool) -> list[Value]:
    """Orders the pairs made from the two halves of each block; `mirrored` reads the second half backwards."""

    def second_half(x: Value) -> Value:
        return ops.reverse(x, [1]) if mirrored else x

    blocks = [ops.reshape(x, (-1, 2 * distance)) for x in (keys, order)]
    halves = [(x[:, :distance], second_half(x[:, distance:])) for x in blocks]
    stays = _precedes(*halves[0], halves[1][0] < halves[1][1], descending)
    exchanged = [ops.concatenate([ops.where(stays, a, b), second_half(ops.where(stays, b, a))], 1) for a, b in halves]
    return [ops.reshape(x, keys.shape) for x in exchanged]
