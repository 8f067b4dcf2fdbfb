"""Parts of batches of matrices. A position is one number for the whole batch, or a 1 by 1 matrix for each member."""

from torchlower.ir import DType, Shape, Size, Value, ops


def row_numbers(a: Value) -> Value:
    return ops.iota((a.shape[-2], 1), 0)


def column_numbers(a: Value) -> Value:
    return ops.iota((1, a.shape[-1]), 1)


def _line(a: Value, axis: int, position: Value) -> Value:
    if position.rank:
        return take_along(a, axis, position)
    return ops.dynamic_slice(a, ops.replaced([0] * a.rank, axis, position), ops.replaced(a.shape, axis, 1))


def row(a: Value, position: Value) -> Value:
    return _line(a, -2, position)


def column(a: Value, position: Value) -> Value:
    return _line(a, -1, position)


def entry(a: Value, i: Value, j: Value) -> Value:
    return column(row(a, i), j)


def take_along(a: Value, axis: int, positions: Value) -> Value:
    """The rows (axis -2) that a column of positions lists, or the columns (axis -1) that a row of them does."""
    if axis == -1:
        return transposed(take_along(transposed(a), -2, transposed(positions)))
    shape = (*a.shape[:-2], positions.shape[-2])
    return ops.gather(a, [*(ops.iota(shape, i) for i in range(a.rank - 2)), ops.broadcast_to(positions[..., 0], shape)])


def swap_rows(a: Value, i: Value, j: Value) -> Value:
    rows = row_numbers(a)
    return ops.where(ops.eq(rows, i), row(a, j), ops.where(ops.eq(rows, j), row(a, i), a))


def transposed(a: Value) -> Value:
    return ops.swap_axes(a, -1, -2)


def adjoint(a: Value) -> Value:
    return ops.conjugate(transposed(a))


def identity(shape: Shape, dtype: DType) -> Value:
    return ops.full(shape, ops.eq(ops.iota(shape[-2:], 0), ops.iota(shape[-2:], 1)), dtype)


def triangle(a: Value, upper: bool) -> Value:
    return ops.where(row_numbers(a) <= column_numbers(a) if upper else row_numbers(a) >= column_numbers(a), a, 0)


def from_lower_triangle(a: Value, hermitian: bool = True) -> Value:
    """The Hermitian or symmetric matrix that has this lower triangle."""
    whole = ops.where(row_numbers(a) >= column_numbers(a), a, adjoint(a) if hermitian else transposed(a))
    return ops.where(ops.eq(row_numbers(a), column_numbers(a)), ops.real(a), whole) if hermitian else whole


def diagonal(a: Value) -> Value:
    """The diagonal of a matrix that is no wider than it is tall."""
    return ops.reduce_sum(ops.where(ops.eq(row_numbers(a), column_numbers(a)), a, 0), -2)


def corner(a: Value, rows: Size, columns: Size) -> Value:
    return ops.strided_slice(a, [0] * a.rank, (*a.shape[:-2], rows, columns))


def square(a: Value) -> Value:
    return ops.assume_shape(a, (*a.shape[:-1], a.shape[-2]), "the matrix must be square")


def with_batch(a: Value, *others: Value) -> Value:
    """Broadcasts the batch against those of other matrices."""
    return ops.broadcast_to(a, ops.broadcast_shapes(*(x.shape[:-2] for x in (a, *others))) + a.shape[-2:])


def per_matrix(a: Value, fill: int, dtype: DType) -> Value:
    return ops.full((*a.shape[:-2], 1, 1), fill, dtype)


def squared_magnitude(x: Value) -> Value:
    return ops.real(x) ** 2 + ops.imag(x) ** 2 if x.dtype.is_complex else x * x


def pivot_size(x: Value) -> Value:
    """The measure by which LAPACK chooses pivots."""
    return abs(ops.real(x)) + abs(ops.imag(x)) if x.dtype.is_complex else abs(x)


def nonzero(x: Value) -> Value:
    """A divisor with ones in place of its zeros."""
    return ops.where(ops.eq(x, 0), 1, x)


def scale_of(a: Value, axes: tuple[int, ...] = (-2, -1)) -> Value:
    """A divisor that keeps sums of squares from overflowing or vanishing."""
    largest = ops.reduce_max(pivot_size(a), axes, keepdim=True)
    return ops.where(largest < float(a.dtype.finfo.tiny), 1, largest)


def column_norms(a: Value) -> Value:
    scale = scale_of(a, (-2,))
    return scale * ops.sqrt(ops.reduce_sum(squared_magnitude(a / scale), -2, keepdim=True))


def phase(x: Value) -> Value:
    """`x / abs(x)`, or 1 for zero."""
    return ops.where(ops.eq(x, 0), 1, x / abs(x)) if x.dtype.is_complex else ops.where(x < 0, -1, ops.full_like(x, 1))


def first_failure(info: Value, failed: Value, step: Value) -> Value:
    """LAPACK's status: 0, or the first step that failed, counted from 1."""
    return ops.where(ops.eq(info, 0) & failed, ops.convert(step + 1, info.dtype), info)


def check_status(info: Value, message: str) -> None:
    ops.check(ops.reduce(ops.eq(info, 0), "and"), message)
