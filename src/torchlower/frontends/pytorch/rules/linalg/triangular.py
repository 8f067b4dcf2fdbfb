"""Triangular systems, and the Cholesky factorization with its solvers."""

from torchlower.frontends.pytorch.rules.linalg import matrices as m
from torchlower.frontends.pytorch.rules.registry import aten, if_present, rule
from torchlower.ir import DType, Value, ops

_NOT_POSITIVE_DEFINITE = "the factorization could not be completed because the input is not positive-definite"


def solve_triangular(a: Value, b: Value, upper: bool, unit: bool = False) -> Value:
    """Substitution, which reads only one triangle of `a`."""
    n = b.shape[-2]
    a, b = ops.assume_shape(a, (*a.shape[:-2], n, n), "the system must be square"), m.with_batch(b, a)

    def step(i: Value, x: Value) -> list[Value]:
        k, rows = n - 1 - i if upper else i, m.row_numbers(x)
        factors = m.column(a, k)
        known = m.row(x, k) if unit else m.row(x, k) / m.row(factors, k)
        return [ops.where(rows < k if upper else rows > k, x - factors * known, ops.where(ops.eq(rows, k), known, x))]

    return b if 0 in b.shape else ops.repeat(n, step, [b])[0]


@rule(aten.linalg_solve_triangular)
def linalg_solve_triangular(a: Value, b: Value, *, upper: bool, left: bool, unitriangular: bool) -> Value:
    if left:
        return solve_triangular(a, b, upper, unitriangular)
    return m.transposed(solve_triangular(m.transposed(a), m.transposed(b), not upper, unitriangular))


@rule(aten.triangular_solve.default)
def triangular_solve(b: Value, a: Value, upper: bool, transpose: bool, unit: bool) -> tuple[Value, Value]:
    return solve_triangular(m.transposed(a) if transpose else a, b, upper != transpose, unit), m.with_batch(a, b)


@rule(aten.linalg_cholesky_ex)
def cholesky_ex(a: Value, *, upper: bool, check_errors: bool) -> tuple[Value, Value]:
    def step(k: Value, a: Value, info: Value) -> list[Value]:
        columns, pivot = m.column_numbers(a), ops.real(m.entry(a, k, k))
        root = ops.sqrt(pivot)
        factors = ops.where(ops.eq(m.row_numbers(a), k), root, m.column(a, k) / root)
        updated = ops.where(columns > k, a - factors * m.adjoint(factors), ops.where(ops.eq(columns, k), factors, a))
        info = m.first_failure(info, ~(pivot > 0), k)
        return [ops.where(ops.eq(info, 0), updated, a), info]

    a = m.square(m.adjoint(a) if upper else a)
    a, info = ops.repeat(a.shape[-1], step, [a, m.per_matrix(a, 0, DType.I32)])
    if check_errors:
        m.check_status(info, _NOT_POSITIVE_DEFINITE)
    return m.triangle(m.adjoint(a) if upper else a, upper), info[..., 0, 0]


@rule(*if_present("cholesky"))
def cholesky(a: Value, upper: bool) -> Value:
    return cholesky_ex(a, upper=upper, check_errors=True)[0]


@rule(aten.cholesky_solve, aten._cholesky_solve_helper)
def cholesky_solve(b: Value, factor: Value, upper: bool) -> Value:
    lower = m.adjoint(factor) if upper else factor
    return solve_triangular(m.adjoint(lower), solve_triangular(lower, b, upper=False), upper=True)


@rule(aten.cholesky_inverse)
def cholesky_inverse(factor: Value, upper: bool) -> Value:
    factor = m.square(factor)
    m.check_status(ops.eq(m.diagonal(factor), 0), "the factor is singular, since its diagonal holds a zero")
    inverse = solve_triangular(factor, m.identity(factor.shape, factor.dtype), upper)
    return inverse @ m.adjoint(inverse) if upper else m.adjoint(inverse) @ inverse


@rule(aten._linalg_check_errors)
def check_errors(info: Value, name: str, *, is_matrix: bool) -> None:
    reason = _NOT_POSITIVE_DEFINITE if "cholesky" in name else "the matrix is singular, or the algorithm failed on it"
    m.check_status(info, f"{name}: {reason}")
