"""Selection by a boolean mask, whose result has a size that depends on data."""

from torchlower.frontends.pytorch.rules.registry import aten, rule
from torchlower.ir import DType, Size, Value, ops, sizes
from torchlower.ir.builder import current
from torchlower.ir.sizes import UNBOUNDED, SizeSymbol


def data_dependent_size(count: Value, bound: Size | None) -> Size:
    """A new size with the value of a rank-0 i64 that is between 0 and `bound`."""
    largest = UNBOUNDED if bound is None else min(sizes.bounds(bound)[1], UNBOUNDED)
    symbol = SizeSymbol(f"count{len(current().data_symbols)}", 0, largest)
    return ops.bind_size(count, symbol, bound)


def ranks_among_true(flat_mask: Value) -> Value:
    """For each true element, how many true ones come before it."""
    return ops.scan(ops.convert(flat_mask, DType.I64), "add", 0) - 1


def _leading_true_positions(mask: Value, length: Size, fill: int) -> Value:
    flat = ops.flatten(ops.convert(mask, DType.BOOL))
    places = ops.where(flat, ranks_among_true(flat), length)
    return ops.scatter(ops.full((length,), fill, DType.I64), [places], ops.arange(flat.numel), unique=False)


def _coordinates(positions: Value, shape: sizes.Shape) -> list[Value]:
    steps = [sizes.product(shape[axis + 1 :]) for axis in range(len(shape))]
    rows = [ops.truncating_divide(positions, step) for step in steps]
    return rows[:1] + [ops.truncating_remainder(row, size) for row, size in zip(rows[1:], shape[1:], strict=True)]


def true_positions(mask: Value) -> Value:
    """The row-major positions of the true elements."""
    if 0 in mask.shape:
        return ops.full((0,), 0, DType.I64)
    count = data_dependent_size(ops.reduce_sum(ops.convert(mask, DType.BOOL)), mask.numel)
    return ops.narrow(_leading_true_positions(mask, mask.numel, 0), 0, 0, count)


def true_coordinates(mask: Value) -> list[Value]:
    return _coordinates(true_positions(mask), mask.shape)


def _as_rows(positions: Value, shape: sizes.Shape) -> Value:
    return ops.stack(_coordinates(positions, shape), 1) if shape else ops.full((*positions.shape, 0), 0, DType.I64)


@rule(aten.nonzero)
def nonzero(x: Value) -> Value:
    return _as_rows(true_positions(x), x.shape)


@rule(aten.nonzero_static)
def nonzero_static(x: Value, *, size: Size, fill_value: int) -> Value:
    positions = _leading_true_positions(x, size, -1)
    return ops.where(positions[:, None] < 0, fill_value, _as_rows(positions, x.shape))


@rule(aten.masked_select)
def masked_select(x: Value, mask: Value) -> Value:
    x, mask = ops.broadcast_all(x, mask)
    return ops.gather(ops.flatten(x), [true_positions(mask)])


@rule(aten.masked_scatter)
def masked_scatter(x: Value, mask: Value, source: Value) -> Value:
    x, mask = ops.broadcast_all(x, mask)
    taken = ops.gather(ops.flatten(source), [ranks_among_true(ops.flatten(mask))])
    return ops.where(mask, ops.reshape(taken, x.shape), x)


@rule(aten.masked_scatter_backward)
def masked_scatter_backward(grad: Value, mask: Value, shape: list[Size]) -> Value:
    flat, length = ops.flatten(ops.broadcast_to(mask, grad.shape)), sizes.product(shape)
    places = ops.where(flat, ranks_among_true(flat), length)
    return ops.reshape(ops.scatter(ops.full((length,), 0, grad.dtype), [places], ops.flatten(grad)), shape)
