"""A running reduction as a loop of logarithmically many parallel steps."""

from collections.abc import Callable, Sequence

from torchlower.ir import Value, ops

Combine = Callable[[Sequence[Value], Sequence[Value]], Sequence[Value]]


def scan_by_doubling(parts: Sequence[Value], axis: int, combine: Combine) -> list[Value]:
    """The inclusive scan of tensors of one shape under `combine(earlier, later)`, which must be associative."""
    shape = parts[0].shape

    def step(distance: Value, *totals: Value) -> list[Value]:
        places = [ops.iota(shape[: axis + 1], i) for i in range(axis + 1)]
        places[axis] -= distance
        combined = combine([ops.gather(total, places) for total in totals], totals)
        reaches = ops.iota(shape, axis) >= distance
        return [distance * 2, *(ops.where(reaches, new, old) for new, old in zip(combined, totals, strict=True))]

    length = shape[axis]
    steps = max(length - 1, 0).bit_length() if isinstance(length, int) else None
    if steps is None:
        return ops.while_loop(lambda distance, *_: distance < length, step, [ops.constant(1), *parts])[1:]
    return ops.repeat(steps, lambda _, *carried: step(*carried), [ops.constant(1), *parts])[1:]
