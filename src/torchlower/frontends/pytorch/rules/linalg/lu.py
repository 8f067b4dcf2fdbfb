"""The LU factorization with partial pivoting, and the solves, inverses and determinants that come from it."""

from torch._prims_common import is_contiguous_or_false

from torchlower.frontends.pytorch.rules.linalg import matrices as m
from torchlower.frontends.pytorch.rules.linalg.triangular import solve_triangular
from torchlower.frontends.pytorch.rules.registry import aten, current_call, result_shape, rule
from torchlower.ir import DType, Size, Value, ops, sizes


@rule(aten.linalg_lu_factor_ex)
def factor(a: Value, *, pivot: bool = True, check_errors: bool = False) -> tuple[Value, Value, Value]:
    """Both triangles in one matrix, the row swapped with each row (counted from 1), and the status."""

    def step(k: Value, a: Value, pivots: Value, info: Value) -> list[Value]:
        rows, columns, chosen = m.row_numbers(a), m.column_numbers(a), k
        if pivot:
            chosen = ops.arg_reduce(ops.where(rows >= k, m.pivot_size(m.column(a, k)), -1), "max", -2, keepdim=True)
            a = m.swap_rows(a, k, chosen)
        top = m.row(a, k)
        divisor = m.column(top, k)
        factors = m.column(a, k) / m.nonzero(divisor)
        eliminated = ops.where(columns > k, a - factors * top, ops.where(ops.eq(columns, k), factors, a))
        pivots = ops.where(ops.eq(m.row_numbers(pivots), k), ops.convert(chosen + 1, DType.I32), pivots)
        return [ops.where(rows > k, eliminated, a), pivots, m.first_failure(info, ops.eq(divisor, 0), k)]

    count = sizes.minimum(*a.shape[-2:])
    start = [a, ops.full((*a.shape[:-2], count, 1), 0, DType.I32), m.per_matrix(a, 0, DType.I32)]
    packed, pivots, info = ops.repeat(count, step, start)
    if check_errors:
        m.check_status(info, "the matrix is singular")
    return packed, pivots[..., 0], info[..., 0, 0]


def _row_order(pivots: Value, rows: Size) -> Value:
    """As a column: the row of the matrix that each row of the factors stands for."""
    partners = ops.convert(pivots[..., None], DType.I64) - 1
    order = ops.iota((*pivots.shape[:-1], rows, 1), -2)
    return ops.repeat(pivots.shape[-1], lambda k, order: [m.swap_rows(order, k, m.row(partners, k))], [order])[0]


@rule(aten.lu_unpack)
def unpack(packed: Value, pivots: Value, with_triangles: bool, with_permutation: bool) -> list[Value]:
    rows, columns = packed.shape[-2:]
    count, nothing = sizes.minimum(rows, columns), ops.full((0,), 0, packed.dtype)
    permutation = lower = upper = nothing
    if with_permutation:
        matches = ops.eq(m.row_numbers(packed), m.transposed(_row_order(pivots, rows)))
        permutation = ops.convert(matches, packed.dtype)
    if with_triangles:
        lower, upper = m.corner(packed, rows, count), m.triangle(m.corner(packed, count, columns), upper=True)
        lower = ops.where(m.row_numbers(lower) > m.column_numbers(lower), lower, m.identity(lower.shape, lower.dtype))
    return [permutation, lower, upper]


@rule(aten.linalg_lu)
def lu(a: Value, *, pivot: bool) -> list[Value]:
    return unpack(*factor(a, pivot=pivot)[:2], True, pivot)


@rule(aten.linalg_lu_solve)
def lu_solve(packed: Value, pivots: Value, b: Value, *, left: bool = True, adjoint: bool = False) -> Value:
    if not left:
        return m.adjoint(lu_solve(packed, pivots, m.adjoint(b), adjoint=not adjoint))
    order, b = _row_order(pivots, b.shape[-2]), m.with_batch(b, packed)
    if not adjoint:
        halfway = solve_triangular(packed, m.take_along(b, -2, order), upper=False, unit=True)
        return solve_triangular(packed, halfway, upper=True)
    packed = m.adjoint(packed)
    x = solve_triangular(packed, solve_triangular(packed, b, upper=False), upper=True, unit=True)
    return m.take_along(x, -2, ops.sort_with_positions(order, -2)[1])


@rule(aten._linalg_solve_ex)
def solve(a: Value, b: Value, *, left: bool, check_errors: bool) -> tuple[Value, Value, Value, Value]:
    packed, pivots, info = factor(m.square(a), check_errors=check_errors)
    is_vector = b.rank == 1 or (len(result_shape()) == b.rank == a.rank - 1)
    x = lu_solve(packed, pivots, b[..., None] if is_vector else b, left=left)
    return x[..., 0] if is_vector else x, packed, pivots, info


@rule(aten.linalg_inv_ex)
def inverse(a: Value, *, check_errors: bool = False) -> tuple[Value, Value]:
    packed, pivots, info = factor(m.square(a), check_errors=check_errors)
    return lu_solve(packed, pivots, m.identity(packed.shape, a.dtype)), info


def _determinant_factors(a: Value) -> tuple[Value, Value, Value]:
    """Numbers whose product is the determinant, and the factorization.

    Eager factors the transpose of a contiguous real matrix, and the gradient that autograd records relies on that.
    """
    is_transposed = not a.dtype.is_complex and is_contiguous_or_false(current_call().node.args[0].meta["val"])
    packed, pivots, _ = factor(m.square(m.transposed(a) if is_transposed else a))
    diagonal = m.diagonal(packed)
    return ops.where(ops.eq(pivots - 1, ops.arange(pivots.shape[-1])), diagonal, -diagonal), packed, pivots


@rule(aten._linalg_det)
def determinant(a: Value) -> list[Value]:
    factors, *factorization = _determinant_factors(a)
    return [ops.reduce(factors, "mul", -1), *factorization]


@rule(aten._linalg_slogdet)
def log_determinant(a: Value) -> list[Value]:
    factors, *factorization = _determinant_factors(a)
    signs = ops.where(ops.eq(factors, 0), 0, m.phase(factors))
    return [ops.reduce(signs, "mul", -1), ops.reduce_sum(ops.log(abs(factors)), -1), *factorization]
